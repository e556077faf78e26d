"""Align two typical layers in order: by name and grid, and where names differ by part and by what the kernel does.

before   norm   GEMM_64x32   rope   store_kv   attention
after    norm   GEMM_128x8   rope_and_store    attention   quantize
         same   replaced     2 became 1        same        added
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from layertrack.analysis.parts import UNKNOWN
from layertrack.analysis.typical import Typical
from layertrack.evidence.names import HEAVY, MIXING, Sign, role_of, signs_of
from layertrack.kernel_names import parse, words

Pair = tuple[int, int]
_MOST_CELLS = 60_000  # of the table that finds the best alignment; longer layers are first cut at equal runs
_SAME_NAME, _SAME_SIGN, _SHARED = 10.0, 3.0, 1.0  # a name outweighs two pairs by role
_FAMILIES = {Sign.NORM_STEP: Sign.NORM, Sign.REDUCTION: Sign.NONE}
_EMPTY_WORDS = frozenset(
    re.findall(
        r"\w+",
        "kernel fused fwd forward bwd backward triton poi red per cuda hip device gpu impl functor and with the "
        "float bfloat half int void vectorized elementwise custom block warp",
    )
)


class Match(NamedTuple):
    """Positions on each side that do the same work. Where both sides have any, the first two are the pair."""

    base: tuple[int, ...]
    new: tuple[int, ...]


class _Kernel(NamedTuple):
    name: str
    grid: str  # only where both layers launch this name with it: then it tells namesakes apart
    part: str
    sign: Sign
    operator: str
    own_ns: int


def align(before: Typical, after: Typical) -> list[Match]:
    """Every position is in exactly one match."""
    launched = [[(event.name, event.grid) for event in layer.model.events()] for layer in (before, after)]
    common = set(launched[0]) & set(launched[1])
    base, new = (
        [
            _Kernel(one.name, key[1] if key in common else "", one.part, one.sign, one.operator, one.own_ns)
            for one, key in zip(layer.positions, keys, strict=True)
        ]
        for layer, keys in zip((before, after), launched, strict=True)
    )
    pairs = list(_pairs(base, new))
    lone_base = set(range(len(base))) - {left for left, _ in pairs}
    lone_new = set(range(len(new))) - {right for _, right in pairs}
    matches = list(_moved(base, new, lone_base, lone_new))
    for left, right in pairs:
        fused = _absorbed(base, left, lone_base, new[right]) if base[left].name != new[right].name else ()
        split = _absorbed(new, right, lone_new, base[left]) if base[left].name != new[right].name and not fused else ()
        matches.append(Match((left, *fused), (right, *split)))
    matches += [Match((), (right,)) for right in lone_new]
    matches += [Match((left,), ()) for left in sorted(lone_base)]

    def place(match: Match) -> float:
        """What was removed comes just after the pair that it followed."""
        if match.new:
            return min(match.new)
        ahead = bisect_left(pairs, (match.base[0], 0))
        return pairs[ahead - 1][1] + 0.5 if ahead else -1

    return sorted(matches, key=place)


def _pairs(base: list[_Kernel], new: list[_Kernel]) -> Iterator[Pair]:
    names = [kernel[:2] for kernel in base], [kernel[:2] for kernel in new]
    if names[0] != names[1] and len(base) * len(new) <= _MOST_CELLS:
        yield from _best_pairs(base, new)
        return
    for tag, left, left_end, right, right_end in SequenceMatcher(None, *names).get_opcodes():
        if names[0][left:left_end] == names[1][right:right_end]:
            yield from zip(range(left, left_end), range(right, right_end), strict=True)
        elif tag == "replace" and (left_end - left) * (right_end - right) <= _MOST_CELLS:
            yield from ((left + a, right + b) for a, b in _best_pairs(base[left:left_end], new[right:right_end]))


def _best_pairs(base: list[_Kernel], new: list[_Kernel]) -> list[Pair]:
    """The pairs in order with the highest sum of likeness (Needleman-Wunsch, with gaps free)."""
    best = [[0.0] * (len(new) + 1)]
    for left in base:
        row = [0.0]
        for right, (diagonal, above) in zip(new, pairwise(best[-1]), strict=True):
            row.append(max(row[-1], above, diagonal + _likeness(left, right)))
        best.append(row)
    pairs, a, b = [], len(base), len(new)
    while a and b:
        if best[a][b] == best[a - 1][b]:
            a -= 1
        elif best[a][b] == best[a][b - 1]:
            b -= 1
        else:
            a, b = a - 1, b - 1
            pairs.append((a, b))
    return pairs[::-1]


def _likeness(first: _Kernel, second: _Kernel) -> float:
    """Zero for kernels that have nothing in common. Times only choose among otherwise equal candidates."""
    if first.name == second.name:
        score = (_SAME_NAME + _same_part(first, second)) * (first.grid == second.grid)
    else:
        score = _kinship(first, second)
    if not score:
        return 0
    return (
        score
        + _SHARED * (first.operator == second.operator)
        + (min(first.own_ns, second.own_ns) + 1) / (max(first.own_ns, second.own_ns) + 1)
    )


def _kinship(first: _Kernel, second: _Kernel) -> float:
    if not _same_part(first, second):
        return 0
    sign, other = _FAMILIES.get(first.sign, first.sign), _FAMILIES.get(second.sign, second.sign)
    shared = _SHARED * bool(_marks(first.name) & _marks(second.name))
    if sign is other and sign is not Sign.NONE:
        return _SAME_SIGN + shared
    # A shared word does not make a GEMM of a small kernel: moe_gemm and moe_sort.
    return (
        shared if "other" in map(role_of, (first.sign, second.sign)) and not _is_heavy(first) ^ _is_heavy(second) else 0
    )


def _is_heavy(position: _Kernel) -> bool:
    return position.sign in (*HEAVY, *MIXING)


def _same_part(first: _Kernel, second: _Kernel) -> bool:
    return first.part == second.part or UNKNOWN in (first.part, second.part)


@cache
def _marks(name: str) -> frozenset[object]:
    """What a name tells: its signs, its words, and itself without numbers."""
    subject = parse(name).subject
    signs = {_FAMILIES.get(sign, sign) for sign in signs_of(name)} - {Sign.NONE}
    telling = {word for word in words(subject) if len(word) > 2} - _EMPTY_WORDS
    return frozenset({*signs, *telling, re.sub(r"\d+", "", subject)})


def _moved(base: list[_Kernel], new: list[_Kernel], lone_base: set[int], lone_new: set[int]) -> Iterator[Match]:
    """Kernels on a side stream, or at a layer's edge, may come in another order."""
    for width in (2, 1):  # by name and grid, and then by name
        free: dict[object, list[int]] = {}
        for left in sorted(lone_base, reverse=True):
            free.setdefault(base[left][:width], []).append(left)
        for right in sorted(lone_new):
            if namesakes := free.get(new[right][:width]):
                lone_base.remove(left := namesakes.pop())
                lone_new.remove(right)
                yield Match((left,), (right,))


def _absorbed(side: list[_Kernel], paired: int, lone: set[int], whole: _Kernel) -> tuple[int, ...]:
    """The unpaired neighbours whose work the one kernel on the other side has taken on."""
    taken = []
    for step in (-1, 1):
        at = paired + step
        while at in lone:
            is_named = _same_part(side[at], whole) and side[at].sign in signs_of(whole.name)[1:]
            if is_named or _kinship(side[at], whole):
                taken.append(at)
            at += step
    lone.difference_update(taken)
    return tuple(sorted(taken))
