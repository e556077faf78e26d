"""What is said about the labels and the view."""

from __future__ import annotations

from collections import Counter, defaultdict

from layertrack.analysis.figures import Figures
from layertrack.evidence.model import UNKNOWN_PHASE, Pass
from layertrack.report.blocks import Sentence, Topic
from layertrack.report.result import GpuFacts, Result
from layertrack.report.words import counted, listed, more, phase_name, ranges
from layertrack.view.guides import GuideRow

_MOST = 8
_MOST_STREAMS = 10  # that fit a screen
_VERBS = {"checked": "Would label", "measured": "Found"}
_VERIFICATIONS = {"unverified": "unverified, ", "asserted": "asserted by the user, ", "verified": ""}
NOT_STREAMS = "Lanes are not streams, and nothing ran faster: every time is as recorded."
_METHODS = {
    "scopes": "the model's own scopes",
    "reference": "the reference trace",
    "cadence": "the order of the kernels",
    "anchor": "the given anchor",
}


def labels_topic(result: Result) -> Topic:
    rows = list(result.figures.rows)
    directions = defaultdict(list)
    for row in rows:
        directions[_labelled(row, result), _surety(row)].append(_passes(row, result.figures))
    said = [f"{what}: {listed(passes)}, {surety}." for (what, surety), passes in directions.items()]
    method = [
        Sentence(f"{_layers(row)}, {row.passes[0].direction}. " * (len(rows) > 1) + text, style="aside")
        for row in rows[:_MOST]
        for text in evidence_sentences(row)
    ]
    return Topic(
        "What was labelled", brief=list(map(Sentence, said[:_MOST] + more(len(said) - _MOST, "stacks"))), method=method
    )


def view_topic(result: Result) -> Topic:
    """What to expect in Perfetto. It has no title, since the page has a section of its own for this."""
    remarkable = [one for one in result.gpus if one.lanes or one.overlapping or one.streams > _MOST_STREAMS]
    gpus = {"checked": result.gpus, "measured": [], "refused": []}.get(result.status, remarkable)
    texts = [*map(gpu_sentence, gpus[:_MOST]), *more(len(gpus) - _MOST, "GPUs")]
    texts[1:1] = [NOT_STREAMS] * bool(result.lanes)
    if repairs := result.trace.layout.repairs:
        kinds = ", ".join(f"{kind} x{count:,}" for kind, count in repairs.items())
        texts.insert(0, f"Repairs to the JSON: {sum(repairs.values()):,} ({kinds}).")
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
    layers = ranges(sorted({layer.layer_id for layer in row.passes[0].layers}))
    return f"{layers} of {row.passes[0].stack[:80]}".removesuffix(" of layers").replace(" of draft", " of the draft")


def stack_sentence(row: GuideRow, result: Result) -> str:
    return f"{_labelled(row, result)}: {_passes(row, result.figures)}, {_surety(row)}."


def _labelled(row: GuideRow, result: Result) -> str:
    place = "the host, in host time" if row.host_thread else f"GPU {row.pid}"
    return f"{_VERBS.get(result.status, 'Labelled')} {_layers(row)} on {place}"


def _passes(row: GuideRow, figures: Figures) -> str:
    """10 decode passes; 7 passes (5 decode, 2 prefill); 4 backward passes"""
    phases = Counter(phase_name(found.phase) for found in row.passes if found.phase != UNKNOWN_PHASE)
    if list(phases.values()) == [len(row.passes)] and not has_directions(figures):
        return counted(len(row.passes), f"{next(iter(phases))} pass")
    passes = counted(len(row.passes), f"{row.passes[0].direction} pass" if has_directions(figures) else "pass")
    return passes + f" ({', '.join(f'{count} {phase}' for phase, count in phases.most_common(6))})" * bool(phases)


def _surety(row: GuideRow) -> str:
    return f"{_VERIFICATIONS[verification_of(row)]}from {listed([_METHODS[one] for one in first_by_method(row)])}"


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
    overlap = counted(facts.overlapping, "overlap")
    if facts.lanes is not None:
        placed = f" The source has {overlap} within a stream; here each event has its place." * bool(facts.overlapping)
        return f"{name}: compact view, {streams} on {counted(facts.lanes, 'lane')}.{placed}"
    if facts.overlapping:
        return f"{name}: {streams}, with {overlap} that Perfetto flags. --max-gpu-lanes 10 mends that."
    return f"{name}: {streams}." + " --max-gpu-lanes 10 would compact them." * (facts.streams > _MOST_STREAMS)
