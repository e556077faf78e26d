"""A report of the first release, given the keys that the page reads. It had no budgets, typical layers or sentences."""

from __future__ import annotations

from layertrack.report.page_parts.markup import duration
from layertrack.report.page_parts.passes import Record, gpu_title, phase_of, stack_key, stack_title
from layertrack.report.words import counted

_NOTE = "An earlier release wrote this report. Label the source again to see the step's budget and the typical layer."


def with_current_keys(report: Record) -> Record:
    if "breakdown" in report:
        return report
    places = {_group_key(group): place for place, group in enumerate(report["layer_groups"])}
    return report | {
        "layers": [_layer(layer) for layer in report["layers"]],
        "labelled_passes": [one | {"group": places.get(_group_key(one))} for one in report["labelled_passes"]],
        "layer_groups": [_group(group, report) for group in report["layer_groups"]],
        "breakdown": [{"budget": None, "step": None, "kinds": []} for _ in report["layer_groups"]],
        "stacks": [_stack(stack, report) for stack in report["stacks"]],
        "gpus": [_gpu(gpu) for gpu in report["gpus"]],
        "coverage": [],
        "stalls": [],
        "kernel_names": [],
        "sentences": {"doubts": None, "age": _NOTE if report["layers"] else None},
    }


def _group_key(record: Record) -> tuple[object, ...]:
    return *stack_key(record), record["phase"], record["method"]


def _layer(layer: Record) -> Record:
    return layer | {"busy_us": layer["wall_us"], "doubt": None, "own_us": None}


def _group(group: Record, report: Record) -> Record:
    """Its layers were judged on wall time, which so stands in for own time."""
    compared = any(len(kind["layer_ids"]) > 2 for kind in group["kinds"])
    verdict = "Layers were compared by wall time, which includes idle time."
    return group | {
        "title": ", ".join(
            filter(None, [stack_title(group, report), phase_of(group), counted(group["passes"], "pass")])
        ),
        "verdict": verdict if compared else "Layers were not compared: no kind has three of them.",
        "layers": [layer | {"median_own_us": layer["median_wall_us"]} for layer in group["layers"]],
        "outliers": [_outlier(outlier) for outlier in group["outliers"]],
        "is_wall_time": True,
    }


def _outlier(outlier: Record) -> Record:
    sentence = (
        f"L{outlier['layer_id']} takes {outlier['ratio']:.2f}x its kind (+{duration(outlier['excess_us'])}); "
        f"{outlier['cause']} adds {duration(outlier['cause_excess_us'])}."
    )
    return outlier | {"sentence": sentence, "cause_kernel": None}


def _stack(stack: Record, report: Record) -> Record:
    layers = f"L{stack['first_layer']}-L{stack['last_layer']} of {stack_title(stack, report)}"
    return stack | {"sentence": f"Labelled {layers}: {counted(stack['passes'], 'pass')}.", "how": stack["evidence"]}


def _gpu(gpu: Record) -> Record:
    name = " · ".join(filter(None, [gpu_title(gpu), gpu["name"]]))
    lanes = "" if gpu["lanes"] is None else f", drawn on {counted(gpu['lanes'], 'lane')}"
    overlap = f" In the source {gpu['hidden_in_source']:,} overlap another on their stream."
    sentence = f"{name}: {counted(gpu['events'], 'event')} on {counted(gpu['streams'], 'stream')}{lanes}."
    return gpu | {"sentence": sentence + overlap * bool(gpu["hidden_in_source"])}
