"""The figures of one guide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from operator import sub
from typing import NamedTuple

from layertrack.analysis.own_time import Clock, end_of, name_of, start_of
from layertrack.evidence.model import Pass
from layertrack.trace.index import GpuEvent
from layertrack.view.guides import Guide, GuideRow


class MakeUp:
    """A layer's kernels and copies, by start time. Equal layers share one, so what follows from it is found once."""

    def __init__(self, events: list[GpuEvent], communication: set[str]) -> None:
        self.names: tuple[str, ...] = tuple(map(name_of, events))
        self.is_kernel = [event.category == "kernel" for event in events]
        self.is_communication = [name in communication for name in self.names]
        self.communicates = any(self.is_communication)
        self.kernel_counts = Counter(compress(self.names, self.is_kernel))
        self.kernels = self.kernel_counts.total()
        self.in_any_order = frozenset(Counter(self.names).items())


class Measured(NamedTuple):
    guide: Guide
    make_up: MakeUp
    clock: Clock
    places: Sequence[int]
    busy_ns: int  # the own time of its kernels and copies; for a guide in host time, its length
    idle_ns: int  # the GPU's idle time inside the guide
    gap_ns: int  # the GPU's idle time since the pass's last guide; none after one in doubt, whose end may be lost
    kernel_ns: int  # summed durations
    communication_ns: int
    uncovered_ns: int  # the part of the guide in which none of this layer's work runs

    @property
    def layer_id(self) -> int:
        return self.guide.layer.layer_id

    @property
    def wall_ns(self) -> int:
        return self.guide.end_ns - self.guide.start_ns

    @property
    def time_ns(self) -> int:
        """Unlike the guide's length, this counts a kernel that overlaps the next layer, and no foreign work."""
        return self.busy_ns + self.idle_ns

    def events(self) -> list[GpuEvent]:
        return self.clock.events_at(self.places)

    def own_ns(self) -> Sequence[int]:
        return self.clock.own_at(self.places)

    def durations_by_name_ns(self) -> dict[str, int]:
        """Of kernels only."""
        times_ns = dict.fromkeys(self.make_up.kernel_counts, 0)
        for event in compress(self.events(), self.make_up.is_kernel):
            times_ns[event.name] += event.end_ns - event.start_ns
        return times_ns

    def own_by_name_ns(self) -> dict[str, int]:
        times_ns = dict.fromkeys(self.make_up.names, 0)
        for name, own_ns in zip(self.make_up.names, self.own_ns(), strict=True):
            times_ns[name] += own_ns
        return times_ns

    def compute_ns(self) -> int:
        """Own time outside communication, which is mostly a wait for other GPUs."""
        if not self.make_up.communicates:
            return self.busy_ns
        return self.busy_ns - sum(compress(self.own_ns(), self.make_up.is_communication))


Passes = dict[Pass, list[Measured]]


def measure_row(row: GuideRow, clock: Clock) -> Passes:
    make_ups: dict[tuple[str, ...], MakeUp] = {}
    passes: Passes = {found: [] for found in row.passes}
    for guide in row.guides:
        places = clock.places_of(guide.layer.work) if guide.layer.work and clock.work else range(0)
        events = clock.events_at(places)
        make_up = make_ups.get(tuple(map(name_of, events)))
        if make_up is None:
            make_up = MakeUp(events, clock.communication)
            make_ups[make_up.names] = make_up
        earlier = passes[guide.source]
        is_after_sound = earlier and not earlier[-1].guide.layer.doubt
        durations_ns = list(map(sub, map(end_of, events), map(start_of, events)))
        earlier.append(
            Measured(
                guide,
                make_up,
                clock,
                places,
                guide.end_ns - guide.start_ns if row.host_thread else sum(clock.own_at(places)),
                clock.idle_between(guide.start_ns, guide.end_ns),
                clock.idle_between(earlier[-1].guide.end_ns, guide.start_ns) if is_after_sound else 0,
                sum(compress(durations_ns, make_up.is_kernel)),
                sum(compress(durations_ns, make_up.is_communication)) if make_up.communicates else 0,
                _uncovered_ns(guide, events),
            )
        )
    return passes


def _uncovered_ns(guide: Guide, events: list[GpuEvent]) -> int:
    uncovered_ns, until_ns, end_ns = 0, guide.start_ns, guide.end_ns
    for event in events:
        if event.start_ns > until_ns:
            if event.start_ns >= end_ns:
                break
            uncovered_ns += event.start_ns - until_ns
        if event.end_ns > until_ns:
            until_ns = event.end_ns
    return uncovered_ns + max(end_ns - until_ns, 0) if events else 0
