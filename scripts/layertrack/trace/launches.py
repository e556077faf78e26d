"""Join each piece of GPU work to the call that launched it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from layertrack.trace.calls import REPLAY, call_kind
from layertrack.trace.index import Gpu, GpuEvent, Launch, RowId, TraceIndex, start_of
from layertrack.trace.stream_order import mend_by_stream_order
from layertrack.trace.thread_ids import pair_threads

# [TP00-DP01] 0, in SGLang's merged files
_RANK_PREFIX = re.compile(r"\[[^\]]*\]")
_CLOCK_SLACK_NS = 2_000_000  # a GPU's clock can make work seem to start this long before its launch


@dataclass(eq=False)
class _Process:
    pid: RowId
    start_ns: int
    end_ns: int
    by_id: dict[object, Launch] = field(default_factory=dict)
    reused_ids: dict[object, list[Launch]] = field(default_factory=dict)  # by captures that were appended


def join_launches(index: TraceIndex) -> None:
    processes = _processes(index)
    hosts: dict[Gpu, set[RowId]] = {}
    for gpu in index.gpus:
        own = [process for process in processes if rank_prefix(process.pid) == rank_prefix(gpu.pid)]
        for concurrent, work in _runs(own, gpu.work):
            for process in _hosts_of(gpu, work, concurrent, index)[::-1]:
                _join(work, process)
                gpu.host_pid = process.pid
                hosts.setdefault(gpu, set()).add(process.pid)
    mend_by_stream_order(index, hosts)
    pair_threads(index)


def _processes(index: TraceIndex) -> list[_Process]:
    calls: defaultdict[RowId, list[Launch]] = defaultdict(list)
    for thread in index.threads.values():
        # ROCm writes 0 where it has no id.
        calls[thread.row[0]] += [call for call in thread.launches if call.correlation or _is_replay_with_id_zero(call)]
    return sorted((_process(pid, own) for pid, own in calls.items() if own), key=start_of)


def _is_replay_with_id_zero(call: Launch) -> bool:
    return call.correlation == 0 and call_kind(call.name) == REPLAY


def _process(pid: RowId, calls: list[Launch]) -> _Process:
    process = _Process(pid, min(map(start_of, calls)), max(map(attrgetter("end_ns"), calls)))
    process.by_id = {call.correlation: call for call in calls}
    if len(process.by_id) < len(calls):
        users = defaultdict(list)
        for call in sorted(calls, key=start_of):
            users[call.correlation].append(call)
        process.reused_ids = {key: own for key, own in users.items() if len(own) > 1}
    return process


def _runs(processes: list[_Process], work: list[GpuEvent]) -> Iterator[tuple[list[_Process], list[GpuEvent]]]:
    """Runs that follow one another in a file use the same ids, so each takes the work that is nearest in time."""
    runs: list[list[_Process]] = []
    cuts = [0]
    busy_until_ns = 0
    for process in processes:
        if runs and process.start_ns > busy_until_ns:
            # Work lags behind its launch, and hardly ever leads it.
            border_ns = max(process.start_ns - _CLOCK_SLACK_NS, (busy_until_ns + process.start_ns) // 2)
            cuts.append(bisect_left(work, border_ns, key=start_of))
        if len(runs) < len(cuts):
            runs.append([])
        runs[-1].append(process)
        busy_until_ns = max(busy_until_ns, process.end_ns)
    if len(runs) > 1 and _have_distinct_ids(processes):
        yield processes, work
    else:
        for run, (first, end) in zip(runs, pairwise([*cuts, len(work)]), strict=False):
            yield run, work[first:end]


def _have_distinct_ids(processes: list[_Process]) -> bool:
    return sum(len(process.by_id) for process in processes) == len(set().union(*(p.by_id for p in processes)))


def _hosts_of(gpu: Gpu, work: list[GpuEvent], processes: list[_Process], index: TraceIndex) -> list[_Process]:
    """Correlation ids collide between the ranks of a merged file, so a GPU needs its own host process."""
    wanted = {event.correlation for event in work}
    shared = {process: ids for process in processes if (ids := wanted & process.by_id.keys())}
    if len(shared) < 2 or sum(map(len, shared.values())) == len(set().union(*shared.values())):
        return sorted(shared, key=lambda process: -len(shared[process]))
    # Files merged by appending keep each rank's events together.
    first, last = min(event.offset for event in work), max(event.offset for event in work)
    beside = [process for process in shared if any(first < call.offset < last for call in process.by_id.values())]
    if len(beside) == 1:
        return beside
    # Otherwise the host is the one that made every call before its work began.
    most = max(map(len, shared.values()))
    possible = [process for process in shared if len(shared[process]) == most and _launched_in_time(work, process)]
    if len(possible) == 1:
        return possible
    index.notes.append(f"GPU {gpu.pid}: several processes use its correlation ids, so its launches were not used.")
    return []


def _launched_in_time(work: list[GpuEvent], process: _Process) -> bool:
    return all(event.start_ns >= call.start_ns for event in work if (call := process.by_id.get(event.correlation)))


def _join(work: list[GpuEvent], process: _Process) -> None:
    by_id, reused_ids = process.by_id, process.reused_ids
    for event in work:
        if call := by_id.get(event.correlation):
            if reused_ids and (users := reused_ids.get(event.correlation)):
                call = _nearest(users, event)
            event.launch = call
            call.work.append(event)


def _nearest(calls: list[Launch], event: GpuEvent) -> Launch:
    at = bisect_right(calls, event.start_ns, key=start_of)
    if at in (0, len(calls)):
        return calls[max(at - 1, 0)]
    lag_ns, lead_ns = event.start_ns - calls[at - 1].start_ns, calls[at].start_ns - event.start_ns
    return calls[at if lead_ns < min(lag_ns, _CLOCK_SLACK_NS) else at - 1]


def rank_prefix(pid: RowId) -> str:
    match = _RANK_PREFIX.match(str(pid))
    return match[0] if match else ""
