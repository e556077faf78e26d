"""The viewer's page: controls and the report's summary, beside a frame for Perfetto."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from layertrack.report.page_parts.markup import Html, document, hint, printable, tag
from layertrack.report.page_parts.passes import Record
from layertrack.report.page_parts.summary import render_summary, summary_style
from layertrack.viewer.contents import Contents
from layertrack.viewer.navigation import navigation
from layertrack.viewer.perfetto import frame_url, origin_of

_SCRIPTS = ("common.js", "frame.js", "address.js", "strip.js", "viewer.js")  # joined into one module, in this order


@dataclass(frozen=True)
class Subject:
    name: str  # of the trace
    version: str
    ui_url: str


@dataclass(frozen=True)
class ViewerPage:
    html: bytes
    policy: str
    notices: tuple[str, ...]  # what is wrong with the trace or its report


def render_viewer(subject: Subject, report: Record | None, contents: Contents, notice: str | None) -> ViewerPage:
    """`notice` says why there is no report, or how far it could be checked."""
    pids = [stack["pid"] for stack in report["stacks"]] if report else []
    data = {
        "title": printable(subject.name),
        "traceUrl": f"trace?version={subject.version}",
        "uiUrl": subject.ui_url,
        "frameUrl": frame_url(subject.ui_url, pids or contents.gpu_pids),
        "busySpanNs": contents.busy_span_ns and [str(time_ns) for time_ns in contents.busy_span_ns],
        "damage": contents.damage and printable(contents.damage),
        **navigation(report),
    }
    hints = [hint(text) for text in (notice, contents.warning) if text]
    if report:
        summary = [tag("div", hints, class_="summary") if hints else None, render_summary(report, in_viewer=True)]
    else:
        summary = [tag("main", tag("h1", subject.name), hints, class_="summary")]
    script = Html("\n".join(map(_asset, _SCRIPTS)))
    html = document(
        title=subject.name,
        head=[summary_style(), tag("style", _asset("viewer.css"))],
        body=[
            _asset("viewer.html"),
            tag("aside", summary, id="summary"),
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
