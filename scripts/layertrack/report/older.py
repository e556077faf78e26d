"""Reports of earlier releases. The first had no budgets, typical layers or sentences, and the second no topics."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from layertrack.analysis.outliers import FEWEST_TO_COMPARE
from layertrack.report.blocks import Answer, Bar, Block, Caveat, Heading, Link, Picture, Report, Sentence, Table, Topic
from layertrack.report.caveats import left_out_caveats, partial_caveat, verification_caveats
from layertrack.report.page_parts.passes import gpu_title, phase_of, stack_key, stack_title
from layertrack.report.sentences import HOST_TIME, TOO_FEW_ALIKE
from layertrack.report.typical import METHOD, KernelRow, kernel_blocks, strip_from
from layertrack.report.words import capitalised, counted, lasting, more

_NOTE = "An earlier release wrote this report. Label the source again to see the step's budget and the typical layer."
_MOST, _MOST_KINDS, _MOST_GROUPS = 12, 6, 48


def answer_in(report: Report) -> Answer:
    stacks, doubts = report["stacks"], report["sentences"]["doubts"]
    caveats = [partial_caveat("the trace is damaged")] * report["partial"]
    caveats += verification_caveats({stack["verification"] for stack in stacks})
    caveats += [Caveat("in doubt", doubts.partition(": ")[2])] if doubts else []
    caveats += left_out_caveats(report["left_out"])
    caveats += [HOST_TIME] * any(stack["time_base"] == "host" for stack in stacks)
    labels = [text for stack in stacks[:_MOST] for text in (stack["sentence"], *stack["how"][:4])]
    topics = [
        *([_comparison(report)] if report.get("compared") else []),
        Topic("The GPUs compared", full=_said(*report["sentences"].get("ranks", []))),
        *(_group_topic(report, place) for place in range(min(len(report["layer_groups"]), _MOST_GROUPS))),
        Topic("The whole capture", full=[one for own in report["coverage"][:_MOST] for one in _with_outside(own)]),
        Topic("What was labelled", full=_said(*labels, *more(len(stacks) - _MOST, "stacks")), caveats=caveats),
    ]
    return Answer(report["source_file"], topics)


def _said(*texts: str | None) -> list[Sentence]:
    return [Sentence(text.strip()) for text in texts if text]


def _lasting(time_us: float) -> str:
    return lasting(1000 * time_us)


def _with_outside(record: Report) -> list[Block]:
    """Of a step or of a whole GPU."""
    rows = [[_lasting(work["us"]), work["short_name"]] for work in record["outside"]]
    names = {work["name"]: work["short_name"] for work in record["outside"]}
    return [*_said(record.get("sentence")), Table(["time", "work"], "><", rows, names, folded="Largest outside")]


def _group_topic(report: Report, place: int) -> Topic:
    group, breakdown = report["layer_groups"][place], report["breakdown"][place]
    blocks: list[Block] = [*_said(breakdown["budget"])]
    if step := breakdown["step"]:
        idle_us = step["layers_idle_us"] + step["outside_idle_us"]
        shares = {"layers": step["layers_us"] - step["layers_idle_us"], "other": step["outside_busy_us"]}
        blocks += [Bar({name: 1000 * time_us for name, time_us in (shares | {"idle": idle_us}).items()})]
        blocks += _with_outside(step)
    blocks += _said(group["figures"], group["verdict"])
    found = [*group["outliers"], *(stall for stall in report["stalls"] if stall["group"] == place)]
    blocks += [Sentence(one["sentence"], {}, "item", one["layer_id"], one.get("pass_index")) for one in found[:_MOST]]
    blocks += _said(*more(len(found) - _MOST, "findings"))
    for kind in sorted(breakdown["kinds"], key=lambda kind: -len(kind["layer_ids"]) * kind["wall_us"])[:_MOST_KINDS]:
        blocks += [Heading(f"{kind['title']}: {kind['sentence']}"), *kernel_blocks(_rows(kind), kind["idle_us"])]
        blocks.append(Sentence(kind["parts_sentence"], style="aside"))
    title = group["title"] if group["title"].startswith(group["stack"]) else capitalised(group["title"])
    return Topic(title, full=blocks, method=[Sentence(METHOD, style="aside")] * bool(breakdown["kinds"]), group=place)


def _rows(layer: Report) -> list[KernelRow]:
    return [KernelRow(**kernel) for kernel in layer["kernels"]]


def _comparison(report: Report) -> Topic:
    compared, blocks = report["compared"], list[Block]()
    for at, budget in enumerate(compared["budgets"][:_MOST_KINDS]):
        blocks += [Heading(budget["title"]), _changes([(row["what"], row) for row in budget["rows"]])]
        for entry in [entry for entry in report["comparison"] if entry["budget"] == at][:_MOST_KINDS]:
            blocks += _compared_kind(entry)
    return Topic(
        f"What changed from {compared['base_file']}",
        lead=_said(compared["headline"]),
        full=[*blocks, *_said(*compared["unmatched"][:_MOST], compared["method"])],
        caveats=[Caveat("unlike runs", warning) for warning in compared["warnings"][:_MOST]],
    )


def _changes(rows: list[tuple[str, Report]]) -> Table:
    cells = [[text, *map(_lasting, (row["base_us"], row["us"], row["us"] - row["base_us"]))] for text, row in rows]
    return Table(["", "before", "after", "change"], "<>>>", cells, has_total=True)


def _place(position: int | None) -> list[int]:
    return [] if position is None else [position]


def _compared_kind(entry: Report) -> Iterator[Block]:
    before, after, kernels = _rows(entry["base_layer"]), _rows(entry["layer"]), entry["kernels"]
    names = {row.name: row.short_name for row in (*before, *after)}
    links = [
        Link(_place(one["base_position"]), _place(one["position"]), one["us"] > one["base_us"])
        for one in kernels
        if one["status"] != "same"
    ]
    yield Sentence(f"{entry['title']}: {entry['sentence']}")
    yield Picture([strip_from(before, "Before"), strip_from(after, "After")], names, links)
    yield _changes([(row["text"], row) for row in entry["changes"]])._replace(names=names)
    pairs = [" -> ".join(dict.fromkeys(filter(None, (one["base_short_name"], one["short_name"])))) for one in kernels]
    every = _changes([(f"{pair} ({one['status']})", one) for pair, one in zip(pairs, kernels, strict=True)])
    yield every._replace(names=names, has_total=False, folded="Every kernel, side by side")


def with_figure_keys(report: Report) -> Report:
    report = report if "breakdown" in report else _as_second_release(report)
    return report | {"layer_groups": [group | {"layers": _medians(group)} for group in report["layer_groups"]]}


def _medians(group: Report) -> list[Report]:
    """The first release judged layers on wall time, which so stands in for own time."""
    usual_us = {one["layer_id"]: one.get("median_own_us", one["median_wall_us"]) for one in group["layers"]}
    layers = [one | {"median_own_us": usual_us[one["layer_id"]]} for one in group["layers"]]
    for kind in group["kinds"]:
        if len(layer_ids := kind["layer_ids"]) >= FEWEST_TO_COMPARE:
            usual_us |= dict.fromkeys(layer_ids, median(map(usual_us.__getitem__, layer_ids)))
    return [
        one | {"median_own_idle_us": one["median_idle_us"], "usual_own_us": usual_us[one["layer_id"]]} for one in layers
    ]


def _as_second_release(report: Report) -> Report:
    places = {_group_key(group): place for place, group in enumerate(report["layer_groups"])}
    return report | {
        "layers": [one | {"busy_us": one["wall_us"], "doubt": None, "own_us": None} for one in report["layers"]],
        "labelled_passes": [one | {"group": places.get(_group_key(one))} for one in report["labelled_passes"]],
        "layer_groups": [_group(group, report) for group in report["layer_groups"]],
        "breakdown": [{"budget": None, "step": None, "kinds": []} for _ in report["layer_groups"]],
        "stacks": [_stack(stack, report) for stack in report["stacks"]],
        "gpus": [_gpu(gpu) for gpu in report["gpus"]],
        "coverage": [],
        "stalls": [],
        "kernel_names": [],
        "sentences": {"doubts": None},
        "notes": [_NOTE] * bool(report["layers"]) + report["notes"],
    }


def _group_key(record: Report) -> tuple[object, ...]:
    return *stack_key(record), record["phase"], record["method"]


def _group(group: Report, report: Report) -> Report:
    compared = any(len(kind["layer_ids"]) >= FEWEST_TO_COMPARE for kind in group["kinds"])
    verdict = "Layers were compared by wall time, which includes idle time."
    return group | {
        "title": ", ".join(
            filter(None, [stack_title(group, report), phase_of(group), counted(group["passes"], "pass")])
        ),
        "verdict": verdict if compared else TOO_FEW_ALIKE,
        "outliers": [_outlier(outlier) for outlier in group["outliers"]],
        "is_wall_time": True,
    }


def _outlier(outlier: Report) -> Report:
    sentence = (
        f"L{outlier['layer_id']} takes {outlier['ratio']:.2f}x its kind (+{_lasting(outlier['excess_us'])}); "
        f"{outlier['cause']} adds {_lasting(outlier['cause_excess_us'])}."
    )
    return outlier | {"sentence": sentence, "cause_kernel": None}


def _stack(stack: Report, report: Report) -> Report:
    layers = f"L{stack['first_layer']}-L{stack['last_layer']} of {stack_title(stack, report)}"
    return stack | {"sentence": f"Labelled {layers}: {counted(stack['passes'], 'pass')}.", "how": stack["evidence"]}


def _gpu(gpu: Report) -> Report:
    name = " · ".join(filter(None, [gpu_title(gpu), gpu["name"]]))
    lanes = "" if gpu["lanes"] is None else f", drawn on {counted(gpu['lanes'], 'lane')}"
    overlap = f" In the source {gpu['hidden_in_source']:,} overlap another on their stream."
    sentence = f"{name}: {counted(gpu['events'], 'event')} on {counted(gpu['streams'], 'stream')}{lanes}."
    return gpu | {"sentence": sentence + overlap * bool(gpu["hidden_in_source"])}
