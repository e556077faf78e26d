"""One table of a GPU's time. Every figure is a sum or a statistic over it, so two answers cannot disagree.

A row is a kernel or copy, and its place is its index in the GPU's work, which is in order of start. The columns:

    work[place]          the event        own_ns[place]        its own time (see own_time.py)
    stage_at(place)      its stage        idle_before(place)   the idle time that it ends
    step_of(place)       its step         guide_of[place]      its guide, with its stack, pass and layer; or None

`entries` and `gaps` give the rows and the idle time of a stretch. For a step they add up to its length exactly.
"""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress, count, groupby
from operator import attrgetter, sub
from typing import NamedTuple, Protocol

from layertrack.analysis.own_time import OwnTime
from layertrack.analysis.start_waits import start_waits_ns
from layertrack.evidence.model import Pass
from layertrack.evidence.names import is_communication, waits_for_ranks
from layertrack.evidence.steps.timeline import OTHER, STAGES, Step, Timeline
from layertrack.trace.index import Gpu, GpuEvent, RowId, end_of, name_of, start_of
from layertrack.view.guides import Guide, GuideRow, StageSlice


class Stretch(Protocol):
    """A step's span, a guide, a pass or a `Span`."""

    @property
    def start_ns(self) -> int: ...
    @property
    def end_ns(self) -> int: ...


class Span(NamedTuple):
    start_ns: int
    end_ns: int

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns


class Entry(NamedTuple):
    place: int
    event: GpuEvent
    stage: str
    guide: Guide | None
    own_ns: int  # within the stretch that was asked for


class Gap(NamedTuple):
    """Nothing at all runs on the GPU."""

    place: int  # of the event that ends it
    start_ns: int
    end_ns: int


class Stage(NamedTuple):
    name: str
    own_ns: int
    communication_ns: int  # exposed; part of own_ns


class Ledger:
    def __init__(
        self, gpu: Gpu, rows: list[GuideRow], timeline: Timeline, also_communication: re.Pattern[str] | None = None
    ) -> None:
        self.pid, self.work, self.rows = gpu.pid, gpu.work, rows
        self.steps, self.notes, self._stages = list(timeline.steps), timeline.notes, timeline.stage_of
        self.starts_ns: list[int] = list(map(start_of, self.work))
        names = set(map(name_of, self.work))
        self.communication = {name for name in names if is_communication(name, also_communication)}
        self.guide_of: list[Guide | None] = [None] * len(self.work)
        self.places_of = {guide: self._enter(guide) for row in rows for guide in row.guides}
        self.crowded: set[Pass] = set()  # passes that ran together with another, and may have given way to it
        self._spans = {step.start_ns: self._span(step) for step in self.steps}
        cuts_ns = sorted({time_ns for span in self._spans.values() for time_ns in span})
        charged = OwnTime(self.work, self.starts_ns, self._ranks, cuts_ns)
        self.own_ns, self.idle_until_ns, self._carried_ns = charged.own_ns, charged.idle_until_ns, charged.carried_ns
        self._joined = charged.joined
        self.start_waits_ns: dict[int, int] = {}  # by place: time that is in no figure
        if self.steps and (waiting := {name for name in names if waits_for_ranks(name, also_communication)}):
            self._set_aside(start_waits_ns(self.work, self.own_ns, waiting, self.steps[0].places.stop))

    def stage_at(self, place: int) -> str:
        return STAGES[self._stages[place]]

    def span_of(self, step: Step) -> Span:
        """Where its length is unknown, as far as its own work goes."""
        return self._spans[step.start_ns]

    def step_of(self, place: int) -> Step | None:
        return self.step_at(self.starts_ns[place])

    def step_at(self, time_ns: int) -> Step | None:
        begun = bisect_right(self.steps, time_ns, key=start_of)
        return self.steps[begun - 1] if begun and time_ns < self.span_of(self.steps[begun - 1]).end_ns else None

    def step_of_pass(self, found: Pass) -> Step | None:
        return self.step_at(found.layers[len(found.layers) // 2].start_ns)

    def whole(self) -> Span:
        """From the GPU's first work to the end of its last."""
        length_ns = sum(self.own_ns) + self.idle_until_ns[-1] + sum(self.start_waits_ns.values())
        return Span(self.starts_ns[0], self.starts_ns[0] + length_ns)

    def time_in(self, stretch: Stretch) -> int:
        """Its length, without a wait for another rank's profiler."""
        waits_ns = (ns for at, ns in self.start_waits_ns.items() if at in self.places_in(stretch))
        return stretch.end_ns - stretch.start_ns - sum(waits_ns)

    def places_in(self, stretch: Stretch) -> range:
        """Of the events that start in it."""
        return range(bisect_left(self.starts_ns, stretch.start_ns), bisect_left(self.starts_ns, stretch.end_ns))

    def events_at(self, places: Sequence[int]) -> list[GpuEvent]:
        if isinstance(places, range):
            return self.work[places.start : places.stop]
        return [self.work[place] for place in places]

    def own_at(self, places: Sequence[int]) -> Sequence[int]:
        if isinstance(places, range):
            return self.own_ns[places.start : places.stop]
        return [self.own_ns[place] for place in places]

    def run_alone(self, places: Sequence[int]) -> bool:
        """They follow one another, and nothing overlaps them: their own times are their durations."""
        is_plain = isinstance(places, range) and not self.start_waits_ns
        return is_plain and bool(places) and self._joined.find(1, places[0], places[-1] + 2) < 0

    def charges(self, stretch: Stretch) -> tuple[Sequence[int], Sequence[int]]:
        """Places, and their own times. An event that crosses a step's edge is shared; at other edges it is not."""
        places = self.places_in(stretch)
        before_ns, after_ns = self._carried_ns.get(stretch.start_ns, {}), self._carried_ns.get(stretch.end_ns, {})
        if not (before_ns or after_ns):
            return places, self.own_at(places)
        own_ns = dict(sorted(before_ns.items())) | dict(zip(places, self.own_at(places), strict=True))
        return list(own_ns), [time_ns - after_ns.get(place, 0) for place, time_ns in own_ns.items()]

    def entries(self, stretch: Stretch) -> Iterator[Entry]:
        for place, own_ns in zip(*self.charges(stretch), strict=True):
            yield Entry(place, self.work[place], self.stage_at(place), self.guide_of[place], own_ns)

    def stages(self, stretch: Stretch) -> list[Stage]:
        """In the order in which they first run."""
        places, own_ns = self.charges(stretch)
        stages = bytes(map(self._stages.__getitem__, places))
        exposed = self._communicate(places)
        found = []
        for stage in dict.fromkeys(stages):
            is_in = stages.translate(bytes(number == stage for number in range(256)))
            times_ns = list(compress(own_ns, is_in))
            found.append(Stage(STAGES[stage], sum(times_ns), sum(compress(times_ns, compress(exposed, is_in)))))
        return found

    def stage_slices(self) -> Iterator[StageSlice]:
        """Each step's unbroken runs of one stage. Work that only runs beside others breaks none."""
        for step in self.steps:
            places = self.places_in(self.span_of(step))
            charged = (at for at in compress(places, self.own_at(places)) if not self._is_beside(self.work[at]))
            for stage, run in groupby(charged, key=self.stage_at):
                events = self.events_at(list(run))
                yield StageSlice(stage, events[0].start_ns, max(map(end_of, events)))

    def compute_ns(self, stretch: Stretch) -> int:
        """Own time outside communication, which is mostly a wait for other GPUs."""
        places, own_ns = self.charges(stretch)
        return sum(own_ns) - sum(compress(own_ns, self._communicate(places)))

    def idle_before(self, place: int) -> int:
        return self.idle_until_ns[place] - self.idle_until_ns[place - 1] if place else 0

    def idle_in(self, stretch: Stretch) -> int:
        return self._idle_until(stretch.end_ns) - self._idle_until(stretch.start_ns)

    def gaps(self, stretch: Stretch, shortest_ns: int = 1) -> Iterator[Gap]:
        """The idle time in any stretch, cut at its edges."""
        first = max(bisect_right(self.starts_ns, stretch.start_ns), 1)
        end = min(bisect_left(self.starts_ns, stretch.end_ns) + 1, len(self.work))
        lengths_ns = map(sub, self.idle_until_ns[first:end], self.idle_until_ns[first - 1 : end])
        for place in compress(count(first), map(shortest_ns.__le__, lengths_ns)):
            start_ns = max(self.starts_ns[place] - self.idle_before(place), stretch.start_ns)
            if start_ns < (end_ns := min(self.starts_ns[place], stretch.end_ns)):
                yield Gap(place, start_ns, end_ns)

    def guide_around(self, gap: Gap) -> Guide | None:
        """The layer in which the GPU idles, or whose start it waits for after another layer of its pass."""
        before, after = self.guide_of[gap.place - 1], self.guide_of[gap.place]
        if after and (after.start_ns < gap.end_ns or (before and before.source is after.source)):
            return after
        return before if before and before.end_ns >= gap.end_ns else None

    def _idle_until(self, time_ns: int) -> int:
        place = bisect_left(self.starts_ns, time_ns)
        if place == len(self.work):
            return self.idle_until_ns[-1] if place else 0
        return self.idle_until_ns[place] - min(self.starts_ns[place] - time_ns, self.idle_before(place))

    def _set_aside(self, waits_ns: dict[int, int]) -> None:
        self.start_waits_ns = waits_ns
        for place, wait_ns in waits_ns.items():
            self.own_ns[place] -= wait_ns
            if place in self.steps[0].places:
                self.steps[0] = self.steps[0]._replace(end_ns=None, why_unknown="it waits for another rank to start")

    def _span(self, step: Step) -> Span:
        if step.end_ns is not None:
            return Span(step.start_ns, step.end_ns)
        end_ns = max(map(end_of, self.events_at(step.places)), default=step.start_ns)
        return Span(step.start_ns, min([end_ns, *self.starts_ns[step.places.stop : step.places.stop + 1]]))

    def _communicate(self, places: Sequence[int]) -> list[bool]:
        if not self.communication:
            return []
        return list(map(self.communication.__contains__, map(name_of, self.events_at(places))))

    def _enter(self, guide: Guide) -> Sequence[int]:
        events = guide.layer.work
        if not events:
            return range(0)
        first = bisect_left(self.starts_ns, events[0].start_ns)
        end = first + len(events)
        if self.work[first:end] == events:
            self.guide_of[first:end] = [guide] * len(events)
            return range(first, end)
        places = array("q", sorted(self.work.index(e, bisect_left(self.starts_ns, e.start_ns)) for e in events))
        for place in places:
            self.guide_of[place] = guide
        return places

    def _ranks(self, places: range) -> list[int]:
        """Who has an instant that several streams share. The lowest comes first:

        1. A pass's kernels, then the communication and copies in line with them. Of two passes the shorter comes
           first, since the longer would otherwise leave it no time at all.
        2. In the same way the rest of a stage, such as a head or a pass without guides. What a pass's own replay
           exchanges or copies on a stream of its own belongs here. Then work of no stage.
        3. Other communication on a stream of its own, then copies on one.
        """
        order, ranks, passes = self._pass_order, [], set()
        for place in places:
            event, guide = self.work[place], self.guide_of[place]
            moves = 2 if event.category == "copy" else event.name in self.communication
            if moves and event.stream in self._side_streams:
                ranks.append(3 * (len(order) + 2 * (event.correlation not in self._pass_of_replay)) + moves)
            elif found := guide.source if guide else self._pass_of_replay.get(event.correlation):
                ranks.append(3 * order[found] + moves)
                passes.add(found)
            else:
                ranks.append(3 * (len(order) + (self._stages[place] == OTHER)) + moves)
        if len(passes) > 1:
            self.crowded |= passes
        return ranks

    def _is_beside(self, event: GpuEvent) -> bool:
        return event.stream in self._side_streams and (event.category == "copy" or event.name in self.communication)

    @cached_property
    def _pass_order(self) -> dict[Pass, int]:
        passes = [found for row in self.rows for found in row.passes]
        return dict(zip(sorted(passes, key=lambda found: found.end_ns - found.start_ns), count()))

    @cached_property
    def _pass_of_replay(self) -> dict[object, Pass]:
        """A replay's embedding and head are in no guide, but they are the pass's kernels too."""
        ends = ((layer, found) for found in self._pass_order for layer in (found.layers[0], found.layers[-1]))
        firsts = ((event, found) for layer, found in ends for event in layer.work[:1])
        return {event.correlation: found for event, found in firsts if event.correlation and not self._is_beside(event)}

    @cached_property
    def _side_streams(self) -> set[RowId]:
        """Those that mostly communicate or copy."""
        counts = Counter(map(attrgetter("stream", "name", "category"), self.work))
        balance = Counter[RowId]()
        for (stream, name, category), launches in counts.items():
            balance[stream] += launches if category == "copy" or name in self.communication else -launches
        return {stream for stream, surplus in balance.items() if surplus >= 0}
