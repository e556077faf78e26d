"""Say what was seen, what evidence is missing, and how to get it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from layertrack.evidence.advice import Advisor, Remedy
from layertrack.evidence.cadence import Candidate
from layertrack.evidence.depth import Depth
from layertrack.evidence.pipeline import has_no_stages
from layertrack.evidence.request import Decision
from layertrack.trace.calls import REPLAY, call_kind
from layertrack.trace.index import TraceIndex

_MOST_LISTED = 4
_COMPACT_ALONE = "compact_gpu_tracks.py still gives a compact view without labels."
_ONLY_A_COUNT = "A count of repeats can be wrong, so take the depth from the model and not from here."
_STAGE = "If this trace is one pipeline stage, pass the stage's own --num-layers and --first-layer."


def main_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """One for each depth over all GPUs, the largest first. Size is count times time, as for a minor stack."""
    merged: dict[int, Candidate] = {}
    for own in candidates:
        if other := merged.get(own.depth):
            own = replace(other, runs=other.runs + own.runs, gpu_time_ns=other.gpu_time_ns + own.gpu_time_ns)
        merged[own.depth] = own
    return sorted(merged.values(), key=lambda candidate: -candidate.depth * candidate.gpu_time_ns)[:_MOST_LISTED]


def depth_misfit(index: TraceIndex, depths: list[Depth], decision: Decision) -> list[str]:
    stacks = {found.stack: found.depth for found in decision.passes}
    shown = ", ".join(f"{depth} {stack}" for stack, depth in list(stacks.items())[:_MOST_LISTED])
    unscoped = f" Other kernels {_look_like(decision.candidates)}." if decision.candidates else ""
    may_be_a_stage = depths[0].layers > max(stacks.values()) and not has_no_stages(index)
    return [
        f"{_stated(depths)} fits no stack: the trace shows {shown} layers.{unscoped}",
        "Check that the depth is this model's. If other scopes are its layers, name them with --layer-scope.",
        *[_STAGE] * may_be_a_stage,
    ]


def nothing_holds(index: TraceIndex, depths: list[Depth], decision: Decision, advisor: Advisor) -> list[str]:
    """The finding, then each reason for leaving a pass out, then the ways on."""
    left_out = decision.left_out
    if not index.gpus and not left_out:
        finding = "the trace has no GPU work, and no stack of layer scopes."
        return list(filter(None, [finding, advisor.without_gpu_work()]))
    reasons = Counter(entry.reason for entry in left_out).most_common(_MOST_LISTED)
    listed = [f"  {count} left out: {reason}." for reason, count in reasons]
    advice = list(dict.fromkeys(entry.advice for entry in left_out if entry.advice))[:_MOST_LISTED]
    finding, *ways_on = _finding(index, depths, decision, advisor)
    return [finding, *listed, *filter(None, dict.fromkeys([*advice, *ways_on])), *[_COMPACT_ALONE] * bool(index.gpus)]


def _finding(index: TraceIndex, depths: list[Depth], decision: Decision, advisor: Advisor) -> list[str]:
    candidates = decision.candidates
    if candidates and not depths:
        return [
            "the trace has no usable layer scopes, and the model's depth is not known.",
            f"Its kernels {_look_like(candidates)}. {_ONLY_A_COUNT}",
            advisor.on(Remedy.DEPTH),
        ]
    if candidates:
        return [
            f"{_stated(depths)} fits no whole pass.",
            f"The kernels {_look_like(candidates)}. {_ONLY_A_COUNT}",
            *_why_another_count(index, depths[0], candidates[0], advisor),
        ]
    if decision.left_out:
        return ["no pass can be labelled."]
    calls = (call for thread in index.threads.values() for call in thread.launches)
    empty_replays = [call for call in calls if call_kind(call.name) == REPLAY and not call.work]
    if empty_replays:
        finding = f"the trace has graph launches ({len(empty_replays)}) whose kernels are missing."
        return [finding, advisor.on(Remedy.FEWER_STEPS)]
    wanted = f"{_stated(depths)} fits nothing: " if depths else ""
    return [
        f"{wanted}neither the trace's scopes nor the order of its kernels show repeating layers.",
        advisor.on(Remedy.OTHER_EVIDENCE),
    ]


def _why_another_count(index: TraceIndex, depth: Depth, seen: Candidate, advisor: Advisor) -> list[str]:
    """The trace cannot tell which of these it is, so none is put as a fact."""
    causes = ["Check that the depth is this model's.", advisor.on(Remedy.OTHER_EVIDENCE)]
    if depth.layers > seen.depth:
        causes += [_STAGE] * (not has_no_stages(index))
        if seen.is_a_replay and seen.runs == 1:
            causes.append(f"Kernels of its one graph replay may also have been lost. {advisor.on(Remedy.FEWER_STEPS)}")
    return causes


def _stated(depths: list[Depth]) -> str:
    return "the depth " + " or ".join(f"{depth.layers} from {depth.source}" for depth in depths[:_MOST_LISTED])


def _look_like(candidates: list[Candidate]) -> str:
    return "look like " + ", and like ".join(map(str, candidates))
