"""The clocks of one host process and its GPU, and the events that a profiler would record of them."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .model import GEMMS, Module, Op
from .options import Capture
from .trace import MODULE, Event, Work, microseconds

STREAMS = {"main": 7, "side": 13, "comm": 20, "copy": 24}
CALLS = {"kernel": "LaunchKernel", "gpu_memcpy": "MemcpyAsync", "gpu_memset": "MemsetAsync"}


class Task(NamedTuple):
    """An operation, and the pass that it belongs to."""

    op: Op
    pass_id: int
    stack: str = "target"
    direction: str = "forward"
    graphed: bool = False


class Link(NamedTuple):
    """Where autograd will find a forward operator."""

    sequence_number: int
    start_ns: int


class Recorder:
    def __init__(self, capture: Capture, rng: random.Random, device: int) -> None:
        self.capture, self.rng, self.device = capture, rng, device
        self.process = self.thread = 4100 + device
        self.api = "hip" if capture.rocm else "cuda"
        self.host_ns = 1_767_225_600_123_456_789 if capture.epoch_times else 4_909_914_216_204_635
        self.events: list[Event] = []
        self.work: list[Work] = []
        self.chain_ns = self.side_ns = 0  # when the main chain of work, and the side stream, fall idle
        self._last: Work | None = None
        self._correlation = 1000
        self._sequence_number = 0
        self._instances: dict[str, dict[str, int]] = {}
        self._open: list[tuple[Module, int, int]] = []  # each with its start, and its first index in `work`

    def tick(self, us: float) -> None:
        self.host_ns += int(us * self.rng.uniform(800, 1200))

    def slice(self, category: str, name: str, row: tuple[int, int], start: int, end: int, args: dict[str, Any]) -> None:
        times = {"ts": microseconds(start), "dur": microseconds(end - start)}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": row[0], "tid": row[1], **times, "args": args}
        )

    def host_slice(self, category: str, name: str, start_ns: int, args: dict[str, Any]) -> None:
        self.tick(0.4)
        self.slice(category, name, (self.process, self.thread), start_ns, self.host_ns, args)
        self.tick(0.2)

    def flow(self, category: str, phase: str, flow_id: int, row: tuple[int, int], time_ns: int) -> None:
        event = {"ph": phase, "id": flow_id, "pid": row[0], "tid": row[1], "ts": microseconds(time_ns)}
        self.events.append({**event, "cat": category, "name": category, **({"bp": "e"} if phase == "f" else {})})

    def begin(self) -> int:
        start_ns = self.host_ns
        self.tick(0.5)
        return start_ns

    def _annotate(self, name: str, start_ns: int, first_work: int) -> None:
        self.host_slice("user_annotation", name, start_ns, {})
        covered = [work for work in self.work[first_work:] if work.pid == self.device]
        for stream in sorted({work.tid for work in covered}):
            own = [work for work in covered if work.tid == stream]
            span = own[0].start_ns, max(work.end_ns for work in own)
            self.slice("gpu_user_annotation", name, (self.device, stream), *span, {})

    @contextmanager
    def annotation(self, name: str | None) -> Iterator[None]:
        start_ns, first_work = self.begin(), len(self.work)
        yield
        self.enter(())
        if name:
            self._annotate(name, start_ns, first_work)

    def enter(self, modules: tuple[Module, ...]) -> None:
        """Leave and enter scopes until exactly these are open."""
        while tuple(entry[0] for entry in self._open) != modules[: len(self._open)]:
            module, start_ns, first_work = self._open.pop()
            if self.capture.numbered_annotations and module.class_name.endswith("DecoderLayer"):
                self._annotate(module.path, start_ns + 100, first_work)
            if self.capture.module_scopes:
                instance = self._instances[module.class_name][module.path]
                self.host_slice("python_function", f"{MODULE}{module.class_name}_{instance}", start_ns, {})
        for module in modules[len(self._open) :]:
            seen = self._instances.setdefault(module.class_name, {})
            seen.setdefault(module.path, len(seen))
            self._open.append((module, self.begin(), len(self.work)))

    def call(self, name: str, us: float = 4, kernel: str | None = None) -> int:
        """One runtime call; returns its correlation id."""
        self._correlation += self.rng.randint(1, 3)
        start_ns = self.host_ns
        self.tick(us)
        args = {"correlation": self._correlation, **({"kernel": kernel} if kernel else {})}
        self.host_slice("cuda_runtime", self.api + name, start_ns, args)
        if self.capture.flows and (name in CALLS.values() or name == "GraphLaunch"):
            self.flow("ac2g", "s", self._correlation, (self.process, self.thread), start_ns)
        return self._correlation

    def launch(self, task: Task, *, capturing: bool = False) -> Link:
        """One eager operator and its launch call. While a graph is captured, nothing runs."""
        op, capture = task.op, self.capture
        start_ns = self.begin()
        if capture.activities == "cpu":
            self.tick(op.us * 10)
            self._note(task, (self.process, self.thread), start_ns, self.host_ns)
        else:
            named = op.category == "kernel" and (capture.rocm or capturing)
            correlation = self.call(CALLS[op.category], kernel=op.name if named else None)
            if not capturing:
                self.execute(task, correlation, STREAMS[op.stream])
        self._sequence_number += 1
        if capture.cpu_ops or capture.training or capture.activities == "cpu":
            name = "aten::mm" if op.role.removesuffix("_gradient") in GEMMS else f"ops::{op.role}"
            args = self._sequence_args(self._sequence_number, 0) if task.direction != "backward" else {}
            self.host_slice("cpu_op", "ops::call" if op.name.startswith("kernel_") else name, start_ns, args)
        self.tick(capture.host_us_per_op)
        return Link(self._sequence_number, start_ns)

    def replay(self, tasks: list[Task]) -> None:
        correlation = self.call("GraphLaunch", 12 + len(tasks) / 10)
        scatter = self.capture.scatter_streams
        for task in tasks:
            stream = STREAMS[task.op.stream]
            if scatter and task.op.stream == "main" and task.op.layer is not None:
                stream = 100 + (task.op.layer * 2 + task.op.half) % scatter
            self.execute(task, correlation, stream)

    def execute(self, task: Task, correlation: int, stream: int) -> None:
        op, rng, last = task.op, self.rng, self._last
        duration = max(300, int(op.us * 1000 * rng.lognormvariate(0, self.capture.noise)))
        ready = max(self.chain_ns, self.side_ns if op.joins or op.stream == "side" else 0) + rng.randint(300, 1500)
        follows_kernel = last and last.tid == stream and op.category == "kernel" and not op.joins
        if last and follows_kernel and rng.random() < self.capture.own_stream_overlap:
            ready = last.end_ns - min(1500, duration // 3, (last.end_ns - last.start_ns) // 3)
        start = max(ready, self.host_ns + 3000 + self.capture.host_lead_us * 1000)
        args: dict[str, Any] = {"device": self.device, "stream": stream, "correlation": correlation}
        if self.capture.kernel_paths and len(op.modules) > 1:
            args["module_fqn"] = op.modules[-1].path.removeprefix("model.")
        self.slice(op.category, op.name, (self.device, stream), start, start + duration, args)
        if self.capture.flows:
            self.flow("ac2g", "f", correlation, (self.device, stream), start)
        self._note(task, (self.device, stream), start, start + duration)
        if op.stream == "side":
            self.side_ns = start + duration
        else:
            self.chain_ns, self._last = start + duration, self.work[-1]

    def _note(self, task: Task, row: tuple[int, int], start_ns: int, end_ns: int) -> None:
        op = task.op
        self.work.append(
            Work(*row, start_ns, end_ns, op.name, op.role, task.stack, task.pass_id, op.layer, task.direction)
        )

    def _sequence_args(self, number: int, forward_thread: int) -> dict[str, Any]:
        wanted = self.capture.training and self.capture.backward_links in ("both", "sequence_numbers")
        return {"Sequence number": number, "Fwd thread id": forward_thread} if wanted else {}

    @contextmanager
    def autograd_node(self, name: str, link: Link) -> Iterator[None]:
        """The backward of one forward operator, on autograd's thread."""
        self.thread = self.process + 60
        outer_ns, inner_ns = self.begin(), self.begin()
        yield
        if self.capture.backward_links in ("both", "flows"):
            self.flow("fwdbwd", "s", link.sequence_number, (self.process, self.process), link.start_ns)
            self.flow("fwdbwd", "f", link.sequence_number, (self.process, self.thread), inner_ns)
        args = self._sequence_args(link.sequence_number, 1)
        self.host_slice("cpu_op", name, inner_ns, args)
        self.host_slice("cpu_op", f"autograd::engine::evaluate_function: {name}", outer_ns, dict(args))
        self.thread = self.process

    def wait_for_gpu(self) -> None:
        """The host waits until it is no further ahead than its lead."""
        if self.capture.activities != "cpu":
            behind_ns = self.chain_ns - self.capture.host_lead_us * 1000 - self.host_ns
            self.call("EventSynchronize", max(2, behind_ns / 800))
