"""A typical layer's kernels: as the report holds them, as a table and as a picture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from layertrack.analysis.operators import OTHER
from layertrack.analysis.parts import ATTENTION, INFERRED, MLP, UNKNOWN
from layertrack.analysis.typical import Typical
from layertrack.kernel_names import short_names
from layertrack.report.blocks import Bar, Block, Box, Picture, Sentence, Strip, Table
from layertrack.report.words import counted, lasting

PART_NAMES = {ATTENTION: "attention", MLP: "MLP", UNKNOWN: "unknown"}
PARTS_SOURCES = {
    "scopes": "Parts are from the model's own scopes.",
    "reference": "Parts are from the reference trace's scopes.",
    INFERRED: "Parts are inferred from the kernels' order and names.",
    UNKNOWN: "Nothing shows where attention ends and the MLP begins.",
}
METHOD = (
    "Own time charges each instant of the GPU once, to the running kernel that started first; communication on "
    "another stream counts only where nothing else runs. A typical layer is the mean of the middle half by time."
)
_MOST_ROWS = 48
_MODULE_WIDTH = 40
_EARLY_US = 0.2  # less is within the profiler's rounding


class KernelRow(NamedTuple):
    """Its fields are the report's keys. One that earlier releases lack has a default."""

    name: str
    short_name: str
    part: str
    role: str
    module: str | None
    lane: int
    start_us: float
    duration_us: float
    early_us: float
    own_us: float
    own_p10_us: float
    own_p90_us: float
    operator: str = ""


def kernel_rows(typical: Typical) -> list[KernelRow]:
    names = short_names(typical.make_up.names)
    return [
        KernelRow(
            name=one.name,
            short_name=names[one.name],
            part=one.part,
            role=one.role,
            module=one.module,
            lane=one.lane,
            start_us=one.start_ns / 1000,
            duration_us=one.duration_ns / 1000,
            early_us=one.early_ns / 1000,
            own_us=one.own_ns / 1000,
            own_p10_us=one.own_p10_ns / 1000,
            own_p90_us=one.own_p90_ns / 1000,
            operator=one.operator,
        )
        for one in typical.positions
    ]


def strip_of(typical: Typical, caption: str) -> Strip:
    return strip_from(kernel_rows(typical), caption)


def strip_from(rows: Sequence[KernelRow], caption: str) -> Strip:
    """A kernel that was launched early is drawn from where its wait ends, or it would cover the one ahead of it."""
    has_operators = any(row.operator not in ("", OTHER) for row in rows)

    def box(row: KernelRow) -> Box:
        times_us = row.start_us + row.early_us, row.start_us + row.duration_us, row.own_us
        band = row.operator * (row.operator != OTHER) if has_operators else _part(row)
        return Box(row.name, row.role, band, row.lane, *(round(1000 * time_us) for time_us in times_us))

    return Strip(caption, list(map(box, rows)))


def _part(row: KernelRow) -> str:
    return PART_NAMES[row.part] * (row.part != UNKNOWN)


def kernel_blocks(rows: Sequence[KernelRow], idle_us: float, *, in_short: bool = False) -> list[Block]:
    """The picture, and the longest kernels in their order. `in_short` keeps to their times and names."""
    names, wall_us = {row.name: row.short_name for row in rows}, sum(row.own_us for row in rows) + idle_us
    ranked = sorted(range(len(rows)), key=lambda at: -rows[at].own_us)
    cells = [_cells(at, rows[at], wall_us) for at in sorted(ranked[:_MOST_ROWS])]
    headings = list(cells[0])[: 4 if in_short else None]
    sides = "".join(">" if heading in ("#", "own us", "share", "p10-p90", "lane") else "<" for heading in headings)
    table = Table(headings, sides, [[row[key] for key in headings] for row in cells], names, folded="Kernel by kernel")
    roles_ns = defaultdict(float, idle=1000 * idle_us)
    for row in rows:
        roles_ns[row.role] += 1000 * row.own_us
    by_role = Bar(dict(sorted(roles_ns.items(), key=lambda item: -item[1])))
    blocks: list[Block] = [Picture([strip_from(rows, "")], names), by_role, table]
    if rest := ranked[_MOST_ROWS:]:
        total = lasting(1000 * sum(rows[at].own_us for at in rest))
        blocks.append(Sentence(f"Not listed: {counted(len(rest), 'shorter kernel')}, {total} in all.", style="aside"))
    return blocks


def _cells(at: int, row: KernelRow, wall_us: float) -> dict[str, str]:
    hidden_us, module = row.duration_us - row.early_us - row.own_us, row.module or ""
    remarks = [f"starts {row.early_us:,.1f} early"] * (row.early_us >= _EARLY_US)
    remarks += [f"{hidden_us:,.1f} more behind other work"] * (hidden_us >= _EARLY_US)
    return {
        "#": str(at + 1),
        "own us": f"{row.own_us:,.1f}",
        "share": f"{row.own_us / (wall_us or 1):.0%}",
        "kernel": row.short_name,
        "operator": row.operator,
        "part": _part(row),
        "role": "" if row.operator else row.role,
        "p10-p90": f"{row.own_p10_us:,.1f}-{row.own_p90_us:,.1f}" * (row.own_p10_us != row.own_p90_us),
        "lane": str(row.lane),
        "module": module if len(module) <= _MODULE_WIDTH else f"...{module[3 - _MODULE_WIDTH :]}",  # the innermost
        "remark": "; ".join(remarks),
    }
