"""ROCm's profiler can give a replay's kernels their names in the wrong order, over several layers.

The kernels are all there, so the layers can be counted as if they were in order. Those guides then carry a doubt.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from layertrack.evidence.cadence.likeness import Text
from layertrack.trace.index import GpuEvent

_FEWEST_MARKS = 5
_MOST_PERIODS = 12  # of two layers each, so that two kinds may take turns


def in_order(text: Text) -> Text:
    """Where a repeat breaks off and goes on again, with the same kernels shuffled in between, they are put in order.

    The repeat must be seen before it breaks off, so the first layers are mended from the other end.
    """
    period = _period(text)
    for _ in range(2 * bool(period)):
        codes, kernels = _mended(text, period)
        text = replace(text, codes="".join(reversed(codes)), kernels=kernels[::-1])
    return text


def _mended(text: Text, period: int) -> tuple[list[str], list[GpuEvent]]:
    mended, kernels, in_step = list(text.codes), list(text.kernels), 0
    for at in range(period, len(mended)):
        if mended[at] != mended[at - period] and in_step >= period // 2:
            for own in range(at, at + _shuffled_length(text.codes, at, mended[at - period : at])):
                mended[own], kernels[own] = mended[own - period], kernels[own - period]
        in_step = in_step + 1 if mended[at] == mended[at - period] else 0
    return mended, kernels


def _period(text: Text) -> int:
    """The usual distance between a kernel and its next use but one, for a kernel whose count most others share."""
    counts = Counter(code for code in text.codes if code in text.alphabet.work)
    often = Counter(count for count in counts.values() if count >= _FEWEST_MARKS).most_common(1)
    mark = next((code for code, count in counts.items() if often and count == often[0][0]), None)
    positions = [at for at, code in enumerate(text.codes) if code == mark]
    distances = Counter(later - earlier for earlier, later in zip(positions, positions[2:], strict=False))
    return max(distances, key=distances.__getitem__, default=0)


def _shuffled_length(codes: str, start: int, last_period: list[str]) -> int:
    """Zero unless half a layer or more is out of place. Less is only the jitter of side streams."""
    period, balance, misplaced, found = len(last_period), Counter[str](), 0, 0
    expected = "".join(last_period) * (_MOST_PERIODS + 1)
    for length, (own, usual) in enumerate(
        zip(codes[start : start + _MOST_PERIODS * period], expected, strict=False), 1
    ):
        balance[own] += 1
        balance[usual] -= 1
        misplaced += own != usual
        if not any(balance.values()):
            if codes.startswith(expected[length : length + period // 2], start + length):
                return length if 4 * misplaced >= period else 0
            # No repeat goes on after the last layer. That layer alone may differ by design, so more must be misplaced.
            found = length if 2 * misplaced > period else found
    return found
