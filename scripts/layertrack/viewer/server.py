"""Serves a page and a trace, or those of each rank, on 127.0.0.1, under a token."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import socket
import socketserver
import sys
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from layertrack.errors import LayerTrackError
from layertrack.viewer.current import CurrentPage, version_of

_ADDRESS = "127.0.0.1"
# The name is what defeats DNS rebinding. The port is free, since a tunnel may have another at its near end.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_ROUTES = ("", "trace", "hold")
_CHUNK_BYTES = 1 << 20


class ViewerServer(socketserver.ThreadingTCPServer):
    """Not an `HTTPServer`, which looks up the machine's name as it binds and can stall there."""

    daemon_threads = True
    # On Windows this option would let a second server share a busy port.
    allow_reuse_address = os.name != "nt"

    def __init__(self, pages: Mapping[str, CurrentPage], port: int) -> None:
        """`pages` are by rank. The one under "" is shown where an address names none."""
        self.pages = pages
        self.token = secrets.token_urlsafe(24)
        try:
            super().__init__((_ADDRESS, port), _Handler)
        except OSError as cause:
            reason = "it is in use" if cause.errno == errno.EADDRINUSE else cause.strerror
            raise LayerTrackError(
                f"cannot listen on port {port}: {reason}. Choose another --port, or leave it out to get a free one."
            ) from cause

    @property
    def port(self) -> int:
        return self.server_address[1]

    @property
    def url(self) -> str:
        return f"http://{_ADDRESS}:{self.port}/{self.token}/"

    def handle_error(self, request: socket.socket | tuple[bytes, socket.socket], client_address: Any) -> None:
        cause = sys.exc_info()[1]
        # A closed tab or a reload drops its connection; that is no fault.
        if not isinstance(cause, ConnectionError | TimeoutError):
            print(f"A request failed: {cause!a}. Reload the page to try again.", file=sys.stderr)


class _Handler(BaseHTTPRequestHandler):
    server: ViewerServer
    timeout = 120  # frees the thread of a client that has stopped reading

    def do_GET(self) -> None:
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0].strip()):
            self._send_text(HTTPStatus.FORBIDDEN, "This server answers only as 127.0.0.1 or localhost.")
            return
        path, _, query = self.path.partition("?")
        token, slash, name = path.removeprefix("/").partition("/")
        fields = parse_qs(query)
        page = self.server.pages.get(fields.get("rank", [""])[0])
        if not secrets.compare_digest(token.encode(), self.server.token.encode()) or name not in _ROUTES:
            self._send_text(HTTPStatus.NOT_FOUND, "Not found. Use the whole address that the command printed.")
        elif not slash:
            # The page finds the trace relative to its own folder.
            self._send_headers(HTTPStatus.FOUND, "text/plain", 0, {"Location": f"/{token}/"})
        elif not page:
            ranks = ", ".join(filter(None, self.server.pages)) or "none, since it was not given a folder"
            self._send_text(HTTPStatus.NOT_FOUND, f"There is no such rank. This viewer's ranks: {ranks}.")
        elif name == "trace":
            self._send_trace(page.trace, fields.get("version"))
        elif name == "hold":
            # No answer until the page gives up this request, with which it delays its load event.
            self.rfile.read(1)
        else:
            built = page.get()
            self._send(HTTPStatus.OK, "text/html", built.html, {"Content-Security-Policy": built.policy})

    do_HEAD = do_GET

    def _send_trace(self, trace: Path, versions: list[str] | None) -> None:
        """A page asks for the version that its summary was checked against."""
        try:
            file = trace.open("rb")
        except OSError as cause:
            self._send_text(
                HTTPStatus.GONE, f"The file can no longer be read ({cause.strerror}). Put it back and reload."
            )
            return
        with file:
            status = os.fstat(file.fileno())
            if versions and version_of(status) not in versions:
                self._send_text(HTTPStatus.CONFLICT, "The file has changed since this page was made. Reload the page.")
                return
            # Perfetto unpacks gzip itself, so the bytes go as they are, with no Content-Encoding.
            self._send_headers(HTTPStatus.OK, "application/octet-stream", status.st_size, {})
            if self.command == "GET":
                shutil.copyfileobj(file, self.wfile, _CHUNK_BYTES)

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self._send(status, "text/plain", f"{text}\n".encode(), {})

    def _send(self, status: HTTPStatus, text_type: str, body: bytes, headers: dict[str, str]) -> None:
        self._send_headers(status, f"{text_type}; charset=utf-8", len(body), headers)
        if self.command == "GET":
            self.wfile.write(body)

    def _send_headers(self, status: HTTPStatus, content_type: str, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {
            "Content-Type": content_type,
            "Content-Length": str(length),
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",  # the address holds the token
            "X-Content-Type-Options": "nosniff",
            "Cross-Origin-Resource-Policy": "same-origin",
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: a request line holds the token, or a stranger's text."""
