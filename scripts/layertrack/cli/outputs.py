"""The files that a labelling run writes: the view, its report, and the tables and pictures beside them."""

from __future__ import annotations

import argparse
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from layertrack.analysis.figures import Figures
from layertrack.cli.job import Delivery, deliver, deliver_tables, targets_for
from layertrack.errors import LayerTrackError
from layertrack.evidence.request import Request
from layertrack.report.anchor_keys import anchor_keys
from layertrack.report.document import Report
from layertrack.report.result import Result
from layertrack.view.guides import GuideRow, PartRow, part_row
from layertrack.view.keep import events_to_keep
from layertrack.view.rows import view_of

if TYPE_CHECKING:
    from layertrack.analysis.comparison import Comparison

TABLE_FLAGS = ("csv", "html", "markdown", "svg")


def output_paths(options: argparse.Namespace) -> dict[str, Path]:
    """By their keys in --json."""
    paths = {flag: path for flag in TABLE_FLAGS if (path := getattr(options, flag))}
    for first, second in combinations(paths, 2):
        if paths[first] == paths[second]:
            raise LayerTrackError(f"--{first} and --{second} are both {paths[first]}. Give each its own name.")
    return paths if options.tables_only else targets_for(options.trace, options.output, "layers")._asdict() | paths


def write_outputs(
    result: Result, comparison: Comparison | None, request: Request, report: Report, options: argparse.Namespace
) -> Delivery:
    index, rows = result.trace, list(result.figures.rows)
    paths = output_paths(options)
    tables = {paths[flag]: partial(_render, flag, result, comparison) for flag in TABLE_FLAGS if flag in paths}
    if options.check or options.tables_only:
        report = report | anchor_keys(index, request, rows[0], None)
        return Delivery(report, ["Nothing was written (--check)."]) if options.check else deliver_tables(report, tables)
    view = view_of(
        index, rows, result.lanes, _part_rows(result.figures) if options.parts else {}, stripe=options.stripe
    )
    report, keep, kept = report | anchor_keys(index, request, rows[0], view), None, options.keep_passes
    if kept or options.drop_python:
        passes = [found for row in rows for found in row.passes] if kept else None
        keep = events_to_keep(index, passes, drop_python=options.drop_python)
        report = report | {"kept_passes": kept and [kept[0], kept[-1]], "dropped_python": options.drop_python}
    return deliver(index, view.edits, report, targets_for(options.trace, options.output, "layers"), tables, keep)


def _part_rows(figures: Figures) -> dict[GuideRow, PartRow]:
    rows = {
        row: part_row(row, figures.splitter.slices(guide for guides in passes.values() for guide in guides))
        for row, passes in figures.rows.items()
    }
    return {row: parts for row, parts in rows.items() if parts.slices}


def _render(flag: str, result: Result, comparison: Comparison | None, report: Report) -> str:
    # Imported only when asked for: an installed skill often has no bytecode cache, so each module costs a compile.
    if flag == "csv":
        from layertrack.report.csv_table import layer_csv

        return layer_csv(result)
    if flag == "markdown":
        from layertrack.report.markdown import breakdown_markdown, comparison_markdown

        return comparison_markdown(comparison) if comparison else breakdown_markdown(result)
    if flag == "svg":
        from layertrack.report.svg import comparison_svg, layer_svg

        return comparison_svg(comparison) if comparison else layer_svg(result)
    from layertrack.report.page import render_page

    return render_page(report)
