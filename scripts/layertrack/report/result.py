"""Everything that a run found, for the outputs to word."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from layertrack.analysis.figures import Figures
from layertrack.evidence.model import LeftOut
from layertrack.kernel_names import short_name
from layertrack.trace.index import Gpu, TraceIndex
from layertrack.trace.places import PROVENANCE
from layertrack.view.lanes import hidden_on_own_stream
from layertrack.view.rows import Lanes


class GpuFacts(NamedTuple):
    gpu: Gpu
    events: int
    streams: int
    lanes: int | None
    overlapping: int  # events that partly overlap another on their stream


class Result(NamedTuple):
    status: str
    trace: TraceIndex
    gpus: list[GpuFacts]
    lanes: Lanes
    figures: Figures
    left_out: list[LeftOut]
    notes: list[str]


def result_of(
    status: str,
    index: TraceIndex,
    gpus: list[Gpu],
    lanes: Lanes,
    figures: Figures,
    left_out: Iterable[LeftOut] = (),
    notes: Iterable[str] = (),
) -> Result:
    facts = [
        GpuFacts(
            gpu,
            len(gpu.work) + len(gpu.implausible),
            gpu.stream_count(),
            len(lanes[gpu.pid]) if gpu.pid in lanes else None,
            hidden_on_own_stream(gpu),
        )
        for gpu in gpus
    ]
    return Result(status, index, facts, lanes, figures, list(left_out), [*_notes(index), *dict.fromkeys(notes)])


def _notes(index: TraceIndex) -> Iterator[str]:
    yield from index.notes
    for gpu in index.gpus:
        if gpu.implausible:
            yield (
                f"GPU {gpu.pid}: events with impossible times ({len(gpu.implausible):,}, such as "
                f"{short_name(gpu.implausible[0].name)}) are kept, but are in no guide or lane."
            )
    if PROVENANCE in index.categories:
        yield "The input is a compact view already, so the streams counted here are its lanes."
    if count := index.unreadable_events.total():
        yield f"GPU events with no readable time or row ({count:,}) stay as they are."
