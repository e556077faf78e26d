"""Idle time that could hide lost layers, where no launch accounts for it."""

from __future__ import annotations

from itertools import pairwise
from statistics import median

from layertrack.evidence.cadence.sighting import Sighting
from layertrack.evidence.chain import REPLAY
from layertrack.trace.index import GpuEvent

_LONG_LAYER = 1.4  # times the usual one; only such layers, and the outer ones, are searched for a pause
_MOST_LOST, _SAME_TIME = 4, 0.05  # a longer pause is about as long as some number of layers, whatever it is
_MARGIN = 3  # kernels beyond the outer layers, since the first or the last layer may be the lost one


def unexplained_idle_ns(own: Sighting) -> int:
    kernels, edges = own.chain.kernels, own.edges
    periods_ns = [kernels[b].start_ns - kernels[a].start_ns for a, b in pairwise(edges[:-1])]
    usual_ns = median(periods_ns or [own.wall_ns])
    outer = [
        (max(edges[0] - _MARGIN, own.frame.start), edges[0]),
        (edges[-2], min(edges[-1] + _MARGIN, own.frame.end - 1)),
    ]
    spans = [
        span for span, ns in zip(pairwise(edges), periods_ns, strict=False) if _may_hold_two(own, ns / (usual_ns or 1))
    ]
    idle_ns = 0
    for start, end in (*spans, *outer):
        busy_until_ns = kernels[start].end_ns
        for before, after in pairwise(kernels[start : end + 1]):
            pause_ns = after.start_ns - busy_until_ns
            if 2 * pause_ns > usual_ns and not _host_was_late(own, before, after, is_inside=(start, end) in spans):
                idle_ns += pause_ns
            busy_until_ns = max(busy_until_ns, after.end_ns)
    return idle_ns


def _may_hold_two(own: Sighting, layers: float) -> bool:
    """Lost layers still took their time, while a stall is of any length. Inside a replay, nothing else can be lost."""
    if own.frame.opened_by == REPLAY:
        return 1 < round(layers) <= _MOST_LOST and abs(layers / round(layers) - 1) < _SAME_TIME
    return layers > _LONG_LAYER


def _host_was_late(own: Sighting, before: GpuEvent, after: GpuEvent, *, is_inside: bool) -> bool:
    if launch := after.launch:
        # A replay can catch up with the call that is still submitting it. Lengths are compared, as clocks may differ.
        elapsed_ns = (before.end_ns + after.start_ns) // 2 - launch.work[0].start_ns
        is_submitting = elapsed_ns < launch.end_ns - launch.start_ns
        return launch is not before.launch or is_submitting  # lost launches are a check of their own
    if before.correlation == after.correlation:
        return not is_inside and not after.correlation
    # Correlation ids count the host's calls, so lost work leaves a jump of a layer's worth.
    kernels = own.chain.kernels
    ids = [event.correlation for event in (*(kernels[edge] for edge in own.edges[:-1]), before, after)]
    numbers = [number for number in ids if isinstance(number, int)]
    steps = [right - left for left, right in pairwise(numbers)]
    usual = median(steps[:-2] or [len(own.reading.usual)])
    return len(numbers) == len(ids) and (2 * steps[-1] <= usual or (not is_inside and not usual))
