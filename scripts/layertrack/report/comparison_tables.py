"""A comparison as rows that add up, for the terminal, the Markdown and the page."""

from __future__ import annotations

from typing import NamedTuple

from layertrack.analysis.comparison import Change, GroupChange, KindChange, Times, summed
from layertrack.analysis.names import distinct_briefs
from layertrack.report.sentences import PART_NAMES, work_name
from layertrack.report.words import counted, ranges

_MOST_CHANGES = 16
_MOST_CHANGES_APART = 3  # the table of the other layers has the rest
_MOST_KINDS, _MOST_OUTSIDE = 6, 3
_WORTH_A_ROW = 0.002  # of the step


class Row(NamedTuple):
    text: str
    times: Times
    part: str = ""
    names: tuple[str, ...] = ()  # the shortened kernel names in the text


def short_names(kind: KindChange) -> dict[str, str]:
    """Told apart across both runs, so that a new tile size shows."""
    return distinct_briefs([*kind.base.typical.make_up.names, *kind.new.typical.make_up.names])


def names_in(change: Change, kind: KindChange, briefs: dict[str, str]) -> tuple[list[str], list[str]]:
    return (
        [briefs[kind.base.typical.positions[at].name] for at in sorted(change.match.base)],
        [briefs[kind.new.typical.positions[at].name] for at in sorted(change.match.new)],
    )


def remark(change: Change) -> str:
    before, after = map(len, change.match)
    if max(before, after) > 1:
        return f"{counted(before, 'kernel')} became {after}"
    return change.status if change.status in ("added", "removed") else ""


def change_row(change: Change, kind: KindChange, briefs: dict[str, str]) -> Row:
    before, after = names_in(change, kind, briefs)
    sides = [after] if before == after else [names for names in (before, after) if names]
    text = " -> ".join(map(_joined, sides)) + (f" ({remark(change)})" if remark(change) else "")
    if before == after and kind.new.typical.make_up.names.count(kind.position_of(change).name) > 1:
        text += f" (position {change.match.new[0] + 1})"
    return Row(text, change.times, PART_NAMES[change.part], (*before, *after))


def _joined(names: list[str]) -> str:
    distinct = [name + (f" x{names.count(name)}" if names.count(name) > 1 else "") for name in dict.fromkeys(names)]
    return " + ".join(distinct if len(distinct) <= 3 else [*distinct[:2], f"{len(distinct) - 2} more"])


def largest_changes(kind: KindChange) -> list[Change]:
    """In the layer's order."""
    changed = [change for change in kind.changes if change.status != "same"]
    most = _MOST_CHANGES_APART if kind.is_apart else _MOST_CHANGES
    largest = set(sorted(changed, key=lambda change: -abs(change.times.gain_ns))[:most])
    return [change for change in changed if change in largest]


def remaining_rows(kind: KindChange, shown: list[Change]) -> list[Row]:
    """With the changes shown, these add up to the last row."""
    same = [change.times for change in kind.changes if change.status == "same"]
    smaller = [change.times for change in kind.changes if change.status != "same" and change not in shown]
    rows = [Row(counted(len(smaller), "smaller change"), summed(smaller))] if smaller else []
    rows += [Row(f"{counted(len(same), 'kernel')} within noise", summed(same))] if same else []
    return [*rows, Row("idle", kind.idle), Row("layer", kind.wall)]


def layer_rows(kind: KindChange) -> list[Row]:
    shown, briefs = largest_changes(kind), short_names(kind)
    return [*(change_row(change, kind, briefs) for change in shown), *remaining_rows(kind, shown)]


def step_rows(group: GroupChange) -> list[Row]:
    """These add up to the last row."""
    kinds = group.kinds
    rows = [_kind_row(kind) for kind in kinds[:_MOST_KINDS]]
    if rest := kinds[_MOST_KINDS:]:
        rows.append(Row("layers of other kinds", summed([kind.in_a_step(kind.wall) for kind in rest])))
    if any(group.untypical):
        rows.append(Row("what single layers take beyond the typical", group.untypical))
    if not group.steps:
        return [*rows, Row("all layers of a pass", group.total)]
    outside = outside_rows(group)
    listed, busy = summed([row.times for row in outside]), group.outside_busy
    other = Times(busy.base_ns - listed.base_ns, busy.new_ns - listed.new_ns)
    rows += [*outside, Row("other GPU work outside the layers", other)]
    return [*rows, Row("idle outside the layers", group.outside_idle), Row("step", group.total)]


def _kind_row(kind: KindChange) -> Row:
    count = len(kind.new.layers)
    layers = f"{counted(count, 'layer')} unlike the rest" if kind.is_apart else counted(count, "typical layer")
    return Row(f"{layers} ({ranges(list(kind.new.layers))})", kind.in_a_step(kind.wall))


def outside_rows(group: GroupChange) -> list[Row]:
    return [
        Row(f"{work_name(work)} (outside)", times, names=(work_name(work),) * (work.direction is None))
        for work, times in group.outside()[:_MOST_OUTSIDE]
        if abs(times.gain_ns) > _WORTH_A_ROW * group.total.base_ns
    ]


def signed(value: float, digits: int) -> str:
    return f"{value:+,.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def layer_cells(row: Row, kind: KindChange) -> list[str]:
    """Before, after and the difference in microseconds a layer; the difference in milliseconds a step."""
    times = [f"{time_ns / 1000:,.1f}" for time_ns in row.times]
    return [*times, signed(row.times.gain_ns / 1000, 1), signed(kind.in_a_step(row.times).gain_ns / 1e6, 2)]


def step_cells(row: Row) -> list[str]:
    return [*(f"{round(time_ns / 1e6, 2) + 0:,.2f}" for time_ns in row.times), signed(row.times.gain_ns / 1e6, 2)]
