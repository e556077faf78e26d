"""Which slice on a GPU row each flow event belongs to."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from layertrack.trace.index import Flow, GpuEvent

_LOOK_BACK = 32
_CLAIM = {"sync": 1, "annotation": 2}  # work comes first: a sync event's own flow is found by its correlation


def bind_flows(slices: list[GpuEvent], flows: list[Flow]) -> Iterator[tuple[Flow, GpuEvent]]:
    """For one row, whose slices are in order of start."""
    starts_ns = [event.start_ns for event in slices]
    bound: set[GpuEvent] = set()
    for flow in flows:
        # A graph's kernels share one id, and two kernels may share a start; both together are all but unique.
        at, owner = bisect_left(starts_ns, flow.time_ns), None
        for event in slices[at : at + _LOOK_BACK] if at + 1 < len(slices) and starts_ns[at + 1] == flow.time_ns else ():
            if event.start_ns == flow.time_ns and event.correlation == flow.id and (not owner or owner in bound):
                owner = event
        if owner:
            bound.add(owner)
        elif at < len(slices) and starts_ns[at] == flow.time_ns and slices[at].correlation == flow.id:
            owner = slices[at]
        elif owner := _slice_at(flow, slices, starts_ns):
            owner.has_flow_at_end |= flow.time_ns == owner.end_ns
        if owner:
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
    return min(running, key=lambda event: _CLAIM.get(event.category, 0)) if running else next(iter(begun), None)
