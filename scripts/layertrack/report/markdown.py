"""The breakdown or the comparison as GitHub Markdown, to paste into a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from layertrack.analysis.comparison import Comparison, GroupChange, KindChange
from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.names import distinct_briefs
from layertrack.report import breakdown, sentences
from layertrack.report import comparison as compared
from layertrack.report import comparison_sentences as said
from layertrack.report.comparison_tables import Row, layer_cells, layer_rows, short_names, step_cells, step_rows
from layertrack.report.label_sentences import doubts_sentence
from layertrack.report.result import Result
from layertrack.report.summary import other_groups_sentence, shown_groups
from layertrack.report.words import capitalised, printable, typeset

_MOST_KINDS, _MOST_ROWS = 3, 30
# What a code span can hold as it is. Template brackets pass; anything like a tag or a link does not.
_PLAIN_NAME = re.compile(r"(?:[\w:,.#+*=-]| (?! )|\[[\w#]+\](?![(\[:])|(?<=\w)<[\w:,]+>|(?<= )\([\w >-]+\))+")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[# ])|(?<=^\d)[.)](?= )")
# GitHub links these in any text: @user, #12, GH-12, http://, www. and :emoji:
_LINKED = re.compile(r"(?i)@|#(?=\d)|\bgh(?=-\d)|:(?=//|[\w+-]+:)|\bwww(?=\.)")
_WORD_JOINER = "&#8288;"


def code(name: str) -> str:
    name = printable(name)
    if _PLAIN_NAME.fullmatch(name):
        return f"`{name}`"
    escaped = re.sub(r"[^\w ]|_", lambda mark: f"&#{ord(mark[0])};", name)
    return f"<code>{escaped.replace('&#64;', '&#64;' + _WORD_JOINER)}</code>"


def text(plain: str, names: Iterable[str] = ()) -> str:
    """Nothing in the text takes effect. The given names in it are set as code."""
    known = sorted({name for name in names if name}, key=len, reverse=True)
    pieces = re.split(rf"(?<!\w)({'|'.join(map(re.escape, known))})(?!\w)", plain) if known else [plain]
    return "".join(code(piece) if at % 2 else _escaped(piece) for at, piece in enumerate(pieces))


def _escaped(plain: str) -> str:
    pieces = _LINKED.sub("\\g<0>\0", typeset(printable(plain))).split("\0")
    return _WORD_JOINER.join(_MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", piece) for piece in pieces)


def _unmistakable(names: Iterable[str]) -> list[str]:
    """A kernel called "attention" must not turn that word into code."""
    return [name for name in names if not name.isalpha()]


def _table(headings: Sequence[str], sides: str, rows: Iterable[Sequence[str]]) -> str:
    rules = ["--:" if side == ">" else "---" for side in sides]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rules, *rows))


def _document(blocks: Iterable[str]) -> str:
    return "\n\n".join(blocks) + "\n"


def breakdown_markdown(result: Result) -> str:
    return _document(_breakdown_blocks(result))


def _breakdown_blocks(result: Result) -> Iterator[str]:
    figures, shown = result.figures, shown_groups(result.figures)
    gpus = ", ".join(islice(dict.fromkeys(facts.gpu.name[:60] for facts in result.gpus if facts.gpu.name), 3))
    yield f"### Where the time goes in {code(result.trace.path.name)}" + text(f" ({gpus})" * bool(gpus))
    for coverage in sorted(figures.coverage, key=lambda one: one.share)[:1]:
        largest = sentences.largest_work(coverage.outside, 3) if not shown[0].step else ""
        outside = f" Largest outside the guides: {largest}." * bool(largest)
        yield text(sentences.coverage_sentence(coverage, figures) + outside, sentences.kernels_in(coverage.outside))
    for group in shown:
        yield from _group_blocks(group, figures)
    rest = [group for group in figures.groups if not any(group is one for one in shown)]
    caveats = [*dict.fromkeys(map(sentences.exactness, shown)), *filter(None, [doubts_sentence(figures)])]
    caveats += ["The labels are unverified."] * any(group.first.verification == "unverified" for group in shown)
    caveats += [other_groups_sentence(rest, figures)] if rest else []
    yield f"<sub>{text(' '.join([breakdown.METHOD, *caveats]))}</sub>"


def _group_blocks(group: Group, figures: Figures) -> Iterator[str]:
    outside = group.step.outside if group.step else []
    largest = sentences.largest_work(outside, 3)
    budget = sentences.budget_sentence(group) + f" Largest outside the layers: {largest}." * bool(largest)
    title = capitalised(sentences.group_title(group, figures))
    yield f"**{text(title)}**: {text(budget, sentences.kernels_in(outside))}"
    kinds = group.kinds_by_time()
    for kind in kinds[:_MOST_KINDS]:
        yield f"**{text(sentences.kind_title(kind))}**: {text(sentences.layer_sentence(kind.typical))}."
        if kind.typical.positions:
            yield _kernel_table(kind)
            yield text(breakdown.footnote(kind.typical, _MOST_ROWS))
    findings = [f"Not shown: {len(kinds) - _MOST_KINDS} more of the kinds."] * (len(kinds) > _MOST_KINDS)
    findings += [sentences.verdict(group), *(sentences.outlier_sentence(one, group) for one in group.outliers[:3])]
    names = _unmistakable(name for kind in kinds for name in distinct_briefs(kind.typical.make_up.names).values())
    findings += islice(sentences.stall_sentences(group), 2)
    yield "\n".join(f"- {text(finding, names)}" for finding in findings)


def _kernel_table(kind: Kind) -> str:
    width = len(breakdown.HEADINGS) - (not any(position.module for position in kind.typical.positions))
    rows = (
        [*row[:7], code(row[7]) + text(row[9]), text(row[8])][:width]
        for row in breakdown.kernel_rows(kind.typical, _MOST_ROWS)
    )
    headings = [heading.replace("own us", "own µs") for heading in breakdown.HEADINGS[:width]]
    return _table(headings, breakdown.SIDES[:width], rows)


def comparison_markdown(comparison: Comparison) -> str:
    return _document(_comparison_blocks(comparison))


def _comparison_blocks(comparison: Comparison) -> Iterator[str]:
    groups = compared.shown_groups(comparison)
    yield f"### What changed from {code(comparison.base.name)} to {code(comparison.new.name)}"
    if warnings := said.warnings(comparison):
        yield f"> **Warning:** {text(' '.join(warnings))}"
    names = [name for group in groups[:1] for kind in group.kinds for name in short_names(kind).values()]
    names += [name for group in groups[:1] for row in step_rows(group) for name in row.names]
    yield text(said.headline(comparison), _unmistakable(names))
    for group in groups:
        yield _step_table(group, comparison)
        for kind in compared.shown_kinds(group):
            yield f"**{text(said.kind_title(kind))}**: {text(said.kind_sentence(kind))}"
            yield from [_layer_table(kind)] * compared.has_table(kind)
    yield from map(text, [*compared.not_shown(comparison), *said.unmatched(comparison)])
    yield from [f"<sub>{text(compared.method_sentence(comparison))}</sub>"] * bool(groups)


def _step_table(group: GroupChange, comparison: Comparison) -> str:
    rows = [[_named(row), *step_cells(row)] for row in step_rows(group)]
    headings = [text(said.group_title(group, comparison)), "before, ms", "after, ms", "change, ms"]
    return _table(headings, "<>>>", _with_total(rows))


def _layer_table(kind: KindChange) -> str:
    rows = [[row.part, _named(row), *layer_cells(row, kind)] for row in layer_rows(kind)]
    headings = ["part", "kernel", "before, µs", "after, µs", "µs a layer", "ms a step"]
    return _table(headings, "<<>>>>", _with_total(rows))


def _named(row: Row) -> str:
    return text(row.text, row.names)


def _with_total(rows: list[list[str]]) -> list[list[str]]:
    return [*rows[:-1], [f"**{cell}**" if cell else "" for cell in rows[-1]]]
