"""Annotations that carry their layer's number."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from layertrack.evidence.host import HostThread, launches_between, outermost, step_phase
from layertrack.evidence.scopes.run import Block, ScopedRun
from layertrack.trace.index import MODULE_PREFIX, Scope

# model.layers.3, FSDP::pre_forward (layers.3), transformer.h.3.attn, Layer 3, decoder_block_3, layers[3]
_NUMBERED = re.compile(r"(?i)(?<![\w.])([\w.]*?(?:layers?|blocks?|(?<![^\W_])h))[._ /#:\[-]?(\d{1,5})(?![^\W_])")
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


def numbered_runs(host: HostThread, scopes: list[Scope], *, chosen: bool) -> list[ScopedRun]:
    by_stack: defaultdict[str, list[tuple[int, Scope]]] = defaultdict(list)
    for scope in outermost(scope for scope in scopes if layer_number(scope.name, any_number=chosen)):
        if found := layer_number(scope.name, any_number=chosen):
            by_stack[found[0]].append((found[1], scope))
    runs = []
    for stack, numbered in by_stack.items():
        for numbers, blocks, twice in _ascending(stack, numbered):
            run = ScopedRun(host, stack, blocks, f"{len(blocks)} {stack}.N annotations", None, numbers[0])
            if twice:
                run.fault = "a layer's scope comes twice in a row, as when two micro-batches are interleaved"
            elif numbers != list(range(numbers[0], numbers[-1] + 1)):
                run.fault = "some of its layers' scopes are missing"
            if chosen or _hold_their_work(run):
                runs.append(run)
    return runs


def _ascending(stack: str, numbered: list[tuple[int, Scope]]) -> Iterator[tuple[list[int], list[Block], bool]]:
    numbers: list[int] = []
    blocks: list[Block] = []
    seen: set[str] = set()
    twice = False
    for number, scope in numbered:
        if numbers and number < numbers[-1]:
            yield numbers, blocks, twice
            numbers, blocks, seen, twice = [], [], set(), False
        if numbers and number == numbers[-1]:  # the parts of one layer, or FSDP's hooks on each side of it
            blocks[-1].end_ns = scope.end_ns
            twice |= scope.name in seen and bool(re.search(r"\d\W*$", scope.name))
        else:
            numbers.append(number)
            blocks.append(Block(scope.start_ns, scope.end_ns, [identity(stack, number)]))
        seen.add(scope.name)
    yield numbers, blocks, twice


def _hold_their_work(run: ScopedRun) -> bool:
    """A marker around one operator of each layer numbers that operator, not the layer."""
    thread = run.host.thread
    inside = sum(len(call.work) for calls in run.launches_by_block() for call in calls)
    if total := sum(len(call.work) for call in launches_between(thread, run.start_ns, run.end_ns)):
        return inside >= 0.75 * total
    return sum(right.start_ns - left.end_ns for left, right in pairwise(run.blocks)) <= (run.end_ns - run.start_ns) / 2
