"""The steps that both writing scripts share: open a trace, choose GPUs, and deliver a checked view."""

from __future__ import annotations

import argparse
import atexit
import gc
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from layertrack.cli.console import Progress
from layertrack.errors import LayerTrackError, NotAWorkerTrace
from layertrack.report.blocks import Answer, Report, Sentence
from layertrack.report.document import report_pieces
from layertrack.report.text import text_lines
from layertrack.trace.crop import Keep, crop
from layertrack.trace.digest import stored_sha256
from layertrack.trace.edits import Edits
from layertrack.trace.index import Gpu, TraceIndex
from layertrack.trace.indexer import read_index
from layertrack.trace.packing import packing_early
from layertrack.trace.publish import publishing
from layertrack.trace.record import Record, undo
from layertrack.trace.rewrite import base_of, unedited_start, write_view
from layertrack.trace.sniff import WANTED

LARGE_FOR_A_BROWSER_BYTES = 500 * 10**6  # Perfetto needs about three times the JSON's size in memory
_TRACE_SUFFIX = re.compile(r"(?i)(?:\.pt)?(?:\.trace)?(?:\.json)?(\.gz)?$")


Tables = Mapping[Path, Callable[[Report], str]]  # each further file, and what renders it


class Targets(NamedTuple):
    output: Path
    report: Path


class Delivery(NamedTuple):
    report: Report  # with the outcome
    lines: list[str]


def default_name(source: Path, word: str) -> str:
    """TP-0.trace.json.gz becomes TP-0.layers.trace.json.gz."""
    suffix = _TRACE_SUFFIX.search(source.name)
    assert suffix
    return f"{source.name[: suffix.start()]}.{word}.trace.json{'.gz' if suffix[1] else ''}"


def targets_for(source: Path, output: Path | None, word: str) -> Targets:
    if output is None or output.is_dir():
        output = (output or source.parent) / default_name(source, word)
    return Targets(output, output.with_name(f"{output.name}.{word}.json"))


def require_file(path: Path) -> None:
    if path.is_dir():
        raise LayerTrackError(f"{path} is a folder. Pass one trace file in it.")
    if not path.exists():
        raise LayerTrackError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise LayerTrackError(f"{path} is not a regular file, and a trace is read twice. Save it to a file first.")


@contextmanager
def about(flag: str, options: argparse.Namespace) -> Iterator[None]:
    """With --compare there are two traces, and an error must say which it is about."""
    try:
        yield
    except LayerTrackError as error:
        if not options.compare:
            raise
        path, (first, *rest) = getattr(options, flag.removeprefix("--")), error.lines
        line = f"{path} ({flag}): {first.removeprefix(f'{path.name}: ')}"
        raise type(error)([line, *rest], error.details | {"about": flag}) from None


def open_trace(path: Path, progress: Progress, *, salvage: bool = False, will_rewrite: bool = False) -> TraceIndex:
    require_file(path)
    # The index is millions of objects that live until exit, so collecting them is wasted time, even then.
    gc.disable()
    atexit.register(gc.freeze)
    try:
        return read_index(
            path, salvage=salvage, will_rewrite=will_rewrite, on_progress=partial(progress.show, "Reading")
        )
    except LayerTrackError as error:
        raise type(error)(f"{path.name}: {error}") from None
    finally:
        progress.clear()


def require_worker_trace(index: TraceIndex, *, host_scopes_will_do: bool) -> None:
    if index.gpus:
        return
    name, signs = index.path.name, " ".join([*index.categories, *index.process_names.values()]).lower()
    for device, sign in (("Ascend NPU", r"ascend|\bcann\b|\bnpu\b"), ("MTIA", "mtia")):
        if re.search(sign, signs):
            raise LayerTrackError(
                f"{name} is from an {device} device, which is not supported. "
                "Pass a trace from a CUDA, ROCm or XPU device."
            )
    if host_scopes_will_do and any(thread.scopes or thread.launches for thread in index.threads.values()):
        return
    if not index.layout.damage and not (index.rows or index.categories or index.process_names):
        raise NotAWorkerTrace(f"{name} is JSON, but has no traceEvents with a pid and a tid. {WANTED}")
    if not index.layout.damage and "cpu_op" not in index.categories and not index.threads:
        raise NotAWorkerTrace(
            f"{name} has no GPU work and no operators, like the front-end trace (async_llm) that vLLM writes beside "
            "its workers'. Pass a worker's trace: it has a rank in its name, such as rank0 or TP-0."
        )


def chosen_gpus(index: TraceIndex, pid: str | None, device: str | None) -> list[Gpu]:
    gpus = [gpu for gpu in index.gpus if pid in (None, str(gpu.pid)) and device in (None, str(gpu.device))]
    if not gpus and (pid, device) != (None, None):
        held = ", ".join(f"pid {gpu.pid!r} (device {gpu.device})" for gpu in index.gpus[:16]) or "none"
        raise LayerTrackError(f"no GPU has that --pid or --device. The trace's GPUs: {held}.")
    return gpus


def head_start(index: TraceIndex, output: Path | None) -> AbstractContextManager[None]:
    """Within this, another core begins to pack the view."""
    blocks = unedited_start(index) if output and _is_gzip_name(output) else ()
    return packing_early(blocks, index.spool.packed_early)


def _is_gzip_name(output: Path) -> bool:
    return output.name.lower().endswith(".gz")


def deliver(
    index: TraceIndex, edits: Edits, report: Report, targets: Targets, tables: Tables, keep: Keep | None = None
) -> Delivery:
    """Write the view, check it from disk, and write the report and the tables."""
    progress = Progress()
    try:
        base = base_of(index, partial(progress.show, "Writing"))
        if keep:
            base = crop(index, base, edits, keep, partial(progress.show, "Cropping"))
        with publishing() as files:
            gzipped = _is_gzip_name(targets.output)
            with files.writer(targets.output, gzipped=gzipped, early=index.spool.packed_early) as write:
                record = write_view(index, base, edits, write)
            _self_check(files.drafts[targets.output], record, progress)
            notes = _size_notes(record.offset)
            matched = "the source's bytes" if base.is_whole else "the kept part of the source"
            self_check = f"passed: undoing the changes gives {matched} (SHA-256)"
            report = report | {
                "notes": report["notes"] + notes,
                "output_file": targets.output.name,
                "output_sha256": stored_sha256(files.drafts[targets.output]),
                "restorable": base.is_whole,
                "self_check": self_check,
            }
            with files.writer(targets.report) as write:
                for piece in report_pieces(report):
                    write(piece.encode(errors="backslashreplace"))
            for path, render in tables.items():
                files.write_text(path, render(report))
    finally:
        progress.clear()
    checked = f"Self-check {self_check}. The source is unchanged."
    said = [*(f"Note: {note}" for note in notes), checked + " This view is not restorable." * (not base.is_whole)]
    return Delivery(report, [*text_lines(map(Sentence, said)), *_written([*targets, *tables])])


def deliver_tables(report: Report, tables: Tables) -> Delivery:
    report = report | {"output_file": None, "restorable": None, "self_check": None}
    with publishing() as files:
        for path, render in tables.items():
            files.write_text(path, render(report))
    return Delivery(report, [*_written(list(tables)), "No copy of the trace was written."])


def _written(paths: list[Path]) -> list[str]:
    return [f"{'  and' if at else 'Wrote'} {path}" for at, path in enumerate(paths)]


def _size_notes(json_bytes: int) -> list[str]:
    if json_bytes <= LARGE_FOR_A_BROWSER_BYTES:
        return []
    return [
        f"At {json_bytes / 1e6:,.0f} MB of JSON the view may be too large for Perfetto in a browser. "
        "add_layer_track.py --keep-passes A-B and --drop-python make a smaller one."
    ]


def _self_check(draft: Path, record: Record, progress: Progress) -> None:
    try:
        undo(draft, record, on_progress=partial(progress.show, "Checking"))
    except LayerTrackError:
        raise LayerTrackError(
            "the self-check failed, so nothing was written. If the trace was still being written, let it finish "
            "and retry; otherwise please report this."
        ) from None


class Told(NamedTuple):
    """What a trace's files were made from, in a form that can go to another process."""

    answer: Answer
    paths: dict[str, Path]  # by their keys in --json
    report: Report | None  # only where a page needs it


@dataclass
class Outcome:
    """What a command has to say, in both forms."""

    lines: list[str]
    summary: Report
    exit_code: int = 0
    told: Told | None = None  # for a trace in a folder
