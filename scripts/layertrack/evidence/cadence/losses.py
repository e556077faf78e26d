"""Did the profiler lose layers of a run? Launches without kernels tell, and so does idle time."""

from __future__ import annotations

from bisect import bisect_left
from functools import cached_property
from itertools import pairwise

from layertrack.evidence.cadence.run import Run
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.stretches import Stretch
from layertrack.evidence.host import launches_kernels
from layertrack.trace.index import Launch, Row


class Losses:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    @cached_property
    def _lost(self) -> dict[Row, list[Launch]]:
        """Launches whose kernels the profiler did not record."""
        return {
            row: [call for call in thread.launches if not call.work and launches_kernels(call.name)]
            for row, thread in self._sequence.host.index.threads.items()
        }

    def between(self, left: int, right: int) -> list[Launch]:
        """Between two positions, either of which may be off the end."""
        kernels = self._sequence.kernels
        first, last = (kernels[at].launch if 0 <= at < len(kernels) else None for at in (left, right))
        known = first or last
        if not known or (not first and left >= 0) or (not last and right < len(kernels)):
            return []
        lost = self._lost[known.thread]
        start = bisect_left(lost, first.start_ns, key=lambda call: call.start_ns) if first else 0
        return lost[start : bisect_left(lost, last.start_ns, key=lambda call: call.start_ns) if last else None]

    def lost_launches(self, run: Run) -> int:
        """Zero unless they are enough to hide a layer or the start."""
        before, after = run.neighbours()
        lost = self.between(before, after)
        hides_a_layer = 2 * len(lost) >= len(run.shape.kinds[0].text) or any("Graph" in call.name for call in lost)
        # What seems to be the embedding may be the rest of a layer of another kind.
        hides_the_start = len(self.between(before, run.edges[0])) > 2
        return len(lost) if hides_a_layer or hides_the_start else 0

    def unexplained_idle_ns(self, run: Run) -> int:
        """Idle time that could hide lost layers, where no launch accounts for it."""
        kernels, stretch, shape = self._sequence.kernels, run.stretch, run.shape
        periods_ns = [kernels[b].start_ns - kernels[a].start_ns for a, b in pairwise(stretch.positions)]
        period_ns = min(periods_ns)
        first, last = self._watched_span(run)
        holes, busy_until_ns = [], kernels[first].end_ns
        for position in range(first + 1, last + 1):
            kernel = kernels[position]
            idle_ns = kernel.start_ns - busy_until_ns
            if 2 * idle_ns > period_ns and not self._host_was_late(position, stretch):
                gap = bisect_left(stretch.positions, position) - 1
                if (
                    not 0 <= gap < len(periods_ns)
                    or kernel.correlation != kernels[position - 1].correlation
                    or (kernel.launch and idle_ns > 0.8 * period_ns)
                    # Among layers of another kind, the usual length of a layer says nothing.
                    or shape.pieces[gap].counts != shape.kinds[0].counts
                    or _fits_whole_layers(periods_ns, gap, has_ids=bool(kernel.correlation))
                ):
                    holes.append(idle_ns)
            if kernel.end_ns > busy_until_ns:
                busy_until_ns = kernel.end_ns
        # A pause in every layer is the model's own, such as a wait for another stream.
        usual_ns = sorted(holes)[len(holes) // 2] if 2 * len(holes) >= len(stretch.positions) else 0
        if 2 * (delay_ns := self._delay_of_first_layer_ns(run)) > period_ns:
            holes.append(delay_ns)
        return sum(idle_ns for idle_ns in holes if idle_ns > 3 * usual_ns)

    def _delay_of_first_layer_ns(self, run: Run) -> int:
        """A graph with no embedding opens with its first layer, as soon as it is launched and the GPU is free."""
        sequence, start = self._sequence, run.edges[0]
        kernel, graph = sequence.kernels[start], sequence.graph_at(start)
        if not (start and graph and kernel.launch) or graph == sequence.graph_at(start - 1):
            return 0
        return kernel.start_ns - max(kernel.launch.end_ns, sequence.kernels[start - 1].end_ns)

    def _watched_span(self, run: Run) -> tuple[int, int]:
        """From the embedding to the head, since the first or last layers may be the lost ones.

        A graph that holds all the layers bounds them, and so does a step.
        """
        graph_at, region = self._sequence.graph_at, run.stretch.region
        before, after = run.neighbours()
        first, last = max(before, region.start), min(after, region.end - 1)
        graph = graph_at(run.stretch.positions[0])
        if graph == graph_at(run.stretch.positions[-1]) and (graph or not self._sequence.kernels[first].correlation):
            while first < run.edges[0] and not (graph and graph_at(first) == graph):
                first += 1
            while last >= run.edges[-1] and not (graph and graph_at(last) == graph):
                last -= 1
        return first, last

    def _host_was_late(self, position: int, stretch: Stretch) -> bool:
        kernels = self._sequence.kernels
        before, after = kernels[position - 1], kernels[position]
        if before.correlation == after.correlation:
            # A replay can catch up with the call that is still submitting it, and goes on when that returns.
            idle_ns = after.start_ns - before.end_ns
            return bool(after.launch and before.end_ns + idle_ns // 2 < after.launch.end_ns)
        if before.launch and after.launch:
            return not self.between(position - 1, position)
        # Correlation ids count the host's calls, so lost work leaves a jump of a layer's worth.
        ids = [kernels[at].correlation for at in (*stretch.positions, position - 1, position)]
        numbers = [number for number in ids if isinstance(number, int)]
        if len(numbers) < len(ids):
            return False
        return 2 * (numbers[-1] - numbers[-2]) <= min(right - left for left, right in pairwise(numbers[:-2]))


def _fits_whole_layers(periods_ns: list[int], gap: int, *, has_ids: bool) -> bool:
    """Lost layers still took their time, while a stall can be of any length.

    Any long pause is as long as some number of layers, so it counts only where correlation ids failed to explain it.
    """
    others = sorted(periods_ns[:gap] + periods_ns[gap + 1 :])
    shortest_ns, longest_ns = 0.96 * others[len(others) // 6], 1.04 * others[-1 - len(others) // 6]
    return (has_ids and periods_ns[gap] > 4 * shortest_ns) or any(
        layers * shortest_ns <= periods_ns[gap] <= layers * longest_ns for layers in (2, 3, 4)
    )
