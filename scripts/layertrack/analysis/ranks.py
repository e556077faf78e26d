"""Compare the ranks of each capture: who is late, by how much and why, and whose kernels are slowest in each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import median, median_low
from typing import NamedTuple

from layertrack.analysis.arrivals import LayerKey, Rank
from layertrack.analysis.captures import (
    ANOTHER_RUN_NS,
    CLOCK_SLACK_NS,
    Missing,
    captures_among,
    copies_among,
    exchanging,
    missing_from,
)
from layertrack.analysis.delays import NOTABLE_OPENING_NS, Delay, delays_of
from layertrack.analysis.meetings import Met, meetings_of
from layertrack.analysis.waits import NOTABLE_SHARE, Straggler, Waits, waits_by_phase

LATE, NONE_LATE, UNKNOWN = "late", "none", "unknown"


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
    alone: list[Rank]  # no other rank of its pipeline stage or replica is here
    waits: Sequence[Waits] = ()
    slowest: Sequence[SlowestRank] = ()
    missing: Sequence[Missing] = ()
    unpaired: Sequence[Rank] = ()  # they spend notable time in collectives that match no other rank's
    opening_wait_ns: int = 0  # 0 unless it stands out
    clocks_ns: dict[Rank, int] = field(default_factory=dict)  # those that are further off than hosts' clocks should be
    may_lack_ranks: bool = False  # also where nothing gives its size, if some of the folder's traces are not compared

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
    captures += [Capture([rank], alone=[rank]) for own in stale for rank in own.ranks]
    return RankComparison(captures, {given[copy]: given[original] for copy, original in copies.items()})


def _is_left_over(capture: Capture, later: Capture) -> bool:
    """A later run wrote files of the same names, but not all of them."""
    own, other = capture.ranks[0].origin, later.ranks[0].origin
    is_named_alike = own.run is not None and own.run == other.run and len(later.ranks) > 1
    return bool(capture.missing) and is_named_alike and other.start_ns - own.end_ns > ANOTHER_RUN_NS


def _captures(ranks: list[Rank], are_all_read: bool) -> Iterator[Capture]:
    """A file that an earlier capture left behind has a name like the others', but neither meets nor overlaps them."""
    met = meetings_of(ranks)
    delays = delays_of(met.meetings)
    groups = {delay.group for delay in delays}
    paired = {rank for group in groups for rank in group}
    near = [(a, b) for a, b in combinations(ranks, 2) if a.origin.is_near(b.origin, trusts_names={a, b} <= paired)]
    for own in _joined(ranks, [*groups, *near]):
        is_all = are_all_read and len(own) == len(ranks)
        yield _capture(own, met, _among(own, delays), is_all)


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
    missing, size = missing_from(origins), origins[0].world_size
    usual_ns = median_low(met.clocks_ns[rank] for rank in ranks)
    unpaired = (rank for rank in ranks if rank in lone or met.lone_ns[rank] > NOTABLE_SHARE * _passes_ns(rank))
    return Capture(
        ranks,
        alone,
        waits=[one for own in joined for one in waits_by_phase(own, _among(own, delays))],
        slowest=[slowest for own in peers for slowest in _slowest_ranks(own)],
        missing=missing,
        unpaired=[rank for rank in unpaired if rank not in alone] if any(rank.channels for rank in ranks) else [],
        opening_wait_ns=_opening_wait_ns(delays),
        clocks_ns={rank: ns for rank in ranks if (ns := abs(met.clocks_ns[rank] - usual_ns)) > CLOCK_SLACK_NS},
        may_lack_ranks=bool(missing) or (len(ranks) < size if size else not are_all_read),
    )


def _among(ranks: list[Rank], delays: list[Delay]) -> list[Delay]:
    return [delay for delay in delays if delay.group[0] in ranks]


def _passes_ns(rank: Rank) -> int:
    return sum(found.end_ns - found.start_ns for found in rank.passes)


def _opening_wait_ns(delays: list[Delay]) -> int:
    opening_ns = max((max(delay.waits_ns) for delay in delays if delay.is_opening), default=0)
    later_ns = max((max(delay.waits_ns) for delay in delays if not delay.is_of_the_opening), default=0)
    return opening_ns if opening_ns > max(NOTABLE_OPENING_NS, 2 * later_ns) else 0


def _slowest_ranks(ranks: list[Rank]) -> Iterator[SlowestRank]:
    by_layer: defaultdict[LayerKey, dict[Rank, float]] = defaultdict(dict)
    for rank in ranks:
        for key, time_ns in rank.compute_ns.items():
            by_layer[key][rank] = time_ns
    for key, by_rank in by_layer.items():
        slowest = max(by_rank, key=by_rank.__getitem__)
        if others_ns := median([time_ns for rank, time_ns in by_rank.items() if rank is not slowest] or [0]):
            yield SlowestRank(key, slowest, by_rank[slowest], others_ns)
