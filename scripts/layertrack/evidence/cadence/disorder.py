"""ROCm's profiler can give a replay's kernels their names in the wrong order, over a layer or two.

The kernels are all there, so the layers can be counted as if they were in order. The audit then doubts those guides.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from layertrack.evidence.cadence.likeness import Text

_MOST_PERIODS = 2  # of two layers each, so that two kinds may take turns


def in_order(text: Text) -> Text:
    """Where a repeat breaks off and goes on again, with the same kernels shuffled in between, they are put in order."""
    codes, period = text.codes, _period(text)
    mended, kernels, in_step, at = list(codes), list(text.kernels), 0, period
    while period and at < len(codes):
        if mended[at] == mended[at - period]:
            in_step += 1
        else:
            if in_step >= period // 2 and (length := _shuffled_length(codes, at, mended[at - period : at])):
                for own in range(at, at + length):
                    mended[own], kernels[own] = mended[own - period], kernels[own - period]
            in_step = 0
        at += 1
    return replace(text, codes="".join(mended), kernels=kernels)


def _period(text: Text) -> int:
    """The usual distance between a kernel and its next use but one, for a kernel whose count most others share."""
    counts = Counter(code for code in text.codes if code in text.alphabet.work)
    often = Counter(count for count in counts.values() if count > 2 * _MOST_PERIODS).most_common(1)
    mark = next((code for code, count in counts.items() if often and count == often[0][0]), None)
    positions = [at for at, code in enumerate(text.codes) if code == mark]
    distances = Counter(later - earlier for earlier, later in zip(positions, positions[2:], strict=False))
    return max(distances, key=distances.__getitem__, default=0)


def _shuffled_length(codes: str, start: int, last_period: list[str]) -> int:
    """Zero unless half a layer or more is out of place. Less is only the jitter of side streams."""
    period, balance, misplaced = len(last_period), Counter[str](), 0
    expected = "".join(last_period) * (_MOST_PERIODS + 1)
    for length, (own, usual) in enumerate(
        zip(codes[start : start + _MOST_PERIODS * period], expected, strict=False), 1
    ):
        balance[own] += 1
        balance[usual] -= 1
        misplaced += own != usual
        if not any(balance.values()) and codes.startswith(expected[length : length + period // 2], start + length):
            return length if 4 * misplaced >= period else 0
    return 0
