"""What is known of one GPU's steps."""

from __future__ import annotations

from typing import NamedTuple

from layertrack.evidence.step_names import StepName

STAGES = ("other", "forward", "verify", "draft", "sampling", "backward", "optimizer")
OTHER, DRAFT = STAGES.index("other"), STAGES.index("draft")
TRAINING = "training"  # the phase of a step with a backward pass


class Step(NamedTuple):
    places: range  # in gpu.work
    start_ns: int
    end_ns: int | None  # the next step's start or, before another phase, its own last work's end; None if unknown
    why_unknown: str | None  # a clause: "the capture ends in it"
    is_lost: bool  # some of its records are missing
    phase: str
    name: StepName | None
    may_be_partial: bool = False  # it is lost, or the capture's edge may have taken some of its work


class Timeline(NamedTuple):
    steps: list[Step]
    stage_of: bytes  # by place in gpu.work: an index into STAGES
    notes: list[str]
