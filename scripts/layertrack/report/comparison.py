"""A comparison as one topic: the verdict, each phase's figures, the causes, and the typical layers."""

from __future__ import annotations

from collections.abc import Iterator

from layertrack.analysis.comparison import SAME, Comparison, Pair
from layertrack.analysis.layer_changes import KindChange, StackChange
from layertrack.report import comparison_sentences as said
from layertrack.report import comparison_tables as tables
from layertrack.report.blocks import Block, Caveat, Heading, Sentence, Topic
from layertrack.report.comparison_keys import comparison_keys
from layertrack.report.typical import METHOD
from layertrack.report.words import capitalised, counted

_PAIRS_KEPT, _PAIRS_LISTED, _PAIRS_TOLD = 16, 8, 3
_KINDS_TOLD, _CAUSES_IN_BRIEF = 3, 6
_METHOD = (
    "The verdict sets the median steps of like work against each other. A difference is noise unless it exceeds "
    "three standard errors and 1%, or a sure change in the kernels explains it."
)
_CAPTION = "A drawing of the two typical layers on one scale, made from the traces' figures. It is not a screenshot."


def topic_of(comparison: Comparison, base_caveats: list[Caveat], limit_percent: float | None) -> Topic:
    kept = _in_telling_order(comparison)[:_PAIRS_KEPT]
    told = [pair for pair in kept if pair.verdict != SAME or pair is kept[0]][:_PAIRS_TOLD]
    headline, warnings = said.headline(comparison), said.warnings(comparison)
    caveats = [*warnings, *said.caveats(comparison), *base_caveats]
    lone, left = list(said.without_partner(comparison)), list(said.layers_left(told))
    listed: list[Block] = [
        Sentence(f"Before is {comparison.base.name}, and after is {comparison.new.name}."),
        *([tables.verdict_table(kept[:_PAIRS_LISTED])] if _needs_a_list(kept) else ()),
        *_not_shown(len(comparison.pairs) - _PAIRS_LISTED, "more size"),
        *(Sentence(text, style="item") for text in lone),
    ]
    in_full = [*listed, *(block for pair in told for block in _in_full(pair, is_only=len(kept) == 1))]
    in_full += [Sentence(text, style="aside") for text in (*left, _METHOD)]
    words = {
        "headline": " ".join(sentence.text for sentence in headline),
        "warnings": [capitalised(warning.text) for warning in warnings],
        "unmatched": lone + left,
        "method": " ".join([_METHOD, METHOD, *(caveat.sentence for caveat in caveats[len(warnings) :])]),
        "fail_above": limit_percent,
        "fails": None if limit_percent is None else comparison.fails(limit_percent),
    }
    deciding = comparison.deciding
    return Topic(
        "What changed",
        lead=headline if limit_percent is None else [*headline, said.gate_sentence(comparison, limit_percent)],
        brief=[*listed, *(_in_brief(deciding, is_only=len(kept) == 1) if deciding else ())],
        full=in_full,
        page=[*in_full, *(block for pair in told for block in _every_kernel(pair))],
        drawn=list(_drawing(deciding)) if deciding else (),
        caveats=caveats,
        keys=comparison_keys(comparison, kept, words),
    )


def _in_telling_order(comparison: Comparison) -> list[Pair]:
    """After the lead and the verdict's pair comes each phase's longest, so that many sizes of one crowd none out."""
    firsts = {pair.new.load.phase: pair for pair in reversed(comparison.pairs)}
    of_phases = [pair for pair in comparison.pairs if firsts[pair.new.load.phase] is pair]
    changed = [pair for pair in comparison.pairs if pair.verdict != SAME]
    pairs = [*comparison.pairs[:1], comparison.deciding, *of_phases, *changed, *comparison.pairs]
    return list(dict.fromkeys(filter(None, pairs)))


def _needs_a_list(pairs: list[Pair]) -> bool:
    """The headline says all there is to say of one step against one."""
    return sum(len(lengths_ns) for pair in pairs for lengths_ns in pair.lengths_ns) > 2


def _not_shown(count: int, noun: str) -> list[Sentence]:
    return [Sentence(f"Not shown: {counted(count, noun)}.", style="aside")] * (count > 0)


def _kinds(pair: Pair) -> list[tuple[KindChange, StackChange]]:
    """The largest difference first."""
    kinds = [(kind, stack) for stack in pair.stacks for kind in stack.kinds]
    return sorted(kinds, key=lambda entry: (not entry[0].differs, -abs(entry[0].in_all_layers_ns(entry[0].wall))))


def _kind_line(kind: KindChange, stack: StackChange, pair: Pair) -> str:
    return f"{said.kind_title(kind, stack, pair)}: {said.kind_sentence(kind)}"


def _has_causes(pair: Pair) -> bool:
    """Where nothing moved, the causes would be a list of noise."""
    swapped_ns = max(pair.account.added_ns, pair.account.removed_ns)
    return pair.is_significant or pair.stands_out(pair.account.causes[0]) or swapped_ns > pair.noise_ns


def _in_brief(pair: Pair, *, is_only: bool) -> Iterator[Block]:
    """Kernel by kernel, unlike work would only show its size."""
    if _has_causes(pair):
        yield Heading("Where the change lies" + ("" if is_only else f" ({said.pair_title(pair)})"))
        if pair.differences:
            yield tables.stage_table(pair)
        else:
            yield tables.cause_table(pair, _CAUSES_IN_BRIEF)
            yield from said.subtotals(pair)


def _in_full(pair: Pair, *, is_only: bool) -> Iterator[Block]:
    if not is_only:
        yield Heading(f"{capitalised(said.pair_title(pair))}: {pair.verdict}")
    if _has_causes(pair):
        yield tables.cause_table(pair)
        yield from said.subtotals(pair)
        yield tables.operator_table(pair)
    yield tables.stage_table(pair)
    kinds = _kinds(pair)
    for kind, stack in kinds[:_KINDS_TOLD]:
        yield Sentence(_kind_line(kind, stack, pair), layer_id=next(iter(kind.new.layers)))
        if kind.differs:
            yield tables.picture(kind, pair)
            yield tables.layer_table(kind)
    yield from _not_shown(len(kinds) - _KINDS_TOLD, "more kind")


def _every_kernel(pair: Pair) -> Iterator[Block]:
    for kind, stack in _kinds(pair)[:_KINDS_TOLD]:
        table = tables.aligned_table(kind)
        yield table._replace(folded=f"{table.folded}: {said.pair_title(pair)}, {said.kind_title(kind, stack, pair)}")


def _drawing(pair: Pair) -> Iterator[Block]:
    for kind, stack in _kinds(pair)[:1]:
        yield Heading(_kind_line(kind, stack, pair))
        yield from (tables.picture(kind, pair), tables.layer_table(kind))
        yield Sentence(f"{_CAPTION} {METHOD}", style="aside")
