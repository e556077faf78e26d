"""Read events that look alike with one regex each, instead of parsing them.

A profiler writes millions of events in a dozen shapes. A pattern learnt from one event accepts only valid JSON with
the same keys and layout, so whatever it matches needs no repair, and anything else is parsed as usual.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Event = dict[str, Any]
Member = str | tuple[str, ...]  # the keys that lead to a value: "ts", or ("args", "stream")
# Gets a match and the file offset of its text, and returns how many events it took. Empty groups mark the inside of
# the first event's args (`args`), the start of a second event (`second`) and the end of the last (`end`).
Take = Callable[[re.Match[str], int], int]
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
    second: Mapping[Member, str] | None = None  # the forms of a second event, which `take` gets too where it follows


@dataclass(slots=True, eq=False)
class _Shape:
    match: Callable[[str, int], re.Match[str] | None]
    take: Take | None
    marker: str  # text that comes once in each event
    followers: list[_Shape] = field(default_factory=list)  # the latest first


class ShapeReader:
    def __init__(self, kind_of: Callable[[Event], Hashable], plan_for: Callable[[Event, Event], Plan | None]) -> None:
        """Events of one kind share a shape; kind None is always parsed. A plan is made from an event and the next."""
        self._kind_of, self._plan_for = kind_of, plan_for
        self._shapes: dict[Hashable, _Shape] = {}
        self._seen: Counter[Hashable] = Counter()
        self._last: _Shape | None = None
        self.events_read = 0

    def read_on(self, event: Event, text: str, start: int, following: int, base: int) -> int:
        """Reads the events of known shapes after this parsed one, and returns the start of the next to parse."""
        try:
            kind = self._kind_of(event)
            shape = kind and (self._shapes.get(kind) or self._learn(kind, event, text, start, following))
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
            followers = shape.followers
            for follower in followers:
                if match := follower.match(text, at):
                    break
            else:
                self._last = shape
                self.events_read += count
                return at
            if follower is not followers[0]:
                followers.remove(follower)
                followers.insert(0, follower)
            shape, start, at = follower, at, match.end()
            count += take(match, base) if (take := shape.take) else text.count(shape.marker, start, at)

    def _learn(self, kind: Hashable, event: Event, text: str, start: int, following: int) -> _Shape | None:
        self._seen[kind] += 1
        if self._seen[kind] % _SEEN_BEFORE_LEARNING or len(self._shapes) >= _MOST_PATTERNS:
            return None
        end = text.rindex("}", start, following) + 1
        sample, separator = text[start:end], re.escape(text[end:following])
        next_event, next_sample = _event_at(text, following)
        plan, markers = self._plan_for(event, next_event), re.findall(r'"cat"\s*:', sample)
        if not plan or len(markers) != 1 or not (pattern := _pattern(sample, plan.forms, mark_args=bool(plan.take))):
            return None
        if not plan.take:
            pattern = f"(?:{pattern}{separator})+"
        elif plan.second:
            if not (second := _pattern(next_sample, plan.second, mark_args=False)):
                return None
            pattern = f"{pattern}(?:{separator}(?P<second>){second}|)(?P<end>){separator}"
        else:
            pattern = f"{pattern}(?P<end>){separator}"
        shape = self._shapes[kind] = _Shape(re.compile(pattern + "(?={)").match, plan.take, markers[0])
        return shape


def _event_at(text: str, start: int) -> tuple[Event, str]:
    try:
        event, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return {}, ""
    return event, text[start:end]


def _pattern(sample: str, forms: Mapping[Member, str], *, mark_args: bool) -> str | None:
    if "\\" in sample or not sample.isascii():  # with escapes, a key could be inside a string
        return None
    members = list(_members(sample))
    values = {member for member, token in members if token["value"] or token[0] == "["}
    named = [member for member, _ in members if member in forms or member == "args"]
    if len(members) > _MOST_MEMBERS:
        return None
    if not values.issuperset(forms) or len(set(named)) < len(named):  # a key that is missing, or comes twice
        return None
    pattern, at = "", 0
    for member, token in members:
        pattern += re.escape(sample[at : token.start()]) + _form(token, forms.get(member))
        pattern += "(?P<args>)" * (mark_args and member == "args")
        at = token.end()
    return pattern + re.escape(sample[at:])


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


def _form(token: re.Match[str], wanted: str | None) -> str:
    if token["open"] or wanted == AS_IN_SAMPLE:
        return re.escape(token[0]) + (wanted or "")  # a list's form looks ahead at its values
    return wanted or (f'"{PLAIN_TEXT}"' if token[0].startswith('"') else _NOT_TEXT)
