"""Write out a program's loop, kernel by kernel, with the host's scopes around it."""

import json
from contextlib import contextmanager

from layertrack.evidence.config.stacks import stated_depths
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.evidence.steps import timeline_of
from layertrack.evidence.steps.timeline import STAGES
from layertrack.trace.indexer import read_index

LAYER = "rms_norm gemm_qkv rope flash_attn gemm_out rms_norm gemm_up silu gemm_down "
GRADIENTS = "gemm_down_dgrad silu_backward gemm_up_dgrad flash_bwd gemm_qkv_dgrad "


def model(depth, head="gemm_head"):
    return f"embedding {LAYER * depth} rms_norm {head} "


class Loop:
    """Each kernel takes 9 us of every 10."""

    def __init__(self):
        self.events, self.now, self._calls = [], 1000, 0

    def _add(self, category, name, start, length, pid, tid, **args):
        row = {"pid": pid, "tid": tid, "ts": start, "dur": length, "args": args}
        self.events.append({"ph": "X", "cat": category, "name": name, **row})

    def launch(self, call, kernels, thread=9):
        self._calls += 1
        self._add("cuda_runtime", call, self.now, 1, 9, thread, correlation=self._calls)
        for name in kernels:
            self._add("kernel", name, self.now + 1, 9, 0, 7, correlation=self._calls)
            self.now += 10

    def run(self, kernels, thread=9):
        for name in kernels.split():
            self.launch("cudaLaunchKernel", [name], thread)

    def replay(self, kernels):
        self.launch("cudaGraphLaunch", kernels.split())

    @contextmanager
    def scope(self, name, category="user_annotation"):
        start = self.now
        yield
        if name:
            self._add(category, name, start, self.now - start, 9, 9)

    def timeline(self, folder, depth=None, *, gpu_only=False):
        path = folder / "loop.json"
        path.write_text(json.dumps([e for e in self.events if e["cat"] == "kernel" or not gpu_only]))
        index = read_index(path)
        decision = decide(index, Request(index.gpus, stated_depths(depth, None)))
        return timeline_of(index, index.gpus[0], decision.passes, decision.left_out)


def kernels_by_stage(timeline, step):
    stages = timeline.stage_of[step.places.start : step.places.stop]
    return {STAGES[code]: stages.count(code) for code in set(stages)}


def lengths_us(timeline):
    return [step.end_ns and (step.end_ns - step.start_ns) // 1000 for step in timeline.steps]
