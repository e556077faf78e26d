"""What a folder's traces come to: one answer, for the terminal, the folder's own files and each trace's."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from layertrack.analysis.ranks import RankComparison, compare_ranks
from layertrack.cli.console import Progress
from layertrack.cli.job import Outcome, Told, open_trace
from layertrack.cli.outputs import TABLE_FLAGS, output_paths, render
from layertrack.cli.ranks import host_causes
from layertrack.cli.retell import retell
from layertrack.report.blocks import Answer, Report, Topic
from layertrack.report.folder import TraceResult, notes_of, packed_caveat, traces_topic
from layertrack.report.ranks import RankWords
from layertrack.report.summary import summary_lines
from layertrack.trace.publish import publishing

_OVERVIEW_FLAGS = ("html", "markdown")
_ROOM = 200  # lines: each trace has its own


class Found(NamedTuple):
    results: list[TraceResult]
    told: dict[str, Told]  # by the names of the traces that were labelled
    archives: list[Path]
    notes: list[str]


def overview_paths(options: argparse.Namespace) -> dict[str, Path]:
    return {flag: path for flag, path in output_paths(options).items() if flag in _OVERVIEW_FLAGS}


def answer_folder(found: Found, folder: Path, options: argparse.Namespace) -> Outcome:
    done = [result for result in found.results if result.summary]
    failed = [result for result in found.results if result.exit_code]
    ranks = [rank for result in done for rank in result.ranks]
    compared = compare_ranks(ranks, are_all_read=not (failed or found.archives))
    causes = host_causes(compared, lambda file: open_trace(options.trace / file, Progress(), salvage=options.salvage))
    words = RankWords(compared, causes)
    spans_files = any(len({rank.origin.file for rank in capture.ranks}) > 1 for capture in compared.captures)
    is_sweep = bool(options.compare) and not (spans_files or options.compare.is_dir())
    changed, gate = _changed(found.results, "run" if is_sweep else "rank", options)
    answer_with = partial(_answer, found, words, changed, is_sweep, options)
    answer = answer_with({})
    lines = summary_lines(answer, breakdown=options.breakdown, room=_ROOM)
    if done and (options.breakdown or options.compare) and not is_sweep:
        lines += _detail_lines(done, compared)
    written = {}
    if done and not options.check:
        _tell_each_trace({} if is_sweep else found.told, words)
        written = _write_overviews(found.told, answer_with, options)
        lines += _written_lines(found.told[done[0].name], written, folder, options)
    worst = min(failed, key=lambda result: result.exit_code) if failed else done[0]
    return Outcome(lines, {"status": worst.status, **_keys(answer, found), **written}, worst.exit_code or gate)


def _changed(results: list[TraceResult], noun: str, options: argparse.Namespace) -> tuple[Topic, int]:
    if not options.compare:
        return Topic(""), 0
    from layertrack.cli.sweep import sweep_topic

    return sweep_topic(results, noun)


def _answer(
    found: Found,
    words: RankWords,
    changed: Topic,
    is_sweep: bool,
    options: argparse.Namespace,
    pages: Mapping[str, str],
) -> Answer:
    """`pages` names each trace's own file of the format at hand. A sweep's traces are runs, and no ranks."""
    verb = "Would label" if options.check else "Measured" if options.tables_only else "Labelled"
    among = words.topic(pages)
    traces = traces_topic(found.results, verb, pages, {one.label for one in (*among.caveats, *changed.caveats)})
    if is_sweep:
        among, traces = Topic("", keys=among.keys), traces._replace(brief=())
    unread = Topic("", caveats=[packed_caveat(found.archives)] if found.archives else [])
    title = f"The traces in {options.trace.resolve().name}"
    return Answer(title, [changed, among, traces, unread], [*found.notes, *notes_of(found.results)])


def _keys(answer: Answer, found: Found) -> Report:
    return {
        "answer": [sentence.text for sentence in answer.lead],
        "caveats": [caveat._asdict() for caveat in answer.caveats],
        **{key: value for topic in reversed(answer.topics) for key, value in topic.keys.items()},
        "packed": [path.name for path in found.archives],
    }


def _tell_each_trace(traces: dict[str, Told], words: RankWords) -> None:
    views = {name: path.name if (path := told.paths.get("output")) else None for name, told in traces.items()}
    for name, told in traces.items():
        if topic := words.topic_for(name, views):
            retell(told, topic)


def _write_overviews(
    traces: dict[str, Told], answer_with: Callable[[Mapping[str, str]], Answer], options: argparse.Namespace
) -> dict[str, str]:
    paths = overview_paths(options)
    with publishing() as files:
        for flag, path in paths.items():
            pages = {name: told.paths[flag].name for name, told in traces.items()}
            files.write_text(path, render(flag, answer_with(pages)))
    return {flag: str(path) for flag, path in paths.items()}


def _detail_lines(done: list[TraceResult], compared: RankComparison) -> list[str]:
    """For one rank only: the worst straggler, since the others' figures hold their wait for it."""
    late = [straggler.rank.origin.file for _, straggler in compared.stragglers()[:1]]
    shown = next((result for result in done if result.name in late), done[0])
    return [f"In full for {shown.name}; --json has every rank's figures:", *(f"  {line}" for line in shown.lines)]


def _written_lines(first: Told, overviews: dict[str, str], folder: Path, options: argparse.Namespace) -> list[str]:
    views = f"Wrote each view and its report to {folder}. Every self-check passed; the sources are unchanged."
    tables = [str(first.paths[flag]) for flag in TABLE_FLAGS if flag in first.paths]
    lines = [f"Wrote {' and '.join(overviews.values())}, about the whole folder."] * bool(overviews)
    lines += [views] * (not options.tables_only)
    lines += [f"Wrote {', '.join(tables)}, and the like for each other trace."] * bool(tables)
    return lines or ["Nothing was written (--tables-only)."]
