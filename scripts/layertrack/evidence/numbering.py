"""Give passes their final numbers.

A later pipeline stage has none until the user states its first layer. A rank that may be one is numbered from L0, and
that L0 is not called verified.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from layertrack.errors import Refusal
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings, Pass
from layertrack.evidence.pipeline import (
    PipelineStage,
    Stack,
    pipeline_size,
    stage_in_name,
    stages_of,
    unsettled_world_size,
)
from layertrack.trace.index import RowId, TraceIndex

_FROM_THE_SPLIT = (
    "Take the first layer from the deployment's pipeline split, or ask whoever ran it. "
    "If the run had no pipeline stages, that number is 0."
)
_CHECK_THE_SPLIT = "Check --first-layer against the deployment's pipeline split."


class Numbering(NamedTuple):
    first_layers: tuple[int, ...] = ()  # one, or one for each chunk of the model on a GPU
    configured: Depth | None = None  # the whole model's depth
    beside_later_stage: bool = False  # another trace in the folder is one
    in_folder: bool = False


class _Objection(NamedTuple):
    reason: str
    advice: str


def require_one_later_stage(stages: Iterable[int | None], advice: str) -> None:
    if len(later := sorted({stage for stage in stages if stage})) > 1:
        raise Refusal(f"one --first-layer cannot number pipeline stages {', '.join(map(str, later))}. {advice}")


def apply_first_layer(
    passes: list[Pass], index: TraceIndex, numbering: Numbering, fitting: Collection[str]
) -> Findings:
    """`fitting` names the stacks that the stated depth describes. It is empty if none is stated."""
    findings, is_stated = Findings(), bool(numbering.first_layers)
    stacks, stages = stages_of(passes, index, numbering.configured, is_a_stage=any(numbering.first_layers))
    if is_stated:
        _require_one_stage(stages.values(), index, numbering)
    described = {key: own for key, own in stacks.items() if own[0].stack in fitting or not fitting}
    starts = _stated_starts(described, stages, numbering.first_layers)
    has_later_stage = (
        numbering.beside_later_stage
        or (numbering.in_folder and pipeline_size(index) > 1)
        or any(stage.is_later for stage in stages.values())
        or any(stage_in_name(str(gpu.pid)) for gpu in index.gpus)
    )
    for key, own in stacks.items():
        stage, wanted = stages.get(key), starts.get(key)
        if own[0].recorded_first_layer in numbering.first_layers and (wanted is None or own[0].recorded_first_layer):
            wanted = own[0].recorded_first_layer
        if wanted and stage and not stage.is_later and has_later_stage:
            wanted = 0
            note = f"The first stage ({stage.sign}) keeps its numbers from L0; --first-layer is the later stage's."
            findings.notes += [note] * (note not in findings.notes)
        chunks = _unnumbered_chunks(described, stages, key.pid)
        for found in own:
            if wanted is None and key in chunks and len(chunks) > 1:
                findings.leave_out(found, *_several_chunks(chunks))
            elif objection := _objection(found.recorded_first_layer, stage, wanted, is_stated=is_stated):
                findings.leave_out(found, *objection)
            else:
                found.stack = key.name
                _number(found, wanted or 0, stage, numbering.configured, findings)
        if not wanted and all(other.pid != key.pid for other in stages):
            _question_the_start(own, index, findings, is_stated=wanted is not None)
    return findings


def _question_the_start(passes: list[Pass], index: TraceIndex, findings: Findings, *, is_stated: bool) -> None:
    """For a GPU that shows no sign of any stage, the first included."""
    if passes[0].recorded_first_layer or not (world_size := unsettled_world_size(passes, index)):
        return
    is_stated |= passes[0].method == "anchor"
    for found in (found for found in passes if found.verification == "verified"):
        found.verification = "asserted" if is_stated else "unverified"
    note = (
        "L0 may not be the model's first layer. No embedding comes before it, "
        f"and the run has {world_size} ranks, so this one may be a later pipeline stage."
    )
    if not is_stated:
        note += (
            " The whole model's --config would confirm L0. Otherwise pass --first-layer (0 if there were no stages)."
        )
    findings.notes += [note] * (note not in findings.notes)


def _require_one_stage(stages: Collection[PipelineStage], index: TraceIndex, numbering: Numbering) -> None:
    require_one_later_stage((stage.number for stage in stages), "Label one at a time, with --pid.")
    if numbering.in_folder and pipeline_size(index) > 2 and any(stage.number for stage in stages):
        raise Refusal(
            f"one --first-layer cannot number a folder from a run of {pipeline_size(index)} pipeline stages. "
            "Label each later stage's traces one by one."
        )


def _stated_starts(
    stacks: dict[Stack, list[Pass]], stages: dict[Stack, PipelineStage], first_layers: tuple[int, ...]
) -> dict[Stack, int]:
    """Where --first-layer applies: to each chunk in turn or, in each named stage, to the stack with the most work."""
    if len(first_layers) > 1:
        return {
            key: start
            for pid in {key.pid for key in stacks}
            for key, start in zip(_listed_chunks(stacks, stages, pid, len(first_layers)), first_layers, strict=True)
        }
    weights: defaultdict[int | None, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
    later = {key for key in stacks if key in stages and stages[key].is_later}
    for key, own in stacks.items():
        if key in later or all(other.pid != key.pid for other in later):
            weights[stage_in_name(str(key.pid))][key.name] += sum(found.end_ns - found.start_ns for found in own)
    main = {max(time_ns, key=time_ns.__getitem__) for time_ns in weights.values()}
    return {
        key: start
        for start in first_layers
        for key in stacks
        if key.name in main and len(_unnumbered_chunks(stacks, stages, key.pid)) < 2
    }


def _unnumbered_chunks(stacks: dict[Stack, list[Pass]], stages: dict[Stack, PipelineStage], pid: RowId) -> list[Stack]:
    return [key for key in stacks if key.pid == pid and key in stages and stages[key].is_chunk]


def _listed_chunks(
    stacks: dict[Stack, list[Pass]], stages: dict[Stack, PipelineStage], pid: RowId, count: int
) -> list[Stack]:
    """The list may leave out a chunk that opens with the embedding."""
    every = [key for key in stacks if key.pid == pid]
    for chunks in (_unnumbered_chunks(stacks, stages, pid), every):
        if len(chunks) == count:
            return chunks
    stacks_seen = "one stack" if len(every) == 1 else f"{len(every)} stacks"
    raise Refusal(
        f"--first-layer gives {count} numbers, but GPU {pid} shows {stacks_seen} of layers. Give one number for each. "
        "Chunks that run the same kernels count as one stack unless module scopes tell them apart."
    )


def _several_chunks(chunks: list[Stack]) -> _Objection:
    names = ", ".join(key.name for key in chunks)
    example = ",".join(chr(ord("A") + at % 26) for at in range(len(chunks)))
    return _Objection(
        f"its GPU runs {len(chunks)} chunks of a model, so --first-layer needs a number for each, as in {example}",
        f"Pass --first-layer {example}, in the order in which the chunks first run in this trace ({names}). "
        "Take the numbers from the deployment's pipeline split.",
    )


def _objection(
    recorded: int | None, stage: PipelineStage | None, wanted: int | None, *, is_stated: bool
) -> _Objection | None:
    if wanted is None and recorded:
        reason = f"its layers are numbered from {recorded}, so it is cut, or a later pipeline stage"
        return _Objection(f"{reason}; for a stage, pass --first-layer {recorded}", _FROM_THE_SPLIT)
    # A name tells of every stack in the trace, a tower too. A receive tells of this one.
    if stage and stage.is_later and wanted is None and (stage.is_chunk or not (is_stated and stage.number)):
        reason = f"it is a later pipeline stage ({stage.sign}); pass --first-layer with the number of its first layer"
        return _Objection(reason, _FROM_THE_SPLIT)
    if recorded and wanted != recorded and (recorded, wanted) != (1, 0):
        return _Objection(f"its layers are numbered from {recorded}, against --first-layer {wanted}", _CHECK_THE_SPLIT)
    if wanted and not recorded and stage and stage.number == 0 and not stage.is_later:
        reason = f"it is the first pipeline stage ({stage.sign}), against --first-layer {wanted}"
        return _Objection(reason, _CHECK_THE_SPLIT)
    return None


def _number(found: Pass, start: int, stage: PipelineStage | None, whole: Depth | None, findings: Findings) -> None:
    if start and whole and start + found.depth > whole.layers:
        raise Refusal(
            f"{found.depth} layers from --first-layer {start} end at L{start + found.depth - 1}, but the model "
            f"has {whole.layers} by {whole.source}. Check the first layer; a whole model needs none."
        )
    if start and not found.recorded_first_layer and not (stage and stage.is_later):
        found.verification = "asserted" if found.verification == "verified" else found.verification
        sign = "an embedding comes before the first layer" if found.has_embedding else "nothing shows a later stage"
        note = f"The numbers from L{start} rest on --first-layer alone: {sign}. A whole model starts at L0."
        findings.notes += [note] * (note not in findings.notes)
    for layer in found.layers if start else ():
        layer.layer_id += start
    findings.passes.append(found)
