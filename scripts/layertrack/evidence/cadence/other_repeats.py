"""Repeats that are no stack, at any depth: steps, loops, and stretches of a convolutional network."""

from __future__ import annotations

import re
from statistics import median

from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.cadence.sighting import Sighting

_TRIFLE_SHARE = 0.01  # of the longest stack's time; input preparation has short loops of its own
_HEAVY = 4  # times as long as a light kernel
_STEM_SHARE = 0.25  # of a stack's convolutions, at most, are those of its stem and its head
# By roles. A turn may open anywhere in its step, so it is read twice over.
_TWO_LAYERS_AFTER_AN_EMBEDDING = re.compile(r"e[^er]*?a[^er]*?g[^er]*?[nm][^er]*?g[^er]*?a")


def stacks_among(sightings: list[Sighting]) -> list[Sighting]:
    sightings = [own for own in sightings if not _is_steps(own) and not _is_part_of_a_convolutional_network(own)]
    shown = {own for own in sightings if "norm" in own.reading.signs or "a" in own.reading.roles}
    longest_ns, shown_ns = (max((own.wall_ns for own in group), default=0) for group in (sightings, shown))
    # Beside layers that show a norm or attention, a lighter repeat with neither is an optimiser's or the like.
    least_ns = max(shown_ns, _TRIFLE_SHARE * longest_ns)
    return [own for own in sightings if own in shown or (own.wall_ns > least_ns and not _is_a_loop(own, bool(shown)))]


def _is_steps(own: Sighting) -> bool:
    """Its turns hold a pass's ends, or are calls of one model."""
    roles = own.reading.roles
    is_whole_pass = "x" in roles or own.chain.alphabet.is_a_drafts or _TWO_LAYERS_AFTER_AN_EMBEDDING.search(roles * 2)
    if "e" in roles and is_whole_pass and not _has_its_own_embedding_and_head(own.reading):
        return True
    return own.spans_calls


def _has_its_own_embedding_and_head(reading: Reading) -> bool:
    """Then an argmax and a look-up in each turn only send tokens to their experts."""
    roles = reading.text.alphabet.roles
    before, after = (
        "".join(code for code in side if code not in reading.vocabulary).translate(roles).partition("a")[0]
        for side in reading.beside
    )
    return "e" in before and "g" not in before.partition("e")[0] and "g" in after


def _is_a_loop(own: Sighting, names_tell: bool) -> bool:
    """Its turns do none of a model's work. Where names say nothing, a turn without a heavy kernel shows that."""
    reading = own.reading
    if not {*"gc"}.isdisjoint(reading.roles):
        return False
    if names_tell or 2 * sum(map(own.chain.alphabet.pointwise.__contains__, reading.usual)) > len(reading.usual):
        return True
    turns_ns = [list(map(reading.text.duration_ns, span)) for span in reading.spans]
    lightest_ns = min(turns_ns, key=max)
    # A dense layer is light too beside experts that wait for other ranks, but its GEMMs stand out from its own rest.
    return max(lightest_ns) < min(_HEAVY * median(lightest_ns), median(map(max, turns_ns)) / _HEAVY)


def _is_part_of_a_convolutional_network(own: Sighting) -> bool:
    """Its stages run the same kernels for about as long, so nothing in their order shows where a stage begins."""
    reading = own.reading
    if "c" not in reading.roles:
        return False
    roles = reading.text.codes.translate(own.chain.alphabet.roles)
    stack = roles[reading.edges[0] : reading.edges[-1]]
    inner = {tuple(filter(own.chain.alphabet.work.__contains__, layer)) for layer in reading.layers[1:-1]}
    has_attention = not {*"as"}.isdisjoint(stack)  # a softmax is all that shows of an unfused one
    has_stages = len(inner) > 1 or roles.replace(stack, "").count("c") > _STEM_SHARE * stack.count("c")
    return has_stages and not has_attention
