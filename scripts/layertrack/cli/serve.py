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
from layertrack.cli.folder_files import candidates
from layertrack.errors import DamagedTrace, LayerTrackError, NotAWorkerTrace, OtherTraceFormat
from layertrack.trace.sniff import require_json
from layertrack.trace.source import plain_chunks
from layertrack.viewer.current import CurrentPage
from layertrack.viewer.files import REPORT_SUFFIXES, views_among
from layertrack.viewer.page import ViewerPage
from layertrack.viewer.perfetto import PUBLIC_UI, checked_ui_url
from layertrack.viewer.server import ViewerServer


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="serve_local_trace.py",
        description="Show a trace in Perfetto beside its layer summary. Listens on 127.0.0.1 only; uploads nothing.",
    )
    parser.add_argument(
        "--trace",
        type=Path,
        required=True,
        metavar="FILE|FOLDER",
        help="a trace, with or without its report, or a folder of labelled ranks",
    )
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
    ui_url = checked_ui_url(ui_url)
    pages = _pages_of_folder(trace, ui_url) if trace.is_dir() else _pages_of_trace(trace, ui_url)
    # Ctrl-C is how a server is meant to end.
    with ViewerServer(pages, port) as server, contextlib.suppress(KeyboardInterrupt):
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
        pages[""].get()  # reads the whole trace, so it comes after the address; an early request waits
        server.serve_forever()
    return 0


def _say_notices(page: ViewerPage) -> None:
    for notice in page.notices:
        say_lines([notice])


def _pages_of_folder(folder: Path, ui_url: str) -> dict[str, CurrentPage]:
    views = views_among(candidates(folder))
    if not views:
        raise LayerTrackError(
            f"{folder} is a folder with no labelled trace. Run add_layer_track.py on it first, "
            "or pass one trace in it to --trace."
        )
    pages = {view.rank: CurrentPage(view.trace, ui_url, views, _say_notices) for view in views}
    return {"": pages[max(views, key=lambda view: view.is_late).rank], **pages}


def _pages_of_trace(trace: Path, ui_url: str) -> dict[str, CurrentPage]:
    if not trace.is_file():
        raise LayerTrackError(f"there is no file at {trace}. Pass the trace that add_layer_track.py wrote to --trace.")
    for suffix in REPORT_SUFFIXES:
        described = trace.parent / trace.name.removesuffix(suffix)
        if described != trace and described.suffix in (".json", ".gz") and described.is_file():
            raise LayerTrackError(f"{trace} is a report. Pass its trace instead: --trace {described}")
    with trace.open("rb") as file:
        if not file.read(1):
            raise LayerTrackError(f"{trace} is empty. Wait for the profiler to finish writing it, or capture again.")
    try:
        # The page explains damage, and Perfetto reads other formats too. It would open a web page as an empty trace.
        with contextlib.suppress(DamagedTrace, OtherTraceFormat), contextlib.closing(plain_chunks(trace)) as chunks:
            require_json(next(chunks, b"")[:512])
    except NotAWorkerTrace as error:
        raise LayerTrackError(f"{trace}: {error}") from None
    return {"": CurrentPage(trace, ui_url, on_built=_say_notices)}


def _open_browser(url: str) -> None:
    if not webbrowser.open(url):
        say("No browser could be started. Open the address above yourself.")
