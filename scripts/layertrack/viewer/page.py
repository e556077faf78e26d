"""The viewer's page: controls and the report's summary, beside a frame for Perfetto."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from layertrack.report.page_parts.markup import Html, document, printable, tag
from layertrack.report.page_parts.passes import Record
from layertrack.report.page_parts.summary import render_summary, summary_style
from layertrack.viewer.contents import Contents
from layertrack.viewer.files import View
from layertrack.viewer.navigation import navigation
from layertrack.viewer.perfetto import origin_of

# Joined into one module, in this order.
_SCRIPTS = ("common", "history", "rows", "frame", "address", "strip", "links", "ranks", "viewer")


@dataclass(frozen=True)
class Subject:
    trace: Path
    version: str
    ui_url: str
    folder: tuple[View, ...]


@dataclass(frozen=True)
class ViewerPage:
    html: bytes
    policy: str
    notices: tuple[str, ...]  # what is wrong with the trace or its report


def render_viewer(subject: Subject, report: Record | None, contents: Contents, notice: str | None) -> ViewerPage:
    """`notice` says why there is no report, or that it could not be checked."""
    name = subject.trace.name
    rank = next((view.rank for view in subject.folder if view.trace == subject.trace), "")
    data = {
        "title": printable(name),
        "traceUrl": f"trace?{urlencode({'version': subject.version, 'rank': rank})}",
        "uiUrl": subject.ui_url,
        "rank": rank,
        "ranks": [[view.rank, view.is_late] for view in subject.folder],
        "rows": {"gpus": [gpu._asdict() for gpu in contents.rows.gpus], "hosts": contents.rows.hosts},
        "busySpanNs": contents.busy_span_ns and [str(time_ns) for time_ns in contents.busy_span_ns],
        "damage": contents.damage and printable(contents.damage),
        **navigation(report),
    }
    hints = [tag("p", text, class_="caution") for text in (notice, contents.warning) if text]
    if report:
        summary = [tag("div", hints, class_="summary") if hints else None, render_summary(report, in_viewer=True)]
    else:
        summary = [tag("main", tag("h1", name), hints, class_="summary")]
    script = Html("\n".join(_asset(f"{part}.js") for part in _SCRIPTS))
    html = document(
        title=name,
        head=[summary_style(), tag("style", _asset("viewer.css"))],
        body=[
            _asset("viewer.html"),
            tag("aside", summary, id="summary", class_="compared" if report and report.get("compared") else None),
            # With "<" escaped, no name can close the element.
            tag("script", Html(json.dumps(data, allow_nan=False).replace("<", "\\u003c")), type="application/json"),
            tag("script", script, type="module"),
        ],
    )
    notices = tuple(filter(None, (contents.damage, contents.warning, notice)))
    return ViewerPage(html.encode(), _policy(script, origin_of(subject.ui_url)), notices)


def _asset(name: str) -> Html:
    return Html(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _policy(script: str, ui_origin: str) -> str:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src 'self' data:; "
        f"connect-src 'self' {ui_origin}; frame-src {ui_origin}; base-uri 'none'; form-action 'none'"
    )
