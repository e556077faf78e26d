"""Sort indexed slices into GPUs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter

from layertrack.trace.flows import bind_flows
from layertrack.trace.index import Flow, Gpu, GpuEvent, Row, RowId, TraceIndex

HOUR_NS = 3600 * 10**9
_MANY = 32


def assemble_gpus(
    slices: Mapping[RowId, list[GpuEvent]],
    flows: Mapping[Row, list[Flow]],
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
            rows = defaultdict(list)
            for event in events:
                rows[pid, event.stream].append(event)
            for row in rows.keys() & flows.keys():
                gpus[pid].flows += bind_flows(rows[row], flows[row])
    return sorted(gpus.values(), key=lambda gpu: (isinstance(gpu.pid, str), gpu.pid))


def _device_name(index: TraceIndex, device: RowId) -> str:
    listed = index.layout.metadata.get("deviceProperties")
    for properties in listed if isinstance(listed, list) else []:
        if isinstance(properties, dict) and properties.get("id") == device:
            return str(properties.get("name", ""))
    return ""


def _split_off_implausible(work: list[GpuEvent]) -> tuple[list[GpuEvent], list[GpuEvent]]:
    timed = [event for event in work if event.start_ns > 0] or work
    middle_ns = timed[len(timed) // 2].start_ns
    busy_ns = timed[-1].start_ns - timed[0].start_ns
    # A trace whose clock really starts at zero has its other work close by.
    zero_is_real = timed[0].start_ns <= max(busy_ns, 10**6)
    starts_ns = defaultdict(list)
    for event in work:
        starts_ns[event.stream].append(event.start_ns)

    def plausible(event: GpuEvent) -> bool:
        length_ns = event.end_ns - event.start_ns
        if event.start_ns <= 0 and not (zero_is_real and length_ns):
            return False
        if not 0 <= length_ns < HOUR_NS or abs(event.start_ns - middle_ns) > 24 * HOUR_NS:
            return False
        if length_ns < min(10**8, busy_ns):
            return True
        # A stream runs in order, so a long kernel cannot outlast dozens that follow it there.
        starts = starts_ns[event.stream]
        outlasted = bisect_left(starts, event.end_ns) - bisect_right(starts, event.start_ns)
        return len(work) < _MANY or (outlasted < _MANY and length_ns < max(10 * busy_ns, 10**10))

    verdicts = list(map(plausible, work))
    if all(verdicts):
        return work, []
    pairs = list(zip(work, verdicts, strict=True))
    return [event for event, sound in pairs if sound], [event for event, sound in pairs if not sound]
