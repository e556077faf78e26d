"""What has no guides, and why: each pass that fails a check, and each whole step or replay that holds no pass."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate

from layertrack.evidence.advice import Remedy
from layertrack.evidence.cadence.checks import STEPS
from layertrack.evidence.cadence.direction import Direction
from layertrack.evidence.cadence.sighting import Sighting
from layertrack.evidence.cadence.survey import Survey
from layertrack.evidence.chain import REPLAY
from layertrack.evidence.judge import Fault
from layertrack.evidence.model import Findings, LeftOut, Pass
from layertrack.trace.index import GpuEvent, start_of

_WORTH_LISTING = 0.1  # of the longest sighting's time, for a run that is of no labelled stack
_FEWEST_GEMMS = 4  # of a step that runs a model, and not only its head or its sampler
_NO_FORWARD = Fault("its forward pass is outside the capture or has no guides")
_UNSETTLED = Fault("the order of its kernels does not show where its layers begin and end", Remedy.LINKS)
_CUT = Fault("the capture ends inside it")


def failed_passes(
    survey: Survey, passes: Mapping[Sighting, Pass], taken: Collection[GpuEvent], listed: Collection[GpuEvent]
) -> Iterator[LeftOut]:
    """One entry for each, in however many parts it was seen. `taken` work is labelled, and `listed` work left out."""
    longest_ns = max((own.wall_ns for own in survey.sightings), default=0)
    for model in survey.models:
        labelled = Counter((found.stack, found.depth) for own in model if (found := passes.get(own)))
        stack, depth = max(labelled, key=labelled.__getitem__, default=("layers", 0))
        in_order = sorted((own for own in model if not own.reading.has_a_rival), key=lambda own: own.edges[0])
        for earlier, own in zip([None, *in_order], in_order, strict=False):
            fault = survey.faults[own] or (Fault(f"the model has {depth}") if depth else None)
            if not fault or fault is STEPS or survey.directions[own] is Direction.BACKWARD:
                continue
            is_accounted_for = own in passes or own.first_mark in taken or own.has_a_mark_in(listed)
            is_news = not (is_accounted_for or (earlier and _are_parts_of_one_pass(earlier, own)))
            if is_news and (depth or own.wall_ns >= _WORTH_LISTING * longest_ns):
                yield _entry(own, stack, fault)


def unexplained_frames(survey: Survey, known: Findings, stack: str) -> Iterator[LeftOut]:
    """The whole steps, replays and draft stages in which `known` neither labels nor lists a pass."""
    chain = survey.chain
    spans = [(found.start_ns, found.end_ns) for found in known.passes if found.pid == chain.gpu.pid]
    spans += [(own.start_ns, own.end_ns or own.start_ns) for own in known.left_out if own.pid == chain.gpu.pid]
    starts_ns, ends_ns = zip(*sorted(spans), strict=True) if spans else ((), ())
    latest_ends_ns = [0, *accumulate(ends_ns, max)]
    deepest = {own.frame: own for own in sorted(survey.sightings, key=lambda own: own.wall_ns)}
    for frame, following in zip(chain.frames, [*chain.frames[1:], None], strict=False):
        is_whole = frame.opened_by and (frame.closed_by or (following and following.is_backward))
        start_ns, last = chain.kernels[frame.start].start_ns, chain.kernels[frame.end - 1]
        earlier = bisect_left(starts_ns, last.start_ns + 1)
        if not is_whole or frame.is_backward or (earlier and latest_ends_ns[earlier] > start_ns):
            continue
        if own := deepest.get(frame):
            yield _entry(own, stack, survey.faults[own] or Fault("no known depth fits it", Remedy.DEPTH))
        elif frame.opened_by == REPLAY or _runs_a_model(chain.text[frame.start : frame.end], survey):
            reason = f"no layers repeat among the {frame.end - frame.start:,} kernels of {frame.opened_by}"
            yield LeftOut(chain.gpu.pid, stack, start_ns, reason, Remedy.OTHER_EVIDENCE, last.end_ns)


def unexplained_backward(survey: Survey, known: Findings) -> Iterator[LeftOut]:
    """One entry for the backward work after each forward pass, if `known` neither labels nor lists any of it."""
    chain, pid = survey.chain, survey.chain.gpu.pid
    entries: list[Pass | LeftOut] = [*known.passes, *known.left_out]
    entries = sorted((own for own in entries if own.pid == pid), key=start_of)
    forward = [own for own in entries if own.direction == "forward"]
    starts_ns = list(map(start_of, forward))
    explained = {bisect_left(starts_ns, own.start_ns) for own in entries if own.direction == "backward"}
    runs = [own for own in survey.sightings if survey.directions[own] is Direction.BACKWARD]
    stretches = [(own.edges[0], own.edges[-1], _backward_fault(own, survey)) for own in runs]
    stretches += [
        (frame.start, frame.end, _UNSETTLED)
        for frame in chain.frames
        if frame.is_backward and _runs_a_model(chain.text[frame.start : frame.end], survey)
    ]
    for start, end, fault in stretches if known.passes else ():
        start_ns, end_ns = chain.kernels[start].start_ns, chain.kernels[end - 1].end_ns
        if (turn := bisect_left(starts_ns, start_ns)) in explained:
            continue
        explained.add(turn)
        before = forward[turn - 1] if turn else None
        fault = fault if isinstance(before, Pass) else _NO_FORWARD
        stack = (before or known.passes[0]).stack
        yield LeftOut(pid, stack, start_ns, f"a backward pass: {fault.reason}", fault.remedy, end_ns, "backward")


def _backward_fault(own: Sighting, survey: Survey) -> Fault:
    if not own.end_shown_by and own.frame is survey.chain.frames[-1]:
        return _CUT
    fault = survey.faults[own]
    return fault if fault and fault.remedy is Remedy.FEWER_STEPS else _UNSETTLED


def _runs_a_model(codes: str, survey: Survey) -> bool:
    roles = codes.translate(survey.chain.alphabet.roles)
    names_tell = "g" in survey.chain.alphabet.roles.values()
    return "a" in roles or roles.count("g" if names_tell else ".") >= _FEWEST_GEMMS


def _entry(own: Sighting, stack: str, fault: Fault) -> LeftOut:
    (start_ns, end_ns), depth = own.span_ns, own.reading.depth
    reason = f"a run of {depth} {'layer' if depth == 1 else 'layers'}: {fault.reason}"
    return LeftOut(own.chain.gpu.pid, stack, start_ns, reason, fault.remedy, end_ns)


def _are_parts_of_one_pass(earlier: Sighting, later: Sighting) -> bool:
    """Lost kernels can part a run in two."""
    is_near = later.edges[0] - earlier.edges[-1] < 3 * len(later.reading.usual)
    return earlier.frame is later.frame and is_near and not (earlier.end_shown_by and later.start_shown_by)
