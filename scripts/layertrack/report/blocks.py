"""What a reader is told, in pieces that every format knows how to draw.

A topic's module turns figures into a `Topic`. The renderers draw its blocks and know nothing about layers.
All text is plain and in ASCII ("12.0 us", "a -> b"): each renderer escapes and typesets it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from layertrack.report.words import capitalised, lasting, more, ranges

Report = dict[str, Any]
Names = Mapping[str, str]  # whole kernel names, and the short ones that stand for them in the text: see short_names
_NOTHING: Mapping[str, Any] = {}
_MOST_NOTES = 8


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
    files: Mapping[str, str] = _NOTHING  # cells that lead to a file beside this one, and its name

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

    def bands(self) -> Iterator[tuple[str, int, int]]:
        for band, run in groupby(self.boxes, key=lambda box: box.band):
            times_ns = [time_ns for box in run for time_ns in (box.start_ns, box.end_ns)]
            if band:
                yield band, min(times_ns), max(times_ns)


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

    @property
    def span_ns(self) -> int:
        return max([1, *(box.end_ns for strip in self.strips for box in strip.boxes)])

    def linked(self, strip: int) -> set[int]:
        return {at for link in self.links for at in (link.after if strip else link.before)}


class Grid(NamedTuple):
    """A heat map of times, on one scale from zero. The terminal leaves it out."""

    caption: str
    rows: Sequence[str]
    layer_ids: Sequence[int]
    times_ns: Sequence[Sequence[float]]  # for each row and layer

    def shaded(self) -> Iterator[tuple[str, list[tuple[float, str]]]]:
        """Each row's name, and each cell's share of the largest time with what it says."""
        top_ns = max((time_ns for own in self.times_ns for time_ns in own), default=0) or 1
        for row, own in zip(self.rows, self.times_ns, strict=True):
            cells = zip(self.layer_ids, own, strict=True)
            yield row, [(time_ns / top_ns, f"{row}, L{layer_id}: {lasting(time_ns)}") for layer_id, time_ns in cells]

    @property
    def legend(self) -> str:
        top_ns = max((time_ns for own in self.times_ns for time_ns in own), default=0)
        return f"{self.caption} Columns are {ranges(self.layer_ids)}; the darkest is {lasting(top_ns)}."


Block = Heading | Sentence | Table | Bar | Picture | Grid


class Caveat(NamedTuple):
    """What a reader must know before quoting a figure. It reaches every format, and is never dropped for room."""

    label: str  # a word or two in lower case, for a badge and the CSV: "partial", "unlike work"
    text: str

    @property
    def sentence(self) -> str:
        return f"{capitalised(self.label)}: {self.text}"


class Look(NamedTuple):
    """Something worth a look. Of all that the topics offer, the answer names the one with the largest share."""

    share: float  # of a step's time, that mending it would save
    sentence: Sentence
    whose: str = ""  # which group of passes, where the sentence does not say


class Topic(NamedTuple):
    title: str  # its heading in the Markdown and on the page, which leaves out a topic that has none
    lead: Sequence[Sentence] = ()  # the answer, in a line or two: every format opens with the topics' leads
    brief: Sequence[Block] = ()  # for the default summary, the most telling first: its end is dropped for room
    full: Sequence[Block] = ()  # takes the place of `brief` with --breakdown and in the Markdown
    page: Sequence[Block] = ()  # takes the place of `full` on the page, which has most room
    method: Sequence[Block] = ()  # how it was found: for --check and the page
    drawn: Sequence[Block] = ()  # for --svg, which shows the first topic that has any
    caveats: Sequence[Caveat] = ()
    looks: Sequence[Look] = ()
    keys: Mapping[str, Any] = _NOTHING  # for the report and --json
    group: int | None = None  # set if it is about one group of passes: its keys then go into that entry of `breakdown`
    kind: str | None = None  # set, with `group`, if it is about one kind of layer: its keys go into that kind's entry
    is_minor: bool = False  # only the page shows it, though its caveats hold everywhere

    @property
    def on_page(self) -> Sequence[Block]:
        return self.page or self.full or self.brief

    def opening(self, blocks: Sequence[Block]) -> list[Block]:
        """A group's first sentence follows its title in the terminal. Under a heading it needs a capital."""
        if self.group is None or not blocks or not isinstance(first := blocks[0], Sentence):
            return list(blocks)
        return [first._replace(text=capitalised(first.text)), *blocks[1:]]


class Answer(NamedTuple):
    title: str
    topics: Sequence[Topic]
    notes: Sequence[str] = ()

    @property
    def major(self) -> list[Topic]:
        return [topic for topic in self.topics if not topic.is_minor]

    @property
    def look(self) -> Look | None:
        return max((look for topic in self.major for look in topic.looks), key=lambda look: look.share, default=None)

    @property
    def lead(self) -> list[Sentence]:
        lead = [sentence for topic in self.major for sentence in topic.lead]
        if look := self.look:
            opening = f"Look first ({look.whose})" if look.whose else "Look first"
            lead.append(look.sentence._replace(text=f"{opening}: {look.sentence.text}", style="plain"))
        return lead

    @property
    def first_notes(self) -> list[Sentence]:
        said = [f"Note: {note}" for note in self.notes[:_MOST_NOTES]] + more(len(self.notes) - _MOST_NOTES, "notes")
        return list(map(Sentence, said))

    @property
    def caveats(self) -> list[Caveat]:
        return list(dict.fromkeys(caveat for topic in self.topics for caveat in topic.caveats))

    @property
    def caveats_beside_lead(self) -> list[Caveat]:
        """One that is the answer itself, as unlike work is, need not be said twice."""
        lead = " ".join(sentence.text for sentence in self.lead)
        return [caveat for caveat in self.caveats if caveat.sentence not in lead]

    def method(self, *, of_groups: bool, of_others: bool) -> list[Block]:
        """Each block once, though every group may bring the same."""
        wanted = (topic for topic in self.major if (of_others if topic.group is None else of_groups))
        blocks = [block for topic in wanted for block in topic.method]
        return [block for at, block in enumerate(blocks) if block not in blocks[:at]]


def pieces(text: str, names: Names) -> Iterator[tuple[str, str | None]]:
    """The text in stretches, each with the whole name that it stands for, if any."""
    # A kernel called "attention" must not turn that word into a name wherever it stands.
    wholes = {
        short: whole for whole, short in names.items() if short == text or not (short.isalpha() and short.islower())
    }
    known = sorted((short for short in wholes if short and short in text), key=len, reverse=True)
    parts = re.split(rf"(?<!\w)({'|'.join(map(re.escape, known))})(?!\w)", text) if known else [text]
    return ((part, wholes[part] if at % 2 else None) for at, part in enumerate(parts) if part)
