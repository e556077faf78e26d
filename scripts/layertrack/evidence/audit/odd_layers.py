"""An odd layer may be a kind of its own. It is in doubt if lost or misplaced records explain it."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from itertools import pairwise, permutations
from operator import attrgetter
from typing import NamedTuple

from layertrack.evidence.audit.holes import CONTEXT, Absence, Chain, absences, name_of
from layertrack.evidence.audit.make_up import Odd, Sample
from layertrack.evidence.model import Layer
from layertrack.trace.calls import REPLAY, call_kind
from layertrack.trace.index import Gpu, GpuEvent

_LOST = "it lacks kernels that layers like it have, and their records seem to be lost"
_MISPLACED = "one layer has kernels that another lacks, so the profiler seems to have recorded them out of order"
_DOUBLE = "it holds two layers' worth of kernels"
_AFTER_DOUBLE = "an earlier guide of its pass holds two layers' worth of kernels"
_LARGEST_ALIGNED = 1000  # events in a layer; aligning takes quadratic time
_BOUNDARY_KERNELS = 2  # an inferred boundary may be this far off
_FOREIGN_SHARE = 1 / 3  # a layer with more kernels that the usual one lacks is of another kind
_start_of = attrgetter("start_ns")


class _Move(NamedTuple):
    """Kernels that one odd layer lacks, and another has over."""

    giver: Odd
    taker: Odd
    names: Counter[str]

    @property
    def is_adjacent(self) -> bool:
        return abs(self.giver.own.at - self.taker.own.at) == 1

    def doubt_both(self) -> None:
        self.giver.own.layer.question(_MISPLACED)
        self.taker.own.layer.question(_MISPLACED)


def doubt_odd_layers(odd: list[Odd], gpu: Gpu) -> None:
    """`odd` are of one pass."""
    loops = {each.own for each in odd if _only_loops_differently(each)}
    moves = [
        _Move(giver, taker, names)
        for giver, taker in permutations(odd, 2)
        if taker.is_unique
        and (giver.is_unique or abs(giver.own.at - taker.own.at) == 1)
        and not giver.own.is_cut_short
        and (names := giver.missing & taker.extra)
        and not loops >= {giver.own, taker.own}
    ]
    for move in filter(_is_misplaced, moves):
        move.doubt_both()
    for each in odd:
        crossed = sum((move.names for move in moves if move.giver is each and move.is_adjacent), Counter[str]())
        if _is_double(each):
            each.own.layer.question(_DOUBLE)
            for later in each.own.found.layers[each.own.at + 1 :] if each.own.found.method != "scopes" else ():
                later.question(_AFTER_DOUBLE)
        elif _is_lost(each, each.missing - crossed, gpu):
            each.own.layer.question(_LOST)
    # Beside a layer that is in doubt anyway, the smallest move is part of the same fault.
    for move in moves:
        is_whole = move.names in (move.taker.extra, move.giver.missing)
        is_traced = move.is_adjacent or (is_whole and not move.giver.own.is_edge)  # an edge lacks some by design
        if is_traced and (move.giver.own.layer.doubt or move.taker.own.layer.doubt):
            move.doubt_both()


def _is_double(odd: Odd) -> bool:
    """A loop inside a layer repeats only some of its kernels."""
    usual = Counter(map(name_of, odd.usual.layer.work))
    is_known = not odd.missing and len(usual) > _BOUNDARY_KERNELS
    return is_known and (usual & odd.extra).total() >= max(0.8 * usual.total(), usual.total() - _BOUNDARY_KERNELS)


def _is_lost(odd: Odd, missing: Counter[str], gpu: Gpu) -> bool:
    own, usual = odd.own, odd.usual
    missing = missing - _beside_the_replay(usual)
    is_alike = odd.extra.total() <= max(_FOREIGN_SHARE * len(own.layer.work), 1)
    if not missing or not is_alike or len(usual.layer.work) > _LARGEST_ALIGNED:
        return False
    # A graph runs the same kernels in every replay.
    if usual.found is not own.found and not odd.extra and _is_replayed(own.layer) and _is_replayed(usual.layer):
        return True
    if not own.is_cut_short and _stops_short(odd, gpu):
        return True
    for absence in absences(_chain(usual, gpu), _chain(own, gpu), missing):
        if not _may_be_by_design(absence, own) and (
            absence.leaves_a_hole() or (odd.is_unique and not own.is_edge and not odd.extra and absence.ran_alongside())
        ):
            return True
    return False


def _stops_short(odd: Odd, gpu: Gpu) -> bool:
    """Whether the kernels that the last layer lacks are the very next to run."""
    count, own = odd.missing.total(), odd.own
    if own.at < len(own.found.layers) - 1 or count <= max(_BOUNDARY_KERNELS, own.found.uncertain_kernels):
        return False
    first = bisect_left(gpu.work, max(map(_start_of, own.layer.work)) + 1, key=_start_of)
    return Counter(map(name_of, gpu.work[first : first + count])) == odd.missing


def _chain(sample: Sample, gpu: Gpu) -> Chain:
    layers, everything = sample.found.layers, gpu.work
    work = sorted(sample.layer.work, key=_start_of)
    first, end = (bisect_left(everything, ns, key=_start_of) for ns in (work[0].start_ns, work[-1].start_ns + 1))
    before = layers[sample.at - 1].work if sample.at else everything[max(first - CONTEXT, 0) : first]
    after = layers[sample.at + 1].work if sample.at + 1 < len(layers) else everything[end : end + CONTEXT]
    return Chain(sorted(before, key=_start_of)[-CONTEXT:], work, sorted(after, key=_start_of)[:CONTEXT])


def _only_loops_differently(odd: Odd) -> bool:
    """More or fewer turns of a loop bring no new kernel, and no new succession but the one that closes the loop."""
    own, usual = (list(map(name_of, sample.layer.work)) for sample in (odd.own, odd.usual))
    return set(own) == set(usual) and len(set(pairwise(own)) ^ set(pairwise(usual))) < 2


def _is_misplaced(move: _Move) -> bool:
    """A few kernels may cross a boundary that is inferred, and on two streams they may do so both ways."""
    giver, taker, names = move
    found, has_edge = giver.own.found, giver.own.is_edge or taker.own.is_edge  # a first or last layer differs anyway
    is_many = names.total() > max(_BOUNDARY_KERNELS, found.uncertain_kernels)
    if not move.is_adjacent:
        return not has_edge and (is_many or names == giver.missing == taker.extra)
    if is_many or len({event.stream for odd in (giver, taker) for event in odd.own.layer.work}) > 1:
        return is_many
    if has_edge:
        return bool(taker.missing & giver.extra)
    return found.method == "scopes" or not _is_a_shifted_boundary(giver, taker)


def _is_a_shifted_boundary(*pair: Odd) -> bool:
    """Whether the two layers together run their kernels in the usual order."""
    ordered = sorted(pair, key=lambda odd: odd.own.at)
    own = [name_of(event) for odd in ordered for event in odd.own.layer.work]
    return own == [name_of(event) for odd in ordered for event in odd.usual.layer.work]


def _may_be_by_design(absence: Absence, own: Sample) -> bool:
    opens, closes = own.at == 0 and absence.is_at_start, own.at == len(own.found.layers) - 1 and absence.is_at_end
    if closes and own.is_cut_short:
        return True
    if closes and absence.odd[-1] is None:
        return False  # the records end there
    return own.is_edge and absence.is_few() and (opens or closes or not absence.is_within_one_launch())


def _beside_the_replay(sample: Sample) -> Counter[str]:
    """An anchor's interval takes in whatever else runs during a pass that is one graph."""
    first, last = (layer.work[0] if layer.work else None for layer in (sample.found.layers[0], sample.found.layers[-1]))
    if not first or not last or not _is_from_a_graph(first) or first.launch is not last.launch:
        return Counter()
    return Counter(name_of(event) for event in sample.layer.work if event.launch is not first.launch)


def _is_replayed(layer: Layer) -> bool:
    return all(map(_is_from_a_graph, layer.work))


def _is_from_a_graph(event: GpuEvent) -> bool:
    return bool(event.launch and call_kind(event.launch.name) == REPLAY)
