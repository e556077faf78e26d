"""A backward pass repeats once a layer too, but counts down. Tell it from a forward pass."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from itertools import pairwise

from layertrack.evidence.cadence.names import GRADIENT
from layertrack.evidence.cadence.run import Run
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.shape import Shape
from layertrack.evidence.cadence.stretches import Stretch
from layertrack.trace.index import Row

BACKWARD = "it looks like a backward pass, which counts down and needs scopes to be labelled"


class Direction:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._index = sequence.host.index

    def doubt_backward_runs(self, runs: list[Run]) -> None:
        """With no word from autograd, a heavier run of other kernels that follows each pass is its backward."""
        for earlier, later in pairwise(runs):
            position = later.stretch.positions[0]
            if later.fault or self._autograd_is_recorded(position) or earlier.fault == BACKWARD:
                continue
            sequence = self._sequence
            same_launch = sequence.graph_at(position) == sequence.graph_at(earlier.stretch.positions[0])
            told_apart = sequence.kernels[position].launch and not same_launch
            if told_apart or earlier.stretch.region is not later.stretch.region or later.shape is earlier.shape:
                continue
            fits = earlier.depth == later.depth or (not earlier.start_shown_by and earlier.depth < later.depth)
            is_heavier = later.layer_time_ns() > 1.2 * earlier.layer_time_ns()
            is_longer = len(later.shape.kinds[0].text) >= 0.8 * len(earlier.shape.kinds[0].text)
            shared = set(later.landmark_codes()) & set(earlier.landmark_codes())
            recomputes = len(later.shape.kinds[0].text) >= 1.7 * len(earlier.shape.kinds[0].text)
            if fits and is_heavier and is_longer and (len(shared) < 2 or recomputes):
                later.fault = BACKWARD
        backward = list({run.shape: run for run in runs if run.fault == BACKWARD}.values())
        for run in runs:  # its forward pass may be cut or lost
            if not run.fault and any(other.shape.kinds[0].counts == run.shape.kinds[0].counts for other in backward):
                is_known_forward = self._autograd_is_recorded(run.stretch.positions[0])
                run.fault = None if is_known_forward else BACKWARD

    def _autograd_is_recorded(self, position: int) -> bool:
        """Then backward kernels never entered the sequence. Inside a graph, nothing says who launched what."""
        sequence = self._sequence
        return (
            "cpu_op" in self._index.categories
            and bool(sequence.kernels[position].launch)
            and not sequence.graph_at(position)
        )

    def looks_backward(self, stretch: Stretch, shape: Shape) -> bool:
        first = stretch.positions[0]
        if self._autograd_is_recorded(first) and self._trains:
            return False
        if any(GRADIENT.search(self._sequence.names[code]) for code in shape.kinds[0].counts):
            return True
        launch = self._sequence.kernels[first].launch
        if launch:
            return launch.thread in self._autograd_threads
        # Where a head should follow, an optimiser runs one heavy kernel again and again.
        following = "".join(code for code in shape.tail if code not in shape.vocabulary)[:6]
        usual, durations_ns = shape.kinds[0], self._sequence.durations_ns
        repeats = (shape.tail.find(code * 3) for code in following if code * 3 in following)
        return self._shows_its_forward_passes or any(
            at >= 0 and durations_ns[stretch.positions[-1] + 1 + at] * len(usual.text) > 2 * usual.total_ns
            for at in repeats
        )

    @cached_property
    def _shows_its_forward_passes(self) -> bool:
        """Where autograd or kernel paths tell forward from backward, work that has neither may be either."""
        return self._trains or any(event.module_path for event in self._sequence.gpu.work)

    @cached_property
    def _trains(self) -> bool:
        return any(thread.backward_ops for thread in self._index.threads.values())

    @cached_property
    def _autograd_threads(self) -> set[Row]:
        """Autograd has a thread of its own, which shares the main thread's work and never waits for the GPU."""
        launched = Counter(kernel.launch.thread for kernel in self._sequence.kernels if kernel.launch)
        busy = {row for row, count in launched.items() if count >= 0.05 * launched.total()}
        main = {row for row in busy if row[0] == row[1]} or {
            row for row in busy if any("Synchronize" in call.name for call in self._index.threads[row].launches)
        }
        return busy - main if main and "cpu_op" not in self._index.categories else set()
