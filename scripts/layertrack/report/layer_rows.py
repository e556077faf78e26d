"""The report's entry for each pass and each guide. A guide's is made when it is read, since there may be 100,000."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, overload

from layertrack.analysis.figures import IN_DOUBT, Figures, Group
from layertrack.analysis.measure import Measured
from layertrack.analysis.typical import order_in
from layertrack.evidence.model import Pass
from layertrack.kernel_names import short_name
from layertrack.report.blocks import Report
from layertrack.trace.index import TraceIndex

_MOST_OWN_TIMES = 200_000  # about 1.5 MB of JSON


def longest_kernels(row: Measured) -> list[tuple[str, int]]:
    times_ns = row.durations_by_name_ns()
    return [(name, times_ns[name]) for name in sorted(times_ns, key=times_ns.__getitem__, reverse=True)[:3]]


def kind_word(row: Measured, group: Group) -> str:
    return IN_DOUBT if row.guide.layer.doubt else group.letter_of(row.layer_id)


class LayerRows(Sequence[Report]):
    def __init__(self, figures: Figures, index: TraceIndex) -> None:
        self._figures, self._index, self._rows = figures, index, figures.guides()
        self._identities = {
            found: _identity(found, number) for number, group in enumerate(figures.groups) for found in group.passes
        }
        self._detailed = _passes_with_own_times(figures)
        self._order_in = cache(order_in)
        names = (name for make_up in dict.fromkeys(row.make_up for row in self._rows) for name in make_up.kernel_counts)
        self.kernel_names = {name: number for number, name in enumerate(dict.fromkeys(names))}

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Report]:
        return map(self._entry, self._rows)

    @overload
    def __getitem__(self, at: int) -> Report: ...
    @overload
    def __getitem__(self, at: slice) -> list[Report]: ...
    def __getitem__(self, at: int | slice) -> Any:
        return list(map(self._entry, self._rows[at])) if isinstance(at, slice) else self._entry(self._rows[at])

    def pass_entry(self, found: Pass) -> Report:
        return {
            **self._identities[found],
            **self._times(found.start_ns, found.end_ns),
            "evidence": found.evidence,
            "landmarks": found.landmarks,
            "uncertain_kernels": found.uncertain_kernels,
        }

    def _times(self, start_ns: int, end_ns: int) -> Report:
        """Nanoseconds are strings, since JSON readers round integers of 19 digits."""
        return {
            "start_us": start_ns / 1000,
            "end_us": end_ns / 1000,
            "start_ns": str(start_ns),
            "end_ns": str(end_ns),
            "start_relative_ms": self._index.relative_ms(start_ns),
            "end_relative_ms": self._index.relative_ms(end_ns),
        }

    def _entry(self, row: Measured) -> Report:
        guide, counts, numbers = row.guide, row.make_up.kernel_counts, self.kernel_names
        layer, identity = guide.layer, self._identities[guide.source]
        group = self._figures.groups[identity["group"]]
        entry = {
            **identity,
            "layer_id": layer.layer_id,
            "kind": kind_word(row, group),
            "kind_name": layer.kind_name,
            "doubt": layer.doubt,
            **self._times(guide.start_ns, guide.end_ns),
            "wall_us": (guide.end_ns - guide.start_ns) / 1000,
            "kernel_us": row.kernel_ns / 1000,
            "idle_us": row.uncovered_ns / 1000,
            "communication_us": row.communication_ns / 1000,
            "kernels": row.make_up.kernels,
            "top_kernels": [
                {"name": short_name(name), "us": time_ns / 1000, "count": counts[name], "name_index": numbers[name]}
                for name, time_ns in longest_kernels(row)
            ],
            "busy_us": row.busy_ns / 1000,
            "own_idle_us": row.idle_ns / 1000,
            "own_us": None,
            "other_own_us": None,
        }
        if guide.source in self._detailed and not layer.doubt and (kind := group.kind_of.get(layer.layer_id)):
            own_ns, order = row.own_ns(), self._order_in(row.make_up, kind.typical.make_up)
            entry["own_us"] = [None if at is None else own_ns[at] / 1000 for at in order]
            entry["other_own_us"] = (sum(own_ns) - sum(own_ns[at] for at in order if at is not None)) / 1000
        if layer.anchor:
            kernel = layer.anchor.kernel
            entry.update(anchor_index=layer.anchor.number, anchor_name=kernel.name, anchor_tid=kernel.stream)
        return entry


def _identity(found: Pass, group_number: int) -> Report:
    return {
        "pid": found.pid,
        "stack": found.stack,
        "direction": found.direction,
        "pass_index": found.index,
        "phase": found.phase,
        "method": found.method,
        "group": group_number,
    }


def _passes_with_own_times(figures: Figures) -> set[Pass]:
    """All that fit, and first those that people open: each group's median, its slowest, and those with a stall."""
    guides = {found: rows for passes in figures.rows.values() for found, rows in passes.items()}
    wanted: list[Pass] = []
    for group in figures.groups:
        ranked = sorted(group.passes, key=lambda found: found.end_ns - found.start_ns)
        wanted += [ranked[len(ranked) // 2], ranked[(len(ranked) - 1) // 2], ranked[-1]]
    wanted += [stall.row.guide.source for group in figures.groups for stall in group.stalls]
    chosen, room = set(), _MOST_OWN_TIMES
    for found in dict.fromkeys([*wanted, *guides]):
        if (room := room - sum(len(row.places) for row in guides[found])) < 0:
            break
        chosen.add(found)
    return chosen
