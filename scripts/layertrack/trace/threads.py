"""Work beside the main thread. zlib, hashlib and files release the interpreter's lock on large blocks."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

# A helper needs the lock for a moment between calls. By default it would wait 5 ms each time, longer than it works.
_SWITCH_SECONDS = 0.0001
_CHUNKS_AHEAD = 3


@contextmanager
def helpers(count: int) -> Iterator[ThreadPoolExecutor]:
    """No helper outlives the block, however it ends."""
    usual_seconds = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with ThreadPoolExecutor(count) as pool:
            yield pool
    finally:
        sys.setswitchinterval(usual_seconds)


@contextmanager
def read_ahead(chunks: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """The same chunks, and then the same error if there is one, made a little early by a helper."""

    def in_order(pool: ThreadPoolExecutor) -> Iterator[bytes]:
        coming = deque(pool.submit(next, chunks, None) for _ in range(_CHUNKS_AHEAD))
        while (chunk := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, chunks, None))
            yield chunk

    with helpers(1) as pool:
        yield in_order(pool)
