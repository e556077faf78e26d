"""What a kernel's name says that it does, by words that libraries have in common. No other module judges a name.

No name finds a layer, so traces with opaque names are labelled too. Names break ties, set light kernels apart from
a layer's work, and tell its operators.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import NamedTuple

from layertrack.kernel_names import parse


class Sign(Enum):
    GEMM = "gemm"
    ATTENTION = "attention"
    RECURRENCE = "recurrence"  # whatever else mixes tokens: linear attention, Mamba
    INDEXER = "indexer"  # chooses the tokens that sparse attention reads
    CONVOLUTION = "convolution"
    EXPERT_GEMM = "expert gemm"
    ROUTING = "routing"
    NORM = "norm"
    NORM_STEP = "norm step"  # one of the kernels of an unfused norm
    COMMUNICATION = "communication"
    ROPE = "rope"
    ROPE_STEP = "rope step"  # the one kernel that only an unfused rotary embedding has
    CACHE = "cache"
    ACTIVATION = "activation"
    SOFTMAX = "softmax"
    QUANTIZE = "quantize"
    COPY = "copy"
    REDUCTION = "reduction"  # a compiler's, whose name says no more
    NONE = "none"


class Math(Enum):
    """The kind of arithmetic, each with its own peak."""

    FP32 = "fp32"
    BITS_16 = "16-bit"
    FP8 = "fp8"
    INT8 = "int8"
    FP4 = "fp4"


class NumberType(NamedTuple):
    math: Math
    weight_bytes: float  # with the scales; 0 where the name leaves it open
    input_bytes: float


FP32, BITS_16 = NumberType(Math.FP32, 4, 4), NumberType(Math.BITS_16, 2, 2)
FP8, INT8 = NumberType(Math.FP8, 1, 1), NumberType(Math.INT8, 1, 1)
HEAVY = (Sign.GEMM, Sign.EXPERT_GEMM)
MIXING = (Sign.ATTENTION, Sign.RECURRENCE)
_ROLES = {
    Sign.GEMM: "gemm",
    Sign.CONVOLUTION: "gemm",
    Sign.ATTENTION: "attention",
    Sign.RECURRENCE: "attention",
    Sign.INDEXER: "attention",
    Sign.EXPERT_GEMM: "experts",
    Sign.ROUTING: "experts",
    Sign.NORM: "norm",
    Sign.NORM_STEP: "norm",
    Sign.COMMUNICATION: "communication",
}
# nvjet_tst_64x8_64x16_4x1_v_bz_TNT, Custom_Cijk_Alik_Bljk_BBS, bmm_Bfloat16_MxE2m1, wvSplitK_hf_sml_, Marlin,
# splitKreduce_kernel, triton_tem_fused_addmm_2, _lora_shrink_kernel, _w8a8_block_fp8_matmul
_GEMM = (
    r"gemm|gemv|matmul|nvjet|(?<![a-z])cijk_|(?<![a-z])(?:b|add|badd)?mm(?![a-z])|xmma|wvsplitk|llmm|marlin|machete"
    r"|splitkreduce|^triton_tem|lora_(?:shrink|expand)|[sb]gmv"
)
_EXPERTS = r"moe|expert|matmul_ogs"
# Each is tried on the name's subject in lower case. The first that matches tells most: reshape_and_cache_flash is no
# attention, and topkGatingSoftmax is routing.
_PATTERNS = {
    # rotary_embedding_kernel, fused_rope_store_kernel; not the attention kernel _fwd_grouped_kernel_stage1_rope
    Sign.ROPE: r"rotary|(?<!p)(?<!stage1_)rope(?!r)",
    # reshape_and_cache_flash_kernel, store_kvcache, set_mla_kv_buffer_kernel, _fwd_kernel_destindex_copy_kv,
    # AppendPagedKVCacheKernel
    Sign.CACHE: r"and_cache|store_?kv|set_\w*kv|copy_kv|append_?paged",
    # sm90_fp8_paged_mqa_logits, topKPerRowDecode
    Sign.INDEXER: r"mqa_logits|topkperrow|top_k_per_row",
    # kernel_unified_attention_2d, attn_fwd, fmhaSm100fKernel, flash_fwd_kernel, kernel_mha, mla_dec_stage1,
    # BatchDecodeWithPagedKVCacheKernel, BatchPrefillWithRaggedKVCacheKernel, pa_bf16_pertokenFp8_gqa16,
    # SGLang's _fwd_kernel and _fwd_grouped_kernel_stage1, and what joins their splits: MergeStates, reduce_segments
    Sign.ATTENTION: r"attention|attn|fmha|flash(?!infer)|sdpa|(?<![a-z])m[hl]a(?![a-z])|pagedkv"
    r"|(?:prefill|decode)with\w*kv|^pa_(?:bf16|fp16|fp8|a16|decode)|merge_?state|^reduce_segments"
    r"|^_fwd_(?:grouped_)?kernel(?:_stage\d|_aligned|_unified|_\d|$)",
    # fused_recurrent_gated_delta_rule, _causal_conv1d_update_kernel, selective_scan_fwd_kernel, fused_gdn_gating,
    # _chunk_scan_fwd_kernel, chunk_scaled_dot_kkt_fwd_kernel, recompute_w_u_fwd_kernel, _state_passing_fwd_kernel,
    # chunk_local_cumsum_scalar_kernel, solve_tril_16x16_kernel, _bmm_chunk_fwd_kernel
    Sign.RECURRENCE: r"mamba|(?<![a-z])(?:ssm|gdn|kda)(?![a-z])|(?<![a-z])r?wkv|selective_s|delta_?rule|causal_conv"
    r"|recurren|chunk_(?:scan|state|fwd|bwd|scaled_dot|local_cumsum|cumsum|gla)|recompute_w_u|state_passing"
    r"|solve_tril|merge_16x16_to",
    # kernel_grouped_conv_fwd_xdl_cshuffle, implicit_convolve_sgemm, sm80_xmma_fprop_implicit_gemm, igemm_fwd_gtcx3,
    # miopenSp3AsmConv, volta_scudnn_128x64_relu_medium_nn_v1; not convert_kernel
    Sign.CONVOLUTION: r"conv(?!er[ts])|fprop|implicit_gemm|^igemm_|winograd|im2col|vol2col|[a-z\d]cudnn_(?:\d|fp16)",
    # kernel_moe_gemm, _matmul_ogs_NNT_bf16xbf16xmxfp4, fused_moe_kernel, fmoe_bf16_g1u1, sm100_fp8_fp4_mega_moe_impl
    Sign.EXPERT_GEMM: rf"^(?=.*(?:{_EXPERTS}|grouped))(?=.*(?:{_GEMM}))(?!.*finalize)|fused_moe_kernel|fmoe|mega_moe",
    Sign.GEMM: rf"^(?!.*finalize).*?(?:{_GEMM})",
    # moe_align_block_size_kernel, routingIndicesHistogramKernel, grouped_topk_kernel, _finalize_matmul_scatter
    Sign.ROUTING: rf"{_EXPERTS}|rout(?:ing|er)|top_?k(?!_?per_?row)|finalize_matmul",
    # fused_add_rms_norm_kernel, triton_red_fused_add_mean_mul_pow_rsqrt_2, bn_fw_tr_1C11_kernel_NCHW; not normal_kernel
    Sign.NORM: r"norm(?!al)|rsqrt(?!_kernel|$)|(?<![a-z])(?:rms|bn_[fb]w)(?![a-z])",
    # pow_tensor_scalar_kernel_impl, reduce_kernel<MeanOps>, rsqrt_kernel_cuda, RowwiseMomentsCUDAKernel
    Sign.NORM_STEP: r"pow_tensor_scalar|meanops|rsqrt(?:_kernel|$)|rowwisemoments",
    # neg_kernel_cuda
    Sign.ROPE_STEP: r"^neg_kernel",
    # act_and_mul_kernel, GeluCUDAKernelImpl, silu_mul_cvt_fp16_to_fp4
    Sign.ACTIVATION: r"silu|gelu|relu|swiglu|geglu|act_and_mul|activation",
    # cunn_SoftMaxForward
    Sign.SOFTMAX: r"softmax",
    # per_token_group_quant_fp8, cvt_fp16_to_fp4, transpose_and_pack_fp32_into_ue8m0
    Sign.QUANTIZE: r"quant|cvt_|into_ue8m0",
    # Memset (Device), direct_copy_kernel_cuda, CatArrayBatchedCopy
    Sign.COPY: r"^mem(?:cpy|set)|copy",
    # triton_red_fused_7
    Sign.REDUCTION: r"^triton_(?:red|per)",
}
_REGEXES = {sign: re.compile(pattern) for sign, pattern in _PATTERNS.items()}
# A namespace may tell where the function does not, but these libraries have other kernels too.
_LIBRARIES = re.compile(r"fbgemm|deep_gemm")
# Inductor names a small kernel after the operators around it: triton_poi_fused_addmm_gelu_3 multiplies no matrices.
_SMALL_COMPILED = re.compile(r"triton_(?:poi|red|per)")
_OF_SMALL_COMPILED = (Sign.NORM, Sign.ACTIVATION, Sign.SOFTMAX, Sign.REDUCTION)


def _finder(pattern: str) -> Callable[[str], bool]:
    search = re.compile(pattern).search
    return cache(lambda name: bool(search(name)))


# The patterns below are tried on the whole name.
# A GEMM over groups of rows: fp8_gemm_kernel<..., (deep_gemm::GemmType)2>, GemmUniversal<GroupProblemShape<...>>
_GROUPED = re.compile(r"GemmType\)[12]|GroupProblemShape")
# splitKreduce_kernel, Cijk_SB_BiasS_PostGSU4, _gemm_a16w16_reduce_kernel, _lora_expand_kernel
finishes_a_gemm = _finder(r"(?i)splitkreduce|PostGSU|gemm\w*_reduce_kernel|lora_(?:shrink|expand)|[sb]gmv")
# BatchMLAPageAttentionHopperKernel, flash_fwd_splitkv_mla_kernel, fmhaSm100fKernel_QkvE4m3OBfloat16HQk576HV512
is_latent_attention = _finder(r"MLA|(?<![a-z])[mM]la(?![a-z])|HQk576")
# An activation that also multiplies by the other half of its input: act_and_mul_kernel, triton_poi_fused_mul_silu_1
_GATES = re.compile(r"(?i)_mul|glu")
# indexFuncLargeIndex, which is index_add_
adds_by_index = _finder(r"indexFunc|index_add|scatter_add")
# ncclDevKernel_AllGather_RING_LL, oneccl_allreduce, vllm::cross_device_reduce_1stage, multimem_all_reduce_kernel
_COMMUNICATION = re.compile(
    r"(?i)[nr]ccl|oneccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|all2all|send_?recv|cross_device_reduce"
    r"|nvshmem|mscclpp|quick_?reduce|userbuffers_|nvlink_push"
    # symmetric memory's barrier_kernel, FlashInfer's ulysses_a2a_kernel and ipc_rsag_push_kernel
    r"|(?<![a-z_])barrier_kernel|ulysses_a2a|ipc_rsag"
    # deep_ep::internode_ll::dispatch, dpsk::ep::internode::combine, moeA2ADispatchKernel, EpCombineIntraNodeKernel
    r"|deep_?ep(?!_)|dpsk(?:::|2)ep|a2a_?(?:dispatch|combine)|(?-i:Ep(?:Dispatch|Combine))"
)
# These only prepare an exchange, on their own GPU: triton_poi_fused_all_reduce_0, deep_ep::layout::get_dispatch_layout
_LOCAL_WORK = re.compile(r"triton_[a-z]{3}_fused|dispatch_layout")
# These unpack what has arrived: deep_ep::dispatch_copy_epilogue_impl, deep_ep::combine_reduce_epilogue_impl
_WAITS_FOR_NOBODY = re.compile(r"(?:dispatch_copy|combine_reduce)_epilogue")
# Launched twice under one name, to send and then to receive: deep_ep::internode_ll::dispatch
may_send_first = _finder(r"internode_ll\W*\d*(?:dispatch|combine)")
# The exchange and the experts in one kernel: deep_gemm::sm100_fp8_fp4_mega_moe_impl
_COMPUTES_AND_WAITS = re.compile(r"mega_moe")
# multimem_all_reduce_kernel, cross_device_reduce_2stage
sums_over_ranks = _finder(r"(?i)all_?reduce|cross_device_reduce|quick_?reduce")
# deep_ep::intranode::dispatch, moeA2ACombineKernel, ncclDevKernel_SendRecv
_ROUTES_TOKENS = re.compile(r"(?i)dispatch|combine|all_?to_?all|all2all|a2a|send_?recv|mega_moe")
# A GEMM's number types. The first that matches holds, since a quantised kernel also names its 16-bit output.
_FP8 = r"(?<![a-z\d])f8[_bhfsn]|fp8(?!kv)|float8|(?<!u)e4m3|e5m2"
_NUMBER_TYPES = {
    # Marlin<__nv_bfloat16, ...>, gemm_half_q_half_gptq_4bit_kernel, fused_moe_kernel_gptq_awq, tinygemm_m16n8k16_chunk
    r"marlin|machete|awq|gptq|w[48]a16|a16w[48]|w4a8|int4|4bit|tinygemm_m|mixed_?input|fpa_?intb": (Math.BITS_16, 0, 2),
    # _matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1, bmm_Bfloat16_MxE2m1Bfloat16_castBfloat16
    r"f(?:p)?16xmxfp4|mxe2m1bfloat16": (Math.BITS_16, 0.53, 2),
    # bmm_Bfloat16_MxE2m1MxE4m3_Fp32, sm100_fp8_fp4_gemm_1d1d_impl
    r"mxe2m1mxe4m3|fp8_fp4": (Math.FP8, 0.53, 1),
    # _gemm_afp4wfp4_kernel, f4gemm_bf16_per1x32Fp4, GemmUniversal<float_e2m1_t, float_ue8m0_t>
    r"mxfp4|mxe2m1|afp4wfp4|1x32fp4|e2m1.*ue8m0": (Math.FP4, 0.53, 0.53),
    # GemmUniversal<float_e2m1_t, float_ue4m3_t>, nvjet_sm100_ootst_128x128
    r"fp4|e2m1|nvjet_(?:sm\d+_)?oo": (Math.FP4, 0.56, 0.56),
    # deep_gemm::fp8_gemm_kernel, nvjet_qqtst_192x192, Cijk_Alik_Bljk_F8BS_BH, GridwiseMoeGemm<f8_fnuz_t>
    rf"{_FP8}|nvjet_(?:sm\d+_)?[qr]{{2}}": FP8,
    # cutlass_80_tensorop_i16832gemm_s8, sm90_xmma_gemm_i8i8_i8i32, Cijk_Alik_Bljk_I8II
    r"(?<!u)int8(?!_t)|i8i8|_i8ii|gemm_s8|i\d{4,5}gemm|cutlass_3x_gemm\w*<signed char": INT8,
    # ampere_sgemm_128x64_tn, sm80_xmma_gemm_f32f32_tf32f32, Cijk_Ailk_Bljk_SB_MT64x64, nvjet_sss_64x8
    r"(?<![a-z])sgemm|tf32|op_s1688gemm_\d|gemm_f32f32|cijk_\w{4}_\w{4}_s_?b_|nvjet_(?:sm\d+_)?sss": FP32,
    # nvjet_tst_64x8, Cijk_Alik_Bljk_BBS_BH, sm90_xmma_gemm_bf16bf16, ampere_fp16_s16816gemm,
    # bmm_Bfloat16_Bfloat16Bfloat16_Fp32, wvSplitK_hf_sml_
    r"nvjet_(?:sm\d+_)?[th]s[ths]_|cijk_\w{4}_\w{4}_(?:b[bs]s|h[hs]s|hb)_|gemm_(?:relu_)?b?fp?16"
    r"|(?:h|16_s)\d{3,6}gemm|s16816gemm|bfloat16bfloat16|wvsplitk_hf": BITS_16,
}
# The type of the keys and values, by the attention and cache kernels' names. Fp8KVCacheDataType 0 is no FP8.
_CACHE_TYPES = {
    r"fp4|e2m1|int8(?!_t)|int4": None,
    # fmhaSm100aKernel_QkvE4m3OBfloat16, FlashAttnFwdSm90<..., cutlass::float_e4m3_t>, and a kernel for the queries
    r"qkve4m3|cutlass::float_e4m3|scaled_fp8_quant": FP8,
    # reshape_and_cache_flash_kernel<..., (vllm::Fp8KVCacheDataType)1>, KernelTraits<__nv_bfloat16, __nv_fp8_e4m3>
    rf"kvcachedatatype(?:\)|e)[12]|{_FP8}": (Math.BITS_16, 1, 2),
    r"bfloat16|bf16|df16b|half|fp16": BITS_16,
}
# Of a kernel or a module: VocabParallelEmbedding, PatchEmbed, indexSelectLargeIndex, and since PyTorch 2.7
# vectorized_gather_kernel. A later pipeline stage has a rotary embedding too.
is_embedding = _finder(r"(?i)^(?!.*(?:rotary|rope(?!r))).*(?:embed|index_?select|vectorized_gather)")
# An embedding is one of the uses of these: vectorized_gather_kernel
_GATHERS = re.compile(r"(?i)(?<!all_)(?<!all)gather(?!topk)")
# PyTorch's own elementwise, reduction and torch.cat kernels, of which eager norms and optimisers consist
POINTWISE = re.compile(r"elementwise_kernel|\breduce_kernel|multi_tensor_apply|CatArrayBatchedCopy")
# reduce_kernel<ArgMaxOps>, TopKSamplingFromProbKernel; not upsample_bilinear2d
SAMPLER = re.compile(r"(?i)argmax|(?<!up)(?<!down)(?<!re)(?<!grid_)sampl")
# ncclDevKernel_SendRecv, between pipeline stages
HAND_OVER = re.compile(r"(?i)send_?recv|(?<![a-z])(?:send|recv)(?![a-z])")
# flash_bwd_kernel, computeWgradBOffsetsKernel. Inductor also puts "backward" in its forward kernels' names.
GRADIENT = re.compile(r"(?i)^(?!triton_(?:poi|red|per|tem)_).*(?:backward|bwd|[dw]grad|(?<![a-z])grad(?![a-z]))")
# nll_loss_forward_reduce_cuda_kernel_2d, liger_cross_entropy_kernel, ClassNLLCriterion_updateOutput
LOSS = re.compile(r"(?i)nll_loss|cross_?entropy|ClassNLL|xentropy")
# multi_tensor_apply_kernel<FusedAdamMathFunctor>, kOptimizer32bit2State, LAMBStage1Functor; not a lambda
OPTIMIZER = re.compile(r"(?i)adam|lamb(?!da)|sgd|muon|optimizer|multi_tensor_apply")
# rejection_greedy_sample_kernel, VerifyTreeGreedy, TreeSpeculativeSamplingTargetOnly, ChainSpeculativeSampling
ACCEPTS_DRAFTS = re.compile(r"(?i)rejection_\w*sample|verify_?(?:tree|greedy)|(?:Tree|Chain)SpeculativeSampling")
# eagle_step_slot_mapping_metadata_kernel, assign_draft_cache_locs
OF_A_DRAFT = re.compile(r"(?i)draft|eagle|speculativ")
# build_tree_efficient
BUILDS_DRAFT_TREE = re.compile(r"build_tree")
# eagle_prepare_next_token_padded_kernel
PREPARES_DRAFT = re.compile(r"eagle_prepare_")


@cache
def signs_of(name: str) -> tuple[Sign, ...]:
    """The most telling first. A fused kernel has several."""
    parsed = parse(name)
    possible = _OF_SMALL_COMPILED if _SMALL_COMPILED.match(name) else _REGEXES
    for text in (parsed.subject.lower(), _LIBRARIES.sub("", " ".join(parsed.namespaces).lower())):
        if signs := tuple(sign for sign in possible if _REGEXES[sign].search(text)):
            return (Sign.EXPERT_GEMM, *signs) if signs[0] is Sign.GEMM and _GROUPED.search(name) else signs
    return (Sign.NONE,)


def role_of(sign: Sign) -> str:
    return _ROLES.get(sign, "other")


def is_norm(name: str) -> bool:
    """Also where it is fused with other work, as in allreduce_fusion_rms_norm."""
    return Sign.NORM in signs_of(name)


def normalises(name: str) -> bool:
    """A norm, or the one kernel that only an unfused norm has: vectorized_elementwise_kernel<4, rsqrt_kernel_cuda>"""
    return is_norm(name) or "rsqrt" in name


def is_attention(name: str) -> bool:
    return signs_of(name)[0] is Sign.ATTENTION


def mixes_tokens(name: str) -> bool:
    """Or pixels."""
    return signs_of(name)[0] in (*MIXING, Sign.CONVOLUTION)


def is_light(name: str) -> bool:
    """Elementwise work or a reduction, by PyTorch or its compiler."""
    return bool(POINTWISE.search(name) or _SMALL_COMPILED.match(name))


def gates(name: str) -> bool:
    return bool(_GATES.search(parse(name).subject))


@cache
def is_communication(name: str, also: re.Pattern[str] | None = None) -> bool:
    """`also` is the user's --communication-regex."""
    return bool((also and also.search(name)) or (_COMMUNICATION.search(name) and not _LOCAL_WORK.search(name)))


@cache
def waits_for_ranks(name: str, also: re.Pattern[str] | None = None) -> bool:
    """Whether the kernel may last until other ranks have come to it."""
    if _COMPUTES_AND_WAITS.search(name) or (also and also.search(name)):
        return True
    return is_communication(name) and not _WAITS_FOR_NOBODY.search(name)


def routes_tokens(name: str) -> bool:
    """To the experts on other GPUs, or back."""
    return waits_for_ranks(name) and bool(_ROUTES_TOKENS.search(name))


def looks_up(name: str) -> bool:
    """A kernel that is, or may be, the look-up of tokens in an embedding."""
    return is_embedding(name) or bool(_GATHERS.search(name))


@cache
def number_type_of(gemm: str) -> NumberType | None:
    return _first_type(_NUMBER_TYPES, gemm)


def cache_type_of(kernels: Sequence[str]) -> NumberType | None:
    """Its `weight_bytes` are those of a key or a value."""
    telling = (name for name in kernels if not {Sign.ATTENTION, Sign.CACHE, Sign.QUANTIZE}.isdisjoint(signs_of(name)))
    return _first_type(_CACHE_TYPES, " ".join(telling))


def _first_type(types: Mapping[str, tuple[Math, float, float] | None], text: str) -> NumberType | None:
    found = next((own for pattern, own in types.items() if re.search(pattern, text.lower())), None)
    return NumberType(*found) if found else None
