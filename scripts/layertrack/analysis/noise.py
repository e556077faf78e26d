"""Tell a change from noise, by the spread over steps and over layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import hypot, inf, log, sqrt
from statistics import fmean, median, median_low, variance

from layertrack.analysis.kinds import ByLayer
from layertrack.analysis.typical import Position, Typical

_ERRORS = 3  # standard errors that a difference must exceed
LEAST_SHARE = 0.01  # two runs of one program differ by about this, through clocks and temperature
_LEAST_KERNEL_SHARE, _LEAST_KERNEL_NS = 0.03, 150  # a single kernel differs by more
_UNKNOWN_SPREAD_SHARE = 0.1  # with under three samples there is no spread to go by
_APART_DEVIATIONS, _APART_SHARE = 5, 0.05  # by which a layer's change must differ from its kind's
_P10_TO_P90, _MIDDLE_HALF = 2.56, 1.35  # standard deviations
_MEDIAN_ERROR = 1.25  # times that of a mean
# From one step to the next, kernels vary little. Waiting for the host or for other GPUs varies a lot.
_COMPUTE_SPREAD, _WAITING_SPREAD = 0.01, 0.15
_EXPECTED_WEIGHT = 2  # the expected spread counts as so many steps, lest a few that happen to agree rule
_LAYERS_FOR_A_SPREAD = 5  # of fewer, a change in two would pass for their spread
_STANDS_OUT = 3  # times the other layers' change
_NEGLIGIBLE_REST = 0.15  # of a change


def _deviation(values: Collection[float]) -> float:
    """A standard deviation that a few wild values do not move."""
    middle = median(values)
    return 1.48 * median(abs(value - middle) for value in values)


def _error(values: Collection[float]) -> float:
    return _deviation(values) / sqrt(len(values))


def _densest_half(values: Collection[float]) -> tuple[float, float]:
    """Its middle, and a standard deviation. Unlike the median's, these hold when just half of the layers changed."""
    ranked = sorted(values)
    half = max((len(ranked) + 1) // 2, min(len(ranked), 3 if len(ranked) > 3 else 2))
    width, low = min((high - low, low) for low, high in zip(ranked, ranked[half - 1 :], strict=False))
    return low + width / 2, width / _MIDDLE_HALF


def spread_by_layers_ns(gains_ns: Collection[float]) -> float:
    """Of one step. Where layers differ from run to run at random, as experts do, so does their sum."""
    return _densest_half(gains_ns)[1] * sqrt(len(gains_ns) / 2) if len(gains_ns) >= _LAYERS_FOR_A_SPREAD else 0


def expected_spread_ns(compute_ns: float, waiting_ns: float, by_layers_ns: float) -> float:
    return hypot(_COMPUTE_SPREAD * compute_ns, _WAITING_SPREAD * waiting_ns, by_layers_ns)


def step_noise_ns(sides_ns: Sequence[Sequence[int]], expected_ns: float, pairs: int) -> float:
    """What the two medians may differ by."""
    seen = [(len(side) - 1, _deviation(side)) for side in sides_ns]
    weighted = [*seen, (_EXPECTED_WEIGHT, expected_ns)]
    pooled = sum(weight * spread_ns**2 for weight, spread_ns in weighted) / sum(weight for weight, _ in weighted)
    error_ns = sqrt(pooled * sum((_MEDIAN_ERROR**2 if len(side) > 2 else 1) / len(side) for side in sides_ns))
    return _errors_among(pairs) * error_ns


def mean_noise_ns(sides_ns: Sequence[Sequence[int]], pairs: int) -> float:
    """What the two means may differ by."""
    if min(map(len, sides_ns)) < 2:
        return inf
    return _errors_among(pairs) * sqrt(sum(variance(side) / len(side) for side in sides_ns))


def _errors_among(pairs: int) -> float:
    """Among many pairs one would pass a fixed limit by chance, so it grows."""
    return sqrt(_ERRORS**2 + 2 * log(pairs))


def layers_behind(gains_ns: Mapping[int, float]) -> list[int]:
    """The layers that make up a gain: those that stand out from the others, or all of them if none does.

    The gains are cut in two where the halves differ most. If the lower half still adds up to much, it is cut again;
    if not, only those of its layers count that come near the upper half.
    """
    ranked = sorted(gains_ns, key=gains_ns.__getitem__, reverse=True)
    sums_ns, count = list(accumulate(map(gains_ns.__getitem__, ranked))), len(ranked)
    if count < 2:
        return ranked
    total_ns = sums_ns[-1]
    cut = max(range(1, count), key=lambda at: (sums_ns[at - 1] - total_ns * at / count) ** 2 / (at * (count - at)))
    rest = {layer_id: gains_ns[layer_id] for layer_id in ranked[cut:]}
    if _STANDS_OUT * fmean(rest.values()) > sums_ns[cut - 1] / cut:
        return sorted(ranked)
    if sum(rest.values()) <= max(_NEGLIGIBLE_REST * total_ns, _ERRORS * _deviation(rest.values()) * sqrt(len(rest))):
        spread_ns = max(_densest_half([gains_ns[at] for at in own])[1] for own in (ranked[:cut], ranked[cut:]))
        least_ns = max(sums_ns[cut - 1] / cut / _STANDS_OUT, _APART_DEVIATIONS * spread_ns)
        return sorted([*ranked[:cut], *(layer_id for layer_id in rest if rest[layer_id] > least_ns)])
    return sorted([*ranked[:cut], *layers_behind(rest)])


def _layer_times_ns(layers: ByLayer) -> dict[int, float]:
    return {layer_id: median(row.time_ns for row in rows) for layer_id, rows in layers.items()}


def _pass_times_ns(layers: ByLayer) -> list[float]:
    by_pass = defaultdict(list)
    for row in (row for rows in layers.values() for row in rows):
        by_pass[row.guide.source].append(row.time_ns)
    return [median(times_ns) for times_ns in by_pass.values()]


def layer_noise_ns(base: ByLayer, new: ByLayer, layer_ids: list[int]) -> float:
    """Of the difference in these layers, among all of their kind. Each layer is set against itself."""
    before_ns, after_ns = _layer_times_ns(base), _layer_times_ns(new)
    gains_ns = {layer_id: after_ns[layer_id] - before_ns[layer_id] for layer_id in base}
    # One or two layers show no spread of their own, so their kind's stands in.
    spread_ns = _deviation([gains_ns[layer_id] for layer_id in (layer_ids if len(layer_ids) > 2 else base)])
    passes_ns = [_pass_times_ns({layer_id: side[layer_id] for layer_id in layer_ids}) for side in (base, new)]
    if len(base) * min(map(len, passes_ns)) < 3:
        return _UNKNOWN_SPREAD_SHARE * median(passes_ns[0])
    errors_ns = spread_ns / sqrt(len(layer_ids)), *map(_error, passes_ns)
    return max(_ERRORS * hypot(*errors_ns), LEAST_SHARE * median(passes_ns[0]))


def kernel_noise_ns(before: Position, base: Typical, after: Position, new: Typical) -> float:
    if min(base.samples, new.samples) < 3:
        return max(_UNKNOWN_SPREAD_SHARE * before.own_ns, LEAST_SHARE * base.wall_ns)
    # A typical figure rests on half of its samples.
    errors_ns = (
        (position.own_p90_ns - position.own_p10_ns) / _P10_TO_P90 / sqrt(typical.samples / 2)
        for position, typical in ((before, base), (after, new))
    )
    return max(_ERRORS * hypot(*errors_ns), _LEAST_KERNEL_SHARE * before.own_ns, _LEAST_KERNEL_NS)


def layers_apart(base: ByLayer, new: ByLayer) -> list[list[int]]:
    """The layers that gained much more time than the rest of their kind, and those that gained much less."""
    if len(base) < 3:
        return []
    # Idle time counts only if it can be seen to come back: in one pass it is a stall.
    with_idle = all(len(rows) > 1 for side in (base, new) for rows in side.values())
    before_ns, after_ns = (
        {layer_id: [row.time_ns if with_idle else row.busy_ns for row in rows] for layer_id, rows in side.items()}
        for side in (base, new)
    )
    gains_ns = {layer_id: median_low(after_ns[layer_id]) - median_low(before_ns[layer_id]) for layer_id in base}
    usual_ns, spread_ns = _densest_half(gains_ns.values())
    usual_share, _ = _densest_half([gains_ns[layer_id] / (median_low(before_ns[layer_id]) or 1) for layer_id in base])
    apart: defaultdict[bool, list[int]] = defaultdict(list)
    for layer_id, gain_ns in gains_ns.items():
        before, after = before_ns[layer_id], after_ns[layer_id]
        # A long layer that gains in proportion is like the rest too.
        excess_ns = min(gain_ns - usual_ns, gain_ns - usual_share * median_low(before), key=abs)
        error_ns = hypot(_error(before), _error(after))
        if abs(excess_ns) > max(_APART_DEVIATIONS * spread_ns, _APART_SHARE * median(before), _ERRORS * error_ns):
            apart[excess_ns > 0].append(layer_id)
    return list(apart.values())
