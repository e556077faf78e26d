"""From the labels to the figures."""

from __future__ import annotations

import argparse

from layertrack.analysis.figures import Figures, analyse
from layertrack.errors import LayerTrackError
from layertrack.evidence.request import Decision, Request
from layertrack.trace.index import TraceIndex
from layertrack.view.guides import guide_rows


def measure(
    index: TraceIndex, request: Request, decision: Decision, options: argparse.Namespace, *, is_base: bool = False
) -> Figures:
    """A refusal still has steps. --keep-passes is not about the base of a comparison."""
    passes = [] if decision.refusal else decision.passes
    kept = options.keep_passes if passes and not is_base else None
    if kept and kept[-1] > (last := max(found.index for found in passes)):
        raise LayerTrackError(
            f"--keep-passes goes beyond the labelled passes, which are 0 to {last}. Choose from those."
        )
    return analyse(
        index,
        guide_rows(passes),
        decision.left_out,
        request.reference,
        options.communication_regex,
        gpus=request.gpus,
        kept=kept,
        reads_frames=bool(options.breakdown or options.markdown or options.html),
    )
