"""A synthetic trace with its truth, and its file form."""

from __future__ import annotations

import gzip
import json
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

Event = dict[str, Any]
GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
MODULE = "nn.Module: "

# The json module cannot write a Decimal as a number, so it goes out as a marked string whose quotes are then cut.
_ENCODER = json.JSONEncoder(default=lambda number: f"\ue000{number:f}\ue001")


class Work(NamedTuple):
    """The truth of one GPU event; in a CPU-only trace, of one operator."""

    pid: int | str
    tid: int
    start_ns: int
    end_ns: int
    name: str
    role: str
    stack: str  # "target" or "draft"
    pass_id: int  # an index into Trace.passes; input preparation and the sampler belong to their pass
    layer: int | None
    direction: str  # "forward", "recompute" or "backward"


class Pass(NamedTuple):
    pid: int | str
    step: int  # shared by a step's draft passes, micro-batches and backward pass
    stack: str
    direction: str
    phase: str
    launch: str
    start_ns: int  # of the whole step, host side included
    end_ns: int
    undamaged: bool = True


@dataclass
class Trace:
    events: list[Event]  # ts and dur are Decimal microseconds
    work: list[Work]  # by start time
    passes: list[Pass]
    header: dict[str, Any] = field(default_factory=dict)

    def index_of(self, pass_id: int, layer: int | None = None, role: str | None = None) -> int:
        """The position in `work` of a pass's first event, or its first with that layer or role."""
        for index, work in enumerate(self.work):
            if work.pass_id == pass_id and layer in (None, work.layer) and role in (None, work.role):
                return index
        raise LookupError(f"pass {pass_id} has no work with layer {layer} and role {role}")

    def text(self) -> str:
        events = ",\n".join(map(_ENCODER.encode, self.events)).replace('"\\ue000', "").replace('\\ue001"', "")
        header = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in self.header.items())
        return f'{{\n{header}"traceEvents": [\n{events}\n]\n}}\n'

    def write(self, path: Path) -> Path:
        data = self.text().encode()
        path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
        return path


def microseconds(ns: int) -> Decimal:
    return Decimal(ns).scaleb(-3)


def span_ns(event: Event) -> tuple[int, int]:
    start = int(Decimal(event["ts"]) * 1000)
    return start, start + int(Decimal(event.get("dur", 0)) * 1000)


def read_events(path: Path | str) -> list[Event]:
    """The events of any trace file, with exact times."""
    data = Path(path).read_bytes()
    document = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, parse_float=Decimal)
    events: list[Event] = document if isinstance(document, list) else document["traceEvents"]
    return events
