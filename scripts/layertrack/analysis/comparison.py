"""Whether like work got slower, by the totals of its steps.

workload.py sorts each run's steps by the work that they did, partners.py pairs them, causes.py says where the
difference lies, and layer_changes.py draws it in a typical layer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from statistics import median
from typing import NamedTuple

from layertrack.analysis import noise
from layertrack.analysis.causes import IDLE, NO_STAGE, Account, Cause, Times, account, tally
from layertrack.analysis.layer_changes import StackChange, stack_changes
from layertrack.analysis.ledger import Span
from layertrack.analysis.partners import Partners, partners
from layertrack.analysis.workload import Cohort, Run, Sample, cohorts_of
from layertrack.errors import Refusal

UNLIKE, SLOWER, FASTER, SAME = "unlike", "slower", "faster", "same"
_CLOSING_STAGES = ("sampling", "optimizer")


class Extent(NamedTuple):
    """What was measured of each step."""

    spans: list[list[Span]]  # of the base and of the new run
    stages: list[str] | None = None  # where a run has no step of known length: the work of these stages
    ends_with_layers: bool = False  # the last of these may be cut short, so it counts as far as the last layer


class Pair:
    """Two cohorts, and how their steps differ."""

    def __init__(self, found: Partners, pairs: int) -> None:
        self.base, self.new, self.differences = found
        self.is_sized, self._pairs = found.is_sized, pairs
        self.extent = _extent(self.base, self.new)
        self.lengths_ns = [sorted(map(cohort.ledger.time_in, spans)) for cohort, spans in self._sides()]
        self.total = _medians(self.lengths_ns)

    @property
    def share(self) -> float:
        return self.total.gain_ns / (self.total.base_ns or 1)

    @property
    def mean(self) -> Times:
        return Times(*(sum(lengths_ns) // len(lengths_ns) for lengths_ns in self.lengths_ns))

    @property
    def time_ns(self) -> int:
        return sum(map(sum, self.lengths_ns))

    @property
    def verdict(self) -> str:
        if self.differences:
            return UNLIKE
        return SAME if not self.is_significant else SLOWER if self.total.gain_ns > 0 else FASTER

    @property
    def is_significant(self) -> bool:
        return abs(self.total.gain_ns) > self.noise_ns

    @cached_property
    def noise_ns(self) -> float:
        """A step is noisier than its parts. So where a sure change in a part explains the step's, that is sure too."""
        gain_ns, least_ns, parts = self.total.gain_ns, noise.LEAST_SHARE * min(self.total), self._parts()
        _, of_step_ns = next(parts)
        for part_ns, limit_ns in parts if least_ns < abs(gain_ns) <= of_step_ns else ():
            if min(abs(part_ns), abs(gain_ns)) > limit_ns and 2 * abs(gain_ns - part_ns) < abs(part_ns):
                return max(limit_ns, least_ns)
        return max(of_step_ns, least_ns)

    def _parts(self) -> Iterator[tuple[float, float]]:
        """The change and the noise of the step, of its passes, of its kernels, and of those that clearly changed."""
        computes_ns = [list(map(cohort.ledger.compute_ns, spans)) for cohort, spans in self._sides()]
        passes_ns = [
            [time_ns + _idle_in_passes_ns(cohort, span) for time_ns, span in zip(own_ns, spans, strict=True)]
            for (cohort, spans), own_ns in zip(self._sides(), computes_ns, strict=True)
        ]
        by_layers_ns = noise.spread_by_layers_ns(_layer_gains_ns(self.base, self.new))
        compute = _medians(computes_ns)
        for times_ns in (self.lengths_ns, passes_ns, computes_ns):
            usual = _medians(times_ns)
            expected_ns = noise.expected_spread_ns(min(compute), min(usual.without([compute])), by_layers_ns)
            yield usual.gain_ns, noise.step_noise_ns(times_ns, expected_ns, self._pairs)
        # Clocks and temperature move all kernels a little, and none a lot.
        waits = {IDLE, *self.base.ledger.communication, *self.new.ledger.communication}
        clear_ns = sum(one.times.gain_ns for one in self.account.causes if one.is_clear and one.name not in waits)
        yield clear_ns, noise.step_noise_ns(computes_ns, by_layers_ns, self._pairs)

    @cached_property
    def stages(self) -> dict[str, Times]:
        """Of the median step, with idle time last."""
        sides = []
        for cohort, spans in self._sides():
            middle = sorted(spans, key=cohort.ledger.time_in)[(len(spans) - 1) // 2 : len(spans) // 2 + 1]
            times_ns = Counter[str]()
            for stage in (stage for span in middle for stage in cohort.ledger.stages(span)):
                times_ns[stage.name] += stage.own_ns // len(middle)
            sides.append(+times_ns)
        busy = {name: Times(sides[0][name], sides[1][name]) for name in (*sides[1], *sides[0])}
        return busy | {IDLE: self.total.without(busy.values())}

    @cached_property
    def account(self) -> Account:
        # Where only one run speculates, its verify stage does the other's forward.
        renamed = {} if all(self.stages.get("verify", [0])) else {"verify": "forward"}
        return account(*(tally(cohort, spans, renamed) for cohort, spans in self._sides()))

    @cached_property
    def stacks(self) -> list[StackChange]:
        return stack_changes(self.base, self.new)

    def stands_out(self, cause: Cause) -> bool:
        """Even where the step as a whole is within the noise."""
        return abs(cause.times.gain_ns) > (noise.LEAST_SHARE * min(self.total) if cause.is_clear else self.noise_ns)

    def _sides(self) -> Iterator[tuple[Cohort, list[Span]]]:
        return zip((self.base, self.new), self.extent.spans, strict=True)


class Comparison(NamedTuple):
    base: Run
    new: Run
    pairs: list[Pair]  # like work before unlike, and then the most time first
    lone: list[Cohort]

    @property
    def verdict(self) -> str:
        verdicts = {pair.verdict for pair in self.pairs}
        return next((verdict for verdict in (SLOWER, FASTER, SAME) if verdict in verdicts), UNLIKE)

    @property
    def deciding(self) -> Pair | None:
        """The pair with the verdict, and of several slower ones the worst."""
        own = [pair for pair in self.pairs if pair.verdict == self.verdict]
        if self.verdict == SLOWER:
            return max(own, key=lambda pair: pair.share)
        return next(iter(own), None)

    def fails(self, limit_percent: float) -> bool:
        is_too_slow = any(pair.verdict == SLOWER and 100 * pair.share > limit_percent for pair in self.pairs)
        return is_too_slow or self.verdict == UNLIKE


def compare(base: Run, new: Run) -> Comparison:
    _require_one_depth(base, new)
    found, lone = partners(cohorts_of(base), cohorts_of(new))
    pairs = [Pair(pair, len(found)) for pair in found]
    return Comparison(base, new, sorted(pairs, key=lambda pair: (bool(pair.differences), -pair.time_ns)), lone)


def _require_one_depth(base: Run, new: Run) -> None:
    """Either run may hold a further stack, such as a vision tower."""
    before, after = ([group.first.depth for group in run.figures.groups] for run in (base, new))
    if before[0] not in after and after[0] not in before:
        raise Refusal(
            f"{new.name} (--trace) has {after[0]} layers, and {base.name} (--compare) has {before[0]}. "
            "Layers are compared by number, so pass two runs of one model, and of one pipeline stage."
        )


def _medians(sides_ns: list[list[int]]) -> Times:
    return Times(*(round(median(times_ns)) for times_ns in sides_ns))


def _idle_in_passes_ns(cohort: Cohort, span: Span) -> int:
    return sum(
        cohort.ledger.idle_in(Span(max(found.start_ns, span.start_ns), min(found.end_ns, span.end_ns)))
        for found in cohort.run.passes_in(cohort.ledger, span.start_ns)
        if found.start_ns < span.end_ns and found.end_ns > span.start_ns
    )


def _layer_gains_ns(base: Cohort, new: Cohort) -> list[float]:
    """How each layer's kernels differ from one step of the base to one of the new run."""
    if not (base.main and new.main):
        return []
    before, after = base.main.layers, new.main.layers
    return [after[at][-1].compute_ns() - before[at][-1].compute_ns() for at in after if at in before]


def _extent(base: Cohort, new: Cohort) -> Extent:
    sides = base, new
    known = [[side.ledger.span_of(s.step) for s in side.samples if s.step.end_ns is not None] for side in sides]
    if all(known):
        return Extent(known)
    # The wait for the next step is unknown, and the capture may have cut this one short.
    staged = [[_staged_places(side, sample) for sample in side.samples] for side in sides]
    steps = [places for side in staged for places in side]
    stages = [stage for stage in steps[0] if all(stage in places for places in steps)]
    if not stages:
        return Extent([[side.ledger.span_of(sample.step) for sample in side.samples] for side in sides], [])
    last = max(stages, key=lambda stage: steps[0][stage][-1])
    is_cut = last not in _CLOSING_STAGES and _may_be_cut(sides, staged, last)
    if is_cut and len(stages) > 1:
        stages.remove(last)
        is_cut = False
    spans = [
        [
            _span(side, sample, [at for stage in stages for at in places[stage]], ends_with_layers=is_cut)
            for sample, places in zip(side.samples, own, strict=True)
        ]
        for side, own in zip(sides, staged, strict=True)
    ]
    return Extent(spans, stages, is_cut)


def _staged_places(cohort: Cohort, sample: Sample) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for at in sample.step.places:
        places.setdefault(cohort.ledger.stage_at(at), []).append(at)
    places.pop(NO_STAGE, None)
    return places


def _may_be_cut(sides: tuple[Cohort, Cohort], staged: list[list[dict[str, list[int]]]], stage: str) -> bool:
    """Unless every step goes on after the stage, or runs as many kernels in it as all the others."""
    are_closed = (
        sample.step.end_ns is not None or places[stage][-1] < max(own[-1] for own in places.values())
        for side, steps in zip(sides, staged, strict=True)
        for sample, places in zip(side.samples, steps, strict=True)
    )
    return not all(are_closed) and len({len(places[stage]) for steps in staged for places in steps}) > 1


def _span(cohort: Cohort, sample: Sample, places: list[int], *, ends_with_layers: bool) -> Span:
    events, whole = cohort.ledger.events_at(places), cohort.ledger.span_of(sample.step)
    ends_ns = [found.end_ns for found in sample.passes if ends_with_layers and found.direction == "forward"]
    end_ns = max(ends_ns or [event.end_ns for event in events])
    return Span(min(event.start_ns for event in events), min(end_ns, whole.end_ns))
