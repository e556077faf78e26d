"""Layers that are grouped in containers, such as the segments of a checkpointed model."""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby, takewhile

from layertrack.evidence.scopes.blocks import choose_blocks, identities, is_attention, is_connector
from layertrack.evidence.scopes.tree import Node

_PLAIN = "Sequential"


def open_containers(parent: Node, depths: Collection[int]) -> None:
    """Where several children hold parts of one stack, put what they hold in their place."""
    held = {child: blocks for child in parent.children if (blocks := _held_by(child))}
    classes = {block.module_class for blocks in held.values() for block in blocks}
    members = {
        child: held.get(child, [child]) for child in parent.children if child in held or child.module_class in classes
    }
    if not held or _count(list(members)) in {1, *depths}:
        return
    opened: set[Node] = set()
    inner = [block for blocks in members.values() for block in blocks]
    if _count(inner) in depths and len({container.module_class for container in held}) == 1:
        opened.update(held)
    for is_plain, group in groupby(
        parent.children, lambda c: c in members and (c not in held or c.own_class == _PLAIN)
    ):
        nodes = list(group)
        if is_plain and _count(nodes) > 1 and _are_alike([block for node in nodes for block in members[node]]):
            opened.update(node for node in nodes if node in held)
    parent.children = [
        node for child in parent.children for node in (child.core.children if child in opened else [child])
    ]
    for child in parent.children:
        child.parent = parent


def blocks_inside(containers: list[Node]) -> tuple[int, str] | None:
    """How many blocks they hold in all, and their class, where a stated depth would open them."""
    held = list(takewhile(bool, map(_held_by, containers)))
    inner = [block for blocks in held for block in blocks]
    if len(held) < len(containers) or any(len({n.module_class for n in own}) > 1 for own in (containers, inner)):
        return None
    return _count(inner), inner[0].module_class


def _held_by(node: Node) -> list[Node]:
    """Its blocks, inside any wrappers, unless it has parts of its own, as a layer or a whole model has."""
    parts = [child for child in node.core.children if child.weight and not is_connector(child)]
    if not node.is_module or len(parts) < 2 or any(not part.children or is_attention(part) for part in parts):
        return []
    return parts if set(parts) <= set(choose_blocks(node.core)) else []


def _count(nodes: list[Node]) -> int:
    return len(set(identities(nodes)))


def _are_alike(blocks: list[Node]) -> bool:
    """One wrapper class may hold a layer's attention, and then its feed-forward half."""
    if all(any(map(is_attention, block.core.children)) for block in blocks):
        return len({block.module_class for block in blocks}) == 1
    return len({frozenset({_PLAIN, *(node.own_class for node in block.core.descendants())}) for block in blocks}) == 1
