"""What the user asks for, and what the evidence decides."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from layertrack.evidence.anchor import Claim
from layertrack.evidence.cadence import Candidate
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings
from layertrack.evidence.numbering import Numbering
from layertrack.trace.index import Gpu, TraceIndex


@dataclass
class Request:
    gpus: list[Gpu]
    depths: list[Depth] = field(default_factory=list)
    first_layer: int | None = None
    layer_scope: re.Pattern[str] | None = None
    reference: TraceIndex | None = None
    claim: Claim | None = None
    configured: Depth | None = None  # the config's own depth, which --num-layers does not replace
    beside_later_stage: bool = False
    in_folder: bool = False
    further_first_layers: tuple[int, ...] = ()  # of the other chunks on a GPU, after `first_layer`
    draft: Depth | None = None  # a speculative draft model's depth, which is not among `depths`

    @property
    def numbering(self) -> Numbering:
        first_layers = () if self.first_layer is None else (self.first_layer, *self.further_first_layers)
        return Numbering(first_layers, self.configured, self.beside_later_stage, self.in_folder)


@dataclass
class Decision(Findings):
    refusal: str | None = None
    candidates: list[Candidate] = field(default_factory=list)  # repeating runs that no known depth fits
    said_first: str | None = None  # what the reader must know before the labels, such as that they are a minor stack's
