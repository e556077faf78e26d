"""A run cut into layers, and what its kernels show of it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

from layertrack.evidence.cadence.likeness import Text
from layertrack.evidence.cadence.runs import Run, outside

_STRAY_NAMES, _STRAY_SHARE = 2, 0.25  # of a layer's work names and time, that a head or an embedding may have too
_VAGUE_SHARE = 0.45  # of a layer's kernels that are uncertain; an unfused final norm accounts for less


@dataclass(frozen=True, eq=False)
class Reading:
    """A run cut into layers. Equal frames share their readings, so positions count from the frame's start."""

    text: Text
    marks: Run
    edges: tuple[int, ...]  # each layer's first position, then the end
    uncertain_kernels: int
    has_a_rival: bool = False  # so close that only the stated depth can choose

    @property
    def depth(self) -> int:
        return len(self.marks)

    @cached_property
    def layers(self) -> list[str]:
        return [self.text.codes[start:end] for start, end in pairwise(self.edges)]

    @cached_property
    def usual(self) -> str:
        return sorted(self.layers, key=len)[self.depth // 2]

    @property
    def is_vague(self) -> bool:
        return self.uncertain_kernels > _VAGUE_SHARE * len(self.usual)

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        return frozenset(self.text.codes[self.marks[0] : self.marks[-1]] or self.usual)

    @cached_property
    def roles(self) -> str:
        """Those of a usual turn, from one mark to the next."""
        gaps = sorted(pairwise(self.marks), key=lambda gap: gap[1] - gap[0]) or [(self.edges[0], self.edges[1])]
        start, end = gaps[len(gaps) // 2]
        return self.text.codes[start:end].translate(self.text.alphabet.roles)

    @cached_property
    def kernel_names(self) -> frozenset[str]:
        return frozenset(map(self.text.alphabet.names.__getitem__, self.vocabulary))

    @cached_property
    def in_step(self) -> Counter[str]:
        """The kernels that come equally often in every inner layer, and how often."""
        first, *others = map(Counter, dict.fromkeys(self.layers[1:-1] or self.layers))
        return Counter({code: n for code, n in first.items() if all(other[code] == n for other in others)})

    def surplus_in(self, layer: int) -> list[int]:
        """How much more often than in the inner layers each work kernel of `in_step` comes in this one."""
        return [
            self.layers[layer].count(code) - n for code, n in self.in_step.items() if code in self.text.alphabet.work
        ]

    @cached_property
    def beside(self) -> tuple[str, str]:
        """What lies before the first mark and after the last, each from the nearest kernel outward."""
        before, after = outside(self.text.codes, self.marks)
        return before[::-1], after

    @cached_property
    def signs(self) -> set[str]:
        """What the names in most of its layers show of a layer."""
        named = {"norm": self.text.alphabet.normalising, "mixer": self.text.alphabet.mixers}
        return {sign for sign, codes in named.items() if 2 * sum(map(codes.isdisjoint, self.layers)) < self.depth}

    @cached_property
    def layer_work_beside(self) -> range | None:
        """More of the layers' kernels, right before or after them, than a final norm and a head account for."""
        text, size = self.text, len(self.usual)
        layer_ns = sum(map(text.duration_ns, self.spans[self.depth // 2]))
        for outward in (range(self.edges[0])[::-1], range(self.edges[-1], len(text.codes))):
            nearest = list(takewhile(lambda at: text.codes[at] in self.vocabulary, outward[:size]))
            names = text.alphabet.work.intersection(text.codes[at] for at in nearest)
            if len(names) > _STRAY_NAMES and sum(sorted(map(text.duration_ns, nearest))[:-1]) > _STRAY_SHARE * layer_ns:
                return outward[: len(nearest)]
        return None

    @cached_property
    def spans(self) -> list[range]:
        return [range(*pair) for pair in pairwise(self.edges)]

    def likenesses(self, apart: int) -> list[float]:
        return list(map(self.text.likeness, self.spans, self.spans[apart:]))
