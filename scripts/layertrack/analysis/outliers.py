"""Layers that take more own time than their kind, and what makes any layer differ from its kind.

Idle time makes no outlier, since it follows the host and not the layer: see stalls.py.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from statistics import median, median_low
from typing import NamedTuple

from layertrack.analysis.kinds import ByLayer
from layertrack.analysis.measure import Measured, Medians

FEWEST_TO_COMPARE = 3
_RATIO = 1.15  # layers of one kind differ by a few percent
_DEVIATIONS = 5  # median absolute deviations: expert layers differ by their routing, and more
_MOST_SAMPLES = 16  # passes of a layer that are searched for the cause
KERNEL, COMMUNICATION, IDLE = "kernel", "communication", "idle"


class Difference(NamedTuple):
    """A layer's time, with its idle time, against its kind's."""

    layer_id: int
    time_ns: float
    excess_ns: float  # negative for a faster layer
    nature: str | None  # of what adds most: KERNEL, COMMUNICATION or IDLE. None if nothing does, or in host time
    kernel: str | None
    added_ns: float  # at most the excess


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


def widest_share(times_ns: Collection[int]) -> float:
    """How far from their median the farthest of these lies."""
    usual_ns = median(times_ns)
    return max(abs(time_ns - usual_ns) for time_ns in times_ns) / (usual_ns or 1)


class Peers:
    """The layers of one kind."""

    def __init__(self, kind: str, layers: ByLayer, medians: Mapping[int, Medians]) -> None:
        self._kind, self._layers = kind, layers
        self._medians = {layer_id: medians[layer_id] for layer_id in layers}
        self.usual = Medians._make(map(median, zip(*self._medians.values(), strict=True)))

    def outliers(self) -> Iterator[Outlier]:
        usual_ns = self.usual.busy_ns
        scatter_ns = median(abs(own.busy_ns - usual_ns) for own in self._medians.values())
        limit_ns = max(_RATIO * usual_ns, usual_ns + _DEVIATIONS * scatter_ns)
        for layer_id, rows in self._layers.items() if len(self._layers) >= FEWEST_TO_COMPARE else ():
            if (time_ns := self._medians[layer_id].busy_ns) >= limit_ns > 0 < usual_ns:
                excess_ns, (cause, added_ns) = time_ns - usual_ns, self._adds_most(layer_id)
                yield Outlier(
                    layer_id,
                    self._kind,
                    time_ns / usual_ns,
                    excess_ns,
                    sum(row.busy_ns >= limit_ns for row in rows),
                    len(rows),
                    cause,
                    excess_ns if cause is None else min(added_ns, excess_ns),
                    cause in rows[0].ledger.communication,
                )

    def difference(self, layer_id: int) -> Difference:
        own, (kernel, added_ns) = self._medians[layer_id], self._adds_most(layer_id)
        excess_ns, idle_ns = own.time_ns - self.usual.time_ns, own.idle_ns - self.usual.idle_ns
        if min(excess_ns, max(added_ns, idle_ns)) <= 0:
            return Difference(layer_id, own.time_ns, excess_ns, None, None, 0)
        if idle_ns > added_ns:
            return Difference(layer_id, own.time_ns, excess_ns, IDLE, None, min(idle_ns, excess_ns))
        nature = COMMUNICATION if kernel in self._layers[layer_id][0].ledger.communication else KERNEL
        return Difference(layer_id, own.time_ns, excess_ns, nature, kernel, min(added_ns, excess_ns))

    def _adds_most(self, layer_id: int) -> tuple[str | None, float]:
        own_ns = self._by_name_ns[layer_id]
        cause = max(own_ns, key=lambda name: own_ns[name] - self._usual_by_name_ns[name], default=None)
        return cause, 0 if cause is None else own_ns[cause] - self._usual_by_name_ns[cause]

    @cached_property
    def _by_name_ns(self) -> dict[int, dict[str, int]]:
        return {layer_id: _median_by_name_ns(rows) for layer_id, rows in self._layers.items()}

    @cached_property
    def _usual_by_name_ns(self) -> dict[str, float]:
        layers_ns = self._by_name_ns.values()
        names = {name for own_ns in layers_ns for name in own_ns}
        return {name: median(own_ns.get(name, 0) for own_ns in layers_ns) for name in names}


def _median_by_name_ns(rows: list[Measured]) -> dict[str, int]:
    samples = [row.own_by_name_ns() for row in rows[:: len(rows) // _MOST_SAMPLES + 1]]
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: median_low(sample.get(name, 0) for sample in samples) for name in names}
