"""One pass through a stack, as the host recorded it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from layertrack.evidence.host import HostThread, launches_between
from layertrack.trace.index import Launch


class Fault(NamedTuple):
    """Why a run is left out."""

    reason: str
    advice: str
    is_final: bool = True  # otherwise the order of the kernels may yet show what the scopes do not


WHOLE_STEPS = "Capture at least two full steps in one window, so that one pass is whole."
GIVE_THE_DEPTH = "Pass the model's config.json with --config, or its depth with --num-layers."
ONE_BATCH = "Capture with micro-batch overlap turned off."
DEPTH_SETTLES = "the model's depth (--config) settles that"
START_NOT_SHOWN = Fault("its start is not in the capture, so its first layer could be any layer", WHOLE_STEPS, False)
END_NOT_SHOWN = Fault("its end is not in the capture", WHOLE_STEPS, False)
UNSCOPED_LAYER = Fault(
    f"work beside its scopes looks like a layer that has no scope; {DEPTH_SETTLES}", GIVE_THE_DEPTH, False
)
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
    fault: Fault | None = None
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
