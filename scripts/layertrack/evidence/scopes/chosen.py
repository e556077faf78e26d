"""The runs of the scopes that --layer-scope names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import groupby, pairwise

from layertrack.evidence.advice import Remedy
from layertrack.evidence.host import HostThread, launches_between
from layertrack.evidence.judge import Fault, Shown
from layertrack.evidence.scopes.modules import as_run, split_into_runs
from layertrack.evidence.scopes.numbered import layer_number
from layertrack.evidence.scopes.run import Block, ScopedRun
from layertrack.evidence.scopes.tree import Node, Siblings, build_trees
from layertrack.evidence.step_names import step_phase
from layertrack.trace.index import MODULE_PREFIX

_ONLY_SOME = Fault("--layer-scope matches only some blocks of their class", "Make --layer-scope match them all.")
_ONE_NAME = Fault("its scopes all have one name, so only the model's depth shows that this is one pass", Remedy.DEPTH)


def matches(pattern: re.Pattern[str], name: str) -> bool:
    """The name may be matched with or without its prefix and instance number."""
    bare = name.removeprefix(MODULE_PREFIX)
    forms = (name, bare, bare.rpartition("_")[0]) if bare != name else (name,)
    return any(map(pattern.search, forms))


def chosen_runs(
    host: HostThread, pattern: re.Pattern[str], depths: Collection[int], *, on_gpu: bool
) -> list[ScopedRun]:
    """Numbered annotations are left to their own reader."""
    names = {scope.name for scope in host.forward_scopes}
    chosen = {name for name in names if matches(pattern, name) and not layer_number(name, any_number=True)}
    only_modules = all(name.startswith(MODULE_PREFIX) for name in chosen)
    scopes = [
        s for s in host.forward_scopes if not only_modules or s.name.startswith(MODULE_PREFIX) or step_phase(s.name)
    ]
    nodes = sorted(_outermost(build_trees(scopes, host, on_gpu=on_gpu), chosen), key=lambda n: n.scope.start_ns)
    runs: list[ScopedRun] = []
    for _, in_one_model in groupby(
        nodes, key=lambda node: _model_call(node) or host.window_at(node.scope.start_ns).start_ns
    ):
        parts: list[tuple[Siblings, ScopedRun]] = []
        for parent, group in groupby(in_one_model, key=lambda node: node.parent):
            assert parent
            blocks = list(group)
            if len(blocks) > 1 and len({node.scope.name for node in blocks}) == 1 and not _differ_inside(blocks):
                runs += _runs_by_position(parent, blocks, host, depths)
            else:
                own = [(siblings, as_run(siblings, host)) for siblings in split_into_runs(parent, blocks)]
                classes = {node.own_class for node in blocks}
                if any(node.own_class in classes and node.scope.name not in chosen for node in parent.children):
                    for _, run in own:
                        run.shown.mixed = _ONLY_SOME
                parts += own
        runs += _joined_across_parents(parts, depths)
    return runs


def _outermost(roots: list[Node], chosen: set[str]) -> Iterator[Node]:
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.scope.name in chosen:
            yield node
        else:
            pending += node.children


def _differ_inside(blocks: list[Node]) -> bool:
    return blocks[0].is_module and len({child.scope.name for block in blocks for child in block.children[:1]}) > 1


def _model_call(node: Node) -> Node | None:
    outermost, above = None, node.parent
    while above:
        outermost, above = above if above.is_module else outermost, above.parent
    return outermost


def _joined_across_parents(parts: list[tuple[Siblings, ScopedRun]], depths: Collection[int]) -> list[ScopedRun]:
    """Stages that follow one another directly are one stack. Towers have other modules between them."""
    runs = [run for _, run in parts[:1]]
    whole_depth = sum(len(run.blocks) for _, run in parts) in depths
    for (earlier, _), (later, run) in pairwise(parts):
        last = runs[-1]
        distinct = earlier.parent is not later.parent and not set(last.identities()) & set(run.identities())
        if distinct and (whole_depth or not _module_between(earlier.blocks[-1], later.blocks[0])):
            last.blocks += run.blocks
            last.shown = last.shown.joined(run.shown)
            last.evidence = f"{len(last.blocks)} {last.stack} scopes, chosen by --layer-scope"
        else:
            runs.append(run)
    for run in runs:
        model = _model_call(parts[0][0].blocks[0])
        if model and len(parts) > len(runs) and run.host.is_cut(model.scope):
            run.shown.start = False
    return runs


def _module_between(earlier: Node, later: Node) -> bool:
    start_ns, end_ns = earlier.scope.end_ns, later.scope.start_ns
    for node in (earlier, later):
        while node.parent:
            for other in node.parent.children:
                if other.weight and start_ns <= other.scope.start_ns and other.scope.end_ns <= end_ns:
                    return True
            node = node.parent
    return False


def _runs_by_position(parent: Node, nodes: list[Node], host: HostThread, depths: Collection[int]) -> list[ScopedRun]:
    """Scopes with one name for every layer: only other work between them shows where a pass ends."""
    work = [
        sum(bool(call.work) for call in launches_between(host.thread, left.scope.end_ns, right.scope.start_ns))
        for left, right in pairwise(nodes)
    ]
    usual = sorted(work)[(len(work) - 1) // 2]
    edges = [0, *(at + 1 for at, count in enumerate(work) if count > usual), len(nodes)]
    runs = []
    for first, end in pairwise(edges):
        blocks = [
            Block(node.scope.start_ns, node.scope.end_ns, [f"{node.scope.name} #{at}"])
            for at, node in enumerate(nodes[first:end])
        ]
        is_in_a_call = parent.parent is not None and not host.is_cut(parent.scope)
        shown = Shown(is_in_a_call or first > 0, is_in_a_call or end < len(nodes))
        if not nodes[0].on_gpu and len(blocks) not in depths:
            shown.mixed = _ONE_NAME
        runs.append(ScopedRun(host, nodes[0].own_class, blocks, f"{len(blocks)} {nodes[0].own_class} scopes", shown))
    return runs
