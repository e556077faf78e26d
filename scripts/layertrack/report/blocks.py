"""What a reader is told, in pieces that every format knows how to draw.

A topic's module turns figures into a `Topic`. The renderers draw its blocks and know nothing about layers.
All text is plain and in ASCII ("12.0 us", "a -> b"): each renderer escapes and typesets it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Report = dict[str, Any]
Names = Mapping[str, str]  # whole kernel names, and the short ones that stand for them in the text: see short_names
_NOTHING: Mapping[str, Any] = {}


class Heading(NamedTuple):
    text: str


class Sentence(NamedTuple):
    text: str
    names: Names = _NOTHING
    style: Literal["plain", "item", "aside"] = "plain"  # an item belongs to the block above; an aside is small print
    layer_id: int | None = None  # where the viewer goes on a click
    pass_index: int | None = None


class Table(NamedTuple):
    headings: Sequence[str]
    sides: str  # < or > for each column
    rows: Sequence[Sequence[str]]
    names: Names = _NOTHING
    has_total: bool = False  # in the last row
    folded: str | None = None  # on the page it opens with a click on these words

    def filled(self) -> Table:
        """Without the columns that are empty in every row."""
        kept = [at for at in range(len(self.headings)) if any(row[at] for row in self.rows)]
        headings, sides, *rows = ([row[at] for at in kept] for row in (self.headings, self.sides, *self.rows))
        return self._replace(headings=headings, sides="".join(sides), rows=rows)


class Bar(NamedTuple):
    """A whole, cut into its shares. Only the page draws it, so a sentence or a table must give the figures too."""

    times_ns: Mapping[str, float]


class Box(NamedTuple):
    name: str  # whole
    role: str  # decides its colour
    band: str  # neighbours with the same one share a bracket that bears it
    lane: int  # from 1
    start_ns: int
    end_ns: int
    own_ns: int


class Strip(NamedTuple):
    caption: str
    boxes: Sequence[Box]  # numbered from 1 in the drawing


class Link(NamedTuple):
    """Boxes of the first strip, and those of the second that they became. Either side may be empty."""

    before: Sequence[int]
    after: Sequence[int]
    is_slower: bool


class Picture(NamedTuple):
    """One layer, or two on one scale. The page and the SVG draw it."""

    strips: Sequence[Strip]
    names: Names
    links: Sequence[Link] = ()


Block = Heading | Sentence | Table | Bar | Picture


class Caveat(NamedTuple):
    """What a reader must know before quoting a figure. It reaches every format, and is never dropped for room."""

    label: str  # a word or two in lower case, for a badge and the CSV: "partial", "unlike work"
    text: str

    @property
    def sentence(self) -> str:
        return f"{self.label[:1].upper()}{self.label[1:]}: {self.text}"


class Look(NamedTuple):
    """Something worth a look. Of all that the topics offer, the answer names the one with the largest share."""

    share: float  # of a step's time, that mending it would save
    sentence: Sentence


class Topic(NamedTuple):
    title: str  # its heading in the Markdown and on the page
    lead: Sequence[Sentence] = ()  # the answer, in a line or two: every format opens with the topics' leads
    brief: Sequence[Block] = ()  # for the default summary, the most telling first: its end is dropped for room
    full: Sequence[Block] = ()  # takes the place of `brief` with --breakdown, in the Markdown and on the page
    method: Sequence[Block] = ()  # how it was found: for --check and the page
    drawn: Sequence[Block] = ()  # for --svg, which shows the first topic that has any
    caveats: Sequence[Caveat] = ()
    looks: Sequence[Look] = ()
    keys: Mapping[str, Any] = _NOTHING  # for the report and --json
    group: int | None = None  # set if it is about one group of passes: its keys then go into that entry of `breakdown`
    kind: str | None = None  # set, with `group`, if it is about one kind of layer: its keys go into that kind's entry


class Answer(NamedTuple):
    title: str
    topics: Sequence[Topic]

    @property
    def lead(self) -> list[Sentence]:
        looks = [look for topic in self.topics for look in topic.looks]
        best = [max(looks, key=lambda look: look.share).sentence] if looks else []
        first = [one._replace(text=f"Look first: {one.text}") for one in best]
        return [*(sentence for topic in self.topics for sentence in topic.lead), *first]

    @property
    def caveats(self) -> list[Caveat]:
        return list(dict.fromkeys(caveat for topic in self.topics for caveat in topic.caveats))


def pieces(text: str, names: Names) -> Iterator[tuple[str, str | None]]:
    """The text in stretches, each with the whole name that it stands for, if any."""
    # A kernel called "attention" must not turn that word into a name wherever it stands.
    wholes = {short: whole for whole, short in names.items() if short == text or not short.isalpha()}
    known = sorted((short for short in wholes if short and short in text), key=len, reverse=True)
    parts = re.split(rf"(?<!\w)({'|'.join(map(re.escape, known))})(?!\w)", text) if known else [text]
    return ((part, wholes[part] if at % 2 else None) for at, part in enumerate(parts) if part)
