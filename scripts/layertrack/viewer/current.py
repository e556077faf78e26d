"""The page for the files as they are now: it is built again when the trace or a report changes."""

from __future__ import annotations

import gc
import hashlib
import json
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NoReturn

from layertrack.errors import LayerTrackError
from layertrack.report.page_parts.older import with_current_keys
from layertrack.report.page_parts.passes import Record
from layertrack.trace.digest import stored_sha256
from layertrack.viewer.contents import Contents, read_contents
from layertrack.viewer.page import Subject, ViewerPage, render_viewer
from layertrack.viewer.pairing import OtherTrace, require_same_contents, require_same_hash

REPORT_SUFFIXES = (".layers.json", ".compact.json")
_SCHEMA_VERSION = 1
# What reading a file of the wrong shape can raise.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class CurrentPage:
    def __init__(self, trace: Path, ui_url: str, on_built: Callable[[ViewerPage], object] = lambda _: None) -> None:
        self.trace = trace
        self._ui_url = ui_url
        self._on_built = on_built
        self._lock = threading.Lock()
        self._built: tuple[list[str], ViewerPage] | None = None

    def get(self) -> ViewerPage:
        with self._lock:
            versions = [_version_at(path) for path in (self.trace, *_report_paths(self.trace))]
            if self._built is None or self._built[0] != versions:
                self._built = versions, build_page(self.trace, self._ui_url)
                gc.collect()  # a trace's index is large, and full of cycles
                self._on_built(self._built[1])
            return self._built[1]


def version_of(status: os.stat_result) -> str:
    """Changes when a file is rewritten or replaced."""
    marks = (status.st_ino, status.st_size, status.st_mtime_ns)
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def _version_at(path: Path) -> str:
    try:
        return version_of(path.stat())
    except OSError:
        return "missing"


def _report_paths(trace: Path) -> list[Path]:
    return [trace.with_name(trace.name + suffix) for suffix in REPORT_SUFFIXES]


def build_page(trace: Path, ui_url: str) -> ViewerPage:
    """A report that is missing, damaged or another trace's costs the summary, never the trace."""
    subject = Subject(trace.name, _version_at(trace), ui_url)
    # Each of these reads the whole trace, so only if it is needed.
    read, sha256 = cache(lambda: read_contents(trace)), cache(lambda: stored_sha256(trace))
    notice = f"No report lies beside {trace.name}, so there is no summary. add_layer_track.py writes one."
    for path in _report_paths(trace):
        try:
            report, caveat = _read_report(path), None
            if "output_sha256" in report:
                require_same_hash(report, sha256())
            else:
                caveat = require_same_contents(report, read()[1])
            contents = Contents() if report["layers"] else read()[0]
            return render_viewer(subject, with_current_keys(report), contents, caveat)
        except FileNotFoundError:
            continue
        except OtherTrace as sign:
            notice = (
                f"The report {path.name} does not describe this trace ({sign}), so there is no summary. "
                "Label the source again, under a new name."
            )
        except LayerTrackError as error:
            notice = f"The report {path.name} cannot be checked against its trace: {error}"
        except _DAMAGE as cause:
            reason = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
            notice = f"The report {path.name} cannot be used ({reason}). Run the command that wrote it again."
    return render_viewer(subject, None, read()[0], notice)


def _read_report(path: Path) -> Record:
    def reject(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    report = json.loads(path.read_bytes(), parse_constant=reject)
    if not isinstance(report, dict) or report.get("schema_version") != _SCHEMA_VERSION:
        raise ValueError(f"it is not a report of schema version {_SCHEMA_VERSION}")
    return report
