"""Split one kernel's occurrences into stretches, at the gaps where one pass ends and another begins.

Between passes a gap holds all that an ordinary gap does, plus kernels that are rare nearby: the head, the
sampler, the embedding. A layer of another kind also brings rare kernels, but in place of ordinary ones.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from layertrack.evidence.cadence.sequence import Region, Sequence

FEWEST_LAYERS = 3
MOST_DRAFT_STEPS = 8
_OPENING_KERNELS = 256
_MOST_KINDS = 16
_NEARBY_GAPS = 16
_RARE_SHARE = 0.4
_LONGEST_KIND_CYCLE = 8  # a hybrid stack repeats its kinds at least this often
Names = frozenset[str]


@dataclass(eq=False)
class Stretch:
    positions: list[int]
    region: Region
    # The outer gaps reach from `start` to the first position, and from the last position to `end`.
    start: int
    end: int

    @property
    def follows_a_break(self) -> bool:
        return self.start > self.region.start

    @property
    def precedes_a_break(self) -> bool:
        return self.end < self.region.end


class Stretches:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._by_code: dict[str, list[Stretch]] = {}
        self._kind_of_text: dict[str, int] = {}
        self._kind_of_names: dict[Names, int] = {}
        self._kinds: list[Names] = []
        self._insertions: dict[tuple[int, ...], dict[int, Names]] = {}
        self._verdicts: dict[tuple[int, ...], Names] = {}

    def of(self, code: str) -> list[Stretch]:
        if code not in self._by_code:
            self._by_code[code] = list(self.split(self._sequence.positions[code]))
        return self._by_code[code]

    def containing(self, position: int) -> Stretch:
        stretches = self.of(self._sequence.text[position])
        return stretches[bisect_right(stretches, position, key=lambda stretch: stretch.positions[0]) - 1]

    def split(self, positions: list[int]) -> Iterator[Stretch]:
        first = 0
        while first < len(positions):
            region = self._sequence.region_at(positions[first])
            end = bisect_left(positions, region.end, first)
            own, first = positions[first:end], end
            edges = [0, *(gap + 1 for gap in self._breaks(own, region)), len(own)]
            for a, b in pairwise(edges):
                start = own[a - 1] + 1 if a else region.start
                yield from self._split_at_calls(
                    Stretch(own[a:b], region, start, own[b] if b < len(own) else region.end)
                )

    def _breaks(self, positions: list[int], region: Region) -> list[int]:
        text = self._sequence.text
        kinds = [self._kind(text[left + 1 : right]) for left, right in pairwise(positions)]
        if len(set(kinds)) < 2:
            return []
        if (key := tuple(kinds)) not in self._insertions:
            self._insertions[key] = self._rare_insertions(kinds)
        breaks = self._without_layer_kinds_in_graphs(positions, self._insertions[key])
        return sorted({*breaks, *self._frequent_breaks(positions, kinds, region)})

    def _rare_insertions(self, kinds: list[int]) -> dict[int, Names]:
        inserted = {}
        for at, kind in enumerate(kinds):
            nearby = kinds[max(at - _NEARBY_GAPS, 0) : at + _NEARBY_GAPS + 1]
            if nearby.count(kind) < _RARE_SHARE * len(nearby):
                cycle = kinds[max(at - _LONGEST_KIND_CYCLE, 0) : at + _LONGEST_KIND_CYCLE + 1]
                recurs = cycle.count(kind) > 1 or any(self._is_variant(kind, other) for other in {*cycle} - {kind})
                key = (kind, recurs, *sorted(nearby))
                if key not in self._verdicts:
                    self._verdicts[key] = self._inserted_names(kind, nearby, recurs)
                names = self._verdicts[key] or self._between_stacks(kinds[max(at - 2, 0) : at + 3])
                if names := names or self._before_a_lone_first_layer(kinds[at : at + 3], nearby):
                    inserted[at] = names
        return inserted

    def _frequent_breaks(self, positions: list[int], kinds: list[int], region: Region) -> Iterator[int]:
        """Draft steps can outnumber a shallow target's layers, and then heads are not rare.

        A gap that only adds to an ordinary one is a break all the same if what it adds is how the region
        opens, or if it passes from one graph to another where ordinary gaps stay inside one.
        """
        sequence = self._sequence
        counts = Counter(kinds)
        usual = [kind for kind, count in counts.most_common(_MOST_KINDS) if count > 1]
        adds_to = {
            kind: within
            for kind in counts
            if (
                within := [
                    k
                    for k in usual
                    if self._kinds[k] < self._kinds[kind] and len(self._kinds[kind] - self._kinds[k]) > 2
                ]
            )
        }
        if not adds_to:
            return
        opening = set(sequence.text[max(region.start, positions[0] - _OPENING_KERNELS) : positions[0]])
        graphs = list(map(sequence.graph_at, positions))
        in_one_graph = {kind for kind, (a, b) in zip(kinds, pairwise(graphs), strict=True) if a and a == b}
        for kind, group in groupby(range(len(kinds)), key=kinds.__getitem__):
            if kind in adds_to and len(gaps := list(group)) <= MOST_DRAFT_STEPS:
                reopens = any((self._kinds[kind] - self._kinds[other]) & opening for other in adds_to[kind])
                if reopens and kind not in in_one_graph:
                    yield from gaps
                elif not in_one_graph.isdisjoint(adds_to[kind]):
                    yield from (gap for gap in gaps if graphs[gap] != graphs[gap + 1])

    def _kind(self, gap: str) -> int:
        kind = self._kind_of_text.get(gap)
        if kind is None:
            names = frozenset(gap)
            kind = self._kind_of_text[gap] = self._kind_of_names.setdefault(names, len(self._kinds))
            if kind == len(self._kinds):
                self._kinds.append(names)
        return kind

    def _is_variant(self, kind: int, other: int) -> bool:
        """A compiler names a few kernels of the last layer differently."""
        names, theirs = self._kinds[kind], self._kinds[other]
        return max(len(names - theirs), len(theirs - names)) <= max(1, 0.15 * len(names))

    def _inserted_names(self, kind: int, nearby: list[int], recurs: bool) -> Names:
        """Empty unless the gap is a break."""
        names = self._kinds[kind]
        others = [(self._kinds[other], count) for other, count in Counter(nearby).items()]
        limit = _RARE_SHARE * len(nearby)
        rare = frozenset(name for name in names if sum(count for other, count in others if name in other) < limit)
        if len(rare) < 2:
            return frozenset()
        # A gap of a kernel or two is no yardstick, nor is one that lost kernels: prefer those that recur.
        others = [(other, count) for other, count in others if len(other) > 2 or 2 * count > len(nearby)]
        usual = [other for other, count in others if count > 1 and other != names]
        for other in usual or [other for other, _ in others]:
            added, replaced = len(rare - other), len(other - names)
            if added >= max(2, 4 * replaced) or (added >= replaced + 3 and not recurs):
                return rare - other
        return frozenset()

    def _before_a_lone_first_layer(self, three: list[int], nearby: list[int]) -> Names:
        """A dense draft's last gap adds a head to the gap of the target's one dense layer, which follows it."""
        if len(three) < 3 or nearby.count(three[1]) > 1 or 2 * nearby.count(three[2]) < len(nearby):
            return frozenset()
        names, first, usual = (self._kinds[kind] for kind in three)
        added = names - first - usual
        return added if first < names and not first <= usual and len(added) > 2 else frozenset()

    def _between_stacks(self, five: list[int]) -> Names:
        """Where one tower gives way to another, the gap has all that they share and kernels that neither has."""
        if len(five) < 5 or not five[0] == five[1] != five[3] == five[4]:
            return frozenset()
        before, names, after = (self._kinds[kind] for kind in five[1:4])
        added = names - before - after
        return added if len(added) > 2 and before & after <= names else frozenset()

    def _without_layer_kinds_in_graphs(self, positions: list[int], inserted: dict[int, Names]) -> list[int]:
        """Work that recurs within one graph, and is not how the graph opens, is a layer's own."""
        sequence, breaks = self._sequence, []

        def graph_around(gap: int) -> object:
            graph = sequence.graph_at(positions[gap])
            return graph if graph == sequence.graph_at(positions[gap + 1]) else None

        for graph, group in groupby(inserted, key=graph_around):
            gaps = list(group)
            if graph and len(gaps) > 1:
                first = gaps[0]
                while first and sequence.graph_at(positions[first - 1]) == graph:
                    first -= 1
                opening = positions[first]
                while opening and sequence.graph_at(opening - 1) == graph:
                    opening -= 1
                lead = set(sequence.text[opening : positions[first]])
                if not any(inserted[gap] & lead for gap in gaps):
                    continue
            breaks += gaps
        return breaks

    def _split_at_calls(self, stretch: Stretch) -> list[Stretch]:
        """Equal graph replays or model calls, back to back, are passes although nothing lies between them."""
        positions = stretch.positions
        call_at: Callable[[int], object]
        for call_at in (self._sequence.graph_at, self._sequence.model_call_at):
            if len(positions) < 2 * FEWEST_LAYERS or call_at(positions[0]) in (None, call_at(positions[-1])):
                continue
            calls = {call: list(group) for call, group in groupby(positions, key=call_at)}
            sizes = {(len(own), self._sequence.graph_sizes.get(call)) for call, own in calls.items()}
            groups = list(calls.values())
            if (
                None not in calls
                and len(sizes) == 1
                and FEWEST_LAYERS <= len(groups[0]) == len(positions) / len(groups)
            ):
                starts = [
                    next(at for at in range(earlier[-1], later[0] + 1) if call_at(at) == call_at(later[0]))
                    for earlier, later in pairwise(groups)
                ]
                spans = pairwise([stretch.start, *starts, stretch.end])
                return [Stretch(own, stretch.region, *span) for own, span in zip(groups, spans, strict=True)]
        return [stretch]
