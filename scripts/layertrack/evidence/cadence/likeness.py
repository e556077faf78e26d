"""Do the pieces between a kernel's occurrences resemble their neighbours, as layers do and halves of layers do not?"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise, takewhile
from operator import eq
from statistics import median
from typing import NamedTuple

from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.model import is_communication

_SAMPLES = 8
HEAVY = 2.5  # times as long as a light kernel
# Three in four linear layers give a share of a half; attention, cross-attention and MLP give a third.
_SHARE_OF_NEIGHBOURS = 0.4


class Timing(NamedTuple):
    shortest_ns: int
    median_ns: int
    longest_ns: int

    def agrees_with(self, other: Timing) -> bool:
        return max(self.shortest_ns, other.shortest_ns) <= 1.25 * min(self.longest_ns, other.longest_ns) + 500


class Piece:
    """A run of kernels that recurs. One name may stand for several shapes, which only durations tell apart."""

    def __init__(self, sequence: Sequence, text: str, starts: list[int]) -> None:
        self._sequence, self.text, self._starts = sequence, text, starts
        self.counts = Counter(text)

    @cached_property
    def in_order(self) -> list[Timing]:
        sequence = self._sequence
        starts = self._starts[:: -(-len(self._starts) // _SAMPLES)]
        timings = []
        for offset, code in enumerate(self.text):
            times = sorted(sequence.durations_ns[start + offset] for start in starts)
            if is_communication(sequence.names[code]):  # mostly waiting, which says nothing of the layer
                times = [0]
            timings.append(Timing(times[0], times[len(times) // 2], times[-1]))
        return timings

    @cached_property
    def timings(self) -> dict[str, list[Timing]]:
        timings = defaultdict(list)
        for code, timing in zip(self.text, self.in_order, strict=True):
            timings[code].append(timing)
        return timings

    def is_plain(self, code: str) -> bool:
        return code in self._sequence.plain

    @cached_property
    def work(self) -> Counter[str]:
        """The kernels that are not plain: matrix products, attention and the like."""
        return Counter({code: count for code, count in self.counts.items() if not self.is_plain(code)})

    @cached_property
    def heavy_work(self) -> set[str]:
        """Durations set a norm's kernels apart from the work even where names do not."""
        light_ns = light_kernel_ns([timing.median_ns for timing in self.in_order])
        return {code for code in self.work if any(t.median_ns >= HEAVY * light_ns > 0 for t in self.timings[code])}

    def time_ns(self, code: str) -> int:
        return self._times_ns.get(code, 0)

    @cached_property
    def _times_ns(self) -> dict[str, int]:
        return {code: sum(timing.median_ns for timing in timings) for code, timings in self.timings.items()}

    @cached_property
    def total_ns(self) -> int:
        return sum(map(self.time_ns, self.counts))

    def compared_with(self, other: Piece, codes: Iterable[str] = ()) -> tuple[list[int], list[int]]:
        """The durations of the kernels that `other` also has, and of the rest; both ascending."""
        shared_ns, own_ns = [], []
        for code in codes or self.timings:
            partners = list(other.timings.get(code, ()))
            for timing in self.timings[code]:
                partner = next((partner for partner in partners if timing.agrees_with(partner)), None)
                if partner:
                    partners.remove(partner)
                    shared_ns.append(timing.median_ns)
                else:
                    own_ns.append(timing.median_ns)
        return sorted(shared_ns), sorted(own_ns)

    def sub_block_marks(self) -> set[str]:
        """Kernels that come twice, alike and well apart, as the norms before attention and the MLP do."""
        marks = set()
        for code, count in self.counts.items():
            apart = self.text.rfind(code) - self.text.find(code)
            if count == 2 and 3 <= apart <= len(self.text) - 3 and Timing.agrees_with(*self.timings[code]):
                marks.add(code)
        return marks


def pieces_between(sequence: Sequence, positions: list[int]) -> list[Piece]:
    texts = [sequence.text[left:right] for left, right in pairwise(positions)]
    starts = defaultdict(list)
    for text, start in zip(texts, positions, strict=False):
        starts[text].append(start)
    pieces = {text: Piece(sequence, text, text_starts) for text, text_starts in starts.items()}
    return [pieces[text] for text in texts]


def neighbours_resemble(pieces: list[Piece]) -> bool:
    pairs = Counter(pairwise(pieces))
    sizes = {pair: count * (len(pair[0].text) + len(pair[1].text)) for pair, count in pairs.items()}
    alike = [pair for pair in pairs if _alike(*pair)]
    return (
        bool(alike)
        and sum(pairs[pair] for pair in alike) >= _SHARE_OF_NEIGHBOURS * pairs.total()
        and sum(sizes[pair] for pair in alike) >= _SHARE_OF_NEIGHBOURS * sum(sizes.values())
    )


def _alike(first: Piece, second: Piece) -> bool:
    # An eager norm is half a dozen kernels, which make any two parts of a layer look alike.
    if (first.work & second.work).total() < 2:
        return False
    if first.counts == second.counts:
        return len(first.counts) > 1
    if len(first.counts.keys() & second.counts.keys()) < 3:
        return False
    lighter, heavier = sorted((first, second), key=lambda piece: piece.total_ns)
    shared_ns, own_ns = lighter.compared_with(heavier, lighter.work)
    if len(shared_ns) < 2 or 6 * sum(shared_ns) < sum(own_ns):
        return False
    # Attention over a long context or the experts may dwarf all else, but not three kernels at once.
    if 5 * shared_ns[-1] < sorted(timing.median_ns for timing in heavier.in_order)[-3:][0]:
        return False
    return (
        _near_identical(lighter, heavier)
        or _share_a_sub_block(lighter, heavier)
        or _differ_in_one_place(lighter, heavier)
    )


def _differ_in_one_place(lighter: Piece, heavier: Piece) -> bool:
    """As when only the attention differs. The rest holds three matrix products, where a half of a layer has two."""
    opening = _common_start(lighter.text, heavier.text)
    closing = _common_start(lighter.text[opening:][::-1], heavier.text[opening:][::-1])
    pairs = [(lighter.in_order[at], heavier.in_order[at]) for at in range(-closing, opening)]
    shared_ns = [own.median_ns for own, theirs in pairs if own.median_ns and own.agrees_with(theirs)]
    return _matrix_products(shared_ns) >= 3 and sum(shared_ns) >= 0.4 * lighter.total_ns


def light_kernel_ns(durations_ns: list[int]) -> int:
    return sorted(durations_ns)[len(durations_ns) // 4] if durations_ns else 0


def _matrix_products(durations_ns: list[int]) -> int:
    light_ns = light_kernel_ns(durations_ns)
    return sum(time_ns >= 3 * light_ns > 0 for time_ns in durations_ns)


def _common_start(first: str, second: str) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _near_identical(lighter: Piece, heavier: Piece) -> bool:
    """As with sliding and full attention. The halves of a layer share only their light kernels."""
    shorter, longer = sorted((len(lighter.text), len(heavier.text)))
    shared = lighter.counts & heavier.counts
    if len(shared) < 4 or shared.total() < 0.8 * shorter or shared.total() < 0.6 * longer:
        return False
    for piece, other, least in ((lighter, heavier, 0.5), (heavier, lighter, 0.15)):
        shared_ns, own_ns = piece.compared_with(other)
        if not shared_ns or sum(shared_ns) < least * piece.total_ns:
            return False
        # One kernel, such as attention over a long context, may outweigh all the rest; but the rest must
        # then have matrix work of its own, and not be just the even, light kernels of a norm.
        has_heavy_work = shared_ns[-1] >= 4 * median(shared_ns) or 2 * shared_ns[-1] >= max(own_ns, default=0)
        if not has_heavy_work or sum(shared_ns) < 0.7 * (piece.total_ns - max(own_ns, default=0)):
            return False
    # A layer has more than two matrix products. A half has two, which one kernel may run at the same speed.
    return _matrix_products(shared_ns) not in (1, 2)


def _share_a_sub_block(lighter: Piece, heavier: Piece) -> bool:
    """As when dense and MoE layers take turns: each has two sub-blocks, and one of the two is the same."""
    once = [
        code
        for code, count in lighter.counts.items()
        if count == heavier.counts[code] == 1 and lighter.timings[code][0].agrees_with(heavier.timings[code][0])
    ]
    if not (once_ns := list(map(lighter.time_ns, once))):
        return False
    shared_ns, own_ns = lighter.compared_with(heavier)
    heaviest_ns = max(shared_ns + own_ns)
    # Halves share a norm and a sum. Two substantial kernels of the same name and length are matrix work.
    least_ns = max(2 * min(filter(None, once_ns), default=heaviest_ns), heaviest_ns / 10)
    substantial = sum(lighter.time_ns(code) >= least_ns and not lighter.is_plain(code) for code in once)
    busiest = max(lighter.counts, key=lighter.time_ns)
    one_name_for_all = min(lighter.counts[busiest], heavier.counts[busiest]) > 1  # then `once` holds no GEMM
    if len(once) >= 4 and substantial > 1 and not one_name_for_all:
        return True
    if not lighter.sub_block_marks() & heavier.sub_block_marks():
        return len(once_ns) >= 4 and max(once_ns) >= max(heaviest_ns, 3 * median(shared_ns))
    if len(once_ns) >= 3 and max(once_ns) * len(lighter.text) >= lighter.total_ns:
        return sum(once_ns) >= 0.15 * lighter.total_ns
    # Where one name serves every GEMM, the shared sub-block shows only in their durations.
    return len(shared_ns) >= 5 and 4 * shared_ns[-2] >= heaviest_ns and sum(shared_ns) >= 0.4 * lighter.total_ns
