"""The figures of one guide, and their medians over like passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from operator import sub
from statistics import median, median_low
from typing import NamedTuple

from layertrack.analysis.ledger import Ledger, Span
from layertrack.evidence.model import Pass
from layertrack.trace.index import GpuEvent, end_of, name_of, start_of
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
    ledger: Ledger
    places: Sequence[int]
    busy_ns: int  # the own time of its kernels and copies; for a guide in host time, its length
    idle_ns: int  # the GPU's idle time inside the guide
    since_ns: int  # the end of the pass's last guide; its own start after one in doubt, whose end may be lost
    gap_ns: int  # the GPU's idle time between that and its start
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

    @property
    def other_work_ns(self) -> int:
        """GPU time that went to other work while the layer ran."""
        if self.guide.source in self.ledger.crowded:
            return max(self.uncovered_ns, self.wall_ns - self.busy_ns, self.idle_ns) - self.idle_ns
        return self.uncovered_ns - self.idle_ns if self.places else 0

    def events(self) -> list[GpuEvent]:
        return self.ledger.events_at(self.places)

    def own_ns(self) -> Sequence[int]:
        return self.ledger.own_at(self.places)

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


class Medians(NamedTuple):
    """Of one layer over like passes. The names are those of `Measured`."""

    wall_ns: float
    shortest_wall_ns: int
    longest_wall_ns: int
    time_ns: float
    busy_ns: int  # the lower median, so that one slow pass of two is not taken for the rule
    idle_ns: float
    other_work_ns: float
    uncovered_ns: float
    kernel_ns: float
    communication_ns: float
    local_kernel_ns: float  # kernel_ns without communication_ns


def medians_of(rows: list[Measured]) -> Medians:
    if rows[0].ledger.start_waits_ns:
        rows = list(map(_without_start_wait, rows))
    walls_ns = [row.ledger.time_in(row.guide) for row in rows]
    return Medians(
        median(walls_ns),
        min(walls_ns),
        max(walls_ns),
        median([row.busy_ns + row.idle_ns for row in rows]),
        median_low([row.busy_ns for row in rows]),
        median([row.idle_ns for row in rows]),
        median([row.other_work_ns for row in rows]),
        median([row.uncovered_ns for row in rows]),
        median([row.kernel_ns for row in rows]),
        median([row.communication_ns for row in rows]),
        median([row.kernel_ns - row.communication_ns for row in rows]),
    )


def _without_start_wait(row: Measured) -> Measured:
    wait_ns = sum(ns for place, ns in row.ledger.start_waits_ns.items() if place in row.places)
    return row._replace(kernel_ns=row.kernel_ns - wait_ns, communication_ns=max(row.communication_ns - wait_ns, 0))


def measure_row(row: GuideRow, ledger: Ledger) -> Passes:
    """A row in host time takes an empty ledger."""
    make_ups: dict[tuple[str, ...], MakeUp] = {}
    passes: Passes = {found: [] for found in row.passes}
    for guide in row.guides:
        places = ledger.places_of.get(guide, range(0))
        events, own_ns = ledger.events_at(places), ledger.own_at(places)
        make_up = make_ups.get(tuple(map(name_of, events)))
        if make_up is None:
            make_up = MakeUp(events, ledger.communication)
            make_ups[make_up.names] = make_up
        earlier, busy_ns = passes[guide.source], sum(own_ns)
        since_ns = earlier[-1].guide.end_ns if earlier and not earlier[-1].guide.layer.doubt else guide.start_ns
        if ledger.run_alone(places) and (guide.start_ns, guide.end_ns) == (events[0].start_ns, events[-1].end_ns):
            durations_ns = own_ns  # by far the most common case, and it needs no search
            idle_ns = uncovered_ns = guide.end_ns - guide.start_ns - busy_ns
        else:
            durations_ns = list(map(sub, map(end_of, events), map(start_of, events)))
            idle_ns, uncovered_ns = ledger.idle_in(guide), _uncovered_ns(guide, events)
        gap_ns = guide.start_ns - since_ns
        if gap_ns and not (places and ledger.idle_before(places[0]) == gap_ns):
            gap_ns = ledger.idle_in(Span(since_ns, guide.start_ns))
        earlier.append(
            Measured(
                guide,
                make_up,
                ledger,
                places,
                guide.end_ns - guide.start_ns if row.host_thread else busy_ns,
                idle_ns,
                since_ns,
                gap_ns,
                sum(compress(durations_ns, make_up.is_kernel)),
                sum(compress(durations_ns, make_up.is_communication)) if make_up.communicates else 0,
                uncovered_ns,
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
