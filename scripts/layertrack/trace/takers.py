"""Index kernels, launches and flows straight from the match of a shape's pattern.

Each taker makes the same record as the indexer does from the parsed event.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from sys import intern

from layertrack.trace.index import Flows, GpuEvent, Launch, Row, RowId, Thread, TraceIndex
from layertrack.trace.places import usual_place
from layertrack.trace.shapes import AS_IN_SAMPLE, PLAIN_TEXT, Event, Member, Plan
from layertrack.trace.times import PLAIN_TIME, plain_time_ns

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
# A graph's kernels share one id, a flow has the time of the slice before it, and durations recur.
_shared_id = lru_cache(1024)(int)
_time_ns = lru_cache(8)(plain_time_ns)
_duration_ns = lru_cache(8192)(plain_time_ns)


def passing_over(name_form: str) -> Plan:
    """`name_form` is a regex around the name, which stands at {}."""
    return Plan({**_ONE_ROW, "name": f'"{name_form.format(PLAIN_TEXT)}"'})


def gpu_slices(index: TraceIndex, pid: RowId, category: str, slices: list[GpuEvent]) -> Plan:
    row_of = _row_reader(index, pid)

    def take(match: re.Match[str], base: int) -> None:
        name, tid, ts, dur, correlation = match.group("name", "tid", "ts", "dur", "id")
        start_ns, start_error_ns = _time_ns(ts)
        length_ns, length_error_ns = _duration_ns(dur)
        at = match.start()
        tid_at = match.start("tid") - at
        slices.append(
            GpuEvent(
                start_ns,
                start_ns + length_ns,
                intern(name),
                pid,
                row_of(tid)[1],
                category,
                _shared_id(correlation),
                base + at,
                usual_place(match.end("end") - at, tid_at, tid_at + len(tid), match.end("args") - at),
                start_error_ns,
                start_error_ns + length_error_ns,
            )
        )

    return Plan({**_ANY_ROW, **_SLICE}, take)


def launches(sample: Event, thread: Thread) -> Plan:
    names_kernel = "kernel" in sample["args"]

    def take(match: re.Match[str], base: int) -> None:
        name, ts, dur, correlation = match.group("name", "ts", "dur", "id")
        start_ns = _time_ns(ts)[0]
        end_ns = start_ns + _duration_ns(dur)[0]
        kernel = intern(match["kernel"]) if names_kernel else None
        offset = base + match.start()
        thread.launches.append(
            Launch(start_ns, end_ns, thread.row, intern(name), _shared_id(correlation), kernel, offset, [])
        )

    kernel: dict[Member, str] = {("args", "kernel"): f'"(?P<kernel>{PLAIN_TEXT})"'} if names_kernel else {}
    return Plan({**_ONE_ROW, **_SLICE, **kernel}, take)


def flows(index: TraceIndex, sample: Event, by_row: Mapping[Row, Flows]) -> Plan:
    row_of, binds_to_next = _row_reader(index, sample["pid"]), binds_to_next_slice(sample)

    def take(match: re.Match[str], base: int) -> None:
        tid, ts, flow_id = match.group("tid", "ts", "id")
        if (row := row_of(tid)) not in index.threads:
            at = match.start()
            tid_at = match.start("tid") - at
            place = usual_place(match.end("end") - at, tid_at, tid_at + len(tid))
            by_row[row].add(_time_ns(ts)[0], _shared_id(flow_id), binds_to_next, base + at, place)

    binding: dict[Member, str] = {"bp": AS_IN_SAMPLE} if "bp" in sample else {}
    return Plan({**_ANY_ROW, **binding, "ts": _SLICE["ts"], "id": f"(?P<id>{_WHOLE})"}, take)


def binds_to_next_slice(flow: Event) -> bool:
    return bool(flow["ph"] == "f" and flow.get("bp") != "e")


def _row_reader(index: TraceIndex, pid: RowId) -> Callable[[str], Row]:
    @cache
    def row_of(tid_json: str) -> Row:
        row = pid, json.loads(tid_json)
        index.rows.add(row)
        return row

    return row_of
