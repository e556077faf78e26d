"""Layers run one after another, and so do the kernels of one stream."""

from __future__ import annotations

from bisect import bisect_left
from itertools import compress, count, islice, pairwise
from operator import attrgetter, eq

from layertrack.evidence.model import Layer, Pass
from layertrack.trace.index import Gpu, GpuEvent

_EARLY = "some of its GPU work is recorded before the layer ahead of it, on the same stream"
_OVERLONG = "one of its kernels is recorded as outlasting many that follow it on its stream"
_TWICE = "some of its GPU work is recorded twice"
_FEWEST_OUTLASTED = 4  # a kernel that is launched early may end before the one ahead of it, but a few do not
_ROUNDING_NS = 1000  # two kernels this short can have equal times in an older trace
_start_of = attrgetter("start_ns")


def put_in_order(found: Pass) -> bool:
    """A prefetch on a side stream may run layers ahead. The guide then starts with the work that runs in its turn."""
    if found.direction != "forward" or all(a.start_ns < b.start_ns for a, b in pairwise(found.layers)):
        return True
    for earlier, later in pairwise(found.layers):
        if later.start_ns >= earlier.start_ns:
            continue
        turn_ns = max(_middle_ns(earlier), earlier.start_ns)
        if _middle_ns(later) <= turn_ns:
            return False
        streams = {event.stream for event in earlier.work if event.start_ns >= earlier.start_ns}
        if any(event.start_ns < earlier.start_ns and event.stream in streams for event in later.work):
            later.question(_EARLY)
        later.start_ns = min(event.start_ns for event in later.work if event.start_ns > turn_ns)
    return True


def _middle_ns(layer: Layer) -> int:
    return sorted(event.start_ns for event in layer.work)[len(layer.work) // 2]


def doubt_impossible_records(passes: list[Pass], gpu: Gpu) -> None:
    doubles = _recorded_twice(gpu.work)
    for found in passes:
        for layer in found.layers:
            if doubles and not doubles.isdisjoint(layer.work):
                layer.question(_TWICE)
        for layer, following in pairwise(found.layers):
            later = following.work[_FEWEST_OUTLASTED - 1 : _FEWEST_OUTLASTED]
            end_ns = max(event.end_ns for event in layer.work) if layer.anchor and layer.work else layer.end_ns
            if later and end_ns > later[0].end_ns and _outlasts_its_stream(layer, gpu):
                layer.question(_OVERLONG)


def _recorded_twice(work: list[GpuEvent]) -> set[GpuEvent]:
    record = attrgetter("end_ns", "stream", "name")
    ties = compress(count(), map(eq, map(_start_of, work), map(_start_of, islice(work, 1, None))))
    return {
        event
        for at in ties
        if record(work[at]) == record(work[at + 1]) and work[at].end_ns - work[at].start_ns > _ROUNDING_NS
        for event in work[at : at + 2]
    }


def _outlasts_its_stream(layer: Layer, gpu: Gpu) -> bool:
    longest = max(layer.work, key=attrgetter("end_ns"))
    first, end = (bisect_left(gpu.work, time_ns, key=_start_of) for time_ns in (longest.start_ns + 1, longest.end_ns))
    outlasted = (e for e in gpu.work[first:end] if e.stream == longest.stream and e.end_ns < longest.end_ns)
    return len(list(islice(outlasted, _FEWEST_OUTLASTED))) == _FEWEST_OUTLASTED
