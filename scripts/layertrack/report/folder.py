"""A folder's traces, in a line or a JSON entry each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layertrack.analysis.arrivals import Rank
from layertrack.analysis.ranks import RankComparison
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.report.document import Report
from layertrack.report.words import counted, duration

MOST_TRACES = 32
_MOST_SUBFOLDERS = 6
_MOST_KINDS = 3
_EVIDENCE = {"cadence": "kernel order"}
_KEPT_KEYS = ("output", "report", "stacks", "gpus", "passes_left_out", "notes", "layer_groups", "coverage", "sentences")
_KEPT_IF_ASKED_FOR = ("csv", "html", "markdown", "svg", "breakdown", "comparison", "compared")


@dataclass(frozen=True)
class TraceResult:
    name: str
    status: str
    exit_code: int = 0
    message: tuple[str, ...] = ()  # the lines that say why it has no summary
    summary: Report | None = None
    lines: tuple[str, ...] = ()  # what a run on this trace alone would print
    ranks: tuple[Rank, ...] = ()
    is_own_output: bool = False

    @property
    def is_worker_trace(self) -> bool:
        return bool(self.summary or self.exit_code)


def trace_entry(result: TraceResult) -> Report:
    entry = {"source_file": result.name, "status": result.status, "exit_code": result.exit_code}
    if not (summary := result.summary):
        return entry | {"message": "\n".join(result.message)}
    return entry | {key: summary[key] for key in (*_KEPT_KEYS, *_KEPT_IF_ASKED_FOR) if key in summary}


def folder_lines(results: Sequence[TraceResult], verb: str) -> list[str]:
    done, workers = sum(bool(result.summary) for result in results), sum(result.is_worker_trace for result in results)
    listed = [result for result in results if not result.is_own_output]
    lines = [f"{verb} {done} of {workers} worker traces."]
    lines += [f"  {result.name}: {_in_brief(result)}" for result in listed[:MOST_TRACES]]
    lines += [f"  ({len(listed) - MOST_TRACES} more; --json lists them all.)"] * (len(listed) > MOST_TRACES)
    if own := len(results) - len(listed):
        lines.append(f"  Passed over {own} earlier output{'s' * (own != 1)} of this tool.")
    return lines


def detail_lines(done: Sequence[TraceResult], compared: RankComparison) -> list[str]:
    """For one rank only: the worst straggler, since the others' figures hold their wait for it."""
    stragglers = [straggler for waits in compared.waits for straggler in waits.stragglers]
    worst = max(stragglers, key=lambda straggler: straggler.wait_ns).rank if stragglers else None
    shown = next((result for result in done if any(rank.name == worst for rank in result.ranks)), done[0])
    return [f"In full for {shown.name}; --json has every rank's figures:", *(f"  {line}" for line in shown.lines)]


def subfolder_line(subfolders: Sequence[Path]) -> str:
    more = len(subfolders) - _MOST_SUBFOLDERS
    listed = ", ".join(map(str, subfolders[:_MOST_SUBFOLDERS])) + f" and {more} more" * (more > 0)
    return f"Subfolders are not read, and these hold traces: {listed}. Pass one of them as --trace."


def _in_brief(result: TraceResult) -> str:
    if not (summary := result.summary):
        return f"{result.status} (see stderr)" if result.exit_code else "passed over, not a worker trace"
    stack, gpu = summary["stacks"][0], next(iter(summary["gpus"]), None)
    passes, method = counted(stack["passes"], "pass"), stack["methods"][0]
    words = [f"L{stack['first_layer']}-L{stack['last_layer']}, {passes} by {_EVIDENCE.get(method, method)}"]
    words += [stack["verification"]] * (stack["verification"] != "verified")
    words += [f"{summary['passes_left_out']} left out"] * bool(summary["passes_left_out"])
    words += ["some guides in doubt"] * bool(summary["sentences"]["doubts"])
    if gpu and gpu["lanes"] is not None:
        words.append(f"compact view on {gpu['lanes']} lane{'s' * (gpu['lanes'] != 1)}")
    times = [_layer_times(group) for group in summary["layer_groups"] if group["kinds"]][:1]
    headline = f". {summary['compared']['headline']}" if summary.get("compared") else ""
    return "; ".join([", ".join(words), *times]) + headline


def _layer_times(group: Report) -> str:
    kinds = group["kinds"][:_MOST_KINDS]
    times = [
        duration(kind["median_wall_us"]) + f" ({kind['kind_name'] or 'kind ' + kind['kind']})" * (len(kinds) > 1)
        for kind in kinds
    ]
    phase = f"{group['phase']} " * (group["phase"] != UNKNOWN_PHASE)
    return f"a {phase}layer takes {', '.join(times)}"
