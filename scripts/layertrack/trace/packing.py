"""Write one ordinary gzip member, whose blocks are compressed side by side."""

from __future__ import annotations

import os
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import takewhile
from threading import Event

from layertrack.trace.threads import helpers

Write = Callable[[bytes], object]
PackedEarly = dict[tuple[int, int, int], bytes]  # by a block's end, its size, and the checksum up to its end
GZIP_LEVEL = 2  # on traces as fast as level 1 and smaller; level 3 takes a tenth longer to save a fiftieth
_MOST_HELPERS = 4  # more would only wait for the main thread
_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # deflate; no name, no time
_LAST_BLOCK = b"\x03\x00"  # empty


@contextmanager
def gzipping(write: Write, early: PackedEarly | None = None) -> Iterator[Write]:
    """Each call is compressed alone, so pass large blocks."""
    helper_count = min(os.cpu_count() or 1, _MOST_HELPERS)
    packing: deque[Future[bytes]] = deque()
    checksum = size = 0

    def add(block: bytes) -> None:
        nonlocal checksum, size
        checksum, size = zlib.crc32(block, checksum), size + len(block)
        if early and (packed := early.get((size, len(block), checksum))):
            packing.append(pool.submit(bytes, packed))
        else:
            packing.append(pool.submit(_deflate, block))
        if len(packing) > 2 * helper_count:
            write(packing.popleft().result())

    write(_HEADER)
    with helpers(helper_count) as pool:
        yield add
    for packed in packing:
        write(packed.result())
    write(_LAST_BLOCK + struct.pack("<II", checksum, size % 2**32))


@contextmanager
def packing_early(blocks: Iterable[bytes], early: PackedEarly) -> Iterator[None]:
    """Meanwhile, a helper packs the blocks that the file will probably start with. A wrong guess is never used."""
    stop = Event()

    def pack() -> None:
        checksum = size = 0
        for block in takewhile(lambda _: not stop.is_set(), blocks):
            checksum, size = zlib.crc32(block, checksum), size + len(block)
            early[size, len(block), checksum] = _deflate(block)

    with helpers(1) as pool:
        try:
            pool.submit(pack)
            yield
        finally:
            stop.set()


def _deflate(block: bytes) -> bytes:
    """Ends on a whole byte and not as the last block, so that any other can follow."""
    packer = zlib.compressobj(GZIP_LEVEL, wbits=-zlib.MAX_WBITS)
    return packer.compress(block) + packer.flush(zlib.Z_SYNC_FLUSH)
