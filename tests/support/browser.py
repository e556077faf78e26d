"""The viewer as a user runs it: its own process, the local Perfetto UI, and headless Chromium with no network."""

import contextlib
import functools
import http.server
import os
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
def site(folder):
    """Serves a folder on a free loopback port, and yields its address."""
    handler = functools.partial(QuietFiles, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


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
        self.frame.wait_for_function("() => window.app?.trace && !app.isLoadingTrace", polling=100)

    def pinned_rows(self):
        """Only those that draw: Perfetto also pins each thread's unseen group, which has the same name."""
        return self.frame.evaluate("""() => app.trace.workspace.pinnedTracks
            .filter((row) => app.trace.tracks.getTrack(row.uri)).map((row) => row.name)""")

    def open_rows(self):
        """The names of the rows that no collapsed group hides, from the top."""
        return self.frame.evaluate("""() => {
            const inside = (group) => group.children.flatMap((row) => [
                ...(row.headless ? [] : [row.name]), ...(row.headless || row.expanded ? inside(row) : [])]);
            return inside(app.trace.workspace.tracks);
        }""")

    def window_ns(self):
        span = self.frame.evaluate("""() => {
            const { start, end } = app.trace.timeline.visibleWindow.toTimeSpan();
            return [`${start}`, `${end}`];
        }""")
        return tuple(map(int, span))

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
