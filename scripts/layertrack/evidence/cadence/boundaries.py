"""Where, in each gap, one layer ends and the next begins.

What comes before the first mark shows how a layer opens, and what follows the last shows how one closes. Each of the
two ends claims the kernels of a gap that it also has, and the gap is cut where their claims meet.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from layertrack.evidence.cadence.likeness import Text
from layertrack.evidence.cadence.runs import Run, outside

_MOST_KINDS = 12  # of gaps, that are tried as the model for the rest
# Kernels beyond foreign ones are the outer layer's if there are two of them, and one more for every so many foreign
# names. A first layer may hold one-off work; a head and an embedding lead to the neighbouring pass.
_STRANGERS_FOR_A_KERNEL = 6
_STRANGERS_IN_THE_LAST_LAYER = 3  # it sets nothing up, but a compiler may rename a few of its kernels
_FIRST_STRANGER, _NEXT_STRANGER = 1.5, 0.25  # the same trade, in kernels, when an outer layer is traced
_MORE_THAN_A_NORM = 0.4  # of a layer's kernels, even where the norm is unfused
_EMBEDDING_NORM_REACH = 4  # kernels between the first layer and the norm that closes a post-norm model's embedding


class Boundaries(NamedTuple):
    edges: tuple[int, ...]  # each layer's first position, then the end
    uncertain_kernels: int


class _Claims(NamedTuple):
    """The positions of a gap that the tail has, and that the lead has."""

    closes: set[int]
    opens: set[int]
    sure: int  # how many of them lie before any foreign kernel


def place(text: Text, marks: Run) -> Boundaries:
    gaps = [text.codes[left + 1 : right] for left, right in pairwise(marks)]
    before, tail = outside(text.codes, marks)
    lead, kinds = before[::-1], [gap for gap, _ in Counter(gaps).most_common()]
    vocabulary, mark = set[str]().union(*kinds), text.codes[marks[0]]
    # What lies beyond the mark's next use, or beyond a sampler, is another pass's.
    for stop in ({mark} | text.alphabet.samplers) - vocabulary:
        lead, tail = lead.partition(stop)[0], tail.partition(stop)[0]
    claims = {gap: _claims(gap, tail, lead, vocabulary) for gap in kinds[:_MOST_KINDS]}
    model = max(
        claims, key=lambda gap: 7 * len(claims[gap].closes | claims[gap].opens) + claims[gap].sure - 4 * len(gap)
    )
    cut, uncertain = _meeting(text, model, claims[model], by_the_ends=True)
    start = marks[gaps.index(model)] + 1
    shown = (at for at in range(max(cut - uncertain, 0), cut) if model[at] in text.alphabet.work)
    shown_from = next((at for at in shown if at in claims[model].opens), cut)
    if first_norm_differs := _first_norm_differs(text, start, model, shown_from, lead):
        cut, uncertain = shown_from - 1, uncertain + 1
    cuts = {gap: _cut_like(text, gap, model[:cut], model[cut:]) for gap in kinds}
    opening, lacks = outer_part(lead, [gap[cuts[gap][0] :][::-1] for gap in claims])
    opens_with_a_norm = first_norm_differs or lead[opening : opening + 1] in text.alphabet.norms
    has_its_norm = lead[:opening][-1:] in {model[cut : cut + 1], *text.alphabet.norms}
    if opens_with_a_norm and lead[opening:] and cut < len(model) and not has_its_norm:
        opening += 1
    closing, also_lacks = outer_part(tail, [gap[: cuts[gap][0]] for gap in claims])
    inner = (at + 1 + cuts[gap][0] for at, gap in zip(marks, gaps, strict=False))
    uncertain = max(uncertain, lacks, also_lacks, *(doubt for _, doubt in cuts.values()))
    return Boundaries((marks[0] - opening, *inner, marks[-1] + 1 + closing), uncertain)


def _claims(gap: str, tail: str, lead: str, vocabulary: Collection[str]) -> _Claims:
    """An end is followed past foreign kernels only where that explains more of the gap."""
    sides = _strangers_passed(gap, tail, vocabulary), _strangers_passed(gap[::-1], lead, vocabulary)[::-1]
    sides[0][:] = (passed if passed <= _STRANGERS_IN_THE_LAST_LAYER else inf for passed in sides[0])
    closes, opens = ({at for at, passed in enumerate(side) if not passed} for side in sides)
    sure = len(closes | opens)
    for most in sorted({*sides[0], *sides[1]} - {0, inf}):
        for side, own in zip(sides, (closes, opens), strict=True):
            within = {at for at, passed in enumerate(side) if passed <= most}
            if len(within - closes - opens) >= 2 + most // _STRANGERS_FOR_A_KERNEL:
                own |= within
    return _Claims(closes, opens, sure)


def _strangers_passed(gap: str, outward: str, vocabulary: Collection[str]) -> list[float]:
    """For each kernel of the gap, on the way to its namesake. Order is ignored, since side streams change it."""
    waiting: defaultdict[str, list[int]] = defaultdict(list)
    for at in reversed(range(len(gap))):
        waiting[gap[at]].append(at)
    passed, strangers = [inf] * len(gap), set()
    for code in outward:
        if code not in vocabulary:
            strangers.add(code)
        elif waiting[code]:
            passed[waiting[code].pop()] = len(strangers)
    return passed


def _meeting(text: Text, gap: str, claims: _Claims, *, by_the_ends: bool = False) -> tuple[int, int]:
    """The cut, and how far from it others are as good.

    A norm opens the layer. Where both ends have it, it is the final norm too; where neither has it, the first layer's
    is another, and the one that counts is the nearest to what the lead does show.
    """
    scores = list(accumulate(((at in claims.closes) - (at in claims.opens) for at in range(len(gap))), initial=0))
    most, alphabet = max(scores), text.alphabet
    best = [at for at, score in enumerate(scores) if score == most]
    norms = [
        at
        for at in best
        if gap[at : at + 1] in alphabet.norms and not (at - 1 in best and gap[at - 1] in alphabet.norms)
    ]
    work = [at for at in best if gap[at : at + 1] not in alphabet.communication]
    # A first layer lacks its norm at most. Where much of a layer is at neither end, it is the last that lost it.
    at_neither_end = set(range(best[0], best[-1])) - claims.closes - claims.opens
    is_lost = by_the_ends and len(at_neither_end) > _MORE_THAN_A_NORM * len(gap)
    plain = best[-1] if is_lost else (work or best)[0]
    cut = next((at for at in norms if at in claims.opens), norms[-by_the_ends] if norms else plain)
    return cut, max(cut - best[0], best[-1] - cut)


def _first_norm_differs(text: Text, start: int, gap: str, cut: int, lead: str) -> bool:
    """The first layer has no residual to add, so the lead lacks the norm that opens every later layer."""
    norms = text.alphabet.norms
    beyond = lead[len(gap) - cut :][:_EMBEDDING_NORM_REACH]
    if not cut or not beyond or gap[cut : cut + 1] in norms or gap[cut - 1] in beyond:
        return False
    if not norms.isdisjoint(gap):
        return gap[cut - 1] in norms
    is_light = 2 * text.duration_ns(start + cut - 1) <= text.duration_ns(start + cut)
    return is_light and gap[cut - 1] not in text.alphabet.communication and beyond[0] not in gap


def _cut_like(text: Text, gap: str, closing: str, opening: str) -> tuple[int, int]:
    """Carry the model's cut over to a gap between layers of other kinds. A compiler gives norms many names."""
    gap, closing, opening = (part.translate(text.alphabet.as_one_norm) for part in (gap, closing, opening))
    if opening and gap.startswith(closing + opening[0]):
        return len(closing), 0
    return _meeting(text, gap, _claims(gap, closing, opening[::-1], {*closing, *opening}))


def outer_part(outward: str, usual_parts: list[str]) -> tuple[int, int]:
    """How many kernels beyond the outermost mark are the outer layer's, and how many of a usual layer's it lacks."""
    fits = []
    for part in usual_parts:
        counts = Counter(part)
        wanted, score, best, cost = counts.copy(), 0.0, (0.0, 0), _FIRST_STRANGER
        for length, code in enumerate(outward, 1):
            if wanted[code]:
                wanted[code] -= 1
                score, cost = score + 1, _FIRST_STRANGER
                best = max(best, (score, -length))
            elif code not in counts:
                score, cost = score - cost, _NEXT_STRANGER
            elif counts[code] == 1:  # any other may be one more turn of a loop
                score -= _NEXT_STRANGER
        found = Counter(outward[: -best[1]])
        fits.append((best[0] - (counts - found).total() / 2, -best[1], sum(code not in found for code in part)))
    return max(fits)[1:]
