"""A packed list of splices, and how to apply it to a stream."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import repeat

_BLOCK_SPLICES = 20_000


class Patch:
    """Each splice keeps some bytes, drops some and inserts some. Millions of them stay small."""

    def __init__(self, blocks: Iterable[str] = ()) -> None:
        self._blocks = list(blocks)
        self._open: list[tuple[int, int, bytes]] = []

    def add(self, keep: int, drop: int, insert: bytes) -> None:
        self._open.append((keep, drop, insert))
        if len(self._open) >= _BLOCK_SPLICES:
            self._pack()

    def blocks(self) -> list[str]:
        self._pack()
        return self._blocks

    def _pack(self) -> None:
        if self._open:
            keeps, drops, inserts = zip(*self._open, strict=True)
            texts = list(map(bytes.decode, inserts, repeat("latin-1")))
            columns = json.dumps([keeps, drops, texts], separators=(",", ":"))
            self._blocks.append(base64.b64encode(zlib.compress(columns.encode(), 1)).decode())
            self._open = []

    def _splices(self) -> Iterator[tuple[int, int, str]]:
        for block in self.blocks():
            yield from zip(*json.loads(zlib.decompress(base64.b64decode(block))), strict=True)

    def apply(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        splices = self._splices()
        pending = next(splices, None)
        at = 0  # the next byte to keep; beyond the chunk while a drop is under way
        for chunk in chunks:
            pieces: list[bytes] = []
            size = len(chunk)
            while pending:
                keep, drop, insert = pending
                if at + keep > size:
                    pending = keep - max(size - at, 0), drop, insert
                    break
                pieces += (chunk[at : at + keep], insert.encode("latin-1"))
                at += keep + drop
                pending = next(splices, None)
            pieces.append(chunk[at:])
            at = max(at - size, 0)
            yield b"".join(pieces)
