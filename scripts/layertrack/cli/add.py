"""The flags of add_layer_track.py."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from layertrack.cli.flags import (
    Parser,
    above_zero,
    at_least,
    file_path,
    output_path,
    pass_range,
    path,
    percent,
    regex,
    run_command,
)
from layertrack.cli.job import Outcome
from layertrack.cli.label import label_trace
from layertrack.errors import LayerTrackError

_ANCHOR_REQUIRED = ("anchor_offset", "phase", "evidence")
_ANCHOR_ONLY = (
    "anchor_offset",
    "anchor_stride",
    "extra_anchors_per_pass",
    "end_anchor_regex",
    "passes",
    "trust_anchor",
)


class _FirstLayers(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, options: argparse.Namespace, text: object, flag: str | None = None
    ) -> None:
        try:
            options.first_layer, *further = map(at_least(0), str(text).split(","))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        options.further_first_layers = tuple(further)


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, options: argparse.Namespace, base: object, flag: str | None = None
    ) -> None:
        if getattr(options, self.dest) is not None:
            raise argparse.ArgumentError(self, "there is one base; to compare several runs, give --trace their folder")
        setattr(options, self.dest, base)


def build_parser() -> Parser:
    parser = Parser(
        prog="add_layer_track.py",
        description="Write a copy of a Torch Profiler trace with verified layer guides (L0, L1, ...) for Perfetto.",
        epilog="Exit codes: 0 done; 2 bad usage, unreadable input or a failed write; "
        "3 refused: the evidence is missing, or more lanes are needed; 4 --fail-above failed.",
    )
    add = parser.add_argument
    add("--trace", required=True, type=path, metavar="FILE|FOLDER", help=".json or .json.gz, or a folder of ranks")
    add("--output", type=output_path, metavar="PATH", help="default: NAME.layers.trace.json[.gz] beside the source")
    add("--check", action="store_true", help="say what the trace holds and what would be labelled; write nothing")
    add("--json", action="store_true", help="print the summary as one JSON object")
    add("--pid", help="only the GPU with this pid")
    add("--device", metavar="N", help="only the GPU with this device index")

    add = parser.add_argument_group("evidence").add_argument
    add("--config", type=path, metavar="FILE|FOLDER|ORG/NAME", help="the model's config.json, or its cached name")
    add("--num-layers", type=at_least(1), metavar="N", help="the depth; for a pipeline stage, the stage's own")
    add(
        "--first-layer", action=_FirstLayers, metavar="N[,N...]", help="a pipeline stage's first layer, or each chunk's"
    )
    parser.set_defaults(further_first_layers=())
    add("--draft-config", type=path, metavar="FILE|FOLDER|ORG/NAME", help="a speculative draft model's config")
    add("--draft-layers", type=at_least(1), metavar="N", help="the draft model's depth")
    add("--layer-scope", type=regex, metavar="REGEX", help="which scopes are the layers")
    add("--reference-trace", type=path, metavar="FILE", help="a graph capture or eager run that has scopes")

    add = parser.add_argument_group("anchor method").add_argument
    add("--anchor-regex", type=regex, metavar="REGEX", help="a kernel that marks each layer")
    add("--anchor-offset", type=at_least(0), metavar="N", help="the match at which the first pass starts (required)")
    add("--anchor-stride", type=at_least(1), metavar="K", help="matches in each layer (default 1)")
    add("--extra-anchors-per-pass", type=at_least(0), metavar="E", help="matches after each pass (default 0)")
    add("--end-anchor-regex", type=regex, metavar="REGEX", help="a kernel, once in each layer, that ends the last")
    add("--passes", type=at_least(1), metavar="N", help="how many passes to label (default 1)")
    add("--phase", metavar="TEXT", help="such as prefill or decode (required)")
    add("--evidence", metavar="TEXT", help="how you know that the offset is L0 (required)")
    add("--trust-anchor", action="store_true", default=None, help="label, as unverified, although the trace objects")

    add = parser.add_argument_group("rates, where the trace does not tell").add_argument
    add("--tensor-parallel", type=at_least(1), metavar="N", help="how many GPUs share each weight")
    add("--peak-tflops", type=above_zero, metavar="X", help="the GPU's dense peak, in TFLOP/s")
    add("--peak-tb-per-s", type=above_zero, metavar="X", help="the GPU's memory bandwidth, in TB/s")

    add = parser.add_argument_group("view and extra files").add_argument
    add("--max-gpu-lanes", type=at_least(1), metavar="N", help="also compact each GPU to at most N lanes")
    add("--stripe", action="store_true", help="alternate the guides' colours")
    add("--parts", action="store_true", help="add rows for the step's stages, and each layer's attention and MLP")
    add("--breakdown", action="store_true", help="also show idle time's causes, operators, rates and kernels")
    add("--tables-only", action="store_true", help="write the tables asked for, but no trace and no report")
    add("--csv", type=file_path, metavar="FILE", help="write the layer table")
    add("--html", type=file_path, metavar="FILE", help="write a summary page that needs no network")
    add("--compare", action=_Once, type=path, metavar="BASE", help="label this trace too, and say what differs from it")
    add("--fail-above", type=percent, metavar="PERCENT", help="with --compare: exit 4 if slower by more, or unlike")
    add("--markdown", type=file_path, metavar="FILE", help="write the breakdown or comparison as GitHub tables")
    add("--svg", type=file_path, metavar="FILE", help="draw one typical layer, or both runs', to scale")
    add("--communication-regex", type=regex, metavar="REGEX", help="also count these kernels as communication")
    add("--keep-passes", type=pass_range, metavar="A[-B]", help="keep only these passes, counted from 0")
    add("--drop-python", action="store_true", help="leave out Python frames")
    add("--salvage", action="store_true", help="use the whole events before the damage in a cut or corrupt file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), _command, argv)


def _command(options: argparse.Namespace) -> Outcome:
    _require_consistent_anchor_flags(options)
    if options.tables_only and options.output:
        raise LayerTrackError("--tables-only writes no trace, so --output has nothing to name. Leave one of them out.")
    if options.fail_above is not None and not options.compare:
        raise LayerTrackError("--fail-above needs a run to compare with. Add --compare BASE.")
    if options.trace.is_dir():
        from layertrack.cli.folder import label_folder  # multiprocessing is slow to import

        return label_folder(options)
    return label_trace(options)


def _require_consistent_anchor_flags(options: argparse.Namespace) -> None:
    def flags(names: list[str]) -> str:
        return ", ".join("--" + name.replace("_", "-") for name in names)

    if options.anchor_regex is None:
        if stray := [name for name in (*_ANCHOR_ONLY, "phase", "evidence") if getattr(options, name) is not None]:
            raise LayerTrackError(f"{flags(stray)}: only for use with --anchor-regex. Add that, or leave them out.")
        return
    given = {name: getattr(options, name) for name in _ANCHOR_REQUIRED}
    if missing := [name for name, value in given.items() if value is None or not str(value).strip()]:
        raise LayerTrackError(f"--anchor-regex also needs {flags(missing)}. --check without it suggests offsets.")
    if options.num_layers is None and options.config is None:
        raise LayerTrackError("--anchor-regex also needs the depth. Pass --num-layers or --config.")
