"""What the viewer learns from the trace itself: whether it is whole, and where its GPU work lies."""

from __future__ import annotations

import os
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from layertrack.errors import LayerTrackError, NotAWorkerTrace, OtherTraceFormat
from layertrack.trace.digest import stored_sha256
from layertrack.trace.index import GpuEvent, TraceIndex
from layertrack.trace.indexer import read_index
from layertrack.viewer.perfetto import Rows, rows_of

# A pause that takes this share of the window squeezes the work on either side of it into a sliver.
_LONG_PAUSE_SHARE = 0.25
# Work beyond such a pause is left out of the first view only while the view keeps this share of all events.
_LEAST_SHARE_IN_VIEW = 0.5


class Contents(NamedTuple):
    sha256: str | None = None
    damage: str | None = None  # why Perfetto will not load the file, and what to do
    warning: str | None = None
    rows: Rows = Rows()
    busy_span_ns: tuple[int, int] | None = None


def read_contents(trace: Path) -> Contents:
    if not os.path.isfile(trace):
        return Contents(damage=f"{trace.name} can no longer be read. Put it back and reload.")
    try:
        index = read_index(trace, salvage=True)
    except OtherTraceFormat:
        return Contents(stored_sha256(trace))
    except NotAWorkerTrace as error:
        return Contents(damage=f"{trace.name} holds nothing to show: {error}")
    except LayerTrackError as error:
        return Contents(damage=f"{trace.name} is damaged: {error}")
    work = sorted((event for gpu in index.gpus for event in gpu.work), key=lambda event: event.start_ns)
    span_ns = _busy_span_ns(work) if work else None
    return Contents(index.file_sha256, _damage(index), _warning(index), rows_of(index), span_ns)


def _damage(index: TraceIndex) -> str | None:
    if not index.layout.damage:
        return None
    return (
        f"{index.path.name} is damaged: {index.layout.damage}. Copy or write it again, or keep the events before "
        "the damage with compact_gpu_tracks.py --salvage."
    )


def _warning(index: TraceIndex) -> str | None:
    if index.layout.damage or not index.layout.repairs:
        return None
    return (
        f"{index.path.name} has faults in its JSON ({', '.join(index.layout.repairs)}). If Perfetto rejects it, "
        "open the mended copy that add_layer_track.py or compact_gpu_tracks.py writes."
    )


def _busy_span_ns(work: list[GpuEvent]) -> tuple[int, int]:
    """The span of the work, less the few events, such as a first copy, that lie far from the rest."""
    least = len(work) * _LEAST_SHARE_IN_VIEW
    while len(work) > 1:
        pauses_ns = [after.start_ns - before.end_ns for before, after in pairwise(work)]
        longest_ns = max(pauses_ns)
        cut = pauses_ns.index(longest_ns) + 1
        larger = max(work[:cut], work[cut:], key=len)
        if longest_ns < _LONG_PAUSE_SHARE * (work[-1].end_ns - work[0].start_ns) or len(larger) < least:
            break
        work = larger
    return work[0].start_ns, max(event.end_ns for event in work)
