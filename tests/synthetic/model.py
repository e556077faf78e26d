"""The GPU operations of a transformer, in launch order."""

from __future__ import annotations

import random
import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from .options import Model


class Module(NamedTuple):
    class_name: str
    path: str


@dataclass(frozen=True)
class Op:
    role: str
    name: str
    us: float
    modules: tuple[Module, ...] = ()  # outermost first
    layer: int | None = None
    stream: str = "main"  # or "side", "comm", "copy"
    joins: bool = False  # waits for the side stream
    half: int = 0  # of its layer: 0 attention, 1 feed-forward

    @property
    def category(self) -> str:
        return {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}.get(self.name[:6], "kernel")


def elementwise(functor: str) -> str:
    return f"void at::native::vectorized_elementwise_kernel<4, at::native::{functor}>"


def reduction(operation: str) -> str:
    return f"void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::{operation}>>"


ADD, MUL, COPY = elementwise("CUDAFunctor_add"), elementwise("MulFunctor"), elementwise("direct_copy_kernel")
ALL_REDUCE, SEND_RECEIVE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL", "ncclDevKernel_SendRecv"
EAGER_NORM = (elementwise("pow_tensor_scalar"), reduction("MeanOps"), ADD, elementwise("rsqrt_kernel"), MUL, MUL)
# role: (tile, microseconds in decode)
GEMMS = {
    "qkv": ("64x32", 24),
    "out": ("64x16", 18),
    "up": ("256x32", 70),
    "down": ("128x32", 40),
    "router": ("16x16", 8),
    "adapter": ("128x16", 22),
    "shared_expert": ("128x16", 30),
    "linear_in": ("192x32", 34),
    "draft_fc": ("64x16", 28),
    "head": ("256x64", 330),
}


def layer_kind(model: Model, layer: int) -> tuple[str, str]:
    """The layer's attention and feed-forward kinds."""
    attention = "full"
    if model.layout == "alternating" and layer % 2 == 0:
        attention = "sliding"
    elif model.layout == "hybrid" and (layer + 1) % model.hybrid_period:
        attention = "linear"
    sparse = model.layout == "moe" or (model.layout == "dense_then_moe" and layer >= model.dense_layers)
    return attention, "moe" if sparse else "dense"


@lru_cache(maxsize=256)
def _size(shape_seed: int, role: str) -> float:
    return random.Random(f"{shape_seed} {role}").uniform(0.75, 1.3)


def inside(module: Module, ops: list[Op]) -> list[Op]:
    return [replace(op, modules=(module, *op.modules)) for op in ops]


class Network:
    """One model in one phase. `root` is "model" or "draft"."""

    def __init__(self, model: Model, prefill: bool, root: str = "model") -> None:
        self.model, self.prefill, self.root = model, prefill, root
        self.prefix = "Draft" if root == "draft" else ""
        self.outer = Module(f"{self.prefix}ModelForCausalLM", f"{root}_for_causal_lm")
        self.body = Module(f"{self.prefix}TransformerModel", root)

    def op(self, role: str, name: str, us: float, *, stream: str = "main", joins: bool = False) -> Op:
        if self.model.opaque_names and not name.startswith(("Mem", "nccl")):
            name = f"kernel_{zlib.crc32(name.encode()):08x}"
        if self.prefill:
            us *= 6 if us > 10 else 2.5
        return Op(role, name, us * _size(self.model.shape_seed, role), stream=stream, joins=joins)

    def gemm(self, role: str, parent: str, stream: str = "main") -> list[Op]:
        tile, us = GEMMS[role]
        tile = "128x128" if self.model.shared_gemm_name else tile
        ops = [self.op(role, f"nvjet_tst_{tile}_64x{4 if self.prefill else 8}_TNT", us, stream=stream)]
        if self.model.memsets and role in ("down", "head"):
            ops.insert(0, self.op("memset", "Memset (Device)", 0.9))
        return inside(Module("Linear", f"{parent}.{role}_proj"), ops)

    def norm(self, path: str, *, residual: bool = True, role: str = "norm") -> list[Op]:
        if self.model.fused_norms:
            name = "fused_add_rms_norm_kernel" if residual else "rms_norm_kernel"
            ops = [self.op(role, f"void {name}<c10::BFloat16>", 5.5)]
        else:
            ops = [self.op(f"{role}_{step}", name, 3.5) for step, name in enumerate(EAGER_NORM)]
        return inside(Module("RMSNorm", path), ops)

    def attention(self, kind: str, path: str) -> list[Op]:
        if kind == "linear":
            ops = [
                *self.gemm("linear_in", path),
                self.op("conv", "_causal_conv1d_update_kernel", 6),
                self.op("gate", "fused_gdn_gating_kernel", 3),
                self.op("attention", "fused_recurrent_gated_delta_rule_fwd_kernel", 28),
                self.op("gated_norm", "layer_norm_fwd_kernel", 4),
            ]
            return inside(Module("GatedDeltaNet", path), ops + self.gemm("out", path))
        ops = self.gemm("qkv", path)
        for part in "qk" if self.model.head_norms else "":
            ops += self.norm(f"{path}.{part}_norm", residual=False, role="head_norm")
        ops.append(self.op("rope", "void rotary_embedding_kernel<c10::BFloat16, true>", 6.5))
        ops.append(self.op("cache", "void reshape_and_cache_flash_kernel<__nv_bfloat16>", 5))
        if kind == "sliding":
            ops.append(self.op("attention", "sliding_window_attention_kernel", 15))
        elif self.prefill:
            ops.append(self.op("attention", "void flash::flash_fwd_kernel<128, 128, 64>", 52))
        else:
            ops.append(self.op("attention", "void flash::flash_fwd_splitkv_kernel<128, 64, 128>", 52))
            ops.append(self.op("attention_combine", "void flash::flash_fwd_splitkv_combine_kernel<128>", 6))
        return inside(Module("Attention", path), ops + self.gemm("out", path))

    def feed_forward(self, kind: str, path: str) -> list[Op]:
        activation = self.op("activation", "void act_and_mul_kernel<c10::BFloat16, silu>", 9)
        if kind == "moe":
            experts = [
                self.op("topk", "void moe::topkGatingSoftmax<8, 128>", 4.5),
                self.op("align", "void moe::moe_align_block_size_kernel<int>", 6),
                self.op("up", "fused_moe_kernel", 120),
                activation,
                self.op("experts_down", "fused_moe_kernel", 75),
                self.op("experts_sum", "void moe::moe_sum_kernel<c10::BFloat16, 8>", 5),
            ]
            ops = self.gemm("router", path) + inside(Module("FusedMoE", f"{path}.experts"), experts)
        else:
            ops = [*self.gemm("up", path), activation, *self.gemm("down", path)]
        if self.model.side_stream:
            beside = self.gemm("shared_expert" if kind == "moe" else "adapter", path, "side")
            ops = [*beside, *ops, self.op("join", ADD, 3, joins=True)]
        return inside(Module("SparseMoeBlock" if kind == "moe" else "MLP", path), ops)

    def _end_of_half(self) -> list[Op]:
        ops = [self.op("all_reduce", ALL_REDUCE, 14, stream="comm")] if self.model.communication else []
        return ops if self.model.fused_norms else [*ops, self.op("residual", ADD, 3)]

    def layer(self, number: int) -> list[Op]:
        path = f"{self.root}.layers.{number}"
        attention, feed_forward = layer_kind(self.model, number)
        first = self.norm(f"{path}.input_layernorm", residual=number > 0 or not self.model.first_norm_differs)
        first += self.attention(attention, f"{path}.self_attn")
        second = self.feed_forward(feed_forward, f"{path}.mlp") + self._end_of_half()
        if self.model.layout == "parallel" or self.model.one_norm:
            second.append(self.op("residual", ADD, 3))
        else:
            first += self._end_of_half()
            second = self.norm(f"{path}.post_attention_layernorm") + second
        block = Module(self.prefix + ("LinearDecoderLayer" if attention == "linear" else "DecoderLayer"), path)
        return [
            replace(op, modules=(self.outer, self.body, block, *op.modules), layer=number, half=half)
            for half, ops in enumerate((first, second))
            for op in ops
        ]

    def layers(self) -> list[list[Op]]:
        return [self.layer(self.model.first_layer + index) for index in range(self.model.depth)]

    def preparation(self) -> list[Op]:
        ops = [
            self.op("prepare", "Memcpy HtoD (Pinned -> Device)", 2, stream="copy"),
            self.op("prepare", "void at::native::index_elementwise_kernel<128, 4>", 4.5),
            self.op("prepare", COPY, 3),
            self.op("prepare", "create_kv_indices_triton", 5),
        ]
        if self.model.first_layer:
            ops.append(self.op("receive", SEND_RECEIVE, 45, stream="comm"))
        return ops

    def embedding(self) -> list[Op]:
        if self.model.first_layer:
            return []
        lookup = self.op("embedding", "void at::native::indexSelectSmallIndex<c10::BFloat16, long>", 9)
        ops = inside(Module("Embedding", f"{self.root}.embed_tokens"), [lookup])
        if self.model.communication:
            ops.append(self.op("all_reduce", ALL_REDUCE, 14, stream="comm"))
        if self.root == "draft":
            ops.append(self.op("concatenate", "void at::native::CatArrayBatchedCopy<unsigned short>", 4))
            ops += self.gemm("draft_fc", self.root)
        return inside(self.outer, inside(self.body, ops))

    def final_norm(self) -> list[Op]:
        return inside(self.outer, inside(self.body, self.norm(f"{self.root}.norm"))) if self.model.last_stage else []

    def head(self) -> list[Op]:
        return inside(self.outer, self.gemm("head", self.root)) if self.model.last_stage else []

    def sampler(self) -> list[Op]:
        if not self.model.last_stage:
            return [self.op("send", SEND_RECEIVE, 20, stream="comm")]
        ops = [
            self.op("sample_cast", COPY, 8),
            self.op("sample_softmax", "void at::native::cunn_SoftMaxForward<4, float>", 35),
            self.op("sample_pick", reduction("ArgMaxOps"), 25),
        ]
        if self.root != "draft":
            ops.append(self.op("sample_copy", "Memcpy DtoH (Device -> Pinned)", 2.5, stream="copy"))
        return ops

    def loss(self) -> list[Op]:
        return [
            self.op("loss_softmax", "void at::native::cunn_SoftMaxForward<4, float, LogSoftMax>", 35),
            self.op("loss", "void at::native::nll_loss_forward_reduce_cuda_kernel_2d<float>", 7),
        ]

    def optimiser(self) -> list[Op]:
        return [self.op("optimiser", "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", 90)] * 3

    def gradients(self, op: Op) -> list[Op]:
        """What autograd launches for one forward operation."""
        if op.role in ("memset", "cache", "attention_combine", "align", "residual", "join"):
            return []
        if op.role in GEMMS:
            names = [f"nvjet_tst_{GEMMS[op.role][0]}_64x4_{layout}" for layout in ("NNT", "NTT")]
        elif op.stream == "comm" or "elementwise" in op.name:
            names = [op.name]
        else:
            names = [f"{op.name.partition('<')[0]}_backward"]
        return [
            replace(op, role=f"{op.role}_gradient", name=self.op(op.role, name, 1).name, modules=(), joins=True)
            for name in names
        ]
