"""A folder's traces: a line, a row and a JSON entry for each, and what all their caveats come to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from layertrack.analysis.arrivals import Rank
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.report.blocks import Caveat, Report, Sentence, Table, Topic
from layertrack.report.words import a_or_an, counted, lasting, listed

MOST_TRACES = 32
_MOST_KINDS = 3
_EVIDENCE = {"cadence": "kernel order"}
_KEPT_KEYS = ("output", "report", "stacks", "gpus", "passes_left_out", "notes", "layer_groups", "coverage", "sentences")
_KEPT_IF_PRESENT = ("csv", "html", "markdown", "svg", "breakdown", "comparison", "compared", "steps", "caveats")
_FIGURES = re.compile(r"[\d.,]+(?: [um]?s\b)?")


@dataclass(frozen=True)
class TraceResult:
    name: str
    status: str
    exit_code: int = 0
    message: tuple[str, ...] = ()  # the lines that say why it has no summary
    summary: Report | None = None
    steps: Sequence[Report] = ()  # of a refused trace: they need no layers
    lines: tuple[str, ...] = ()  # what a run on this trace alone would print
    ranks: tuple[Rank, ...] = ()
    is_own_output: bool = False

    @property
    def is_worker_trace(self) -> bool:
        return bool(self.summary or self.exit_code)


def traces_topic(results: Sequence[TraceResult], verb: str, pages: Mapping[str, str], told: set[str]) -> Topic:
    """`pages` names each trace's own file of this format. Caveats with a label in `told` are said of the whole."""
    shown = [result for result in results if not result.is_own_output]
    summaries = {result.name: result.summary for result in shown if result.summary}
    workers = sum(result.is_worker_trace for result in shown)
    count = f"{verb} {len(summaries)} of {workers} worker traces."
    if own := len(results) - len(shown):
        count += f" Passed over {counted(own, 'earlier output')} of this tool."
    lines = [f"{result.name}: {_in_brief(result)}" for result in shown[:MOST_TRACES]]
    lines += [f"({len(shown) - MOST_TRACES} more; --json lists them all.)"] * (len(shown) > MOST_TRACES)
    rows = [[result.name, _in_brief(result)] for result in shown]
    caveats = [
        Caveat(label, text)
        for label in dict.fromkeys(one["label"] for summary in summaries.values() for one in summary["caveats"])
        if label not in told
        for text in _merged(
            [(name, one["text"]) for name, own in summaries.items() for one in own["caveats"] if one["label"] == label],
            len(summaries),
        )
    ]
    return Topic(
        "Traces",
        brief=[Sentence(count), *(Sentence(line, style="item") for line in lines)],
        full=[Sentence(count), Table(("trace", "in brief"), "<<", rows, files=pages)] if pages else (),
        caveats=caveats,
        keys={"traces": list(map(_entry, shown))},
    )


def notes_of(results: Sequence[TraceResult]) -> list[str]:
    summaries = {result.name: result.summary for result in results if result.summary}
    return _merged([(name, note) for name, own in summaries.items() for note in own["notes"]], len(summaries))


def _merged(said: Iterable[tuple[str, str]], traces: int) -> list[str]:
    """Each trace's name and what it says. Those that differ only in their figures are said once, in the first's."""
    alike: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, text in said:
        alike[_FIGURES.sub("0", text)].setdefault(name, text)
    merged = []
    for texts in alike.values():
        (first, text), *others = texts.items()
        if len(set(texts.values())) > 1:
            where = f"in {first}, and with other figures in {listed([name for name, _ in others])}"
        else:
            where = "in every trace" if len(texts) == traces > 1 else f"in {listed(list(texts))}"
        merged.append(f"{text} ({where.replace('in', 'In', 1)}.)")
    return merged


def packed_caveat(archives: Sequence[Path]) -> Caveat:
    names = listed([path.name for path in archives])
    return Caveat("packed", f"archives are not read: {names}. Unpack those that hold ranks, and run this again.")


def subfolder_line(subfolders: Sequence[Path]) -> str:
    names = listed(list(map(str, subfolders)))
    return f"Subfolders are not read, and these hold traces: {names}. Pass one of them as --trace."


def _entry(result: TraceResult) -> Report:
    entry = {"source_file": result.name, "status": result.status, "exit_code": result.exit_code}
    if not (summary := result.summary):
        return entry | {"message": "\n".join(result.message), "steps": list(result.steps)}
    return entry | {key: summary[key] for key in (*_KEPT_KEYS, *_KEPT_IF_PRESENT) if key in summary}


def _in_brief(result: TraceResult) -> str:
    """Of one stack alone: that of the group with the most time."""
    if not (summary := result.summary):
        return f"{result.status} (see stderr)" if result.exit_code else "passed over, not a worker trace"
    groups, stacks = summary["layer_groups"], summary["stacks"]
    same = ("pid", "stack", "direction")
    pairs = ((stack, group) for group in groups for stack in stacks if all(stack[key] == group[key] for key in same))
    stack, group = next(pairs, (stacks[0], None))
    others = len({one["stack"] for one in stacks}) - 1
    passes, method = counted(stack["passes"], "pass"), stack["methods"][0]
    layers = f"L{stack['first_layer']}-L{stack['last_layer']}" + f" of {stack['stack']}" * bool(others)
    clauses = [f"{layers}, {passes} by {_EVIDENCE.get(method, method)}", *(_times(group) if group else ())]
    clauses += [counted(others, "more stack")] * bool(others)
    clauses += [f"compact view on {counted(gpu['lanes'], 'lane')}" for gpu in summary["gpus"][:1] if gpu["lanes"]]
    return "; ".join(clauses)


def _times(group: Report) -> list[str]:
    kinds = group["kinds"][:_MOST_KINDS]
    times = [
        lasting(1000 * kind["median_wall_us"]) + f" ({kind['kind_name'] or 'kind ' + kind['kind']})" * (len(kinds) > 1)
        for kind in kinds
    ]
    phase = f"{group['phase']} " * (group["phase"] != UNKNOWN_PHASE)
    step = [f"a step takes {lasting(1000 * group['step']['total_us'])}"] if group["step"] else []
    return step + [f"{a_or_an(phase + 'layer')} takes {', '.join(times)}"] * bool(times)
