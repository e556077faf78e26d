"""A draft model's steps run the target's kernels, so they can pass for more of its layers. Their heads tell."""

from __future__ import annotations

import re

from layertrack.evidence.cadence.breaks import MOST_DRAFT_STEPS
from layertrack.evidence.cadence.run import Run
from layertrack.evidence.cadence.stretches import Stretches
from layertrack.evidence.model import Pass

_CLOSING_KERNELS = 3


def hidden_pass_ends(runs: list[Run], stretches: Stretches) -> list[int]:
    """Wherever the kernels that close a whole pass follow its layers' kernels. Empty if all were seen as breaks."""
    ends: set[int] = set()
    models = _deepest_of_each_model(runs)
    for run in models:
        ends.update(_ends_like_that_of(run))
    found = sorted(ends)
    landmarks = {code for run in models for code in run.landmark_codes()} | {run.landmark_codes()[0] for run in runs}
    is_news = any(stretches.runs_across(code, found) for code in landmarks)
    return found if is_news else []


def _deepest_of_each_model(runs: list[Run]) -> list[Run]:
    """What follows a shallower run of the same kernels may be a layer of another kind, and no head."""
    deepest: list[Run] = []
    for run in sorted(runs, key=lambda run: -run.depth):
        if not run.fault and not any(map(run.has_most_kernels_in, deepest)):
            deepest.append(run)
    return deepest


def _ends_like_that_of(run: Run) -> list[int]:
    text, vocabulary = run.shape.sequence.text, run.shape.vocabulary
    _, after = run.neighbours()
    following = text[after : min(after + _CLOSING_KERNELS + 1, run.stretch.end)]
    if len(set(following) - vocabulary) < _CLOSING_KERNELS:
        return []
    # The head's kernel depends on the batch's shape; the sampler's do not.
    closing, size = following[-_CLOSING_KERNELS:], len(run.shape.kinds[0].text)
    return [
        match.end() - 1
        for match in re.finditer(re.escape(closing), text)
        if 3 * sum(code in vocabulary for code in text[max(match.start() - size, 0) : match.start()]) > size
    ]


def doubt_draft_steps(runs: list[Run], labelled: list[Pass]) -> None:
    """Labelled passes are not in the sequence, so the draft steps between them have no layers to be compared with."""
    samples = {(found.stack, found.phase): found for found in labelled}.values()
    layers = {
        frozenset(event.name for event in layer.work if event.category == "kernel")
        for found in samples
        for layer in found.layers
    }
    known = frozenset[str]().union(*layers)
    whole = [own for own in layers if 2 * len(own) > max(map(len, layers))]  # others have lost kernels
    for run in runs:
        names = {run.shape.sequence.names[code] for code in run.shape.vocabulary}
        if (
            run.depth <= MOST_DRAFT_STEPS
            and len(names - known) > 3
            and any(8 * len(own - names) < len(own) for own in whole)
        ):
            run.fault = "each is a labelled layer plus a head, as a draft model's steps are"
