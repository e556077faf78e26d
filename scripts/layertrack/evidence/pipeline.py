"""What a trace shows of its place in a pipeline. The signs, in order of trust:

1. A stack of the config's whole depth is never a later stage.
2. A merged file's process name states the stage.
3. So does the rank's place in a pipeline group of distributedInfo. A group or a world of one rank has no stages.
4. So does an engine's file name.
5. A receive comes where the embedding should be, and the first layer waits for it.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection
from enum import Enum, auto
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Pass
from layertrack.evidence.names import Sign, is_communication, is_embedding, signs_of
from layertrack.trace.index import GpuEvent, RowId, TraceIndex

# Anywhere else, pp2 or pp512 is the user's own: a parallel size or a prompt length.
_STAGE_TAG = re.compile(
    r"TP-\d+(?:-DP-\d+)?-PP-(\d+)"  # SGLang: ID-TP-0-DP-1-PP-2-EP-0.trace.json.gz
    r"|^\[(?:\w+-)*PP(\d+)[\w-]*\]"  # its merged files: [TP00-PP01] 0
    r"|dp\d+_pp(\d+)_tp\d+_(?:\w+_)?rank\d"  # vLLM: dp0_pp1_tp0_dcp0_ep0_rank4.TIME.pt.trace.json.gz
    r"|(?i:(?<![a-z])pp[-_]?(?:rank|stage)[-_]?(\d+))"  # said in so many words
)
_PIPELINE_GROUPS = ("PIPELINE_MODEL_PARALLEL_GROUP", "mesh_pp")
_RECEIVE = re.compile(r"(?i)recv|receive")
_LEAD_EVENTS = 64
_AKIN_SHARE = 0.5  # of their kernel names, which two chunks of one model share
_HANDOVER_NS = 10_000  # work that waits for a transfer starts this soon after it


class Stack(NamedTuple):
    pid: RowId
    name: str


class PipelineStage(NamedTuple):
    is_later: bool
    sign: str
    number: int | None = None  # where a name or a process group states it
    is_chunk: bool = False  # this stack itself, and not only its trace, is a later part of a model


class _Opening(Enum):
    """What a pass's first layer follows."""

    EMBEDDING = auto()
    SEND = auto()  # that of the pass before, and no receive
    RECEIVE = auto()
    SEND_OR_RECEIVE = auto()


def stage_in_name(name: str) -> int | None:
    """Engines append the rank to a job's name, so the last tag counts."""
    tags = _STAGE_TAG.findall(name)
    return int("".join(tags[-1])[:9]) if tags else None


@cache
def is_transfer(name: str) -> bool:
    """NCCL sends and receives with one kernel."""
    return bool(_RECEIVE.search(name))


def stages_of(
    passes: list[Pass], index: TraceIndex, whole: Depth | None, *, is_a_stage: bool
) -> tuple[dict[Stack, list[Pass]], dict[Stack, PipelineStage]]:
    """The stacks in the order in which they first run, and the stage of each that shows one.

    `is_a_stage` is the user's word that the trace is a later stage.
    """
    openings = {found: _opening(found, index) for found in passes}
    stacks, parted = _stacks(passes, openings)
    stages = {}
    for key, own in stacks.items():
        signs, named = {openings[found] for found in own} - {None}, _named_stage(key.pid, index)
        has_kin = any(other != key and other.pid == key.pid and _are_akin(own[0], stacks[other][0]) for other in stacks)
        is_part = has_kin and _Opening.EMBEDDING not in signs and bool(signs or named or is_a_stage)
        if whole and own[0].depth == whole.layers:
            stages[key] = PipelineStage(False, "it has the config's whole depth")
        elif key in parted or (is_part and own[0].recorded_first_layer is None and not has_no_stages(index)):
            stages[key] = PipelineStage(
                True, "its GPU runs another chunk of the model too", named.number if named else None, True
            )
        elif stage := named or _stage_by_opening(signs, index):
            stages[key] = stage
    return stacks, stages


def _stacks(passes: list[Pass], openings: dict[Pass, _Opening | None]) -> tuple[dict[Stack, list[Pass]], set[Stack]]:
    """Without scopes, a first stage's chunks differ only in what they open with. Also returns the parted ones."""
    signs = defaultdict(set)
    for found in passes:
        signs[found.pid, found.stack].add(openings[found] if found.method != "scopes" else None)
    stacks, parted = defaultdict(list), set()
    for found in sorted(passes, key=attrgetter("start_ns")):
        key = Stack(found.pid, found.stack)
        if {_Opening.EMBEDDING, _Opening.RECEIVE} <= signs[key]:
            key = key if openings[found] is _Opening.EMBEDDING else Stack(found.pid, f"{found.stack} after a receive")
            parted.add(key)
        stacks[key].append(found)
    return stacks, parted


def _are_akin(first: Pass, second: Pass) -> bool:
    if first.method == "scopes" and first.stack.partition(" #")[0] == second.stack.partition(" #")[0]:
        return True
    own, theirs = ({event.name for event in found.layers[-1].work} for found in (first, second))
    return len(own & theirs) > _AKIN_SHARE * len(own | theirs)


def _stage_by_opening(signs: Collection[_Opening | None], index: TraceIndex) -> PipelineStage | None:
    """One pass that opens with a receive shows what the whole stack is."""
    receives = _Opening.RECEIVE in signs or (_Opening.SEND_OR_RECEIVE in signs and _Opening.SEND not in signs)
    if receives and not has_no_stages(index):
        return PipelineStage(True, "a receive comes where the embedding should be", is_chunk=True)
    return PipelineStage(False, "no receive comes before its layers") if signs else None


def _named_stage(pid: RowId, index: TraceIndex) -> PipelineStage | None:
    if (number := stage_in_name(str(pid))) is not None:
        place = "in its process name"
    elif len(ranks := _pipeline_ranks(index)) > 1:
        number, place = ranks.index(_distributed_info(index)["rank"]), "by the trace's distributedInfo"
    elif (number := stage_in_name(index.path.name)) is not None and not has_no_stages(index):
        place = "in the file name"
    else:
        return None
    return PipelineStage(number > 0, f"PP {number} {place}", number)


def unsettled_world_size(passes: list[Pass], index: TraceIndex) -> int:
    """The world's size if these passes of one stack may be a later stage that shows no receive, or else 0.

    Stages also hand over by copies and through the host, so only a sign of the model's start rules that out.
    """
    stated = index.distributed.get("world_size")
    world_size = max(stated if type(stated) is int else 0, len({gpu.host_pid for gpu in index.gpus} - {None}))
    is_first = _distributed_info(index).get("rank") == 0 or has_no_stages(index) or _spans_the_world(passes[0], index)
    if world_size < 2 or is_first or any(_follows_the_input(found, index) for found in passes):
        return 0
    return world_size


def _spans_the_world(found: Pass, index: TraceIndex) -> bool:
    """Every layer exchanges with other ranks, and the only group of several that the engine made is all of them."""
    info = _distributed_info(index)
    sizes = {len(ranks) for name, ranks in _groups(index) if name != "default_pg"}
    exchanges = all(any(is_communication(event.name) for event in layer.work) for layer in found.layers)
    return exchanges and sizes - {1} == {info.get("world_size")}


def _follows_the_input(found: Pass, index: TraceIndex) -> bool:
    """A model opens with a look-up, or with a convolution that cuts an image or a sound into patches."""
    return any(is_embedding(name) or signs_of(name)[0] is Sign.CONVOLUTION for name in opening_names(found, index))


def opening_names(found: Pass, index: TraceIndex) -> set[str]:
    """The kernels that open a pass, and that its later layers do not run."""
    names = {event.name for event in (*_lead(found, index), *found.layers[0].work)}
    return names.difference(event.name for layer in found.layers[1:] for event in layer.work)


def pipeline_size(index: TraceIndex) -> int:
    """How many stages the trace's process groups state, or 0."""
    return len(_pipeline_ranks(index))


def has_no_stages(index: TraceIndex) -> bool:
    return _distributed_info(index).get("world_size") == 1 or len(_pipeline_ranks(index)) == 1


def _distributed_info(index: TraceIndex) -> dict[str, object]:
    """A merged file keeps that of one rank only."""
    return index.distributed if _processes(index) < 2 else {}


def _processes(index: TraceIndex) -> int:
    return len({gpu.host_pid for gpu in index.gpus})


def _groups(index: TraceIndex) -> list[tuple[object, list[object]]]:
    """The name and the ranks of each process group."""
    stated = _distributed_info(index).get("pg_config")
    groups = [group for group in stated if isinstance(group, dict)] if isinstance(stated, list) else []
    return [(group.get("pg_desc"), group["ranks"]) for group in groups if isinstance(group.get("ranks"), list)]


def _pipeline_ranks(index: TraceIndex) -> list[object]:
    info = _distributed_info(index)
    pipelines = (ranks for name, ranks in _groups(index) if name in _PIPELINE_GROUPS)
    return next((ranks for ranks in pipelines if "rank" in info and info["rank"] in ranks), [])


def _lead(found: Pass, index: TraceIndex) -> list[GpuEvent]:
    """The kernels that run just before a pass, the nearest first."""
    work = next((gpu.work for gpu in index.gpus if gpu.pid == found.pid), [])
    end = bisect_left(work, found.start_ns, key=attrgetter("start_ns")) + 1
    return [event for event in work[max(end - _LEAD_EVENTS, 0) : end] if event.category == "kernel"][::-1]


def _opening(found: Pass, index: TraceIndex) -> _Opening | None:
    if found.has_embedding:
        return _Opening.EMBEDDING
    events = [] if found.layers[0].layer_id else _lead(found, index)
    if not any(is_transfer(name) or _is_surely_an_embedding(name) for name in {event.name for event in events}):
        return None
    lead = [event.name for event in events if not (is_transfer(event.name) and _is_unrelated(event, found))]
    # The first layer may have taken in the receive, in place of its norm, and the last the send.
    inner = found.layers[1:-1] or found.layers[1:]
    own = Counter(event.name for layer in inner for event in layer.work)
    layer_kernels = 0
    for at, name in enumerate(lead):
        if name in own:
            layer_kernels += 1
        elif is_transfer(name):
            return _direction(lead[at + 1 : at + 5], lead[:at], own)
        elif _is_surely_an_embedding(name):
            return _Opening.EMBEDDING
        if layer_kernels > own.total() / max(2 * len(inner), 1) + 2:  # this is the pass before
            break
    return None


def _is_surely_an_embedding(name: str) -> bool:
    """PyTorch's gather also fetches rotary tables, so it does not cancel a receive."""
    return is_embedding(name) and "vectorized_gather" not in name


def _is_unrelated(transfer: GpuEvent, found: Pass) -> bool:
    """A transfer on a stream of its own, as of a KV cache, that the layers do not wait for."""
    work = [event for event in found.layers[0].work if event is not transfer]
    if not work or any(event.stream == transfer.stream for event in work):
        return False
    lag_ns = min(event.start_ns for event in work) - transfer.end_ns
    if transfer.end_ns > sorted(event.start_ns for event in work)[min(1, len(work) - 1)]:
        return True
    threads = {event.launch.thread for event in work if event.launch}
    return bool(
        transfer.launch and threads and transfer.launch.thread not in threads and not 0 <= lag_ns < _HANDOVER_NS
    )


def _direction(earlier: list[str], later: list[str], own: Collection[str]) -> _Opening:
    """One kernel serves both ways. Straight after the layers, with room for an embedding, it is the send."""
    # A gather may be the embedding, but it also fetches positions and cache slots.
    has_room = len(later) > 2 or any("gather" in name.lower() and not is_communication(name) for name in later)
    if not has_room or any(map(is_transfer, earlier)):
        return _Opening.RECEIVE
    return _Opening.SEND if sum(name in own for name in earlier) >= 2 else _Opening.SEND_OR_RECEIVE
