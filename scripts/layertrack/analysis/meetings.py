"""Which collectives of different ranks are the same one.

Ranks meet within groups: tensor-parallel, data-parallel, the experts'. Two ranks are of one group if their kernels or
`pg_config` say so, or if their collectives end together. Steps are paired by time, and a step's collectives by count.

    rank 0   ==|--wait--|====|-|====|--wait--|
    rank 1   =========|-|====|-|===========|-|     ends with rank 0
    rank 2   ===|-|====|-|=====|-|                 is of another group

On one clock the ends coincide. Where hosts' clocks differ they keep one distance, and that must be steadier than a
rank is against its own next step: otherwise the same model would seem to meet any other capture of itself.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter, sub
from statistics import fmean, median, median_low
from typing import NamedTuple

from layertrack.analysis.arrivals import Channel, Rank, Visit
from layertrack.analysis.captures import exchanging

# Ends are together within half the time that the exchange itself takes, plus the timers' jitter and the clocks' drift.
_JITTER_NS = 2_000
_DRIFT = 2e-5
_TOGETHER_SHARE = 0.8  # of a channel's collectives
_ONE_HOST_NS = 50_000  # the clocks of one host's GPUs differ by less
_ENOUGH = 24  # collectives, for a median that chance does not move much
_FEWEST = 3
_STEADIER = 0.5  # than chance, with enough collectives
_FAR_STEADIER = 0.1  # with fewer, and then in every one
_LAG = 4  # collectives: over several layers, ranks that never meet drift further apart
_EDGE_STEPS = 24  # where clocks differ, the captures must open within so many steps of one another
_SAMPLE = 128  # collectives, to judge an offset by

Pair = tuple[int, int]  # positions in two ranks' arrivals


class Meeting(NamedTuple):
    """One collective."""

    ranks: tuple[Rank, ...]
    arrivals: tuple[int, ...]  # a position in each one's arrivals


class Met(NamedTuple):
    meetings: list[Meeting]
    lone_ns: Counter[Rank]  # own time in the channels in which it met no other
    clocks_ns: dict[Rank, int]  # how far its clock is ahead of those that it met


class _Track(NamedTuple):
    """One rank's collectives in one channel."""

    rank: Rank
    visits: list[Visit]

    def of(self, column: Sequence[int]) -> list[int]:
        """Its share of a column of the rank's arrivals."""
        return [column[at] for visit in self.visits for at in visit.arrivals.values()]


def meetings_of(ranks: Sequence[Rank]) -> Met:
    tracks: defaultdict[tuple[int, Channel], list[_Track]] = defaultdict(list)
    for world, members in enumerate(exchanging([rank.origin for rank in ranks])):
        for at in members:
            for channel, visits in ranks[at].channels.items():
                tracks[world, channel].append(_Track(ranks[at], visits))
    matcher = _Matcher(ranks)
    met = Met([], Counter(), matcher.clocks_ns)
    # The busiest channel shows the clocks best, and the others then go by them.
    for (_, channel), own in sorted(
        tracks.items(), key=lambda entry: -sum(len(one.arrivals) for one in entry[1][0].visits)
    ):
        meetings = matcher.meetings(channel, own)
        met.meetings.extend(meetings)
        for track in _lone(own, meetings):
            met.lone_ns[track.rank] += sum(track.of(track.rank.arrivals.own_ns))
    return met


def _lone(tracks: list[_Track], meetings: list[Meeting]) -> list[_Track]:
    paired = {rank for group in {meeting.ranks for meeting in meetings} for rank in group}
    return [track for track in tracks if track.rank not in paired]


class _Matcher:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._order = {rank: at for at, rank in enumerate(ranks)}
        self.clocks_ns = dict.fromkeys(ranks, 0)
        self._clock_of = dict(self._order)  # equal for ranks whose clocks have been compared

    def meetings(self, channel: Channel, tracks: list[_Track]) -> list[Meeting]:
        # The rank that waits least leads, since it shows how long the exchange itself takes.
        tracks = sorted(tracks, key=lambda track: fmean(track.of(track.rank.arrivals.lengths_ns)))
        found = list(self._in_groups(channel, tracks, trusts_names=False))
        if not found:
            return list(self._in_groups(channel, tracks, trusts_names=True))
        if lone := _lone(tracks, found):  # its peer may have ended near enough to another group to be taken for theirs
            order = sorted(tracks, key=lambda track: track not in lone)
            again = list(self._in_groups(channel, order, trusts_names=False))
            return again if len(_lone(tracks, again)) < len(lone) else found
        return found

    def _in_groups(self, channel: Channel, tracks: list[_Track], *, trusts_names: bool) -> Iterator[Meeting]:
        """Only the collectives that every rank of a group holds."""
        while tracks:
            leader, *others = tracks
            partners, tracks = {}, []
            for other in others:
                first, second = leader.rank, other.rank
                is_sure = bool(channel.group) or first.origin.always_meets(second.origin, trusts_names=trusts_names)
                if first.stacks & second.stacks and (pairs := self._match(leader, other, is_sure=is_sure)):
                    partners[other.rank] = dict(pairs)
                else:
                    tracks.append(other)
            if partners:
                shared = sorted(set.intersection(*map(set, partners.values())))
                group = tuple(sorted((leader.rank, *partners), key=self._order.__getitem__))
                columns = (shared if rank is leader.rank else map(partners[rank].__getitem__, shared) for rank in group)
                yield from (Meeting(group, arrivals) for arrivals in zip(*columns, strict=True))

    def _match(self, first: _Track, second: _Track, *, is_sure: bool) -> list[Pair]:
        """`is_sure` is that they are of one group, if they are of one capture."""
        offset_ns = self.clocks_ns[second.rank] - self.clocks_ns[first.rank]
        is_known = self._clock_of[first.rank] == self._clock_of[second.rank]
        are_contemporary = first.rank.origin.gap_ns(second.rank.origin) < 0
        pairs = list(_pairs(first, second, offset_ns))
        for near_ns in _near_offsets_ns(first, second, pairs, offset_ns):
            if together := _together(first, second, pairs, near_ns):
                self._set_clock(first.rank, second.rank, near_ns)
                return pairs if is_sure else together
        if not is_known and (steady_ns := _steady_offset_ns(first, second, are_contemporary)) is not None:
            shifted = list(_pairs(first, second, steady_ns))
            together = _together(first, second, shifted, steady_ns)
            if together or (is_sure and are_contemporary):
                self._set_clock(first.rank, second.rank, steady_ns)
                return shifted if is_sure else together
        return pairs if is_sure else []

    def _set_clock(self, first: Rank, second: Rank, offset_ns: int) -> None:
        old, new = self._clock_of[second], self._clock_of[first]
        change_ns = self.clocks_ns[first] + offset_ns - self.clocks_ns[second]
        for rank in [rank for rank, clock in self._clock_of.items() if clock == old != new]:
            self._clock_of[rank] = new
            self.clocks_ns[rank] += change_ns


def _pairs(first: _Track, second: _Track, offset_ns: int) -> Iterator[Pair]:
    """Of the steps that end within half their length of each other."""
    taken = 0
    for visit in first.visits:
        end_ns = visit.end_ns + offset_ns
        after = bisect_left(second.visits, end_ns, taken, key=attrgetter("end_ns"))
        near = range(max(after - 1, taken), min(after + 1, len(second.visits)))
        apart_ns, at = min(((abs(second.visits[at].end_ns - end_ns), at) for at in near), default=(0, None))
        if at is not None and 2 * apart_ns < min(visit.span_ns, second.visits[at].span_ns):
            taken = at + 1
            yield from _by_count(visit, second.visits[at])


def _by_count(first: Visit, second: Visit) -> Iterator[Pair]:
    """After a lost record the counts differ, and nothing is paired. A step that is cut short still has its layers'."""
    if first.numbered == second.numbered:
        numbers, shift = range(first.numbered), 0
    elif len(first.inner) == len(second.inner):
        numbers, shift = first.inner, second.inner.start - first.inner.start
    else:
        return
    for number, at in first.arrivals.items():
        if number in numbers and number + shift in second.arrivals:
            yield at, second.arrivals[number + shift]


def _distances_ns(first: _Track, second: _Track, pairs: list[Pair]) -> list[int]:
    return [second.rank.arrivals.ends_ns[other] - first.rank.arrivals.ends_ns[own] for own, other in pairs]


def _together(first: _Track, second: _Track, pairs: list[Pair], offset_ns: int) -> list[Pair]:
    """Those that end together, if nearly all do."""
    own, other, found = first.rank.arrivals, second.rank.arrivals, []
    for pair, distance_ns in zip(pairs, _distances_ns(first, second, pairs), strict=True):
        exchange_ns = min(own.lengths_ns[pair[0]], other.lengths_ns[pair[1]])
        drift_ns = _DRIFT * (own.ends_ns[pair[0]] - own.ends_ns[pairs[0][0]])
        if abs(distance_ns - offset_ns) <= exchange_ns / 2 + _JITTER_NS + drift_ns:
            found.append(pair)
    return found if len(found) >= _TOGETHER_SHARE * len(pairs) else []


def _near_offsets_ns(first: _Track, second: _Track, pairs: list[Pair], offset_ns: int) -> Iterator[int]:
    yield offset_ns
    if 0 < abs(offset_ns) < _ONE_HOST_NS:  # it may have come from ranks that only happened to keep pace
        yield 0
    if len(pairs) >= _ENOUGH:
        found_ns = median_low(_distances_ns(first, second, pairs))
        if abs(found_ns - offset_ns) < _ONE_HOST_NS:
            yield found_ns


def _steady_offset_ns(first: _Track, second: _Track, are_contemporary: bool) -> int | None:
    """The distance between the two clocks, if the collectives' ends show one. Another capture needs more to show it."""
    offsets_ns = {
        other.end_ns - own.end_ns
        for own_count, other_count in ((2, _EDGE_STEPS), (_EDGE_STEPS, 2))
        for own in first.visits[:own_count]
        for other in second.visits[:other_count]
    }
    ends_ns = first.of(first.rank.arrivals.ends_ns)[: _SAMPLE + len(first.visits[0].arrivals)]
    own_next = ends_ns[len(first.visits[0].arrivals) if len(first.visits) > 1 else 1 :]
    chance_ns = list(map(sub, own_next, ends_ns))
    found = []
    for offset_ns in offsets_ns:
        distances_ns = _distances_ns(first, second, list(islice(_pairs(first, second, offset_ns), _SAMPLE)))
        if len(distances_ns) >= _ENOUGH and len(chance_ns) > 2 * _LAG:
            wander_ns = median(_changes_ns(distances_ns, _LAG))
            is_steady = wander_ns <= _STEADIER * median(_changes_ns(chance_ns, _LAG))
        elif min(len(distances_ns), len(chance_ns)) >= _FEWEST and are_contemporary:
            wander_ns = max(_changes_ns(distances_ns, 1))
            is_steady = wander_ns <= _FAR_STEADIER * median(_changes_ns(chance_ns, 1))
        else:
            continue
        if is_steady:
            found.append((wander_ns, -len(distances_ns), abs(offset_ns), median_low(distances_ns[:_ENOUGH])))
    return min(found)[-1] if found else None


def _changes_ns(distances_ns: list[int], lag: int) -> list[int]:
    return [abs(later - own) for later, own in zip(distances_ns[lag:], distances_ns, strict=False)]
