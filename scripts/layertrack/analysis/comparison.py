"""What differs between two runs, with all of the difference accounted for."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import NamedTuple

from layertrack.analysis import noise
from layertrack.analysis.alignment import Match, align
from layertrack.analysis.budget import Step, Work
from layertrack.analysis.figures import Figures, Group, Kind, all_guides
from layertrack.analysis.partners import Partners, partners
from layertrack.analysis.parts import UNKNOWN
from layertrack.analysis.typical import Position, Typical, typical_layer
from layertrack.errors import Refusal
from layertrack.trace.index import TraceIndex


class Run(NamedTuple):
    name: str
    trace: TraceIndex
    figures: Figures


class Times(NamedTuple):
    base_ns: int
    new_ns: int

    @property
    def gain_ns(self) -> int:
        return self.new_ns - self.base_ns


class Change(NamedTuple):
    match: Match
    status: str  # same, changed, replaced, added or removed
    part: str
    times: Times


class KindChange(NamedTuple):
    """The layers that a kind of one run and a kind of the other have in common."""

    base: Kind
    new: Kind
    changes: list[Change]
    noise_ns: float
    is_apart: bool  # these few layers changed otherwise than the rest of their kind

    @property
    def wall(self) -> Times:
        return Times(self.base.typical.wall_ns, self.new.typical.wall_ns)

    @property
    def idle(self) -> Times:
        return Times(self.base.typical.idle_ns, self.new.typical.idle_ns)

    @property
    def is_significant(self) -> bool:
        return abs(self.wall.gain_ns) > self.noise_ns

    def in_a_step(self, times: Times) -> Times:
        return Times(*(time_ns * len(self.new.layers) for time_ns in times))

    def position_of(self, change: Change) -> Position:
        """The change's main kernel: as it is now, or as it was if it is gone."""
        base, new = change.match
        return self.new.typical.positions[new[0]] if new else self.base.typical.positions[base[0]]

    def parts(self) -> dict[str, Times]:
        parts = dict.fromkeys(change.part for change in self.changes)
        return {part: summed([change.times for change in self.changes if change.part == part]) for part in parts}


class GroupChange(NamedTuple):
    pair: Partners
    kinds: list[KindChange]  # the largest difference first
    layers: Times  # of one pass
    steps: tuple[Step, Step] | None

    @property
    def total(self) -> Times:
        return Times(*(step.total_ns for step in self.steps)) if self.steps else self.layers

    @property
    def outside_busy(self) -> Times:
        return Times(*(step.outside_busy_ns for step in self.steps)) if self.steps else Times(0, 0)

    @property
    def outside_idle(self) -> Times:
        return Times(*(step.outside_idle_ns for step in self.steps)) if self.steps else Times(0, 0)

    @property
    def untypical(self) -> Times:
        """What the layers take beyond so many typical ones."""
        typical = summed([kind.in_a_step(kind.wall) for kind in self.kinds])
        return Times(self.layers.base_ns - typical.base_ns, self.layers.new_ns - typical.new_ns)

    @property
    def is_significant(self) -> bool:
        """A step is noisier than its layers, so a sure change in them that explains it counts too."""
        gain_ns = self.total.gain_ns
        if self.steps and abs(gain_ns) > noise.step_noise_ns(*(step.totals_ns for step in self.steps)):
            return True
        sure_ns = sum(kind.in_a_step(kind.wall).gain_ns for kind in self.kinds if kind.is_significant)
        return 2 * abs(gain_ns - sure_ns) < abs(sure_ns)

    def outside(self) -> list[tuple[Work, Times]]:
        """The work outside the layers, by name, the largest difference first."""
        sides = [{work[:2]: work for work in step.outside} for step in self.steps or ()]
        works = {key: work for side in sides for key, work in side.items()}
        times = {key: Times(*(side[key].own_ns if key in side else 0 for side in sides)) for key in works}
        return sorted(((works[key], times[key]) for key in works), key=lambda entry: -abs(entry[1].gain_ns))


class Comparison(NamedTuple):
    base: Run
    new: Run
    groups: list[GroupChange]

    def without_partner(self, run: Run) -> list[Group]:
        paired = {group.first for change in self.groups for group in change.pair}
        return [group for group in run.figures.groups if group.first not in paired]


def summed(times: list[Times]) -> Times:
    return Times(sum(one.base_ns for one in times), sum(one.new_ns for one in times))


def compare(base: Run, new: Run) -> Comparison:
    _require_one_depth(base, new)
    changes = (_group_change(pair, base, new) for pair in partners(base.figures.groups, new.figures.groups))
    return Comparison(base, new, [change for change in changes if change.kinds])


def _require_one_depth(base: Run, new: Run) -> None:
    """Either run may hold a further stack, such as a vision tower."""
    before, after = ([group.first.depth for group in run.figures.groups] for run in (base, new))
    if before[0] not in after and after[0] not in before:
        raise Refusal(
            f"{new.name} (--trace) has {after[0]} layers, and {base.name} (--compare) has {before[0]}. "
            "Layers are compared by number, so pass two runs of one model, and of one pipeline stage."
        )


def _group_change(pair: Partners, base: Run, new: Run) -> GroupChange:
    kinds = [change for both in product(pair.base.kinds, pair.new.kinds) for change in _kind_changes(*both, base, new)]
    kinds.sort(key=lambda kind: (-abs(kind.in_a_step(kind.wall).gain_ns), -len(kind.new.layers)))
    before, after = pair.base.step, pair.new.step
    if before and after and not (before.has_doubts or after.has_doubts):
        return GroupChange(pair, kinds, Times(before.layers_ns, after.layers_ns), (before, after))
    layers = Times(_pass_ns([kind.base for kind in kinds]), _pass_ns([kind.new for kind in kinds]))
    return GroupChange(pair, kinds, layers, None)


def _pass_ns(kinds: list[Kind]) -> int:
    return round(sum(median(row.time_ns for row in rows) for kind in kinds for rows in kind.layers.values()))


def _kind_changes(before: Kind, after: Kind, base: Run, new: Run) -> Iterator[KindChange]:
    common = [layer_id for layer_id in after.layers if layer_id in before.layers]
    sides = {i: before.layers[i] for i in common}, {i: after.layers[i] for i in common}
    apart = noise.layers_apart(*sides)
    rest = [layer_id for layer_id in common if not any(layer_id in layer_ids for layer_ids in apart)]
    for layer_ids in filter(None, [rest, *apart]):
        first, second = _narrowed(before, layer_ids, base), _narrowed(after, layer_ids, new)
        matches = align(first.typical.positions, second.typical.positions)
        changes = [_change(match, first.typical, second.typical) for match in matches]
        yield KindChange(first, second, changes, noise.layer_noise_ns(*sides, layer_ids), layer_ids is not rest)


def _narrowed(kind: Kind, layer_ids: list[int], run: Run) -> Kind:
    if len(layer_ids) == len(kind.layers):
        return kind
    layers = {layer_id: kind.layers[layer_id] for layer_id in layer_ids}
    return kind._replace(layers=layers, typical=typical_layer(all_guides(layers), run.figures.splitter))


def _change(match: Match, base: Typical, new: Typical) -> Change:
    before, after = [base.positions[at] for at in match.base], [new.positions[at] for at in match.new]
    times = Times(sum(position.own_ns for position in before), sum(position.own_ns for position in after))
    part = next((position.part for position in (*after, *before) if position.part != UNKNOWN), UNKNOWN)
    if not (before and after):
        status = "added" if after else "removed"
    elif before[0].name != after[0].name:
        status = "replaced"
    else:
        status = "changed" if abs(times.gain_ns) > noise.kernel_noise_ns(before[0], base, after[0], new) else "same"
    return Change(match, status, part, times)
