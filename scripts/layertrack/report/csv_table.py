"""The layer table as CSV."""

from __future__ import annotations

import csv
import io
import re
from operator import itemgetter

from layertrack.report.document import Report

_COLUMNS = (
    *("pid", "stack", "direction", "pass_index", "layer_id", "method", "phase", "kind", "start_relative_ms"),
    *("wall_us", "kernel_us", "idle_us", "communication_us", "kernels"),
)
_ACROSS_PASSES = ("median_wall_us", "spread_us")
_TOP = [f"top_kernel_{rank}{suffix}" for rank in (1, 2, 3) for suffix in ("", "_us")]
_group_of = itemgetter("pid", "stack", "direction", "phase", "method")


def layer_csv(report: Report) -> str:
    across = {}
    for group in report["layer_groups"]:
        ratios = {outlier["layer_id"]: outlier["ratio"] for outlier in group["outliers"]}
        for layer in group["layers"]:
            figures = [*(layer[key] for key in _ACROSS_PASSES), ratios.get(layer["layer_id"], ""), group["figures"]]
            across[_group_of(group), layer["layer_id"]] = figures
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow([*_COLUMNS, *_ACROSS_PASSES, "outlier_ratio", "figures", *_TOP, "doubt"])
    for layer in report["layers"]:
        top = [value for kernel in layer["top_kernels"] for value in (kernel["name"], kernel["us"])]
        figures = across.get((_group_of(layer), layer["layer_id"]), [""] * 4)
        cells = [*(layer[key] for key in _COLUMNS), *figures, *top, *[""] * (len(_TOP) - len(top))]
        table.writerow(map(_as_text, [*cells, layer["doubt"]]))
    return text.getvalue()


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    cell = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
