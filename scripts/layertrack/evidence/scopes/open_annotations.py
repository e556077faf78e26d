"""Close the numbered annotations whose end the profiler lost."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cache
from itertools import pairwise

from layertrack.evidence.host import HostThread, launches_between
from layertrack.evidence.unclosed import ROUNDING_NS, ClosedFrames
from layertrack.trace.index import Scope


def closed_annotations(scopes: list[Scope], host: HostThread) -> ClosedFrames:
    """An annotation that was never closed holds the next of its series, or the rest of the capture."""
    ends_ns: dict[Scope, int] = {}
    by_series = defaultdict(list)
    for scope in scopes:
        by_series[_series(scope.name)].append(scope)
    for series in by_series.values():
        for earlier, later in pairwise(series):
            # Hooks and a wrapper may each annotate the same layer, one inside the other.
            if earlier.name != later.name and later.start_ns < earlier.end_ns - ROUNDING_NS:
                ends_ns[earlier] = later.start_ns
        if _runs_on_to_the_end(series, host):
            ends_ns[series[-1]] = series[-1].end_ns
    closed = {scope: Scope(scope.start_ns, end_ns, scope.name) for scope, end_ns in ends_ns.items()}
    return ClosedFrames([closed.get(scope, scope) for scope in scopes], set(closed.values()))


@cache
def _series(name: str) -> str:
    return re.sub(r"\d+", "#", name, count=1)


def _runs_on_to_the_end(series: list[Scope], host: HostThread) -> bool:
    """Whether the last launches more than any before it, and nothing is launched after it."""
    if any(call.work for call in launches_between(host.thread, series[-1].end_ns, host.windows[-1].end_ns)):
        return False
    calls = (launches_between(host.thread, scope.start_ns, scope.end_ns) for scope in series)
    *earlier, last = (sum(len(call.work) for call in own) for own in calls)
    return last > max(earlier, default=last)
