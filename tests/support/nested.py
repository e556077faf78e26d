"""Synthetic traces of any module tree, for shapes that the generator cannot make.

    block = lambda: module("Block", norm(), attention(), "add")    # a string is a kernel
    model = module("Model", embedding(), *layers(block() for _ in range(4)), norm())
    recording = record(model, model)                               # two passes through the same instances
    recording.write(path), recording.truth                         # what the guides must be, to the nanosecond

As in PyTorch, an instance gets its number when the capture first sees it called.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace

HOST = 4242
_HOST_LEAD_US = 500_000


@dataclass(frozen=True)
class Kernel:
    name: str
    us: int = 10
    stream: int = 7
    gpu: int = 0
    path: str | None = None
    gap_us: int = 1  # after the work ahead of it has ended; below zero, they overlap
    category: str = "kernel"


@dataclass(eq=False)
class Call:
    name: str | None  # None leaves no scope
    body: tuple
    is_module: bool = False
    number: int | None = None


def module(class_name, *body):
    return Call(class_name, body, is_module=True)


def note(name, *body):
    """A record_function annotation."""
    return Call(name, body)


def layer(number, *body):
    """States the truth, and leaves no mark in the trace."""
    return Call(None, body, number=number)


def layers(blocks, first=0):
    return [layer(number, block) for number, block in enumerate(blocks, first)]


def norm():
    return module("RMSNorm", "rms_norm")


def linear(kernel="gemm"):
    return module("Linear", kernel)


def embedding():
    return module("Embedding", "index_select")


def attention(class_name="Attention", kernel="flash_fwd"):
    return module(class_name, linear("gemm_qkv"), "rope", kernel, linear("gemm_out"))


def mlp(class_name="MLP"):
    return module(class_name, linear("gemm_up"), "silu", linear("gemm_down"))


def experts(count=8, class_name="MLP"):
    return module("SparseMoe", linear("gemm_router"), "topk", *(mlp(class_name) for _ in range(count)), "scatter_add")


def block(class_name="DecoderLayer", mixer=attention, feed_forward=mlp):
    return module(class_name, norm(), mixer(), norm(), feed_forward())


def blocks(count, *arguments, **options):
    return [block(*arguments, **options) for _ in range(count)]


def causal_lm(*body):
    return module("CausalLM", module("Model", embedding(), *body, norm()), linear("gemm_head"))


@dataclass
class Recording:
    events: list = field(default_factory=list)
    truth: list = field(default_factory=list)  # (pid, layer, start_ns, end_ns), sorted

    def write(self, path):
        path.write_text(json.dumps({"traceEvents": self.events}), encoding="utf-8")
        return path


def _slice(category, name, pid, tid, start_us, end_us, **args):
    times = {"ts": 10**6 + start_us, "dur": end_us - start_us}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args}


class _Walk:
    """The host makes launch n at 100 n + 50, and scopes open and close around that."""

    def __init__(self):
        self.kernels, self.calls, self.gpu_us = [], [], _HOST_LEAD_US

    def visit(self, item, depth=0):
        if isinstance(item, Call):
            self.calls.append(entry := [item, depth, len(self.kernels)])
            for inner in item.body:
                self.visit(inner, depth + 1)
            entry.append(len(self.kernels))
        else:
            kernel = Kernel(item) if isinstance(item, str) else item
            start_us = self.gpu_us + kernel.gap_us
            self.kernels.append((kernel, start_us))
            self.gpu_us = max(self.gpu_us, start_us + kernel.us)


def kernel_count(*items):
    return sum(kernel_count(*item.body) if isinstance(item, Call) else 1 for item in items)


def with_paths(item, path):
    """The same kernels without their scopes, each carrying a module path."""
    if isinstance(item, Call):
        return Call(None, tuple(with_paths(inner, path) for inner in item.body), number=item.number)
    return replace(Kernel(item) if isinstance(item, str) else item, path=path)


def record(*items, start=0, stop=None, cut="dropped", scopes=True):
    """Keeps launches start to stop. A scope open at a cut is "dropped" or "clipped", as tools that trim a trace
    leave it, or runs across the profiler's own start and stop frames ("profiler")."""
    walk = _Walk()
    for item in items:
        walk.visit(item)
    stop = len(walk.kernels) if stop is None else stop
    opens_us, closes_us = 100 * start, 100 * stop
    recording, instances = Recording(), defaultdict(dict)
    add = recording.events.append
    for at, (kernel, start_us) in list(enumerate(walk.kernels))[start:stop]:
        add(_slice("cuda_runtime", "cudaLaunchKernel", HOST, HOST, 100 * at + 50, 100 * at + 55, correlation=at + 1))
        args = {"correlation": at + 1, "stream": kernel.stream, "device": kernel.gpu}
        args |= {"module_fqn": kernel.path} if kernel.path else {}
        add(_slice(kernel.category, kernel.name, kernel.gpu, kernel.stream, start_us, start_us + kernel.us, **args))
    for call, depth, first, end in walk.calls:
        is_whole = start <= first and end <= stop
        if call.number is not None and is_whole:
            recording.truth += _spans(call.number, walk.kernels[first:end])
        if not (scopes and call.name) or end <= start or first >= stop or (not is_whole and cut == "dropped"):
            continue
        margin_us = 40 - depth if cut == "profiler" else 0
        start_us = 100 * first + 1 + depth if first >= start else opens_us - margin_us
        end_us = 100 * end - 1 - depth if end <= stop else closes_us + margin_us
        if call.is_module:
            number = instances[call.name].setdefault(call, len(instances[call.name]))
            add(_slice("python_function", f"nn.Module: {call.name}_{number}", HOST, HOST, start_us, end_us))
        else:
            add(_slice("user_annotation", call.name, HOST, HOST, start_us, end_us))
    if cut == "profiler":
        add(_slice("python_function", "profiler.py(405): _start_trace", HOST, HOST, opens_us - 1, opens_us))
        add(_slice("python_function", "profiler.py(420): stop_trace", HOST, HOST, closes_us, closes_us + 1))
    recording.truth.sort()
    return recording


def _spans(number, kernels):
    for gpu in {kernel.gpu for kernel, _ in kernels}:
        own = [(start_us, start_us + kernel.us) for kernel, start_us in kernels if kernel.gpu == gpu]
        yield gpu, number, 1000 * (10**6 + min(own)[0]), 1000 * (10**6 + max(end_us for _, end_us in own))
