"""A second look at a trace, for events and args that the index does not keep."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import chain

from layertrack.trace.index import TraceIndex
from layertrack.trace.rewrite import mended_chunks
from layertrack.trace.shapes import Event

_REACH = 1 << 18  # bytes on each side of a needle; the largest real events, with all their shapes, take a tenth of this
_parse = json.JSONDecoder(parse_float=str.encode).raw_decode


def events_holding(index: TraceIndex, *needles: bytes) -> Iterator[Event]:
    """The events whose JSON text holds one of the needles, such as b'"Input Dims"', in the file's order.

    Only these are parsed. As in the scanner, a number with a fraction comes as its digits, in bytes: see `to_ns`.
    """
    search = re.compile("|".join(re.escape(needle.decode("latin-1")) for needle in needles)).search
    text, at = "", 0
    for chunk in chain(mended_chunks(index), [None]):
        text += (chunk or b"").decode("latin-1")
        limit = len(text) if chunk is None else len(text) - _REACH
        while (needle := search(text, at)) and needle.start() < limit:
            event, at = _event_around(text, needle.end())
            if event:
                yield event
        dropped = max(limit - _REACH, 0)
        text, at = text[dropped:], max(at, limit) - dropped


def _event_around(text: str, inside: int) -> tuple[Event | None, int]:
    """The event and its end. Quotes in a string are escaped, so no brace there opens an object with keys."""
    start = inside
    while (start := text.rfind("{", max(inside - _REACH, 0), start)) >= 0:
        try:
            found, end = _parse(text, start)
        except ValueError:
            continue
        if "ph" in found and end < inside:
            break
        if "ph" in found:
            own = text[start:end]
            return (found if own.isascii() else _parse(own.encode("latin-1").decode())[0]), end
    return None, inside
