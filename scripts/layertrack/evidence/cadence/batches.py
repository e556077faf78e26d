"""Two micro-batches that take turns look like one pass of twice the depth, but they open and close twice."""

from __future__ import annotations

from itertools import accumulate
from operator import xor

from layertrack.evidence.cadence.run import Run

TWO_BATCHES = "it opens and closes twice over, as two interleaved micro-batches do"


def has_two_batches(run: Run) -> bool:
    sequence, stretch = run.shape.sequence, run.stretch
    vocabulary = run.shape.vocabulary | sequence.hand_overs  # one kernel both sends and receives
    lead = [code for code in reversed(sequence.text[stretch.start : stretch.positions[0]]) if code not in vocabulary]
    tail = [code for code in sequence.text[stretch.positions[-1] : stretch.end] if code not in vocabulary]
    tail_is_cut = stretch.end == len(sequence.text) and len(tail) == 1
    if lead and lead[0] in tail and lead[0] not in sequence.plain:
        tail = tail[: tail.index(lead[0])]  # the next pass opens there, and a draft model's repeats this one's head
    # One end is enough if it is long: the other may be cut, or be a layer of another kind.
    if _opens_in_pairs(lead, fewest_names=4) or _opens_in_pairs(tail, fewest_names=3):
        return True
    return run.depth % 2 == 0 and _opens_in_pairs(lead) and (_opens_in_pairs(tail) or tail_is_cut)


def doubt_micro_batches(runs: list[Run]) -> None:
    """Lost kernels can spoil the pairs around one run, but not around its twins."""
    doubled = {run.shape: run for run in runs if run.fault == TWO_BATCHES}.values()
    for run in runs:
        if not run.fault and any(run.depth == other.depth and run.is_like(other) for other in doubled):
            run.fault = TWO_BATCHES


def _opens_in_pairs(codes: list[str], fewest_names: int = 1) -> bool:
    """Up to some point, every kernel has come an even number of times."""
    unpaired = accumulate(({code} for code in codes[:256]), xor)
    return any(not odd and len(set(codes[:count])) >= fewest_names for count, odd in enumerate(unpaired, 1))
