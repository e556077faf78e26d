"""The earlier calls, in the form that label.py now wants, until each topic's own module has them."""

from __future__ import annotations

import argparse

from layertrack.report.blocks import Topic
from layertrack.report.result import Result


def operator_topics(result: Result, options: argparse.Namespace) -> list[Topic]:
    return []
