"""Layers that take more own time than their kind. Idle time has no say here: see stalls.py."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from statistics import median, median_low
from typing import NamedTuple

from layertrack.analysis.kinds import ByLayer
from layertrack.analysis.measure import Measured

FEWEST_TO_COMPARE = 3
_RATIO = 1.15  # layers of one kind differ by a few percent
_DEVIATIONS = 5  # median absolute deviations: expert layers differ by their routing, and more
_MOST_SAMPLES = 16  # passes of a layer that are searched for the cause


class Outlier(NamedTuple):
    layer_id: int
    kind: str
    ratio: float
    excess_ns: float
    passes: int  # in which it holds
    of_passes: int
    cause: str | None  # the kernel that adds most; None in host time
    cause_excess_ns: float
    is_communication: bool


def own_time_ns(rows: list[Measured]) -> int:
    """The lower median, so that one slow pass of two is not taken for the rule."""
    return median_low(row.busy_ns for row in rows)


def widest_share(times_ns: Collection[int]) -> float:
    """How far from their median the farthest of these lies."""
    usual_ns = median(times_ns)
    return max(abs(time_ns - usual_ns) for time_ns in times_ns) / (usual_ns or 1)


def outliers_of(kind: str, layers: ByLayer) -> Iterator[Outlier]:
    times_ns = {layer_id: own_time_ns(rows) for layer_id, rows in layers.items()}
    usual_ns = median(times_ns.values())
    scatter_ns = median(abs(time_ns - usual_ns) for time_ns in times_ns.values())
    limit_ns = max(_RATIO * usual_ns, usual_ns + _DEVIATIONS * scatter_ns)
    slow = [layer_id for layer_id, time_ns in times_ns.items() if time_ns >= limit_ns > 0 < usual_ns]
    if len(layers) < FEWEST_TO_COMPARE or not slow:
        return
    by_name_ns = {layer_id: _median_by_name_ns(rows) for layer_id, rows in layers.items()}
    for layer_id in slow:
        rows, excess_ns = layers[layer_id], times_ns[layer_id] - usual_ns
        added_ns = {
            name: time_ns - median(other.get(name, 0) for other in by_name_ns.values())
            for name, time_ns in by_name_ns[layer_id].items()
        }
        cause = max(added_ns, key=added_ns.__getitem__, default=None)
        yield Outlier(
            layer_id,
            kind,
            times_ns[layer_id] / usual_ns,
            excess_ns,
            sum(row.busy_ns >= limit_ns for row in rows),
            len(rows),
            cause,
            excess_ns if cause is None else min(added_ns[cause], excess_ns),
            cause in rows[0].clock.communication,
        )


def _median_by_name_ns(rows: list[Measured]) -> dict[str, int]:
    samples = [row.own_by_name_ns() for row in rows[:: len(rows) // _MOST_SAMPLES + 1]]
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: median_low(sample.get(name, 0) for sample in samples) for name in names}
