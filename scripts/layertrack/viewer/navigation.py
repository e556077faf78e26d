"""What the viewer's script needs of a report: every pass and layer, however few the summary draws."""

from __future__ import annotations

from layertrack.kernel_names import short_names
from layertrack.report.page_parts.markup import printable, role_class
from layertrack.report.page_parts.passes import Pass, Record, passes_of, phase_of, stack_key, stack_title

_LAYER_FIGURES = ("wall_us", "kernel_us", "idle_us", "communication_us", "kernels")


class _Names(dict[str, int]):
    """Numbers each kernel name as it is first asked for."""

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self))


def navigation(report: Record | None) -> Record:
    if not report:
        return {"stacks": [], "groups": [], "passes": [], "kernelNames": [], "late": None}
    stacks = {stack_key(stack): place for place, stack in enumerate(report["stacks"])}
    names = _Names()
    passes = [
        {"stack": stacks[stack_key(one.record)], **_pass(one, report["kernel_names"], names)}
        for one in passes_of(report)
    ]
    groups = [_group(*pair, names) for pair in zip(report["layer_groups"], report["breakdown"], strict=True)]
    briefs = short_names(names)
    return {
        "stacks": [_stack(stack, report) for stack in report["stacks"]],
        "groups": groups,
        "passes": passes,
        "kernelNames": [[printable(briefs[name]), printable(name)] for name in names],
        "late": _late(report),
    }


def _late(report: Record) -> Record | None:
    """Where the worst straggler is late: in a folder's capture, or else among a merged file's GPUs."""
    capture = report.get("capture")
    late = capture["late"] if capture else next(iter(report.get("stragglers") or []), None)
    if not late or late.get("pass_index") is None:  # an earlier release did not say where
        return None
    return {
        **_stack_address(late),
        "rank": printable(late["rank"]),
        "pass": int(late["pass_index"]),
        "layer": None if late["layer_id"] is None else int(late["layer_id"]),
        "isHere": not capture or late["rank"] == capture["rank"],
    }


def _stack(stack: Record, report: Record) -> Record:
    return {"title": printable(stack_title(stack, report)), **_stack_address(stack)}


def _stack_address(record: Record) -> Record:
    """The values by which an address names a stack."""
    named = {"stack": record["stack"], "direction": record["direction"], "gpu": record["pid"]}
    return {key: printable(str(value)) for key, value in named.items()}


def _group(group: Record, breakdown: Record, names: _Names) -> Record:
    return {
        "passes": int(group["passes"]),
        "mediansUs": {int(layer["layer_id"]): float(layer["median_wall_us"]) for layer in group["layers"]},
        "typical": {printable(kind["kind"]): _typical(kind, names) for kind in breakdown["kinds"]},
    }


def _typical(kind: Record, names: _Names) -> Record:
    kernels = [
        {
            "name": names[one["name"]],
            "label": printable(one["short_name"]),
            "operator": printable(one.get("operator") or ""),  # earlier releases had none
            "colour": role_class(one["role"]),
            "typicalUs": float(one["own_us"]),
        }
        for one in kind["kernels"]
    ]
    return {"kernels": kernels, "idleUs": float(kind["idle_us"])}


def _pass(one: Pass, whole_names: list[str], names: _Names) -> Record:
    layers = sorted(one.layers, key=lambda layer: int(layer["start_ns"]))
    return {
        "group": one.group,
        "index": int(one.record["pass_index"]),
        "phase": printable(phase_of(one.record)),
        "byAnchor": one.record["method"] == "anchor",
        "spanNs": _span_ns(one.record),
        "layers": [_layer_row(layer, whole_names, names) for layer in layers],
    }


def _layer_row(layer: Record, whole_names: list[str], names: _Names) -> list[object]:
    """A list and not an object, since there may be 100,000. `layerAt` in common.js names its items."""
    own, top = None, []
    if layer["own_us"] is not None:
        own_us = [None if time_us is None else float(time_us) for time_us in layer["own_us"]]
        own = [own_us, float(layer["other_own_us"]), float(layer["own_idle_us"])]
    else:
        for one in layer["top_kernels"]:
            name = whole_names[one["name_index"]] if "name_index" in one else one["name"]
            top.append([names[name], float(one["us"]), int(one["count"])])
    figures = [float(layer[key]) for key in _LAYER_FIGURES]
    doubt = printable(layer["doubt"]) if layer["doubt"] else None
    return [int(layer["layer_id"]), *_span_ns(layer), printable(layer["kind"]), *figures, top, own, doubt]


def _span_ns(record: Record) -> list[str]:
    """Strings, since a double cannot hold them."""
    return [str(int(record["start_ns"])), str(int(record["end_ns"]))]
