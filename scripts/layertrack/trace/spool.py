"""A nameless temporary copy of a gzipped trace's bytes, which is faster to read again than the gzip is."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

from layertrack.trace.packing import PackedEarly
from layertrack.trace.source import CHUNK_BYTES, ShareDone

LARGEST_BYTES = 256 << 20  # the temporary folder may be small, or in memory


class Spool:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0
        self.is_whole = False
        self.packed_early: PackedEarly = {}

    def filled_from(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """If the copy is too large or cannot be written, it is given up and the source is read again instead."""
        keeping = True
        for chunk in chunks:
            keeping = keeping and self._keep(chunk)
            yield chunk
        self.is_whole = keeping and self._file is not None

    def _keep(self, chunk: bytes) -> bool:
        self._size += len(chunk)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._size <= LARGEST_BYTES and self._file.write(chunk) == len(chunk):
                return True
        except OSError:
            pass
        if self._file:
            self._file.close()
        return False

    def chunks(self, on_progress: ShareDone | None) -> Iterator[bytes]:
        assert self._file
        for offset in range(0, self._size, CHUNK_BYTES):
            if on_progress:
                on_progress(offset / self._size)
            self._file.seek(offset)
            yield self._file.read(CHUNK_BYTES)
