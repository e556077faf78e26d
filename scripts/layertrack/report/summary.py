"""The answer in the terminal: by default on one screen."""

from __future__ import annotations

from layertrack.report.blocks import Answer, Block, Heading, Look, Sentence, Topic
from layertrack.report.text import text_lines

SCREEN = 24  # lines
_CUT = "(Details were left out to fit one screen. Add --breakdown for them.)"
_Said = list[list[str]]  # the lines of each block of a topic


def summary_lines(answer: Answer, *, breakdown: bool = False, method: bool = False, room: int = SCREEN) -> list[str]:
    """`room` holds for the default summary alone. The lead and the caveats are said whatever it is."""
    look, lead = answer.look, text_lines(answer.lead)
    topics = [
        [text_lines([block]) for block in _blocks(topic, breakdown) if breakdown or not _repeats(block, look)]
        for topic in answer.major
    ]
    caveats = text_lines(Sentence(caveat.sentence) for caveat in answer.caveats_beside_lead)
    notes, how = [text_lines([note]) for note in answer.first_notes], []
    if breakdown or method:
        blocks = answer.method(of_groups=breakdown, of_others=method)
        how = text_lines(one._replace(style="plain") if isinstance(one, Sentence) else one for one in blocks)
    elif _length(*topics, notes) > (room := room - len(lead) - len(caveats)):
        groups = [own for own, topic in zip(topics, answer.major, strict=True) if topic.group is not None]
        _cut(topics, groups, notes, room - 1)
        how = [_CUT]
    told = [line for blocks in topics for lines in blocks for line in lines]
    return [*lead, *told, *caveats, *(line for lines in notes for line in lines), *how]


def _blocks(topic: Topic, breakdown: bool) -> list[Block]:
    blocks = list(topic.full or topic.brief if breakdown else topic.brief)
    if topic.group is not None and blocks and isinstance(blocks[0], Sentence):
        return [blocks[0]._replace(text=f"{topic.title}: {blocks[0].text}"), *blocks[1:]]
    return [Heading(topic.title), *blocks] if breakdown and topic.full and topic.title else blocks


def _repeats(block: Block, look: Look | None) -> bool:
    return isinstance(block, Sentence) and look is not None and block.text.endswith(look.sentence.text)


def _length(*topics: _Said) -> int:
    return sum(len(lines) for blocks in topics for lines in blocks)


def _cut(topics: list[_Said], groups: list[_Said], notes: _Said, room: int) -> None:
    """The longest topic loses its last block, again and again. The groups' details go first, and notes late."""
    for cut_from, kept in ((groups, 3), (groups[1:], 1), (topics, 4), (topics, 2), ([*topics, notes], 1), (topics, 0)):
        while _length(*topics, notes) > room and (long := [blocks for blocks in cut_from if len(blocks) > kept]):
            max(reversed(long), key=_length).pop()
