"""Say what was seen, what evidence is missing, and how to get it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from layertrack.evidence.cadence import RECORD_AGAIN, Candidate
from layertrack.evidence.chain import FEWEST_LAYERS
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import LeftOut, Pass
from layertrack.trace.index import MODULE_PREFIX, TraceIndex

_MOST_LISTED = 4
_COMPACT_ALONE = "compact_gpu_tracks.py still gives a compact view without labels."
_STAGE = "If this trace is one pipeline stage, pass the stage's own --num-layers and --first-layer."
_OTHER_EVIDENCE = "capture with with_stack=True, pass an eager run as --reference-trace, or name an anchor kernel"


def main_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """One for each depth over all GPUs, the heaviest first."""
    merged: dict[int, Candidate] = {}
    for own in candidates:
        if other := merged.get(own.depth):
            own = replace(other, runs=other.runs + own.runs, gpu_time_ns=other.gpu_time_ns + own.gpu_time_ns)
        merged[own.depth] = own
    return sorted(merged.values(), key=lambda candidate: -candidate.gpu_time_ns)[:_MOST_LISTED]


def depth_misfit(depths: list[Depth], passes: list[Pass], candidates: list[Candidate]) -> str:
    stacks = {found.stack: found.depth for found in passes}
    shown = ", ".join(f"{depth} {stack}" for stack, depth in list(stacks.items())[:_MOST_LISTED])
    unscoped = f" Other kernels repeat {_listed(candidates)}." if candidates else ""
    advice = "Check that the depth is this model's. If it is, layers may be missing from the record: capture again."
    if depths[0].layers > max(stacks.values()):
        advice = f"{_STAGE} Otherwise c{advice[1:]}"
    return (
        f"{_stated(depths)} fits no stack: the trace shows {shown} layers.{unscoped} {advice} "
        "--layer-scope chooses other scopes."
    )


def nothing_holds(
    index: TraceIndex, depths: list[Depth], left_out: list[LeftOut], candidates: list[Candidate]
) -> list[str]:
    """The finding, then each reason for leaving a pass out, then the ways on."""
    reasons = Counter(entry.reason for entry in left_out).most_common(_MOST_LISTED)
    listed = [f"  {count} left out: {reason}." for reason, count in reasons]
    advice = list(dict.fromkeys(entry.advice for entry in left_out if entry.advice))[:_MOST_LISTED]
    if not index.gpus and not left_out:
        finding = "the trace has no GPU work, and no stack of layer scopes."
        return [f"{finding} Capture it with CUDA activity and with_stack=True.{_other_scopes(index)}"]
    finding, *ways_on = _finding(index, depths, bool(left_out), candidates)
    return [finding, *listed, *advice, *ways_on, _COMPACT_ALONE]


def _finding(index: TraceIndex, depths: list[Depth], has_left_out: bool, candidates: list[Candidate]) -> list[str]:
    if depths and all(depth.layers < FEWEST_LAYERS for depth in depths):
        return [
            f"{_stated(depths)} is too shallow to be found from the order of kernels, which needs three layers.",
            f"To label it, {_OTHER_EVIDENCE} with --anchor-regex.",
        ]
    if candidates and not depths:
        return [
            "the trace has no usable layer scopes, and the model's depth is not known.",
            f"Candidate depths: {_listed(candidates)}. These are repeat counts, not evidence.",
            "Pass the model's config.json with --config, a depth known from the model's source with --num-layers, "
            "or a scoped run with --reference-trace.",
        ]
    if candidates:
        return [
            f"{_stated(depths)} fits no whole pass.",
            f"Whole runs repeat {_listed(candidates)}. These are counts, not evidence: do not try them as the depth.",
            *_why_another_count(depths[0], candidates[0]),
        ]
    if has_left_out:
        return ["no pass can be labelled."]
    empty_replays = [
        call for t in index.threads.values() for call in t.launches if "GraphLaunch" in call.name and not call.work
    ]
    if empty_replays:
        return [f"the trace has graph launches ({len(empty_replays)}) whose kernels are missing.", RECORD_AGAIN]
    wanted = f"{_stated(depths)} fits nothing: " if depths else ""
    return [
        f"{wanted}the trace has no layer scopes, and no run of three or more like layers among its kernels.",
        f"If it does hold layers, {_OTHER_EVIDENCE}.{_other_scopes(index)}",
    ]


def _why_another_count(depth: Depth, seen: Candidate) -> list[str]:
    """The trace cannot tell which of these it is, so none is put as a fact."""
    causes = [f"Check that the depth is this model's. If it is, {_OTHER_EVIDENCE}."]
    if depth.layers > seen.depth:
        causes.append(_STAGE)
        if seen.is_a_replay and seen.runs == 1:
            causes.append(f"If not, kernels of its one graph replay were probably lost. {RECORD_AGAIN}")
    return causes


def _other_scopes(index: TraceIndex) -> str:
    has_modules = any(scope.name.startswith(MODULE_PREFIX) for t in index.threads.values() for scope in t.scopes)
    return " If some of its module scopes are the layers, name them with --layer-scope." * has_modules


def _stated(depths: list[Depth]) -> str:
    return "the depth " + " or ".join(f"{depth.layers} from {depth.source}" for depth in depths[:_MOST_LISTED])


def _listed(candidates: list[Candidate]) -> str:
    return "; ".join(map(str, candidates))
