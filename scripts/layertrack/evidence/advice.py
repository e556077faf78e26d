"""The next step after a refusal or a pass left out. A method names a remedy, and the trace's facts give the words.

Nothing is asked for that the trace already has: no stacks where there are stacks, no longer capture where a pass is
whole, no config where one was given.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

from layertrack.trace.calls import REPLAY, call_kind
from layertrack.trace.index import MODULE_PREFIX, Gpu, start_of

if TYPE_CHECKING:
    from layertrack.evidence.host import Host
    from layertrack.evidence.model import LeftOut
    from layertrack.evidence.request import Decision, Request

_EDGE_EVENTS = 64  # what is left of a cut layer lies between a run and the capture's edge


class Remedy(Enum):
    WHOLE_PASS = auto()  # one of the pass's ends is not shown
    OTHER_EVIDENCE = auto()  # scopes, a reference or an anchor
    DEPTH = auto()
    FEWER_STEPS = auto()  # the profiler lost records
    ONE_BATCH = auto()
    CPU_ACTIVITY = auto()  # only autograd's operators would show the direction
    LINKS = auto()  # only they would show a backward pass's layers


_SETTLED_BY_A_WHOLE_PASS = (Remedy.WHOLE_PASS, Remedy.OTHER_EVIDENCE, Remedy.CPU_ACTIVITY)
_FEWER_STEPS = (
    "The profiler loses kernels when its buffers fill, and some versions lose those of graph replays: "
    "profile fewer steps, or upgrade PyTorch."
)
_ONE_BATCH = "One row of guides cannot show two batches at once. Capture with batch overlap turned off."
_LONGER = "Capture for longer, so that a whole pass lies inside the capture. Two full steps are enough."
_DEPTH = "Pass the model's config.json with --config, or its depth with --num-layers."


class Advisor:
    def __init__(self, host: Host, request: Request) -> None:
        self._host, self._index, self._request = host, host.index, request

    def on(self, remedy: Remedy | str) -> str:
        """A sentence, or nothing where no step would help."""
        if isinstance(remedy, str):
            return remedy
        if remedy is Remedy.FEWER_STEPS:
            return _FEWER_STEPS
        if remedy is Remedy.ONE_BATCH:
            return _ONE_BATCH
        if remedy is Remedy.DEPTH and not self._request.depths:
            return _DEPTH
        if remedy in (Remedy.CPU_ACTIVITY, Remedy.LINKS) and not self._has_operators:
            return "Capture CPU activity too."
        return "" if remedy is Remedy.LINKS else self._other_evidence

    def advised(self, decision: Decision) -> list[LeftOut]:
        """Its entries with their advice. Beside a whole pass, one that the capture cuts needs none."""
        labelled = {(found.pid, found.direction) for found in decision.passes}
        longest_whole_ns = max((each.gpu_time_ns // each.runs for each in decision.candidates), default=0)
        cut = [self._is_cut(entry) for entry in decision.left_out]
        # One pass that lies inside the capture shows that the capture is long enough.
        inside = {(entry.pid, entry.stack) for entry, is_cut in zip(decision.left_out, cut, strict=True) if not is_cut}

        def advice(entry: LeftOut, is_cut: bool) -> str:
            if not is_cut or entry.remedy not in _SETTLED_BY_A_WHOLE_PASS:
                return self.on(entry.remedy)
            length_ns = (entry.end_ns or entry.start_ns) - entry.start_ns
            if (entry.pid, entry.direction) in labelled or longest_whole_ns > length_ns:
                return ""
            is_short = entry.remedy is Remedy.WHOLE_PASS and (entry.pid, entry.stack) not in inside
            return _LONGER if is_short else self.on(entry.remedy)

        return [replace(entry, advice=advice(entry, own)) for entry, own in zip(decision.left_out, cut, strict=True)]

    def without_gpu_work(self) -> str:
        launches = (call for thread in self._index.threads.values() for call in thread.launches)
        if any(call_kind(call.name) for call in launches):
            return "It has launches but no kernels: label the trace in which they ran, or capture it again."
        return f"Capture the process that runs the model, with CUDA activity. {self._other_evidence}".rstrip()

    @cached_property
    def _other_evidence(self) -> str:
        """No Python runs in a graph replay, so stacks would not help one."""
        ways = {
            "capture with with_stack=True": not self._has_stacks and not self._is_replayed,
            "name the modules that are its layers with --layer-scope": (
                self._has_modules and not self._is_replayed and not self._request.layer_scope
            ),
            "pass an eager run that has module scopes as --reference-trace": (
                bool(self._index.gpus) and not self._request.reference and (self._is_replayed or not self._has_modules)
            ),
            "name a kernel that runs once a layer with --anchor-regex": bool(self._index.gpus),
        }
        *others, last = [way for way, would_help in ways.items() if would_help] or [""]
        return last and f"To show the layers, {', '.join(others)}{', or ' * bool(others)}{last}."

    @cached_property
    def _has_modules(self) -> bool:
        threads = self._index.threads.values()
        return any(scope.name.startswith(MODULE_PREFIX) for thread in threads for scope in thread.scopes)

    @cached_property
    def _has_stacks(self) -> bool:
        return self._has_modules or "python_function" in self._index.categories

    @cached_property
    def _has_operators(self) -> bool:
        threads = self._index.threads.values()
        return "cpu_op" in self._index.categories or any(t.backward_ops or t.forward_op_starts_ns for t in threads)

    @cached_property
    def _is_replayed(self) -> bool:
        """Whether most of the GPU work comes from graphs."""
        launches = (call for thread in self._index.threads.values() for call in thread.launches)
        replayed = sum(len(call.work) for call in launches if call_kind(call.name) == REPLAY)
        return 2 * replayed > sum(len(gpu.work) for gpu in self._index.gpus)

    def _is_cut(self, entry: LeftOut) -> bool:
        """Whether it lies at an edge of the capture, and the work may have run on beyond that edge."""
        gpu = next((gpu for gpu in self._index.gpus if gpu.pid == entry.pid), None)
        if not gpu or not gpu.work or entry.direction != "forward" or self._has_cut_modules:
            return entry.remedy is Remedy.WHOLE_PASS
        first = bisect_left(gpu.work, entry.start_ns, key=start_of)
        end = bisect_left(gpu.work, entry.end_ns or entry.start_ns, key=start_of)
        launchless = gpu.work[min(first, len(gpu.work) - 1)].launch is None and bool(self._index.threads)
        return (
            launchless
            or (first < _EDGE_EVENTS and not self._opens_at_rest(gpu))
            or (len(gpu.work) - end < _EDGE_EVENTS and not self._closes_at_rest(gpu))
        )

    @cached_property
    def _has_cut_modules(self) -> bool:
        return any(
            thread.is_cut(scope)
            for thread in self._host.threads.values()
            for scope in thread.scopes
            if scope.name.startswith(MODULE_PREFIX)
        )

    def _opens_at_rest(self, gpu: Gpu) -> bool:
        """The profiler's own span is there, so no tool trimmed the file, and no work was under way when it began."""
        return "Trace" in self._index.categories and gpu.work[0].launch is not None

    def _closes_at_rest(self, gpu: Gpu) -> bool:
        return self._index.synchronized_until_ns.get(gpu.host_pid or 0, 0) >= gpu.work[-1].end_ns
