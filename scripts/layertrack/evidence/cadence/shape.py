"""Is a stretch a stack of layers, one for each occurrence? The stated depth plays no part in this."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from operator import and_
from statistics import median

from layertrack.evidence.cadence.likeness import Piece, neighbours_resemble, pieces_between
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.stretches import Stretch

_STRANGERS_IN_A_LAYER = 6  # of the first or the last, which may be of a kind of its own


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
    def shared_work(self) -> Counter[str]:
        return reduce(and_, (piece.work for piece in self.kinds))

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
    def once_in_every_gap(self) -> list[str]:
        return [code for code in self.kinds[0].counts if all(piece.counts[code] == 1 for piece in self.kinds)]

    @cached_property
    def companions(self) -> list[str]:
        return [code for code, count in self.in_step.items() if count == 1]

    @cached_property
    def has_heavy_landmarks(self) -> bool:
        usual = self.kinds[0]
        return not usual.heavy_work.isdisjoint([usual.text[0], *self.companions])

    @cached_property
    def repeats_like_layers(self) -> bool:
        """A name that serves twice in each layer, as one GEMM kernel does for two matrices, is two landmarks."""
        return bool(self.in_step) and self.has_like_pieces

    @cached_property
    def has_like_pieces(self) -> bool:
        shared, heavy = self.shared_work, self.kinds[0].heavy_work
        if shared.total() < 2 or (heavy and heavy.isdisjoint(shared)):
            return False
        core = reduce(and_, (piece.counts for piece in self.kinds)).total()
        smallest = min(len(piece.text) for piece in self.kinds)
        is_even = len(self.pieces) > 6 and smallest >= 0.75 * median(len(piece.text) for piece in self.pieces)
        return (is_even or core >= max(smallest / 3, min(4, 0.6 * smallest))) and neighbours_resemble(self.pieces)

    @property
    def has_whole_ends(self) -> bool:
        """The two ends must add up to one more layer; a final norm alone does not."""
        return self.share_of_work_in_ends >= 0.55

    @cached_property
    def share_of_work_in_ends(self) -> float:
        first, last = self.positions[0], self.positions[-1]
        ends: dict[str, list[int]] = {}
        before, after = self.reach(self.lead[::-1]), self.reach(self.tail)
        for position in (*range(first - before, first), *range(last, last + after + 1)):
            ends.setdefault(self.sequence.text[position], []).append(self.sequence.durations_ns[position])
        counts = Counter(self.pieces)
        kinds = [piece for piece in self.kinds[:8] if piece is self.kinds[0] or 12 * counts[piece] >= len(self.pieces)]
        return max(_share_of_work_in(piece, ends) for piece in kinds)

    def reach(self, outward: str) -> int:
        """Beyond a row of kernels that no layer has lies the neighbouring pass."""
        strangers: set[str] = set()
        for at, code in enumerate(outward):
            if code not in self.vocabulary:
                strangers.add(code)
                if len(strangers) > _STRANGERS_IN_A_LAYER:
                    return at
        return len(outward)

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
            if count < 1.9 * gaps and not _are_mostly_one_kind(pieces):
                continue  # only a stray use of a common kernel
            if inside[-1] - inside[0] >= 0.5 * (last - first) and neighbours_resemble(pieces):
                return True
        return False


def _share_of_work_in(piece: Piece, ends: dict[str, list[int]]) -> float:
    """Zero unless a good part of the piece's kernels and time is there too."""
    found = found_ns = found_work = 0
    for code, timings in piece.timings.items():
        durations = list(ends.get(code, ()))
        for timing in timings:
            # The head is often the same GEMM kernel as the layers', but a much longer one.
            fits = [d for d in durations if len(timings) == 1 or not timing.median_ns or d <= 3 * timing.longest_ns]
            if fits:
                durations.remove(min(fits, key=lambda duration: abs(duration - timing.median_ns)))
                found, found_ns = found + 1, found_ns + timing.median_ns
                found_work += code in piece.work
    is_mostly_there = found >= 0.55 * len(piece.text) and found_ns >= 0.35 * piece.total_ns
    return found_work / max(piece.work.total(), 1) if is_mostly_there else 0


def _are_mostly_one_kind(pieces: list[Piece]) -> bool:
    """Where a landmark skips a few layers, all the layers are whole, and they share work or follow their like."""
    kinds = set(pieces)
    marks = [code for code in pieces[0].work if all(piece.counts[code] == 1 for piece in kinds)]
    if len(marks) < 2 and all(first.work != second.work for first, second in set(pairwise(pieces))):
        return False
    in_step = any(len({piece.counts[code] for piece in kinds}) == 1 for code in pieces[0].text[1:])
    return in_step and min(len(piece.text) for piece in kinds) >= 0.5 * median(len(piece.text) for piece in pieces)


class Shapes:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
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
