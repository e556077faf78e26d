"""A typical layer's kernels: as the report holds them, as a table and as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from layertrack.analysis.operators import OTHER
from layertrack.analysis.parts import ATTENTION, INFERRED, MLP, UNKNOWN
from layertrack.analysis.typical import Typical
from layertrack.kernel_names import short_names
from layertrack.report.blocks import Block, Box, Picture, Sentence, Strip, Table
from layertrack.report.words import counted, lasting, tail

PART_NAMES = {ATTENTION: "attention", MLP: "MLP", UNKNOWN: "unknown"}
PARTS_SOURCES = {
    "scopes": "The split into attention and MLP is from the model's own scopes.",
    "reference": "The split into attention and MLP is from the reference trace's scopes.",
    INFERRED: "The split into attention and MLP is inferred from the kernels' order and names.",
    UNKNOWN: "Nothing shows where attention ends and the MLP begins.",
}
METHOD = (
    "Times add up because they are own times: each instant of the GPU is charged once, to the running kernel that "
    "started first, and to communication on another stream only if nothing else runs. A typical layer is the mean of "
    "the middle half by time."
)
_HEADINGS = ("#", "time, us", "share", "kernel", "operator", "part", "lane", "p10-p90", "module", "remark")
_SIDES = ">>><<<>><<"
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


def kernel_blocks(rows: Sequence[KernelRow], idle_us: float, most: int = 48, columns: int | None = None) -> list[Block]:
    """The picture, and a table of the `most` longest kernels in their order, with its first `columns`."""
    names, wall_us = {row.name: row.short_name for row in rows}, sum(row.own_us for row in rows) + idle_us
    ranked, has_lanes = sorted(range(len(rows)), key=lambda at: -rows[at].own_us), any(row.lane > 1 for row in rows)
    cells = [_cells(at, rows[at], wall_us, has_lanes=has_lanes)[:columns] for at in sorted(ranked[:most])]
    table = Table(_HEADINGS[:columns], _SIDES[:columns], cells, names, folded="Kernel by kernel")
    blocks: list[Block] = [Picture([strip_from(rows, "")], names), table]
    if rest := ranked[most:]:
        total = lasting(1000 * sum(rows[at].own_us for at in rest))
        said = f"Not listed: {counted(len(rest), 'shorter kernel')}, {total} in all. --breakdown --json has them."
        blocks.append(Sentence(said, style="aside"))
    return blocks


def _cells(at: int, row: KernelRow, wall_us: float, *, has_lanes: bool) -> list[str]:
    hidden_us = row.duration_us - row.early_us - row.own_us
    remarks = [f"starts {row.early_us:,.1f} us before its turn"] * (row.early_us >= _EARLY_US)
    remarks += [f"runs {hidden_us:,.1f} us more beside other work"] * (hidden_us >= _EARLY_US)
    return [
        str(at + 1),
        f"{row.own_us:,.1f}",
        f"{row.own_us / (wall_us or 1):.0%}",
        row.short_name,
        row.operator or row.role,
        _part(row),
        str(row.lane) * has_lanes,
        f"{row.own_p10_us:,.1f}-{row.own_p90_us:,.1f}" * (row.own_p10_us != row.own_p90_us),
        tail(row.module or "", _MODULE_WIDTH),
        "; ".join(remarks),
    ]
