"""Give numbers to the whole passes that have a known depth, and say what is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from layertrack.evidence.cadence.direction import Direction
from layertrack.evidence.cadence.left_out import failed_passes
from layertrack.evidence.cadence.sighting import Sighting
from layertrack.evidence.cadence.survey import Survey, landmarks
from layertrack.evidence.chain import REPLAY
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings, Pass
from layertrack.evidence.names import POINTWISE
from layertrack.trace.index import Gpu, GpuEvent

# Prefill and decode run other GEMMs and attention, but the same norms, rotary embedding and activation.
_SHARED_NAMES, _SHARED_SHARE = 2, 0.2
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
        layers = "one layer" if self.depth == 1 else f"{self.depth} layers"
        return f"{layers} in {'one pass' if self.runs == 1 else f'each of {self.runs:,} passes'}"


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
        self.survey, self._stated, self._proven, self._taken = survey, stated, proven, taken
        self.passes: dict[Sighting, Pass] = {}

    def findings(self, listed: Collection[GpuEvent]) -> Findings:
        """`listed` work is already listed as left out."""
        survey, end = self.survey, 0
        free = [own for own in survey.whole() if own.first_mark not in self._taken]
        known = {depth.layers for depth in self._stated} | {found.depth for found in self._proven}
        depths = {own: depth for layers in known for own, depth in self._depths_of(free, layers)}
        # Of close rivals that both fit, the outer one is the stack.
        for own in sorted(depths, key=lambda own: (own.edges[0], -own.edges[-1])):
            if own.edges[1] > end:
                self.passes[own], end = survey.pass_of(own, depths[own]), own.edges[-1]
        return Findings(list(self.passes.values()), list(failed_passes(survey, self.passes, self._taken, listed)))

    def repeats_without_guides(self) -> Iterator[tuple[int, int]]:
        """The count and the kernel time of each model whose forward passes, whole or not, have no guides."""
        survey = self.survey
        for model in survey.models:
            runs = [own for own in model if survey.directions[own] is Direction.FORWARD and not own.reading.has_a_rival]
            if runs and not any(own in self.passes or own.first_mark in self._taken for own in model):
                yield runs[0].reading.depth, sum(own.kernel_ns for own in runs)

    def candidates(self) -> list[Candidate]:
        by_depth: defaultdict[int, list[Sighting]] = defaultdict(list)
        for own in self.survey.whole():
            by_depth[own.reading.depth] += [own] * (own not in self.passes and own.first_mark not in self._taken)
        return [
            Candidate(
                depth,
                len(runs),
                landmarks(runs[0].reading)[:3],
                sum(own.kernel_ns for own in runs),
                runs[0].frame.opened_by == REPLAY,
                (self.survey.chain.gpu, self.survey.pass_of(runs[0], Depth(depth, "its own count"))),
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


@lru_cache(64)  # most passes have the same names
def _shared(own: frozenset[str], other: frozenset[str]) -> float:
    """The share of a stack's kernel names that another has. PyTorch's own small kernels serve every model."""
    telling = {name for name in own if not POINTWISE.search(name)}
    shared = len(telling & other)
    return shared / len(telling) if shared >= _SHARED_NAMES else 0
