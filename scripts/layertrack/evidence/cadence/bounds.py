"""Is a run of layers one whole forward pass: its start and end shown, and nothing lost in between?"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

from layertrack.evidence.cadence.names import BACKWARD
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.shape import Shape
from layertrack.evidence.cadence.stretches import Stretch
from layertrack.evidence.host import launches_kernels
from layertrack.trace.index import Launch, Row


class Bounds:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._index = sequence.host.index

    @cached_property
    def _lost(self) -> dict[Row, list[Launch]]:
        """Launches whose kernels the profiler did not record."""
        return {
            row: [call for call in thread.launches if not call.work and launches_kernels(call.name)]
            for row, thread in self._index.threads.items()
        }

    def _lost_between(self, left: int, right: int) -> list[Launch]:
        """Between two positions, either of which may be off the end."""
        kernels = self._sequence.kernels
        first, last = (kernels[at].launch if 0 <= at < len(kernels) else None for at in (left, right))
        known = first or last
        if not known or (not first and left >= 0) or (not last and right < len(kernels)):
            return []
        lost = self._lost[known.thread]
        start = bisect_left(lost, first.start_ns, key=lambda call: call.start_ns) if first else 0
        return lost[start : bisect_left(lost, last.start_ns, key=lambda call: call.start_ns) if last else None]

    def start_shown_by(self, stretch: Stretch, shape: Shape) -> str | None:
        sequence, first = self._sequence, stretch.positions[0]
        lead = sequence.text[stretch.start : first]
        if not shape.vocabulary.issuperset(lead) and not (stretch.start == 0 and self._is_part_of_a_layer(lead, shape)):
            return "non-layer work before it"
        opening = first - len(shape.lead)
        if not sequence.kernels[first].launch and not opening:
            return None
        if self._lost_between(opening - 1, first):
            return None
        return self._enclosing_call(stretch, stretch.start - 1)

    def _is_part_of_a_layer(self, opening: str, shape: Shape) -> bool:
        """A capture that opens inside a layer of another kind shows strange, heavy kernels among the usual ones."""
        usual, durations_ns = shape.kinds[0], self._sequence.durations_ns
        if len(opening) > len(shape.lead) or len(set(opening) - shape.vocabulary) > 5:
            return False
        heavy = [
            at
            for at, code in enumerate(opening)
            if code not in shape.vocabulary
            and not usual.is_plain(code)
            and durations_ns[at] * len(usual.text) > usual.total_ns
        ]
        is_followed_by_layer_work = bool(heavy) and shape.vocabulary.issuperset(opening[heavy[-1] + 1 :])
        return is_followed_by_layer_work and not shape.vocabulary.isdisjoint(opening[: heavy[-1]])

    def end_shown_by(self, stretch: Stretch, shape: Shape) -> str | None:
        sequence, last = self._sequence, stretch.positions[-1]
        if not shape.vocabulary.issuperset(sequence.text[last + 1 : stretch.end]):
            return "non-layer work after it"
        closing = last + len(shape.tail)
        if self._lost_between(last, closing + 1):
            return None
        kernel = sequence.kernels[closing]
        if kernel is sequence.kernels[-1] and (graph := sequence.graph_at(closing)):
            # The capture may have closed during this replay.
            host_pid = sequence.gpu.host_pid
            drained = host_pid is not None and self._index.synchronized_until_ns.get(host_pid, 0) >= kernel.end_ns
            if not drained and Counter(sequence.graph_sizes.values())[sequence.graph_sizes[graph]] < 2:
                return None
        return self._enclosing_call(stretch, stretch.end)

    def _enclosing_call(self, stretch: Stretch, outside: int) -> str | None:
        """A step, graph replay or model call that holds the run and not the position `outside`."""
        sequence, region = self._sequence, stretch.region
        exists = 0 <= outside < len(sequence.kernels)
        if not region.start <= outside < region.end:
            neighbour = sequence.region_at(outside).step if exists else None
            if region.step is not neighbour and (region.step or outside == region.end):
                return "a step annotation"
        call_at: Callable[[int], object]
        for call_at, name in ((sequence.graph_at, "a whole graph replay"), (sequence.model_call_at, "a model scope")):
            call = call_at(stretch.positions[0])
            if call and call == call_at(stretch.positions[-1]) and not (exists and call == call_at(outside)):
                return name
        return None

    def lost_launches(self, start: int, end: int, layer_size: int) -> int:
        """Zero unless they are enough to hide a layer."""
        lost = self._lost_between(start - 1, end)
        return len(lost) if 2 * len(lost) >= layer_size or any("Graph" in call.name for call in lost) else 0

    def strays_from_its_graph(self, stretch: Stretch) -> bool:
        graphs = Counter(map(self._sequence.graph_at, stretch.positions))
        graph, layers = graphs.most_common(1)[0]
        return graph is not None and len(graphs) > 1 and layers > 0.6 * len(stretch.positions)

    def ends_in_another_graph(self, stretch: Stretch, edges: list[int]) -> bool:
        graph_at = self._sequence.graph_at
        graph = graph_at(stretch.positions[0])
        if graph is None or graph != graph_at(stretch.positions[-1]):
            return False
        return any(graph_at(end) not in (None, graph) for end in (edges[0], edges[-1] - 1))

    def unexplained_idle_ns(self, stretch: Stretch, shape: Shape, start: int, end: int) -> int:
        """Idle time that could hide lost layers, where no launch accounts for it."""
        sequence, kernels = self._sequence, self._sequence.kernels
        periods_ns = [kernels[b].start_ns - kernels[a].start_ns for a, b in pairwise(stretch.positions)]
        period_ns = min(periods_ns)
        if start and sequence.graph_at(start) and sequence.graph_at(start) == sequence.graph_at(start - 1):
            start -= 1
        if end < len(kernels) and sequence.graph_at(end) and sequence.graph_at(end) == sequence.graph_at(end - 1):
            end += 1
        holes, busy_until_ns = [], kernels[start].end_ns
        for position in range(start + 1, end):
            kernel = kernels[position]
            idle_ns = kernel.start_ns - busy_until_ns
            if 2 * idle_ns > period_ns and not self._host_was_late(position, stretch):
                gap = bisect_left(stretch.positions, position) - 1
                # Among layers of another kind, the usual length of a layer says nothing.
                is_unusual = 0 <= gap < len(periods_ns) and shape.pieces[gap].counts != shape.kinds[0].counts
                if is_unusual or _fits_whole_layers(periods_ns, gap, has_ids=bool(kernel.correlation)):
                    holes.append(idle_ns)
            if kernel.end_ns > busy_until_ns:
                busy_until_ns = kernel.end_ns
        # A pause in every layer is the model's own, such as a wait for another stream.
        usual_ns = sorted(holes)[len(holes) // 2] if 2 * len(holes) >= len(stretch.positions) else 0
        return sum(idle_ns for idle_ns in holes if idle_ns > 3 * usual_ns)

    def _host_was_late(self, position: int, stretch: Stretch) -> bool:
        kernels = self._sequence.kernels
        before, after = kernels[position - 1], kernels[position]
        if before.correlation == after.correlation:
            # A replay can catch up with the call that is still submitting it.
            return bool(after.launch and before.end_ns < after.launch.end_ns)
        if before.launch and after.launch:
            return not self._lost_between(position - 1, position)
        # Correlation ids count the host's calls, so lost work leaves a jump of a layer's worth.
        ids = [kernels[at].correlation for at in (*stretch.positions, position - 1, position)]
        numbers = [number for number in ids if isinstance(number, int)]
        if len(numbers) < len(ids):
            return False
        return 2 * (numbers[-1] - numbers[-2]) <= min(right - left for left, right in pairwise(numbers[:-2]))

    def autograd_is_recorded(self, position: int) -> bool:
        """Then backward kernels never entered the sequence. Inside a graph, nothing says who launched what."""
        sequence = self._sequence
        return (
            "cpu_op" in self._index.categories
            and bool(sequence.kernels[position].launch)
            and not sequence.graph_at(position)
        )

    def looks_backward(self, stretch: Stretch, shape: Shape) -> bool:
        first = stretch.positions[0]
        if self.autograd_is_recorded(first) and self._trains:
            return False
        if any(BACKWARD.search(self._sequence.names[code]) for code in shape.kinds[0].counts):
            return True
        launch = self._sequence.kernels[first].launch
        if launch:
            return launch.thread in self._autograd_threads
        # Where a head should follow, an optimiser runs one kernel again and again.
        following = "".join(code for code in shape.tail if code not in shape.vocabulary)[:6]
        return self._shows_its_forward_passes or any(
            code * 3 in following and code * 3 in shape.tail for code in following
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


def _fits_whole_layers(periods_ns: list[int], gap: int, *, has_ids: bool) -> bool:
    """Lost layers still took their time, while a stall can be of any length.

    Any long pause is as long as some number of layers, so it counts only where correlation ids failed to explain it.
    """
    if not 0 <= gap < len(periods_ns):
        return True
    others = sorted(periods_ns[:gap] + periods_ns[gap + 1 :])
    shortest_ns, longest_ns = 0.96 * others[len(others) // 6], 1.04 * others[-1 - len(others) // 6]
    return (has_ids and periods_ns[gap] > 4 * shortest_ns) or any(
        layers * shortest_ns <= periods_ns[gap] <= layers * longest_ns for layers in (2, 3, 4)
    )
