"""Write a view: the source's own bytes, the edits, and a record that undoes them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any

from layertrack.errors import LayerTrackError
from layertrack.trace.index import RowId, TraceIndex
from layertrack.trace.indexer import PROVENANCE
from layertrack.trace.mend import LAST_BACKSLASH, skip_space
from layertrack.trace.patch import Patch
from layertrack.trace.record import Record
from layertrack.trace.source import ShareDone, first_bytes, hashed, plain_chunks
from layertrack.trace.times import microsecond_text

Splice = tuple[int, int, bytes]  # start, end, insert
Move = tuple[int, int, bytes, bytes]  # an event's offset and size, its new tid, and the arg it gains
_TID = re.compile(rb'"tid"\s*:\s*("(?:[^"\\]|\\.)*"|[-+.\w]+)')
_ARGS = re.compile(rb'"args"\s*:\s*\{(?=\s*")')
_CHANGED = "the trace changed while it was being read. Let its writer finish, then retry."
_INNER_OBJECT = re.compile(rb'\{\s*"')  # a brace alone may be in a name: {lambda()#1}
_decoder = json.JSONDecoder()
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass
class Edits:
    moves: list[Move] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    _encoded: dict[tuple[int, RowId, RowId, int | None], tuple[bytes, bytes]] = field(default_factory=dict)

    def move(self, offset: int, size: int, tid: int, old_pid: RowId, old_tid: RowId, layer: int | None = None) -> None:
        key = tid, old_pid, old_tid, layer
        encoded = self._encoded.get(key)
        if encoded is None:
            origin = {"pid": old_pid, "tid": old_tid} | ({} if layer is None else {"layer": layer})
            encoded = self._encoded[key] = b"%d" % tid, f'"{PROVENANCE}":{_json(origin)}'.encode()
        self.moves.append((offset, size, *encoded))

    def add_slice(self, start_ns: int, end_ns: int, **fields: Any) -> None:
        times = f'"ts":{microsecond_text(start_ns)},"dur":{microsecond_text(end_ns - start_ns)}'
        self.added.append(f'{{"ph":"X",{times},{_json(fields)[1:]}')

    def name_process(self, pid: RowId, name: str) -> None:
        self.added.append(_json({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}))

    def add_row(self, pid: RowId, tid: int, name: str, sort_index: int) -> None:
        for key, args in (("thread_name", {"name": name}), ("thread_sort_index", {"sort_index": sort_index})):
            self.added.append(_json({"ph": "M", "name": key, "pid": pid, "tid": tid, "args": args}))


def _json(value: object) -> str:
    text = _encode(value)
    if '\\\\"' not in text:
        return text
    return re.sub(r"\\.", lambda escape: LAST_BACKSLASH if escape[0] == "\\\\" else escape[0], text)


def mended_chunks(index: TraceIndex, on_progress: ShareDone | None = None) -> Iterator[bytes]:
    """The valid document that the index's offsets refer to."""
    plain = (
        index.spool.chunks(on_progress) if index.spool.is_whole else plain_chunks(index.path, on_progress=on_progress)
    )
    chunks = index.layout.mend.apply(plain)
    return chain(first_bytes(chunks, index.layout.events_end), [b"]}"]) if index.layout.damage else chunks


@dataclass
class Base:
    """The document that a view is built on, and the two places where it grows."""

    chunks: Iterable[bytes]
    events_end: int
    closing_brace: int
    size: int
    is_whole: bool


def base_of(index: TraceIndex, on_progress: ShareDone | None = None) -> Base:
    layout, chunks = index.layout, mended_chunks(index, on_progress)
    if layout.damage:
        return Base(chunks, layout.events_end, layout.events_end + 1, layout.events_end + 2, is_whole=False)
    return Base(chunks, layout.events_end, layout.closing_brace, layout.size, is_whole=True)


def write_view(index: TraceIndex, base: Base, edits: Edits, write: Callable[[bytes], object]) -> Record:
    # A partial view cannot give back the source, so its self-check covers the part that was kept.
    kept_digest, undo = hashlib.sha256(), Patch()
    added = "".join(f",\n{event}" for event in edits.added).encode(errors="replace")  # flags need not be UTF-8
    growth = [(base.events_end, 0, None, added), (base.closing_brace, base.size - base.closing_brace, None, b"")]
    written = 0
    chunks = iter(base.chunks if base.is_whole else hashed(base.chunks, kept_digest))
    for piece in _edited(chunks, chain(sorted(edits.moves, key=itemgetter(0)), growth), undo):
        write(piece)
        written += len(piece)
    if base.is_whole:
        record = Record(True, index.plain_sha256, [undo, index.layout.unmend], written)
    else:
        record = Record(False, kept_digest.hexdigest(), [undo], written)
    write(record.encode(taken_keys=index.layout.keys))
    return record


def _edited(
    chunks: Iterator[bytes], changes: Iterable[tuple[int, int, bytes | None, bytes]], undo: Patch
) -> Iterator[bytes]:
    """A change with a tid moves an event; one without replaces its range."""
    data, data_offset, at = b"", 0, 0  # `at` is the next byte of `data` to copy
    undone_to = 0
    pieces: list[bytes] = []
    for offset, size, tid, text in changes:
        while offset + size > data_offset + len(data):
            copy_to = min(offset - data_offset, len(data))
            pieces.append(data[at:copy_to])
            yield b"".join(pieces)
            if (chunk := next(chunks, None)) is None:
                raise LayerTrackError(_CHANGED)
            data, data_offset, at, pieces = data[copy_to:] + chunk, data_offset + copy_to, 0, []
        first = offset - data_offset
        for start, end, insert in _move(data, first, first + size, tid, text) if tid else [(first, first + size, text)]:
            pieces += (data[at:start], insert)
            undo.add(data_offset + start - undone_to, len(insert), data[start:end])
            at, undone_to = end, data_offset + end
    yield b"".join(pieces) + data[at:]
    yield from chunks


def _move(data: bytes, start: int, end: int, tid: bytes, arg: bytes) -> list[Splice]:
    old_tid = _TID.search(data, start, end)
    # With an escape, a key may not be what it looks like.
    if old_tid and data.find(b'"tid"', old_tid.end(), end) < 0 and data.find(b"\\", start, end) < 0:
        tid_start, tid_end = old_tid.span(1)
        args_key = data.find(b'"args"', start, end)
        if args_key < 0 and not _INNER_OBJECT.search(data, start + 1, tid_end):
            return [(tid_start, tid_end, b'%b,"args":{%b}' % (tid, arg))]
        args = args_key >= 0 and _ARGS.match(data, args_key, end)
        # With no object opened before it, this "args" is the event's own, and not one inside some value.
        if args and tid_end <= args_key and not _INNER_OBJECT.search(data, start + 1, args_key + 1):
            return [(tid_start, tid_end, tid), (args.end(), args.end(), arg + b",")]
    try:
        splices = _move_unusual(data[start:end].decode("latin-1"), tid, arg)
    except (ValueError, IndexError, TypeError):  # these bytes were an event when they were indexed
        raise LayerTrackError(_CHANGED) from None
    return [(start + a, start + b, text) for a, b, text in splices]


def _move_unusual(event: str, tid: bytes, arg: bytes) -> list[Splice]:
    """Any key order, null or empty args, and events that an earlier compaction moved."""
    members = _member_spans(event)
    close = len(event) - 1
    splices = [(*members["tid"], tid) if "tid" in members else (close, close, b',"tid":' + tid)]
    if "args" not in members:
        splices.append((close, close, b',"args":{%b}' % arg))
    else:
        start, end = members["args"]
        args = _decoder.raw_decode(event, start)[0]
        if args is None or args == {}:
            splices.append((start, end, b"{%b}" % arg))
        elif isinstance(args, dict) and PROVENANCE not in args:  # the first move holds the true origin
            splices.append((start + 1, start + 1, arg + b","))
    return sorted(splices, key=itemgetter(0))


def _member_spans(event: str) -> dict[str, tuple[int, int]]:
    spans, at = {}, 0
    while event[at] != "}":
        key, at = _decoder.raw_decode(event, skip_space(event, at + 1))
        start = skip_space(event, skip_space(event, at) + 1)
        end = _decoder.raw_decode(event, start)[1]
        spans[key] = start, end
        at = skip_space(event, end)
    return spans
