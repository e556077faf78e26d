"""Read a trace once and keep what matters."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing, suppress
from operator import attrgetter
from pathlib import Path
from sys import intern

from layertrack.errors import DamagedTrace, LayerTrackError
from layertrack.trace import takers
from layertrack.trace.annotations import AnnotationReader
from layertrack.trace.assemble import assemble_gpus
from layertrack.trace.digest import stored_sha256
from layertrack.trace.index import (
    MODULE_PREFIX,
    STAGE_FUNCTIONS,
    AutogradOp,
    Flows,
    GpuEvent,
    Launch,
    Row,
    RowId,
    Scope,
    Thread,
    TraceIndex,
    split_offset,
)
from layertrack.trace.launches import join_launches
from layertrack.trace.places import PROVENANCE, place_of_size
from layertrack.trace.scanner import Layout, Scanner
from layertrack.trace.shapes import Event, Plan, ShapeReader
from layertrack.trace.source import ShareDone, WrongChecksum, hashed, is_gzipped, plain_chunks
from layertrack.trace.threads import read_ahead
from layertrack.trace.times import span_ns, to_ns

GUIDE_CATEGORY = "layer_guide"
PART_CATEGORY = "layer_part"
STAGE_CATEGORY = "step_stage"
PYTHON_FRAME = "python_function"
GPU_CATEGORIES = {
    **dict.fromkeys(("kernel", "Kernel"), "kernel"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), "copy"),
    "gpu_user_annotation": "annotation",
    "cuda_sync": "sync",
    **dict.fromkeys((GUIDE_CATEGORY, PART_CATEGORY, STAGE_CATEGORY), "guide"),
}
LAUNCH_CATEGORIES = (
    *("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver"),
    *("privateuse1_runtime", "privateuse1_driver", "mtia_runtime", "Runtime"),
)
ODD_EVENT = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
_BACKWARD_OP = "autograd::engine::evaluate_function"
# torch/autograd/profiler.py(405): _start_trace
_PROFILER_SWITCH = re.compile(r"profiler\.py\(\d+\): (_start|stop)_trace$")
_PROFILER_SUFFIX = "_trace"
# model.layers.3 or a step, recorded as a plain operator by _RecordFunctionFast and by older releases
_ANNOTATION_OP = re.compile(r"(?i)(?:layers?|blocks?|\bh)[._ ]\d|^ProfilerStep#|^Optimizer\.step#")
# By category, the names that no handler wants; as regexes around the name, which stands at {}.
_UNWANTED_NAMES = {
    PYTHON_FRAME: f"(?!{re.escape(MODULE_PREFIX)}){{}}"
    + "".join(f"(?<!{ending})" for ending in (_PROFILER_SUFFIX, *STAGE_FUNCTIONS)),
    "cpu_op": "(?=aten::){}",
    "cpu_instant_event": "{}",
}
_FLOW_PHASES = ("s", "t", "f")
_READ_BY_SHAPE = {*_UNWANTED_NAMES, *GPU_CATEGORIES, *LAUNCH_CATEGORIES, takers.LAUNCH_FLOW}
_NO_ARGS: Event = {}


def read_index(
    path: Path, *, salvage: bool = False, will_rewrite: bool = False, on_progress: ShareDone | None = None
) -> TraceIndex:
    file_digest, plain_digest = hashlib.sha256(), hashlib.sha256()
    index = TraceIndex(path, Layout())
    builder = _Builder(index)
    try:
        with closing(plain_chunks(path, file_digest=file_digest, on_progress=on_progress)) as stored:
            plain = _counted(hashed(stored, plain_digest), index)
            with read_ahead(index.spool.filled_from(plain) if will_rewrite and is_gzipped(path) else plain) as chunks:
                builder.read(chunks)
    except WrongChecksum as damage:
        raise LayerTrackError(f"{damage}, so any event may be wrong. Copy or capture the trace again.") from None
    except DamagedTrace as damage:
        if not index.layout.events_end:
            raise LayerTrackError(f"{damage}. No whole event comes before that: capture the trace again.") from None
        if not salvage:
            raise LayerTrackError(
                f"{damage}. Capture it again, or pass --salvage to use the whole events before the damage."
            ) from None
        index.layout.damage = str(damage)
    builder.finish()
    index.file_sha256 = stored_sha256(path) if index.layout.damage else file_digest.hexdigest()
    index.plain_sha256 = plain_digest.hexdigest()
    return index


def _counted(chunks: Iterable[bytes], index: TraceIndex) -> Iterator[bytes]:
    for chunk in chunks:
        index.plain_size += len(chunk)
        yield chunk


def row_of(event: Event) -> Row:
    pid, tid = event["pid"], event.get("tid", 0)
    return (pid, tid) if type(pid) is int and type(tid) is int else (_row_id(pid), _row_id(tid))


def _row_id(value: object) -> RowId:
    if isinstance(value, int | str):
        return value
    if isinstance(value, bytes):  # 7.0, after a round trip through a data frame
        return int(float(value))
    raise TypeError(value)


class _Builder:
    def __init__(self, index: TraceIndex) -> None:
        self.index = index
        self.slices: defaultdict[RowId, list[GpuEvent]] = defaultdict(list)
        self.flows: defaultdict[Row, Flows] = defaultdict(Flows)
        self.devices: dict[RowId, RowId] = {}
        self.link_ends: dict[tuple[RowId, object, str], tuple[Row, int]] = {}
        self.annotations = AnnotationReader()
        self.shapes = ShapeReader(_kind_of, self._plan_for)
        self.is_annotation: dict[str, bool] = {}
        self.earliest_host_ns: list[int] = []

    def read(self, chunks: Iterable[bytes]) -> None:
        handlers: dict[object, Callable[[Event, int, int], None]] = {
            PYTHON_FRAME: self._python_frame,
            "cpu_op": self._operator,
            "Operator": self._operator,
            "user_annotation": self._annotation,
            "fwdbwd": self._backward_link,
            "forward_backward": self._backward_link,
            "cpu_instant_event": self._nothing,
            **dict.fromkeys(GPU_CATEGORIES, self._slice),
            **dict.fromkeys(LAUNCH_CATEGORIES, self._launch),
        }
        handler_for, other, rows = handlers.get, self._other, self.index.rows
        scanner = Scanner(chunks, self.shapes)
        self.index.layout = scanner.layout
        for event, start, end in scanner.events():
            self.index.event_count += 1
            try:
                handler_for(event.get("cat"), other)(event, start, end)
                rows.add((event["pid"], event["tid"]))
            except ODD_EVENT:
                category = event.get("cat")
                if isinstance(category, str) and category in GPU_CATEGORIES and "tid" in event:
                    self.index.unreadable_events[category] += 1

    def _plan_for(self, sample: Event, after: Event) -> Plan | None:
        """None where such events need more than their taker does."""
        category, pid, args = sample["cat"], sample.get("pid"), sample.get("args")
        if category in _UNWANTED_NAMES:
            return takers.passing_over(_UNWANTED_NAMES[category])
        if not (isinstance(pid, int | str) and isinstance(sample.get("tid"), int | str)):
            return None
        if category == takers.LAUNCH_FLOW:
            is_flow = sample.get("ph") in _FLOW_PHASES and "args" not in sample
            return takers.flows(self.index, sample, self.flows) if is_flow else None
        if sample.get("ph") != "X" or type(args) is not dict:
            return None
        if category in LAUNCH_CATEGORIES:
            return takers.launches(sample, self._thread(sample))
        is_plain = self.annotations.plain_keys.issuperset(args) and PROVENANCE not in args
        if is_plain and pid in self.slices and (pid in self.devices or "device" not in args):
            return takers.gpu_slices(self.index, sample, after, GPU_CATEGORIES[category], self.slices[pid])
        return None

    def finish(self) -> None:
        index = self.index
        index.event_count += self.shapes.events_read
        for pid, tid in [row for row in index.rows if bytes in map(type, row)]:
            with suppress(*ODD_EVENT):
                index.rows.add((_row_id(pid), _row_id(tid)))
        for thread in index.threads.values():
            thread.launches.sort(key=attrgetter("start_ns"))
            if waits_ns := [launch.end_ns for launch in thread.launches if "Synchronize" in launch.name]:
                until, pid = index.synchronized_until_ns, thread.row[0]
                until[pid] = max(until.get(pid, 0), *waits_ns)
            thread.scopes.sort(key=lambda scope: (scope.start_ns, -scope.end_ns))
            thread.backward_ops.sort(key=lambda op: (op.start_ns, -op.end_ns))
        for (pid, flow_id, phase), forward in self.link_ends.items():
            if phase == "s" and (backward := self.link_ends.get((pid, flow_id, "f"))):
                index.backward_links.append((*forward, *backward))
        if PROVENANCE in self.annotations.plain_keys:
            index.categories.add(PROVENANCE)
        index.gpus = assemble_gpus(self.slices, self.flows, self.devices, index)
        join_launches(index)
        starts = self.earliest_host_ns + [gpu.work[0].start_ns for gpu in index.gpus if gpu.work]
        for thread in index.threads.values():
            starts += [launch.start_ns for launch in thread.launches[:1]]
            starts += [scope.start_ns for scope in thread.scopes[:1]]
        index.origin_ns = min(starts, default=0)

    def _thread(self, event: Event) -> Thread:
        thread = self.index.threads.get((event["pid"], event["tid"]))
        if thread is None:
            row = row_of(event)
            thread = self.index.threads.setdefault(row, Thread(row))
        return thread

    def _nothing(self, event: Event, start: int, end: int) -> None:
        pass

    def _python_frame(self, event: Event, start: int, end: int) -> None:
        self.index.categories.add(PYTHON_FRAME)
        self.index.frame_rows.add(row_of(event))
        name = event["name"]
        if name.startswith(MODULE_PREFIX):
            self._annotation(event, start, end)
        elif name.endswith(STAGE_FUNCTIONS):
            start_ns = to_ns(event["ts"])
            self._thread(event).stage_frames.append(Scope(start_ns, start_ns + to_ns(event["dur"]), _name(name)))
        elif name.endswith(_PROFILER_SUFFIX) and (switch := _PROFILER_SWITCH.search(name)):
            time_ns = to_ns(event["ts"]) + (to_ns(event["dur"]) if switch[1] == "_start" else 0)
            self.index.profiler_switches_ns.setdefault(row_of(event)[0], []).append(time_ns)

    def _annotation(self, event: Event, start: int, end: int) -> None:
        start_ns = to_ns(event["ts"])
        self._thread(event).scopes.append(Scope(start_ns, start_ns + to_ns(event["dur"]), _name(event["name"])))

    def _operator(self, event: Event, start: int, end: int) -> None:
        self.index.categories.add("cpu_op")
        name = event["name"]
        number = (event.get("args") or _NO_ARGS).get("Sequence number")
        if name.startswith(_BACKWARD_OP):
            start_ns = to_ns(event["ts"])
            op = AutogradOp(start_ns, start_ns + to_ns(event["dur"]), number if type(number) is int else None)
            self._thread(event).backward_ops.append(op)
        elif type(number) is int and not event["args"].get("Fwd thread id"):
            # Operators that add no node repeat the next number: the last to carry it made the node.
            starts = self._thread(event).forward_op_starts_ns
            starts[number] = max(to_ns(event["ts"]), starts.get(number, 0))
        else:
            is_annotation = self.is_annotation.get(name)
            if is_annotation is None:
                is_annotation = self.is_annotation[name] = bool(_ANNOTATION_OP.search(name))
            if is_annotation:
                self._annotation(event, start, end)

    def _backward_link(self, event: Event, start: int, end: int) -> None:
        row = row_of(event)
        self.link_ends[row[0], event["id"], event["ph"]] = row, to_ns(event["ts"])

    def _launch(self, event: Event, start: int, end: int) -> None:
        args = event.get("args") or _NO_ARGS
        thread, name, start_ns = self._thread(event), _name(event["name"]), to_ns(event["ts"])
        kernel = _name(args["kernel"]) if "kernel" in args else None
        end_ns = start_ns + to_ns(event.get("dur", 0))
        thread.launches.append(Launch(start_ns, end_ns, thread.row, name, _correlation(args), kernel, start, []))

    def _slice(self, event: Event, start: int, end: int) -> None:
        if event["ph"] != "X":
            self._other(event, start, end)
            return
        args = event.get("args")
        if type(args) is not dict:
            args = _NO_ARGS
        pid, tid = row_of(event)
        start_ns, end_ns, start_error_ns, end_error_ns = span_ns(event["ts"], event.get("dur", 0))
        record = GpuEvent(
            start_ns,
            end_ns,
            _name(event.get("name", "")),
            pid,
            tid,
            GPU_CATEGORIES.get(event.get("cat") or "", "other"),
            _correlation(args),
            *split_offset(start),
            place_of_size(end - start),
            start_error_ns,
            end_error_ns,
            takers.grid_name(str(args["grid"])) if type(args.get("grid")) is list else "",
        )
        if not self.annotations.plain_keys.issuperset(args):
            self.annotations.read(record, args)
        if pid not in self.devices and isinstance(args.get("device"), int | str):
            self.devices[pid] = args["device"]
        self.slices[pid].append(record)

    def _other(self, event: Event, start: int, end: int) -> None:
        phase = event["ph"]
        if phase in _FLOW_PHASES:
            if (event["pid"], event["tid"]) not in self.index.threads:
                flows, place = self.flows[row_of(event)], place_of_size(end - start)
                flows.add(to_ns(event["ts"]), event.get("id"), takers.binds_to_next_slice(event), start, place)
        elif phase == "M":
            self._metadata(event)
        elif phase == "X":
            category = str(event.get("cat"))
            self.index.categories.add(category)
            if category == "Trace":  # the profiler's own span, where Perfetto's clock starts
                self.earliest_host_ns.append(to_ns(event["ts"]))
            elif (event["pid"], event["tid"]) not in self.index.threads:
                self._slice(event, start, end)

    def _metadata(self, event: Event) -> None:
        name, args = event["name"], event["args"]
        if name == "thread_name":
            self.index.row_names[row_of(event)] = str(args["name"])
        elif name == "thread_sort_index":
            self.index.sort_indexes[row_of(event)] = int(args["sort_index"])
        elif name in ("process_name", "process_labels"):
            pid, names = row_of(event)[0], self.index.process_names
            names[pid] = " ".join([names.get(pid, ""), *map(str, args.values())])


def _kind_of(event: Event) -> Hashable:
    """Events of one kind are written alike. Kernels and flows of all rows are one kind."""
    category, args = event.get("cat"), event.get("args") or ()
    # Lists of shapes differ from operator to operator, and one with a sequence number is wanted.
    if category not in _READ_BY_SHAPE or "Input Dims" in args or "Sequence number" in args:
        return None
    row = None if category in GPU_CATEGORIES or category == takers.LAUNCH_FLOW else event.get("tid")
    return category, event.get("ph"), event.get("pid"), row, len(event), *args


def _name(name: object) -> str:
    return intern(str(name))


def _correlation(args: Event) -> object:
    value = args.get("correlation")
    return value if isinstance(value, int | str | bytes) else None
