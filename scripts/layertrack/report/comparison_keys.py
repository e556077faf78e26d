"""A comparison in the report and in --json."""

from __future__ import annotations

from collections.abc import Iterator

from layertrack.analysis.causes import Cause, Times
from layertrack.analysis.comparison import Comparison, Pair
from layertrack.analysis.layer_changes import Change, KindChange, StackChange
from layertrack.report import comparison_sentences as said
from layertrack.report import comparison_tables as tables
from layertrack.report.blocks import Names, Report
from layertrack.report.figure_keys import kind_keys
from layertrack.report.words import capitalised, us

_MOST_KINDS = 128  # of a stack, the largest difference first: each entry holds two whole layers


def comparison_keys(comparison: Comparison, pairs: list[Pair], words: Report) -> Report:
    """`pairs` are those to list, the leading one first. `words` are the keys that hold what is said."""
    budgets = list(map(_budget, pairs))
    lead = budgets[0] if budgets else {"base_us": None, "us": None, "change_percent": None, "causes": []}
    return {
        "compared": {
            "base_file": comparison.base.name,
            "base_sha256": comparison.base.trace.file_sha256,
            "verdict": comparison.verdict,
            "deciding": pairs.index(comparison.deciding) if comparison.deciding else None,
            **{key: lead[key] for key in ("base_us", "us", "change_percent", "causes")},
            **words,
            "groups": len(comparison.pairs),
            "budgets": budgets,
        },
        "comparison": [
            {"budget": number, **_identity(pair, stack), **_kind(kind, stack, pair)}
            for number, pair in enumerate(pairs)
            for stack in pair.stacks
            for kind in stack.kinds[:_MOST_KINDS]
        ],
    }


def _times(times: Times) -> Report:
    return {"base_us": us(times.base_ns), "us": us(times.new_ns)}


def _budget(pair: Pair) -> Report:
    causes, rest = tables.largest_causes(pair)
    sides: Report = {}
    for prefix, cohort, lengths_ns in zip(("base_", ""), (pair.base, pair.new), pair.lengths_ns, strict=True):
        own = {
            "work": said.work_title(cohort),
            "phase": cohort.phase,
            "batch_size": cohort.load.batch,
            "tokens": cohort.load.tokens,
            "context": cohort.context,
            "gemm_rows": cohort.load.rows,
            "steps": len(lengths_ns),
            "min_us": us(lengths_ns[0]),
            "max_us": us(lengths_ns[-1]),
        }
        sides |= {prefix + key: value for key, value in own.items()}
    return {
        "title": capitalised(said.pair_title(pair)),
        "pid": pair.new.ledger.pid,
        "verdict": pair.verdict,
        "differs": [difference.what for difference in pair.differences],
        **sides,
        **_times(pair.total),
        "change_percent": round(100 * pair.share, 2),
        "noise_us": us(pair.noise_ns),
        "is_step": pair.extent.stages is None,
        "significant": pair.is_significant,
        "rows": [{"what": row.text, **_times(row.times)} for row in tables.stage_rows(pair)],
        "operators": [{"what": row.text, **_times(row.times)} for row in tables.operator_rows(pair)],
        "causes": [
            *map(_cause, causes),
            {"stage": None, "name": tables.REST, "layer_ids": None, "change_us": us(rest.gain_ns), **_times(rest)},
        ],
        "added_us": us(pair.account.added_ns),
        "removed_us": us(pair.account.removed_ns),
    }


def _cause(cause: Cause) -> Report:
    return {
        "stage": cause.stage,
        "name": cause.name,
        "layer_ids": cause.layer_ids,
        "change_us": us(cause.times.gain_ns),
        **_times(cause.times),
        "operator": cause.operator,
        "status": cause.status,
        "base_names": cause.base_names,
        "names": cause.names,
        "base_launches": cause.launches[0],
        "launches": cause.launches[1],
    }


def _identity(pair: Pair, stack: StackChange) -> Report:
    first = stack.group.first
    return {
        "pid": first.pid,
        "stack": first.stack,
        "direction": first.direction,
        "phase": first.phase,
        "batch_size": pair.new.load.batch,
        "base_batch_size": pair.base.load.batch,
        "passes": sorted(found.index for found in stack.passes),
        "base_passes": sorted(found.index for found in stack.base_passes),
    }


def _kind(kind: KindChange, stack: StackChange, pair: Pair) -> Report:
    names = tables.kernel_names(kind)
    return {
        "kind": kind.new.letter,
        "title": said.kind_title(kind, stack, pair),
        "sentence": said.kind_sentence(kind),
        "layer_ids": list(kind.new.layers),
        "apart": kind.is_apart,
        "base_wall_us": us(kind.wall.base_ns),
        "wall_us": us(kind.wall.new_ns),
        "base_idle_us": us(kind.idle.base_ns),
        "idle_us": us(kind.idle.new_ns),
        "step_ms": kind.in_all_layers_ns(kind.wall) / 1e6,
        "noise_us": us(kind.noise_ns),
        "significant": kind.is_significant,
        "parts": {part: _times(times) for part, times in kind.parts().items()},
        "operators": {operator: _times(times) for operator, times in kind.operators().items()},
        "kernels": [row for number, change in enumerate(kind.changes) for row in _kernels(number, change, kind, names)],
        "changes": [
            {
                "text": row.text,
                "part": row.part,
                "number": row.number,
                **_times(row.times),
                "step_ms": kind.in_all_layers_ns(row.times) / 1e6,
            }
            for row in tables.layer_rows(kind, names)
        ],
        "base_layer": kind_keys(kind.base),
        "layer": kind_keys(kind.new),
    }


def _kernels(number: int, change: Change, kind: KindChange, names: Names) -> Iterator[Report]:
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
            "short_name": after and names[after.name],
            "base_short_name": before and names[before.name],
            "position": right,
            "base_position": left,
            "part": change.part,
            "role": next(position.role for position in (after, before) if position),
            "operator": next(position.operator for position in (after, before) if position),
            "base_us": us(before.own_ns) if before else 0,
            "us": us(after.own_ns) if after else 0,
            "status": change.status if before and after else "added" if after else "removed",
            "fusion": number if len(places) > 1 else None,
        }
