"""Find the layers that are made up as no other is.

A make-up is the kernels that a layer runs, in any order. It is odd if few layers have it, and no other pass has it
at the same place. An odd layer is compared with the nearest usual one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from layertrack.evidence.audit.holes import name_of
from layertrack.evidence.model import Layer, Pass

_RARE_SHARE = 0.25  # of a pass's layers; a make-up that more have is a kind
_ODD_SHARE, _FEWEST_ODD = 1 / 3, 6  # with more odd make-ups than both, kernels depend on the data, as in expert loops
_ALIKE_SHARE = 2 / 3  # of two passes' layers
_MOST_ODD = 100  # layers of one pass; each is compared with each
_MOST_COMPARED = 8  # usual make-ups, and other passes
_name_of = attrgetter("name")
Signature = tuple[int, ...]  # the make-up of each layer of a pass


class Sample(NamedTuple):
    found: Pass
    at: int

    @property
    def layer(self) -> Layer:
        return self.found.layers[self.at]

    @property
    def is_edge(self) -> bool:
        return self.at in (0, len(self.found.layers) - 1)

    @property
    def is_cut_short(self) -> bool:
        """An anchor's last guide ends with a match, and not with the layer."""
        return self.found.method == "anchor" and self.at == len(self.found.layers) - 1


class Odd(NamedTuple):
    own: Sample
    usual: Sample
    missing: Counter[str]
    extra: Counter[str]
    is_unique: bool  # in its pass


class MakeUps:
    """Of the passes of one stack on one GPU."""

    def __init__(self, passes: list[Pass]) -> None:
        self._by_order: dict[tuple[str, ...], int] = {}
        self._numbers: dict[tuple[str, ...], int] = {}
        self._kernels: list[tuple[str, ...]] = []
        self._passes: dict[Signature, list[Pass]] = {}
        for found in passes:
            self._passes.setdefault(tuple(map(self.of, found.layers)), []).append(found)

    def of(self, layer: Layer) -> int:
        names = tuple(map(_name_of, layer.work))
        if (number := self._by_order.get(names)) is None:
            kernels = tuple(sorted(map(name_of, layer.work)))
            number = self._by_order[names] = self._numbers.setdefault(kernels, len(self._numbers))
            self._kernels += [kernels] * (number == len(self._kernels))
        return number

    def odd_layers(self) -> Iterator[list[Odd]]:
        """Those of each pass."""
        places = Counter(place for signature in self._passes for place in enumerate(signature))
        commonest = sorted(self._passes, key=lambda signature: -len(self._passes[signature]))[:_MOST_COMPARED]
        for signature, (found, *equals) in self._passes.items():
            if equals:
                continue  # records are not lost in the same way twice
            counts = Counter(signature)
            rare = [
                at
                for at, number in enumerate(signature)
                if places[at, number] == 1 and counts[number] <= max(_RARE_SHARE * len(signature), 1)
            ]
            is_regular = len({signature[at] for at in rare}) <= max(_ODD_SHARE * len(signature), _FEWEST_ODD)
            if is_regular and len(rare) <= _MOST_ODD:
                twins = [other for other in commonest if other is not signature and _are_alike(signature, other)]
                yield [each for at in rare if (each := self._compared(Sample(found, at), signature, twins))]

    def _compared(self, own: Sample, signature: Signature, twins: list[Signature]) -> Odd | None:
        counts = Counter(signature)
        samples = {twin[own.at]: Sample(self._passes[twin][0], own.at) for twin in twins}
        usual = [n for n, count in counts.most_common(_MOST_COMPARED) if count > counts[signature[own.at]]]
        kernels = Counter(self._kernels[signature[own.at]])

        def distance(number: int) -> int:
            theirs = Counter(self._kernels[number])
            return (theirs - kernels).total() + 2 * (kernels - theirs).total()  # a loss adds nothing

        if (nearest := min([*samples, *usual], key=distance, default=None)) is None:
            return None
        theirs = Counter(self._kernels[nearest])
        sample = samples.get(nearest) or _typical(own.found, [at for at, n in enumerate(signature) if n == nearest])
        return Odd(own, sample, theirs - kernels, kernels - theirs, counts[signature[own.at]] == 1)


def _are_alike(first: Signature, second: Signature) -> bool:
    same = sum(own == theirs for own, theirs in zip(first, second, strict=False))
    return len(first) == len(second) and same >= _ALIKE_SHARE * len(first)


def _typical(found: Pass, positions: list[int]) -> Sample:
    samples = [Sample(found, at) for at in positions]
    samples = [sample for sample in samples if not sample.is_edge] or samples
    return sorted(samples, key=lambda sample: sample.layer.end_ns - sample.layer.start_ns)[len(samples) // 2]
