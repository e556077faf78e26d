"""One group of like passes: the step, the typical layer, anything unusual, and then every layer."""

from __future__ import annotations

from layertrack.report.page_parts.charts import kind_colours, render_charts
from layertrack.report.page_parts.markup import Child, Html, hint, kernel, omitted, sentence, tag
from layertrack.report.page_parts.passes import Pass, Record
from layertrack.report.page_parts.timeline import render_timeline
from layertrack.report.page_parts.typical import render_budget, render_typical_layers

_MAX_FINDINGS = 4
_OPEN_GROUPS = 3
_HEAT_CELLS_FIRST_GROUP = 2100
_HEAT_CELLS = 640


def render_group(report: Record, place: int, passes: list[Pass], *, in_viewer: bool) -> Html:
    group, breakdown = report["layer_groups"][place], report["breakdown"][place]
    own = [one for one in passes if one.group == place]
    stalls = [stall for stall in report["stalls"] if stall["group"] == place]
    typical = render_typical_layers(breakdown, kind_colours(group), open_table=not (place or in_viewer))
    layers = [
        _unusual(group, stalls, own),
        render_charts(group, own, stalls, _HEAT_CELLS if place else _HEAT_CELLS_FIRST_GROUP),
    ]
    return tag(
        "details",
        tag("summary", tag("h2", _title(group))),
        render_budget(breakdown),
        hint(group["figures"]),
        # The viewer's strip shows the typical layer already, and its charts are what people click.
        [layers, typical] if in_viewer else [typical, layers],
        None if place else render_timeline(report, own),
        open=place < _OPEN_GROUPS,
        class_="group",
        data_group=place,
    )


def _title(group: Record) -> str:
    """A stack's name is the model's own, so it keeps its case."""
    return group["title"] if group["title"].startswith(group["stack"]) else sentence(group["title"])


def _unusual(group: Record, stalls: list[Record], passes: list[Pass]) -> Child:
    positions = {one.record["pass_index"]: one.position for one in passes}
    outliers = [
        tag(
            "li",
            sentence(outlier["sentence"]),
            outlier["cause_kernel"] and kernel("The kernel's whole name", outlier["cause_kernel"]),
            data_layer=outlier["layer_id"],
        )
        for outlier in group["outliers"][:_MAX_FINDINGS]
    ]
    waits = [
        tag("li", sentence(one["sentence"]), data_layer=one["layer_id"], data_pass=positions.get(one["pass_index"]))
        for one in stalls[:_MAX_FINDINGS]
    ]
    return [
        tag("h3", "Anything unusual"),
        tag("p", sentence(group["verdict"]), class_="verdict"),
        tag("ul", outliers, class_="outliers") if outliers else None,
        omitted(len(outliers), len(group["outliers"]), "outliers"),
        tag("ul", waits, class_="outliers stalls") if waits else None,
        omitted(len(waits), len(stalls), "listed stalls"),
    ]
