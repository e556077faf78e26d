"""A comparison's tables. In each, the rows add up to the last."""

from __future__ import annotations

from typing import NamedTuple

from layertrack.analysis.causes import IDLE, NO_STAGE, Cause, Times, summed
from layertrack.analysis.comparison import Pair
from layertrack.analysis.layer_changes import Change, KindChange
from layertrack.analysis.operators import OTHER
from layertrack.analysis.parts import UNKNOWN
from layertrack.kernel_names import short_names
from layertrack.report import comparison_sentences as said
from layertrack.report.blocks import Link, Names, Picture, Table
from layertrack.report.typical import PART_NAMES, strip_of
from layertrack.report.words import counted, lasting, ranges

REST = "the rest"
_MOST_CHANGES, _MOST_CHANGES_APART = 16, 3  # the table of the other layers has the rest
_MOST_CAUSES, _MOST_PLACES = 12, 12
_WORTH_A_ROW = 0.02  # of the largest change
_FIGURES = ("before", "after", "change")


class Row(NamedTuple):
    text: str
    times: Times
    part: str = ""
    number: str = ""  # in the picture


def _figures(times: Times) -> list[str]:
    return [*map(lasting, times), said.gained(times.gain_ns)]


def _table(heading: str, rows: list[Row]) -> Table:
    return Table((heading, *_FIGURES), "<>>>", [[row.text, *_figures(row.times)] for row in rows], has_total=True)


def verdict_table(pairs: list[Pair]) -> Table:
    rows = [
        [
            said.pair_title(pair),
            " / ".join(f"{len(lengths_ns):,}" for lengths_ns in pair.lengths_ns),
            *map(_with_range, pair.total, pair.lengths_ns),
            f"{pair.share:+.1%}",
            pair.verdict,
        ]
        for pair in pairs
    ]
    return Table(("work", "steps", *_FIGURES, "verdict"), "<><<><", rows)


def _with_range(median_ns: int, lengths_ns: list[int]) -> str:
    """77.01 ms (76.94-80.79)"""
    usual = lasting(median_ns)
    low, high = (lasting(lengths_ns[at]).removesuffix(usual[usual.index(" ") :]) for at in (0, -1))
    return usual + f" ({low}-{high})" * (len(lengths_ns) > 1)


def stage_rows(pair: Pair) -> list[Row]:
    return [*(Row(*stage) for stage in pair.stages.items()), Row("step", pair.total)]


def stage_table(pair: Pair) -> Table:
    return _table("stage", stage_rows(pair))


def operator_rows(pair: Pair) -> list[Row]:
    """Empty if nothing names the layers' operators: the stages then say it all."""
    rows = [Row(*place) for place in said.place_names(pair)]
    if all(operator in (None, IDLE) for _, operator, _ in pair.account.places):
        return []
    rows = [row for row in rows[:_MOST_PLACES] if abs(row.times.gain_ns) > _WORTH_A_ROW * abs(rows[0].times.gain_ns)]
    return [*rows, Row(REST, pair.total.without(row.times for row in rows)), Row("step", pair.total)]


def operator_table(pair: Pair) -> Table:
    return _table("operator or stage", operator_rows(pair))


def largest_causes(pair: Pair, most: int = _MOST_CAUSES) -> tuple[list[Cause], Times]:
    """With what they leave of the step."""
    causes = pair.account.causes[:most]
    causes = [cause for cause in causes if abs(cause.times.gain_ns) > _WORTH_A_ROW * abs(causes[0].times.gain_ns)]
    return causes, pair.total.without(cause.times for cause in causes)


def cause_table(pair: Pair, most: int = _MOST_CAUSES) -> Table:
    causes, rest = largest_causes(pair, most)
    names = said.cause_names(causes)
    rows = [
        [
            said.gained(one.times.gain_ns),
            one.stage if one.stage != NO_STAGE else "",
            one.operator.replace("_", " ") if one.operator and one.operator != OTHER else "",
            ranges(one.layer_ids) if one.layer_ids else "",
            said.cause_text(one, names),
        ]
        for one in causes
    ]
    rows += [[said.gained(times.gain_ns), "", "", "", text] for text, times in ((REST, rest), ("step", pair.total))]
    return Table(("change", "stage", "operator", "layers", "cause"), "><<<<", rows, names, has_total=True)


def kernel_names(kind: KindChange) -> Names:
    """Told apart across both runs, so that a new tile size shows."""
    return short_names([*kind.base.typical.make_up.names, *kind.new.typical.make_up.names])


def _change_row(change: Change, kind: KindChange, names: Names) -> Row:
    layers, places = (kind.base.typical, kind.new.typical), [sorted(own) for own in change.match]
    before, after = ([layer.positions[at].name for at in own] for layer, own in zip(layers, places, strict=True))
    text = " -> ".join(dict.fromkeys(_joined([names[name] for name in own]) for own in (before, after) if own))
    if not (before and after):
        first, second = (layer.make_up.names.count((before or after)[0]) for layer in layers)
        text += f" ({change.status}" + f": launches {first} -> {second}" * bool(first and second) + ")"
    number = " -> ".join(dict.fromkeys(",".join(str(at + 1) for at in own) or "none" for own in places))
    return Row(text, change.times, PART_NAMES[change.part] * (change.part != UNKNOWN), number)


def _joined(names: list[str]) -> str:
    distinct = [name + (f" x{names.count(name)}" if names.count(name) > 1 else "") for name in dict.fromkeys(names)]
    return " + ".join(distinct if len(distinct) <= 2 else [distinct[0], f"{len(distinct) - 1} more"])


def layer_rows(kind: KindChange, names: Names) -> list[Row]:
    """The largest changes in the layer's order, and the others pooled."""
    changed = [change for change in kind.changes if change.status != "same"]
    most = _MOST_CHANGES_APART if kind.is_apart else _MOST_CHANGES
    shown = set(sorted(changed, key=lambda change: -abs(change.times.gain_ns))[:most])
    smaller = [change.times for change in changed if change not in shown]
    same = [change.times for change in kind.changes if change.status == "same"]
    rows = [_change_row(change, kind, names) for change in changed if change in shown]
    rows += [Row(counted(len(smaller), "smaller change"), summed(smaller))] * bool(smaller)
    rows += [Row(f"{counted(len(same), 'kernel')} within noise", summed(same))] * bool(same)
    return [*rows, Row("idle", kind.idle), Row("layer", kind.wall)]


def _microseconds(times: Times) -> list[str]:
    gain_us = round(times.gain_ns / 1000, 1)
    return [*(f"{time_ns / 1000:,.1f}" for time_ns in times), f"{gain_us:+,.1f}" if gain_us else "0.0"]


def layer_table(kind: KindChange) -> Table:
    names = kernel_names(kind)
    rows = [[row.number, row.part, *_microseconds(row.times), row.text] for row in layer_rows(kind, names)]
    headings = "#", "part", "before us", "after us", "change", "kernel"
    return Table(headings, "<<>>><", rows, names, has_total=True)


def aligned_table(kind: KindChange) -> Table:
    names = kernel_names(kind)
    rows = [(_change_row(change, kind, names), change.status) for change in kind.changes[: 8 * _MOST_CHANGES]]
    cells = [[row.number, status, *_microseconds(row.times), row.text] for row, status in rows]
    folded = "Every kernel" if len(rows) == len(kind.changes) else f"The first {len(rows)} kernels"
    headings = "#", "status", "before us", "after us", "change", "kernel"
    return Table(headings, "<<>>><", cells, names, folded=f"{folded}, side by side")


def picture(kind: KindChange, pair: Pair) -> Picture:
    sides = ("Before", pair.base, kind.base.typical), ("After", pair.new, kind.new.typical)
    strips = [strip_of(layer, f"{side}, {cohort.run.name}: {lasting(layer.wall_ns)}") for side, cohort, layer in sides]
    links = [Link(*change.match, change.times.gain_ns > 0) for change in kind.changes if change.status != "same"]
    return Picture(strips, kernel_names(kind), links)
