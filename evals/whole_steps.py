"""Synthetic runs whose kernel times follow from a model's widths, for questions about stages and rates."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

from tests.synthetic.trace import Pass, Trace, Work, microseconds

DEPTH, HIDDEN, INTERMEDIATE, HEADS, KV_HEADS = 8, 4096, 14336, 32, 8
CONFIG = json.dumps(
    {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": DEPTH,
        "torch_dtype": "bfloat16",
    },
    indent=2,
)
UP_TB_PER_S = 2.9
Kernels = list[tuple[str, float]]  # names and microseconds


def _gemm(tile: str, weights: int, tb_per_s: float) -> tuple[str, float]:
    return f"nvjet_tst_{tile}_v_bz_TNT", 2 * weights / tb_per_s / 1e6


DECODE_LAYER: Kernels = [
    ("fused_add_rms_norm_kernel", 3),
    _gemm("64x32_64x16_4x1", HIDDEN * (HEADS + 2 * KV_HEADS) * HIDDEN // HEADS, 2.5),
    ("rotary_embedding_kernel", 2),
    ("flash_fwd_splitkv_kernel", 22),
    _gemm("32x32_64x16_2x1", HIDDEN * HIDDEN, 1.2),
    ("fused_add_rms_norm_kernel", 3),
    _gemm("256x32_64x8_2x1", 2 * HIDDEN * INTERMEDIATE, UP_TB_PER_S),
    ("act_and_mul_kernel", 3),
    _gemm("128x32_64x12_4x1", HIDDEN * INTERMEDIATE, 2.8),
]


class Recording:
    """One stream, and a host that runs just ahead of it."""

    def __init__(self, seed: int) -> None:
        header = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}
        self.trace = Trace([], [], [], header | {"distributedInfo": {"rank": 0, "world_size": 1}})
        self._random, self._now_ns, self._launches, self._in_graph = random.Random(seed), 10**12, 0, False

    def _event(self, category: str, name: str, start_ns: int, end_ns: int, **args: int) -> None:
        pid, tid, lead_ns = (0, 7, 0) if category == "kernel" else (40, 40, 5000)
        times = {"ts": microseconds(start_ns - lead_ns), "dur": microseconds(end_ns - start_ns)}
        self.trace.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args}
        )

    def _launch(self, call: str) -> None:
        self._launches += 1
        self._event("cuda_runtime", call, self._now_ns, self._now_ns + 1000, correlation=self._launches)

    def open_pass(self, stack: str = "target", direction: str = "forward") -> None:
        self.trace.passes.append(Pass(0, 0, stack, direction, "", "", self._now_ns, self._now_ns))

    def run(self, kernels: Kernels, layer: int | None = None, scale: float = 1) -> None:
        own, number = self.trace.passes[-1], len(self.trace.passes) - 1
        for name, us in kernels:
            if not self._in_graph:
                self._launch("cudaLaunchKernel")
            start_ns = self._now_ns
            end_ns = start_ns + round(1000 * scale * us * self._random.uniform(0.98, 1.02))
            self._event("kernel", name, start_ns, end_ns, device=0, stream=7, correlation=self._launches)
            self.trace.work.append(Work(0, 7, start_ns, end_ns, name, "", own.stack, number, layer, own.direction))
            self._now_ns = end_ns + (500 if self._in_graph else 2000)

    @contextmanager
    def graph(self) -> Iterator[None]:
        self._launch("cudaGraphLaunch")
        self._in_graph = True
        yield
        self._in_graph, self._now_ns = False, self._now_ns + 15_000

    @contextmanager
    def scope(self, name: str, category: str = "user_annotation", **args: int) -> Iterator[None]:
        start_ns = self._now_ns
        self._now_ns += 200
        yield
        self._event(category, name, start_ns, self._now_ns - 100, **args)

    def model(self, depth: int, stack: str = "target", scale: float = 1) -> None:
        self.open_pass(stack)
        self.run(
            [("indexSelectSmallIndex", 3)] + [_gemm("64x8_64x16_1x1", 2 * HIDDEN * HIDDEN, 2.5)] * (stack == "draft")
        )
        for layer in range(depth):
            self.run(DECODE_LAYER, layer, scale)
        self.run([("fused_add_rms_norm_kernel", 3), _gemm("384x8_64x4_2x1", 32_000 * HIDDEN, 3)])


def decoding(batch: int, scale: float, seed: int) -> Trace:
    own = Recording(seed)
    for _ in range(4):
        with own.scope(f"step[DECODE bs={batch}]"), own.graph():
            own.model(DEPTH, scale=scale)
        own.run([("reduce_kernel<ArgMaxOps>", 8)])
    return own.trace


def speculating(seed: int) -> Trace:
    """As SGLang runs EAGLE: two one-layer drafts in a graph, the target, and one more draft."""
    own = Recording(seed)

    def draft(name: str, passes: int) -> None:
        with own.scope(name), own.graph():
            for _ in range(passes):
                own.model(1, "draft")
                own.run([("cunn_SoftMaxForward", 5), ("gatherTopK", 5)])

    for _ in range(4):
        draft("draft", 2)
        own.run([("build_tree_efficient", 4)])
        with own.scope("step[TARGET_VERIFY bs=8 toks=32]"), own.graph():
            own.model(DEPTH)
        own.run([("reduce_kernel<ArgMaxOps>", 8), ("VerifyTreeGreedy", 4)])
        draft("draft_extend", 1)
    return own.trace


def fine_tuning(seed: int) -> Trace:
    """Eager LoRA on the query's projection. Frozen weights need only their inputs' gradients."""
    own, depth = Recording(seed), 4
    gemm, adapter = "sm90_xmma_gemm_bf16bf16_{}", "cutlass_80_wmma_gemm_bf16_16x16_{}"
    forward: Kernels = [
        ("vectorized_layer_norm_kernel", 30),
        (gemm.format("tn_192"), 320),
        ("fused_dropout_kernel", 25),
    ]
    forward += [(adapter.format("tn"), 30), (adapter.format("tn"), 35), ("flash_fwd_kernel", 260)]
    forward += [(gemm.format("tn_128"), 210), ("vectorized_layer_norm_kernel", 30), (gemm.format("tn_256"), 1450)]
    forward += [("act_and_mul_kernel", 90), (gemm.format("tn_128"), 720)]
    backward: Kernels = [(gemm.format("nn_256"), 740), ("silu_backward_kernel", 140), (gemm.format("nn_128"), 1500)]
    backward += [
        ("layer_norm_grad_input_kernel", 50),
        (gemm.format("nn_128"), 220),
        ("flash_bwd_dq_dk_dv_kernel", 1400),
    ]
    backward += [(adapter.format("nt"), 70), (adapter.format("nn"), 60), (gemm.format("nn_192"), 330)]
    node = "autograd::engine::evaluate_function: MmBackward0"
    for step in range(3):
        with own.scope(f"ProfilerStep#{step}"):
            own.open_pass()
            with own.scope("nn.Module: PeftModelForCausalLM_0", "python_function"):
                own.run([("indexSelectLargeIndex", 20)])
                for layer in range(depth):
                    block = own.scope(f"nn.Module: DecoderLayer_{layer}", "python_function")
                    with block, own.scope("aten::mm", "cpu_op", **{"Sequence number": step * depth + layer}):
                        own.run(forward, layer)
                own.run([(gemm.format("tn_256"), 1600), ("nll_loss_forward_kernel", 40)])
            own.open_pass(direction="backward")
            with own.scope(node, "cpu_op"):
                own.run([("nll_loss_backward_kernel", 60), (gemm.format("nn_256"), 1650)])
            for layer in reversed(range(depth)):
                with own.scope(node, "cpu_op", **{"Sequence number": step * depth + layer}):
                    own.run(backward, layer)
            with own.scope("Optimizer.step#AdamW.step"):
                own.run([("multi_tensor_apply_kernel<FusedAdamMathFunctor>", 90)])
    return own.trace
