"""Which of a module's children are layers."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import pairwise
from statistics import median

from layertrack.evidence.scopes.tree import Node

# torch.nn's building bricks, and heads. A row of them is part of a layer, or of what follows the layers.
_PRIMITIVE = re.compile(r"(?:Linear|Conv(?:Transpose)?|Norm|Embedding|Dropout|Pool|Head)(?:\d[dD])?$")
# The last word of a class: Layer in Qwen3DecoderLayer, Block2D in UpDecoderBlock2D
_LAST_WORD = re.compile(r"[A-Z]+[a-z]*(?:\d[dD])?$")
# Modules that change the shape of what passes between layers
_CONNECTOR = re.compile(r"(?:Merg(?:er|ing)|(?:Down|Up)sampl(?:er?|ing)|Adapter|Projector)(?:\d[dD])?$")
_ATTENTION = re.compile(r"Attention|Attn")
# Where a block stands in an hourglass model. Each place is a list of its own: down_blocks, mid_block, up_blocks.
_PLACE = re.compile(r"(Down|Up|Mid|Cent)(?:dle|er|re)?(?![a-z])")


def choose_blocks(parent: Node, among: list[Node] | None = None) -> list[Node]:
    """The children that repeat as layers do, with any of other classes that belong among them."""
    by_class: defaultdict[str, list[Node]] = defaultdict(list)
    for child in parent.children if among is None else among:
        if _could_be_a_layer(child, parent):
            by_class[child.module_class].append(child)
    repeated = [nodes for nodes in by_class.values() if _instances(nodes) > 1]
    if not repeated:
        return []
    blocks = max(repeated, key=lambda nodes: sum(node.weight for node in nodes))
    typical = max(median(node.weight for node in blocks), 1)
    others = [nodes for nodes in by_class.values() if nodes is not blocks]
    while joining := [nodes for nodes in others if _belongs(nodes, blocks, typical, parent)]:
        blocks = sorted(blocks + joining[0], key=lambda node: node.scope.start_ns)
        others.remove(joining[0])
    return blocks


def opposite_blocks(parent: Node, blocks: list[Node]) -> list[Node]:
    """A U-Net's down blocks, where `blocks` are its up blocks, and the reverse."""
    opposite = {"Down": "Up", "Up": "Down"}.get(place_of(blocks[0]))
    return choose_blocks(parent, [child for child in parent.children if place_of(child) == opposite])


def place_of(node: Node) -> str:
    match = _PLACE.search(node.module_class)
    return match[1] if match else ""


def identities(blocks: list[Node]) -> list[str]:
    """Classes made on the fly (FSDP2) number every layer _0; there the first child tells them apart."""
    names = [block.scope.name for block in blocks]
    if len(set(names)) > len({block.own_class for block in blocks}):
        return names
    openers: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for block in blocks:
        for child in block.children[:1]:
            openers[block.scope.name, child.own_class].add(child.scope.name)
    # One instance may open with another class from call to call, as a model does with and without an image.
    shared = {name for (name, _), instances in openers.items() if len(instances) > 1}
    longer = [
        block.scope.name + (block.children[0].scope.name if block.children and block.scope.name in shared else "")
        for block in blocks
    ]
    # So may one layer, where micro-batches take turns at its halves.
    return names if any(a == b for a, b in pairwise(longer)) else longer


def are_kin(first: Node, second: Node) -> bool:
    return _last_word(first) == _last_word(second) or bool(_composite_parts(first) & _composite_parts(second))


def is_attention(node: Node) -> bool:
    return bool(_ATTENTION.search(node.own_class)) and not _PRIMITIVE.search(node.own_class)


def is_connector(node: Node) -> bool:
    return bool(_CONNECTOR.search(node.module_class))


def resembles_a_layer(node: Node, parent: Node) -> bool:
    """It has a module such as a mixer inside, and a norm of its own or a layer's name."""
    has_norm = any("Norm" in child.own_class for child in node.core.children)
    is_built_so = bool(_composite_parts(node)) and (has_norm or _last_word(node) in ("Layer", "Block"))
    return node.is_module and is_built_so and _could_be_a_layer(node, parent) and not is_connector(node)


def plainer_blocks(blocks: list[Node]) -> set[Node]:
    """Blocks of a rarer class that is made of bricks alone, where the others are made of modules such as attention."""
    composite = {block.module_class for block in blocks if _composite_parts(block)}
    plain = {block for block in blocks if block.module_class not in composite}
    return plain if 2 * len(plain) <= len(blocks) else set()


def _instances(nodes: list[Node]) -> int:
    return len(set(identities(nodes)))


def _could_be_a_layer(node: Node, parent: Node) -> bool:
    name = node.module_class
    # torch.compile cuts a model into GraphModules wherever it must, not at layers.
    if name == "GraphModule" or "Embed" in name or _PRIMITIVE.search(name):
        return False
    if name.endswith("Expert") or (name.endswith("MLP") and re.search("(?i)moe|expert", parent.own_class)):
        return False
    return bool(node.core.children) or node.weight > 0


def _belongs(nodes: list[Node], blocks: list[Node], typical_weight: float, parent: Node) -> bool:
    node = max(nodes, key=lambda candidate: candidate.weight)
    samples = {block.module_class: block for block in blocks[len(blocks) // 2 :] + blocks[: len(blocks) // 2]}
    if any(inner.own_class in samples for inner in node.core.descendants()):
        return False  # a tower or a prediction head with layers of its own
    if place_of(node) != place_of(blocks[0]) and _are_stages(blocks):
        return False
    same_word = any(_last_word(node) == _last_word(sample) for sample in samples.values())
    if not same_word and any(node.own_class in _composite_parts(sample) for sample in samples.values()):
        return False  # part of a layer whose own scope is missing
    if any(_composite_parts(node) & _composite_parts(sample) for sample in samples.values()):
        return same_word or not _are_stages(blocks)  # all of a convolutional model is made of the same few blocks
    if is_connector(node):
        return False
    share = node.weight / typical_weight
    if same_word and any(map(is_attention, node.core.children)):
        return True  # however light: a dense layer launches a fraction of what its neighbours' experts do
    first_ns, last_ns = blocks[0].scope.start_ns, blocks[-1].scope.start_ns
    # What recurs as one instance between runs (a sampler, say) lies between passes, not between layers.
    is_own_kind = _instances(nodes) > 1 or (len(nodes) == 1 and parent.is_module)
    if is_own_kind and any(first_ns < other.scope.start_ns < last_ns for other in nodes):
        return same_word or share >= 0.5
    if same_word and (_instances(nodes) > 1 or share >= (0.3 if node.scope.start_ns < first_ns else 0.5)):
        return True
    own = node.features()
    return 0.5 <= share <= 3 and any(
        len(own & theirs) >= max(2, 0.5 * len(own), 0.4 * len(theirs))
        for theirs in map(Node.features, samples.values())
    )


def _are_stages(blocks: list[Node]) -> bool:
    """Stages have a place in their name, or hold smaller blocks: the same one comes twice, and no attention."""
    parts = [child for child in blocks[0].core.children if child.children]
    repeats = len({part.own_class for part in parts}) < len(parts) and not any(map(is_attention, parts))
    return repeats or bool(place_of(blocks[0]))


def _last_word(node: Node) -> str:
    match = _LAST_WORD.search(node.module_class)
    return match[0] if match else node.module_class


def _composite_parts(node: Node) -> set[str]:
    """Such as its attention module. Norms and linear maps are in everything, so they prove nothing."""
    return {child.own_class for child in node.core.children if child.children} - {"Sequential"}
