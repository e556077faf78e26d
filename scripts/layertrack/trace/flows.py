"""Which slice on a GPU row each flow event belongs to."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from math import inf

from layertrack.trace.index import BoundFlows, Flows, GpuEvent

_LOOK_BACK = 32
_CLAIM = {"sync": 1, "annotation": 2}  # work comes first: a sync event's own flow is found by its correlation


def bind_flows(slices: list[GpuEvent], flows: Flows) -> BoundFlows:
    """For one row, whose slices are in order of start."""
    starts_ns: list[float] = [*(event.start_ns for event in slices), inf, inf]
    bound: set[GpuEvent] = set()
    owners: list[GpuEvent | None] = []
    at = 0
    for time_ns, flow_id, binds_to_next in zip(flows.times_ns, flows.ids, flows.bind_to_next, strict=True):
        # Most flows come in the order of their slices.
        at = at + 1 if starts_ns[at] < time_ns == starts_ns[at + 1] else bisect_left(starts_ns, time_ns)
        owner = None
        # A graph's kernels share one id, and two kernels may share a start; both together are all but unique.
        if starts_ns[at + 1] == time_ns:
            for event in slices[at : at + _LOOK_BACK]:
                is_free: bool = owner is not None and owner not in bound and not owner.place.flow_at
                if event.start_ns == time_ns and event.correlation == flow_id and not is_free:
                    owner = event
        if owner:
            bound.add(owner)
        elif starts_ns[at] == time_ns and slices[at].correlation == flow_id:
            owner = slices[at]
        else:
            owner = _next_slice(slices, at) if binds_to_next else _enclosing_slice(slices, starts_ns, time_ns)
            if owner and time_ns == owner.end_ns:
                owner.place = owner.place._replace(has_flow_at_end=True)
        owners.append(owner)
    return BoundFlows(flows.offsets, flows.places, owners)


def _next_slice(slices: list[GpuEvent], first: int) -> GpuEvent | None:
    return next((event for event in slices[first : first + _LOOK_BACK] if event.category != "annotation"), None)


def _enclosing_slice(slices: list[GpuEvent], starts_ns: list[float], time_ns: int) -> GpuEvent | None:
    end = bisect_right(starts_ns, time_ns)
    begun = slices[max(end - _LOOK_BACK, 0) : end][::-1]
    running = [event for event in begun if time_ns <= event.end_ns]
    # With nothing running, Perfetto binds to the last slice that began.
    return min(running, key=lambda event: _CLAIM.get(event.category, 0)) if running else next(iter(begun), None)
