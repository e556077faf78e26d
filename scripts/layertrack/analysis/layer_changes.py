"""Two runs' typical layers, side by side. They are the picture of a change; its arithmetic is in causes.py."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layertrack.analysis import noise
from layertrack.analysis.alignment import Match, align
from layertrack.analysis.causes import Times, summed
from layertrack.analysis.figures import Group, Kind, all_guides
from layertrack.analysis.kinds import ByLayer
from layertrack.analysis.parts import UNKNOWN
from layertrack.analysis.typical import Typical, typical_layer
from layertrack.analysis.workload import Cohort
from layertrack.evidence.model import Pass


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

    def in_all_layers_ns(self, times: Times) -> int:
        """A gain in the typical layer, were every layer typical."""
        return times.gain_ns * len(self.new.layers)

    @property
    def differs(self) -> bool:
        return self.is_significant or any(change.status != "same" for change in self.changes)

    def parts(self) -> dict[str, Times]:
        parts = dict.fromkeys(change.part for change in self.changes)
        return {part: summed(change.times for change in self.changes if change.part == part) for part in parts}

    def operators(self) -> dict[str, Times]:
        before_ns, after_ns = self.base.typical.operators_ns(), self.new.typical.operators_ns()
        return {name: Times(before_ns.get(name, 0), after_ns.get(name, 0)) for name in after_ns | before_ns}


class _Stack(NamedTuple):
    """One stack's passes in a cohort's steps."""

    cohort: Cohort
    group: Group
    passes: list[Pass]

    def layers(self) -> ByLayer:
        wanted = set(self.passes)
        own = {at: [row for row in rows if row.guide.source in wanted] for at, rows in self.group.layers.items()}
        return {at: rows for at, rows in own.items() if rows and at in self.group.kind_of}

    def kind(self, layers: ByLayer) -> Kind:
        kind, guides = self.group.kind_of[next(iter(layers))], all_guides(layers)
        if len(guides) == kind.typical.guides:
            return kind
        return kind._replace(layers=layers, typical=typical_layer(guides, self.cohort.run.figures.splitter))


class StackChange(NamedTuple):
    group: Group  # of the new run
    base_passes: list[Pass]
    passes: list[Pass]
    kinds: list[KindChange]  # the largest difference first

    @property
    def layers_left(self) -> list[int]:
        compared = {layer_id for kind in self.kinds for layer_id in kind.new.layers}
        return sorted({layer.layer_id for layer in self.group.first.layers} - compared)


def stack_changes(base: Cohort, new: Cohort) -> list[StackChange]:
    """For each stack and direction that has guides in both runs, the longest first."""
    before, after = _stacks(base), _stacks(new)
    changes = [_stack_change(before[key], stack) for key, stack in after.items() if key in before]
    return sorted(changes, key=lambda change: (change.group.first.direction != "forward", -change.group.total_ns))


def _stacks(cohort: Cohort) -> dict[object, _Stack]:
    """Names depend on the evidence, so a stack is known by its direction, its layer numbers and its turn."""
    rows: defaultdict[tuple[str, frozenset[int]], defaultdict[str, list[Pass]]] = defaultdict(lambda: defaultdict(list))
    for found in (found for sample in cohort.samples for found in sample.passes):
        rows[found.direction, frozenset(layer.layer_id for layer in found.layers)][found.stack].append(found)
    stacks: dict[object, _Stack] = {}
    group_of = cohort.run.group_of
    for key, by_name in rows.items():
        for turn, passes in enumerate(by_name.values()):
            group = group_of[Counter(group_of[found].first for found in passes).most_common(1)[0][0]]
            stacks[key, turn] = _Stack(cohort, group, [found for found in passes if group_of[found] is group])
    return stacks


def _stack_change(base: _Stack, new: _Stack) -> StackChange:
    before, after = base.layers(), new.layers()
    common = defaultdict(list)
    for layer_id in filter(before.__contains__, after):
        kinds = base.group.kind_of[layer_id], new.group.kind_of[layer_id]
        if all(kind.typical.positions for kind in kinds):
            common[kinds[0].letter, kinds[1].letter].append(layer_id)
    changes = [
        change
        for layer_ids in common.values()
        for change in _kind_changes(
            base, new, {at: before[at] for at in layer_ids}, {at: after[at] for at in layer_ids}
        )
    ]
    changes.sort(key=lambda kind: (-abs(kind.in_all_layers_ns(kind.wall)), -len(kind.new.layers)))
    return StackChange(new.group, base.passes, new.passes, changes)


def _kind_changes(base: _Stack, new: _Stack, before: ByLayer, after: ByLayer) -> Iterator[KindChange]:
    apart = noise.layers_apart(before, after)
    rest = sorted(set(after).difference(*apart))
    for layer_ids in filter(None, [rest, *apart]):
        first, second = base.kind({at: before[at] for at in layer_ids}), new.kind({at: after[at] for at in layer_ids})
        changes = [_change(match, first.typical, second.typical) for match in align(first.typical, second.typical)]
        yield KindChange(first, second, changes, noise.layer_noise_ns(before, after, layer_ids), layer_ids is not rest)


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
