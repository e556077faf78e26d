"""Give numbers to the whole passes that have a known depth, and say what is left."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from layertrack.evidence.cadence.direction import Direction, mirrors
from layertrack.evidence.cadence.faults import Code, Fault
from layertrack.evidence.cadence.sighting import Sighting
from layertrack.evidence.cadence.survey import Survey, landmarks
from layertrack.evidence.chain import REPLAY
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings, LeftOut, Pass
from layertrack.evidence.names import POINTWISE
from layertrack.trace.index import Gpu, GpuEvent

# Prefill and decode run other GEMMs and attention, but the same norms, rotary embedding and activation.
_SHARED_NAMES, _SHARED_SHARE = 2, 0.2
_WORTH_LISTING = 0.1  # of the longest sighting's time, for a run that is of no labelled stack
_MOST_STACKS = 8  # of one depth


@dataclass(frozen=True)
class Candidate:
    """A repeat count. It shows what the depth might be, and is no evidence of it."""

    depth: int
    runs: int
    kernels: list[str]
    gpu_time_ns: int
    is_a_replay: bool
    first_run: tuple[Gpu, Pass]  # only to suggest anchors from

    def __str__(self) -> str:
        kernels = f"; {', '.join(self.kernels)}" if self.kernels else ""
        return f"{self.depth} ({self.runs} {'run' if self.runs == 1 else 'runs'}{kernels})"


@dataclass
class _Stack:
    """A model's layers, known by their kernels."""

    kernel_names: frozenset[str]
    phase: str
    depth: Depth | None = None  # where labelled passes have shown it
    sightings: list[Sighting] = field(default_factory=list)


class Labeller:
    def __init__(
        self, survey: Survey, stated: list[Depth], proven: Collection[Pass], taken: Collection[GpuEvent]
    ) -> None:
        """The `proven` passes show the depth of their own model. `taken` work is labelled already."""
        self._survey, self._stated, self._proven, self._taken = survey, stated, proven, taken
        self._passes: dict[Sighting, Pass] = {}

    def findings(self, listed: Collection[GpuEvent]) -> Findings:
        """`listed` work is already listed as left out."""
        survey, end = self._survey, 0
        free = [own for own in survey.whole() if own.first_mark not in self._taken]
        known = {depth.layers for depth in self._stated} | {found.depth for found in self._proven}
        depths = {own: depth for layers in known for own, depth in self._depths_of(free, layers)}
        # Of close rivals that both fit, the outer one is the stack.
        for own in sorted(depths, key=lambda own: (own.edges[0], -own.edges[-1])):
            if own.edges[1] > end:
                self._passes[own], end = survey.pass_of(own, depths[own]), own.edges[-1]
        drafts = self._shallow_passes()
        findings = Findings(list(self._passes.values()), list(self._left_out(listed, drafts)))
        if steps := survey.chain.draft_steps:
            findings.notes.append(
                f"The draft steps of speculative decoding ({len(steps)}) carry no guides. "
                f"Their kernels take {steps.total() / 1e6:,.2f} ms in all."
            )
        elif drafts or (not findings.left_out and survey.short_passes_between(list(self._passes))):
            findings.notes.append(
                "The layers' kernels also run between the passes, as a draft model's do, without guides."
            )
        return findings

    def backward_passes(self) -> list[tuple[Pass, Pass]]:
        """Each with the forward pass before it, whose depth it has. Its layers are numbered as they ran."""
        survey, waiting, pairs = self._survey, defaultdict[int, list[Sighting]](list), []
        for own in survey.sightings:
            depth = own.reading.depth
            if own in self._passes:
                waiting[depth].append(own)
            elif survey.directions[own] is Direction.BACKWARD and waiting[depth]:
                earlier = waiting[depth].pop()
                if not survey.faults[own] and mirrors(own.reading, earlier.reading):
                    forward = self._passes[earlier]
                    pairs.append((forward, survey.pass_of(own, Depth(depth, "its forward pass", forward.stack))))
        return pairs

    def backward_runs(self) -> int:
        """How many there are of about a labelled stack's depth, whether or not they can be labelled."""
        depths = {found.depth for found in self._passes.values()}
        return sum(
            direction is Direction.BACKWARD and any(depth < 2 * own.reading.depth < 3 * depth for depth in depths)
            for own, direction in self._survey.directions.items()
        )

    def candidates(self) -> list[Candidate]:
        by_depth: defaultdict[int, list[Sighting]] = defaultdict(list)
        for own in self._survey.whole():
            by_depth[own.reading.depth] += [own] * (own not in self._passes and own.first_mark not in self._taken)
        return [
            Candidate(
                depth,
                len(runs),
                landmarks(runs[0].reading)[:3],
                sum(own.wall_ns for own in runs),
                runs[0].frame.opened_by == REPLAY,
                (self._survey.chain.gpu, self._survey.pass_of(runs[0], Depth(depth, "its own count"))),
            )
            for depth, runs in by_depth.items()
            if runs
        ]

    def _depths_of(self, sightings: list[Sighting], layers: int) -> Iterator[tuple[Sighting, Depth]]:
        """Each stack of a stated depth gets a name of its own, in the order in which they run: a tower first."""
        stated = sorted(
            (depth for depth in self._stated if depth.layers == layers), key=lambda depth: not depth.is_tower
        )
        stacks = self._stacks_of([own for own in sightings if own.reading.depth == layers], layers, len(stated))
        if len(stacks) == 1 < len(stated):  # nothing says which of them it is
            stated = [replace(stated[-1], stack="layers")]
        for number, stack in enumerate(stacks):
            if stack.depth or stated:
                numbered = stated[number:] or [replace(own, stack=f"{own.stack} {number + 1}") for own in stated[-1:]]
                depth = stack.depth or numbered[0]
                yield from ((own, depth) for own in stack.sightings)

    def _stacks_of(self, sightings: list[Sighting], layers: int, stated: int) -> list[_Stack]:
        samples = {(found.stack, found.phase): found for found in self._proven if found.depth == layers}.values()
        stacks = [
            _Stack(
                frozenset(event.name for event in found.work() if event.category == "kernel"),
                found.phase,
                Depth(layers, f"the {found.stack} passes labelled by {found.method}", found.stack),
            )
            for found in samples
        ]
        for own in sightings:
            names, phase = own.reading.kernel_names, own.chain.host.phase_of(own.first_mark.launch)
            # An encoder and a decoder share many kernels, so where a config has both, only near-equals are one stack.
            enough = 1 - _SHARED_SHARE if len(stacks) < stated else _SHARED_SHARE
            nearest = max(stacks, key=lambda stack: _shared(names, stack.kernel_names), default=None)
            if not nearest or _shared(names, nearest.kernel_names) < enough:
                # Compiled prefill and decode may share no name at all, but two stacks would run in the same phase.
                is_new_phase = stated and all(stack.phase != phase for stack in stacks)
                if not nearest or not (is_new_phase or len(stacks) >= _MOST_STACKS):
                    stacks.append(nearest := _Stack(names, phase))
            nearest.sightings.append(own)
        return stacks

    def _shallow_passes(self) -> set[Sighting]:
        """Whole passes of a labelled stack's kernels that have the same few layers every time, as a draft model's."""
        found = set()
        for model in self._survey.models:
            depth = max((own.reading.depth for own in model if own in self._passes), default=0)
            whole = [own for own in model if 2 * own.reading.depth <= depth and not self._survey.faults[own]]
            counts = Counter(own.reading.depth for own in whole)
            found |= {own for own in whole if counts[own.reading.depth] > 1 and own not in self._passes}
        return found

    def _left_out(self, listed: Collection[GpuEvent], drafts: Collection[Sighting]) -> Iterator[LeftOut]:
        """One entry for each pass, in however many parts it was seen."""
        survey = self._survey
        longest_ns = max((own.wall_ns for own in survey.sightings), default=0)
        for model in survey.models:
            labelled = Counter((found.stack, found.depth) for own in model if (found := self._passes.get(own)))
            stack, depth = max(labelled, key=labelled.__getitem__, default=("layers", 0))
            in_order = sorted(
                (own for own in model if not own.reading.has_a_rival and own not in drafts),
                key=lambda own: own.edges[0],
            )
            for earlier, own in zip([None, *in_order], in_order, strict=False):
                fault = survey.faults[own] or (Fault(Code.OTHER_DEPTH, depth) if depth else None)
                if not fault or fault.code is Code.DRAFT_STEPS or survey.directions[own] is Direction.BACKWARD:
                    continue
                is_accounted_for = own in self._passes or own.first_mark in self._taken or own.has_a_mark_in(listed)
                is_news = not (is_accounted_for or (earlier and _are_parts_of_one_pass(earlier, own)))
                if is_news and (depth or own.wall_ns >= _WORTH_LISTING * longest_ns):
                    reason = f"a run of {own.reading.depth} layers: {fault.cause}"
                    yield LeftOut(own.chain.gpu.pid, stack, own.span_ns[0], reason, fault.advice)


@lru_cache(64)  # most passes have the same names
def _shared(own: frozenset[str], other: frozenset[str]) -> float:
    """The share of a stack's kernel names that another has. PyTorch's own small kernels serve every model."""
    telling = {name for name in own if not POINTWISE.search(name)}
    shared = len(telling & other)
    return shared / len(telling) if shared >= _SHARED_NAMES else 0


def _are_parts_of_one_pass(earlier: Sighting, later: Sighting) -> bool:
    """Lost kernels can part a run in two."""
    is_near = later.edges[0] - earlier.edges[-1] < 3 * len(later.reading.usual)
    return earlier.frame is later.frame and is_near and not (earlier.end_shown_by and later.start_shown_by)
