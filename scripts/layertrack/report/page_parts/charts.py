"""One group of like passes: its findings, bar chart, heat map and tables.

`data-pass` and `data-layer` mark what the viewer can zoom to.
"""

from __future__ import annotations

import math
from bisect import bisect_right

from layertrack.report.page_parts.markup import (
    Child,
    Html,
    cells,
    clip,
    count,
    duration,
    hint,
    join,
    kernel,
    omitted,
    percent,
    table,
    tag,
)
from layertrack.report.page_parts.passes import Pass, Record

MAX_LAYERS = 160
MAX_PASSES = 32
_MAX_KINDS = 8  # as many as the style sheet has colours for
_MAX_OUTLIERS = 5
_MAX_RANGES = 8
_AXIS_LABELS = 10
# A layer's time over its kind's median; the style sheet has one colour, h0 to h6, for each interval.
_HEAT_STEPS = (0.8, 0.95, 1.05, 1.2, 1.5, 2.0)


def render_group(group: Record, passes: list[Pass], max_cells: int) -> Html:
    layers = group["layers"][:MAX_LAYERS]
    if not layers:
        return Html()
    colours = {kind["kind"]: f"k{place}" for place, kind in enumerate(group["kinds"][:_MAX_KINDS])}
    max_passes = min(MAX_PASSES, max_cells // len(layers))
    return join(
        [
            tag("p", group["figures"], class_="figures"),
            _findings(group),
            tag("h3", "Time per layer"),
            _bar_chart(group, layers, colours),
            omitted(len(layers), len(group["layers"]), "layers"),
            _kinds(group, colours),
            tag("h3", "Layer \N{MULTIPLICATION SIGN} pass"),
            _heat_map(group, layers, passes, max_passes),
            _layer_table(layers),
        ]
    )


def _layer(layer_id: int) -> Html:
    return tag("b", f"L{layer_id}", data_layer=layer_id)


def _times(ratio: float, decimals: int = 2) -> str:
    return f"{ratio:.{decimals}f}\N{MULTIPLICATION SIGN}"


def _findings(group: Record) -> Html:
    wall_us = {layer["layer_id"]: layer["median_wall_us"] for layer in group["layers"]}
    slowest = [
        tag("span", _layer(layer_id), f" {duration(wall_us[layer_id])}", class_="slow") for layer_id in group["slowest"]
    ]
    outliers = [
        tag(
            "li",
            _layer(outlier["layer_id"]),
            f" takes {_times(outlier['ratio'])} the median of kind {outlier['kind']} ",
            f"(+{duration(outlier['excess_us'])}). ",
            tag("span", f"+{duration(outlier['cause_excess_us'])} is in", kernel(outlier["cause"]), class_="cause"),
        )
        for outlier in group["outliers"][:_MAX_OUTLIERS]
    ]
    return tag(
        "div",
        tag("p", "Slowest: ", slowest) if slowest else None,
        tag("ul", outliers, class_="outliers") if outliers else hint("No layer stands out from its own kind."),
        omitted(len(outliers), len(group["outliers"]), "outliers"),
        class_="findings",
    )


def _round_up(value: float) -> float:
    """The next value whose half is a round number too."""
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8, 10, 12) if step * power >= value)


def _bar_chart(group: Record, layers: list[Record], colours: dict[str, str]) -> Html:
    tallest_us = max(layer["median_wall_us"] for layer in layers)
    longest_us = max(layer["max_wall_us"] for layer in layers)
    # One stalled pass must not flatten every bar, so its whisker may run off the top.
    top_us = _round_up(min(longest_us, 1.5 * tallest_us))
    outliers = {outlier["layer_id"] for outlier in group["outliers"]}
    bars = [_bar(layer, top_us, colours.get(layer["kind"], ""), layer["layer_id"] in outliers) for layer in layers]
    scale = (tag("span", duration(top_us * share)) for share in (1, 0.5, 0))
    caption = "Wall time."
    if group["passes"] > 1:
        caption = f"Median wall time of {group['passes']:,} passes, with its range"
        caption += ", cut at the top." if longest_us > top_us else "."
    if any(layer["median_idle_us"] > top_us / 100 for layer in layers):
        caption += " The faint part is GPU idle time."
    return tag(
        "figure",
        tag("div", tag("div", scale, class_="scale"), tag("div", bars, class_="bars"), class_="plot"),
        _layer_axis(layers),
        tag("figcaption", caption, " ▼ marks an outlier." if outliers else None),
    )


def _bar(layer: Record, top_us: float, colour: str, is_outlier: bool) -> Html:
    wall_us, low_us, high_us = layer["median_wall_us"], layer["min_wall_us"], layer["max_wall_us"]
    fill = tag("i", style=f"height:{percent(wall_us, top_us)};--idle:{percent(layer['median_idle_us'], wall_us)}")
    whisker = tag("u", style=f"bottom:{percent(low_us, top_us)};top:{percent(top_us - high_us, top_us)}")
    return tag(
        "div",
        fill,
        whisker if high_us > low_us else None,
        class_=colour + " outlier" * is_outlier,
        data_layer=layer["layer_id"],
        title=f"L{layer['layer_id']}, kind {layer['kind']}: {duration(wall_us)}",
    )


def _layer_axis(layers: list[Record]) -> Html:
    step = 2 ** max(0, math.ceil(math.log2(len(layers) / _AXIS_LABELS)))
    labels = (
        tag("span", f"L{layers[place]['layer_id']}", style=f"left:{percent(place + 0.5, len(layers))}")
        for place in range(0, len(layers), step)
    )
    return tag("div", labels, class_="axis")


def layer_ranges(layer_ids: list[int]) -> str:
    """[0, 1, 2, 7] reads "L0-2, L7", with an en dash."""
    runs: list[list[int]] = []
    for layer_id in sorted(layer_ids):
        if runs and runs[-1][1] == layer_id - 1:
            runs[-1][1] = layer_id
        else:
            runs.append([layer_id, layer_id])
    names = [f"L{first}" if first == last else f"L{first}\N{EN DASH}{last}" for first, last in runs]
    return ", ".join(names if len(names) <= _MAX_RANGES else [*names[:3], "…", names[-1]])


def _kinds(group: Record, colours: dict[str, str]) -> Html:
    kernels_per_kind = 2 if len(group["kinds"]) <= 3 else 1
    items = [
        tag(
            "li",
            tag("b", tag("i", class_="swatch " + colours[kind["kind"]]), f"Kind {kind['kind']}"),
            f" {duration(kind['median_wall_us'])}",
            f", {count(kind['kernels'], 'kernel')}: " if kind["kernels"] else ": ",
            tag("span", layer_ranges(kind["layer_ids"]), class_="hint"),
            (kernel(name) for name in kind["own_kernels"][:kernels_per_kind]),
        )
        for kind in group["kinds"][:_MAX_KINDS]
    ]
    return join([tag("ul", items, class_="kinds"), omitted(len(items), len(group["kinds"]), "kinds")])


def _passes_to_show(passes: list[Pass], limit: int) -> list[Pass]:
    """The slowest quarter of the limit, and the rest spread evenly from the first to the last."""
    if len(passes) <= limit:
        return passes
    slowest = sorted(passes, key=lambda one: -one.wall_us)[: max(1, limit // 4)]
    spread = limit - len(slowest)
    even = [passes[step * (len(passes) - 1) // max(1, spread - 1)] for step in range(spread)]
    return sorted({one.position: one for one in slowest + even}.values(), key=lambda one: one.position)


def _heat_map(group: Record, layers: list[Record], passes: list[Pass], max_passes: int) -> Html:
    kind_us = {kind["kind"]: kind["median_wall_us"] for kind in group["kinds"]}
    shown = _passes_to_show(passes, max_passes)
    rows = []
    for one in shown:
        wall_us = {layer["layer_id"]: layer["wall_us"] for layer in one.layers}
        rows.append(
            tag(
                "div",
                tag("span", f"pass {one.record['pass_index']}", class_="pass"),
                tag("div", (_cell(layer, wall_us.get(layer["layer_id"]), kind_us[layer["kind"]]) for layer in layers)),
                tag("span", duration(one.wall_us), class_="total"),
                data_pass=one.position,
            )
        )
    key: list[Child] = [tag("i", class_="h0")]
    for level, step in enumerate(_HEAT_STEPS, 1):
        key.append(tag("i", tag("span", f"{step:g}"), class_=f"h{level}"))
    return tag(
        "figure",
        tag("div", rows, class_="heat"),
        _layer_axis(layers),
        tag("figcaption", tag("span", "Wall time over the median of the layer's kind"), tag("span", key, class_="key")),
        omitted(len(shown), len(passes), "passes: the slowest, and an even sample of the rest"),
        class_="heat-map",
    )


def _cell(layer: Record, wall_us: float | None, kind_us: float) -> Html:
    if wall_us is None:
        return tag("i")
    ratio = wall_us / kind_us if kind_us else 1
    return tag(
        "i",
        class_=f"h{bisect_right(_HEAT_STEPS, ratio)}",
        data_layer=layer["layer_id"],
        title=f"L{layer['layer_id']}: {duration(wall_us)}, {_times(ratio)}",
    )


def _layer_table(layers: list[Record]) -> Html:
    columns = {
        "Wall": "median_wall_us",
        "Fastest": "min_wall_us",
        "Slowest": "max_wall_us",
        "Kernels": "median_kernel_us",
        "Idle": "median_idle_us",
        "Comm.": "median_communication_us",
    }
    rows = (
        tag(
            "tr",
            cells(f"L{layer['layer_id']}", clip(layer["kind"]), *(duration(layer[key]) for key in columns.values())),
            data_layer=layer["layer_id"],
        )
        for layer in layers
    )
    return tag(
        "details",
        tag("summary", "Layer table"),
        hint("Medians across passes. Kernel time is a sum, so it exceeds wall time where kernels overlap."),
        table(["Layer", "Kind", *columns], rows, class_="numbers"),
    )
