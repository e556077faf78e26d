"""Close the module frames whose return the profiler lost.

Such a frame ends with its caller or with the capture, so it holds the siblings that follow it:

    Layer_22 [ norm attn norm mlp  Layer_23 [ norm attn norm mlp ]  norm ]

Another instance of its class shows which children are its own, and the frame is closed before the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from layertrack.trace.index import MODULE_PREFIX, Scope

ROUNDING_NS = 1000  # older traces have whole microseconds
_CONTAINER = f"{MODULE_PREFIX}Sequential"  # it holds anything, its own class included
MakeUp = tuple[str, ...]  # the classes of a frame's children


class ClosedFrames(NamedTuple):
    scopes: list[Scope]
    unsure: set[Scope]  # these may still hold work that is not theirs, or lack some that is


class _Frame:
    __slots__ = ("caller", "children", "end_ns", "is_unsure", "kind", "overran", "scope")

    def __init__(self, scope: Scope, caller: _Frame | None) -> None:
        self.scope, self.caller, self.end_ns = scope, caller, scope.end_ns
        self.kind = scope.name.rpartition("_")[0]
        self.children: list[_Frame] = []
        self.overran = self.is_unsure = False

    def make_up(self) -> MakeUp:
        return tuple(child.kind for child in self.children)

    def tail_ns(self) -> tuple[int, int]:
        return self.children[-1].end_ns if self.children else self.scope.start_ns, self.end_ns


def closed_frames(scopes: list[Scope], count_launches: Callable[[int, int], int]) -> ClosedFrames:
    """`scopes` are in order of start, the longer first, and so is the result."""
    frames = _nested([scope for scope in scopes if scope.name.startswith(MODULE_PREFIX)])
    instances: defaultdict[str, defaultdict[MakeUp, list[_Frame]]] = defaultdict(lambda: defaultdict(list))
    for frame in frames:
        instances[frame.kind][frame.make_up()].append(frame)
    for frame in reversed(frames):  # a frame's children before the frame
        if frame.overran or (len(instances[frame.kind]) > 1 and frame.kind != _CONTAINER):
            _close(frame, instances[frame.kind], count_launches)
    changed = {f.scope: Scope(f.scope.start_ns, f.end_ns, f.scope.name) for f in frames if f.end_ns != f.scope.end_ns}
    if changed:
        scopes = sorted((changed.get(scope, scope) for scope in scopes), key=lambda s: (s.start_ns, -s.end_ns))
    return ClosedFrames(scopes, {changed.get(frame.scope, frame.scope) for frame in frames if frame.is_unsure})


def _nested(modules: list[Scope]) -> list[_Frame]:
    """No frame outlasts its caller, and none ends inside its successor."""
    frames = []
    root = caller = _Frame(Scope(-(2**100), 2**100, ""), None)
    for scope in modules:
        while caller.end_ns <= scope.start_ns:
            caller = caller.caller or root
        frame = _Frame(scope, caller)
        while scope.end_ns > caller.end_ns + ROUNDING_NS:
            is_rounding = caller.end_ns - scope.start_ns <= ROUNDING_NS
            if caller.kind != frame.kind and not is_rounding:
                frame.end_ns, frame.overran = caller.end_ns, True
                break
            caller.end_ns, caller.overran = scope.start_ns, caller.overran or not is_rounding
            frame.caller = caller = caller.caller or root
        caller.children.append(frame)
        frames.append(frame)
        caller = frame
    return frames


def _close(frame: _Frame, instances: dict[MakeUp, list[_Frame]], count_launches: Callable[[int, int], int]) -> None:
    assert frame.caller
    make_up, siblings = frame.make_up(), frame.caller.children
    if not frame.overran and frame is not siblings[-1] and frame.kind not in make_up:
        return
    # The longest whole make-up of another instance that this frame's children open with
    for length in range(len(make_up) - (not frame.overran), -1, -1):
        others = list(islice((other for other in instances.get(make_up[:length], ()) if other is not frame), 2))
        if others and frame.kind not in make_up[:length]:
            break
    else:
        frame.is_unsure = frame.overran
        return
    rest = frame.children[length:]
    layer_kinds = {frame.kind, *(sibling.kind for sibling in siblings if sibling.children)}
    if frame.overran or any(child.kind in layer_kinds for child in rest):
        _give_up(frame, rest)
        frame.is_unsure = count_launches(*frame.tail_ns()) != count_launches(*others[0].tail_ns())
    else:
        # A last layer may hold the final norm by design. It then does so in every call.
        is_alone = len(instances.get(make_up, ())) < 2
        frame.is_unsure = len(others) > 1 and is_alone and frame.caller.caller is not None


def _give_up(frame: _Frame, rest: list[_Frame]) -> None:
    assert frame.caller
    if rest:
        frame.end_ns = rest[0].scope.start_ns
        del frame.children[-len(rest) :]
        after = frame.caller.children.index(frame) + 1
        frame.caller.children[after:after] = rest
