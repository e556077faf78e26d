"""What a trace holds, in bounded form, for --check."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice

from layertrack.evidence.anchor import suggest_anchors
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.evidence.request import Decision
from layertrack.evidence.step_names import step_phase
from layertrack.report.blocks import Report, Sentence, Topic
from layertrack.report.words import counted
from layertrack.trace.index import MODULE_PREFIX, Gpu, TraceIndex

_MOST = 6
# ## Call CompiledFxGraph f4lvzqhnd2qbgpxsbjnlrfz7wnhtvoohfvlvqnmbsu6ftbwmjpke ##
_HASH = re.compile(r"[ _-]?(?<![A-Za-z\d])(?=[a-z\d]*\d[a-z]+\d)[a-z\d]{12,}(?![A-Za-z\d])")


def contents(index: TraceIndex, gpus: list[Gpu], decision: Decision) -> Report:
    scopes = Counter(scope.name for thread in index.threads.values() for scope in thread.scopes)
    modules, steps, annotations = Counter[str](), Counter[str](), Counter[str]()
    for name, count in scopes.items():
        if name.startswith(MODULE_PREFIX):
            modules[re.sub(r"_\d+$", "", name.removeprefix(MODULE_PREFIX))[:60]] += count
        elif phase := step_phase(name):
            steps["no phase" if phase == UNKNOWN_PHASE else phase[:40]] += count
        else:
            annotations[re.sub(r"\d+", "N", _HASH.sub("", name[:400]))[:60]] += count
    work = [event for gpu in gpus for event in gpu.work]
    launched = sum(event.launch is not None for event in work)
    replays = {event.launch for event in work if event.launch and "Graph" in event.launch.name}
    streams = Counter((event.pid, event.stream) for event in work)
    missing = {
        "GPU work": not work,
        "module scopes (with_stack=True)": not modules,
        "launch calls": bool(work) and not launched,
        "step annotations": not steps,
    }
    first = next((found for found in decision.passes if found.direction == "forward"), None)
    gpu = next((gpu for gpu in gpus if first and gpu.pid == first.pid), None)
    return {
        "json_bytes": index.layout.size or index.layout.events_end,
        "gpu_events": len(work),
        "gpu_events_without_launch": len(work) - launched,
        "graph_replays": len(replays),
        "busiest_streams": [{"pid": pid, "stream": tid, "events": n} for (pid, tid), n in streams.most_common(_MOST)],
        "module_scopes": dict(modules.most_common(2 * _MOST)),
        "steps": dict(steps.most_common(_MOST)),
        "annotations": dict(annotations.most_common(_MOST)),
        "missing": [what for what, is_missing in missing.items() if is_missing],
        "anchors": list(islice(suggest_anchors(gpu, first), 3)) if gpu and first else _anchors(decision),
    }


def _anchors(decision: Decision) -> list[Report]:
    run = decision.candidates[0].first_run if decision.candidates else None
    return list(islice(suggest_anchors(*run), 3)) if run else []


def contents_topic(held: Report) -> Topic:
    def listing(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} x{count}" for name, count in counts.items())

    streams = {f"{stream['pid']}/{stream['stream']}": stream["events"] for stream in held["busiest_streams"]}
    lines = [
        f"Holds: {held['json_bytes'] / 1e6:,.1f} MB of JSON, {held['gpu_events']:,} GPU events "
        f"({held['gpu_events_without_launch']:,} with no launch), {counted(held['graph_replays'], 'graph replay')}."
    ]
    listed = {
        "Busiest streams (pid/stream)": listing(streams),
        "Module scopes": listing(held["module_scopes"]),
        "Steps by phase": listing(held["steps"]),
        "Other annotations": listing(held["annotations"]),
        "Missing": ", ".join(held["missing"]),
        "Possible anchors": "; ".join(
            f"--anchor-regex {anchor['anchor_regex']} --anchor-offset {anchor['anchor_offset']}"
            for anchor in held["anchors"]
        ),
    }
    lines += [f"{title}: {text}." for title, text in listed.items() if text]
    return Topic("What the trace holds", method=list(map(Sentence, lines)), keys={"contents": held})
