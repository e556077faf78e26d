"""Give passes their final numbers. A later pipeline stage has none until the user states its first layer."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from operator import attrgetter

from layertrack.evidence.model import Findings, Pass, is_communication
from layertrack.trace.index import GpuEvent, TraceIndex

# ...-TP-0-PP-2.trace.json.gz, dp0_pp1_tp0, [TP00-PP01] 0
_STAGE = re.compile(r"(?i)(?<![a-z0-9])pp[-_]?(?:rank[-_]?)?(\d+)(?!\d)")
_RECEIVE = re.compile(r"(?i)recv|receive")
_LOOKUP = re.compile(r"(?i)embed|gather|index_?select")
_LEAD_EVENTS = 64


def apply_first_layer(
    passes: list[Pass], index: TraceIndex, first_layer: int | None, main_stacks: Collection[str]
) -> Findings:
    findings = Findings()
    # One pass that opens with a receive shows what the whole stack is.
    signs = {(p.pid, p.stack): sign for p in passes if first_layer is None and (sign := _later_stage_sign(p, index))}
    for found in passes:
        recorded = found.recorded_first_layer
        wanted = first_layer if found.stack in main_stacks else None
        if wanted is None and recorded:
            findings.leave_out(
                found,
                f"its layers are numbered from {recorded}, so it is cut, or a later pipeline stage; "
                f"for a stage, pass --first-layer {recorded}",
            )
        elif sign := signs.get((found.pid, found.stack)):
            findings.leave_out(
                found, f"it is a later pipeline stage ({sign}); pass --first-layer with the number of its first layer"
            )
        elif recorded and wanted != recorded and (recorded, wanted) != (1, 0):
            findings.leave_out(found, f"its layers are numbered from {recorded}, against --first-layer {wanted}")
        else:
            for layer in found.layers:
                layer.layer_id += wanted or 0
            findings.passes.append(found)
    return findings


def _later_stage_sign(found: Pass, index: TraceIndex) -> str | None:
    for text, place in ((str(found.pid), "its process name"), (index.path.name, "the file name")):
        if stage := _STAGE.search(text):
            return f"{stage[0]} in {place}" if int(stage[1]) else None
    gpu = next((gpu for gpu in index.gpus if gpu.pid == found.pid), None)
    if gpu is None or found.has_embedding or found.layers[0].layer_id:
        return None
    own = Counter(event.name for layer in found.layers[1:3] for event in layer.work)
    # The first layer may have taken in the receive, in place of its norm.
    end = bisect_left(gpu.work, found.start_ns, key=attrgetter("start_ns")) + 1
    lead = [event for event in gpu.work[max(end - _LEAD_EVENTS, 0) : end] if event.category == "kernel"][::-1]
    layer_kernels = 0
    for at, event in enumerate(lead):
        if event.name in own:
            layer_kernels += 1
        elif _RECEIVE.search(event.name):
            # One kernel serves both ways. Straight after the layers, and well before the next, it is the send.
            follows_layers = sum(other.name in own for other in lead[at + 1 : at + 5]) >= 2
            follows_layers &= not any(_RECEIVE.search(other.name) for other in lead[at + 1 : at + 3])
            return None if follows_layers and at > 2 else "a receive comes where the embedding should be"
        elif _is_lookup(event):
            break
        if layer_kernels > own.total() / 4 + 2:  # this is the pass before
            break
    return None


def _is_lookup(event: GpuEvent) -> bool:
    return bool(_LOOKUP.search(event.name)) and not is_communication(event.name)
