"""Files that appear together or not at all, and never over another file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from layertrack.errors import LayerTrackError
from layertrack.trace.packing import PackedEarly, Write, gzipping

_published: list[tuple[Path, os.stat_result]] = []


def require_free(paths: Iterable[Path]) -> None:
    seen = set()
    for path in paths:
        if os.path.lexists(path):
            raise _taken(path)
        if not path.parent.is_dir():
            raise LayerTrackError(f"the folder {path.parent} does not exist. Create it, or choose another path.")
        if (resolved := os.path.normcase(path.resolve())) in seen:
            raise LayerTrackError(f"two outputs would both be {path}. Give each its own name.")
        seen.add(resolved)


def _taken(path: Path) -> LayerTrackError:
    return LayerTrackError(f"{path} already exists, and is never overwritten. Choose another name (--output).")


class Publication:
    """Drafts are written under hidden names beside their targets."""

    def __init__(self) -> None:
        self.drafts: dict[Path, Path] = {}

    @contextmanager
    def writer(self, target: Path, *, gzipped: bool = False, early: PackedEarly | None = None) -> Iterator[Write]:
        draft = self.drafts[target] = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
        try:
            with draft.open("xb") as file, gzipping(file.write, early) if gzipped else nullcontext(file.write) as write:
                _apply_umask(draft)
                yield write
        except OSError as error:
            raise LayerTrackError(
                f"cannot write {target}: {error.strerror}. Free some space, or choose another folder with --output."
            ) from None

    def write_text(self, target: Path, text: str) -> None:
        with self.writer(target) as write:
            write(text.encode(errors="backslashreplace"))


@contextmanager
def taken_back_on_failure() -> Iterator[None]:
    """If the block fails or is interrupted, what this process published within it is removed again."""
    earlier = len(_published)
    try:
        yield
    except BaseException:
        for target, identity in _published[earlier:]:
            with suppress(OSError):
                if os.path.samestat(target.stat(), identity):  # not the file of a run that won the race
                    target.unlink()
        del _published[earlier:]
        raise


@contextmanager
def publishing() -> Iterator[Publication]:
    publication = Publication()
    try:
        with taken_back_on_failure():
            yield publication
            for target, draft in publication.drafts.items():
                _published.append((target, draft.stat()))
                _claim(draft, target)
    finally:
        for draft in publication.drafts.values():
            with suppress(OSError):
                draft.unlink()


def _apply_umask(draft: Path) -> None:
    """A folder's default access list overrides the umask, which keeps the output of a private source private."""
    os.umask(mask := os.umask(0o077))
    if (mode := draft.stat().st_mode) & mask & 0o044:
        with suppress(OSError):  # some file systems have no permissions
            draft.chmod(mode & 0o777 & ~mask)


def _claim(draft: Path, target: Path) -> None:
    try:
        try:
            os.link(draft, target)  # atomic, and fails if the name is taken
        except FileExistsError:
            raise
        except OSError:  # FAT and many network mounts have no hard links
            target.open("xb").close()
            try:
                os.replace(draft, target)
            except BaseException:
                target.unlink()
                raise
    except FileExistsError:
        raise _taken(target) from None
