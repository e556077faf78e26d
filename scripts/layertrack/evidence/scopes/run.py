"""One pass through a stack, as the host recorded it."""

from __future__ import annotations

from dataclasses import dataclass

from layertrack.evidence.host import HostThread, launches_between
from layertrack.trace.index import Launch

START_NOT_SHOWN = "its start is not in the capture, so its first layer could be any layer"
END_NOT_SHOWN = "its end is not in the capture"
DEPTH_SETTLES = "the model's depth (--config) settles that"
UNSCOPED_LAYER = f"work beside its scopes looks like a layer that has no scope; {DEPTH_SETTLES}"
# The order of the kernels may yet show what these scopes do not.
OPEN_TO_CADENCE = (START_NOT_SHOWN, END_NOT_SHOWN, UNSCOPED_LAYER)


@dataclass
class Block:
    start_ns: int
    end_ns: int
    names: list[str]  # the first tells this layer from the others; all of them may recur in a recompute


@dataclass(eq=False)
class ScopedRun:
    host: HostThread
    stack: str
    blocks: list[Block]
    evidence: str
    fault: str | None = None
    recorded_first_layer: int | None = None
    has_embedding: bool = False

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
