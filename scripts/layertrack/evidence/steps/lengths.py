"""Put the turns on the GPU's clock, and say where a step's length is not known."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise

from layertrack.evidence.advice import Remedy
from layertrack.evidence.model import UNKNOWN_PHASE, LeftOut, Pass
from layertrack.evidence.steps.order import EMBEDS_FIRST, LaunchOrder
from layertrack.evidence.steps.scopes import annotation_at
from layertrack.evidence.steps.stages import Staged, staged
from layertrack.evidence.steps.timeline import OTHER, STAGES, Step, Timeline
from layertrack.evidence.steps.turns import TAKES_IN_REQUESTS, Loop, Turn
from layertrack.trace.calls import KERNEL, REPLAY, call_kind
from layertrack.trace.index import Gpu, Launch, TraceIndex, end_of, start_of

_STAGE_OF_MARK = {"F": "forward", "L": "forward", "V": "verify", "S": "sampling", "B": "backward", "O": "optimizer"}
_STAGE_OF_MARK |= dict.fromkeys("MAD", "draft")
_STAGE_CODES = bytes(STAGES.index(_STAGE_OF_MARK.get(chr(mark), "other")) for mark in range(256))
# A server with no request to work on waits far longer than a step takes, and than any host takes between two steps.
_PAUSE_NS, _PAUSE_IN_STEPS = 20_000_000, 5
_FEWEST_LOST, _LOST_SHARE = 3, 0.02  # of a step's launches; a few calls in any trace launch nothing
_FRINGE_SHARE = 0.05  # of a step; more is real work whose stage is not known
_OTHER = bytes([OTHER])
_LOOK_BACK = 2000  # positions, from a step's start to the last model work before it


def timeline_of(index: TraceIndex, gpu: Gpu, passes: Sequence[Pass] = (), left_out: Sequence[LeftOut] = ()) -> Timeline:
    if not gpu.work:
        return Timeline([], b"", [])
    return _Measurer(staged(LaunchOrder(index, gpu), passes), left_out).timeline()


class _Measurer:
    def __init__(self, found: Staged, left_out: Sequence[LeftOut]) -> None:
        self.found, self.order, self.work, self.loop = found, found.order, found.order.gpu.work, Loop(found)
        self.turns = self.loop.turns()
        own = sorted((entry for entry in left_out if entry.pid == self.order.gpu.pid), key=start_of)
        self.left_out_ns = [one.start_ns for one in own if (one.stack, one.direction) == (found.main_stack, "forward")]
        self.cut_ns = [one.start_ns for one in own if one.stack == found.main_stack and one.remedy is Remedy.WHOLE_PASS]
        self.damaged_ns = [one.start_ns for one in own if one.remedy is Remedy.FEWER_STEPS]
        calls = (call for thread in self.order.threads for call in thread.launches if not call.work)
        self.empty = sorted((call for call in calls if call_kind(call.name) in (KERNEL, REPLAY)), key=start_of)

    def timeline(self) -> Timeline:
        stage_of = self._stages_by_place()
        return Timeline(list(self._steps(stage_of)), stage_of, list(self._notes()))

    def _stages_by_place(self) -> bytes:
        order, marks = self.order, bytearray(self.found.marks)
        for turn in filter(self.loop.verifies, self.turns):
            marks[turn.start : turn.end] = marks[turn.start : turn.end].replace(b"F", b"V").replace(b"L", b"V")
        stages = marks.translate(_STAGE_CODES)
        # A thread that only copies, such as a cache's, works beside the steps.
        computing = {t.row for t in order.threads if any(e.category == "kernel" for c in t.launches for e in c.work)}
        for at, event in enumerate(order.events) if len(computing) < len(order.threads) else ():
            if event.launch and event.launch.thread not in computing:
                stages[at] = OTHER
        return bytes(stages if isinstance(order.positions, range) else map(stages.__getitem__, order.positions))

    def _steps(self, stage_of: bytes) -> Iterator[Step]:
        work, turns = self.work, self.turns
        firsts = accumulate(map(self._first_place, turns), max)
        spans = [range(*pair) for pair in pairwise([*firsts, len(work)])]
        waits = [self._longest_wait(places, stage_of) for places in spans]
        pauses = [
            wait_ns > max(_PAUSE_NS, _PAUSE_IN_STEPS * (work[cut - 1].end_ns - work[places.start].start_ns))
            for places, (wait_ns, cut) in zip(spans, waits, strict=True)
        ]
        are_rare = 2 * sum(pauses) <= len(turns)
        for turn, following, places, (_, cut), pauses_after in zip(
            turns, [*turns[1:], None], spans, waits, pauses, strict=True
        ):
            if not places:
                continue
            phase = following.phase if following else turn.phase
            # Running requests go on at once, so a pause before a decode step is a stall, as one in every step is.
            may_wait = not following or TAKES_IN_REQUESTS.search(phase) or (phase == UNKNOWN_PHASE and are_rare)
            ends_early = phase != turn.phase or bool(pauses_after and may_wait)
            own = range(places.start, cut) if ends_early else places
            loss = self._loss(turn, places)
            why_partial = loss or self._why_cut(turn, following, places)
            why = why_partial or self._why_unknown(turn, following, places)
            end_ns = None
            if not why and places.stop < len(work):
                last_ns = max(map(end_of, work[own.start : own.stop])) if ends_early else work[own.stop].start_ns
                end_ns = min(last_ns, work[own.stop].start_ns)
            elif loss:
                own = self._before_next_replay(turn, own)
            elif len(turns) == 1:
                own = self._without_fringes(own, stage_of)
            name = turn.annotation.name if turn.annotation else None
            yield Step(own, work[own.start].start_ns, end_ns, why, bool(loss), turn.phase, name, bool(why_partial))

    def _before_next_replay(self, turn: Turn, places: range) -> range:
        """A lost replay after the sampler was the next step's, and so is what follows it, such as an eager head."""
        sampler = self.found.marks.find(b"S", turn.start, turn.end)
        if sampler < 0:  # a sampler's name settles no stage where the next embedding is lost
            sampler = self.order.hints.find(b"s", turn.start, turn.end)
        lost = self._empty_calls(sampler, turn.end) if sampler >= 0 else []
        if not (replay := next((call for call in lost if call_kind(call.name) == REPLAY), None)):
            return places
        later = self.order.places[bisect_left(self.order.times_ns, replay.start_ns) : turn.end]
        return range(places.start, min(filter(places[1:].__contains__, later), default=places.stop))

    def _without_fringes(self, places: range, stage_of: bytes) -> range:
        """A lone step's preparation may have run beside a step that was not captured: the wait after it is not idle."""
        stages, work = stage_of[places.start : places.stop], self.work
        first, end = places.stop - len(stages.lstrip(_OTHER)), places.start + len(stages.rstrip(_OTHER))
        if first >= end:
            return places
        start_ns, end_ns = work[first].start_ns, work[end - 1].end_ns
        # What runs beside the step, such as a cache's copy, makes no fringe heavy.
        before_ns = sum(min(event.end_ns, start_ns) - event.start_ns for event in work[places.start : first])
        after_ns = sum(max(event.end_ns - max(event.start_ns, end_ns), 0) for event in work[end : places.stop])
        light_ns = _FRINGE_SHARE * (end_ns - start_ns)
        return range(first if before_ns < light_ns else places.start, end if after_ns < light_ns else places.stop)

    def _first_place(self, turn: Turn) -> int:
        """Work that runs beside the step before, such as this one's preparation, does not end that step."""
        order, work = self.order, self.work
        opening = max([turn.start, *(call.positions.start for call in turn.calls[:1])])
        prepared = sorted(order.places[turn.start : opening + 1])
        last = turn.start
        while (last := max(order.hints.rfind(letter, max(turn.start - _LOOK_BACK, 0), last) for letter in b"ga")) >= 0:
            if self.found.marks[last] in b"FLBMAD" or last < order.first_launched:
                busy = order.places[last]
                later = (place for place in prepared if work[place].start_ns >= work[busy].end_ns)
                rest = filter(busy.__lt__, order.places[opening : turn.end])
                return next(chain(later, rest), prepared[-1])
        return prepared[0]

    def _longest_wait(self, places: range, stage_of: bytes) -> tuple[int, int]:
        """After a step's last work of a known stage: the wait's length, and the place that ends it."""
        work, known = self.work, len(stage_of[places.start : places.stop].rstrip(_OTHER))
        rest = range(places.start + (known or len(places)), min(places.stop + 1, len(work)))
        return max(((work[at].start_ns - work[at - 1].end_ns, at) for at in rest if at), default=(0, places.stop))

    def _empty_calls(self, start: int, end: int) -> list[Launch]:
        """The launches between two positions whose work is not in the trace."""
        times_ns = self.order.times_ns
        first, stop = (
            bisect_left(self.empty, times_ns[min(at, len(times_ns) - 1)], key=start_of) for at in (start, end)
        )
        return self.empty[first:stop]

    def _loss(self, turn: Turn, places: range) -> str | None:
        """Launches without work prove one. Inside a replay, only a pass that was left out for it shows one."""
        empty = self._empty_calls(turn.start, turn.end) if turn.start >= self.order.first_launched else []
        kinds = Counter(call_kind(call.name) for call in empty)
        if kinds[REPLAY] or kinds[KERNEL] >= max(_FEWEST_LOST, _LOST_SHARE * (turn.end - turn.start)):
            return "the profiler lost some of its kernels"
        first_ns, last_ns = self.work[places[0]].start_ns, self.work[places[-1]].start_ns
        is_damaged = bisect_left(self.damaged_ns, first_ns) < bisect_right(self.damaged_ns, last_ns)
        return "the profiler may have lost some of its kernels" if is_damaged else None

    def _why_cut(self, turn: Turn, following: Turn | None, places: range) -> str | None:
        if following and places.stop < len(self.work):
            opens_in_it = turn is self.turns[0] and not self._is_opening_shown(turn, following)
            return "the capture opens in it" if opens_in_it else None
        if self.loop.trains:  # it never comes to an optimiser, which the capture or the host's last launches promise
            unanswered = len(self.empty) - bisect_right(self.empty, self.order.times_ns[-1], key=start_of)
            goes_on = self.loop.optimises or unanswered >= _FEWEST_LOST
            is_cut = goes_on and self.found.marks.find(b"O", turn.start) < 0
        else:
            has_cut_pass = bool(self.cut_ns) and self.cut_ns[-1] >= self.work[places.start].start_ns
            is_cut = has_cut_pass and not any(call.is_labelled for call in turn.calls)
        return "the capture holds only part of it" if is_cut else None

    def _why_unknown(self, turn: Turn, following: Turn | None, places: range) -> str | None:
        if not following or places.stop == len(self.work):
            is_shown = turn.calls or turn.annotation or self.found.host.profiler_steps
            return "the capture ends before the next step" if is_shown else "nothing shows where a step begins"
        if self._pauses_between(turn, following):
            return "the capture pauses in it"
        if following.is_by_passes:
            main = next(call.positions for call in turn.calls if call.is_main)
            at = bisect_right(self.left_out_ns, self.order.events[main[len(main) // 2]].start_ns)
            if any(time_ns < self.work[places.stop].start_ns for time_ns in self.left_out_ns[at : at + 1]):
                return "a pass without guides follows it, so it may be two steps"
        return None

    def _pauses_between(self, turn: Turn, following: Turn) -> bool:
        """The profiler was stopped, or another run was appended."""
        launches = [launch for own in (turn, following) if (launch := self.order.events[own.start].launch)]
        if len(launches) < 2:
            return False
        (pid, _), (next_pid, _) = (launch.thread for launch in launches)
        switches_ns = self.order.index.profiler_switches_ns.get(pid, ())
        steps = (annotation_at(self.found.host.profiler_steps, own) for own in (turn.end - 1, following.start))
        numbers = [int(found[0]) for step in steps if step and (found := re.search(r"\d{1,9}$", step.text))]
        return (
            pid != next_pid
            or any(launches[0].start_ns < time_ns < launches[1].start_ns for time_ns in switches_ns)
            or (len(numbers) == 2 and numbers[1] - numbers[0] not in (0, 1))
        )

    def _is_opening_shown(self, turn: Turn, following: Turn) -> bool:
        order = self.order
        if self.loop.trains and (turn.start < order.first_launched or len(turn.calls) < len(following.calls)):
            return False  # the capture may have missed some micro-batches
        if self.found.marks[following.start] in b"MA" and self.found.marks[turn.start] not in b"MA":
            return False  # or the drafts that open a step
        step = annotation_at(self.found.host.profiler_steps, turn.start)
        if turn.annotation or (step and step.positions.start == turn.start) or not turn.calls:
            return True
        first = turn.calls[0]
        return bool(
            any(call.is_labelled for call in turn.calls)
            or (first.is_main and order.events[first.positions.start].launch)
            or EMBEDS_FIRST.match(order.hints, first.positions.start, first.positions.stop)
        )

    def _notes(self) -> Iterator[str]:
        first_ns = self.order.times_ns[self.order.first_launched]
        if lost := sum(call_kind(call.name) == REPLAY and call.start_ns > first_ns for call in self.empty):
            yield f"Graph replays with no kernels in the trace: {lost}. They were lost, or ran after the capture."
        if self.loop.trains and not self.loop.optimises:
            yield "The capture shows no optimiser, so a step may be only one micro-batch."
        if self.found.has_smaller_model:
            yield "A smaller model runs between the passes, and counts as other. If it is a draft, pass --draft-config."
