"""The answer as a picture: its lead and caveats above one topic's drawing.

It stands on a white card of its own, since an image cannot know whether its page is light or dark.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from itertools import zip_longest
from math import floor, log10
from textwrap import wrap

from layertrack.report.blocks import Answer, Box, Grid, Heading, Picture, Sentence, Strip, Table
from layertrack.report.words import lasting, printable, typeset

_WIDTH, _LEFT, _RIGHT = 1000, 24, 976
_STRIP_LEFT = 72  # leaves room for the lanes' names
_LINE, _LANE, _BAND, _GAP = 17, 26, 18, 40
_CHARACTER = 6.7  # of the 11-pixel monospace font
_MOST_LANES = 10
_LONG_TABLE = 12  # rows: with more it flows into two columns, where they fit
_INK, _MUTED, _RULE, _SLOWER, _FASTER = "#1f2328", "#59636e", "#d1d9e0", "#c4320a", "#0a6cc4"
_ROLES = {
    "gemm": "#a9cdf5",
    "attention": "#f9cd8a",
    "experts": "#dcc6f5",
    "norm": "#a8dfb4",
    "communication": "#f7b3bd",
    "other": "#dde1e6",
}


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
        most = max(round(room / _CHARACTER), 2)
        fitted = name if len(name) <= most else _shortened(name, most)
        self.text(x, y, fitted, font_family="ui-monospace, Menlo, Consolas, monospace", font_size=11, **attributes)

    def paragraph(self, words: str, size: int = 13, **attributes: object) -> None:
        character = size * (0.62 if "font_weight" in attributes else 0.55)
        for line in wrap(typeset(printable(words)), int((_RIGHT - _LEFT) / character), break_on_hyphens=False):
            self.y += size + 5
            self.text(_LEFT, self.y, line, font_size=size, **attributes)

    def rule(self, left: float, right: float, y: float, stroke: str = _RULE) -> None:
        self.add("line", x1=left, x2=right, y1=y, y2=y, stroke=stroke)

    def finished(self, title: str) -> str:
        height = round(self.y + 16)
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12">'
        )
        card = f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="{_RULE}"/>'
        return "\n".join([head, _tip(title), card, *self._elements, "</svg>\n"])


def render_svg(answer: Answer) -> str:
    canvas = _Canvas()
    canvas.paragraph(answer.title, 15, font_weight="bold")
    for sentence in answer.lead:
        canvas.paragraph(sentence.text)
    for caveat in answer.caveats_beside_lead:
        canvas.paragraph(caveat.sentence, 12, fill=_SLOWER)
    nothing = [Sentence("There is no typical layer for this drawing.", style="aside")]
    for block in next((topic.drawn for topic in answer.major if topic.drawn), nothing):
        canvas.y += 6
        if isinstance(block, Heading):
            canvas.paragraph(block.text, font_weight="bold")
        elif isinstance(block, Sentence):
            canvas.paragraph(block.text, 11 if block.style == "aside" else 12, fill=_MUTED)
        elif isinstance(block, Table) and block.rows:
            _table(canvas, block.filled())
        elif isinstance(block, Picture):
            _Strips(canvas, block).draw()
        elif isinstance(block, Grid):
            _grid(canvas, block)
    return canvas.finished(answer.title)


def _grid(canvas: _Canvas, grid: Grid) -> None:
    canvas.paragraph(grid.legend, 12, fill=_MUTED)
    left = _LEFT + _CHARACTER * min(max(map(len, grid.rows), default=0) + 1, 40)
    width = (_RIGHT - left) / (len(grid.layer_ids) or 1)
    for row, cells in grid.shaded():
        canvas.y += _LINE
        canvas.name(_LEFT, canvas.y, row, left - _LEFT - _CHARACTER)
        for at, (share, tip) in enumerate(cells):
            place = {"x": left + at * width, "y": canvas.y - 12, "width": width, "height": _LINE - 1}
            canvas.add("rect", _tip(tip), fill=_SLOWER, fill_opacity=f"{0.05 + 0.95 * share:.2f}", **place)


def _tip(text: str) -> str:
    return f"<title>{escape(printable(text))}</title>"


def _table(canvas: _Canvas, table: Table) -> None:
    widths = [max(map(len, column)) * _CHARACTER for column in zip(table.headings, *table.rows, strict=True)]
    room, gap = _RIGHT - _LEFT, 2 * _CHARACTER
    while (width := sum(widths) + gap * (len(widths) - 1)) > room:
        widths[widths.index(max(widths))] -= _CHARACTER
    table = table._replace(rows=[line for row in table.rows for line in _wrapped_row(row, widths)])
    flows = len(table.rows) > _LONG_TABLE and width < 0.6 * room and not table.has_total
    if flows:
        widths[widths.index(max(widths))] += (room - 2 * gap) / 2 - width
        width = (room - 2 * gap) / 2
    height = (len(table.rows) + 1) // 2 if flows else len(table.rows)
    for first in range(0, len(table.rows), height):
        left = _RIGHT - width if first else _LEFT
        canvas.rule(left, left + width, canvas.y + _LINE + 4)
        for line, row in enumerate([table.headings, *table.rows[first : first + height]]):
            is_total = table.has_total and line == height
            style = {"fill": _INK if line else _MUTED, "font_weight": "bold" if is_total else "normal"}
            x, y = left, canvas.y + (line + 1) * _LINE
            for cell, side, own in zip(row, table.sides, widths, strict=True):
                anchor = "end" if side == ">" else "start"
                canvas.name(x + own * (side == ">"), y, typeset(cell), own, text_anchor=anchor, **style)
                x += own + gap
    canvas.y += (height + 1) * _LINE + 4


def _wrapped_row(row: Sequence[str], widths: list[float]) -> Iterator[Sequence[str]]:
    cells = (wrap(printable(cell), max(round(own / _CHARACTER), 1)) for cell, own in zip(row, widths, strict=True))
    return zip_longest(*cells, fillvalue="")


class _Strips:
    def __init__(self, canvas: _Canvas, picture: Picture) -> None:
        self._canvas, self._picture, self._span_ns = canvas, picture, picture.span_ns

    def draw(self) -> None:
        canvas, (first, *second) = self._canvas, self._picture.strips
        canvas.paragraph(first.caption, 12, font_weight="bold")
        canvas.y += 6
        self._bands(first)
        self._lanes(0)
        for strip in second:
            self._ribbons()
            self._lanes(1)
            self._bands(strip)
            canvas.paragraph(strip.caption, 12, font_weight="bold")
        self._axis()
        roles = {box.role for strip in self._picture.strips for box in strip.boxes}
        colours = {role: _ROLES.get(role, _ROLES["other"]) for role in sorted(roles)}
        self._key(colours | ({"faster or removed": _FASTER, "slower or added": _SLOWER} if second else {}))

    def _x(self, time_ns: float) -> float:
        return _STRIP_LEFT + (_RIGHT - _STRIP_LEFT) * max(time_ns, 0) / self._span_ns

    def _bands(self, strip: Strip) -> None:
        canvas = self._canvas
        for band, start_ns, end_ns in strip.bands():
            left = self._x(start_ns)
            width = max(self._x(end_ns) - left - 1, 0.5)
            canvas.add("rect", x=left, y=canvas.y + 1, width=width, height=_BAND - 2, fill=_MUTED, rx=2)
            if width > _CHARACTER * len(band):
                canvas.text(left + width / 2, canvas.y + 13, band, fill="#fff", text_anchor="middle")
        canvas.y += _BAND

    def _lanes(self, strip: int) -> None:
        """Of two strips, the kernels that did not change are pale."""
        canvas, boxes, linked = self._canvas, self._picture.strips[strip].boxes, self._picture.linked(strip)
        count = min(max((box.lane for box in boxes), default=0), _MOST_LANES)
        for lane in range(count):
            canvas.text(_LEFT, canvas.y + lane * _LANE + 17, f"lane {lane + 1}", fill=_MUTED)
        for at, box in enumerate(boxes):
            is_pale = len(self._picture.strips) > 1 and at not in linked
            self._box(str(at + 1), box, canvas.y + (min(box.lane, count) - 1) * _LANE, is_pale)
        canvas.y += count * _LANE

    def _box(self, number: str, box: Box, y: float, is_pale: bool) -> None:
        canvas, left = self._canvas, self._x(box.start_ns)
        width, tip = max(self._x(box.end_ns) - left, 0.5), f"{number}. {box.name[:300]}: {lasting(box.own_ns)}"
        style = {"fill_opacity": 0.35, "stroke": _RULE} if is_pale else {"stroke": _MUTED}
        place = {"x": left, "y": y + 1, "width": width, "height": _LANE - 2, "stroke_width": 0.5, **style}
        canvas.add("rect", _tip(tip), fill=_ROLES.get(box.role, _RULE), **place)
        if width > 13 * _CHARACTER:
            canvas.name(left + 4, y + 17, f"{number} {self._picture.names[box.name].split('::', 1)[-1]}", width - 12)
        elif width > 5.6 * len(number):
            canvas.text(left + width / 2, y + 17, number, font_size=10, text_anchor="middle")

    def _ribbons(self) -> None:
        """Each joins a kernel to what it became. One that was added or removed ends in a point."""
        canvas, top, bottom = self._canvas, self._canvas.y, self._canvas.y + _GAP
        for link in self._picture.links:
            above, below = (
                [self._x(time_ns) for at in places for time_ns in (strip.boxes[at].start_ns, strip.boxes[at].end_ns)]
                for strip, places in zip(self._picture.strips, (link.before, link.after), strict=True)
            )
            point = (min(above or below) + max(above or below)) / 2, top + 12 if above else bottom - 12
            corners = [(min(above), top), (max(above), top)] if above else [point]
            corners += [(max(below), bottom), (min(below), bottom)] if below else [point]
            points, tone = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners), _SLOWER if link.is_slower else _FASTER
            opacity = 0.25 if above and below else 0.9
            canvas.add("polygon", points=points, fill=tone, fill_opacity=opacity, stroke="#fff")
        canvas.y = bottom

    def _axis(self) -> None:
        canvas, power = self._canvas, 10 ** floor(log10(max(self._span_ns / 8, 1)))
        step_ns = next(factor * power for factor in (1, 2, 5, 10) if self._span_ns <= 8 * factor * power)
        canvas.y += 8
        canvas.rule(_STRIP_LEFT, _RIGHT, canvas.y, _MUTED)
        for time_ns in range(0, self._span_ns + 1, step_ns):
            x = self._x(time_ns)
            canvas.add("line", x1=x, x2=x, y1=canvas.y, y2=canvas.y + 4, stroke=_MUTED)
            canvas.text(x, canvas.y + 16, f"{time_ns / 1000:,g}", fill=_MUTED, font_size=11, text_anchor="middle")
        canvas.text(_LEFT, canvas.y + 16, "µs", fill=_MUTED, font_size=11)
        canvas.y += 22

    def _key(self, colours: dict[str, str]) -> None:
        canvas, x = self._canvas, float(_STRIP_LEFT)
        canvas.y += _LINE
        for word, colour in colours.items():
            canvas.add("rect", x=x, y=canvas.y - 10, width=12, height=12, fill=colour, rx=2)
            canvas.text(x + 16, canvas.y, word, fill=_MUTED)
            x += 36 + 6.2 * len(word)
