"""The operator of each kernel: by its place, and by its module."""

import pytest

from layertrack.analysis.operators import Piece, operators_of
from layertrack.evidence.names import signs_of
from support.nested import Kernel, causal_lm, layers, module, record, with_paths
from support.timed import figures, run_of

KERNELS = {
    "norm": "rms_norm",
    "G": "nvjet_tst_64x8",
    "splitk": "splitKreduce_kernel",
    "quant": "per_token_group_quant_fp8",
    "rope": "rotary_embedding",
    "cache": "store_kvcache",
    "attn": "flash_fwd",
    "mla": "flash_fwd_mla_kernel",
    "conv": "_causal_conv1d_update_kernel",
    "delta": "fused_recurrent_gated_delta_rule",
    "softmax": "cunn_SoftMaxForward",
    "act": "silu_and_mul",
    "silu": "silu_kernel",
    "topk": "topkGatingSoftmax",
    "E": "fused_moe_kernel",
    "sum": "moe_sum_kernel",
    "index_add": "indexFuncLargeIndex",
    "nccl": "ncclDevKernel_AllReduce",
    "pow": "pow_tensor_scalar_kernel_impl",
    "mean": "void reduce_kernel<MeanOps>(int)",
    "rsqrt": "rsqrt_kernel_cuda",
    "neg": "neg_kernel_cuda",
    "cat": "CatArrayBatchedCopy",
    ".": "elementwise_kernel",
    "?": "mystery",
}
ATTENTION = "norm=norm G=qkv rope=rope cache=rope attn=attention G=out"
MLP = "norm=norm G=up act=activation G=down"
ROUTED = "topk=router E=experts act=experts E=experts sum=experts"
SHARED = "G=shared_expert act=shared_expert G=shared_expert"
UNFUSED_NORM = "pow=norm mean=norm .=norm rsqrt=norm .=norm .=norm"
# Each word is a kernel, its time if that matters, and its operator if it has one.
LAYERS = {
    "tensor parallel": f"{ATTENTION} nccl=communication {MLP} nccl=communication",
    "helpers": f"norm=norm quant=qkv G=qkv attn=attention quant=out G=out splitk=out {MLP} splitk=down",
    "unfused": f"{UNFUSED_NORM} G=qkv G=qkv G=qkv .=rope neg=rope cat=rope .=rope .=rope attn=attention G=out . "
    f"{UNFUSED_NORM} G=up silu=activation G=up .=activation G=down .",
    "attention by hand": f"norm=norm G=qkv G=attention .=attention softmax=attention G=attention G=out {MLP}",
    "unknown attention": f"norm=norm G=qkv rope=rope ?=attention G=out norm=norm G=router {ROUTED}",
    "two unknown kernels": f"norm=norm G=qkv ? ? G=out {MLP}",
    "latent": f"norm=norm G=qkv norm=norm G=qkv G=qkv rope=rope mla=attention G=out G=out {MLP}",
    "linear": f"norm=norm G=qkv G=qkv conv=attention .=attention delta=attention norm=norm G=out {MLP}",
    "cross-attention": f"{ATTENTION} norm=norm G=qkv G=qkv attn=attention G=out {MLP}",
    "gate before out": f"norm=norm G=qkv attn=attention G . G=out {MLP}",
    "shared expert first": f"{ATTENTION} norm=norm {SHARED} G:2=router {ROUTED}",
    "router first": f"{ATTENTION} norm=norm G:2=router {SHARED} {ROUTED}",
    "shared expert last": f"{ATTENTION} norm=norm G:2=router {ROUTED} {SHARED} G:1",
    "experts on plain GEMMs": f"{ATTENTION} norm=norm G=router topk=router G=experts G=experts sum=experts {SHARED}",
    "a loop over experts": f"{ATTENTION} norm=norm G=router topk=router "
    + "G=experts silu=experts G=experts .=experts G=experts index_add=experts " * 3
    + "G=shared_expert silu=shared_expert G=shared_expert .=shared_expert G=shared_expert",
    "parallel block": "norm=norm G=qkv attn=attention G=out G=up .=activation silu=activation G=down",
    "a power in GELU is no norm": "norm=norm G=qkv attn=attention G=out G pow . G",
    "adapters": f"{ATTENTION} norm=norm G:100 G:2 G:2 silu=activation G:100 G:2 G:2",
    "no names": "? ? ? ?",
}


def kind_of(folder, recording, *flags):
    return figures(folder, recording, *flags)["breakdown"][0]["kinds"][0]


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_place_and_name_give_the_operator(tmp_path, layer):
    words = [(word.partition("=")[0].partition(":"), word.partition("=")[2] or "other") for word in layer.split()]
    kernels = [Kernel(KERNELS[name], us=int(us or 10)) for (name, _, us), _ in words]
    kind = kind_of(tmp_path, run_of(lambda _: kernels, passes=1, depth=3))
    assert [kernel["operator"] for kernel in kind["kernels"]] == [operator for _, operator in words]
    assert sum(one["own_us"] for one in kind["operators"]) + kind["idle_us"] == pytest.approx(kind["wall_us"])


def test_an_unknown_attention_kernel_leaves_the_other_roles_alone(tmp_path):
    def roles(attention):
        names = ["rms_norm", "gemm", attention, "gemm", "rms_norm", "gemm", "topk", "gemm", "gemm"]
        return [(k["part"], k["role"]) for k in kind_of(tmp_path, run_of(lambda _: names))["kernels"]]

    known, unknown = roles("flash_fwd"), roles("mystery")
    assert known[-1] == ("mlp", "experts")
    assert unknown == [*known[:2], ("attention", "other"), *known[3:]]


def test_modules_name_kernels_whose_own_names_say_nothing(tmp_path):
    def block():
        projections = module("QKVParallelLinear", "k1"), module("RowParallelLinear", "k4")
        attention = module(
            "Attn", projections[0], module("Rotary", "k2"), module("RadixAttention", "k3"), projections[1]
        )
        mlp = module("MLP", module("Linear", "k5"), module("SiluAndMul", "k6"), module("Linear", "k7"))
        return module("Block", module("RMSNorm", "k0"), attention, module("RMSNorm", "k0"), mlp)

    kind = kind_of(tmp_path, record(causal_lm(*layers(block() for _ in range(3)))))
    assert (
        " ".join(kernel["operator"] for kernel in kind["kernels"])
        == "norm qkv rope attention out norm up activation down"
    )


def test_a_path_corrects_what_the_order_would_suggest(tmp_path):
    paths = {"attn.qkv": "qkv", "attn.o_proj": "out", "mlp.shared_experts.up_proj": "shared_expert"}
    paths |= {"mlp.experts": "experts", "mlp.gate": "router"}
    stack = [module("", *(with_paths("gemm", f"layers.{n}.{path}") for path in paths)) for n in range(3)]
    kind = kind_of(tmp_path, record(causal_lm(*layers(stack)), scopes=False))
    assert [kernel["operator"] for kernel in kind["kernels"]] == list(paths.values())


@pytest.mark.parametrize(
    ("mlp", "expected"),
    [
        ("G G silu G G norm", "down down activation up up norm"),
        ("G silu G norm G G", "other activation other norm other other"),
    ],
    ids=["in pairs", "moved by a compiler"],
)
def test_a_backward_pass_is_read_from_its_end(mlp, expected):
    kernels = [Piece(KERNELS[word], signs_of(KERNELS[word])[0], "mlp", 10, 7) for word in mlp.split()]
    assert operators_of(kernels, is_backward=True) == expected.split()


def test_a_shared_expert_on_its_own_stream_is_told_from_the_work_beside_it():
    main = iter(["norm=norm", "G=router", "topk=router", "G=experts", "act=experts", "G=experts", "sum=experts"])
    side = iter(f"{word}=shared_expert" for word in ("quant", "G", "act", "quant", "G"))
    streams = [7, 8, 7, 8, 7, 8, 8, 7, 8, 7, 7, 7]
    words, wanted = zip(*(next(main if stream == 7 else side).split("=") for stream in streams), strict=True)
    kernels = [
        Piece(KERNELS[word], signs_of(KERNELS[word])[0], "mlp", 10, stream)
        for word, stream in zip(words, streams, strict=True)
    ]
    assert operators_of(kernels) == list(wanted)
