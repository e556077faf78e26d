"""Does the rest of the trace confirm an anchor claim, prove it wrong, or neither?

Proof is a scope or a reference that puts an anchor in another layer, or a pass's boundary that lies inside the claimed
pass or is missing at its ends. That cadence counts otherwise is no proof.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from layertrack.evidence.anchor import Claim
from layertrack.evidence.chain import REPLAY, Chain, Outline
from layertrack.evidence.model import Pass
from layertrack.evidence.names import looks_up
from layertrack.kernel_names import short_name
from layertrack.trace.index import GpuEvent

_KERNELS_BEFORE_LAYER = 2  # an anchor may be one of the last kernels before its layer, such as the residual sum


@dataclass
class Verdict:
    confirmed_by: list[str | None] = field(default_factory=list)  # for each claimed pass
    objection: str | None = None
    advice: str = ""
    other_count: int | None = None  # cadence's, where it differs and nothing proves either


class CrossCheck:
    def __init__(
        self,
        claim: Claim,
        depth: int,
        matches: list[GpuEvent],
        chain: Chain,
        exact: list[Pass],
        outlines: list[Outline],
    ) -> None:
        """The `exact` passes are those of scopes and the reference."""
        self._claim, self._depth, self._matches, self._chain = claim, depth, matches, chain
        self._outlines = sorted(outlines, key=lambda outline: outline.edges[0])
        self._kernels = [event for event in chain.gpu.work if event.category == "kernel"]
        # A whole pass of the claimed depth has its ends shown by a replay, a step, or the embedding and the head.
        agreeing = [
            Pass(
                chain.gpu.pid,
                "",
                "cadence",
                chain.layers_between(o.edges),
                depth,
                "",
                uncertain_kernels=o.uncertain_kernels,
            )
            for o in outlines
            if o.is_whole and not o.is_backward and o.depth == depth
        ]
        self._owners = {
            event: (found, number)
            for found in (*agreeing, *exact)
            for number, layer in enumerate(found.layers)
            for event in layer.work
        }

    def verdict(self) -> Verdict:
        verdict = Verdict()
        for number in range(self._claim.passes):
            anchors = self._claim.anchors(self._matches, self._depth, number)
            homes = Counter(self._owners[anchor][0] for anchor in anchors if anchor in self._owners)
            home = max(homes, key=homes.__getitem__, default=None)
            objection = self._against(home, anchors) if home else self._against_boundaries(number, anchors)
            verdict.confirmed_by.append(home.method if home and not objection else None)
            if objection and not verdict.objection:
                verdict.objection, verdict.advice = f"in pass {number}, {objection}", self._advice()
            if not home and (outline := self._outline_at(anchors[len(anchors) // 2])) and outline.is_whole:
                verdict.other_count = outline.depth
        return verdict

    def _against(self, home: Pass, anchors: list[GpuEvent]) -> str | None:
        source = "the start and end of its pass" if home.method == "cadence" else "its scopes"
        if home.direction != "forward":
            return f"the anchors lie in a {home.direction} pass"
        if home.depth != len(anchors):
            return f"the anchors lie in a pass that has {home.depth} layers by {source}, not {len(anchors)}"
        reach = _KERNELS_BEFORE_LAYER + home.uncertain_kernels
        for claimed, anchor in enumerate(anchors):
            at = bisect_left(self._kernels, anchor.start_ns, key=attrgetter("start_ns"))
            # Scopes get no allowance the other way: from the next layer's first kernel, a guide covers only that layer.
            near = [anchor, *self._kernels[at : at + reach + 1]]
            if not any(self._owners.get(kernel) == (home, claimed) for kernel in near):
                found, number = self._owners.get(anchor, (None, 0))
                place = f"in L{number}" if found is home else "outside the pass that holds the other anchors"
                return f"the anchor claimed for L{claimed} lies {place}, by {source}"
        return None

    def _against_boundaries(self, number: int, anchors: list[GpuEvent]) -> str | None:
        chain = self._chain
        positions = [chain.position_at(anchor.start_ns) for anchor in anchors]
        if positions[-1] == len(chain.text):
            return None
        frames, outline = list(map(chain.frame_at, positions)), self._outline_at(anchors[0])
        if any(frame.is_backward for frame in frames) or (outline and outline.is_backward):
            return "some anchors lie in a backward pass"
        for layer, (own, following) in enumerate(pairwise(frames)):
            if own is not following and (edge := own.closed_by or following.opened_by):
                return f"{'a graph replay' if edge == REPLAY else edge} ends or begins after the claimed L{layer}"
        gaps = [range(*pair) for pair in pairwise(positions)]
        uses = Counter(code for gap in gaps for code in set(chain.text[gap.start : gap.stop]))
        for layer, gap in enumerate(gaps):
            if head := self._head_in([at for at in gap if 2 * uses[chain.text[at]] <= len(gaps)], gap):
                return f"one pass ends ({short_name(head.name)}) and another begins after the claimed L{layer}"
        return self._runs_on(number, anchors, set(uses))

    def _head_in(self, rare: list[int], gap: range) -> GpuEvent | None:
        """A sampler, or the longest kernel with an embedding after it, among kernels that most layers lack."""
        chain = self._chain
        if sampler := next((at for at in rare if chain.text[at] in chain.alphabet.samplers), None):
            return chain.kernels[sampler]
        longest = max(gap, key=lambda at: chain.kernels[at].end_ns - chain.kernels[at].start_ns, default=0)
        has_embedding = longest in rare and any(looks_up(chain.kernels[at].name) for at in rare if at > longest)
        return chain.kernels[longest] if has_embedding else None

    def _runs_on(self, number: int, anchors: list[GpuEvent], ordinary: set[str]) -> str | None:
        """The match beyond an end is in the same run of layers, with no head or embedding before it."""
        claim, chain = self._claim, self._chain
        first = claim.offset + number * claim.matches_per_pass(self._depth)
        beyond = {
            "before": (anchors[0], first - claim.stride - claim.extras * bool(number)),
            "after": (anchors[-1], first + claim.matches_per_pass(self._depth)),
        }
        for side, (anchor, at) in beyond.items():
            if not 0 <= at < len(self._matches):
                continue
            start, end = sorted(chain.position_at(event.start_ns) for event in (anchor, self._matches[at]))
            outline = self._outline_at(anchor)
            is_one_run = outline and outline is self._outline_at(self._matches[at])
            if is_one_run and ordinary.issuperset(chain.text[start + 1 : end]):
                return f"the same layers run on {side} the claimed ones, with no head or embedding between"
        return None

    def _outline_at(self, event: GpuEvent) -> Outline | None:
        position = self._chain.position_at(event.start_ns)
        after = bisect_right(self._outlines, position, key=lambda outline: outline.edges[0])
        return self._outlines[after - 1] if after and position < self._outlines[after - 1].edges[-1] else None

    def _advice(self) -> str:
        claim, matches, size = self._claim, self._matches, self._depth * self._claim.stride
        starts: dict[Pass, int] = {}
        for at, match in enumerate(matches):
            home, number = self._owners.get(match, (None, -1))
            if (
                home
                and number == 0
                and home not in starts
                and not self._against(home, matches[at : at + size : claim.stride])
            ):
                starts[home] = at
        if not (offsets := [at for home, at in starts.items() if home.depth == self._depth]):
            return "No offset is known to fit. Run --check without the anchor flags to see what the trace holds."
        advice = [f"The first whole pass starts at --anchor-offset {offsets[0]}; whole passes: {len(offsets)}."]
        extras = {later - earlier - size for earlier, later in pairwise(offsets)}
        if len(extras) == 1 and (extra := min(extras)) > 0:
            fitting = min((len(matches) - offsets[0]) // (size + extra), len(offsets))
            advice.append(
                f"Other matches lie between them. With --extra-anchors-per-pass {extra}, {fitting} of them fit."
            )
        return " ".join([*advice, "Without the anchor flags, every whole pass is labelled."])
