"""What shows that a run starts where its pass does, and ends there too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from layertrack.evidence.cadence.layers import SHALLOW, lacks_work
from layertrack.evidence.cadence.losses import Losses
from layertrack.evidence.cadence.run import Run
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.shape import Shape
from layertrack.evidence.cadence.stretches import Stretch

NO_START = "its start is not in the capture, so its first layer could be any layer"
NO_END = "the capture ends before anything shows that the pass did"


class Ends:
    def __init__(self, sequence: Sequence, losses: Losses) -> None:
        self._sequence, self._losses = sequence, losses
        self._index = sequence.host.index

    def start_shown_by(self, stretch: Stretch, shape: Shape) -> str | None:
        sequence, first = self._sequence, stretch.positions[0]
        lead = sequence.text[stretch.start : first]
        if not shape.vocabulary.issuperset(lead) and not (stretch.start == 0 and self._is_part_of_a_layer(lead, shape)):
            return "non-layer work before it"
        opening = first - len(shape.lead)
        if not sequence.kernels[first].launch and not opening:
            return None
        if self._losses.between(opening - 1, first):
            return None
        # A step can hold several passes. A few of them, such as a draft model's, repeat from its very start.
        if len(stretch.positions) <= SHALLOW and stretch.region.step and not stretch.follows_a_break:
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
        if (
            heavy
            and not self._sequence.kernels[0].launch
            and len(heavy) == sum(c not in shape.vocabulary for c in opening)
        ):
            return True  # an embedding has light kernels too
        is_followed_by_layer_work = bool(heavy) and shape.vocabulary.issuperset(opening[heavy[-1] + 1 :])
        return is_followed_by_layer_work and not shape.vocabulary.isdisjoint(opening[: heavy[-1]])

    def end_shown_by(self, stretch: Stretch, shape: Shape) -> str | None:
        sequence, last = self._sequence, stretch.positions[-1]
        closing = last + len(shape.tail)
        if not shape.vocabulary.issuperset(sequence.text[last + 1 : stretch.end]):
            return "non-layer work after it"
        if self._losses.between(last, closing + 1):
            return None
        if closing == len(sequence.kernels) - 1 and sequence.graph_at(closing) and self._closes_in_mid_work:
            return None
        return self._enclosing_call(stretch, stretch.end)

    def may_go_on(self, run: Run) -> bool:
        """What follows a few layers, just before the capture closes, may be a layer of another kind and no head."""
        sequence, shape = self._sequence, run.shape
        if run.depth > SHALLOW or not run.closes_the_capture():
            return False
        start, end = run.edges[-2:]
        has_a_head = max(sequence.durations_ns[end:], default=0) > 1.5 * max(sequence.durations_ns[start:end])
        following = sequence.text[end:]
        opens_like_a_layer = following[:1] in shape.vocabulary and sequence.hand_overs.isdisjoint(following)
        is_of_one_kind = all(kind.work == shape.shared_work for kind in shape.kinds)
        return is_of_one_kind and opens_like_a_layer and not has_a_head and self._closes_in_mid_work

    @cached_property
    def _closes_in_mid_work(self) -> bool:
        """Nothing waited for the last kernel, and it does not end a replay as large as another."""
        sequence = self._sequence
        kernel, host_pid = sequence.kernels[-1], sequence.gpu.host_pid
        if host_pid is not None and self._index.synchronized_until_ns.get(host_pid, 0) >= kernel.end_ns:
            return False
        if graph := sequence.graph_at(-1):
            return Counter(sequence.graph_sizes.values())[sequence.graph_sizes[graph]] < 2
        return bool(kernel.launch)  # with no host events, a wait would not show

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

    def is_cut_inside_a_layer(self, run: Run) -> bool:
        """At the capture's edge, part of a layer of another kind passes for an embedding or a head.

        The outer layer then lacks work that all the others have.
        """
        shape, text, edges = run.shape, self._sequence.text, run.edges
        size = len(shape.kinds[0].text)
        return (edges[0] < size and lacks_work(shape, text[edges[0] : edges[1]])) or (
            len(text) - edges[-1] < size and lacks_work(shape, text[edges[-2] : edges[-1]])
        )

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
