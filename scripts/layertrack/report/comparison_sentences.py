"""What is said about a comparison. The terminal, the Markdown, the drawing and the page all take it from here."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from layertrack.analysis.comparison import Change, Comparison, GroupChange, KindChange, Run, Times
from layertrack.analysis.figures import Group
from layertrack.analysis.partners import can_be_compared
from layertrack.analysis.parts import ATTENTION, INFERRED, MLP, UNKNOWN
from layertrack.analysis.signs import Sign
from layertrack.report import sentences
from layertrack.report.comparison_tables import outside_rows, short_names
from layertrack.report.words import capitalised, counted, lasting, percent, ranges

_PLACES = {ATTENTION: "in attention", MLP: "in the MLP", UNKNOWN: "in the layers' kernels"}
_WORKS = {
    Sign.GEMM: "GEMMs",
    Sign.EXPERT_GEMM: "the experts' GEMMs",
    Sign.ROUTING: "routing",
    Sign.ATTENTION: "the attention kernel",
    Sign.NORM: "norms",
    Sign.NORM_STEP: "norms",
    Sign.COMMUNICATION: "communication",
}
_STATUS_WORDS = {"changed": "", "replaced": "with the new", "added": "from the added", "removed": "without"}
_MOST_NAMED, _MOST_LISTED = 3, 6
_MOST_OF_IT = 0.7  # of the difference: kernels are named until they explain this much
_WORTH_NAMING = 0.1  # of the difference


def gained(time_ns: float) -> str:
    return ("+" if time_ns > 0 else "") + lasting(time_ns)


def _from_to(times: Times) -> str:
    share = f", {times.gain_ns / times.base_ns:+.1%}" if times.base_ns and times.gain_ns else ""
    return f"from {lasting(times.base_ns)} to {lasting(times.new_ns)} ({gained(times.gain_ns)}{share})"


def lead_of(comparison: Comparison) -> GroupChange:
    """The longest group that changed, or else the longest."""
    return max(comparison.groups, key=lambda group: group.is_significant or any(k.is_significant for k in group.kinds))


def group_title(group: GroupChange, comparison: Comparison) -> str:
    base, new = group.pair
    words = sentences.group_words(new, comparison.new.figures)
    return capitalised(", ".join([*words, f"{counted(len(new.passes), 'pass')} against {len(base.passes)}"]))


def headline(comparison: Comparison) -> str:
    """How much, in which part, and the few kernels that explain most of it."""
    if not comparison.groups:
        return "Nothing was compared: no group of passes has a partner in the other run."
    group = lead_of(comparison)
    subject = ", ".join(sentences.group_words(group.pair.new, comparison.new.figures))
    opening = f"{subject}: " * bool(subject) + ("a step goes" if group.steps else "the layers of a pass go")
    text = capitalised(f"{opening} {_from_to(group.total)}")
    sure = [kind for kind in group.kinds if kind.is_significant]
    if not group.is_significant and not sure:
        changed = any(change.status != "same" for kind in group.kinds for change in kind.changes)
        return f"{text}, which is within the noise{', though single kernels differ' * changed}."
    if group.is_significant:
        gain_ns, place = group.total.gain_ns, _place(group)
    else:
        gain_ns = sure[0].in_a_step(sure[0].wall).gain_ns
        place = f"which is within the noise, but {ranges(list(sure[0].new.layers))} changed by {gained(gain_ns)}"
    return f"{text}, {place}{_explaining(group, gain_ns)}."


def _place(group: GroupChange) -> str:
    gains_ns = Counter({"in other GPU work outside the layers": group.outside_busy.gain_ns})
    gains_ns["in idle time outside the layers"] = group.outside_idle.gain_ns
    gains_ns["in single layers that are not typical"] = group.untypical.gain_ns
    for kind in group.kinds:
        gains_ns["in idle time inside the layers"] += kind.in_a_step(kind.idle).gain_ns
        gains_ns.update({_PLACES[part]: kind.in_a_step(times).gain_ns for part, times in kind.parts().items()})
    total_ns = group.total.gain_ns
    first, second = sorted(gains_ns, key=lambda place: -gains_ns[place] * total_ns)[:2]
    leading = group.kinds[0]
    is_confined = leading.is_apart and leading.in_a_step(leading.wall).gain_ns / total_ns >= _MOST_OF_IT
    where = f", in {ranges(list(leading.new.layers))}" * is_confined
    if gains_ns[first] / total_ns >= _MOST_OF_IT:
        return f"mostly {first} ({gained(gains_ns[first])}){where}"
    return f"{first} ({gained(gains_ns[first])}) and {second} ({gained(gains_ns[second])}){where}"


def _explaining(group: GroupChange, total_ns: int) -> str:
    """A kernel that runs in several kinds or places is named once, and so are like kernels that were replaced."""
    causes: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in outside_rows(group):
        causes["", row.text][row.text] += row.times.gain_ns
    for kind in group.kinds:
        briefs = short_names(kind)
        for change in (change for change in kind.changes if change.status != "same"):
            name = briefs[kind.position_of(change).name]
            causes[_cause(change, kind, name)][name] += kind.in_a_step(change.times).gain_ns
    named, explained = [], 0.0
    for (words, _), gains_ns in sorted(causes.items(), key=lambda cause: -cause[1].total() * total_ns)[:_MOST_NAMED]:
        if explained < _MOST_OF_IT and gains_ns.total() / total_ns >= _WORTH_NAMING:
            largest = max(gains_ns, key=lambda name: gains_ns[name] * total_ns)
            others = f" and {len(gains_ns) - 1} more" * (len(gains_ns) > 1)
            named.append(f"{gained(gains_ns.total())} {words or 'in'} {largest}{others}")
            explained += gains_ns.total() / total_ns
    return f", {'above all' if explained > 0.5 else 'including'} {'; '.join(named)}" if named else ""


def _cause(change: Change, kind: KindChange, name: str) -> tuple[str, str]:
    """The words before the kernel's name, and what else keeps it apart from other causes."""
    if change.status == "replaced" and (work := _WORKS.get(kind.position_of(change).sign)):
        return f"in {work}, now", ""
    return _STATUS_WORDS[change.status], name


def kind_title(kind: KindChange) -> str:
    name = kind.new.name or kind.base.name
    layers = ranges(list(kind.new.layers))
    return (f"{capitalised(name[:60])} ({layers})" if name else layers) + ", unlike the rest" * kind.is_apart


def kind_sentence(kind: KindChange) -> str:
    text = f"a layer goes {_from_to(kind.wall)}"
    if not kind.is_significant:
        return f"{text}, within the noise of {lasting(kind.noise_ns)}."
    parts = {sentences.PART_NAMES[part]: times for part, times in kind.parts().items() if part != UNKNOWN}
    split = ", ".join(f"{name} {gained(times.gain_ns)}" for name, times in {**parts, "idle": kind.idle}.items())
    return f"{text}, beyond the noise of {lasting(kind.noise_ns)}" + (f": {split}." if parts else ".")


def warnings(comparison: Comparison) -> list[str]:
    """What else than the change under test may explain the difference."""
    found = []
    for group in comparison.groups:
        base, new = (_conditions(*side) for side in zip(group.pair, (comparison.base, comparison.new), strict=True))
        for what in base:
            if base[what] != new[what] and None not in (base[what], new[what]):
                found.append(f"The {what} differs: {base[what]} before, {new[what]} after.")
    return list(dict.fromkeys(found))[:_MOST_LISTED]


def _conditions(group: Group, run: Run) -> dict[str, object]:
    stated = run.trace.layout.metadata.get("distributedInfo")
    world_size = stated.get("world_size") if isinstance(stated, dict) else None
    communicates = any(kind.typical.make_up.communicates for kind in group.kinds)
    batch, tokens = group.size
    return {
        "batch size": "not stated" if batch is None else batch,
        "number of tokens": None if group.first.phase == "decode" and tokens == batch else tokens,
        "GPU": next(gpu.name[:60] or None for gpu in run.trace.gpus if gpu.pid == group.first.pid),
        "parallelism": counted(world_size, "rank") if isinstance(world_size, int) else None,
        "communication in the layers": "some" if communicates else "none",
    }


def unmatched(comparison: Comparison) -> Iterator[str]:
    for side, run in (("before", comparison.base), ("after", comparison.new)):
        groups = comparison.without_partner(run)
        listed = [sentences.group_title(group, run.figures) + _why_not(group) for group in groups[:_MOST_LISTED]]
        listed += [f"{len(groups) - _MOST_LISTED:,} more groups"] * (len(groups) > _MOST_LISTED)
        if listed:
            yield f"No partner, {side} ({run.name}): {'; '.join(listed)}."
    for group in comparison.groups[:_MOST_LISTED]:
        compared = {layer_id for kind in group.kinds for layer_id in kind.new.layers}
        if lone := sorted({layer.layer_id for layer in group.pair.new.first.layers} - compared):
            why = "an anchor's last guide is partial" if group.pair.new.first.method == "anchor" else "in doubt"
            yield f"Not compared: {ranges(lone)} ({why})."


def _why_not(group: Group) -> str:
    if can_be_compared(group):
        return ""
    if group.first.host_thread:
        return " (host time)"
    return " (its anchor's intervals differ in their kernels)" if group.layers else " (in doubt)"


def caveats(comparison: Comparison) -> list[str]:
    groups = [group for change in comparison.groups for group in change.pair]
    if not groups:
        return []
    lead = lead_of(comparison)
    said = {
        "One pass is all there is on at least one side, so noise is judged over layers only: repeat both runs before "
        "trusting a small change.": any(len(group.passes) == 1 for group in groups),
        "Neither trace states its batch size.": all(group.size.batch is None for group in groups),
        f"A step's length is unknown without the next pass. {_coverage(lead, comparison)}": not lead.steps,
        "Layer boundaries are inferred, to within a kernel or two.": any(g.first.method == "cadence" for g in groups),
        "These are anchor-to-anchor intervals, not layer latencies.": any(g.first.method == "anchor" for g in groups),
        "The labels are unverified.": any(group.first.verification == "unverified" for group in groups),
        "Guides in doubt are left out.": any(group.doubts for group in groups),
        sentences.PARTS_SOURCES[INFERRED]: any(k.typical.parts_source == INFERRED for g in groups for k in g.kinds),
    }
    return [sentence for sentence, holds in said.items() if holds]


def _coverage(group: GroupChange, comparison: Comparison) -> str:
    base, new = (
        next(coverage for coverage in run.figures.coverage if coverage.pid == own.first.pid)
        for own, run in zip(group.pair, (comparison.base, comparison.new), strict=True)
    )
    shares = [percent(coverage.guided_ns / (coverage.span_ns or 1)) for coverage in (base, new)]
    return (
        f"The layers' kernels fill {shares[0]} of the {lasting(base.span_ns)} captured before, "
        f"and {shares[1]} of the {lasting(new.span_ns)} after."
    )
