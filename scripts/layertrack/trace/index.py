"""The events that matter, as small records with their byte offsets."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from layertrack.trace.places import Place
from layertrack.trace.scanner import Layout
from layertrack.trace.spool import Spool

RowId = int | str  # a pid or a tid
Row = tuple[RowId, RowId]
MODULE_PREFIX = "nn.Module: "
# The Python frames that show a step's stages. No other frame is kept, apart from module calls.
STAGE_FUNCTIONS = (
    *("propose", "propose_draft_token_ids", "draft", "draft_forward"),
    *("draft_extend", "draft_extend_after_decode", "draft_extend_for_decode", "draft_extend_for_prefill"),
    *("sample", "sample_tokens", "clip_grad_norm_"),
)
start_of, end_of, name_of = attrgetter("start_ns"), attrgetter("end_ns"), attrgetter("name")
_PAGE_BITS = 14
_IN_PAGE = (1 << _PAGE_BITS) - 1
_OFFSETS_IN_PAGE = list(range(_IN_PAGE + 1))


@dataclass(slots=True, eq=False)
class Launch:
    """A runtime or driver call on the host."""

    start_ns: int
    end_ns: int
    thread: Row
    name: str
    correlation: object
    kernel: str | None  # ROCm names the kernel on the call, even during graph capture
    offset: int
    work: list[GpuEvent]


@dataclass(slots=True, eq=False)
class GpuEvent:
    """A slice on a GPU row."""

    start_ns: int
    end_ns: int
    name: str
    pid: RowId
    stream: RowId
    category: str  # kernel, copy, annotation, sync, guide or other
    correlation: object
    page_offset: int  # these two come from split_offset
    offset_in_page: int
    place: Place
    start_error_ns: int  # how far Perfetto's rounding moves each end
    end_error_ns: int
    grid: str = ""  # such as 132x1x1, where it was recorded
    module_path: str | None = None
    launch: Launch | None = None

    @property
    def offset(self) -> int:
        return self.page_offset + self.offset_in_page


def split_offset(offset: int) -> tuple[int, int]:
    """Two numbers that many events share take less memory than one number for each."""
    return _page_offset(offset >> _PAGE_BITS), _OFFSETS_IN_PAGE[offset & _IN_PAGE]


@lru_cache(2)
def _page_offset(page: int) -> int:
    return page << _PAGE_BITS


@dataclass(slots=True, eq=False)
class Scope:
    """A module call or an annotation on a host thread."""

    start_ns: int
    end_ns: int
    name: str


class AutogradOp(NamedTuple):
    start_ns: int
    end_ns: int
    sequence_number: int | None


@dataclass(slots=True, eq=False)
class Flows:
    """The flow events of one row, in columns."""

    times_ns: list[int] = field(default_factory=list)
    ids: list[object] = field(default_factory=list)
    bind_to_next: list[bool] = field(default_factory=list)
    offsets: array[int] = field(default_factory=lambda: array("q"))
    places: list[Place] = field(default_factory=list)

    def add(self, time_ns: int, flow_id: object, binds_to_next: bool, offset: int, place: Place) -> None:
        self.times_ns.append(time_ns)
        self.ids.append(flow_id)
        self.bind_to_next.append(binds_to_next)
        self.offsets.append(offset)
        self.places.append(place)


class BoundFlows(NamedTuple):
    """The flow events of one row, and the slice that each binds to."""

    offsets: array[int]
    places: list[Place]
    owners: list[GpuEvent | None]


@dataclass(eq=False)
class Thread:
    row: Row
    launches: list[Launch] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)
    stage_frames: list[Scope] = field(default_factory=list)  # calls of STAGE_FUNCTIONS
    backward_ops: list[AutogradOp] = field(default_factory=list)
    forward_op_starts_ns: dict[int, int] = field(default_factory=dict)  # by sequence number


class Unjoined(NamedTuple):
    """A run of work on one stream, whose launches the trace does not settle."""

    work: list[GpuEvent]
    before: GpuEvent | None  # the nearest work on that stream that has a launch
    after: GpuEvent | None
    is_disputed: bool  # some of it has the id of a launch that cannot be its own


@dataclass(eq=False)
class Gpu:
    pid: RowId
    device: RowId
    name: str = ""
    work: list[GpuEvent] = field(default_factory=list)  # kernels and copies, by start time
    implausible: list[GpuEvent] = field(default_factory=list)  # work at time zero, or of absurd length
    others: list[GpuEvent] = field(default_factory=list)
    flows_by_row: list[BoundFlows] = field(default_factory=list)
    host_pid: RowId | None = None
    unjoined: list[Unjoined] = field(default_factory=list)

    def stream_count(self) -> int:
        return len({event.stream for event in self.work})

    def flows(self) -> Iterator[tuple[int, Place, GpuEvent]]:
        """The offset and place of each flow event, with its slice. A flow within a slice's `place` is not here."""
        for row in self.flows_by_row:
            yield from compress(zip(*row, strict=True), row.owners)


@dataclass(eq=False)
class TraceIndex:
    path: Path
    layout: Layout
    spool: Spool = field(default_factory=Spool)
    file_sha256: str = ""
    plain_sha256: str = ""
    plain_size: int = 0  # of the bytes under that hash; a damaged file may not be read to its end
    origin_ns: int = 0
    event_count: int = 0  # every entry of traceEvents
    gpus: list[Gpu] = field(default_factory=list)
    threads: dict[Row, Thread] = field(default_factory=dict)
    # Where each `fwdbwd` flow starts and ends: (forward thread, time, backward thread, time).
    backward_links: list[tuple[Row, int, Row, int]] = field(default_factory=list)
    synchronized_until_ns: dict[RowId, int] = field(default_factory=dict)  # by host pid
    profiler_switches_ns: dict[RowId, list[int]] = field(default_factory=dict)  # its starts and stops, by host pid
    rows: set[Row] = field(default_factory=set)
    frame_rows: set[Row] = field(default_factory=set)  # those that hold Python frames
    row_names: dict[Row, str] = field(default_factory=dict)
    sort_indexes: dict[Row, int] = field(default_factory=dict)
    process_names: dict[RowId, str] = field(default_factory=dict)
    categories: set[str] = field(default_factory=set)
    unreadable_events: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @property
    def distributed(self) -> dict[str, Any]:
        """The file's distributedInfo, as written: rank, world_size and pg_config."""
        stated = self.layout.metadata.get("distributedInfo")
        return stated if isinstance(stated, dict) else {}

    def relative_ms(self, time_ns: int) -> float:
        return (time_ns - self.origin_ns) / 1e6


def summed_ns(events: Collection[GpuEvent]) -> int:
    """Their durations, overlaps and all."""
    return sum(map(end_of, events)) - sum(map(start_of, events))
