"""Annotations that carry their layer's number."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise

from layertrack.evidence.advice import Remedy
from layertrack.evidence.host import HostThread, launches_between, outermost
from layertrack.evidence.judge import Fault, Shown
from layertrack.evidence.pipeline import is_transfer
from layertrack.evidence.scopes.open_annotations import closed_annotations
from layertrack.evidence.scopes.run import SCOPES_MISSING, TWICE, Block, ScopedRun
from layertrack.evidence.step_names import step_phase
from layertrack.trace.index import MODULE_PREFIX, Scope

# model.layers.3, FSDP::pre_forward (layers.3), transformer.h.3.attn, Layer 3, decoder_block_3, layers[3]
_NUMBERED = re.compile(r"(?i)(?<![\w.])([\w.]*?(?:layers?|blocks?|(?<![^\W_])h))[._ /#:\[-]?(\d{1,5})(?![^\W_])")
_PATH = re.compile(r"\w\.\d")
# stage 3, for --layer-scope
_ANY_NUMBER = re.compile(r"(\D*?)\W?(\d{1,5})(?!\d)")
# FSDP::post_backward_reduce (layers.3), FSDP::all_gather (layers.4)
_NOT_THE_FORWARD = re.compile(r"(?i)backward|bwd|prefetch|^FSDP::(?!p\w+_forward)")
_COUNTS_DOWN = Fault("its layers count down, as in a backward pass")
_SEVERAL_LAYERS = Fault("its annotations name several layers at once", Remedy.DEPTH)
# FSDP::pre_forward (layers.2, layers.3), layers.2-3, layers[2:4]
_FURTHER_NUMBER = re.compile(r"[-:]\d|,\s*[\w.\[]*\d")
_FEWEST_COUNTING_DOWN = 3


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


def numbered_runs(host: HostThread, scopes: list[Scope], depths: Collection[int], *, chosen: bool) -> list[ScopedRun]:
    by_stack: defaultdict[str, list[tuple[int, Scope]]] = defaultdict(list)
    numbered, unsure = closed_annotations(
        [scope for scope in scopes if layer_number(scope.name, any_number=chosen)], host
    )
    for scope in outermost(numbered if chosen else _without_passes(numbered)):
        if found := layer_number(scope.name, any_number=chosen):
            by_stack[found[0]].append((found[1], scope))
    runs = []
    chunks = [(stack, *chunk) for stack, own in by_stack.items() for chunk in _chunks(stack, own, host)]
    for stack, name, own in chunks:
        forward, countdowns = _without_countdowns(own)
        passes = [_without_drafts(layers) for layers in _ascending(forward)]
        seen = [_shown(layers, passes, host, depths) for layers in passes]
        seen += [Shown(True, True, mixed=_COUNTS_DOWN) for _ in countdowns]
        for layers, shown in zip(passes + countdowns, seen, strict=True):
            names = [identity(stack, layer.number) for layer in layers]
            blocks = [
                Block(layer.scopes[0].start_ns, layer.scopes[-1].end_ns, [key], not unsure.isdisjoint(layer.scopes))
                for layer, key in zip(layers, names, strict=True)
            ]
            evidence = f"{len(blocks)} {stack}.N annotations"
            run = ScopedRun(host, name, blocks, evidence, shown, layers[0].number)
            if chosen or _hold_their_work(run):
                runs.append(run)
    return runs


def _chunks(
    stack: str, numbered: list[tuple[int, Scope]], host: HostThread
) -> list[tuple[str, list[tuple[int, Scope]]]]:
    """A rank that receives, and runs layers 4-7 and 12-15 again and again, holds two chunks of a model."""
    counts = Counter(number for number, _ in groupby(number for number, _ in numbered))
    firsts = sorted(number for number in counts if number - 1 not in counts)
    are_chunks = len(firsts) > 1 and all(first + 1 in counts and counts[first] > 1 for first in firsts)
    if not are_chunks or not any(is_transfer(event.name) for call in host.thread.launches for event in call.work):
        return [(stack, numbered)]
    return [
        (f"{stack} from {first}", [pair for pair in numbered if first <= pair[0] < end])
        for first, end in pairwise([*firsts, max(counts) + 1])
    ]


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


def _without_countdowns(numbered: list[tuple[int, Scope]]) -> tuple[list[_Numbered], list[list[_Numbered]]]:
    """Backward hooks may use the forward's names. The layer at each turn then comes twice in a row."""
    layers = [_Numbered(number, [s for _, s in own]) for number, own in groupby(numbered, key=lambda pair: pair[0])]
    edges = [0, *(at for at in range(1, len(layers)) if layers[at].number != layers[at - 1].number - 1), len(layers)]
    forward, countdowns = [], []
    for first, end in pairwise(edges):
        falling = layers[first:end]
        if len(falling) < _FEWEST_COUNTING_DOWN:
            forward += falling
            continue
        top, *middle, bottom = falling
        ends_a_pass = first > 0 and layers[first - 1].number < top.number
        opens_a_pass = end < len(layers) and layers[end].number > bottom.number
        # Either may be the forward's alone, where the backward has no scope for it.
        top_cut = len(top.scopes) // (1 + top.runs_twice()) * ends_a_pass
        bottom_cut = len(bottom.scopes) // 2 * bottom.runs_twice() if opens_a_pass else len(bottom.scopes)
        forward += [_Numbered(top.number, top.scopes[:top_cut]), _Numbered(bottom.number, bottom.scopes[bottom_cut:])]
        down = (
            _Numbered(top.number, top.scopes[top_cut:]),
            *middle,
            _Numbered(bottom.number, bottom.scopes[:bottom_cut]),
        )
        countdowns.append([layer for layer in down if layer.scopes])
    return [layer for layer in forward if layer.scopes], countdowns


def _ascending(layers: list[_Numbered]) -> list[list[_Numbered]]:
    passes: list[list[_Numbered]] = []
    for layer in layers:
        if not passes or layer.number <= passes[-1][-1].number:
            passes.append([])
        passes[-1].append(layer)
    return passes


def _without_drafts(layers: list[_Numbered]) -> list[_Numbered]:
    """A draft model of one layer has the path of the target's first, so that layer alone seems to run again."""
    first, *rest = layers
    if not rest or not first.runs_twice() or any(layer.runs_twice() for layer in rest):
        return layers
    openers = [at for at, part in enumerate(first.parts()) if part == rest[0].parts()[0]]
    return [_Numbered(first.number, first.scopes[max(openers, default=0) :]), *rest]


def _shown(layers: list[_Numbered], passes: list[list[_Numbered]], host: HostThread, depths: Collection[int]) -> Shown:
    first, last = layers[0].scopes[0], layers[-1].scopes[-1]
    may_go_on = len(passes) == 1 and len(layers) not in depths and _ends_the_capture(last, host)
    shown = Shown(
        not (host.is_cut(first) or (layers is passes[0] and _lacks_parts(layers, passes, 0))),
        not (host.is_cut(last) or (layers is passes[-1] and _lacks_parts(layers, passes, -1)) or may_go_on),
    )
    if any(layer.runs_twice() for layer in layers):
        shown.mixed = TWICE
    elif layers[-1].number - layers[0].number >= len(layers):
        shown.lost = SCOPES_MISSING
        if any(_names_several(scope.name) for layer in layers for scope in layer.scopes):
            # The order of the kernels would number them from 0.
            shown.mixed = replace(_SEVERAL_LAYERS, is_final=layers[0].number > 0)
    return shown


def _names_several(name: str) -> bool:
    match = _NUMBERED.search(name)
    return bool(match and _FURTHER_NUMBER.match(name, match.end()))


def _ends_the_capture(last: Scope, host: HostThread) -> bool:
    """Even where no head follows, the profiler's own stop does. Without launches, the thread shows too little."""
    launches = host.thread.launches
    if not launches or max(launches[-1].start_ns, host.last_switch_ns) >= last.end_ns:
        return False
    return all(scope.end_ns <= last.end_ns for scope in host.scopes)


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
