"""Find the layer stacks in the structure of `nn.Module:` scopes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

from layertrack.evidence.host import HostThread, launches_between, step_phase
from layertrack.evidence.model import is_embedding
from layertrack.evidence.scopes.blocks import are_kin, choose_blocks, identities, is_attention, plainer_blocks
from layertrack.evidence.scopes.containers import open_containers
from layertrack.evidence.scopes.missed import has_unscoped_layer, possible_layers
from layertrack.evidence.scopes.run import (
    DEPTH_SETTLES,
    END_NOT_SHOWN,
    START_NOT_SHOWN,
    UNSCOPED_LAYER,
    Block,
    ScopedRun,
)
from layertrack.evidence.scopes.tree import Node, Siblings, build_tree
from layertrack.trace.index import MODULE_PREFIX, Scope

_DEEPEST_SEARCH = 60


def module_runs(host: HostThread, depths: Collection[int], *, on_gpu: bool) -> list[ScopedRun]:
    search, tree = _Search(depths), module_tree(host, on_gpu=on_gpu)
    found = search.under(tree, 0)
    # In a first pass, warm-up elsewhere in the parent can outweigh blocks that other passes show to be layers.
    if not search.outweighed.isdisjoint(known := {siblings.blocks[0].scope.name for siblings in found}):
        search = _Search(depths, known)
        found = search.under(tree, 0)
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
    return [_with_every_layer(siblings, host, depths, search) for siblings in outer]


def _with_every_layer(siblings: Siblings, host: HostThread, depths: Collection[int], search: _Search) -> ScopedRun:
    """Where a layer may lie outside the blocks, only a stated depth says whether one does."""
    run = _settled(as_run(siblings, host), siblings.blocks, depths)
    if run.fault or len(run.blocks) in depths:
        return run
    if has_unscoped_layer(siblings, host):
        run.fault = UNSCOPED_LAYER
    elif possible := possible_layers(siblings, lambda node: bool(search.under(node, 0))):
        blocks = sorted(siblings.blocks + possible, key=lambda node: node.scope.start_ns)
        if len(blocks) in depths:
            before, after = ([n for n in side if n not in possible] for side in (siblings.before, siblings.after))
            return as_run(replace(siblings, blocks=blocks, before=before, after=after), host)
        classes = " and ".join(sorted({node.module_class for node in possible}))
        run.fault = f"the {classes} beside its {run.stack} scopes may or may not count as a layer; {DEPTH_SETTLES}"
    return run


def module_tree(host: HostThread, *, on_gpu: bool) -> Node:
    scopes = (scope for scope in host.forward_scopes if scope.name.startswith(MODULE_PREFIX) or step_phase(scope.name))
    return build_tree(scopes, host.thread, on_gpu=on_gpu)


class _Search:
    def __init__(self, depths: Collection[int], first_layers: Collection[str] = ()) -> None:
        self._depths, self._first_layers = depths, first_layers
        self.outweighed: set[str] = set()
        self._known: dict[Node, list[Siblings]] = {}

    def under(self, parent: Node, level: int) -> list[Siblings]:
        if len(parent.children) == 0 or level > _DEEPEST_SEARCH:
            return []
        if parent not in self._known:
            self._known[parent] = self._outermost(parent, level + 1)
        return self._known[parent]

    def _outermost(self, parent: Node, level: int) -> list[Siblings]:
        open_containers(parent, self._depths)
        blocks = [block for block in choose_blocks(parent) if block.is_module]
        if blocks and not self._are_whole_models(blocks, parent, level):
            chosen = set(blocks)
            towers = [child for child in parent.children if child not in chosen and self.under(child, level)]
            if blocks[0].scope.name in self._first_layers or _do_most_of_the_work(blocks, parent, towers):
                inner = [siblings for tower in towers for siblings in self.under(tower, level)]
                return [*split_into_runs(parent, blocks), *inner]
            self.outweighed.add(blocks[0].scope.name)
        return [siblings for child in parent.children for siblings in self.under(child, level)]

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
    if len(blocks) < 4:  # a vision tower may outweigh the layers beside it, but so does a backbone its few heads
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
        Block(node.scope.start_ns, node.scope.end_ns, [name, *node.wrapped_names()[1:], *node.part_names()])
        for node, name in zip(nodes, identities(nodes), strict=True)
    ]
    place = f" under {parent.own_class}" if parent.is_module else ""
    return ScopedRun(
        host,
        classes.most_common(1)[0][0],
        blocks,
        f"{len(nodes)} {' and '.join(classes)} scopes{place}",
        _fault(siblings, host),
        has_embedding=any(
            n.weight and is_embedding(n.own_class) for node in siblings.before for n in (node, *node.children)
        ),
    )


def _fault(siblings: Siblings, host: HostThread) -> str | None:
    samples = {block.module_class: block for block in siblings.blocks}
    parts = {node.own_class for block in (siblings.blocks[0], *samples.values()) for node in block.descendants()}
    if not _start_is_shown(siblings, parts, host):
        return START_NOT_SHOWN
    return None if _end_is_shown(siblings, parts, host) else END_NOT_SHOWN


def _start_is_shown(siblings: Siblings, parts: set[str], host: HostThread) -> bool:
    parent, first, before = siblings.parent, siblings.blocks[0], siblings.before
    if host.is_cut(first.scope):
        return False
    if parent.parent and not host.is_cut(parent.scope) and parent.scope.start_ns < first.scope.start_ns:
        # A tool that trims a trace clips the scopes that cross its edges to one instant.
        edge_ns = host.thread.scopes[0].start_ns
        is_clipped = edge_ns == parent.scope.start_ns and (
            any(node.scope.start_ns == edge_ns for node in before)
            or (parent.parent.scope.start_ns == edge_ns and not _launches(host, edge_ns, first.scope.start_ns))
        )
        has_remains = not parent.is_module and any(node.children and node.own_class in parts for node in before)
        if not is_clipped and not has_remains:
            return True
    strangers = [node for node in before if node.own_class not in parts and not host.is_cut(node.scope)]
    if not strangers or any("Embed" in node.own_class or not node.is_module for node in strangers):
        return bool(strangers)
    # At the capture's edge, a stranger may be what is left of a first layer of another kind.
    follows_profiler_start = not parent.parent and host.is_cut(Scope(parent.scope.start_ns, first.scope.start_ns, ""))
    is_inside_capture = before[0] is not parent.children[0] or follows_profiler_start
    is_clipped_stub = parent.is_module and before[0].scope.start_ns == parent.scope.start_ns and not before[0].weight
    return is_inside_capture or (
        len(strangers) == len(before) and not is_clipped_stub and not any(node.children for node in before)
    )


def _end_is_shown(siblings: Siblings, parts: set[str], host: HostThread) -> bool:
    parent, first, last, after = siblings.parent, siblings.blocks[0], siblings.blocks[-1], siblings.after
    if host.is_cut(last.scope):
        return False
    if parent.parent and not host.is_cut(parent.scope):
        edge_ns = parent.scope.end_ns
        is_clipped = (
            parent.parent.scope.end_ns == edge_ns >= host.thread.scopes[-1].start_ns
            and not _launches(host, last.scope.end_ns, edge_ns)
            and not after
        )
        if not is_clipped and (last.scope.end_ns < edge_ns or last.weight >= first.weight):
            return True
    # The next layer's first norm looks like the final norm, until something that no layer holds follows.
    return any(node.own_class not in parts and not host.is_cut(node.scope) for node in after) or (
        parent.parent is None and any(node.scope.end_ns < host.last_switch_ns for node in after)
    )


def _launches(host: HostThread, start_ns: int, end_ns: int) -> bool:
    return any(call.work for call in launches_between(host.thread, start_ns, end_ns))


def _settled(run: ScopedRun, nodes: list[Node], depths: Collection[int]) -> ScopedRun:
    """Where the blocks can be read as layers in two ways, only a stated depth chooses."""
    if len(nodes) in depths:
        return run
    if (period := _turns(nodes)) > 1:
        if len(nodes) // period in depths:
            groups = [run.blocks[at : at + period] for at in range(0, len(nodes), period)]
            run.blocks = [Block(g[0].start_ns, g[-1].end_ns, [n for b in g for n in b.names]) for g in groups]
            run.evidence += f", {period} to a layer"
        else:
            classes = " and ".join(dict.fromkeys(node.module_class for node in nodes))
            doubt = f"its {classes} scopes take turns, and may be layers or parts of layers"
            run.fault = run.fault or f"{doubt}; {DEPTH_SETTLES}"
    elif plain := plainer_blocks(nodes):
        classes = " and ".join(sorted({node.module_class for node in plain}))
        if len(nodes) - len(plain) in depths:
            run.blocks = [block for block, node in zip(run.blocks, nodes, strict=True) if node not in plain]
            run.evidence += f", less the {len(plain)} {classes}"
        else:
            run.fault = run.fault or f"its {classes} scopes may or may not count as layers; {DEPTH_SETTLES}"
    return run


def _turns(nodes: list[Node]) -> int:
    """How many unlike blocks take turns: 2 in Attention, FeedForward, Mamba, FeedForward, ..."""
    classes = [node.module_class for node in nodes]
    for period in range(2, len(set(classes)) + 1):
        places = [set(classes[at::period]) for at in range(period)]
        if len(nodes) % period == 0 and len(nodes) > period and sum(map(len, places)) == len(set(classes)):
            return 1 if all(are_kin(*pair) for pair in pairwise(nodes[:period])) else period
    return 1
