"""What is said about the figures. The terminal, the Markdown, the page and the viewer all take it from here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import ceil

from layertrack.analysis.budget import Coverage, Work
from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.names import brief, distinct_briefs
from layertrack.analysis.outliers import Outlier, own_time_ns
from layertrack.analysis.parts import ATTENTION, INFERRED, MLP, UNKNOWN
from layertrack.analysis.stalls import Stall
from layertrack.analysis.typical import Typical
from layertrack.evidence.model import EXACT_METHODS, UNKNOWN_PHASE
from layertrack.report.label_sentences import has_directions
from layertrack.report.words import capitalised, counted, lasting, percent, ranges

PART_NAMES = {ATTENTION: "attention", MLP: "MLP", UNKNOWN: "unknown"}
PARTS_SOURCES = {
    "scopes": "Parts are from the model's own scopes.",
    "reference": "Parts are from the reference trace's scopes.",
    INFERRED: "Parts are inferred from the kernels' order and names.",
    UNKNOWN: "Nothing shows where attention ends and the MLP begins.",
}
_FEW_PERCENT = 0.05
_WORTH_SAYING = 0.01  # of the whole that it is part of


def group_title(group: Group, figures: Figures) -> str:
    """decode, batch 128, 5 passes"""
    return ", ".join([*group_words(group, figures), counted(len(group.passes), "pass")])


def group_words(group: Group, figures: Figures) -> list[str]:
    first, (batch, tokens) = group.first, group.size
    words = {
        f"GPU {first.pid}": len(figures.coverage) > 1,
        first.stack[:80]: len({row.passes[0].stack for row in figures.rows}) > 1,
        first.direction: has_directions(figures),
        first.phase[:40]: first.phase != UNKNOWN_PHASE,
        f"batch {batch}": batch is not None,
        counted(tokens or 0, "token"): tokens not in (None, batch),
    }
    return [word for word, is_said in words.items() if is_said]


def exactness(group: Group) -> str:
    first = group.first
    doubts = f" Left out: {counted(group.doubts, 'guide')} in doubt." if group.doubts else ""
    if first.host_thread:
        return f"Host time: these figures say nothing of a GPU.{doubts}"
    if first.method == "anchor":
        return f"Anchor to anchor: these intervals are not layer latencies.{doubts}"
    if first.method in EXACT_METHODS:
        return doubts.strip() or "Exact: each kernel's layer is known."
    uncertain = max(found.uncertain_kernels for found in group.passes)
    slack = f"up to {counted(uncertain, 'kernel')}" if uncertain else "a kernel"
    return f"Inferred boundaries: {slack} at a layer's edge may be its neighbour's.{doubts}"


def budget_sentence(group: Group) -> str:
    if not group.layers:
        return "every guide is in doubt."
    if not (step := group.step):
        why = "" if group.first.host_thread else " A step's length is unknown without the next pass."
        return f"the layers take {_with_idle(group.layers_ns, group.layers_idle_ns)}.{why}"
    mostly = " Most of the step lies outside these layers." if 2 * step.layers_ns < step.total_ns else ""
    doubts = " Every step holds a guide in doubt, so only the total is sure." * step.has_doubts
    return (
        f"step {lasting(step.total_ns)} = layers {_with_idle(step.layers_ns, step.layers_idle_ns)} "
        f"+ other GPU work {lasting(step.outside_busy_ns)} + idle {lasting(step.outside_idle_ns)}.{mostly}{doubts}"
    )


def _with_idle(time_ns: int, idle_ns: int) -> str:
    return lasting(time_ns) + f" ({lasting(idle_ns)} of it idle)" * (idle_ns > _FEW_PERCENT * time_ns)


def work_name(work: Work) -> str:
    if work.direction is None:
        return brief(work.name)
    return f"the {work.direction} layers of {work.name[:60]}".removesuffix(" of layers")


def largest_work(outside: list[Work], most: int) -> str:
    floor_ns = _WORTH_SAYING * sum(work.own_ns for work in outside)
    return "; ".join(
        f"{work_name(work)} {lasting(work.own_ns)}" + f" ({work.launches:,} launches)" * _is_repeated(work)
        for work in outside[:most]
        if work.own_ns > floor_ns
    )


def kernels_in(outside: list[Work]) -> list[str]:
    return [work_name(work) for work in outside[:8] if work.direction is None]


def _is_repeated(work: Work) -> bool:
    return work.launches > 1 and work.direction is None


def coverage_sentence(coverage: Coverage, figures: Figures) -> str:
    gpu = f"GPU {coverage.pid}" if len(figures.coverage) > 1 else "the GPU"
    idle = percent(1 - coverage.busy_ns / coverage.span_ns if coverage.span_ns else 0)
    return (
        f"The guides cover {percent(coverage.share)} of the {lasting(coverage.busy_ns)} in which {gpu} works. "
        f"It is idle for {idle} of the {lasting(coverage.span_ns)} from its first kernel to its last."
    )


def kind_title(kind: Kind) -> str:
    return f"Kind {kind.letter}{f', {kind.name[:60]}' if kind.name else ''} ({ranges(list(kind.layers))})"


def layer_sentence(typical: Typical) -> str:
    """261.0 us = attention 90.0 + MLP 151.0 + idle 20.0; exposed communication 33.0 us"""
    if not typical.positions:
        return lasting(typical.wall_ns)
    parts_ns = typical.parts_ns()
    names = {UNKNOWN: "kernels"} if set(parts_ns) == {UNKNOWN} else PART_NAMES
    terms = [f"{name} {lasting(parts_ns[part])}" for part, name in names.items() if part in parts_ns]
    text = f"{lasting(typical.wall_ns)} = {' + '.join(terms)} + idle {lasting(typical.idle_ns)}"
    if typical.exposed_communication_ns:
        text += f"; exposed communication {lasting(typical.exposed_communication_ns)}"
    if typical.other_work_ns >= _WORTH_SAYING * typical.wall_ns > 0:
        text += f"; other work takes another {lasting(typical.other_work_ns)} meanwhile"
    return text


def verdict(group: Group) -> str:
    if group.first.method == "anchor" and not group.kinds:
        return "Layers were not compared: the intervals differ in their kernels, and each may span two layers."
    if not group.kinds:
        return "Layers were not compared: every guide is in doubt."
    if group.widest_share is None:
        return f"Layers were not compared: no kind has three of them. {_slowest(group)}"
    whole = all(kind.is_comparable for kind in group.kinds)
    opening = "" if whole else "in kinds of three or more, "
    widest = f"{max(ceil(100 * group.widest_share), 1)}%"
    if group.widest_share <= _FEW_PERCENT:
        within = f"all layers are within {widest} of their kind's {_clock(group)}"
        return capitalised(f"{opening}{within}, so no one layer is the problem.")
    if not group.outliers:
        differ = f"layers differ from their kind's {_clock(group)} by up to {widest}"
        return capitalised(f"{opening}{differ}, but none is slower by enough to stand out. {_slowest(group)}")
    count = len(group.outliers)
    return f"{counted(count, 'layer')} {'stands out from its' if count == 1 else 'stand out from their'} kind."


def _slowest(group: Group) -> str:
    times_ns = {layer_id: own_time_ns(group.layers[layer_id]) for layer_id in group.kind_of}
    slowest = max(times_ns, key=times_ns.__getitem__)
    kind = f" (kind {group.letter_of(slowest)})" * (len(group.kinds) > 1)
    text = f"The slowest is L{slowest}{kind}, with {lasting(times_ns[slowest])} of {_clock(group)}"
    row = next(row for row in group.layers[slowest] if row.busy_ns == times_ns[slowest])
    if not (kernels_ns := row.own_by_name_ns()):
        return f"{text}."
    longest = max(kernels_ns, key=kernels_ns.__getitem__)
    return f"{text}; {distinct_briefs(kernels_ns)[longest]} takes {lasting(kernels_ns[longest])} of it."


def _clock(group: Group) -> str:
    return "host time" if group.first.host_thread else "GPU time"


def outlier_sentence(outlier: Outlier, group: Group) -> str:
    held = f"in {outlier.passes} of {outlier.of_passes} passes" if outlier.of_passes > 1 else "in the only pass"
    text = f"L{outlier.layer_id} takes {outlier.ratio:.2f}x its kind (+{lasting(outlier.excess_ns)}) {held}"
    if outlier.cause is None:
        return f"{text}."
    wait = ", which may be a wait for another GPU" if outlier.is_communication else ""
    cause = distinct_briefs([*group.kind_of[outlier.layer_id].typical.make_up.names, outlier.cause])[outlier.cause]
    return f"{text}; {cause} adds {lasting(outlier.cause_excess_ns)}{wait}."


def stall_sentence(stall: Stall) -> str:
    where = f"L{stall.row.layer_id} of pass {stall.row.guide.source.index}"
    call = f"while the host is in {stall.host_call[:60]}" if stall.host_call else "and no runtime call covers the wait"
    return (
        f"{'Warm-up' if stall.is_warm_up else 'Stall'}: the GPU idles {lasting(stall.idle_ns)} at {where} "
        f"(usually {lasting(stall.usual_ns)}), {call}."
    )


def stall_sentences(group: Group) -> Iterator[str]:
    """The worst first, with like stalls in one sentence."""
    alike: defaultdict[tuple[bool, str | None], list[Stall]] = defaultdict(list)
    for stall in sorted(group.stalls, key=lambda stall: -stall.idle_ns):
        alike[stall.is_warm_up, None if stall.is_warm_up else stall.host_call].append(stall)
    for worst, *others in alike.values():
        passes = counted(len({stall.row.guide.source for stall in others}), "pass")
        layers = ranges(sorted({stall.row.layer_id for stall in others})) if others else ""
        total = lasting(sum(stall.idle_ns for stall in others))
        yield stall_sentence(worst) + f" {len(others):,} more like it: {total} at {layers}, in {passes}." * bool(others)
