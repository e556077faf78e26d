"""--compare: label the base with the same evidence flags, and set it against the trace."""

from __future__ import annotations

import argparse
from pathlib import Path

from layertrack.analysis.comparison import compare
from layertrack.analysis.workload import Run
from layertrack.cli.console import Progress
from layertrack.cli.earlier_view import request_for_view
from layertrack.cli.job import about, open_trace, require_worker_trace
from layertrack.cli.measure import measure
from layertrack.errors import Refusal
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.report.blocks import Caveat, Topic
from layertrack.report.caveats import caveats_of
from layertrack.report.comparison import topic_of
from layertrack.report.result import Result, result_of
from layertrack.report.steps import steps_topic
from layertrack.trace.index import TraceIndex

GATE_FAILED = 4


def comparison_topic(result: Result, request: Request, options: argparse.Namespace) -> tuple[Topic, int]:
    """With the exit code that --fail-above asks for."""
    with about("--compare", options):
        base = _labelled(options, request.reference)
    names = _names(options.compare, options.trace)
    comparison = compare(
        *(Run(name, one.trace, one.figures, one.left_out) for name, one in zip(names, (base, result), strict=True))
    )
    # The trace's own caveats come with its labels. One that holds for both runs is said once.
    own = _caveats(result)
    of_base = [Caveat(one.label, f"in the base, {one.text}") for one in _caveats(base) if one not in own]
    limit = options.fail_above
    return topic_of(comparison, of_base, limit), GATE_FAILED if limit is not None and comparison.fails(limit) else 0


def _caveats(result: Result) -> list[Caveat]:
    return [*caveats_of(result), *steps_topic(result.figures).caveats]


def _labelled(options: argparse.Namespace, reference: TraceIndex | None) -> Result:
    given = open_trace(options.compare, Progress(), salvage=options.salvage)
    require_worker_trace(given, host_scopes_will_do=True)
    index, request = request_for_view(given, options, reference)
    decision = decide(index, request)
    if decision.refusal:
        raise Refusal(decision.refusal.split("\n"))
    figures = measure(index, request, decision, options, is_base=True)
    return result_of("measured", index, request.gpus, {}, figures, decision.left_out, decision.notes)


def _names(base: Path, new: Path) -> list[str]:
    """As much of each path as tells them apart: the rest need not go into a pull request."""
    first, second = base.absolute().parts, new.absolute().parts
    length = next((n for n in range(1, min(len(first), len(second))) if first[-n] != second[-n]), 1)
    return ["/".join(parts[-length:]) for parts in (first, second)]
