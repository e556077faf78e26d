"""Which kernels exchange data with other GPUs."""

import re

import pytest

from layertrack.evidence.model import is_communication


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
    ],
)
def test_exchanges(name):
    assert is_communication(name)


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
    assert not is_communication(name)


def test_a_pattern_adds_to_the_known_names():
    also = re.compile("^swap_tokens|fused_all_reduce")
    names = ["swap_tokens_kernel", "triton_poi_fused_all_reduce_0", "ncclKernel_SendRecv", "gemm"]
    assert [is_communication(name, also) for name in names] == [True, True, True, False]
