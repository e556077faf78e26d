"""What reaches the terminal: text, JSON, progress and exit codes."""

from __future__ import annotations

import io
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from layertrack.errors import LayerTrackError

INTERRUPTED = 130
_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
# Line breaks, escape sequences and direction overrides would let a name from a trace forge a line or redraw the screen.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Every line for the terminal goes through this."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    _print(harmless(text))


def say_lines(lines: Iterable[str]) -> None:
    _print("\n".join(map(harmless, lines)))


def complain(lines: Iterable[str]) -> None:
    print("\n".join(map(harmless, lines)), file=sys.stderr)


def say_json(value: dict[str, Any]) -> None:
    """A program would take cut JSON for the result, so a failure to write it is the run's failure."""
    if cause := _failure_to_print(json.dumps(value)):
        raise LayerTrackError(f"cannot write the JSON to stdout: {cause}. Free some space, or send it elsewhere.")


def _print(text: str) -> None:
    """A summary that cannot be shown does not change the outcome, or the exit code that tells it."""
    if cause := _failure_to_print(text):
        print(f"Warning: cannot print the summary: {cause}.", file=sys.stderr)


def _failure_to_print(text: str) -> str | None:
    try:
        print(text, flush=True)
    except OSError as error:
        # Without this Python complains again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return None if isinstance(error, BrokenPipeError) else error.strerror  # the reader (`head`, say) has gone
    return None


class Progress:
    """One line on a terminal's stderr, once a run has taken more than a second."""

    def __init__(self) -> None:
        self._enabled = sys.stderr.isatty()
        self._due = time.monotonic() + 1
        self._width = 0

    def show(self, activity: str, share: float) -> None:
        if self._enabled and time.monotonic() >= self._due:
            self._due = time.monotonic() + 0.2
            self._draw(f"{activity} {min(share, 1):.0%}")

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"\r{line:{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = len(line)


def run(command: Callable[[], int], *, as_json: bool = False) -> int:
    """Run a script's command and turn each way of failing into a message and an exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    stop_cleanly_on_signals()
    try:
        return command()
    except KeyboardInterrupt:
        print("Interrupted. No unfinished file was kept.", file=sys.stderr)
        return INTERRUPTED
    except Exception as cause:
        error = as_error(cause)
        complain([f"{error.status.capitalize()}: {error.lines[0]}", *error.lines[1:]])
        if as_json:
            _print(json.dumps({**error.details, "status": error.status, "message": str(error)}))
        return error.exit_code


def stop_cleanly_on_signals() -> None:
    for number in _STOPS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def ignore_signals() -> None:
    for number in (signal.SIGINT, *_STOPS):
        signal.signal(number, signal.SIG_IGN)


def as_error(cause: Exception) -> LayerTrackError:
    if isinstance(cause, LayerTrackError):
        return cause
    if isinstance(cause, MemoryError):
        return LayerTrackError("out of memory. Free some, or capture fewer steps.")
    if isinstance(cause, OSError):
        return LayerTrackError(f"{cause}. Check the path, its permissions and the free space.")
    if os.environ.get("LAYERTRACK_DEBUG"):
        raise cause
    return LayerTrackError(
        f"internal fault ({cause!r}). Please report it, with the output of a run with LAYERTRACK_DEBUG=1."
    )
