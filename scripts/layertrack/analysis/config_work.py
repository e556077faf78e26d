"""Each operator's work, from the config's widths and the step's tokens and context.

A formula is used only where the layer's kernels are those that it expects.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from layertrack.analysis import operators as op
from layertrack.analysis.typical import Position, Typical
from layertrack.analysis.work import Unknown, Work, Works, experts_work, gemm_work, total
from layertrack.evidence import names
from layertrack.evidence.config.widths import Heads, Latent, Linear, Widths
from layertrack.evidence.names import HEAVY, NumberType, Sign
from layertrack.trace.index import TraceIndex

UNUSUAL = Unknown("the config does not settle these weights' shapes; capture with record_shapes=True")
_NO_TYPES = Unknown("neither the kernels' names nor the config settle the number types")
_NO_CONTEXT = Unknown("no step annotation gives the context's length")
_WINDOWED = Unknown("what a sliding window reads depends on each request's length")
_NO_SHARDING = Unknown("the trace does not show how the weights are split among its GPUs; pass --tensor-parallel")
_UNEVEN = Unknown("the config's heads do not divide among that many GPUs; check --tensor-parallel")
_HEADS_NOT_SPLIT = Unknown("no collective follows attention, so its heads are not split; check --tensor-parallel")
_OTHER_TOKENS = Unknown("other ranks' tokens come in here, and the trace does not count them")
_ACTIVATION_BYTES = 2


class Load(NamedTuple):
    """What a step asks of a layer. The sums are over its requests, as in `StepName`."""

    tokens: int
    context: float | None
    attended: float | None
    prefill_squares: float


class _Matrix(NamedTuple):
    inputs: float
    outputs: float
    copies: float = 1  # one for each head, say


_Products = list[tuple[list[Position], list[_Matrix]]]  # GEMM kernels, and the weights that they multiply by


def shards_of(typical: Typical, index: TraceIndex, stated: int | None) -> int | Unknown:
    """How many GPUs share each weight. `stated` is --tensor-parallel."""
    if stated:
        # With data-parallel attention an engine's "TP" splits no heads. No known collective at all proves nothing.
        is_refuted = stated > 1 and typical.model.ledger.communication and not _sums_heads(typical)
        return _HEADS_NOT_SPLIT if is_refuted else stated
    world, groups = index.distributed.get("world_size", 1), index.distributed.get("pg_config")
    exchanges = [one.name for one in typical.positions if one.sign is Sign.COMMUNICATION]
    if not exchanges:
        return 1 if world == 1 else _NO_SHARDING
    # The world's size is the answer only if nothing else is parallel, which would make groups of other sizes.
    sizes = [group.get("pg_size") for group in groups if isinstance(group, dict)] if isinstance(groups, list) else []
    is_one_group = type(world) is int and world > 1 and sizes and all(size in (1, world) for size in sizes)
    only_sums = all(map(names.sums_over_ranks, exchanges)) and _sums_heads(typical)
    return int(world) if is_one_group and only_sums else _NO_SHARDING


def _sums_heads(typical: Typical) -> bool:
    """Where the heads are split, a collective follows their output projection before any norm."""
    marks = [one.operator for one in typical.positions if one.operator in (op.OUT, op.NORM, op.COMMUNICATION)]
    return (op.OUT, op.COMMUNICATION) in pairwise(marks)


def config_work(typical: Typical, widths: Widths, load: Load, shards: int, *, is_windowed: bool) -> Works:
    if widths.attention and widths.attention[0] % shards:
        return dict.fromkeys(typical.operators_ns(), _UNEVEN)
    layer = _Layer(typical.positions, widths, load, shards)
    mlp = dict(layer.mlp())
    if (typical.make_up.communicates and shards == 1) or any(map(names.routes_tokens, typical.make_up.names)):
        mlp = dict.fromkeys(mlp, _OTHER_TOKENS)
    return dict(layer.attention(is_windowed=is_windowed)) | mlp


class _Layer:
    def __init__(self, positions: list[Position], widths: Widths, load: Load, shards: int) -> None:
        self.positions, self.widths, self.load, self.shards = positions, widths, load, shards

    def kernels(self, *operators: str) -> list[Position]:
        return [one for one in self.positions if one.operator in operators]

    def gemms(self, operator: str) -> list[Position]:
        return [one for one in self.kernels(operator) if one.sign in HEAVY and not names.finishes_a_gemm(one.name)]

    def attention(self, *, is_windowed: bool) -> Iterator[tuple[str, Work | Unknown]]:
        signs, stated = {one.sign for one in self.kernels(op.ATTENTION)}, self.widths.attention
        if Sign.RECURRENCE in signs:
            yield from self._linear(self.widths.linear) if self.widths.linear else ()
        elif stated and not signs.isdisjoint((Sign.ATTENTION, Sign.SOFTMAX)):
            works = dict(self._heads(stated) if isinstance(stated, Heads) else self._latent(stated))
            if is_windowed and isinstance(works.get(op.ATTENTION), Work):
                works[op.ATTENTION] = _WINDOWED
            yield from works.items()

    def _heads(self, heads: Heads) -> Iterator[tuple[str, Work | Unknown]]:
        hidden, width, qkv, out = self.widths.hidden, heads.width, self.gemms(op.QKV), self.gemms(op.OUT)
        queries, keys = heads.queries // self.shards, max(heads.keys // self.shards, 1)
        if len(qkv) in (1, 3) and len(out) == 1:
            projected = ((1 + heads.has_gate) * queries + 2 * keys) * width
            yield op.QKV, self._work(op.QKV, [(qkv, [_Matrix(hidden, projected)])])
            yield op.OUT, self._work(op.OUT, [(out, [_Matrix(queries * width, hidden)])])
            yield op.ATTENTION, self._attention_work(queries * 2 * width, keys * 2 * width)

    def _latent(self, latent: Latent) -> Iterator[tuple[str, Work | Unknown]]:
        """A decode leaves the cache compressed, and widens its queries and outputs instead: one more GEMM each."""
        hidden, heads, rank = self.widths.hidden, latent.heads // self.shards, latent.kv_rank
        qkv, out = self.gemms(op.QKV), self.gemms(op.OUT)
        query, cached = latent.plain_width + latent.rotary_width, rank + latent.rotary_width
        compress = [_Matrix(hidden, latent.query_rank + cached), _Matrix(latent.query_rank or hidden, heads * query)]
        project = _Matrix(heads * latent.value_width, hidden)
        usual = (3, 4) if latent.query_rank else (3,)  # the two compressing GEMMs may be one
        if len(qkv) in usual and len(out) == 2 and not self.load.prefill_squares:
            to_keys, to_values = _Matrix(latent.plain_width, rank, heads), _Matrix(rank, latent.value_width, heads)
            yield op.QKV, self._work(op.QKV, [(qkv[:-1], compress), (qkv[-1:], [to_keys])])
            yield op.OUT, self._work(op.OUT, [(out[:1], [to_values]), (out[1:], [project])])
            yield op.ATTENTION, self._attention_work(heads * (cached + rank), cached)
        elif len(qkv) in usual and len(out) == 1 and self.load.context == self.load.tokens:
            widen = _Matrix(rank, heads * (latent.plain_width + latent.value_width))
            yield op.QKV, self._work(op.QKV, [(qkv, [*compress, widen])])
            yield op.OUT, self._work(op.OUT, [(out, [project])])
            yield op.ATTENTION, self._attention_work(*[heads * (query + latent.value_width)] * 2)

    def _linear(self, linear: Linear) -> Iterator[tuple[str, Work | Unknown]]:
        hidden, projected = self.widths.hidden, 2 * sum(linear) / self.shards  # q and k, v and z, b and a
        if len(out := self.gemms(op.OUT)) == 1:
            yield op.QKV, self._work(op.QKV, [(self.gemms(op.QKV), [_Matrix(hidden, projected)])])
            yield op.OUT, self._work(op.OUT, [(out, [_Matrix(linear.values / self.shards, hidden)])])

    def _attention_work(self, query_widths: int, cached_widths: int) -> Work | Unknown:
        """The widths are of queries and outputs, and of keys and values, summed over the heads."""
        load, kernels = self.load, self.kernels(op.ATTENTION, op.ROPE)
        if any(one.sign in HEAVY for one in kernels):
            return UNUSUAL  # attention by hand multiplies what a mask then drops
        if not (load.context and load.attended and load.attended >= load.prefill_squares):
            return _NO_CONTEXT
        if not (cache := names.cache_type_of([one.name for one in kernels])):
            return _NO_TYPES
        moved = load.context * cached_widths * cache.weight_bytes + load.tokens * query_widths * _ACTIVATION_BYTES
        return Work({cache.math: query_widths * (2 * load.attended - load.prefill_squares)}, moved)

    def mlp(self) -> Iterator[tuple[str, Work | Unknown]]:
        hidden, moe, up, down = self.widths.hidden, self.widths.moe, self.gemms(op.UP), self.gemms(op.DOWN)
        if self.widths.inner and len(down) == 1:
            inner = self.widths.inner / self.shards
            if matrices := self._up_matrices(len(up)):
                yield op.UP, self._work(op.UP, [(up, [_Matrix(hidden, matrices * inner)])])
            yield op.DOWN, self._work(op.DOWN, [(down, [_Matrix(inner, hidden)])])
        if not (moe and self.widths.is_gated and self.gemms(op.EXPERTS)):
            return
        shared, inner = self.gemms(op.SHARED_EXPERT), moe.shared_inner / self.shards
        is_fused = any(names.gates(one.name) for one in self.kernels(op.SHARED_EXPERT) if one.sign is Sign.ACTIVATION)
        if len(shared) == (2 if is_fused else 3) and inner:
            matrices_of_shared = [_Matrix(hidden, 2 * inner), _Matrix(inner, hidden)]
            yield op.SHARED_EXPERT, self._work(op.SHARED_EXPERT, [(shared, matrices_of_shared)])
        if shared or not inner:  # else the shared expert may run among the others
            types, weights = self._types(op.EXPERTS, self.gemms(op.EXPERTS)), 3 * hidden * moe.inner / self.shards
            work = types and experts_work(self.load.tokens, hidden, moe.experts, moe.chosen, weights, types)
            yield op.EXPERTS, work or _NO_TYPES

    def _up_matrices(self, gemms: int) -> int | None:
        """Two where there is a gate."""
        activation = [one for one in self.kernels(op.ACTIVATION) if one.sign is Sign.ACTIVATION]
        if gemms == 2 or any(names.gates(one.name) for one in activation):
            return 2
        stands_alone = len(activation) == 1 == len(self.kernels(op.ACTIVATION))
        return 1 if stands_alone else 2 if self.widths.is_gated else None

    def _work(self, operator: str, products: _Products) -> Work | Unknown:
        works = []
        for kernels, matrices in products:
            if not (types := self._types(operator, kernels)):
                return _NO_TYPES
            works += [gemm_work(self.load.tokens, one.outputs, one.inputs, types, one.copies) for one in matrices]
        return total(works)

    def _types(self, operator: str, gemms: list[Position]) -> NumberType | None:
        """Engines also quantise at load time, so the kernels' names come before the config."""
        named, widths = {names.number_type_of(one.name) for one in gemms} - {None}, self.widths
        if named:
            types = named.pop() if len(named) == 1 else None
            if types and not types.weight_bytes:  # weights alone are quantised, to a width that the name leaves open
                return types._replace(weight_bytes=widths.quantised_bytes) if widths.quantised_bytes else None
            return types
        if not gemms:
            return None
        first = self.positions.index(gemms[0])
        nearby = [*self.positions[max(first - 1, 0) : first], *self.kernels(operator)]
        if any(Sign.QUANTIZE in names.signs_of(one.name) for one in nearby):
            is_fp8 = widths.quantisation == "fp8" and any(one.sign is Sign.QUANTIZE for one in nearby)
            return names.FP8 if is_fp8 else None
        return names.BITS_16 if widths.is_16_bit and not widths.quantisation else None
