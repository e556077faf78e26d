"""A layer that is made up as no other is may be a kind of its own. It is in doubt if lost or misplaced records fit.

A make-up is the kernels that a layer runs, in any order. It is odd if few layers have it, and no other pass has it
at the same place. An odd layer is compared with the nearest usual one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from itertools import permutations
from operator import attrgetter
from typing import NamedTuple

from layertrack.evidence.audit.holes import Absence, Chain, absences, name_of
from layertrack.evidence.model import Layer, Pass
from layertrack.trace.calls import REPLAY, call_kind
from layertrack.trace.index import Gpu, GpuEvent

_LOST = "it lacks kernels that layers like it have, and their records seem to be lost"
_MISPLACED = "it and another layer have kernels of each other's, so names or times are out of order"
_DOUBLE = "it holds two layers' worth of kernels"
_AFTER_DOUBLE = "an earlier guide of its pass holds two layers' worth of kernels"
_RARE_SHARE = 0.25  # of a pass's layers; a make-up that more have is a kind
_ODD_SHARE, _FEWEST_ODD = 1 / 3, 6  # with more odd make-ups than both, kernels depend on the data, as in expert loops
_ALIKE_SHARE = 2 / 3  # of two passes' layers, or of an odd layer's kernels
_MOST_COMPARED = 8  # usual make-ups, and other passes
_LARGEST_ALIGNED = 1000  # events in a layer; aligning takes quadratic time
_BOUNDARY_KERNELS = 2  # an inferred boundary may be this far off
_name_of, _start_of = attrgetter("name"), attrgetter("start_ns")
Signature = tuple[int, ...]  # the make-up of each layer of a pass


class _Sample(NamedTuple):
    found: Pass
    at: int

    @property
    def layer(self) -> Layer:
        return self.found.layers[self.at]

    @property
    def is_edge(self) -> bool:
        return self.at in (0, len(self.found.layers) - 1)


class _Odd(NamedTuple):
    own: _Sample
    usual: _Sample
    missing: Counter[str]
    extra: Counter[str]


class MakeUps:
    """Of the passes of one stack on one GPU."""

    def __init__(self, passes: list[Pass], gpu: Gpu) -> None:
        self._gpu = gpu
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

    def doubt_odd_layers(self) -> None:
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
            if len({signature[at] for at in rare}) <= max(_ODD_SHARE * len(signature), _FEWEST_ODD):
                twins = [other for other in commonest if other is not signature and _are_alike(signature, other)]
                odd = [each for at in rare if (each := self._compared(_Sample(found, at), signature, twins))]
                self._judge(odd, counts, signature)

    def _compared(self, own: _Sample, signature: Signature, twins: list[Signature]) -> _Odd | None:
        counts = Counter(signature)
        samples = {twin[own.at]: _Sample(self._passes[twin][0], own.at) for twin in twins}
        usual = [n for n, count in counts.most_common(_MOST_COMPARED) if count > counts[signature[own.at]]]
        kernels = Counter(self._kernels[signature[own.at]])

        def distance(number: int) -> int:
            theirs = Counter(self._kernels[number])
            return (theirs - kernels).total() + 2 * (kernels - theirs).total()  # a loss adds nothing

        if (nearest := min([*samples, *usual], key=distance, default=None)) is None:
            return None
        theirs = Counter(self._kernels[nearest])
        sample = samples.get(nearest) or _typical(own.found, [at for at, n in enumerate(signature) if n == nearest])
        return _Odd(own, sample, theirs - kernels, kernels - theirs)

    def _judge(self, odd: list[_Odd], counts: Counter[int], signature: Signature) -> None:
        moved: dict[int, Counter[str]] = {each.own.at: Counter() for each in odd}
        for giver, taker in permutations(odd, 2):
            if not (names := giver.missing & taker.extra) or counts[signature[taker.own.at]] > 1:
                continue
            is_adjacent = abs(giver.own.at - taker.own.at) == 1
            if is_adjacent:
                moved[giver.own.at] += names
            if (is_adjacent or not (giver.own.is_edge or taker.own.is_edge)) and _is_misplaced(giver, taker, names):
                giver.own.layer.question(_MISPLACED)
                taker.own.layer.question(_MISPLACED)
        for each in odd:
            if self._is_double(each):
                each.own.layer.question(_DOUBLE)
                for later in each.own.found.layers[each.own.at + 1 :] if each.own.found.method != "scopes" else ():
                    later.question(_AFTER_DOUBLE)
            elif self._is_lost(each, each.missing - moved[each.own.at], is_unique=counts[signature[each.own.at]] == 1):
                each.own.layer.question(_LOST)

    def _is_double(self, odd: _Odd) -> bool:
        """A loop inside a layer repeats only some of its kernels."""
        usual = Counter(self._kernels[self.of(odd.usual.layer)])
        is_known = not odd.missing and len(usual) > _BOUNDARY_KERNELS
        return is_known and (usual & odd.extra).total() >= max(0.8 * usual.total(), usual.total() - _BOUNDARY_KERNELS)

    def _is_lost(self, odd: _Odd, missing: Counter[str], *, is_unique: bool) -> bool:
        own, usual = odd.own, odd.usual
        is_alike = odd.extra.total() <= max((1 - _ALIKE_SHARE) * len(own.layer.work), 1)
        if not missing or not is_alike or len(usual.layer.work) > _LARGEST_ALIGNED:
            return False
        # A graph runs the same kernels in every replay.
        if usual.found is not own.found and not odd.extra and _is_replayed(own.layer) and _is_replayed(usual.layer):
            return True
        if own.found.method != "anchor" and self._stops_short(odd):
            return True
        for absence in absences(self._chain(usual), self._chain(own), missing):
            if not _may_be_by_design(absence, own) and (
                absence.leaves_a_hole() or (is_unique and not own.is_edge and not odd.extra and absence.ran_alongside())
            ):
                return True
        return False

    def _stops_short(self, odd: _Odd) -> bool:
        """Whether the kernels that the last layer lacks are the very next to run."""
        count, own = odd.missing.total(), odd.own
        if own.at < len(own.found.layers) - 1 or count <= max(_BOUNDARY_KERNELS, own.found.uncertain_kernels):
            return False
        first = bisect_left(self._gpu.work, max(map(_start_of, own.layer.work)) + 1, key=_start_of)
        return Counter(map(name_of, self._gpu.work[first : first + count])) == odd.missing

    def _chain(self, sample: _Sample) -> Chain:
        layers, everything = sample.found.layers, self._gpu.work
        work = sorted(sample.layer.work, key=_start_of)
        first, end = (bisect_left(everything, ns, key=_start_of) for ns in (work[0].start_ns, work[-1].start_ns + 1))
        before = layers[sample.at - 1].work if sample.at else everything[max(first - 1, 0) : first]
        after = layers[sample.at + 1].work if sample.at + 1 < len(layers) else everything[end : end + 1]
        return Chain(max(before, key=_start_of, default=None), work, min(after, key=_start_of, default=None))


def _are_alike(first: Signature, second: Signature) -> bool:
    same = sum(own == theirs for own, theirs in zip(first, second, strict=False))
    return len(first) == len(second) and same >= _ALIKE_SHARE * len(first)


def _typical(found: Pass, positions: list[int]) -> _Sample:
    samples = [_Sample(found, at) for at in positions]
    samples = [sample for sample in samples if not sample.is_edge] or samples
    return sorted(samples, key=lambda sample: sample.layer.end_ns - sample.layer.start_ns)[len(samples) // 2]


def _is_misplaced(giver: _Odd, taker: _Odd, names: Counter[str]) -> bool:
    """A few kernels may cross a boundary that is inferred, and on two streams they may do so both ways."""
    found = giver.own.found
    if names.total() > max(_BOUNDARY_KERNELS, found.uncertain_kernels):
        return True
    streams = {event.stream for odd in (giver, taker) for event in odd.own.layer.work}
    is_far = abs(giver.own.at - taker.own.at) > 1
    return bool(taker.missing & giver.extra) and (len(streams) == 1 or is_far)


def _may_be_by_design(absence: Absence, own: _Sample) -> bool:
    opens, closes = own.at == 0 and absence.is_at_start, own.at == len(own.found.layers) - 1 and absence.is_at_end
    if closes and own.found.method == "anchor":
        return True  # the last guide ends with a match, not with the layer
    return own.is_edge and absence.is_few() and (opens or closes or not absence.is_within_one_launch())


def _is_replayed(layer: Layer) -> bool:
    return all(map(_is_from_a_graph, layer.work))


def _is_from_a_graph(event: GpuEvent) -> bool:
    return bool(event.launch and call_kind(event.launch.name) == REPLAY)
