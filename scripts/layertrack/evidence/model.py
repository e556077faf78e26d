"""What every method returns: proven passes, and the reasons for those it left out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from layertrack.evidence.advice import Remedy
from layertrack.trace.index import GpuEvent, Launch, Row, RowId

EXACT_METHODS = ("scopes", "reference")
UNKNOWN_PHASE = "unknown"


class AnchorMatch(NamedTuple):
    number: int  # among all the regex's matches, from 0
    kernel: GpuEvent


class HostSpan(NamedTuple):
    thread: Row
    start_ns: int
    end_ns: int


@dataclass(slots=True, eq=False)
class Layer:
    layer_id: int
    start_ns: int
    end_ns: int
    work: list[GpuEvent]
    doubt: str | None = None  # why its kernels may be missing or another layer's; its number is sure
    kind_name: str | None = None  # what the config calls it: "full attention, MoE"
    anchor: AnchorMatch | None = None
    reference_launches: dict[GpuEvent, Launch] | None = None  # each aligned kernel's launch in the reference
    scope: HostSpan | None = None  # where the host ran it, if a scope shows that

    def question(self, doubt: str) -> None:
        """The first doubt stands."""
        self.doubt = self.doubt or doubt

    @classmethod
    def around(cls, layer_id: int, work: list[GpuEvent]) -> Layer:
        return cls(layer_id, min(event.start_ns for event in work), max(event.end_ns for event in work), work)


@dataclass(eq=False)
class Pass:
    pid: RowId
    stack: str
    method: str
    layers: list[Layer]  # in the order in which they ran
    depth: int
    evidence: str
    phase: str = UNKNOWN_PHASE
    direction: str = "forward"
    verification: str = "verified"
    landmarks: list[str] = field(default_factory=list)
    uncertain_kernels: int = 0  # at each boundary
    recorded_first_layer: int | None = None  # where the trace itself numbers the layers
    has_embedding: bool = False
    host_thread: Row | None = None  # set when the guides are in host time
    forward: Pass | None = None  # for a backward or recompute pass
    index: int = 0

    @property
    def start_ns(self) -> int:
        return min(layer.start_ns for layer in self.layers)

    @property
    def end_ns(self) -> int:
        return max(layer.end_ns for layer in self.layers)

    def work(self) -> list[GpuEvent]:
        return [event for layer in self.layers for event in layer.work]


@dataclass
class LeftOut:
    pid: RowId
    stack: str
    start_ns: int
    reason: str
    remedy: Remedy | str = ""
    end_ns: int | None = None
    direction: str = "forward"
    advice: str = ""  # the remedy as a sentence, once all passes are decided


@dataclass
class Findings:
    passes: list[Pass] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def extend(self, other: Findings) -> None:
        self.passes += other.passes
        self.left_out += other.left_out
        self.notes += other.notes

    def leave_out(self, found: Pass, reason: str, remedy: Remedy | str = "") -> None:
        entry = LeftOut(found.pid, found.stack, found.start_ns, reason, remedy, found.end_ns, found.direction)
        self.left_out.append(entry)


def work_of(passes: Iterable[Pass]) -> set[GpuEvent]:
    return {event for found in passes for layer in found.layers for event in layer.work}
