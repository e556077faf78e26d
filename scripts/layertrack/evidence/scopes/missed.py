"""Signs that a run of blocks misses a layer, which would shift the numbers after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile
from statistics import median

from layertrack.evidence.host import HostThread, launches_between
from layertrack.evidence.names import is_embedding
from layertrack.evidence.scopes.blocks import place_of, resembles_a_layer
from layertrack.evidence.scopes.tree import Node, Siblings

_FEWEST_NAMES = 3  # a final norm and a head have two of any layer's kernels
_MOST_SAMPLES = 8
Gap = tuple[int, int, list[Node]]  # its start, its end, and the siblings in it


def possible_layers(siblings: Siblings, holds_a_stack: Callable[[Node], bool]) -> list[Node]:
    """Heavy siblings that are built like a layer, and run among the blocks or directly beside them."""
    blocks = siblings.blocks
    classes, typical = {block.module_class for block in blocks}, median(block.weight for block in blocks)

    def is_possible(node: Node) -> bool:
        return (
            0.3 * typical <= node.weight <= 3 * typical
            and (place_of(node) == place_of(blocks[0]) or not place_of(blocks[0]))
            and resembles_a_layer(node, siblings.parent)
            and not any(inner.own_class in classes or is_embedding(inner.own_class) for inner in node.descendants())
            and not holds_a_stack(node)
        )

    def wraps_a_block(node: Node) -> bool:
        """After the layers, such a module is a prediction head. Among them, it may be a hybrid layer."""
        return sum(child.own_class in classes for child in node.children) == 1

    return [
        *takewhile(is_possible, (node for node in reversed(siblings.before) if node.weight)),
        *(node for _, _, nodes in _inner_gaps(siblings) for node in nodes if is_possible(node) or wraps_a_block(node)),
        *takewhile(is_possible, (node for node in siblings.after if node.weight)),
    ]


def has_unscoped_layer(siblings: Siblings, host: HostThread) -> bool:
    """Whether a gap holds most of what a block is made of, outside any module of another kind."""
    samples = list({(block.module_class, block.weight): block for block in siblings.blocks}.values())[:_MOST_SAMPLES]
    parts = {"GraphModule", *(node.own_class for block in samples for node in block.descendants())}
    whole = sum(block.weight for block in siblings.blocks)
    kernels = [Counter(event.name for call in block.launches for event in call.work) for block in samples]
    modules = [Counter(node.own_class for node in block.core.descendants()) for block in samples]
    for start_ns, end_ns, nodes in (*_inner_gaps(siblings), *_outer_gaps(siblings)):
        if any(kernels):
            foreign = {id(call) for node in nodes if node.own_class not in parts for call in node.launches}
            loose = Counter(
                event.name
                for call in launches_between(host.thread, start_ns, end_ns)
                # One launch of that size replays a whole pass.
                if id(call) not in foreign and 2 * len(call.work) < whole and not host.backward.at(call.start_ns)
                for event in call.work
            )
        else:
            loose = Counter(
                n.own_class for node in nodes if node.own_class in parts for n in (node, *node.descendants())
            )
        if loose and any(_covers(loose, own) for own in (kernels if any(kernels) else modules)):
            return True
    return False


def _covers(loose: Counter[str], own: Counter[str]) -> bool:
    shared = loose & own
    return len(shared) >= max(_FEWEST_NAMES, 0.8 * len(own)) and shared.total() >= 0.6 * own.total()


def _inner_gaps(siblings: Siblings) -> Iterator[Gap]:
    for (left, right), nodes in zip(pairwise(siblings.blocks), siblings.between, strict=True):
        yield left.scope.end_ns, right.scope.start_ns, nodes


def _outer_gaps(siblings: Siblings) -> Iterator[Gap]:
    """Outside a module call, only an embedding or other blocks bound what may belong to this pass."""
    parent, before = siblings.parent, siblings.before
    start_ns, end_ns = siblings.blocks[0].scope.start_ns, siblings.blocks[-1].scope.end_ns
    if embeddings := [at for at, node in enumerate(before) if is_embedding(node.own_class)]:
        yield before[embeddings[-1]].scope.end_ns, start_ns, before[embeddings[-1] + 1 :]
    elif siblings.previous:
        yield siblings.previous.scope.end_ns, start_ns, before
    elif parent.is_module:
        yield parent.scope.start_ns, start_ns, before
    if parent.is_module and parent.children[-1] is (siblings.after or siblings.blocks)[-1]:
        yield end_ns, parent.scope.end_ns, siblings.after
