"""Label every rank's trace in a folder, in parallel processes."""

from __future__ import annotations

import argparse
import copy
import gc
import multiprocessing
import os
import pickle
import signal
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from layertrack.cli.console import as_error, complain, stop_cleanly_on_signals
from layertrack.cli.flags import made_folder
from layertrack.cli.folder_answer import Found, answer_folder, overview_paths
from layertrack.cli.folder_files import (
    candidates,
    counterpart,
    is_own_output,
    may_be_a_trace,
    packed,
    subfolders_with_traces,
)
from layertrack.cli.job import Outcome, Told, default_name
from layertrack.cli.label import label_with_ranks
from layertrack.cli.outputs import TABLE_FLAGS, require_free_names
from layertrack.errors import LayerTrackError, NotAWorkerTrace
from layertrack.evidence.config.stacks import stated_depths
from layertrack.evidence.numbering import require_one_later_stage
from layertrack.evidence.pipeline import stage_in_name
from layertrack.report.folder import MOST_TRACES, TraceResult, packed_caveat, subfolder_line
from layertrack.report.words import counted

_MOST_PROCESSES = 8  # each holds one trace's index
# A spawned process compiles every module again, which takes longer than a small trace does. Only Linux forks safely.
if sys.platform == "linux":
    _CONTEXT = multiprocessing.get_context("fork")
else:
    _CONTEXT = multiprocessing.get_context("spawn")
_Done = tuple[TraceResult, Told | None]


def label_folder(options: argparse.Namespace) -> Outcome:
    stated_depths(options.num_layers, options.config)  # a bad config is one error, not one for each rank
    inputs = {path.resolve() for path in (options.reference_trace, options.compare) if path}
    if (base := options.compare) and not base.exists():
        raise LayerTrackError(f"{base} (--compare) does not exist. Check the path.")
    require_free_names(overview_paths(options), options)
    archives = packed(options.trace)
    traces = [path for path in candidates(options.trace) if path.resolve() not in inputs and path not in archives]
    stages = [stage_in_name(path.name) for path in traces]
    if options.first_layer is not None:
        require_one_later_stage(stages, "Label each stage's traces by themselves.")
    folder = options.output or options.trace
    if folder.exists() and not folder.is_dir():
        raise LayerTrackError(f"{folder} is a file. When --trace is a folder, --output is a folder too.")
    subfolders = [options.trace / own for own in subfolders_with_traces(options.trace)]
    gc.disable()  # the ranks' collectives are millions of objects that live until exit
    with nullcontext() if options.check else made_folder(folder):
        jobs = [_options_for(path, tag, folder, options) for path, tag in zip(traces, _tags(traces), strict=True)]
        done = _in_parallel(jobs, beside_later_stage=any(stages))
    results = [result for result, _ in done]
    _require_a_worker_trace(options.trace, results, archives, subfolders)
    _complain_once_for_each_cause([result for result in results if result.exit_code])
    notes = [subfolder_line(subfolders)] if subfolders else []
    if options.first_layer and 0 in stages and any(stages):
        notes.append("The first pipeline stage keeps its numbers from L0; --first-layer is the later one's.")
    told = {result.name: own for result, own in done if own}
    outcome = answer_folder(Found(results, told, archives, notes), folder, options)
    outcome.summary["subfolders"] = [str(path) for path in subfolders]
    return outcome


def _require_a_worker_trace(
    folder: Path, results: list[TraceResult], archives: list[Path], subfolders: list[Path]
) -> None:
    if any(result.is_worker_trace for result in results):
        return
    lines = [f"{folder} holds no worker trace (.json or .json.gz). Pass the ranks' folder."]
    lines += [f"  {' '.join(result.message)}" for result in results[:4]]
    lines += [packed_caveat(archives).sentence] if archives else []
    lines += [subfolder_line(subfolders)] if subfolders else []
    raise LayerTrackError(lines, {"subfolders": [str(path) for path in subfolders]})


def _tags(traces: list[Path]) -> list[str]:
    """What tells the ranks' files apart: TP-0 for TP-0.trace.json.gz, unless TP-0.json lies beside it."""
    short = [default_name(path, "layers").rpartition(".layers.")[0] for path in traces]
    counts = Counter(short)
    return [tag if counts[tag] == 1 else path.name for tag, path in zip(short, traces, strict=True)]


def _options_for(trace: Path, tag: str, folder: Path, options: argparse.Namespace) -> argparse.Namespace:
    own = copy.copy(options)
    name = default_name(trace, "layers")
    own.trace, own.output = trace, None if options.check and not (options.output and folder.exists()) else folder / name
    for flag in TABLE_FLAGS:
        if given := getattr(options, flag):
            setattr(own, flag, given.with_name(f"{given.stem}.{tag}{given.suffix}"))
    return own


def _in_parallel(jobs: list[argparse.Namespace], *, beside_later_stage: bool) -> list[_Done]:
    """One process for each trace, so that one that is killed for its memory takes no other with it."""
    waiting = jobs[::-1]
    running: dict[Any, tuple[BaseProcess, Path]] = {}
    pickled: dict[Path, bytes] = {}  # a fraction of their size, for as long as other workers need the memory
    try:
        while waiting or running:
            while waiting and len(running) < min(os.cpu_count() or 1, _MOST_PROCESSES):
                receiver, sender = _CONTEXT.Pipe(duplex=False)
                job = waiting.pop()
                worker = _CONTEXT.Process(target=_label_one, args=(job, beside_later_stage, receiver, sender))
                worker.start()
                sender.close()
                running[receiver] = worker, job.trace
            finished: list[Any] = wait(list(running))
            for ready in finished:
                process, trace = running.pop(ready)
                with ready, suppress(EOFError):
                    pickled[trace] = ready.recv_bytes()
                process.join()
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()
    killed = LayerTrackError("its process was killed. Label this trace by itself.")
    traces = (job.trace for job in jobs)
    return [pickle.loads(pickled.pop(trace)) if trace in pickled else _failure(trace, killed) for trace in traces]


def _label_one(options: argparse.Namespace, beside_later_stage: bool, receiver: Connection, sender: Connection) -> None:
    receiver.close()  # or it would wait for ever to send to a parent that was killed
    if os.name != "nt":  # the parent passes Ctrl-C on as SIGTERM; a second signal would cut the clean-up short
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    stop_cleanly_on_signals()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            sender.send(_labelled(options, beside_later_stage))
        except Exception as cause:
            sender.send(_failure(options.trace, as_error(cause)))


def _labelled(options: argparse.Namespace, beside_later_stage: bool) -> _Done:
    name = options.trace.name
    if is_own_output(options.trace):
        return TraceResult(name, "skipped", message=(f"{name} is an output of this tool.",), is_own_output=True), None
    if (base := options.compare) and base.is_dir() and may_be_a_trace(options.trace):
        options.compare = counterpart(options.trace, base)
    outcome, ranks = label_with_ranks(options, in_folder=True, beside_later_stage=beside_later_stage)
    named = (replace(rank, name=f"{name} {rank.name}" if len(outcome.summary["gpus"]) > 1 else name) for rank in ranks)
    summary, lines = outcome.summary, tuple(outcome.lines)
    return TraceResult(name, summary["status"], summary=summary, lines=lines, ranks=tuple(named)), outcome.told


def _failure(trace: Path, error: LayerTrackError) -> _Done:
    if isinstance(error, NotAWorkerTrace) and trace.stat().st_size > 0:  # an empty file is a rank that died
        return TraceResult(trace.name, "skipped", message=tuple(error.lines)), None
    steps = error.details.get("steps", ())
    return TraceResult(trace.name, error.status, error.exit_code, tuple(error.lines), steps=steps), None


def _complain_once_for_each_cause(failed: list[TraceResult]) -> None:
    names: dict[tuple[str, ...], list[str]] = {}
    for result in failed:
        first, *rest = result.message
        names.setdefault((result.status, first.removeprefix(f"{result.name}: "), *rest), []).append(result.name)
    for (status, first, *rest), (name, *others) in list(names.items())[:MOST_TRACES]:
        also = f" and {counted(len(others), 'more trace')}" if others else ""
        complain([f"{status.capitalize()}: {name}{also}: {first}", *rest])
