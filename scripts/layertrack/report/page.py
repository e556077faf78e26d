"""The `--html` page: one file with no script and no request, so it reads anywhere that it is attached."""

from __future__ import annotations

from layertrack.report.blocks import Answer, Report
from layertrack.report.page_parts.markup import document, tag
from layertrack.report.page_parts.summary import render_answer, summary_style

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render_page(answer: Answer, report: Report | None = None) -> str:
    return document(
        title=answer.title,
        head=[tag("meta", http_equiv="Content-Security-Policy", content=_POLICY), summary_style()],
        body=[render_answer(answer, report)],
    )
