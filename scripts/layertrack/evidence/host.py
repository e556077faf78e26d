"""What the host side says about a launch: its step, its model call, and whether autograd made it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.evidence.step_names import step_phase
from layertrack.evidence.unclosed import closed_frames
from layertrack.trace.calls import call_kind
from layertrack.trace.index import MODULE_PREFIX, Launch, Scope, Thread, TraceIndex, start_of

Value = TypeVar("Value")
# cudaLaunchKernel, cuLaunchKernelEx, hipGraphLaunch; not cudaLaunchHostFunc
_LAUNCHES_KERNELS = re.compile(r"Launch(?!Host)")
# Stopping and starting a profiler takes longer than this, and the step from one layer to the next far less.
_PAUSE_NS = 20_000_000
_EVER_NS = 2**100


class Window(NamedTuple):
    """Scopes with no pause between them. At a pause, one capture may have closed and another opened."""

    start_ns: int
    end_ns: int
    scopes: list[Scope]


class Spans(Generic[Value]):
    """The innermost of nested or disjoint spans at a time."""

    def __init__(self, spans: Iterable[tuple[int, int, Value]]) -> None:
        self._times: list[int] = []
        self._values: list[Value | None] = []
        open_spans: list[tuple[int, Value]] = []
        for start_ns, end_ns, value in sorted(spans, key=lambda span: (span[0], -span[1])):
            self._close(open_spans, start_ns)
            open_spans.append((min(end_ns, open_spans[-1][0]) if open_spans else end_ns, value))
            self._times.append(start_ns)
            self._values.append(value)
        self._close(open_spans, float("inf"))

    def _close(self, open_spans: list[tuple[int, Value]], until_ns: float) -> None:
        while open_spans and open_spans[-1][0] <= until_ns:
            self._times.append(open_spans.pop()[0])
            self._values.append(open_spans[-1][1] if open_spans else None)

    def at(self, time_ns: int) -> Value | None:
        position = bisect_right(self._times, time_ns)
        return self._values[position - 1] if position else None


@cache
def launches_kernels(call_name: str) -> bool:
    return bool(_LAUNCHES_KERNELS.search(call_name))


def outermost(scopes: Iterable[Scope]) -> list[Scope]:
    """`scopes` are in order of start, the longer first."""
    kept: list[Scope] = []
    for scope in scopes:
        if not kept or scope.start_ns >= kept[-1].end_ns:
            kept.append(scope)
    return kept


def launches_between(thread: Thread, start_ns: int, end_ns: int) -> list[Launch]:
    first = bisect_left(thread.launches, start_ns, key=start_of)
    return thread.launches[first : bisect_left(thread.launches, end_ns, first, key=start_of)]


def instance_of(scope_name: str) -> tuple[str, int]:
    """A module scope's class, and which instance of it this is. Any other scope is its own instance 0."""
    name, _, number = scope_name.rpartition("_")
    is_numbered = scope_name.startswith(MODULE_PREFIX) and number.isdecimal() and len(number) < 10
    return (name, int(number)) if is_numbered else (scope_name, 0)


class HostThread:
    def __init__(self, thread: Thread, index: TraceIndex, recorded_names: Callable[[], set[str]]) -> None:
        self.thread, self.recorded_names = thread, recorded_names
        self.scopes, self.unsure_scopes = closed_frames(thread.scopes, self._count_launches)
        self._switches_ns = index.profiler_switches_ns.get(thread.row[0], [])
        self.last_switch_ns = max(self._switches_ns, default=0)
        self.backward = Spans((op.start_ns, op.end_ns, op) for op in thread.backward_ops)
        self.forward_scopes = [scope for scope in self.scopes if not self.backward.at(scope.start_ns)]
        steps = [scope for scope in self.scopes if step_phase(scope.name) and not self.is_cut(scope)]
        self.steps = Spans((scope.start_ns, scope.end_ns, scope) for scope in steps)
        models = outermost(scope for scope in self.forward_scopes if scope.name.startswith(MODULE_PREFIX))
        whole = (scope for scope in models if not self.is_cut(scope) and not self._is_clipped(scope))
        self.models = Spans((scope.start_ns, scope.end_ns, scope) for scope in whole)
        self._phases = Spans(
            (scope.start_ns, scope.end_ns, phase)
            for scope in self.scopes
            if (phase := step_phase(scope.name)) and phase != UNKNOWN_PHASE
        )

    def is_cut(self, scope: Scope) -> bool:
        """Frames that were running when the profiler started or stopped are recorded, but only in part."""
        return any(scope.start_ns < time_ns < scope.end_ns for time_ns in self._switches_ns)

    def _is_clipped(self, model: Scope) -> bool:
        """A tool that trims a trace makes all the scopes that cross one of its edges start, or end, together."""
        scopes = self.window_at(model.start_ns).scopes
        if len(scopes) > 1 and model.start_ns == scopes[0].start_ns == scopes[1].start_ns:
            return True
        return model.end_ns >= scopes[-1].start_ns and sum(scope.end_ns == model.end_ns for scope in scopes) > 1

    def _count_launches(self, start_ns: int, end_ns: int) -> int:
        return sum(bool(call_kind(call.name)) for call in launches_between(self.thread, start_ns, end_ns))

    @cached_property
    def windows(self) -> list[Window]:
        pauses = [pair for pair in pairwise(outermost(self.scopes)) if self._pauses_between(*pair)]
        starts_ns = [-_EVER_NS, *(later.start_ns - _PAUSE_NS for _, later in pauses)]
        ends_ns = [*(earlier.end_ns + _PAUSE_NS for earlier, _ in pauses), _EVER_NS]
        cuts = [bisect_left(self.scopes, time_ns, key=attrgetter("start_ns")) for time_ns in (*starts_ns, _EVER_NS)]
        return [Window(starts_ns[at], ends_ns[at], self.scopes[cuts[at] : cuts[at + 1]]) for at in range(len(ends_ns))]

    def _pauses_between(self, earlier: Scope, later: Scope) -> bool:
        name, number = instance_of(earlier.name)
        if later.start_ns - earlier.end_ns <= _PAUSE_NS or instance_of(later.name) == (name, number + 1):
            return False
        busy: list[Scope | Launch] = [earlier, *launches_between(self.thread, earlier.end_ns, later.start_ns), later]
        return any(right.start_ns - left.end_ns > _PAUSE_NS for left, right in pairwise(busy))

    def window_at(self, time_ns: int) -> Window:
        return self.windows[bisect_right(self.windows, time_ns, key=attrgetter("start_ns")) - 1]

    def phase_at(self, time_ns: int) -> str:
        return self._phases.at(time_ns) or UNKNOWN_PHASE


class Host:
    def __init__(self, index: TraceIndex) -> None:
        self.index = index
        names = cache(lambda: {scope.name for thread in index.threads.values() for scope in thread.scopes})
        self.threads = {row: HostThread(thread, index, names) for row, thread in index.threads.items()}

    def phase_of(self, launch: Launch | None) -> str:
        return self.threads[launch.thread].phase_at(launch.start_ns) if launch else UNKNOWN_PHASE
