"""The address that opens the Perfetto UI on the right rows."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from layertrack.errors import LayerTrackError
from layertrack.report.page_parts.markup import printable
from layertrack.trace.index import RowId

PUBLIC_UI = "https://ui.perfetto.dev"

# Perfetto matches these against a row's label: "Layer guide 1000", "python3 0", "Process 0".
_GUIDE_ROWS = "^Layer guide"
# A GPU's pid is its device index.
_LIKELY_GPU_GROUPS = r"(^| )(\d|1[0-5])$"
# The origin goes into a Content-Security-Policy header, so it is held to what that can express.
_HOST_AND_PORT = re.compile(r"[A-Za-z0-9._-]+(:\d{1,5})?")


def checked_ui_url(url: str) -> str:
    """The UI's address without a fragment, which is where Perfetto takes its own arguments."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and _HOST_AND_PORT.fullmatch(parts.netloc) and parts.port != 0:
            return parts._replace(path=parts.path or "/", fragment="").geturl()
    except ValueError:
        pass
    raise LayerTrackError(
        f"--ui-url {url!r} is not usable. Give http:// or https://, a host name or IPv4 address, and no password, "
        "such as http://localhost:10000."
    )


def origin_of(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def frame_url(ui_url: str, gpu_pids: Iterable[RowId]) -> str:
    """The page's script adds the window, which depends on the page's own address."""
    groups = "|".join(sorted(set(map(_group_pattern, gpu_pids)))) or _LIKELY_GPU_GROUPS
    commands = [
        {"id": "dev.perfetto.ExpandTracksByRegex", "args": [groups]},
        # Even with no report of them: a compacted or copied trace keeps its guides.
        {"id": "dev.perfetto.PinTracksByRegex", "args": [_GUIDE_ROWS]},
    ]
    return f"{ui_url}#!/viewer?mode=embedded&startupCommands={quote(json.dumps(commands), safe='')}"


def _group_pattern(pid: RowId) -> str:
    if isinstance(pid, str):
        # A text pid becomes the group's name, before a number of Perfetto's choosing: "[TP00] 0 6959".
        return rf"(^| ){re.escape(printable(pid))}( \d+)?$"
    return f"(^| ){pid if 0 <= pid < 2**32 else 0}$"
