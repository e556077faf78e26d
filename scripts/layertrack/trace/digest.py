"""The hash by which a report names a file."""

from __future__ import annotations

import hashlib
from pathlib import Path


def stored_sha256(path: Path) -> str:
    """Of the bytes as they are stored, which is what `sha256sum` prints."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
