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
from layertrack.trace.patch import Patch
from layertrack.trace.source import ShareDone, first_bytes, is_gzipped, plain_chunks

FORMAT = 1
KEY = "layer_track"
_TRAILER = re.compile(rb'"record_offset": (\d{1,18})}}\s*\Z')
_TRAILER_BYTES = 96
_CHANGED = "It was changed after it was written; use the source, or an untouched copy."


@dataclass
class Record:
    restorable: bool
    sha256: str
    patches: list[Patch]  # applied in order to the bytes before the record
    offset: int

    def encode(self, taken_keys: Collection[str]) -> bytes:
        """This closes the document. A view of a view keeps the earlier record under its own key."""
        names = (KEY if number == 1 else f"{KEY}_{number}" for number in count(1))
        key = next(name for name in names if name not in taken_keys)
        fields = {
            "format": FORMAT,
            "restorable": self.restorable,
            "sha256": self.sha256,
            "undo": [patch.blocks() for patch in self.patches],
            "record_offset": self.offset,
        }
        return f',\n"{key}": {json.dumps(fields)}}}\n'.encode()


def read_record(path: Path, offset: int | None = None) -> Record:
    try:
        if offset is None:
            if not (trailer := _TRAILER.search(_last_bytes(path))):
                raise LayerTrackError(
                    f"{path.name} does not end with a restore record. Pass an unchanged output of "
                    "add_layer_track.py or compact_gpu_tracks.py."
                )
            offset = int(trailer[1])
        (fields,) = json.loads(b"{" + _bytes_from(path, offset)[1:]).values()
        if fields["format"] != FORMAT:
            raise LayerTrackError(f"{path.name} was written by a newer release. Update the skill to restore it.")
        return Record(fields["restorable"], fields["sha256"], list(map(Patch, fields["undo"])), offset)
    except (ValueError, KeyError, TypeError, RecursionError, DamagedTrace):
        raise LayerTrackError(f"the restore record in {path.name} cannot be read. {_CHANGED}") from None


def undone_chunks(path: Path, record: Record, on_progress: ShareDone | None = None) -> Iterator[bytes]:
    """Undo every splice. Raises after the last chunk unless the result has the recorded hash."""
    digest = hashlib.sha256()
    with closing(plain_chunks(path, on_progress=on_progress)) as stored:
        chunks: Iterable[bytes] = first_bytes(stored, record.offset)
        for patch in record.patches:
            chunks = patch.apply(chunks)
        try:
            for chunk in chunks:
                digest.update(chunk)
                yield chunk
        except (ValueError, TypeError, AttributeError, zlib.error):
            raise LayerTrackError(f"the restore record in {path.name} is damaged. {_CHANGED}") from None
    if digest.hexdigest() != record.sha256:
        raise LayerTrackError(f"undoing the splices in {path.name} does not give the recorded hash. {_CHANGED}")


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
    pieces = []
    for chunk in plain_chunks(path):
        pieces.append(chunk[max(offset, 0) :])
        offset -= len(chunk)
    return b"".join(pieces)
