"""What differs from the base run: the headline, the step, and each kind's two typical layers."""

from __future__ import annotations

from layertrack.report.page_parts.markup import (
    Child,
    Html,
    cells,
    duration,
    hint,
    kernel,
    omitted,
    section_heading,
    sentence,
    table,
    tag,
    typeset,
)
from layertrack.report.page_parts.passes import Record
from layertrack.report.page_parts.typical import extent_us, layer_picture, role_shares

_MAX_GROUPS = 4
_MAX_KINDS = 4
_MAX_ROWS = 64
_MAX_LINES = 8
_FIGURES = ("Before", "After", "Change")


def render_comparison(report: Record, *, is_open: bool) -> Html | None:
    if not (compared := report.get("compared")):
        return None
    return tag(
        "section",
        section_heading("What changed", f"before: {compared['base_file']}", f"after: {report['source_file']}"),
        (tag("p", sentence(warning), class_="caution") for warning in compared["warnings"][:_MAX_LINES]),
        tag("p", typeset(compared["headline"]), class_="answer"),
        tag("details", tag("summary", "Layer by layer"), _details(compared, report["comparison"]), open=is_open),
        class_="comparison",
    )


def _details(compared: Record, entries: list[Record]) -> Child:
    budgets, unmatched = compared["budgets"][:_MAX_GROUPS], compared["unmatched"]
    return [
        (_group(budget, [entry for entry in entries if entry["budget"] == at]) for at, budget in enumerate(budgets)),
        omitted(len(budgets), len(compared["budgets"]), "groups of passes"),
        (hint(typeset(text)) for text in unmatched[:_MAX_LINES]),
        omitted(min(len(unmatched), _MAX_LINES), len(unmatched), "that found no partner"),
        hint(typeset(compared["method"])),
    ]


def _figures(row: Record) -> Html:
    change_us = row["us"] - row["base_us"]
    return cells(duration(row["base_us"]), duration(row["us"]), _signed(change_us))


def _signed(time_us: float) -> str:
    return ("+" if time_us > 0 else "\N{MINUS SIGN}" if time_us < 0 else "") + duration(abs(time_us))


def _group(budget: Record, entries: list[Record]) -> Child:
    rows = (tag("tr", cells(row["what"]), _figures(row)) for row in budget["rows"])
    return [
        tag("h3", typeset(budget["title"])),
        table(["In one step" if budget["is_step"] else "In one pass", *_FIGURES], rows, class_="changes"),
        map(_entry, entries[:_MAX_KINDS]),
        omitted(min(len(entries), _MAX_KINDS), len(entries), "kinds of layer"),
    ]


def _entry(entry: Record) -> Html:
    scale_us = max(extent_us(entry["base_layer"]), extent_us(entry["layer"]))
    differs = any(one["status"] != "same" for one in entry["kernels"])
    return tag(
        "div",
        tag("p", tag("b", entry["title"]), ": ", typeset(entry["sentence"])),
        _side("Before", entry, "base_", scale_us),
        _side("After", entry, "", scale_us),
        hint("Both are on one scale." + " Outlined kernels differ." * differs),
        _changes(entry["changes"]) if differs or entry["significant"] else None,
        tag("details", tag("summary", "Every kernel, side by side"), _aligned(entry["kernels"])),
        class_="kind",
    )


def _changes(changes: list[Record]) -> Child:
    shown = changes[:_MAX_ROWS]
    rows = (
        tag("tr", cells(typeset(one["text"])), _figures(one), cells(_signed(one["step_ms"] * 1000))) for one in shown
    )
    headings = ["In one layer", *_FIGURES, "All such layers"]
    return [table(headings, rows, class_="changes"), omitted(len(shown), len(changes), "changes")]


def _side(title: str, entry: Record, prefix: str, scale_us: float) -> Html:
    marked = {one[f"{prefix}position"] for one in entry["kernels"] if one["status"] != "same"}
    caption = tag("p", tag("b", title), f" {duration(entry[f'{prefix}wall_us'])}")
    layer = entry[f"{prefix}layer"]
    return tag("div", caption, layer_picture(layer, scale_us, marked), role_shares(layer), class_="side")


def _aligned(kernels: list[Record]) -> Child:
    def named(one: Record, prefix: str) -> Html | None:
        if (place := one[f"{prefix}position"]) is None:
            return None
        return kernel(f"{place + 1} {one[f'{prefix}short_name']}", one[f"{prefix}name"])

    shown = kernels[: 2 * _MAX_ROWS]
    rows = (tag("tr", cells(named(one, "base_"), named(one, ""), one["status"]), _figures(one)) for one in shown)
    headings = ["Kernel before", "Kernel after", "Status", *_FIGURES]
    return [table(headings, rows, class_="aligned"), omitted(len(shown), len(kernels), "kernels")]
