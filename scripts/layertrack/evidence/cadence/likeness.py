"""The one measure of whether two stretches of kernels are the same kind of thing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from layertrack.evidence.chain import Alphabet
from layertrack.trace.index import GpuEvent

# Layers of different kinds still share their attention or their MLP. Halves of a layer share a GEMM at most.
ALIKE = 0.2
# They differ in a light kernel or two. In a small model every GEMM takes as long, and halves reach 0.7.
SAME_KIND = 0.9
LEAST_WORK = 3  # kernels; even an MLP alone has two matrix products and something between them
# One name may serve several matrices, which only their durations tell apart.
_SAME_DURATION, _JITTER_NS = 1.35, 1000
# Every kernel takes a few microseconds however little it does, so half of a light kernel's time counts for nothing.
_OVERHEAD_SHARE = 0.5
# Attention over a long context, or the experts, may dwarf all else. Such kernels weigh only as much as the next ones.
_DWARFING_KERNELS, _HEAVY = 4, 4


@dataclass(frozen=True, eq=False)
class Text:
    """One frame. Positions count from its start, so that equal frames are worked out once."""

    codes: str
    kernels: list[GpuEvent]
    alphabet: Alphabet
    is_backward: bool  # by autograd's word; otherwise a backward pass may follow the forward one unannounced
    _known: dict[tuple[str, str], float] = field(default_factory=dict)

    def likeness(self, first: range, second: range) -> float:
        """The share of their work, by time, that both have: from 0 to 1. A loop counts once, however long it is."""
        key = self.codes[first.start : first.stop], self.codes[second.start : second.stop]
        if key not in self._known:
            self._known[key] = self._compared(first, second, *key)
        return self._known[key]

    def duration_ns(self, position: int) -> int:
        return self.kernels[position].end_ns - self.kernels[position].start_ns

    def _compared(self, first: range, second: range, *texts: str) -> float:
        counts = [Counter(filter(self.alphabet.work.__contains__, text)) for text in texts]
        too_little = any(len(count) < 2 or count.total() < LEAST_WORK for count in counts)
        if too_little or (counts[0] & counts[1]).total() < 2:
            return 0
        if not self.is_backward and len({self.alphabet.gradients.isdisjoint(count) for count in counts}) > 1:
            return 0
        if counts[0] == counts[1]:
            return 1
        left, right = self._work(first), self._work(second)
        all_ns = sorted(ns for side in (left, right) for times in side.values() for ns in times)
        light_ns = all_ns[len(all_ns) // 4]
        most_ns = max(all_ns[-_DWARFING_KERNELS - 1 :][0], _HEAVY * light_ns)

        def weight(ns: int) -> float:
            return min(ns, most_ns) - _OVERHEAD_SHARE * min(ns, light_ns) + 1

        shared = sum(
            weight(ns)
            for one, other in ((left, right), (right, left))
            for code in one.keys() & other.keys()
            for ns in one[code]
            if _agrees(ns, other[code])
        )
        return shared / sum(map(weight, all_ns))

    def count_like(self, layer: range, positions: list[int]) -> int:
        """How many of these kernels are work that the layer has too."""
        work = self._work(layer)
        return sum(_agrees(self.duration_ns(at), work.get(self.codes[at], ())) for at in positions)

    def twice_apart(self, span: range) -> bool:
        """Whether some kernel comes in both halves, as the norms before attention and the MLP do."""
        first_at: dict[str, int] = {}
        return any(
            at - first > max(2, len(span) // 4) and _agrees(self.duration_ns(first), [self.duration_ns(at)])
            for at in span
            for first in [first_at.setdefault(self.codes[at], at)]
        )

    def _work(self, span: range) -> dict[str, list[int]]:
        """The distinct durations of each name."""
        found: dict[str, list[int]] = {}
        for at in span:
            if self.codes[at] in self.alphabet.work:
                times, ns = found.setdefault(self.codes[at], []), self.duration_ns(at)
                if not _agrees(ns, times):
                    times.append(ns)
        return found


def _agrees(ns: int, others_ns: Iterable[int]) -> bool:
    """Whether one of the others is the same duration, as far as timing can tell."""
    most_ns = _SAME_DURATION * ns + _JITTER_NS
    for other_ns in others_ns:  # noqa: SIM110 (any() takes three times as long, and this is the innermost loop)
        if other_ns <= most_ns and ns <= _SAME_DURATION * other_ns + _JITTER_NS:
            return True
    return False
