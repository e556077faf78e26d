"""A backward pass repeats once a layer too, but counts down. Tell it from a forward pass."""

from __future__ import annotations

from enum import Enum
from itertools import pairwise

from layertrack.evidence.cadence.sighting import Sighting

_HEAVIER = 1.2  # a backward pass does twice the forward's matrix work, and part of either is not matrix work
_OPTIMISER_REACH = 6  # foreign kernels after the last layer


class Direction(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UNSURE = "unsure"


def directions(models: list[list[Sighting]]) -> dict[Sighting, Direction]:
    """What one sighting shows holds for the others of the same kernels, whose launches may be missing."""
    in_order = sorted((own for model in models for own in model), key=lambda own: own.edges[0])
    suspects = {later for earlier, later in pairwise(in_order) if _follows_as_backward(earlier, later)}
    suspects.update(filter(_lacks_the_signs_of_a_forward_pass, in_order))
    found = {}
    for model in models:
        recorded = {own: _recorded(own) for own in model}
        by_kernels = {own.reading.vocabulary: known for own, known in recorded.items() if known}
        doubted = {own.reading.vocabulary for own in model if own in suspects}
        for own, known in recorded.items():
            vocabulary = own.reading.vocabulary
            if not own.chain.alphabet.gradients.isdisjoint(own.reading.usual):
                guess = Direction.BACKWARD
            else:
                guess = Direction.UNSURE if vocabulary in doubted else Direction.FORWARD
            found[own] = known or by_kernels.get(vocabulary, guess)
    return found


def _recorded(own: Sighting) -> Direction | None:
    """Inside a graph, nothing says who launched what."""
    if own.frame.is_backward:
        return Direction.BACKWARD
    launch = own.first_mark.launch
    return Direction.FORWARD if launch and len(launch.work) == 1 and _trains(own) else None


def _trains(own: Sighting) -> bool:
    return any(thread.backward_ops for thread in own.chain.host.index.threads.values())


def _follows_as_backward(earlier: Sighting, later: Sighting) -> bool:
    """Autograd launches from a thread of its own, so a second tower from the same thread is not a backward pass."""
    first, second = earlier.first_mark.launch, later.first_mark.launch
    if earlier.frame is not later.frame or (first and second and first is not second and first.thread == second.thread):
        return False
    before, after = earlier.reading, later.reading
    if not later.chain.alphabet.gradients.isdisjoint(before.usual):
        return False
    fits = before.depth == after.depth or not earlier.start_shown_by or not later.end_shown_by
    has_other_work = len((after.vocabulary - before.vocabulary) & later.chain.alphabet.work) > 2
    is_heavier = later.wall_ns / after.depth > _HEAVIER * earlier.wall_ns / before.depth
    return fits and has_other_work and is_heavier and len(after.usual) >= len(before.usual)


def _lacks_the_signs_of_a_forward_pass(own: Sighting) -> bool:
    """It has no launches where others show their direction, or an optimiser follows where a head should."""
    if own.first_mark.launch:
        return False
    reading = own.reading
    following = "".join(code for code in reading.beside[1] if code not in reading.vocabulary)[:_OPTIMISER_REACH]
    repeats = (reading.beside[1].find(code * 3) for code in following)
    heavy_ns = 2 * own.wall_ns / (own.edges[-1] - own.edges[0])
    return _trains(own) or any(
        at >= 0 and reading.text.duration_ns(reading.marks[-1] + 1 + at) > heavy_ns for at in repeats
    )
