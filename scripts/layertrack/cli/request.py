"""The evidence flags, as a request about one trace."""

from __future__ import annotations

import argparse

from layertrack.cli.job import chosen_gpus
from layertrack.evidence.anchor import Claim
from layertrack.evidence.config.stacks import anchor_depth, draft_depth, main_depth, stated_depths
from layertrack.evidence.depth import Depth
from layertrack.evidence.request import Request
from layertrack.trace.index import TraceIndex


def depths_of(options: argparse.Namespace) -> list[Depth]:
    """A config that cannot be used is an error before the trace is read, the draft's too."""
    depths = stated_depths(options.num_layers, options.config)
    draft_depth(options.draft_layers, options.draft_config, None)
    return [anchor_depth(depths), *depths] if options.anchor_regex else depths


def request_for(
    index: TraceIndex, options: argparse.Namespace, depths: list[Depth], reference: TraceIndex | None
) -> Request:
    gpus = chosen_gpus(index, options.pid, options.device)
    request = Request(gpus, depths, options.first_layer, options.layer_scope, reference, _claim(options))
    request.configured = main_depth(stated_depths(None, options.config))
    request.draft = draft_depth(options.draft_layers, options.draft_config, options.config)
    request.further_first_layers = options.further_first_layers
    return request


def _claim(options: argparse.Namespace) -> Claim | None:
    if options.anchor_regex is None:
        return None
    return Claim(
        options.anchor_regex,
        options.anchor_offset,
        options.phase,
        options.evidence,
        options.anchor_stride or 1,
        options.extra_anchors_per_pass or 0,
        options.passes or 1,
        options.end_anchor_regex,
        bool(options.trust_anchor),
    )
