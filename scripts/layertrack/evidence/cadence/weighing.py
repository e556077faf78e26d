"""Of the runs that cover the same kernels, which one counts the layers?

The one with the most layers, all alike: a rival with fewer counts one kind only, or pairs, or periods of a hybrid
stack. Where one run lies inside a single layer of another, it is either a loop in a layer or the stack in a pass.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from heapq import heappop, heappush
from itertools import count, pairwise
from operator import and_

from layertrack.evidence.cadence.boundaries import place
from layertrack.evidence.cadence.likeness import ALIKE, LEAST_WORK, SAME_KIND, Text
from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.cadence.runs import Run, between_seams, runs_in
from layertrack.evidence.cadence.seams import Seams

_TWINS_SHARE = 0.25  # of neighbours that are of one kind; a hybrid stack of two to one has a third
_SPARE_MARKS = 2  # one in the embedding and one in the head
_ONE_STACK = 0.1  # likeness of the layers on either side of one; two towers may share a mark, but nothing more
_MOST_EXAMPLES = 6  # kinds of layer
_NEARLY_THE_SAME = 0.8  # likeness of layers that differ in one kernel, such as their attention
_GOOD_PART = 0.2  # of a layer's work kernels; a first layer may lack one or two and be whole
_FILLS_A_PASS = 0.75  # of its kernels, for a stack


def readings_in(text: Text, *, has_hard_ends: bool) -> list[Reading]:
    return _Weighing(text, Seams(text.alphabet, has_hard_ends=has_hard_ends)).readings()


class _Weighing:
    def __init__(self, text: Text, seams: Seams) -> None:
        self._text, self._seams, self._turn = text, seams, count()
        self._waiting: list[tuple[int, bool, int, Run]] = []
        self._kept: list[Reading] = []  # in order, and apart from each other
        self._rivals: dict[tuple[int, int], Reading] = {}

    def readings(self) -> list[Reading]:
        self._queue(runs_in(self._text, self._seams))
        while self._waiting:
            self._weigh(heappop(self._waiting)[-1])
        return sorted([*self._kept, *self._rivals.values()], key=lambda reading: reading.edges[0])

    def _queue(self, runs: Iterable[Run]) -> None:
        """The longest goes first, then that of a heavy kernel, which an embedding or a head seldom uses."""
        for run in runs:
            is_light = self._text.codes[run[0]] not in self._text.alphabet.work
            heappush(self._waiting, (-len(run), is_light, next(self._turn), run))

    def _weigh(self, run: Run) -> None:
        first = bisect_right(self._kept, run[0], key=lambda other: other.edges[-1])
        end = bisect_right(self._kept, run[-1], key=lambda other: other.edges[0])
        others = self._kept[first:end]
        shared_end = _shared_end(run, others[0]) if len(others) == 1 else None
        is_close = len(others) == 1 and (shared_end is not None or _is_a_close_rival(run, others[0]))
        if not is_close and not all(
            _is_within_a_layer(o.marks, run) or _is_within_a_layer(run, o.marks) for o in others
        ):
            return
        reading = Reading(self._text, run, *place(self._text, run))
        if shorter := _without_a_false_outer_layer(reading):
            self._queue(between_seams(self._text, shorter, self._seams))
        elif not _counts_layers(reading):
            return
        elif shared_end is not None:
            # Both claim one layer. It goes to the reading in which it is more like its neighbour.
            if reading.likenesses(1)[-1 - shared_end] > others[0].likenesses(1)[shared_end]:
                self._kept[first:end] = [reading]
                self._queue(between_seams(self._text, _without_mark(others[0].marks, shared_end), self._seams))
        elif (verdicts := {_prevails(reading, other) for other in others}) <= {True}:
            self._kept[first:end] = [reading]
        elif False not in verdicts:
            self._rivals.setdefault((reading.depth, reading.edges[0]), replace(reading, has_a_rival=True))


def _shared_end(run: Run, other: Reading) -> int | None:
    """0 if the run's last layer is the first of `other`, and -1 if its first is the last of `other`."""
    if run[-2] < other.edges[0] <= run[-1] < other.edges[1]:
        return 0
    return -1 if other.edges[-2] <= run[0] < other.edges[-1] <= run[1] else None


def _without_mark(marks: Run, end: int) -> Run:
    return marks[:-1] if end else marks[1:]


def _without_a_false_outer_layer(reading: Reading) -> Run | None:
    """The embedding or the head may use the mark too, and the capture may cut a layer."""
    alike, known = reading.likenesses(1), set[str]().union(*set(reading.layers[1:-1]))
    for at in (0, -1):
        # Work that one outer layer lacks and the other has twice: every layer is off by one.
        surpluses = zip(reading.surplus_in(at), reading.surplus_in(-1 - at), strict=True)
        if sum(own < 0 < other for own, other in surpluses) > 1:
            return _without_mark(reading.marks, at)
        if alike[at] < ALIKE or sum(code not in known for code in reading.layers[at]) > len(reading.usual):
            return _without_mark(reading.marks, at)
    return None


def _is_within_a_layer(inner: tuple[int, ...], outer: tuple[int, ...]) -> bool:
    return bisect_right(outer, inner[0]) == bisect_left(outer, inner[-1])


def _counts_layers(reading: Reading) -> bool:
    """False if it joins two stacks, or counts parts of layers that resemble each other."""
    alike = reading.likenesses(1)
    if min(alike) < ALIKE or min(reading.likenesses(2)) < _ONE_STACK or _has_a_layer_in_two_parts(reading, alike):
        return False
    norms = list(map(reading.text.alphabet.count_norms, set(reading.layers[1:-1])))
    if sum(score >= SAME_KIND for score in alike) >= _TWINS_SHARE * len(alike):
        return bool(min(norms)) == bool(max(norms))
    # Two kinds take turns: dense and MoE layers, or attention and MLP. A layer has a norm before each of its halves.
    mixes = {not reading.text.alphabet.mixers.isdisjoint(layer) for layer in reading.layers}
    if len(mixes) > 1 and max(min(alike), _share_of_common_work(reading)) < _NEARLY_THE_SAME:
        return False
    if not max(norms):
        return all(map(reading.text.twice_apart, reading.spans[1:-1]))
    return min(norms) > 1 or (mixes == {True} and min(norms) == max(norms))


def _share_of_common_work(reading: Reading) -> float:
    """By count. Attention over a window and over the whole context may take very different times."""
    works = [Counter(filter(reading.text.alphabet.work.__contains__, layer)) for layer in set(reading.layers)]
    return reduce(and_, works).total() / max(work.total() for work in works)


def _has_a_layer_in_two_parts(reading: Reading, alike: list[float]) -> bool:
    """Two unlike neighbours together hold one common layer's work or norms, and each lacks a good part of it.

    The mark then comes twice in some layers, as a rotary embedding does where an indexer has its own.
    """
    alphabet = reading.text.alphabet
    common = [layer for layer, uses in Counter(reading.layers).most_common(_MOST_EXAMPLES) if uses > 1]
    wholes = [Counter(filter(alphabet.work.__contains__, layer)) for layer in common]
    for pair in {pair for pair, score in zip(pairwise(reading.layers), alike, strict=True) if score < SAME_KIND}:
        norms, (first, second) = list(map(alphabet.count_norms, pair)), map(Counter, pair)
        if all(norms) and sum(norms) == alphabet.count_norms(reading.usual):
            return True
        for whole in (whole for whole in wholes if whole <= first + second):
            if min((whole - first).total(), (whole - second).total()) >= max(2, _GOOD_PART * whole.total()):
                return True
    return False


def _prevails(reading: Reading, other: Reading) -> bool | None:
    if _is_within_a_layer(other.marks, reading.marks):
        return _is_a_loop(other, reading)
    if not _is_within_a_layer(reading.marks, other.marks):
        return _explains_more(reading, other)
    verdict = _is_a_loop(reading, other)
    return None if verdict is None else not verdict


def _is_a_close_rival(run: Run, other: Reading) -> bool:
    """It has as many marks, or nearly, and they do not simply fall one into each layer of `other`."""
    if len(run) == other.depth:
        is_in_step = other.edges[0] <= run[0] < other.edges[1] and run[-1] < other.edges[-1]
        return not is_in_step or other.is_vague
    return other.depth - len(run) <= _SPARE_MARKS


def _explains_more(reading: Reading, other: Reading) -> bool:
    """Both count the same layers, but one of them also counts a mark that the embedding or the head uses."""
    between_marks = sum(reading.marks[0] <= mark < reading.marks[-1] for mark in other.marks)
    in_layers = sum(reading.edges[0] <= mark < reading.edges[-1] - 1 for mark in other.marks)
    if max(between_marks + 1, in_layers) > reading.depth:  # the spare mark is a layer's, and this one skips it
        return False
    has_a_work_mark, in_step = _support(other)
    if reading.depth == other.depth and _support(reading) < (has_a_work_mark, in_step):
        return False
    (start, *_, end), (other_start, *_, other_end) = reading.edges, other.edges
    usual = reading.spans[reading.layers.index(reading.usual)]
    gained, given_up = (
        reading.text.count_like(usual, [*range(a, b), *range(c, d)])
        for a, b, c, d in ((start, other_start, other_end, end), (other_start, start, end, other_end))
    )
    if other.depth > reading.depth and has_a_work_mark and in_step > 1 and given_up - gained >= LEAST_WORK:
        return False  # it lacks a real layer, however vague that layer's boundary is
    doubt = reading.is_vague * reading.uncertain_kernels - other.is_vague * other.uncertain_kernels
    return given_up - gained + doubt / 2 < LEAST_WORK * (other.depth > reading.depth)


def _support(reading: Reading) -> tuple[bool, int]:
    """Whether its mark is work, and how much other work is in step with it from the first layer to the last."""
    text, surpluses = reading.text, zip(reading.surplus_in(0), reading.surplus_in(-1), strict=True)
    return text.codes[reading.marks[0]] in text.alphabet.work, sum(pair == (0, 0) for pair in surpluses)


def _is_a_loop(inner: Reading, outer: Reading) -> bool | None:
    """The other way to read them is that `inner` is the stack, and each layer of `outer` a whole pass."""
    if not outer.text.alphabet.samplers.isdisjoint(outer.usual) or len(inner.signs) > 1:
        return False
    if inner.signs < outer.signs:
        return True
    share = (inner.edges[-1] - inner.edges[0]) / len(outer.usual)
    # Passes follow one another with nothing of their own before or after; a stack has an embedding and a head.
    if any(map(outer.vocabulary.issuperset, outer.beside)):
        return share < _FILLS_A_PASS / 2
    return True if share < _FILLS_A_PASS else False if inner.signs else None
