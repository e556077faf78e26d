"""What is said about the labels and the view."""

from __future__ import annotations

from collections import Counter

from layertrack.analysis.figures import Figures
from layertrack.evidence.model import UNKNOWN_PHASE, Pass
from layertrack.report.blocks import Sentence, Topic
from layertrack.report.result import GpuFacts, Result
from layertrack.report.words import counted, more
from layertrack.view.guides import GuideRow

_MOST = 8
_MOST_STREAMS = 10  # that fit a screen
_VERBS = {"checked": "Would label", "measured": "Found"}
_VERIFICATIONS = {"unverified": ", unverified", "asserted": ", asserted by the user", "verified": ""}
NOT_STREAMS = "Lanes are not streams, and nothing ran faster: every time is as recorded."
_METHODS = {
    "scopes": "the model's own scopes",
    "reference": "the reference trace",
    "cadence": "the order of the kernels",
    "anchor": "the given anchor",
}


def labels_topic(result: Result) -> Topic:
    rows = list(result.figures.rows)
    stacks = [Sentence(stack_sentence(row, result)) for row in rows[:_MOST]]
    rest = list(map(Sentence, more(len(rows) - _MOST, "rows of guides")))
    method = [
        Sentence(f"{_layers(row)}, {row.passes[0].direction}. " * (len(rows) > 1) + text, style="aside")
        for row in rows[:_MOST]
        for text in evidence_sentences(row)
    ]
    return Topic("What was labelled", brief=[*stacks, *rest], method=method)


def view_topic(result: Result) -> Topic:
    """What to expect in Perfetto. It has no title, since the page has a section of its own for this."""
    remarkable = [one for one in result.gpus if one.lanes or one.overlapping or one.streams > _MOST_STREAMS]
    gpus = {"checked": result.gpus, "measured": [], "refused": []}.get(result.status, remarkable)
    texts = [*map(gpu_sentence, gpus[:_MOST]), *more(len(gpus) - _MOST, "GPUs")]
    texts[1:1] = [NOT_STREAMS] * bool(result.lanes)
    if repairs := result.trace.layout.repairs:
        listed = ", ".join(f"{kind} x{count:,}" for kind, count in repairs.items())
        texts.insert(0, f"Repairs to the JSON: {sum(repairs.values()):,} ({listed}).")
    return Topic("", brief=list(map(Sentence, texts)))


def verification_of(row: GuideRow) -> str:
    """The weakest of its passes'."""
    held = {found.verification for found in row.passes}
    return next(word for word in _VERIFICATIONS if word in held)


def first_by_method(row: GuideRow) -> dict[str, Pass]:
    firsts: dict[str, Pass] = {}
    for found in row.passes:
        firsts.setdefault(found.method, found)
    return firsts


def _layers(row: GuideRow) -> str:
    layer_ids = [layer.layer_id for layer in row.passes[0].layers]
    return f"L{min(layer_ids)}-L{max(layer_ids)} of {row.passes[0].stack[:80]}".removesuffix(" of layers")


def stack_sentence(row: GuideRow, result: Result) -> str:
    first = row.passes[0]
    place = "the host, in host time" if row.host_thread else f"GPU {row.pid}"
    passes = counted(len(row.passes), f"{first.direction} pass" if has_directions(result.figures) else "pass")
    phases = Counter(found.phase[:40] for found in row.passes if found.phase != UNKNOWN_PHASE)
    if list(phases.values()) == [len(row.passes)] and not has_directions(result.figures):
        passes = counted(len(row.passes), f"{next(iter(phases))} pass")
    elif phases:
        passes += f" ({', '.join(f'{count} {phase}' for phase, count in phases.most_common(6))})"
    verb, sources = _VERBS.get(result.status, "Labelled"), " and ".join(map(_METHODS.__getitem__, first_by_method(row)))
    return f"{verb} {_layers(row)} on {place}: {passes}{_VERIFICATIONS[verification_of(row)]}, from {sources}."


def has_directions(figures: Figures) -> bool:
    return any(row.passes[0].direction != "forward" for row in figures.rows)


def evidence_sentences(row: GuideRow) -> list[str]:
    sentences = [f"From {_METHODS[method]}: {found.evidence[:400]}." for method, found in first_by_method(row).items()]
    if marks := next((found.landmarks for found in row.passes if found.landmarks), None):
        sentences.append(f"Kernels that mark the layers: {', '.join(marks[:3])}.")
    return sentences


def gpu_sentence(facts: GpuFacts) -> str:
    name = f"GPU {facts.gpu.pid}" + (f" ({facts.gpu.name[:60]})" if facts.gpu.name else "")
    streams = counted(facts.streams, "stream")
    overlap = f"{facts.overlapping:,} of {facts.events:,} events overlap another on their stream"
    if facts.lanes is not None:
        placed = f" In the source {overlap}; here each has its place." if facts.overlapping else ""
        return f"{name}: compact view, {streams} on {counted(facts.lanes, 'lane')}.{placed}"
    if facts.overlapping:
        return f"{name}: {streams}. {overlap}, which Perfetto reports as an import error. --max-gpu-lanes 10 mends it."
    return f"{name}: {streams}." + " --max-gpu-lanes 10 would compact them." * (facts.streams > _MOST_STREAMS)
