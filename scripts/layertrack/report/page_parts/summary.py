"""The summary's sections, in the order that a reader needs them. Every list is bounded and says what it leaves out."""

from __future__ import annotations

from pathlib import Path

from layertrack.report.page_parts.charts import render_group
from layertrack.report.page_parts.markup import Child, Html, count, hint, kernel_name, omitted, section_heading, tag
from layertrack.report.page_parts.passes import Pass, Record, gpu_title, passes_of, phase_of, stack_title
from layertrack.report.page_parts.timeline import render_timeline

_MAX_GROUPS = 8
_MAX_ITEMS = 12
_MAX_REASONS = 3  # sentences of evidence a stack
_HEAT_CELLS_FIRST_GROUP = 2100
_HEAT_CELLS = 640
_VERIFICATION = {"verified": "verified", "asserted": "asserted by the user", "unverified": "unverified"}


def summary_style() -> Html:
    return tag("style", Html(Path(__file__).with_name("summary.css").read_text(encoding="utf-8")))


def render_summary(report: Record) -> Html:
    passes = passes_of(report)
    groups = [_group(report, place, passes) for place in range(min(len(report["layer_groups"]), _MAX_GROUPS))]
    return tag(
        "main",
        _header(report),
        groups[:1],
        render_timeline(report, passes),
        groups[1:],
        omitted(len(groups), len(report["layer_groups"]), "groups of passes, those with most GPU time"),
        _evidence(report),
        _trace_facts(report),
        class_="summary",
    )


def _badge(text: str, tone: str = "") -> Html:
    return tag("span", text, class_=f"badge {tone}".strip())


def _verification_badge(verification: str) -> Html:
    return _badge(_VERIFICATION[verification], verification)


def _header(report: Record) -> Html:
    states = {stack["verification"] for stack in report["stacks"]}
    badges = [_verification_badge(state) for state in _VERIFICATION if state in states]
    if report["partial"]:
        badges.append(_badge("partial trace", "asserted"))
    if any(stack["time_base"] == "host" for stack in report["stacks"]):
        badges.append(_badge("host time, not GPU time", "asserted"))
    if report["labelled_passes"]:
        badges.append(_badge(f"{count(len(report['labelled_passes']), 'pass')} labelled"))
    if report["left_out"]:
        badges.append(_badge(f"{len(report['left_out']):,} left out", "asserted"))
    if report["compact_view"]:
        compacted = [gpu for gpu in report["gpus"] if gpu["lanes"] is not None]
        streams, lanes = (sum(gpu[key] for gpu in compacted) for key in ("streams", "lanes"))
        badges.append(_badge(f"compact view: {count(streams, 'stream')} on {count(lanes, 'lane')}"))
    return tag(
        "header",
        tag("h1", report["source_file"]),
        tag("p", badges, class_="badges"),
        tag("p", tag("b", "Evidence: "), report["evidence"]) if report["evidence"] else None,
        None if report["layers"] else hint("This report has no layer figures. add_layer_track.py measures them."),
    )


def _group(report: Record, place: int, passes: list[Pass]) -> Html:
    group = report["layer_groups"][place]
    facts = [count(len(group["layers"]), "layer"), count(group["passes"], "pass"), phase_of(group), group["method"]]
    heading = section_heading(stack_title(group, report), *facts)
    own = [one for one in passes if one.group == place]
    body = render_group(group, own, _HEAT_CELLS if place else _HEAT_CELLS_FIRST_GROUP)
    return tag("details", tag("summary", heading), body, open=place < 3, class_="group", data_group=place)


def _bounded_list(items: list[Child], what: str) -> Child:
    if not items:
        return None
    shown = items[:_MAX_ITEMS]
    return tag("ul", (tag("li", item) for item in shown), class_="facts"), omitted(len(shown), len(items), what)


def _evidence(report: Record) -> Html | None:
    if not report["stacks"] and not report["left_out"]:
        return None
    left_out: list[Child] = [_left_out(one) for one in report["left_out"]]
    return tag(
        "section",
        tag("h2", "Evidence"),
        _bounded_list([_stack(stack, report) for stack in report["stacks"]], "stacks"),
        tag("h3", "Left without labels") if left_out else None,
        _bounded_list(left_out, "passes left out"),
        class_="evidence",
    )


def _stack(stack: Record, report: Record) -> Child:
    facts = f": L{stack['first_layer']} to L{stack['last_layer']}, {count(stack['passes'], 'pass')}"
    reasons = stack["evidence"][:_MAX_REASONS]
    return [
        tag("b", stack_title(stack, report)),
        f"{facts}, by {' and '.join(stack['methods'])} ",
        _verification_badge(stack["verification"]),
        (hint(reason) for reason in reasons),
        omitted(len(reasons), len(stack["evidence"]), "statements"),
        hint("Landmarks: ", ", ".join(map(kernel_name, stack["landmarks"]))) if stack["landmarks"] else None,
    ]


def _left_out(one: Record) -> Child:
    start_ms = one["start_relative_ms"]
    where = [one["stack"], None if start_ms is None else f"at {start_ms:,.3f} ms"]
    return [tag("b", " ".join(filter(None, where))), ": ", one["reason"]]


def _gpu(gpu: Record) -> Child:
    facts = f": {count(gpu['events'], 'event')} on {count(gpu['streams'], 'stream')}"
    facts += "." if gpu["lanes"] is None else f", drawn on {count(gpu['lanes'], 'lane')}."
    if gpu["hidden_in_source"]:
        facts += f" Perfetto hides {gpu['hidden_in_source']:,} of them in the source"
        facts += "; --max-gpu-lanes would show them." if gpu["lanes"] is None else " and none here."
    if gpu["implausible_events"]:
        facts += f" Events with an implausible time: {gpu['implausible_events']:,}."
    return [tag("b", " · ".join(filter(None, [gpu_title(gpu), gpu["name"]]))), facts]


def _trace_facts(report: Record) -> Html:
    repairs: list[Child] = [f"Repaired: {kind} ({number:,})" for kind, number in report["repairs"].items()]
    provenance = {
        "Output": report["output_file"],
        "Source SHA-256": tag("code", report["source_sha256"]),
        "Self-check": report["self_check"],
        "Restorable": "yes" if report["restorable"] else "no",
    }
    return tag(
        "section",
        tag("h2", "Trace"),
        _bounded_list([_gpu(gpu) for gpu in report["gpus"]], "GPUs"),
        hint("In a compact view lanes are not streams, and nothing ran faster.") if report["compact_view"] else None,
        _bounded_list(report["notes"], "notes"),
        _bounded_list(repairs, "kinds of repair"),
        tag("dl", ([tag("dt", name), tag("dd", value)] for name, value in provenance.items() if value)),
        hint("Layers count from zero: L2 is the third.") if report["layers"] else None,
    )
