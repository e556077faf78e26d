"""compact_gpu_tracks.py: compact a trace, or restore the source of either script's output."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from layertrack.analysis.figures import analyse
from layertrack.cli.console import Progress
from layertrack.cli.flags import Parser, at_least, output_path, path, run_command
from layertrack.cli.job import (
    Outcome,
    chosen_gpus,
    default_name,
    deliver,
    open_trace,
    require_file,
    require_worker_trace,
    targets_for,
)
from layertrack.errors import LayerTrackError, Refusal
from layertrack.report.answer import answer_for
from layertrack.report.document import build_report, summary_json
from layertrack.report.result import result_of
from layertrack.report.summary import SCREEN, summary_lines
from layertrack.trace.publish import publishing, require_free
from layertrack.trace.record import read_record, undo
from layertrack.view.lanes import assign_lanes
from layertrack.view.rows import view_of


def build_parser() -> Parser:
    parser = Parser(
        prog="compact_gpu_tracks.py",
        description="Write a copy of a Torch Profiler trace with each GPU's streams on a few lanes. Guides are kept.",
        epilog="Exit codes: 0 done; 2 bad usage, unreadable input or a failed write; 3 more lanes are needed.",
    )
    add = parser.add_argument
    add("--trace", required=True, type=path, metavar="FILE", help=".json or .json.gz")
    add("--output", type=output_path, metavar="PATH", help="default: NAME.compact.trace.json[.gz] beside the source")
    add("--max-gpu-lanes", type=at_least(1), default=10, metavar="N", help="lanes for each GPU (default 10)")
    add("--pid", help="only the GPU with this pid")
    add("--device", metavar="N", help="only the GPU with this device index")
    add("--salvage", action="store_true", help="use the whole events before the damage in a cut or corrupt file")
    add("--restore", action="store_true", help="give back the source of either script's output, byte for byte")
    add("--json", action="store_true", help="print the summary as one JSON object")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(
        build_parser(), lambda options: _restore(options) if options.restore else _compact(options), argv
    )


def _compact(options: argparse.Namespace) -> Outcome:
    require_file(options.trace)
    targets, progress = targets_for(options.trace, options.output, "compact"), Progress()
    require_free(targets)
    index = open_trace(options.trace, progress, salvage=options.salvage, will_rewrite=True)
    require_worker_trace(index, host_scopes_will_do=False)
    if not index.gpus:
        raise Refusal("the trace has no GPU work, so there is nothing to compact. Capture it with CUDA activity.")
    gpus = chosen_gpus(index, options.pid, options.device)
    lanes = {gpu.pid: assign_lanes(gpu, options.max_gpu_lanes, index) for gpu in gpus}
    notes = ["The trace's layer guides were kept."] * ("guide" in index.categories)
    result = result_of("compacted", index, gpus, lanes, analyse(index, [], []), notes=notes)
    answer = answer_for(result, [])
    delivery = deliver(index, view_of(index, [], lanes).edits, build_report(result, answer), targets, {})
    paths = {"output": str(targets.output), "report": str(targets.report)}
    lines = summary_lines(answer, room=SCREEN - len(delivery.lines))
    return Outcome(lines + delivery.lines, summary_json(delivery.report) | paths)


def _restore(options: argparse.Namespace) -> Outcome:
    view: Path = options.trace
    require_file(view)
    output: Path = options.output or view.parent
    if output.is_dir():
        source = Path(re.sub(r"\.(?:layers|compact)(?=\.trace\.json)", "", view.name))
        output /= default_name(source, "restored").removesuffix(".gz")
    require_free([output])
    record = read_record(view)
    if not record.restorable:
        raise LayerTrackError(
            f"{view.name} is a partial view (--keep-passes, --drop-python or --salvage) and is not restorable. "
            "Use its source, which was not changed."
        )
    progress = Progress()
    try:
        with publishing() as files, files.writer(output, gzipped=output.name.lower().endswith(".gz")) as write:
            undo(view, record, write, partial(progress.show, "Restoring"))
    finally:
        progress.clear()
    line = f"Restored the source's uncompressed bytes to {output}. They match the recorded SHA-256."
    return Outcome([line], {"status": "restored", "output": str(output), "sha256": record.sha256})
