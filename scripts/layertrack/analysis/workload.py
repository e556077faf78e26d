"""What work each step of a run did, as far as the trace tells, and the steps sorted by it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

from layertrack.analysis.budget import LikeSteps
from layertrack.analysis.figures import Figures, Group
from layertrack.analysis.ledger import Ledger
from layertrack.analysis.measure import Measured
from layertrack.evidence.model import UNKNOWN_PHASE, LeftOut, Pass
from layertrack.evidence.steps.timeline import Step
from layertrack.trace.index import RowId, TraceIndex
from layertrack.trace.input_dims import Attention, Gemm, InputDims
from layertrack.view.guides import Guide

LIKE_CONTEXT = 1.1  # the longer over the shorter: a context grows with every step, so two are never quite equal
_SAME_PHASE = {"extend": "prefill"}  # SGLang's word and vLLM's
_LAYERS_READ = 4  # for their shapes: a hybrid model has full attention in every fourth


@dataclass(eq=False)
class Run:
    name: str
    trace: TraceIndex
    figures: Figures
    left_out: list[LeftOut]

    @cached_property
    def names_phases(self) -> bool:
        """Then a step without one is most likely what the capture's edge left of a step."""
        return any(like.phase != UNKNOWN_PHASE for like in self.figures.steps)

    @cached_property
    def group_of(self) -> dict[Pass, Group]:
        return {found: group for group in self.figures.groups for found in group.passes}

    @cached_property
    def measured(self) -> dict[Guide, Measured]:
        return {row.guide: row for row in self.figures.guides()}

    def passes_in(self, ledger: Ledger, time_ns: int) -> list[Pass]:
        """Of the step that runs at this time, in order."""
        step = ledger.step_at(time_ns)
        return self._by_step.get((ledger.pid, step.start_ns), []) if step else []

    @cached_property
    def _by_step(self) -> dict[tuple[RowId, int], list[Pass]]:
        held = defaultdict(list)
        for found in sorted(self.group_of, key=lambda found: found.start_ns):
            if not found.host_thread and (step := self.figures.ledgers[found.pid].step_of_pass(found)):
                held[found.pid, step.start_ns].append(found)
        return held


class Load(NamedTuple):
    """What must be equal for two steps to be alike. None is what the trace does not tell."""

    phase: str | None
    batch: int | None
    tokens: int | None
    rows: int | None  # of the layers' GEMMs, by their recorded shapes
    passes: int | None  # of the main stack, in one step: micro-batches


class Sample(NamedTuple):
    step: Step
    passes: list[Pass]
    context: int | None  # tokens, summed over the requests


class Cohort(NamedTuple):
    """The steps of one run that did the same work."""

    run: Run
    ledger: Ledger
    load: Load
    weights: frozenset[tuple[int, int]]  # N and K of the layers' GEMMs, where shapes are recorded
    samples: list[Sample]
    main: Group | None  # of the passes that take most of a step

    @property
    def phase(self) -> str:
        """In the run's own word."""
        return self.samples[0].step.phase

    @property
    def contexts(self) -> list[int]:
        return sorted(sample.context for sample in self.samples if sample.context)

    @property
    def context(self) -> int | None:
        return median_low(contexts) if (contexts := self.contexts) else None

    @property
    def time_ns(self) -> int:
        return sum(self.ledger.time_in(self.ledger.span_of(sample.step)) for sample in self.samples)


def cohorts_of(run: Run) -> list[Cohort]:
    """Those with the most time first."""
    same: dict[object, Cohort] = {}
    for like in run.figures.steps:
        for key, cohort in _each_step(run, like):
            if same.setdefault(key, cohort) is not cohort:
                same[key].samples.extend(cohort.samples)
    found_cohorts = [_without_doubts(part) for cohort in same.values() for part in _by_context(cohort)]
    return sorted(found_cohorts, key=lambda cohort: -cohort.time_ns)


def _each_step(run: Run, like: LikeSteps) -> Iterator[tuple[object, Cohort]]:
    """Each step by itself, and what it shares with its like."""
    ledger, dims = like.ledger, InputDims(run.trace)
    steps = [(step, run.passes_in(ledger, step.start_ns)) for step in like.steps if not step.is_lost]
    mains = [_main_passes(passes) for _, passes in steps]
    most = max(map(len, mains), default=0)
    for (step, passes), main in zip(steps, mains, strict=True):
        # Without its length or all of its passes, nothing shows that a step is whole.
        is_cut = step.end_ns is None and (len(main) < max(most, 1) or _holds_left_out(run, ledger, step, main[0]))
        if is_cut or (most and not main):
            continue
        rows, weights, keys = _shapes(main[0], dims) if main else (None, frozenset[tuple[int, int]](), None)
        phase = _SAME_PHASE.get(step.phase, step.phase) if run.names_phases else None
        load, group = Load(phase, *like.size, rows, most or None), run.group_of[main[0]] if main else None
        # Where no size is stated, the passes' own kernels and times have told long from short.
        mark = None if like.size.settles(like.phase) else group.first if group else like.steps[0].start_ns
        sample = Sample(step, passes, (step.name and step.name.context) or keys)
        yield (ledger.pid, load, weights, mark), Cohort(run, ledger, load, weights, [sample], group)


def _holds_left_out(run: Run, ledger: Ledger, step: Step, first: Pass) -> bool:
    """A backward pass after this one may well be cut: it is measured only if both runs show all of it."""
    end_ns = ledger.span_of(step).end_ns
    return any(
        (entry.pid, entry.stack) == (first.pid, first.stack)
        and step.start_ns <= entry.start_ns < (end_ns if entry.direction == "forward" else first.start_ns)
        for entry in run.left_out
    )


def _without_doubts(cohort: Cohort) -> Cohort:
    """Such a step may lack kernels, so it counts only if there is no other. A compiled backward is always in doubt."""
    sound = [s for s in cohort.samples if not any(layer.doubt for p in _main_passes(s.passes) for layer in p.layers)]
    return cohort._replace(samples=sound or cohort.samples)


def _main_passes(passes: list[Pass]) -> list[Pass]:
    forward, times_ns = [found for found in passes if found.direction == "forward"], Counter[str]()
    for found in forward:
        times_ns[found.stack] += found.end_ns - found.start_ns
    return [found for stack, _ in times_ns.most_common(1) for found in forward if found.stack == stack]


def _shapes(found: Pass, dims: InputDims) -> tuple[int | None, frozenset[tuple[int, int]], int | None]:
    """The rows that most of a layer's weights meet (an expert meets only some), those weights, and the context."""
    start = max(len(found.layers) - _LAYERS_READ, 0) // 2
    events = (event for layer in found.layers[start : start + _LAYERS_READ] for event in layer.work)
    shapes = {call.shape for event in events if (call := dims.of(event.launch))}
    weights: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
    for shape in shapes:
        if isinstance(shape, Gemm) and shape.batch == 1:
            weights[shape.m].add((shape.n, shape.k))
    rows = max(weights, key=lambda m: (len(weights[m]), m), default=None)
    keys = max((shape.batch * shape.keys for shape in shapes if isinstance(shape, Attention)), default=None)
    return rows, frozenset(weights[rows] if rows else ()), keys


def _by_context(cohort: Cohort) -> list[Cohort]:
    """A context that grows step by step stays in one piece."""
    pieces: list[list[Sample]] = []
    for sample in sorted(cohort.samples, key=lambda sample: (sample.context or 0, sample.step.start_ns)):
        if pieces and (sample.context or 0) <= LIKE_CONTEXT * (pieces[-1][-1].context or 0):
            pieces[-1].append(sample)
        else:
            pieces.append([sample])
    return [cohort._replace(samples=samples) for samples in pieces]
