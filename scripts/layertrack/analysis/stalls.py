"""Unusual idle time in one pass, and the host call that covers it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from layertrack.analysis.measure import Measured
from layertrack.analysis.own_time import start_of
from layertrack.trace.index import Launch, TraceIndex

_SHORTEST_NS = 50_000  # a host thread jitters by tens of microseconds
_LAYER_SHARE = 0.25  # of the layer's usual time
_DEVIATIONS = 8  # median absolute deviations: idle time has a long tail where the GPU waits for the host
_COVERS_SHARE = 0.5  # of the longest wait
_MOST_CALLS = 200  # searched back from the launch that ended the wait
# cuModuleLoadData, cuLibraryLoadData, cudaGraphInstantiateWithFlags, cudaFuncSetAttribute
_ONE_TIME_CALL = re.compile(r"(?:Module|Library)Load|GraphInstantiate|GraphUpload|Func[SG]etAttribute")


class Stall(NamedTuple):
    row: Measured
    idle_ns: int  # in the layer, and in the gap before it
    usual_ns: float
    host_call: str | None
    is_warm_up: bool


def stalls_of(rows: list[Measured], index: TraceIndex) -> Iterator[Stall]:
    """`rows` are the guides of one kind in one group."""
    later = [row for row in rows if row.guide.source.index]
    settled = later or rows  # the first pass may wait in every layer
    if len(settled) < 3:
        return
    usual_ns = median(map(_waited_ns, settled))
    scatter_ns = median(abs(_waited_ns(row) - usual_ns) for row in settled)
    share_ns = _LAYER_SHARE * median(row.time_ns for row in settled)
    limit_ns = usual_ns + max(_SHORTEST_NS, share_ns, _DEVIATIONS * scatter_ns)
    stalled = [row for row in rows if _waited_ns(row) >= limit_ns]
    recurring = {row.layer_id for row in stalled if row.guide.source.index}
    settles = 2 * len(recurring) < len({row.layer_id for row in later})
    for row in stalled:
        call = _host_call(row, index)
        only_at_first = settles and row.layer_id not in recurring
        is_warm_up = only_at_first or bool(call and _ONE_TIME_CALL.search(call))
        yield Stall(row, _waited_ns(row), usual_ns, call, is_warm_up)


def _waited_ns(row: Measured) -> int:
    return row.idle_ns + row.gap_ns


def _host_call(row: Measured, index: TraceIndex) -> str | None:
    clock, guide = row.clock, row.guide
    first = bisect_left(clock.starts_ns, guide.start_ns) + (not row.gap_ns)
    places = range(first, bisect_right(clock.starts_ns, guide.end_ns))
    place = max(places, key=clock.idle_before, default=0)
    late = clock.work[place]
    if not place or not late.launch:
        return None
    launch, ahead, wait_ns = late.launch, clock.work[place - 1].launch, clock.idle_before(place)

    def covered_ns(call: Launch) -> int:
        if ahead and call is not launch and call.start_ns > ahead.start_ns and "Synchronize" not in call.name:
            return call.end_ns - call.start_ns  # it held up the launch, however far ahead the host ran
        return min(call.end_ns, late.start_ns) - max(call.start_ns, late.start_ns - wait_ns)

    calls = index.threads[launch.thread].launches
    end = bisect_right(calls, launch.start_ns, key=start_of)
    call = max(calls[max(end - _MOST_CALLS, 0) : end], key=covered_ns, default=launch)
    return call.name if covered_ns(call) >= _COVERS_SHARE * wait_ns else None
