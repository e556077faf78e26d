"""Launches whose work is not in the trace."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from layertrack.evidence.audit.make_up import MakeUps
from layertrack.evidence.model import Layer, Pass
from layertrack.trace.calls import KERNEL, REPLAY, call_kind
from layertrack.trace.index import Launch, Row, Thread, TraceIndex

_LOST = "the GPU work of some of its launches is not in the trace"
_start_of = attrgetter("start_ns")


class LostCalls:
    def __init__(self, index: TraceIndex) -> None:
        self._threads = index.threads
        self._times_ns = {row: lost for row, thread in index.threads.items() if (lost := list(_lost_ns(thread)))}

    def doubt(self, passes: list[Pass], make_ups: MakeUps) -> None:
        """A scope shows whose a lost launch is. Without one, a layer beside it is cleared by a like layer."""
        if not self._times_ns:
            return
        suspects: set[Layer] = set()
        for found in passes:
            for layer in found.layers:
                if layer.scope and self._any_between(*layer.scope):
                    layer.question(_LOST)
            if not found.layers[0].scope:
                suspects.update(self._beside_a_loss(found))
        cleared = {
            make_ups.of(layer) for found in passes for layer in found.layers if suspects and layer not in suspects
        }
        for layer in suspects:
            if make_ups.of(layer) not in cleared:
                layer.question(_LOST)

    def _any_between(self, thread: Row, start_ns: int, end_ns: int) -> bool:
        times_ns = self._times_ns.get(thread, [])
        return bisect_left(times_ns, start_ns) < bisect_left(times_ns, end_ns)

    def _beside_a_loss(self, found: Pass) -> Iterator[Layer]:
        threads = Counter(event.launch.thread for event in found.layers[len(found.layers) // 2].work if event.launch)
        if not threads or (thread := threads.most_common(1)[0][0]) not in self._times_ns:
            return
        for layer in found.layers:
            # A replay's kernels are not launched one by one, so the calls around it say nothing of them.
            calls = [call for call in {event.launch for event in layer.work} if call and call.thread == thread]
            if len(calls) > 1 and self._any_between(thread, *_reach_ns(self._threads[thread], calls)):
                yield layer


def _lost_ns(thread: Thread) -> Iterator[int]:
    """A runtime call and the driver call inside it share one id, and only one of them is given the work."""
    idle = [call for call in thread.launches if not call.work and call_kind(call.name) in (KERNEL, REPLAY)]
    for call in idle:
        first = bisect_left(thread.launches, call.start_ns, key=_start_of)
        if not any(other.work and _are_one(call, other) for other in thread.launches[max(first - 2, 0) : first + 4]):
            yield call.start_ns


def _are_one(call: Launch, other: Launch) -> bool:
    inner, outer = sorted((call, other), key=lambda each: each.end_ns - each.start_ns)
    return outer.start_ns <= inner.start_ns < inner.end_ns <= outer.end_ns


def _reach_ns(thread: Thread, calls: list[Launch]) -> tuple[int, int]:
    """From the launch before these calls to the launch after them, both included."""
    launches = thread.launches
    first = bisect_left(launches, min(map(_start_of, calls)), key=_start_of) - 1
    last = bisect_right(launches, max(map(_start_of, calls)), key=_start_of)
    while first > 0 and not call_kind(launches[first].name):
        first -= 1
    while last < len(launches) - 1 and not call_kind(launches[last].name):
        last += 1
    return launches[max(first, 0)].start_ns, launches[min(last, len(launches) - 1)].start_ns + 1
