"""Which gaps between a kernel's occurrences hold the end of one pass and the start of another.

Between passes a gap holds all that an ordinary gap does, plus kernels that are rare nearby: the head, the
sampler, the embedding. A layer of another kind also brings rare kernels, but in place of ordinary ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise
from statistics import median

from layertrack.evidence.cadence.sequence import Region, Sequence

MOST_DRAFT_STEPS = 8
_OPENING_KERNELS = 256
_OUTER_KERNELS = 12
_MOST_KINDS = 16
_SLIGHT_NAMES = 6
_NEARBY_GAPS = 16
_RARE_SHARE = 0.4
_LONGEST_KIND_CYCLE = 8  # a hybrid stack repeats its kinds at least this often
Names = frozenset[str]


class Breaks:
    """Gaps with the same set of kernel names are of one kind, and each kind has a number."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._kind_of_text: dict[str, int] = {}
        self._kind_of_names: dict[Names, int] = {}
        self._kinds: list[Names] = []
        self._insertions: dict[tuple[int, ...], dict[int, Names]] = {}
        self._verdicts: dict[tuple[int, ...], Names] = {}

    def among(self, positions: list[int], region: Region) -> list[int]:
        """The gaps, by number, in which one pass ends and another begins."""
        text = self._sequence.text
        kinds = [self._kind(text[left + 1 : right]) for left, right in pairwise(positions)]
        if len(set(kinds)) < 2:
            return []
        if (key := tuple(kinds)) not in self._insertions:
            self._insertions[key] = self._rare_insertions(kinds)
        inserted = self._without_slight_ones(positions, kinds, self._insertions[key], region)
        inserted = self._without_richer_layers(kinds, inserted, region)
        breaks = self._without_layer_kinds_in_graphs(positions, inserted)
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

    def _without_slight_ones(
        self, positions: list[int], kinds: list[int], inserted: dict[int, Names], region: Region
    ) -> dict[int, Names]:
        """A few small kernels are a break if the region opens or closes with them, or if nothing else could be one."""
        if not inserted:
            return inserted
        sequence = self._sequence
        opening = set(sequence.text[max(region.start, positions[0] - _OPENING_KERNELS) : positions[0]])
        ends = opening | set(sequence.text[positions[-1] : min(region.end, positions[-1] + _OPENING_KERNELS)])
        outermost = {sequence.text[region.start], sequence.text[region.end - 1]}
        slight = {
            gap
            for gap, names in inserted.items()
            if 2 * len(names & ends) <= len(names)
            and names.isdisjoint(outermost)
            and self._is_slight(names, positions[gap], positions[gap + 1])
        }
        ends_differ = len(ends.difference(*(self._kinds[kind] for kind in set(kinds)))) > 2
        overruled = slight if ends_differ or len(slight) < len(inserted) else set()
        return {
            gap: names
            for gap, names in inserted.items()
            if gap not in overruled and (len(names) > 1 or names & opening or self._hands_over(names))
        }

    def _without_richer_layers(self, kinds: list[int], inserted: dict[int, Names], region: Region) -> dict[int, Names]:
        """Every few layers, one may add work of its own. Unlike a break, it lacks the region's opening and closing."""
        if not inserted:
            return inserted
        text = self._sequence.text[region.start : region.end]
        outermost, outer = {text[0], text[-1]}, {*text[:_OUTER_KERNELS], *text[-_OUTER_KERNELS:]}
        is_confirmed = any(outermost <= names for names in inserted.values())
        if not is_confirmed and any(text[-1] in self._kinds[kind] for kind in set(kinds)):
            return inserted  # the region may be cut, and then its ends say nothing

        def is_richer_layer(gap: int, names: Names) -> bool:
            sides = (range(gap + step, gap + step * (_LONGEST_KIND_CYCLE + 1), step) for step in (-1, 1))
            nearest = (next((inserted[at] for at in side if at in inserted), frozenset()) for side in sides)
            recurs = any(2 * len(names & other) > len(names) and other.isdisjoint(outermost) for other in nearest)
            return recurs and names.isdisjoint(outermost) and (is_confirmed or 2 * len(names & outer) < len(names))

        return {gap: names for gap, names in inserted.items() if not is_richer_layer(gap, names)}

    def _is_slight(self, names: Names, start: int, end: int) -> bool:
        sequence = self._sequence
        if len(names) > _SLIGHT_NAMES or self._hands_over(names):
            return False
        limit_ns = 1.5 * median(sequence.durations_ns[start:end])
        return all(sequence.durations_ns[at] <= limit_ns for at in range(start, end) if sequence.text[at] in names)

    def _hands_over(self, names: Names) -> bool:
        """A middle pipeline stage may have nothing between its passes but a send and a receive."""
        return not names.isdisjoint(self._sequence.hand_overs)

    def _frequent_breaks(self, positions: list[int], kinds: list[int], region: Region) -> Iterator[int]:
        """Draft steps can outnumber a shallow target's layers, and then heads are not rare.

        A gap that only adds to an ordinary one is a break all the same if what it adds is how the region
        or its graph opens, or if it passes from one graph to another where ordinary gaps stay inside one.
        """
        sequence = self._sequence
        adds_to = self._kinds_added_to(positions, kinds, region)
        if not adds_to:
            return
        outermost = {sequence.text[region.start], sequence.text[region.end - 1]}
        ordinary = (self._kinds[other] for within in adds_to.values() for other in within)
        opening = set(sequence.text[region.start : positions[0]]).difference(*ordinary)
        graphs = list(map(sequence.graph_at, positions))
        in_one_graph = {kind for kind, (a, b) in zip(kinds, pairwise(graphs), strict=True) if a and a == b}
        for kind, group in groupby(range(len(kinds)), key=kinds.__getitem__):
            if kind in adds_to and len(gaps := list(group)) <= MOST_DRAFT_STEPS:
                inside = graphs[gaps[0]] and graphs[gaps[0]] == graphs[gaps[0] + 1]
                lead = self._graph_opening(positions, gaps[0]) if inside else outermost
                additions = [self._kinds[kind] - self._kinds[other] for other in adds_to[kind]]
                # A capture may close anywhere. If it opens with a pass, every break must repeat some of that opening.
                must_reopen = not inside and sequence.text[region.start] not in self._kinds[kind] and len(opening) > 2
                reopens = any(added & lead and (added & opening or not must_reopen) for added in additions)
                if reopens and (inside or kind not in in_one_graph):
                    yield from gaps
                elif not in_one_graph.isdisjoint(adds_to[kind]):
                    yield from (gap for gap in gaps if graphs[gap] != graphs[gap + 1])

    def _kinds_added_to(self, positions: list[int], kinds: list[int], region: Region) -> dict[int, list[int]]:
        """For each kind of gap, the ordinary kinds of which it holds all the work and more."""
        text, counts = self._sequence.text, Counter(kinds)
        common = [kind for kind, _ in counts.most_common(_MOST_KINDS)]
        step_ends = frozenset(text[region.start]), frozenset(text[max(region.end - 2, region.start) : region.end])

        @cache
        def work_in(kind: int) -> Counter[str]:
            gaps = Counter(text[positions[at] : positions[at + 1]] for at, own in enumerate(kinds) if own == kind)
            return Counter(code for code in gaps.most_common(1)[0][0] if code not in self._sequence.plain)

        def only_adds(kind: int, other: int) -> bool:
            if not self._kinds[other] < self._kinds[kind] or len(added := self._kinds[kind] - self._kinds[other]) < 3:
                return False
            # A gap that comes once may have lost kernels. It is a yardstick only for what a step opens or closes with.
            is_a_yardstick = counts[other] > 1 or any(end <= added for end in step_ends)
            # Where one name serves every GEMM, experts add names to a dense layer's, but take GEMMs away.
            return is_a_yardstick and work_in(other) <= work_in(kind)

        return {kind: within for kind in counts if (within := [other for other in common if only_adds(kind, other)])}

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
        fewest = 1 if self._hands_over(rare) else 2
        if len(rare) < fewest:
            return frozenset()
        # A gap of a kernel or two is no yardstick, nor is one that lost kernels: prefer those that recur.
        others = [(other, count) for other, count in others if len(other) > 2 or 2 * count > len(nearby)]
        usual = [other for other, count in others if count > 1 and other != names]
        for other in usual or [other for other, _ in others]:
            added, replaced = len(rare - other), len(other - names)
            if added >= max(fewest, 4 * replaced) or (added >= replaced + 3 and not recurs):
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
        return added if before & after <= names else frozenset()

    def _without_layer_kinds_in_graphs(self, positions: list[int], inserted: dict[int, Names]) -> list[int]:
        """Work that recurs within one graph, and is not how the graph opens, is a layer's own."""
        sequence, breaks = self._sequence, []

        def graph_around(gap: int) -> object:
            graph = sequence.graph_at(positions[gap])
            return graph if graph == sequence.graph_at(positions[gap + 1]) else None

        for graph, group in groupby(inserted, key=graph_around):
            gaps = list(group)
            if graph and len(gaps) > 1:
                lead = self._graph_opening(positions, gaps[0])
                if not any(inserted[gap] & lead for gap in gaps):
                    continue
            breaks += gaps
        return breaks

    def _graph_opening(self, positions: list[int], gap: int) -> set[str]:
        """The kernels of the gap's graph that come before its first occurrence."""
        graph_at = self._sequence.graph_at
        graph = graph_at(positions[gap])
        while gap and graph_at(positions[gap - 1]) == graph:
            gap -= 1
        start = positions[gap]
        while start and graph_at(start - 1) == graph:
            start -= 1
        return set(self._sequence.text[start : positions[gap]])
