"""Argument types and a parser whose errors join the one error family."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from layertrack.cli import console
from layertrack.cli.job import Outcome
from layertrack.errors import LayerTrackError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LayerTrackError(f"{message}. See {self.prog} --help.")


def run_command(parser: Parser, command: Callable[[argparse.Namespace], Outcome], argv: Sequence[str] | None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)

    def run() -> int:
        options = parser.parse_args(arguments)
        outcome = command(options)
        if options.json:
            console.say_json(outcome.summary)
        else:
            console.say_lines(outcome.lines)
        return outcome.exit_code

    return console.run(run, as_json="--json" in arguments)


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\d{1,9}", text.strip()) or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {lowest}")
        return int(text)

    return whole_number


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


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
