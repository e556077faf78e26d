"""Which stretch of each step a comparison measures: the whole step, or where a run has none, what both runs show."""

from __future__ import annotations

from typing import NamedTuple

from layertrack.analysis.causes import MODEL_STAGES, NO_STAGE
from layertrack.analysis.ledger import Ledger, Span
from layertrack.analysis.workload import Cohort, Sample

_FORWARD = MODEL_STAGES[0]  # a capture that misses the drafts does not know it for verifying
_CLOSING_STAGES = ("sampling", "optimizer")


class Extent(NamedTuple):
    spans: list[list[Span]]  # of the base and of the new run
    stages: list[str] | None = None  # where a run has no step of known length: the work of these stages
    starts_with_layers: bool = False  # the first of these may be cut short, so it counts from the first layer
    ends_with_layers: bool = False


class _OpenStep:
    """The wait for the next step is unknown, and the capture may have cut this one at either end."""

    def __init__(self, ledger: Ledger, sample: Sample) -> None:
        self.ledger, self.step = ledger, sample.step
        forward = [found for found in sample.passes if found.direction == "forward"]
        self.layers = Span(forward[0].start_ns, max(found.end_ns for found in forward)) if forward else None
        self.places: dict[str, list[int]] = {}  # by stage, in the order in which they begin
        for at in sample.step.places:
            stage = ledger.stage_at(at)
            self.places.setdefault(_FORWARD if stage in MODEL_STAGES else stage, []).append(at)
        self.places.pop(NO_STAGE, None)

    def names_in(self, stage: str) -> list[str]:
        return [event.name for event in self.ledger.events_at(self.places[stage])]

    def names_ahead(self, stage: str) -> list[str]:
        """Of the first layer."""
        events = self.ledger.events_at(self.places[stage])
        return [event.name for event in events if self.layers and event.start_ns < self.layers.start_ns]

    def may_end_in(self, stage: str) -> bool:
        return self.step.end_ns is None and self.places[stage][-1] == max(own[-1] for own in self.places.values())

    def span(self, stages: list[str], *, starts_with_layers: bool, ends_with_layers: bool) -> Span:
        whole = self.ledger.span_of(self.step)
        if not (events := self.ledger.events_at([at for stage in stages for at in self.places[stage]])):
            return whole
        start_ns, end_ns = min(event.start_ns for event in events), max(event.end_ns for event in events)
        if self.layers and starts_with_layers:
            start_ns = self.layers.start_ns
        if self.layers and ends_with_layers:
            end_ns = self.layers.end_ns
        return Span(start_ns, min(end_ns, whole.end_ns))


def extent_of(*sides: Cohort) -> Extent:
    known = [[side.ledger.span_of(s.step) for s in side.samples if s.step.end_ns is not None] for side in sides]
    if all(known):
        return Extent(known)
    base, new = ([_OpenStep(side.ledger, sample) for sample in side.samples] for side in sides)
    steps = base + new
    stages = [stage for stage in steps[0].places if all(stage in step.places for step in steps)]
    last = max(stages, key=lambda stage: steps[0].places[stage][-1], default=None)
    starts_cut, ends_cut = bool(stages) and _starts_cut(steps, stages[0]), last is not None and _ends_cut(steps, last)
    if last and ends_cut and last != _FORWARD and len(stages) > 1:
        stages.remove(last)
        ends_cut = False
    spans = [
        [step.span(stages, starts_with_layers=starts_cut, ends_with_layers=ends_cut) for step in side]
        for side in (base, new)
    ]
    return Extent(spans, stages, starts_cut, ends_cut)


def _starts_cut(steps: list[_OpenStep], stage: str) -> bool:
    """A step lacks just the first of another's kernels: the capture missed them, or does not show their stage."""
    ahead = [step.names_ahead(stage) for step in steps]
    longest = max(ahead, key=len)
    return any(names == longest[len(longest) - len(names) :] != longest for names in ahead)


def _ends_cut(steps: list[_OpenStep], stage: str) -> bool:
    """A capture may end in this stage, and the steps do not all run as many kernels in it.

    A whole step ends in its sampler or optimiser too, so there a cut shows only as the beginning of another's kernels.
    """
    longest = max((step.names_in(stage) for step in steps), key=len)
    ending = [step.names_in(stage) for step in steps if step.may_end_in(stage)]
    if stage in _CLOSING_STAGES:
        return any(names == longest[: len(names)] != longest for names in ending)
    return bool(ending) and any(len(step.places[stage]) < len(longest) for step in steps)
