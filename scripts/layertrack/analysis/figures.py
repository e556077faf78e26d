"""All the figures of a labelled trace."""

from __future__ import annotations

import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from layertrack.analysis.budget import Budget, Coverage, Step
from layertrack.analysis.groups import Size, Sizes, like_passes
from layertrack.analysis.kinds import ByLayer, kinds_of
from layertrack.analysis.measure import Measured, Passes, measure_row
from layertrack.analysis.outliers import FEWEST_TO_COMPARE, Outlier, outliers_of, own_time_ns, widest_share
from layertrack.analysis.own_time import Clock
from layertrack.analysis.parts import Splitter
from layertrack.analysis.stalls import Stall, stalls_of
from layertrack.analysis.typical import Typical, typical_layer
from layertrack.evidence.model import LeftOut, Pass
from layertrack.trace.index import TraceIndex
from layertrack.view.guides import GuideRow

# What stands in place of a kind's letter
IN_DOUBT, PARTIAL, INTERVAL = "doubt", "partial", "interval"


class Kind(NamedTuple):
    letter: str
    name: str | None  # from the config
    layers: ByLayer
    typical: Typical

    @property
    def is_comparable(self) -> bool:
        return len(self.layers) >= FEWEST_TO_COMPARE

    @property
    def median_wall_ns(self) -> float:
        return median(median(row.wall_ns for row in rows) for rows in self.layers.values())


class Group(NamedTuple):
    """Like passes of one stack, on one GPU."""

    passes: list[Pass]
    size: Size
    layers: ByLayer  # in order of number
    kinds: list[Kind]
    kind_of: dict[int, Kind]
    doubts: int
    total_ns: int  # of all its guides
    step: Step | None
    outliers: list[Outlier]  # the worst first
    stalls: list[Stall]
    widest_share: float | None  # of a layer's own time from its kind's; None if no layers could be compared

    @property
    def first(self) -> Pass:
        return self.passes[0]

    @property
    def layers_ns(self) -> int:
        """The layers of one pass, each at its median."""
        return round(sum(median(row.time_ns for row in rows) for rows in self.layers.values()))

    @property
    def layers_idle_ns(self) -> int:
        return round(sum(median(row.idle_ns for row in rows) for rows in self.layers.values()))

    def kinds_by_time(self) -> list[Kind]:
        return sorted(self.kinds, key=lambda kind: -len(kind.layers) * kind.typical.wall_ns)

    def telling_kernels(self, kind: Kind) -> list[str]:
        """Those that other kinds lack, the rarest and longest first."""
        others = [other.typical.make_up.kernel_counts for other in self.kinds if other is not kind]
        longest = sorted(kind.typical.positions, key=lambda position: -position.own_ns)
        kernels = [position.name for position in longest if position.name in kind.typical.make_up.kernel_counts]
        users = {name: sum(name in other for other in others) for name in kernels}
        return sorted((name for name in users if users[name] < len(others)), key=users.__getitem__)

    def letter_of(self, layer_id: int) -> str:
        if kind := self.kind_of.get(layer_id):
            return kind.letter
        return PARTIAL if layer_id == self.first.layers[-1].layer_id else INTERVAL


class Figures(NamedTuple):
    rows: dict[GuideRow, Passes]
    groups: list[Group]  # forward before backward, and then the longest first
    coverage: list[Coverage]
    splitter: Splitter

    def guides(self) -> list[Measured]:
        return [row for passes in self.rows.values() for guides in passes.values() for row in guides]


def analyse(
    index: TraceIndex,
    rows: list[GuideRow],
    left_out: list[LeftOut],
    reference: TraceIndex | None = None,
    also_communication: re.Pattern[str] | None = None,
) -> Figures:
    on_gpus = {row.pid for row in rows if not row.host_thread}
    clocks = {gpu.pid: Clock(gpu.work, also_communication) for gpu in index.gpus if gpu.pid in on_gpus}
    measured = {row: measure_row(row, Clock([]) if row.host_thread else clocks[row.pid]) for row in rows}
    budgets = {
        pid: Budget(clock, {row: measured[row] for row in rows if row.pid == pid and not row.host_thread}, left_out)
        for pid, clock in clocks.items()
    }
    splitter, sizes, groups = Splitter(index, reference), Sizes(index), []
    for row, passes in measured.items():
        for size, alike in like_passes(passes, sizes):
            step = None if row.host_thread else budgets[row.pid].median_step(alike)
            groups.append(_group({found: passes[found] for found in alike}, size, step, index, splitter))
    groups.sort(key=lambda group: (group.first.direction != "forward", -group.total_ns))
    return Figures(measured, groups, [budget.coverage(pid) for pid, budget in budgets.items()], splitter)


def _group(passes: Passes, size: Size, step: Step | None, index: TraceIndex, splitter: Splitter) -> Group:
    guides = [row for own in passes.values() for row in own]
    sound: defaultdict[int, list[Measured]] = defaultdict(list)
    for row in guides:
        if not row.guide.layer.doubt:
            sound[row.layer_id].append(row)
    layers = dict(sorted(sound.items()))
    kinds = [
        _kind(letter, {layer_id: layers[layer_id] for layer_id in layer_ids}, splitter)
        for letter, layer_ids in _letters(layers, next(iter(passes))).items()
    ]
    outliers = [outlier for kind in kinds for outlier in outliers_of(kind.letter, kind.layers)]
    comparable = [kind.layers.values() for kind in kinds if kind.is_comparable]
    return Group(
        list(passes),
        size,
        layers,
        kinds,
        {layer_id: kind for kind in kinds for layer_id in kind.layers},
        len(guides) - sum(map(len, layers.values())),
        sum(row.time_ns for row in guides),
        step,
        sorted(outliers, key=lambda outlier: -outlier.excess_ns),
        [stall for kind in kinds for stall in stalls_of(all_guides(kind.layers), index)],
        max((widest_share(list(map(own_time_ns, own))) for own in comparable), default=None),
    )


def _letters(layers: ByLayer, first: Pass) -> dict[str, list[int]]:
    if first.method != "anchor":
        return kinds_of(layers)
    # An anchor's last guide is partial, and the others hold pieces of two layers: a difference could be either's.
    last = first.layers[-1].layer_id if len(first.layers) > 1 else None
    letters = kinds_of({layer_id: rows for layer_id, rows in layers.items() if layer_id != last})
    return letters if len(letters) == 1 else {}


def _kind(letter: str, layers: ByLayer, splitter: Splitter) -> Kind:
    guides = all_guides(layers)
    return Kind(letter, guides[0].guide.layer.kind_name, layers, typical_layer(guides, splitter))


def all_guides(layers: ByLayer) -> list[Measured]:
    return [row for rows in layers.values() for row in rows]
