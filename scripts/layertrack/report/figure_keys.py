"""The figures as the report holds them: times in microseconds, with the sentences that go with them."""

from __future__ import annotations

from itertools import islice
from statistics import median
from typing import Any

from layertrack.analysis.budget import Coverage, Step, Work
from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.measure import Measured
from layertrack.analysis.names import distinct_briefs
from layertrack.analysis.outliers import Outlier, own_time_ns
from layertrack.analysis.stalls import Stall
from layertrack.analysis.typical import Typical
from layertrack.evidence.model import short_name
from layertrack.report import sentences
from layertrack.report.label_sentences import doubts_sentence
from layertrack.report.words import us

Report = dict[str, Any]
_MOST_OUTSIDE = 8
_MOST_STALLS = 100


def figure_keys(figures: Figures) -> Report:
    stalls = [(number, stall) for number, group in enumerate(figures.groups) for stall in group.stalls]
    stalls.sort(key=lambda entry: -entry[1].idle_ns)
    worst_groups = [figures.groups[number] for number in dict.fromkeys(number for number, _ in stalls)]
    said = (sentence for group in worst_groups for sentence in sentences.stall_sentences(group))
    heads = [_head(group, figures) for group in figures.groups]
    return {
        "coverage": [_coverage(coverage, figures) for coverage in figures.coverage],
        "layer_groups": [head | _layer_group(group) for head, group in zip(heads, figures.groups, strict=True)],
        "breakdown": [head | _breakdown(group) for head, group in zip(heads, figures.groups, strict=True)],
        "stalls": [_stall(number, stall) for number, stall in stalls[:_MOST_STALLS]],
        "stall_count": len(stalls),
        "sentences": {"doubts": doubts_sentence(figures), "stalls": list(islice(said, 8))},
    }


def _head(group: Group, figures: Figures) -> Report:
    first = group.first
    return {
        "pid": first.pid,
        "stack": first.stack,
        "direction": first.direction,
        "phase": first.phase,
        "method": first.method,
        "batch_size": group.size.batch,
        "tokens": group.size.tokens,
        "title": sentences.group_title(group, figures),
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
    layers = [_across_passes(rows, group) for rows in group.layers.values()]
    return {
        "passes": len(group.passes),
        "pass_indexes": [found.index for found in group.passes],
        "doubts": group.doubts,
        "kinds": [_kind(kind, group) for kind in group.kinds],
        "layers": layers,
        "slowest": [layer["layer_id"] for layer in sorted(layers, key=lambda layer: -layer["median_wall_us"])[:3]],
        "compared": group.widest_share is not None,
        "verdict": sentences.verdict(group),
        "outliers": [_outlier(outlier, group) for outlier in group.outliers],
    }


def _across_passes(rows: list[Measured], group: Group) -> Report:
    walls_ns = [row.wall_ns for row in rows]
    return {
        "layer_id": rows[0].layer_id,
        "kind": group.letter_of(rows[0].layer_id),
        "median_wall_us": us(median(walls_ns)),
        "min_wall_us": us(min(walls_ns)),
        "max_wall_us": us(max(walls_ns)),
        "spread_us": us(max(walls_ns) - min(walls_ns)),
        "median_kernel_us": us(median(row.kernel_ns for row in rows)),
        "median_idle_us": us(median(row.uncovered_ns for row in rows)),
        "median_communication_us": us(median(row.communication_ns for row in rows)),
        "median_compute_us": us(median(row.kernel_ns - row.communication_ns for row in rows)),
        "median_own_us": us(own_time_ns(rows)),
    }


def _kind(kind: Kind, group: Group) -> Report:
    return {
        "kind": kind.letter,
        "kind_name": kind.name,
        "layer_ids": list(kind.layers),
        "kernels": kind.typical.make_up.kernels,
        "median_wall_us": us(kind.median_wall_ns),
        "median_kernel_us": us(median(median(row.kernel_ns for row in rows) for rows in kind.layers.values())),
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
        "sentence": sentences.outlier_sentence(outlier, group),
    }


def _breakdown(group: Group) -> Report:
    return {
        "passes": [found.index for found in group.passes],
        "kinds": [kind_keys(kind) for kind in group.kinds if kind.typical.positions],
    }


def kind_keys(kind: Kind) -> Report:
    return {"kind": kind.letter, "kind_name": kind.name, "title": sentences.kind_title(kind), **_typical(kind.typical)}


def _typical(typical: Typical) -> Report:
    briefs = distinct_briefs(typical.make_up.names)
    return {
        "sentence": sentences.layer_sentence(typical),
        "layer_ids": typical.layer_ids,
        "samples": typical.samples,
        "wall_us": us(typical.wall_ns),
        "idle_us": us(typical.idle_ns),
        "other_work_us": us(typical.other_work_ns),
        "exposed_communication_us": us(typical.exposed_communication_ns),
        "parts": {part: us(time_ns) for part, time_ns in typical.parts_ns().items()},
        "parts_source": typical.parts_source,
        "parts_sentence": sentences.PARTS_SOURCES[typical.parts_source],
        "kernels": [
            {
                "name": position.name,
                "short_name": briefs[position.name],
                "part": position.part,
                "role": position.role,
                "module": position.module,
                "lane": position.lane,
                "start_us": position.start_ns / 1000,
                "duration_us": position.duration_ns / 1000,
                "early_us": position.early_ns / 1000,
                "own_us": position.own_ns / 1000,
                "own_p10_us": position.own_p10_ns / 1000,
                "own_p90_us": position.own_p90_ns / 1000,
            }
            for position in typical.positions
        ],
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
        "warm_up": stall.is_warm_up,
        "sentence": sentences.stall_sentence(stall),
    }
