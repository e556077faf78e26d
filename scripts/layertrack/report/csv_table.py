"""The layer table as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator

from layertrack.analysis.figures import Group
from layertrack.analysis.measure import Measured
from layertrack.kernel_names import short_name
from layertrack.report.blocks import Answer
from layertrack.report.layer_rows import kind_word, longest_kernels
from layertrack.report.result import Result
from layertrack.report.sentences import exactness
from layertrack.report.words import us

_COLUMNS = (
    *("pid", "stack", "direction", "pass_index", "layer_id", "method", "phase", "kind", "start_relative_ms"),
    *("wall_us", "kernel_us", "idle_us", "communication_us", "kernels"),
    *("median_wall_us", "spread_us", "outlier_ratio", "figures"),
    *(f"top_kernel_{rank}{suffix}" for rank in (1, 2, 3) for suffix in ("", "_us")),
    *("doubt", "group", "batch_size", "tokens", "kind_name", "own_us", "attention_us", "mlp_us"),
    *(f"top_kernel_{rank}_whole" for rank in (1, 2, 3)),
    *("caveats", "own_idle_us", "other_work_us"),
)
Cells = dict[str, object]


def layer_csv(result: Result, answer: Answer) -> str:
    groups, caveats = result.figures.groups, "; ".join(dict.fromkeys(caveat.label for caveat in answer.caveats))
    numbers = {found: number for number, group in enumerate(groups) for found in group.passes}
    across = [dict(_across_passes(group)) for group in groups]
    text = io.StringIO()
    table = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    table.writeheader()
    for row in result.figures.guides():
        number = numbers[row.guide.source]
        pooled = {"figures": "In doubt."} if row.guide.layer.doubt else across[number][row.layer_id]
        cells = _cells(row, groups[number], result) | pooled | {"group": number, "caveats": caveats}
        table.writerow({column: _as_text(cell) for column, cell in cells.items()})
    return text.getvalue()


def _across_passes(group: Group) -> Iterator[tuple[int, Cells]]:
    ratios, figures = {outlier.layer_id: round(outlier.ratio, 2) for outlier in group.outliers}, exactness(group)
    for layer_id, times in group.medians.items():
        spread = {"median_wall_us": us(times.wall_ns), "spread_us": us(times.longest_wall_ns - times.shortest_wall_ns)}
        yield layer_id, {**spread, "outlier_ratio": ratios.get(layer_id), "figures": figures}


def _cells(row: Measured, group: Group, result: Result) -> Cells:
    found, layer = row.guide.source, row.guide.layer
    cells: Cells = {
        "pid": found.pid,
        "stack": found.stack,
        "direction": found.direction,
        "pass_index": found.index,
        "layer_id": layer.layer_id,
        "method": found.method,
        "phase": found.phase,
        "kind": kind_word(row, group),
        "start_relative_ms": result.trace.relative_ms(row.guide.start_ns),
        "wall_us": us(row.wall_ns),
        "kernel_us": us(row.kernel_ns),
        "idle_us": us(row.uncovered_ns),
        "communication_us": us(row.communication_ns),
        "kernels": row.make_up.kernels,
        "doubt": layer.doubt,
        "batch_size": group.size.batch,
        "tokens": group.size.tokens,
        "kind_name": layer.kind_name,
        "own_us": us(row.busy_ns),
        "own_idle_us": us(row.idle_ns),
        "other_work_us": us(row.other_work_ns),
    }
    for rank, (name, time_ns) in enumerate(longest_kernels(row), 1):
        column = f"top_kernel_{rank}"
        cells |= {column: short_name(name), f"{column}_us": us(time_ns), f"{column}_whole": name}
    parts = () if layer.doubt else result.figures.splitter.split(row).parts
    for part in {"attention", "mlp"}.intersection(parts):
        cells[f"{part}_us"] = us(sum(own_ns for own_ns, its in zip(row.own_ns(), parts, strict=True) if its == part))
    return cells


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    cell = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
