"""Passes as flat rows of guides."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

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


def guide_rows(passes: list[Pass]) -> list[GuideRow]:
    """`passes` are in time order; stacks come out in order of first appearance."""
    stacks: defaultdict[RowId, dict[str, int]] = defaultdict(dict)
    grouped = defaultdict(list)
    for found in passes:
        number = stacks[found.pid].setdefault(found.stack, len(stacks[found.pid]) + 1)
        grouped[found.pid, found.host_thread, number, _DIRECTIONS.index(found.direction)].append(found)
    rows = []
    for (pid, host_thread, number, _), own in sorted(grouped.items(), key=lambda item: item[0][2:]):
        name = _row_name(own, number if len(stacks[pid]) > 1 else None)
        rows.append(GuideRow(pid, host_thread, name, own, _clipped(own)))
    return rows


def _row_name(passes: list[Pass], number: int | None) -> str:
    """Perfetto cuts a name at about 26 characters, so what tells rows apart comes first."""
    first = passes[0]
    words = [ROW_PREFIX]
    if any(found.verification == "unverified" for found in passes):
        words.append("(unverified)")
    if first.host_thread:
        words.append("(host time)")
    if number:
        words.append(str(number))
    if first.direction != "forward":
        words.append(first.direction)
    return " ".join(words) + (f": {first.stack}" if number else "")


def _clipped(passes: list[Pass]) -> list[Guide]:
    guides = [Guide(found, layer, layer.start_ns, layer.end_ns) for found in passes for layer in found.layers]
    guides.sort(key=lambda guide: guide.start_ns)
    for guide, following in pairwise(guides):
        if guide.end_ns > following.start_ns - 1000:
            # The row must also be flat after Perfetto has rounded each start.
            room_ns = drawn_when_written_ns(following.start_ns) - drawn_when_written_ns(guide.start_ns)
            guide.end_ns = min(guide.end_ns, following.start_ns, guide.start_ns + max(room_ns, 0))
    return guides
