"""Argument types and a parser whose errors join the one error family."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from layertrack.cli import console
from layertrack.cli.job import Outcome
from layertrack.cli.privacy import as_private_as_the_sources
from layertrack.errors import LayerTrackError
from layertrack.trace.publish import taken_back_on_failure

_DECIMAL = re.compile(r"\d{1,9}(?:\.\d*)?|\.\d+")


class _Folder(NamedTuple):
    path: Path


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LayerTrackError(f"{message}. See {self.prog} --help.")


def run_command(parser: Parser, command: Callable[[argparse.Namespace], Outcome], argv: Sequence[str] | None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)

    def run() -> int:
        options = parser.parse_args(arguments)
        with _output_folder(options), as_private_as_the_sources(options), taken_back_on_failure():
            outcome = command(options)
            if options.json:
                console.say_json(outcome.summary)
            else:
                console.say_lines(outcome.lines)
            console.ignore_signals()  # all is done, and the exit code must say so
        return outcome.exit_code

    return console.run(run, as_json="--json" in arguments)


@contextmanager
def _output_folder(options: argparse.Namespace) -> Iterator[None]:
    """Make the folder that `--output views/` names."""
    output = getattr(options, "output", None)
    if not isinstance(output, _Folder):
        yield
    elif getattr(options, "check", False) and not os.path.lexists(output.path):
        options.output = None
        yield
    else:
        options.output = output.path
        with made_folder(output.path):
            yield


@contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """What this makes is removed again if nothing is written to it."""
    created = [own for own in (folder, *folder.parents) if not own.exists()]
    nearest = created[-1].parent if created else folder
    if not nearest.is_dir():
        raise LayerTrackError(f"{nearest} is a file, where --output needs a folder. Choose another name.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for own in created:
            with suppress(OSError):
                own.rmdir()


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\d{1,9}", text.strip()) or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {lowest}")
        return int(text)

    return whole_number


def above_zero(text: str) -> float:
    if not _DECIMAL.fullmatch(text.strip()) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero, such as 989 or 3.35")
    return float(text)


def percent(text: str) -> float:
    if not _DECIMAL.fullmatch(number := text.strip().removesuffix("%").strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of zero or more, such as 5 or 2.5")
    return float(number)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    expanded = Path(os.path.expanduser(text))
    first = expanded.parts[0] if text.startswith("~") and "/" in text else "."
    if first.startswith("~") and not os.path.exists(first):
        raise argparse.ArgumentTypeError(f"{first!r} is no user's home folder; write the path out")
    return expanded


def file_path(text: str) -> Path:
    """A file to write."""
    if _ends_as_a_folder(text) or os.path.isdir(path(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; add a name for the file")
    return path(text)


def output_path(text: str) -> Path | _Folder:
    """A Path would forget the final slash."""
    return _Folder(path(text)) if _ends_as_a_folder(text) else path(text)


def _ends_as_a_folder(text: str) -> bool:
    return bool(text) and os.path.basename(text) in ("", ".", "..")


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def pass_range(text: str) -> range:
    match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a pass index or a range such as 2-4")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
