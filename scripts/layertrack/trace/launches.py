"""Join each piece of GPU work to the call that launched it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from layertrack.trace.index import Gpu, Launch, RowId, TraceIndex

# [TP00-DP01] 0, in SGLang's merged files
_RANK_PREFIX = re.compile(r"\[[^\]]*\]")
Launches = dict[object, Launch]


def join_launches(index: TraceIndex) -> None:
    by_process: defaultdict[RowId, Launches] = defaultdict(dict)
    for thread in index.threads.values():
        for launch in thread.launches:
            if launch.correlation is not None:
                by_process[thread.row[0]][launch.correlation] = launch
    for gpu in index.gpus:
        hosts = _hosts_of(gpu, by_process, index)
        if not hosts:
            continue
        gpu.host_pid = hosts[0]
        launches = {key: launch for pid in hosts for key, launch in by_process[pid].items()}
        for event in gpu.work:
            if found := launches.get(event.correlation):
                event.launch = found
                found.work.append(event)


def _hosts_of(gpu: Gpu, by_process: Mapping[RowId, Launches], index: TraceIndex) -> list[RowId]:
    """Correlation ids collide between the ranks of a merged file, so a GPU needs its own host process."""
    wanted = {event.correlation for event in gpu.work}
    hosts = [pid for pid in by_process if rank_prefix(pid) == rank_prefix(gpu.pid)]
    shared = {pid: ids for pid in hosts if (ids := wanted & by_process[pid].keys())}
    if sum(map(len, shared.values())) == len(set().union(*shared.values())):
        return sorted(shared, key=lambda pid: -len(shared[pid]))
    # Files merged by appending keep each rank's events together.
    first, last = min(event.offset for event in gpu.work), max(event.offset for event in gpu.work)
    beside = [pid for pid in shared if any(first < call.offset < last for call in by_process[pid].values())]
    if len(beside) == 1:
        return beside
    # Otherwise the host is the one that made every call before its work began.
    lags = {pid: _shortest_lag_ns(gpu, by_process[pid]) for pid in shared}
    most = max(map(len, shared.values()))
    possible = [pid for pid in shared if lags[pid] >= 0 and len(shared[pid]) == most]
    if len(possible) == 1:
        return possible
    index.notes.append(f"GPU {gpu.pid}: several processes use its correlation ids, so its launches were not used.")
    return []


def _shortest_lag_ns(gpu: Gpu, launches: Launches) -> int:
    return min(event.start_ns - call.start_ns for event in gpu.work if (call := launches.get(event.correlation)))


def rank_prefix(pid: RowId) -> str:
    match = _RANK_PREFIX.match(str(pid))
    return match[0] if match else ""
