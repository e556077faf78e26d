"""Where the time goes: the step's budget, and each kind's typical layer as a picture and a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import groupby

from layertrack.analysis.parts import INFERRED
from layertrack.report.breakdown import METHOD
from layertrack.report.page_parts.markup import (
    Child,
    Html,
    cells,
    duration,
    hint,
    join,
    kernel,
    omitted,
    percent,
    sentence,
    table,
    tag,
)
from layertrack.report.page_parts.passes import Record
from layertrack.report.sentences import PART_NAMES
from layertrack.report.words import counted
from layertrack.report.words import percent as share_text

_MAX_KINDS = 6
_MAX_ROWS = 64
_MAX_BOXES = 300
_MAX_LANES = 6
_MAX_OUTSIDE = 5
_NOTABLE_OUTSIDE = 0.1  # of a step: this much other work is worth naming unasked
_MODULE_WIDTH = 30
_ROLES = ("gemm", "attention", "experts", "norm", "communication")  # the style sheet has a colour for each


def role_class(role: str) -> str:
    return f"role-{role.lower() if role.lower() in _ROLES else 'other'}"


def render_budget(breakdown: Record) -> Child:
    if not breakdown["budget"]:
        return None
    said = tag("p", sentence(breakdown["budget"]), class_="answer")
    if not (step := breakdown["step"]):
        return said
    terms_us = {
        ("Layers at work", "layers"): step["layers_us"] - step["layers_idle_us"],
        ("Idle in layers", "layers-idle"): step["layers_idle_us"],
        ("Other GPU work", "role-other"): step["outside_busy_us"],
        ("Idle outside", "idle"): step["outside_idle_us"],
    }
    total_us = step["total_us"]
    is_notable = step["outside_busy_us"] >= _NOTABLE_OUTSIDE * total_us
    bar = (
        tag("i", class_=colour, style=f"width:{percent(time_us, total_us)}", title=f"{name}: {duration(time_us)}")
        for (name, colour), time_us in terms_us.items()
    )
    return [
        said,
        tag("div", bar, class_="budget"),
        _key(terms_us, total_us),
        outside_work(step["outside"], "Largest outside the layers, each step", is_open=is_notable),
    ]


def _key(times_us: dict[tuple[str, str], float], total_us: float) -> Html:
    items = (
        tag("li", tag("i", class_=f"swatch {colour}"), f"{name} {share_text(time_us / total_us)}")
        for (name, colour), time_us in times_us.items()
        if time_us > 0 < total_us
    )
    return tag("ul", items, class_="shares")


def outside_work(outside: list[Record], title: str, *, is_open: bool) -> Html | None:
    items = [
        tag("li", tag("span", duration(work["us"])), kernel(work["short_name"], work["name"]))
        for work in outside[:_MAX_OUTSIDE]
    ]
    return tag("details", tag("summary", title), tag("ul", items, class_="legend"), open=is_open) if items else None


def render_typical_layers(breakdown: Record, colours: dict[str, str], *, open_table: bool) -> Child:
    kinds = sorted(breakdown["kinds"], key=lambda kind: -len(kind["layer_ids"]) * kind["wall_us"])
    if not kinds:
        return None
    return [
        tag("h3", "The typical layer"),
        hint("Layers that run the same kernels are one kind. The kind with most time comes first.")
        if len(kinds) > 1
        else None,
        (_kind(kind, colours, is_open=open_table and not at) for at, kind in enumerate(kinds[:_MAX_KINDS])),
        omitted(min(len(kinds), _MAX_KINDS), len(kinds), "kinds"),
        tag("details", tag("summary", "How this is measured"), hint(METHOD)),
    ]


def _kind(kind: Record, colours: dict[str, str], *, is_open: bool) -> Html:
    title = tag("b", tag("i", class_=f"swatch {colours.get(kind['kind'], '')}"), kind["title"])
    return tag(
        "div",
        tag("p", title, ": ", sentence(kind["sentence"])),
        layer_picture(kind, extent_us(kind)),
        role_shares(kind),
        hint(kind["parts_sentence"]) if kind["parts_source"] == INFERRED else None,
        tag("details", tag("summary", "Kernel by kernel"), _kernel_table(kind), open=is_open),
        class_="kind",
    )


def extent_us(layer: Record) -> float:
    return float(max([layer["wall_us"], *(one["start_us"] + one["duration_us"] for one in layer["kernels"])]))


def layer_picture(layer: Record, scale_us: float, marked: Collection[int] = ()) -> Html:
    """Parts above lanes, to scale. A box bears its row's number in the table; `marked` are places in the kernels."""

    def box(text: Child, start_us: float, end_us: float, **attributes: str) -> Html:
        place = f"left:{percent(start_us, scale_us)};width:{percent(end_us - max(start_us, 0), scale_us)}"
        return tag("div", text, style=place, **attributes)

    lanes = defaultdict(list)
    for at, one in _longest(layer, _MAX_BOXES):
        label = tag("span", at + 1, tag("span", f" {one['short_name']}"))
        title = f"{at + 1}. {one['short_name']}: {duration(one['duration_us'])}"
        style = role_class(one["role"]) + " marked" * (at in marked)
        lanes[one["lane"]].append(box(label, *_span_us(one), class_=style, title=title))
    parts = [box(tag("span", name), start_us, end_us) for name, start_us, end_us in _part_spans(layer)]
    return tag(
        "div",
        tag("div", parts, class_="parts") if parts else None,
        (tag("div", lanes[lane], class_="lane") for lane in sorted(lanes)[:_MAX_LANES]),
        omitted(min(len(lanes), _MAX_LANES), len(lanes), "lanes"),
        class_="picture",
    )


def _span_us(one: Record) -> tuple[float, float]:
    """Without the wait of a kernel that was launched early, which would cover the one ahead of it."""
    return one["start_us"] + one["early_us"], one["start_us"] + one["duration_us"]


def _longest(layer: Record, most: int) -> list[tuple[int, Record]]:
    """With their places, in order."""
    ranked = sorted(enumerate(layer["kernels"]), key=lambda pair: -pair[1]["own_us"])
    return sorted(ranked[:most], key=lambda pair: pair[0])


def _part_spans(layer: Record) -> list[tuple[str, float, float]]:
    spans = []
    for part, run in groupby(layer["kernels"], key=lambda one: one["part"]):
        ends_us = list(map(_span_us, run))
        if part != "unknown":
            spans.append((PART_NAMES[part], min(start for start, _ in ends_us), max(end for _, end in ends_us)))
    return spans


def role_shares(kind: Record) -> Html:
    times_us: dict[tuple[str, str], float] = defaultdict(float)
    for one in kind["kernels"]:
        times_us[one["role"], role_class(one["role"])] += one["own_us"]
    times_us["idle", "idle"] = kind["idle_us"]
    return _key(dict(sorted(times_us.items(), key=lambda item: -item[1])), kind["wall_us"])


def _kernel_table(kind: Record) -> Html:
    shown = _longest(kind, _MAX_ROWS)
    columns: dict[str, Callable[[Record], str]] = {
        "Part": lambda one: PART_NAMES[one["part"]] * (one["part"] != "unknown"),
        "Role": lambda one: one["role"],
        "Module": lambda one: _ending(one["module"] or ""),
        "Usual range": lambda one: _range(one) * (kind["samples"] > 1),
    }
    columns = {name: text_of for name, text_of in columns.items() if any(text_of(one) for _, one in shown)}
    rows = (
        tag(
            "tr",
            cells(at + 1, _named(one), duration(one["own_us"]), _share(one["own_us"], kind["wall_us"])),
            cells(*(text_of(one) for text_of in columns.values())),
        )
        for at, one in shown
    )
    return join(
        [
            table(["#", "Kernel", "Own time", "Share", *columns], rows, class_="kernels"),
            omitted(len(shown), len(kind["kernels"]), "kernels, the longest"),
            hint(f"From {counted(kind['samples'], 'recorded layer')}. Click a name to see it whole."),
        ]
    )


def _named(one: Record) -> Html:
    swatch = tag("i", class_=f"swatch {role_class(one['role'])}")
    return tag("div", swatch, kernel(one["short_name"], one["name"]), class_="named")


def _ending(module: str) -> str:
    """The innermost module is what tells rows apart."""
    return module if len(module) <= _MODULE_WIDTH else "…" + module[1 - _MODULE_WIDTH :]


def _range(one: Record) -> str:
    return f"{duration(one['own_p10_us'])} to {duration(one['own_p90_us'])}"


def _share(time_us: float, whole_us: float) -> Html:
    text = f"{time_us / whole_us:.0%}" if whole_us else ""
    return tag("div", text, class_="share", style=f"--share:{percent(time_us, whole_us)}")
