"""Annotations that carry their layer's number."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from layertrack.evidence.host import HostThread, launches_between, outermost, step_phase
from layertrack.evidence.scopes.run import END_NOT_SHOWN, START_NOT_SHOWN, Block, ScopedRun
from layertrack.trace.index import MODULE_PREFIX, Scope

# model.layers.3, FSDP::pre_forward (layers.3), transformer.h.3.attn, Layer 3, decoder_block_3, layers[3]
_NUMBERED = re.compile(r"(?i)(?<![\w.])([\w.]*?(?:layers?|blocks?|(?<![^\W_])h))[._ /#:\[-]?(\d{1,5})(?![^\W_])")
_PATH = re.compile(r"\w\.\d")
# stage 3, for --layer-scope
_ANY_NUMBER = re.compile(r"(\D*?)\W?(\d{1,5})(?!\d)")
# FSDP::post_backward_reduce (layers.3), FSDP::all_gather (layers.4)
_NOT_THE_FORWARD = re.compile(r"(?i)backward|bwd|prefetch|^FSDP::(?!p\w+_forward)")


@cache
def layer_number(name: str, *, any_number: bool = False) -> tuple[str, int] | None:
    """The stack's path and the number."""
    if name.startswith(MODULE_PREFIX) or step_phase(name) or _NOT_THE_FORWARD.search(name):
        return None
    match = _NUMBERED.search(name[:300]) or (_ANY_NUMBER.match(name) if any_number else None)
    return (match[1].rstrip("_") or "layers", int(match[2])) if match else None


def identity(stack: str, number: int) -> str:
    return f"{stack}.{number}"


@dataclass
class _Numbered:
    """The scopes of one layer: the whole of it, its parts, or FSDP's hooks on each side of it."""

    number: int
    scopes: list[Scope]

    def parts(self) -> list[str]:
        return [re.sub(r"\d+", "", scope.name) for scope in self.scopes]

    def runs_twice(self) -> bool:
        counts = Counter(scope.name for scope in self.scopes)
        return min(counts.values()) > 1 or any(n > 1 and re.search(r"\d\W*$", name) for name, n in counts.items())


def numbered_runs(host: HostThread, scopes: list[Scope], *, chosen: bool) -> list[ScopedRun]:
    by_stack: defaultdict[str, list[tuple[int, Scope]]] = defaultdict(list)
    numbered = [scope for scope in scopes if layer_number(scope.name, any_number=chosen)]
    for scope in outermost(numbered if chosen else _without_passes(numbered)):
        if found := layer_number(scope.name, any_number=chosen):
            by_stack[found[0]].append((found[1], scope))
    runs = []
    for stack, own in by_stack.items():
        passes = [_without_drafts(layers) for layers in _ascending(own)]
        for layers in passes:
            names = [identity(stack, layer.number) for layer in layers]
            blocks = [
                Block(layer.scopes[0].start_ns, layer.scopes[-1].end_ns, [name])
                for layer, name in zip(layers, names, strict=True)
            ]
            evidence = f"{len(blocks)} {stack}.N annotations"
            run = ScopedRun(host, stack, blocks, evidence, _fault(layers, passes, host), layers[0].number)
            if chosen or _hold_their_work(run):
                runs.append(run)
    return runs


def _without_passes(scopes: list[Scope]) -> Iterator[Scope]:
    """A path such as model.layers.3 names one module. A looser name around several of them is no layer."""
    paths = [scope for scope in scopes if _PATH.search(scope.name)]
    starts_ns = [scope.start_ns for scope in paths]
    for scope in scopes:
        if not _PATH.search(scope.name):
            inside = paths[bisect_left(starts_ns, scope.start_ns) : bisect_left(starts_ns, scope.end_ns)]
            if len({layer_number(inner.name) for inner in inside}) > 1:
                continue
        yield scope


def _ascending(numbered: list[tuple[int, Scope]]) -> Iterator[list[_Numbered]]:
    layers: list[_Numbered] = []
    for number, scope in numbered:
        if layers and number < layers[-1].number:
            yield layers
            layers = []
        if not layers or number != layers[-1].number:
            layers.append(_Numbered(number, []))
        layers[-1].scopes.append(scope)
    yield layers


def _without_drafts(layers: list[_Numbered]) -> list[_Numbered]:
    """A draft model of one layer has the path of the target's first, so that layer alone seems to run again."""
    first, *rest = layers
    if not rest or not first.runs_twice() or any(layer.runs_twice() for layer in rest):
        return layers
    openers = [at for at, part in enumerate(first.parts()) if part == rest[0].parts()[0]]
    return [_Numbered(first.number, first.scopes[max(openers, default=0) :]), *rest]


def _fault(layers: list[_Numbered], passes: list[list[_Numbered]], host: HostThread) -> str | None:
    if any(layer.runs_twice() for layer in layers):
        return "a layer's scope comes twice in a row, as when two micro-batches are interleaved"
    if layers[-1].number - layers[0].number >= len(layers):
        return "some of its layers' scopes are missing"
    if host.is_cut(layers[0].scopes[0]) or (layers is passes[0] and _lacks_parts(layers, passes, 0)):
        return START_NOT_SHOWN
    if host.is_cut(layers[-1].scopes[-1]) or (layers is passes[-1] and _lacks_parts(layers, passes, -1)):
        return END_NOT_SHOWN
    return None


def _lacks_parts(layers: list[_Numbered], passes: list[list[_Numbered]], end: int) -> bool:
    """Whether the layer at that end has fewer scopes than it has in any other pass, or than any other layer has."""
    edge = layers[end]
    same = [other[end] for other in passes if other is not layers and other[end].number == edge.number]
    others = same or [layer for layer in layers if layer is not edge]
    return len(edge.scopes) < min((len(layer.scopes) for layer in others), default=0)


def _hold_their_work(run: ScopedRun) -> bool:
    """A marker around one operator of each layer numbers that operator, not the layer."""
    thread = run.host.thread
    inside = sum(len(call.work) for calls in run.launches_by_block() for call in calls)
    if total := sum(len(call.work) for call in launches_between(thread, run.start_ns, run.end_ns)):
        return inside >= 0.75 * total
    return sum(right.start_ns - left.end_ns for left, right in pairwise(run.blocks)) <= (run.end_ns - run.start_ns) / 2
