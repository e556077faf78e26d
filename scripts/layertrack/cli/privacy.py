"""No output can be read by more people than its sources can."""

from __future__ import annotations

import argparse
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SOURCES = ("trace", "compare")
_TARGETS = ("output", "csv", "html", "markdown", "svg")


@contextmanager
def as_private_as_the_sources(options: argparse.Namespace) -> Iterator[None]:
    """Narrows the umask, which the processes of a folder's run inherit."""
    sources = [path for flag in _SOURCES if (path := getattr(options, flag, None))]
    targets = [path for flag in _TARGETS if (path := getattr(options, flag, None))]
    folders = [path if os.path.isdir(path) else path.parent for path in (*targets, options.trace)]
    groups = set(map(_group_of_new_files, folders))
    denied = 0
    for source in sources:
        for path in source.glob("*.json*") if os.path.isdir(source) else [source]:
            with suppress(OSError):  # reading it will say what is wrong
                denied |= _denied_by(path.stat(), groups)
    usual = os.umask(0o077)
    os.umask(usual | denied)
    try:
        yield
    finally:
        os.umask(usual)


def _denied_by(source: os.stat_result, groups: set[int | None]) -> int:
    """Another group's members are others to the source, and the source's group is among the others to the copy."""
    by_group, by_others = source.st_mode & stat.S_IRGRP, source.st_mode & stat.S_IROTH
    if groups != {source.st_gid}:
        by_group = by_others = by_group and by_others
    return (0 if by_group else stat.S_IRWXG) | (0 if by_others else stat.S_IRWXO)


def _group_of_new_files(folder: Path) -> int | None:
    with suppress(OSError):
        if (status := folder.stat()).st_mode & stat.S_ISGID:
            return status.st_gid
    return os.getegid() if hasattr(os, "getegid") else None
