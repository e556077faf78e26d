"""ROCm's profiler can give a replay's kernels their names in the wrong order, over several layers.

The kernels are all there, so the layers can be counted as if they were in order. Those guides then carry a doubt.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from layertrack.evidence.cadence.likeness import Text

_FEWEST_MARKS = 5


def in_order(text: Text) -> Text:
    """Where a repeat breaks off and goes on again, with the same kernels shuffled in between, they are put in order."""
    counts = Counter(text.codes)
    places = [at for at, code in enumerate(text.codes) if counts[code] > 1]  # a one-off kernel stays where it is
    codes = "".join(map(text.codes.__getitem__, places))
    if not (period := _period(codes, text.alphabet.work)):
        return text
    first, sources = codes.find(period), list(range(len(text.codes)))
    for at, phase in _shuffled(codes, period):
        sources[places[at]] = places[first + phase]
    last = first + len(period) - 1  # the layers before the first whole period are read from the other end
    for at, phase in _shuffled(codes[last::-1], period[::-1]):
        sources[places[last - at]] = places[last - phase]
    return replace(text, codes="".join(text.codes[at] for at in sources), kernels=[text.kernels[at] for at in sources])


def _period(codes: str, work: frozenset[str]) -> str:
    """The usual text of two layers, so that two kinds may take turns, by a kernel whose count most others share."""
    counts = Counter(filter(work.__contains__, codes))
    often = Counter(count for count in counts.values() if count >= _FEWEST_MARKS).most_common(1)
    mark = next((code for code, count in counts.items() if often and count == often[0][0]), None)
    positions = [at for at, code in enumerate(codes) if code == mark]
    texts = Counter(codes[earlier:later] for earlier, later in zip(positions, positions[2:], strict=False))
    return max(texts, key=texts.__getitem__, default="")


def _shuffled(codes: str, period: str) -> Iterator[tuple[int, int]]:
    """Each position in a shuffled stretch, with the place in the period that it should have."""
    origin = codes.find(period)
    while origin >= 0:
        # A kernel of another kind of layer ends the stretch in which kernels can be counted off.
        end = next((at for at in range(origin, len(codes)) if codes[at] not in period), len(codes))
        following = codes.find(period, end)
        for stretch in _balanced_stretches(codes[origin:end], period, is_last=following < 0):
            yield from ((origin + at, at % len(period)) for at in stretch)
        origin = following


def _balanced_stretches(codes: str, period: str, *, is_last: bool) -> Iterator[range]:
    """Those that hold the very kernels that the repeat would, with half a layer or more out of place.

    Less is only the jitter of side streams. The last layer may differ by design, so more of it must be misplaced.
    """
    size, twice = len(period), period * 2
    balance, start, misplaced, at_the_end = Counter[str](), 0, 0, range(0)
    for at, (own, usual) in enumerate(zip(codes, cycle(period))):
        if own != usual:
            balance.update({own: 1, usual: -1})
            start, misplaced = start if misplaced else at, misplaced + 1
        if not misplaced or any(balance.values()):
            continue
        phase = (at + 1) % size
        if codes.startswith(twice[phase : phase + size // 2], at + 1):
            yield range(start, at + 1) if 4 * misplaced >= size else range(0)
            misplaced, at_the_end = 0, range(0)
        elif is_last and 2 * misplaced > size:
            at_the_end = range(start, at + 1)
    yield at_the_end
