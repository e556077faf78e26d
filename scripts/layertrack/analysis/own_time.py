"""Charge every instant of a GPU once: to the running kernel or copy that started first, or to idle.

    GEMM   |==========|          own time 10
    norm        |-----===|       own time 3: it was launched early, and waited for the GEMM

Communication on another stream is the exception. It is charged only where nothing else runs.
"""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import compress, count, pairwise
from operator import attrgetter

from layertrack.evidence.model import is_communication
from layertrack.trace.index import GpuEvent, RowId

start_of, end_of, name_of = attrgetter("start_ns"), attrgetter("end_ns"), attrgetter("name")


class Clock:
    """One GPU's time. A place is an index into its work, which is in order of start."""

    def __init__(self, work: list[GpuEvent], also_communication: re.Pattern[str] | None = None) -> None:
        self.work = work
        self.starts_ns: list[int] = list(map(start_of, work))
        self.own_ns = array("q")
        self.idle_until_ns = array("q")  # all the idle time before each event
        self.communication = {name for name in set(map(name_of, work)) if is_communication(name, also_communication)}
        self._charge_first_started()
        if self.communication:
            self._let_communication_yield()

    def places_of(self, events: list[GpuEvent]) -> Sequence[int]:
        first = bisect_left(self.starts_ns, events[0].start_ns)
        if self.work[first : first + len(events)] == events:
            return range(first, first + len(events))
        return array("q", sorted(self.work.index(e, bisect_left(self.starts_ns, e.start_ns)) for e in events))

    def events_at(self, places: Sequence[int]) -> list[GpuEvent]:
        if isinstance(places, range):
            return self.work[places.start : places.stop]
        return [self.work[place] for place in places]

    def own_at(self, places: Sequence[int]) -> Sequence[int]:
        if isinstance(places, range):
            return self.own_ns[places.start : places.stop]
        return [self.own_ns[place] for place in places]

    def idle_between(self, start_ns: int, end_ns: int) -> int:
        """Something must run, start or end at each of the two times."""
        first, last = bisect_right(self.starts_ns, start_ns), bisect_right(self.starts_ns, end_ns)
        return self.idle_until_ns[last - 1] - self.idle_until_ns[first - 1] if last > first > 0 else 0

    def idle_before(self, place: int) -> int:
        return self.idle_until_ns[place] - self.idle_until_ns[place - 1] if place else 0

    def _charge_first_started(self) -> None:
        charge, note_idle = self.own_ns.append, self.idle_until_ns.append
        idle_ns, busy_until_ns = 0, self.starts_ns[0] if self.work else 0
        for start_ns, end_ns in zip(self.starts_ns, map(end_of, self.work), strict=True):
            if start_ns >= busy_until_ns:
                idle_ns += start_ns - busy_until_ns
                charge(end_ns - start_ns)
                busy_until_ns = end_ns
            elif end_ns > busy_until_ns:
                charge(end_ns - busy_until_ns)
                busy_until_ns = end_ns
            else:
                charge(0)
            note_idle(idle_ns)

    def _let_communication_yield(self) -> None:
        done = 0
        for place in compress(count(), map(self.communication.__contains__, map(name_of, self.work))):
            if place >= done:
                overlapping = self._overlapping(place, done)
                done = overlapping.stop
                if len(overlapping) > 1 and len({event.stream for event in self.events_at(overlapping)}) > 1:
                    self._charge_again(overlapping)

    def _overlapping(self, place: int, lowest: int) -> range:
        """The events that are joined to this one by a chain of overlaps."""
        work, first = self.work, place
        while first > lowest and not 0 < self.own_ns[first] == work[first].end_ns - work[first].start_ns:
            first -= 1
        end, until_ns = first + 1, work[first].end_ns
        while end < len(work) and (end <= place or work[end].start_ns < until_ns):
            until_ns = max(until_ns, work[end].end_ns)
            end += 1
        return range(first, end)

    def _charge_again(self, places: range) -> None:
        """On each stream only the oldest running event counts: those behind it wait."""
        work, events = self.work, self.events_at(places)
        self.own_ns[places.start : places.stop] = array("q", bytes(8 * len(places)))
        running: defaultdict[RowId, deque[int]] = defaultdict(deque)
        coming = places.start
        for from_ns, to_ns in pairwise(sorted({*map(start_of, events), *map(end_of, events)})):
            while coming < places.stop and work[coming].start_ns <= from_ns:
                running[work[coming].stream].append(coming)
                coming += 1
            for stream, queue in list(running.items()):
                while queue and work[queue[0]].end_ns <= from_ns:
                    queue.popleft()
                if not queue:
                    del running[stream]
            if running:
                _, place = min((work[queue[0]].name in self.communication, queue[0]) for queue in running.values())
                self.own_ns[place] += to_ns - from_ns
