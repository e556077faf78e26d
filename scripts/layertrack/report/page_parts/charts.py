"""Every layer of one group: the bar chart, the heat map and the table.

`data-pass` and `data-layer` mark what the viewer can zoom to.
"""

from __future__ import annotations

import math
from bisect import bisect_right

from layertrack.report.blocks import Table
from layertrack.report.page_parts.drawing import layer_axis, render_table
from layertrack.report.page_parts.markup import Child, Html, clip, duration, join, omitted, percent, tag
from layertrack.report.page_parts.passes import Pass, Record
from layertrack.report.words import ranges

MAX_LAYERS = 160
MAX_PASSES = 32
_MAX_KINDS = 8  # as many as the style sheet has colours for
# A layer's time over the usual; the style sheet has one colour, h0 to h6, for each interval. Warm colours start
# where a layer can be an outlier, or the map would contradict the words above it.
_WARM = 1.15
_HEAT_STEPS = (0.7, 0.87, _WARM, 1.3, 1.5, 2.0)


def render_charts(group: Record, passes: list[Pass], stalls: list[Record], max_cells: int) -> Html:
    layers = group["layers"][:MAX_LAYERS]
    colours = {kind["kind"]: f"k{place}" for place, kind in enumerate(group["kinds"][:_MAX_KINDS])}
    if not layers:
        return Html()
    return join(
        [
            tag("h3", "Time per layer"),
            _bar_chart(group, layers, colours),
            omitted(len(layers), len(group["layers"]), "layers"),
            _kinds(group, colours),
            tag("h3", "Each layer in each pass"),
            _heat_map(group, passes, stalls, min(MAX_PASSES, max_cells // len(layers))),
            _layer_table(layers),
        ]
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
    if any(layer["median_own_idle_us"] > top_us / 100 for layer in layers):
        caption += " The faint part is GPU idle time."
    return tag(
        "figure",
        tag("div", tag("div", scale, class_="scale"), tag("div", bars, class_="bars"), class_="plot"),
        layer_axis([layer["layer_id"] for layer in layers]),
        tag("figcaption", caption, " ▼ marks an outlier." if outliers else None),
    )


def _bar(layer: Record, top_us: float, colour: str, is_outlier: bool) -> Html:
    wall_us, low_us, high_us = layer["median_wall_us"], layer["min_wall_us"], layer["max_wall_us"]
    fill = tag("i", style=f"height:{percent(wall_us, top_us)};--idle:{percent(layer['median_own_idle_us'], wall_us)}")
    whisker = tag("u", style=f"bottom:{percent(low_us, top_us)};top:{percent(top_us - high_us, top_us)}")
    return tag(
        "div",
        fill,
        whisker if high_us > low_us else None,
        class_=colour + " outlier" * is_outlier,
        data_layer=layer["layer_id"],
        title=f"L{layer['layer_id']}, kind {layer['kind']}: {duration(wall_us)}",
    )


def _kinds(group: Record, colours: dict[str, str]) -> Html:
    items = [
        tag(
            "li",
            tag("i", class_=f"swatch {colours[kind['kind']]}"),
            f"Kind {kind['kind']} ({ranges(kind['layer_ids'])})",
        )
        for kind in group["kinds"][:_MAX_KINDS]
    ]
    return join([tag("ul", items, class_="shares"), omitted(len(items), len(group["kinds"]), "kinds")])


def _passes_to_show(passes: list[Pass], limit: int) -> list[Pass]:
    """The slowest quarter of the limit, and the rest spread evenly from the first to the last."""
    if len(passes) <= limit:
        return passes
    slowest = sorted(passes, key=lambda one: -one.wall_us)[: max(1, limit // 4)]
    spread = limit - len(slowest)
    even = [passes[step * (len(passes) - 1) // max(1, spread - 1)] for step in range(spread)]
    return sorted({one.position: one for one in slowest + even}.values(), key=lambda one: one.position)


def _heat_map(group: Record, passes: list[Pass], stalls: list[Record], max_passes: int) -> Html:
    layers = group["layers"][:MAX_LAYERS]
    usual_us = {layer["layer_id"]: layer["usual_own_us"] for layer in layers}
    stalled = {(stall["pass_index"], stall["layer_id"]) for stall in stalls}
    shown = _passes_to_show(passes, max_passes)

    def row(one: Pass) -> Html:
        index, by_id = one.record["pass_index"], {layer["layer_id"]: layer for layer in one.layers}
        return tag(
            "div",
            tag("span", f"pass {index}", class_="pass"),
            tag("div", (_cell(by_id.get(at), usual_us[at], is_stalled=(index, at) in stalled) for at in usual_us)),
            tag("span", duration(one.wall_us), class_="total"),
            data_pass=one.position,
        )

    return tag(
        "figure",
        tag("div", map(row, shown), class_="heat"),
        layer_axis(list(usual_us)),
        _heat_caption(group, has_stalls=bool(stalls)),
        omitted(len(shown), len(passes), "passes: the slowest, and an even sample of the rest"),
        class_="heat-map",
    )


def _heat_caption(group: Record, *, has_stalls: bool) -> Html:
    key: list[Child] = [tag("i", class_="h0")]
    for level, step in enumerate(_HEAT_STEPS, 1):
        key.append(tag("i", tag("span", f"{step:g}"), class_=f"h{level}"))
    text = "Wall time" if group.get("is_wall_time") else "Time at work (not idle)"
    text += " as a multiple of similar layers'." if group["kinds"] else " as a multiple of the layer's median."
    warm = sum(layer["median_own_us"] >= _WARM * layer["usual_own_us"] > 0 for layer in group["layers"])
    if warm > len(group["outliers"]):
        text += " Its layers vary widely, so a warm one is an outlier only beyond that spread."
    text += " A dot marks a stall." * has_stalls + " Hatched guides are in doubt." * bool(group.get("doubts"))
    return tag("figcaption", tag("span", text), tag("span", key, class_="key"))


def _cell(layer: Record | None, usual_us: float, *, is_stalled: bool) -> Html:
    if layer is None:
        return tag("i")
    layer_id, ratio = layer["layer_id"], layer["busy_us"] / usual_us if usual_us else 1
    if layer["doubt"]:
        return tag("i", class_="doubt", data_layer=layer_id, title=clip(f"L{layer_id} is in doubt: {layer['doubt']}"))
    return tag(
        "i",
        class_=f"h{bisect_right(_HEAT_STEPS, ratio)}" + " stall" * is_stalled,
        data_layer=layer_id,
        title=f"L{layer_id}: {duration(layer['busy_us'])}, {ratio:.2f}\N{MULTIPLICATION SIGN}",
    )


def _layer_table(layers: list[Record]) -> Html:
    columns = {
        "Wall": "median_wall_us",
        "Fastest": "min_wall_us",
        "Slowest": "max_wall_us",
        "Kernels, summed": "median_kernel_us",
        "Idle": "median_own_idle_us",
        "Communication": "median_communication_us",
    }
    rows = [[f"L{one['layer_id']}", one["kind"], *(duration(one[key]) for key in columns.values())] for one in layers]
    table = Table(["Layer", "Kind", *columns], "<<" + ">" * len(columns), rows, folded="Each layer's medians")
    return render_table(table, layer_ids=[layer["layer_id"] for layer in layers])
