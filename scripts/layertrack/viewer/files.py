"""The files that the viewer shows: a trace's report, and a folder's labelled ranks."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from layertrack.report.page_parts.markup import printable
from layertrack.report.page_parts.passes import Record
from layertrack.report.stored import SCHEMA_VERSION

REPORT_SUFFIXES = (".layers.json", ".compact.json")
# What reading a file of the wrong shape can raise.
UNUSABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class View(NamedTuple):
    trace: Path
    rank: str  # unique in its folder
    is_late: bool


def report_paths(trace: Path) -> list[Path]:
    return [trace.with_name(trace.name + suffix) for suffix in REPORT_SUFFIXES]


def read_report(path: Path) -> Record:
    def reject(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    report = json.loads(path.read_bytes(), parse_constant=reject)
    if not isinstance(report, dict) or report.get("schema_version") != SCHEMA_VERSION:
        raise ValueError(f"it is not a report of schema version {SCHEMA_VERSION}")
    return report


def views_among(files: list[Path]) -> tuple[View, ...]:
    """Those that have a report beside them. A file's name stands in for a rank that is unknown or comes twice."""
    views = [_view(path) for path in files if any(report.is_file() for report in report_paths(path))]
    counts = Counter(view.rank for view in views)
    return tuple(view if counts[view.rank] == 1 else view._replace(rank=printable(view.trace.name)) for view in views)


def _view(trace: Path) -> View:
    with suppress(*UNUSABLE):  # its own page says what is wrong with a report
        capture = read_report(report_paths(trace)[0])["capture"]
        is_late = bool(capture["late"]) and capture["late"]["rank"] == capture["rank"]
        return View(trace, printable(capture["rank"]), is_late)
    return View(trace, printable(trace.name), False)
