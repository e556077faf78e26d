"""One pass with its kernels, for the page to draw."""

from __future__ import annotations

from bisect import bisect_left
from statistics import median_low

from layertrack.evidence.model import Pass
from layertrack.kernel_names import short_name
from layertrack.report.blocks import Report
from layertrack.report.result import Result
from layertrack.trace.index import GpuEvent, RowId, start_of
from layertrack.view.rows import lane_name

_MOST_SLICES = 4000
_MOST_ROWS = 12
_USUAL = 1.5  # times the median pass


def sample_pass(result: Result) -> Report:
    """The first group's first pass of a usual length: a long wait would squeeze the kernels out of the drawing."""
    lengths_ns = {found: found.end_ns - found.start_ns for found in result.figures.groups[0].passes}
    longest_ns = _USUAL * median_low(lengths_ns.values())
    found = next(found for found, length_ns in lengths_ns.items() if length_ns <= longest_ns)
    guides = [row.guide for passes in result.figures.rows.values() for row in passes.get(found, [])]
    start_ns, end_ns = found.start_ns, found.end_ns
    inside = {name: events for name, events in _named_rows(result, found).items() if events}
    shown_rows = sorted(inside, key=lambda name: -len(inside[name]))[:_MOST_ROWS]
    longest = sorted((e for name in shown_rows for e in inside[name]), key=lambda event: event.start_ns - event.end_ns)
    shown = set(longest[:_MOST_SLICES])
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
        "guides": [drawn(g.start_ns, g.end_ns, g.layer.layer_id) for g in guides],
        "names": list(names),
        "lanes": drawn_lanes,
        "omitted_slices": sum(map(len, inside.values())) - len(shown),
    }


def _named_rows(result: Result, found: Pass) -> dict[str, list[GpuEvent]]:
    start_ns, end_ns = found.start_ns, found.end_ns

    def during(events: list[GpuEvent]) -> list[GpuEvent]:
        return events[bisect_left(events, start_ns, key=start_of) : bisect_left(events, end_ns, key=start_of)]

    if found.pid in result.lanes:
        return {lane_name(position): during(lane) for position, lane in enumerate(result.lanes[found.pid])}
    streams: dict[RowId, list[GpuEvent]] = {}
    for event in (event for facts in result.gpus if facts.gpu.pid == found.pid for event in during(facts.gpu.work)):
        streams.setdefault(event.stream, []).append(event)
    return {f"stream {str(stream).removeprefix('stream ')}": events for stream, events in streams.items()}
