"""Pair the two ids of one host thread: some profilers record its launches under one and its frames under another."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from operator import attrgetter

from layertrack.trace.calls import KERNEL, call_kind
from layertrack.trace.index import Launch, Thread, TraceIndex

# A frame cannot open or close during a call of its own thread, but times may be rounded.
_MOST_CROSSED = 0.02
_ROUNDING_NS = 1000
# In how many separate frames the launches must fall. Another thread would cross the edge of one before long.
_FEWEST_FRAMES = 4
# Where the frames have launches of their own, the others must run in among these.
_FEWEST_FRAMES_AMONG_LAUNCHES = 16


def pair_threads(index: TraceIndex) -> None:
    framed = [thread for thread in index.threads.values() if thread.scopes or thread.backward_ops]
    bare = [
        t for t in index.threads.values() if t not in framed and any(call.work or call.kernel for call in t.launches)
    ]
    pairs = [
        (_fit(calls, frames), calls, frames) for calls in bare for frames in framed if calls.row[0] == frames.row[0]
    ]
    paired = set()
    for fit, calls, frames in sorted(pairs, key=lambda pair: -pair[0]):
        if fit and calls not in paired and frames not in paired:
            paired |= {calls, frames}
            for call in calls.launches:
                call.thread = frames.row
            frames.launches = sorted(frames.launches + calls.launches, key=attrgetter("start_ns"))
            calls.launches = []
            index.notes.append(
                f"The launches on thread {calls.row[1]} fit the frames of thread {frames.row[1]}, "
                "so the two ids were taken as one thread."
            )


def _fit(bare: Thread, framed: Thread) -> int:
    """How many of the frames' intervals hold launches, or 0 if the two cannot be one thread."""
    calls = [call for call in bare.launches if call_kind(call.name) == KERNEL]
    own = [call for call in framed.launches if call.work]
    if own and (len(calls) < _FEWEST_FRAMES_AMONG_LAUNCHES or not _streams(calls) & _streams(own)):
        return 0
    spans = [(span.start_ns, span.end_ns) for kind in (framed.scopes, framed.backward_ops, own) for span in kind]
    edges_ns = sorted(time_ns for span in spans for time_ns in span)
    places = [bisect_right(edges_ns, call.start_ns) for call in calls]
    crossed = sum(
        bisect_right(edges_ns, call.start_ns + _ROUNDING_NS) < bisect_left(edges_ns, call.end_ns - _ROUNDING_NS)
        for call in calls
    )
    intervals = len(set(places) - {0, len(edges_ns)})
    # An autograd thread runs while the frames wait for it, so all its launches of one step fall in one interval.
    fewest = max(_FEWEST_FRAMES_AMONG_LAUNCHES, len(calls) // 8) if own else _FEWEST_FRAMES
    return intervals if intervals >= fewest and crossed <= _MOST_CROSSED * len(calls) else 0


def _streams(calls: list[Launch]) -> set[object]:
    return {(event.pid, event.stream) for call in calls for event in call.work}
