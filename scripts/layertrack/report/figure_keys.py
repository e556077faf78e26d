"""The figures as the report holds them: times in microseconds, with the sentences that go with them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from layertrack.analysis.budget import Coverage, Step, Work
from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.outliers import Difference, Outlier
from layertrack.analysis.stalls import Recurring, Stall
from layertrack.kernel_names import short_name
from layertrack.report import sentences
from layertrack.report.blocks import Report, Topic
from layertrack.report.caveats import doubts_of
from layertrack.report.typical import PARTS_SOURCES, kernel_rows
from layertrack.report.words import us

_MOST_OUTSIDE = 8
_MOST_STALLS = 100


def figure_keys(figures: Figures, topics: Sequence[Topic]) -> Report:
    stalls = [(number, stall) for number, group in enumerate(figures.groups) for stall in group.stalls]
    stalls.sort(key=lambda entry: -entry[1].idle_ns)
    worst_groups = [figures.groups[number] for number in dict.fromkeys(number for number, _ in stalls)]
    said = (sentence.text for group in worst_groups for sentence in sentences.stall_sentences(group))
    heads = list(map(_head, figures.groups, sentences.group_titles(figures)))
    breakdown = [head | _breakdown(group) for head, group in zip(heads, figures.groups, strict=True)]
    for topic in topics:
        if topic.group is not None:
            entry = breakdown[topic.group]
            for own in [kind for kind in entry["kinds"] if kind["kind"] == topic.kind] if topic.kind else [entry]:
                own.update(topic.keys)
    doubts = doubts_of(figures)
    return {
        "coverage": [_coverage(coverage, figures) for coverage in figures.coverage],
        "layer_groups": [head | _layer_group(group) for head, group in zip(heads, figures.groups, strict=True)],
        "breakdown": breakdown,
        "stalls": [_stall(number, stall) for number, stall in stalls[:_MOST_STALLS]],
        "stall_count": len(stalls),
        "sentences": {"doubts": doubts and doubts.sentence, "stalls": list(islice(said, 8))},
    }


def _head(group: Group, title: str) -> Report:
    first = group.first
    return {
        "pid": first.pid,
        "stack": first.stack,
        "direction": first.direction,
        "phase": first.phase,
        "method": first.method,
        "batch_size": group.size.batch,
        "tokens": group.size.tokens,
        "title": title,
        "figures": sentences.exactness(group),
        "budget": sentences.budget_sentence(group),
        "layers_us": us(group.layers_ns),
        "step": group.step and _step(group.step),
    }


def _step(step: Step) -> Report:
    return {
        "total_us": us(step.total_ns),
        "layers_us": us(step.layers_ns),
        "layers_idle_us": us(step.layers_idle_ns),
        "outside_busy_us": us(step.outside_busy_ns),
        "outside_idle_us": us(step.outside_idle_ns),
        "steps": len(step.totals_ns),
        "outside": _outside(step.outside),
    }


def _outside(outside: list[Work]) -> list[Report]:
    return [
        {"name": work.name, "short_name": sentences.work_name(work), "us": us(work.own_ns), "count": work.launches}
        for work in outside[:_MOST_OUTSIDE]
    ]


def _coverage(coverage: Coverage, figures: Figures) -> Report:
    return {
        "pid": coverage.pid,
        "span_us": us(coverage.span_ns),
        "busy_us": us(coverage.busy_ns),
        "guided_us": us(coverage.guided_ns),
        "share": round(coverage.share, 4),
        "outside": _outside(coverage.outside),
        "sentence": sentences.coverage_sentence(coverage, figures),
    }


def _layer_group(group: Group) -> Report:
    layers = [_across_passes(layer_id, group) for layer_id in group.medians]
    slowest = sorted(group.medians, key=lambda layer_id: -group.medians[layer_id].wall_ns)[:3]
    return {
        "passes": len(group.passes),
        "pass_indexes": [found.index for found in group.passes],
        "doubts": group.doubts,
        "kinds": [_kind(kind, group) for kind in group.kinds],
        "layers": layers,
        "slowest": slowest,
        "why_slowest": list(map(_difference, filter(None, map(group.difference, slowest)))),
        "recurring_idle": list(map(_recurring, group.recurring)),
        "compared": group.widest_share is not None,
        "verdict": sentences.verdict(group).text,
        "outliers": [_outlier(outlier, group) for outlier in group.outliers],
    }


def _across_passes(layer_id: int, group: Group) -> Report:
    times, kind = group.medians[layer_id], group.kind_of.get(layer_id)
    return {
        "layer_id": layer_id,
        "kind": group.letter_of(layer_id),
        "median_wall_us": us(times.wall_ns),
        "min_wall_us": us(times.shortest_wall_ns),
        "max_wall_us": us(times.longest_wall_ns),
        "spread_us": us(times.longest_wall_ns - times.shortest_wall_ns),
        "median_kernel_us": us(times.kernel_ns),
        "median_idle_us": us(times.uncovered_ns),
        "median_communication_us": us(times.communication_ns),
        "median_compute_us": us(times.local_kernel_ns),
        "median_own_us": us(times.busy_ns),
        "median_own_idle_us": us(times.idle_ns),
        "median_other_work_us": us(times.other_work_ns),
        "usual_own_us": us((kind.peers.usual if kind and kind.is_comparable else times).busy_ns),
    }


def _difference(difference: Difference) -> Report:
    return {
        "layer_id": difference.layer_id,
        "us": us(difference.time_ns),
        "excess_us": us(difference.excess_ns),
        "nature": difference.nature,
        "kernel": difference.kernel,
        "added_us": us(difference.added_ns),
    }


def _recurring(wait: Recurring) -> Report:
    return {
        "layer_ids": wait.layer_ids,
        "idle_us": us(wait.idle_ns),
        "usual_idle_us": us(wait.usual_ns),
        "passes": wait.passes,
        "of_passes": wait.of_passes,
        "cause": wait.cause and wait.cause.name,
        "sentence": sentences.recurring_sentence(wait).text,
    }


def _kind(kind: Kind, group: Group) -> Report:
    return {
        "kind": kind.letter,
        "kind_name": kind.name,
        "layer_ids": list(kind.layers),
        "kernels": kind.typical.make_up.kernels,
        "median_wall_us": us(kind.median_wall_ns),
        "median_kernel_us": us(kind.peers.usual.kernel_ns),
        "own_kernels": [short_name(name) for name in group.telling_kernels(kind)[:3]],
    }


def _outlier(outlier: Outlier, group: Group) -> Report:
    return {
        "layer_id": outlier.layer_id,
        "kind": outlier.kind,
        "ratio": round(outlier.ratio, 2),
        "excess_us": us(outlier.excess_ns),
        "cause": "host time" if outlier.cause is None else short_name(outlier.cause),
        "cause_kernel": outlier.cause,
        "cause_excess_us": us(outlier.cause_excess_ns),
        "passes": outlier.passes,
        "of_passes": outlier.of_passes,
        "sentence": sentences.outlier_sentence(outlier, group).text,
    }


def _breakdown(group: Group) -> Report:
    return {
        "passes": [found.index for found in group.passes],
        "kinds": [kind_keys(kind) for kind in group.kinds if kind.typical.positions],
    }


def kind_keys(kind: Kind) -> Report:
    typical = kind.typical
    return {
        "kind": kind.letter,
        "kind_name": kind.name,
        "title": sentences.kind_title(kind),
        "sentence": sentences.layer_sentence(typical),
        "layer_ids": typical.layer_ids,
        "samples": typical.samples,
        "wall_us": us(typical.wall_ns),
        "idle_us": us(typical.idle_ns),
        "other_work_us": us(typical.other_work_ns),
        "exposed_communication_us": us(typical.exposed_communication_ns),
        "parts": {part: us(time_ns) for part, time_ns in typical.parts_ns().items()},
        "parts_source": typical.parts_source,
        "parts_sentence": PARTS_SOURCES[typical.parts_source],
        "kernels": [row._asdict() for row in kernel_rows(typical)],
    }


def _stall(group_number: int, stall: Stall) -> Report:
    found = stall.row.guide.source
    return {
        "group": group_number,
        "pid": found.pid,
        "stack": found.stack,
        "direction": found.direction,
        "pass_index": found.index,
        "layer_id": stall.row.layer_id,
        "idle_us": us(stall.idle_ns),
        "usual_idle_us": us(stall.usual_ns),
        "host_call": stall.host_call,
        "cause": stall.cause and stall.cause.name,
        "warm_up": stall.is_warm_up,
        "sentence": sentences.stall_sentence(stall),
    }
