"""Why a reading is no whole pass, and the words for it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Code(Enum):
    NO_START = auto()
    NO_END = auto()
    LAYER_BESIDE = auto()
    SKIPS_LAYERS = auto()
    LOST_LAUNCHES = auto()
    LOST_IN_REPLAY = auto()
    IDLE = auto()
    TWO_BATCHES = auto()
    MAY_BE_BACKWARD = auto()
    DRAFT_STEPS = auto()
    CUT_SHORT = auto()
    OTHER_DEPTH = auto()


_LONGER = "The capture seems to cut through such passes. Capture for longer, so that a whole one lies inside it."
RECORD_AGAIN = (
    "The profiler loses kernels when its buffers fill, and some versions lose those of graph replays: "
    "profile fewer steps, or upgrade PyTorch."
)
_WITH_SCOPES = "Capture with with_stack=True, or pass an eager run as --reference-trace."
# The cause, with {} for the fault's figure, and the next step.
_WORDS = {
    Code.NO_START: ("its start is not shown, so its first layer could be any layer", _LONGER),
    Code.NO_END: ("its end is not shown, so more layers may have followed", _LONGER),
    Code.LAYER_BESIDE: ("more of the layers' kernels lie right beside it, so it is only part of a pass", _WITH_SCOPES),
    Code.SKIPS_LAYERS: ("some of its layers close twice, so it may skip layers of another kind", _WITH_SCOPES),
    Code.LOST_LAUNCHES: ("the profiler lost the kernels of {:,} of its launches", RECORD_AGAIN),
    Code.LOST_IN_REPLAY: ("its graph replay stops inside a layer, so kernels were probably lost", RECORD_AGAIN),
    Code.IDLE: ("the GPU is idle for {:,} us inside it, so layers may have been lost", RECORD_AGAIN),
    Code.TWO_BATCHES: (
        "it opens and closes twice over, as two overlapped micro-batches do",
        "One row of guides cannot show two batches at once. Capture with batch overlap turned off.",
    ),
    Code.MAY_BE_BACKWARD: (
        "it may be a backward pass, and nothing shows which way it runs",
        "Capture CPU activity too.",
    ),
    Code.DRAFT_STEPS: ("each is another stack's layer plus a head, as a draft model's steps are", ""),
    Code.CUT_SHORT: ("it is cut short: other passes of the same kernels have {} layers", _LONGER),
    Code.OTHER_DEPTH: ("the depth is {}", ""),
}


@dataclass(frozen=True)
class Fault:
    code: Code
    figure: int = 0

    @property
    def cause(self) -> str:
        return _WORDS[self.code][0].format(self.figure)

    @property
    def advice(self) -> str:
        return _WORDS[self.code][1]
