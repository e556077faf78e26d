"""Work that runs among a layer's own, and that no layer claims."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from itertools import pairwise
from operator import attrgetter

from layertrack.evidence.model import Layer, Pass
from layertrack.trace.calls import REPLAY, call_kind
from layertrack.trace.index import Gpu, GpuEvent, RowId

_DISPUTED = "some kernels near it name the wrong launch, so it may hold another layer's kernels or lack its own"
_UNCLAIMED = "kernels whose launches were not recorded run beside it, and may be its own"
_start_of = attrgetter("start_ns")


def claim_strays(passes: list[Pass], gpu: Gpu) -> int:
    """Gives a layer the work that its stream runs between two of its events, and returns how much that was."""
    if not gpu.unjoined:
        return 0
    wanted = {event for gap in gpu.unjoined for event in (gap.before, gap.after, *gap.work) if event}
    owners = {event: layer for found in passes for layer in found.layers for event in wanted.intersection(layer.work)}
    by_join = {layer for found in passes if found.method == "scopes" for layer in found.layers}
    claimed = 0
    apart: defaultdict[RowId, list[GpuEvent]] = defaultdict(list)
    for gap in gpu.unjoined:
        before, after = (owners.get(event) if event else None for event in (gap.before, gap.after))
        free = [event for event in gap.work if event not in owners]
        if gap.is_disputed:
            for layer in filter(None, (before, after, *map(owners.get, gap.work))):
                if free or layer in by_join:
                    layer.question(_DISPUTED)
        elif before and before is after:
            _adopt(before, free)
            claimed += len(free)
        elif free:
            # Where the order of the kernels set a layer's ends, what lies beyond them is not in question.
            for layer in by_join.intersection(filter(None, (before, after))):
                layer.question(_UNCLAIMED)
        if not before and not after:
            apart[gap.work[0].stream] += free
    for work in apart.values():
        _doubt_layers_beside(passes, sorted(work, key=_start_of))
    return claimed


def claim_replayed_work(found: Pass, gpu: Gpu) -> None:
    """What a graph runs beside a layer is part of that layer, whatever its stream."""
    if found.method not in ("cadence", "reference"):
        return
    edges_ns = [*(layer.start_ns for layer in found.layers), max(map(_start_of, found.layers[-1].work)) + 1]
    cuts = [bisect_left(gpu.work, time_ns, key=_start_of) for time_ns in edges_ns]
    if cuts[-1] - cuts[0] <= sum(len(layer.work) for layer in found.layers):
        return
    owned = set(found.work())
    for layer, (first, end) in zip(found.layers, pairwise(cuts), strict=True):
        if end - first > len(layer.work):
            calls = {event.launch for event in layer.work}
            replays = {call for call in calls if call and call_kind(call.name) == REPLAY}
            _adopt(layer, [event for event in gpu.work[first:end] if event.launch in replays and event not in owned])


def _adopt(layer: Layer, work: list[GpuEvent]) -> None:
    for event in work:
        insort(layer.work, event, key=_start_of)
        layer.end_ns = max(layer.end_ns, event.end_ns)


def _doubt_layers_beside(passes: list[Pass], work: list[GpuEvent]) -> None:
    """Work on a stream of its own is another job's, unless its id was lost or it keeps step with the layers."""
    for found in passes:
        ends_ns = [*(layer.start_ns for layer in found.layers[1:]), found.layers[-1].end_ns]
        beside = {
            layer: work[bisect_left(work, layer.start_ns, key=_start_of) : bisect_right(work, end_ns, key=_start_of)]
            for layer, end_ns in zip(found.layers, ends_ns, strict=True)
        }
        keeps_step = 2 * sum(map(bool, beside.values())) > len(beside)
        for layer, events in beside.items():
            if events and (keeps_step or any(event.correlation == 0 for event in events)):
                layer.question(_UNCLAIMED)
