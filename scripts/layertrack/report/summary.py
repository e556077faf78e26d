"""A result in a few lines, or in one bounded JSON object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from layertrack.analysis.figures import Figures, Group
from layertrack.analysis.names import brief
from layertrack.analysis.parts import INFERRED
from layertrack.report import sentences
from layertrack.report.document import Report
from layertrack.report.label_sentences import doubts_sentence, evidence_sentences, gpu_sentence, stack_sentence
from layertrack.report.result import Result
from layertrack.report.words import capitalised, counted, lasting, more, percent

_MOST = 8
_MOST_GROUPS = 3
_MOST_KINDS = 4
_MOST_TABLES = 6
_LONG_LISTS = ("layers", "labelled_passes", "sample_pass", "kernel_names", "breakdown")


def summary_json(report: Report, *, breakdown: bool = False) -> Report:
    summary = {key: value for key, value in report.items() if key not in _LONG_LISTS}
    summary["guides"] = len(report["layers"])
    summary["passes_labelled"] = len(report["labelled_passes"])
    summary["passes_left_out"] = len(report["left_out"])
    for key in ("gpus", "stacks", "left_out", "notes", "coverage", "stalls"):
        summary[key] = report[key][: 2 * _MOST]
    summary["layer_groups"] = [
        {key: value[:_MOST] if isinstance(value, list) else value for key, value in group.items() if key != "layers"}
        for group in report["layer_groups"][:_MOST_GROUPS]
    ]
    summary["groups"] = len(report["layer_groups"])
    if breakdown:
        summary["breakdown"] = [{**one, "kinds": one["kinds"][: 2 * _MOST]} for one in report["breakdown"][: 2 * _MOST]]
    return summary


def summary_lines(result: Result, *, breakdown: bool = False, times: bool = True) -> list[str]:
    lines = [*_stack_lines(result), *_left_out_lines(result), *filter(None, [doubts_sentence(result.figures)])]
    lines += [*map(gpu_sentence, result.gpus[:_MOST]), *more(len(result.gpus) - _MOST, "GPUs")]
    if result.lanes:
        lines.append("  Lanes are not streams, and nothing ran faster: every time is as recorded.")
    if times:
        lines += [*_coverage_lines(result.figures, breakdown), *_time_lines(result.figures, breakdown)]
    if repairs := result.trace.layout.repairs:
        listed = ", ".join(f"{kind} x{count:,}" for kind, count in repairs.items())
        lines.append(f"Repairs to the copy's JSON: {sum(repairs.values()):,} ({listed}).")
    lines += [f"Note: {note}" for note in result.notes[:_MOST]]
    return [line.replace("\n", "\\n") for line in lines]


def _stack_lines(result: Result) -> Iterator[str]:
    for row in islice(result.figures.rows, _MOST):
        yield stack_sentence(row, result)
        yield from (f"  {sentence}" for sentence in evidence_sentences(row))
    yield from more(len(result.figures.rows) - _MOST, "rows of guides")


def _left_out_lines(result: Result) -> Iterator[str]:
    reasons, advised = Counter(entry.reason for entry in result.left_out), set()
    for reason, count in reasons.most_common(4):
        first = next(entry for entry in result.left_out if entry.reason == reason)
        start_ms = result.trace.relative_ms(first.start_ns)
        yield f"Left out: {counted(count, 'pass')}, from {start_ms:,.1f} ms: {reason}."
        if first.advice and first.advice not in advised:
            advised.add(first.advice)
            yield f"  {first.advice}"
    yield from more(len(reasons) - 4, "reasons")


def _coverage_lines(figures: Figures, breakdown: bool) -> Iterator[str]:
    for coverage in sorted(figures.coverage, key=lambda one: one.share)[:2]:
        yield sentences.coverage_sentence(coverage, figures)
        steps = [group.step for group in figures.groups if group.first.pid == coverage.pid]
        largest = sentences.largest_work(coverage.outside, _MOST if breakdown else 3)
        if largest and (breakdown or not steps[0] or coverage.share < 0.5):
            yield f"  Largest outside the guides: {largest}."
        if largest and breakdown:
            events = counted(sum(work.launches for work in coverage.outside), "GPU event")
            yield f"  In the whole trace, {lasting(coverage.busy_ns - coverage.guided_ns)} in {events} has no guide."


def shown_groups(figures: Figures) -> list[Group]:
    """The longest of each phase and direction first, so that many sizes of one do not crowd out another."""
    firsts: dict[tuple[str, str], int] = {}
    for at, group in enumerate(figures.groups):
        firsts.setdefault((group.first.phase, group.first.direction), at)
    chosen = list(dict.fromkeys([*firsts.values(), *range(min(_MOST_GROUPS, len(figures.groups)))]))[:_MOST_GROUPS]
    return [figures.groups[at] for at in sorted(chosen)]


def _time_lines(figures: Figures, breakdown: bool) -> Iterator[str]:
    shown, tables = shown_groups(figures), _MOST_TABLES if breakdown else 0
    for at, group in enumerate(shown):
        allowed = tables - (len(shown) - at - 1)  # each later group keeps one
        yield from _group_lines(group, figures, max(allowed, 0))
        tables -= min(max(allowed, 0), len(group.kinds), _MOST_KINDS)
    if rest := [group for group in figures.groups if not any(group is one for one in shown)]:
        yield other_groups_sentence(rest, figures)
        if stalled := [group for group in rest if group.stalls]:
            worst = max(stalled, key=lambda group: max(stall.idle_ns for stall in group.stalls))
            yield f"  {capitalised(sentences.group_title(worst, figures))}. {next(sentences.stall_sentences(worst))}"
    if breakdown and any(kind.typical.positions for group in shown for kind in group.kinds):
        from layertrack.report.breakdown import METHOD

        yield METHOD


def other_groups_sentence(rest: list[Group], figures: Figures) -> str:
    share = sum(group.total_ns for group in rest) / (sum(group.total_ns for group in figures.groups) or 1)
    passes = counted(sum(len(group.passes) for group in rest), "pass")
    return (
        f"Not shown: {passes} of other sizes, stacks or GPUs, in {counted(len(rest), 'group')}, "
        f"with {percent(share)} of the layers' time. The report and --csv have them."
    )


def _group_lines(group: Group, figures: Figures, tables: int) -> Iterator[str]:
    yield f"{capitalised(sentences.group_title(group, figures))}: {sentences.budget_sentence(group)}"
    if group.step and (largest := sentences.largest_work(group.step.outside, 5 if tables else 3)):
        yield f"  Largest outside the layers: {largest}."
    kinds = group.kinds_by_time()
    for at, kind in enumerate(kinds[:_MOST_KINDS]):
        times = sentences.layer_sentence(kind.typical) if kind.typical.positions else lasting(kind.median_wall_ns)
        remarks = ["parts inferred"] * (kind.typical.parts_source == INFERRED)
        remarks += [f"has {brief(name)}" for name in group.telling_kernels(kind)[:1] if not kind.name]
        aside = f" ({'; '.join(remarks)})" if remarks and at >= tables else ""
        yield f"  {sentences.kind_title(kind)}: {times}{aside}."
        if at < tables:
            from layertrack.report.breakdown import table_lines

            yield from (f"    {line}" for line in table_lines(kind.typical))
    yield from (f"  {line}" for line in more(len(kinds) - _MOST_KINDS, "kinds"))
    yield f"  {sentences.verdict(group)}"
    yield from (f"  Outlier: {sentences.outlier_sentence(outlier, group)}" for outlier in group.outliers[:3])
    yield from (f"  {sentence}" for sentence in islice(sentences.stall_sentences(group), 3))
    yield f"  {sentences.exactness(group)}"
