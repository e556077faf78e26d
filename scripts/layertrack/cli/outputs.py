"""The files that a labelling run writes: the view, its report, and the tables and pictures beside them."""

from __future__ import annotations

import argparse
import os
from functools import partial
from itertools import combinations
from pathlib import Path

from layertrack.analysis.figures import Figures
from layertrack.cli.job import Delivery, deliver, deliver_tables, targets_for
from layertrack.errors import LayerTrackError
from layertrack.evidence.request import Request
from layertrack.report.anchor_keys import anchor_keys
from layertrack.report.blocks import Answer, Report
from layertrack.report.result import Result
from layertrack.trace.publish import require_free
from layertrack.view.guides import GuideRow, PartRow, part_row, stage_row
from layertrack.view.keep import events_to_keep
from layertrack.view.rows import view_of

TABLE_FLAGS = ("csv", "html", "markdown", "svg")


def output_paths(options: argparse.Namespace) -> dict[str, Path]:
    """By their keys in --json."""
    paths = {flag: path for flag in TABLE_FLAGS if (path := getattr(options, flag))}
    for first, second in combinations(paths, 2):
        if paths[first] == paths[second]:
            raise LayerTrackError(f"--{first} and --{second} are both {paths[first]}. Give each its own name.")
    return paths if options.tables_only else targets_for(options.trace, options.output, "layers")._asdict() | paths


def require_free_names(paths: dict[str, Path], options: argparse.Namespace) -> None:
    """--check finds fault with every name that was given, but not with a view that an earlier run left."""
    for flag in TABLE_FLAGS:
        if flag in paths and os.path.lexists(paths[flag]):
            raise LayerTrackError(
                f"{paths[flag]} already exists, and is never overwritten. Give --{flag} another name."
            )
    require_free(path for key, path in paths.items() if key in TABLE_FLAGS or options.output or not options.check)


def write_outputs(
    result: Result, answer: Answer, request: Request, report: Report, options: argparse.Namespace
) -> Delivery:
    index, figures, rows = result.trace, result.figures, list(result.figures.rows)
    paths = output_paths(options)
    tables = {paths[flag]: partial(_table, flag, result, answer) for flag in TABLE_FLAGS if flag in paths}
    if options.check or options.tables_only:
        report = report | anchor_keys(index, request, rows[0], None)
        return Delivery(report, ["Nothing was written (--check)."]) if options.check else deliver_tables(report, tables)
    stages = [stage_row(pid, ledger.stage_slices()) for pid, ledger in figures.ledgers.items() if options.parts]
    parts = _part_rows(figures) if options.parts else {}
    view = view_of(index, rows, result.lanes, parts, stages=stages, stripe=options.stripe)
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


def _table(flag: str, result: Result, answer: Answer, report: Report) -> str:
    if flag != "csv":
        return render(flag, answer._replace(notes=report["notes"]), report)
    from layertrack.report.csv_table import layer_csv

    return layer_csv(result, answer)


def render(flag: str, answer: Answer, report: Report | None = None) -> str:
    """With a report, the page has its charts too."""
    # Imported only when asked for: an installed skill often has no bytecode cache, so each module costs a compile.
    if flag == "markdown":
        from layertrack.report.markdown import render_markdown

        return render_markdown(answer)
    if flag == "svg":
        from layertrack.report.svg import render_svg

        return render_svg(answer)
    from layertrack.report.page import render_page

    return render_page(answer, report)
