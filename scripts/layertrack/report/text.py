"""Blocks as lines for the terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from textwrap import TextWrapper

from layertrack.report.blocks import Block, Heading, Sentence, Table

WIDTH = 120
_NARROWEST = 56  # a short kernel name and its indent
_GLUE = "\ud800"  # keeps a number beside its unit while wrapping; half a surrogate pair, so no real text has it
_UNIT = re.compile(r"(?<=\d) (?=[um]?s\b)")


def text_lines(blocks: Iterable[Block]) -> list[str]:
    return [line for block in blocks for line in _lines(block)]


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield from _wrapped(block.text + ("." if ": " in block.text else ":"), "")
    elif isinstance(block, Sentence):
        yield from _wrapped(block.text, "" if block.style == "plain" else "  ")
    elif isinstance(block, Table) and block.rows:
        yield from _table_lines(block.filled())


def _table_lines(table: Table) -> Iterator[str]:
    """A last column of text wraps within itself, where that leaves it room."""
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        *cells, last = (f"{cell:{side}{width}}" for cell, side, width in zip(row, table.sides, widths, strict=True))
        start = "    " + "".join(f"{cell}  " for cell in cells)
        wraps = table.sides[-1] == "<" and len(start) <= WIDTH - _NARROWEST
        first, *rest = (_wrapped(last, " " * len(start)) if wraps else []) or [start + last]
        yield from ((start + first[len(start) :]).rstrip(), *rest)


def _wrapped(text: str, indent: str) -> list[str]:
    """Further lines are indented, so that no name from a trace starts one. A path or a flag is never cut."""
    wrapper = TextWrapper(
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        expand_tabs=False,
        replace_whitespace=False,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_GLUE, " ") for line in wrapper.wrap(_UNIT.sub(_GLUE, text.replace("\n", "\\n")))]
