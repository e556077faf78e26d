"""Find every run of layers on one GPU, of whatever length, with what speaks against each."""

from __future__ import annotations

from bisect import bisect_right, insort

from layertrack.evidence.cadence.batches import TWO_BATCHES, doubt_micro_batches, has_two_batches
from layertrack.evidence.cadence.boundary import Placer
from layertrack.evidence.cadence.direction import BACKWARD, Direction
from layertrack.evidence.cadence.doubts import doubt_miscounted_runs, doubt_short_runs
from layertrack.evidence.cadence.drafts import hidden_pass_ends
from layertrack.evidence.cadence.ends import NO_END, NO_START, Ends
from layertrack.evidence.cadence.layers import NOT_WHOLE
from layertrack.evidence.cadence.losses import Losses
from layertrack.evidence.cadence.run import Run
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.shape import Shapes
from layertrack.evidence.cadence.stretches import FEWEST_LAYERS, Stretch, Stretches
from layertrack.evidence.cadence.surroundings import FEW_LAYERS, Surroundings


class Cadence:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._shapes = Shapes(sequence)
        self._losses = Losses(sequence)
        self._ends = Ends(sequence, self._losses)
        self._direction = Direction(sequence)
        self._placer = Placer()
        self._search(pass_ends=[])
        if pass_ends := hidden_pass_ends(self.runs, self.stretches):
            self._search(pass_ends)
        doubt_micro_batches(self.runs)
        doubt_miscounted_runs(self.runs)
        doubt_short_runs(self.runs)
        self._direction.doubt_backward_runs(self.runs)

    def _search(self, pass_ends: list[int]) -> None:
        self.stretches = Stretches(self.sequence, pass_ends)
        self._surroundings = Surroundings(self.sequence, self.stretches, self._shapes, self._placer)
        self.runs = _without_trifles(self._find())

    def _find(self) -> list[Run]:
        sequence = self.sequence
        whole: list[Run] = []
        faulty: list[Run] = []
        covered = bytearray(len(sequence.text))
        time_ns = {code: sum(map(sequence.durations_ns.__getitem__, at)) for code, at in sequence.positions.items()}
        stretches = [
            stretch
            for code in sorted(time_ns, key=time_ns.__getitem__, reverse=True)
            if len(sequence.positions[code]) >= FEWEST_LAYERS
            for stretch in self.stretches.of(code)
            if len(stretch.positions) >= FEWEST_LAYERS
        ]
        for stretch in sorted(stretches, key=self._precedence):
            first, last = stretch.positions[0], stretch.positions[-1]
            if covered.find(1, first, last + 1) < 0 and self._surroundings.is_a_stack(stretch):
                run = self._run(stretch, whole)
                (faulty if run.fault else whole).append(run)
                if not run.fault:
                    covered[run.edges[0] : run.edges[-1]] = b"\1" * (run.edges[-1] - run.edges[0])
        whole.sort(key=_first_position)
        for run in sorted(faulty, key=lambda run: (not run.shape.has_whole_ends, -run.depth)):
            after = bisect_right(whole, run.stretch.positions[-1], key=_first_position)
            if not after or whole[after - 1].stretch.positions[-1] < run.stretch.positions[0]:
                insort(whole, run, key=_first_position)
        return whole

    def _precedence(self, stretch: Stretch) -> tuple[bool, int]:
        """Of the kernels that could mark one pass, trust the one that most others keep step with."""
        return len(stretch.positions) < FEW_LAYERS, -len(self._shapes.of(stretch).companions)

    def _run(self, stretch: Stretch, whole: list[Run]) -> Run:
        shape, ends = self._shapes.of(stretch), self._ends
        placed, edges = self._placer.of(shape), self._placer.edges_of(stretch, shape)
        start, end = ends.start_shown_by(stretch, shape), ends.end_shown_by(stretch, shape)
        run = Run(stretch, shape, edges, placed.uncertain_kernels, start, end)
        if self._direction.looks_backward(stretch, shape):
            run.fault = BACKWARD
        elif not start:
            run.fault = NO_START
        elif not end:
            run.fault = NO_END
        elif placed.fault:
            run.fault = placed.fault
        elif ends.is_cut_inside_a_layer(run) and not any(other.text() == run.text() for other in whole):
            run.fault = NOT_WHOLE
        elif self._surroundings.others_see_a_break(stretch):
            run.fault = "most of its landmarks show that one pass ends inside it and another begins"
        elif lost := self._losses.lost_launches(run):
            run.fault = f"the profiler lost the kernels of {lost} of its launches"
        elif ends.strays_from_its_graph(stretch):
            run.fault = "most of its layers are in one graph replay and the rest are not, so it joins two passes"
        elif ends.ends_in_another_graph(stretch, edges):
            run.fault = "its first or last layer lies partly in another graph replay, so kernels were lost between them"
        elif has_two_batches(run):
            run.fault = TWO_BATCHES
        else:
            run.idle_ns = self._losses.unexplained_idle_ns(run)
            run.may_go_on = ends.may_go_on(run)
        return run


def _without_trifles(runs: list[Run]) -> list[Run]:
    """Input preparation has short loops of its own, which take no time beside the layers."""
    longest_ns = max((run.layer_time_ns() * run.depth for run in runs), default=0)
    return [run for run in runs if run.depth > FEW_LAYERS or run.layer_time_ns() * run.depth >= 0.01 * longest_ns]


def _first_position(run: Run) -> int:
    return run.stretch.positions[0]
