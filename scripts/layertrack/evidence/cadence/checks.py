"""What cadence tells the judge of a sighting. Each check takes it and its peers, and gives a fault or nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from operator import xor

from layertrack.evidence.advice import Remedy
from layertrack.evidence.cadence.losses import unexplained_idle_ns
from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.cadence.runs import outside
from layertrack.evidence.cadence.sighting import Sighting
from layertrack.evidence.chain import FEWEST_REPEATS, REPLAY
from layertrack.evidence.judge import Fault, Shown, judge

STEPS = Fault("each is another stack's layer plus a head, so they are steps of a draft model")
_TWO_BATCHES = Fault("it opens and closes twice over, as two overlapped micro-batches do", Remedy.ONE_BATCH)
_STOPS_IN_A_LAYER = Fault("its graph replay stops inside a layer, so kernels were probably lost", Remedy.FEWER_STEPS)
_PART_OF_A_REPLAY = Fault("its graph replay lacks kernels that another has at its ends", Remedy.FEWER_STEPS)
_LAYER_BESIDE = Fault(
    "more of the layers' kernels lie right beside it, so it is only part of a pass", Remedy.OTHER_EVIDENCE
)
_SKIPS_LAYERS = Fault("some of its layers close twice, so it may skip layers of another kind", Remedy.OTHER_EVIDENCE)

_LAYER_NAMES = 3  # so many of the layers' work names, beyond foreign ones, are the neighbouring pass
_LOST_AT_THE_START = 2  # launches; with more, what seems to be the embedding may be the rest of a layer
_MOST_DRAFT_STEPS = 8
_HEAD_NAMES = 3  # an embedding, a head and a sampler at the least
_PAIRED_NAMES = 3  # in the two ends together, or more in one where the capture cuts the other


@dataclass(frozen=True)
class Peers:
    """What a sighting is held against."""

    same_model: list[Sighting]
    other_layers: Collection[tuple[frozenset[str], frozenset[str]]]  # of the main stacks: one layer's work, all names

    @cached_property
    def depths(self) -> Counter[int]:
        return Counter(own.reading.depth for own in self.same_model if own.start_shown_by and own.end_shown_by)

    @cached_property
    def sizes(self) -> Counter[int]:
        return Counter(own.edges[-1] - own.edges[0] for own in self.same_model)

    @cached_property
    def longest_replays(self) -> dict[int, Reading]:
        """By depth."""
        readings = (own.reading for own in self.same_model if own.frame.opened_by == REPLAY)
        return {reading.depth: reading for reading in sorted(readings, key=lambda reading: len(reading.text.codes))}

    @cached_property
    def doubled_depths(self) -> set[int]:
        """Lost kernels can spoil the pairs around one sighting, but not around its equals."""
        return {own.reading.depth for own in self.same_model if _opens_and_closes_twice(own)}


def first_fault(own: Sighting, peers: Peers) -> Fault | None:
    """The depth, the second rule of evidence, is for `stacks`."""
    gap_checks = no_layer_lies_beside_it, no_layer_holds_two, no_pause_hides_a_layer, is_not_cut_short
    return judge(
        Shown(
            start=bool(own.start_shown_by),
            end=bool(own.end_shown_by),
            mixed=is_one_batch(own, peers) or is_not_steps(own, peers),
            lost=no_launches_are_lost(own, peers) or is_no_part_of_a_replay(own, peers),
            gap=next(filter(None, (check(own, peers) for check in gap_checks)), None),
        )
    )


def no_layer_lies_beside_it(own: Sighting, _: Peers) -> Fault | None:
    if not (beside := own.reading.layer_work_beside):
        return None
    is_cut_replay = own.frame.closed_by == REPLAY and own.frame.start + beside.stop == own.frame.end
    return _STOPS_IN_A_LAYER if is_cut_replay else _LAYER_BESIDE


def no_layer_holds_two(own: Sighting, _: Peers) -> Fault | None:
    """Then its mark skips the layers of another kind."""
    usual = min(own.reading.layers[1:-1] or own.reading.layers, key=len)
    closing = usual[len(usual) // 2 :]
    holds_two = usual.count(closing) == 1 and any(layer.count(closing) > 1 for layer in set(own.reading.layers))
    return _SKIPS_LAYERS if holds_two else None


def no_launches_are_lost(own: Sighting, _: Peers) -> Fault | None:
    """A few lost kernels hide no layer. They leave the numbers sure, and the guide in doubt."""
    reading, chain = own.reading, own.chain
    if own.frame.opened_by == REPLAY:
        return None
    before, after = (len(list(takewhile(reading.vocabulary.__contains__, side))) + 1 for side in reading.beside)
    first, last = own.frame.start + reading.marks[0] - before, own.frame.start + reading.marks[-1] + after
    lost = chain.lost_between(min(first, own.edges[0] - 1), max(last, own.edges[-1]))
    hides_a_layer = 2 * len(lost) >= len(reading.usual) or any("Graph" in call.name for call in lost)
    hides_the_start = len(chain.lost_between(first, own.edges[0])) > _LOST_AT_THE_START
    if hides_a_layer or hides_the_start:
        return Fault(f"the profiler lost the kernels of {len(lost):,} of its launches", Remedy.FEWER_STEPS)
    return None


def is_no_part_of_a_replay(own: Sighting, peers: Peers) -> Fault | None:
    """A replay that lost an end may still hold every mark. Its layers must then lie as they do in a whole one."""
    reading, whole = own.reading, peers.longest_replays.get(own.reading.depth)
    if not whole or own.frame.opened_by != REPLAY or len(whole.text.codes) == len(reading.text.codes):
        return None
    lost = whole.text.codes.find(reading.text.codes)
    is_shifted = lost >= 0 and 4 * abs(lost + reading.edges[1] - whole.edges[1]) > len(whole.usual)
    return _PART_OF_A_REPLAY if is_shifted and reading.depth > 1 else None


def no_pause_hides_a_layer(own: Sighting, peers: Peers) -> Fault | None:
    """A pass that only stalled has as many kernels as another, unless the pause could hide a whole pass."""
    idle_ns = unexplained_idle_ns(own)
    only_stalled = peers.sizes[own.edges[-1] - own.edges[0]] > 1 and (
        own.frame.opened_by == REPLAY or 3 * idle_ns < own.wall_ns
    )
    reason = f"the GPU is idle for {idle_ns // 1000:,} us inside it, so layers may have been lost"
    return Fault(reason, Remedy.FEWER_STEPS) if idle_ns and not only_stalled else None


def is_one_batch(own: Sighting, peers: Peers) -> Fault | None:
    return _TWO_BATCHES if own.reading.depth in peers.doubled_depths else None


def is_not_steps(own: Sighting, peers: Peers) -> Fault | None:
    """Where no name shows an embedding or a sampler, a turn that adds much to another stack's layer has them."""
    names = frozenset(own.reading.usual)
    is_steps = FEWEST_REPEATS <= own.reading.depth <= _MOST_DRAFT_STEPS and any(
        layer <= names and len(names - stack) > _HEAD_NAMES for layer, stack in peers.other_layers
    )
    return STEPS if is_steps else None


def is_not_cut_short(own: Sighting, peers: Peers) -> Fault | None:
    """One deeper pass may be another tower's, unless it is deeper by just one layer or this one touches an edge."""
    depth, size = own.reading.depth, len(own.reading.usual)
    deeper = Counter({other: count for other, count in peers.depths.items() if other > depth})
    is_at_an_edge = own.edges[0] < 2 * size or len(own.chain.text) - own.edges[-1] < 2 * size
    if peers.depths[depth] == 1 and deeper and (is_at_an_edge or deeper.total() > 1 or deeper[depth + 1]):
        usual = deeper.most_common(1)[0][0]
        return Fault(f"it is cut short: other passes of the same kernels have {usual} layers", Remedy.WHOLE_PASS)
    return None


def _opens_and_closes_twice(own: Sighting) -> bool:
    alphabet = own.chain.alphabet
    ordinary = own.reading.vocabulary | alphabet.hand_overs  # one kernel both sends and receives
    marks = tuple(own.frame.start + mark for mark in own.reading.marks)
    around = own.chain.host_frame_at(own.frame.start)
    before, after = outside(own.chain.text, marks)
    # Beyond labelled layers or a step, the head and embedding that come again are another pass's.
    before, after = before[max(len(before) - marks[0] + around.start, 0) :], after[: around.end - marks[-1] - 1]
    layer_work = own.reading.vocabulary & alphabet.work
    lead, tail = (_foreign_work(side, ordinary, layer_work) for side in (before[::-1], after))
    if lead and lead[0] in tail and lead[0] in alphabet.work:
        tail = tail[: tail.index(lead[0])]  # the next pass opens there, and a draft model's repeats this one's head
    paired = _paired_names(lead), _paired_names(tail)
    return (min(paired) > 0 and sum(paired) >= _PAIRED_NAMES) or (not (lead and tail) and max(paired) > _PAIRED_NAMES)


def _foreign_work(outward: str, ordinary: frozenset[str], layer_work: frozenset[str]) -> list[str]:
    """Up to where the neighbouring pass's layers are."""
    foreign: list[str] = []
    met: set[str] = set()
    for code in outward:
        if code not in ordinary:
            foreign.append(code)
        elif foreign and code in layer_work and len(met := met | {code}) >= _LAYER_NAMES:
            break
    return foreign


def _paired_names(outward: list[str]) -> int:
    """How many names there are up to the last point at which each has come an even number of times."""
    unpaired = accumulate(({code} for code in outward), xor)
    return max((len(set(outward[:count])) for count, odd in enumerate(unpaired, 1) if not odd), default=0)
