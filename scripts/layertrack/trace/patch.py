"""A packed list of splices, and how to apply it to a stream."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, repeat

_BLOCK_SPLICES = 20_000


class Patch:
    """Each splice keeps some bytes, drops some and inserts some. Millions of them stay small."""

    def __init__(self, blocks: Iterable[str] = ()) -> None:
        self._blocks = list(blocks)
        self._keeps: list[int] = []  # these three hold the splices that are in no block yet
        self._drops: list[int] = []
        self._inserts: list[bytes] = []
        self._kept_since = 0

    def add(self, keep: int, drop: int, insert: bytes) -> None:
        self.extend([keep], [drop], [insert])

    def extend(self, keeps: Iterable[int], drops: Iterable[int], inserts: Iterable[bytes], then_keep: int = 0) -> None:
        first = len(self._keeps)
        self._keeps += keeps
        self._drops += drops
        self._inserts += inserts
        if first < len(self._keeps):
            self._keeps[first] += self._kept_since
            self._kept_since = 0
        self._kept_since += then_keep
        while len(self._keeps) >= _BLOCK_SPLICES:
            self._pack()

    def blocks(self) -> list[str]:
        if self._keeps:
            self._pack()
        return self._blocks

    def _pack(self) -> None:
        block = slice(_BLOCK_SPLICES)
        texts = list(map(bytes.decode, self._inserts[block], repeat("latin-1")))
        columns = json.dumps([self._keeps[block], self._drops[block], texts], separators=(",", ":"))
        self._blocks.append(base64.b64encode(zlib.compress(columns.encode(), 1)).decode())
        del self._keeps[block], self._drops[block], self._inserts[block]

    def apply(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        chunks = iter(chunks)
        chunk, size = b"", 0
        at = 0  # the next byte to keep; beyond the chunk while a drop is under way
        pieces: list[bytes] = []
        for keep, drop, insert in chain.from_iterable(map(_unpacked, self.blocks())):
            end = at + keep
            while end > size:
                yield b"".join([*pieces, chunk[at:]])
                if (following := next(chunks, None)) is None:
                    return
                at, end = max(at - size, 0), end - size
                chunk, size, pieces = following, len(following), []
            pieces += (chunk[at:end], insert)
            at = end + drop
        yield b"".join([*pieces, chunk[at:]])
        for chunk in chunks:
            at, size = max(at - size, 0), len(chunk)
            yield chunk[at:]


def _unpacked(block: str) -> Iterator[tuple[int, int, bytes]]:
    keeps, drops, texts = json.loads(zlib.decompress(base64.b64decode(block)))
    return zip(keeps, drops, map(str.encode, texts, repeat("latin-1")), strict=True)
