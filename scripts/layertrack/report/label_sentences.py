"""What is said about the labels and the view. The terminal, the page and the viewer all take it from here."""

from __future__ import annotations

from collections import Counter

from layertrack.analysis.figures import Figures
from layertrack.evidence.model import UNKNOWN_PHASE, Pass
from layertrack.report.result import GpuFacts, Result
from layertrack.report.words import counted, ranges
from layertrack.view.guides import GuideRow

_VERBS = {"checked": "Would label", "measured": "Found"}
_VERIFICATIONS = {"unverified": ", unverified", "asserted": ", asserted by the user", "verified": ""}
_METHODS = {
    "scopes": "From the model's own scopes",
    "reference": "From the reference trace",
    "cadence": "From the order of the kernels",
    "anchor": "From the given anchor",
}


def verification_of(row: GuideRow) -> str:
    """The weakest of its passes'."""
    held = {found.verification for found in row.passes}
    return next(word for word in _VERIFICATIONS if word in held)


def first_by_method(row: GuideRow) -> dict[str, Pass]:
    firsts: dict[str, Pass] = {}
    for found in row.passes:
        firsts.setdefault(found.method, found)
    return firsts


def stack_sentence(row: GuideRow, result: Result) -> str:
    first = row.passes[0]
    layer_ids = [layer.layer_id for layer in first.layers]
    layers = f"L{min(layer_ids)}-L{max(layer_ids)} of {first.stack[:80]}".removesuffix(" of layers")
    place = "the host, in host time" if row.host_thread else f"GPU {row.pid}"
    passes = counted(len(row.passes), f"{first.direction} pass" if has_directions(result.figures) else "pass")
    phases = Counter(found.phase[:40] for found in row.passes if found.phase != UNKNOWN_PHASE)
    if phases:
        passes += f" ({', '.join(f'{count} {phase}' for phase, count in phases.most_common(6))})"
    verb = _VERBS.get(result.status, "Labelled")
    return f"{verb} {layers} on {place}: {passes}{_VERIFICATIONS[verification_of(row)]}."


def has_directions(figures: Figures) -> bool:
    return any(row.passes[0].direction != "forward" for row in figures.rows)


def evidence_sentences(row: GuideRow) -> list[str]:
    sentences = [f"{_METHODS[method]}: {found.evidence[:400]}." for method, found in first_by_method(row).items()]
    if marks := next((found.landmarks for found in row.passes if found.landmarks), None):
        sentences.append(f"Kernels that mark the layers: {', '.join(marks[:3])}.")
    return sentences


def doubts_sentence(figures: Figures) -> str | None:
    guides = [guide for row in figures.rows for guide in row.guides]
    doubted = [guide for guide in guides if guide.layer.doubt]
    if not doubted:
        return None
    reasons = Counter(guide.layer.doubt for guide in doubted)
    why = f"{'Commonest reason' if len(reasons) > 1 else 'Reason'}: {reasons.most_common(1)[0][0]}."
    layers, passes = ranges(sorted({guide.layer.layer_id for guide in doubted})), {guide.source for guide in doubted}
    where = f"pass {doubted[0].source.index}" if len(passes) == 1 else counted(len(passes), "pass")
    return (
        f"In doubt: {len(doubted):,} of {len(guides):,} guides ({layers}), in {where}. "
        f"Their numbers are sure but their kernels are not, so they stay out of the layer times. {why}"
    )


def gpu_sentence(facts: GpuFacts) -> str:
    name = f"GPU {facts.gpu.pid}" + (f" ({facts.gpu.name[:60]})" if facts.gpu.name else "")
    streams = counted(facts.streams, "stream")
    overlap = f"{facts.overlapping:,} of {facts.events:,} events overlap another on their stream"
    if facts.lanes is not None:
        placed = f" In the source {overlap}; here each has its place." if facts.overlapping else ""
        return f"{name}: compact view, {streams} on {counted(facts.lanes, 'lane')}.{placed}"
    if facts.overlapping:
        return (
            f"{name}: {streams}. {overlap}. Perfetto stacks them and reports an import error "
            "(before v57 it dropped them); --max-gpu-lanes 10 gives each its place."
        )
    return f"{name}: {streams}." + " --max-gpu-lanes 10 would compact them." * (facts.streams > 10)
