"""Whether like work got slower, by the totals of its steps.

workload.py sorts each run's steps by the work that they did, partners.py pairs them, extent.py says what to measure of
them, causes.py where the difference lies, and layer_changes.py draws it in a typical layer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from functools import cached_property
from math import ceil
from statistics import median
from typing import NamedTuple

from layertrack.analysis import noise
from layertrack.analysis.causes import IDLE, Account, Cause, Times, account, tally
from layertrack.analysis.extent import extent_of
from layertrack.analysis.layer_changes import StackChange, stack_changes
from layertrack.analysis.ledger import Span
from layertrack.analysis.middle import median_items, middle_half
from layertrack.analysis.partners import Partners, partners
from layertrack.analysis.workload import Cohort, Run, cohorts_of
from layertrack.errors import Refusal

UNLIKE, SLOWER, FASTER, SAME = "unlike", "slower", "faster", "same"
_UNEVEN = 0.05  # of a step, by which the mean changes otherwise than the median
_FAR_APART = 1.5  # the longer of the two middle steps over the shorter
_MOST_TALLIED = 24  # more steps would not move a cause


class Pair:
    """Two cohorts, and how their steps differ.

    The median step decides, since any capture may hold a stall. But a median cannot see what slows every third step:
    where such steps are too many for chance, the mean decides.
    """

    def __init__(self, found: Partners, pairs: int) -> None:
        self.base, self.new, self.differences = found
        self.is_sized, self._pairs = found.is_sized, pairs
        self.extent = extent_of(self.base, self.new)
        sides = zip((self.base, self.new), self.extent.spans, strict=True)
        every = [(cohort, sorted(spans, key=cohort.ledger.time_in)) for cohort, spans in sides]
        usual = [(cohort, _without_slow_half(cohort, spans)) for cohort, spans in every]
        self.lengths_ns = _lengths_ns(every)
        self.mean = Times(*(sum(lengths_ns) // len(lengths_ns) for lengths_ns in self.lengths_ns))
        middle = _medians(_lengths_ns(usual))
        unseen_ns = abs(self.mean.gain_ns - middle.gain_ns)
        self.is_uneven = unseen_ns > _UNEVEN * min(middle)
        self.is_by_mean = self.is_uneven and unseen_ns > noise.mean_noise_ns(self.lengths_ns, pairs)
        self.total, self._sides = (self.mean, every) if self.is_by_mean else (middle, usual)

    @property
    def share(self) -> float:
        return self.total.gain_ns / (self.total.base_ns or 1)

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
        if self.is_by_mean:
            return noise.mean_noise_ns(self.lengths_ns, self._pairs)
        gain_ns, least_ns, parts = self.total.gain_ns, noise.LEAST_SHARE * min(self.total), self._parts()
        _, of_step_ns = next(parts)
        if least_ns < abs(gain_ns) <= of_step_ns:
            for part_ns, limit_ns in parts:
                explains_it = 2 * abs(gain_ns - part_ns) < abs(part_ns)
                if explains_it and min(abs(part_ns), abs(gain_ns)) > limit_ns:
                    return max(limit_ns, least_ns)
        return max(of_step_ns, least_ns)

    def _parts(self) -> Iterator[tuple[float, float]]:
        """The change and the noise of the step, of its passes, of its kernels, and of those that clearly changed."""
        computes_ns = [list(map(cohort.ledger.compute_ns, spans)) for cohort, spans in self._sides]
        passes_ns = [
            [time_ns + _idle_in_passes_ns(cohort, span) for time_ns, span in zip(own_ns, spans, strict=True)]
            for (cohort, spans), own_ns in zip(self._sides, computes_ns, strict=True)
        ]
        by_layers_ns = noise.spread_by_layers_ns(_layer_gains_ns(self.base, self.new))
        compute = _medians(computes_ns)
        for usual, times_ns in (self.total, self.lengths_ns), (_medians(passes_ns), passes_ns), (compute, computes_ns):
            expected_ns = noise.expected_spread_ns(min(compute), min(usual.without([compute])), by_layers_ns)
            yield usual.gain_ns, noise.step_noise_ns(times_ns, expected_ns, self._pairs)
        # By name, so that a kernel which the two runs only put in different stages cancels out.
        clear = {cause.name for cause in self.account.causes if self._is_clear(cause)}
        clear_ns = sum(cause.times.gain_ns for cause in self.account.causes if cause.name in clear)
        yield clear_ns, noise.step_noise_ns(computes_ns, by_layers_ns, self._pairs)

    @cached_property
    def stages(self) -> dict[str, Times]:
        """Of the step that decides, with idle time last."""
        sides = []
        for cohort, spans in self._sides:
            middle = spans if self.is_by_mean else median_items(spans)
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
        sides = ((cohort, spans if self.is_by_mean else _tallied(spans)) for cohort, spans in self._sides)
        return account(*(tally(cohort, spans, renamed) for cohort, spans in sides))

    @cached_property
    def stacks(self) -> list[StackChange]:
        return stack_changes(self.base, self.new)

    def stands_out(self, cause: Cause) -> bool:
        """Even where the step as a whole is within the noise."""
        least_ns = noise.LEAST_SHARE * min(self.total) if self._is_clear(cause) else self.noise_ns
        return abs(cause.times.gain_ns) > least_ns

    def _is_clear(self, cause: Cause) -> bool:
        """Clocks and temperature move all kernels a little, and none a lot. A wait may move by any amount."""
        waits = [IDLE], self.base.ledger.communication, self.new.ledger.communication
        return cause.is_clear and not any(cause.name in names for names in waits)


class Comparison(NamedTuple):
    base: Run
    new: Run
    pairs: list[Pair]  # like work before unlike, and then the most time first
    lone: list[Cohort]

    @property
    def verdict(self) -> str:
        return overall({pair.verdict for pair in self.pairs})

    @property
    def deciding(self) -> Pair | None:
        """The pair with the verdict, and of several slower ones the worst."""
        own = [pair for pair in self.pairs if pair.verdict == self.verdict]
        if self.verdict == SLOWER:
            return max(own, key=lambda pair: pair.share)
        return next(iter(own), None)

    def lone_share(self, run: Run) -> float:
        """Of its steps' time."""
        lone_ns = sum(cohort.time_ns for cohort in self.lone if cohort.run is run)
        paired_ns = sum(one.time_ns for pair in self.pairs for one in (pair.base, pair.new) if one.run is run)
        return lone_ns / (lone_ns + paired_ns or 1)

    def fails(self, limit_percent: float) -> bool:
        is_too_slow = any(pair.verdict == SLOWER and 100 * pair.share > limit_percent for pair in self.pairs)
        return is_too_slow or self.verdict == UNLIKE


def compare(base: Run, new: Run) -> Comparison:
    _require_one_depth(base, new)
    found, lone = partners(cohorts_of(base), cohorts_of(new))
    pairs = [Pair(pair, len(found)) for pair in found]
    return Comparison(base, new, sorted(pairs, key=lambda pair: (bool(pair.differences), -pair.time_ns)), lone)


def overall(verdicts: Container[str]) -> str:
    return next((verdict for verdict in (SLOWER, FASTER, SAME) if verdict in verdicts), UNLIKE)


def _require_one_depth(base: Run, new: Run) -> None:
    """Either run may hold a further stack, such as a vision tower."""
    before, after = ([group.first.depth for group in run.figures.groups] for run in (base, new))
    if before[0] not in after and after[0] not in before:
        raise Refusal(
            f"{new.name} (--trace) has {after[0]} layers, and {base.name} (--compare) has {before[0]}. "
            "Layers are compared by number, so pass two runs of one model, and of one pipeline stage."
        )


def _without_slow_half(cohort: Cohort, ranked: list[Span]) -> list[Span]:
    """If one of two steps stalls, their median is a time that no step took. Stalls only add, so the shorter counts."""
    low, high = (cohort.ledger.time_in(ranked[at]) for at in ((len(ranked) - 1) // 2, len(ranked) // 2))
    return ranked[: len(ranked) // 2] if high > _FAR_APART * low else ranked


def _tallied(ranked: list[Span]) -> list[Span]:
    """One step would bring its own noise to every cause."""
    middle = middle_half(ranked)
    return middle[:: ceil(len(middle) / _MOST_TALLIED)]


def _lengths_ns(sides: list[tuple[Cohort, list[Span]]]) -> list[list[int]]:
    return [list(map(cohort.ledger.time_in, spans)) for cohort, spans in sides]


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
