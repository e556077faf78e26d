"""Every run of every mark in a frame."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import add

from layertrack.evidence.cadence.likeness import ALIKE, Text
from layertrack.evidence.cadence.seams import Seams
from layertrack.evidence.chain import FEWEST_REPEATS

# Marks that keep step give the same layers. The second is for when the first also serves elsewhere by chance.
_MARKS_IN_STEP = 2
_REGULAR_SHARE = 0.15  # of a kernel's uses; one GEMM name serves up to seven matrices in a layer
_OUTER_WORK = 48  # kernels of a sampler or of input preparation that are worth looking at
# The characters read for one frame's marks: all marks of a small frame, and the commonest of a huge one.
_BUDGET, _BUDGET_PER_KERNEL = 10**6, 20


Run = tuple[int, ...]  # the position of each mark


def runs_in(text: Text, seams: Seams) -> Iterator[Run]:
    for mark in marks_in(text):
        start = text.codes.find(mark)
        inner = text.codes[start + len(mark) : text.codes.rfind(mark)].split(mark)
        positions = tuple(accumulate((len(gap) + len(mark) for gap in inner), initial=start))
        pairs = list(pairwise(inner))
        first_seen = dict(zip(reversed(pairs), reversed(range(len(pairs))), strict=True))
        alike = {
            pair: text.likeness(range(*positions[at : at + 2]), range(*positions[at + 1 : at + 3])) >= ALIKE
            for pair, at in first_seen.items()
        }
        for found in re.finditer(b"\1+", bytes(map(alike.__getitem__, pairs))):
            yield from between_seams(text, positions[found.start() : found.end() + 2], seams)


def between_seams(text: Text, marks: Run, seams: Seams) -> Iterator[Run]:
    gaps = [text.codes[left:right] for left, right in pairwise(marks)]
    for first, last in seams.passes_in(gaps, *outside(text.codes, marks)):
        if last - first + 1 >= FEWEST_REPEATS:
            yield marks[first : last + 1]


def outside(codes: str, marks: Run) -> tuple[str, str]:
    """What lies before the first mark and after the last: a layer, and the work that opens or closes a pass."""
    first, last = marks[0], marks[-1]
    reach = 2 * (last - first) // max(len(marks) - 1, 1) + _OUTER_WORK
    return codes[max(first - reach, 0) : first], codes[last + 1 : last + reach]


def marks_in(text: Text) -> list[str]:
    codes, work, found = text.codes, text.alphabet.work, _possible_marks(text.codes)
    firsts = {mark: codes.find(mark) for mark in found}
    chosen, budget = [], _BUDGET + _BUDGET_PER_KERNEL * len(codes)
    in_step: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for mark in sorted(firsts, key=lambda m: (len(m), -found[m], m[0] not in work, -text.duration_ns(firsts[m]))):
        first, last = firsts[mark], codes.rfind(mark)
        period = (last - first) / (found[mark] - 1)
        others = sum(abs(first - a) < period > abs(last - b) for a, b in in_step[found[mark]])
        if others < _MARKS_IN_STEP and (budget := budget - (last - first)) > 0:
            in_step[found[mark]].append((first, last))
            chosen.append(mark)
    return chosen


def _possible_marks(codes: str) -> dict[str, int]:
    """Kernels with a regular neighbour. The two are a mark of their own where each also comes without the other."""
    counts, found = Counter(codes), {}
    for pair, count in Counter(map(add, codes, codes[1:])).items():
        rarer = min(counts[pair[0]], counts[pair[1]])
        if count >= max(FEWEST_REPEATS, _REGULAR_SHARE * rarer):
            found.update({code: counts[code] for code in pair})
            if count < rarer and pair[0] != pair[1]:
                found[pair] = count
    return found
