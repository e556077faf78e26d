"""Find the calls of a smaller model between the target's. They are drafts only where something shows speculation."""

from __future__ import annotations

import re
from collections import Counter
from statistics import median

from layertrack.evidence.steps.calls import Call
from layertrack.evidence.steps.order import EMBEDS_FIRST, LaunchOrder

# A draft is of use only if it is much cheaper than its target.
_DRAFT_DEPTH, _DRAFT_TIME = 0.75, 0.5
_MOST_SAMPLES = 8
_ACCEPTED_NEXT, _SAMPLER_NEXT = re.compile(rb"[^ga]*v"), re.compile(rb"[^ga]*s")


def lesser_calls(calls: list[Call], order: LaunchOrder, *, speculates: bool) -> set[Call]:
    hints, known = order.hints, {call for call in calls if call.is_draft}
    unknown = sorted((call for call in calls if call not in known), key=lambda call: len(call.positions))
    accepted = [call for call in unknown if _ACCEPTED_NEXT.match(hints, call.positions.stop)]
    annotated = list({call.annotation: call for call in unknown if call.annotation}.values())  # the longest of each
    sure = dict.fromkeys([*accepted, *annotated, *(call for call in unknown if call.is_labelled)])
    rest = _whole([call for call in unknown if call not in sure], order)
    if not rest:
        return known
    targets = accepted or list(sure) or unknown[-1:]
    samples = [call.positions for call in targets[:: len(targets) // _MOST_SAMPLES + 1]]
    depth = max(map(order.repeats, samples))
    if not speculates:
        sampled = (c for c in rest if _SAMPLER_NEXT.match(hints, hints.rfind(b"g", 0, c.positions.stop) + 1))
        smaller = {call for call in sampled if order.repeats(call.positions) < _DRAFT_DEPTH * depth}
        # Another model runs in every step. A short pass now and then is the target's, and has lost kernels.
        targets_count = len(sure) + len(rest) - len(smaller)
        return known | smaller if len(smaller) >= max(2, targets_count - 1) else known
    if annotated and b"d" in hints:  # vLLM annotates each of the target's passes
        return known.union(rest)
    time_ns = median(map(order.time_ns, samples))
    return known.union(
        call
        for call in rest
        if order.builds_a_tree(call.positions)
        or order.repeats(call.positions) < _DRAFT_DEPTH * depth
        or order.time_ns(call.positions) < _DRAFT_TIME * time_ns
    )


def _whole(calls: list[Call], order: LaunchOrder) -> list[Call]:
    """Neither a head nor a pass that the capture cuts: it opens as a model does, and the last has been seen before."""
    texts = [order.hints[call.positions.start : call.positions.stop] for call in calls]
    seen, last_work = Counter(texts), max(map(order.hints.rfind, b"ga"))
    return [
        call
        for call, text in zip(calls, texts, strict=True)
        if text.count(b"g") > 1
        and (EMBEDS_FIRST.match(text) or (call.positions.start and len(order.replay_at(call.positions.start)) > 1))
        and (call.positions.stop <= last_work or seen[text] > 1 or re.search(re.escape(text) + rb"\.*e", order.hints))
    ]
