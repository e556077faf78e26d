"""The one error family. Every message gives the cause and the next step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class LayerTrackError(Exception):
    """Bad usage, unreadable input or a failed write."""

    exit_code = 2
    status = "error"

    def __init__(self, message: str | Sequence[str], details: dict[str, Any] | None = None) -> None:
        """`message` is one line, or a list of lines. A newline within a line came with a name, and stays text."""
        self.lines = [line.replace("\n", "\\n") for line in ([message] if isinstance(message, str) else message)]
        super().__init__("\n".join(self.lines))
        self.details = details or {}


class Refusal(LayerTrackError):
    """The evidence is missing, or contradicts the request."""

    exit_code = 3
    status = "refused"


class DamagedTrace(LayerTrackError):
    """The file stops making sense at some place; what came before may be salvaged."""


class NotAWorkerTrace(LayerTrackError):
    """Some other kind of file. A folder run passes over these."""


class OtherTraceFormat(NotAWorkerTrace):
    """Not the Torch Profiler's JSON, but perhaps a trace that Perfetto reads, so the viewer hands it over."""
