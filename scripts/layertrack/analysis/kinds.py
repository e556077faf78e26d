"""Sort layers into kinds by their kernels, and by what the config calls them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from layertrack.analysis.measure import Measured
from layertrack.evidence.names import MIXING, Sign, signs_of

ByLayer = dict[int, list[Measured]]  # each layer in each pass, without the guides in doubt
_LIGHT_SHARE = 0.025  # of a layer's time: kernels this light do not make a kind
_PART_SHARE = 0.1  # of a layer's time: kernels this heavy may be a whole part
_MOST_TRIED = 32  # the commonest kinds; keeps the search linear where every layer has kernels of its own
_MOST_INTERVAL_KINDS = 4
_MLP = (Sign.ACTIVATION, Sign.EXPERT_GEMM)
_JOINS_SEVERAL, _JOINS_ONE, _RENAMED = 0.7, 0.85, 0.75  # shares of kernels that two layers have in common


def usual(rows: Iterable[Measured]) -> Measured:
    """One of those with the commonest kernels, in their commonest order."""
    same = defaultdict(list)
    for row in rows:
        same[row.make_up.in_any_order].append(row)
    commonest = max(same.values(), key=len)
    make_up = Counter(row.make_up for row in commonest).most_common(1)[0][0]
    commonest = [row for row in commonest if row.make_up is make_up]
    return commonest[len(commonest) // 2]


def kinds_of(by_layer: ByLayer) -> dict[str, list[int]]:
    """Each kind's letter and layers."""
    stated = defaultdict(list)
    for rows in by_layer.values():
        stated[rows[0].guide.layer.kind_name].append(usual(rows))
    kinds = [sorted(row.layer_id for row in kind) for rows in stated.values() for kind in _by_kernels(rows)]
    return {_letter(at): layer_ids for at, layer_ids in enumerate(sorted(kinds))}


def kinds_of_intervals(by_layer: ByLayer) -> dict[str, list[int]]:
    """From anchor to anchor. An interval holds pieces of two layers, so many kinds would be pairs of kinds."""
    kinds = kinds_of(by_layer)
    are_few = len(kinds) <= min(_MOST_INTERVAL_KINDS, max((len(by_layer) + 1) // 2, 1))
    late = {_next_layers_mixing(usual(by_layer[layer_ids[0]])) for layer_ids in kinds.values()}
    return kinds if are_few and len(late) <= 1 else {}


def _next_layers_mixing(row: Measured) -> frozenset[str]:
    """Where the anchor comes after its layer's attention. Kinds that differ in these would be one layer off."""
    names = row.make_up.names
    telling = [(name, sign) for name in names if (sign := signs_of(name)[0]) in (*MIXING, *_MLP)]
    return frozenset(name for name, sign in telling if sign in MIXING and telling[0][1] in _MLP)


def _by_kernels(layers: list[Measured]) -> list[list[Measured]]:
    """Layers with the same kernels are a kind. One that differs alone, as the first and last do, joins its nearest."""
    same = defaultdict(list)
    for row in layers:
        same[frozenset(row.make_up.kernel_counts)].append(row)
    kinds: list[list[Measured]] = []
    for rows in sorted(same.values(), key=len, reverse=True):
        nearest = max(kinds[:_MOST_TRIED], key=lambda kind: _shared(rows[0], kind[0]), default=None)
        if nearest and _joins(rows, nearest):
            nearest += rows
        else:
            kinds.append(rows)
    return kinds


def _joins(rows: list[Measured], kind: list[Measured]) -> bool:
    share = _shared(rows[0], kind[0])
    lacked = [_lacked(rows[0], kind[0]), _lacked(kind[0], rows[0])]
    if len(rows) == 1 and share >= (_JOINS_SEVERAL if len(kind) > 1 else _JOINS_ONE):
        # Unless it swaps a part: full attention among linear, say.
        return not all(names >= 3 and time_share >= _PART_SHARE for names, time_share in lacked)
    # A compiler gives small kernels new names from layer to layer; only a heavy difference makes a kind.
    return share >= _RENAMED and all(time_share < _LIGHT_SHARE for _, time_share in lacked)


def _lacked(row: Measured, other: Measured) -> tuple[int, float]:
    """How many of a layer's kernels the other lacks, and their share of its compute time."""
    times_ns = row.durations_by_name_ns()
    names = times_ns.keys() - other.make_up.kernel_counts.keys()
    lacked_ns = sum(times_ns[name] for name in names - row.ledger.communication)
    return len(names), lacked_ns / (row.kernel_ns - row.communication_ns or 1)


def _shared(first: Measured, second: Measured) -> float:
    own, other = first.make_up.kernel_counts, second.make_up.kernel_counts
    common = sum(min(own[name], other[name]) for name in own.keys() & other.keys())
    return 2 * common / (first.make_up.kernels + second.make_up.kernels or 1)


def _letter(number: int) -> str:
    return (_letter(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)
