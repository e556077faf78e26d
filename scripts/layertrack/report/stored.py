"""The answer as keys of the report, and back. This is also the way to open a report of an earlier release."""

from __future__ import annotations

from typing import Any

from layertrack.report import blocks
from layertrack.report.blocks import Answer, Report

SCHEMA_VERSION = 1
_TYPES = {name: one for name, one in vars(blocks).items() if hasattr(one, "_field_defaults")}
_MAPPINGS = ("names", "times_ns", "files")  # the fields whose keys are data, and may be any name


def answer_keys(answer: Answer) -> Report:
    """The report keeps what the page shows."""
    shown = (one._replace(brief=(), full=(), page=one.on_page, drawn=(), keys={}) for one in answer.topics)
    return {
        "title": answer.title,
        "answer": [sentence.text for sentence in answer.lead],
        "caveats": [caveat._asdict() for caveat in answer.caveats],
        "topics": [_plain(topic) for topic in shown if topic.title or topic.lead or topic.caveats or topic.looks],
    }


def answer_of(report: Report) -> Answer:
    """`report` has today's keys: see `opened`."""
    return Answer(report["title"], _typed(report["topics"]), report["notes"])


def opened(report: Report) -> Report:
    """A stored report of any release, with today's keys."""
    if "topics" in report:
        return report
    from layertrack.report.older import answer_in, with_figure_keys

    report = with_figure_keys(report)
    return report | answer_keys(answer_in(report))


def _plain(value: Any) -> Any:
    if hasattr(value, "_field_defaults"):
        given = {key: own for key, own in value._asdict().items() if own != value._field_defaults.get(key, ...)}
        return {"type": type(value).__name__, **{key: _plain(own) for key, own in given.items()}}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        given = {key: own if key in _MAPPINGS else _typed(own) for key, own in value.items()}
        return _TYPES[given.pop("type")](**given)
    return list(map(_typed, value)) if isinstance(value, list) else value
