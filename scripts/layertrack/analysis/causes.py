"""Assign the change in a step to operators, kernels and idle time, and to the layers in which it happened.

Each run's steps are averaged into cells, by stage, kernel, operator and layer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import nlargest
from itertools import repeat
from typing import NamedTuple

from layertrack.analysis import noise
from layertrack.analysis.ledger import Span
from layertrack.analysis.operators import OTHER
from layertrack.analysis.workload import Cohort
from layertrack.evidence.names import Sign, signs_of
from layertrack.view.guides import Guide

IDLE = "idle"
MODEL_STAGES = ("forward", "verify")  # those whose layers are split into operators
NO_STAGE = "other"
_MOST_CAUSES = 200
_IN_THE_LAYERS = 0.7  # of a change: with less of it inside guides, no layers are named
_CLEAR_CHANGE = 0.2  # of a kernel's time; the layers that changed most reach half of this by chance
_LIKE_NAMING = 0.25  # of the layers' time, by which the two runs' unnamed kernels may differ
Place = tuple[str, int, int]  # a layer: its stage, its stack's depth, and its number


class Times(NamedTuple):
    base_ns: int
    new_ns: int

    @property
    def gain_ns(self) -> int:
        return self.new_ns - self.base_ns

    def without(self, parts: Iterable[Times]) -> Times:
        return Times(*(whole - part for whole, part in zip(self, summed(parts), strict=True)))


def summed(times: Iterable[Times]) -> Times:
    return Times(*map(sum, zip((0, 0), *times, strict=True)))


class Cell(NamedTuple):
    stage: str
    name: str | None  # None for idle time
    operator: str | None
    place: Place | None


class Tally(NamedTuple):
    """Of one step."""

    times_ns: dict[Cell, float]
    launches: dict[Cell, float]
    guides: dict[Place, float]


class Cause(NamedTuple):
    stage: str
    base_names: list[str]  # the longest first. Both are empty for idle time
    names: list[str]
    operator: str | None  # if it has just one
    times: Times
    launches: tuple[int, int]
    layer_ids: list[int] | None
    is_clear: bool  # it changed by more than clocks and temperature would explain, in the layers that are named

    @property
    def name(self) -> str:
        return next(iter(self.names or self.base_names), IDLE)

    @property
    def status(self) -> str:
        if self.names == self.base_names:
            return "changed"
        return "replaced" if self.names and self.base_names else "added" if self.names else "removed"


class Account(NamedTuple):
    causes: list[Cause]  # the largest first
    # By stage and operator, the largest change first. The operator is IDLE, or None for the rest of its stage.
    places: list[tuple[str, str | None, Times]]
    added_ns: int  # in kernels that only the new run has
    removed_ns: int


def tally(cohort: Cohort, spans: list[Span], renamed: dict[str, str]) -> Tally:
    """`renamed` gives some stages another name."""
    ledger, run = cohort.ledger, cohort.run
    times_ns, launches, guides = Counter[Cell](), Counter[Cell](), Counter[Place]()
    for span in spans:
        operators: dict[int, str] = {}
        places: dict[Guide | None, Place] = {}
        for at, event, own_stage, guide, own_ns in ledger.entries(span):
            stage = renamed.get(own_stage, own_stage)
            if guide and guide not in places and not guide.layer.doubt and (row := run.measured.get(guide)):
                places[guide] = stage, guide.source.depth, guide.layer.layer_id
                guides[places[guide]] += 1
                operators.update(zip(row.places, run.figures.splitter.split(row).operators, strict=True))
            cell = Cell(stage, event.name, operators.get(at), places.get(guide))
            times_ns[cell] += own_ns
            launches[cell] += 1
        for gap in ledger.gaps(span):
            stage = ledger.stage_at(gap.place) if gap.end_ns < span.end_ns else NO_STAGE
            times_ns[Cell(renamed.get(stage, stage), None, None, places.get(ledger.guide_around(gap)))] += (
                gap.end_ns - gap.start_ns
            )
    return Tally(
        {cell: time_ns / len(spans) for cell, time_ns in times_ns.items()},
        {cell: count / len(spans) for cell, count in launches.items()},
        {place: count / len(spans) for place, count in guides.items()},
    )


def account(base: Tally, new: Tally) -> Account:
    sides = _in_common_terms(base, new)
    names = [{cell.name for cell in side.times_ns} for side in sides]
    removed_ns, added_ns = (
        round(sum(time_ns for cell, time_ns in side.times_ns.items() if cell.name and cell.name not in other))
        for side, other in zip(sides, reversed(names), strict=True)
    )
    by_place: defaultdict[tuple[str, str | None], list[Cell]] = defaultdict(list)
    cells = list(dict.fromkeys(cell for side in sides for cell in side.times_ns))
    for cell in cells:
        by_place[(cell.stage, cell.operator) if cell.name else (NO_STAGE, IDLE)].append(cell)
    places = [(*key, _times(own, sides)) for key, own in by_place.items()]
    places.sort(key=lambda place: -abs(place[2].gain_ns))
    largest = nlargest(_MOST_CAUSES, _by_cause(cells, sides), key=lambda own: abs(_times(own, sides).gain_ns))
    return Account([_cause(own, sides) for own in largest], places, added_ns, removed_ns)


def _in_common_terms(base: Tally, new: Tally) -> list[Tally]:
    """What one run's labels tell and the other's do not would pass for a change, so both do without it."""
    places = {place for place, count in base.guides.items() if new.guides.get(place) == count}
    unnamed = [_unnamed_share(side, places) for side in (base, new)]
    has_operators = abs(unnamed[0] - unnamed[1]) <= _LIKE_NAMING and min(unnamed) < 1
    staged = [{cell[:2] for cell in side.times_ns} for side in (base, new)]
    # A kernel that has a stage in one run only has the same in the other.
    stage_of = {
        name: stage
        for own, other in (staged, staged[::-1])
        for stage, name in sorted(own - other, key=str)
        if name and stage != NO_STAGE and (NO_STAGE, name) in other - own
    }

    def common(cell: Cell) -> Cell:
        stage = stage_of.get(cell.name or "", NO_STAGE) if cell.stage == NO_STAGE else cell.stage
        if cell.place not in places:
            return Cell(stage, cell.name, None, None)
        return Cell(stage, cell.name, cell.operator if has_operators and stage in MODEL_STAGES else None, cell.place)

    def pooled(side: Tally) -> Tally:
        times_ns, launches = defaultdict[Cell, float](float), defaultdict[Cell, float](float)
        for cell, time_ns in side.times_ns.items():
            times_ns[key := common(cell)] += time_ns
            launches[key] += side.launches.get(cell, 0)
        return Tally(dict(times_ns), dict(launches), side.guides)

    return [pooled(base), pooled(new)]


def _unnamed_share(side: Tally, places: set[Place]) -> float:
    own = [
        (c.operator, ns) for c, ns in side.times_ns.items() if c.name and c.place in places and c.stage in MODEL_STAGES
    ]
    return sum(ns for operator, ns in own if operator == OTHER) / (sum(ns for _, ns in own) or 1)


def _by_cause(cells: list[Cell], sides: list[Tally]) -> Iterable[list[Cell]]:
    """By stage and name. But where some kernels left a job and others took it up, only their difference is a cause."""
    base, new = ({(_job(cell), cell.name) for cell in side.times_ns} for side in sides)
    handed_over = {job for job, _ in base - new if job} & {job for job, _ in new - base}
    causes = defaultdict(list)
    for cell in cells:
        key = _job(cell), cell.name
        is_replaced = key[0] in handed_over and (key in base) != (key in new)
        causes[(None, key[0]) if is_replaced else (cell.stage, cell.name)].append(cell)
    return causes.values()


def _job(cell: Cell) -> tuple[str, object] | None:
    if cell.operator not in (None, OTHER):
        return cell.stage, cell.operator
    sign = signs_of(cell.name)[0] if cell.name else Sign.NONE
    return None if sign is Sign.NONE else (cell.stage, (sign, bool(cell.place)))


def _times(cells: list[Cell], sides: list[Tally]) -> Times:
    base, new = sides
    return Times(round(_total(base.times_ns, cells)), round(_total(new.times_ns, cells)))


def _total(values: dict[Cell, float], cells: list[Cell]) -> float:
    return sum(map(values.get, cells, repeat(0.0)))


def _cause(cells: list[Cell], sides: list[Tally]) -> Cause:
    times, names_ns = _times(cells, sides), [defaultdict[str, float](float) for _ in sides]
    sign = 1 if times.gain_ns > 0 else -1
    by_stack: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    by_operator: defaultdict[str | None, float] = defaultdict(float)
    for cell in cells:
        gain_ns = sign * (sides[1].times_ns.get(cell, 0) - sides[0].times_ns.get(cell, 0))
        by_operator[cell.operator] += gain_ns
        if cell.place:
            by_stack[cell.place[1]][cell.place[2]] += gain_ns
        for own_ns, side in zip(names_ns, sides, strict=True):
            if cell.name and cell in side.times_ns:
                own_ns[cell.name] += side.times_ns[cell]
    most_ns = _IN_THE_LAYERS * abs(times.gain_ns)
    stack = next((gains_ns for gains_ns in by_stack.values() if sum(gains_ns.values()) > most_ns), None)
    operators = [operator for operator, gain_ns in by_operator.items() if gain_ns > most_ns]
    base_names, names = (sorted(own_ns, key=own_ns.__getitem__, reverse=True) for own_ns in names_ns)
    before, after = (round(_total(side.launches, cells)) for side in sides)
    layer_ids = noise.layers_behind(stack) if stack else None
    operator = operators[0] if len(operators) == 1 else None
    named = set(layer_ids or ())
    there = _times([cell for cell in cells if cell.place and cell.place[2] in named], sides) if named else times
    is_clear = abs(there.gain_ns) > _CLEAR_CHANGE * min(there)
    return Cause(cells[0].stage, base_names, names, operator, times, (before, after), layer_ids, is_clear)
