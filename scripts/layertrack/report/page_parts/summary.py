"""The summary's sections: answers first, then the evidence. Every list is bounded and says what it leaves out."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from layertrack.report.page_parts.comparison import render_comparison
from layertrack.report.page_parts.group import render_group
from layertrack.report.page_parts.markup import Child, Html, hint, omitted, sentence, tag, typeset
from layertrack.report.page_parts.passes import Record, passes_of
from layertrack.report.page_parts.typical import outside_work
from layertrack.report.words import counted, percent

_MAX_GROUPS = 8
_MAX_GROUPS_IN_VIEWER = 48  # there the summary follows the choice
_MAX_ITEMS = 12
_MAX_REASONS = 4  # sentences of evidence a stack
_LOW_COVERAGE = 0.5  # below this the layers are not where the time goes
_WORDS = (
    "Layers count from zero, so L2 is the third. A pass is one run through all layers, and a step lasts from one "
    "pass's start to the next. A guide is the bar that marks one layer of one pass in the trace."
)
_VERIFICATION = {"verified": "layer numbers verified", "asserted": "asserted by the user", "unverified": "unverified"}


def summary_style() -> Html:
    return tag("style", Html(Path(__file__).with_name("summary.css").read_text(encoding="utf-8")))


def render_summary(report: Record, *, in_viewer: bool = False) -> Html:
    passes, total = passes_of(report), len(report["layer_groups"])
    shown = min(total, _MAX_GROUPS_IN_VIEWER if in_viewer else _MAX_GROUPS)
    groups = [render_group(report, place, passes, in_viewer=in_viewer) for place in range(shown)]
    return tag(
        "main",
        _header(report),
        render_comparison(report, is_open=not in_viewer),
        _ranks(report),
        groups,
        omitted(len(groups), total, "groups of passes, those with most GPU time"),
        _evidence(report),
        _trace_facts(report),
        class_="summary",
    )


def _covers_little(report: Record) -> bool:
    return any(coverage["share"] < _LOW_COVERAGE for coverage in report["coverage"])


def _header(report: Record) -> Html:
    least = min(report["coverage"], key=lambda coverage: coverage["share"], default=None)
    low = least if _covers_little(report) else None
    doubts, age = report["sentences"]["doubts"], report["sentences"].get("age")
    return tag(
        "header",
        tag("h1", report["source_file"]),
        tag("p", _badges(report, low), class_="badges"),
        _low_coverage(low, report["notes"]) if low else least and hint(sentence(least["sentence"])),
        tag("p", doubts, class_="caution") if doubts else None,
        hint(age) if age else None,
        None if report["layers"] else hint("This report has no layer figures. add_layer_track.py measures them."),
    )


def _low_coverage(coverage: Record, notes: list[str]) -> Html:
    """The notes may say how to label the rest."""
    largest = outside_work(coverage["outside"][:3], "Largest outside the guides", is_open=True)
    return tag(
        "div", tag("p", sentence(coverage["sentence"])), largest, _bounded_list([*notes], "notes"), class_="caution"
    )


def _badges(report: Record, low_coverage: Record | None) -> list[Html]:
    doubts = sum(bool(layer["doubt"]) for layer in report["layers"]) if report["sentences"]["doubts"] else 0
    states = {stack["verification"] for stack in report["stacks"]}
    cautions = {
        f"guides cover {percent(low_coverage['share'] if low_coverage else 1)} of GPU time": low_coverage,
        f"{counted(doubts, 'guide')} in doubt": doubts,
        f"{counted(len(report['left_out']), 'pass')} left out": report["left_out"],
        "partial trace": report["partial"],
        "host time, not GPU time": any(stack["time_base"] == "host" for stack in report["stacks"]),
    }
    tones = {_VERIFICATION[state]: state for state in ("unverified", "asserted") if state in states}
    tones |= {text: "asserted" for text, holds in cautions.items() if holds}
    if states == {"verified"}:
        # Green says that all is well, so it needs a known coverage and nothing against it.
        tones[_VERIFICATION["verified"]] = "verified" if report["coverage"] and not tones else ""
    if report["labelled_passes"]:
        tones[f"{counted(len(report['labelled_passes']), 'pass')} labelled"] = ""
    if report["compact_view"]:
        compacted = [gpu for gpu in report["gpus"] if gpu["lanes"] is not None]
        streams, lanes = (sum(gpu[key] for gpu in compacted) for key in ("streams", "lanes"))
        tones[f"compact view: {counted(streams, 'stream')} on {counted(lanes, 'lane')}"] = ""
    return [tag("span", text, class_=f"badge {tone}".strip()) for text, tone in tones.items()]


def _ranks(report: Record) -> Html | None:
    lines = [tag("p", typeset(line.strip())) for line in report["sentences"].get("ranks", [])]
    return tag("section", tag("h2", "The GPUs compared"), lines) if lines else None


def _bounded_list(items: list[Child], what: str) -> Child:
    if not items:
        return None
    shown = items[:_MAX_ITEMS]
    return tag("ul", (tag("li", item) for item in shown), class_="facts"), omitted(len(shown), len(items), what)


def _evidence(report: Record) -> Html | None:
    if not report["stacks"] and not report["left_out"]:
        return None
    by_reason = defaultdict(list)
    for one in report["left_out"]:
        by_reason[one["reason"]].append(one)
    return tag(
        "section",
        tag("h2", "How the layers were found"),
        _bounded_list([_stack(stack) for stack in report["stacks"]], "stacks"),
        tag("h3", "Left without labels") if by_reason else None,
        _bounded_list([_left_out(alike) for alike in by_reason.values()], "reasons"),
        class_="evidence",
    )


def _stack(stack: Record) -> Child:
    reasons = stack["how"][:_MAX_REASONS]
    return [stack["sentence"], map(hint, reasons), omitted(len(reasons), len(stack["how"]), "statements")]


def _left_out(alike: list[Record]) -> Child:
    first = alike[0]
    when = "" if first["start_relative_ms"] is None else f", from {first['start_relative_ms']:,.1f} ms"
    advice = hint(first["advice"]) if first.get("advice") else None
    return [tag("b", counted(len(alike), "pass"), when), f": {first['reason']}.", advice]


def _trace_facts(report: Record) -> Html:
    repairs: list[Child] = [f"Repaired: {kind} ({number:,})" for kind, number in report["repairs"].items()]
    provenance = {
        "Output": report.get("output_file"),  # --tables-only writes none
        "Source SHA-256": tag("code", report["source_sha256"]),
        "Restorable": {True: "yes", False: "no", None: None}[report.get("restorable")],
    }
    return tag(
        "section",
        tag("h2", "Trace"),
        _bounded_list([gpu["sentence"] for gpu in report["gpus"]], "GPUs"),
        hint("In a compact view lanes are not streams, and nothing ran faster.") if report["compact_view"] else None,
        None if _covers_little(report) else _bounded_list(report["notes"], "notes"),
        _bounded_list(repairs, "kinds of repair"),
        tag("dl", ([tag("dt", name), tag("dd", value)] for name, value in provenance.items() if value)),
        hint(_WORDS) if report["layers"] else None,
    )
