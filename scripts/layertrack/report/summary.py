"""A report in a few lines, or in one bounded JSON object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.report.document import Report

_MOST = 8
_MOST_GROUPS = 3
_LONG_LISTS = ("layers", "labelled_passes", "sample_pass")
_VERIFICATION = {"verified": "", "asserted": ", asserted by the user", "unverified": ", unverified"}


def summary_json(report: Report) -> Report:
    summary = {key: value for key, value in report.items() if key not in _LONG_LISTS}
    summary["guides"] = len(report["layers"])
    summary["passes_labelled"] = len(report["labelled_passes"])
    summary["passes_left_out"] = len(report["left_out"])
    for key in ("gpus", "stacks", "left_out", "notes"):
        summary[key] = report[key][: 2 * _MOST]
    summary["layer_groups"] = [
        {key: value[:_MOST] if isinstance(value, list) else value for key, value in group.items() if key != "layers"}
        for group in report["layer_groups"][:_MOST_GROUPS]
    ]
    return summary


def summary_lines(report: Report) -> list[str]:
    lines = [*_stack_lines(report), *_left_out_lines(report), *_gpu_lines(report)]
    if doubts := sum(bool(layer["doubt"]) for layer in report["layers"]):
        lines.append(f"In doubt: {doubts:,} of {len(report['layers']):,} guides. They are left out of the figures.")
    for group in report["layer_groups"][:_MOST_GROUPS]:
        lines += _group_lines(group, several_gpus=len(report["gpus"]) > 1)
    lines += _more(len(report["layer_groups"]) - _MOST_GROUPS, "groups of layer times")
    if repairs := report["repairs"]:
        listed = ", ".join(f"{kind} x{count:,}" for kind, count in repairs.items())
        lines.append(f"Repairs to the copy's JSON: {sum(repairs.values()):,} ({listed}).")
    lines += [f"Note: {note}" for note in report["notes"][:_MOST]]
    return [line.replace("\n", "\\n") for line in lines]


def duration(time_us: float) -> str:
    return f"{time_us / 1000:,.2f} ms" if time_us >= 1000 else f"{time_us:.1f} us"


def ranges(layer_ids: list[int]) -> str:
    starts = [0, *(at + 1 for at, (a, b) in enumerate(pairwise(layer_ids)) if b != a + 1), len(layer_ids)]
    parts = [f"L{layer_ids[a]}" + (f"-L{layer_ids[b - 1]}" if b - a > 1 else "") for a, b in pairwise(starts)]
    return ", ".join(parts if len(parts) <= 5 else [*parts[:3], "...", parts[-1]])


def _more(count: int, what: str) -> list[str]:
    return [f"({count} more {what} in the report.)"] if count > 0 else []


def _stack_lines(report: Report) -> Iterator[str]:
    verb = "Would label" if report["status"] == "checked" else "Labelled"
    for stack in report["stacks"][:_MOST]:
        place = "the host, in host time" if stack["time_base"] == "host" else f"GPU {stack['pid']}"
        phases = ", ".join(f"{n} {phase[:40]}" for phase, n in stack["phases"].items() if phase != UNKNOWN_PHASE)
        direction = "" if stack["direction"] == "forward" else f"{stack['direction']} "
        passes = f"{stack['passes']} {direction}pass{'es' * (stack['passes'] != 1)}" + (
            f" ({phases})" if phases else ""
        )
        layers = f"L{stack['first_layer']}-L{stack['last_layer']} of {stack['stack'][:80]}"
        yield f"{verb} {layers.removesuffix(' of layers')} on {place}: {passes}{_VERIFICATION[stack['verification']]}."
        for method, evidence in zip(stack["methods"], stack["evidence"], strict=True):
            yield f"  Method {method}: {evidence[:400]}."
        if stack["landmarks"]:
            yield f"  Landmarks: {', '.join(stack['landmarks'][:3])}."
    yield from _more(len(report["stacks"]) - _MOST, "rows of guides")


def _left_out_lines(report: Report) -> Iterator[str]:
    reasons = Counter(entry["reason"] for entry in report["left_out"])
    for reason, count in reasons.most_common(4):
        first_ms = next(entry["start_relative_ms"] for entry in report["left_out"] if entry["reason"] == reason)
        yield f"Left out: {count} pass{'es' * (count != 1)}, from {first_ms:,.1f} ms: {reason}."
    yield from _more(len(reasons) - 4, "reasons")


def _gpu_lines(report: Report) -> Iterator[str]:
    for gpu in report["gpus"][:_MOST]:
        name = f"GPU {gpu['pid']}" + (f" ({gpu['name'][:60]})" if gpu["name"] else "")
        streams = f"{gpu['streams']} stream{'s' * (gpu['streams'] != 1)}"
        hidden = f"{gpu['hidden_in_source']:,} of {gpu['events']:,} events"
        if gpu["lanes"] is not None:
            shown = f" It shows the {hidden} that Perfetto hides in the source." if gpu["hidden_in_source"] else ""
            yield f"{name}: compact view, {streams} on {gpu['lanes']} lane{'s' * (gpu['lanes'] != 1)}.{shown}"
        elif gpu["hidden_in_source"]:
            yield f"{name}: {streams}. Perfetto hides {hidden} that overlap; --max-gpu-lanes 10 would show them all."
        else:
            yield f"{name}: {streams}." + " --max-gpu-lanes 10 would compact them." * (gpu["streams"] > 10)
    yield from _more(len(report["gpus"]) - _MOST, "GPUs")
    if report["compact_view"]:
        yield "  Lanes are not streams, and nothing ran faster: every time is as recorded."


def _group_lines(group: Report, *, several_gpus: bool) -> Iterator[str]:
    words = [f"GPU {group['pid']}"] * several_gpus + [group["stack"][:80], group["phase"][:40], group["direction"]]
    title = ", ".join(word for word in words if word not in ("layers", UNKNOWN_PHASE, "forward"))
    over = f"median of {group['passes']} passes" if group["passes"] > 1 else "1 pass"
    yield f"Layer times ({f'{title}; ' if title else ''}{over}). {group['figures']}"
    for kind in group["kinds"][:4]:
        kernels = f", {kind['kernels']} kernels" if kind["kernels"] else ""
        own = f", with {kind['own_kernels'][0][:48]}" if kind["own_kernels"] else ""
        yield f"  Kind {kind['kind']} ({ranges(kind['layer_ids'])}): {duration(kind['median_wall_us'])}{kernels}{own}"
    yield from (f"  {line}" for line in _more(len(group["kinds"]) - 4, "kinds"))
    walls_us = {layer["layer_id"]: layer["median_wall_us"] for layer in group["layers"]}
    slowest = ", ".join(f"L{layer_id} {duration(walls_us[layer_id])}" for layer_id in group["slowest"])
    comparable = any(len(kind["layer_ids"]) > 2 for kind in group["kinds"])
    verdict = " No layer stands out from its kind." if comparable else " Too few layers of a kind to compare."
    yield f"  Slowest: {slowest}." + verdict * (not group["outliers"])
    for outlier in group["outliers"][:3]:
        yield (
            f"  Outlier: L{outlier['layer_id']} takes {outlier['ratio']:.2f}x its kind "
            f"(+{duration(outlier['excess_us'])}); {outlier['cause']} adds {duration(outlier['cause_excess_us'])}."
        )
