"""The widths of a model's weights, as its config states them. What it leaves open is None."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from layertrack.evidence.config.files import Section, whole_number

# Each of these says that attention is not the same in every layer, or has weights that the usual fields do not count.
_UNUSUAL_ATTENTION = re.compile(
    r"kv_shared|global_head|global_key_value|swa_(?:num|head|v_head)|k_eq_v|cross_attention_layers|use_cla|block_configs"
    r"|index_topk|compress_ratio|o_lora|multi_query|num_kv_heads|query_groups|kv_channels|attention_head_dim|per_layer"
    r"|sparse_attention|attention_other"
)
_UNUSUAL_MLP = re.compile(r"block_configs|double_wide|latent_size|zero_expert|ffn_hidden_size|adjust_ff|lru_width")
_GATED_QUERIES = re.compile(r"qwen3_(?:next|5)|minicpm5_moe")  # their query projection also makes the output's gate
_GATED_ACTIVATION = re.compile(r"silu|swish|glu")
_WINDOWS = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size", "attention_chunk_size")
_WEIGHT_BYTES = {"fp8": 1, "fbgemm_fp8": 1, "mxfp4": 0.53}  # with the scales


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    has_gate: bool


class Latent(NamedTuple):
    heads: int
    query_rank: int  # 0 where queries are not compressed
    kv_rank: int
    plain_width: int  # of a query, apart from its rotary part
    rotary_width: int
    value_width: int


class Linear(NamedTuple):
    """Gated DeltaNet. Each is all the heads together."""

    keys: int
    values: int
    value_heads: int


class Moe(NamedTuple):
    experts: int
    chosen: int
    inner: int
    shared_inner: int


class Widths(NamedTuple):
    hidden: int
    attention: Heads | Latent | None
    linear: Linear | None
    inner: int | None
    is_gated: bool  # if not, the kernels may still show a gate
    moe: Moe | None
    window: int | None
    full_layers: frozenset[int]  # those that the window does not hold for
    is_16_bit: bool  # the type of its activations, and of weights that are not quantised
    quantisation: str | None
    quantised_bytes: float | None  # for each weight


def widths_of(sections: Sequence[Section]) -> Widths | None:
    """`sections` are the stack's own and the whole file, where a multimodal model states its number types."""
    own, stated = sections[0], sections[-1] | {key: value for key, value in sections[0].items() if value is not None}
    if not (hidden := _number(own, "hidden_size")):
        return None
    set_keys = " ".join(key for key, value in own.items() if value)
    has_plain_mlp, types = not _UNUSUAL_MLP.search(set_keys), own.get("layer_types")
    window = None if own.get("use_sliding_window") is False else _number(own, *_WINDOWS)
    quantisation = stated.get("quantization_config")
    attention = _latent(own) if own.get("kv_lora_rank") else _heads(own, hidden)
    inner = _number(own, "intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    return Widths(
        hidden,
        None if _UNUSUAL_ATTENTION.search(set_keys) else attention,
        _linear(own),
        inner if has_plain_mlp else None,
        bool(_GATED_ACTIVATION.search(str(own.get("hidden_act") or own.get("hidden_activation")))),
        _moe(own) if has_plain_mlp else None,
        window,
        frozenset(at for at, kind in enumerate(types if isinstance(types, list) else ()) if kind == "full_attention"),
        "float16" in str(stated.get("dtype") or stated.get("torch_dtype")),
        str(quantisation.get("quant_method")) if isinstance(quantisation, dict) else None,
        _quantised_bytes(quantisation) if isinstance(quantisation, dict) else None,
    )


def _number(section: Section, *keys: str) -> int | None:
    return next((number for key in keys if (number := whole_number(section.get(key)))), None)


def _heads(section: Section, hidden: int) -> Heads | None:
    if not (queries := _number(section, "num_attention_heads")):
        return None
    keys = _number(section, "num_key_value_heads") if section.get("num_key_value_heads") else queries
    width = _number(section, "head_dim") or hidden // queries
    has_gate = section.get("attn_output_gate", bool(_GATED_QUERIES.match(str(section.get("model_type")))))
    is_even = _number(section, "v_head_dim") in (None, width)
    return Heads(queries, keys, width, bool(has_gate)) if keys and width and is_even else None


def _latent(section: Section) -> Latent | None:
    keys = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    heads, *rest = (_number(section, key) or 0 for key in keys)
    return Latent(heads, _number(section, "q_lora_rank") or 0, *rest) if heads and all(rest) else None


def _linear(section: Section) -> Linear | None:
    keys = "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim"
    key_heads, key_width, value_heads, value_width = (_number(section, key) or 0 for key in keys)
    found = Linear(key_heads * key_width, value_heads * value_width, value_heads)
    return found if all(found) else None


def _moe(section: Section) -> Moe | None:
    experts = _number(section, "n_routed_experts", "num_experts", "num_local_experts")
    chosen = _number(section, "num_experts_per_tok", "experts_per_token")
    inner = _number(section, "moe_intermediate_size", "intermediate_size")
    if not (experts and chosen and inner and chosen <= experts):
        return None
    shared_experts = _number(section, "n_shared_experts", "num_shared_experts") or 0
    shared_inner = _number(section, "shared_expert_intermediate_size", "shared_intermediate_size")
    return Moe(experts, chosen, inner, shared_inner or inner * shared_experts)


def _quantised_bytes(quantisation: Section) -> float | None:
    groups = quantisation.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    schemes = [group.get("weights") for group in listed if isinstance(group, dict)]
    stated = {_bytes_in(scheme) for scheme in schemes or [quantisation] if isinstance(scheme, dict)}
    return _WEIGHT_BYTES.get(str(quantisation.get("quant_method"))) or (stated.pop() if len(stated) == 1 else None)


def _bytes_in(scheme: Section) -> float | None:
    """A group of weights shares a scale: of one byte in NVFP4 and MXFP4, else of two."""
    bits, group = _number(scheme, "num_bits", "bits", "w_bit"), _number(scheme, "group_size", "q_group_size")
    scale_bytes = 1 if scheme.get("type") == "float" and bits == 4 else 2
    return bits / 8 + (scale_bytes / group if group else 0) if bits else None
