"""The last key of every output: what undoes it, and the hash of the result."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from layertrack.errors import DamagedTrace, LayerTrackError
from layertrack.trace.packing import Write
from layertrack.trace.patch import Patch
from layertrack.trace.source import ShareDone, is_gzipped, plain_chunks
from layertrack.trace.threads import read_ahead

FORMAT = 1
KEY = "layer_track"
_TRAILER = re.compile(rb'"record_offset": (\d{1,18})}}\s*\Z')
_TRAILER_BYTES = 96
_CHANGED = "It was changed after it was written; use the source, or an untouched copy."


@dataclass(frozen=True)
class Record:
    restorable: bool
    sha256: str
    patches: list[Patch]  # applied in order to the bytes before the record
    offset: int
    text: bytes  # all that the view holds from there on


def new_record(
    sha256: str, patches: list[Patch], offset: int, *, restorable: bool, taken_keys: Collection[str]
) -> Record:
    """Its text closes the document. A view of a view keeps the earlier record under its own key."""
    names = (KEY if number == 1 else f"{KEY}_{number}" for number in count(1))
    key = next(name for name in names if name not in taken_keys)
    fields = {
        "format": FORMAT,
        "restorable": restorable,
        "sha256": sha256,
        "undo": [patch.blocks() for patch in patches],
        "record_offset": offset,
    }
    # Read back from the text, so that the self-check uses just what --restore would.
    return _parsed(f',\n"{key}": {json.dumps(fields)}}}\n'.encode(), "the view")


def read_record(path: Path) -> Record:
    try:
        if not (trailer := _TRAILER.search(_last_bytes(path))):
            raise LayerTrackError(
                f"{path.name} does not end with a restore record. Pass an unchanged output of "
                "add_layer_track.py or compact_gpu_tracks.py."
            )
        return _parsed(_bytes_from(path, int(trailer[1])), path.name)
    except (ValueError, KeyError, TypeError, RecursionError, DamagedTrace):
        raise LayerTrackError(f"the restore record in {path.name} cannot be read. {_CHANGED}") from None


def _parsed(text: bytes, view_name: str) -> Record:
    (fields,) = json.loads(b"{" + text[1:]).values()
    if fields["format"] != FORMAT:
        raise LayerTrackError(f"{view_name} was written by a newer release. Update the skill to restore it.")
    patches = list(map(Patch, fields["undo"]))
    return Record(fields["restorable"], fields["sha256"], patches, fields["record_offset"], text)


def undo(path: Path, record: Record, write: Write | None = None, on_progress: ShareDone | None = None) -> None:
    """Undo every splice. Raises at the end unless the view ends with this record and the result has its hash."""
    digest = hashlib.sha256()
    ending: list[bytes] = []
    with closing(plain_chunks(path, on_progress=on_progress)) as stored, read_ahead(stored) as whole:
        chunks = _before(whole, record.offset, ending)
        for patch in record.patches:
            chunks = patch.apply(chunks)
        try:
            for chunk in chunks:
                digest.update(chunk)
                if write:
                    write(chunk)
        except (ValueError, TypeError, AttributeError, zlib.error):
            raise LayerTrackError(f"the restore record in {path.name} is damaged. {_CHANGED}") from None
    if digest.hexdigest() != record.sha256 or b"".join(ending) != record.text:
        raise LayerTrackError(f"undoing the changes in {path.name} does not give the recorded hash. {_CHANGED}")


def _before(chunks: Iterable[bytes], offset: int, rest: list[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if offset < len(chunk):
            rest.append(chunk[offset:])
        yield chunk[:offset]
        offset = max(offset - len(chunk), 0)


def _last_bytes(path: Path) -> bytes:
    if not is_gzipped(path):
        return _bytes_from(path, max(path.stat().st_size - _TRAILER_BYTES, 0))
    last = b""
    for chunk in plain_chunks(path):
        last = (last + chunk[-_TRAILER_BYTES:])[-_TRAILER_BYTES:]
    return last


def _bytes_from(path: Path, offset: int) -> bytes:
    if not is_gzipped(path):
        with path.open("rb") as file:
            file.seek(min(offset, path.stat().st_size))
            return file.read()
    rest: list[bytes] = []
    for _ in _before(plain_chunks(path), offset, rest):
        pass
    return b"".join(rest)
