"""Is a stretch a stack of layers, one for each occurrence? The stated depth plays no part in this."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median

from layertrack.evidence.cadence.likeness import Piece, neighbours_resemble, pieces_between
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.stretches import MOST_DRAFT_STEPS, Stretch, Stretches

FEW_LAYERS = 4


@dataclass(eq=False)
class Shape:
    """Shared by all stretches with the same text. `positions` are those of the first of them."""

    sequence: Sequence
    positions: list[int]
    lead: str  # up to two layers' worth of what comes before the first occurrence
    tail: str  # and after the last

    @cached_property
    def pieces(self) -> list[Piece]:
        return pieces_between(self.sequence, self.positions)

    @cached_property
    def kinds(self) -> list[Piece]:
        return [piece for piece, _ in Counter(self.pieces).most_common()]

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        return frozenset(code for piece in self.kinds for code in piece.counts)

    @cached_property
    def in_step(self) -> dict[str, int]:
        """The other kernels that come equally often in every layer, and how often."""
        usual = self.kinds[0]
        return {
            code: count
            for code, count in usual.counts.items()
            if code != usual.text[0]
            and all(piece.counts[code] == count for piece in self.kinds)
            and (code in self.lead or code in self.tail)
        }

    @cached_property
    def companions(self) -> list[str]:
        return [code for code, count in self.in_step.items() if count == 1]

    @cached_property
    def repeats_like_layers(self) -> bool:
        """A name that serves twice in each layer, as one GEMM kernel does for two matrices, is two landmarks."""
        return bool(self.in_step) and neighbours_resemble(self.pieces)

    @cached_property
    def has_whole_ends(self) -> bool:
        """The two ends must add up to one more layer; a final norm alone does not."""
        first, last = self.positions[0], self.positions[-1]
        ends: dict[str, list[int]] = {}
        for position in (*range(first - len(self.lead), first), *range(last, last + len(self.tail) + 1)):
            ends.setdefault(self.sequence.text[position], []).append(self.sequence.durations_ns[position])
        return any(_is_mostly_in(piece, ends) for piece in self.kinds[:8])

    @cached_property
    def holds_finer_layers(self) -> bool:
        """Then the stretch counts pairs of layers, whole passes, or the layers of one kind only."""
        sequence, first, last = self.sequence, self.positions[0], self.positions[-1]
        gaps = len(self.positions) - 1
        for code, count in Counter(sequence.text[first:last]).items():
            if count <= gaps:
                continue
            everywhere = sequence.positions[code]
            inside = everywhere[bisect_left(everywhere, first) : bisect_left(everywhere, last)]
            pieces = pieces_between(sequence, inside)
            if count < 1.9 * gaps and not _are_all_whole(pieces):
                continue  # only a stray use of a common kernel
            if inside[-1] - inside[0] >= 0.5 * (last - first) and neighbours_resemble(pieces):
                return True
        return False


def _is_mostly_in(piece: Piece, ends: dict[str, list[int]]) -> bool:
    found, found_ns = 0, 0
    for code, timings in piece.timings.items():
        durations = list(ends.get(code, ()))
        for timing in timings:
            # The head is often the same GEMM kernel as the layers', but a much longer one.
            fits = [d for d in durations if len(timings) == 1 or not timing.median_ns or d <= 3 * timing.longest_ns]
            if fits:
                durations.remove(min(fits, key=lambda duration: abs(duration - timing.median_ns)))
                found, found_ns = found + 1, found_ns + timing.median_ns
    return found >= 0.55 * len(piece.text) and found_ns >= 0.5 * piece.total_ns


def _are_all_whole(pieces: list[Piece]) -> bool:
    kinds = set(pieces)
    in_step = any(all(piece.counts[code] == 1 for piece in kinds) for code in pieces[0].text[1:])
    return in_step and min(len(piece.text) for piece in kinds) >= 0.5 * median(len(piece.text) for piece in pieces)


class Shapes:
    def __init__(self, sequence: Sequence, stretches: Stretches) -> None:
        self._sequence, self._stretches = sequence, stretches
        self._by_text: dict[tuple[str, str, str], Shape] = {}
        self._by_stretch: dict[Stretch, Shape] = {}

    def of(self, stretch: Stretch) -> Shape:
        if stretch not in self._by_stretch:
            text, first, last = self._sequence.text, stretch.positions[0], stretch.positions[-1]
            reach = 2 * (last - first) // (len(stretch.positions) - 1) + 4
            lead = text[max(stretch.start, first - reach) : first]
            tail = text[last + 1 : min(stretch.end, last + 1 + reach)]
            shape = Shape(self._sequence, stretch.positions, lead, tail)
            self._by_stretch[stretch] = self._by_text.setdefault((lead, text[first:last], tail), shape)
        return self._by_stretch[stretch]

    def is_a_stack(self, stretch: Stretch) -> bool:
        shape = self.of(stretch)
        return (
            shape.repeats_like_layers
            and not shape.holds_finer_layers
            and not self._companions_see_breaks(stretch, shape)
            and not self._companions_go_further(stretch, shape)
            and not self._repeats_a_head(stretch, shape)
            and not self._is_part_of_a_layer(stretch)
            and not self._calls_a_model_each_time(stretch)
        )

    def _is_part_of_a_layer(self, stretch: Stretch) -> bool:
        """A few like pieces in a row, such as the norms around attention, weigh less than what lies beside them."""
        first, last, durations_ns = stretch.positions[0], stretch.positions[-1], self._sequence.durations_ns
        beside = [(stretch.start, first)] * stretch.follows_a_break + [(last, stretch.end)] * stretch.precedes_a_break
        if len(stretch.positions) > FEW_LAYERS or not beside:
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

    def _stretch_of(self, companion: str, beside: int) -> Stretch:
        return self._stretches.containing(self._sequence.text.index(companion, beside))

    def _companions_see_breaks(self, stretch: Stretch, shape: Shape) -> bool:
        """Seen from a kernel that it shares with the target, each step of a draft model is a pass of its own."""
        first, last_gap = stretch.positions[0], stretch.positions[-2]
        own = [self._stretch_of(code, first).positions for code in shape.companions]
        broken = sum(positions[-1] < last_gap for positions in own)
        return 2 * broken > len(own) or sum(len(positions) == 1 for positions in own) > 1

    def _companions_go_further(self, stretch: Stretch, shape: Shape) -> bool:
        """As attention does when the stretch is that of an MoE router, and dense layers come first."""
        usual, inner, votes = shape.kinds[0], stretch.positions, 0
        for code in shape.companions:
            other = self._stretch_of(code, stretch.positions[0])
            first, end = (bisect_left(other.positions, edge) for edge in (stretch.start, stretch.end))
            extra = end - first - len(inner)
            if first > 0 or end < len(other.positions):
                # It runs on into the next stretch, so only a whole layer between the two stretches counts.
                outer = ((a, b) for a, b in pairwise(other.positions[first:end]) if b < inner[0] or a > inner[-1])
                extra = sum(self._holds_layer_work(*pair, usual) for pair in outer)
                if extra and len(inner) <= FEW_LAYERS:
                    return True
            if extra < 1:
                continue
            longer = self.of(other)
            votes += (extra > 2 and bool(longer.in_step)) or (longer.repeats_like_layers and longer.has_whole_ends)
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
        if before < 0 or heaviest not in shape.tail or stretch.follows_a_break:
            return False
        return 0.7 * timing.shortest_ns <= self._sequence.durations_ns[before] <= 1.4 * timing.longest_ns
