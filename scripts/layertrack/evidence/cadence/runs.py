"""Find every run of layers on one GPU, of whatever length, with what speaks against each."""

from __future__ import annotations

from bisect import bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from operator import xor

from layertrack.evidence.cadence.boundary import Boundaries, place_boundaries
from layertrack.evidence.cadence.bounds import Bounds
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cadence.shape import Shape, Shapes
from layertrack.evidence.cadence.stretches import FEWEST_LAYERS, Stretch, Stretches
from layertrack.evidence.cadence.surroundings import FEW_LAYERS, Surroundings
from layertrack.evidence.model import short_name

BACKWARD = "it looks like a backward pass, which counts down and needs scopes to be labelled"


@dataclass(eq=False)
class Run:
    stretch: Stretch
    shape: Shape
    edges: list[int]  # each layer's first position, then the end
    uncertain_kernels: int
    start_shown_by: str | None
    end_shown_by: str | None
    fault: str | None = None
    idle_ns: int = 0

    @property
    def depth(self) -> int:
        return len(self.edges) - 1

    def landmark_codes(self) -> list[str]:
        usual = self.shape.kinds[0]
        return [usual.text[0], *sorted(self.shape.companions or self.shape.in_step, key=usual.time_ns, reverse=True)]

    def landmarks(self) -> list[str]:
        return [self.shape.sequence.names[code] for code in self.landmark_codes()]

    def short_landmarks(self, most: int) -> list[str]:
        return list(dict.fromkeys(short_name(name, 48) for name in self.landmarks()))[:most]

    def is_like(self, other: Run) -> bool:
        own, theirs = set(self.landmark_codes()), set(other.landmark_codes())
        vocabularies = self.shape.vocabulary, other.shape.vocabulary
        shared = len(vocabularies[0] & vocabularies[1])
        return 2 * len(own & theirs) > min(len(own), len(theirs)) and 2 * shared > max(map(len, vocabularies))

    def layer_time_ns(self) -> float:
        return sum(self.shape.sequence.durations_ns[self.edges[0] : self.edges[-1]]) / self.depth


class Cadence:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.stretches = Stretches(sequence)
        self._shapes = Shapes(sequence)
        self._surroundings = Surroundings(sequence, self.stretches, self._shapes)
        self._bounds = Bounds(sequence)
        self._boundaries: dict[Shape, Boundaries] = {}
        self.runs = _without_trifles(self._find())
        self._doubt_runs_that_hold_a_head()
        self._doubt_short_runs()
        self._doubt_backward_runs()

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
                run = self._run(stretch)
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

    def _run(self, stretch: Stretch) -> Run:
        shape, bounds = self._shapes.of(stretch), self._bounds
        if shape not in self._boundaries:
            self._boundaries[shape] = place_boundaries(shape)
        placed = self._boundaries[shape]
        edges = [stretch.positions[0] + edge for edge in placed.edges]
        start, end = bounds.start_shown_by(stretch, shape), bounds.end_shown_by(stretch, shape)
        run = Run(stretch, shape, edges, placed.uncertain_kernels, start, end)
        if bounds.looks_backward(stretch, shape):
            run.fault = BACKWARD
        elif not start:
            run.fault = "its start is not in the capture, so its first layer could be any layer"
        elif not end:
            run.fault = "the capture ends before anything shows that the pass did"
        elif not shape.has_whole_ends or not placed.ends_meet:
            run.fault = "its first or last layer is not whole"
        elif lost := bounds.lost_launches(edges[0], edges[-1], len(shape.kinds[0].text)):
            run.fault = f"the profiler lost the kernels of {lost} of its launches"
        elif bounds.strays_from_its_graph(stretch):
            run.fault = "most of its layers are in one graph replay and the rest are not, so it joins two passes"
        elif bounds.ends_in_another_graph(stretch, edges):
            run.fault = "its first or last layer lies partly in another graph replay, so kernels were lost between them"
        elif self._has_two_batches(run):
            run.fault = "it opens and closes twice over, as two interleaved micro-batches do"
        else:
            run.idle_ns = bounds.unexplained_idle_ns(stretch, shape, edges[0], edges[-1])
        return run

    def _has_two_batches(self, run: Run) -> bool:
        text = self.sequence.text
        vocabulary = run.shape.vocabulary | self.sequence.hand_overs  # one kernel both sends and receives
        lead = [code for code in reversed(text[run.stretch.start : run.stretch.positions[0]]) if code not in vocabulary]
        tail = [code for code in text[run.stretch.positions[-1] : run.stretch.end] if code not in vocabulary]

        tail_is_cut = run.stretch.end == len(text) and len(tail) == 1
        if _opens_in_pairs(lead, fewest_names=5):
            return True  # whatever follows, since the run may have stopped at a layer of another kind
        return run.depth % 2 == 0 and _opens_in_pairs(lead) and (_opens_in_pairs(tail) or tail_is_cut)

    def _doubt_runs_that_hold_a_head(self) -> None:
        """What opens and closes one pass cannot lie inside another of the same layers, unless it joins draft steps."""
        sound = [run for run in self.runs if not run.fault]
        for other in {run.shape.vocabulary: run for run in sound}.values():
            layers = other.shape.vocabulary
            embedding = [code for code in other.shape.lead if code not in layers][-1:]
            head = [code for code in other.shape.tail if code not in layers][:3]
            if embedding and len(ends := {*embedding, *head}) > 3:
                for run in sound:
                    if run.shape.vocabulary.issuperset({*layers, *ends}):
                        run.fault = "it holds the head and embedding that surround other passes, as draft steps do"

    def _doubt_short_runs(self) -> None:
        """A run that may have lost layers counts only where the model's other passes agree with it."""
        sound = [run for run in self.runs if not run.fault]
        by_depth: defaultdict[int, list[Run]] = defaultdict(list)
        for run in sound:
            by_depth[run.depth].append(run)
        for run in sound:
            at_edge = run.stretch.start == 0 or run.stretch.end == len(self.sequence.text)
            has_twin = any(other is not run and run.is_like(other) for other in by_depth[run.depth])
            longer = (other for other in sound if other.depth > run.depth and not other.idle_ns and run.is_like(other))
            # A pause as long as a pass could hide the end of one pass and the start of the next.
            if run.idle_ns and (not has_twin or run.idle_ns > 0.8 * run.layer_time_ns() * run.depth):
                run.fault = f"the GPU is idle for {run.idle_ns / 1e3:,.0f} us inside it, so layers may have been lost"
            elif not has_twin and len(whole := list(islice(longer, 2))) >= (1 if at_edge else 2):
                run.fault = f"it is cut short: other passes of the same kernels have {whole[0].depth} layers"

    def _doubt_backward_runs(self) -> None:
        """With no word from autograd, a heavier run of other kernels that follows each pass is its backward."""
        for earlier, later in pairwise(self.runs):
            position = later.stretch.positions[0]
            if later.fault or self._bounds.autograd_is_recorded(position) or earlier.fault == BACKWARD:
                continue
            sequence = self.sequence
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
        backward = list({run.shape: run for run in self.runs if run.fault == BACKWARD}.values())
        for run in self.runs:  # its forward pass may be cut or lost
            if not run.fault and any(other.shape.kinds[0].counts == run.shape.kinds[0].counts for other in backward):
                is_known_forward = self._bounds.autograd_is_recorded(run.stretch.positions[0])
                run.fault = None if is_known_forward else BACKWARD


def _opens_in_pairs(codes: list[str], fewest_names: int = 1) -> bool:
    """Up to some point, every kernel has come an even number of times."""
    unpaired = accumulate(({code} for code in codes[:256]), xor)
    return any(not odd and len(set(codes[:count])) >= fewest_names for count, odd in enumerate(unpaired, 1))


def _without_trifles(runs: list[Run]) -> list[Run]:
    """Input preparation has short loops of its own, which take no time beside the layers."""
    longest_ns = max((run.layer_time_ns() * run.depth for run in runs), default=0)
    return [run for run in runs if run.depth > FEW_LAYERS or run.layer_time_ns() * run.depth >= 0.01 * longest_ns]


def _first_position(run: Run) -> int:
    return run.stretch.positions[0]
