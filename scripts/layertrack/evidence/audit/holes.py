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
_JITTER_NS = 1000
# A first or last layer may lack so many kernels by design, such as a residual add, next to a gap of any length.
_FEW = 2
CONTEXT = 3  # where a boundary is inferred, the hole may lie just beyond it


class Chain(NamedTuple):
    """A layer's work by start, with up to CONTEXT events on each side of it."""

    before: list[GpuEvent]
    work: list[GpuEvent]
    after: list[GpuEvent]

    def padded(self) -> list[GpuEvent | None]:
        lead, tail = [None] * (CONTEXT - len(self.before)), [None] * (CONTEXT - len(self.after))
        return [*lead, *self.before, *self.work, *self.after, *tail]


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
        """Kernels on a side stream take no room, so in a replay they leave no hole."""
        before, *missing, after = self.usual
        is_aside = all(event.stream not in (before.stream, after.stream) for event in missing)
        return (
            is_aside
            and not _id_steps(self.usual)
            and 2 * (after.start_ns - before.end_ns) < sum(e.end_ns - e.start_ns for e in missing)
        )

    def leaves_a_hole(self) -> bool:
        odd = [event for event in self.odd if event]
        if len(odd) < len(self.odd):
            return True  # the capture ends there
        if (usual_steps := _id_steps(self.usual)) and (odd_steps := _id_steps(odd)):
            return sum(odd_steps) - max(usual_steps) >= _SHARE_OF_IDS * (sum(usual_steps) - max(usual_steps))
        usual_gap_ns = max(_gaps_ns(self.usual))  # below zero where each kernel is launched early
        if len({event.stream for event in self.usual}) > 1:
            usual_gap_ns = max(usual_gap_ns, 0)
        room_ns = self.usual[-1].start_ns - self.usual[0].end_ns - usual_gap_ns
        room_ns -= sum(event.end_ns - event.start_ns for event in odd[1:-1])
        return room_ns > 0 and max(_gaps_ns(odd)) - usual_gap_ns > max(_SHARE_OF_TIME * room_ns, _JITTER_NS)


def name_of(event: GpuEvent) -> str:
    """A copy's name tells of its memory, and changes from pass to pass."""
    return event.name if event.category == "kernel" else ""


def absences(usual: Chain, odd: Chain, missing: Counter[str]) -> Iterator[Absence]:
    names = list(map(name_of, usual.work))
    matcher = SequenceMatcher(None, names, list(map(name_of, odd.work)), autojunk=False)
    usual_events, odd_events = usual.padded(), odd.padded()
    for _, first, end, odd_first, odd_end in matcher.get_opcodes():
        stand_ins = odd_end - odd_first
        # One name may differ beside a large loss. Any more of a difference is another kind of layer.
        if (
            stand_ins > 1
            or end - first - stand_ins <= _FEW * stand_ins
            or not any(missing[name] for name in names[first:end])
        ):
            continue
        for shift in (0,) if stand_ins else _shifts(usual_events, CONTEXT + first, CONTEXT + end):
            at = CONTEXT + shift
            own, place = usual_events[at + first - 1 : at + end + 1], odd_events[at + odd_first - 1 : at + odd_end + 1]
            if all(own) and len(place) == stand_ins + 2:
                yield Absence(list(filter(None, own)), place, first + shift <= 0, end + shift >= len(names))


def _shifts(events: list[GpuEvent | None], first: int, end: int) -> range:
    """In `a b a b`, either `a b` may be the one that is missing."""
    names = [name_of(event) if event else None for event in events]
    back = ahead = 0
    while first - back > 1 and names[first - back - 1] == names[end - back - 1]:
        back += 1
    while end + ahead < len(names) - 1 and names[first + ahead] == names[end + ahead]:
        ahead += 1
    return range(-back, ahead + 1)


def _id_steps(events: list[GpuEvent]) -> list[int]:
    ids = sorted(event.correlation for event in events if isinstance(event.correlation, int))
    steps = [later - earlier for earlier, later in pairwise(ids)]
    return steps if len(ids) == len(events) and min(steps) > 0 else []


def _gaps_ns(events: list[GpuEvent]) -> list[int]:
    return [later.start_ns - earlier.end_ns for earlier, later in pairwise(events)]
