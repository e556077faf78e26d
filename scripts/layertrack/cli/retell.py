"""Add a topic to the files of a trace in a folder: who waits for whom is known only when all have been written."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from layertrack.cli.job import Told
from layertrack.cli.outputs import render
from layertrack.report.blocks import Report, Topic
from layertrack.report.document import report_pieces
from layertrack.report.stored import answer_keys


def retell(told: Told, topic: Topic) -> None:
    """The topic has only a lead, caveats and keys. Only files that this run has just written are replaced."""
    topics = list(told.answer.topics)
    topics.insert(next((at for at, one in enumerate(topics) if one.group is not None), len(topics)), topic)
    answer = told.answer._replace(topics=topics)
    if path := told.paths.get("report"):
        _replace(path, _amended(path, answer_keys(answer) | dict(topic.keys)))
    if path := told.paths.get("html"):
        from layertrack.report.page_parts.summary import render_header

        before, _, rest = path.read_bytes().decode().partition("<header>")
        _replace(path, [before, render_header(answer, told.report), rest.partition("</header>")[2]])
    for flag in told.paths.keys() & {"markdown", "svg"}:
        _replace(told.paths[flag], [render(flag, answer)])


def _amended(report: Path, keys: Report) -> Iterator[str]:
    """With new values for keys that it has. Each key opens a line, so the rest need not be parsed."""
    is_kept = True
    with report.open(encoding="utf-8", newline="\n") as lines:
        for line in lines:
            if line.startswith('  "'):
                key = line.split('"', 2)[1]
                if not (is_kept := key not in keys):
                    yield "".join(report_pieces({key: keys[key]})).removeprefix("{\n").removesuffix("\n}\n") + ",\n"
            if is_kept:
                yield line


def _replace(path: Path, pieces: Iterable[str]) -> None:
    with TemporaryDirectory(dir=path.parent, prefix=".") as folder:  # which only its owner can read
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.writelines(piece.encode(errors="backslashreplace") for piece in pieces)
        shutil.copymode(path, draft)
        draft.replace(path)
