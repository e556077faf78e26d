"""Measure a trace that this tool wrote, as if it were its source."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from layertrack.cli.console import Progress
from layertrack.cli.job import open_trace
from layertrack.cli.request import depths_of, request_for
from layertrack.errors import LayerTrackError
from layertrack.evidence.depth import Depth
from layertrack.evidence.request import Request
from layertrack.trace.index import Row, TraceIndex
from layertrack.trace.places import PROVENANCE
from layertrack.trace.record import read_record, undo


def request_for_view(
    given: TraceIndex, options: argparse.Namespace, reference: TraceIndex | None
) -> tuple[TraceIndex, Request]:
    """Its layers are found afresh. Where no flag states the depth, its guides do. A plain trace passes through."""
    index, depths = _with_streams_restored(given), depths_of(options)
    stacks = {} if depths else _guided_stacks(given)
    depths = depths or [Depth(len(numbers), "the trace's guides", stack) for stack, numbers in stacks.items()]
    request = request_for(index, options, depths, reference)
    if request.first_layer is None and len(stacks) == 1:
        request.first_layer = min(next(iter(stacks.values()))) or None
    return index, request


def _guided_stacks(index: TraceIndex) -> dict[str, set[int]]:
    numbers: defaultdict[Row, set[int]] = defaultdict(set)
    for event in (event for gpu in index.gpus for event in gpu.others if event.category == "guide"):
        if number := re.fullmatch(r"L(\d{1,9}) ?", event.name):
            numbers[event.pid, event.stream].add(int(number[1]))
    # Layer guide 2 backward: CLIPEncoderLayer
    return {index.row_names.get(row, "").partition(": ")[2] or "layers": own for row, own in numbers.items()}


def _with_streams_restored(view: TraceIndex) -> TraceIndex:
    """Own time depends on streams, which a compact view has moved. One that cannot be restored is read as it is."""
    index = view
    if PROVENANCE not in view.categories:
        return view
    with TemporaryDirectory() as folder, suppress(LayerTrackError):
        while PROVENANCE in index.categories and (record := read_record(index.path)).restorable:
            source = Path(folder, f"{record.offset}.json")
            with source.open("wb") as file:
                undo(index.path, record, file.write)
            index = open_trace(source, Progress())
    index.path, index.file_sha256 = view.path, view.file_sha256
    return index
