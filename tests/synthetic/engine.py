"""The steps of an inference engine or a training loop."""

from __future__ import annotations

import random
from dataclasses import replace
from itertools import groupby
from typing import Any

from .model import GEMMS, Module, Network, Op
from .options import Capture, Model
from .recorder import Link, Recorder, Task
from .trace import GPU_WORK, Event, Pass, Trace

DEFAULT_MODEL, DEFAULT_CAPTURE = Model(), Capture()


class Engine:
    def __init__(self, model: Model, capture: Capture, recorder: Recorder, straggler: bool) -> None:
        self.model, self.capture, self.recorder, self.straggler = model, capture, recorder, straggler
        self.passes: list[Pass] = []
        self.step, self.launch, self.phase = 0, "eager", "decode"

    def new_pass(self, stack: str = "target", direction: str = "forward") -> int:
        pid = self.recorder.process if self.capture.activities == "cpu" else self.recorder.device
        self.passes.append(Pass(pid, self.step, stack, direction, self.phase, self.launch, 0, 0))
        return len(self.passes) - 1

    def slowed(self, layer: list[Op]) -> list[Op]:
        """The straggling rank's GEMM takes longer, and the other ranks wait as long in the next collective."""
        if layer[0].layer != self.model.slow_layer:
            return layer
        index = next(i for i, op in enumerate(layer) if op.role == "up")
        excess_us = layer[index].us * (self.model.slow_factor - 1)
        if not self.straggler:
            index = next((i for i in range(index, len(layer)) if layer[i].stream == "comm"), -1)
        return [replace(op, us=op.us + excess_us) if i == index else op for i, op in enumerate(layer)]

    def forward_tasks(self, network: Network, stack: str) -> list[Task]:
        turns = self.capture.micro_batches if stack == "target" else "none"
        pass_ids = [self.new_pass(stack) for _ in range(1 if turns == "none" else 2)]
        # (operations, whether a graph would hold them); micro-batches take turns at each
        parts = [(network.preparation() if stack == "target" else [], False), (network.embedding(), True)]
        for layer in network.layers():
            layer = self.slowed(layer) if stack == "target" else layer
            halves = [list(ops) for _, ops in groupby(layer, lambda op: op.half)] if turns == "halves" else [layer]
            parts += [(ops, True) for ops in halves]
        parts += [
            (network.final_norm(), True),
            (network.head(), self.capture.head_in_graph and self.launch != "piecewise"),
            (network.loss() if self.capture.training else network.sampler(), False),
        ]
        return [Task(op, i, stack, graphed=graphed) for ops, graphed in parts for i in pass_ids for op in ops]

    def run_eagerly(self, tasks: list[Task], *, capturing: bool = False) -> list[Link]:
        links = []
        for index, task in enumerate(tasks):
            if index and task.pass_id != tasks[index - 1].pass_id:
                self.recorder.enter(task.op.modules[:2])
            self.recorder.enter(task.op.modules)
            links.append(self.recorder.launch(task, capturing=capturing))
        self.recorder.enter(())
        return links

    def run_piecewise(self, tasks: list[Task]) -> None:
        """Graphs from one attention to the next; attention runs eagerly, as a submodule of the compiled graph."""
        for eager, group in groupby(tasks, lambda task: task.op.role.startswith("attention")):
            piece = list(group)
            outer = piece[0].op.modules[:2]
            if eager:
                self.recorder.enter((*outer, Module("GraphModule", f"{outer[1].path}.submod_{piece[0].op.layer}")))
                for task in piece:
                    self.recorder.launch(task)
            else:
                self.recorder.enter(outer)
                self.recorder.replay(piece)
        self.recorder.enter(())

    def run(self, tasks: list[Task]) -> None:
        if self.launch == "eager":
            self.run_eagerly(tasks)
        elif self.launch == "capture":
            self.recorder.call("StreamBeginCapture")
            self.run_eagerly([task for task in tasks if task.graphed], capturing=True)
            self.recorder.call("StreamEndCapture")
        else:
            run_graphed = self.recorder.replay if self.launch == "graph" else self.run_piecewise
            for graphed, group in groupby(tasks, lambda task: task.graphed):
                (run_graphed if graphed else self.run_eagerly)(list(group))

    def train(self, network: Network) -> None:
        tasks = self.forward_tasks(network, "target")
        links = self.run_eagerly(tasks)
        backward = self.new_pass(direction="backward")
        recompute = self.new_pass(direction="recompute") if self.capture.recompute else None
        recomputed: set[int | None] = {None}
        for task, link in zip(reversed(tasks), reversed(links), strict=True):
            op = task.op
            gradients = [] if op.role == "prepare" else network.gradients(op)
            if not gradients:
                continue
            with self.recorder.autograd_node("MmBackward0" if op.role in GEMMS else "CppNodeBackward", link):
                if recompute is not None and op.layer not in recomputed:
                    recomputed.add(op.layer)
                    again = [replace(t.op, modules=t.op.modules[2:]) for t in tasks if t.op.layer == op.layer]
                    self.run_eagerly([Task(each, recompute, direction="recompute") for each in again])
                self.run_eagerly([Task(each, backward, direction="backward") for each in gradients])
        with self.recorder.annotation("Optimizer.step#AdamW.step"):
            self.run_eagerly([Task(op, backward, direction="backward") for op in network.optimiser()])

    def infer(self, network: Network) -> None:
        def mode(name: str) -> str | None:
            return f"step[{name} bs=8]" if self.capture.step_style == "sglang" else None

        speculative = self.capture.draft_steps and not network.prefill
        if speculative:
            small = replace(self.model, depth=self.capture.draft_depth, first_layer=0, last_stage=True)
            draft = Network(small, prefill=False, root="draft")
            with self.recorder.annotation(mode("DRAFT")):
                tasks = [task for _ in range(self.capture.draft_steps) for task in self.forward_tasks(draft, "draft")]
                if self.capture.head_in_graph:  # then one graph holds all the draft's steps
                    self.run([task._replace(graphed=self.launch != "piecewise" or task.graphed) for task in tasks])
                else:
                    self.run(tasks)
        with self.recorder.annotation(
            mode("EXTEND" if network.prefill else "TARGET_VERIFY" if speculative else "DECODE")
        ):
            self.run(self.forward_tasks(network, "target"))

    def run_steps(self) -> None:
        recorder = self.recorder
        for step, launch in enumerate(self.capture.passes):
            prefill = step < self.capture.prefills
            self.step, self.launch = step, launch
            self.phase = "train" if self.capture.training else "prefill" if prefill else "decode"
            names = {
                "profiler": f"ProfilerStep#{step + 3}",
                "vllm": "execute_context_2(1024)_generation_0(0)"
                if prefill
                else "execute_context_0(0)_generation_8(8)",
            }
            first_pass, first_work, start_ns = len(self.passes), len(recorder.work), recorder.host_ns
            with recorder.annotation(names.get(self.capture.step_style)):
                (self.train if self.capture.training else self.infer)(Network(self.model, prefill))
            end_ns = max(recorder.host_ns, recorder.chain_ns)
            if self.capture.activities == "gpu" and recorder.work[first_work:]:
                start_ns = recorder.work[first_work].start_ns
            self.passes[first_pass:] = [p._replace(start_ns=start_ns, end_ns=end_ns) for p in self.passes[first_pass:]]
            recorder.wait_for_gpu()
            recorder.tick(150)


def _row_names(recorder: Recorder) -> list[Event]:
    def record(kind: str, pid: int, tid: int, **args: Any) -> Event:
        return {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": args}

    host, gpu = recorder.process, recorder.device
    records = [record("process_name", host, 0, name="python3"), record("process_labels", host, 0, labels="CPU")]
    records.append(record("thread_name", host, host, name=f"thread {host} (python3)"))
    if recorder.capture.activities != "cpu":
        records += [
            record("process_name", gpu, 0, name="python3"),
            record("process_labels", gpu, 0, labels=f"GPU {gpu}"),
        ]
        records.append(record("process_sort_index", gpu, 0, sort_index=5_000_000 + gpu))
        for stream in sorted({work.tid for work in recorder.work}):
            records.append(record("thread_name", gpu, stream, name=f"stream {stream} "))
            records.append(record("thread_sort_index", gpu, stream, sort_index=stream))
    return records


def _generate(model: Model, capture: Capture, seed: int, rank: int, ranks: int, straggler: bool) -> Trace:
    if (capture.training or capture.activities == "cpu") and set(capture.passes) != {"eager"}:
        raise ValueError("training and CPU-only captures take eager passes only")
    recorder = Recorder(capture, random.Random(f"{seed} {rank}"), device=rank)
    engine = Engine(model, capture, recorder, straggler)
    engine.run_steps()
    # Kineto writes one kind of activity after another, not in time order.
    order = {"cpu_op": 0, "user_annotation": 0, "fwdbwd": 0, "python_function": 1}
    events = sorted(recorder.events, key=lambda event: (order.get(event["cat"], 2), event["ts"]))
    if capture.activities == "gpu":
        events = [event for event in events if event["cat"] in GPU_WORK]
    else:
        events += _row_names(recorder)
    header: dict[str, Any] = {"schemaVersion": 1, "displayTimeUnit": "ms"}
    if capture.activities != "cpu":
        header["deviceProperties"] = [{"id": device, "name": "Synthetic GPU"} for device in range(ranks)]
    if ranks > 1:
        header["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": ranks}
    return Trace(events, sorted(recorder.work, key=lambda work: work.start_ns), engine.passes, header)


def generate(model: Model = DEFAULT_MODEL, capture: Capture = DEFAULT_CAPTURE, seed: int = 0) -> Trace:
    return _generate(model, capture, seed, rank=0, ranks=1, straggler=True)


def generate_ranks(
    model: Model, capture: Capture, ranks: int = 2, slow_rank: int | None = None, seed: int = 0
) -> list[Trace]:
    """One trace a rank, with colliding correlation ids. With `slow_rank`, only that rank has the slow layer."""
    return [_generate(model, capture, seed, rank, ranks, slow_rank in (None, rank)) for rank in range(ranks)]
