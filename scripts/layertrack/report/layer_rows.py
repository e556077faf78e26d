"""The report's entry for each pass and each guide.

There may be 100,000 guides, so a guide's entry is made when it is read, and straight as JSON text: most of that text
is the same from one guide to the next, and the encoder would work it out each time.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache

from layertrack.analysis.figures import IN_DOUBT, Figures, Group
from layertrack.analysis.measure import MakeUp, Measured
from layertrack.analysis.typical import Matcher
from layertrack.evidence.model import Pass
from layertrack.kernel_names import short_name
from layertrack.report.blocks import Report
from layertrack.trace.index import TraceIndex

_MOST_OWN_TIMES = 200_000  # about 1.5 MB of JSON
encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def longest_kernels(row: Measured) -> list[tuple[str, int]]:
    times_ns = row.durations_by_name_ns()
    return [(name, times_ns[name]) for name in sorted(times_ns, key=times_ns.__getitem__, reverse=True)[:3]]


def kind_word(row: Measured, group: Group) -> str:
    return IN_DOUBT if row.guide.layer.doubt else group.letter_of(row.layer_id)


class _Microseconds(dict[int, str]):
    """Durations recur, and a look-up is faster than printing a float."""

    def __missing__(self, time_ns: int) -> str:
        return self.setdefault(time_ns, repr(time_ns / 1000))


def _members(entry: Report) -> str:
    return encode(entry)[1:-1]


class LayerRows:
    def __init__(self, figures: Figures, index: TraceIndex) -> None:
        self._figures, self._index, self._rows = figures, index, figures.guides()
        self._identities = {
            found: _identity(found, number) for number, group in enumerate(figures.groups) for found in group.passes
        }
        names = (name for make_up in dict.fromkeys(row.make_up for row in self._rows) for name in make_up.kernel_counts)
        self.kernel_names = {name: number for number, name in enumerate(dict.fromkeys(names))}

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Report]:
        return map(json.loads, self.texts())

    def pass_entry(self, found: Pass) -> Report:
        return {
            **self._identities[found],
            **json.loads(f"{{{self._times(found.start_ns, found.end_ns)}}}"),
            "evidence": found.evidence,
            "landmarks": found.landmarks,
            "uncertain_kernels": found.uncertain_kernels,
        }

    def _times(self, start_ns: int, end_ns: int) -> str:
        """Nanoseconds are strings, since JSON readers round integers of 19 digits."""
        relative_ms = self._index.relative_ms
        return (
            f'"start_us": {start_ns / 1000}, "end_us": {end_ns / 1000}, "start_ns": "{start_ns}", '
            f'"end_ns": "{end_ns}", "start_relative_ms": {relative_ms(start_ns)}, '
            f'"end_relative_ms": {relative_ms(end_ns)}'
        )

    def texts(self) -> Iterator[str]:
        detailed, us = _passes_with_own_times(self._figures), _Microseconds()
        kinds = (kind for group in self._figures.groups for kind in group.kinds)
        matchers = {id(kind): Matcher(kind.typical.model) for kind in kinds}
        around_times, labels = cache(self._around_times), cache(_labels)
        for found, rows in (item for passes in self._figures.rows.values() for item in passes.items()):
            identity, group = _members(self._identities[found]), self._figures.groups[self._identities[found]["group"]]
            for row in rows:
                guide, own, anchor = row.guide, '"own_us": null, "other_own_us": null', ""
                layer, around = guide.layer, around_times(row.make_up)
                top = [around[name][0] + us[time_ns] + around[name][1] for name, time_ns in longest_kernels(row)]
                if found in detailed and not layer.doubt and (kind := group.kind_of.get(layer.layer_id)):
                    own_ns, order = row.own_ns(), matchers[id(kind)].order_in(row)
                    listed = ", ".join(["null" if at is None else us[own_ns[at]] for at in order])
                    other_ns = sum(own_ns) - sum([own_ns[at] for at in order if at is not None])
                    own = f'"own_us": [{listed}], "other_own_us": {us[other_ns]}'
                if layer.anchor:
                    number, kernel = layer.anchor
                    keys = {"anchor_index": number, "anchor_name": kernel.name, "anchor_tid": kernel.stream}
                    anchor = f", {_members(keys)}"
                yield (
                    f"{{{identity}, {labels(layer.layer_id, kind_word(row, group), layer.kind_name, layer.doubt)}, "
                    f'{self._times(guide.start_ns, guide.end_ns)}, "wall_us": {us[guide.end_ns - guide.start_ns]}, '
                    f'"kernel_us": {us[row.kernel_ns]}, "idle_us": {us[row.uncovered_ns]}, '
                    f'"communication_us": {us[row.communication_ns]}, "kernels": {row.make_up.kernels}, '
                    f'"top_kernels": [{", ".join(top)}], "busy_us": {us[row.busy_ns]}, '
                    f'"own_idle_us": {us[row.idle_ns]}, {own}{anchor}}}'
                )

    def _around_times(self, make_up: MakeUp) -> dict[str, tuple[str, str]]:
        """What stands before and after each kernel's time in `top_kernels`."""
        return {
            name: (
                f'{{"name": {encode(short_name(name))}, "us": ',
                f', "count": {count}, "name_index": {self.kernel_names[name]}}}',
            )
            for name, count in make_up.kernel_counts.items()
        }


def _labels(layer_id: int, kind: str, kind_name: str | None, doubt: str | None) -> str:
    return _members({"layer_id": layer_id, "kind": kind, "kind_name": kind_name, "doubt": doubt})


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
