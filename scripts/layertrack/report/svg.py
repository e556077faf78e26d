"""One typical layer, or both runs', as a picture to scale.

It stands on a white card of its own, since an image cannot know whether its page is light or dark.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from html import escape
from itertools import groupby
from math import floor, log10
from textwrap import wrap

from layertrack.analysis.comparison import Change, Comparison, KindChange
from layertrack.analysis.names import distinct_briefs
from layertrack.analysis.parts import UNKNOWN
from layertrack.analysis.typical import Position, Typical
from layertrack.report import comparison_sentences as said
from layertrack.report import comparison_tables as tables
from layertrack.report import sentences
from layertrack.report.result import Result
from layertrack.report.words import NO_BREAK, counted, lasting, printable, typeset

_WIDTH, _LEFT, _RIGHT = 1000, 24, 976
_STRIP_LEFT = 72  # leaves room for the lanes' names
_LINE, _LANE, _BAND, _GAP = 17, 26, 18, 40
_CHARACTER = 6.7  # of the 11-pixel monospace font
_MOST_LISTED, _MOST_LANES = 40, 10
_INK, _MUTED, _RULE, _SLOWER, _FASTER = "#1f2328", "#59636e", "#d1d9e0", "#c4320a", "#0a6cc4"
_ROLES = {
    "gemm": "#a9cdf5",
    "attention": "#f9cd8a",
    "experts": "#a8dfb4",
    "norm": "#dcc6f5",
    "communication": "#f7b3bd",
    "other": "#dde1e6",
}
_CAPTION = "A drawing of the typical layer, made from the trace's figures. It is not a screenshot."


def _shortened(name: str, most: int) -> str:
    """The mark that tells it from a namesake stays."""
    stem, bracket, mark = name.partition(" [")
    tail = bracket + mark if 2 * len(mark) < most - 4 else ""
    return f"{stem[: most - len(tail) - 1].rstrip('.')}…{tail}"


class _Canvas:
    """Filled from the top; `y` is how far down it has got."""

    def __init__(self) -> None:
        self.y = 14.0
        self._elements: list[str] = []

    def add(self, tag: str, content: str = "", **attributes: object) -> None:
        values = {key: round(value, 1) if isinstance(value, float) else value for key, value in attributes.items()}
        listed = " ".join(f'{key.replace("_", "-")}="{value}"' for key, value in values.items())
        self._elements.append(f"<{tag} {listed}>{content}</{tag}>")

    def text(self, x: float, y: float, words: str, **attributes: object) -> None:
        self.add("text", escape(printable(words)), x=x, y=y, **{"fill": _INK, **attributes})

    def name(self, x: float, y: float, name: str, room: float, **attributes: object) -> None:
        most = int(room / _CHARACTER)
        fitted = name if len(name) <= most else _shortened(name, most)
        self.text(x, y, fitted, font_family="ui-monospace, Menlo, Consolas, monospace", font_size=11, **attributes)

    def paragraph(self, words: str, size: int = 13, **attributes: object) -> None:
        unbroken = re.sub(r"(?<=\d) (?=[µm]?s\b)", NO_BREAK, typeset(printable(words)))
        for line in wrap(unbroken, int((_RIGHT - _LEFT) / (0.54 * size)), break_on_hyphens=False):
            self.y += size + 5
            self.text(_LEFT, self.y, line, font_size=size, **attributes)

    def rule(self) -> None:
        self.y += 6
        self.add("line", x1=_LEFT, x2=_RIGHT, y1=self.y, y2=self.y, stroke=_RULE)

    def finished(self, title: str) -> str:
        height = round(self.y + 16)
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12">'
        )
        card = f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="{_RULE}"/>'
        return "\n".join([head, f"<title>{escape(printable(title))}</title>", card, *self._elements, "</svg>\n"])


class _Strips:
    """Typical layers on one scale."""

    def __init__(self, canvas: _Canvas, layers: list[Typical], briefs: dict[str, str]) -> None:
        self._canvas, self._briefs = canvas, briefs
        self._span_ns = max(1, *(one.start_ns + one.duration_ns for layer in layers for one in layer.positions))

    def _x(self, time_ns: float) -> float:
        return _STRIP_LEFT + (_RIGHT - _STRIP_LEFT) * max(time_ns, 0) / self._span_ns

    def ends(self, position: Position) -> tuple[float, float]:
        """A kernel that was launched early is drawn from where its wait ends."""
        return self._x(position.start_ns + position.early_ns), self._x(position.start_ns + position.duration_ns)

    def parts(self, layer: Typical) -> None:
        canvas = self._canvas
        for part, run in groupby(layer.positions, key=lambda position: position.part):
            ends = [x for position in run for x in self.ends(position)]
            left, width = min(ends), max(max(ends) - min(ends) - 1, 0.5)
            if part != UNKNOWN:
                canvas.add("rect", x=left, y=canvas.y + 1, width=width, height=_BAND - 2, fill=_MUTED, rx=2)
            if part != UNKNOWN and width > 60:
                name = sentences.PART_NAMES[part]
                canvas.text(left + width / 2, canvas.y + 13, name, fill="#fff", text_anchor="middle")
        canvas.y += _BAND

    def lanes(self, layer: Typical, faded: Collection[int] = ()) -> None:
        canvas, count = self._canvas, min(max(position.lane for position in layer.positions), _MOST_LANES)
        for lane in range(count):
            canvas.text(_LEFT, canvas.y + lane * _LANE + 17, f"lane {lane + 1}", fill=_MUTED)
        for at, position in enumerate(layer.positions):
            self._kernel(at, position, canvas.y + (min(position.lane, count) - 1) * _LANE, at in faded)
        canvas.y += count * _LANE

    def _kernel(self, at: int, position: Position, y: float, is_faded: bool) -> None:
        canvas, (left, right), number = self._canvas, self.ends(position), str(at + 1)
        width, tip = max(right - left, 0.5), f"{number}. {position.name[:300]}: {lasting(position.own_ns)}"
        style = {"fill_opacity": 0.35, "stroke": _RULE} if is_faded else {"stroke": _MUTED}
        box = {"x": left, "y": y + 1, "width": width, "height": _LANE - 2, "stroke_width": 0.5, **style}
        canvas.add("rect", f"<title>{escape(printable(tip))}</title>", fill=_ROLES[position.role], **box)
        if width > 13 * _CHARACTER:
            name = self._briefs[position.name].split("::", 1)[-1]
            canvas.name(left + 4, y + 17, f"{number} {name}", width - 8)
        elif width > 5.6 * len(number):
            canvas.text(left + width / 2, y + 17, number, font_size=10, text_anchor="middle")

    def axis(self) -> None:
        canvas, power = self._canvas, 10 ** floor(log10(max(self._span_ns / 8, 1)))
        step_ns = next(factor * power for factor in (1, 2, 5, 10) if self._span_ns <= 8 * factor * power)
        canvas.y += 4
        canvas.add("line", x1=_STRIP_LEFT, x2=_RIGHT, y1=canvas.y, y2=canvas.y, stroke=_MUTED)
        for time_ns in range(0, self._span_ns + 1, step_ns):
            x = self._x(time_ns)
            canvas.add("line", x1=x, x2=x, y1=canvas.y, y2=canvas.y + 4, stroke=_MUTED)
            canvas.text(x, canvas.y + 16, f"{time_ns / 1000:,g}", fill=_MUTED, font_size=11, text_anchor="middle")
        canvas.text(_LEFT, canvas.y + 16, "µs", fill=_MUTED, font_size=11)
        canvas.y += 22


def _key(canvas: _Canvas, colours: dict[str, str]) -> None:
    x, canvas.y = float(_STRIP_LEFT), canvas.y + _LINE
    for word, colour in colours.items():
        canvas.add("rect", x=x, y=canvas.y - 10, width=12, height=12, fill=colour, rx=2)
        canvas.text(x + 16, canvas.y, word, fill=_MUTED)
        x += 36 + 6.2 * len(word)
    canvas.y += 8


def _role_colours(*layers: Typical) -> dict[str, str]:
    roles = {position.role for layer in layers for position in layer.positions}
    return {role: colour for role, colour in _ROLES.items() if role in roles}


def _listed(canvas: _Canvas, x: float, y: float, at: int, position: Position, name: str, room: float) -> None:
    canvas.add("rect", x=x, y=y - 11, width=24, height=14, fill=_ROLES[position.role], rx=2)
    canvas.text(x + 12, y, str(at + 1), font_size=10, text_anchor="middle")
    canvas.name(x + 30, y, name, room - 30)


def _nothing_to_draw(why: str) -> str:
    canvas = _Canvas()
    canvas.paragraph(f"There is no typical layer for this drawing. {why}")
    return canvas.finished("No typical layer")


def layer_svg(result: Result) -> str:
    """The kind that takes the most time, in the first group that has one."""
    figures = result.figures
    drawable = ((group, kind) for group in figures.groups for kind in group.kinds_by_time() if kind.typical.positions)
    if not (first := next(drawable, None)):
        group = figures.groups[0]
        return _nothing_to_draw(sentences.exactness(group) if group.kinds else sentences.verdict(group))
    (group, kind), canvas = first, _Canvas()
    layer, briefs = kind.typical, distinct_briefs(kind.typical.make_up.names)
    title = f"{sentences.kind_title(kind)}: {sentences.layer_sentence(layer)}"
    canvas.paragraph(title, 15, font_weight="bold")
    canvas.paragraph(f"{result.trace.path.name}: {sentences.group_title(group, figures)}", fill=_MUTED)
    canvas.y += 12
    strips = _Strips(canvas, [layer], briefs)
    strips.parts(layer)
    strips.lanes(layer)
    strips.axis()
    _key(canvas, _role_colours(layer))
    _list_kernels(canvas, layer, briefs)
    caption = f"{_CAPTION} {sentences.exactness(group)} {sentences.PARTS_SOURCES[layer.parts_source]}"
    canvas.paragraph(f"{caption} The list gives own times: each instant of the GPU is charged once.", 11, fill=_MUTED)
    return canvas.finished(title)


def _list_kernels(canvas: _Canvas, layer: Typical, briefs: dict[str, str]) -> None:
    canvas.rule()
    ranked = sorted(enumerate(layer.positions), key=lambda pair: -pair[1].own_ns)
    shown, rest = sorted(ranked[:_MOST_LISTED]), ranked[_MOST_LISTED:]
    rows, column_width = (len(shown) + 1) // 2, (_RIGHT - _LEFT + 24) / 2
    for number, (at, position) in enumerate(shown):
        x, y = _LEFT + number // rows * column_width, canvas.y + (number % rows + 1) * _LINE
        _listed(canvas, x, y, at, position, briefs[position.name], column_width - 86)
        weight = "bold" if (at, position) in ranked[:3] else "normal"
        canvas.text(x + column_width - 24, y, typeset(lasting(position.own_ns)), text_anchor="end", font_weight=weight)
    canvas.y += rows * _LINE
    if rest:
        rest_ns = sum(position.own_ns for _, position in rest)
        canvas.paragraph(f"Not listed: {counted(len(rest), 'shorter kernel')}, {lasting(rest_ns)} in all.", 12)
    canvas.y += 2
    canvas.rule()


def comparison_svg(comparison: Comparison) -> str:
    """The kind whose layers changed most."""
    if not comparison.groups:
        return _nothing_to_draw(said.headline(comparison))
    group, canvas = said.lead_of(comparison), _Canvas()
    kind = group.kinds[0]
    base, new, briefs = kind.base.typical, kind.new.typical, tables.short_names(kind)
    title = f"{said.kind_title(kind)}: {lasting(base.wall_ns)} -> {lasting(new.wall_ns)} a layer"
    canvas.paragraph(title, 15, font_weight="bold")
    canvas.paragraph(f"{said.group_title(group, comparison)}: {said.kind_sentence(kind)}", fill=_MUTED)
    if warnings := said.warnings(comparison):
        canvas.paragraph(f"Warning: {' '.join(warnings)}", fill=_SLOWER)
    strips, same = _Strips(canvas, [base, new], briefs), [one.match for one in kind.changes if one.status == "same"]
    canvas.y += 10
    canvas.paragraph(f"Before, {comparison.base.name}: {sentences.layer_sentence(base)}", 12, font_weight="bold")
    canvas.y += 6
    strips.parts(base)
    strips.lanes(base, {match.base[0] for match in same})
    _ribbons(canvas, strips, kind)
    strips.lanes(new, {match.new[0] for match in same})
    strips.parts(new)
    canvas.paragraph(f"After, {comparison.new.name}: {sentences.layer_sentence(new)}", 12, font_weight="bold")
    canvas.y += 6
    strips.axis()
    _key(canvas, {**_role_colours(base, new), "faster or removed": _FASTER, "slower or added": _SLOWER})
    _list_changes(canvas, kind, briefs)
    caption = [_CAPTION, "Pale kernels are unchanged. The list gives own times.", *said.caveats(comparison)]
    canvas.paragraph(" ".join(caption), 11, fill=_MUTED)
    return canvas.finished(title)


def _tone(change: Change) -> str:
    return _SLOWER if change.times.gain_ns > 0 else _FASTER


def _ribbons(canvas: _Canvas, strips: _Strips, kind: KindChange) -> None:
    """Each joins a kernel to what it became. One that was added or removed ends in a point."""
    top, bottom = canvas.y, canvas.y + _GAP
    for change in (change for change in kind.changes if change.status != "same"):
        above = [x for at in change.match.base for x in strips.ends(kind.base.typical.positions[at])]
        below = [x for at in change.match.new for x in strips.ends(kind.new.typical.positions[at])]
        point = (min(above or below) + max(above or below)) / 2, top + 12 if above else bottom - 12
        corners = [(min(above), top), (max(above), top)] if above else [point]
        corners += [(max(below), bottom), (min(below), bottom)] if below else [point]
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
        opacity = 0.25 if above and below else 0.9
        canvas.add("polygon", points=points, fill=_tone(change), fill_opacity=opacity, stroke="#fff")
    canvas.y = bottom


def _list_changes(canvas: _Canvas, kind: KindChange, briefs: dict[str, str]) -> None:
    columns, room = (_LEFT, _LEFT + 392), 384
    canvas.y += _LINE
    for x, heading in zip(columns, ("Before", "After"), strict=True):
        canvas.text(x, canvas.y, heading, fill=_MUTED)
    _figures(canvas, ["before", "after", "change, µs"], _MUTED, fill=_MUTED)
    canvas.rule()
    shown = tables.largest_changes(kind)
    for change in shown:
        canvas.y += _LINE
        _figures(canvas, tables.layer_cells(tables.Row("", change.times), kind), _tone(change))
        listed = [sorted(places)[:4] for places in change.match]
        for x, places, layer in zip(columns, listed, (kind.base.typical, kind.new.typical), strict=True):
            for line, at in enumerate(places):
                position = layer.positions[at]
                _listed(canvas, x, canvas.y + line * _LINE, at, position, briefs[position.name], room)
        if remark := tables.remark(change):
            side = len(listed[0]) > len(listed[1])
            canvas.text(columns[side] + 30, canvas.y + len(listed[side]) * _LINE, remark, fill=_MUTED)
        canvas.y += (max(map(len, listed)) - 1) * _LINE
        canvas.rule()
    for row in tables.remaining_rows(kind, shown):
        canvas.y += _LINE
        weight = "bold" if row.times == kind.wall else "normal"
        canvas.text(_LEFT + 30, canvas.y, row.text, font_weight=weight)
        _figures(canvas, tables.layer_cells(row, kind), _INK, font_weight=weight)
    canvas.rule()


def _figures(canvas: _Canvas, cells: list[str], tone: str, **attributes: object) -> None:
    canvas.text(_RIGHT - 122, canvas.y, cells[0], text_anchor="end", **attributes)
    canvas.text(_RIGHT - 70, canvas.y, cells[1], text_anchor="end", **attributes)
    canvas.text(_RIGHT, canvas.y, cells[2], text_anchor="end", **{**attributes, "fill": tone})
