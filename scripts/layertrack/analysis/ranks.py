"""Compare the ranks of each capture: who is late, by how much and why, and whose kernels are slowest in each layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, median, median_high, median_low
from typing import NamedTuple

from layertrack.analysis.arrivals import LayerKey, Rank, RankPass
from layertrack.analysis.captures import CLOCK_SLACK_NS, Missing, captures_among, copies_among, exchanging, missing_from
from layertrack.analysis.delays import NOTABLE_OPENING_NS, Delay, delays_of
from layertrack.analysis.lateness import Lateness, lateness_of
from layertrack.analysis.meetings import Met, meetings_of

LATE, NONE_LATE, UNKNOWN = "late", "none", "unknown"
# Some rank is always last. It is a straggler if it waits this share of a pass less than the usual rank of its group,
_NOTABLE_SHARE = 0.02
# and causes this many times the usual rank's wait: where ranks take turns, as with unevenly loaded experts, none is to
# blame. What it causes is no measure of the first: the ranks of one slow host share that between them.
_NOTABLE_FACTOR = 2
_BAD_PASS_SHARE = 1 / 3  # where no rank is late on average, a wait of this much of one pass counts by itself
_EXPLAINED_SHARE = 0.25  # of the wait for it, by its own extra work and idle time
_ABOUT_AS_LONG = 0.8
_ANOTHER_RUN_NS = 60 * 10**9  # one run's profilers start closer together, even in replicas that never meet


@dataclass(frozen=True, eq=False)
class Straggler:
    rank: Rank
    collectives: int  # in which it took part
    wait_ns: float  # of the average other rank of its group, in all the passes together
    longest_wait_ns: float
    waiters_ns: dict[Rank, int]  # each rank's wait for it, through other groups too
    worst_pass: RankPass
    worst_pass_wait_ns: float
    worst_layer_id: int  # of the collective with the longest wait in that pass
    why: Lateness

    @property
    def is_explained(self) -> bool:
        """Short collectives alone blame nobody: the others may be waiting for a rank that this one never meets."""
        return self.why.kernels_ns + self.why.idle_ns >= _EXPLAINED_SHARE * self.wait_ns


@dataclass(frozen=True, eq=False)
class Waits:
    """In one phase, among ranks that are joined by their collectives."""

    ranks: list[Rank]
    groups: list[tuple[Rank, ...]]
    stack: str
    direction: str
    phase: str
    passes: int
    collectives: int  # of one rank
    pass_ns: float  # the mean, from L0 to the last layer
    wait_ns: float  # for whichever rank came last, at all the collectives together
    caused_ns: dict[Rank, Counter[int]]  # the wait that began at each rank, by the collective's layer
    layer_ids: list[int]
    cost_ns: dict[Rank, float]  # the wait for each rank, late or not
    waited_ns: Counter[Rank]
    came_last: Counter[Rank]
    stragglers: list[Straggler]
    held_up: list[Rank]  # they come last, but not by their own doing nor that of a rank that is seen


class SlowestRank(NamedTuple):
    layer: LayerKey
    rank: Rank
    compute_ns: float
    others_ns: float  # their median

    @property
    def ratio(self) -> float:
        return self.compute_ns / self.others_ns


@dataclass(frozen=True, eq=False)
class Capture:
    ranks: list[Rank]
    waits: list[Waits]
    slowest: list[SlowestRank]
    missing: list[Missing]
    alone: list[Rank]  # no other rank of its pipeline stage or replica is here
    unpaired: list[Rank]  # they spend notable time in collectives that match no other rank's
    opening_wait_ns: int  # 0 unless it stands out
    clocks_ns: dict[Rank, int]  # those that are further off than hosts' clocks should be
    may_lack_ranks: bool  # also where nothing gives its size, if some of the folder's traces are not compared

    @property
    def verdict(self) -> str:
        """That nobody is late means something only where every rank and every wait was seen."""
        if any(own.stragglers for own in self.waits):
            return LATE
        is_open = self.may_lack_ranks or self.unpaired or any(own.held_up for own in self.waits)
        return NONE_LATE if self.waits and not is_open else UNKNOWN


class RankComparison(NamedTuple):
    captures: list[Capture]  # the one with the most ranks first, and of those the latest
    copies: dict[Rank, Rank]  # each with its original

    def stragglers(self) -> list[tuple[Waits, Straggler]]:
        """The worst first."""
        found = [(waits, late) for capture in self.captures for waits in capture.waits for late in waits.stragglers]
        return sorted(found, key=lambda pair: -pair[1].wait_ns)

    def waits(self) -> list[Waits]:
        """The worst first."""
        found = (waits for capture in self.captures for waits in capture.waits)
        return sorted(found, key=lambda waits: (-sum(late.wait_ns for late in waits.stragglers), -waits.wait_ns))

    @property
    def verdict(self) -> str:
        verdicts = {capture.verdict for capture in self.captures if len(capture.ranks) > 1}
        return LATE if LATE in verdicts else NONE_LATE if verdicts == {NONE_LATE} else UNKNOWN


def compare_ranks(given: Sequence[Rank], *, are_all_read: bool = True) -> RankComparison:
    copies = copies_among([rank.origin for rank in given])
    ranks = [rank for at, rank in enumerate(given) if at not in copies]
    alike = [[ranks[at] for at in capture] for capture in captures_among([rank.origin for rank in ranks])]
    captures = [capture for own in alike for capture in _captures(own, are_all_read)]
    stale = [capture for capture in captures if any(_is_left_over(capture, later) for later in captures)]
    captures = [capture for capture in captures if capture not in stale]
    captures.sort(key=lambda own: (-len(own.ranks), -own.ranks[0].origin.start_ns))
    captures += [Capture([rank], [], [], [], [rank], [], 0, {}, False) for own in stale for rank in own.ranks]
    return RankComparison(captures, {given[copy]: given[original] for copy, original in copies.items()})


def _is_left_over(capture: Capture, later: Capture) -> bool:
    """A later run wrote files of the same names, but not all of them."""
    own, other = capture.ranks[0].origin, later.ranks[0].origin
    is_named_alike = own.run is not None and own.run == other.run and len(later.ranks) > 1
    return bool(capture.missing) and is_named_alike and other.start_ns - own.end_ns > _ANOTHER_RUN_NS


def _captures(ranks: list[Rank], are_all_read: bool) -> Iterator[Capture]:
    """A file that an earlier capture left behind has a name like the others', but neither meets nor overlaps them."""
    met = meetings_of(ranks)
    delays = delays_of(met.meetings)
    at_one_time = [(a, b) for a, b in combinations(ranks, 2) if a.origin.gap_ns(b.origin) < CLOCK_SLACK_NS]
    for own in _joined(ranks, [*{delay.group for delay in delays}, *at_one_time]):
        is_all = are_all_read and len(own) == len(ranks)
        yield _capture(own, met, [delay for delay in delays if delay.group[0] in own], is_all)


def _joined(ranks: list[Rank], groups: Iterable[Sequence[Rank]]) -> list[list[Rank]]:
    """Groups that share a rank, as one. A rank that is in none stands alone."""
    whole_of = {rank: {rank} for rank in ranks}
    for first, *others in groups:
        for rank in (rank for rank in others if rank not in whole_of[first]):
            whole_of[first] |= whole_of[rank]
            whole_of.update(dict.fromkeys(whole_of[rank], whole_of[first]))
    wholes = {id(whole): whole for whole in whole_of.values()}
    return [[rank for rank in ranks if rank in whole] for whole in wholes.values()]


def _capture(ranks: list[Rank], met: Met, delays: list[Delay], are_all_read: bool) -> Capture:
    origins = [rank.origin for rank in ranks]
    wholes = _joined(ranks, {delay.group for delay in delays})
    joined, lone = [own for own in wholes if len(own) > 1], {own[0] for own in wholes if len(own) == 1}
    stages = [[ranks[at] for at in stage] for stage in exchanging(origins)]
    alone = [stage[0] for stage in stages if len(stage) == 1]
    # Replicas that never meet may run other batches, so their layers are not compared.
    peers = joined + [[rank for rank in stage if rank in lone] for stage in stages]
    exchanges = any(rank.channels for rank in ranks)
    opening_ns = max((max(delay.waits_ns) for delay in delays if delay.is_opening), default=0)
    later_ns = max((max(delay.waits_ns) for delay in delays if not _is_of_the_opening(delay)), default=0)
    missing, size = missing_from(origins), origins[0].world_size
    usual_ns = median_low(met.clocks_ns[rank] for rank in ranks)
    return Capture(
        ranks,
        [waits for own in joined for waits in _waits_by_phase(own, [one for one in delays if one.group[0] in own])],
        [slowest for own in peers for slowest in _slowest_ranks(own)],
        missing,
        alone,
        [rank for rank in ranks if exchanges and rank not in alone and (rank in lone or _is_unpaired(rank, met))],
        opening_ns if opening_ns > max(NOTABLE_OPENING_NS, _NOTABLE_FACTOR * later_ns) else 0,
        {rank: off_ns for rank in ranks if (off_ns := abs(met.clocks_ns[rank] - usual_ns)) > CLOCK_SLACK_NS},
        bool(missing) or (len(ranks) < size if size else not are_all_read),
    )


def _is_unpaired(rank: Rank, met: Met) -> bool:
    return met.lone_ns[rank] > _NOTABLE_SHARE * sum(found.end_ns - found.start_ns for found in rank.passes)


def _slowest_ranks(ranks: list[Rank]) -> Iterator[SlowestRank]:
    by_layer: defaultdict[LayerKey, dict[Rank, float]] = defaultdict(dict)
    for rank in ranks:
        for key, time_ns in rank.compute_ns.items():
            by_layer[key][rank] = time_ns
    for key, by_rank in by_layer.items():
        slowest = max(by_rank, key=by_rank.__getitem__)
        if others_ns := median([time_ns for rank, time_ns in by_rank.items() if rank is not slowest] or [0]):
            yield SlowestRank(key, slowest, by_rank[slowest], others_ns)


def _is_of_the_opening(delay: Delay) -> bool:
    return bool(delay.began and delay.began.is_opening)


def _waits_by_phase(ranks: list[Rank], delays: list[Delay]) -> Iterator[Waits]:
    """A wait counts in the phase in which its delay began."""
    opening_ns = Counter[tuple[Rank, RankPass]]()
    by_phase = defaultdict(list)
    for delay in delays:
        if _is_of_the_opening(delay):
            for way, wait_ns in zip(delay.ways, delay.waits_ns, strict=True):
                is_inside = way.labelled.start_ns <= way.rank.arrivals.start_ns(way.at) < way.labelled.end_ns
                opening_ns[way.rank, way.labelled] += wait_ns * is_inside
        else:
            by_phase[_phase_of(delay.began or delay)].append(delay)
    for key, own in by_phase.items():
        yield _waits(key, ranks, own, opening_ns)


def _phase_of(delay: Delay) -> tuple[str, str, str]:
    """With data-parallel attention the ranks of one step may be in different phases."""
    phases = [way.labelled.phase for way in delay.ways]
    phase = max(dict.fromkeys(phases), key=lambda phase: (phase != "idle", phases.count(phase)))
    found = delay.late.labelled
    return found.stack, found.direction, phase


def _waits(
    key: tuple[str, str, str], joined: list[Rank], delays: list[Delay], opening_ns: Counter[tuple[Rank, RankPass]]
) -> Waits:
    taken = Counter(way.rank for delay in delays for way in delay.ways)
    ranks = [rank for rank in joined if rank in taken]
    seen = {(way.rank, way.labelled) for delay in delays for way in delay.ways}
    passes = [(rank, found) for rank, found in seen if (found.stack, found.direction) == key[:2]]
    count = max(Counter(rank for rank, _ in passes).values())
    pass_ns = fmean(one.end_ns - one.start_ns - max(opening_ns[rank, one], one.start_wait_ns) for rank, one in passes)
    blamed: dict[Rank, list[Delay]] = {rank: [] for rank in ranks}
    unseen_ns: defaultdict[Rank, float] = defaultdict(float)
    caused_ns = {rank: Counter[int]() for rank in ranks}
    for delay in delays:
        if delay.began:
            blamed[delay.began.late.rank].append(delay)
        else:
            unseen_ns[delay.late.rank] += delay.wait_ns
        if delay.began is delay:
            caused_ns[delay.late.rank][delay.late.layer_id] += round(delay.wait_ns)
    charges = {rank: _Charge.of(own) for rank, own in blamed.items()}
    notable_ns = _NOTABLE_SHARE * pass_ns * count
    waited_ns = Counter[Rank]()
    for charge in charges.values():
        waited_ns.update(charge.waiters_ns)
    late = [
        rank
        for rank in _standing_out(charges)
        if median_low(waited_ns[way.rank] for way in charges[rank].delays[0].others) - waited_ns[rank] > notable_ns
    ]
    stragglers = [_straggler(rank, charges[rank], taken[rank]) for rank in late]
    if not late:  # a long capture dilutes one bad pass
        in_bad = {rank: _Charge.of(_of_bad_passes(blamed[rank], own.delays, pass_ns)) for rank, own in charges.items()}
        stragglers = [_straggler(rank, in_bad[rank], taken[rank]) for rank in _standing_out(in_bad)]
    held_up = [rank for rank, wait_ns in unseen_ns.items() if wait_ns > notable_ns]
    held_up += [one.rank for one in stragglers if not one.is_explained]
    return Waits(
        ranks,
        list(dict.fromkeys(delay.group for delay in delays)),
        *key,
        count,
        max(taken.values()),
        pass_ns,
        sum(delay.wait_ns * len(delay.ways) for delay in delays) / len(ranks),
        caused_ns,
        sorted({layer.layer_id for rank in ranks for layer in rank.compute_ns if layer[:2] == key[:2]}),
        {rank: charge.wait_ns for rank, charge in charges.items()},
        waited_ns,
        Counter(delay.late.rank for delay in delays if delay.wait_ns),
        [one for one in stragglers if one.is_explained],
        list(dict.fromkeys(held_up)),
    )


class _Charge(NamedTuple):
    """What one rank cost the others. Each of its groups waits for the same delay, so only the worst-hit one counts."""

    delays: list[Delay]  # in that group, and of its own making
    wait_ns: float
    waiters_ns: Counter[Rank]

    @classmethod
    def of(cls, blamed: list[Delay]) -> _Charge:
        waiters_ns = Counter[Rank]()
        by_group = defaultdict(list)
        for delay in blamed:
            for way, wait_ns in zip(delay.ways, delay.waits_ns, strict=True):
                waiters_ns[way.rank] += wait_ns
            if delay.began is delay:
                by_group[delay.group].append(delay)
        # Of groups that wait about as long, the one that meets more often tells more closely where.
        totals_ns = {group: sum(delay.wait_ns for delay in own) for group, own in by_group.items()}
        hit = (own for group, own in by_group.items() if totals_ns[group] >= _ABOUT_AS_LONG * max(totals_ns.values()))
        delays = max(hit, key=len, default=[])
        return cls(delays, fmean(waiters_ns[way.rank] for way in delays[0].others) if delays else 0, waiters_ns)


def _standing_out(charges: dict[Rank, _Charge]) -> Iterator[Rank]:
    """The worst first."""
    for rank in sorted(charges, key=lambda rank: -charges[rank].wait_ns):
        usual_ns = median_high(charge.wait_ns for other, charge in charges.items() if other is not rank)
        if charges[rank].wait_ns > _NOTABLE_FACTOR * usual_ns:
            yield rank


def _by_pass_ns(delays: list[Delay]) -> dict[RankPass, float]:
    waits_ns: defaultdict[RankPass, float] = defaultdict(float)
    for delay in delays:
        waits_ns[delay.late.labelled] += delay.wait_ns
    return waits_ns


def _of_bad_passes(blamed: list[Delay], own: list[Delay], usual_ns: float) -> list[Delay]:
    """Those that began where the wait for the rank's `own` delays takes much of a pass."""
    waits_ns = _by_pass_ns(own)
    bad = {one for one in waits_ns if waits_ns[one] > _BAD_PASS_SHARE * max(one.end_ns - one.start_ns, usual_ns)}
    return [delay for delay in blamed if bad and delay.began and delay.began.late.labelled in bad]


def _straggler(rank: Rank, charge: _Charge, collectives: int) -> Straggler:
    by_pass_ns = _by_pass_ns(charge.delays)
    worst = max(by_pass_ns, key=by_pass_ns.__getitem__)
    longest = max((delay for delay in charge.delays if delay.late.labelled == worst), key=lambda delay: delay.wait_ns)
    return Straggler(
        rank,
        collectives,
        charge.wait_ns,
        max(delay.wait_ns for delay in charge.delays),
        {waiter: wait_ns for waiter, wait_ns in charge.waiters_ns.items() if waiter is not rank},
        worst,
        by_pass_ns[worst],
        longest.late.layer_id,
        lateness_of(charge.delays),
    )
