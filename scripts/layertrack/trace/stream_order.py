"""Mend the join where a correlation id is missing or wrong.

A call launches one kernel, and a stream runs kernels in the order of their calls. Work that breaks either rule is
parted from its call. Work without a call then takes the calls without work that lie between those of its neighbours:

    calls    1  2  3  4  5            1  2  3  4  5
    kernels  1  2  0  4  2     ->     1  2  3  4  5

Where the counts differ nothing is settled, and the work is listed in `Gpu.unjoined`.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from math import inf

from layertrack.trace.calls import COPY, KERNEL, REPLAY, call_kind
from layertrack.trace.index import (
    Gpu,
    GpuEvent,
    Launch,
    Row,
    RowId,
    Thread,
    TraceIndex,
    Unjoined,
    start_of,
)
from layertrack.trace.places import PROVENANCE

_LONGEST_GAP_IN_A_REPLAY_NS = 20_000
_NEIGHBOURS = 8  # earlier events that may still be running when one starts


def mend_by_stream_order(index: TraceIndex, hosts: Mapping[Gpu, Collection[RowId]]) -> None:
    recorded: dict[GpuEvent, Launch] = {}
    for thread in index.threads.values():
        recorded.update(_misjoined(thread, index))
    for event, call in recorded.items():
        event.launch, call.work = None, []
    for gpu, pids in hosts.items():
        threads = [thread for thread in index.threads.values() if thread.row[0] in pids]
        if mended := _Mender(gpu, threads, recorded).mend():
            index.notes.append(
                f"GPU {gpu.pid}: {mended} of its events had a wrong correlation id or none, "
                "and were joined to their launches by stream order."
            )


def _misjoined(thread: Thread, index: TraceIndex) -> Iterator[tuple[GpuEvent, Launch]]:
    by_stream: defaultdict[Row, list[Launch]] = defaultdict(list)
    for call in thread.launches:
        if work := call.work:
            kind = call_kind(call.name)
            if (kind == KERNEL and len(work) > 1) or (
                kind == COPY and any(event.category == KERNEL for event in work[1:])
            ):
                yield from ((event, call) for event in work)
            elif kind != REPLAY and len(work) == 1 and work[0].category == KERNEL:
                by_stream[work[0].pid, work[0].stream].append(call)
    crossed = [call for calls in by_stream.values() for call in _out_of_order(calls)]
    if crossed and _rows_are_streams(crossed, index):
        yield from ((call.work[0], call) for call in crossed)


def _rows_are_streams(crossed: list[Launch], index: TraceIndex) -> bool:
    """A row may hold several streams, as a lane or a hardware queue does. Their kernels cross, and also overlap."""
    if PROVENANCE in index.categories or all(call.kernel == call.work[0].name for call in crossed):
        return False
    work_on = {gpu.pid: gpu.work for gpu in index.gpus}
    return not any(_overlaps_on_its_row(call.work[0], work_on[call.work[0].pid]) for call in crossed)


def _overlaps_on_its_row(event: GpuEvent, work: list[GpuEvent]) -> bool:
    first, end = (bisect_left(work, time_ns, key=start_of) for time_ns in (event.start_ns, event.end_ns))
    others = work[max(first - _NEIGHBOURS, 0) : min(end, first + _NEIGHBOURS)]
    return any(
        other is not event and other.stream == event.stream and other.end_ns > event.start_ns for other in others
    )


def _out_of_order(calls: list[Launch]) -> list[Launch]:
    """Both calls of each pair whose kernels ran the wrong way round, since either may be the faulty one."""
    in_order: list[Launch] = []
    crossed = []
    for call in calls:
        if in_order and call.work[0].start_ns < in_order[-1].work[0].start_ns and call.start_ns > in_order[-1].start_ns:
            crossed += [in_order.pop(), call]
        else:
            in_order.append(call)
    return crossed


class _Mender:
    def __init__(self, gpu: Gpu, threads: list[Thread], recorded: Mapping[GpuEvent, Launch]) -> None:
        self.gpu, self.threads, self.recorded = gpu, threads, recorded

    def mend(self) -> int:
        """Returns how many events now have another launch than their id gave them."""
        strays = self._strays()
        if not strays:
            return 0
        # A short gap has the fewest calls to choose from, and takes them away from a longer gap on another stream.
        for gap in sorted(self._gaps(strays), key=lambda gap: _bounds_ns(gap)[1] - _bounds_ns(gap)[0]):
            if not self._settle(gap) and not self._settle_after_opening(gap):
                self._restore(gap)
                self.gpu.unjoined.append(gap)
        mended = [event for event in strays if event.launch and event.launch is not self.recorded.get(event)]
        for call in {event.launch for event in mended if event.launch}:
            call.work.sort(key=start_of)
        return len(mended)

    def _strays(self) -> set[GpuEvent]:
        """Ids count up, so work whose id is below every call's was launched before the capture opened."""
        orphans = [event for event in self.gpu.work if not event.launch]
        ids = (call.correlation for thread in self.threads for call in thread.launches) if orphans else ()
        first_id = min((key for key in ids if isinstance(key, int) and key), default=0)
        first_on_stream = {event.stream: event for event in reversed(self.gpu.work) if event.launch} if orphans else {}

        def is_from_before(event: GpuEvent) -> bool:
            if not isinstance(event.correlation, int) or not 0 < event.correlation < first_id:
                return False
            first = first_on_stream.get(event.stream)
            return not first or event.start_ns <= first.start_ns

        return {event for event in orphans if not is_from_before(event)}

    def _gaps(self, strays: Collection[GpuEvent]) -> Iterator[Unjoined]:
        latest: dict[RowId, GpuEvent] = {}
        waiting: defaultdict[RowId, list[GpuEvent]] = defaultdict(list)

        def gap(stream: RowId, after: GpuEvent | None) -> Unjoined:
            work = waiting.pop(stream)
            return Unjoined(work, latest.get(stream), after, any(event in self.recorded for event in work))

        for event in self.gpu.work:
            if event in strays:
                waiting[event.stream].append(event)
            elif event.launch:
                if event.stream in waiting:
                    yield gap(event.stream, event)
                latest[event.stream] = event
        yield from [gap(stream, None) for stream in list(waiting)]

    @cached_property
    def _spare_calls(self) -> list[Launch]:
        calls = (call for thread in self.threads for call in thread.launches if not call.work)
        return sorted((call for call in calls if call_kind(call.name) in (KERNEL, COPY)), key=start_of)

    @cached_property
    def _clock_lead_ns(self) -> int:
        """How far work seems to start before its launch, where the two clocks disagree."""
        return max([0, *(event.launch.start_ns - event.start_ns for event in self.gpu.work if event.launch)])

    def _settle(self, gap: Unjoined) -> bool:
        replay = _replay_of(gap.before)
        if replay and replay is _replay_of(gap.after):
            _attach(gap.work, [replay] * len(gap.work))
            return True
        spare = self._spare_calls_in(gap)
        if self._pair_in_order(gap.work, spare):
            return True
        # Work without an id that no call is left for belongs to the graph replay that runs around it.
        around = {event: call for event in gap.work if not event.correlation and (call := self._replay_around(event))}
        if not around or not self._pair_in_order([event for event in gap.work if event not in around], spare):
            return False
        _attach(list(around), list(around.values()))
        return True

    def _pair_in_order(self, strays: list[GpuEvent], spare: list[Launch]) -> bool:
        work, calls = [], []
        for kind in {event.category for event in strays}:
            work += [event for event in strays if event.category == kind]
            calls += [call for call in spare if call_kind(call.name) == kind]
            if len(work) != len(calls):
                return False
        if any(call.start_ns > event.start_ns + self._clock_lead_ns for event, call in zip(work, calls, strict=True)):
            return False
        _attach(work, calls)
        return True

    def _settle_after_opening(self, gap: Unjoined) -> bool:
        """With no id, work that was launched before the capture shows only by running before all that has a launch."""
        if gap.before or not self._joined:
            return False
        work = [event for event in gap.work if event.start_ns > self._joined[0].start_ns]
        return 0 < len(work) < len(gap.work) and self._settle(gap._replace(work=work))

    def _spare_calls_in(self, gap: Unjoined) -> list[Launch]:
        start_ns, end_ns = _bounds_ns(gap)
        end_ns = min(end_ns, gap.work[-1].start_ns + self._clock_lead_ns)
        first = bisect_left(self._spare_calls, start_ns, key=start_of)
        calls = self._spare_calls[first : bisect_right(self._spare_calls, end_ns, key=start_of)]
        return [call for call in calls if not call.work]

    def _replay_around(self, event: GpuEvent) -> Launch | None:
        """The replay that runs just before and after it or, failing that, directly beside it."""
        at = bisect_right(self._joined, event.start_ns, key=start_of)
        sides = self._joined[max(at - 1, 0) : at + 1]
        gaps_ns = [max(side.start_ns - event.end_ns, event.start_ns - side.end_ns) for side in sides]
        near = [side for side, gap_ns in zip(sides, gaps_ns, strict=True) if gap_ns < _LONGEST_GAP_IN_A_REPLAY_NS]
        replays = list(map(_replay_of, sides))
        return (
            replays[0]
            if len(replays) == 2 and replays[0] is replays[1]
            else next(filter(None, map(_replay_of, near)), None)
        )

    @cached_property
    def _joined(self) -> list[GpuEvent]:
        return [event for event in self.gpu.work if event.launch]

    def _restore(self, gap: Unjoined) -> None:
        """A recorded launch that the stream's order allows is still the best guess."""
        start_ns, end_ns = _bounds_ns(gap)
        for event in gap.work:
            if (call := self.recorded.get(event)) and start_ns <= call.start_ns <= end_ns:
                _attach([event], [call])


def _bounds_ns(gap: Unjoined) -> tuple[float, float]:
    """When the gap's work can have been launched."""
    return (
        gap.before.launch.start_ns if gap.before and gap.before.launch else -inf,
        gap.after.launch.start_ns if gap.after and gap.after.launch else inf,
    )


def _replay_of(event: GpuEvent | None) -> Launch | None:
    return event.launch if event and event.launch and call_kind(event.launch.name) == REPLAY else None


def _attach(work: list[GpuEvent], calls: list[Launch]) -> None:
    for event, call in zip(work, calls, strict=True):
        event.launch = call
        call.work.append(event)
