"""Index kernels, launches and flows straight from the match of a shape's pattern.

Each taker makes the same record as the indexer does from the parsed event.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from sys import intern

from layertrack.trace.index import Flows, GpuEvent, Launch, Row, RowId, Thread, TraceIndex, split_offset
from layertrack.trace.places import place_with_flow, usual_place
from layertrack.trace.shapes import AS_IN_SAMPLE, PLAIN_TEXT, Event, Member, Plan
from layertrack.trace.times import PLAIN_TIME, plain_time_ns

LAUNCH_FLOW = "ac2g"
_WHOLE = "[1-9][0-9]{0,19}|0"
_KEPT: dict[Member, str] = dict.fromkeys(("ph", "cat", "pid"), AS_IN_SAMPLE)
_ANY_ROW: dict[Member, str] = {**_KEPT, "tid": f'(?P<tid>{_WHOLE}|"{PLAIN_TEXT}")'}
_ONE_ROW: dict[Member, str] = {**_KEPT, "tid": AS_IN_SAMPLE}
_SLICE: dict[Member, str] = {
    "name": f'"(?P<name>{PLAIN_TEXT})"',
    "ts": f"(?P<ts>{PLAIN_TIME})",
    "dur": f"(?P<dur>{PLAIN_TIME})",
    ("args", "correlation"): f"(?P<id>{_WHOLE})",
}
_GRID: dict[Member, str] = {("args", "grid"): r"(?=(?P<grid>[^\]]*))"}
_KEPT_IN_FLOW = ("ph", "cat", "pid", "bp")
_OWN_FLOW: dict[Member, str] = {
    **dict.fromkeys(_KEPT_IN_FLOW, AS_IN_SAMPLE),
    "tid": "(?P<flow_tid>)(?P=tid)",
    "ts": "(?P=ts)",
    "id": "(?P=id)",
}
# A graph's kernels share one id, and so one object. Durations recur too.
_shared_id = lru_cache(1024)(int)
_duration_ns = lru_cache(8192)(plain_time_ns)


def passing_over(name_form: str) -> Plan:
    """`name_form` is a regex around the name, which stands at {}."""
    return Plan({**_ONE_ROW, "name": f'"{name_form.format(PLAIN_TEXT)}"'})


def gpu_slices(index: TraceIndex, sample: Event, after: Event, category: str, slices: list[GpuEvent]) -> Plan:
    """Kineto writes a kernel's flow right after it. The two are then one record, and move as one."""
    pid = sample["pid"]
    row_of = _row_reader(index, pid)
    with_flows = tuple(map(after.get, _KEPT_IN_FLOW)) == ("f", LAUNCH_FLOW, pid, "e") and "args" not in after
    grid = _GRID if type(sample["args"].get("grid")) is list else {}

    def take(match: re.Match[str], base: int) -> int:
        name, tid, ts, dur, correlation = match.group("name", "tid", "ts", "dur", "id")
        start_ns, start_error_ns = plain_time_ns(ts)
        length_ns, length_error_ns = _duration_ns(dur)
        start_of = match.start
        at = start_of()
        size, tid_at, first_arg = start_of("end") - at, start_of("tid") - at, start_of("args") - at
        if with_flows and (flow_at := start_of("second") - at) > 0:
            place = place_with_flow(size, tid_at, len(tid), first_arg, flow_at, start_of("flow_tid") - at)
        else:
            place = usual_place(size, tid_at, tid_at + len(tid), first_arg)
        page_offset, offset_in_page = split_offset(base + at)
        slices.append(
            GpuEvent(
                start_ns,
                start_ns + length_ns - 0,  # CPython leaves a sum room for a carry; this copy is 16 bytes smaller
                intern(name),
                pid,
                row_of(tid)[1],
                category,
                _shared_id(correlation),
                page_offset,
                offset_in_page,
                place,
                start_error_ns,
                start_error_ns + length_error_ns,
                grid_name(match["grid"]) if grid else "",
            )
        )
        return 2 if place.flow_at else 1

    return Plan({**_ANY_ROW, **_SLICE, **grid}, take, _OWN_FLOW if with_flows else None)


def launches(sample: Event, thread: Thread) -> Plan:
    names_kernel = "kernel" in sample["args"]

    def take(match: re.Match[str], base: int) -> int:
        name, ts, dur, correlation = match.group("name", "ts", "dur", "id")
        start_ns = plain_time_ns(ts)[0]
        end_ns = start_ns + _duration_ns(dur)[0]
        kernel = intern(match["kernel"]) if names_kernel else None
        offset = base + match.start()
        thread.launches.append(
            Launch(start_ns, end_ns, thread.row, intern(name), _shared_id(correlation), kernel, offset, [])
        )
        return 1

    kernel: dict[Member, str] = {("args", "kernel"): f'"(?P<kernel>{PLAIN_TEXT})"'} if names_kernel else {}
    return Plan({**_ONE_ROW, **_SLICE, **kernel}, take)


def flows(index: TraceIndex, sample: Event, by_row: Mapping[Row, Flows]) -> Plan:
    row_of, binds_to_next = _row_reader(index, sample["pid"]), binds_to_next_slice(sample)

    def take(match: re.Match[str], base: int) -> int:
        tid, ts, flow_id = match.group("tid", "ts", "id")
        if (row := row_of(tid)) not in index.threads:
            at = match.start()
            tid_at = match.start("tid") - at
            place = usual_place(match.end("end") - at, tid_at, tid_at + len(tid))
            by_row[row].add(plain_time_ns(ts)[0], _shared_id(flow_id), binds_to_next, base + at, place)
        return 1

    binding: dict[Member, str] = {"bp": AS_IN_SAMPLE} if "bp" in sample else {}
    return Plan({**_ANY_ROW, **binding, "ts": _SLICE["ts"], "id": f"(?P<id>{_WHOLE})"}, take)


@lru_cache(4096)
def grid_name(listed: str) -> str:
    return intern("x".join(re.findall(r"\d+", listed)))


def binds_to_next_slice(flow: Event) -> bool:
    return bool(flow["ph"] == "f" and flow.get("bp") != "e")


def _row_reader(index: TraceIndex, pid: RowId) -> Callable[[str], Row]:
    @cache
    def row_of(tid_json: str) -> Row:
        row = pid, json.loads(tid_json)
        index.rows.add(row)
        return row

    return row_of
