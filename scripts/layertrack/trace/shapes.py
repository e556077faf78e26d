"""Read events that look alike with one regex each, instead of parsing them.

A profiler writes millions of events in a dozen shapes. A pattern learnt from one event accepts only valid JSON with
the same keys and layout, so whatever it matches needs no repair, and anything else is parsed as usual.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Event = dict[str, Any]
Member = str | tuple[str, ...]  # the keys that lead to a value: "ts", or ("args", "stream")
Take = Callable[[re.Match[str], int], None]  # a match, and the file offset of the text that it is in
PLAIN_TEXT = r"[ !#-\[\]-~]*"
AS_IN_SAMPLE = ""
_NOT_TEXT = r"(?:[1-9][0-9]*|0|(?:[1-9][0-9]*|0)\.[0-9]+|-[1-9][0-9]*|null|true|false)"
_TOKEN = re.compile(r'(?P<key>"[^"]*")\s*:|(?P<value>"[^"]*"|[-+\w.]+)|(?P<open>[\[{])|[\]}]')
_SEEN_BEFORE_LEARNING = 100  # a pattern takes milliseconds to compile
_MOST_PATTERNS = 48
_MOST_MEMBERS = 64  # for a larger event, parsing is faster


class Plan(NamedTuple):
    """How to read events of one shape. With no `take`, they are only checked and counted."""

    forms: Mapping[Member, str]  # a regex for each of these values; any other may vary
    take: Take | None = None


@dataclass(slots=True, eq=False)
class _Shape:
    match: Callable[[str, int], re.Match[str] | None]
    take: Take | None
    marker: str  # text that comes once in each event
    followers: list[_Shape] = field(default_factory=list)


class ShapeReader:
    def __init__(self, kind_of: Callable[[Event], Hashable], plan_for: Callable[[Event], Plan | None]) -> None:
        """Events of one kind share a shape. Those whose kind is None are always parsed."""
        self._kind_of, self._plan_for = kind_of, plan_for
        self._shapes: dict[Hashable, _Shape] = {}
        self._seen: Counter[Hashable] = Counter()
        self._last: _Shape | None = None
        self.events_read = 0

    def read_on(self, event: Event, text: str, start: int, following: int, base: int) -> int:
        """Reads the events of known shapes after this parsed one, and returns the start of the next to parse."""
        try:
            kind = self._kind_of(event)
            shape = kind and (self._shapes.get(kind) or self._learn(kind, event, text[start:following]))
        except TypeError:  # a list where a pid belongs, say
            shape = None
        if not isinstance(shape, _Shape):
            self._last = None
            return following
        if self._last and shape not in self._last.followers:
            self._last.followers.append(shape)
        return self._read_after(shape, text, following, base)

    def _read_after(self, shape: _Shape, text: str, at: int, base: int) -> int:
        count = 0
        while True:
            for follower in shape.followers:
                if match := follower.match(text, at):
                    break
            else:
                self._last = shape
                self.events_read += count
                return at
            shape, start, at = follower, at, match.end()
            if take := shape.take:
                take(match, base)
                count += 1
            else:
                count += text.count(shape.marker, start, at)

    def _learn(self, kind: Hashable, event: Event, sample: str) -> _Shape | None:
        self._seen[kind] += 1
        if self._seen[kind] % _SEEN_BEFORE_LEARNING or len(self._shapes) >= _MOST_PATTERNS:
            return None
        plan, marker = self._plan_for(event), re.search(r'"cat"\s*:', sample)
        # With escapes, a key could be inside a string.
        if not plan or "\\" in sample or not marker or sample.count(marker[0]) > 1:
            return None
        if not (pattern := _pattern(sample, plan)):
            return None
        shape = self._shapes[kind] = _Shape(re.compile(pattern).match, plan.take, marker[0])
        return shape


def _pattern(sample: str, plan: Plan) -> str | None:
    """For `take`, the empty groups `args` and `end` mark the inside of the event's args and the event's end."""
    end = sample.rindex("}") + 1
    members = list(_members(sample[:end]))
    values = {member for member, token in members if token["value"]}
    named = [member for member, _ in members if member in plan.forms or member == "args"]
    if len(members) > _MOST_MEMBERS:
        return None
    if not values.issuperset(plan.forms) or len(set(named)) < len(named):  # a key that is missing, or comes twice
        return None
    pattern, at = "", 0
    for member, token in members:
        pattern += re.escape(sample[at : token.start()]) + _form(member, token, plan)
        at = token.end()
    pattern += re.escape(sample[at:end])
    separator = re.escape(sample[end:])
    return f"{pattern}(?P<end>){separator}(?={{)" if plan.take else f"(?:{pattern}{separator})+(?={{)"


def _members(event: str) -> Iterator[tuple[Member, re.Match[str]]]:
    """Each plain value and each opening bracket, in order."""
    keys: list[str] = []
    for token in _TOKEN.finditer(event):
        if token["key"]:
            keys[-1] = token["key"][1:-1]
        elif token["value"] or token["open"]:
            yield keys[0] if len(keys) == 1 else tuple(keys), token
            if token["open"]:
                keys.append("")
        else:
            keys.pop()


def _form(member: Member, token: re.Match[str], plan: Plan) -> str:
    if token["open"]:
        return re.escape(token[0]) + ("(?P<args>)" if member == "args" and plan.take else "")
    if member in plan.forms:
        return plan.forms[member] or re.escape(token[0])
    return f'"{PLAIN_TEXT}"' if token[0].startswith('"') else _NOT_TEXT
