"""Compare the ranks of one capture: who comes last to the collectives, and whose kernels are slowest in each layer.

A collective ends on all ranks together. So the rank in which it is shortest came last, and the others' extra time in
it is their wait. What the last rank did since the collective before, more kernel time or more idle time than the
others, says why it was late. None of this needs a shared clock.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from layertrack.analysis.arrivals import Arrival, LayerKey, Rank, RankPass
from layertrack.analysis.captures import captures_among, copies_among

# Some rank is always last. It is a straggler if it costs the others this share of a pass more than the usual rank does,
_NOTABLE_SHARE = 0.02
# and this many times as much: where the ranks take turns, as with unevenly loaded experts, none is to blame.
_NOTABLE_FACTOR = 2
_TOGETHER_NS = 20_000  # a collective's ends on two ranks differ by less, once their clocks are aligned
_EDGE_PASSES = 8  # the ranks' captures open within so many passes of one another


@dataclass(frozen=True)
class Straggler:
    rank: str
    came_last: int  # at so many collectives
    wait_ns: float  # of the average other rank, at all of those together
    longest_wait_ns: float
    kernels_ns: float  # how much more than the others' its time on the way to them was
    idle_ns: float

    @property
    def cause(self) -> str:
        return "idle" if self.idle_ns > self.kernels_ns else "kernels"


@dataclass(frozen=True)
class Waits:
    """In one phase of one capture."""

    ranks: tuple[str, ...]
    stack: str
    direction: str
    phase: str
    passes: int
    collectives: int
    pass_ns: float  # the mean, from L0 to the last layer
    wait_ns: float  # for whichever rank came last, at all the collectives together
    stragglers: tuple[Straggler, ...]


@dataclass(frozen=True)
class SlowestRank:
    layer: LayerKey
    rank: str
    compute_ns: float
    others_ns: float  # their median

    @property
    def ratio(self) -> float:
        return self.compute_ns / self.others_ns


@dataclass(frozen=True)
class RankComparison:
    waits: tuple[Waits, ...]
    slowest: tuple[SlowestRank, ...]
    copies: tuple[tuple[str, str], ...]  # each with its original
    alone: tuple[str, ...]  # no other rank of the same capture and stage is at hand


def compare_ranks(given: Sequence[Rank]) -> RankComparison:
    copies = copies_among([rank.origin for rank in given])
    ranks = [rank for at, rank in enumerate(given) if at not in copies]
    captures = [[ranks[at] for at in capture] for capture in captures_among([rank.origin for rank in ranks])]
    return RankComparison(
        tuple(waits for capture in captures for waits in _waits_by_phase(capture)),
        tuple(slowest for capture in captures for slowest in _slowest_ranks(capture)),
        tuple((given[copy].name, given[original].name) for copy, original in copies.items()),
        tuple(capture[0].name for capture in captures if len(capture) == 1 and len(ranks) > 1),
    )


def _slowest_ranks(ranks: list[Rank]) -> Iterator[SlowestRank]:
    by_layer: defaultdict[LayerKey, dict[str, float]] = defaultdict(dict)
    for rank in ranks:
        for key, time_ns in rank.compute_ns.items():
            by_layer[key][rank.name] = time_ns
    for key, by_rank in by_layer.items():
        slowest = max(by_rank, key=by_rank.__getitem__)
        if others_ns := median([time_ns for name, time_ns in by_rank.items() if name != slowest] or [0]):
            yield SlowestRank(key, slowest, by_rank[slowest], others_ns)


def _waits_by_phase(ranks: list[Rank]) -> Iterator[Waits]:
    rows: defaultdict[tuple[str, str, int], dict[str, list[RankPass]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for own in rank.passes:
            rows[own.row][rank.name].append(own)
    for (stack, direction, _), by_rank in rows.items():
        by_phase = defaultdict(list)
        for together in _run_together(list(by_rank.values())) if len(by_rank) > 1 else []:
            # With data-parallel attention the ranks of one step may be in different phases.
            phases = Counter(own.phase for own in together)
            by_phase[max(phases, key=lambda phase: (phase != "idle", phases[phase]))].append(together)
        for phase, steps in by_phase.items():
            collectives = [[own.arrivals[key] for own in step] for step in steps for key in _shared_keys(step)]
            pass_ns = fmean(own.end_ns - own.start_ns for step in steps for own in step)
            names = tuple(by_rank)
            charges = _charges(names, collectives)
            stragglers = tuple(_notable(charges, pass_ns * len(steps)))
            wait_ns = sum(charge.wait_ns for charge in charges)
            yield Waits(names, stack, direction, phase, len(steps), len(collectives), pass_ns, wait_ns, stragglers)


def _shared_keys(step: Sequence[RankPass]) -> list[tuple[str, int, int]]:
    return [key for key in step[0].arrivals if all(key in own.arrivals for own in step)]


def _run_together(by_rank: list[list[RankPass]]) -> list[list[RankPass]]:
    """Each step's pass on every rank. A rank may lack some passes, and its clock may be off."""
    partners = [_partners(by_rank[0], passes) for passes in by_rank]
    steps = [[own[at] for own in partners] for at in partners[0] if all(at in own for own in partners)]
    return [step for step in steps if _shared_keys(step)]


def _partners(leading: list[RankPass], passes: list[RankPass]) -> dict[int, RankPass]:
    """By position in `leading`. The clocks differ by the offset at which most passes' last collectives end together."""
    leading_ns, own_ns = _last_ends_ns(leading), _last_ends_ns(passes)
    reach_ns = median(own.end_ns - own.start_ns for own in leading) / 2

    def pairs(offset_ns: int, within_ns: float) -> dict[int, int]:
        nearest = ((at, bisect_left(own_ns, ns + offset_ns - within_ns), ns) for at, ns in enumerate(leading_ns))
        return {at: n for at, n, ns in nearest if n < len(own_ns) and own_ns[n] <= ns + offset_ns + within_ns}

    def merit(offset_ns: int) -> tuple[int, bool, int, int]:
        exact, near = len(pairs(offset_ns, _TOGETHER_NS)), len(pairs(offset_ns, reach_ns))
        return exact, abs(offset_ns) < reach_ns, near, -abs(offset_ns)

    offset_ns = max((b - a for a in leading_ns[:_EDGE_PASSES] for b in own_ns[:_EDGE_PASSES]), key=merit)
    return {at: passes[n] for at, n in (pairs(offset_ns, reach_ns) | pairs(offset_ns, _TOGETHER_NS)).items()}


def _last_ends_ns(passes: list[RankPass]) -> list[int]:
    return [max(arrival.end_ns for arrival in own.arrivals.values()) for own in passes]


def _charges(names: Sequence[str], collectives: list[list[Arrival]]) -> list[Straggler]:
    """What each rank cost the others, straggler or not."""
    lates: list[list[tuple[float, float, float]]] = [[] for _ in names]
    for arrivals in collectives:
        lengths_ns = [arrival.end_ns - arrival.start_ns for arrival in arrivals]
        at = lengths_ns.index(min(lengths_ns))
        last, others = arrivals[at], arrivals[:at] + arrivals[at + 1 :]
        if wait_ns := (sum(lengths_ns) - len(lengths_ns) * lengths_ns[at]) / len(others):
            busy_ns, idle_ns = fmean(a.busy_ns for a in others), fmean(a.idle_ns for a in others)
            lates[at].append((wait_ns, last.busy_ns - busy_ns, last.idle_ns - idle_ns))
    charges = []
    for name, own in zip(names, lates, strict=True):
        waits_ns, kernels_ns, idles_ns = zip(*own, strict=True) if own else ((0,), (0,), (0,))
        charges.append(Straggler(name, len(own), sum(waits_ns), max(waits_ns), sum(kernels_ns), sum(idles_ns)))
    return charges


def _notable(charges: list[Straggler], time_ns: float) -> Iterator[Straggler]:
    for charge in sorted(charges, key=lambda charge: -charge.wait_ns):
        usual_ns = median(other.wait_ns for other in charges if other is not charge)
        if charge.wait_ns > max(usual_ns + _NOTABLE_SHARE * time_ns, _NOTABLE_FACTOR * usual_ns):
            yield charge
