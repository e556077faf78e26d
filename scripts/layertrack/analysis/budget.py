"""Where a step's time goes: by stage, and inside or outside one row of guides. All are sums over the ledger.

Medians of the terms would not add up, so the figures are those of the median step: of an even number, the mean of
the middle two.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import not_
from statistics import mode
from typing import NamedTuple

from layertrack.analysis.groups import Size, by_time
from layertrack.analysis.idle import Idle, IdleCauses
from layertrack.analysis.ledger import Entry, Ledger, Span, Stage, Stretch
from layertrack.analysis.measure import Passes
from layertrack.analysis.middle import median_items
from layertrack.evidence.model import Pass
from layertrack.evidence.steps import timeline
from layertrack.trace.index import RowId

# These are named as a whole, so that their time does not depend on which of their passes have guides.
_WHOLE_STAGES = ("draft", "backward", "optimizer")
_FEWEST_RUNNING = 0.34  # of like steps must hold a stack for it to be typical; some of its passes may lack guides
_Key = tuple[str, str | None, bool]


@dataclass(frozen=True, eq=False)
class LikeSteps:
    """Steps of one phase and size on one GPU."""

    ledger: Ledger
    phase: str
    size: Size
    steps: list[timeline.Step]  # in order, with those of unknown length
    measured: list[Span]  # the steps of known length; where there is none, each step's own work
    stages: list[Stage]
    idle: Idle

    @property
    def is_length_known(self) -> bool:
        return any(step.end_ns is not None for step in self.steps)

    @property
    def is_step(self) -> bool:
        """With neither a length nor a stage it is only the capture's work, set-up and pauses included."""
        return self.is_length_known or any(stage.name != timeline.STAGES[timeline.OTHER] for stage in self.stages)

    @cached_property
    def is_partial(self) -> bool:
        """None of the measured steps is known to be whole, so nothing can be given as a share of one."""
        measured = set(self.measured)
        return all(step.may_be_partial for step in self.steps if self.ledger.span_of(step) in measured)

    @property
    def idle_ns(self) -> int:
        return self.idle.total_ns

    @property
    def total_ns(self) -> int:
        return sum(stage.own_ns for stage in self.stages) + self.idle_ns

    @property
    def communication_ns(self) -> int:
        return sum(stage.communication_ns for stage in self.stages)

    @property
    def totals_ns(self) -> list[int]:
        return sorted(map(self.ledger.time_in, self.measured))


class Work(NamedTuple):
    name: str  # a kernel's, a stack's or a stage's
    direction: str | None  # set for a stack
    is_stage: bool
    own_ns: int
    launches: int


class Step(NamedTuple):
    """A step, as one group of passes sees it."""

    total_ns: int
    layers_ns: int
    layers_idle_ns: int  # part of layers_ns
    outside_busy_ns: int
    outside_idle_ns: int
    outside: list[Work]  # the largest first
    totals_ns: list[int]  # of all the steps, sorted
    has_doubts: bool  # every step holds a guide in doubt


class Coverage(NamedTuple):
    pid: RowId
    span_ns: int  # from the GPU's first work to the end of its last
    busy_ns: int
    guided_ns: int
    outside: list[Work]

    @property
    def share(self) -> float:
        return self.guided_ns / (self.busy_ns or 1)


def like_steps(ledger: Ledger, causes: IdleCauses) -> Iterator[LikeSteps]:
    """Guides have no say in this, so a refusal gives the same groups."""
    stated: defaultdict[tuple[str, Size], list[timeline.Step]] = defaultdict(list)
    for step in ledger.steps:
        stated[step.phase, Size.of(step.name)].append(step)
    for (phase, size), alike in stated.items():
        for steps in [alike] if size.settles(phase) else _by_compute_time(alike, ledger):
            known = [step for step in steps if step.end_ns is not None]
            sound = known or [step for step in _uncut(steps, ledger) if not step.is_lost]
            whole = [step for step in sound if not step.may_be_partial]
            measured = list(map(ledger.span_of, whole or sound or steps))
            middle = _middle(measured)
            # The hole that lost records leave must not pass for idle time.
            idle = causes.of(ledger, middle if sound else [], per=len(middle))
            yield LikeSteps(ledger, phase, size, steps, measured, _mean_stages(ledger, middle), idle)


def _uncut(steps: list[timeline.Step], ledger: Ledger) -> list[timeline.Step]:
    """Of steps of unknown length. The capture's first is then only a remainder, so any other tells more."""
    return [step for step in steps if step is not ledger.steps[0]] or steps


def _by_compute_time(steps: list[timeline.Step], ledger: Ledger) -> list[list[timeline.Step]]:
    """A step that the capture cut has less work than its like, and must not make a group of its own."""
    times_ns = {at: ledger.compute_ns(ledger.span_of(step)) for at, step in enumerate(steps)}
    whole = {step.start_ns for step in [step for step in steps if step.end_ns is not None] or _uncut(steps, ledger)}
    groups = by_time({at: time_ns for at, time_ns in times_ns.items() if steps[at].start_ns in whole})
    usual_ns = [times_ns[group[len(group) // 2]] for group in groups]
    for at in times_ns.keys() - {at for group in groups for at in group}:
        distances_ns = [abs(time_ns - times_ns[at]) for time_ns in usual_ns]
        groups[distances_ns.index(min(distances_ns))].append(at)
    return [[steps[at] for at in sorted(group)] for group in groups]


def _middle(spans: Iterable[Span]) -> list[Span]:
    return median_items(sorted(spans, key=lambda span: span.length_ns))


def _mean_stages(ledger: Ledger, spans: list[Span]) -> list[Stage]:
    own_ns, exposed_ns = Counter[str](), Counter[str]()
    for stage in (stage for span in spans for stage in ledger.stages(span)):
        own_ns[stage.name] += stage.own_ns
        exposed_ns[stage.name] += stage.communication_ns
    return [Stage(name, own_ns[name] // len(spans), exposed_ns[name] // len(spans)) for name in own_ns]


def median_step(ledger: Ledger, alike: Sequence[Pass], row: Passes) -> Step | None:
    """Of the steps that hold passes of `alike`. `row` is all the passes in their row of guides."""
    held: defaultdict[Span, list[Pass]] = defaultdict(list)
    for found in alike:
        if (step := ledger.step_of_pass(found)) and step.end_ns is not None:
            held[ledger.span_of(step)].append(found)
    if not held:
        return None
    sound = [span for span, own in held.items() if not any(layer.doubt for found in own for layer in found.layers)]
    spans = sound or list(held)
    middle = _middle(spans)
    entries = [entry for span in middle for entry in ledger.entries(span)]
    is_inside = [bool(entry.guide and entry.guide.source in row) for entry in entries]
    passes = {entry.guide.source for entry in compress(entries, is_inside) if entry.guide}
    own_stages = Counter(entry.stage for entry in compress(entries, is_inside)).most_common(1)
    clipped = (_overlap(one.guide, span) for found in passes for one in row[found] for span in middle)
    total_ns = sum(span.length_ns for span in middle) // len(middle)
    idle_ns = sum(map(ledger.idle_in, middle)) // len(middle)
    busy_ns = sum(entry.own_ns for entry in compress(entries, is_inside)) // len(middle)
    layers_idle_ns = sum(map(ledger.idle_in, clipped)) // len(middle)
    whole = set(_WHOLE_STAGES).difference(dict(own_stages))
    return Step(
        total_ns,
        busy_ns + layers_idle_ns,
        layers_idle_ns,
        total_ns - idle_ns - busy_ns,
        idle_ns - layers_idle_ns,
        _ranked(compress(entries, map(not_, is_inside)), lambda entry: _name_of(entry, whole), per=len(middle)),
        sorted(span.length_ns for span in spans),
        not sound,
    )


class Runs(NamedTuple):
    """How a group of passes stands to the steps that hold most of them."""

    steps: LikeSteps | None
    per_step: float  # 0 where the typical step has none, as with a decoder that runs once after the loop
    is_only_pass: bool  # no step holds another pass of its row


class RunCounter:
    """Of all the passes in one row of guides."""

    def __init__(self, ledger: Ledger, row: Passes, steps: list[LikeSteps]) -> None:
        self._span_of = {found: ledger.span_of(step) for found in row if (step := ledger.step_of_pass(found))}
        self._passes_in = Counter(self._span_of.values())
        self._like_of = {ledger.span_of(step): like for like in steps if like.ledger is ledger for step in like.steps}

    def of(self, alike: Sequence[Pass]) -> Runs:
        held = [self._span_of[found] for found in alike if found in self._span_of]
        if not held:
            return Runs(None, 0, True)
        like = mode(self._like_of[span] for span in held)
        running = {span for span in like.measured if span in self._passes_in}
        is_typical = not like.is_partial and len(running) >= _FEWEST_RUNNING * len(like.measured)
        per_step = sum(span in running for span in held) / len(running) if is_typical else 0
        return Runs(like, per_step, all(self._passes_in[span] == 1 for span in held))


def _overlap(first: Stretch, second: Span) -> Span:
    start_ns = max(first.start_ns, second.start_ns)
    return Span(start_ns, max(min(first.end_ns, second.end_ns), start_ns))


def coverage_of(ledger: Ledger) -> Coverage:
    unguided = compress(range(len(ledger.work)), map(not_, ledger.guide_of))
    entries = (Entry(at, ledger.work[at], ledger.stage_at(at), None, ledger.own_ns[at]) for at in unguided)
    outside = _ranked(entries, lambda entry: (entry.event.name, None, False))
    busy_ns = sum(ledger.own_ns)
    guided_ns = busy_ns - sum(work.own_ns for work in outside)
    return Coverage(ledger.pid, ledger.time_in(ledger.whole()), busy_ns, guided_ns, outside)


def _name_of(entry: Entry, whole_stages: set[str]) -> _Key:
    if entry.stage in whole_stages:
        return entry.stage, None, True
    if entry.guide:
        return entry.guide.source.stack, entry.guide.source.direction, False
    return entry.event.name, None, False


def _ranked(entries: Iterable[Entry], key_of: Callable[[Entry], _Key], per: int = 1) -> list[Work]:
    times_ns, launches = Counter[_Key](), Counter[_Key]()
    for entry in entries:
        key = key_of(entry)
        times_ns[key] += entry.own_ns
        launches[key] += 1
    return [Work(*key, time_ns // per, -(-launches[key] // per)) for key, time_ns in times_ns.most_common()]
