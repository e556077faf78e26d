"""The modules inside its layer that launched each kernel: from scopes, a reference, or the kernel's own path."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from layertrack.analysis.measure import Measured
from layertrack.analysis.own_time import start_of
from layertrack.evidence.host import Host
from layertrack.trace.index import MODULE_PREFIX, Launch, Scope

Chain = tuple[str, ...]  # outermost first: ("Qwen3Attention", "QKVParallelLinear")
_MOST_SCOPES_AHEAD = 64  # that open inside a layer before its first launch
# What follows the layer's number in layers.0.attention.wq
_INSIDE_LAYER = re.compile(r"\.\d+\.([\w.]+)")


def module_chains(row: Measured, host: Callable[[], Host], reference: Callable[[], Host] | None) -> list[Chain]:
    events, layer = row.events(), row.guide.layer
    if reference and layer.reference_launches:
        return _by_scopes([layer.reference_launches.get(event) for event in events], reference())
    if row.guide.source.method != "scopes":
        return [()] * len(events)
    by_scopes = _by_scopes([event.launch for event in events], host())
    return [_of_path(event.module_path or "") or chain for event, chain in zip(events, by_scopes, strict=True)]


def _of_path(path: str) -> Chain:
    return tuple(inside[1].split(".")) if (inside := _INSIDE_LAYER.search(path)) else ()


def _by_scopes(launches: list[Launch | None], host: Host) -> list[Chain]:
    calls = sorted({call for call in launches if call}, key=start_of)
    calls = [call for call in calls if call.thread == calls[0].thread]
    if not calls:
        return [()] * len(launches)
    first_ns, last_ns = calls[0].start_ns, calls[-1].start_ns
    scopes = host.threads[calls[0].thread].scopes
    first = max(bisect_left(scopes, first_ns, key=start_of) - _MOST_SCOPES_AHEAD, 0)
    nearby = scopes[first : bisect_right(scopes, last_ns, key=start_of)]
    # A scope around all the launches is the layer itself, or lies outside it.
    coming = [scope for scope in reversed(nearby) if scope.start_ns > first_ns or scope.end_ns <= last_ns]
    chains: dict[Launch | None, Chain] = {}
    around: list[Scope] = []
    for call in calls:
        while coming and coming[-1].start_ns <= call.start_ns:
            around.append(coming.pop())
        around = [scope for scope in around if scope.end_ns > call.start_ns]
        chains[call] = _chain(around)
    return [chains.get(call, ()) for call in launches]


def _chain(scopes: list[Scope]) -> Chain:
    modules = [scope.name for scope in scopes if scope.name.startswith(MODULE_PREFIX)]
    if modules:
        return tuple(re.sub(r"_\d+$", "", name.removeprefix(MODULE_PREFIX)) for name in modules)
    return tuple(dict.fromkeys(piece for scope in scopes for piece in _of_path(scope.name) or (scope.name,)))
