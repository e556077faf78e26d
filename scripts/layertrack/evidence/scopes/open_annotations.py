"""Close the numbered annotations whose end the profiler lost."""

from __future__ import annotations

import re
from functools import cache

from layertrack.evidence.host import HostThread, launches_between
from layertrack.evidence.unclosed import ROUNDING_NS, ClosedFrames
from layertrack.trace.index import Scope


def closed_annotations(scopes: list[Scope], host: HostThread) -> ClosedFrames:
    """An annotation that was never closed holds the next of its series, or the rest of the capture."""
    ends_ns: dict[Scope, int] = {}
    latest: dict[str, Scope] = {}
    for scope in scopes:
        series = _series(scope.name)
        # Hooks and a wrapper may each annotate the same layer, one inside the other.
        if (
            (earlier := latest.get(series))
            and earlier.name != scope.name
            and scope.start_ns < earlier.end_ns - ROUNDING_NS
        ):
            ends_ns[earlier] = scope.start_ns
        latest[series] = scope
    for scope in latest.values():
        if _runs_on_to_the_end(scope, scopes, host):
            ends_ns[scope] = scope.end_ns
    closed = {scope: Scope(scope.start_ns, end_ns, scope.name) for scope, end_ns in ends_ns.items()}
    return ClosedFrames([closed.get(scope, scope) for scope in scopes], set(closed.values()))


@cache
def _series(name: str) -> str:
    return re.sub(r"\d+", "#", name, count=1)


def _runs_on_to_the_end(last: Scope, scopes: list[Scope], host: HostThread) -> bool:
    """Whether the last of a series launches more than any before it, and nothing is launched after it."""
    if any(call.work for call in launches_between(host.thread, last.end_ns, host.windows[-1].end_ns)):
        return False
    own = [scope for scope in scopes if _series(scope.name) == _series(last.name)]
    *earlier, count = (sum(len(call.work) for call in launches_between(host.thread, s.start_ns, s.end_ns)) for s in own)
    return count > max(earlier, default=count)
