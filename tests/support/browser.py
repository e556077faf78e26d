"""The viewer as a user runs it: its own process, the local Perfetto UI, and headless Chromium with no network."""

import contextlib
import functools
import http.server
import os
import socket
import socketserver
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.tools import require

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
# The Perfetto UI probes port 9001 and a Google host. Requests are aborted as well, in `new_page`.
OFFLINE_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
]
# Gives the local Perfetto frame a process of its own, as the public UI's has.
ISOLATION_FLAGS = ["--site-per-process", "--enable-features=StrictOriginIsolation"]
PATIENCE_MS = 120_000
IS_LOADED = "() => Boolean(window.app?.trace && !app.isLoadingTrace && document.querySelector('.pf-track__header'))"
# The rows with slices that lie whole on the screen, from the top. Perfetto v52 also draws a pinned row's unseen group.
ROWS_IN_VIEW = """() => [...document.querySelectorAll('.pf-track__header')].flatMap((row) => {
    const { left, top, bottom } = row.getBoundingClientRect();
    const isShown = [top + 2, bottom - 2].every((y) => row.contains(document.elementFromPoint(left + 20, y)));
    return isShown && bottom - top > 20 ? [row.parentElement.getAttribute('ref').split('/').at(-1)] : [];
})"""
# Loading replaces Perfetto's arguments in a new history entry, which the viewer steps back from.
BACK_AT_ITS_FIRST_ADDRESS = "() => location.hash.includes('startupCommands')"
WINDOW_NS = """() => {
    const { start, end } = app.trace.timeline.visibleWindow.toTimeSpan();
    return [`${start}`, `${end}`];
}"""


def run_script(name, *arguments):
    command = [sys.executable, SCRIPTS / name, *map(str, arguments)]
    environment = {**os.environ, "PYTHONUTF8": "1"}
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, env=environment)


@dataclass
class Viewer:
    process: subprocess.Popen
    url: str

    @property
    def port(self):
        return urlsplit(self.url).port

    @property
    def path(self):
        return urlsplit(self.url).path

    def stop(self, signal_number=None):
        """Returns the rest of stdout, and stderr."""
        if signal_number is None:
            self.process.terminate()
        else:
            self.process.send_signal(signal_number)
        self.process.wait(60)
        return self.process.stdout.read(), self.process.stderr.read()


@contextlib.contextmanager
def viewer(trace, *flags, **options):
    command = [sys.executable, SCRIPTS / "serve_local_trace.py", "--trace", trace, *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", errors="replace", **pipes, **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            yield Viewer(process, url)
        finally:
            process.kill()


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def site(folder):
    """Serves a folder on a free loopback port, and yields its address."""
    handler = functools.partial(QuietFiles, directory=folder)
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as port:
        yield f"http://127.0.0.1:{port}/"


def forwarded(port):
    """Passes bytes between a new loopback port, which it yields, and this one, as `ssh -L` does."""

    def carry(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=carry, args=[self.request, far], daemon=True).start()
                carry(far, self.request)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    server.daemon_threads = True
    return serving(server)


@contextlib.contextmanager
def chromium():
    program = require("chromium")
    require("playwright")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS + ISOLATION_FLAGS) as one,
    ):
        yield one


@contextlib.contextmanager
def new_page(browser, allowed, **options):
    """A page that can reach only addresses that start with one of `allowed`."""
    options = {"viewport": {"width": 1500, "height": 850}, "service_workers": "block", **options}
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.route(lambda url: not url.startswith(tuple(allowed)), lambda route: route.abort())
        yield context.new_page()


class PerfettoFrame:
    """What the Perfetto UI inside a viewer's page shows, once it has loaded the trace."""

    def __init__(self, page):
        self.frame = page.wait_for_selector("iframe").content_frame()
        # Loading includes the startup commands. Perfetto's own waitForPerfettoIdle() can hang when it is idle already.
        self.frame.wait_for_function(IS_LOADED, polling=100)

    def pinned_rows(self):
        """Only those that draw: Perfetto also pins each thread's unseen group, which has the same name."""
        return self.frame.evaluate("""() => app.trace.workspace.pinnedTracks
            .filter((row) => app.trace.tracks.getTrack(row.uri)).map((row) => row.name)""")

    def wait_for_rows(self, *prefixes):
        """Until rows that start so are on the screen, in this order. Pinned rows scroll into place."""
        self.frame.wait_for_function(
            f"""(prefixes) => !({ROWS_IN_VIEW})().reduce(
                (left, row) => (left.length && row.startsWith(left[0]) ? left.slice(1) : left), prefixes).length""",
            arg=prefixes,
            polling=100,
        )

    def window_ns(self):
        return tuple(map(int, self.frame.evaluate(WINDOW_NS)))

    def wait_for_window_under(self, duration_ns):
        self.frame.wait_for_function(f"() => app.trace.timeline.visibleWindow.duration < {duration_ns}", polling=100)

    def window_after(self, action):
        """Does something that should move the visible window, and returns the new window."""
        before = self.window_ns()
        action()
        self.frame.wait_for_function(
            """([before_start, before_end]) => {
                const { start, end } = app.trace.timeline.visibleWindow.toTimeSpan();
                return `${start}` !== before_start || `${end}` !== before_end;
            }""",
            arg=list(map(str, before)),
            polling=20,
        )
        return self.window_ns()


def assert_fills(window, span, share):
    """The span lies in the middle of the window and takes about this share of it."""
    length = span[1] - span[0]
    assert abs(sum(window) - sum(span)) / 2 < 0.02 * length
    assert length / (window[1] - window[0]) == pytest.approx(share, abs=0.03)
