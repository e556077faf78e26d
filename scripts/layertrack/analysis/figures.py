"""All the figures of a labelled trace."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from layertrack.analysis.budget import Coverage, LikeSteps, RunCounter, Runs, Step, coverage_of, like_steps, median_step
from layertrack.analysis.groups import Size, Sizes, like_passes
from layertrack.analysis.idle import IdleCauses
from layertrack.analysis.kinds import ByLayer, kinds_of, kinds_of_intervals
from layertrack.analysis.ledger import Ledger
from layertrack.analysis.measure import Measured, Medians, Passes, measure_row, medians_of
from layertrack.analysis.outliers import FEWEST_TO_COMPARE, Difference, Outlier, Peers, widest_share
from layertrack.analysis.parts import Splitter
from layertrack.analysis.stalls import Recurring, Stall, stalls_of
from layertrack.analysis.typical import Typical, typical_layer
from layertrack.evidence.model import LeftOut, Pass
from layertrack.evidence.steps import timeline_of
from layertrack.evidence.steps.timeline import Timeline
from layertrack.trace.index import Gpu, RowId, TraceIndex
from layertrack.view.guides import GuideRow

# What stands in place of a kind's letter
IN_DOUBT, PARTIAL, INTERVAL = "doubt", "partial", "interval"
_NO_STEPS = Timeline([], b"", [])


class Kind(NamedTuple):
    letter: str
    name: str | None  # from the config
    layers: ByLayer
    typical: Typical
    peers: Peers

    @property
    def is_comparable(self) -> bool:
        return len(self.layers) >= FEWEST_TO_COMPARE

    @property
    def median_wall_ns(self) -> float:
        return self.peers.usual.wall_ns


class Group(NamedTuple):
    """Like passes of one stack, on one GPU."""

    passes: list[Pass]
    size: Size
    layers: ByLayer  # in order of number
    medians: dict[int, Medians]  # by layer
    kinds: list[Kind]
    kind_of: dict[int, Kind]
    kinds_using: Counter[str]  # how many kinds run each kernel
    doubts: int
    total_ns: int  # of all its guides
    step: Step | None
    steps: LikeSteps | None  # these three are those of `Runs`
    per_step: float
    is_only_pass: bool
    outliers: list[Outlier]  # the worst first
    stalls: list[Stall]
    recurring: list[Recurring]  # the largest first
    widest_share: float | None  # of a layer's own time from its kind's; None if no layers could be compared

    @property
    def first(self) -> Pass:
        return self.passes[0]

    @property
    def layers_ns(self) -> int:
        """The layers of one pass, each at its median."""
        return round(sum(layer.time_ns for layer in self.medians.values()))

    @property
    def layers_idle_ns(self) -> int:
        return round(sum(layer.idle_ns for layer in self.medians.values()))

    def kinds_by_time(self) -> list[Kind]:
        return sorted(self.kinds, key=lambda kind: -len(kind.layers) * kind.typical.wall_ns)

    def telling_kernels(self, kind: Kind) -> list[str]:
        """Those that other kinds lack, the rarest and longest first."""
        longest = sorted(kind.typical.positions, key=lambda position: -position.own_ns)
        kernels = [position.name for position in longest if position.name in kind.typical.make_up.kernel_counts]
        telling = (name for name in dict.fromkeys(kernels) if self.kinds_using[name] < len(self.kinds))
        return sorted(telling, key=self.kinds_using.__getitem__)

    def difference(self, layer_id: int) -> Difference | None:
        """None where its kind is too small to compare with."""
        kind = self.kind_of.get(layer_id)
        return kind.peers.difference(layer_id) if kind and kind.is_comparable else None

    def letter_of(self, layer_id: int) -> str:
        if kind := self.kind_of.get(layer_id):
            return kind.letter
        return PARTIAL if layer_id == self.first.layers[-1].layer_id else INTERVAL


class Figures(NamedTuple):
    rows: dict[GuideRow, Passes]
    groups: list[Group]  # forward before backward, and then the longest first
    coverage: list[Coverage]
    splitter: Splitter
    ledgers: dict[RowId, Ledger]  # by GPU
    steps: list[LikeSteps]  # those with the most GPU work first
    idle_causes: IdleCauses

    def guides(self) -> list[Measured]:
        return [row for passes in self.rows.values() for guides in passes.values() for row in guides]


def analyse(
    index: TraceIndex,
    rows: list[GuideRow],
    left_out: list[LeftOut],
    reference: TraceIndex | None = None,
    also_communication: re.Pattern[str] | None = None,
    *,
    gpus: Iterable[Gpu] = (),
    kept: Container[int] | None = None,
    reads_frames: bool = False,
) -> Figures:
    """`gpus` get a ledger even without guides. Only the `kept` passes are listed, but steps and shares take all."""
    ledgers, wanted = {}, set(gpus)
    for gpu in index.gpus:
        own = [row for row in rows if row.pid == gpu.pid and not row.host_thread]
        if gpu.work and (own or gpu in wanted):
            passes = sorted((found for row in own for found in row.passes), key=lambda found: found.start_ns)
            timeline = timeline_of(index, gpu, passes, [entry for entry in left_out if entry.pid == gpu.pid])
            ledgers[gpu.pid] = Ledger(gpu, own, timeline, also_communication)
    causes = IdleCauses(index, ledgers.values(), reads_frames=reads_frames)
    steps = [like for ledger in ledgers.values() for like in like_steps(ledger, causes)]
    steps.sort(key=lambda like: -len(like.steps) * (like.total_ns - like.idle_ns))
    splitter, sizes, groups, listed = Splitter(index, reference), Sizes(index), [], {}
    for row in rows:
        ledger = Ledger(Gpu(row.pid, row.pid), [], _NO_STEPS) if row.host_thread else ledgers[row.pid]
        measured = measure_row(row, ledger)
        runs = RunCounter(ledger, measured, steps)
        shown = measured if kept is None else {found: own for found, own in measured.items() if found.index in kept}
        if shown:
            listed[row if kept is None else row.with_only(shown)] = shown
        for size, alike in like_passes(measured, sizes):
            if own_shown := {found: shown[found] for found in alike if found in shown}:
                step = median_step(ledger, alike, measured)
                groups.append(_group(own_shown, size, step, runs.of(alike), causes, splitter))
    groups.sort(key=lambda group: (group.first.direction != "forward", -group.total_ns))
    coverage = [coverage_of(ledger) for ledger in ledgers.values() if ledger.rows]
    return Figures(listed, groups, coverage, splitter, ledgers, steps, causes)


def _group(passes: Passes, size: Size, step: Step | None, runs: Runs, causes: IdleCauses, splitter: Splitter) -> Group:
    guides = [row for own in passes.values() for row in own]
    sound: defaultdict[int, list[Measured]] = defaultdict(list)
    for row in guides:
        if not row.guide.layer.doubt:
            sound[row.layer_id].append(row)
    layers = dict(sorted(sound.items()))
    ledger = guides[0].ledger
    if waiting := {ledger.guide_of[place] for place in ledger.start_waits_ns}:
        layers = {at: [row for row in rows if row.guide not in waiting] or rows for at, rows in layers.items()}
    medians = {layer_id: medians_of(rows) for layer_id, rows in layers.items()}
    kinds = [
        _kind(letter, {layer_id: layers[layer_id] for layer_id in layer_ids}, medians, splitter)
        for letter, layer_ids in _letters(layers, next(iter(passes))).items()
    ]
    outliers = [outlier for kind in kinds for outlier in kind.peers.outliers()]
    comparable = [[medians[layer_id].busy_ns for layer_id in kind.layers] for kind in kinds if kind.is_comparable]
    return Group(
        list(passes),
        size,
        layers,
        medians,
        kinds,
        {layer_id: kind for kind in kinds for layer_id in kind.layers},
        Counter(name for kind in kinds for name in kind.typical.make_up.kernel_counts),
        len(guides) - sum(map(len, sound.values())),
        sum(row.time_ns for row in guides),
        step,
        *runs,
        sorted(outliers, key=lambda outlier: -outlier.excess_ns),
        *stalls_of([kind.layers for kind in kinds], causes),
        max(map(widest_share, comparable), default=None),
    )


def _letters(layers: ByLayer, first: Pass) -> dict[str, list[int]]:
    if first.method != "anchor":
        return kinds_of(layers)
    partial = first.layers[-1].layer_id if len(first.layers) > 1 else None
    return kinds_of_intervals({layer_id: rows for layer_id, rows in layers.items() if layer_id != partial})


def _kind(letter: str, layers: ByLayer, medians: dict[int, Medians], splitter: Splitter) -> Kind:
    guides = all_guides(layers)
    name = guides[0].guide.layer.kind_name
    return Kind(letter, name, layers, typical_layer(guides, splitter), Peers(letter, layers, medians))


def all_guides(layers: ByLayer) -> list[Measured]:
    return [row for rows in layers.values() for row in rows]
