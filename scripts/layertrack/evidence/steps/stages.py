"""Give each piece of a GPU's work its stage, from the strongest evidence down."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from layertrack.evidence import names
from layertrack.evidence.model import Pass
from layertrack.evidence.steps.calls import Call, Cutter
from layertrack.evidence.steps.lesser import lesser_calls
from layertrack.evidence.steps.marks import close_gaps, mark_samplers, mark_training, positions_of
from layertrack.evidence.steps.order import LaunchOrder, paint
from layertrack.evidence.steps.scopes import HostSigns

_start_of = attrgetter("start")


class Staged(NamedTuple):
    order: LaunchOrder
    host: HostSigns
    marks: bytearray  # by position
    forward: list[Call]  # the target's
    main_stack: str | None
    has_smaller_model: bool  # between the passes, with nothing to say what it is


def staged(order: LaunchOrder, passes: Sequence[Pass] = (), *, is_draft_stated: bool = False) -> Staged:
    host = HostSigns(order)
    marks = host.marked()
    by_stack = _mark_passes(marks, order, passes)
    mark_training(marks, order)
    trains = b"B" in marks  # an MTP head that is being trained is part of the forward pass
    drafts = [span for stack in list(by_stack) if "draft" in stack.lower() for span in by_stack.pop(stack)]
    drafts = [] if trains else sorted([*drafts, *host.draft_modules], key=_start_of)
    main = max(by_stack, key=lambda stack: sum(map(order.length_ns, by_stack[stack])), default=None)
    speculates = not trains and (is_draft_stated or bool(drafts) or _shows_speculation(order, host, marks))
    if not trains:  # an argmax there only measures accuracy
        mark_samplers(marks, order, speculates=speculates)
    calls = list(Cutter(order, host, marks).calls(sorted(by_stack[main], key=_start_of) if main else [], drafts))
    lesser = set() if trains else lesser_calls(calls, order, speculates=speculates)
    forward = [call for call in calls if call.is_shown and call not in lesser]
    for call in forward:
        paint(marks, call.positions, "F")
    behind = "D" if b"t" in order.hints or b"d" in order.hints else "M"
    for call in lesser:
        paint(marks, call.positions, "g" if not speculates else "A" if order.builds_a_tree(call.positions) else behind)
    close_gaps(marks, order)
    return Staged(order, host, marks, forward, main, bool(lesser) and not speculates)


def _mark_passes(marks: bytearray, order: LaunchOrder, passes: Sequence[Pass]) -> dict[str, list[range]]:
    """Returns each stack's forward passes, apart from those that the host shows to be a draft's."""
    by_stack = defaultdict(list)
    for found in (found for found in passes if found.pid == order.gpu.pid and not found.host_thread):
        span = positions_of(found, order)
        if found.direction != "forward":
            paint(marks, span, "B")
        elif span and marks[span.start] not in b"AD":
            paint(marks, span, "L")
            by_stack[found.stack].append(span)
    return by_stack


def _shows_speculation(order: LaunchOrder, host: HostSigns, marks: bytearray) -> bool:
    return (
        any(letter in marks for letter in b"AD")
        or any(letter in order.hints for letter in b"vtd")
        or any("verify" in step.name.phase for step in host.engine_steps)
        or any(map(names.OF_A_DRAFT.search, order.names))
    )
