"""Does the rest of the trace confirm an anchor claim, contradict it, or neither?"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter

from layertrack.evidence.anchor import Claim
from layertrack.evidence.cadence.direction import BACKWARD
from layertrack.evidence.cadence.passes import once_in_each_layer
from layertrack.evidence.cadence.runs import Cadence
from layertrack.evidence.cadence.stretches import Stretch
from layertrack.evidence.model import EXACT_METHODS, Pass, short_name
from layertrack.trace.index import Gpu, GpuEvent

# An anchor may be one of the last kernels before its layer, such as the residual sum.
_KERNELS_BEFORE_LAYER = 2
# __nv_bfloat16, result_type: part of a kernel's signature, and no name for it
_TYPE = re.compile(r"(?i)__\w+|b?float\w*|\w+_t(?:ype)?|unsigned|double|lambda|operator")


@dataclass
class Verdict:
    confirmed_by: list[str | None]  # for each claimed pass
    objection: str | None = None
    advice: str = ""


def cross_check(claim: Claim, depth: int, matches: list[GpuEvent], proven: list[Pass], cadence: Cadence) -> Verdict:
    """`proven` holds this GPU's whole passes, of any depth and numbered from zero."""
    owners = {event: (found, layer.layer_id) for found in proven for layer in found.layers for event in layer.work}
    kernels = [event for event in cadence.sequence.gpu.work if event.category == "kernel"]
    verdict, unproven = Verdict([]), _SequenceCheck(matches, claim, cadence)
    for number in range(claim.passes):
        anchors = claim.anchors(matches, depth, number)
        passes = Counter(owners[anchor][0] for anchor in anchors if anchor in owners)
        home = passes.most_common(1)[0][0] if passes else None
        objection = _against_proven(anchors, home, owners, kernels) if home else unproven.objection(anchors)
        verdict.confirmed_by.append(home.method if home and not objection else None)
        if objection and not verdict.objection:
            verdict.objection = f"in pass {number}, {objection}"
    if verdict.objection:
        offsets: dict[Pass, int] = {}
        for at, match in enumerate(matches):
            home, layer_id = owners.get(match, (None, -1))
            if home and layer_id == 0 and home not in offsets and home.depth == depth:
                anchors = matches[at : at + depth * claim.stride : claim.stride]
                if len(anchors) == depth and not _against_proven(anchors, home, owners, kernels):
                    offsets[home] = at
        verdict.advice = _advice(
            claim, depth, list(offsets.values()), len(matches), sum(match not in owners for match in matches)
        )
    return verdict


def _advice(claim: Claim, depth: int, offsets: list[int], matches: int, matches_outside: int) -> str:
    if not offsets:
        return "No offset fits a whole pass. Run --check without the anchor flags to see what the trace holds."
    advice = [f"The first whole pass starts at --anchor-offset {offsets[0]}; {len(offsets)} pass(es) are whole."]
    extras = {later - earlier - depth * claim.stride for earlier, later in pairwise(offsets)}
    if any(extras):
        advice.append(f"{matches_outside} matches lie outside those passes, as a draft model's or a final norm's do.")
        if len(extras) == 1 and min(extras) > 0:
            fitting = min((matches - offsets[0]) // (offsets[1] - offsets[0]), len(offsets))
            advice.append(f"With --extra-anchors-per-pass {min(extras)}, the matches suffice for {fitting} of them.")
    return " ".join([*advice, "Without the anchor flags, every whole pass is labelled."])


def _against_proven(
    anchors: list[GpuEvent], home: Pass, owners: dict[GpuEvent, tuple[Pass, int]], kernels: list[GpuEvent]
) -> str | None:
    source = "its scopes" if home.method in EXACT_METHODS else "its cadence"
    if home.direction != "forward":
        return f"the anchors lie in a {home.direction} pass"
    if home.depth != len(anchors):
        return f"the anchors lie in a pass that has {home.depth} layers by {source}, not {len(anchors)}"
    reach = _KERNELS_BEFORE_LAYER + home.uncertain_kernels
    for claimed, anchor in enumerate(anchors):
        at = bisect_left(kernels, anchor.start_ns, key=attrgetter("start_ns"))
        # No allowance the other way: from the next layer's first kernel, a guide would cover only that layer.
        near = [anchor, *kernels[at : at + reach + 1]]
        if not any(owners.get(kernel) == (home, claimed) for kernel in near):
            found, layer_id = owners.get(anchor, (None, 0))
            place = f"in L{layer_id}" if found is home else "outside the pass that holds the other anchors"
            return f"the anchor claimed for L{claimed} lies {place}, by {source}"
    return None


class _SequenceCheck:
    """Checks passes that nothing has proven. What holds for the whole trace is worked out once."""

    def __init__(self, matches: list[GpuEvent], claim: Claim, cadence: Cadence) -> None:
        self._matches, self._stride, self._cadence = matches, claim.stride, cadence
        self._position_of = {kernel: at for at, kernel in enumerate(cadence.sequence.kernels)}
        self._runs = sorted(cadence.runs, key=lambda run: run.edges[0])
        self._reached = list(accumulate((run.edges[-1] for run in self._runs), max))

    def objection(self, anchors: list[GpuEvent]) -> str | None:
        threads = self._cadence.sequence.host.threads
        if any(a.launch and threads[a.launch.thread].backward.at(a.launch.start_ns) for a in anchors):
            return "some anchors lie in a backward pass"
        if not all(anchor in self._position_of for anchor in anchors):
            return None
        claimed = sorted(self._position_of[anchor] for anchor in anchors)
        return self._break_inside(claimed) or self._against_runs(claimed)

    @cached_property
    def _stretches_of_all_matches(self) -> list[Stretch]:
        positions = [self._position_of[match] for match in self._matches if match in self._position_of]
        return list(self._cadence.stretches.split(positions))

    def _break_inside(self, claimed: list[int]) -> str | None:
        sequence = self._cadence.sequence
        # The neighbouring passes' anchors show what an ordinary gap looks like, where the claim is short.
        stretches = (
            self._stretches_of_all_matches if self._stride == 1 else list(self._cadence.stretches.split(claimed))
        )
        at = bisect_left(stretches, claimed[0], key=lambda stretch: stretch.positions[-1])
        if at == len(stretches) or stretches[at].positions[-1] >= claimed[-1]:
            return None
        stretch = stretches[at]
        inside = sum(position <= stretch.positions[-1] for position in claimed)
        usual = set(sequence.text[stretch.positions[0] : stretch.positions[-1]])
        strangers = [at for at in range(stretch.positions[-1] + 1, stretch.end) if sequence.text[at] not in usual]
        heaviest = max(strangers, key=sequence.durations_ns.__getitem__, default=None)
        example = "" if heaviest is None else f" (such as {short_name(sequence.kernels[heaviest].name, 48)})"
        return f"one pass ends and another begins after the claimed L{inside - 1}{example}"

    def _against_runs(self, claimed: list[int]) -> str | None:
        first, last = claimed[0], claimed[-1]
        end = bisect_left(self._runs, last + 1, key=lambda run: run.edges[0])
        for run in self._runs[bisect_left(self._reached, first + 1) : end]:
            if first < run.edges[-1]:
                before = bisect_left(run.edges, first + 1) - 1
                after = run.depth - bisect_left(run.edges, last + 1)
                if run.fault == BACKWARD:
                    return "the anchors lie in what looks like a backward pass"
                if before > 0 or after > 0:
                    return (
                        f"the same layers run on without a break, {max(before, 0)} before it and {max(after, 0)} after"
                    )
                if run.start_shown_by and run.end_shown_by and run.depth != len(claimed):
                    return f"the anchors span a run of {run.depth} layers, not {len(claimed)}"
        return None


def suggest_anchors(gpu: Gpu, first: Pass) -> Iterator[dict[str, object]]:
    """Kernels that run once in each layer of a whole pass, with the offset of that pass."""
    names = Counter(event.name for event in gpu.work if event.category == "kernel")
    for name in once_in_each_layer(first):
        words = (match[0] for match in re.finditer(r"[A-Za-z_]\w{5,}", name) if not _TYPE.fullmatch(match[0]))
        word = next((word for word in words if sum(word in other for other in names) == 1), None)
        if word and len(word) <= 60:
            anchor = next(event for event in first.layers[0].work if event.name == name)
            offset = sum(event.name == name and event.start_ns < anchor.start_ns for event in gpu.work)
            yield {"anchor_regex": word, "anchor_offset": offset, "matches": names[name]}
