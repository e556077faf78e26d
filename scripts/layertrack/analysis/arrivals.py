"""One rank's part in the collectives: small enough to hand from a folder's worker to its parent."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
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
from layertrack.evidence.model import Pass
from layertrack.evidence.names import HAND_OVER, may_send_first, waits_for_ranks
from layertrack.trace.index import GpuEvent, RowId, TraceIndex, end_of, name_of, start_of
from layertrack.trace.indexer import ODD_EVENT, row_of
from layertrack.trace.reread import events_holding
from layertrack.trace.times import to_ns

NO_LAYER = -1
_GROUP_ARG = "Process Group Ranks"
_TWICE_A_LAYER = 1.5  # on average, since a guide's edge may fall between the two

StatedGroups = Mapping[tuple[RowId, RowId, int], str]  # by a kernel's pid, stream and start


class Channel(NamedTuple):
    """Collectives that are taken to be of one group of ranks."""

    name: str
    group: str | None  # as its kernels state it
    # Where nothing states it: which one of its name in a layer, or else the stage. One kernel may serve several groups:
    # attention's, the experts' and the gradients'.
    slot: tuple[str, int] | None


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
    start_wait_ns: int  # for another rank's profiler, as far as this rank alone shows it
    step_start_ns: int
    stage: str


class Arrivals(NamedTuple):
    """Columns, with a position for each collective."""

    places: array[int]  # in the GPU's work
    ends_ns: array[int]
    lengths_ns: array[int]  # one that was launched early only begins when the kernel ahead of it has ended
    own_ns: array[int]
    passes: list[RankPass | None]  # None in a step without labels

    def start_ns(self, at: int) -> int:
        return self.ends_ns[at] - self.lengths_ns[at]


class Work(NamedTuple):
    operator: str  # outside the layers, the stage
    kernel: str


class Columns(NamedTuple):
    """Of the ledger, by place."""

    own_ns: array[int]  # 0 for a collective
    idle_until_ns: array[int]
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
    arrivals: Arrivals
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
    origins = {gpu.pid: origin_of(index, gpu, is_alone=len(guides) == 1) for gpu in index.gpus if gpu.pid in guides}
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
    sources = {row.guide.source: None for row in guides if row.guide.source.direction != "recompute"}
    passes = {found: _rank_pass(ledger, found) for found in sorted(sources, key=start_of)}
    places = list(compress(count(), map(waiting.__contains__, map(name_of, ledger.work))))
    sends = _sends(ledger, places)
    arrivals = _arrivals(ledger, [place for place in places if place not in sends], passes)
    sound = [row for row in guides if not row.guide.layer.doubt]
    return Rank(
        f"GPU {ledger.pid}",
        ledger.pid,
        origin,
        frozenset((found.stack, min(layer.layer_id for layer in found.layers)) for found in passes),
        list(passes.values()),
        arrivals,
        _channels(ledger, arrivals, list(passes.values()), None if origin.has_one_group else stated),
        _columns(ledger, figures, sound, arrivals),
        _compute_ns(sound, waiting | ledger.communication),
    )


def _rank_pass(ledger: Ledger, found: Pass) -> RankPass:
    return RankPass(
        found.stack,
        found.direction,
        found.phase,
        found.index,
        found.start_ns,
        found.end_ns,
        found.end_ns - found.start_ns - ledger.time_in(found),
        (ledger.step_of_pass(found) or found).start_ns,
        ledger.stage_at(bisect_left(ledger.starts_ns, found.start_ns)),
    )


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


def _arrivals(ledger: Ledger, places: list[int], passes: dict[Pass, RankPass]) -> Arrivals:
    own_ns = (ledger.own_ns[place] + ledger.start_waits_ns.get(place, 0) for place in places)
    in_order = list(passes.values())
    return Arrivals(
        array("q", places),
        array("q", map(end_of, ledger.events_at(places))),
        array("q", _lengths_ns(ledger.work, places)),
        array("q", own_ns),
        [
            ((guide := ledger.guide_of[place]) and passes.get(guide.source)) or _pass_near(ledger, place, in_order)
            for place in places
        ],
    )


def _lengths_ns(work: list[GpuEvent], places: list[int]) -> Iterator[int]:
    stream_ends_ns: dict[RowId, int] = {}
    stream_and_end, seen = attrgetter("stream", "end_ns"), 0
    for place in places:
        stream_ends_ns.update(map(stream_and_end, work[seen:place]))
        event, seen = work[place], place
        yield max(event.end_ns - max(event.start_ns, stream_ends_ns.get(event.stream, 0)), 0)


def _pass_near(ledger: Ledger, place: int, passes: list[RankPass]) -> RankPass | None:
    """Outside the layers a collective goes with a pass of its own step: the one before, if that is its stage."""
    time_ns = ledger.starts_ns[place]
    begun = bisect_right(passes, time_ns, key=start_of)
    if begun and time_ns < passes[begun - 1].end_ns:
        return passes[begun - 1]
    step = ledger.step_at(time_ns)
    near = [found for found in passes[max(begun - 1, 0) : begun + 1] if step and found.step_start_ns == step.start_ns]
    return min(near, key=lambda found: found.stage != ledger.stage_at(place), default=None)


def _channels(
    ledger: Ledger, arrivals: Arrivals, passes: list[RankPass], stated: StatedGroups | None
) -> dict[Channel, list[Visit]]:
    """`stated` is None where the rank is in only one group."""
    events, guides = ledger.events_at(arrivals.places), [ledger.guide_of[place] for place in arrivals.places]
    groups = _groups(events, stated) if stated else [None] * len(events)
    series: defaultdict[tuple[str, str | None, int], list[int]] = defaultdict(list)
    for at, (event, guide, group, found) in enumerate(zip(events, guides, groups, arrivals.passes, strict=True)):
        # Outside the layers, a send or a receive is a hand-over between pipeline stages.
        if found and (guide or not HAND_OVER.search(event.name)):
            series[event.name, group, found.step_start_ns].append(at)
    starts_ns = {found.step_start_ns: found.start_ns for found in reversed(passes)}
    ends_ns = {found.step_start_ns: found.end_ns for found in passes}
    channels = defaultdict(list)
    for (name, group, step), positions in series.items():
        inner = range(*(bisect_left(positions, ns, key=arrivals.start_ns) for ns in (starts_ns[step], ends_ns[step])))
        by_slot: defaultdict[tuple[str, int] | None, dict[int, int]] = defaultdict(dict)
        seen: defaultdict[object, int] = defaultdict(int)
        for number, at in enumerate(positions):
            seen[guide := guides[at]] += 1
            slot = ("layer", seen[guide]) if guide else (ledger.stage_at(arrivals.places[at]), number >= inner.start)
            if not (guide and guide.layer.doubt):
                by_slot[None if group or stated is None else slot][number] = at
        for own_slot, numbered in by_slot.items():
            end_ns, span_ns = arrivals.ends_ns[numbered[max(numbered)]], ends_ns[step] - starts_ns[step]
            channels[Channel(name, group, own_slot)].append(Visit(numbered, len(positions), inner, end_ns, span_ns))
    return {channel: sorted(visits, key=end_of) for channel, visits in channels.items()}


def _groups(events: list[GpuEvent], stated: StatedGroups) -> list[str | None]:
    """A kernel that was launched before the capture opened states none. It takes its namesakes', if they agree."""
    groups = [stated.get((event.pid, event.stream, event.start_ns)) for event in events]
    known = defaultdict(set)
    for event, group in compress(zip(events, groups, strict=True), groups):
        known[event.name, event.stream].add(group)
    only = {key: own.pop() for key, own in known.items() if len(own) == 1}
    return [
        group or (None if event.launch else only.get((event.name, event.stream)))
        for event, group in zip(events, groups, strict=True)
    ]


def _columns(ledger: Ledger, figures: Figures, guides: list[Measured], arrivals: Arrivals) -> Columns:
    own_ns, layer_ids = array("q", ledger.own_ns), array("i", [NO_LAYER]) * len(ledger.work)
    operators = list(map(ledger.stage_at, range(len(ledger.work))))
    for place in arrivals.places:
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
    return Columns(own_ns, ledger.idle_until_ns, layer_ids, work_at, [Work(*work) for work in numbers])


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
