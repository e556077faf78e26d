"""Find where each turn of the program's loop begins, and whether its length is known."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import attrgetter

from layertrack.evidence.model import UNKNOWN_PHASE, LeftOut, Pass
from layertrack.evidence.steps.calls import Call, Calls
from layertrack.evidence.steps.order import LaunchOrder
from layertrack.evidence.steps.scopes import Annotated
from layertrack.evidence.steps.timeline import NO_STEP, OTHER, STAGES, TRAINING, Step, Timeline
from layertrack.trace.calls import KERNEL, REPLAY, call_kind
from layertrack.trace.index import Gpu, TraceIndex

_STAGE_OF_MARK = {"F": "forward", "L": "forward", "V": "verify", "S": "sampling", "B": "backward", "O": "optimizer"}
_STAGE_OF_MARK |= dict.fromkeys("MAD", "draft")
_STAGE_CODES = bytes(STAGES.index(_STAGE_OF_MARK.get(chr(mark), "other")) for mark in range(256))
_STAGED = re.compile(rb"(?s).*[FLSBOMAD]")
_start_of, _end_of = attrgetter("start_ns"), attrgetter("end_ns")
_TAKES_IN_REQUESTS = re.compile("prefill|extend|mixed")
# A server with no request to work on waits far longer than a step takes, and than any host takes between two steps.
_PAUSE_NS, _PAUSE_IN_STEPS = 20_000_000, 5
_LOST_SHARE = 0.02  # of a step's launches; a few calls in any trace launch nothing


@dataclass(eq=False)
class _Turn:
    start: int  # a position
    annotation: Annotated | None
    calls: list[Call] = field(default_factory=list)
    is_by_passes: bool = False  # nothing but the main stack's return shows it
    phase: str = UNKNOWN_PHASE


def timeline_of(index: TraceIndex, gpu: Gpu, passes: Sequence[Pass] = (), left_out: Sequence[LeftOut] = ()) -> Timeline:
    if not gpu.work:
        return Timeline([], array("i"), b"", [])
    return _Loop(Calls(LaunchOrder(index, gpu), passes), left_out).timeline()


class _Loop:
    def __init__(self, calls: Calls, left_out: Sequence[LeftOut]) -> None:
        self.calls, self.order, self.marks, self.work = calls, calls.order, calls.marks, calls.order.gpu.work
        self.profiler_steps = calls.host.profiler_steps
        self.trains = b"B" in self.marks
        self.optimises = self.trains and b"O" in self.marks[self.marks.index(b"B") :]
        stacks = {found.stack for found in calls.main_passes}
        self.left_out_ns = sorted(e.start_ns for e in left_out if e.pid == self.order.gpu.pid and e.stack in stacks)
        calls_made = (call for thread in self.order.threads for call in thread.launches if not call.work)
        self.empty = sorted((call for call in calls_made if call_kind(call.name) in (KERNEL, REPLAY)), key=_start_of)

    def timeline(self) -> Timeline:
        turns = self._turns()
        ends = [*(turn.start for turn in turns[1:]), len(self.order)]
        for turn, end in zip(turns, ends, strict=True):
            self._name_phase(turn, end)
        stage_of = self._stages_by_place()
        steps = list(self._steps(turns, ends, stage_of))
        step_of = array("i", [NO_STEP]) * len(self.work)
        for number, step in enumerate(steps):
            step_of[step.places.start : step.places.stop] = array("i", [number]) * len(step.places)
        return Timeline(steps, step_of, stage_of, list(self._notes()))

    def _turns(self) -> list[_Turn]:
        by_annotation = {step: _Turn(step.positions.start, step) for step in self.calls.host.engine_steps}
        turns: list[_Turn] = []
        for call in self.calls.forward:
            if call.annotation and (not turns or turns[-1].annotation is not call.annotation):
                turns.append(by_annotation.pop(call.annotation))
            elif not call.annotation and (turn := self._opened_by(call, turns[-1] if turns else None)):
                turns.append(turn)
            if turns:
                turns[-1].calls.append(call)
        # Towers that run once, before the loop, are no part of its first turn.
        if len(turns) > 1 and turns[1].is_by_passes and not turns[0].annotation:
            turns[0].calls = [call for call in turns[0].calls if call.is_main][:1] + turns[0].calls
            turns[0].start = turns[0].calls[0].positions.start
        turns = sorted([*turns, *by_annotation.values()], key=attrgetter("start"))
        turns = turns or [_Turn(step.positions.start, None) for step in self.profiler_steps] or [_Turn(0, None)]
        for earlier, turn in pairwise([_Turn(-1, None), *turns]):
            self._reach_back(turn, earlier)
        return turns

    def _opened_by(self, call: Call, turn: _Turn | None) -> _Turn | None:
        span, opened = call.positions, _Turn(call.positions.start, None)
        has_layers = call.is_main or any(letter in self.order.hints[span.start : span.stop] for letter in b"ae")
        if not turn:
            return opened if has_layers or self.trains else None
        between = self.marks[turn.calls[-1].positions.stop : span.start]
        is_numbered_anew = self._profiler_step(span.start) is not self._profiler_step(turn.calls[-1].positions.start)
        has_numbers = len(self.profiler_steps) > 1
        if self.trains:
            is_new = b"O" in between if self.optimises else is_numbered_anew if has_numbers else b"B" in between
        elif b"S" in between or (turn.annotation and call.is_main):
            is_new = has_layers
        elif has_numbers:
            is_new = is_numbered_anew
        else:
            is_new = opened.is_by_passes = call.is_main and any(earlier.is_main for earlier in turn.calls)
        return opened if is_new else None

    def _profiler_step(self, position: int) -> Annotated | None:
        at = bisect_right(self.profiler_steps, position, key=lambda step: step.positions.start) - 1
        return self.profiler_steps[at] if at >= 0 and position in self.profiler_steps[at].positions else None

    def _reach_back(self, turn: _Turn, earlier: _Turn) -> None:
        """A turn begins with the drafts that its pass verifies, and with the start of its annotation."""
        marks, hints = self.marks, self.order.hints
        floor = max([earlier.start + 1, *(call.positions.stop for call in earlier.calls[-1:])])
        before = bytes(marks[floor : turn.start])
        is_behind = b"d" in hints or bool(turn.annotation and turn.annotation.text.startswith("execute_"))
        if b"A" in before:
            ahead = re.search(rb"(?:M+[^SBOMADFL]*)?A[^SD]*\Z", before)
            start = floor + ahead.start() if ahead else turn.start
            # A draft that follows a verification may run into the one that opens the next round.
            turn.start = (
                max(start, self.order.replay_at(floor + before.index(b"A") - 1).start)
                if ahead and ahead[0][:1] == b"M"
                else start
            )
        elif b"M" in before and not is_behind and (ahead := re.search(rb"M[^SD]*\Z", before)):
            turn.start = floor + ahead.start()
        step = self._profiler_step(turn.start)
        if (
            step
            and step.positions.start >= floor
            and not re.compile(b"[FLSBMAD]").search(marks, step.positions.start, turn.start)
        ):
            turn.start = step.positions.start

    def _name_phase(self, turn: _Turn, end: int) -> None:
        marks = self.marks[turn.start : end]
        if turn.annotation:
            turn.phase = turn.annotation.name.phase
        elif b"B" in marks or self.trains:
            turn.phase = TRAINING
        accepts = "verify" in turn.phase or b"v" in self.order.hints[turn.start : end]
        drafts = any(letter in marks for letter in b"MAD") and not _TAKES_IN_REQUESTS.search(turn.phase)
        if accepts or (drafts and not self.trains and (b"v" not in self.order.hints or turn.annotation)):
            self.marks[turn.start : end] = marks.replace(b"F", b"V").replace(b"L", b"V")

    def _stages_by_place(self) -> bytes:
        stages = self.marks.translate(_STAGE_CODES)
        for thread in self.order.threads:  # one that only copies, such as a cache's, works beside the steps
            if not any(event.category == "kernel" for call in thread.launches for event in call.work):
                for event in (event for call in thread.launches for event in call.work):
                    if event.pid == self.order.gpu.pid and event not in self.order.gpu.implausible:
                        stages[self.order.position_of(event)] = OTHER
        positions = self.order.positions
        return bytes(stages if isinstance(positions, range) else map(stages.__getitem__, positions))

    def _first_place(self, turn: _Turn, end: int) -> int:
        """Preparation that runs beside the step before does not end that step."""
        order, work = self.order, self.work
        opening = max([turn.start, *(call.positions.start for call in turn.calls[:1])])
        places = sorted(order.places[turn.start : min(opening + 1, end)] or [order.places[turn.start]])
        last = turn.start
        while (last := max(order.hints.rfind(letter, 0, last) for letter in (b"g", b"a")) if last > 0 else -1) >= 0:
            if self.marks[last] in b"FLVBMAD":
                busy = work[order.places[last]]
                later = (place for place in places if work[place].start_ns >= busy.end_ns)
                after = max(places[-1], order.places[last] + 1)
                return next(later, min(after, len(work) - 1))
            if turn.start - last > 256:
                break
        return places[0]

    def _steps(self, turns: list[_Turn], ends: list[int], stage_of: bytes) -> Iterator[Step]:
        work = self.work
        firsts = list(accumulate(map(self._first_place, turns, ends), max))
        wholes = [range(*pair) for pair in pairwise([*firsts, len(work)])]
        waits = [self._longest_wait(places, stage_of) for places in wholes]
        pauses = [
            wait_ns > max(_PAUSE_NS, _PAUSE_IN_STEPS * (work[cut - 1].end_ns - work[places.start].start_ns))
            for places, (wait_ns, cut) in zip(wholes, waits, strict=True)
        ]
        for at, (turn, end, places) in enumerate(zip(turns, ends, wholes, strict=True)):
            if not places:
                continue
            following = turns[at + 1] if at + 1 < len(turns) else None
            loss = self._loss(turn, end)
            why = loss or self._why_unknown(turn, following, places)
            phase = following.phase if following else UNKNOWN_PHASE
            # Running requests go on at once, so a pause before a decode step is a stall, as one in every step is.
            is_pause = pauses[at] and (
                _TAKES_IN_REQUESTS.search(phase)
                or (phase == UNKNOWN_PHASE and (not following or 2 * sum(pauses) <= len(turns)))
            )
            ends_early = bool(is_pause or (following and phase != turn.phase))
            own = range(places.start, waits[at][1]) if ends_early else places
            work_end_ns = max(map(_end_of, work[own.start : own.stop]))
            next_ns = work[places.stop].start_ns if places.stop < len(work) else work_end_ns
            end_ns = None if why else min(work_end_ns, next_ns) if ends_early else next_ns
            name = turn.annotation.name if turn.annotation else None
            yield Step(own, work[own.start].start_ns, end_ns, why, bool(loss), turn.phase, name)

    def _longest_wait(self, places: range, stage_of: bytes) -> tuple[int, int]:
        """After a step's last staged work: the wait's length, and the place that ends it."""
        work, staged = self.work, len(stage_of[places.start : places.stop].rstrip(bytes([OTHER])))
        rest = range(places.start + (staged or len(places)), min(places.stop + 1, len(work)))
        return max(((work[at].start_ns - work[at - 1].end_ns, at) for at in rest if at), default=(0, places.stop))

    def _loss(self, turn: _Turn, end: int) -> str | None:
        times_ns = self.order.times_ns
        first = bisect_left(self.empty, times_ns[turn.start], key=_start_of)
        empty = self.empty[first : bisect_left(self.empty, times_ns[min(end, len(times_ns) - 1)], key=_start_of)]
        kinds = Counter(call_kind(call.name) for call in empty)
        if turn.start >= self.order.first_launched and (
            kinds[REPLAY] or kinds[KERNEL] > 2 + _LOST_SHARE * (end - turn.start)
        ):
            return "the profiler lost some of its kernels"
        return None

    def _why_unknown(self, turn: _Turn, following: _Turn | None, places: range) -> str | None:
        order, work = self.order, self.work
        if not following:
            return (
                "the capture ends before the next step" if turn.calls or turn.annotation else "nothing shows its ends"
            )
        start_ns, end_ns = order.times_ns[turn.start], order.times_ns[following.start]
        switches_ns = order.index.profiler_switches_ns.get(order.gpu.host_pid or 0, ())
        numbers = [self._profiler_step(own.start) for own in (turn, following)]
        first, second = (
            int(digits) if step and (digits := step.text.rpartition("#")[2]).isdecimal() else None for step in numbers
        )
        processes = {launch.thread[0] for own in (turn, following) if (launch := order.events[own.start].launch)}
        skips = first is not None and second is not None and second - first > 1 and not self.optimises
        if skips or len(processes) > 1 or (start_ns > -(2**100) and any(start_ns < at < end_ns for at in switches_ns)):
            return "the capture pauses in it"
        if not re.compile(b"[FLVSBMAD]").search(self.marks, 0, turn.start) and not self._is_opening_shown(
            turn, following
        ):
            return "the capture opens in it"
        main = next((call for call in turn.calls if call.is_main), None)
        if following.is_by_passes and main and places.stop < len(work):
            at = bisect_right(
                self.left_out_ns, work[order.places[main.positions.start + len(main.positions) // 2]].start_ns
            )
            if self.left_out_ns[at : at + 1] and self.left_out_ns[at] < work[places.stop].start_ns:
                return "a pass without guides follows it, so it may be two steps"
        return None

    def _is_opening_shown(self, turn: _Turn, following: _Turn) -> bool:
        step = self._profiler_step(turn.start)
        if turn.annotation or (step and step.positions.start == turn.start) or not turn.calls:
            return True
        if self.trains:  # the capture may have missed some micro-batches
            return turn.start >= self.order.first_launched and len(turn.calls) >= len(following.calls)
        span = turn.calls[0].positions
        is_labelled = any(own.start in call.positions for own in self.calls.main_passes.values() for call in turn.calls)
        is_replay = turn.calls[0].is_main and self.order.events[span.start].launch
        return bool(is_labelled or is_replay or re.compile(b"[^a]*e").match(self.order.hints, span.start, span.stop))

    def _notes(self) -> Iterator[str]:
        first_ns = self.order.times_ns[self.order.first_launched]
        if lost := sum(call_kind(call.name) == REPLAY and call.start_ns > first_ns for call in self.empty):
            yield f"Graph replays with no kernels in the trace: {lost}. Their records were lost, or the capture ended first."
        if self.trains and not self.optimises:
            yield "The capture shows no optimiser, so a step may be only one micro-batch."
        if self.calls.has_smaller_model:
            yield "A smaller model runs between the passes, and counts as other. If it is a draft, pass --draft-config."
