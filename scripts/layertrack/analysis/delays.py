"""Who made the others wait at each collective, and where that delay began.

A collective ends on all its ranks together. So the rank in which it is shortest came last, and the others' extra time
in it is their wait, as far as no other work of theirs covers it. Since the group last met, the late rank had more work
than the others, or more idle time, or it was itself held up in another group. In that case the delay is followed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from layertrack.analysis.arrivals import Rank, RankPass
from layertrack.analysis.meetings import Meeting

NOTABLE_OPENING_NS = 10**6  # profilers start further apart than this
_AT_ONCE_NS = 10_000  # between two kernels that were queued on one stream


class Way(NamedTuple):
    """A rank's time from the group's last collective to this one."""

    rank: Rank
    since: int  # these two are positions in its arrivals
    at: int

    @property
    def labelled(self) -> RankPass:
        found = self.rank.arrivals.passes[self.at]
        assert found  # only those of labelled passes are paired
        return found

    @property
    def length_ns(self) -> int:
        return self.rank.arrivals.lengths_ns[self.at]

    @property
    def layer_id(self) -> int:
        return self.rank.columns.layer_ids[self.rank.arrivals.places[self.at]]

    @property
    def places(self) -> slice:
        """With the work that runs beside the last collective: a rank that waits in it gets that done meanwhile."""
        places = self.rank.arrivals.places
        return slice(places[self.since], places[self.at])

    @property
    def work_ns(self) -> int:
        return sum(self.rank.columns.own_ns[self.places])

    @property
    def idle_ns(self) -> int:
        until_ns, places = self.rank.columns.idle_until_ns, self.rank.arrivals.places
        return until_ns[places[self.at]] - until_ns[places[self.since]]

    @property
    def held_ns(self) -> int:
        """In other groups' collectives."""
        return sum(self.rank.arrivals.own_ns[self.since + 1 : self.at])


@dataclass(eq=False, slots=True)
class Delay:
    group: tuple[Rank, ...]
    ways: list[Way]
    last: int  # in the group
    waits_ns: list[int]
    is_opening: bool  # the group's first collective, or queued behind it: it waits for the last profiler to start
    began: Delay | None = None  # where a rank was late by its own doing: this one, or an earlier; None if not seen

    @property
    def is_of_the_opening(self) -> bool:
        return bool(self.began and self.began.is_opening)

    @property
    def late(self) -> Way:
        return self.ways[self.last]

    @property
    def others(self) -> list[Way]:
        return self.ways[: self.last] + self.ways[self.last + 1 :]

    @property
    def wait_ns(self) -> float:
        """Of the average other rank."""
        return sum(self.waits_ns) / (len(self.ways) - 1)


def delays_of(meetings: list[Meeting]) -> list[Delay]:
    groups = {meeting.ranks for meeting in meetings}
    bits = {rank: 1 << at for at, rank in enumerate({rank for group in groups for rank in group})}
    members = {group: sum(map(bits.__getitem__, group)) for group in groups}
    met_with = {rank: [0] * len(rank.arrivals.places) for rank in bits}
    for group, arrivals in meetings:
        for rank, at in zip(group, arrivals, strict=True):
            met_with[rank][at] = members[group]
    delays = []
    delay_at: dict[Rank, dict[int, Delay]] = {rank: {} for rank in bits}
    for group, arrivals in meetings:
        places, mask = zip(group, arrivals, strict=True), members[group]
        delays.append(_delay(group, [Way(rank, _last_met(met_with[rank], at, mask), at) for rank, at in places]))
        for way in delays[-1].ways:
            delay_at[way.rank][way.at] = delays[-1]
    for opening in [delay for delay in delays if delay.is_opening and delay.wait_ns > NOTABLE_OPENING_NS]:
        for delay in _queued_behind(opening, delay_at):
            delay.is_opening = True
    sources = {delay: _source(delay, delay_at) for delay in delays}
    for delay in delays:
        delay.began = _followed(delay, sources)
    return delays


def _last_met(met_with: list[int], at: int, members: int) -> int:
    at -= 1
    while at >= 0 and met_with[at] & members != members:
        at -= 1
    return at


def _delay(group: tuple[Rank, ...], ways: list[Way]) -> Delay:
    lengths_ns = [rank.arrivals.lengths_ns[at] for rank, _, at in ways]
    shortest_ns = min(lengths_ns)
    waits_ns = [min(rank.arrivals.lengths_ns[at] - shortest_ns, rank.arrivals.own_ns[at]) for rank, _, at in ways]
    return Delay(group, ways, lengths_ns.index(shortest_ns), waits_ns, any(way.since < 0 for way in ways))


def _queued_behind(delay: Delay, delay_at: dict[Rank, dict[int, Delay]]) -> Iterator[Delay]:
    """A rank that works on while it waits, as through DDP's backward pass, is ahead at the next collectives too."""
    rank, _, at = delay.ways[delay.waits_ns.index(max(delay.waits_ns))]
    while at + 1 in delay_at[rank] and rank.arrivals.start_ns(at + 1) - rank.arrivals.ends_ns[at] < _AT_ONCE_NS:
        at += 1
        yield delay_at[rank][at]


def _source(delay: Delay, delay_at: dict[Rank, dict[int, Delay]]) -> Delay | None:
    """The collective that held the late rank up, if that explains most of the wait; else the delay itself."""
    late = delay.late
    if delay.is_opening or late.since + 1 == late.at:
        return delay
    lateness_ns = fmean(way.length_ns for way in delay.others) - late.length_ns
    if 2 * (late.held_ns - fmean(way.held_ns for way in delay.others)) <= lateness_ns:
        return delay
    held = list(_held_at(late, delay_at))
    by_rank_ns = Counter[Rank | None]()
    for source, time_ns in held:
        by_rank_ns[source.late.rank if source else None] += time_ns
    by_rank_ns[None] -= round(fmean(sum(ns for at, ns in _held_at(way, delay_at) if not at) for way in delay.others))
    holder = max(by_rank_ns, key=by_rank_ns.__getitem__)
    if holder is None or holder is late.rank:  # the exchange itself took long: no rank came late to it
        return None
    return max((entry for entry in held if entry[0] and entry[0].late.rank is holder), key=lambda entry: entry[1])[0]


def _held_at(way: Way, delay_at: dict[Rank, dict[int, Delay]]) -> Iterator[tuple[Delay | None, int]]:
    for at in range(way.since + 1, way.at):
        if delay := delay_at[way.rank].get(at):
            yield delay, delay.waits_ns[delay.group.index(way.rank)]
        else:
            yield None, way.rank.arrivals.own_ns[at]


def _followed(delay: Delay, sources: dict[Delay, Delay | None]) -> Delay | None:
    seen = {delay}
    while (source := sources[delay]) is not delay:
        if source is None or source in seen:
            return None
        seen.add(delay := source)
    return delay
