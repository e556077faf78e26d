"""Turn the runs that have a known depth into passes."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from layertrack.evidence.cadence.direction import BACKWARD
from layertrack.evidence.cadence.run import Run
from layertrack.evidence.cadence.runs import Cadence
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.stretches import FEWEST_LAYERS
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings, Layer, LeftOut, Pass
from layertrack.trace.index import GpuEvent

_FEWEST_TO_MENTION = 4  # shorter repeats are common outside any stack


@dataclass(frozen=True)
class KnownDepth:
    depth: Depth
    kernel_names: frozenset[str] | None = None  # of the labelled pass that shows the depth

    def applies_to(self, run: Run) -> bool:
        names = (run.shape.sequence.names[code] for code in run.shape.vocabulary)
        same_model = self.kernel_names is None or not self.kernel_names.isdisjoint(names)
        return run.depth == self.depth.layers and same_model


def has_a_cadence(found: Pass) -> bool:
    """Blocks with no kernel that runs once in each are not what a cadence counts, so their depth says nothing."""
    return len(once_in_each_layer(found)) > 0


def once_in_each_layer(found: Pass) -> list[str]:
    counts = [Counter(event.name for event in layer.work if event.category == "kernel") for layer in found.layers]
    return [name for name in counts[0] if all(count[name] == 1 for count in counts)]


def cadence_passes(
    cadence: Cadence, known: Collection[KnownDepth], taken: Collection[GpuEvent], listed: Collection[GpuEvent]
) -> Findings:
    """`taken` work is labelled already; `listed` work is already listed as left out."""
    findings, sequence = Findings(), cadence.sequence
    labelled: dict[object, tuple[Run, Depth]] = {}
    rest = []
    for run in cadence.runs:
        if sequence.kernels[run.stretch.positions[0]] in taken:
            continue
        depth = next((entry.depth for entry in known if entry.applies_to(run)), None)
        if depth and not run.fault:
            findings.passes.append(pass_of(run, depth))
            labelled[run.shape] = run, depth
        elif not any(sequence.kernels[position] in listed for position in run.stretch.positions):
            rest.append((run, depth))
    for run, depth in rest:
        depth = depth or next((own for other, own in labelled.values() if run.is_like(other)), None)
        if depth or (run.fault not in (None, BACKWARD) and run.depth >= _FEWEST_TO_MENTION):
            reason = f"a run of {run.depth} layers: {run.fault or f'the depth is {depth and depth.layers}'}"
            start_ns = sequence.kernels[run.edges[0]].start_ns
            findings.left_out.append(LeftOut(sequence.gpu.pid, depth.stack if depth else "layers", start_ns, reason))
    if strays := _stray_layers(cadence, [run for run, _ in labelled.values()]):
        findings.notes.append(
            f"The layers' kernels also run in at least {strays} short pass(es) beside the labelled ones, "
            "as a draft model's do in speculative decoding. Those carry no guides."
        )
    return findings


def _stray_layers(cadence: Cadence, runs: list[Run]) -> int:
    """Stretches too short to be a run. Most landmarks must agree, since a head may use one of them."""
    last = len(cadence.sequence.text)
    counts = [
        sum(len(s.positions) < FEWEST_LAYERS and s.start > 0 and s.end < last for s in cadence.stretches.of(code))
        for run in runs[-1:]
        for code in run.landmark_codes()
    ]
    return sorted(counts)[(len(counts) - 1) // 2] if counts else 0


def pass_of(run: Run, depth: Depth) -> Pass:
    sequence = run.shape.sequence
    evidence = (
        f"depth {run.depth} from {depth.source}; start shown by {run.start_shown_by}, "
        f"end by {run.end_shown_by}; {len(run.landmark_codes())} kernels recur once a layer"
    )
    return Pass(
        sequence.gpu.pid,
        depth.stack,
        "cadence",
        layers_between(sequence, run.edges),
        run.depth,
        evidence,
        sequence.host.phase_of(sequence.kernels[run.stretch.positions[0]].launch),
        landmarks=run.short_landmarks(6),
        uncertain_kernels=run.uncertain_kernels,
    )


def layers_between(sequence: Sequence, edges: list[int]) -> list[Layer]:
    """Copies and side streams' kernels go to the layer in which they start."""
    kernels, work, start_of = sequence.kernels, sequence.gpu.work, attrgetter("start_ns")
    last_end_ns = max(kernel.end_ns for kernel in kernels[edges[-2] : edges[-1]])
    if edges[-1] < len(kernels):
        last_end_ns = min(last_end_ns, kernels[edges[-1]].start_ns)
    times_ns = [*(kernels[edge].start_ns for edge in edges[:-1]), max(last_end_ns, kernels[edges[-1] - 1].start_ns + 1)]
    cuts = [bisect_left(work, time_ns, key=start_of) for time_ns in times_ns]
    layers = []
    for number, (first, end) in enumerate(pairwise(cuts)):
        own = [event for event in work[first:end] if event not in sequence.bystanders]
        own = own or kernels[edges[number] : edges[number + 1]]
        layers.append(Layer(number, times_ns[number], max(event.end_ns for event in own), own))
    layers[-1].end_ns = max(kernel.end_ns for kernel in kernels[edges[-2] : edges[-1]])
    return layers
