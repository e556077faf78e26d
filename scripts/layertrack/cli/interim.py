"""The earlier calls, in the form that label.py now wants, until each topic's own module has them."""

from __future__ import annotations

import argparse

from layertrack.evidence.request import Request
from layertrack.report.blocks import Sentence, Topic
from layertrack.report.result import Result


def operator_topics(result: Result, options: argparse.Namespace) -> list[Topic]:
    return []


def comparison_topic(result: Result, request: Request, options: argparse.Namespace) -> tuple[Topic, int]:
    from layertrack.analysis.comparison import Run, compare
    from layertrack.cli.compare import _labelled, _names
    from layertrack.cli.job import about
    from layertrack.report.comparison import comparison_keys, comparison_lines

    with about("--compare", options):
        base = _labelled(options, request.reference)
    names = _names(options.compare, options.trace)
    comparison = compare(Run(names[0], base.trace, base.figures), Run(names[1], result.trace, result.figures))
    said = list(map(Sentence, comparison_lines(comparison)))
    return Topic("What changed", said[:1], said[1:], keys=comparison_keys(comparison)), 0
