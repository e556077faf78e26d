"""Which kernels exchange data with other GPUs."""

import re

import pytest

from layertrack.evidence.names import is_communication, waits_for_ranks


@pytest.mark.parametrize(
    "name",
    [
        "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "void deep_ep::internode_ll::dispatch<true, 3>(void*)",
        "_ZN7deep_ep9intranode7combineEv",
        "void dpsk::ep::internode::combine<8>(int4*)",
        "moeA2ADispatchKernel",
        "moeA2ACombineKernel",
        "void mori::moe::EpDispatchIntraNodeKernel<float>(Args)",
        "userbuffers_fp16_sum_inplace_gpu_mc_rs",
        "nvlink_push_kernel",
        "oneccl_broadcast_pcie",
        "void c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
        "void flashinfer::ulysses_a2a_kernel<half, 8>(half*)",
        "ipc_rsag_push_kernel",
    ],
)
def test_exchanges(name):
    assert is_communication(name) and waits_for_ranks(name)


@pytest.mark.parametrize(
    "name",
    [
        "deepep_permute_triton_kernel",
        "deepep_post_reorder_triton_kernel",
        "triton_poi_fused_all_reduce_0",
        "void deep_ep::layout::get_dispatch_layout<256>(long const*)",
        "flash_fwd_splitkv_combine_kernel",
        "prepDispatchKernel",
    ],
)
def test_local_work_with_a_like_name(name):
    assert not is_communication(name) and not waits_for_ranks(name)


def test_waiting_and_exchanging_do_not_always_go_together():
    names = ["void deep_ep::combine_reduce_epilogue_impl<8>()", "void deep_gemm::sm100_fp8_fp4_mega_moe_impl<8>()"]
    assert [(is_communication(name), waits_for_ranks(name)) for name in names] == [(True, False), (False, True)]


def test_a_pattern_adds_to_the_known_names():
    also = re.compile("^swap_tokens|fused_all_reduce")
    names = ["swap_tokens_kernel", "triton_poi_fused_all_reduce_0", "ncclKernel_SendRecv", "gemm"]
    assert [is_communication(name, also) for name in names] == [True, True, True, False]
