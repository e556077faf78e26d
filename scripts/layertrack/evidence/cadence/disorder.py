"""ROCm's profiler can give a replay's kernels their names in the wrong order, over several layers.

The kernels are all there, so the layers can be counted as if they were in order. Those guides then carry a doubt.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from operator import eq

from layertrack.evidence.cadence.likeness import Text

_FEWEST_MARKS = 5
_HEAD_KERNELS = 2  # a final norm and a head can make up for so many that a layer has lost


def in_order(text: Text) -> Text:
    """Where a repeat breaks off and goes on again, with the same kernels shuffled in between, they are put in order."""
    codes = text.codes
    if not (period := _period(codes, text.alphabet.work)):
        return text
    # A kernel that comes once may stand in for a usual one. One that recurs is a head's, or another kind of layer's.
    foreign = {code for code, count in Counter(codes).items() if count > 1}.difference(period)
    # Shuffled kernels can spell the period by chance, so it is followed from the first layers and from the last.
    last = len(codes) - 1
    mirrored = [last - at for at in reversed(_sources(codes[::-1], period[::-1], foreign))]
    texts = {"".join(map(codes.__getitem__, own)): own for own in (mirrored, _sources(codes, period, foreign))}
    best = max(texts, key=lambda own: (own.count(period), sum(map(eq, own, codes))))
    return replace(text, codes=best, kernels=[text.kernels[at] for at in texts[best]])


def _sources(codes: str, period: str, foreign: set[str]) -> list[int]:
    """For each position, that of a kernel which has the name that belongs there."""
    first, sources = codes.find(period), list(range(len(codes)))
    for at, phase in _shuffled(codes, period, foreign):
        sources[at] = first + phase
    last = first + len(period) - 1  # the layers before the first whole period are read from the other end
    for at, phase in _shuffled(codes[last::-1], period[::-1], foreign):
        sources[last - at] = last - phase
    return sources


def _period(codes: str, work: frozenset[str]) -> str:
    """The usual text of two layers, so that two kinds may take turns, by a kernel whose count most others share."""
    counts = Counter(filter(work.__contains__, codes))
    often = Counter(count for count in counts.values() if count >= _FEWEST_MARKS).most_common(1)
    mark = next((code for code, count in counts.items() if often and count == often[0][0]), None)
    positions = [at for at, code in enumerate(codes) if code == mark]
    texts = Counter(codes[earlier:later] for earlier, later in zip(positions, positions[2:], strict=False))
    return max(texts, key=texts.__getitem__, default="")


def _shuffled(codes: str, period: str, foreign: set[str]) -> Iterator[tuple[int, int]]:
    """Each position in a shuffled stretch, with the place in the period that it should have."""
    origin = codes.find(period)
    while origin >= 0:
        end = next((at for at in range(origin, len(codes)) if codes[at] in foreign), len(codes))
        following = codes.find(period, end)
        for stretch in _balanced_stretches(codes[origin:end], period, is_last=following < 0):
            yield from ((origin + at, at % len(period)) for at in stretch)
        origin = following


def _balanced_stretches(codes: str, period: str, *, is_last: bool) -> Iterator[range]:
    """Those that hold the very kernels that the repeat would, with half a layer or more out of place.

    Less is only the jitter of side streams. No repeat goes on after the last layer, and that layer may differ by
    design, so there more must be out of place.
    """
    size, twice = len(period), period * 2
    surplus, start, misplaced, most_astray, at_the_end = Counter[str](), 0, 0, 0, range(0)
    for at, (own, usual) in enumerate(zip(codes, cycle(period))):
        if own != usual:
            surplus.update({own: own in period, usual: -1})
            start, misplaced = start if misplaced else at, misplaced + 1
        if not misplaced:
            continue
        astray, phase = (+surplus).total(), (at + 1) % size
        most_astray = max(most_astray, astray)
        if not astray and codes.startswith(twice[phase : phase + size // 2], at + 1):
            yield range(start, at + 1) if 4 * misplaced >= size else range(0)
            surplus, misplaced, most_astray, at_the_end = Counter(), 0, 0, range(0)
        elif not astray and own != usual and own in period and most_astray > _HEAD_KERNELS and 2 * misplaced > size:
            # After lost kernels the repeat goes on in good order, only out of step.
            is_in_order = codes[start : at + 1] in period * (at // size + 2)
            at_the_end = range(0) if is_in_order else range(start, at + 1)
    yield at_the_end if is_last else range(0)
