"""A comparison in the terminal and in JSON."""

from __future__ import annotations

from collections.abc import Iterator

from layertrack.analysis.comparison import Change, Comparison, GroupChange, KindChange
from layertrack.report import comparison_sentences as said
from layertrack.report.breakdown import METHOD
from layertrack.report.comparison_tables import layer_cells, layer_rows, short_names, step_cells, step_rows
from layertrack.report.document import Report
from layertrack.report.figure_keys import kind_keys
from layertrack.report.words import aligned, counted, us

_MOST_GROUPS, _MOST_KINDS = 3, 3
_MOST_IN_JSON = 16  # groups


def method_sentence(comparison: Comparison) -> str:
    noise = "A difference is noise unless it exceeds three standard errors, by the spread over layers and passes."
    return " ".join([METHOD, noise, *said.caveats(comparison)])


def shown_groups(comparison: Comparison) -> list[GroupChange]:
    lead = [said.lead_of(comparison)] if comparison.groups else []
    return [*lead, *(group for group in comparison.groups if group is not lead[0])][:_MOST_GROUPS]


def shown_kinds(group: GroupChange) -> list[KindChange]:
    return group.kinds[:_MOST_KINDS]


def has_table(kind: KindChange) -> bool:
    return kind.is_significant or any(change.status != "same" for change in kind.changes)


def not_shown(comparison: Comparison) -> list[str]:
    groups = len(comparison.groups) - _MOST_GROUPS
    kinds = sum(len(group.kinds) - len(shown_kinds(group)) for group in shown_groups(comparison))
    counts = [counted(count, noun) for count, noun in ((groups, "more group"), (kinds, "more kind")) if count > 0]
    return [f"Not shown: {' and '.join(counts)}. --json has them."] if counts else []


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in said.warnings(comparison))
    yield said.headline(comparison)
    for group in shown_groups(comparison):
        yield f"{said.group_title(group, comparison)}:"
        rows = [[*step_cells(row), row.text] for row in step_rows(group)]
        yield from (f"    {line}" for line in aligned([["before ms", "after ms", "change", ""], *rows], ">>><"))
        for kind in shown_kinds(group):
            yield f"  {said.kind_title(kind)}: {said.kind_sentence(kind)}"
            if has_table(kind):
                rows = [[*layer_cells(row, kind), row.part, row.text] for row in layer_rows(kind)]
                headings = ["before us", "after us", "change", "ms a step", "part", "kernel"]
                yield from (f"    {line}" for line in aligned([headings, *rows], ">>>><<"))
    yield from not_shown(comparison)
    yield from said.unmatched(comparison)
    yield from [method_sentence(comparison)] * bool(comparison.groups)


def comparison_keys(comparison: Comparison) -> Report:
    shown = shown_groups(comparison)
    groups = [*shown, *(group for group in comparison.groups if not any(group is one for one in shown))][:_MOST_IN_JSON]
    return {
        "compared": {
            "base_file": comparison.base.name,
            "base_sha256": comparison.base.trace.file_sha256,
            "headline": said.headline(comparison),
            "warnings": said.warnings(comparison),
            "unmatched": list(said.unmatched(comparison)),
            "method": method_sentence(comparison),
            "groups": len(comparison.groups),
            "budgets": [_budget(group, comparison) for group in groups],
        },
        "comparison": [
            {"budget": number, **_identity(group), **_kind(kind)}
            for number, group in enumerate(groups)
            for kind in group.kinds
        ],
    }


def _identity(group: GroupChange) -> Report:
    base, new = group.pair
    return {
        "pid": new.first.pid,
        "stack": new.first.stack,
        "direction": new.first.direction,
        "phase": new.first.phase,
        "batch_size": new.size.batch,
        "base_batch_size": base.size.batch,
        "passes": [found.index for found in new.passes],
        "base_passes": [found.index for found in base.passes],
    }


def _budget(group: GroupChange, comparison: Comparison) -> Report:
    return {
        "title": said.group_title(group, comparison),
        "is_step": bool(group.steps),
        "significant": group.is_significant,
        "rows": [
            {"what": row.text, "base_us": us(row.times.base_ns), "us": us(row.times.new_ns)} for row in step_rows(group)
        ],
    }


def _kind(kind: KindChange) -> Report:
    briefs = short_names(kind)
    return {
        "kind": kind.new.letter,
        "title": said.kind_title(kind),
        "sentence": said.kind_sentence(kind),
        "layer_ids": list(kind.new.layers),
        "apart": kind.is_apart,
        "base_wall_us": us(kind.wall.base_ns),
        "wall_us": us(kind.wall.new_ns),
        "base_idle_us": us(kind.idle.base_ns),
        "idle_us": us(kind.idle.new_ns),
        "step_ms": kind.in_a_step(kind.wall).gain_ns / 1e6,
        "noise_us": us(kind.noise_ns),
        "significant": kind.is_significant,
        "parts": {part: {"base_us": us(times.base_ns), "us": us(times.new_ns)} for part, times in kind.parts().items()},
        "kernels": [
            row for number, change in enumerate(kind.changes) for row in _kernels(number, change, kind, briefs)
        ],
        "changes": [
            {
                "text": row.text,
                "part": row.part,
                "base_us": us(row.times.base_ns),
                "us": us(row.times.new_ns),
                "step_ms": kind.in_a_step(row.times).gain_ns / 1e6,
            }
            for row in layer_rows(kind)
        ],
        "base_layer": kind_keys(kind.base),
        "layer": kind_keys(kind.new),
    }


def _kernels(number: int, change: Change, kind: KindChange, briefs: dict[str, str]) -> Iterator[Report]:
    """A fusion is its pair, and then each further kernel as removed or added, all with one `fusion` number."""
    base, new = change.match
    places: list[tuple[int | None, int | None]] = [(base[0] if base else None, new[0] if new else None)]
    places += [*((at, None) for at in base[1:]), *((None, at) for at in new[1:])]
    for left, right in sorted(places, key=lambda pair: pair[len(new) > 1] or 0):
        before = None if left is None else kind.base.typical.positions[left]
        after = None if right is None else kind.new.typical.positions[right]
        yield {
            "name": after and after.name,
            "base_name": before and before.name,
            "short_name": after and briefs[after.name],
            "base_short_name": before and briefs[before.name],
            "position": right,
            "base_position": left,
            "part": change.part,
            "role": next(position.role for position in (after, before) if position),
            "base_us": us(before.own_ns) if before else 0,
            "us": us(after.own_ns) if after else 0,
            "status": change.status if before and after else "added" if after else "removed",
            "fusion": number if len(places) > 1 else None,
        }
