"""What is said about a comparison: its verdict, where the change lies, and what else may explain it."""

from __future__ import annotations

from collections.abc import Iterator

from layertrack.analysis.causes import IDLE, MODEL_STAGES, NO_STAGE, Cause, Times
from layertrack.analysis.comparison import SAME, UNLIKE, Comparison, Pair
from layertrack.analysis.layer_changes import KindChange, StackChange
from layertrack.analysis.operators import OTHER
from layertrack.analysis.workload import Cohort
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.kernel_names import short_names
from layertrack.report.blocks import Caveat, Names, Sentence
from layertrack.report.words import a_or_an, capitalised, counted, lasting, percent, phase_name, ranges

_FACTS = {
    "phase": "phase",
    "batch": "batch size",
    "tokens": "number of tokens",
    "rows": "number of rows in the GEMMs",
    "passes": "number of passes in a step",
    "weights": "shape of the weights",
    "context": "context length in tokens",
}
_SETUP = "setup warning"
_MOST_NAMED, _MOST_LISTED = 4, 6
_WORTH_NAMING = 0.1  # of the largest change
_LARGE_CAUSE = 0.25  # of the change
_FEW_STEPS = 3
_TOO_NOISY = 0.1  # of a step: a change this large that is still not sure
_SAME_CONTEXT = 0.02
_MUCH_LEFT_OUT = 0.2  # of a run's time


def gained(time_ns: float) -> str:
    return ("+" if time_ns > 0 else "") + lasting(time_ns)


def from_to(times: Times) -> str:
    share = f", {times.gain_ns / times.base_ns:+.1%}" if times.base_ns and times.gain_ns else ""
    return f"from {lasting(times.base_ns)} to {lasting(times.new_ns)} ({gained(times.gain_ns)}{share})"


def size_words(cohort: Cohort) -> list[str]:
    batch, tokens, rows = cohort.load.batch, cohort.load.tokens, cohort.load.rows
    words = {
        f"GPU {cohort.ledger.pid}": len(cohort.run.figures.ledgers) > 1,
        f"batch {batch}": batch is not None,
        counted(tokens or 0, "token"): tokens not in (None, batch),
        counted(rows or 0, "row"): bool(rows and not batch),
        f"context {cohort.context or 0:,}": bool(cohort.context and batch),
    }
    return [word for word, is_said in words.items() if is_said]


def phase_words(cohort: Cohort) -> list[str]:
    return [phase_name(cohort.phase)] * (cohort.phase != UNKNOWN_PHASE)


def work_title(cohort: Cohort) -> str:
    """decode, batch 32"""
    return ", ".join([*phase_words(cohort), *size_words(cohort)]) or "steps"


def pair_title(pair: Pair) -> str:
    """Of unlike work, only what both sides share."""
    before, after = ([*phase_words(cohort), *size_words(cohort)] for cohort in (pair.base, pair.new))
    return ", ".join(word for word in after if word in before or not pair.differences) or "steps"


def _subject(pair: Pair) -> str:
    """a decode step (batch 32)"""
    phase, size = phase_words(pair.new), size_words(pair.new)
    if pair.differences:
        phase, size = phase * (pair.base.load.phase == pair.new.load.phase), []
    noun = " ".join([*phase, "step"])
    return (f"the mean {noun}" if pair.is_by_mean else a_or_an(noun)) + f" ({', '.join(size)})" * bool(size)


def _differs(what: str, *values: object) -> str:
    before, after = (f"{value:,}" if isinstance(value, int) else str(value)[:60] for value in values)
    return f"the {what} differs: {before} before, {after} after"


def _unlike_clause(pair: Pair) -> str:
    if pair.differences[0].what not in _FACTS:
        return "the traces do not tell how many tokens these steps took"
    return "; ".join(_differs(_FACTS[what], before, after) for what, before, after in pair.differences)


def headline(comparison: Comparison) -> list[Sentence]:
    """The verdict, the pair that decides it if another leads, the largest cause, and what "same" does not cover."""
    if not (deciding := comparison.deciding):
        runs = comparison.base, comparison.new
        empty = dict.fromkeys(run.name for run in runs if not any(cohort.run is run for cohort in comparison.lone))
        why = f"no whole step on a GPU is in {' or '.join(empty)}" if empty else "no step has a partner"
        return [Sentence(f"Unlike work: nothing was compared, since {why}.")]
    lead = comparison.pairs[0]
    said = [Sentence(_verdict_text(deciding) + _where(deciding) + ".")]
    if deciding is not lead:
        said.append(Sentence(f"Most of the time is in other steps. {_verdict_text(lead)}."))
    unseen = [Sentence(caveat.sentence) for caveat in _unseen(comparison) if deciding.verdict == SAME]
    return [*said, *_largest_cause(deciding), *unseen]


def _verdict_text(pair: Pair) -> str:
    change = f"{_subject(pair)} goes {from_to(pair.total)}"
    if pair.verdict == UNLIKE:
        return f"Unlike work: {_unlike_clause(pair)}. {capitalised(change)}, but that proves no gain or loss"
    if pair.verdict != SAME:
        return f"{capitalised(pair.verdict)}: {change}"
    if abs(pair.share) > _TOO_NOISY:
        return f"No sure change: {change}, but these steps can only show a change above {lasting(pair.noise_ns)}"
    return f"Same: {change}, within the noise of {lasting(pair.noise_ns)}"


def place_names(pair: Pair) -> Iterator[tuple[str, Times]]:
    """Operators in the model's layers, and elsewhere stages. The largest change comes first."""
    split = {stage for stage, operator, _ in pair.account.places if operator and stage in MODEL_STAGES}
    is_whole = not any(stack.layers_left for stack in pair.stacks if stack.group.first.direction == "forward")
    for stage, operator, times in pair.account.places:
        if operator is None and stage in split:
            yield f"{stage} outside the layers" if is_whole else f"the rest of {stage}", times
        elif operator is None:
            yield "work of no stage" if stage == NO_STAGE else stage, times
        else:
            name = "other kernels in the layers" if operator == OTHER else operator.replace("_", " ")
            yield name + f" in {stage}" * (len(split) > 1 and operator != IDLE), times


def _where(pair: Pair) -> str:
    gains_ns = [(name, times.gain_ns) for name, times in place_names(pair)][:_MOST_NAMED]
    least_ns = pair.noise_ns if pair.verdict == SAME else _WORTH_NAMING * max(abs(ns) for _, ns in gains_ns)
    named = ", ".join(f"{name} {gained(gain_ns)}" for name, gain_ns in gains_ns if abs(gain_ns) > least_ns)
    if not named or pair.verdict == UNLIKE:
        return ""
    return f", though single parts moved: {named}" if pair.verdict == SAME else f". Above all: {named}"


def cause_names(causes: list[Cause]) -> Names:
    return short_names(name for cause in causes for name in (*cause.base_names[:1], *cause.names[:1]))


def cause_text(cause: Cause, names: Names) -> str:
    """Nothing is called added or removed while the other run has it too."""
    before, after = cause.base_names, cause.names
    if cause.status == "replaced":
        if len(before) == len(after) == 1:
            return f"{names[before[0]]} -> {names[after[0]]}"
        several = f"{len(after)}, chiefly " * (len(after) > 1)
        return f"{counted(len(before), 'kernel')} replaced by {several}{names[after[0]]}"
    if cause.status != "changed":
        return f"{names[cause.name]} ({cause.status})"
    first, second = cause.launches
    return (names[cause.name] if after else "idle time") + f" (launches: {first:,} -> {second:,})" * (first != second)


def _largest_cause(pair: Pair) -> Iterator[Sentence]:
    cause = pair.account.causes[0]
    is_large = abs(cause.times.gain_ns) > _LARGE_CAUSE * abs(pair.total.gain_ns)
    is_single = max(len(cause.names), len(cause.base_names)) <= 1
    if pair.verdict != UNLIKE and is_single and (pair.stands_out(cause) if pair.verdict == SAME else is_large):
        names, layer_ids = cause_names([cause]), cause.layer_ids
        where = f" in {ranges(layer_ids)}" if layer_ids else f" in {cause.stage}" * (cause.stage != NO_STAGE)
        text = f"The largest single change is {gained(cause.times.gain_ns)}{where}: {cause_text(cause, names)}"
        text += "." * (not text.endswith("..."))
        yield Sentence(text, names, layer_id=layer_ids[0] if layer_ids else None)


def gate_sentence(comparison: Comparison, limit_percent: float) -> Sentence:
    if comparison.verdict == UNLIKE:
        return Sentence("The gate fails (exit 4): no work is alike.")
    if comparison.fails(limit_percent):
        return Sentence(f"The gate fails (exit 4): like work is slower by more than {limit_percent:g}%.")
    return gate_passes(limit_percent)


def gate_passes(limit_percent: float) -> Sentence:
    return Sentence(f"The gate passes: no like work is surely slower by more than {limit_percent:g}%.")


def subtotals(pair: Pair) -> list[Sentence]:
    removed_ns, added_ns = pair.account.removed_ns, pair.account.added_ns
    text = f"Kernels that only one run has: the removed took {lasting(removed_ns)}, the added take {lasting(added_ns)}."
    return [Sentence(text, style="item")] * bool(removed_ns or added_ns)


def kind_title(kind: KindChange, stack: StackChange, pair: Pair) -> str:
    first, firsts = stack.group.first, [one.group.first for one in pair.stacks]
    words = [first.stack[:60]] * (len({found.stack for found in firsts}) > 1)
    words += [first.direction] * (first.direction != "forward")
    words += [name[:60] for name in (kind.new.name or kind.base.name,) if name]
    layers = ranges(list(kind.new.layers))
    return (f"{capitalised(', '.join(words))} ({layers})" if words else layers) + ", unlike the rest" * kind.is_apart


def kind_sentence(kind: KindChange) -> str:
    text = f"a typical layer goes {from_to(kind.wall)}"
    if not kind.is_significant:
        return f"{text}, within the noise of {lasting(kind.noise_ns)}."
    gains_ns = {name: times.gain_ns for name, times in {**kind.operators(), IDLE: kind.idle}.items()}
    largest = sorted(gains_ns, key=lambda name: -abs(gains_ns[name]))[:_MOST_NAMED]
    named = (name for name in largest if abs(gains_ns[name]) > _WORTH_NAMING * abs(gains_ns[largest[0]]))
    return f"{text}: {', '.join(f'{name} {gained(gains_ns[name])}'.replace('_', ' ') for name in named)}."


def warnings(comparison: Comparison) -> list[Caveat]:
    """What else than the change under test may explain the difference."""
    found = [
        Caveat(
            "unlike work", f"in {pair_title(pair)}, " * (pair is not comparison.deciding) + f"{_unlike_clause(pair)}."
        )
        for pair in comparison.pairs
        if pair.differences
    ]
    for pair in comparison.pairs[:_MOST_LISTED]:
        base, new = _conditions(pair.base), _conditions(pair.new)
        differing = (what for what in base if base[what] != new[what] and None not in (base[what], new[what]))
        found += [Caveat(_SETUP, _differs(what, base[what], new[what]) + ".") for what in differing]
    for pair in comparison.pairs[:1]:
        before, after = pair.base.context, pair.new.context
        if before and after and not pair.differences and abs(after / before - 1) > _SAME_CONTEXT:
            found.append(Caveat(_SETUP, f"the context length differs a little: {before:,} before, {after:,} after."))
    return list(dict.fromkeys(found))[:_MOST_LISTED]


def _conditions(cohort: Cohort) -> dict[str, object]:
    trace, kinds = cohort.run.trace, cohort.main.kinds if cohort.main else []
    world_size = trace.distributed.get("world_size")
    communicates = any(kind.typical.make_up.communicates for kind in kinds)
    return {
        "GPU": next(gpu.name or None for gpu in trace.gpus if gpu.pid == cohort.ledger.pid),
        "parallelism": counted(world_size, "rank") if isinstance(world_size, int) else None,
        "communication in the layers": ("some" if communicates else "none") if kinds else None,
    }


def caveats(comparison: Comparison) -> Iterator[Caveat]:
    """What limits the verdict."""
    for pair in dict.fromkeys(filter(None, [comparison.deciding, *comparison.pairs[:1]])):
        if not pair.is_sized and not pair.differences:
            text = "the traces do not both state a batch size or record shapes, so the work is only taken to be alike."
            yield Caveat("size unknown", text)
        if (fewest := min(map(len, pair.lengths_ns))) < _FEW_STEPS and not pair.differences:
            text = f"a run has only {counted(fewest, 'such step')}, so the noise is an estimate. Repeat a small change."
            yield Caveat("few steps", text)
        if pair.is_by_mean:
            yield Caveat("uneven steps", "only some steps changed, but too many for chance, so the figures are means.")
        if (stages := pair.extent.stages) is not None:
            span = " and ".join(stages) or "all stages"
            span += ", from the first layer" * pair.extent.starts_with_layers
            span += ", up to the last layer" * pair.extent.ends_with_layers
            yield Caveat("open step", f"a capture does not show its step's end, so both count only {span}.")
    yield from _unseen(comparison)


def _unseen(comparison: Comparison) -> Iterator[Caveat]:
    """Time that the verdict does not speak for."""
    for pair in comparison.pairs[:_MOST_LISTED]:
        if pair.is_uneven and not (pair.is_by_mean or pair.differences):
            which = f" ({pair_title(pair)})" * (len(comparison.pairs) > 1)
            text = f"the verdict is the usual step's, but with the odd ones the mean{which} goes {from_to(pair.mean)}."
            yield Caveat("uneven steps", text)
    shares = {"before": comparison.lone_share(comparison.base), "after": comparison.lone_share(comparison.new)}
    left = " and ".join(
        f"{percent(share)} of the time {side}" for side, share in shares.items() if share > _MUCH_LEFT_OUT
    )
    if left and comparison.pairs:
        yield Caveat("not compared", f"{left} is in steps that have no partner.")


def without_partner(comparison: Comparison) -> Iterator[str]:
    for side, run in (("before", comparison.base), ("after", comparison.new)):
        lone = [cohort for cohort in comparison.lone if cohort.run is run]
        listed = [
            f"{work_title(cohort)} ({len(cohort.samples):,} x {lasting(cohort.time_ns / len(cohort.samples))})"
            for cohort in lone[:_MOST_LISTED]
        ]
        listed += [f"{len(lone) - _MOST_LISTED:,} more"] * (len(lone) > _MOST_LISTED)
        if listed:
            yield f"No partner, {side} ({run.name}): {'; '.join(listed)}."


def layers_left(shown: list[Pair]) -> Iterator[str]:
    stacks = [stack for pair in shown for stack in pair.stacks if stack.layers_left]
    for stack in stacks[:_MOST_LISTED]:
        why = "anchor intervals that are partial or unlike" if stack.group.first.method == "anchor" else "in doubt"
        yield f"In no typical layer: {ranges(stack.layers_left)} ({why})."
