"""Which slice on a GPU row each flow event belongs to."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from layertrack.trace.index import Flow, Gpu, GpuEvent, RowId

_LOOK_BACK = 32


def flows_with_slices(gpu: Gpu) -> Iterator[tuple[Flow, GpuEvent]]:
    rows: defaultdict[RowId, list[GpuEvent]] = defaultdict(list)
    for event in (*gpu.others, *gpu.implausible, *gpu.work):
        if event.stream in gpu.flows:
            rows[event.stream].append(event)
    for stream, slices in rows.items():
        slices.sort(key=attrgetter("start_ns"))
        starts_ns = [event.start_ns for event in slices]
        # A graph's kernels share one id, and two kernels may share a start; both together are all but unique.
        launched: defaultdict[tuple[int, object], list[GpuEvent]] = defaultdict(list)
        for event in slices:
            launched[event.start_ns, event.correlation].append(event)
        for flow in gpu.flows[stream]:
            if twins := launched.get((flow.time_ns, flow.id)):
                yield flow, twins.pop() if len(twins) > 1 else twins[0]
            elif owner := _slice_at(flow, slices, starts_ns):
                yield flow, owner


def _slice_at(flow: Flow, slices: list[GpuEvent], starts_ns: list[int]) -> GpuEvent | None:
    if flow.binds_to_next:
        first = bisect_left(starts_ns, flow.time_ns)
        following = slices[first : first + _LOOK_BACK]
        return next((event for event in following if event.category != "annotation"), None)
    end = bisect_right(starts_ns, flow.time_ns)
    begun = slices[max(end - _LOOK_BACK, 0) : end][::-1]
    running = [event for event in begun if flow.time_ns <= event.end_ns]
    # With nothing running, Perfetto binds to the last slice that began.
    return min(running, key=lambda event: event.category == "annotation") if running else next(iter(begun), None)
