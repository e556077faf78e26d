"""One kernel's occurrences, split into stretches that each lie within one pass."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from layertrack.evidence.cadence.breaks import Breaks
from layertrack.evidence.cadence.sequence import Region, Sequence

FEWEST_LAYERS = 3


@dataclass(eq=False)
class Stretch:
    positions: list[int]
    region: Region
    # The outer gaps reach from `start` to the first position, and from the last position to `end`.
    start: int
    end: int

    @property
    def follows_a_break(self) -> bool:
        return self.start > self.region.start

    @property
    def precedes_a_break(self) -> bool:
        return self.end < self.region.end


class Stretches:
    def __init__(self, sequence: Sequence, pass_ends: list[int]) -> None:
        """`pass_ends` are positions, in order, where a pass is known to end whatever the gaps around look like."""
        self._sequence, self._pass_ends = sequence, pass_ends
        self._by_code: dict[str, list[Stretch]] = {}
        self._breaks = Breaks(sequence)

    def of(self, code: str) -> list[Stretch]:
        if code not in self._by_code:
            self._by_code[code] = list(self.split(self._sequence.positions[code]))
        return self._by_code[code]

    def containing(self, position: int) -> Stretch:
        stretches = self.of(self._sequence.text[position])
        return stretches[bisect_right(stretches, position, key=lambda stretch: stretch.positions[0]) - 1]

    def runs_across(self, code: str, ends: list[int]) -> bool:
        return any(_within(ends, stretch.positions) for stretch in self.of(code))

    def split(self, positions: list[int]) -> Iterator[Stretch]:
        first = 0
        while first < len(positions):
            region = self._sequence.region_at(positions[first])
            end = bisect_left(positions, region.end, first)
            own, first = positions[first:end], end
            known = (bisect_left(own, end) for end in _within(self._pass_ends, own))
            edges = sorted({0, *(gap + 1 for gap in self._breaks.among(own, region)), *known, len(own)})
            for a, b in pairwise(edges):
                start = own[a - 1] + 1 if a else region.start
                yield from self._split_at_calls(
                    Stretch(own[a:b], region, start, own[b] if b < len(own) else region.end)
                )

    def _split_at_calls(self, stretch: Stretch) -> list[Stretch]:
        """Equal graph replays or model calls, back to back, are passes although nothing lies between them."""
        positions = stretch.positions
        call_at: Callable[[int], object]
        for call_at in (self._sequence.graph_at, self._sequence.model_call_at):
            if len(positions) < 2 * FEWEST_LAYERS or call_at(positions[0]) in (None, call_at(positions[-1])):
                continue
            calls = {call: list(group) for call, group in groupby(positions, key=call_at)}
            sizes = {(len(own), self._sequence.graph_sizes.get(call)) for call, own in calls.items()}
            groups = list(calls.values())
            if (
                None not in calls
                and len(sizes) == 1
                and FEWEST_LAYERS <= len(groups[0]) == len(positions) / len(groups)
            ):
                starts = [
                    next(at for at in range(earlier[-1], later[0] + 1) if call_at(at) == call_at(later[0]))
                    for earlier, later in pairwise(groups)
                ]
                spans = pairwise([stretch.start, *starts, stretch.end])
                return [Stretch(own, stretch.region, *span) for own, span in zip(groups, spans, strict=True)]
        return [stretch]


def _within(ends: list[int], positions: list[int]) -> list[int]:
    return ends[bisect_right(ends, positions[0]) : bisect_right(ends, positions[-1])]
