"""Say what evidence is missing, and how to get it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from layertrack.evidence.cadence.passes import pass_of
from layertrack.evidence.cadence.runs import Cadence
from layertrack.evidence.depth import Depth
from layertrack.evidence.host import Spans
from layertrack.evidence.model import LeftOut, Pass
from layertrack.trace.index import MODULE_PREFIX, Gpu, RowId, TraceIndex

_MOST_LISTED = 4
_COMPACT_ALONE = "compact_gpu_tracks.py still gives a compact view without labels."
_STAGE_HINT = (
    "If this trace is one pipeline stage, pass the stage's own --num-layers and --first-layer, "
    "from the deployment's settings. Otherwise the config is another model's: find the right one."
)


@dataclass
class Candidate:
    """A repeat count. It shows what the depth might be, and is no evidence of it."""

    depth: int
    runs: int
    kernels: list[str]
    gpu_time_ns: int
    first_run: tuple[Gpu, Pass]  # only to suggest anchors from

    def __str__(self) -> str:
        return f"{self.depth} ({self.runs} run(s); {', '.join(self.kernels)})"


def candidates_of(cadences: list[Cadence], labelled: Mapping[RowId, Spans[Pass]]) -> list[Candidate]:
    candidates: dict[int, Candidate] = {}
    for cadence in cadences:
        spans = labelled.get(cadence.sequence.gpu.pid)
        for run in cadence.runs:
            if not run.fault and not (spans and spans.at(cadence.sequence.kernels[run.edges[1]].start_ns)):
                if run.depth not in candidates:
                    first_run = cadence.sequence.gpu, pass_of(run, Depth(run.depth, "its own count"))
                    candidates[run.depth] = Candidate(run.depth, 0, run.short_landmarks(3), 0, first_run)
                candidate = candidates[run.depth]
                candidate.runs += 1
                candidate.gpu_time_ns += int(run.layer_time_ns() * run.depth)
    return sorted(candidates.values(), key=lambda candidate: -candidate.gpu_time_ns)[:_MOST_LISTED]


def depth_misfit(depths: list[Depth], passes: list[Pass], candidates: list[Candidate]) -> str:
    stacks = {found.stack: found.depth for found in passes}
    shown = ", ".join(f"{depth} {stack}" for stack, depth in list(stacks.items())[:_MOST_LISTED])
    unscoped = f" Other kernels repeat {_listed(candidates)}." if candidates else ""
    advice = "Check that the depth is this model's, or leave it out; --layer-scope chooses other scopes."
    if depths[0].from_config and depths[0].layers > max(stacks.values()):
        advice = _STAGE_HINT
    return f"{_stated(depths)} fits no stack: the trace shows {shown} layers.{unscoped} {advice}"


def nothing_holds(index: TraceIndex, depths: list[Depth], left_out: list[LeftOut], candidates: list[Candidate]) -> str:
    reasons = Counter(entry.reason for entry in left_out).most_common(_MOST_LISTED)
    listed = "".join(f"\n  {count} left out: {reason}." for reason, count in reasons)
    has_modules = any(scope.name.startswith(MODULE_PREFIX) for t in index.threads.values() for scope in t.scopes)
    other_scopes = " If some of its module scopes are the layers, name them with --layer-scope." * has_modules
    if not index.gpus and not left_out:
        return (
            "the trace has no GPU work, and no stack of layer scopes. "
            f"Capture it with CUDA activity and with_stack=True.{other_scopes}"
        )
    if reasons and all("against --first-layer" in reason for reason, _ in reasons):
        return f"the trace contradicts --first-layer.{listed}\nCheck it against the deployment's pipeline split."
    if any("--first-layer" in reason for reason, _ in reasons):
        return (
            f"the number of the first layer is not known.{listed}\n"
            "Take it from the deployment's pipeline split, or ask whoever ran it. If the run had no pipeline stages, "
            "that number is 0."
        )
    if candidates and not depths:
        return (
            f"the trace has no usable layer scopes, and the model's depth is not known.{listed}\n"
            f"Candidate depths: {_listed(candidates)}. These are repeat counts, not evidence.\n"
            "Pass the model's config.json with --config, a depth known from the model's source with --num-layers, "
            f"or a scoped run with --reference-trace. {_COMPACT_ALONE}"
        )
    if candidates:
        advice = "Check where the depth came from, and pass this model's own config; do not try other depths."
        if depths[0].layers > candidates[0].depth:
            advice = _STAGE_HINT if depths[0].from_config else f"{advice} A pipeline stage has a depth of its own."
        return (
            f"{_stated(depths)} fits no whole pass.{listed}\n"
            f"Whole runs repeat {_listed(candidates)}. These are counts, not evidence.\n{advice} {_COMPACT_ALONE}"
        )
    if left_out and all("--" in reason for reason, _ in reasons):  # each reason names its own way on
        return f"no pass can be labelled yet.{listed}"
    if left_out:
        return f"no pass is whole.{listed}\nCapture at least two full steps, so that one is whole. {_COMPACT_ALONE}"
    wanted = f"{_stated(depths)} fits nothing: " if depths else ""
    return (
        f"{wanted}the trace has no layer scopes, and no whole run of kernels that recur once a layer. "
        f"Capture whole steps with with_stack=True, or pass a scoped run with --reference-trace."
        f"{other_scopes} {_COMPACT_ALONE}"
    )


def _stated(depths: list[Depth]) -> str:
    return "the depth " + " or ".join(f"{depth.layers} from {depth.source}" for depth in depths[:_MOST_LISTED])


def _listed(candidates: list[Candidate]) -> str:
    return "; ".join(map(str, candidates))
