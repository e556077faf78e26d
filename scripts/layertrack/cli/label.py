"""Label one trace: read it, weigh the evidence, and deliver the view."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from layertrack.cli.console import Progress, say_lines
from layertrack.cli.job import (
    Outcome,
    Targets,
    chosen_gpus,
    deliver,
    delivery_lines,
    open_trace,
    require_file,
    require_worker_trace,
    targets_for,
)
from layertrack.errors import LayerTrackError, NotAWorkerTrace, Refusal
from layertrack.evidence.anchor import Claim
from layertrack.evidence.config.stacks import anchor_depth, main_depth, stated_depths
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.select import decide
from layertrack.report.contents import contents, contents_lines
from layertrack.report.document import Report, build_report
from layertrack.report.summary import summary_json, summary_lines
from layertrack.trace.index import TraceIndex
from layertrack.trace.publish import require_free
from layertrack.view.guides import guide_rows
from layertrack.view.keep import events_to_keep
from layertrack.view.lanes import assign_lanes
from layertrack.view.rows import edits_for

if TYPE_CHECKING:
    from layertrack.analysis.arrivals import Rank


def label_trace(options: argparse.Namespace) -> Outcome:
    return label_with_ranks(options)[0]


def label_with_ranks(
    options: argparse.Namespace, *, in_folder: bool = False, beside_later_stage: bool = False
) -> tuple[Outcome, list[Rank]]:
    """A folder's run compares the ranks of all its traces."""
    require_file(options.trace)
    depths = stated_depths(options.num_layers, options.config)
    depths = [anchor_depth(depths), *depths] if options.anchor_regex else depths
    targets = _targets(options)
    if not options.check or options.output:
        require_free(targets.paths())
    progress = Progress()
    index = _open_unlabelled(options, progress)
    gpus = chosen_gpus(index, options.pid, options.device)
    reference = open_trace(options.reference_trace, progress) if options.reference_trace else None
    request = Request(gpus, depths, options.first_layer, options.layer_scope, reference, _claim(options))
    request.configured = main_depth(stated_depths(None, options.config))
    request.beside_later_stage, request.in_folder = beside_later_stage, in_folder
    request.further_first_layers = options.further_first_layers
    decision = decide(index, request)
    held = contents(index, gpus, decision) if options.check or decision.refusal else None
    if decision.refusal:
        report = {**build_report(index, gpus, decision, [], {}), "status": "refused", **_findings(decision, held)}
        if options.check and held and not (in_folder or options.json):
            say_lines(contents_lines(held) + summary_lines({**report, "left_out": []}))
        raise Refusal(decision.refusal.split("\n"), summary_json(report))

    if options.keep_passes:
        _keep_only(decision, options.keep_passes)
    rows = guide_rows(decision.passes)
    lanes = {gpu.pid: assign_lanes(gpu, options.max_gpu_lanes, index) for gpu in gpus if options.max_gpu_lanes}
    decision.notes += _candidate_notes(decision)
    report = {**build_report(index, gpus, decision, rows, lanes), **_findings(decision, held)}
    ranks, rank_keys, rank_lines = _compared_ranks(index, decision, options, in_folder=in_folder)
    report.update(rank_keys)
    report.update(_anchor_flags(request, decision))
    if held:
        report["status"] = "checked"
        lines = [*contents_lines(held), *summary_lines(report), *rank_lines]
        return Outcome([*lines, "Nothing was written (--check)."], summary_json(report)), ranks

    keep = None
    if options.keep_passes or options.drop_python:
        keep = events_to_keep(index, decision.passes if options.keep_passes else None, drop_python=options.drop_python)
        kept = options.keep_passes
        report.update(kept_passes=kept and [kept[0], kept[-1]], dropped_python=options.drop_python)
    deliver(index, edits_for(index, rows, lanes, stripe=options.stripe), report, targets, progress, keep)
    lines = [*summary_lines(report), *rank_lines, *delivery_lines(report, targets)]
    paths = {"output": targets.output, "report": targets.report, "csv": options.csv, "html": options.html}
    return Outcome(lines, summary_json(report) | {key: str(path) for key, path in paths.items() if path}), ranks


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


def _targets(options: argparse.Namespace) -> Targets:
    if options.csv and options.csv == options.html:
        raise LayerTrackError(f"--csv and --html are both {options.csv}. Give each its own name.")
    targets = targets_for(options.trace, options.output, "layers")
    # Imported only when asked for: an installed skill often has no bytecode cache, so each module costs a compile.
    if options.csv:
        from layertrack.report.csv_table import layer_csv

        targets.extras[options.csv] = layer_csv
    if options.html:
        from layertrack.report.page import render_page

        targets.extras[options.html] = render_page
    return targets


def _open_unlabelled(options: argparse.Namespace, progress: Progress) -> TraceIndex:
    index = open_trace(options.trace, progress, salvage=options.salvage, will_rewrite=not options.check)
    if "guide" in index.categories:
        raise NotAWorkerTrace(
            f"{index.path.name} already has layer guides. Pass the original trace; "
            "compact_gpu_tracks.py --restore gives it back."
        )
    require_worker_trace(index, host_scopes_will_do=True)
    return index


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


def _anchor_flags(request: Request, decision: Decision) -> Report:
    if not (claim := request.claim):
        return {}
    pid = decision.passes[0].pid
    return {
        "anchor_regex": claim.regex.pattern,
        "anchor_offset": claim.offset,
        "anchor_stride": claim.stride,
        "extra_anchors_per_pass": claim.extras,
        "end_anchor_regex": claim.end_regex and claim.end_regex.pattern,
        "num_layers": request.depths[0].layers,
        "first_layer": request.first_layer or 0,
        "passes": claim.passes,
        "phase": claim.phase,
        "evidence": claim.evidence,
        "trust_anchor": claim.trusted,
        "pid": pid,
        "device": next(gpu.device for gpu in request.gpus if gpu.pid == pid),
    }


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
