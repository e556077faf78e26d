"""The `--html` page: one file with no script and no request, so it reads anywhere that it is attached."""

from __future__ import annotations

from typing import Any

from layertrack.report.page_parts.markup import document, tag
from layertrack.report.page_parts.older import with_current_keys
from layertrack.report.page_parts.summary import render_summary, summary_style

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render_page(report: dict[str, Any]) -> str:
    return document(
        title=f"Layers of {report['source_file']}",
        head=[tag("meta", http_equiv="Content-Security-Policy", content=_POLICY), summary_style()],
        body=[render_summary(with_current_keys(report))],
    )
