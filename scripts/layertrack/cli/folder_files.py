"""Which files in a folder may be the ranks' traces."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from layertrack.analysis.captures import rank_in_name
from layertrack.errors import LayerTrackError
from layertrack.trace.record import read_record
from layertrack.trace.sniff import is_own_report, opens_like_a_trace
from layertrack.trace.source import plain_chunks

_CANDIDATE = re.compile(r"(?i)^(?!\.).*\.(?:json|gz)$", re.DOTALL)
_PACKED = re.compile(r"(?i)^(?!\.)(.*?)\.(?:zip|7z|rar|tar|tgz|tar\.\w+|zstd?|bz2|xz|lz4)$", re.DOTALL)
# A look below the folder is only a hint, so it stays small even in a home folder.
_DEEPEST_SUBFOLDER = 3
_MOST_SUBFOLDERS = 200
_MOST_FILES_TRIED = 4  # the largest
_HEAD_CHUNKS = 4  # some tools put long metadata ahead of the events


def candidates(folder: Path) -> list[Path]:
    return _in_order(path for path in folder.iterdir() if _CANDIDATE.match(path.name) and path.is_file())


def packed(folder: Path) -> list[Path]:
    """Archives that may hold ranks, unless they have been unpacked beside themselves."""
    matches = filter(None, (_PACKED.match(path.name) for path in folder.iterdir() if path.is_file()))
    return _in_order(folder / match[0] for match in matches if not (match[1] and (folder / match[1]).is_file()))


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Rank 2 comes before rank 10."""
    return sorted(paths, key=lambda path: [p.zfill(24) if p.isdecimal() else p for p in re.split(r"(\d+)", str(path))])


def is_own_output(path: Path) -> bool:
    """People rename views and reports, and may give a trace such a name, so only the content tells."""
    if is_own_report(_head(path)):
        return True
    with suppress(LayerTrackError):
        read_record(path)
        return True
    return False


def counterpart(trace: Path, folder: Path) -> Path:
    """The same rank's trace in another run's folder."""
    paths, rank = candidates(folder), rank_in_name(trace.name)
    alike = [path for path in paths if path.name == trace.name]
    alike = alike or [path for path in paths if rank and rank_in_name(path.name) == rank and not is_own_output(path)]
    if len(alike) != 1:
        raise LayerTrackError(
            f"{folder} (--compare) holds {'several traces' if alike else 'no trace'} of this name or rank. "
            "Pass one file to --compare."
        )
    return alike[0]


def may_be_a_trace(path: Path) -> bool:
    return opens_like_a_trace(_head(path))


def subfolders_with_traces(folder: Path) -> list[Path]:
    found = []
    for place, inner, names in islice(os.walk(folder), _MOST_SUBFOLDERS):
        relative = Path(place).relative_to(folder)
        inner[:] = [name for name in inner if not name.startswith(".") and len(relative.parts) < _DEEPEST_SUBFOLDER]
        paths = [Path(place, name) for name in names if _CANDIDATE.match(name) and relative.parts]
        # A view has its report beside it, which spares reading it to its end.
        reported = {path.with_suffix("").with_suffix("") for path in paths}
        sizes = {path: path.stat().st_size for path in paths if path not in reported and os.path.isfile(path)}
        tried = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_FILES_TRIED]
        if any(map(may_be_a_trace, tried)):
            found.append(relative)
    return _in_order(found)


def _head(path: Path) -> bytes:
    with suppress(LayerTrackError, OSError), closing(plain_chunks(path)) as chunks:
        return b"".join(islice(chunks, _HEAD_CHUNKS))
    return b""
