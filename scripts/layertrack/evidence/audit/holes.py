"""Tell kernels that were lost from kernels that never ran: only the lost ones leave a hole.

    usual   norm qkv rope attention out
    lost    norm qkv ______________ out
    absent  norm qkv out

The hole is measured in correlation ids where each kernel has its own, since those do not jitter, and else in time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from layertrack.trace.index import GpuEvent

# How much of the missing kernels' room must be empty. Times jitter; ids hardly do.
_SHARE_OF_TIME, _SHARE_OF_IDS = 0.5, 0.9
# A first or last layer may lack so many kernels by design, such as a residual add, next to a gap of any length.
_FEW = 2


class Chain(NamedTuple):
    """A layer's work by start, with the events on each side of it."""

    before: GpuEvent | None
    work: list[GpuEvent]
    after: GpuEvent | None

    def around(self, first: int, end: int) -> list[GpuEvent | None]:
        return [self.before, *self.work, self.after][first : end + 2]


class Absence(NamedTuple):
    """A run of the usual layer's events, and what stands in its place in the odd one."""

    usual: list[GpuEvent]  # with an event on each side
    odd: list[GpuEvent | None]
    is_at_start: bool
    is_at_end: bool

    def is_few(self) -> bool:
        return len(self.usual) - len(self.odd) <= _FEW

    def is_within_one_launch(self) -> bool:
        first, last = self.odd[0], self.odd[-1]
        return bool(first and last and first.correlation == last.correlation)

    def ran_alongside(self) -> bool:
        """Kernels on a side stream take no room, so they leave no hole."""
        before, *missing, after = self.usual
        is_aside = all(event.stream not in (before.stream, after.stream) for event in missing)
        return is_aside and 2 * (after.start_ns - before.end_ns) < sum(e.end_ns - e.start_ns for e in missing)

    def leaves_a_hole(self) -> bool:
        odd = [event for event in self.odd if event]
        if len(odd) < len(self.odd):
            return True  # the capture ends there
        if (usual_steps := _id_steps(self.usual)) and (odd_steps := _id_steps(odd)):
            return sum(odd_steps) - max(usual_steps) >= _SHARE_OF_IDS * (sum(usual_steps) - max(usual_steps))
        usual_gap_ns = max(0, *_gaps_ns(self.usual))
        room_ns = self.usual[-1].start_ns - self.usual[0].end_ns - usual_gap_ns
        room_ns -= sum(event.end_ns - event.start_ns for event in odd[1:-1])
        return 0 < _SHARE_OF_TIME * room_ns < max(_gaps_ns(odd)) - usual_gap_ns


def name_of(event: GpuEvent) -> str:
    """A copy's name tells of its memory, and changes from pass to pass."""
    return event.name if event.category == "kernel" else ""


def absences(usual: Chain, odd: Chain, missing: Counter[str]) -> Iterator[Absence]:
    names = list(map(name_of, usual.work))
    matcher = SequenceMatcher(None, names, list(map(name_of, odd.work)), autojunk=False)
    for _, first, end, odd_first, odd_end in matcher.get_opcodes():
        stand_ins = odd_end - odd_first
        # One name that differs beside the loss is usual. More are another kind of layer.
        if stand_ins > 1 or end - first <= stand_ins or not any(missing[name] for name in names[first:end]):
            continue
        for shift in _shifts(names, first, end) if not stand_ins else (0,):
            own = usual.around(first + shift, end + shift)
            if all(own) and odd_first + shift >= 0 and odd_end + shift <= len(odd.work):
                place = odd.around(odd_first + shift, odd_end + shift)
                yield Absence(list(filter(None, own)), place, first + shift == 0, end + shift == len(names))


def _shifts(names: list[str], first: int, end: int) -> range:
    """In `a b a b`, either `a b` may be the one that is missing."""
    back = ahead = 0
    while first - back > 0 and names[first - back - 1] == names[end - back - 1]:
        back += 1
    while end + ahead < len(names) and names[first + ahead] == names[end + ahead]:
        ahead += 1
    return range(-back, ahead + 1)


def _id_steps(events: list[GpuEvent]) -> list[int]:
    ids = [event.correlation for event in events if isinstance(event.correlation, int)]
    steps = [later - earlier for earlier, later in pairwise(ids)]
    return steps if len(ids) == len(events) and min(steps) > 0 else []


def _gaps_ns(events: list[GpuEvent]) -> list[int]:
    return [later.start_ns - earlier.end_ns for earlier, later in pairwise(events)]
