"""The answer as GitHub Markdown, to paste into a pull request. Nothing from a trace takes effect in it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from layertrack.report.blocks import Answer, Block, Grid, Heading, Names, Sentence, Table, pieces
from layertrack.report.words import NO_BREAK, capitalised, printable, typeset

_SHADES = "·░▒▓█"
# What a code span can hold as it is. Template brackets pass; anything like a tag or a link does not.
_PLAIN_NAME = re.compile(r"(?:[\w:,.#+*=-]| (?! )|\[[\w#]+\](?![(\[:])|(?<=\w)<[\w:,]+>|(?<= )\([\w >-]+\))+")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[# ])|(?<=^\d)[.)](?= )")
# GitHub links these in any text: @user, #12, GH-12, http://, www. and :emoji:
_LINKED = re.compile(r"(?i)@|#(?=\d)|\bgh(?=-\d)|:(?=//|[\w+-]+:)|\bwww(?=\.)")
_WORD_JOINER = "&#8288;"


def _code(name: str) -> str:
    name = printable(name)
    if _PLAIN_NAME.fullmatch(name):
        return f"`{name}`"
    escaped = re.sub(r"[^\w ]|_", lambda mark: f"&#{ord(mark[0])};", name)
    return f"<code>{escaped.replace('&#64;', '&#64;' + _WORD_JOINER)}</code>"


def _text(plain: str, names: Names | None = None) -> str:
    return "".join(_code(piece) if whole else _escaped(piece) for piece, whole in pieces(plain, names or {}))


def _escaped(plain: str) -> str:
    stretches = _LINKED.sub("\\g<0>\0", typeset(printable(plain)).replace(NO_BREAK, " ")).split("\0")
    return _WORD_JOINER.join(_MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", stretch) for stretch in stretches)


def render_markdown(answer: Answer) -> str:
    parts = [f"### {_text(answer.title)}", *_drawn(answer.lead)]
    parts += [
        f"> **{_text(capitalised(caveat.label))}:** {_text(caveat.text)}" for caveat in answer.caveats_beside_lead
    ]
    for topic in answer.major:
        if blocks := list(_drawn(topic.opening(topic.full or topic.brief))):
            parts += [f"#### {_text(topic.title)}"] * bool(topic.title) + blocks
    parts += _drawn(answer.first_notes)
    parts += _drawn(answer.method(of_groups=True, of_others=False))
    return re.sub(r"(?m)^(- .*\n)\n(?=- )", r"\1", "\n\n".join(parts)) + "\n"


def _drawn(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, Heading):
            yield f"**{_text(block.text.strip())}**"
        elif isinstance(block, Sentence):
            form = {"plain": "{}", "item": "- {}", "aside": "<sub>{}</sub>"}[block.style]
            yield form.format(_text(block.text.strip(), block.names))
        elif isinstance(block, Table) and block.rows:
            yield _table(block.filled())
        elif isinstance(block, Grid):
            yield from (_text(block.legend), _grid(block))


def _grid(grid: Grid) -> str:
    """Each line starts with a shade, so no name can end the fence."""
    lines = (
        "".join(_SHADES[round(share * (len(_SHADES) - 1))] for share, _ in cells) + f"| {printable(row)}"
        for row, cells in grid.shaded()
    )
    return "\n".join(["```text", *lines, "```"])


def _cell(cell: str, table: Table) -> str:
    text = _text(cell, table.names)
    return f"[{text}](./{quote(table.files[cell], safe='', errors='surrogateescape')})" if cell in table.files else text


def _table(table: Table) -> str:
    rows = [[_cell(cell, table) for cell in row] for row in table.rows]
    if table.has_total:
        rows[-1] = [f"**{cell}**" if cell else "" for cell in rows[-1]]
    rules = ["--:" if side == ">" else "---" for side in table.sides]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (map(_text, table.headings), rules, *rows))
