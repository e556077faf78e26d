"""The files beside the view: CSV and HTML.

Each is imported only when asked for: an installed skill often has no bytecode cache, so each module costs a compile.
"""

from __future__ import annotations

import argparse
from functools import partial
from itertools import combinations
from pathlib import Path

from layertrack.cli.job import Tables
from layertrack.errors import LayerTrackError
from layertrack.report.document import Report
from layertrack.report.result import Result

TABLE_FLAGS = ("csv", "html")


def table_paths(options: argparse.Namespace) -> dict[str, Path]:
    paths = {flag: path for flag in TABLE_FLAGS if (path := getattr(options, flag))}
    for first, second in combinations(paths, 2):
        if paths[first] == paths[second]:
            raise LayerTrackError(f"--{first} and --{second} are both {paths[first]}. Give each its own name.")
    return paths


def tables_for(paths: dict[str, Path], result: Result) -> Tables:
    return {path: partial(_render, flag, result) for flag, path in paths.items()}


def _render(flag: str, result: Result, report: Report) -> str:
    if flag == "csv":
        from layertrack.report.csv_table import layer_csv

        return layer_csv(result)
    from layertrack.report.page import render_page

    return render_page(report)
