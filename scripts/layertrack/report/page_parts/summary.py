"""The answer as the body of a page, with the charts that only a whole report can give. Every list is bounded."""

from __future__ import annotations

from pathlib import Path

from layertrack.report.blocks import Answer, Heading, Report, Topic
from layertrack.report.label_sentences import NOT_STREAMS
from layertrack.report.page_parts.charts import render_charts
from layertrack.report.page_parts.drawing import render_blocks
from layertrack.report.page_parts.markup import Child, Html, hint, omitted, tag
from layertrack.report.page_parts.passes import Pass, passes_of
from layertrack.report.page_parts.timeline import render_timeline
from layertrack.report.stored import answer_of
from layertrack.report.words import counted, typeset

_MAX_GROUPS = 8  # the viewer's summary follows the choice, so it has all that the report keeps
_OPEN_GROUPS = 3
_MAX_ITEMS = 12
_HEAT_CELLS_FIRST_GROUP, _HEAT_CELLS = 2100, 640
_WORDS = (
    "Layers count from zero, so L2 is the third. A pass is one run through all layers, and a step is one turn of the "
    "program's loop. A guide is the bar that marks one layer of one pass. Layers with like kernels are one kind."
)


def summary_style() -> Html:
    return tag("style", Html(Path(__file__).with_name("summary.css").read_text(encoding="utf-8")))


def render_summary(report: Report, *, in_viewer: bool = False) -> Html:
    return render_answer(answer_of(report), report, in_viewer=in_viewer)


def render_answer(answer: Answer, report: Report | None, *, in_viewer: bool = False) -> Html:
    passes, sections = passes_of(report) if report else [], list[Child]()
    groups = [topic for topic in answer.topics if topic.group is not None][: None if in_viewer else _MAX_GROUPS]
    for topic in answer.topics:
        if topic.group is None or not report:
            sections.append(_section(topic))
        elif any(topic is one for one in groups):
            sections.append(_group(topic, report, [one for one in passes if one.group == topic.group], in_viewer))
            if topic is groups[-1]:
                total = len(report["layer_groups"])
                sections.append(omitted(len(groups), total, "groups of passes, those with most GPU time"))
    notes = tag("section", tag("h2", "Notes"), _bounded_list([*answer.notes], "notes")) if answer.notes else None
    facts = _trace_facts(report) if report else None
    return tag("main", render_header(answer, report), sections, notes, facts, class_="summary")


def render_header(answer: Answer, report: Report | None) -> Html:
    badges = dict.fromkeys((caveat.label for caveat in answer.caveats), "caveat")
    if report and {stack["verification"] for stack in report["stacks"]} == {"verified"}:
        # Green says that all is well, so it needs a known coverage and nothing against it.
        badges["layer numbers verified"] = "verified" if report["coverage"] and not badges else ""
    if report and report["labelled_passes"]:
        badges[f"{counted(len(report['labelled_passes']), 'pass')} labelled"] = ""
    if report and report["compact_view"]:
        compacted = [gpu for gpu in report["gpus"] if gpu["lanes"] is not None]
        streams, lanes = (sum(gpu[key] for gpu in compacted) for key in ("streams", "lanes"))
        badges[f"compact view: {counted(streams, 'stream')} on {counted(lanes, 'lane')}"] = ""
    # The layers that the lead names are those of the group that offered the look.
    group = next((topic.group for topic in answer.major if any(answer.look is one for one in topic.looks)), None)
    return tag(
        "header",
        tag("h1", answer.title),
        tag("p", (tag("span", text, class_=f"badge {tone}".strip()) for text, tone in badges.items()), class_="badges"),
        tag("div", render_blocks(answer.lead), class_="answer", data_group=group),
        (tag("p", typeset(caveat.sentence), class_="caution") for caveat in answer.caveats_beside_lead),
    )


def _section(topic: Topic) -> Html | None:
    blocks = [*(topic.lead if topic.is_minor else ()), *topic.on_page, *topic.method]
    return tag("section", tag("h2", typeset(topic.title)), render_blocks(blocks)) if blocks and topic.title else None


def _group(topic: Topic, report: Report, passes: list[Pass], in_viewer: bool) -> Html:
    place, blocks = topic.group or 0, topic.opening([*topic.on_page, *topic.method])
    positions = {one.record["pass_index"]: one.position for one in passes}
    stalls = [stall for stall in report["stalls"] if stall["group"] == place]
    cells = _HEAT_CELLS if place else _HEAT_CELLS_FIRST_GROUP
    # The viewer's strip shows the typical layer already, and its charts are what people click, so they come early.
    cut = next((at for at, block in enumerate(blocks) if in_viewer and isinstance(block, Heading)), len(blocks))
    return tag(
        "details",
        tag("summary", tag("h2", topic.title)),
        render_blocks(blocks[:cut], positions, unfold=not place),
        render_charts(report["layer_groups"][place], passes, stalls, cells),
        render_blocks(blocks[cut:], positions),
        None if place else render_timeline(report, passes),
        open=place < _OPEN_GROUPS,
        class_="group",
        data_group=place,
    )


def _bounded_list(items: list[str], what: str) -> Child:
    shown = [tag("li", typeset(item)) for item in items[:_MAX_ITEMS]]
    return (tag("ul", shown, class_="facts"), omitted(len(shown), len(items), what)) if items else None


def _trace_facts(report: Report) -> Html:
    repairs = [f"Repaired: {kind} ({number:,})" for kind, number in report["repairs"].items()]
    provenance = {
        "Output": report.get("output_file"),  # --tables-only writes none
        "Source SHA-256": tag("code", report["source_sha256"]),
        "Restorable": {True: "yes", False: "no", None: None}[report.get("restorable")],
    }
    return tag(
        "section",
        tag("h2", "Trace"),
        _bounded_list([gpu["sentence"] for gpu in report["gpus"]], "GPUs"),
        hint(NOT_STREAMS) if report["compact_view"] else None,
        _bounded_list(repairs, "kinds of repair"),
        tag("dl", ([tag("dt", name), tag("dd", value)] for name, value in provenance.items() if value)),
        hint(_WORDS if report["layers"] else "This report has no layer figures. add_layer_track.py measures them."),
    )
