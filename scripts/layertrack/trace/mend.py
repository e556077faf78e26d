"""Find the repairs that make one JSON value valid, for the faults that the profiler is known to write.

Text here is Latin-1, so that one character is one byte of the file.
"""

from __future__ import annotations

import json
import re
from typing import NamedTuple

MAX_NESTING = 400
MAX_REPAIRS = 20_000  # in one value; more is a hole in the file, not a writer's fault
# Perfetto takes any quote after a backslash as escaped, so a string cannot end in the usual two.
LAST_BACKSLASH = "\\u005c"

_SPACE = re.compile(r"[ \t\r\n]*")
_SCALAR = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null")
_NOT_FINITE = re.compile(r"[-+]?(?:inf(?:inity)?|nan(?:\(\w*\))?)", re.IGNORECASE | re.ASCII)
# The regex engine keeps state for each repeat, so a long string is matched a piece at a time.
_ESCAPED_TEXT = re.compile(r'[^"\\]*(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\]*){0,1000}')
# The text ends inside a string, or too soon after it to show that the string was whole.
_CUT_SHORT = re.compile(r'(?:\\(?:u\w{0,3})?|"\s*(?:[}\]]\s*|,\s*(?:"[^"\n]*(?:"\s*)?)?)?)?\Z')
_NEEDS_A_LOOK = re.compile(r"[\x00-\x1f\x80-\xff]|\\u[dD][89a-fA-F]")
_STRING_PART = re.compile(
    r"(?P<surrogate>\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[dD][89a-fA-F]\w\w)|\\.|[\x00-\x1f]|[\x80-\xff]+"
)
_RAW_STRING_PART = re.compile(r'["\\\x00-\x1f]|[\x80-\xff]+')
_AFTER_KEY = r"\s*:"
_AFTER_MEMBER = r'\s*(?:,\s*"(?:[^"\\\n]|\\.){0,10000}"\s*:|(?:,\s*)?}\s*(?:[,}\]]|\Z))'
_AFTER_ITEM = r'\s*(?:,\s*[-"\[\]{\w]|\]\s*[,}\]])'
_AFTER_TOP_VALUE = r'\s*(?:,\s*"[^"\n]*"\s*:|(?:,\s*)?}\s*\Z)'
_CLOSERS = {
    after: re.compile('"(?=' + after + ")") for after in (_AFTER_KEY, _AFTER_MEMBER, _AFTER_ITEM, _AFTER_TOP_VALUE)
}
# Kineto always writes "pid" after an event's name; other writers put another of the event's keys there.
_NAME_CLOSERS = [
    re.compile(r'"(?=\s*,\s*"pid"\s*:)'),
    re.compile(r'"(?=\s*,\s*"(?:ph|cat|ts|dur|tid|args)"\s*:|\s*}\s*(?:,\s*{|\]))'),
]
_EVENT_KEY = re.compile(r'"(?:ph|cat|ts|dur|pid|tid|args)"\s*:')
_LONGEST_BROKEN_STRING = 1 << 18
_NO_CLEAR_END = "a string has no clear end, so a repair would be a guess"


class Repair(NamedTuple):
    start: int
    end: int
    insert: str
    kind: str


class Unmendable(Exception):
    def __init__(self, at: int, cause: str, *, ran_out: bool = False) -> None:
        self.at, self.cause, self.ran_out = at, cause, ran_out


class TooDeep(Exception):
    pass


def mend_value(text: str, start: int) -> tuple[int, list[Repair]]:
    """The end of the value at `start`, and its repairs in order."""
    mender = _Mender(text)
    return mender.value(start, 0, _AFTER_TOP_VALUE), mender.repairs


def mended(text: str, start: int, end: int, repairs: list[Repair]) -> str:
    pieces: list[str] = []
    for repair in repairs:
        pieces += (text[start : repair.start], repair.insert)
        start = repair.end
    return "".join(pieces) + text[start:end]


def skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _end_of_escaped_text(text: str, at: int) -> int:
    """At the closing quote, a backslash that escapes nothing, or the end of the text."""
    while (piece := _ESCAPED_TEXT.match(text, at)) and piece.end() > at:
        at = piece.end()
        if text.startswith('"', at):
            break
    return at


class _Mender:
    def __init__(self, text: str) -> None:
        self.text = text
        self.repairs: list[Repair] = []

    def value(self, at: int, depth: int, follows: str, *, is_name: bool = False) -> int:
        first = self.text[at : at + 1]
        if first == '"':
            return self._string(at, follows, is_name)
        if first in ("{", "["):
            return self._container(at, depth + 1)
        if match := _SCALAR.match(self.text, at):
            return match.end()
        if match := _NOT_FINITE.match(self.text, at):
            self._repair(at, match.end(), f'"{match[0]}"', "bare inf or nan")
            return match.end()
        raise self._fault(at, "a value was expected")

    def _container(self, at: int, depth: int) -> int:
        if depth > MAX_NESTING:
            raise TooDeep
        text = self.text
        closer = "}" if text[at] == "{" else "]"
        keys: set[str] = set()
        at = skip_space(text, at + 1)
        while not text.startswith(closer, at):
            if closer == "]":
                at = self.value(at, depth, _AFTER_ITEM)
            else:
                key, at = self._key(at)
                if depth == 1 and key in keys:  # two events run together, or a name that imitates one
                    raise Unmendable(at, f"{key} comes twice in one damaged event, so a repair would be a guess")
                keys.add(key)
                if text.startswith((",", "}"), at):
                    self._repair(at, at, "null", "key without a value")
                else:
                    at = self.value(at, depth, _AFTER_MEMBER, is_name=depth == 1 and key == '"name"')
            at = skip_space(text, at)
            if text.startswith(",", at):
                comma, at = at, skip_space(text, at + 1)
                if text.startswith(closer, at):
                    self._repair(comma, comma + 1, "", "stray comma")
            elif not text.startswith(closer, at):
                raise self._fault(at, f"a comma or {closer} was expected")
        return at + 1

    def _key(self, at: int) -> tuple[str, int]:
        if not self.text.startswith('"', at):
            raise self._fault(at, "a key was expected")
        end = self._string(at, _AFTER_KEY, is_name=False)
        colon = skip_space(self.text, end)
        if not self.text.startswith(":", colon):
            raise self._fault(colon, "a colon was expected")
        return self.text[at:end], skip_space(self.text, colon + 1)

    def _string(self, at: int, follows: str, is_name: bool) -> int:
        text = self.text
        close = _end_of_escaped_text(text, at + 1)
        if _CLOSERS[follows].match(text, close):
            if _NEEDS_A_LOOK.search(text, at, close):
                self._escape(_STRING_PART, at + 1, close)
            if text[close - 1] == "\\":
                self._repair(close - 2, close, LAST_BACKSLASH, "backslash ending a string")
            return close + 1
        if follows != _AFTER_TOP_VALUE and _CUT_SHORT.match(text, close) and text.find("\n", at, close) < 0:
            raise Unmendable(at, _NO_CLEAR_END, ran_out=True)
        # The writer escaped nothing in this string, so every backslash and quote in it is literal.
        limit = at + _LONGEST_BROKEN_STRING
        for closer in _NAME_CLOSERS if is_name else [_CLOSERS[follows]]:
            if found := closer.search(text, at + 1, limit):
                inside = text[at + 1 : found.start()]
                # A key with its quotes unpaired is where one writer's text ran into another's.
                paired, has_key = inside.count('"') % 2 == 0, '":' in inside
                plain_quotes = (paired or not has_key) if is_name else (paired and not has_key)
                if plain_quotes and not _EVENT_KEY.search(inside):
                    self._escape(_RAW_STRING_PART, at + 1, found.start())
                    return found.end()
        raise Unmendable(at, _NO_CLEAR_END, ran_out=not found and limit > len(text))

    def _escape(self, parts: re.Pattern[str], start: int, end: int) -> None:
        for match in parts.finditer(self.text, start, end):
            part = match[0]
            if match.lastgroup == "surrogate":
                # Valid JSON, but it fails the whole load from Perfetto v55.
                fixed, kind = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(f'"{part}"')), "surrogate escape"
            elif part[0] >= "\x80":
                fixed, kind = part.encode("latin-1").decode(errors="replace"), "invalid UTF-8"
            elif len(part) == 1:
                fixed = LAST_BACKSLASH if part == "\\" and match.end() == end else json.dumps(part)[1:-1]
                kind = {'"': "bare quote", "\\": "single backslash"}.get(part, "control character")
            else:
                continue
            insert = fixed.encode().decode("latin-1")
            if insert != part:
                self._repair(match.start(), match.end(), insert, kind)

    def _repair(self, start: int, end: int, insert: str, kind: str) -> None:
        if len(self.repairs) >= MAX_REPAIRS:
            raise Unmendable(self.repairs[0].start, f"one value needs more than {MAX_REPAIRS:,} repairs")
        self.repairs.append(Repair(start, end, insert, kind))

    def _fault(self, at: int, cause: str) -> Unmendable:
        # A number or a word can be cut anywhere, so a fault near the end may only be the end.
        return Unmendable(at, cause, ran_out=at + 12 > len(self.text))
