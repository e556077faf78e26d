"""What the report of an anchor run adds: its flags, and where its matches and guides are."""

from __future__ import annotations

from layertrack.evidence.anchor import matching_kernels
from layertrack.evidence.request import Request
from layertrack.report.blocks import Report
from layertrack.trace.index import TraceIndex
from layertrack.view.guides import GuideRow
from layertrack.view.rows import View


def anchor_keys(index: TraceIndex, request: Request, row: GuideRow, view: View | None) -> Report:
    """`view` is None when no trace is written."""
    if not (claim := request.claim):
        return {}
    gpu = next(gpu for gpu in request.gpus if gpu.pid == row.pid)
    return {
        "anchor_regex": claim.regex.pattern,
        "anchor_offset": claim.offset,
        "anchor_stride": claim.stride,
        "extra_anchors_per_pass": claim.extras,
        "end_anchor_regex": claim.end_regex and claim.end_regex.pattern,
        "num_layers": request.depths[0].layers,
        "first_layer": request.first_layer or 0,
        "passes": claim.passes,
        "phase": claim.phase,
        "evidence": claim.evidence,
        "trust_anchor": claim.trusted,
        "pid": gpu.pid,
        "device": gpu.device,
        "matching_anchor_count": len(matching_kernels(gpu, claim.regex)),
        "guide_tid": view and view.guide_tids[row],
        "track_name": row.name,
        "original_event_count": index.event_count,
        "added_event_count": len(view.edits.added) if view else 0,
        "trace_origin_us": index.origin_ns / 1000,
    }
