"""Passes as flat rows of guides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

from layertrack.evidence.model import Layer, Pass
from layertrack.trace.index import Row, RowId
from layertrack.trace.times import drawn_when_written_ns

ROW_PREFIX = "Layer guide"
_DIRECTIONS = ("forward", "recompute", "backward")


@dataclass(slots=True, eq=False)
class Guide:
    source: Pass
    layer: Layer
    start_ns: int
    end_ns: int


@dataclass(eq=False)
class GuideRow:
    pid: RowId
    host_thread: Row | None
    name: str
    passes: list[Pass]
    guides: list[Guide]

    def with_only(self, kept: Container[Pass]) -> GuideRow:
        passes = [found for found in self.passes if found in kept]
        return replace(self, passes=passes, guides=[guide for guide in self.guides if guide.source in kept])


@dataclass(slots=True, eq=False)
class PartSlice:
    guide: Guide
    part: str
    source: str
    start_ns: int
    end_ns: int


@dataclass(slots=True, eq=False)
class StageSlice:
    stage: str
    start_ns: int
    end_ns: int


Slice = TypeVar("Slice", Guide, PartSlice, StageSlice)


class PartRow(NamedTuple):
    """Goes directly under a row of guides."""

    pid: RowId
    name: str
    slices: list[PartSlice]


class StageRow(NamedTuple):
    """Goes above a GPU's guides."""

    pid: RowId
    name: str
    slices: list[StageSlice]


def stage_row(pid: RowId, slices: Iterable[StageSlice]) -> StageRow:
    return StageRow(pid, "Step stages", _flat(list(slices)))


def part_row(above: GuideRow, slices: Iterable[PartSlice]) -> PartRow:
    return PartRow(above.pid, above.name.replace(ROW_PREFIX, "Layer parts", 1), _flat(list(slices)))


def guide_rows(passes: list[Pass]) -> list[GuideRow]:
    """`passes` are in time order; stacks come out in order of first appearance."""
    stacks: defaultdict[RowId, dict[str, int]] = defaultdict(dict)
    grouped = defaultdict(list)
    for found in passes:
        number = stacks[found.pid].setdefault(found.stack, len(stacks[found.pid]) + 1)
        grouped[found.pid, found.host_thread, number, _DIRECTIONS.index(found.direction)].append(found)
    rows, says_direction = [], any(found.direction != "forward" for found in passes)
    for (pid, host_thread, number, _), own in sorted(grouped.items(), key=lambda item: item[0][2:]):
        name = _row_name(own, number if len(stacks[pid]) > 1 else None, says_direction)
        guides = [Guide(found, layer, layer.start_ns, layer.end_ns) for found in own for layer in found.layers]
        rows.append(GuideRow(pid, host_thread, name, own, _flat(guides)))
    return rows


def _row_name(passes: list[Pass], number: int | None, says_direction: bool) -> str:
    """Perfetto cuts a name at about 26 characters, so what tells rows apart comes first."""
    first = passes[0]
    words = [ROW_PREFIX]
    if any(found.verification == "unverified" for found in passes):
        words.append("(unverified)")
    if first.host_thread:
        words.append("(host time)")
    if number:
        words.append(str(number))
    if says_direction:
        words.append(first.direction)
    return " ".join(words) + (f": {first.stack}" if number else "")


def _flat(slices: list[Slice]) -> list[Slice]:
    """Each is clipped at the start of the next."""
    slices.sort(key=lambda one: one.start_ns)
    for one, following in pairwise(slices):
        if one.end_ns > following.start_ns - 1000:
            # The row must also be flat after Perfetto has rounded each start.
            room_ns = drawn_when_written_ns(following.start_ns) - drawn_when_written_ns(one.start_ns)
            one.end_ns = min(one.end_ns, following.start_ns, one.start_ns + max(room_ns, 0))
    return slices
