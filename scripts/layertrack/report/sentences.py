"""What is said about the layers' figures."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from math import ceil

from layertrack.analysis.budget import Coverage, Work
from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.outliers import IDLE, Outlier
from layertrack.analysis.parts import INFERRED, UNKNOWN
from layertrack.analysis.stalls import Recurring, Stall
from layertrack.analysis.typical import Typical
from layertrack.evidence.model import EXACT_METHODS, UNKNOWN_PHASE, Pass
from layertrack.kernel_names import short_name, short_names
from layertrack.report.blocks import Caveat, Sentence
from layertrack.report.label_sentences import has_directions
from layertrack.report.steps import cause_clause
from layertrack.report.typical import PART_NAMES
from layertrack.report.words import counted, lasting, percent, phase_name, ranges

HOST_TIME = Caveat("host time", "these figures say nothing of a GPU.")
TOO_FEW_ALIKE = "Layers were not compared: no three of them are alike."
_FEW_PERCENT = 0.05
_WORTH_SAYING = 0.01  # of the whole that it is part of


def group_titles(figures: Figures) -> list[str]:
    """One for each group, and no two alike."""
    titles = [group_title(group, figures) for group in figures.groups]
    for mark in (_layers_mark, _pass_mark):
        marked = [title + mark(group) for title, group in zip(titles, figures.groups, strict=True)]
        before, after = Counter(titles), Counter(marked)
        titles = [new if after[new] < before[old] else old for old, new in zip(titles, marked, strict=True)]
    counts = Counter(titles)
    return [title + f" (group {number})" * (counts[title] > 1) for number, title in enumerate(titles)]


def _layers_mark(group: Group) -> str:
    return f" of {ranges(sorted(layer.layer_id for layer in group.first.layers))}"


def _pass_mark(group: Group) -> str:
    return f" (from pass {group.first.index})" if len(group.passes) > 1 else f" (pass {group.first.index})"


def group_title(group: Group, figures: Figures) -> str:
    """decode, batch 128, 5 passes"""
    return ", ".join([*group_words(group, figures), counted(len(group.passes), "pass")])


def _stack_name(found: Pass) -> str:
    layers = ranges(sorted(layer.layer_id for layer in found.layers))
    return {"layers": layers, "draft": "the draft"}.get(found.stack, found.stack[:80])


def group_words(group: Group, figures: Figures) -> list[str]:
    first, (batch, tokens) = group.first, group.size
    words = {
        f"GPU {first.pid}": len(figures.coverage) > 1,
        _stack_name(first): len({row.passes[0].stack for row in figures.rows}) > 1,
        first.direction: has_directions(figures),
        phase_name(first.phase): first.phase != UNKNOWN_PHASE,
        f"batch {batch}": batch is not None,
        counted(tokens or 0, "token"): tokens not in (None, batch),
    }
    return [word for word, is_said in words.items() if is_said]


def exactness(group: Group) -> str:
    doubts = f" Left out: {counted(group.doubts, 'guide')} in doubt." if group.doubts else ""
    caveat = method_caveat(group.passes)
    return f"{caveat.sentence}{doubts}" if caveat else doubts.strip() or "Exact: each kernel's layer is known."


def method_caveat(passes: list[Pass]) -> Caveat | None:
    """`passes` are of one method."""
    if passes[0].host_thread:
        return HOST_TIME
    if passes[0].method == "anchor":
        return Caveat("anchor to anchor", "these intervals are not layer latencies.")
    if passes[0].method in EXACT_METHODS:
        return None
    uncertain = max(found.uncertain_kernels for found in passes)
    slack = f"up to {uncertain:,} kernels" if uncertain > 1 else "a kernel"
    return Caveat("inferred boundaries", f"{slack} at a layer's edge may belong to its neighbour.")


def budget_sentence(group: Group) -> str:
    if not group.layers:
        return "every guide is in doubt."
    if not (step := group.step):
        return (
            f"the layers take {_with_idle(group.layers_ns, group.layers_idle_ns)}{' a pass' * (len(group.passes) > 1)}."
        )
    share = percent(step.layers_ns / (step.total_ns or 1))
    doubts = " Every step holds a guide in doubt, so this share is not sure." * step.has_doubts
    return f"the layers take {_with_idle(step.layers_ns, step.layers_idle_ns)}, {share} of a step.{doubts}"


def _with_idle(time_ns: int, idle_ns: int) -> str:
    return lasting(time_ns) + f" ({lasting(idle_ns)} of it idle)" * (idle_ns > _FEW_PERCENT * time_ns)


def work_name(work: Work) -> str:
    if work.is_stage:
        return f"the {work.name} stage"
    if work.direction is None:
        return short_name(work.name)
    return f"the {work.direction} layers of {work.name[:60]}".removesuffix(" of layers")


def largest_work(opening: str, outside: list[Work], whole_ns: int, most: int) -> list[Sentence]:
    """Stages and other stacks have sentences of their own."""
    kernels = (work for work in outside if work.direction is None and not work.is_stage)
    named = [work for work in islice(kernels, most) if work.own_ns >= _WORTH_SAYING * whole_ns]
    names = short_names(work.name for work in named)
    terms = [
        f"{names[work.name]} {lasting(work.own_ns)}" + f" ({work.launches:,} launches)" * (work.launches > 1)
        for work in named
    ]
    return [Sentence(f"{opening}: {'; '.join(terms)}.", names, "item")] if named else []


def coverage_sentence(coverage: Coverage, figures: Figures) -> str:
    return f"The labelled layers cover {covered(coverage, figures)}."


def covered(coverage: Coverage, figures: Figures) -> str:
    gpu = f"GPU {coverage.pid}" if len(figures.coverage) > 1 else "the GPU"
    return f"{percent(coverage.share)} of the {lasting(coverage.busy_ns)} in which {gpu} works"


def kind_title(kind: Kind) -> str:
    name = f", {kind.name[:60]}" if kind.name else ""
    return f"Typical layer of kind {kind.letter}{name} ({ranges(list(kind.layers))})"


def kind_line(kind: Kind) -> Sentence:
    """It stands without the kind's letter, which only the tables and charts need."""
    layers, name = ranges(list(kind.layers)), f"{kind.name[:60]} " if kind.name else ""
    title = f"Typical {name}layer ({layers})" if len(kind.layers) > 1 or name else layers
    times = layer_sentence(kind.typical) if kind.typical.positions else lasting(kind.median_wall_ns)
    return Sentence(f"{title}: {times}{' (split inferred)' * (kind.typical.parts_source == INFERRED)}.", style="item")


def layer_sentence(typical: Typical) -> str:
    """261.0 us = attention 90.0 us + MLP 151.0 us + idle 20.0 us, with 33.0 us of exposed communication"""
    if not typical.positions:
        return lasting(typical.wall_ns)
    parts_ns = typical.parts_ns()
    names = {UNKNOWN: "kernels"} if set(parts_ns) == {UNKNOWN} else PART_NAMES
    terms = [f"{name} {lasting(parts_ns[part])}" for part, name in names.items() if part in parts_ns]
    terms += [f"idle {lasting(typical.idle_ns)}"] * (lasting(typical.idle_ns) != lasting(0))
    is_split = set(parts_ns) != {UNKNOWN} or typical.idle_ns >= _WORTH_SAYING * typical.wall_ns
    text = lasting(typical.wall_ns) + f" = {' + '.join(terms)}" * is_split
    if typical.exposed_communication_ns:
        text += f", with {lasting(typical.exposed_communication_ns)} of exposed communication"
    if typical.other_work_ns >= _WORTH_SAYING * typical.wall_ns > 0:
        text += f"; other work takes another {lasting(typical.other_work_ns)} meanwhile"
    return text


def verdict(group: Group) -> Sentence:
    is_open = group.kinds and not group.outliers and (group.widest_share is None or group.widest_share > _FEW_PERCENT)
    slowest = _slowest(group) if is_open else Sentence("")
    return slowest._replace(text=f"{_standing(group)} {slowest.text}".rstrip(), style="item")


def _standing(group: Group) -> str:
    if group.first.method == "anchor" and not group.kinds:
        return "Layers were not compared: the intervals differ in their kernels, and each may span two layers."
    if not group.kinds:
        return "Layers were not compared: every guide is in doubt."
    if group.widest_share is None:
        return TOO_FEW_ALIKE
    if group.outliers:
        return f"{counted(len(group.outliers), 'layer')} took much longer than similar ones."
    widest, clock = max(ceil(100 * group.widest_share), 1), "host time" if group.first.host_thread else "GPU time"
    within = f": each is within {widest}% of similar layers" * (group.widest_share <= _FEW_PERCENT)
    lone = sorted(layer_id for kind in group.kinds if not kind.is_comparable for layer_id in kind.layers)
    apart = f" Not compared, for lack of similar layers: {ranges(lone)}." if lone else ""
    return f"No layer stands out in {clock}{within}.{apart}"


def _slowest(group: Group) -> Sentence:
    slowest = max(group.kind_of, key=lambda layer_id: group.medians[layer_id].time_ns)
    text, names = f"The slowest is L{slowest}, at {lasting(group.medians[slowest].time_ns)}", {}
    if (difference := group.difference(slowest)) and difference.added_ns >= _WORTH_SAYING * difference.time_ns > 0:
        names = _name_in(group.kind_of[slowest], difference.kernel)
        cause = "idle time" if difference.nature == IDLE else "".join(names.values())
        text += f"; {cause} adds {lasting(difference.added_ns)}"
    return Sentence(f"{text}.", names, layer_id=slowest)


def _name_in(kind: Kind, kernel: str | None) -> dict[str, str]:
    """Shortened as in the kind's table."""
    return {kernel: short_names([*kind.typical.make_up.names, kernel])[kernel]} if kernel else {}


def outlier_sentence(outlier: Outlier, group: Group) -> Sentence:
    held = f"in {outlier.passes} of {outlier.of_passes} passes" if outlier.of_passes > 1 else "in the only pass"
    excess = lasting(outlier.excess_ns)
    text = f"L{outlier.layer_id} takes {outlier.ratio:.2f}x as long as similar layers (+{excess}) {held}"
    names = _name_in(group.kind_of[outlier.layer_id], outlier.cause)
    if cause := outlier.cause:
        wait = ", which may be a wait for another GPU" if outlier.is_communication else ""
        text += f"; {names[cause]} adds {lasting(outlier.cause_excess_ns)}{wait}"
    return Sentence(f"{text}.", names, "item", outlier.layer_id)


def stall_sentence(stall: Stall) -> str:
    return f"{'Warm-up' if stall.is_warm_up else 'Stall'}: {stall_clause(stall)}"


def stall_clause(stall: Stall) -> str:
    where = f"L{stall.row.layer_id} of pass {stall.row.guide.source.index}"
    why = f", {cause_clause(stall.cause)}" if stall.cause else ""
    return f"the GPU idles {lasting(stall.idle_ns)} at {where} (usually {lasting(stall.usual_ns)}){why}."


def recurring_sentence(wait: Recurring) -> Sentence:
    when = "every pass" if wait.passes == wait.of_passes else f"{wait.passes} of {wait.of_passes} passes"
    idles = f"{lasting(wait.idle_ns)} at {ranges(wait.layer_ids)} (other layers: {lasting(wait.usual_ns)})"
    why = f", {cause_clause(wait.cause)}" if wait.cause else ""
    return Sentence(f"In {when} the GPU idles {idles}{why}.", {}, "item", wait.layer_ids[0])


def stall_sentences(group: Group) -> Iterator[Sentence]:
    """The worst first, with like stalls in one sentence."""
    alike: defaultdict[tuple[bool, str | None], list[Stall]] = defaultdict(list)
    for stall in sorted(group.stalls, key=lambda stall: -stall.idle_ns):
        alike[stall.is_warm_up, None if stall.is_warm_up else stall.host_call].append(stall)
    for worst, *others in alike.values():
        passes = counted(len({stall.row.guide.source for stall in others}), "pass")
        layers = ranges(sorted({stall.row.layer_id for stall in others})) if others else ""
        total = lasting(sum(stall.idle_ns for stall in others))
        like = f" {len(others):,} more like it: {total} at {layers}, in {passes}." * bool(others)
        yield Sentence(stall_sentence(worst) + like, {}, "item", worst.row.layer_id, worst.row.guide.source.index)
