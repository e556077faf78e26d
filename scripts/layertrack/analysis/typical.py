"""The typical layer of a kind, position by position.

Medians would not add up, and means would follow one slow layer. So the layers are ranked by their time, and each
figure is the mean over the middle half of them.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache, partial
from itertools import takewhile
from operator import eq
from typing import NamedTuple, TypeVar

from layertrack.analysis.kinds import usual
from layertrack.analysis.measure import MakeUp, Measured
from layertrack.analysis.middle import middle_half
from layertrack.analysis.operators import OTHER
from layertrack.analysis.parts import Splitter
from layertrack.evidence.names import Sign, role_of
from layertrack.trace.index import GpuEvent, RowId

Item = TypeVar("Item")
Order = list[int | None]  # for each position of the typical layer, the place in another layer
_MOST_SAMPLES = 400  # more would not move a figure by its last digit


class Position(NamedTuple):
    name: str
    part: str
    sign: Sign
    module: str | None
    lane: int  # from 1
    start_ns: int  # from the moment at which the layer's first kernel stops waiting
    duration_ns: int
    early_ns: int  # its wait behind the kernel ahead of it on its stream
    own_ns: int
    own_p10_ns: int
    own_p90_ns: int
    operator: str

    @property
    def role(self) -> str:
        return role_of(self.sign)


class Typical(NamedTuple):
    layer_ids: list[int]
    make_up: MakeUp
    positions: list[Position]
    parts_source: str
    samples: int  # the guides that have these positions
    guides: int  # all that it stands for
    idle_ns: int
    other_work_ns: int  # GPU time that went to other work while the layer ran
    model: Measured  # the guide whose kernels are the positions
    middle: list[Measured]  # the guides whose mean the times are

    @property
    def wall_ns(self) -> int:
        return sum(position.own_ns for position in self.positions) + self.idle_ns

    @property
    def exposed_communication_ns(self) -> int:
        return sum(position.own_ns for position in self.positions if position.sign is Sign.COMMUNICATION)

    def parts_ns(self) -> dict[str, int]:
        times_ns: defaultdict[str, int] = defaultdict(int)
        for position in self.positions:
            times_ns[position.part] += position.own_ns
        return dict(times_ns)

    def operators_ns(self) -> dict[str, int]:
        """In the order in which they first run, with `other` last."""
        times_ns: defaultdict[str, int] = defaultdict(int)
        for position in sorted(self.positions, key=lambda position: position.operator == OTHER):
            times_ns[position.operator] += position.own_ns
        return dict(times_ns)


def typical_layer(rows: list[Measured], splitter: Splitter) -> Typical:
    ranked = _evenly(sorted(rows, key=lambda row: row.time_ns), _MOST_SAMPLES)
    model = usual(ranked)
    if 2 * len(samples := _fitting(ranked, model)) < len(ranked):
        model = ranked[len(ranked) // 2]  # as where each layer runs another number of experts
        samples = _fitting(ranked, model)
    middle = middle_half(samples)
    timings = zip(*(_in_order(_timings(row), order) for row, order in middle), strict=True)
    spreads = zip(*(_in_order(row.own_ns(), order) for row, order in samples), strict=True)
    split, lanes = splitter.split(model), _lanes(model.events())
    positions = []
    for at, (timing, spread) in enumerate(zip(timings, spreads, strict=True)):
        start_ns, duration_ns, early_ns, own_ns = map(_mean, zip(*timing, strict=True))
        own, tenth = sorted(spread), len(spread) // 10
        facts = model.make_up.names[at], split.parts[at], split.signs[at], "/".join(split.modules[at]) or None
        times_ns = start_ns, duration_ns, early_ns, own_ns, own[tenth], own[~tenth]
        positions.append(Position(*facts, lanes[at], *times_ns, split.operators[at]))
    return Typical(
        sorted({row.layer_id for row in rows}),
        model.make_up,
        positions,
        split.source,
        round(len(rows) * len(samples) / len(ranked)),
        len(rows),
        _mean([row.idle_ns for row, _ in middle]),
        _mean([row.other_work_ns for row, _ in middle]),
        model,
        [row for row, _ in middle],
    )


class Matcher:
    """Finds a model layer's kernels in other layers: by name, and among namesakes by grid."""

    def __init__(self, model: Measured) -> None:
        self._by_name = cache(partial(_order_by_name, model=model.make_up))
        self._grids = [event.grid for event in model.events()]
        namesakes = defaultdict(list)
        for at, name in enumerate(model.make_up.names):
            namesakes[name].append(at)
        self._namesakes = [own for own in namesakes.values() if len({self._grids[at] for at in own}) > 1]

    def order_in(self, row: Measured) -> Order:
        order = self._by_name(row.make_up)
        events = row.events() if self._namesakes else []
        for positions in self._namesakes:
            places = [place for at in positions if (place := order[at]) is not None]
            grids, wanted = [events[place].grid for place in places], [self._grids[at] for at in positions]
            if grids != wanted and sorted(grids) == sorted(wanted):
                order, by_grid = list(order), sorted(places, key=lambda place: events[place].grid)
                for at, place in zip(sorted(positions, key=self._grids.__getitem__), by_grid, strict=True):
                    order[at] = place
        return order


def _order_by_name(other: MakeUp, model: MakeUp) -> Order:
    """Streams may start their kernels in another order, and a compiler may rename them from layer to layer."""
    names, wanted = other.names, model.names
    if other.in_any_order != model.in_any_order and len(names) == len(wanted) <= 2 * sum(map(eq, names, wanted)):
        return list(range(len(names)))
    tail = sum(takewhile(bool, map(eq, reversed(names), reversed(wanted))))
    free: defaultdict[str, deque[int]] = defaultdict(deque)
    for at, name in enumerate(names[: len(names) - tail]):
        free[name].append(at)
    head = [free[name].popleft() if free[name] else None for name in wanted[: len(wanted) - tail]]
    return [*head, *range(len(names) - tail, len(names))]


def _fitting(rows: list[Measured], model: Measured) -> list[tuple[Measured, Order]]:
    matcher = Matcher(model)
    orders = ((row, matcher.order_in(row)) for row in rows if len(row.places) == len(model.places))
    return [(row, order) for row, order in orders if None not in order]


def _in_order(values: Sequence[Item], order: Order) -> list[Item]:
    return [values[at] for at in order if at is not None]


def _timings(row: Measured) -> list[tuple[int, int, int, int]]:
    """Each event's start, duration, wait and own time."""
    events = row.events()
    if not events:
        return []
    place = row.places[0]
    until_ns = {event.stream: event.end_ns for event in row.ledger.work[max(place - 1, 0) : place]}
    origin_ns = min(max(until_ns.get(events[0].stream, 0), events[0].start_ns), events[0].end_ns)
    timings = []
    for event, own_ns in zip(events, row.own_ns(), strict=True):
        ahead_ns = until_ns.get(event.stream, event.start_ns)
        until_ns[event.stream] = max(ahead_ns, event.end_ns)
        early_ns = max(min(ahead_ns, event.end_ns) - event.start_ns, 0)
        timings.append((event.start_ns - origin_ns, event.end_ns - event.start_ns, early_ns, own_ns))
    return timings


def _lanes(events: list[GpuEvent]) -> list[int]:
    """A stream keeps to one lane. A new one takes the first lane that is free, as where a replay changes stream."""
    lane_of: dict[RowId, int] = {}
    last_end_ns = {event.stream: event.end_ns for event in events}
    taken_until_ns: list[int] = []
    for event in events:
        if event.stream not in lane_of:
            middle_ns = (event.start_ns + event.end_ns) // 2
            lane = next((at for at, end_ns in enumerate(taken_until_ns) if end_ns <= middle_ns), len(taken_until_ns))
            taken_until_ns[lane : lane + 1] = [last_end_ns[event.stream]]
            lane_of[event.stream] = lane + 1
    return [lane_of[event.stream] for event in events]


def _evenly(items: list[Item], most: int) -> list[Item]:
    return items if len(items) <= most else [items[(2 * at + 1) * len(items) // (2 * most)] for at in range(most)]


def _mean(times_ns: Sequence[int]) -> int:
    return round(sum(times_ns) / len(times_ns))
