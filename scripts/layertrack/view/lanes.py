"""Put a GPU's work on as few flat lanes as read naturally."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import filterfalse
from operator import attrgetter

from layertrack.errors import Refusal
from layertrack.evidence.names import is_communication
from layertrack.kernel_names import short_name
from layertrack.trace.index import Gpu, GpuEvent, RowId, TraceIndex
from layertrack.trace.times import microsecond_text

# Where a replay hands its chain from stream to stream, a kernel may start before the last one ends.
_HAND_OVER_SHARE = 0.4
_START = attrgetter("start_ns")
Clashes = dict[GpuEvent, list[GpuEvent]]


@dataclass(eq=False)
class _Lane:
    is_communication: bool
    events: list[GpuEvent] = field(default_factory=list)


def clash(earlier: GpuEvent, later: GpuEvent) -> bool:
    """Both in exact time and as Perfetto rounds it. Slices that start together nest, however short."""
    drawn_start_ns = later.start_ns + later.start_error_ns
    return (
        later.start_ns < earlier.end_ns
        # A flow at a kernel's very end would bind to a kernel that starts just then on the same lane.
        or drawn_start_ns < earlier.end_ns + earlier.end_error_ns + earlier.place.has_flow_at_end
        or drawn_start_ns <= earlier.start_ns + earlier.start_error_ns
    )


def hidden_on_own_stream(gpu: Gpu) -> int:
    """How many events partly overlap another on their row. Perfetto stacks them, or hid them before v57."""
    open_ends: defaultdict[RowId, list[int]] = defaultdict(list)
    hidden = 0
    for event in gpu.work:
        ends, start_ns = open_ends[event.stream], event.start_ns + event.start_error_ns
        while ends and ends[-1] <= start_ns:
            ends.pop()
        if ends and event.end_ns + event.end_error_ns > ends[-1]:
            hidden += 1
        else:
            ends.append(event.end_ns + event.end_error_ns)
    return hidden


def assign_lanes(gpu: Gpu, limit: int, index: TraceIndex) -> list[list[GpuEvent]]:
    """The lanes from top to bottom, each in time order."""
    clashes = _find_clashes(gpu, limit, index)
    scattered = gpu.stream_count() > limit
    for keep_communication_apart in (True, False):
        lanes = _pack(gpu.work, clashes, scattered=scattered, apart=keep_communication_apart)
        if len(lanes) <= limit:
            break
    else:
        lanes = _squeeze(gpu.work, lanes, limit)
    ordered = [sorted(lane, key=_START) for lane in lanes if lane]
    return sorted(ordered, key=len, reverse=True)


def _find_clashes(gpu: Gpu, limit: int, index: TraceIndex) -> Clashes:
    clashes: Clashes = {}
    running: list[GpuEvent] = []
    for event in gpu.work:
        if len(running) == 1 and not clash(running[0], event):  # by far the most common case
            running[0] = event
            continue
        overlapped = []
        for other in running:
            if clash(other, event):
                overlapped.append(other)
                clashes.setdefault(other, []).append(event)
        running = [*overlapped, event]
        if overlapped:
            if len(running) > limit:
                raise _too_many_at_once(gpu, running, limit, index)
            clashes[event] = overlapped
    return clashes


def _too_many_at_once(gpu: Gpu, events: list[GpuEvent], limit: int, index: TraceIndex) -> Refusal:
    running: list[GpuEvent] = []
    needed = 0
    for event in gpu.work:
        running = [*(other for other in running if clash(other, event)), event]
        if (needed := max(needed, len(running))) > 1000:
            break
    time_ns = events[-1].start_ns
    return Refusal(
        [
            f"GPU {gpu.pid} runs {len(events)} events at once at {index.relative_ms(time_ns):,.3f} ms "
            f"(ts {microsecond_text(time_ns)}), more than the {limit} that fit side by side:",
            *(f"  stream {event.stream}: {short_name(event.name)}" for event in events[:12]),
            f"Pass --max-gpu-lanes {needed} or more, or leave it off add_layer_track.py to label without compaction.",
        ]
    )


def _pack(work: list[GpuEvent], clashes: Clashes, *, scattered: bool, apart: bool) -> list[list[GpuEvent]]:
    """Whole streams share a lane when they never run together, which also mends a scattered chain."""
    streams: defaultdict[RowId, list[GpuEvent]] = defaultdict(list)
    for event in work:
        streams[event.stream].append(event)
    lanes: list[_Lane] = []
    lane_of: dict[GpuEvent, _Lane] = {}
    groups = [(apart and _mostly_communication(events), events) for events in streams.values()]
    while groups:
        spilled: defaultdict[bool, list[GpuEvent]] = defaultdict(list)
        for kind, events in sorted(groups, key=lambda group: -len(group[1])):
            strand, overlapping = _flat_strand(events, clashes)
            clashing = list(filter(clashes.__contains__, strand))
            blocked = _blocked_by_lane(clashing if lanes else [], clashes, lane_of)
            allowed = _HAND_OVER_SHARE * len(strand) if scattered else 0
            fitting = (lane for lane in lanes if lane.is_communication == kind and len(blocked[lane]) <= allowed)
            if (lane := next(fitting, None)) is None:
                lanes.append(lane := _Lane(kind))
            spilled[kind] += overlapping
            spilled[kind] += filter(blocked[lane].__contains__, clashing)
            lane.events += filterfalse(blocked[lane].__contains__, strand)
            lane_of.update(dict.fromkeys(filterfalse(blocked[lane].__contains__, clashing), lane))
        groups = [(kind, sorted(events, key=_START)) for kind, events in spilled.items() if events]
    return [lane.events for lane in lanes]


def _blocked_by_lane(
    events: list[GpuEvent], clashes: Clashes, lane_of: dict[GpuEvent, _Lane]
) -> defaultdict[_Lane, set[GpuEvent]]:
    """For each lane, those of the events that overlap some event on it."""
    blocked = defaultdict(set)
    for event in events:
        for other in clashes[event]:
            if other in lane_of:
                blocked[lane_of[other]].add(event)
    return blocked


def _mostly_communication(events: list[GpuEvent]) -> bool:
    return 2 * sum(map(is_communication, map(attrgetter("name"), events))) >= len(events)


def _flat_strand(events: list[GpuEvent], clashes: Clashes) -> tuple[list[GpuEvent], list[GpuEvent]]:
    """The events that fit on one lane, and those that overlap them."""
    strand: list[GpuEvent] = []
    overlapping = []
    for event in events:
        if strand and event in clashes and strand[-1] in clashes[event]:
            overlapping.append(event)
        else:
            strand.append(event)
    return strand, overlapping


def _squeeze(work: list[GpuEvent], packed: list[list[GpuEvent]], limit: int) -> list[list[GpuEvent]]:
    """Taken in time order, every event finds a free lane. It takes its own where it can."""
    homes = {event: at for at, lane in enumerate(sorted(packed, key=len, reverse=True)[:limit]) for event in lane}
    lanes: list[list[GpuEvent]] = [[] for _ in range(limit)]
    last_lane: dict[RowId, int] = {}
    for event in work:
        choices = (homes.get(event), last_lane.get(event.stream), *reversed(range(limit)))
        at = next(at for at in choices if at is not None and not (lanes[at] and clash(lanes[at][-1], event)))
        lanes[at].append(event)
        last_lane[event.stream] = at
    return lanes


def nesting_rows(events: Iterable[GpuEvent]) -> list[list[GpuEvent]]:
    """Rows on which slices may nest but never partly overlap, so that Perfetto shows them all."""
    rows: list[tuple[list[GpuEvent], list[GpuEvent]]] = []  # each row's events, and those still open
    for event in sorted(events, key=lambda event: (event.start_ns, -event.end_ns)):
        row = next((row for row in rows if _nests(event, row[1])), None)
        if row is None:
            rows.append(row := ([], []))
        row[0].append(event)
        row[1].append(event)
    return [members for members, _ in rows]


def _nests(event: GpuEvent, still_open: list[GpuEvent]) -> bool:
    while still_open and not clash(still_open[-1], event):
        still_open.pop()
    if not still_open:
        return True
    outer = still_open[-1]
    return event.end_ns <= outer.end_ns and event.end_ns + event.end_error_ns <= outer.end_ns + outer.end_error_ns
