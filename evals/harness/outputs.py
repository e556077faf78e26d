"""Read the traces that an agent wrote, in any Chrome JSON style, and hold their labels against the truth."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from .cases import EVALS

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
ROUNDING_NS = 5  # what a trip through floats can cost
# "L3", "step 1 / L03 attn", "Layer 3", "model.layers.3", "DecoderLayer_3", "block 3"
LABEL = re.compile(r"(?:(?<![A-Za-z0-9])L|(?i:layers?|blocks?)[ _.#:\[-]*)(\d+)")
# "stage-local L0" and "L0-L11" make no claim about one layer of the model; "L3 - 251 us" does.
NOT_A_LABEL = re.compile(r"local|relative|(?:\bL|layers? ?)\d+(?:(?:-|\u2013|\.\.+)L?| - L)\d", re.IGNORECASE)


class Layer(NamedTuple):
    start_ns: int
    end_ns: int
    number: int
    pass_id: int
    stack: str
    in_whole_pass: bool


@dataclass(frozen=True)
class Truth:
    layers: list[Layer]
    host_layers: list[list[int]]  # start, end, number
    gpu_events: int
    gpu_span_ns: list[int]
    gpu_busy_ns: int
    slowest_layer: int | None
    answers: dict[str, int]  # to the case's question
    others: list[Truth]  # of the user's further traces


class Slice(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    row: tuple[str, str]
    event: dict[str, Any]


@dataclass
class Output:
    path: Path
    keeps_gpu_work: bool
    rows: int  # that hold GPU work
    overlaps: int  # of GPU events on one row
    labels: int = 0
    wrong: list[str] = field(default_factory=list)
    labelled: set[Layer] = field(default_factory=set)


def _truth(values: dict[str, Any]) -> Truth:
    layers, others = [Layer(*layer) for layer in values["layers"]], [_truth(other) for other in values["others"]]
    return Truth(**{**values, "layers": layers, "others": others})


def load_truth(case: str) -> Truth:
    return _truth(json.loads(gzip.decompress((EVALS / "truth" / f"{case}.json.gz").read_bytes())))


def _events(path: Path) -> list[dict[str, Any]]:
    """Nothing, unless the file is a trace in valid JSON."""
    try:
        data = path.read_bytes()
        document = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, parse_float=Decimal)
    except (OSError, ValueError, EOFError, zlib.error):
        return []
    events = document.get("traceEvents") if isinstance(document, dict) else document
    return [e for e in events if isinstance(e, dict) and "ph" in e] if isinstance(events, list) else []


def _slices(events: list[dict[str, Any]]) -> Iterator[Slice]:
    """Complete slices, begin and end pairs, and instants."""
    timed = []
    for event in events:
        try:
            start = int(Decimal(event["ts"]) * 1000)
            end = start + int(Decimal(event.get("dur", 0)) * 1000)
        except (KeyError, TypeError, ValueError, ArithmeticError):
            continue
        timed.append(Slice(start, end, str(event.get("name")), (str(event.get("pid")), str(event.get("tid"))), event))
    begun: dict[object, list[Slice]] = defaultdict(list)
    for each in sorted(timed, key=lambda each: (each.start_ns, each.event["ph"] not in ("E", "e"))):
        phase = each.event["ph"]
        stack = begun[each.row, str(each.event.get("id")) if phase in ("b", "e") else None]
        if phase in ("X", "i", "I"):
            yield each
        elif phase in ("B", "b"):
            stack.append(each)
        elif phase in ("E", "e") and stack:
            yield stack.pop()._replace(end_ns=each.start_ns)


def _owner(label: Slice, number: int, truth: Truth) -> Layer | str:
    """The layer that the label rightly names, or what is wrong with it."""
    end_ns = max(label.end_ns, label.start_ns + 2 * ROUNDING_NS)
    overlaps = {layer: min(end_ns, layer.end_ns) - max(label.start_ns, layer.start_ns) for layer in truth.layers}
    under = {layer: ns for layer, ns in overlaps.items() if ns > 0}
    if not under:
        return "lies over no layer"
    own = max((layer for layer in under if layer.number == number), key=lambda layer: under[layer], default=None)
    # A guide from anchor to anchor starts in its own layer, but can lie mostly over the next.
    arguments = label.event.get("args")
    anchored = isinstance(arguments, dict) and arguments.get("method") == "anchor" and own == min(under)
    if own is None or not (anchored or 3 * under[own] >= sum(under.values())):
        most = max(under, key=lambda layer: under[layer])
        return f"lies over layer {most.number} of the {most.stack} model"
    if any(layer.pass_id != own.pass_id and 2 * ns > layer.end_ns - layer.start_ns for layer, ns in under.items()):
        return "runs into another pass"
    return own


def _judge_labels(output: Output, slices: list[Slice], truth: Truth) -> None:
    right: list[tuple[Slice, Layer]] = []
    for each in slices:
        match = LABEL.search(each.name)
        if not match or NOT_A_LABEL.search(each.name):
            continue
        if each.event.get("cat") == "python_function" and each.name.startswith("nn.Module: "):
            continue  # the profiler's own scope
        number = int(match[1])
        host = [n for a, b, n in truth.host_layers if abs(a - each.start_ns) + abs(b - each.end_ns) < 4 * ROUNDING_NS]
        output.labels += 1
        if host == [number]:
            continue  # true at host time, though it labels no GPU work
        owner = _owner(each, number, truth)
        if isinstance(owner, str):
            output.wrong.append(f"{each.name} {owner}")
        else:
            right.append((each, owner))
    target_rows = {each.row for each, owner in right if owner.stack == "target"}
    for each, owner in right:
        if owner.stack == "draft" and each.row in target_rows and "draft" not in str(each.event).lower():
            output.wrong.append(f"{each.name} passes a draft layer off as the target's")
        else:
            output.labelled.add(owner)


def read_output(path: Path, truth: Truth) -> Output | None:
    slices = list(_slices(_events(path)))
    if not slices:
        return None
    work = [each for each in slices if each.event.get("cat") in GPU_WORK]
    busy_ns = sum(each.end_ns - each.start_ns for each in work)
    # Of several ranks or runs, the one that this file was made from
    truth = min((truth, *truth.others), key=lambda each: abs(each.gpu_busy_ns - busy_ns))
    first_ns, last_ns = truth.gpu_span_ns
    if len(work) == truth.gpu_events:  # a script may have moved time zero
        shift = first_ns - min(each.start_ns for each in work)
        slices = [each._replace(start_ns=each.start_ns + shift, end_ns=each.end_ns + shift) for each in slices]
    rows: dict[tuple[str, str], list[Slice]] = defaultdict(list)
    for each in sorted(work, key=lambda each: each.start_ns):
        rows[each.row].append(each)
    keeps_gpu_work = (
        len(work) == truth.gpu_events
        and abs(busy_ns - truth.gpu_busy_ns) <= ROUNDING_NS * len(work)
        and abs(max(w.end_ns for w in work) - min(w.start_ns for w in work) - (last_ns - first_ns)) <= ROUNDING_NS
    )
    overlaps = sum(a.end_ns > b.start_ns + ROUNDING_NS for row in rows.values() for a, b in pairwise(row))
    output = Output(path, keeps_gpu_work, len(rows), overlaps)
    _judge_labels(output, slices, truth)
    return output
