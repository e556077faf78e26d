"""One rank's part in the collectives: small enough to hand from a folder's worker to its parent."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from layertrack.analysis.captures import Origin, origin_of
from layertrack.evidence.model import Findings, Pass, is_communication
from layertrack.trace.index import Gpu, RowId, TraceIndex

# The collectives between two passes count with the second: a step that starts late shows before L0, and gradients are
# exchanged after the last layer. Where the pass before is not labelled, only so many are surely of the same step.
_MOST_BEFORE_A_PASS = 8


class Arrival(NamedTuple):
    """At one collective."""

    name: str
    start_ns: int
    end_ns: int
    busy_ns: int  # with other work, since the collective before
    idle_ns: int


class LayerKey(NamedTuple):
    stack: str
    direction: str
    phase: str
    layer_id: int


@dataclass(frozen=True)
class RankPass:
    row: tuple[str, str, int]  # stack, direction and first layer: the same on the ranks that run it together
    phase: str
    start_ns: int
    end_ns: int
    arrivals: Mapping[tuple[str, int, int], Arrival]  # by a key that is the same on every rank


@dataclass(frozen=True)
class Rank:
    name: str
    origin: Origin
    passes: tuple[RankPass, ...]  # those with collectives
    compute_ns: Mapping[LayerKey, float]  # the median kernel time outside communication


def ranks_of(index: TraceIndex, findings: Findings, communication: re.Pattern[str] | None) -> list[Rank]:
    ranks = []
    for gpu in index.gpus:
        own = sorted((found for found in findings.passes if found.pid == gpu.pid), key=attrgetter("start_ns"))
        if own and gpu.work:
            stacks = {(found.pid, found.stack) for found in own}
            left_out_ns = sorted(e.start_ns for e in findings.left_out if (e.pid, e.stack) in stacks)
            with_collectives = tuple(_rank_passes(own, list(_arrivals(gpu, communication)), left_out_ns))
            ranks.append(
                Rank(f"GPU {gpu.pid}", origin_of(index, gpu), with_collectives, _compute_ns(own, communication))
            )
    return ranks


def _arrivals(gpu: Gpu, communication: re.Pattern[str] | None) -> Iterator[Arrival]:
    """The first collective is left out: the ranks' profilers start at different times, and it waits for that."""
    together_ns = None  # when the last collective ended, on every rank at once
    busy_ns = busy_until_ns = 0
    stream_ends_ns: dict[RowId, int] = {}
    for event in gpu.work:
        if event.category == "kernel" and is_communication(event.name, communication):
            # One that is launched early only begins when the kernel ahead of it has ended.
            start_ns = min(max(event.start_ns, stream_ends_ns.get(event.stream, 0)), event.end_ns)
            if together_ns is not None:
                since_ns = max(start_ns - together_ns, 0)
                before_ns = min(max(busy_ns - max(busy_until_ns - start_ns, 0), 0), since_ns)
                yield Arrival(event.name, start_ns, event.end_ns, before_ns, since_ns - before_ns)
            together_ns = max(together_ns or 0, event.end_ns)
            busy_ns, busy_until_ns = max(busy_until_ns - together_ns, 0), max(busy_until_ns, together_ns)
        elif event.end_ns > busy_until_ns:
            busy_ns += event.end_ns - max(event.start_ns, busy_until_ns)
            busy_until_ns = event.end_ns
        stream_ends_ns[event.stream] = event.end_ns


def _rank_passes(passes: list[Pass], arrivals: list[Arrival], left_out_ns: list[int]) -> Iterator[RankPass]:
    """A collective belongs to one pass only, although a recomputation runs within its backward pass."""
    arrivals.sort(key=attrgetter("start_ns"))
    taken, left_out_earlier = 0, None
    for found in (found for found in passes if found.direction != "recompute"):
        start_ns, end_ns = found.start_ns, found.end_ns
        first, end = (bisect_left(arrivals, ns, taken, key=attrgetter("start_ns")) for ns in (start_ns, end_ns))
        left_out = bisect_left(left_out_ns, start_ns)
        follows_on = left_out == left_out_earlier
        before = arrivals[taken if follows_on else max(first - _MOST_BEFORE_A_PASS, taken) : first]
        keyed = _keyed(before, arrivals[first:end])
        doubts = [layer for layer in found.layers if layer.doubt]
        sure = {k: a for k, a in keyed.items() if not any(d.start_ns <= a.start_ns < d.end_ns for d in doubts)}
        taken, left_out_earlier = end, left_out
        if sure:
            row = found.stack, found.direction, min(layer.layer_id for layer in found.layers)
            yield RankPass(row, found.phase, start_ns, end_ns, sure)


def _keyed(before: list[Arrival], inside: list[Arrival]) -> dict[tuple[str, int, int], Arrival]:
    """By name and place from the pass's end. The name's count is in the key, so a lost record pairs nothing wrongly."""
    counts, seen = Counter(arrival.name for arrival in inside), Counter[str]()
    with_before = counts + Counter(arrival.name for arrival in before)
    keyed = {}
    for at, arrival in enumerate(reversed(before + inside)):
        count = (counts if at < len(inside) + _MOST_BEFORE_A_PASS else with_before)[arrival.name]
        seen[arrival.name] += 1
        keyed[arrival.name, count, seen[arrival.name]] = arrival
    return keyed


def _compute_ns(passes: list[Pass], communication: re.Pattern[str] | None) -> dict[LayerKey, float]:
    times_ns = defaultdict(list)
    for found in passes:
        for layer in (layer for layer in found.layers if not layer.doubt):
            local = (e for e in layer.work if e.category == "kernel" and not is_communication(e.name, communication))
            key = LayerKey(found.stack, found.direction, found.phase, layer.layer_id)
            times_ns[key].append(sum(event.end_ns - event.start_ns for event in local))
    return {key: median(own) for key, own in times_ns.items()}
