"""Give passes their final numbers. A later pipeline stage has none until the user states its first layer."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter

from layertrack.errors import Refusal
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings, Pass, is_communication, is_embedding
from layertrack.trace.index import RowId, TraceIndex

# ...-TP-0-PP-2.trace.json.gz, dp0_pp1_tp0, [TP00-PP01] 0, TP0PP1
_STAGE = re.compile(r"(?i)(?<![a-z])pp[-_]?(?:rank[-_]?)?(\d+)")
_RECEIVE = re.compile(r"(?i)recv|receive")
_LEAD_EVENTS = 64


@dataclass(frozen=True)
class Numbering:
    first_layer: int | None = None
    configured: Depth | None = None  # the whole model's depth
    beside_later_stage: bool = False  # another trace in the folder is one


@dataclass(frozen=True)
class _Stage:
    is_later: bool
    sign: str
    number: int | None = None  # where a name states it


class _Opening(Enum):
    """What a pass's first layer follows."""

    EMBEDDING = auto()
    SEND = auto()  # that of the pass before, and no receive
    RECEIVE = auto()
    SEND_OR_RECEIVE = auto()


def stage_in_name(name: str) -> int | None:
    """Engines append the rank to a job's name, which may state the number of stages."""
    numbers = _STAGE.findall(name)
    return int(numbers[-1]) if numbers else None


def require_one_later_stage(stages: Iterable[int | None], advice: str) -> None:
    if len(later := sorted({stage for stage in stages if stage})) > 1:
        raise Refusal(f"one --first-layer cannot number pipeline stages {', '.join(map(str, later))}. {advice}")


def apply_first_layer(
    passes: list[Pass], index: TraceIndex, numbering: Numbering, main_stacks: Collection[str]
) -> Findings:
    findings, first_layer, stages = Findings(), numbering.first_layer, _stages(passes, index)
    if first_layer is not None:
        require_one_later_stage((stage.number for stage in stages.values()), "Label one at a time, with --pid.")
    has_later_stage = (
        numbering.beside_later_stage
        or any(stage.is_later for stage in stages.values())
        or any(stage_in_name(str(gpu.pid)) for gpu in index.gpus)
    )
    for found in passes:
        stage = stages.get((found.pid, found.stack))
        wanted = first_layer if found.stack in main_stacks or found.recorded_first_layer == first_layer else None
        if wanted and stage and not stage.is_later and has_later_stage:
            wanted = 0
            note = f"The first stage ({stage.sign}) keeps its numbers from L0; --first-layer is the later stage's."
            findings.notes += [note] * (note not in findings.notes)
        if objection := _objection(found.recorded_first_layer, stage, wanted, is_stated=first_layer is not None):
            findings.leave_out(found, objection)
            continue
        if wanted and (whole := numbering.configured) and wanted + found.depth > whole.layers:
            raise Refusal(
                f"{found.depth} layers from --first-layer {wanted} end at L{wanted + found.depth - 1}, but the model "
                f"has {whole.layers} by {whole.source}. Check the first layer; a whole model needs none."
            )
        if wanted and not found.recorded_first_layer and not (stage and stage.is_later):
            found.verification = "asserted" if found.verification == "verified" else found.verification
            sign = "an embedding comes before the first layer" if found.has_embedding else "nothing shows a later stage"
            note = f"The numbers from L{wanted} rest on --first-layer alone: {sign}. A whole model starts at L0."
            findings.notes += [note] * (note not in findings.notes)
        for layer in found.layers:
            layer.layer_id += wanted or 0
        findings.passes.append(found)
    return findings


def _objection(recorded: int | None, stage: _Stage | None, wanted: int | None, *, is_stated: bool) -> str | None:
    if wanted is None and recorded:
        return (
            f"its layers are numbered from {recorded}, so it is cut, or a later pipeline stage; "
            f"for a stage, pass --first-layer {recorded}"
        )
    # A name tells of every stack in the trace, a tower too. A receive tells of this one.
    if stage and stage.is_later and wanted is None and not (is_stated and stage.number):
        return f"it is a later pipeline stage ({stage.sign}); pass --first-layer with the number of its first layer"
    if recorded and wanted != recorded and (recorded, wanted) != (1, 0):
        return f"its layers are numbered from {recorded}, against --first-layer {wanted}"
    if wanted and not recorded and stage and stage.number == 0:
        return f"it is the first pipeline stage ({stage.sign}), against --first-layer {wanted}"
    return None


def _stages(passes: list[Pass], index: TraceIndex) -> dict[tuple[RowId, str], _Stage]:
    stacks = defaultdict(list)
    for found in passes:
        stacks[found.pid, found.stack].append(found)
    return {key: stage for key, own in stacks.items() if (stage := _stage_of(own, index))}


def _stage_of(passes: list[Pass], index: TraceIndex) -> _Stage | None:
    for name, place in ((str(passes[0].pid), "its process name"), (index.path.name, "the file name")):
        if (number := stage_in_name(name)) is not None:
            return _Stage(number > 0, f"PP {number} in {place}", number)
    # One pass that opens with a receive shows what the whole stack is.
    openings = {_opening(found, index) for found in passes}
    if _Opening.RECEIVE in openings or (_Opening.SEND_OR_RECEIVE in openings and _Opening.SEND not in openings):
        return _Stage(True, "a receive comes where the embedding should be")
    return _Stage(False, "no receive comes before its layers") if openings - {None} else None


def _opening(found: Pass, index: TraceIndex) -> _Opening | None:
    gpu = next((gpu for gpu in index.gpus if gpu.pid == found.pid), None)
    if found.has_embedding:
        return _Opening.EMBEDDING
    if gpu is None or found.layers[0].layer_id:
        return None
    # The first layer may have taken in the receive, in place of its norm, and the last the send.
    inner = found.layers[1:-1] or found.layers[1:]
    own = Counter(event.name for layer in inner for event in layer.work)
    end = bisect_left(gpu.work, found.start_ns, key=attrgetter("start_ns")) + 1
    lead = [event.name for event in gpu.work[max(end - _LEAD_EVENTS, 0) : end] if event.category == "kernel"][::-1]
    layer_kernels = 0
    for at, name in enumerate(lead):
        if name in own:
            layer_kernels += 1
        elif _RECEIVE.search(name):
            return _direction(lead[at + 1 : at + 5], lead[:at], own)
        elif is_embedding(name):
            return _Opening.EMBEDDING
        if layer_kernels > own.total() / max(2 * len(inner), 1) + 2:  # this is the pass before
            break
    return None


def _direction(earlier: list[str], later: list[str], own: Collection[str]) -> _Opening:
    """One kernel serves both ways. Straight after the layers, with room for an embedding, it is the send."""
    # A gather may be the embedding, but it also fetches positions and cache slots.
    has_room = len(later) > 2 or any("gather" in name.lower() and not is_communication(name) for name in later)
    if not has_room or any(map(_RECEIVE.search, earlier)):
        return _Opening.RECEIVE
    return _Opening.SEND if sum(name in own for name in earlier) >= 2 else _Opening.SEND_OR_RECEIVE
