"""serve_local_trace.py: flags in, a running viewer out."""

from __future__ import annotations

import argparse
import contextlib
import socket
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from layertrack.cli.console import run, say, say_lines
from layertrack.errors import LayerTrackError
from layertrack.viewer.current import REPORT_SUFFIXES, CurrentPage
from layertrack.viewer.page import ViewerPage
from layertrack.viewer.perfetto import PUBLIC_UI, checked_ui_url
from layertrack.viewer.server import ViewerServer


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="serve_local_trace.py",
        description="Show a trace in Perfetto beside its layer summary. Listens on 127.0.0.1 only; uploads nothing.",
    )
    parser.add_argument("--trace", type=Path, required=True, metavar="FILE", help="the trace; a report is optional")
    parser.add_argument("--port", type=_port, default=0, help="default: any free port")
    parser.add_argument("--ui-url", default=PUBLIC_UI, metavar="URL", help="the Perfetto UI (default: %(default)s)")
    parser.add_argument("--open", action="store_true", help="open the page in the default browser")
    flags = parser.parse_args(argv)
    return run(lambda: _serve(flags.trace, flags.port, flags.ui_url, flags.open))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port. Give 1 to 65535, or 0 for any free one.")
    return int(text)


def _serve(trace: Path, port: int, ui_url: str, open_browser: bool) -> int:
    _check_trace(trace)
    ui_url = checked_ui_url(ui_url)
    page = CurrentPage(trace, ui_url, on_built=_say_notices)
    # Ctrl-C is how a server is meant to end.
    with ViewerServer(page, port) as server, contextlib.suppress(KeyboardInterrupt):
        lines = [
            server.url,
            f"Your browser loads the Perfetto UI from {ui_url} and reads the trace from here. Nothing is uploaded.",
            "If this machine is remote, run this on your own, then open the same address:",
            f"  ssh -L {server.port}:127.0.0.1:{server.port} -N {socket.gethostname()}",
            "Press Ctrl-C to stop.",
        ]
        # In one write, so that a reader may take the first line and close the pipe.
        say_lines(lines)
        if open_browser:
            # Some browsers do not return until they are closed.
            threading.Thread(target=_open_browser, args=[server.url], daemon=True).start()
        page.get()  # may read the whole trace, so it comes after the address; an early request waits
        server.serve_forever()
    return 0


def _say_notices(page: ViewerPage) -> None:
    for notice in page.notices:
        say_lines([notice])


def _check_trace(trace: Path) -> None:
    if trace.is_dir():
        raise LayerTrackError(f"{trace} is a folder. Pass one trace in it to --trace.")
    if not trace.is_file():
        raise LayerTrackError(f"there is no file at {trace}. Pass the trace that add_layer_track.py wrote to --trace.")
    for suffix in REPORT_SUFFIXES:
        described = trace.parent / trace.name.removesuffix(suffix)
        if described != trace and described.suffix in (".json", ".gz") and described.is_file():
            raise LayerTrackError(f"{trace} is a report. Pass its trace instead: --trace {described}")
    with trace.open("rb") as file:
        if not file.read(1):
            raise LayerTrackError(f"{trace} is empty. Wait for the profiler to finish writing it, or capture again.")


def _open_browser(url: str) -> None:
    if not webbrowser.open(url):
        say("No browser could be started. Open the address above yourself.")
