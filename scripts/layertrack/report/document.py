"""The report: a result and its answer as plain data, and the bounded part of that which --json prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from layertrack.report import label_sentences
from layertrack.report.blocks import Answer, Report, Topic
from layertrack.report.caveats import left_out_keys
from layertrack.report.figure_keys import figure_keys
from layertrack.report.layer_rows import LayerRows, encode
from layertrack.report.result import GpuFacts, Result
from layertrack.report.sample_pass import sample_pass
from layertrack.report.stored import SCHEMA_VERSION, answer_keys
from layertrack.view.guides import GuideRow

_ITEMS_A_PIECE = 1000
_MOST, _MOST_GROUPS = 8, 3  # in --json, which an agent pays for by the line
_LONG_LISTS = ("layers", "labelled_passes", "sample_pass", "kernel_names", "breakdown", "topics")


def build_report(result: Result, answer: Answer, topics: Sequence[Topic] = ()) -> Report:
    """`topics` bring keys of their own."""
    index, figures = result.trace, result.figures
    layers = LayerRows(figures, index)
    return {
        "schema_version": SCHEMA_VERSION,
        "status": result.status,
        "source_file": index.path.name,
        "source_sha256": index.file_sha256,
        **answer_keys(answer),
        "partial": index.layout.damage is not None,
        "evidence": "; ".join(dict.fromkeys(row.passes[0].evidence for row in figures.rows)),
        "notes": result.notes,
        "repairs": dict(index.layout.repairs),
        "compact_view": bool(result.lanes),
        "gpus": list(map(_gpu, result.gpus)),
        "stacks": [_stack(row, result) for row in figures.rows],
        "labelled_passes": [layers.pass_entry(found) for row in figures.rows for found in row.passes],
        "left_out": left_out_keys(result),
        **{key: value for topic in topics if topic.group is None for key, value in topic.keys.items()},
        **figure_keys(figures, topics),
        "sample_pass": sample_pass(result) if figures.groups else None,
        "kernel_names": list(layers.kernel_names),
        "layers": layers,
    }


def summary_json(report: Report, *, breakdown: bool = False) -> Report:
    summary = {key: value for key, value in report.items() if key not in _LONG_LISTS}
    summary["guides"] = len(report["layers"])
    summary["passes_labelled"] = len(report["labelled_passes"])
    summary["passes_left_out"] = len(report["left_out"])
    for key in ("gpus", "stacks", "left_out", "notes", "coverage", "stalls"):
        summary[key] = report[key][: 2 * _MOST]
    summary["layer_groups"] = [
        {key: value[:_MOST] if isinstance(value, list) else value for key, value in group.items() if key != "layers"}
        for group in report["layer_groups"][:_MOST_GROUPS]
    ]
    summary["groups"] = len(report["layer_groups"])
    if "steps" in report and not breakdown:
        summary["steps"] = report["steps"][:_MOST_GROUPS]
    if breakdown:
        summary["breakdown"] = [{**one, "kinds": one["kinds"][: 2 * _MOST]} for one in report["breakdown"][: 2 * _MOST]]
    return summary


def report_pieces(report: Report) -> Iterator[str]:
    """One line for each key and each list item: readable, and much faster to write than indented JSON."""
    for number, (key, value) in enumerate(report.items()):
        yield f"{',' if number else '{'}\n  {encode(key)}: "
        if not isinstance(value, list | LayerRows):
            yield encode(value)
            continue
        items, opening = value.texts() if isinstance(value, LayerRows) else map(encode, value), "[\n    "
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
