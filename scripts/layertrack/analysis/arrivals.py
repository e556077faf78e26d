"""One rank's part in the collectives: small enough to hand from a folder's worker to its parent."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count
from operator import attrgetter, mul
from statistics import median
from typing import NamedTuple

from layertrack.analysis.captures import Origin, origin_of
from layertrack.analysis.figures import Figures
from layertrack.analysis.ledger import Ledger
from layertrack.analysis.measure import Measured
from layertrack.analysis.own_time import name_of
from layertrack.evidence.model import Pass
from layertrack.evidence.names import HAND_OVER, may_send_first, waits_for_ranks
from layertrack.trace.index import RowId, TraceIndex
from layertrack.trace.indexer import ODD_EVENT, row_of
from layertrack.trace.reread import events_holding
from layertrack.trace.times import to_ns

NO_LAYER = -1
_GROUP_ARG = "Process Group Ranks"
_TWICE_A_LAYER = 1.5  # on average, since a guide's edge may fall between the two

StatedGroups = Mapping[tuple[RowId, RowId, int], str]  # by a kernel's pid, stream and start


class Arrival(NamedTuple):
    """At one collective."""

    start_ns: int  # one that was launched early only begins when the kernel ahead of it has ended
    end_ns: int
    own_ns: int
    place: int  # in the GPU's work
    idle_until_ns: int  # all the GPU's idle time before it
    pass_at: int | None  # in `Rank.passes`; None in a step without labels, or under a guide in doubt
    layer_id: int

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns


class Channel(NamedTuple):
    """Collectives that are taken to be of one group of ranks."""

    name: str
    group: str | None  # as its kernels state it
    slot: tuple[str, int] | None  # where nothing states it: which one of its name in a layer, or else the stage


class Visit(NamedTuple):
    """A channel's collectives in one step. Each is numbered among all of its name and group there."""

    arrivals: dict[int, int]  # positions in `Rank.arrivals`, by that number
    numbered: int
    inner: range  # the numbers from the step's first layer to its last
    end_ns: int  # of the last one
    span_ns: int  # of the step's passes


class LayerKey(NamedTuple):
    stack: str
    direction: str
    phase: str
    layer_id: int


class RankPass(NamedTuple):
    stack: str
    direction: str
    phase: str
    pass_index: int
    start_ns: int
    end_ns: int


class Work(NamedTuple):
    operator: str  # outside the layers, the stage
    kernel: str


class Columns(NamedTuple):
    """Of the ledger, by place."""

    own_ns: array[int]  # 0 for a collective
    layer_ids: array[int]
    work_at: array[int]  # in `works`
    works: list[Work]


@dataclass(frozen=True, eq=False)
class Rank:
    name: str
    pid: RowId
    origin: Origin
    stacks: frozenset[tuple[str, int]]  # each with its first layer, which tells pipeline stages apart
    passes: list[RankPass]
    arrivals: list[Arrival]
    channels: dict[Channel, list[Visit]]
    columns: Columns
    compute_ns: dict[LayerKey, float]  # the median own time outside communication


def ranks_of(index: TraceIndex, figures: Figures, also_waits: re.Pattern[str] | None) -> list[Rank]:
    guides: defaultdict[RowId, list[Measured]] = defaultdict(list)
    for row in (row for row in figures.guides() if row.places):
        guides[row.guide.source.pid].append(row)
    waiting = {
        pid: {name for name in set(map(name_of, figures.ledgers[pid].work)) if waits_for_ranks(name, also_waits)}
        for pid in guides
    }
    origins = {gpu.pid: origin_of(index, gpu) for gpu in index.gpus if gpu.pid in guides}
    is_open = any(waiting[pid] and not origin.has_one_group for pid, origin in origins.items())
    stated = dict(_stated_groups(index)) if is_open else {}
    return [_rank(origin, figures, guides[pid], waiting[pid], stated) for pid, origin in origins.items()]


def _stated_groups(index: TraceIndex) -> Iterator[tuple[tuple[RowId, RowId, int], str]]:
    """Only NCCL kernels that were launched outside a graph state theirs. A long list is cut, so it stays text."""
    for event in events_holding(index, f'"{_GROUP_ARG}"'.encode()):
        with suppress(*ODD_EVENT):
            if members := " ".join(re.findall(r"\d+", str(event["args"][_GROUP_ARG]))):
                yield (*row_of(event), to_ns(event["ts"])), members


def _rank(origin: Origin, figures: Figures, guides: list[Measured], waiting: set[str], stated: StatedGroups) -> Rank:
    ledger = guides[0].ledger
    # A recomputation runs within its backward pass.
    passes = list({row.guide.source: None for row in guides if row.guide.source.direction != "recompute"})
    passes.sort(key=attrgetter("start_ns"))
    own = [RankPass(p.stack, p.direction, p.phase, p.index, p.start_ns, p.end_ns) for p in passes]
    places = list(compress(count(), map(waiting.__contains__, map(name_of, ledger.work))))
    steps = _Steps(ledger, passes, own)
    sends = _sends(ledger, places)
    places = [place for place in places if place not in sends]
    arrivals = list(_arrivals(ledger, places, steps))
    sound = [row for row in guides if not row.guide.layer.doubt]
    return Rank(
        f"GPU {ledger.pid}",
        ledger.pid,
        origin,
        frozenset((found.stack, min(layer.layer_id for layer in found.layers)) for found in passes),
        own,
        arrivals,
        _channels(ledger, arrivals, steps, None if origin.has_one_group else stated),
        _columns(ledger, figures, sound, places),
        _compute_ns(sound, waiting | ledger.communication),
    )


class _Steps:
    """The labelled passes of each step."""

    def __init__(self, ledger: Ledger, passes: list[Pass], own: list[RankPass]) -> None:
        self.passes, self._ledger, self._at = own, ledger, dict(zip(passes, count()))
        self._starts_ns = [found.start_ns for found in own]
        steps = map(ledger.step_of_pass, passes)
        self.start_of = [step.start_ns if step else found.start_ns for step, found in zip(steps, own, strict=True)]
        self._stages = [ledger.stage_at(bisect_left(ledger.starts_ns, found.start_ns)) for found in own]

    def pass_at(self, place: int) -> int | None:
        """Outside the layers a collective goes with a pass of its own step: the one before, if that is its stage."""
        guide, time_ns = self._ledger.guide_of[place], self._ledger.starts_ns[place]
        if guide and guide.source.direction != "recompute":
            return self._at.get(guide.source)
        before = bisect_right(self._starts_ns, time_ns) - 1
        if before >= 0 and time_ns < self.passes[before].end_ns:
            return before
        step = self._ledger.step_at(time_ns)
        near = [at for at in (before, before + 1) if 0 <= at < len(self.passes)]
        near = [at for at in near if step and self.start_of[at] == step.start_ns]
        return min(near, key=lambda at: self._stages[at] != self._ledger.stage_at(place), default=None)


def _sends(ledger: Ledger, places: list[int]) -> set[int]:
    """Where a layer has such a name twice, the first of every two in a step is a send, which waits for nobody."""
    by_name: defaultdict[str, list[int]] = defaultdict(list)
    for place in places:
        by_name[ledger.work[place].name].append(place)
    sends: set[int] = set()
    for own in (own for name, own in by_name.items() if may_send_first(name)):
        by_step = defaultdict(list)
        for place in own:
            step = ledger.step_of(place)
            by_step[step and step.start_ns].append(place)
        guides = list(filter(None, map(ledger.guide_of.__getitem__, own)))
        if guides and len(guides) >= _TWICE_A_LAYER * len(set(guides)):
            sends.update(place for in_step in by_step.values() for place in in_step[::2])
    return sends


def _arrivals(ledger: Ledger, places: list[int], steps: _Steps) -> Iterator[Arrival]:
    work, seen = ledger.work, 0
    stream_ends_ns: dict[RowId, int] = {}
    for place in places:
        stream_ends_ns.update(map(attrgetter("stream", "end_ns"), work[seen:place]))
        event, guide, seen = work[place], ledger.guide_of[place], place
        yield Arrival(
            min(max(event.start_ns, stream_ends_ns.get(event.stream, 0)), event.end_ns),
            event.end_ns,
            ledger.own_ns[place] + ledger.start_waits_ns.get(place, 0),
            place,
            ledger.idle_until(event.start_ns),
            steps.pass_at(place),
            guide.layer.layer_id if guide else NO_LAYER,
        )


def _channels(
    ledger: Ledger, arrivals: list[Arrival], steps: _Steps, stated: StatedGroups | None
) -> dict[Channel, list[Visit]]:
    """`stated` is None where the rank is in only one group."""
    series: defaultdict[tuple[str, str | None, int], list[int]] = defaultdict(list)
    groups = _groups(ledger, arrivals, stated or {})
    for at, (arrival, group) in enumerate(zip(arrivals, groups, strict=True)):
        name = ledger.work[arrival.place].name
        # Outside the layers, a send or a receive is a hand-over between pipeline stages.
        if arrival.pass_at is not None and not (arrival.layer_id == NO_LAYER and HAND_OVER.search(name)):
            series[name, group, steps.start_of[arrival.pass_at]].append(at)
    spans_ns: dict[int, tuple[int, int]] = {}
    for step, found in zip(steps.start_of, steps.passes, strict=True):
        spans_ns[step] = spans_ns.get(step, (found.start_ns,))[0], found.end_ns
    channels = defaultdict(list)
    for (name, group, step), positions in series.items():
        own, (start_ns, end_ns) = [arrivals[at] for at in positions], spans_ns[step]
        inner = range(*(bisect_left(own, ns, key=attrgetter("start_ns")) for ns in (start_ns, end_ns)))
        slots = [None] * len(own) if group or stated is None else _slots(ledger, own, inner)
        by_slot: defaultdict[tuple[str, int] | None, dict[int, int]] = defaultdict(dict)
        for number, (at, slot) in enumerate(zip(positions, slots, strict=True)):
            if not ((guide := ledger.guide_of[arrivals[at].place]) and guide.layer.doubt):
                by_slot[slot][number] = at
        for slot, numbered in by_slot.items():
            visit = Visit(numbered, len(own), inner, own[max(numbered)].end_ns, end_ns - start_ns)
            channels[Channel(name, group, slot)].append(visit)
    return {channel: sorted(visits, key=attrgetter("end_ns")) for channel, visits in channels.items()}


def _groups(ledger: Ledger, arrivals: list[Arrival], stated: StatedGroups) -> list[str | None]:
    """A kernel that was launched before the capture opened states none. It takes its namesakes', if they agree."""
    events = [ledger.work[arrival.place] for arrival in arrivals]
    groups = [stated.get((event.pid, event.stream, event.start_ns)) for event in events]
    known = defaultdict(set)
    for event, group in compress(zip(events, groups, strict=True), groups):
        known[event.name, event.stream].add(group)
    only = {key: own.pop() for key, own in known.items() if len(own) == 1}
    return [
        group or (None if event.launch else only.get((event.name, event.stream)))
        for event, group in zip(events, groups, strict=True)
    ]


def _slots(ledger: Ledger, arrivals: list[Arrival], inner: range) -> Sequence[tuple[str, int] | None]:
    """One kernel may serve several groups: attention's, the experts' and the gradients'."""
    seen, slots = Counter[object](), []
    for number, arrival in enumerate(arrivals):
        guide = ledger.guide_of[arrival.place]
        seen[guide] += 1
        slots.append(("layer", seen[guide]) if guide else (ledger.stage_at(arrival.place), number >= inner.start))
    return slots


def _columns(ledger: Ledger, figures: Figures, guides: list[Measured], collectives: list[int]) -> Columns:
    own_ns, layer_ids = array("q", ledger.own_ns), array("i", [NO_LAYER]) * len(ledger.work)
    operators = list(map(ledger.stage_at, range(len(ledger.work))))
    for place in collectives:
        own_ns[place] = 0
    for row in guides:
        named, places = figures.splitter.split(row).operators, row.places
        if isinstance(places, range):
            operators[places.start : places.stop] = named
            layer_ids[places.start : places.stop] = array("i", [row.layer_id]) * len(places)
        else:
            for place, operator in zip(places, named, strict=True):
                operators[place], layer_ids[place] = operator, row.layer_id
    numbers: defaultdict[tuple[str, str], int] = defaultdict(count().__next__)
    work_at = array("I", map(numbers.__getitem__, zip(operators, map(name_of, ledger.work), strict=True)))
    return Columns(own_ns, layer_ids, work_at, [Work(*work) for work in numbers])


def _compute_ns(guides: list[Measured], shared: set[str]) -> dict[LayerKey, float]:
    is_local = {
        make_up: [
            is_kernel and name not in shared for name, is_kernel in zip(make_up.names, make_up.is_kernel, strict=True)
        ]
        for make_up in {row.make_up for row in guides}
    }
    times_ns = defaultdict(list)
    for row in guides:
        found = row.guide.source
        key = LayerKey(found.stack, found.direction, found.phase, row.layer_id)
        times_ns[key].append(sum(map(mul, row.own_ns(), is_local[row.make_up])))
    return {key: median(own) for key, own in times_ns.items()}
