"""Compare the ranks of a merged file, or of a folder."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from layertrack.report.blocks import Topic
from layertrack.report.result import Result
from layertrack.trace.index import TraceIndex

if TYPE_CHECKING:
    from layertrack.analysis.arrivals import Rank
    from layertrack.analysis.idle import Cause, Idle
    from layertrack.analysis.ranks import RankComparison
    from layertrack.analysis.waits import Straggler

_LISTS = ("stragglers", "collective_waits", "slowest_ranks", "ranks_not_compared", "captures")
_UNCOMPARED = {"ranks_verdict": "unknown", **{key: [] for key in _LISTS}}
_MOST_EXPLAINED = 3  # stragglers; each may take a second reading of two traces


def rank_topic(result: Result, options: argparse.Namespace, *, in_folder: bool) -> tuple[Topic, list[Rank]]:
    """In a folder the keys are filled in when all its traces have been read."""
    if len(result.gpus) < 2 and not in_folder:  # spare the usual job these imports
        return Topic("", keys=_UNCOMPARED), []
    from layertrack.analysis.arrivals import ranks_of

    ranks = ranks_of(result.trace, result.figures, options.communication_regex)
    if in_folder:
        return Topic("", keys={**_UNCOMPARED, "capture": None}), ranks
    from layertrack.analysis.ranks import compare_ranks
    from layertrack.report.ranks import RankWords

    compared = compare_ranks(ranks)
    is_start_told = any(ledger.start_waits_ns for ledger in result.figures.ledgers.values())
    return RankWords(compared, host_causes(compared, lambda _: result.trace)).topic(of_start=not is_start_told), ranks


def host_causes(compared: RankComparison, index_of: Callable[[str], TraceIndex]) -> dict[Straggler, Cause]:
    """For the worst of those that are late through idle time. `index_of` takes a file's name."""
    from layertrack.analysis.idle import IdleCauses
    from layertrack.analysis.lateness import host_cause
    from layertrack.analysis.ledger import Ledger
    from layertrack.evidence.steps import timeline_of

    idling = [straggler for _, straggler in compared.stragglers() if straggler.why.idle_spans][:_MOST_EXPLAINED]
    wanted: defaultdict[Rank, list[Straggler]] = defaultdict(list)
    for straggler in idling:
        for rank in straggler.why.idle_spans:
            wanted[rank].append(straggler)

    def idle_of(rank: Rank) -> dict[Straggler, Idle]:
        index = index_of(rank.origin.file)
        ledger = next(Ledger(gpu, [], timeline_of(index, gpu)) for gpu in index.gpus if gpu.pid == rank.pid)
        finder = IdleCauses(index, [ledger], reads_frames=True)
        return {straggler: finder.of(ledger, straggler.why.idle_spans[rank]) for straggler in wanted[rank]}

    idle = {rank: idle_of(rank) for rank in wanted}
    found = {}
    for straggler in idling:
        late, *peers = (idle[rank][straggler] for rank in straggler.why.idle_spans)
        if cause := host_cause(late, next(iter(peers), None)):
            found[straggler] = cause
    return found
