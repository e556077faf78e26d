"""Sort indexed slices into GPUs, and join each piece of GPU work to the call that launched it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter

from layertrack.trace.flows import bind_flows
from layertrack.trace.index import Flow, Gpu, GpuEvent, Launch, Row, RowId, TraceIndex

HOUR_NS = 3600 * 10**9
_MANY = 32
# [TP00-DP01] 0, in SGLang's merged files
_RANK_PREFIX = re.compile(r"\[[^\]]*\]")
Launches = dict[object, Launch]


def assemble_gpus(
    slices: Mapping[RowId, list[GpuEvent]],
    flows: Mapping[Row, list[Flow]],
    devices: Mapping[RowId, RowId],
    index: TraceIndex,
) -> list[Gpu]:
    gpus = {}
    for pid, events in slices.items():
        events.sort(key=attrgetter("start_ns"))
        work = [event for event in events if event.category in ("kernel", "copy")]
        others = [event for event in events if event.category not in ("kernel", "copy")]
        if any(event.category == "guide" for event in others):
            index.categories.add("guide")
        if work:
            device = devices.get(pid, pid)
            gpus[pid] = Gpu(pid, device, _device_name(index, device), *_split_off_implausible(work), others)
            rows = defaultdict(list)
            for event in events:
                rows[pid, event.stream].append(event)
            for row in rows.keys() & flows.keys():
                gpus[pid].flows += bind_flows(rows[row], flows[row])
    return sorted(gpus.values(), key=lambda gpu: (isinstance(gpu.pid, str), gpu.pid))


def _device_name(index: TraceIndex, device: RowId) -> str:
    listed = index.layout.metadata.get("deviceProperties")
    for properties in listed if isinstance(listed, list) else []:
        if isinstance(properties, dict) and properties.get("id") == device:
            return str(properties.get("name", ""))
    return ""


def _split_off_implausible(work: list[GpuEvent]) -> tuple[list[GpuEvent], list[GpuEvent]]:
    timed = [event for event in work if event.start_ns > 0] or work
    middle_ns = timed[len(timed) // 2].start_ns
    busy_ns = timed[-1].start_ns - timed[0].start_ns
    # A trace whose clock really starts at zero has its other work close by.
    zero_is_real = timed[0].start_ns <= max(busy_ns, 10**6)
    starts_ns = defaultdict(list)
    for event in work:
        starts_ns[event.stream].append(event.start_ns)

    def plausible(event: GpuEvent) -> bool:
        length_ns = event.end_ns - event.start_ns
        if event.start_ns <= 0 and not (zero_is_real and length_ns):
            return False
        if not 0 <= length_ns < HOUR_NS or abs(event.start_ns - middle_ns) > 24 * HOUR_NS:
            return False
        if length_ns < min(10**8, busy_ns):
            return True
        # A stream runs in order, so a long kernel cannot outlast dozens that follow it there.
        starts = starts_ns[event.stream]
        outlasted = bisect_left(starts, event.end_ns) - bisect_right(starts, event.start_ns)
        return len(work) < _MANY or (outlasted < _MANY and length_ns < max(10 * busy_ns, 10**10))

    verdicts = list(map(plausible, work))
    if all(verdicts):
        return work, []
    pairs = list(zip(work, verdicts, strict=True))
    return [event for event, sound in pairs if sound], [event for event, sound in pairs if not sound]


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
