"""What a view changes: events that move to another row, and events that are added."""

from __future__ import annotations

import json
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from operator import itemgetter
from typing import Any

from layertrack.trace.index import RowId
from layertrack.trace.mend import LAST_BACKSLASH
from layertrack.trace.places import Inserts, Place, inserts_for
from layertrack.trace.times import microsecond_text

Move = tuple[int, Place, Inserts]  # starts with the event's offset
_REGION_BYTES = 1 << 20
_ADDED_IN_A_BLOCK = 4000  # about a megabyte
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Moves:
    """Comes out in the file's order. Held in columns and sorted a region at a time, so millions stay small."""

    def __init__(self) -> None:
        self._regions: defaultdict[int, tuple[array[int], list[Place], list[Inserts]]]
        self._regions = defaultdict(lambda: (array("q"), [], []))

    def add(self, offset: int, place: Place, inserts: Inserts) -> None:
        offsets, places, all_inserts = self._regions[offset // _REGION_BYTES]
        offsets.append(offset)
        places.append(place)
        all_inserts.append(inserts)

    def __iter__(self) -> Iterator[Move]:
        for region in sorted(self._regions):
            yield from sorted(zip(*self._regions[region], strict=True), key=itemgetter(0))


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
        self.moves = Moves()
        self.added = AddedEvents()
        self._inserts = cache(_inserts)

    def move(
        self, offset: int, place: Place, tid: int, old_pid: RowId, old_tid: RowId, layer: int | None = None
    ) -> None:
        self.moves.add(offset, place, self._inserts(tid, old_pid, old_tid, layer))

    def add_slice(self, start_ns: int, end_ns: int, **fields: Any) -> None:
        times = f'"ts":{microsecond_text(start_ns)},"dur":{microsecond_text(end_ns - start_ns)}'
        self.added.append(f'{{"ph":"X",{times},{_json(fields)[1:]}')

    def name_process(self, pid: RowId, name: str) -> None:
        self.added.append(_json({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}))

    def add_row(self, pid: RowId, tid: int, name: str, sort_index: int) -> None:
        for key, args in (("thread_name", {"name": name}), ("thread_sort_index", {"sort_index": sort_index})):
            self.added.append(_json({"ph": "M", "name": key, "pid": pid, "tid": tid, "args": args}))


def _inserts(tid: int, old_pid: RowId, old_tid: RowId, layer: int | None) -> Inserts:
    origin = {"pid": old_pid, "tid": old_tid}
    return inserts_for(tid, _json(origin if layer is None else origin | {"layer": layer}), _json(origin))


def _json(value: object) -> str:
    text = _encode(value)
    if '\\\\"' not in text:
        return text
    return re.sub(r"\\.", lambda escape: LAST_BACKSLASH if escape[0] == "\\\\" else escape[0], text)
