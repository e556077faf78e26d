"""Lay out each GPU's rows, and turn the layout into edits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from layertrack.evidence.model import EXACT_METHODS, Pass
from layertrack.trace.edits import Edits, members_of
from layertrack.trace.index import Gpu, GpuEvent, Row, RowId, TraceIndex
from layertrack.trace.indexer import GUIDE_CATEGORY, PART_CATEGORY, STAGE_CATEGORY
from layertrack.view.guides import ROW_PREFIX, GuideRow, PartRow, StageRow
from layertrack.view.lanes import nesting_rows

Lanes = Mapping[RowId, list[list[GpuEvent]]]
NamedRow = tuple[str, list[GpuEvent]]
AddedRow = GuideRow | PartRow | StageRow
_LARGEST_TID = 2**31 - 1


class View(NamedTuple):
    edits: Edits
    guide_tids: dict[GuideRow, int]


def lane_name(position: int) -> str:
    return f"GPU lane {position + 1} (synthetic)"


def view_of(
    index: TraceIndex,
    rows: list[GuideRow],
    lanes: Lanes,
    parts: Mapping[GuideRow, PartRow] | None = None,
    *,
    stages: Sequence[StageRow] = (),
    stripe: bool = False,
) -> View:
    view = View(Edits(), {})
    taken: defaultdict[RowId, set[int]] = defaultdict(set)
    for pid, tid in (*index.rows, *index.row_names):
        if isinstance(tid, int) or (isinstance(tid, str) and tid.isdecimal() and len(tid) < 12):
            taken[pid].add(int(tid))
    for gpu in index.gpus:
        own: list[AddedRow] = [row for row in stages if row.pid == gpu.pid and row.slices]
        own += [one for row in rows if row.pid == gpu.pid for one in (row, (parts or {}).get(row)) if one]
        if (own or gpu.pid in lanes) and gpu.pid not in index.process_names and isinstance(gpu.pid, int):
            view.edits.name_process(gpu.pid, "GPU")  # Perfetto adds the pid
        if gpu.pid in lanes:
            _compact(view, index, gpu, own, lanes[gpu.pid], taken[gpu.pid], stripe)
        elif own:
            _above(view, index, {(gpu.pid, event.stream) for event in gpu.work}, own, taken[gpu.pid], stripe)
    for thread in dict.fromkeys(row.host_thread for row in rows):
        if thread:
            _above(view, index, {thread}, [row for row in rows if row.host_thread == thread], taken[thread[0]], stripe)
    return view


def _above(view: View, index: TraceIndex, below: set[Row], rows: list[AddedRow], taken: set[int], stripe: bool) -> None:
    """Older Perfetto sorts rows by tid, so guides take the free tids just under the top row's where there are any."""
    pid = rows[0].pid
    top = min((tid for _, tid in below if isinstance(tid, int) and 0 <= tid <= _LARGEST_TID), default=0)
    tids = sorted(islice((tid for tid in range(top - 1, 0, -1) if tid not in taken and tid != pid), len(rows)))
    if len(tids) < len(rows):
        tids = _fresh_tids(pid, taken, len(rows))
    taken.update(tids)
    first_sort_index = min(index.sort_indexes.get(row, 0) for row in below) - len(rows)
    for at, (row, tid) in enumerate(zip(rows, tids, strict=True)):
        _add_row(view, row, tid, first_sort_index + at, stripe)


def _compact(
    view: View,
    index: TraceIndex,
    gpu: Gpu,
    guide_rows: list[AddedRow],
    lanes: list[list[GpuEvent]],
    taken: set[int],
    stripe: bool,
) -> None:
    moved_rows = [
        *_earlier_guide_rows(index, gpu),
        *((lane_name(position), lane) for position, lane in enumerate(lanes)),
        *_side_rows("GPU annotations", [event for event in gpu.others if event.category == "annotation"]),
        *_side_rows("GPU sync events", [event for event in gpu.others if event.category == "sync"]),
        *_side_rows("GPU events, bad times", gpu.implausible),
    ]
    tids = _fresh_tids(gpu.pid, taken, len(guide_rows) + len(moved_rows))
    # Python frames can bear the GPU's pid, and their deep row would push the lanes out of sight.
    shift = -tids[-1] - 1 if any(pid == gpu.pid for pid, _ in index.frame_rows) else 0
    for row, tid in zip(guide_rows, tids, strict=False):
        _add_row(view, row, tid, tid + shift, stripe)
    passes = [found for row in guide_rows if isinstance(row, GuideRow) for found in row.passes]
    edits, exact = view.edits, [found for found in passes if found.method in EXACT_METHODS]
    sure = [layer for found in exact for layer in found.layers if not layer.doubt]
    layer_of = {event: layer.layer_id for layer in sure for event in layer.work}
    tid_of, flow_owners = {}, {owner for flows in gpu.flows_by_row for owner in flows.owners if owner}
    for (name, events), tid in zip(moved_rows, tids[len(guide_rows) :], strict=True):
        edits.add_row(gpu.pid, tid, name, tid + shift)
        edits.move(events, tid, layer_of)
        if flow_owners:
            tid_of.update(dict.fromkeys(flow_owners.intersection(events), tid))
    for flows in gpu.flows_by_row:
        edits.move_flows(flows, tid_of)


def _earlier_guide_rows(index: TraceIndex, gpu: Gpu) -> list[NamedRow]:
    """They move too, to stay directly above the lanes."""
    rows: defaultdict[RowId, list[GpuEvent]] = defaultdict(list)
    for event in gpu.others:
        if event.category == "guide":
            rows[event.stream].append(event)
    order = sorted(rows, key=lambda tid: index.sort_indexes.get((gpu.pid, tid), 0))
    return [(index.row_names.get((gpu.pid, tid), ROW_PREFIX), rows[tid]) for tid in order]


def _side_rows(name: str, events: list[GpuEvent]) -> list[NamedRow]:
    return [(name, row) for row in nesting_rows(events)]


def _fresh_tids(pid: RowId, taken: set[int], count: int) -> list[int]:
    """Consecutive, and from a round number, since Perfetto shows the tid after each row's name."""
    used = {tid for tid in taken if tid < 10**6} | ({pid} if isinstance(pid, int) and pid < 10**6 else set())
    first = (max(used, default=0) // 100 + 1) * 100
    while not taken.isdisjoint(range(first, first + count)):
        first += 100
    return list(range(first, first + count))


def _add_row(view: View, row: AddedRow, tid: int, sort_index: int, stripe: bool) -> None:
    view.edits.add_row(row.pid, tid, row.name, sort_index)
    if isinstance(row, GuideRow):
        view.guide_tids[row] = tid
        _add_guides(view.edits, row, tid, stripe)
        return
    if isinstance(row, StageRow):
        for run in row.slices:
            members = members_of(cat=STAGE_CATEGORY, name=run.stage, pid=row.pid, tid=tid, args={})
            view.edits.add_slice(run.start_ns, run.end_ns, members)
        return
    for one in row.slices:
        args = {"layer_id": one.guide.layer.layer_id, "pass_index": one.guide.source.index, "source": one.source}
        members = members_of(cat=PART_CATEGORY, name=one.part, pid=row.pid, tid=tid, args=args)
        view.edits.add_slice(one.start_ns, one.end_ns, members)


def _add_guides(edits: Edits, row: GuideRow, tid: int, stripe: bool) -> None:
    place, members = members_of(pid=row.pid, tid=tid), cache(_pass_members)

    @cache
    def opening(layer_id: int) -> str:
        # Perfetto colours a slice by its name without digits, so a trailing space gives a second colour.
        name = f"L{layer_id}{' ' * (stripe and layer_id % 2)}"
        return f'"cat":"{GUIDE_CATEGORY}","name":"{name}",{place},"args":{{"layer_id":{layer_id}'

    for guide in row.guides:
        layer = guide.layer
        edits.add_slice(guide.start_ns, guide.end_ns, opening(layer.layer_id), members(guide.source, layer.doubt))


def _pass_members(found: Pass, doubt: str | None) -> str:
    """The rest of a guide's args, and the brace that closes them."""
    args: dict[str, object] = {
        "pass_index": found.index,
        "stack": found.stack,
        "phase": found.phase,
        "method": found.method,
        "direction": found.direction,
    }
    if doubt:
        args["doubt"] = doubt
    if found.host_thread:
        args["time_base"] = "host"
    if found.method == "anchor":
        args["verification"] = found.verification
    return members_of(**args) + "}"
