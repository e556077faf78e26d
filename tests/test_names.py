"""What kernels' names say: their work, and their number types."""

import pytest

from layertrack.evidence import names
from layertrack.evidence.names import Math, Sign

SIGNS = {
    Sign.ATTENTION: [
        "void flash::flash_fwd_kernel<128, 64>(Params)",
        "_ZN3lib6kentryILi2ENS_13FmhaFwdKernelIfEEEEv",
        "_fwd_kernel",
        "_fwd_grouped_kernel_stage1",
        "_fwd_grouped_kernel_stage1_rope",
        "void flashinfer::BatchPrefillWithRaggedKVCacheKernel<128>(Params)",
        "void flashinfer::PrefillWithKVCacheKernel<128>(Params)",
        "kernel_mha",
        "_ZN5aiter32pa_bf16_pertokenFp8_gqa16_2tg_4wE",
    ],
    Sign.RECURRENCE: ["chunk_scaled_dot_kkt_fwd_kernel", "recompute_w_u_fwd_kernel", "_state_passing_fwd_kernel"],
    Sign.INDEXER: ["void deep_gemm::sm90_fp8_paged_mqa_logits<1, 64>(int)", "void vllm::topKPerRowDecode<512>(int*)"],
    Sign.CONVOLUTION: ["volta_scudnn_128x64_relu_medium_nn_v1", "sm80_xmma_fprop_implicit_gemm_f16f16"],
    Sign.GEMM: ["Custom_Cijk_Alik_Bljk_BBS", "void deep_gemm::fp8_gemm_kernel<4096u, (deep_gemm::GemmType)0>(float*)"],
    Sign.EXPERT_GEMM: ["fused_moe_kernel", "void deep_gemm::fp8_gemm_kernel<4096u, (deep_gemm::GemmType)2>(float*)"],
    Sign.ROUTING: ["void moe::topkGatingSoftmax<8>(float*)", "_finalize_matmul_scatter_bf16"],
    Sign.CACHE: ["void vllm::reshape_and_cache_flash_kernel<half>(half*)", "_fwd_kernel_destindex_copy_kv"],
    Sign.NORM: ["std::enable_if<(8>0), void>::type ops::rms_norm<half>(half*)", "_ZN3lib14rmsnorm_kernelILi256EEEv"],
    Sign.ACTIVATION: ["triton_poi_fused_addmm_gelu_3"],
    Sign.QUANTIZE: ["void deep_gemm::transpose_and_pack_fp32_into_ue8m0<512>(float*)"],
    Sign.NONE: ["_Z", "_fwd_kernel_apply_penalty", "convert_kernel", "void cub::DeviceScanKernel<int>(int*)"],
}


@pytest.mark.parametrize(("sign", "name"), [(sign, name) for sign, own in SIGNS.items() for name in own])
def test_labels_and_figures_read_a_name_alike(sign, name):
    assert names.signs_of(name)[0] is sign
    assert names.is_attention(name) == (sign is Sign.ATTENTION)
    assert names.mixes_tokens(name) == (sign in (Sign.ATTENTION, Sign.RECURRENCE, Sign.CONVOLUTION))


@pytest.mark.parametrize(
    ("name", "math", "weight_bytes"),
    [
        ("nvjet_sm103_tst_64x16_64x16_4x1_v_bz_TNT", Math.BITS_16, 2),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT64x16x256", Math.BITS_16, 2),
        ("ampere_bf16_s16816gemm_bf16_128x256_ldg8_f2f_stages_64x3_tn", Math.BITS_16, 2),
        ("cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64_32x6_nn_align8", Math.BITS_16, 2),
        ("Cijk_Alik_Bljk_F8BS_BH_Bias_MT64x16x256", Math.FP8, 1),
        ("nvjet_qqtst_192x192_128x4_2x1_v_bz_coopB_TNN", Math.FP8, 1),
        ("void cutlass_3x_gemm<cutlass::float_e4m3_t, cutlass::bfloat16_t>()", Math.FP8, 1),
        ("sm90_xmma_gemm_i8i8_i8i32_f32_tn_n", Math.INT8, 1),
        ("GemmUniversal<cutlass::float_e2m1_t, cutlass::float_ue4m3_t, bfloat16_t>", Math.FP4, 0.56),
        ("bmm_Bfloat16_MxE2m1MxE4m3_Fp32_t128x16x256u2", Math.FP8, 0.53),
        ("_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1", Math.BITS_16, 0.53),
        ("void marlin::Marlin<__nv_bfloat16, 256>(int4 const*)", Math.BITS_16, 0),
        ("ampere_sgemm_128x64_tn", Math.FP32, 4),
        ("cutlass_80_tensorop_s1688gemm_128x128_16x5_tn_align4", Math.FP32, 4),
    ],
)
def test_a_gemms_number_type(name, math, weight_bytes):
    assert names.number_type_of(name)[:2] == (math, weight_bytes)


@pytest.mark.parametrize(
    "name", ["matmul_kernel", "_ZN2ck11kernel_gemmIS7_S8_EEv", "void gemm_half_q_half_kernel<8>(half const*)"]
)
def test_a_16_bit_input_does_not_tell_the_weights(name):
    assert names.number_type_of(name) is None


@pytest.mark.parametrize(
    ("kernels", "value_bytes"),
    [
        (["reshape_and_cache_flash_kernel<__nv_bfloat16, __nv_bfloat16, (vllm::Fp8KVCacheDataType)0>"], 2),
        (["reshape_and_cache_flash_kernel<__nv_bfloat16, unsigned char, (vllm::Fp8KVCacheDataType)1>"], 1),
        (["fmhaSm100aKernel_QkvE4m3OBfloat16H64PagedKv"], 1),
        (["rotary_embedding_kernel<c10::BFloat16>", "store_kvcache", "_fwd_grouped_kernel_stage1"], None),
    ],
)
def test_the_caches_number_type(kernels, value_bytes):
    found = names.cache_type_of(kernels)
    assert (found and found.weight_bytes) == value_bytes
