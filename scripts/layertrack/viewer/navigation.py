"""What the viewer's script needs of a report: every pass and layer, however few the summary draws."""

from __future__ import annotations

from layertrack.report.page_parts.markup import kernel_name, printable
from layertrack.report.page_parts.passes import Record, passes_of, phase_of, stack_key, stack_title

_TOP_KERNELS = 3
_LAYER_FIGURES = ("wall_us", "kernel_us", "idle_us", "communication_us", "kernels")


def navigation(report: Record | None) -> Record:
    if not report:
        return {"stacks": [], "groups": [], "passes": [], "kernelNames": []}
    stacks = {stack_key(stack): place for place, stack in enumerate(report["stacks"])}
    names: dict[str, int] = {}

    def layer_row(layer: Record) -> list[object]:
        top = [
            [names.setdefault(kernel["name"], len(names)), float(kernel["us"]), int(kernel["count"])]
            for kernel in layer["top_kernels"][:_TOP_KERNELS]
        ]
        figures = [float(layer[key]) for key in _LAYER_FIGURES]
        return [int(layer["layer_id"]), *_span_ns(layer), printable(layer["kind"]), *figures, top]

    rows = [
        {
            "stack": stacks[stack_key(one.record)],
            "group": one.group,
            "index": int(one.record["pass_index"]),
            "phase": printable(phase_of(one.record)),
            "byAnchor": one.record["method"] == "anchor",
            "spanNs": _span_ns(one.record),
            "layers": [layer_row(layer) for layer in sorted(one.layers, key=lambda layer: int(layer["start_ns"]))],
        }
        for one in passes_of(report)
    ]
    return {
        "stacks": [_stack(stack, report) for stack in report["stacks"]],
        "groups": [_group(group) for group in report["layer_groups"]],
        "passes": rows,
        "kernelNames": [kernel_name(name) for name in names],
    }


def _stack(stack: Record, report: Record) -> Record:
    """Its title, and the values by which an address names it."""
    named = {"title": stack_title(stack, report), "stack": stack["stack"], "direction": stack["direction"]}
    return {key: printable(str(value)) for key, value in (named | {"gpu": stack["pid"]}).items()}


def _group(group: Record) -> Record:
    medians_us = {int(layer["layer_id"]): float(layer["median_wall_us"]) for layer in group["layers"]}
    return {"passes": int(group["passes"]), "mediansUs": medians_us}


def _span_ns(record: Record) -> list[str]:
    """Strings, since a double cannot hold them."""
    return [str(int(record["start_ns"])), str(int(record["end_ns"]))]
