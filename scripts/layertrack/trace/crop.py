"""Leave events out of the document that a view is built on."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable

from layertrack.errors import DamagedTrace, LayerTrackError, NotAWorkerTrace
from layertrack.trace.edits import Edits
from layertrack.trace.index import TraceIndex
from layertrack.trace.indexer import ODD_EVENT
from layertrack.trace.patch import Patch
from layertrack.trace.rewrite import Base, SourceChanged, mended_chunks
from layertrack.trace.scanner import Scanner
from layertrack.trace.shapes import Event
from layertrack.trace.source import ShareDone

Keep = Callable[[Event, int], bool]  # an event and its offset


def crop(index: TraceIndex, base: Base, edits: Edits, keep: Keep, on_progress: ShareDone | None = None) -> Base:
    """Returns the smaller document, and shifts the edits to fit it."""
    try:
        holes = _holes(index, keep, on_progress)
    except (DamagedTrace, NotAWorkerTrace):  # it was sound when it was indexed
        raise SourceChanged from None
    patch, at, removed = Patch(), 0, [0]
    for start, end in holes:
        patch.add(start - at, end - start, b"")
        removed.append(removed[-1] + end - start)
        at = end
    starts = [start for start, _ in holes]
    shifted = (
        (offset - removed[before], place, inserts)
        for offset, place, inserts in edits.moves()
        if not (before := bisect_right(starts, offset)) or holes[before - 1][1] <= offset
    )
    edits.runs_of_moves = [shifted]
    lost = removed[-1]
    return Base(
        patch.apply(base.chunks), base.events_end - lost, base.closing_brace - lost, base.size - lost, is_whole=False
    )


def _holes(index: TraceIndex, keep: Keep, on_progress: ShareDone | None) -> list[tuple[int, int]]:
    """A dropped event takes the comma before it; those that open the list take the comma after."""
    holes: list[tuple[int, int]] = []
    first_start = kept_end = last_end = 0
    for event, start, end in Scanner(mended_chunks(index, on_progress)).events():
        first_start = first_start or start
        try:
            kept = keep(event, start)
        except ODD_EVENT:
            kept = True
        if kept:
            if last_end != kept_end:
                holes.append((kept_end, last_end) if kept_end else (first_start, start))
            kept_end = end
        last_end = end
    if not kept_end:
        raise LayerTrackError("no event would be left. Run without --drop-python and --keep-passes.")
    return holes + [(kept_end, last_end)] * (last_end != kept_end)
