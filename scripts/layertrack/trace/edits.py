"""What a view changes: events that move to another row, and events that are added."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from heapq import merge
from itertools import chain, groupby
from operator import attrgetter

from layertrack.trace.index import BoundFlows, GpuEvent, RowId
from layertrack.trace.mend import LAST_BACKSLASH
from layertrack.trace.places import Inserts, Place, inserts_for
from layertrack.trace.times import microsecond_text

Move = tuple[int, Place, Inserts]  # starts with the event's offset
_ADDED_IN_A_BLOCK = 4000  # about a megabyte
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class AddedEvents:
    """Comes out in blocks of text, each event after a comma. They are packed meanwhile, as there may be a million."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._open: list[str] = []

    def append(self, event_json: str) -> None:
        self._open += (",\n", event_json)
        if len(self._open) >= 2 * _ADDED_IN_A_BLOCK:
            self._packed.append(zlib.compress(self._open_block(), 1))
            self._open = []

    def __len__(self) -> int:
        return len(self._packed) * _ADDED_IN_A_BLOCK + len(self._open) // 2

    def _open_block(self) -> bytes:
        return "".join(self._open).encode(errors="replace")  # flags need not be UTF-8

    def __iter__(self) -> Iterator[bytes]:
        yield from map(zlib.decompress, self._packed)
        yield self._open_block()


class Edits:
    def __init__(self) -> None:
        self.added = AddedEvents()
        # Each is in the file's order, and is worked out only as it is written: there may be millions of moves.
        self.runs_of_moves: list[Iterator[Move]] = []
        self._inserts = cache(_inserts)

    def move(self, events: Iterable[GpuEvent], tid: int, layer_of: Mapping[GpuEvent, int]) -> None:
        inserts, layer = self._inserts, layer_of.get
        # Sorted a page at a time, so that no whole offset is kept.
        page_of = attrgetter("page_offset")
        pages = groupby(sorted(events, key=page_of), key=page_of)
        self.runs_of_moves.append(
            chain.from_iterable(
                sorted([(at + e.offset_in_page, e.place, inserts(tid, e.pid, e.stream, layer(e))) for e in page])
                for at, page in pages
            )
        )

    def move_flows(self, flows: BoundFlows, tid_of: Mapping[GpuEvent, int]) -> None:
        """Each goes where its slice went."""
        self.runs_of_moves.append(
            (offset, place, self._inserts(tid_of[owner], owner.pid, owner.stream, None))
            for offset, place, owner in zip(*flows, strict=True)
            if owner and owner in tid_of
        )

    def moves(self) -> Iterable[Move]:
        """In the file's order. They can be gone through once."""
        return merge(*self.runs_of_moves)

    def add_slice(self, start_ns: int, end_ns: int, *members: str) -> None:
        """`members` come from `members_of`, so that slices which share some need encode them only once."""
        start, length = microsecond_text(start_ns), microsecond_text(end_ns - start_ns)
        self.added.append(f'{{"ph":"X","ts":{start},"dur":{length},{",".join(members)}}}')

    def name_process(self, pid: RowId, name: str) -> None:
        self.added.append(_json({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}))

    def add_row(self, pid: RowId, tid: int, name: str, sort_index: int) -> None:
        for key, args in (("thread_name", {"name": name}), ("thread_sort_index", {"sort_index": sort_index})):
            self.added.append(_json({"ph": "M", "name": key, "pid": pid, "tid": tid, "args": args}))


def members_of(**fields: object) -> str:
    """A JSON object's text without its braces."""
    return _json(fields)[1:-1]


def _inserts(tid: int, old_pid: RowId, old_tid: RowId, layer: int | None) -> Inserts:
    origin = {"pid": old_pid, "tid": old_tid}
    return inserts_for(tid, _json(origin if layer is None else origin | {"layer": layer}), _json(origin))


def _json(value: object) -> str:
    text = _encode(value)
    if '\\\\"' not in text:
        return text
    return re.sub(r"\\.", lambda escape: LAST_BACKSLASH if escape[0] == "\\\\" else escape[0], text)
