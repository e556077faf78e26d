"""A file's uncompressed bytes, as a stream of chunks."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Protocol

from layertrack.errors import DamagedTrace, LayerTrackError

CHUNK_BYTES = 1 << 20  # large enough for a helper thread to pay
_PACKED_BYTES = 1 << 17  # zlib copies the input that a call leaves over
GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FORMAT = 31  # zlib's wbits for a gzip wrapper
ShareDone = Callable[[float], None]


class WrongChecksum(DamagedTrace):
    """Some bytes are wrong and nothing shows which, so no event can be trusted."""


class Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP_MAGIC


def plain_chunks(
    path: Path, *, file_digest: Digest | None = None, on_progress: ShareDone | None = None
) -> Generator[bytes, None, None]:
    """The content decides whether to gunzip, not the name."""
    with closing(_stored_chunks(path, on_progress)) as from_file:  # Windows cannot remove a file that is still open
        stored = hashed(from_file, file_digest) if file_digest else from_file
        first = next(stored, b"")
        chunks = chain([first], stored)
        yield from _gunzip(chunks) if first.startswith(GZIP_MAGIC) else chunks


def hashed(chunks: Iterable[bytes], digest: Digest) -> Iterator[bytes]:
    for chunk in chunks:
        digest.update(chunk)
        yield chunk


def first_bytes(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[:count]
        count -= len(chunk)
        if count <= 0:
            return


def _stored_chunks(path: Path, on_progress: ShareDone | None) -> Generator[bytes, None, None]:
    try:
        size = path.stat().st_size or 1
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                if on_progress:
                    on_progress(file.tell() / size)
                yield chunk
    except OSError as error:
        raise LayerTrackError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _corrupt_gzip(error: zlib.error, place: int) -> DamagedTrace:
    cause = str(error).rpartition(": ")[2]
    if cause == "incorrect data check":
        return WrongChecksum(f"the gzip data is corrupt somewhere before byte {place:,}: its checksum does not match")
    return DamagedTrace(
        f"the gzip data is corrupt at or before byte {place:,} ({cause}), as when two ranks write to one path"
    )


def _gunzip(stored: Iterable[bytes]) -> Iterator[bytes]:
    member, read = zlib.decompressobj(_GZIP_FORMAT), 0
    for data in (chunk[at : at + _PACKED_BYTES] for chunk in stored for at in range(0, len(chunk), _PACKED_BYTES)):
        read += len(data)
        while True:
            if member.eof:
                if not (data := data.lstrip(b"\0")):  # gzip allows padding after a member
                    break
                member = zlib.decompressobj(_GZIP_FORMAT)
            before = member.copy()
            try:
                plain = member.decompress(data, CHUNK_BYTES)
            except zlib.error as error:
                # The failed call's output is lost; step up to the fault, for --salvage and to name the place.
                sound: list[bytes] = []
                with suppress(zlib.error):
                    for at in range(len(data)):
                        sound.append(before.decompress(data[at : at + 1]))
                yield b"".join(sound)
                raise _corrupt_gzip(error, read - len(data) + len(sound)) from None
            yield plain
            data = member.unused_data if member.eof else member.unconsumed_tail
            if not data and len(plain) < CHUNK_BYTES:
                break
    if not member.eof:
        raise DamagedTrace(f"the gzip data is truncated: it stops at byte {read:,}, before its end marker")
