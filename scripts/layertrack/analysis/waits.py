"""Among ranks that meet: how long they wait in each phase, and which of them are stragglers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median_high, median_low
from typing import NamedTuple

from layertrack.analysis.arrivals import Rank, RankPass
from layertrack.analysis.delays import Delay
from layertrack.analysis.lateness import Lateness, lateness_of

# Some rank is always last. It is a straggler if it waits this share of a pass less than the usual rank of its group,
NOTABLE_SHARE = 0.02
# and causes this many times the usual rank's wait: where ranks take turns, as with unevenly loaded experts, none is to
# blame. What it causes is no measure of the first: the ranks of one slow host share that between them.
_NOTABLE_FACTOR = 2
_BAD_PASS_SHARE = 1 / 3  # where no rank is late on average, a wait of this much of one pass counts by itself
_EXPLAINED_SHARE = 0.25  # of the wait for it, by its own extra work and idle time
_ABOUT_AS_LONG = 0.8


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

    stack: str
    direction: str
    phase: str
    ranks: list[Rank]
    groups: list[tuple[Rank, ...]]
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

    @property
    def ahead(self) -> Rank | None:
        """Where most ranks are slow, none of them stands out, but one that waits for them all does."""
        rank = max(self.ranks, key=self.waited_ns.__getitem__)
        usual_ns = median_low(self.waited_ns[other] for other in self.ranks)
        floor_ns = _NOTABLE_FACTOR * usual_ns + NOTABLE_SHARE * self.pass_ns * self.passes
        return rank if self.waited_ns[rank] > floor_ns else None


def waits_by_phase(ranks: list[Rank], delays: list[Delay]) -> Iterator[Waits]:
    """A wait counts in the phase in which its delay began."""
    opening_ns = Counter[tuple[Rank, RankPass]]()
    by_phase = defaultdict(list)
    for delay in delays:
        if delay.is_of_the_opening:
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
    charges = {rank: _charge(own) for rank, own in blamed.items()}
    waited_ns = sum((charge.waiters_ns for charge in charges.values()), Counter[Rank]())
    notable_ns = NOTABLE_SHARE * pass_ns * count
    late = _late_on_average(charges, waited_ns, notable_ns) or _late_in_bad_passes(charges, pass_ns)
    suspects = [_straggler(rank, charge, taken[rank]) for rank, charge in late.items()]
    held_up = [rank for rank, wait_ns in unseen_ns.items() if wait_ns > notable_ns]
    held_up += [one.rank for one in suspects if not one.is_explained]
    return Waits(
        *key,
        ranks=ranks,
        groups=list(dict.fromkeys(delay.group for delay in delays)),
        passes=count,
        collectives=max(taken.values()),
        pass_ns=pass_ns,
        wait_ns=sum(delay.wait_ns * len(delay.ways) for delay in delays) / len(ranks),
        caused_ns=caused_ns,
        layer_ids=sorted({layer.layer_id for rank in ranks for layer in rank.compute_ns if layer[:2] == key[:2]}),
        cost_ns={rank: charge.wait_ns for rank, charge in charges.items()},
        waited_ns=waited_ns,
        came_last=Counter(delay.late.rank for delay in delays if delay.wait_ns),
        stragglers=[one for one in suspects if one.is_explained],
        held_up=list(dict.fromkeys(held_up)),
    )


class _Charge(NamedTuple):
    """What one rank cost the others. Each of its groups waits for the same delay, so only the worst-hit one counts."""

    blamed: list[Delay]  # all that began with it
    delays: list[Delay]  # in that group, and of its own making
    wait_ns: float
    waiters_ns: Counter[Rank]


def _charge(blamed: list[Delay]) -> _Charge:
    waiters_ns = Counter[Rank]()
    by_group = defaultdict(list)
    for delay in blamed:
        for rank, wait_ns in zip(delay.group, delay.waits_ns, strict=True):
            waiters_ns[rank] += wait_ns
        if delay.began is delay:
            by_group[delay.group].append(delay)
    # Of groups that wait about as long, the one that meets more often tells more closely where.
    totals_ns = {group: sum(delay.wait_ns for delay in own) for group, own in by_group.items()}
    hit = (own for group, own in by_group.items() if totals_ns[group] >= _ABOUT_AS_LONG * max(totals_ns.values()))
    delays = max(hit, key=len, default=[])
    return _Charge(blamed, delays, fmean(waiters_ns[way.rank] for way in delays[0].others) if delays else 0, waiters_ns)


def _late_on_average(charges: dict[Rank, _Charge], waited_ns: Counter[Rank], notable_ns: float) -> dict[Rank, _Charge]:
    return {
        rank: charge
        for rank, charge in _standing_out(charges)
        if median_low(waited_ns[way.rank] for way in charge.delays[0].others) - waited_ns[rank] > notable_ns
    }


def _late_in_bad_passes(charges: dict[Rank, _Charge], pass_ns: float) -> dict[Rank, _Charge]:
    """A long capture dilutes a stall, so these charges hold only the passes in which the wait for a rank is long."""
    in_bad = {}
    for rank, charge in charges.items():
        waits_ns = _by_pass_ns(charge.delays)
        bad = {one for one in waits_ns if waits_ns[one] > _BAD_PASS_SHARE * max(one.end_ns - one.start_ns, pass_ns)}
        in_bad[rank] = _charge([one for one in charge.blamed if one.began and one.began.late.labelled in bad])
    return dict(_standing_out(in_bad))


def _standing_out(charges: dict[Rank, _Charge]) -> Iterator[tuple[Rank, _Charge]]:
    for rank, charge in charges.items():
        if charge.wait_ns > _NOTABLE_FACTOR * median_high(own.wait_ns for own in charges.values() if own is not charge):
            yield rank, charge


def _by_pass_ns(delays: list[Delay]) -> dict[RankPass, float]:
    waits_ns: defaultdict[RankPass, float] = defaultdict(float)
    for delay in delays:
        waits_ns[delay.late.labelled] += delay.wait_ns
    return waits_ns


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
