"""One GPU's kernels in time order, as a string with one character for each kernel name.

Slicing, counting and comparing then run at C speed, and equal passes are recognised by their text.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from layertrack.evidence.cadence.names import HAND_OVER, NORM, POINTWISE
from layertrack.evidence.host import Host, step_phase
from layertrack.trace.index import Gpu, GpuEvent, RowId, Scope


@dataclass
class Region:
    """Kernels that no step edge, backward pass or already labelled pass divides."""

    start: int
    end: int
    step: Scope | None


class Sequence:
    def __init__(self, gpu: Gpu, host: Host, taken: Collection[GpuEvent] = ()) -> None:
        self.gpu, self.host = gpu, host
        self.kernels: list[GpuEvent] = []
        self.regions: list[Region] = []
        self.draft_steps: set[Scope] = set()
        kernels = [event for event in gpu.work if event.category == "kernel"]
        self.graph_sizes = {key: n for key, n in Counter(k.correlation for k in kernels).items() if key and n > 1}
        self.bystanders = _bystanders(kernels, self.graph_sizes)
        aside = _side_streams(kernels)
        self._divide([k for k in kernels if k.stream not in aside and k not in self.bystanders], taken)
        self.codes: dict[str, str] = {}
        for name in dict.fromkeys(kernel.name for kernel in self.kernels):
            self.codes[name] = chr(len(self.codes))
        self.names = {code: name for name, code in self.codes.items()}
        self.hand_overs = {code for name, code in self.codes.items() if HAND_OVER.search(name)}
        self.plain = {code for name, code in self.codes.items() if POINTWISE.search(name) or NORM.search(name)}
        self.text = "".join([self.codes[kernel.name] for kernel in self.kernels])
        self.durations_ns = [kernel.end_ns - kernel.start_ns for kernel in self.kernels]
        self.positions: defaultdict[str, list[int]] = defaultdict(list)
        for position, code in enumerate(self.text):
            self.positions[code].append(position)

    def _divide(self, kernels: list[GpuEvent], taken: Collection[GpuEvent]) -> None:
        step: Scope | None = None
        launch, divided, is_backward, is_draft = None, True, False, False
        for kernel in kernels:
            if kernel.launch and kernel.launch is not launch:
                launch = kernel.launch
                thread = self.host.threads[launch.thread]
                is_backward = thread.backward.at(launch.start_ns) is not None
                own_step = thread.steps.at(launch.start_ns)
                is_draft = own_step is not None and "draft" in (step_phase(own_step.name) or "")
                if own_step and own_step is not step:
                    step, divided = own_step, True
                    if is_draft:
                        self.draft_steps.add(own_step)
            if kernel in taken or (kernel.launch and (is_backward or is_draft)):
                divided = True
                continue
            if divided:
                self.regions.append(Region(len(self.kernels), 0, step))
                divided = False
            self.kernels.append(kernel)
            self.regions[-1].end = len(self.kernels)

    def region_at(self, position: int) -> Region:
        return self.regions[bisect_right(self.regions, position, key=lambda region: region.start) - 1]

    def graph_at(self, position: int) -> object:
        """All events of one graph replay share their launch's correlation id."""
        correlation = self.kernels[position].correlation
        return correlation if correlation in self.graph_sizes else None

    def model_call_at(self, position: int) -> Scope | None:
        launch = self.kernels[position].launch
        return self.host.threads[launch.thread].models.at(launch.start_ns) if launch else None


def _bystanders(kernels: list[GpuEvent], graph_sizes: Collection[object]) -> set[GpuEvent]:
    """Eager kernels that ran on another stream during a graph replay, such as the next batch's preparation."""
    last_start_ns: dict[object, int] = {}
    streams: defaultdict[object, set[RowId]] = defaultdict(set)
    for kernel in kernels:
        if kernel.correlation in graph_sizes:
            last_start_ns[kernel.correlation] = kernel.start_ns
            streams[kernel.correlation].add(kernel.stream)
    found, graph = set(), None
    for kernel in kernels:
        if kernel.correlation in graph_sizes:
            graph = kernel.correlation
        elif graph and kernel.start_ns < last_start_ns[graph] and kernel.stream not in streams[graph]:
            found.add(kernel)
    return found


def _side_streams(kernels: list[GpuEvent]) -> set[RowId]:
    """Small streams that run beside the main one fall between its kernels in no fixed order."""
    counts = Counter(kernel.stream for kernel in kernels)
    most = max(counts.values(), default=0)
    if len(counts) < 2 or 2 * most < len(kernels):
        return set()
    overlaps: Counter[RowId] = Counter()
    latest = kernels[0]
    for kernel in kernels:
        if kernel.start_ns < latest.end_ns and kernel.stream != latest.stream:
            overlaps.update((kernel.stream, latest.stream))
        if kernel.end_ns > latest.end_ns:
            latest = kernel
    return {stream for stream, count in counts.items() if 3 * count < most and overlaps[stream] >= 0.5 * count}
