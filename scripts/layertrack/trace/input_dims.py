"""The shapes that `record_shapes=True` puts on operators, for the launches inside them.

The index does not keep them, so the file is read once more, and only when the first one is asked for.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from layertrack.trace.index import Launch, Row, TraceIndex, start_of
from layertrack.trace.indexer import row_of
from layertrack.trace.reread import events_holding
from layertrack.trace.times import to_ns

_DEEPEST = 4  # operators with known shapes inside one another: gemm_a16w16, linear, mm


class Gemm(NamedTuple):
    """[batch, m, k] times [batch, k, n]. Types are PyTorch's: c10::BFloat16."""

    batch: int
    m: int
    n: int
    k: int
    types: tuple[str, str]


class Attention(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    qk_width: int
    v_width: int
    is_causal: bool
    type: str


class Experts(NamedTuple):
    tokens: int
    hidden: int
    experts: int
    chosen: int  # for each token
    weights: int  # of one expert
    types: tuple[str, str]


Shape = Gemm | Attention | Experts


class Call(NamedTuple):
    """One call of an operator. All the kernels that it launched share it."""

    start_ns: int
    end_ns: int
    shape: Shape


class _Inputs(NamedTuple):
    dims: Sequence[Any]
    types: Sequence[str]
    values: Sequence[str]  # of the scalars


def _product(at: int, inputs: _Inputs) -> Gemm | None:
    (*batch, m, k), (*_, inner, n) = inputs.dims[at : at + 2]
    return Gemm(prod(batch), m, n, k, (inputs.types[at], inputs.types[at + 1])) if k == inner else None


def _linear(inputs: _Inputs) -> Gemm | None:
    (*rows, k), (n, inner) = inputs.dims[:2]
    return Gemm(1, prod(rows), n, k, (inputs.types[0], inputs.types[1])) if k == inner else None


def _attention(causal_at: int, inputs: _Inputs) -> Attention:
    (batch, heads, queries, qk_width), (_, kv_heads, keys, _), (_, _, _, v_width) = inputs.dims[:3]
    is_causal = {"True": True, "False": False}[inputs.values[causal_at]]
    return Attention(batch, heads, kv_heads, queries, keys, qk_width, v_width, is_causal, inputs.types[0])


def _experts(inputs: _Inputs) -> Experts | None:
    (tokens, hidden), (experts, up, inner), (_, _, down), (_, chosen) = inputs.dims[:4]
    types = inputs.types[0], inputs.types[1]
    return Experts(tokens, hidden, experts, chosen, hidden * (up + down), types) if inner == hidden else None


# Each gives None for packed weights, whose dimensions do not meet.
_READERS: dict[str, Callable[[_Inputs], Shape | None]] = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"), partial(_product, 0)),
    **dict.fromkeys(("aten::addmm", "aten::baddbmm", "aten::_addmm_activation"), partial(_product, 1)),
    "_C::cutlass_scaled_mm": partial(_product, 1),
    "sgl_kernel::fp8_scaled_mm": partial(_product, 0),
    **dict.fromkeys(("aten::linear", "vllm::rocm_unquantized_gemm", "aiter::gemm_a16w16"), _linear),
    "aten::scaled_dot_product_attention": partial(_attention, 5),
    "aten::_scaled_dot_product_flash_attention": partial(_attention, 4),
    "aten::_scaled_dot_product_efficient_attention": partial(_attention, 6),
    "aten::_scaled_dot_product_cudnn_attention": partial(_attention, 6),
    **{f"{engine}::{how}place_fused_experts": _experts for engine in ("vllm", "sglang") for how in ("in", "out")},
    "vllm::rocm_aiter_fused_moe": _experts,
}
_read: WeakKeyDictionary[TraceIndex, dict[Row, list[Call]]] = WeakKeyDictionary()


class InputDims:
    def __init__(self, index: TraceIndex) -> None:
        self._index = index

    def of(self, launch: Launch | None) -> Call | None:
        """The innermost call with known shapes around a launch: aten::linear holds aten::addmm."""
        if not launch or "cpu_op" not in self._index.categories or len(launch.work) > 1:  # a replay is no one product
            return None
        if self._index not in _read:
            _read[self._index] = _calls(self._index)
        calls = _read[self._index].get(launch.thread, [])
        end = bisect_right(calls, launch.start_ns, key=start_of)
        return next((c for c in reversed(calls[max(end - _DEEPEST, 0) : end]) if c.end_ns > launch.start_ns), None)


def _calls(index: TraceIndex) -> dict[Row, list[Call]]:
    calls: defaultdict[Row, list[Call]] = defaultdict(list)
    shapes: dict[Shape, Shape] = {}  # equal ones are kept once
    for event in events_holding(index, *(f'"{name}"'.encode() for name in _READERS)):
        try:
            args = event["args"]
            inputs = _Inputs(args["Input Dims"], args["Input type"], args.get("Concrete Inputs", ()))
            if (shape := _READERS[event["name"]](inputs)) and _is_sound(shape):
                start_ns = to_ns(event["ts"])
                call = Call(start_ns, start_ns + to_ns(event["dur"]), shapes.setdefault(shape, shape))
                calls[row_of(event)].append(call)
        except (LookupError, TypeError, ValueError):
            continue  # no shapes were recorded, or this version of the operator takes other arguments
    return {row: sorted(own, key=lambda call: (call.start_ns, -call.end_ns)) for row, own in calls.items()}


def _is_sound(shape: Shape) -> bool:
    *sizes, types = shape
    names = types if isinstance(types, tuple) else (types,)
    are_sizes = all(type(size) is bool or (type(size) is int and 0 < size < 2**40) for size in sizes)
    return are_sizes and all(isinstance(name, str) for name in names)
