"""Whether the capture shows where a run of module scopes starts and ends."""

from __future__ import annotations

from itertools import pairwise
from statistics import median

from layertrack.evidence.host import HostThread, instance_of, launches_between
from layertrack.evidence.judge import Shown
from layertrack.evidence.scopes.blocks import identities
from layertrack.evidence.scopes.run import SCOPES_MISSING, TWICE
from layertrack.evidence.scopes.tree import Node, Siblings
from layertrack.trace.index import Scope


def ends_of(siblings: Siblings, host: HostThread) -> Shown:
    samples = {block.module_class: block for block in siblings.blocks}
    parts = {node.own_class for block in (siblings.blocks[0], *samples.values()) for node in block.descendants()}
    return Shown(
        _start_is_shown(siblings, parts, host) and not _lost_its_first_blocks(siblings, host),
        _end_is_shown(siblings, parts, host),
        mixed=TWICE if _repeats_the_block_before(siblings) else None,
        lost=SCOPES_MISSING if any(_follows_a_lost_instance(block, host) for block in siblings.blocks[1:]) else None,
    )


def _repeats_the_block_before(siblings: Siblings) -> bool:
    """In Layer_0 Layer_0 Layer_1 Layer_1, the middle two look like a pass."""
    previous, is_direct = siblings.previous, not any(node.weight for node in siblings.before)
    return bool(previous and is_direct and len(set(identities([previous, siblings.blocks[0]]))) == 1)


def _follows_a_lost_instance(block: Node, host: HostThread) -> bool:
    """The profiler counts a class's instances from 0 as it meets them, so it leaves no number out."""
    name, number = instance_of(block.scope.name)
    return bool(number) and f"{name}_{number - 1}" not in host.recorded_names()


def _lost_its_first_blocks(siblings: Siblings, host: HostThread) -> bool:
    """A tower that was trimmed away takes instances with it too, but leaves no silence inside this model's call."""
    parent, first = siblings.parent, siblings.blocks[0]
    if not _follows_a_lost_instance(first, host):
        return False
    if not parent.is_module:
        return not any("Embed" in node.own_class for node in siblings.before[-2:])
    opened_ns = siblings.before[-1].scope.end_ns if siblings.before else parent.scope.start_ns
    calls = launches_between(host.thread, opened_ns, first.scope.start_ns)
    times_ns = [opened_ns, *(call.start_ns for call in calls), first.scope.start_ns]
    block_ns = median(block.scope.end_ns - block.scope.start_ns for block in siblings.blocks)
    return max(later - earlier for earlier, later in pairwise(times_ns)) > block_ns / 2


def _start_is_shown(siblings: Siblings, parts: set[str], host: HostThread) -> bool:
    parent, first, before = siblings.parent, siblings.blocks[0], siblings.before
    if host.is_cut(first.scope):
        return False
    if parent.parent and not host.is_cut(parent.scope) and parent.scope.start_ns < first.scope.start_ns:
        # A tool that trims a trace clips the scopes that cross its edges to one instant.
        edge_ns = host.window_at(first.scope.start_ns).scopes[0].start_ns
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
            parent.parent.scope.end_ns == edge_ns >= host.window_at(last.scope.start_ns).scopes[-1].start_ns
            and not _launches(host, last.scope.end_ns, edge_ns)
            and not after
        )
        if not is_clipped and (last.scope.end_ns < edge_ns or last.weight >= first.weight):
            return True
    # The next layer's first norm looks like the final norm, until something that no layer holds follows.
    if any(node.own_class not in parts and not host.is_cut(node.scope) for node in after):
        return True
    return bool(after) and not parent.parent and host.is_cut(Scope(after[0].scope.end_ns, parent.scope.end_ns, ""))


def _launches(host: HostThread, start_ns: int, end_ns: int) -> bool:
    return any(call.work for call in launches_between(host.thread, start_ns, end_ns))
