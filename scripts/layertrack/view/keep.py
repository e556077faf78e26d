"""Which events stay in a smaller view."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from layertrack.evidence.model import Pass
from layertrack.trace.crop import Keep
from layertrack.trace.index import RowId, TraceIndex
from layertrack.trace.indexer import PYTHON_FRAME, row_of
from layertrack.trace.shapes import Event
from layertrack.trace.times import to_ns


class _Windows:
    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        self._starts_ns: list[int] = []
        self._ends_ns: list[int] = []
        for start_ns, end_ns in sorted(spans):
            if self._ends_ns and start_ns <= self._ends_ns[-1]:
                self._ends_ns[-1] = max(self._ends_ns[-1], end_ns)
            else:
                self._starts_ns.append(start_ns)
                self._ends_ns.append(end_ns)

    def touch(self, start_ns: int, end_ns: int) -> bool:
        begun = bisect_right(self._starts_ns, end_ns)
        return begun > 0 and start_ns <= self._ends_ns[begun - 1]


def events_to_keep(index: TraceIndex, passes: list[Pass] | None, *, drop_python: bool) -> Keep:
    in_passes = _in_passes(index, passes) if passes is not None else None

    def keep(event: Event, offset: int) -> bool:
        if drop_python and event.get("cat") == PYTHON_FRAME:
            return False
        return in_passes is None or event.get("ph") == "M" or in_passes(event, offset)

    return keep


def _in_passes(index: TraceIndex, passes: list[Pass]) -> Keep:
    """The host runs ahead, so its windows are those in which it launched the kept work."""
    spans: defaultdict[RowId, list[tuple[int, int]]] = defaultdict(list)
    for found in passes:
        spans[found.pid].append((found.start_ns, found.end_ns))
    verdicts: dict[int, bool] = {}  # by offset, for all that the index holds on GPU rows
    for gpu in index.gpus:
        windows, calls = _Windows(spans[gpu.pid]), []
        events = (*gpu.work, *gpu.others, *gpu.implausible)
        for event in events:
            kept = verdicts[event.offset] = windows.touch(event.start_ns + 1, max(event.end_ns - 1, event.start_ns))
            if kept and event.launch:
                calls.append(event.launch)
        verdicts.update((event.offset, True) for found in passes if found.pid == gpu.pid for event in found.work())
        verdicts.update((e.offset + e.place.flow_at, verdicts[e.offset]) for e in events)
        verdicts.update((offset, verdicts[event.offset]) for offset, _, event in gpu.flows())
        for call in calls:
            spans[call.thread[0]].append((call.start_ns, call.end_ns))
    for found in passes:
        if calls := [event.launch for event in found.work() if event.launch]:
            spans[calls[0].thread[0]].append((min(c.start_ns for c in calls), max(c.end_ns for c in calls)))
    windows_of = {pid: _Windows(own) for pid, own in spans.items()}

    def keep(event: Event, offset: int) -> bool:
        if offset in verdicts:
            return verdicts[offset]
        pid, start_ns = row_of(event)[0], to_ns(event["ts"])
        return pid in windows_of and windows_of[pid].touch(start_ns, start_ns + to_ns(event.get("dur", 0)))

    return keep
