"""Charge every instant of a GPU once: to one running kernel or copy, or to idle.

    GEMM   |==========|          own time 10
    norm        |-----===|       own time 3: it was launched early, and waited for the GEMM
    copy  |=-------------==|     own time 3: on another stream, it only runs beside them

On each stream only the oldest running event counts, since those behind it wait. Between streams the lowest rank
has the instant, and among equals the one that started first. The ledger gives the ranks.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, TypeVar

from layertrack.trace.index import GpuEvent, RowId, end_of

Claim = TypeVar("Claim", bound=tuple[Any, ...])
Ranks = Callable[[range], Sequence[int]]


def first_claims(spans: Iterable[tuple[int, int, Claim]]) -> Iterator[tuple[int, int, Claim]]:
    """Overlapping spans as pieces in time order, each with the lowest claim that covers it."""
    coming = sorted(spans, reverse=True)
    running: list[tuple[Claim, int]] = []
    now_ns = 0
    while coming or running:
        if not running:
            now_ns = coming[-1][0]
        while coming and coming[-1][0] <= now_ns:
            _, end_ns, claim = coming.pop()
            heappush(running, (claim, end_ns))
        while running and running[0][1] <= now_ns:
            heappop(running)
        if running:
            claim, end_ns = running[0]
            until_ns = min(end_ns, coming[-1][0]) if coming else end_ns
            yield now_ns, until_ns, claim
            now_ns = until_ns


class OwnTime:
    """Of one GPU's work, which is in order of start. A place is an index into that."""

    def __init__(self, work: list[GpuEvent], starts_ns: list[int], ranks_of: Ranks, cuts_ns: list[int]) -> None:
        """Sums will be asked for between `cuts_ns`, so what an event is charged beyond one is noted."""
        self._work, self._cuts_ns = work, cuts_ns
        self.own_ns = array("q")
        self.idle_until_ns = array("q")  # all the idle time before each event
        self.carried_ns: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by cut, then place
        self.joined = bytearray(len(work))  # the event starts while another runs
        crossings = self._charge_first_started(starts_ns)
        at_cuts = self._chains(bisect_left(starts_ns, cut_ns) - 1 for cut_ns in cuts_ns if cut_ns > starts_ns[0])
        cut = {chain for chain in at_cuts if self._is_cut(chain)}
        for chain in cut.union(self._chains(crossings)):
            ranks = ranks_of(chain)
            if chain in cut or min(ranks) != max(ranks):
                self._charge_by_rank(chain, ranks)

    def _charge_first_started(self, starts_ns: list[int]) -> Sequence[int]:
        """Returns the places at which an overlap goes from one stream to another."""
        work, own_ns, joined, crossings = self._work, self.own_ns, self.joined, array("q")
        charge, note_idle = own_ns.append, self.idle_until_ns.append
        idle_ns, busy_until_ns = 0, starts_ns[0] if work else 0
        for start_ns, end_ns in zip(starts_ns, map(end_of, work), strict=True):
            if start_ns >= busy_until_ns:
                idle_ns += start_ns - busy_until_ns
                charge(end_ns - start_ns)
                busy_until_ns = end_ns
            else:
                place = len(own_ns)
                joined[place] = 1
                if work[place].stream != work[place - 1].stream:
                    crossings.append(place)
                if end_ns > busy_until_ns:
                    charge(end_ns - busy_until_ns)
                    busy_until_ns = end_ns
                else:
                    charge(0)
            note_idle(idle_ns)
        return crossings

    def _chains(self, places: Iterable[int]) -> Iterator[range]:
        """The runs of events that overlaps join to these, which are in order."""
        end = 0
        for place in places:
            if place >= end:
                end = self.joined.find(0, place + 1)
                end = len(self.joined) if end < 0 else end
                yield range(self.joined.rfind(0, 0, place + 1), end)

    def _is_cut(self, chain: range) -> bool:
        events = self._work[chain.start : chain.stop]
        return bisect_right(self._cuts_ns, events[0].start_ns) < bisect_left(self._cuts_ns, max(map(end_of, events)))

    def _charge_by_rank(self, chain: range, ranks: Sequence[int]) -> None:
        work, own_ns, cuts_ns = self._work, self.own_ns, self._cuts_ns
        spans = []
        taken_until_ns: dict[RowId, int] = {}
        for place, rank in zip(chain, ranks, strict=True):
            event, own_ns[place] = work[place], 0
            start_ns = max(event.start_ns, taken_until_ns.get(event.stream, event.start_ns))
            if event.end_ns > start_ns:
                taken_until_ns[event.stream] = event.end_ns
                spans.append((start_ns, event.end_ns, (rank, place)))
        for from_ns, to_ns, (_, place) in first_claims(spans):
            own_ns[place] += to_ns - from_ns
            for cut_ns in cuts_ns[bisect_right(cuts_ns, work[place].start_ns) : bisect_left(cuts_ns, to_ns)]:
                carried_ns = self.carried_ns[cut_ns]
                carried_ns[place] = carried_ns.get(place, 0) + to_ns - max(from_ns, cut_ns)
