"""The report: everything that a run found, as plain data."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from layertrack.evidence.model import Findings, Pass, short_name
from layertrack.report.table import Measured, layer_groups, measure
from layertrack.trace.index import Gpu, GpuEvent, RowId, TraceIndex
from layertrack.trace.places import PROVENANCE
from layertrack.view.guides import GuideRow
from layertrack.view.lanes import hidden_on_own_stream
from layertrack.view.rows import Lanes, lane_name

SCHEMA_VERSION = 1
_MOST_SAMPLE_SLICES = 4000
_MOST_SAMPLE_ROWS = 12
Report = dict[str, Any]


def build_report(index: TraceIndex, gpus: list[Gpu], findings: Findings, rows: list[GuideRow], lanes: Lanes) -> Report:
    measured = [measure(guide) for row in rows for guide in row.guides]
    groups = layer_groups(measured)
    stacks = [_stack(row) for row in rows]
    return {
        "schema_version": SCHEMA_VERSION,
        "status": "labelled" if rows else "compacted",
        "source_file": index.path.name,
        "source_sha256": index.file_sha256,
        "partial": index.layout.damage is not None,
        "evidence": "; ".join(dict.fromkeys(stack["evidence"][0] for stack in stacks)),
        "notes": [*_notes(index), *dict.fromkeys(findings.notes)],
        "repairs": dict(index.layout.repairs),
        "compact_view": bool(lanes),
        "gpus": [_gpu(gpu, lanes) for gpu in gpus],
        "stacks": stacks,
        "labelled_passes": [_pass(found, index) for row in rows for found in row.passes],
        "left_out": [
            {"pid": e.pid, "stack": e.stack, "start_relative_ms": index.relative_ms(e.start_ns), "reason": e.reason}
            for e in findings.left_out
        ],
        "layer_groups": groups,
        "sample_pass": _sample_pass(gpus, rows, groups[0], lanes) if groups else None,
        "layers": [_layer(row, index) for row in measured],
    }


def report_json(report: Report) -> str:
    """One line for each key and each list item: readable, and much faster to write than indented JSON."""
    encode = json.JSONEncoder(ensure_ascii=False).encode

    def text(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n    " + ",\n    ".join(map(encode, value)) + "\n  ]"
        return encode(value)

    return "{\n" + ",\n".join(f"  {encode(key)}: {text(value)}" for key, value in report.items()) + "\n}\n"


def _notes(index: TraceIndex) -> list[str]:
    notes = list(index.notes)
    if index.layout.damage:
        notes.append(f"Partial result: {index.layout.damage}. Only the whole events before that were used.")
    for gpu in index.gpus:
        if gpu.implausible:
            notes.append(
                f"GPU {gpu.pid}: {len(gpu.implausible)} event(s) have impossible times, such as "
                f"{short_name(gpu.implausible[0].name, 48)}. They are kept, but are in no guide or lane."
            )
    if PROVENANCE in index.categories:
        notes.append("The input is a compact view already, so the streams counted here are its lanes.")
    if count := index.unreadable_events.total():
        notes.append(f"{count} GPU event(s) have no readable time or row, and stay as they are.")
    return notes


def _gpu(gpu: Gpu, lanes: Lanes) -> Report:
    return {
        "pid": gpu.pid,
        "device": gpu.device,
        "name": gpu.name,
        "events": len(gpu.work) + len(gpu.implausible),
        "streams": gpu.stream_count(),
        "lanes": len(lanes[gpu.pid]) if gpu.pid in lanes else None,
        "hidden_in_source": hidden_on_own_stream(gpu),
        "implausible_events": len(gpu.implausible),
    }


def _stack(row: GuideRow) -> Report:
    first = row.passes[0]
    verifications = {found.verification for found in row.passes}
    evidence = {found.method: found.evidence for found in reversed(row.passes)}
    methods = list(dict.fromkeys(found.method for found in row.passes))
    return {
        "pid": row.pid,
        "stack": first.stack,
        "direction": first.direction,
        "row_name": row.name,
        "depth": first.depth,
        "first_layer": min(layer.layer_id for layer in first.layers),
        "last_layer": max(layer.layer_id for layer in first.layers),
        "passes": len(row.passes),
        "phases": dict(Counter(found.phase for found in row.passes)),
        "methods": methods,
        "evidence": [evidence[method] for method in methods],
        "landmarks": next((found.landmarks for found in row.passes if found.landmarks), []),
        "verification": next(word for word in ("unverified", "asserted", "verified") if word in verifications),
        "time_base": "host" if row.host_thread else "gpu",
    }


def _identity(found: Pass) -> Report:
    return {
        "pid": found.pid,
        "stack": found.stack,
        "direction": found.direction,
        "pass_index": found.index,
        "phase": found.phase,
        "method": found.method,
    }


def _times(start_ns: int, end_ns: int, index: TraceIndex) -> Report:
    """Nanoseconds are strings, since JSON readers round integers of 19 digits."""
    return {
        "start_us": start_ns / 1000,
        "end_us": end_ns / 1000,
        "start_ns": str(start_ns),
        "end_ns": str(end_ns),
        "start_relative_ms": index.relative_ms(start_ns),
        "end_relative_ms": index.relative_ms(end_ns),
    }


def _pass(found: Pass, index: TraceIndex) -> Report:
    return {
        **_identity(found),
        **_times(found.start_ns, found.end_ns, index),
        "evidence": found.evidence,
        "landmarks": found.landmarks,
        "uncertain_kernels": found.uncertain_kernels,
    }


def _layer(row: Measured, index: TraceIndex) -> Report:
    guide, kernel_ns = row.guide, row.kernel_ns
    top = sorted(kernel_ns, key=kernel_ns.__getitem__, reverse=True)[:3]
    return {
        **_identity(guide.source),
        "layer_id": guide.layer.layer_id,
        "kind": row.kind,
        "doubt": guide.layer.doubt,
        **_times(guide.start_ns, guide.end_ns, index),
        "wall_us": row.wall_ns / 1000,
        "kernel_us": row.total_kernel_ns / 1000,
        "idle_us": row.idle_ns / 1000,
        "communication_us": row.communication_ns / 1000,
        "kernels": sum(row.kernel_counts.values()),
        "top_kernels": [
            {"name": short_name(name), "us": kernel_ns[name] / 1000, "count": row.kernel_counts[name]} for name in top
        ],
    }


def _sample_pass(gpus: list[Gpu], rows: list[GuideRow], group: Report, lanes: Lanes) -> Report:
    """The first pass of the busiest group, for the page to draw."""
    row, found = next(
        (r, p) for r in rows for p in r.passes if all(group.get(k, v) == v for k, v in _identity(p).items())
    )
    start_ns, end_ns = found.start_ns, found.end_ns
    inside = {
        name: own
        for name, events in _named_rows(gpus, found.pid, lanes).items()
        if (own := [event for event in events if start_ns <= event.start_ns < end_ns])
    }
    shown_rows = sorted(inside, key=lambda name: -len(inside[name]))[:_MOST_SAMPLE_ROWS]
    longest = sorted((e for name in shown_rows for e in inside[name]), key=lambda event: event.start_ns - event.end_ns)
    shown = set(longest[:_MOST_SAMPLE_SLICES])
    names: dict[str, int] = {}

    def drawn(first_ns: int, last_ns: int, label: int) -> list[float]:
        return [(first_ns - start_ns) / 1000, (last_ns - first_ns) / 1000, label]

    drawn_lanes = [
        {
            "name": name,
            "slices": [
                drawn(e.start_ns, e.end_ns, names.setdefault(short_name(e.name), len(names))) for e in own if e in shown
            ],
        }
        for name, own in inside.items()
        if name in shown_rows
    ]
    return {
        "pid": found.pid,
        "stack": found.stack,
        "pass_index": found.index,
        "duration_us": (end_ns - start_ns) / 1000,
        "guides": [drawn(g.start_ns, g.end_ns, g.layer.layer_id) for g in row.guides if g.source is found],
        "names": list(names),
        "lanes": drawn_lanes,
        "omitted_slices": sum(map(len, inside.values())) - len(shown),
    }


def _named_rows(gpus: list[Gpu], pid: RowId, lanes: Lanes) -> dict[str, list[GpuEvent]]:
    if pid in lanes:
        return {lane_name(position): lane for position, lane in enumerate(lanes[pid])}
    streams: dict[RowId, list[GpuEvent]] = {}
    for event in (event for gpu in gpus if gpu.pid == pid for event in gpu.work):
        streams.setdefault(event.stream, []).append(event)
    return {f"stream {str(stream).removeprefix('stream ')}": events for stream, events in streams.items()}
