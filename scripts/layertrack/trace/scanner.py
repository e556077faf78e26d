"""Stream the events out of Chrome trace JSON, mending known faults on the way.

Offsets are those of the mended document, which is always a strictly valid JSON object.
A number with a fraction or an exponent comes out as its own digits, in bytes, so that none is lost.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from layertrack.errors import DamagedTrace, NotAWorkerTrace
from layertrack.trace.mend import MAX_NESTING, Repair, TooDeep, Unmendable, mend_value, mended, skip_space
from layertrack.trace.patch import Patch
from layertrack.trace.shapes import ShapeReader
from layertrack.trace.sniff import WANTED, require_json
from layertrack.trace.source import WrongChecksum

MAX_VALUE_BYTES = 16 << 20
# json's errors count the lines before them, so a small window keeps a file with many faults fast.
WINDOW_BYTES = 1 << 16
_LOOKAHEAD_BYTES = 1 << 12
_KEPT_METADATA = {"deviceProperties", "distributedInfo"}
_NEXT_EVENT = re.compile(r"[ \t\r\n]*,[ \t\r\n]*(?=\{)")
_AFTER_VALUE = re.compile(r"[ \t\r\n]*(?:[,\]}]|\Z)")
_NOT_ASCII = re.compile(r"[\x80-\xff]")
_RISKY_ESCAPE = re.compile(r'\\(?:u[dD][89a-fA-F]|\\")')  # valid JSON that Perfetto may not load
_NOT_A_BRACKET = re.compile(r'"[^"]*"|[^"\[\]{}]+')
Located = tuple[dict[str, Any], int, int]


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(name)


_decoder = json.JSONDecoder(parse_float=str.encode, parse_constant=_reject_constant)
_scan: Callable[[str, int], tuple[Any, int]] = _decoder.scan_once  # type: ignore[attr-defined]


@dataclass
class Layout:
    """What a scan learns about the document around the events."""

    mend: Patch = field(default_factory=Patch)
    unmend: Patch = field(default_factory=Patch)
    repairs: Counter[str] = field(default_factory=Counter)
    metadata: dict[str, Any] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)
    events_end: int = 0  # just after the last event
    closing_brace: int = 0
    size: int = 0
    damage: str | None = None  # set when only the events before it were salvaged


class Scanner:
    def __init__(self, chunks: Iterable[bytes], shapes: ShapeReader | None = None) -> None:
        self._shapes = shapes
        self.layout = Layout()
        self._windows = (chunk[at : at + WINDOW_BYTES] for chunk in chunks for at in range(0, len(chunk), WINDOW_BYTES))
        self._text = ""
        self._at = 0
        self._base = 0  # the source offset of the text's first character
        self._shift = 0  # what repairs have added so far
        self._last_repair_end = 0
        self._exhausted = False
        self._read_error: DamagedTrace | None = None

    def events(self) -> Iterator[Located]:
        """Each event with its start and end offsets."""
        self._fill(_LOOKAHEAD_BYTES)
        require_json(self._text[:512].encode("latin-1"))
        if self._text.startswith("\xef\xbb\xbf"):
            self._repair_here(3, "", "byte order mark")
        first = self._peek()
        if first == "[":
            self._repair_here(0, '{"traceEvents":', "")
            yield from self._array(may_stay_open=True)
            self._repair_here(0, "}", "")
        elif first == "{":
            yield from self._document()
        elif first or self._read_error:
            self._fail(self._at, "it does not start as JSON")
        else:
            raise NotAWorkerTrace("the file is empty. Wait for the profiler to finish writing, or capture again.")
        self.layout.closing_brace = self._offset() - 1
        if self._peek() or self._read_error:
            self._fail(self._at, "there is more after the end of the trace")
        self.layout.size = self._offset()
        if not self.layout.events_end:
            raise NotAWorkerTrace(f"the file is JSON, but has no traceEvents list with events in it. {WANTED}")

    def _document(self) -> Iterator[Located]:
        self._at += 1
        while self._peek() != "}":
            key = self._top_level_key()
            if key == "traceEvents" and self._peek() == "[":
                if key in self.layout.keys:
                    self._fail(self._at, "it has a second traceEvents list")
                yield from self._array(may_stay_open=False)
            elif self._peek() in (",", "}"):
                self._repair_here(0, "null", "key without a value")
            else:
                value = self._value()
                if key in _KEPT_METADATA:
                    self.layout.metadata[key] = value
            self.layout.keys.add(key)
            self._separator("}", may_stay_open=False)
        self._at += 1

    def _top_level_key(self) -> str:
        self._fill(_LOOKAHEAD_BYTES)
        try:
            key, end = _scan(self._text, self._at)
        except (ValueError, StopIteration, RecursionError):
            self._fail(self._at, "a key was expected", ran_out=self._text.count('"', self._at) < 2)
        if not isinstance(key, str):
            self._fail(self._at, "a key was expected")
        if self._first_oddity(self._at) < end:
            self._commit(mend_value(self._text[:end] + "}", self._at)[1])
        self._at = end
        if self._peek() != ":":
            self._fail(self._at, "a colon was expected")
        self._at += 1
        return key

    def _array(self, *, may_stay_open: bool) -> Iterator[Located]:
        self._at += 1
        while self._peek() == ",":
            self._repair_here(1, "", "stray comma")
        while self._peek() != "]":
            if not self._peek() and may_stay_open and not self._read_error:
                # The format allows this, but Perfetto does not always.
                self._repair_here(0, "]", "list left open")
                return
            yield from self._sound_events()
            start = self._offset()
            event = self._value(is_event=True)
            self.layout.events_end = self._offset()
            yield event, start, self._offset()
            self._separator("]", may_stay_open=may_stay_open)
        self._at += 1

    def _sound_events(self) -> Iterator[Located]:
        """The fast path: plain ASCII events that need no repair, each followed by another."""
        next_event, shapes, layout = _NEXT_EVENT.match, self._shapes, self.layout
        while self._text.startswith("{", self._at):
            self._fill(2 * _LOOKAHEAD_BYTES)
            text, at, base = self._text, self._at, self._base + self._shift
            refill_at, oddity = len(text) - _LOOKAHEAD_BYTES, self._first_oddity(at)
            try:
                while True:
                    event, end = _scan(text, at)
                    if end > oddity or not (separator := next_event(text, end)):
                        return
                    if end - at > 2 * MAX_NESTING and _too_deep(text, at, end):
                        return
                    yield event, base + at, base + end
                    layout.events_end, start, at = base + end, at, separator.end()
                    if shapes and (read_to := shapes.read_on(event, text, start, at, base)) > at:
                        at = read_to
                        layout.events_end = base + text.rindex("}", 0, at) + 1
                    if at > refill_at:
                        break
            except (ValueError, StopIteration, RecursionError):
                return
            finally:
                self._at = at

    def _first_oddity(self, at: int) -> int:
        """Where the text stops being plain ASCII that Perfetto is sure to load."""
        text = self._text
        found = None if text.isascii() else _NOT_ASCII.search(text, at)
        end = found.start() if found else len(text)
        found = _RISKY_ESCAPE.search(text, at, end) if text.find("\\", at, end) >= 0 else None
        return found.start() if found else end

    def _separator(self, closer: str, *, may_stay_open: bool) -> None:
        if self._peek() != ",":
            if self._peek() != closer and (self._peek() or not may_stay_open):
                self._fail(self._at, f"a comma or {closer} was expected")
            return
        while self._peek() == ",":
            comma = self._base + self._at
            self._at += 1
            if self._peek() in (",", closer, ""):
                self._record(comma, ",", "", "stray comma")

    def _value(self, *, is_event: bool = False) -> Any:
        wanted = _LOOKAHEAD_BYTES
        while True:
            self._fill(wanted)
            held = len(self._text) - self._at
            try:
                return self._parse_or_mend(is_event)
            except (TooDeep, RecursionError):
                self._refuse_value(f"is nested more than {MAX_NESTING} levels deep")
            except Unmendable as fault:
                if not fault.ran_out or self._exhausted:
                    self._fail(fault.at, fault.cause, ran_out=fault.ran_out)
            if held > MAX_VALUE_BYTES:
                self._refuse_value(f"is larger than {MAX_VALUE_BYTES >> 20} MiB")
            wanted = min(4 * held, MAX_VALUE_BYTES + _LOOKAHEAD_BYTES)

    def _parse_or_mend(self, is_event: bool) -> Any:
        text, at = self._text, self._at
        repairs: list[Repair] = []
        try:
            end = _scan(text, at)[1]
            whole = text[at:end].encode("latin-1").decode()
            if _RISKY_ESCAPE.search(whole) or (text[at] == '"' and not _AFTER_VALUE.match(text, end)):
                raise ValueError
        except (ValueError, StopIteration) as error:
            if _only_cut_off(error, len(text)) and not self._exhausted:
                raise Unmendable(at, "", ran_out=True) from None
            end, repairs = mend_value(text, at)
            whole = mended(text, at, end, repairs).encode("latin-1").decode()
        if end + _LOOKAHEAD_BYTES // 2 > len(text) and not self._exhausted:
            raise Unmendable(at, "", ran_out=True)  # what follows decides where a number or a broken string ends
        if _too_deep(whole, 0, len(whole)):
            raise TooDeep
        try:
            value = _scan(whole, 0)[0]
        except (ValueError, StopIteration):
            raise Unmendable(at, "a value cannot be read") from None
        if is_event and not isinstance(value, dict):  # Perfetto would load nothing
            value, repairs = {}, [Repair(at, end, "{}", "entry that is no event")]
        self._commit(repairs)
        self._at = end
        return value

    def _commit(self, repairs: list[Repair]) -> None:
        for start, end, insert, kind in repairs:
            self._record(self._base + start, self._text[start:end], insert, kind)

    def _repair_here(self, drop: int, insert: str, kind: str) -> None:
        self._commit([Repair(self._at, self._at + drop, insert, kind)])
        self._at += drop

    def _record(self, source_offset: int, dropped: str, insert: str, kind: str) -> None:
        keep = source_offset - self._last_repair_end
        self.layout.mend.add(keep, len(dropped), insert.encode("latin-1"))
        self.layout.unmend.add(keep, len(insert), dropped.encode("latin-1"))
        self._last_repair_end = source_offset + len(dropped)
        self._shift += len(insert) - len(dropped)
        if kind:
            self.layout.repairs[kind] += 1

    def _offset(self) -> int:
        return self._base + self._shift + self._at

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            self._at = skip_space(self._text, self._at)
            if self._at < len(self._text) or self._exhausted:
                return self._text[self._at : self._at + 1]
            self._fill(1)

    def _fill(self, wanted: int) -> None:
        held = len(self._text) - self._at
        if held >= wanted or self._exhausted:
            return
        pieces = [self._text[self._at :]]
        try:
            while held < wanted:
                pieces.append(next(self._windows).decode("latin-1"))
                held += len(pieces[-1])
        except StopIteration:
            self._exhausted = True
        except DamagedTrace as error:  # raised later, once the events before it have been read
            self._exhausted, self._read_error = True, error
        self._base += self._at
        self._text, self._at = "".join(pieces), 0

    def _refuse_value(self, fault: str) -> NoReturn:
        raise DamagedTrace(f"the value at byte {self._base + self._at:,} {fault}, which is over the limit")

    def _fail(self, at: int, cause: str, *, ran_out: bool = False) -> NoReturn:
        ran_out = ran_out or not self._text[at:].strip("\0")
        if self._read_error and (ran_out or not isinstance(self._read_error, WrongChecksum)):
            raise self._read_error
        if ran_out:
            size = self._base + len(self._text)
            raise DamagedTrace(f"the file is truncated: its JSON stops short at byte {size:,}")
        near = self._text[max(at - 20, 0) : at + 40]
        raise DamagedTrace(f"the JSON is corrupt at byte {self._base + at:,}: {cause}, near {near!a}")


def _only_cut_off(error: Exception, text_end: int) -> bool:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.startswith("Unterminated") or error.pos + 8 > text_end
    return isinstance(error, StopIteration) and error.value + 8 > text_end


def _too_deep(text: str, start: int, end: int) -> bool:
    if text.count("[", start, end) + text.count("{", start, end) <= MAX_NESTING:
        return False
    depth, without_escaped_quotes = 0, text[start:end].replace("\\\\", "").replace('\\"', "")
    for bracket in _NOT_A_BRACKET.sub("", without_escaped_quotes):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_NESTING:
            return True
    return False
