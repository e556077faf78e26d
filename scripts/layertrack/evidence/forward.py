"""A labelled forward pass in host time: when its thread was running each layer's operators."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from layertrack.evidence.host import HostThread, launches_between
from layertrack.evidence.model import Pass
from layertrack.evidence.scopes.run import ScopedRun
from layertrack.trace.index import GpuEvent, Row


class Origin(NamedTuple):
    """Where the forward operator of a backward one started."""

    thread: Row
    time_ns: int


class Owner(NamedTuple):
    forward: Forward
    layer_id: int

    def kernel_names(self) -> Counter[str]:
        layers = (layer for found in self.forward.passes for layer in found.layers if layer.layer_id == self.layer_id)
        return Counter(event.name for layer in layers for event in layer.work)


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    owner: Owner


@dataclass(eq=False)
class Forward:
    passes: list[Pass]  # one for each GPU that ran some of its layers
    host: HostThread
    spans: list[Span] = field(default_factory=list)  # in order
    scope_names: list[list[str]] = field(default_factory=list)  # of each span, where scopes gave the spans

    def layer_ids(self) -> set[int]:
        return {layer.layer_id for found in self.passes for layer in found.layers}


def from_scopes(run: ScopedRun, passes: list[Pass]) -> Forward:
    forward = Forward(passes, run.host, scope_names=[block.names for block in run.blocks])
    numbered = enumerate(run.blocks, min(forward.layer_ids()))
    forward.spans = [Span(block.start_ns, block.end_ns, Owner(forward, number)) for number, block in numbered]
    return forward


def from_launches(found: Pass, host: HostThread, nodes_ns: list[int], turns_ns: list[int]) -> Forward | None:
    """An operator belongs to the layer that holds most of what is launched before the next one starts.

    `nodes_ns` are the starts of the operators that autograd recorded, and `turns_ns` those of its backward operators.
    None where one operator runs several layers, as compiled code does: links then say nothing of layers.
    """
    launched_ns = [e.launch.start_ns for e in found.work() if e.launch and e.launch.thread == host.thread.row]
    layer_of = {event: layer for layer in found.layers for event in layer.work}
    forward = Forward([found], host)
    for start_ns, end_ns in _operators(nodes_ns, turns_ns, min(launched_ns), max(launched_ns)):
        work = [event for call in launches_between(host.thread, start_ns, end_ns) for event in call.work]
        held = Counter(map(layer_of.get, work or _next_work(host, end_ns)))
        if sum(layer is not None and 2 * count > len(layer.work) for layer, count in held.items()) > 1:
            return None
        for layer, _ in held.most_common(1):  # a tie goes to the first, which is the operator's own
            forward.spans += [Span(start_ns, end_ns, Owner(forward, layer.layer_id))] if layer else []
    return forward if forward.spans else None


def nodes_between(nodes_ns: list[int], start_ns: int, end_ns: int) -> list[int]:
    return nodes_ns[bisect_left(nodes_ns, start_ns) : bisect_left(nodes_ns, end_ns)]


def _operators(nodes_ns: list[int], turns_ns: list[int], first_ns: int, last_ns: int) -> Iterator[tuple[int, int]]:
    """Those that may have launched between two times. Each lasts until the next, or until autograd runs."""
    first, end = max(bisect_right(nodes_ns, first_ns) - 1, 0), bisect_right(nodes_ns, last_ns)
    for start_ns, next_ns in pairwise([*nodes_ns[first:end], *(nodes_ns[end : end + 1] or [2**100])]):
        turn = bisect_left(turns_ns, start_ns)
        yield start_ns, min([next_ns, *turns_ns[turn : turn + 1]])


def _next_work(host: HostThread, time_ns: int) -> list[GpuEvent]:
    """A view launches nothing. It goes with the kernel that reads it."""
    launches = host.thread.launches
    later = range(bisect_left(launches, time_ns, key=lambda call: call.start_ns), len(launches))
    return next((launches[at].work[:1] for at in later if launches[at].work), [])
