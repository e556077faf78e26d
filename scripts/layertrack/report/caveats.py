"""Why a run's figures are less than they seem. Every format shows all of these."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from layertrack.analysis.figures import Figures
from layertrack.evidence.model import Pass
from layertrack.report.blocks import Caveat, Report
from layertrack.report.result import Result
from layertrack.report.sentences import method_caveat
from layertrack.report.words import counted, more, ranges

_MOST_REASONS = 3
_VERIFICATIONS = {
    "unverified": "the layer numbers may be wrong, since the trace does not bear them out.",
    "asserted": "the layer numbers are the user's word; the trace neither confirms nor contradicts them.",
}


def caveats_of(result: Result) -> list[Caveat]:
    passes = [found for row in result.figures.rows for found in row.passes]
    by_method: defaultdict[tuple[str, bool], list[Pass]] = defaultdict(list)
    for found in passes:
        by_method[found.method, bool(found.host_thread)].append(found)
    damage = result.trace.layout.damage
    caveats = [
        partial_caveat(damage) if damage else None,
        *verification_caveats({found.verification for found in passes}),
        doubts_of(result.figures),
        *left_out_caveats(left_out_keys(result) if passes else []),  # a refusal gives the reasons itself
        *map(method_caveat, by_method.values()),
    ]
    return list(filter(None, caveats))


def partial_caveat(damage: str) -> Caveat:
    return Caveat("partial result", f"{damage}. Only the whole events before that were used.")


def verification_caveats(states: Collection[str]) -> list[Caveat]:
    return [Caveat(state, text) for state, text in _VERIFICATIONS.items() if state in states]


def doubts_of(figures: Figures) -> Caveat | None:
    doubted = [guide for row in figures.rows for guide in row.guides if guide.layer.doubt]
    if not doubted:
        return None
    reasons, total = Counter(guide.layer.doubt for guide in doubted), sum(len(row.guides) for row in figures.rows)
    why = f"{'Commonest reason' if len(reasons) > 1 else 'Reason'}: {reasons.most_common(1)[0][0]}."
    layers, passes = ranges(sorted({guide.layer.layer_id for guide in doubted})), {guide.source for guide in doubted}
    where = f"pass {doubted[0].source.index}" if len(passes) == 1 else counted(len(passes), "pass")
    return Caveat(
        "in doubt",
        f"{len(doubted):,} of {total:,} guides ({layers}), in {where}. "
        f"Their numbers are sure but their kernels are not, so they stay out of the layer times. {why}",
    )


def left_out_keys(result: Result) -> list[Report]:
    return [
        {
            "pid": entry.pid,
            "stack": entry.stack,
            "direction": entry.direction,
            "start_relative_ms": result.trace.relative_ms(entry.start_ns),
            "reason": entry.reason,
            "advice": entry.advice,
        }
        for entry in result.left_out
    ]


def left_out_caveats(entries: list[Report]) -> list[Caveat]:
    """One for each of the commonest reasons. `entries` are as the report holds them."""
    reasons, advised, texts = Counter(entry["reason"] for entry in entries), {"", None}, []
    for reason, count in reasons.most_common(_MOST_REASONS):
        first = next(entry for entry in entries if entry["reason"] == reason)
        when = "" if first["start_relative_ms"] is None else f", starting {first['start_relative_ms']:,.1f} ms in"
        advice = "" if first.get("advice") in advised else f" {first['advice']}"
        advised.add(first.get("advice"))
        texts.append(f"{counted(count, 'pass')}{when} ({reason}).{advice}")
    for rest in more(len(reasons) - _MOST_REASONS, "reasons"):
        texts[-1] += f" {rest}"
    return [Caveat("left out", text) for text in texts]
