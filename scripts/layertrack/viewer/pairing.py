"""Whether a report describes the trace that it lies beside.

A report holds its trace's hash. One from before that key is checked by what it does hold: its source's hash, the
times of its guides, and its counts of GPU events and rows.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

from layertrack.errors import LayerTrackError
from layertrack.report.page_parts.passes import Record
from layertrack.trace.index import RowId, TraceIndex
from layertrack.trace.indexer import GUIDE_CATEGORY, row_of
from layertrack.trace.record import read_record
from layertrack.trace.scanner import Scanner
from layertrack.trace.source import plain_chunks
from layertrack.trace.times import to_ns


class OtherTrace(Exception):
    """The report was written for another file. The message says what shows it."""


def require_same_hash(report: Record, trace_sha256: str) -> None:
    if report["output_sha256"] != trace_sha256:
        raise OtherTrace("the trace's SHA-256 is not the one that it records")


def require_same_contents(report: Record, index: TraceIndex | None) -> str | None:
    """Returns a caveat where nothing but counts could be compared."""
    if index is None or index.layout.damage:
        raise OtherTrace("the trace cannot be read to its end as JSON")
    if report["layers"] and set(_guides(index)) != {_guide_of(layer) for layer in report["layers"]}:
        raise OtherTrace("its layers are not the trace's guides")
    # A smaller view holds fewer events than its report counts.
    if report["restorable"] and not all(_has_gpu(index, gpu) for gpu in report["gpus"]):
        raise OtherTrace("its counts of GPU events and rows are not the trace's")
    same_source = _is_same_source(report, index.path)
    if same_source is False:
        raise OtherTrace("the two were made from different sources")
    if same_source or report["layers"]:
        return None
    return "The report holds no hash of this trace. Its counts of GPU events and lanes agree; no more could be checked."


def _guide_of(layer: Record) -> tuple[RowId, str, int, int]:
    return layer["pid"], f"L{layer['layer_id']}", int(layer["start_ns"]), int(layer["end_ns"])


def _guides(index: TraceIndex) -> Iterator[tuple[RowId, str, int, int]]:
    for gpu in index.gpus:
        yield from ((e.pid, e.name.strip(), e.start_ns, e.end_ns) for e in gpu.others if e.category == "guide")
    if not index.gpus:  # guides in host time are not in the index
        for event, _, _ in Scanner(plain_chunks(index.path)).events():
            if event.get("cat") == GUIDE_CATEGORY:
                start_ns = to_ns(event["ts"])
                yield row_of(event)[0], event["name"].strip(), start_ns, start_ns + to_ns(event["dur"])


def _has_gpu(index: TraceIndex, reported: Record) -> bool:
    return any(
        gpu.pid == reported["pid"]
        and len(gpu.work) + len(gpu.implausible) == reported["events"]
        and (reported["implausible_events"] or gpu.stream_count() == (reported["lanes"] or reported["streams"]))
        for gpu in index.gpus
    )


def _is_same_source(report: Record, trace: Path) -> bool | None:
    """None where it cannot be told: the trace records its source's hash unpacked, and the report as it was stored."""
    try:
        record = read_record(trace)
    except LayerTrackError:
        return None  # a tool that reformats JSON breaks the record, and leaves the events as they were
    if record.restorable != report["restorable"]:
        return False
    if not record.restorable:
        return None
    if record.sha256 == report["source_sha256"]:
        return True
    unpacked_sha256 = _unpacked_sha256(trace.with_name(Path(report["source_file"]).name), report["source_sha256"])
    if unpacked_sha256:
        return unpacked_sha256 == record.sha256
    # A source may be gzipped under any name, so the name alone does not outweigh guides that agree.
    return None if report["layers"] or report["source_file"].lower().endswith(".gz") else False


def _unpacked_sha256(source: Path, stored_sha256: str) -> str | None:
    """None unless the source still lies there, unchanged."""
    if not source.is_file():
        return None
    stored, unpacked = hashlib.sha256(), hashlib.sha256()
    try:
        for chunk in plain_chunks(source, file_digest=stored):
            unpacked.update(chunk)
    except LayerTrackError:
        return None
    return unpacked.hexdigest() if stored.hexdigest() == stored_sha256 else None
