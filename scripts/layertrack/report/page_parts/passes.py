"""A report's flat lists, joined: each labelled pass with its layers."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from layertrack.evidence.model import UNKNOWN_PHASE

Record = dict[str, Any]


@dataclass(frozen=True)
class Pass:
    position: int  # among all passes, by start time: how the markup names a pass to the viewer
    group: int | None  # its place in the report's `layer_groups`
    record: Record
    layers: list[Record]

    @property
    def wall_us(self) -> float:
        return (int(self.record["end_ns"]) - int(self.record["start_ns"])) / 1000


def stack_key(record: Record) -> tuple[Any, ...]:
    return record["pid"], record["stack"], record["direction"]


def _pass_key(record: Record) -> tuple[Any, ...]:
    return *stack_key(record), record["pass_index"]


def passes_of(report: Record) -> list[Pass]:
    layers: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for layer in report["layers"]:
        layers[_pass_key(layer)].append(layer)
    return [
        Pass(position, record["group"], record, layers[_pass_key(record)])
        for position, record in enumerate(sorted(report["labelled_passes"], key=lambda one: int(one["start_ns"])))
    ]


def stack_title(record: Record, report: Record) -> str:
    """Names a stack, with its direction and GPU only where they tell it from another."""
    parts = [str(record["stack"])]
    if any(stack["direction"] != "forward" for stack in report["stacks"]):
        parts.append(record["direction"])
    if len({stack["pid"] for stack in report["stacks"]}) > 1:
        gpu = next((gpu for gpu in report["gpus"] if gpu["pid"] == record["pid"]), None)
        parts.append(gpu_title(gpu) if gpu else f"process {record['pid']}")
    return " · ".join(parts)


def phase_of(record: Record) -> str:
    """Empty where the trace does not name the phase."""
    return "" if record["phase"] in (None, UNKNOWN_PHASE) else str(record["phase"])


def gpu_title(gpu: Record) -> str:
    # In a merged file every rank may be device 0; its text pid is what names it.
    return (
        gpu["pid"] if isinstance(gpu["pid"], str) else f"GPU {gpu['pid'] if gpu['device'] is None else gpu['device']}"
    )
