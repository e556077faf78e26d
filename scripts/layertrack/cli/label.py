"""Label one trace: read it, weigh the evidence, work out the figures, and deliver the answer."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, NamedTuple

from layertrack.cli.console import Progress, say_lines
from layertrack.cli.job import Outcome, Told, about, head_start, open_trace, require_file, require_worker_trace
from layertrack.cli.measure import measure
from layertrack.cli.operators import operator_topics
from layertrack.cli.outputs import output_paths, require_free_names, write_outputs
from layertrack.cli.ranks import rank_topic
from layertrack.cli.request import depths_of, request_for
from layertrack.errors import NotAWorkerTrace, Refusal
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.select import decide
from layertrack.report.answer import answer_for, draft_topic
from layertrack.report.blocks import Answer, Report, Sentence, Topic
from layertrack.report.document import build_report, summary_json
from layertrack.report.result import Result, result_of
from layertrack.report.steps import steps_topic
from layertrack.report.summary import SCREEN, summary_lines
from layertrack.report.words import lasting
from layertrack.trace.index import TraceIndex
from layertrack.view.lanes import assign_lanes

if TYPE_CHECKING:
    from layertrack.analysis.arrivals import Rank

_ROOM_TO_COMPARE = 2 * SCREEN  # its tables are the answer


class _Examined(NamedTuple):
    result: Result
    answer: Answer
    report: Report
    ranks: list[Rank]
    exit_code: int


def label_trace(options: argparse.Namespace) -> Outcome:
    return label_with_ranks(options)[0]


def label_with_ranks(
    options: argparse.Namespace, *, in_folder: bool = False, beside_later_stage: bool = False
) -> tuple[Outcome, list[Rank]]:
    """A folder's run compares the ranks of all its traces."""
    for given in filter(None, (options.trace, options.compare)):
        require_file(given)
    depths, paths = depths_of(options), output_paths(options)
    require_free_names(paths, options)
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
    delivery = write_outputs(found.result, found.answer, request, found.report, options)
    paths, report = {} if options.check else paths, delivery.report
    summary = summary_json(report, breakdown=options.breakdown) | {key: str(path) for key, path in paths.items()}
    room = (_ROOM_TO_COMPARE if options.compare else SCREEN) - len(delivery.lines)
    lines = summary_lines(found.answer, breakdown=options.breakdown, method=options.check, room=room)
    outcome = Outcome(lines + delivery.lines, summary, found.exit_code)
    if in_folder:
        # Of a page only the header changes.
        for_page: Report | None = report | {"layers": [], "sample_pass": None} if "html" in paths else None
        outcome.told = Told(found.answer._replace(notes=report["notes"]), paths, for_page)
    return outcome, found.ranks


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


def _examine(index: TraceIndex, request: Request, options: argparse.Namespace) -> _Examined:
    with about("--trace", options):
        decision = decide(index, request)
        if decision.refusal:
            raise _refusal(index, request, decision, options)
    result, exit_code = _result(index, request, decision, options), 0
    times = options.breakdown or not options.compare
    between_ranks, ranks = rank_topic(result, options, in_folder=request.in_folder)
    topics = [*(topic._replace(is_minor=not times) for topic in _step_topics(result, options)), between_ranks]
    if options.compare:
        from layertrack.cli.compare import comparison_topic

        comparison, exit_code = comparison_topic(result, request, options)
        topics.insert(0, comparison)
    topics = [_decision_topic(decision), *topics, *operator_topics(result, options)]
    topics += [_contents_topic(index, request, decision)] if options.check else []
    answer = answer_for(result, topics, times=times)
    report = build_report(result, answer, topics)
    said = (*between_ranks.lead, *between_ranks.brief)
    report["sentences"]["ranks"] = [block.text for block in said if isinstance(block, Sentence)]
    return _Examined(result, answer, report, ranks, exit_code)


def _refusal(index: TraceIndex, request: Request, decision: Decision, options: argparse.Namespace) -> Refusal:
    """Steps need no layers, so they are told all the same."""
    figures = measure(index, request, decision, options)
    result = result_of("refused", index, request.gpus, {}, figures, decision.left_out, decision.notes)
    topics = [_decision_topic(decision), *_step_topics(result, options), _contents_topic(index, request, decision)]
    answer = answer_for(result, topics)
    said = answer if options.check else answer._replace(notes=())
    lines = summary_lines(said, breakdown=options.breakdown, method=options.check)
    if lines and not (request.in_folder or options.json):
        say_lines(lines)
    return Refusal(str(decision.refusal).split("\n"), summary_json(build_report(result, answer, topics)))


def _result(index: TraceIndex, request: Request, decision: Decision, options: argparse.Namespace) -> Result:
    limit = None if options.tables_only else options.max_gpu_lanes
    lanes = {gpu.pid: assign_lanes(gpu, limit, index) for gpu in request.gpus if limit}
    figures = measure(index, request, decision, options)
    notes = [*decision.notes, *_candidate_notes(decision)]
    if options.parts and not any(figures.splitter.slices(figures.guides())):
        notes.append("--parts splits no layer: nothing shows where attention ends and the MLP begins.")
    status = "checked" if options.check else "measured" if options.tables_only else "labelled"
    return result_of(status, index, request.gpus, lanes, figures, decision.left_out, notes)


def _step_topics(result: Result, options: argparse.Namespace) -> list[Topic]:
    steps = steps_topic(result.figures)
    return [steps] if options.draft_config or options.draft_layers else [steps, draft_topic(result)]


def _decision_topic(decision: Decision) -> Topic:
    candidates = [{"depth": c.depth, "runs": c.runs, "kernels": c.kernels} for c in decision.candidates]
    lead = [Sentence(decision.said_first)] if decision.said_first else []
    return Topic("", lead, keys={"candidate_depths": candidates, "said_first": decision.said_first})


def _contents_topic(index: TraceIndex, request: Request, decision: Decision) -> Topic:
    from layertrack.report.contents import contents, contents_topic

    return contents_topic(contents(index, request.gpus, decision))


def _candidate_notes(decision: Decision) -> list[str]:
    """Mention unlabelled repeats only where they are a real share of the trace."""
    labelled_ns = sum(found.end_ns - found.start_ns for found in decision.passes)
    return [
        f"Another pattern of kernels repeats {candidate.depth} times, takes {lasting(candidate.gpu_time_ns)} in all "
        "and is not labelled. If it is a stack of layers, pass its config."
        for candidate in decision.candidates[:2]
        if candidate.gpu_time_ns >= 0.1 * labelled_ns
    ]
