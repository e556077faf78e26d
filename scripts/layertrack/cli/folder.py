"""Label every rank's trace in a folder, in parallel processes."""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from layertrack.cli.console import as_error, harmless, stop_cleanly_on_signals
from layertrack.cli.job import Outcome, default_name
from layertrack.cli.label import label_with_report
from layertrack.errors import LayerTrackError, NotAWorkerTrace
from layertrack.evidence.config.stacks import stated_depths
from layertrack.evidence.stages import require_one_later_stage, stage_in_name
from layertrack.report.document import Report
from layertrack.report.ranks import rank_lines, slowest_ranks

_MOST_PROCESSES = 8  # each holds one trace's index
_MOST_LINES = 32
_CANDIDATE = re.compile(r"(?i)^(?!\.).*\.(?:json|gz)$")
_OWN_OUTPUT = re.compile(r"\.(?:layers|compact)\.(?:trace\.)?json(?:\.gz)?$")


def label_folder(options: argparse.Namespace) -> Outcome:
    stated_depths(options.num_layers, options.config)  # a bad config is one error, not one for each rank
    traces = sorted(
        (path for path in options.trace.iterdir() if path.is_file() and _is_candidate(path, options)), key=_rank_order
    )
    stages = [stage_in_name(path.name) for path in traces]
    if options.first_layer is not None:
        require_one_later_stage(stages, "Label each stage's traces by themselves.")
    folder = options.output or options.trace
    if folder.exists() and not folder.is_dir():
        raise LayerTrackError(f"{folder} is a file. When --trace is a folder, --output is a folder too.")
    created = [] if options.check else [path for path in (folder, *folder.parents) if not path.exists()]
    if created:
        folder.mkdir(parents=True)
    try:
        jobs = [_options_for(path, folder, options) for path in traces]
        results = sorted(_in_parallel(jobs, beside_later_stage=any(stages)), key=_result_order)
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()  # only succeeds if nothing was written
    if all(result["status"] == "skipped" for result in results):
        why = "".join(f"\n  {result['message']}" for result in results[:4])
        raise LayerTrackError(
            f"{options.trace} holds no worker trace (.json or .json.gz). Pass the ranks' folder.{why}"
        )
    outcome = _outcome(results, folder, check=options.check)
    if options.first_layer and 0 in stages and any(stages):
        outcome.lines.append("The first pipeline stage keeps its numbers from L0; --first-layer is the later one's.")
    return outcome


def _is_candidate(path: Path, options: argparse.Namespace) -> bool:
    is_reference = options.reference_trace and options.reference_trace.resolve() == path.resolve()
    return bool(_CANDIDATE.match(path.name)) and not _OWN_OUTPUT.search(path.name) and not is_reference


def _rank_order(path: Path) -> list[str]:
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _result_order(result: Report) -> list[str]:
    return _rank_order(Path(result["source_file"]))


def _options_for(trace: Path, folder: Path, options: argparse.Namespace) -> argparse.Namespace:
    own = copy.copy(options)
    name = default_name(trace, "layers")
    own.trace, own.output = trace, None if options.check and not (options.output and folder.exists()) else folder / name
    for flag in ("csv", "html"):
        if given := getattr(options, flag):
            setattr(own, flag, given.with_name(f"{given.stem}.{name.rpartition('.layers.')[0]}{given.suffix}"))
    return own


def _in_parallel(jobs: list[argparse.Namespace], *, beside_later_stage: bool) -> Iterator[Report]:
    """One process for each trace, so that one that is killed for its memory takes no other with it."""
    context = multiprocessing.get_context("spawn")
    waiting = jobs[::-1]
    running: dict[Any, tuple[BaseProcess, Path]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < min(os.cpu_count() or 1, _MOST_PROCESSES):
                receiver, sender = context.Pipe(duplex=False)
                job = waiting.pop()
                worker = context.Process(target=_label_one, args=(job, beside_later_stage, sender))
                worker.start()
                sender.close()
                running[receiver] = worker, job.trace
            finished: list[Any] = wait(list(running))
            for ready in finished:
                process, trace = running.pop(ready)
                try:
                    yield ready.recv()
                except EOFError:
                    yield _failure(trace, LayerTrackError("its process was killed. Label this trace by itself."))
                process.join()
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()


def _label_one(options: argparse.Namespace, beside_later_stage: bool, sender: Connection) -> None:
    if os.name != "nt":  # the parent passes Ctrl-C on as SIGTERM; a second signal would cut the clean-up short
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    stop_cleanly_on_signals()
    with suppress(KeyboardInterrupt):
        try:
            outcome, report = label_with_report(options, speak=False, beside_later_stage=beside_later_stage)
            kept = ("status", "source_file", "output", "report", "stacks", "gpus", "passes_left_out", "notes")
            result = {key: outcome.summary[key] for key in kept if key in outcome.summary}
            sender.send({**result, "exit_code": 0, "layer_groups": report["layer_groups"]})
        except Exception as cause:
            sender.send(_failure(options.trace, as_error(cause)))


def _failure(trace: Path, error: LayerTrackError) -> Report:
    skipped = isinstance(error, NotAWorkerTrace) and trace.stat().st_size > 0  # an empty file is a rank that died
    return {
        "source_file": trace.name,
        "status": "skipped" if skipped else error.status,
        "exit_code": 0 if skipped else error.exit_code,
        "message": str(error),
    }


def _outcome(results: list[Report], folder: Path, *, check: bool) -> Outcome:
    ranks = slowest_ranks(
        (result["source_file"] + (f" GPU {group['pid']}" if len(result["gpus"]) > 1 else ""), group)
        for result in results
        for group in result.pop("layer_groups", [])
    )
    failed = [result for result in results if result["exit_code"]]
    for result in failed[:_MOST_LINES]:
        message = result["message"].removeprefix(f"{result['source_file']}: ")
        print(harmless(f"{result['status'].capitalize()}: {result['source_file']}: {message}"), file=sys.stderr)
    done = [result for result in results if "stacks" in result]
    lines = [f"{'Would label' if check else 'Labelled'} {len(done)} of {len(done) + len(failed)} worker traces."]
    lines += [f"  {result['source_file']}: {_in_brief(result)}" for result in results[:_MOST_LINES]]
    lines += [f"  ({len(results) - _MOST_LINES} more; --json lists them all.)"] * (len(results) > _MOST_LINES)
    lines += rank_lines(ranks)
    if done and not check:
        lines.append(f"Wrote each view and its report to {folder}. Every self-check passed; the sources are unchanged.")
    worst = min(failed, key=lambda result: result["exit_code"], default=done[0] if done else results[0])
    return Outcome(lines, {"status": worst["status"], "traces": results, "slowest_ranks": ranks}, worst["exit_code"])


def _in_brief(result: Report) -> str:
    if result["status"] == "skipped":
        return "passed over, not a worker trace"
    if result["exit_code"]:
        return f"{result['status']} (see stderr)"
    stack, gpu = result["stacks"][0], next(iter(result["gpus"]), None)
    words = [f"L{stack['first_layer']}-L{stack['last_layer']}, {stack['passes']} pass(es) by {stack['methods'][0]}"]
    words += [stack["verification"]] * (stack["verification"] != "verified")
    words += [f"{result['passes_left_out']} left out"] * bool(result["passes_left_out"])
    if gpu and gpu["lanes"] is not None:
        words.append(f"compact view of {gpu['streams']} stream(s) on {gpu['lanes']} lane(s)")
    return ", ".join(words)
