"""Tell a change from noise, by the spread over layers and over passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from math import hypot, sqrt
from statistics import median, median_low

from layertrack.analysis.kinds import ByLayer
from layertrack.analysis.typical import Position, Typical

_ERRORS = 3  # standard errors that a difference must exceed
_LEAST_SHARE = 0.01  # two runs of one program differ by about this, through clocks and temperature
_LEAST_KERNEL_SHARE, _LEAST_KERNEL_NS = 0.03, 150  # a single kernel differs by more
_UNKNOWN_SPREAD_SHARE = 0.1  # with under three samples there is no spread to go by
_APART_DEVIATIONS, _APART_SHARE = 5, 0.05  # by which a layer's change must differ from its kind's
_P10_TO_P90 = 2.56  # standard deviations


def _deviation(values: Collection[float]) -> float:
    """A standard deviation that a few wild values do not move."""
    middle = median(values)
    return 1.48 * median(abs(value - middle) for value in values)


def _error(values: Collection[float]) -> float:
    return _deviation(values) / sqrt(len(values))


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
    over_layers_ns = _deviation([after_ns[layer_id] - before_ns[layer_id] for layer_id in base]) / sqrt(len(layer_ids))
    passes_ns = [_pass_times_ns({layer_id: side[layer_id] for layer_id in layer_ids}) for side in (base, new)]
    share = _LEAST_SHARE if len(base) * min(map(len, passes_ns)) >= 3 else _UNKNOWN_SPREAD_SHARE
    return max(_ERRORS * hypot(over_layers_ns, *map(_error, passes_ns)), share * median(passes_ns[0]))


def step_noise_ns(base_ns: list[int], new_ns: list[int]) -> float:
    share = _LEAST_SHARE if min(len(base_ns), len(new_ns)) >= 3 else _UNKNOWN_SPREAD_SHARE
    return max(_ERRORS * hypot(_error(base_ns), _error(new_ns)), share * median(base_ns))


def kernel_noise_ns(before: Position, base: Typical, after: Position, new: Typical) -> float:
    if min(base.samples, new.samples) < 3:
        return max(_UNKNOWN_SPREAD_SHARE * before.own_ns, _LEAST_SHARE * base.wall_ns)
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
    usual_ns = median(gains_ns.values())
    usual_share = median(gains_ns[layer_id] / (median_low(before_ns[layer_id]) or 1) for layer_id in base)
    least_ns = _APART_DEVIATIONS * _deviation(gains_ns.values())
    apart: defaultdict[bool, list[int]] = defaultdict(list)
    for layer_id, gain_ns in gains_ns.items():
        before, after = before_ns[layer_id], after_ns[layer_id]
        # A long layer that gains in proportion is like the rest too.
        excess_ns = min(gain_ns - usual_ns, gain_ns - usual_share * median_low(before), key=abs)
        if abs(excess_ns) > max(
            least_ns, _APART_SHARE * median(before), _ERRORS * hypot(_error(before), _error(after))
        ):
            apart[excess_ns > 0].append(layer_id)
    return list(apart.values())
