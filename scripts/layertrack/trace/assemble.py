"""Sort indexed slices into GPUs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from itertools import filterfalse
from operator import attrgetter

from layertrack.trace.flows import bind_flows
from layertrack.trace.index import BoundFlows, Flows, Gpu, GpuEvent, Row, RowId, TraceIndex

HOUR_NS = 3600 * 10**9
_DAY_NS = 24 * HOUR_NS
_MANY = 32


def assemble_gpus(
    slices: Mapping[RowId, list[GpuEvent]],
    flows: Mapping[Row, Flows],
    devices: Mapping[RowId, RowId],
    index: TraceIndex,
) -> list[Gpu]:
    gpus = {}
    for pid, events in slices.items():
        events.sort(key=attrgetter("start_ns"))
        work = [event for event in events if event.category in ("kernel", "copy")]
        others = [event for event in events if event.category not in ("kernel", "copy")]
        if any(event.category == "guide" for event in others):
            index.categories.add("guide")
        if work:
            device = devices.get(pid, pid)
            gpus[pid] = Gpu(pid, device, _device_name(index, device), *_split_off_implausible(work), others)
            gpus[pid].flows_by_row = _bound_flows(events, {tid: own for (at, tid), own in flows.items() if at == pid})
    return sorted(gpus.values(), key=lambda gpu: (isinstance(gpu.pid, str), gpu.pid))


def _bound_flows(events: list[GpuEvent], flows: Mapping[RowId, Flows]) -> list[BoundFlows]:
    rows = defaultdict(list)
    for event in events if flows else ():
        rows[event.stream].append(event)
    return [bind_flows(slices, flows[tid]) for tid, slices in rows.items() if tid in flows]


def _device_name(index: TraceIndex, device: RowId) -> str:
    """ROCm lists the visible GPUs from 0 but numbers events by the machine's, so a name that all share will do."""
    listed = index.layout.metadata.get("deviceProperties")
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    own = [entry for entry in entries if entry.get("id") == device]
    names = {str(entry.get("name") or "") for entry in own[:1] or entries}
    return names.pop() if len(names) == 1 else ""


def _split_off_implausible(work: list[GpuEvent]) -> tuple[list[GpuEvent], list[GpuEvent]]:
    timed = [event for event in work if event.start_ns > 0] or work
    middle_ns = timed[len(timed) // 2].start_ns
    busy_ns = timed[-1].start_ns - timed[0].start_ns
    # A trace whose clock really starts at zero has its other work close by.
    zero_is_real = timed[0].start_ns <= max(busy_ns, 10**6)
    short_ns = min(10**8, busy_ns)
    starts_ns: defaultdict[RowId, list[int]] = defaultdict(list)

    def plausible(event: GpuEvent) -> bool:
        length_ns = event.end_ns - event.start_ns
        if event.start_ns <= 0 and not (zero_is_real and length_ns):
            return False
        if not 0 <= length_ns < HOUR_NS or abs(event.start_ns - middle_ns) > _DAY_NS:
            return False
        if length_ns < short_ns:
            return True
        for other in () if starts_ns else work:
            starts_ns[other.stream].append(other.start_ns)
        # A stream runs in order, so a long kernel cannot outlast dozens that follow it there.
        starts = starts_ns[event.stream]
        outlasted = bisect_left(starts, event.end_ns) - bisect_right(starts, event.start_ns)
        return len(work) < _MANY or (outlasted < _MANY and length_ns < max(10 * busy_ns, 10**10))

    first_ns, last_ns = max(middle_ns - _DAY_NS, 1), middle_ns + _DAY_NS
    unusual = [e for e in work if not (first_ns <= e.start_ns <= last_ns and 0 <= e.end_ns - e.start_ns < short_ns)]
    implausible = dict.fromkeys(filterfalse(plausible, unusual))
    return list(filterfalse(implausible.__contains__, work)), list(implausible)
