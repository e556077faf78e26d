"""The page for the files as they are now: it is built again when the trace or a report changes."""

from __future__ import annotations

import gc
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from layertrack.report.stored import opened
from layertrack.viewer.contents import read_contents
from layertrack.viewer.files import UNUSABLE, View, read_report, report_paths
from layertrack.viewer.page import Subject, ViewerPage, render_viewer

_NO_HASH = "This report holds no hash of its trace, so nothing shows that the two belong together."


class CurrentPage:
    """`folder` lists every view that is served, where there is a folder of them."""

    def __init__(
        self,
        trace: Path,
        ui_url: str,
        folder: tuple[View, ...] = (),
        on_built: Callable[[ViewerPage], object] = lambda _: None,
    ) -> None:
        self.trace = trace
        self._ui_url = ui_url
        self._folder = folder
        self._on_built = on_built
        self._lock = threading.Lock()
        self._built: tuple[list[str], ViewerPage] | None = None

    def get(self) -> ViewerPage:
        with self._lock:
            versions = [_version_at(path) for path in (self.trace, *report_paths(self.trace))]
            if self._built is None or self._built[0] != versions:
                self._built = versions, build_page(self.trace, self._ui_url, self._folder)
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


def build_page(trace: Path, ui_url: str, folder: tuple[View, ...] = ()) -> ViewerPage:
    """A report that is missing, damaged or another trace's costs the summary, never the trace."""
    subject = Subject(trace, _version_at(trace), ui_url, folder)
    contents = read_contents(trace)
    if contents.damage:  # that explains any report's hash too, and its advice is the one to follow
        return render_viewer(subject, None, contents, None)
    notice = f"No report lies beside {trace.name}, so there is no summary. add_layer_track.py writes one."
    for path in report_paths(trace):
        try:
            report = read_report(path)
            if report.get("output_sha256", contents.sha256) == contents.sha256:
                banner = None if "output_sha256" in report else _NO_HASH
                return render_viewer(subject, opened(report), contents, banner)
            notice = (
                f"The report {path.name} does not describe this trace (the trace's SHA-256 is not the one that it "
                "records), so there is no summary. Label the source again, under a new name."
            )
        except FileNotFoundError:
            continue
        except UNUSABLE as cause:
            reason = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
            notice = f"The report {path.name} cannot be used ({reason}). Run the command that wrote it again."
    return render_viewer(subject, None, contents, notice)
