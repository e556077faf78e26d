"""A stretch that repeats like layers may still be something else. What lies around it tells."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from layertrack.evidence.cadence.boundary import Placer
from layertrack.evidence.cadence.breaks import MOST_DRAFT_STEPS
from layertrack.evidence.cadence.layers import NOT_WHOLE
from layertrack.evidence.cadence.likeness import Piece
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.shape import Shape, Shapes
from layertrack.evidence.cadence.stretches import FEWEST_LAYERS, Stretch, Stretches

FEW_LAYERS = 4  # repeats this short are common outside any stack
_FEW_KERNELS = 8


class Surroundings:
    def __init__(self, sequence: Sequence, stretches: Stretches, shapes: Shapes, placer: Placer) -> None:
        self._sequence, self._stretches, self._shapes, self._placer = sequence, stretches, shapes, placer

    def is_a_stack(self, stretch: Stretch) -> bool:
        shape = self._shapes.of(stretch)
        return (
            shape.repeats_like_layers
            and not shape.holds_finer_layers
            and not self._companions_see_other_breaks(stretch, shape)
            and not self._companions_go_further(stretch, shape)
            and not self._adds_to_the_layers_beside_it(stretch, shape)
            and not self._repeats_a_head(stretch, shape)
            and not self._is_part_of_a_layer(stretch, shape)
            and not self._calls_a_model_each_time(stretch)
        )

    def _is_part_of_a_layer(self, stretch: Stretch, shape: Shape) -> bool:
        """A few like pieces in a row, such as the norms around attention, weigh less than what lies beside them."""
        first, last, durations_ns = stretch.positions[0], stretch.positions[-1], self._sequence.durations_ns
        beside = [(stretch.start, first)] * stretch.follows_a_break + [(last, stretch.end)] * stretch.precedes_a_break
        if len(stretch.positions) <= FEW_LAYERS and len(shape.vocabulary) < 4:
            return True
        if len(stretch.positions) > FEW_LAYERS or len(shape.kinds[0].text) > _FEW_KERNELS or not beside:
            return False
        return sum(durations_ns[first:last]) < 0.6 * min(sum(durations_ns[start:end]) for start, end in beside)

    def _calls_a_model_each_time(self, stretch: Stretch) -> bool:
        """One outermost module, called again and again, makes passes and not layers."""
        if len(stretch.positions) > MOST_DRAFT_STEPS:
            return False
        first, second = (
            Counter(map(self._sequence.model_call_at, range(*gap))) for gap in pairwise(stretch.positions[:3])
        )
        (call, kernels), (next_call, _) = first.most_common(1)[0], second.most_common(1)[0]
        return bool(call and next_call and call is not next_call and call.name == next_call.name and kernels > 3)

    def others_see_a_break(self, stretch: Stretch) -> bool:
        """Between an outer layer and the rest, where the stretch's own kernel has no gap to show it in."""
        text, shape = self._sequence.text, self._shapes.of(stretch)
        edges, companions = self._placer.edges_of(stretch, shape), shape.companions
        outermost = ((text.index(code, edges[0]), text.rindex(code, 0, edges[-1])) for code in companions)
        broken = sum(self._stretches.containing(first).positions[-1] < last for first, last in outermost)
        return 2 * broken > len(companions)

    def _stretch_of(self, companion: str, beside: int) -> Stretch:
        return self._stretches.containing(self._sequence.text.index(companion, beside))

    def _companions_see_other_breaks(self, stretch: Stretch, shape: Shape) -> bool:
        """Seen from a kernel that it shares with the target, each step of a draft model is a pass of its own."""
        first, last_gap = stretch.positions[0], stretch.positions[-2]
        own = [self._stretch_of(code, first).positions for code in shape.companions]
        broken = sum(positions[-1] < last_gap for positions in own)
        # Nor may the others run on through a break that only this kernel sees.
        unbroken = sum(positions[0] < stretch.start - 1 or positions[-1] > stretch.end for positions in own)
        return (
            2 * broken > len(own)
            or sum(len(positions) == 1 for positions in own) > 1
            or unbroken >= max(2, 0.6 * len(own))
        )

    def _companions_go_further(self, stretch: Stretch, shape: Shape) -> bool:
        """As attention does when the stretch is that of an MoE router, and dense layers come first."""
        inner, votes = stretch.positions, 0
        for code in shape.companions:
            other = self._stretch_of(code, stretch.positions[0])
            first, end = (bisect_left(other.positions, edge) for edge in (stretch.start, stretch.end))
            extra = end - first - len(inner)
            if len(other.positions) <= len(inner) + 2:
                extra = len(other.positions) - len(inner)
            elif first > 0 or end < len(other.positions):
                # It runs on into the next stretch, so only a whole layer between the two stretches counts.
                outer = ((a, b) for a, b in pairwise(other.positions[first:end]) if b < inner[0] or a > inner[-1])
                extra = sum(any(self._holds_layer_work(*pair, kind) for kind in shape.kinds[:4]) for pair in outer)
                if extra and len(inner) <= FEW_LAYERS:
                    return True
            if extra < 1:
                continue
            longer = self._shapes.of(other)
            if len(other.positions) > 2 * len(inner) > 2 * MOST_DRAFT_STEPS and len(longer.companions) < 2:
                continue  # a common kernel, which the sampler uses too, so that it sees no break between passes
            if self._companions_see_other_breaks(other, longer) or self.others_see_a_break(other):
                continue  # it goes further only because it missed a break
            if shape.has_heavy_landmarks and not longer.has_heavy_landmarks and len(other.positions) > len(inner) + 2:
                continue  # a norm, which heads and draft steps have too
            is_whole = longer.has_like_pieces and longer.has_whole_ends and not self._placer.of(longer).fault
            if extra == 1 and longer.share_of_work_in_ends < 0.85:
                continue  # the embedding or the head uses this kernel too
            if is_whole and longer.companions and len(other.positions) > 2 * len(inner):
                return True
            ends, stays_inside = longer.lead + longer.tail, (first, end) == (0, len(other.positions))
            if is_whole and stays_inside and all(code in ends for code in longer.once_in_every_gap[1:]):
                return True
            votes += is_whole or (extra > 2 and bool(longer.in_step))
        # One GEMM kernel alone may just be in use elsewhere too.
        return votes > (len(shape.companions) > 2 and len(inner) > FEW_LAYERS)

    def _holds_layer_work(self, start: int, end: int, usual: Piece) -> bool:
        typical_ns = median(map(usual.time_ns, usual.counts))
        between = self._sequence.text[start + 1 : end]
        heavy = sum(usual.time_ns(code) > 2 * typical_ns for code in between)
        return heavy > 1 or len(set(between) & usual.counts.keys()) >= 0.7 * len(usual.counts)

    def _repeats_a_head(self, stretch: Stretch, shape: Shape) -> bool:
        """A one-layer draft repeats its head with every step, and the target's head comes just before."""
        if len(stretch.positions) > MOST_DRAFT_STEPS:
            return False
        usual, text = shape.kinds[0], self._sequence.text
        heaviest = max([usual.text[0], *shape.companions], key=usual.time_ns)
        timing = usual.timings[heaviest][0]
        before = text.rfind(heaviest, max(stretch.positions[0] - len(shape.lead), 0), stretch.positions[0])
        if before < 0 or heaviest not in shape.tail[: shape.reach(shape.tail)] or stretch.follows_a_break:
            return False
        return 0.7 * timing.shortest_ns <= self._sequence.durations_ns[before] <= 1.4 * timing.longest_ns

    def _adds_to_the_layers_beside_it(self, stretch: Stretch, shape: Shape) -> bool:
        """A draft step is a layer plus a head. A checkpointed backward step is a layer plus its gradients."""
        usual = shape.kinds[0]
        return any(
            len(usual.counts.keys() - other.vocabulary) > 3
            # Not a cut pass of this same stack, which got no further than its dense layers.
            and all(kind.counts != other.kinds[0].counts for kind in shape.kinds)
            and other.repeats_like_layers
            and self._placer.of(other).fault != NOT_WHOLE
            and (any(_is_inside(layer, usual) for layer in other.kinds[:4]) or _repeats_the_head_of(other, shape))
            for other in self._shapes_beside(stretch, shape)
        )

    def _shapes_beside(self, stretch: Stretch, shape: Shape) -> Iterator[Shape]:
        for code in (shape.kinds[0].text[0], *shape.companions):
            own = self._stretch_of(code, stretch.positions[0])
            for edge, is_break in ((own.start - 1, own.follows_a_break), (own.end, own.precedes_a_break)):
                if is_break and len((beside := self._stretches.containing(edge)).positions) >= FEWEST_LAYERS:
                    yield self._shapes.of(beside)


def _repeats_the_head_of(other: Shape, shape: Shape) -> bool:
    head = [code for code in other.tail if code not in other.vocabulary][:4]
    return len(shape.positions) <= MOST_DRAFT_STEPS and len(set(head).intersection(shape.companions)) > 2


def _is_inside(layer: Piece, larger: Piece) -> bool:
    has_its_heavy_work = layer.heavy_work <= larger.counts.keys()
    return (
        has_its_heavy_work and len(layer.counts) > 4 and (layer.work - larger.work).total() <= 0.1 * layer.work.total()
    )
