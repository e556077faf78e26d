"""Where the Perfetto UI is, and the patterns by which it finds a trace's rows."""

from __future__ import annotations

import re
from collections import Counter
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import urlsplit

from layertrack.errors import LayerTrackError
from layertrack.report.page_parts.markup import printable
from layertrack.trace.index import Gpu, RowId, TraceIndex

PUBLIC_UI = "https://ui.perfetto.dev"

# The origin goes into a Content-Security-Policy header, so it is held to what that can express.
_HOST_AND_PORT = re.compile(r"[A-Za-z0-9._-]+(:\d{1,5})?")
# With more rows of work than this, people scroll, and the guides must stay behind.
_MOST_UNPINNED_ROWS = 10


class GpuRows(NamedTuple):
    """Patterns are matched against Perfetto's labels: "python3 0", "GPU lane 1 (synthetic) 102"."""

    pid: str
    group: str
    busiest: str
    depth: int | None  # the rows from the group's top to its guides and busiest row; None if it is far


class Rows(NamedTuple):
    gpus: tuple[GpuRows, ...] = ()
    hosts: tuple[str, ...] = ()  # a pattern for each other group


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


def rows_of(index: TraceIndex) -> Rows:
    gpus = [gpu for gpu in index.gpus if gpu.work]
    hosts = {pid for pid, _ in (*index.threads, *index.frame_rows)} - {gpu.pid for gpu in gpus}
    return Rows(
        tuple(_gpu_rows(index, gpu) for gpu in gpus), tuple(sorted(_group_pattern(index, pid) for pid in hosts))
    )


def _gpu_rows(index: TraceIndex, gpu: Gpu) -> GpuRows:
    work = Counter(map(attrgetter("stream"), gpu.work))
    ((busiest, _),) = work.most_common(1)
    wanted = {busiest, *(event.stream for event in gpu.others if event.category == "guide")}
    # Perfetto v52 sorts rows by tid. Later ones put the guides first, which is no deeper.
    order = sorted({*work, *(event.stream for event in gpu.others)}, key=lambda tid: (isinstance(tid, str), tid))
    # Some vLLM captures give Python frames pid 0, as the GPU has: a stack of them then heads its group.
    shares_its_group = any(pid == gpu.pid for pid, _ in (*index.threads, *index.frame_rows))
    is_far = shares_its_group or len(work) > _MOST_UNPINNED_ROWS
    depth = None if is_far else 1 + max(map(order.index, wanted))
    return GpuRows(printable(str(gpu.pid)), _group_pattern(index, gpu.pid), _row_pattern(index, gpu, busiest), depth)


def _group_pattern(index: TraceIndex, pid: RowId) -> str:
    if isinstance(pid, str):
        # A text pid becomes the group's name, before a number of Perfetto's choosing: "[TP00] 0 6959".
        return rf"(^| ){_literal(pid)}( \d+)?$"
    # A row ends in a number too, and "stream 7 7" must not pass for the group of GPU 7.
    rows = "".join(f"(?!{_literal(name)} {pid}$)" for row, name in index.row_names.items() if row[1] in (pid, 0))
    return rf"^(?!Thread \d+$){rows}.* {pid if 0 <= pid < 2**32 else 0}$"


def _row_pattern(index: TraceIndex, gpu: Gpu, tid: RowId) -> str:
    name = index.row_names.get((gpu.pid, tid), tid)
    return rf"^{_literal(name)} \d+$" if isinstance(name, str) else f"^Thread {tid or _literal(str(gpu.pid))}$"


def _literal(text: str) -> str:
    return re.escape(printable(text))
