"""Split a layer into attention and MLP. Each takes the norm before it and the collective after it.

Modules tell where there are any. Otherwise the order does, and a layer that does not read like this stays unknown:

    norm  GEMM  rope  attention  GEMM  all-reduce | norm  GEMM  activation  GEMM  all-reduce
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, pairwise
from typing import NamedTuple

from layertrack.analysis.measure import MakeUp, Measured
from layertrack.analysis.modules import Chain, is_norm, module_chains, operators_in_modules, part_of, signs_in_modules
from layertrack.analysis.operators import ATTENTION, EXPERTS, MLP, Piece, operators_of, without_lone_steps
from layertrack.evidence.host import Host
from layertrack.evidence.names import HEAVY, MIXING, Sign, signs_of
from layertrack.trace.index import TraceIndex
from layertrack.view.guides import PartSlice

__all__ = ["ATTENTION", "INFERRED", "MLP", "UNKNOWN", "Split", "Splitter"]

UNKNOWN, INFERRED = "unknown", "inferred"
_MOST_GEMMS_AHEAD = 5  # of the routing: a shared expert's three and its gate, and the router
_NORMS = (Sign.NORM, Sign.NORM_STEP, Sign.REDUCTION)


class Split(NamedTuple):
    """One entry for each of a layer's kernels and copies."""

    parts: Sequence[str]
    signs: Sequence[Sign]
    modules: Sequence[Chain]
    source: str  # scopes, reference, inferred or unknown
    operators: Sequence[str]


class Splitter:
    def __init__(self, index: TraceIndex, reference: TraceIndex | None) -> None:
        self._host = cache(partial(Host, index))  # only made if a layer has scopes
        self._reference = cache(partial(Host, reference)) if reference else None
        self.reference = reference
        self._splits: dict[tuple[MakeUp, str], Split] = {}

    def split(self, row: Measured) -> Split:
        key = row.make_up, row.guide.source.method
        if key not in self._splits:
            self._splits[key] = self._split(row)
        return self._splits[key]

    def slices(self, rows: Iterable[Measured]) -> Iterator[PartSlice]:
        for row in (row for row in rows if not row.guide.layer.doubt):
            for part, run in groupby(zip(self.split(row).parts, row.events(), strict=True), key=lambda pair: pair[0]):
                events = [event for _, event in run]
                end_ns = min(max(event.end_ns for event in events), row.guide.end_ns)
                if part != UNKNOWN and events[0].start_ns < end_ns:
                    yield PartSlice(row.guide, part, self.split(row).source, events[0].start_ns, end_ns)

    def _split(self, row: Measured) -> Split:
        found, make_up = row.guide.source, row.make_up
        is_backward, is_whole = found.direction == "backward", found.method != "anchor"
        chains = module_chains(row, self._host, self._reference)
        signs = signs_in_modules(without_lone_steps(list(map(_sign, make_up.names, make_up.is_communication))), chains)
        parts, is_exact = parts_by_modules(chains, signs)
        if not parts and is_whole:  # an anchor's interval may start anywhere in a layer
            parts = parts_by_order(signs[::-1])[::-1] if is_backward else parts_by_order(signs)
        source = found.method if is_exact else INFERRED if parts else UNKNOWN
        parts = parts or [UNKNOWN] * len(signs)
        whole_norms = [
            Sign.NORM if sign is Sign.NORM_STEP and is_norm(chain) else sign
            for sign, chain in zip(signs, chains, strict=True)
        ]
        kernels = list(
            map(Piece, make_up.names, whole_norms, parts, row.own_ns(), (one.stream for one in row.events()))
        )
        by_place = operators_of(kernels, is_backward=is_backward, is_whole=is_whole)
        operators = operators_in_modules(by_place, signs, parts, chains)
        return Split(parts, list(map(_sign_as, signs, operators)), chains, source, operators)


def _sign(name: str, is_communication: bool) -> Sign:
    return Sign.COMMUNICATION if is_communication else signs_of(name)[0]


def _sign_as(sign: Sign, operator: str) -> Sign:
    return Sign.EXPERT_GEMM if sign is Sign.GEMM and operator == EXPERTS else sign


def parts_by_modules(chains: list[Chain], signs: list[Sign]) -> tuple[list[str], bool]:
    """The parts, or none; and whether modules account for all the heavy work."""
    named = {at: part for at, chain in enumerate(chains) if (part := part_of(chain))}
    is_exact = all(at in named for at, sign in enumerate(signs) if sign in (*HEAVY, *MIXING))
    if not named or (len(set(named.values())) == 1 and not is_exact):
        return [], False
    places = list(named)
    parts = [named[places[0]]] * places[0]
    for before, after in pairwise(places):
        between = signs[before + 1 : after]
        cut = _norm_start(between)
        if cut is None and named[before] != named[after] and any(sign in HEAVY for sign in between):
            parts += [named[before], *[UNKNOWN] * len(between)]
        else:
            cut = len(between) if cut is None else cut
            parts += [named[before]] * (1 + cut) + [named[after]] * (len(between) - cut)
    return parts + [named[places[-1]]] * (len(signs) - places[-1]), is_exact


def _norm_start(signs: list[Sign]) -> int | None:
    """Where the last norm begins. Some models have one after each part too."""
    whole = [at for at, sign in enumerate(signs) if sign is Sign.NORM]
    start = whole[-1] if whole else next((at for at, sign in enumerate(signs) if sign in _NORMS), None)
    while start and signs[start - 1] is Sign.NORM_STEP:
        start -= 1
    if start and signs[start] is Sign.NORM_STEP and signs[start - 1] is Sign.COPY:
        start -= 1  # the cast to float32
    return start


def parts_by_order(signs: list[Sign]) -> list[str]:
    """Empty where nothing shows the split."""
    heavy = [at for at, sign in enumerate(signs) if sign in HEAVY]
    mixing = [at for at, sign in enumerate(signs) if sign in MIXING] or _eager_attention(signs, heavy)
    mixing = mixing or _unnamed_attention(signs, heavy)
    if not mixing:
        return [MLP] * len(signs) if _is_mlp_alone(signs, heavy) else []
    projection = next((at for at in heavy if at > mixing[-1]), None)
    if projection is None or heavy[0] > mixing[0]:
        return []  # the layer is cut elsewhere than between its parts
    cut = _start_of_mlp(signs, projection, heavy)
    if cut == len(signs) and heavy[-1] != projection:
        return []  # GEMMs follow the projection with no norm between, as in a parallel block
    if _holds_mlp(signs[:cut], mixing) or _holds_next_layer(signs[cut:]):
        return []
    return [ATTENTION] * cut + [MLP] * (len(signs) - cut)


def _eager_attention(signs: list[Sign], heavy: list[int]) -> list[int]:
    """A softmax after the projection and the product of queries and keys. A router's comes after a norm and a GEMM."""
    at = signs.index(Sign.SOFTMAX) if Sign.SOFTMAX in signs else 0
    before = [place for place in heavy if place < at]
    return [at] if 2 <= len(before) <= 4 and Sign.NORM not in signs[before[-2] : at] else []


def _unnamed_attention(signs: list[Sign], heavy: list[int]) -> list[int]:
    """A kernel of unknown name between two projections, ahead of the norm that opens what is surely an MLP."""
    marks = [at for at, sign in enumerate(signs) if sign in (Sign.ROUTING, Sign.EXPERT_GEMM)][:1]
    marks = marks or [at for at, sign in enumerate(signs) if sign is Sign.ACTIVATION][-1:]
    gaps = list(pairwise(at for at in heavy if marks and at <= marks[0] <= heavy[-1]))
    for before, after in reversed(gaps[-_MOST_GEMMS_AHEAD:]):
        if not {Sign.NORM, Sign.NORM_STEP, Sign.COMMUNICATION}.isdisjoint(signs[before:after]):
            unnamed = [at for at in range(heavy[0], before) if signs[at] in (Sign.NONE, Sign.CONVOLUTION)]
            # Linear attention by hand runs from its convolution on, and has activations of its own.
            first = next((at for at in unnamed if signs[at] is Sign.CONVOLUTION), None)
            return unnamed[-1:] if first is None else list(range(first, before))
    return []


def _start_of_mlp(signs: list[Sign], projection: int, heavy: list[int]) -> int:
    for before, after in pairwise(at for at in heavy if at >= projection):
        between = signs[before + 1 : after]
        if (start := _norm_start(between)) is not None:
            return before + 1 + start
        if Sign.COMMUNICATION in between:  # fused with the norm
            return after - between[::-1].index(Sign.COMMUNICATION)
    return len(signs)


def _holds_mlp(signs: list[Sign], mixing: list[int]) -> bool:
    """Attention may have a gate, but no activation that stands alone before a GEMM."""
    heavy = [at for at, sign in enumerate(signs) if sign in HEAVY]
    return Sign.EXPERT_GEMM in signs or any(
        Sign.ACTIVATION in signs[before:after] and not any(before < at < after for at in mixing)
        for before, after in pairwise([0, *heavy])
    )


def _holds_next_layer(signs: list[Sign]) -> bool:
    """A norm after an MLP's two GEMMs, and then another GEMM."""
    heavy = [at for at, sign in enumerate(signs) if sign in HEAVY]
    return len(heavy) > 2 and Sign.NORM in signs[heavy[1] : heavy[-1]]


def _is_mlp_alone(signs: list[Sign], heavy: list[int]) -> bool:
    """An attention kernel of unknown name would have its two projections ahead of the MLP."""
    first = next((at for at, sign in enumerate(signs) if sign in (Sign.ACTIVATION, Sign.ROUTING)), None)
    is_one_part = Sign.CONVOLUTION not in signs and not _holds_next_layer(signs)
    return first is not None and sum(at < first for at in heavy) == 1 < len(heavy) and is_one_part
