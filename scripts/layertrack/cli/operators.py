"""Operators and rates, with what the flags say about the model and the GPU."""

from __future__ import annotations

import argparse

from layertrack.analysis.rates import Given, rates_of
from layertrack.evidence.config.stacks import main_depth, stated_depths
from layertrack.report.blocks import Topic
from layertrack.report.operators import topics_of
from layertrack.report.result import Result


def operator_topics(result: Result, options: argparse.Namespace) -> list[Topic]:
    depths = stated_depths(None, options.config)
    shows_tables = bool(options.breakdown or options.html or options.markdown or options.svg)
    given = Given(
        depths if main_depth(depths) else (),
        options.first_layer is not None or options.num_layers is not None,
        options.tensor_parallel,
        options.peak_tflops,
        options.peak_tb_per_s,
        reads_shapes=shows_tables,
    )
    rates = rates_of(result.figures, result.trace, given)
    return list(topics_of(result.figures, rates, suggests_breakdown=not shows_tables))
