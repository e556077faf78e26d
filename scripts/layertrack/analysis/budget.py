"""Where a step's time goes, and how much of a GPU's time the guides cover."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import compress, count, pairwise
from operator import not_
from typing import NamedTuple

from layertrack.analysis.measure import Passes
from layertrack.analysis.own_time import Clock
from layertrack.evidence.model import LeftOut, Pass
from layertrack.trace.index import RowId
from layertrack.view.guides import GuideRow

_MOST_ROWS = 255  # that one byte tells apart


class Work(NamedTuple):
    name: str  # a kernel's, or another stack's
    direction: str | None  # set for a stack
    own_ns: int
    launches: int


class Step(NamedTuple):
    total_ns: int
    layers_ns: int
    layers_idle_ns: int  # part of layers_ns
    outside_busy_ns: int
    outside_idle_ns: int
    outside: list[Work]  # the largest first
    totals_ns: list[int]  # of all the steps, sorted
    has_doubts: bool  # every step holds a guide in doubt


class Coverage(NamedTuple):
    pid: RowId
    span_ns: int  # from the GPU's first work to the end of its last
    busy_ns: int
    guided_ns: int
    outside: list[Work]

    @property
    def share(self) -> float:
        return self.guided_ns / (self.busy_ns or 1)


class Budget:
    """Of one GPU."""

    def __init__(self, clock: Clock, rows: dict[GuideRow, Passes], left_out: list[LeftOut]) -> None:
        self._clock = clock
        self._passes = {found: guides for passes in rows.values() for found, guides in passes.items()}
        self._firsts = [row.passes[0] for row in rows]
        self._row_of = {found: min(number, _MOST_ROWS) for number, row in enumerate(rows, 1) for found in row.passes}
        self._owners = bytearray(len(clock.work))  # the row of guides that each event is in, or 0
        for found, guides in self._passes.items():
            owner = self._row_of[found]
            for places in (row.places for row in guides):
                if isinstance(places, range):
                    self._owners[places.start : places.stop] = bytes([owner]) * len(places)
                else:
                    for place in places:
                        self._owners[place] = owner
        self._ends_ns: dict[Pass, int] = {}
        for row in rows:
            self._find_steps(row, sorted(entry.start_ns for entry in left_out if _may_be_of(entry, row, rows)))

    def _find_steps(self, row: GuideRow, left_out_ns: list[int]) -> None:
        """With a pass left out between them, two passes are more than a step apart."""
        for found, following in pairwise(row.passes):
            start_ns, end_ns = self._start_ns(found), self._start_ns(following)
            if bisect_left(left_out_ns, start_ns) == bisect_left(left_out_ns, end_ns):
                self._ends_ns[found] = end_ns

    def _start_ns(self, found: Pass) -> int:
        return self._passes[found][0].guide.start_ns

    def coverage(self, pid: RowId) -> Coverage:
        clock = self._clock
        outside = self._by_name(compress(count(), map(not_, self._owners)))
        busy_ns = sum(clock.own_ns)
        guided_ns = busy_ns - sum(work.own_ns for work in outside)
        return Coverage(pid, busy_ns + clock.idle_until_ns[-1], busy_ns, guided_ns, outside)

    def median_step(self, passes: list[Pass]) -> Step | None:
        steps = [found for found in passes if found in self._ends_ns]
        sound = [found for found in steps if not any(layer.doubt for layer in found.layers)]
        totals_ns = {found: self._ends_ns[found] - self._start_ns(found) for found in sound or steps}
        if not totals_ns:
            return None
        ranked = sorted(totals_ns, key=totals_ns.__getitem__)
        middle = ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1]
        total_ns, idle_ns, busy_ns, layers_idle_ns = (
            sum(column) // len(middle) for column in zip(*map(self._sums_ns, middle), strict=True)
        )
        busy_ns = min(busy_ns, total_ns - idle_ns)  # the last layer may run on into the next pass
        places = (place for found in middle for place in self._outside(found))
        outside = [
            work._replace(own_ns=work.own_ns // len(middle), launches=-(-work.launches // len(middle)))
            for work in self._by_name(places)
        ]
        return Step(
            total_ns,
            busy_ns + layers_idle_ns,
            layers_idle_ns,
            total_ns - idle_ns - busy_ns,
            idle_ns - layers_idle_ns,
            outside,
            sorted(totals_ns.values()),
            not sound,
        )

    def _sums_ns(self, found: Pass) -> tuple[int, int, int, int]:
        start_ns, end_ns, guides = self._start_ns(found), self._ends_ns[found], self._passes[found]
        idle_ns = self._clock.idle_between(start_ns, end_ns)
        return end_ns - start_ns, idle_ns, sum(row.busy_ns for row in guides), sum(row.idle_ns for row in guides)

    def _outside(self, found: Pass) -> list[int]:
        starts_ns, own = self._clock.starts_ns, self._row_of[found]
        places = range(bisect_left(starts_ns, self._start_ns(found)), bisect_left(starts_ns, self._ends_ns[found]))
        return [place for place in places if self._owners[place] != own]

    def _by_name(self, places: Iterable[int]) -> list[Work]:
        times_ns, launches = Counter[tuple[str, str | None]](), Counter[tuple[str, str | None]]()
        stacks = [(found.stack, found.direction) for found in self._firsts]
        for place in places:
            owner = self._owners[place]
            key = stacks[owner - 1] if owner else (self._clock.work[place].name, None)
            times_ns[key] += self._clock.own_ns[place]
            launches[key] += 1
        return [Work(*key, time_ns, launches[key]) for key, time_ns in times_ns.most_common()]


def _may_be_of(entry: LeftOut, row: GuideRow, rows: Iterable[GuideRow]) -> bool:
    """A pass that was left out may not know its stack's name."""
    stacks = {other.passes[0].stack for other in rows}
    return entry.pid == row.pid and (entry.stack == row.passes[0].stack or entry.stack not in stacks)
