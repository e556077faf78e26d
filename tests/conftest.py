"""Fixtures that the browser tests share."""

import contextlib

import pytest

from support.browser import chromium, new_page, site, viewer
from support.perfetto import ui_folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as one:
        yield one


@pytest.fixture(scope="module")
def ui_url():
    with site(ui_folder()) as url:
        yield url


@pytest.fixture(scope="module")
def stand_in_url(tmp_path_factory):
    """Answers as Perfetto does and draws nothing, for tests of what lies around it."""
    folder = tmp_path_factory.mktemp("stand-in")
    (folder / "index.html").write_text("<script>onmessage = () => parent.postMessage('PONG', '*')</script>")
    with site(folder) as url:
        yield url


@pytest.fixture(scope="module")
def opened(browser, ui_url):
    @contextlib.contextmanager
    def open_viewer(trace, address="", *, ui_url=ui_url, ui_is_reachable=True, prepare=lambda page: None, **options):
        with (
            viewer(trace, "--ui-url", ui_url) as server,
            new_page(browser, [server.url, ui_url] if ui_is_reachable else [server.url], **options) as page,
        ):
            prepare(page)
            page.goto(server.url + address)
            yield page

    return open_viewer
