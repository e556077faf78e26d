"""Check runs of unwanted events with one regex instead of parsing each.

Python frames and operators are most of a trace. A pattern learnt from one accepts only valid JSON with the same
keys, row and layout, so whatever it passes over needs no repair, and anything else is parsed as usual.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_TOKEN = re.compile(r'("[^"\\]*")(\s*:\s*)("[^"\\]*"|[-\w.]+)')
_PLAIN_TEXT = r"[ !#-\[\]-~]*"
_WHOLE_NUMBER = "(?:[1-9][0-9]*|0)"
_KEPT_KEYS = ('"ph"', '"cat"', '"pid"', '"tid"')
_LONGEST_SAMPLE = 640
_MOST_PATTERNS = 24  # each takes milliseconds to compile


class Skipper:
    def __init__(self, unwanted_names: Mapping[str, str]) -> None:
        self.categories = tuple(unwanted_names)
        self._names = {category: f'"{form.format(_PLAIN_TEXT)}"' for category, form in unwanted_names.items()}
        self._patterns: dict[object, re.Pattern[str]] = {}
        self._seen: dict[object, int] = {}
        self.skipped = 0

    def skip(self, event: dict[str, Any], text: str, start: int, following: int) -> int:
        """Where the events like this one end. `following` is the start of the next event."""
        args = event.get("args")
        # Lists of shapes differ from event to event, and an operator with a sequence number is wanted.
        if following - start > _LONGEST_SAMPLE or not isinstance(args, dict) or "Sequence number" in args:
            return following
        key = event["cat"], str(event.get("tid")), len(args)
        if (pattern := self._patterns.get(key)) is None:
            self._seen[key] = self._seen.get(key, 0) + 1
            if self._seen[key] < 100 or len(self._patterns) >= _MOST_PATTERNS:
                return following
            pattern = self._patterns[key] = self._learn(text[start:following], self._names[event["cat"]])
        while match := pattern.match(text, following):
            following = match.end()
            self.skipped += 1
        return following

    def _learn(self, sample: str, name: str) -> re.Pattern[str]:
        if "\\" in sample:  # with escapes, a key could be inside a string
            return re.compile("(?!)")
        parts: list[str] = []
        at = 0
        for token in _TOKEN.finditer(sample):
            key, value = token[1], token[3]
            if key == '"name"':
                form = name
            elif key in _KEPT_KEYS:
                form = re.escape(value)
            elif value.startswith('"'):
                form = f'"{_PLAIN_TEXT}"'
            else:
                form = rf"{_WHOLE_NUMBER}\.[0-9]+" if "." in value else "(?:[1-9][0-9]*|0|null|-[1-9][0-9]*)"
            parts += (re.escape(sample[at : token.start(3)]), form)
            at = token.end()
        return re.compile(f"{''.join(parts)}{re.escape(sample[at:])}(?={{)")
