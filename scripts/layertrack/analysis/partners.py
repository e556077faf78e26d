"""Find each group of passes its partner in the other run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from layertrack.analysis.figures import Group
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.trace.index import RowId

_SAME_PHASE = {"extend": "prefill"}  # SGLang's word and vLLM's
_MOST_TRIED = 24  # groups of a stack, the longest first, that may take a partner of another or no stated size
_LIKE_KERNELS = 0.5  # of two groups' kernel names


class Partners(NamedTuple):
    base: Group
    new: Group

    @property
    def same_phase(self) -> bool:
        return _phase(self.base) == _phase(self.new)

    @property
    def same_size(self) -> bool:
        """One engine may state the tokens, and another not."""
        first, second = self.base.size, self.new.size
        return first.batch == second.batch and (first.tokens == second.tokens or None in (first.tokens, second.tokens))

    @property
    def shared_kernels(self) -> float:
        first, second = ({name for kind in group.kinds for name in kind.typical.make_up.names} for group in self)
        return len(first & second) / len(first | second)


def partners(base: list[Group], new: list[Group]) -> list[Partners]:
    """In the order of the new run's groups."""
    pids = _partner_pids(base, new)
    stacks: defaultdict[object, tuple[list[Group], list[Group]]] = defaultdict(lambda: ([], []))
    for side, groups in enumerate((base, new)):
        for group in filter(can_be_compared, groups):
            first = group.first
            pid = first.pid if side else pids.get(first.pid)
            stacks[pid, first.direction, frozenset(layer.layer_id for layer in first.layers)][side].append(group)
    found = {pair.new.first: pair for sides in stacks.values() for pair in _within_stack(*sides)}
    return [found[group.first] for group in new if group.first in found]


def can_be_compared(group: Group) -> bool:
    return any(kind.typical.positions for kind in group.kinds)


def _phase(group: Group) -> str:
    return _SAME_PHASE.get(group.first.phase, group.first.phase)


def _partner_pids(base: list[Group], new: list[Group]) -> dict[RowId, RowId]:
    """A GPU goes with its namesake, and the rest in order."""
    own, other = ({group.first.pid for group in groups} for groups in (base, new))
    rest = zip(sorted(own - other, key=str), sorted(other - own, key=str), strict=False)
    return {pid: pid for pid in own & other} | dict(rest)


def _within_stack(base: list[Group], new: list[Group]) -> Iterator[Partners]:
    """The best pairs first. A doubtful one is taken only where its phase would otherwise go uncompared."""
    sized = {(_phase(group), group.size): group for group in reversed(base) if group.size.batch}
    candidates = [Partners(*groups) for groups in product(base[:_MOST_TRIED], new[:_MOST_TRIED])]
    candidates += [Partners(sized[key], group) for group in new if (key := (_phase(group), group.size)) in sized]
    possible = (pair for pair in candidates if pair.same_phase or UNKNOWN_PHASE in map(_phase, pair))
    taken_base, taken_new, compared = set(), set(), set()
    for pair in sorted(possible, key=_fitness, reverse=True):
        is_free = pair.base.first not in taken_base and pair.new.first not in taken_new
        is_sure = pair.same_phase and pair.same_size and (pair.new.size.batch or pair.shared_kernels >= _LIKE_KERNELS)
        subject = pair.new.first.stack, _phase(pair.new)
        if is_free and (is_sure or subject not in compared):
            taken_base.add(pair.base.first)
            taken_new.add(pair.new.first)
            compared.add(subject)
            yield pair


def _fitness(pair: Partners) -> tuple[float, ...]:
    base, new = pair
    return (
        pair.same_phase,
        pair.same_size,
        base.first.stack == new.first.stack,
        base.first.method == new.first.method,
        pair.shared_kernels >= _LIKE_KERNELS,
        min(len(base.passes), len(new.passes)),
        min(base.total_ns, new.total_ns),
    )
