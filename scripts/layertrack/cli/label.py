"""Label one trace: read it, weigh the evidence, work out the figures, and deliver them."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, NamedTuple

from layertrack.analysis.figures import analyse
from layertrack.cli.console import Progress, say_lines
from layertrack.cli.job import (
    Outcome,
    about,
    head_start,
    open_trace,
    require_file,
    require_worker_trace,
)
from layertrack.cli.outputs import output_paths, write_outputs
from layertrack.cli.request import depths_of, request_for
from layertrack.errors import LayerTrackError, NotAWorkerTrace, Refusal
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.select import decide
from layertrack.report.contents import contents, contents_lines
from layertrack.report.document import Report, build_report
from layertrack.report.result import Result, result_of
from layertrack.report.summary import summary_json, summary_lines
from layertrack.trace.index import TraceIndex
from layertrack.trace.publish import require_free
from layertrack.view.guides import guide_rows
from layertrack.view.lanes import assign_lanes

if TYPE_CHECKING:
    from layertrack.analysis.arrivals import Rank
    from layertrack.analysis.comparison import Comparison


class _Examined(NamedTuple):
    result: Result
    comparison: Comparison | None
    ranks: list[Rank]
    report: Report
    lines: list[str]


def label_trace(options: argparse.Namespace) -> Outcome:
    return label_with_ranks(options)[0]


def label_with_ranks(
    options: argparse.Namespace, *, in_folder: bool = False, beside_later_stage: bool = False
) -> tuple[Outcome, list[Rank]]:
    """A folder's run compares the ranks of all its traces."""
    for given in filter(None, (options.trace, options.compare)):
        require_file(given)
    depths, paths = depths_of(options), output_paths(options)
    if not options.check or options.output:
        require_free(paths.values())
    reference = open_trace(options.reference_trace, Progress()) if options.reference_trace else None
    with about("--trace", options):
        index = _open(options)
        if "guide" in index.categories:
            from layertrack.cli.earlier_view import request_for_view

            options = argparse.Namespace(**{**vars(options), "tables_only": True})
            paths = output_paths(options)
            index, request = request_for_view(index, options, reference)
        else:
            request = request_for(index, options, depths, reference)
    request.beside_later_stage, request.in_folder = beside_later_stage, in_folder
    with head_start(index, paths.get("output")):
        found = _examine(index, request, options)
    delivery = write_outputs(found.result, found.comparison, request, found.report, options)
    written = {} if options.check else {key: str(path) for key, path in paths.items()}
    summary = summary_json(delivery.report, breakdown=options.breakdown) | written
    return Outcome(found.lines + delivery.lines, summary), found.ranks


def _examine(index: TraceIndex, request: Request, options: argparse.Namespace) -> _Examined:
    with about("--trace", options):
        decision = decide(index, request)
        if decision.refusal:
            raise _refusal(index, request, decision, speak=options.check and not (request.in_folder or options.json))
    held = contents(index, request.gpus, decision) if options.check else None
    result = _result(index, request, decision, options)
    comparison, comparison_keys, comparison_lines = _compared_with_base(result, request, options)
    ranks, rank_keys, rank_lines = _compared_ranks(index, decision, options, in_folder=request.in_folder)
    report = build_report(result) | _findings(decision, held) | rank_keys | comparison_keys
    report["sentences"] |= {"ranks": rank_lines}
    own_lines = summary_lines(result, breakdown=options.breakdown, times=options.breakdown or not comparison)
    lines = [*comparison_lines, *(contents_lines(held) if held else ()), *own_lines, *rank_lines]
    return _Examined(result, comparison, ranks, report, lines)


def _open(options: argparse.Namespace) -> TraceIndex:
    will_rewrite = not (options.check or options.tables_only)
    index = open_trace(options.trace, Progress(), salvage=options.salvage, will_rewrite=will_rewrite)
    if "guide" in index.categories and not (options.tables_only or (options.compare and not options.output)):
        raise NotAWorkerTrace(
            f"{index.path.name} already has layer guides. Pass the original trace; "
            "compact_gpu_tracks.py --restore gives it back. For its figures alone, add --tables-only."
        )
    require_worker_trace(index, host_scopes_will_do=True)
    return index


def _refusal(index: TraceIndex, request: Request, decision: Decision, *, speak: bool) -> Refusal:
    """With `speak`, what the trace holds is printed all the same."""
    held = contents(index, request.gpus, decision)
    result = result_of("refused", index, request.gpus, {}, analyse(index, [], []), decision.left_out, decision.notes)
    if speak:
        say_lines(contents_lines(held) + summary_lines(result._replace(left_out=[])))
    return Refusal(str(decision.refusal).split("\n"), summary_json(build_report(result) | _findings(decision, held)))


def _result(index: TraceIndex, request: Request, decision: Decision, options: argparse.Namespace) -> Result:
    if options.keep_passes:
        _keep_only(decision, options.keep_passes)
    limit = None if options.tables_only else options.max_gpu_lanes
    lanes = {gpu.pid: assign_lanes(gpu, limit, index) for gpu in request.gpus if limit}
    rows = guide_rows(decision.passes)
    figures = analyse(index, rows, decision.left_out, request.reference, options.communication_regex)
    notes = [*decision.notes, *_candidate_notes(decision)]
    if options.parts and not any(figures.splitter.slices(figures.guides())):
        notes.append("--parts draws nothing: nothing shows where attention ends and the MLP begins.")
    status = "checked" if options.check else "measured" if options.tables_only else "labelled"
    return result_of(status, index, request.gpus, lanes, figures, decision.left_out, notes)


def _compared_with_base(
    result: Result, request: Request, options: argparse.Namespace
) -> tuple[Comparison | None, Report, list[str]]:
    if not options.compare:
        return None, {}, []
    from layertrack.cli.compare import compare_with_base

    return compare_with_base(result, options, request.reference)


def _compared_ranks(
    index: TraceIndex, decision: Decision, options: argparse.Namespace, *, in_folder: bool
) -> tuple[list[Rank], Report, list[str]]:
    if len(index.gpus) < 2 and not in_folder:  # spare the usual job these imports
        return [], {key: [] for key in ("stragglers", "collective_waits", "slowest_ranks", "ranks_not_compared")}, []
    from layertrack.analysis.arrivals import ranks_of
    from layertrack.analysis.ranks import compare_ranks
    from layertrack.report.ranks import rank_keys, rank_lines

    ranks = ranks_of(index, decision, options.communication_regex)
    compared = compare_ranks(ranks)
    return ranks, rank_keys(compared), rank_lines(compared)


def _findings(decision: Decision, held: Report | None) -> Report:
    candidates = [{"depth": c.depth, "runs": c.runs, "kernels": c.kernels} for c in decision.candidates]
    return {"candidate_depths": candidates} | ({"contents": held} if held else {})


def _candidate_notes(decision: Decision) -> list[str]:
    """Mention unlabelled repeats only where they are a real share of the trace."""
    labelled_ns = sum(found.end_ns - found.start_ns for found in decision.passes)
    return [
        f"Other kernels repeat {candidate} and carry no guides. If they are a stack of layers, pass its config."
        for candidate in decision.candidates[:2]
        if candidate.gpu_time_ns >= 0.1 * labelled_ns
    ]


def _keep_only(decision: Decision, wanted: range) -> None:
    last = max(found.index for found in decision.passes)
    if wanted[-1] > last:
        raise LayerTrackError(
            f"--keep-passes goes beyond the labelled passes, which are 0 to {last}. Choose from those."
        )
    decision.passes = [found for found in decision.passes if found.index in wanted]
