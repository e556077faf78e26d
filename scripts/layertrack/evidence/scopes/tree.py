"""A thread's module calls as a tree, each with the work that it launched."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from layertrack.evidence.host import HostThread, launches_between, launches_kernels
from layertrack.trace.index import MODULE_PREFIX, Launch, Scope, Thread

# nn.Module: Qwen3DecoderLayer_12
_INSTANCE = re.compile(r"_\d+$")


@dataclass(eq=False)
class Node:
    scope: Scope
    thread: Thread
    on_gpu: bool  # otherwise host time stands in for launches
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)

    @property
    def is_module(self) -> bool:
        return self.scope.name.startswith(MODULE_PREFIX)

    @cached_property
    def launches(self) -> list[Launch]:
        calls = launches_between(self.thread, self.scope.start_ns, self.scope.end_ns)
        return [call for call in calls if call.work or launches_kernels(call.name)]

    @cached_property
    def weight(self) -> int:
        if not self.on_gpu:
            return self.scope.end_ns - self.scope.start_ns
        return sum(len(call.work) or 1 for call in self.launches)

    @cached_property
    def gpu_time_ns(self) -> int:
        return sum(event.end_ns - event.start_ns for call in self.launches for event in call.work)

    @cached_property
    def core(self) -> Node:
        """The module inside any wrappers (checkpointing, FSDP), which add no work of their own."""
        node = self
        while len(node.children) == 1:
            (child,) = node.children
            if not child.children or child.weight < 0.8 * node.weight or child.own_class == "GraphModule":
                break
            node = child
        return node

    @cached_property
    def own_class(self) -> str:
        return _INSTANCE.sub("", self.scope.name.removeprefix(MODULE_PREFIX))

    @property
    def module_class(self) -> str:
        return self.core.own_class

    def wrapped_names(self) -> list[str]:
        nodes = [self]
        while nodes[-1] is not self.core:
            nodes += nodes[-1].children
        return [node.scope.name for node in nodes]

    def part_names(self) -> list[str]:
        return [child.scope.name for child in self.core.children]

    def descendants(self) -> Iterator[Node]:
        pending = list(self.children)
        while pending:
            node = pending.pop()
            yield node
            pending += node.children

    def features(self) -> set[str]:
        """What the module is made of: its kernels, or failing those the classes inside it."""
        kernels = {event.name for call in self.launches for event in call.work}
        kernels |= {call.kernel for call in self.launches if call.kernel}
        return kernels or {node.own_class for node in self.descendants()}


@dataclass
class Siblings:
    """A run of blocks, and the other children of their parent around them."""

    parent: Node
    blocks: list[Node]
    before: list[Node]
    between: list[list[Node]]
    after: list[Node]
    previous: Node | None  # the last block of the run before, under the same parent


def build_trees(scopes: Iterable[Scope], host: HostThread, *, on_gpu: bool) -> list[Node]:
    """One for each window, since what ran before a pause says nothing of a pass after it."""
    roots: dict[int, Node] = {}
    parent = None
    for scope in scopes:
        while parent and parent.scope.end_ns <= scope.start_ns:
            parent = parent.parent
        if not parent or not parent.parent:
            window = host.window_at(scope.start_ns)
            if window.start_ns not in roots:
                # On the CPU, a pause may be a long operator.
                end_ns = window.end_ns if on_gpu else host.windows[-1].end_ns
                roots[window.start_ns] = Node(Scope(window.start_ns, end_ns, ""), host.thread, on_gpu)
            parent = roots[window.start_ns]
        node = Node(scope, host.thread, on_gpu, parent)
        parent.children.append(node)
        parent = node
    return list(roots.values())
