"""Write a view: the source's own bytes, the edits, and a record that undoes them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from layertrack.errors import DamagedTrace, LayerTrackError
from layertrack.trace.edits import Edits, Move
from layertrack.trace.index import TraceIndex
from layertrack.trace.packing import Write
from layertrack.trace.patch import Patch
from layertrack.trace.places import Place, cuts_in
from layertrack.trace.record import Record, new_record
from layertrack.trace.source import ShareDone, first_bytes, hashed, plain_chunks
from layertrack.trace.threads import read_ahead


class SourceChanged(LayerTrackError):
    def __init__(self) -> None:
        super().__init__("the trace changed while it was being read. Let its writer finish, then retry.")


def mended_chunks(index: TraceIndex, on_progress: ShareDone | None = None) -> Iterator[bytes]:
    """The valid document that the index's offsets refer to. Raises after the last chunk if the source has changed."""
    plain = index.spool.chunks(on_progress) if index.spool.is_whole else _read_again(index, on_progress)
    chunks = index.layout.mend.apply(plain)
    if not index.layout.damage:
        yield from chunks
        return
    yield from first_bytes(chunks, index.layout.events_end)
    for _ in plain:  # up to the check at its end
        pass
    yield b"]}"


def _read_again(index: TraceIndex, on_progress: ShareDone | None) -> Iterator[bytes]:
    digest = hashlib.sha256()
    plain = plain_chunks(index.path, on_progress=on_progress)
    try:
        yield from hashed(first_bytes(plain, index.plain_size) if index.layout.damage else plain, digest)
    except DamagedTrace:
        raise SourceChanged from None
    if digest.hexdigest() != index.plain_sha256:
        raise SourceChanged


def unedited_start(index: TraceIndex) -> Iterator[bytes]:
    """The chunks before the first kernel, if they are at hand. Kineto writes host events first, and none moves."""
    if index.spool.is_whole and index.gpus:
        first_kernel = min((gpu.work[0].offset for gpu in index.gpus if gpu.work), default=0)
        yield from first_bytes(mended_chunks(index), first_kernel)


@dataclass
class Base:
    """The document that a view is built on, and the two places where it grows."""

    chunks: Iterator[bytes]
    events_end: int
    closing_brace: int
    size: int
    is_whole: bool


def base_of(index: TraceIndex, on_progress: ShareDone | None = None) -> Base:
    layout, chunks = index.layout, mended_chunks(index, on_progress)
    if layout.damage:
        return Base(chunks, layout.events_end, layout.events_end + 1, layout.events_end + 2, is_whole=False)
    return Base(chunks, layout.events_end, layout.closing_brace, layout.size, is_whole=True)


def write_view(index: TraceIndex, base: Base, edits: Edits, write: Write) -> Record:
    # A partial view cannot give back the source, so its self-check covers the part that was kept.
    kept_digest, undo = hashlib.sha256(), Patch()
    written = 0
    with read_ahead(base.chunks if base.is_whole else hashed(base.chunks, kept_digest)) as chunks:
        for piece in _edited(chunks, chain(edits.moves(), _growth(base, edits.added)), undo):
            write(piece)
            written += len(piece)
    sha256 = index.plain_sha256 if base.is_whole else kept_digest.hexdigest()
    patches = [undo, index.layout.unmend] if base.is_whole else [undo]
    record = new_record(sha256, patches, written, restorable=base.is_whole, taken_keys=index.layout.keys)
    write(record.text)
    return record


def _growth(base: Base, added: Iterable[bytes]) -> Iterator[Move]:
    """The added events go after the last one, and the record takes the place of the closing brace."""

    def replacing(offset: int, size: int, text: bytes) -> Move:
        return offset, Place(size, ((0, size, "all"),)), {"all": text}

    for block in added:
        yield replacing(base.events_end, 0, block)
    yield replacing(base.closing_brace, base.size - base.closing_brace, b"")


def _edited(chunks: Iterator[bytes], moves: Iterable[Move], undo: Patch) -> Iterator[bytes]:
    data, data_offset, at = b"", 0, 0  # `at` is the next byte of `data` to copy
    pieces: list[bytes] = []  # three for each cut: what is kept before it, what it inserts, and what it drops
    for offset, (size, cuts, _, _), inserts in moves:
        first = offset - data_offset
        while first + size > len(data):
            copy_to = min(first, len(data))
            yield _joined(pieces, data[at:copy_to], undo)
            if (chunk := next(chunks, None)) is None:
                raise SourceChanged
            data, data_offset, at, pieces = data[copy_to:] + chunk, data_offset + copy_to, 0, []
            first -= copy_to
        try:
            cuts = cuts or cuts_in(data[first : first + size])
        except (ValueError, IndexError, TypeError):  # these bytes were an event when they were indexed
            raise SourceChanged from None
        for start, end, insert in cuts:
            pieces += (data[at : first + start], inserts[insert], data[first + start : (at := first + end)])
        if not size:  # a block of added events, of which there may be many
            yield _joined(pieces, b"", undo)
            pieces = []
    yield _joined(pieces, data[at:], undo)
    yield from chunks


def _joined(pieces: list[bytes], rest: bytes, undo: Patch) -> bytes:
    undo.extend(map(len, pieces[::3]), map(len, pieces[1::3]), pieces[2::3], then_keep=len(rest))
    del pieces[2::3]
    return b"".join([*pieces, rest])
