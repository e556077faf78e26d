"""What a kernel's name says that it does, by words that libraries have in common."""

from __future__ import annotations

import re
from enum import Enum
from functools import cache

from layertrack.analysis.names import parse


class Sign(Enum):
    GEMM = "gemm"
    ATTENTION = "attention"  # whatever mixes tokens
    EXPERT_GEMM = "expert gemm"
    ROUTING = "routing"
    NORM = "norm"
    NORM_STEP = "norm step"  # one of the kernels of an unfused norm
    COMMUNICATION = "communication"
    ROPE = "rope"
    CACHE = "cache"
    ACTIVATION = "activation"
    SOFTMAX = "softmax"
    QUANTIZE = "quantize"
    COPY = "copy"
    REDUCTION = "reduction"  # a compiler's, whose name says no more: triton_red_fused_7
    NONE = "none"


HEAVY = (Sign.GEMM, Sign.EXPERT_GEMM)
_ROLES = {
    Sign.GEMM: "gemm",
    Sign.ATTENTION: "attention",
    Sign.EXPERT_GEMM: "experts",
    Sign.ROUTING: "experts",
    Sign.NORM: "norm",
    Sign.NORM_STEP: "norm",
    Sign.COMMUNICATION: "communication",
}
_GEMM = (
    r"gemm|gemv|matmul|nvjet|^cijk_|(?<![a-z])(?:b|add|badd)?mm(?![a-z])|xmma|wvsplitk|llmm|marlin|machete"
    r"|splitkreduce|^triton_tem|lora_(?:shrink|expand)|[sb]gmv"
)
_EXPERTS = r"moe|expert|matmul_ogs"
# In order: reshape_and_cache_flash is no attention, and topkGatingSoftmax is routing.
_PATTERNS = {
    Sign.ROPE: r"rotary|(?<!p)rope(?!r)",
    Sign.CACHE: r"and_cache|store_?kv|set_\w*kv|copy_kv|append_?paged",
    # PagedKVCacheKernel, flash_fwd, fused_recurrent_gated_delta_rule, _causal_conv1d_update, _selective_scan_update
    Sign.ATTENTION: r"attention|attn|fmha|flash(?!infer)|sdpa|pagedkv|(?<![a-z])mla(?![a-z])|mergestate|merge_state"
    r"|mamba|(?<![a-z])(?:ssm|gdn|kda|wkv)(?![a-z])|selective_s|delta_rule|causal_conv|fused_recurrent"
    r"|chunk_(?:scan|state|fwd)",
    Sign.EXPERT_GEMM: rf"^(?=.*(?:{_EXPERTS}|grouped))(?=.*(?:{_GEMM}))(?!.*finalize)|fused_moe_kernel|fmoe",
    Sign.GEMM: rf"^(?!.*finalize).*?(?:{_GEMM})",
    Sign.ROUTING: rf"{_EXPERTS}|rout(?:ing|er)|top_?k|finalize_matmul",
    Sign.NORM: r"norm(?!al)|rsqrt(?!_kernel)|(?<![a-z])rms(?![a-z])",
    Sign.NORM_STEP: r"pow_tensor_scalar|meanops|rsqrt_kernel|rowwisemoments",
    Sign.ACTIVATION: r"silu|gelu|relu|swiglu|geglu|act_and_mul|activation",
    Sign.SOFTMAX: r"softmax",
    Sign.QUANTIZE: r"quant|cvt_",
    Sign.COPY: r"^mem(?:cpy|set)|copy",
    Sign.REDUCTION: r"^triton_(?:red|per)",
}
_REGEXES = {sign: re.compile(pattern) for sign, pattern in _PATTERNS.items()}
# Inductor names a small kernel after the operators around it: triton_poi_fused_addmm_gelu_3 multiplies no matrices.
_SMALL_COMPILED = re.compile(r"triton_(?:poi|red|per)")
_OF_SMALL_COMPILED = (Sign.NORM, Sign.ACTIVATION, Sign.SOFTMAX, Sign.REDUCTION)


def role_of(sign: Sign) -> str:
    return _ROLES.get(sign, "other")


@cache
def signs_of(name: str) -> tuple[Sign, ...]:
    """The most telling first. A fused kernel has several."""
    parsed = parse(name)
    possible = _OF_SMALL_COMPILED if _SMALL_COMPILED.match(name) else _REGEXES
    for text in (parsed.subject.lower(), " ".join(parsed.namespaces).lower()):
        if signs := tuple(sign for sign in possible if _REGEXES[sign].search(text)):
            return signs
    return (Sign.NONE,)
