"""Find the layer stacks in the structure of `nn.Module:` scopes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

from layertrack.evidence.advice import Remedy
from layertrack.evidence.host import HostThread
from layertrack.evidence.judge import Fault
from layertrack.evidence.names import is_embedding
from layertrack.evidence.scopes.blocks import (
    are_kin,
    choose_blocks,
    identities,
    is_attention,
    opposite_blocks,
    plainer_blocks,
    resembles_a_layer,
)
from layertrack.evidence.scopes.containers import blocks_inside, open_containers
from layertrack.evidence.scopes.ends import ends_of
from layertrack.evidence.scopes.missed import has_unscoped_layer, possible_layers
from layertrack.evidence.scopes.run import Block, ScopedRun
from layertrack.evidence.scopes.tree import Node, Siblings, build_trees
from layertrack.evidence.step_names import step_phase
from layertrack.trace.index import MODULE_PREFIX

_DEEPEST_SEARCH = 60
_FEWEST_BESIDE_A_TOWER = 4
_DEPTH_SETTLES = "the model's depth settles that"
_UNSCOPED_LAYER = Fault(
    f"work beside its scopes looks like a layer that has no scope; {_DEPTH_SETTLES}", Remedy.DEPTH, False
)


def module_runs(host: HostThread, depths: Collection[int], *, on_gpu: bool) -> list[ScopedRun]:
    search, trees = _Search(depths), module_trees(host, on_gpu=on_gpu)
    found = [siblings for tree in trees for siblings in search.under(tree, 0)]
    # In a first pass, warm-up elsewhere in the parent can outweigh blocks that other passes show to be layers.
    if not search.outweighed.isdisjoint(known := {siblings.blocks[0].scope.name for siblings in found}):
        search = _Search(depths, known)
        found = [siblings for tree in trees for siblings in search.under(tree, 0)]
    # Where a layer's own scope is missing, its experts look outermost. They are still parts of a layer.
    samples = {block.module_class: block for siblings in found for block in siblings.blocks}
    inner = {(n.parent.own_class, n.own_class) for b in samples.values() for n in b.core.descendants() if n.parent}
    inner_classes = {child for _, child in inner}
    outer = [
        siblings
        for siblings in found
        if (siblings.parent.own_class, siblings.blocks[0].own_class) not in inner
        and (siblings.parent.is_module or siblings.blocks[0].module_class not in inner_classes)
    ]
    runs = [_with_every_layer(siblings, host, depths, search) for siblings in outer]
    # Between two pauses a pass may lack the signs of its ends, and yet run every layer of a pass that has them.
    whole = {run.identities() for run in runs if not run.fault}
    for run, siblings in zip(runs, outer, strict=True):
        is_enclosed = siblings.before and siblings.after and not siblings.parent.parent
        if is_enclosed and run.identities() in whole:
            run.shown.start = run.shown.end = True
        run.inner_blocks = None if depths else blocks_inside(siblings.blocks)
    return runs


def _with_every_layer(siblings: Siblings, host: HostThread, depths: Collection[int], search: _Search) -> ScopedRun:
    """Where a layer may lie outside the blocks, only a stated depth says whether one does."""
    run = _settled(as_run(siblings, host), siblings.blocks, depths)
    if run.fault or len(run.blocks) in depths:
        return run
    if has_unscoped_layer(siblings, host):
        run.shown.gap = _UNSCOPED_LAYER
    elif possible := possible_layers(siblings, lambda node: bool(search.under(node, 0))):
        blocks = sorted(siblings.blocks + possible, key=lambda node: node.scope.start_ns)
        if len(blocks) in depths:
            before, after = ([n for n in side if n not in possible] for side in (siblings.before, siblings.after))
            return as_run(replace(siblings, blocks=blocks, before=before, after=after), host)
        classes = " and ".join(sorted({node.module_class for node in possible}))
        run.shown.depth = _needs_depth(f"the {classes} beside its {run.stack} scopes may or may not count as a layer")
    return run


def _needs_depth(doubt: str) -> Fault:
    return Fault(f"{doubt}; {_DEPTH_SETTLES}", Remedy.DEPTH)


def module_trees(host: HostThread, *, on_gpu: bool) -> list[Node]:
    scopes = (scope for scope in host.forward_scopes if scope.name.startswith(MODULE_PREFIX) or step_phase(scope.name))
    return build_trees(scopes, host, on_gpu=on_gpu)


class _Search:
    def __init__(self, depths: Collection[int], first_layers: Collection[str] = ()) -> None:
        self._depths, self._first_layers = depths, first_layers
        self.outweighed: set[str] = set()
        self._known: dict[Node, list[Siblings]] = {}

    def under(self, parent: Node, level: int) -> list[Siblings]:
        while len(parent.children) == 1:
            (parent,) = parent.children
        if len(parent.children) == 0 or level > _DEEPEST_SEARCH:
            return []
        if parent not in self._known:
            self._known[parent] = self._outermost(parent, level + 1)
        return self._known[parent]

    def _outermost(self, parent: Node, level: int) -> list[Siblings]:
        open_containers(parent, self._depths)
        blocks = [block for block in choose_blocks(parent) if block.is_module]
        if blocks and not self._are_whole_models(blocks, parent, level):
            other_half = opposite_blocks(parent, blocks)
            towers = self._towers(parent, blocks + other_half, level)
            if (
                blocks[0].scope.name in self._first_layers
                or _do_most_of_the_work(blocks + other_half, parent, towers)
                or self._are_layers_whatever_they_weigh(blocks, parent, towers, level)
            ):
                inner = [siblings for tower in towers for siblings in self.under(tower, level)]
                return [*(run for own in (blocks, other_half) if own for run in split_into_runs(parent, own)), *inner]
            self.outweighed.add(blocks[0].scope.name)
        return [siblings for child in parent.children for siblings in self.under(child, level)]

    def _towers(self, parent: Node, blocks: list[Node], level: int) -> list[Node]:
        """Other children that hold stacks. A middle block holds only what the blocks beside it are made of."""
        chosen, parts = set(blocks), {part.own_class for block in blocks for part in block.core.children}
        return [
            child
            for child in parent.children
            if child not in chosen and any(run.blocks[0].own_class not in parts for run in self.under(child, level))
        ]

    def _are_layers_whatever_they_weigh(self, blocks: list[Node], parent: Node, towers: list[Node], level: int) -> bool:
        """A head or a loss may outweigh the layers. Beside a tower, a few blocks may be that tower's heads."""
        if towers and len(blocks) < _FEWEST_BESIDE_A_TOWER:
            return False
        return all(resembles_a_layer(block, parent) for block in blocks) or (
            len(blocks) >= _FEWEST_BESIDE_A_TOWER and all(self.under(block, level) for block in blocks)
        )

    def _are_whole_models(self, blocks: list[Node], parent: Node, level: int) -> bool:
        """Two text encoders, or a draft and its target, can be siblings of one class."""
        distinct = list(dict(zip(identities(blocks), blocks, strict=True)).values())
        for block in distinct[:4]:
            for inner in self.under(block, level):
                earlier = [node for node in block.descendants() if _ends_before(node, inner)]
                if any("Embed" in node.own_class for node in earlier):
                    return True
                if any(map(is_attention, block.core.children)):
                    continue  # what repeats beside attention is part of a layer, as experts are
                is_deep = any(part.children for part in inner.blocks[0].core.children)
                if len(inner.blocks) > len(distinct) and len(distinct) <= 4 and (is_deep or not parent.is_module):
                    return True
        return False


def _ends_before(node: Node, inner: Siblings) -> bool:
    return node.scope.end_ns <= inner.blocks[0].scope.start_ns and "Rotary" not in node.own_class


def _do_most_of_the_work(blocks: list[Node], parent: Node, towers: list[Node]) -> bool:
    if not parent.is_module:  # a step may hold any amount of other work
        return any(block.weight for block in blocks)
    # A vision tower may outweigh the layers beside it, but so does a backbone its few heads.
    if len(blocks) < _FEWEST_BESIDE_A_TOWER:
        towers = []
    return 2 * sum(block.weight for block in blocks) > parent.weight - sum(tower.weight for tower in towers) or (
        2 * sum(block.gpu_time_ns for block in blocks) > parent.gpu_time_ns - sum(t.gpu_time_ns for t in towers)
    )


def split_into_runs(parent: Node, blocks: list[Node]) -> Iterator[Siblings]:
    position = {child: at for at, child in enumerate(parent.children)}
    edges = [-1, *(position[block] for block in blocks), len(parent.children)]
    between = [parent.children[left + 1 : right] for left, right in pairwise(edges)]
    gaps_with = Counter(name for gap in between[1:-1] for name in {node.own_class for node in gap})
    names = identities(blocks)
    repeats = len(set(names)) < len(names)
    last_of_class = {block.module_class: at for at, block in enumerate(blocks)}

    def run_of(first: int, end: int) -> Siblings:
        previous = blocks[first - 1] if first else None
        return Siblings(parent, blocks[first:end], between[first], between[first + 1 : end], between[end], previous)

    first, seen, classes_last_until = 0, set[str](), -1
    for at, name in enumerate(names):
        unusual = any(node.weight and 2 * gaps_with[node.own_class] < len(blocks) for node in between[at])
        # Within one module call, an odd sibling ends the stack only where the kind of block changes for good.
        ends_stack = unusual and (repeats or not parent.is_module or classes_last_until < at)
        if at and (name in seen or ends_stack):
            yield run_of(first, at)
            first, seen = at, set()
        seen.add(name)
        classes_last_until = max(classes_last_until, last_of_class[blocks[at].module_class])
    yield run_of(first, len(blocks))


def as_run(siblings: Siblings, host: HostThread) -> ScopedRun:
    nodes, parent = siblings.blocks, siblings.parent
    classes = Counter(node.module_class for node in nodes)
    blocks = [
        Block(
            node.scope.start_ns,
            node.scope.end_ns,
            [name, *node.wrapped_names()[1:], *node.part_names()],
            node.scope in host.unsure_scopes,
        )
        for node, name in zip(nodes, identities(nodes), strict=True)
    ]
    place = f" under {parent.own_class}" if parent.is_module else ""
    return ScopedRun(
        host,
        classes.most_common(1)[0][0],
        blocks,
        f"{len(nodes)} {' and '.join(classes)} scopes{place}",
        ends_of(siblings, host),
        has_embedding=any(
            n.weight and is_embedding(n.own_class) for node in siblings.before for n in (node, *node.children)
        ),
    )


def _settled(run: ScopedRun, nodes: list[Node], depths: Collection[int]) -> ScopedRun:
    """Where the blocks can be read as layers in two ways, only a stated depth chooses."""
    if len(nodes) in depths:
        return run
    if (period := _turns(nodes)) > 1:
        if len(nodes) // period in depths:
            groups = [run.blocks[at : at + period] for at in range(0, len(nodes), period)]
            run.blocks = [
                Block(g[0].start_ns, g[-1].end_ns, [n for b in g for n in b.names], g[-1].has_unsure_end)
                for g in groups
            ]
            run.evidence += f", {period} to a layer"
        else:
            classes = " and ".join(dict.fromkeys(node.module_class for node in nodes))
            doubt = f"its {classes} scopes take turns, and may be layers or parts of layers"
            run.shown.depth = _needs_depth(doubt)
    elif plain := plainer_blocks(nodes):
        classes = " and ".join(sorted({node.module_class for node in plain}))
        if len(nodes) - len(plain) in depths:
            run.blocks = [block for block, node in zip(run.blocks, nodes, strict=True) if node not in plain]
            run.evidence += f", less the {len(plain)} {classes}"
        else:
            run.shown.depth = _needs_depth(f"its {classes} scopes may or may not count as layers")
    return run


def _turns(nodes: list[Node]) -> int:
    """How many unlike blocks take turns: 2 in Attention, FeedForward, Mamba, FeedForward, ..."""
    classes = [node.module_class for node in nodes]
    for period in range(2, len(set(classes)) + 1):
        places = [set(classes[at::period]) for at in range(period)]
        if len(nodes) % period == 0 and len(nodes) > period and sum(map(len, places)) == len(set(classes)):
            return 1 if all(are_kin(*pair) for pair in pairwise(nodes[:period])) else period
    return 1
