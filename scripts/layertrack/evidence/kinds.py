"""Hold the kinds of layer that a config states against the kernels, and give the layers their kinds' names.

Layers of two families, such as linear and full attention, cannot run the same kernels. If they do, the config is
another model's of the same depth. The reverse proves nothing: a trace may show differences that no config states.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations

from layertrack.errors import Refusal
from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Pass
from layertrack.evidence.request import Request

# triton_poi_fused_zeros_6 and _7: a compiler numbers one kernel anew in each piece of a graph
_SERIAL_NUMBER = re.compile(r"^(triton_.*)_\d+$")
_MOST_LISTED = 3
_Clash = tuple[list[int], list[int]]  # the layers of two families that no kernel tells apart


def apply_stated_kinds(passes: list[Pass], request: Request) -> None:
    """`passes` have their final numbers."""
    passes = [found for found in passes if found.method != "anchor"]  # an interval holds parts of two layers
    for depth in dict.fromkeys([request.configured, *request.depths]):
        if depth and depth.kinds:
            _apply(depth, _stacks_it_may_describe(passes, depth, request.first_layer), request)


def _apply(depth: Depth, stacks: list[list[Pass]], request: Request) -> None:
    clashes = [_clash_in_every_pass(stack, depth) for stack in stacks]
    # Beside a tower of the same depth, only kinds that differ can show which stack is which.
    has_rival = any(other.layers == depth.layers and other.stack != depth.stack for other in request.depths)
    if clashes and clashes[0] and all(clashes) and not has_rival:
        raise Refusal(_contradiction(depth, clashes[0], is_stage=stacks[0][0].depth < depth.layers))
    if has_rival and len({kind.family for kind in depth.kinds}) == 1:
        return
    for stack, clash in zip(stacks, clashes, strict=True):
        for layer in (layer for found in stack for layer in found.layers if not clash):
            layer.kind_name = depth.kinds[layer.layer_id].name


def _stacks_it_may_describe(passes: list[Pass], depth: Depth, first_layer: int | None) -> list[list[Pass]]:
    """Those of its depth and, with --first-layer, a pipeline stage's share of it."""
    stacks: defaultdict[tuple[object, str], list[Pass]] = defaultdict(list)
    for found in passes:
        stacks[found.pid, found.stack].append(found)
    time_ns = {key: sum(found.end_ns - found.start_ns for found in own) for key, own in stacks.items()}
    described = []
    for (pid, stack), own in stacks.items():
        numbers = {layer.layer_id for found in own for layer in found.layers}
        # A first stage starts at L0, but so does a tower beside it.
        is_longest = time_ns[pid, stack] == max(ns for (other, _), ns in time_ns.items() if other == pid)
        is_stage = first_layer is not None and (min(numbers) > 0 or is_longest)
        if max(numbers) < depth.layers and (own[0].depth == depth.layers or is_stage):
            described.append(own)
    return described


def _clash_in_every_pass(passes: list[Pass], depth: Depth) -> _Clash | None:
    """One pass may mislead: a data-parallel rank without tokens skips attention of either kind."""
    clash = None
    for found in passes:
        if found.direction == "forward" and found.phase != "idle" and not (clash := _clash(found, depth)):
            return None
    return clash


def _clash(found: Pass, depth: Depth) -> _Clash | None:
    """Two families are told apart by a kernel that runs in every layer of one, and in no layer of the other."""
    families: defaultdict[str, dict[int, frozenset[str]]] = defaultdict(dict)
    for layer in found.layers:
        names = frozenset(event.name for event in layer.work if event.category == "kernel")
        if names and not layer.doubt:
            families[depth.kinds[layer.layer_id].family][layer.layer_id] = _without_serial_numbers(names)
    for first, second in combinations(families.values(), 2):
        if not _marks(first.values(), second.values()) and not _marks(second.values(), first.values()):
            return sorted(first), sorted(second)
    return None


def _marks(own: Iterable[frozenset[str]], others: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset.intersection(*own).difference(*others)


@lru_cache(maxsize=256)
def _without_serial_numbers(names: frozenset[str]) -> frozenset[str]:
    return frozenset(_SERIAL_NUMBER.sub(r"\1", name) for name in names)


def _contradiction(depth: Depth, clash: _Clash, *, is_stage: bool) -> str:
    first, second = (_described(numbers, depth) for numbers in clash)
    cause = "Either --first-layer is wrong, or this is" if is_stage else "So this is"
    return (
        f"the kinds of layer in {depth.source} contradict the trace: no kernel tells {first} from {second}. "
        f"{cause} another model's config. Pass the config of the model that ran."
    )


def _described(numbers: list[int], depth: Depth) -> str:
    listed = ", ".join(f"L{number}" for number in numbers[:_MOST_LISTED]) + ", ..." * (len(numbers) > _MOST_LISTED)
    return f"{listed} ({depth.kinds[numbers[0]].name})"
