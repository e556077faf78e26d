"""Blocks as HTML."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote

from layertrack.report import words
from layertrack.report.blocks import Bar, Block, Grid, Heading, Names, Picture, Sentence, Table, pieces
from layertrack.report.page_parts.markup import (
    LONGEST_TEXT,
    ROLES,
    Child,
    Html,
    clip,
    hint,
    join,
    kernel,
    omitted,
    percent,
    role_class,
    tag,
)
from layertrack.report.words import lasting, typeset

_MAX_ROWS, _MAX_BOXES, _MAX_LANES = 160, 300, 6
_COLOURS = 8  # k0 to k7 in the style sheet
_AXIS_LABELS = 10
_LONG_CELL = 24  # characters
_JOINT = re.compile(r"(?<=[^\W_][_/])(?=[^\W_])|(?<=::)")


def render_blocks(blocks: Iterable[Block], positions: Mapping[int, int] = {}, *, unfold: bool = False) -> Html:
    """`positions` gives each pass's place among all passes. With `unfold` the first folded table stands open."""
    drawn = []
    for block in blocks:
        if isinstance(block, Heading):
            drawn.append(tag("h3", typeset(block.text)))
        elif isinstance(block, Sentence):
            position = None if block.pass_index is None else positions.get(block.pass_index)
            text = _named(block.text, block.names)
            drawn.append(tag("div", text, class_=block.style, data_layer=block.layer_id, data_pass=position))
        elif isinstance(block, Table):
            drawn.append(render_table(block, is_open=unfold))
            unfold = unfold and not block.folded
        elif isinstance(block, Grid):
            drawn.append(_grid(block))
        else:
            drawn.append(_bar(block) if isinstance(block, Bar) else _picture(block))
    return join(drawn)


def _named(text: str, names: Names) -> Html:
    return join(kernel(piece, whole) if whole else _breakable(typeset(piece)) for piece, whole in pieces(text, names))


def _breakable(text: str) -> Child:
    """A long path or name wraps between its parts."""
    first, *rest = _JOINT.split(clip(text, LONGEST_TEXT))
    return first, [(tag("wbr"), part) for part in rest]


def render_table(table: Table, *, is_open: bool = False, layer_ids: Sequence[int] = ()) -> Html:
    if not table.rows:
        return Html()
    table = table.filled()
    lengths = [sum(map(len, column)) / len(column) for column in zip(*table.rows, strict=True)]
    named = [any(cell in table.names.values() for cell in column) for column in zip(*table.rows, strict=True)]
    styles = [
        "number" if side == ">" else "long" if has_names or length > _LONG_CELL else None
        for side, length, has_names in zip(table.sides, lengths, named, strict=True)
    ]
    head = (tag("th", typeset(text), scope="col", class_=own) for text, own in zip(table.headings, styles, strict=True))
    rows = [
        tag(
            "tr",
            (tag("td", _cell(cell, table), class_=own) for cell, own in zip(row, styles, strict=True)),
            class_="total" if table.has_total and at == len(table.rows) - 1 else None,
            data_layer=layer_ids[at] if layer_ids else None,
        )
        for at, row in enumerate(table.rows[:_MAX_ROWS])
    ]
    whole = tag("div", tag("table", tag("thead", tag("tr", head)), tag("tbody", rows)), class_="scrolls")
    drawn = join([whole, omitted(len(rows), len(table.rows), "rows")])
    return tag("details", tag("summary", table.folded), drawn, open=is_open) if table.folded else drawn


def _cell(cell: str, table: Table) -> Html:
    text = _named(cell, table.names)
    if cell not in table.files:
        return text
    return tag("a", text, href="./" + quote(table.files[cell], safe="", errors="surrogateescape"))


def _grid(grid: Grid) -> Html:
    def row(name: str, cells: list[tuple[float, str]]) -> Child:
        shades = (tag("i", style=f"opacity:{0.05 + 0.95 * share:.2f}", title=typeset(tip)) for share, tip in cells)
        return tag("span", name), tag("div", shades)

    rows = [*(row(*one) for one in grid.shaded()), tag("span"), layer_axis(grid.layer_ids)]
    return tag("figure", tag("div", rows, class_="grid"), tag("figcaption", typeset(grid.legend)))


def layer_axis(layer_ids: Sequence[int]) -> Html:
    step = 2 ** math.ceil(math.log2(max(len(layer_ids) / _AXIS_LABELS, 1)))
    labels = (
        tag("span", f"L{layer_ids[place]}", style=f"left:{percent(place + 0.5, len(layer_ids))}")
        for place in range(0, len(layer_ids), step)
    )
    return tag("div", labels, class_="axis")


def _bar(bar: Bar) -> Html:
    total_ns, cuts, key = sum(bar.times_ns.values()), [], []
    for at, (name, time_ns) in enumerate(item for item in bar.times_ns.items() if item[1] > 0):
        colour, title = role_class(name) if name in ROLES else f"k{at % _COLOURS}", f"{name}: {lasting(time_ns)}"
        cuts.append(tag("i", class_=colour, style=f"width:{percent(time_ns, total_ns)}", title=typeset(title)))
        key.append(tag("li", tag("i", class_=f"swatch {colour}"), f"{name} {words.percent(time_ns / total_ns)}"))
    return join([tag("div", cuts, class_="budget"), tag("ul", key, class_="shares")])


def _picture(picture: Picture) -> Html:
    strips = (_strip(picture, number) for number in range(len(picture.strips)))
    roles = sorted({box.role for strip in picture.strips for box in strip.boxes})
    key = tag("ul", (tag("li", tag("i", class_=f"swatch {role_class(one)}"), one) for one in roles), class_="shares")
    said = "Both are on one scale." + " Outlined kernels differ." * bool(picture.links)
    return join([strips, key, hint(said) if len(picture.strips) > 1 else None])


def _strip(picture: Picture, number: int) -> Html:
    """Bands above lanes, to scale. A box bears its row's number in the table."""
    strip, span_ns, linked = picture.strips[number], picture.span_ns, picture.linked(number)

    def placed(text: Child, start_ns: int, end_ns: int, **attributes: str) -> Html:
        place = f"left:{percent(start_ns, span_ns)};width:{percent(end_ns - max(start_ns, 0), span_ns)}"
        return tag("div", text, style=place, **attributes)

    lanes = defaultdict(list)
    for at in sorted(sorted(range(len(strip.boxes)), key=lambda at: -strip.boxes[at].own_ns)[:_MAX_BOXES]):
        box = strip.boxes[at]
        name, style = picture.names[box.name], role_class(box.role) + " marked" * (at in linked)
        title = clip(f"{at + 1}. {name}: {typeset(lasting(box.own_ns))}")
        label = tag("span", at + 1, tag("span", f" {name}"))
        lanes[box.lane].append(placed(label, box.start_ns, box.end_ns, class_=style, title=title))
    bands = [placed(tag("span", band), start_ns, end_ns) for band, start_ns, end_ns in strip.bands()]
    drawn = [
        tag("div", bands, class_="parts") if bands else None,
        (tag("div", lanes[lane], class_="lane") for lane in sorted(lanes)[:_MAX_LANES]),
        omitted(min(len(lanes), _MAX_LANES), len(lanes), "lanes"),
    ]
    return join([hint(typeset(strip.caption)) if strip.caption else None, tag("div", drawn, class_="picture")])
