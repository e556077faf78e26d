"""What happens to a trace besides the run: cuts, lost records, merging."""

from __future__ import annotations

import math

from .options import Damage
from .trace import GPU_WORK, MODULE, Event, Trace, microseconds, span_ns


def _renumber_modules(events: list[Event]) -> None:
    """The profiler counts instances by first call, so after a cut the first layer seen becomes number 0."""
    seen: dict[tuple[object, str], dict[str, int]] = {}
    for event in sorted((e for e in events if e["name"].startswith(MODULE)), key=lambda e: e["ts"]):
        class_name, _, instance = event["name"].rpartition("_")
        numbers = seen.setdefault((event["pid"], class_name), {})
        event["name"] = f"{class_name}_{numbers.setdefault(instance, len(numbers))}"


def damage(trace: Trace, harm: Damage) -> Trace:
    """A copy with the harm done, and each pass that it touches marked as damaged."""
    opens = trace.work[harm.start].start_ns if harm.start else 0
    closes = math.inf if harm.stop is None else trace.work[harm.stop].start_ns
    lost = {work for first, count in harm.lost for work in trace.work[first : first + count]}
    lost_places = {(work.pid, work.tid, work.start_ns) for work in lost}
    events = []
    for event in trace.events:
        if event["ph"] == "M":
            events.append(event)
            continue
        start, end = span_ns(event)
        if (event["cat"] in GPU_WORK or event["ph"] == "f") and (event["pid"], event["tid"], start) in lost_places:
            continue
        if opens <= start < closes and end <= closes:
            events.append(dict(event))
        elif harm.clip_open_scopes and event["name"].startswith(MODULE) and start < closes and end > opens:
            start, end = max(start, opens), int(min(end, closes))
            events.append({**event, "ts": microseconds(start), "dur": microseconds(end - start)})
    _renumber_modules(events)
    kept = [w for w in trace.work if opens <= w.start_ns and w.end_ns <= closes and w not in lost]
    harmed = {work.pass_id for work in lost}
    passes = [
        each._replace(undamaged=each.undamaged and i not in harmed and opens <= each.start_ns and each.end_ns <= closes)
        for i, each in enumerate(trace.passes)
    ]
    return Trace(events, kept, passes, trace.header)


def merge(ranks: list[Trace]) -> Trace:
    """One file for all ranks, as SGLang writes it: pids become text, and ids collide."""
    merged = Trace([], [], [], {key: value for key, value in ranks[0].header.items() if key != "distributedInfo"})
    for rank, trace in enumerate(ranks):
        prefix, first_pass = f"[TP{rank:02}] ", len(merged.passes)
        merged.events += [{**event, "pid": f"{prefix}{event['pid']}"} for event in trace.events]
        merged.work += [w._replace(pid=f"{prefix}{w.pid}", pass_id=first_pass + w.pass_id) for w in trace.work]
        merged.passes += [each._replace(pid=f"{prefix}{each.pid}") for each in trace.passes]
    merged.work.sort(key=lambda work: work.start_ns)
    return merged
