"""A folder of traces against one base: a line and a verdict for each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from layertrack.analysis.comparison import overall
from layertrack.cli.compare import GATE_FAILED
from layertrack.report.blocks import Caveat, Report, Sentence, Table, Topic
from layertrack.report.comparison_sentences import gained, gate_passes
from layertrack.report.folder import TraceResult
from layertrack.report.words import counted, lasting, listed


def sweep_topic(results: Sequence[TraceResult], noun: str) -> tuple[Topic, int]:
    """With the exit code that --fail-above asks for. `noun` is what the traces are: run or rank."""
    workers = [result for result in results if result.is_worker_trace]
    entries = list(map(_entry, workers))
    compared = [result.summary["compared"] for result in workers if result.summary]
    counts = Counter(entry["verdict"] or entry["status"] for entry in entries)
    bases = list(dict.fromkeys(Path(one["base_file"]).name for one in compared))
    against = bases[0] if len(bases) == 1 else "the base"
    tally = ", ".join(f"{count:,} {word}" for word, count in counts.most_common())
    lead = [Sentence(f"{counted(len(entries), noun)} against {against}: {tally}.")]
    failing = [entry["source_file"] for entry in entries if entry["fails"]]
    if compared and (limit := compared[0]["fail_above"]) is not None:
        if failing:
            lead.append(Sentence(f"The gate fails for {listed(failing)}: slower by more than {limit:g}%, or unlike."))
        elif len(compared) == len(entries):
            lead.append(gate_passes(limit))
    pages = {result.name: Path(page).name for result in workers if (page := (result.summary or {}).get("html"))}
    headings = noun, "size", "step before", "step", "change", "verdict"
    table = Table(headings, "<<>>><", list(map(_row, entries)), files=pages)
    caveats, keys = list(_caveats(workers, noun)), {"verdict": overall(counts), "sweep": entries}
    return Topic("What changed", lead, [table], drawn=[table], caveats=caveats, keys=keys), GATE_FAILED * bool(failing)


def _entry(result: TraceResult) -> Report:
    """The figures are those of the pair that decides the verdict, so that a line never contradicts itself."""
    compared = result.summary["compared"] if result.summary else {}
    pair = compared["budgets"][compared["deciding"]] if compared.get("budgets") else {}
    return {
        "source_file": result.name,
        "status": result.status,
        **{key: compared.get(key) for key in ("verdict", "fails", "warnings")},
        **{key: pair.get(key) for key in ("work", "base_us", "us", "change_percent")},
    }


def _row(entry: Report) -> list[str]:
    figures = [""] * 4
    if entry["work"]:
        before_ns, after_ns = 1000 * entry["base_us"], 1000 * entry["us"]
        change = f"{gained(after_ns - before_ns)} ({entry['change_percent']:+.1f}%)"
        figures = [entry["work"], lasting(before_ns), lasting(after_ns), change]
    return [entry["source_file"], *figures, entry["verdict"] or entry["status"]]


def _caveats(results: list[TraceResult], noun: str) -> Iterator[Caveat]:
    """Each once, with the traces that it is about."""
    names: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for caveat in result.summary["caveats"] if result.summary else ():
            names[caveat["label"], caveat["text"]].append(result.name)
    compared = sum(bool(result.summary) for result in results)
    for (label, text), own in names.items():
        about = f"every compared {noun}" if len(own) == compared > 1 else ", ".join(own)
        yield Caveat(label, f"for {about}, {text}")
