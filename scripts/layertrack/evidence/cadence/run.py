"""One run of layers, and what speaks against it."""

from __future__ import annotations

from dataclasses import dataclass

from layertrack.evidence.cadence.shape import Shape
from layertrack.evidence.cadence.stretches import Stretch
from layertrack.evidence.model import short_name


@dataclass(eq=False)
class Run:
    stretch: Stretch
    shape: Shape
    edges: list[int]  # each layer's first position, then the end
    uncertain_kernels: int
    start_shown_by: str | None
    end_shown_by: str | None
    fault: str | None = None
    idle_ns: int = 0
    may_go_on: bool = False  # beyond the end of the capture

    @property
    def depth(self) -> int:
        return len(self.edges) - 1

    def landmark_codes(self) -> list[str]:
        usual = self.shape.kinds[0]
        return [usual.text[0], *sorted(self.shape.companions or self.shape.in_step, key=usual.time_ns, reverse=True)]

    def landmarks(self) -> list[str]:
        return [self.shape.sequence.names[code] for code in self.landmark_codes()]

    def short_landmarks(self, most: int) -> list[str]:
        return list(dict.fromkeys(short_name(name, 48) for name in self.landmarks()))[:most]

    def is_like(self, other: Run) -> bool:
        own, theirs = set(self.landmark_codes()), set(other.landmark_codes())
        vocabularies = self.shape.vocabulary, other.shape.vocabulary
        shared = len(vocabularies[0] & vocabularies[1])
        return 2 * len(own & theirs) > min(len(own), len(theirs)) and 2 * shared > max(map(len, vocabularies))

    def has_most_kernels_in(self, other: Run) -> bool:
        return 2 * len(self.shape.vocabulary & other.shape.vocabulary) > len(self.shape.vocabulary)

    def layer_time_ns(self) -> float:
        return sum(self.shape.sequence.durations_ns[self.edges[0] : self.edges[-1]]) / self.depth

    def text(self) -> str:
        return self.shape.sequence.text[self.edges[0] : self.edges[-1]]

    def closes_the_capture(self) -> bool:
        return len(self.shape.sequence.text) - self.edges[-1] <= 2 * len(self.shape.kinds[0].text)

    def closing(self) -> set[str]:
        """The kernels soon after it that no layer has."""
        return set(self.shape.tail) - self.shape.vocabulary

    def neighbours(self) -> tuple[int, int]:
        """The nearest kernels before and after that no layer has, or else the positions just outside the layers."""
        shape, text, positions = self.shape, self.shape.sequence.text, self.stretch.positions
        lead = range(self.edges[0] - 1, positions[0] - len(shape.lead) - 1, -1)
        tail = range(self.edges[-1], positions[-1] + len(shape.tail) + 1)
        before, after = (
            next((at for at in side if text[at] not in shape.vocabulary), side.start) for side in (lead, tail)
        )
        return before, after
