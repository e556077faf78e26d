"""One pass through a stack, as the host recorded it."""

from __future__ import annotations

from dataclasses import dataclass

from layertrack.evidence.advice import Remedy
from layertrack.evidence.host import HostThread, launches_between
from layertrack.evidence.judge import Fault, Shown, judge
from layertrack.trace.index import Launch

TWICE = Fault("a layer's scope comes twice in a row, as when two micro-batches are interleaved", Remedy.ONE_BATCH)
SCOPES_MISSING = Fault(
    "some of its layers' scopes are missing",
    "If records were lost, capture again. If this rank runs several chunks of the model, "
    "label each by itself, with a --layer-scope that matches its layers and its --first-layer.",
)


@dataclass
class Block:
    start_ns: int
    end_ns: int
    names: list[str]  # the first tells this layer from the others; all of them may recur in a recompute
    has_unsure_end: bool = False  # the profiler lost the scope's own end


@dataclass(eq=False)
class ScopedRun:
    host: HostThread
    stack: str
    blocks: list[Block]
    evidence: str
    shown: Shown
    recorded_first_layer: int | None = None
    has_embedding: bool = False
    inner_blocks: tuple[int, str] | None = None  # how many smaller blocks these hold in all, and their class

    @property
    def fault(self) -> Fault | None:
        return judge(self.shown)

    @property
    def start_ns(self) -> int:
        return self.blocks[0].start_ns

    @property
    def end_ns(self) -> int:
        return self.blocks[-1].end_ns

    def identities(self) -> tuple[str, ...]:
        return tuple(block.names[0] for block in self.blocks)

    def launches_by_block(self) -> list[list[Launch]]:
        return [launches_between(self.host.thread, block.start_ns, block.end_ns) for block in self.blocks]
