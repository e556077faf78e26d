"""The report: a result as plain data."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from layertrack.report import label_sentences
from layertrack.report.figure_keys import figure_keys
from layertrack.report.layer_rows import LayerRows
from layertrack.report.result import GpuFacts, Result
from layertrack.report.sample_pass import sample_pass
from layertrack.view.guides import GuideRow

SCHEMA_VERSION = 1
_ITEMS_A_PIECE = 1000
Report = dict[str, Any]


def build_report(result: Result) -> Report:
    index, figures = result.trace, result.figures
    layers = LayerRows(figures, index)
    return {
        "schema_version": SCHEMA_VERSION,
        "status": result.status,
        "source_file": index.path.name,
        "source_sha256": index.file_sha256,
        "partial": index.layout.damage is not None,
        "evidence": "; ".join(dict.fromkeys(row.passes[0].evidence for row in figures.rows)),
        "notes": result.notes,
        "repairs": dict(index.layout.repairs),
        "compact_view": bool(result.lanes),
        "gpus": list(map(_gpu, result.gpus)),
        "stacks": [_stack(row, result) for row in figures.rows],
        "labelled_passes": [layers.pass_entry(found) for row in figures.rows for found in row.passes],
        "left_out": [
            {
                "pid": entry.pid,
                "stack": entry.stack,
                "start_relative_ms": index.relative_ms(entry.start_ns),
                "reason": entry.reason,
                "advice": entry.advice,
            }
            for entry in result.left_out
        ],
        **figure_keys(figures),
        "sample_pass": sample_pass(result) if figures.groups else None,
        "kernel_names": list(layers.kernel_names),
        "layers": layers,
    }


def report_pieces(report: Report) -> Iterator[str]:
    """One line for each key and each list item: readable, and much faster to write than indented JSON."""
    encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
    for number, (key, value) in enumerate(report.items()):
        yield f"{',' if number else '{'}\n  {encode(key)}: "
        if not isinstance(value, list | LayerRows):
            yield encode(value)
            continue
        items, opening = map(encode, value), "[\n    "
        while piece := ",\n    ".join(islice(items, _ITEMS_A_PIECE)):
            yield opening + piece
            opening = ",\n    "
        yield "\n  ]" if value else "[]"
    yield "\n}\n"


def _gpu(facts: GpuFacts) -> Report:
    return {
        "pid": facts.gpu.pid,
        "device": facts.gpu.device,
        "name": facts.gpu.name,
        "events": facts.events,
        "streams": facts.streams,
        "lanes": facts.lanes,
        "hidden_in_source": facts.overlapping,
        "implausible_events": len(facts.gpu.implausible),
        "sentence": label_sentences.gpu_sentence(facts),
    }


def _stack(row: GuideRow, result: Result) -> Report:
    first, by_method = row.passes[0], label_sentences.first_by_method(row)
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
        "methods": list(by_method),
        "evidence": [found.evidence for found in by_method.values()],
        "landmarks": next((found.landmarks for found in row.passes if found.landmarks), []),
        "verification": label_sentences.verification_of(row),
        "time_base": "host" if row.host_thread else "gpu",
        "sentence": label_sentences.stack_sentence(row, result),
        "how": label_sentences.evidence_sentences(row),
    }
