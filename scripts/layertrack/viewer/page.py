"""The viewer's page: controls and the report's summary, beside a frame for Perfetto."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from layertrack.report.page_parts.markup import Html, document, hint, kernel_name, printable, tag
from layertrack.report.page_parts.passes import Pass, Record, passes_of, phase_of, stack_key, stack_title
from layertrack.report.page_parts.summary import render_summary, summary_style
from layertrack.viewer.perfetto import frame_url, origin_of

REPORT_SUFFIXES = (".layers.json", ".compact.json")
_SCHEMA_VERSION = 1
_TOP_KERNELS = 3
_LAYER_FIGURES = ("wall_us", "kernel_us", "idle_us", "communication_us", "kernels")
# What reading a file of the wrong shape can raise.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class ViewerPage:
    html: bytes
    policy: str
    notice: str | None  # why there is no summary


def build_page(trace: Path, ui_url: str) -> ViewerPage:
    """A report that is missing or damaged costs the summary, never the trace."""
    notice = f"No report lies beside {trace.name}, so there is no summary. add_layer_track.py writes one."
    for path in (trace.with_name(trace.name + suffix) for suffix in REPORT_SUFFIXES):
        try:
            return _render(trace, ui_url, _read_report(path), None)
        except FileNotFoundError:
            continue
        except _DAMAGE as cause:
            reason = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
            notice = f"The report {path.name} cannot be used ({reason}). Run the command that wrote it again."
    return _render(trace, ui_url, None, notice)


def _read_report(path: Path) -> Record:
    def reject(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    report = json.loads(path.read_bytes(), parse_constant=reject)
    if not isinstance(report, dict) or report.get("schema_version") != _SCHEMA_VERSION:
        raise ValueError(f"it is not a report of schema version {_SCHEMA_VERSION}")
    return report


def _render(trace: Path, ui_url: str, report: Record | None, notice: str | None) -> ViewerPage:
    passes = passes_of(report) if report else []
    data = {
        "title": printable(trace.name),
        "uiUrl": ui_url,
        "frameUrl": frame_url(ui_url, report, passes[0] if passes else None),
        **_navigation(report, passes),
    }
    summary = render_summary(report) if report else tag("main", tag("h1", trace.name), hint(notice), class_="summary")
    script = _asset("viewer.js")
    html = document(
        title=trace.name,
        head=[summary_style(), tag("style", _asset("viewer.css"))],
        body=[
            _asset("viewer.html"),
            tag("aside", summary, id="summary"),
            # With "<" escaped, no name can close the element.
            tag("script", Html(json.dumps(data, allow_nan=False).replace("<", "\\u003c")), type="application/json"),
            tag("script", script, type="module"),
        ],
    )
    return ViewerPage(html.encode(), _policy(script, origin_of(ui_url)), notice)


def _asset(name: str) -> Html:
    return Html(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _policy(script: str, ui_origin: str) -> str:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        f"connect-src 'self' {ui_origin}; frame-src {ui_origin}; base-uri 'none'; form-action 'none'"
    )


def _navigation(report: Record | None, passes: list[Pass]) -> Record:
    """Every pass and layer, however few the summary draws. Nanoseconds stay strings."""
    if not report:
        return {"stacks": [], "passes": [], "kernelNames": []}
    stacks = {stack_key(stack): place for place, stack in enumerate(report["stacks"])}
    names: dict[str, int] = {}

    def layer_row(layer: Record) -> list[object]:
        top = [
            [names.setdefault(kernel["name"], len(names)), float(kernel["us"]), int(kernel["count"])]
            for kernel in layer["top_kernels"][:_TOP_KERNELS]
        ]
        figures = [float(layer[key]) for key in _LAYER_FIGURES]
        return [int(layer["layer_id"]), *_span_ns(layer), printable(layer["kind"]), *figures, top]

    rows = [
        {
            "stack": stacks[stack_key(one.record)],
            "group": one.group,
            "index": int(one.record["pass_index"]),
            "phase": printable(phase_of(one.record)),
            "byAnchor": one.record["method"] == "anchor",
            "spanNs": _span_ns(one.record),
            "layers": [layer_row(layer) for layer in sorted(one.layers, key=lambda layer: int(layer["start_ns"]))],
        }
        for one in passes
    ]
    return {
        "stacks": [printable(stack_title(stack, report)) for stack in report["stacks"]],
        "passes": rows,
        "kernelNames": [kernel_name(name) for name in names],
    }


def _span_ns(record: Record) -> list[str]:
    return [str(int(record["start_ns"])), str(int(record["end_ns"]))]
