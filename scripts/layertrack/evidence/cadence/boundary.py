"""Where, between two landmarks, one layer ends and the next begins.

The run's start shows how a layer opens and its end shows how one closes. The seam between the last
landmark of a layer and the first of the next is cut where the two accounts meet.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import median

from layertrack.evidence.cadence.layers import NOT_WHOLE, fault_of_layers
from layertrack.evidence.cadence.names import NORM
from layertrack.evidence.cadence.shape import Shape
from layertrack.evidence.cadence.stretches import Stretch
from layertrack.evidence.model import is_communication


@dataclass
class Boundaries:
    edges: list[int]  # each layer's first kernel, then the end; counted from the first occurrence
    uncertain_kernels: int
    fault: str | None


class Placer:
    """Places each shape's boundaries once."""

    def __init__(self) -> None:
        self._placed: dict[Shape, Boundaries] = {}

    def of(self, shape: Shape) -> Boundaries:
        if shape not in self._placed:
            self._placed[shape] = _place(shape)
        return self._placed[shape]

    def edges_of(self, stretch: Stretch, shape: Shape) -> list[int]:
        return [stretch.positions[0] + edge for edge in self.of(shape).edges]


def _place(shape: Shape) -> Boundaries:
    text, positions = shape.sequence.text, shape.positions
    opener, closer = _outer_landmarks(shape)
    openers = [text.rindex(opener, 0, position + 1) for position in positions]
    closers = [text.index(closer, position) for position in positions]
    seams = [text[left + 1 : right] for left, right in zip(closers, openers[1:], strict=False)]
    kinds = [seam for seam, _ in Counter(seams).most_common()]
    outward_lead = text[positions[0] - len(shape.lead) : openers[0]][::-1]
    outward_tail = text[closers[-1] + 1 : positions[-1] + 1 + len(shape.tail)]
    set_up = _set_up_in_first_layer(outward_lead, outward_tail, kinds[0], shape)
    outward_lead = outward_lead[: set_up.start] + outward_lead[set_up.stop :]
    opens = {seam: _matched(outward_lead, seam[::-1], shape) for seam in kinds}
    closes = {seam: _matched(outward_tail, seam, shape) for seam in kinds}
    model = max(kinds, key=lambda seam: min(opens[seam] + closes[seam] - len(seam), 0) + opens[seam] + closes[seam])
    cut, uncertain = _cut(shape, model, opens[model], closes[model], outward_lead, outward_tail)
    cut_at = openers[1 + seams.index(model)] - len(model) + cut
    if differs := _first_norm_differs(shape, cut_at, outward_lead[opens[model] :], cut):
        cut -= 1
    cuts = {seam: _same_place(model, cut, seam) for seam in kinds}
    first_like, last_like = max(kinds, key=opens.__getitem__), max(kinds, key=closes.__getitem__)
    opening = _layer_part(outward_lead, len(first_like) - cuts[first_like], shape, keep_one=differs)
    start = openers[0] - opening - len(set_up) * (opening > set_up.start)
    end = closers[-1] + 1 + _layer_part(outward_tail, cuts[last_like], shape, keep_one=False)
    edges = [start, *(closer + 1 + cuts[seam] for closer, seam in zip(closers, seams, strict=False)), end]
    # Where much of a layer is at neither end of the run, the cut would be a guess.
    meet = opens[model] + closes[model] >= len(model) or uncertain <= max(0.4 * len(shape.kinds[0].text), 3)
    fault = fault_of_layers(shape, edges) if meet else NOT_WHOLE
    return Boundaries([edge - positions[0] for edge in edges], max(uncertain, int(differs)), fault)


def _outer_landmarks(shape: Shape) -> tuple[str, str]:
    """The first and last substantial landmark of a layer. Each lies at whichever end of the run is nearer."""
    usual = shape.kinds[0]
    own = usual.text[0]
    typical_ns = median(map(usual.time_ns, usual.counts))

    def strangers_before(code: str, outward: str) -> float:
        at = outward.find(code)
        return sum(other not in shape.vocabulary for other in outward[:at]) if at >= 0 else float("inf")

    early: list[str] = []
    late: list[str] = []
    for code in sorted(shape.companions, key=usual.text.index):
        in_lead, in_tail = strangers_before(code, shape.lead[::-1]), strangers_before(code, shape.tail)
        nearer, farther = sorted((in_lead, in_tail))
        if usual.time_ns(code) >= typical_ns and farther > nearer + 1 and nearer <= 2:
            (early if in_lead < in_tail else late).append(code)
    # A kernel that comes twice in every other layer falls once in each gap, but now early and now late.
    crossed = [(a, b) for a in late for b in early if any(k.text.index(a) > k.text.index(b) for k in shape.kinds)]
    while crossed:
        worst = Counter(code for pair in crossed for code in pair).most_common(1)[0][0]
        (late if worst in late else early).remove(worst)
        crossed = [pair for pair in crossed if worst not in pair]
    return early[0] if early else own, late[-1] if late else own


def _matched(outward: str, seam: str, shape: Shape) -> int:
    """How much of the seam this end of the run repeats, allowing for a kernel lost or out of order."""
    at = sure = misses = 0
    for code in outward:
        if code not in shape.vocabulary or at == len(seam):
            break
        hit = seam.find(code, at, at + 3)
        if hit == at:
            sure = hit + 1
        elif (misses := misses + 1) > 2:
            break
        at = max(at, hit + 1)
    return sure


def _set_up_in_first_layer(outward: str, outward_tail: str, seam: str, shape: Shape) -> range:
    """Work that only the first layer does, such as a position bias, beyond which the lead matches the seam again."""
    matched = _matched(outward, seam[::-1], shape)
    if matched + _matched(outward_tail, seam, shape) >= len(seam) - 1:
        return range(0)
    rest = seam[::-1][matched:]
    for length in range(len(rest), 3, -1):
        if (resumes := outward.find(rest[:length], matched + 1)) >= 0:
            # If more layer work lies beyond, this was the end of the pass before.
            beyond = outward[resumes + length : resumes + length + 2]
            opens_here = beyond and shape.vocabulary.isdisjoint(beyond) and length < len(rest)
            return range(matched, resumes) if opens_here else range(0)
    return range(0)


def _cut(shape: Shape, seam: str, opens: int, closes: int, outward_lead: str, outward_tail: str) -> tuple[int, int]:
    by_lead, by_tail = len(seam) - opens, closes
    doubt = abs(by_lead - by_tail)
    if by_lead <= by_tail:
        # Both ends hold these kernels: the final norm looks like a layer's start, the embedding's sum like its end.
        names = shape.sequence.names
        opening = [at for at in range(by_lead, by_tail) if not is_communication(names[seam[at]])] or [by_tail]
        return next((at for at in range(by_lead, by_tail) if _is_norm(shape, seam[at])), opening[0]), doubt
    # Neither end holds them, as the first or the last layer is special. Trust the end that stops cleanly.
    lead_goes_on = sum(code in seam for code in outward_lead[opens : opens + doubt])
    tail_goes_on = sum(code in seam for code in outward_tail[closes : closes + doubt])
    ends_with_norm = by_tail and _is_norm(shape, seam[by_tail - 1])
    if _is_norm(shape, seam[by_lead - 1]) and not (ends_with_norm and doubt > 2):
        return by_lead, doubt
    if _is_norm(shape, seam[by_tail]) and not _is_norm(shape, seam[by_lead : by_lead + 1]):
        return by_tail, doubt
    # If the other end goes on with the seam's kernels in another order, nothing is really in doubt.
    if min(lead_goes_on, tail_goes_on) == 0 and 2 * max(lead_goes_on, tail_goes_on) > doubt:
        doubt = 1
    trust_tail = lead_goes_on > tail_goes_on or (ends_with_norm and doubt > 2)
    return by_tail if trust_tail else by_lead, doubt


def _first_norm_differs(shape: Shape, cut_at: int, beyond: str, cut: int) -> bool:
    """Then the lead stops one kernel short, and that kernel is the norm that opens every later layer."""
    sequence = shape.sequence
    if not cut or not beyond or _is_norm(shape, sequence.text[cut_at]):
        return False
    if sequence.text[cut_at - 1] in beyond[:4]:
        return False  # the same norm closes the embedding, as in a post-norm model
    if any(_is_norm(shape, code) for code in shape.vocabulary):
        return _is_norm(shape, sequence.text[cut_at - 1])
    strangers = [code not in shape.vocabulary for code in beyond]
    is_light = (
        not is_communication(sequence.kernels[cut_at - 1].name)
        and 1.5 * sequence.durations_ns[cut_at - 1] <= sequence.durations_ns[cut_at]
    )
    return strangers[0] and sum(strangers) > 1 and is_light


def _is_norm(shape: Shape, code: str) -> bool:
    return bool(code and NORM.search(shape.sequence.names[code]))


def _same_place(model: str, cut: int, seam: str) -> int:
    """Carry the cut over to a seam between layers of other kinds. It passes no kernel that each has once."""
    once = [(at, seam.index(code)) for at, code in enumerate(model) if model.count(code) == seam.count(code) == 1]
    earliest = max((theirs + 1 for own, theirs in once if own < cut), default=0)
    latest = min((theirs for own, theirs in once if own >= cut), default=len(seam))
    place = _aligned_place(model, cut, seam)
    return min(max(place, earliest), latest) if earliest <= latest else place


def _aligned_place(model: str, cut: int, seam: str) -> int:
    before, after = model[:cut], model[cut:]
    if after and seam.endswith(after):
        return len(seam) - len(after)
    if seam.startswith(before) and (before or after):
        return cut
    if not after:
        return len(seam)
    if (Counter(model) - Counter(seam)).total() + (Counter(seam) - Counter(model)).total() <= 2:
        return min(cut, len(seam))  # a kernel or two was lost; aligning could slip by half a layer
    for _, start, end, other_start, other_end in SequenceMatcher(None, model, seam, autojunk=False).get_opcodes():
        if start <= cut < end:
            if cut - start <= end - cut:
                return min(other_start + cut - start, other_end)
            return max(other_end - (end - cut), other_start)
    return len(seam)


def _layer_part(outward: str, usual_length: int, shape: Shape, *, keep_one: bool) -> int:
    """How many kernels beyond the outermost landmark still belong to the first or the last layer."""
    length = strangers = 0
    for at, code in enumerate(outward[:usual_length]):
        strangers = 0 if code in shape.vocabulary else strangers + 1
        if strangers > 1:
            break
        if not strangers or keep_one:
            length = at + 1
    return length
