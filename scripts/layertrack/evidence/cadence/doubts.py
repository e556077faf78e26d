"""Hold each run against the other passes of its model."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import islice

from layertrack.evidence.cadence.direction import BACKWARD
from layertrack.evidence.cadence.ends import NO_END
from layertrack.evidence.cadence.layers import SHALLOW
from layertrack.evidence.cadence.run import Run


def doubt_miscounted_runs(runs: list[Run]) -> None:
    """Kernels that come once in each layer of a longer run must do so in this one, or it counts something else."""
    sound = [run for run in runs if not run.fault]
    samples = {(run.depth, frozenset(run.landmark_codes())): run for run in sound}.values()
    for run in sound:
        for other in samples:
            if other.depth > run.depth and run.shape.vocabulary.issuperset(landmarks := other.shape.once_in_every_gap):
                text = run.text()
                count, votes = Counter(map(text.count, landmarks)).most_common(1)[0]
                if count != run.depth and 2 * votes > len(landmarks):
                    run.fault = f"the kernels that mark each layer of other passes come {count} times in it"


def doubt_short_runs(runs: list[Run]) -> None:
    """A run that may have lost layers counts only where the model's other passes agree with it."""
    sound = [run for run in runs if not run.fault]
    by_depth: defaultdict[int, list[Run]] = defaultdict(list)
    for run in sound:
        by_depth[run.depth].append(run)
    for run in sound:
        at_edge = run.stretch.start == 0 or run.stretch.end == len(run.shape.sequence.text) or run.closes_the_capture()
        has_twin = any(_is_twin_of(run, other) for other in by_depth[run.depth])
        longer = (other for other in sound if _is_short_of(run, other))
        # A pause as long as a pass could hide the end of one pass and the start of the next.
        if run.idle_ns and (not has_twin or run.idle_ns > 0.8 * run.layer_time_ns() * run.depth):
            run.fault = f"the GPU is idle for {run.idle_ns / 1e3:,.0f} us inside it, so layers may have been lost"
        elif not has_twin and (whole := list(islice(longer, 2))) and (at_edge or _outweigh(whole, run)):
            run.fault = f"it is cut short: other passes of the same kernels have {whole[0].depth} layers"
        elif not has_twin and run.closes_the_capture() and _may_be_cut(run, runs):
            run.fault = NO_END


def _is_twin_of(run: Run, other: Run) -> bool:
    """A replay that only stalled has as many kernels as its twin."""
    sequence = run.shape.sequence
    sizes = [sequence.graph_sizes.get(sequence.graph_at(each.edges[1])) for each in (run, other)]
    return other is not run and run.is_like(other) and not (run.idle_ns and all(sizes) and sizes[0] != sizes[1])


def _outweigh(longer: list[Run], run: Run) -> bool:
    """One longer run may be another tower with the same kernels, unless it is longer by just one layer."""
    return len(longer) > 1 or longer[0].depth == run.depth + 1


def _is_short_of(run: Run, other: Run) -> bool:
    is_part = run.depth <= SHALLOW and run.shape.vocabulary <= other.shape.vocabulary
    return other.depth > run.depth and not other.idle_ns and (is_part or run.is_like(other))


def _may_be_cut(last: Run, runs: list[Run]) -> bool:
    """Earlier passes of the same kernels, even damaged ones, show what is a head and what is more of the layers."""
    closing = last.closing()
    forward = (
        run for run in runs if run is not last and run.fault != BACKWARD and (run.fault or last.depth <= SHALLOW)
    )
    earlier = [run for run in forward if last.has_most_kernels_in(run)]
    if any(closing & run.closing() for run in earlier):
        return False
    return last.may_go_on or any(run.closing() and closing <= run.shape.vocabulary for run in earlier)
