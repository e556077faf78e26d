"""The backward passes of labelled forward ones, where no link of autograd's joins their operators."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from operator import attrgetter

from layertrack.evidence.cadence.boundaries import place
from layertrack.evidence.cadence.direction import Direction
from layertrack.evidence.cadence.likeness import Text
from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.cadence.sighting import Sighting
from layertrack.evidence.cadence.survey import Survey
from layertrack.evidence.chain import FEWEST_REPEATS, Chain, Frame
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Pass

_SURE_BOUNDARY = 1 / 3  # of a backward layer's kernels may be uncertain; it has no norm to open it
_INTERLEAVED = "the compiler mixes the backward kernels of neighbouring layers, so some here may be a neighbour's"


def backward_passes(survey: Survey, labelled: Mapping[Sighting, Pass]) -> Iterator[tuple[Pass, Pass]]:
    """Each after the forward pass whose depth it has. Its layers are numbered as they ran."""
    waiting, unpaired = defaultdict[int, list[Sighting]](list), dict(labelled)
    for own in survey.sightings:
        if own in labelled:
            waiting[own.reading.depth].append(own)
        elif survey.directions[own] is Direction.BACKWARD and waiting[own.reading.depth]:
            earlier = waiting[own.reading.depth].pop()
            if not survey.faults[own] and _mirrors(own.reading, earlier.reading):
                forward = unpaired.pop(earlier)
                yield forward, survey.pass_of(own, Depth(forward.depth, "its forward pass", forward.stack))
    frames, passes_in = survey.chain.frames, Counter(own.frame for own in labelled)
    for earlier, forward in unpaired.items():
        at = bisect_right(frames, earlier.frame.start, key=attrgetter("start"))
        is_its_own = passes_in[earlier.frame] == 1 and at < len(frames) and frames[at].is_backward
        if is_its_own and (compiled := _compiled(survey.chain, frames[at], forward.depth)):
            backward = survey.pass_of(compiled, Depth(forward.depth, "its forward pass", forward.stack))
            for layer in backward.layers:
                layer.question(_INTERLEAVED)
            yield forward, backward


def _mirrors(backward: Reading, forward: Reading) -> bool:
    """Its boundaries are sure enough, and inner layers that were equal going forward do the same work going back."""
    works = map(backward.text.alphabet.work.intersection, backward.layers[-2:0:-1])
    pairs = set(zip(forward.layers[1:-1], works, strict=True))
    return len(pairs) == len(dict(pairs)) and backward.uncertain_kernels <= _SURE_BOUNDARY * len(backward.usual)


def _compiled(chain: Chain, frame: Frame, depth: int) -> Sighting | None:
    """A compiler may put off a layer's weight gradients until the next layer, so that no two layers are alike.

    The numbers are still sure if one autograd operator runs them all, and two kernels come once a layer in step.
    """
    codes, kernels = chain.text[frame.start : frame.end], chain.kernels[frame.start : frame.end]
    counted = [code for code, count in Counter(codes).items() if count == depth and code in chain.alphabet.work]
    runs = [tuple(at for at, own in enumerate(codes) if own == code) for code in counted]
    in_step = (first for first, second in combinations(runs, 2) if sorted(first + second)[::2] == list(first))
    marks = next(in_step, None)
    if not marks or depth < FEWEST_REPEATS or chain.lost_between(frame.start, frame.end - 1):
        return None
    calls = [kernels[at].launch for at in (marks[0], marks[-1])]
    first, last = (call and chain.host.threads[call.thread].backward.at(call.start_ns) for call in calls)
    if not first or first != last:
        return None
    text = Text(codes, kernels, chain.alphabet, is_backward=True)
    own = Sighting(chain, frame, Reading(text, marks, *place(text, marks)))
    return own if own.start_shown_by and own.end_shown_by else None
