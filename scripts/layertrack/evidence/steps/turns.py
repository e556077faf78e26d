"""Find where each turn of the program's loop begins."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.evidence.steps.calls import Call
from layertrack.evidence.steps.scopes import Annotated, annotation_at
from layertrack.evidence.steps.stages import Staged
from layertrack.evidence.steps.timeline import TRAINING

TAKES_IN_REQUESTS = re.compile("prefill|extend|mixed")
_DRAFTS_AHEAD, _DRAFTS_UNSAID = re.compile(rb"A[^SD]*\Z"), re.compile(rb"M[^SD]*\Z")
_MODEL_STAGE = re.compile(rb"[FLSBMAD]")


@dataclass(eq=False)
class Turn:
    start: int  # a position
    annotation: Annotated | None
    calls: list[Call] = field(default_factory=list)
    is_by_passes: bool = False  # nothing but the main model's return shows it
    end: int = 0
    phase: str = UNKNOWN_PHASE


class Loop:
    def __init__(self, found: Staged) -> None:
        self._found, self._marks, self._hints = found, found.marks, found.order.hints
        self._numbered = found.host.profiler_steps
        self.trains = b"B" in self._marks
        self.optimises = self.trains and self._marks.find(b"O", self._marks.index(b"B")) >= 0

    def turns(self) -> list[Turn]:
        """There is always one, so that a capture with no sign of steps has its stages too."""
        turns = self._opened() or [Turn(step.positions.start, None) for step in self._numbered] or [Turn(0, None)]
        for earlier, turn in pairwise([Turn(-1, None), *turns]):
            self._reach_back(turn, earlier)
        for turn, following in pairwise([*turns, Turn(len(self._marks), None)]):
            turn.end = following.start
            turn.phase = turn.annotation.name.phase if turn.annotation else TRAINING if self.trains else UNKNOWN_PHASE
        return [turn for turn in turns if turn.start < turn.end]

    def verifies(self, turn: Turn) -> bool:
        """A prefill is followed by a draft too, but verifies none."""
        if "verify" in turn.phase or self._hints.find(b"v", turn.start, turn.end) >= 0:
            return True
        drafts = any(self._marks.find(letter, turn.start, turn.end) >= 0 for letter in b"MAD")
        return (
            drafts and not TAKES_IN_REQUESTS.search(turn.phase) and (bool(turn.annotation) or b"v" not in self._hints)
        )

    def _opened(self) -> list[Turn]:
        by_annotation = {step: Turn(step.positions.start, step) for step in self._found.host.engine_steps}
        calls, turns = self._found.forward, list[Turn]()
        if self.trains:  # without their launches, the stages of older work are too rough
            calls = [call for call in calls if call.positions.start >= self._found.order.first_launched] or calls
        for call in calls:
            if call.annotation in by_annotation:
                turns.append(by_annotation.pop(call.annotation))
            elif not call.annotation and (turn := self._opened_by(call, turns[-1] if turns else None)):
                turns.append(turn)
            if turns:
                turns[-1].calls.append(call)
        if len(turns) > 1 and turns[1].is_by_passes:  # towers that run once, before the loop, are no part of it
            turns[0].calls = [call for call in turns[0].calls if call.is_main]
            turns[0].start = turns[0].calls[0].positions.start
        return sorted([*turns, *by_annotation.values()], key=attrgetter("start"))

    def _opened_by(self, call: Call, turn: Turn | None) -> Turn | None:
        span, opened = call.positions, Turn(call.positions.start, None)
        has_layers = call.is_main or any(self._hints.find(letter, span.start, span.stop) >= 0 for letter in b"ae")
        if not turn:
            return opened if has_layers or self.trains else None
        last = turn.calls[-1].positions
        between, has_numbers = self._marks[last.stop : span.start], len(self._numbered) > 1
        is_numbered_anew = annotation_at(self._numbered, span.start) is not annotation_at(self._numbered, last.start)
        if self.trains:
            is_new = b"O" in between if self.optimises else is_numbered_anew if has_numbers else b"B" in between
        elif b"S" in between or (turn.annotation and call.is_main):
            is_new = has_layers
        elif has_numbers:
            is_new = is_numbered_anew
        else:
            is_new = opened.is_by_passes = call.is_main and any(earlier.is_main for earlier in turn.calls)
        return opened if is_new else None

    def _reach_back(self, turn: Turn, earlier: Turn) -> None:
        """A turn begins with the drafts that its pass verifies, and with the start of the profiler's step."""
        floor = max([earlier.start + 1, *(call.positions.stop for call in earlier.calls[-1:])])
        drafts_last = bool(turn.annotation and turn.annotation.text.startswith("execute_"))  # as vLLM does
        for pattern in (_DRAFTS_AHEAD, _DRAFTS_UNSAID)[: 1 if drafts_last else 2]:
            if ahead := pattern.search(self._marks, floor, turn.start):
                turn.start = ahead.start()
                break
        step = annotation_at(self._numbered, turn.start)
        if (
            step
            and floor <= step.positions.start
            and not _MODEL_STAGE.search(self._marks, step.positions.start, turn.start)
        ):
            turn.start = step.positions.start
