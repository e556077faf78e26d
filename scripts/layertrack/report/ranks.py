"""Compare ranks layer by layer. Time in collectives is set aside: it is mostly the wait for the slowest rank."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median

from layertrack.report.document import Report
from layertrack.report.summary import duration, ranges

_NOTABLE_RATIO = 1.05
_MOST_LINES = 6


def slowest_ranks(groups: Iterable[tuple[str, Report]]) -> list[Report]:
    """Takes each rank's name with each of its layer groups."""
    times_us: defaultdict[tuple[str, str, str, int], dict[str, float]] = defaultdict(dict)
    for rank, group in groups:
        for layer in group["layers"]:
            key = group["stack"], group["direction"], group["phase"], layer["layer_id"]
            times_us[key].setdefault(rank, layer["median_compute_us"])
    rows = []
    for (stack, direction, phase, layer_id), by_rank in times_us.items():
        slowest = max(by_rank, key=by_rank.__getitem__)
        if others_us := median([time_us for rank, time_us in by_rank.items() if rank != slowest] or [0]):
            rows.append(
                {
                    "stack": stack,
                    "direction": direction,
                    "phase": phase,
                    "layer_id": layer_id,
                    "slowest_rank": slowest,
                    "compute_us": by_rank[slowest],
                    "other_ranks_us": round(others_us, 3),
                    "ratio": round(by_rank[slowest] / others_us, 2),
                }
            )
    return rows


def rank_lines(rows: list[Report]) -> list[str]:
    if not rows:
        return []
    lines = ["Slowest rank in each layer, by kernel time outside collectives:"]
    main = [row for row in rows if all(row[key] == rows[0][key] for key in ("stack", "direction", "phase"))]
    for rank, _ in Counter(row["slowest_rank"] for row in main).most_common(_MOST_LINES):
        lines.append(f"  {rank}: {ranges([row['layer_id'] for row in main if row['slowest_rank'] == rank])}")
    notable = sorted((row for row in rows if row["ratio"] >= _NOTABLE_RATIO), key=lambda row: -row["ratio"])
    lines += [
        f"  L{row['layer_id']} of {row['stack']} ({row['direction']}): {row['slowest_rank']} takes "
        f"{duration(row['compute_us'])}, {row['ratio']:.2f}x the other ranks"
        for row in notable[:3]
    ]
    return lines if notable else [*lines, "  No rank is 5% or more behind the others in any layer."]
