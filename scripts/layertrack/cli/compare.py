"""--compare: label the base with the same evidence flags, and set it against the trace."""

from __future__ import annotations

import argparse
from pathlib import Path

from layertrack.analysis.comparison import Comparison, Run, compare
from layertrack.analysis.figures import analyse
from layertrack.cli.console import Progress
from layertrack.cli.earlier_view import request_for_view
from layertrack.cli.job import about, open_trace, require_worker_trace
from layertrack.errors import Refusal
from layertrack.evidence.select import decide
from layertrack.report.comparison import comparison_keys, comparison_lines
from layertrack.report.document import Report
from layertrack.report.result import Result, result_of
from layertrack.report.summary import summary_lines
from layertrack.trace.index import TraceIndex
from layertrack.view.guides import guide_rows


def compare_with_base(
    result: Result, options: argparse.Namespace, reference: TraceIndex | None
) -> tuple[Comparison, Report, list[str]]:
    """The comparison, its keys in the report, and its lines in the summary."""
    with about("--compare", options):
        base = _labelled(options, reference)
    names = _names(options.compare, options.trace)
    comparison = compare(Run(names[0], base.trace, base.figures), Run(names[1], result.trace, result.figures))
    labels = summary_lines(base._replace(gpus=[]), times=False)
    lines = [*comparison_lines(comparison), f"== Before: {names[0]}", *labels, f"== After: {names[1]}"]
    return comparison, comparison_keys(comparison), lines


def _labelled(options: argparse.Namespace, reference: TraceIndex | None) -> Result:
    given = open_trace(options.compare, Progress(), salvage=options.salvage)
    require_worker_trace(given, host_scopes_will_do=True)
    index, request = request_for_view(given, options, reference)
    decision = decide(index, request)
    if decision.refusal:
        raise Refusal(decision.refusal.split("\n"))
    figures = analyse(index, guide_rows(decision.passes), decision.left_out, reference, options.communication_regex)
    return result_of("measured", index, request.gpus, {}, figures, decision.left_out, decision.notes)


def _names(base: Path, new: Path) -> list[str]:
    """As much of each path as tells them apart: the rest need not go into a pull request."""
    first, second = base.absolute().parts, new.absolute().parts
    length = next((n for n in range(1, min(len(first), len(second))) if first[-n] != second[-n]), 1)
    return ["/".join(parts[-length:]) for parts in (first, second)]
