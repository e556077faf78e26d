"""Rates, what withholds them, and what to optimise first. The expected figures are worked out here from the widths."""

import json

import pytest

from support.nested import HOST, Kernel
from support.product import label
from support.timed import run_of

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3"}
CONFIG = {"num_hidden_layers": 4, "hidden_size": 4096, "intermediate_size": 8192, "hidden_act": "silu"}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
MOE = CONFIG | {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
DECODE = "execute_8_context_0(sq0sk0sqsq0sqsk0)_generation_8(sq8sk8000sqsq8sqsk8000)"
PREFILL = "execute_64_context_2(sq64sk64sqsq2048sqsk2048)_generation_0(sq0sk0sqsq0sqsk0)"
QKV, OUT, UP, DOWN = (f"nvjet_tst_{tile}x8" for tile in (16, 32, 64, 128))
FLASH, ALL_REDUCE = "flash_fwd_kernel<bfloat16_t>", "ncclDevKernel_AllReduce"
ATTENTION = [("rms_norm", 5), (QKV, 40), (FLASH, 50), (OUT, 20)]
MLP = [("rms_norm", 5), (UP, 100), ("silu_and_mul", 5), (DOWN, 23)]
DENSE = ATTENTION + MLP
SHARDED = [*ATTENTION, (ALL_REDUCE, 30), *MLP, (ALL_REDUCE, 30)]
UP_WEIGHTS = 4096 * 2 * 8192


def trace(folder, layer=DENSE, step=DECODE, device=H100, shapes=None, name="trace.json", scopes=True, **metadata):
    """`shapes` gives the operator, dimensions and types around each launch of a kernel."""
    events = run_of(lambda _: [Kernel(name, us=us) for name, us in layer], depth=4, step=step).events
    launches = {event["args"]["correlation"]: event for event in events if event["cat"] == "cuda_runtime"}
    for kernel in [event for event in events if event["name"] in (shapes or ())]:
        for margin, (operator, dims, *more) in enumerate(reversed(shapes[kernel["name"]]), 1):
            args = {"Input Dims": dims, "Input type": ["c10::BFloat16"] * len(dims), **(more[0] if more else {})}
            times = {"ts": launches[kernel["args"]["correlation"]]["ts"] - margin, "dur": 5 + 2 * margin}
            events.append(
                {"ph": "X", "cat": "cpu_op", "name": operator, "pid": HOST, "tid": HOST, **times, "args": args}
            )
    events = [event for event in events if scopes or event["cat"] != "python_function"]
    (folder / name).write_text(json.dumps({"deviceProperties": [device], **metadata, "traceEvents": events}))
    return folder / name


def run(source, *flags, config=CONFIG):
    if config:
        source.with_name("config.json").write_text(json.dumps(config))
        flags += "--config", source.with_name("config.json")
    return label(source, "--tables-only", *flags).succeeded()


def summary(source, *flags, **options):
    return run(source, "--json", "--breakdown", *flags, **options).summary


def operators(source, *flags, **options):
    kind = summary(source, *flags, **options)["breakdown"][0]["kinds"][0]
    return {one["name"]: one for one in kind["operators"]}


def near(figure):
    return pytest.approx(figure, rel=0.01)


def renamed(old, new):
    return [(new if name == old else name, us) for name, us in DENSE]


def test_the_config_and_the_step_give_a_decodes_rates(tmp_path):
    found = operators(trace(tmp_path))
    assert found["qkv"]["tb_per_s"] == near(2 * 4096 * 6144 / 40e6)
    assert found["up"]["tflops"] == near(2 * 8 * UP_WEIGHTS / 100e6)
    assert found["up"]["peak_share"] == near(2 * UP_WEIGHTS / 100e6 / 3.35)
    assert found["attention"]["tb_per_s"] == near(8000 * 8 * 256 * 2 / 50e6)
    assert (found["up"]["bound"], found["up"]["shapes_from"], found["norm"]["tflops"]) == ("memory", "config", None)


def test_a_causal_prefill_skips_half_of_its_products(tmp_path):
    assert operators(trace(tmp_path, step=PREFILL))["attention"]["tflops"] == near(32 * 256 * 2048 / 50e6)


def test_an_mlp_without_a_gate_has_half_the_weights_in_up(tmp_path):
    found = operators(trace(tmp_path, renamed("silu_and_mul", "gelu_kernel")), config=CONFIG | {"hidden_act": "gelu"})
    assert found["up"]["tb_per_s"] == near(UP_WEIGHTS / 100e6)


def test_latent_attention_reads_its_compressed_cache(tmp_path):
    config = CONFIG | {"q_lora_rank": 1024, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    layer = [("rms_norm", 5), *[(QKV, 10)] * 3, ("flash_fwd_mla_kernel<bfloat16_t>", 10), (OUT, 5), (OUT, 15), *MLP]
    found = operators(trace(tmp_path, layer), config=config | {"v_head_dim": 128})
    assert found["attention"]["tb_per_s"] == near(2 * (8000 * 576 + 8 * 32 * 1088) / 10e6)
    assert found["qkv"]["tflops"] == near(2 * 8 * (4096 * 1600 + 1024 * 32 * 192 + 32 * 128 * 512) / 30e6)
    assert found["out"]["tflops"] == near(2 * 8 * (32 * 512 * 128 + 4096 * 4096) / 20e6)


def test_the_experts_bytes_are_only_a_bound(tmp_path):
    layer = [*ATTENTION, ("rms_norm", 5), (UP, 3), ("topk", 3), ("fused_moe_kernel", 200)]
    experts, weights = operators(trace(tmp_path, layer), config=MOE)["experts"], 3 * 4096 * 512
    assert experts["tflops"] == near(2 * 8 * 4 * weights / 200e6)
    assert experts["tb_per_s_at_most"] == near(64 * (1 - (60 / 64) ** 8) * weights * 2 / 200e6)
    assert (experts["tb_per_s"], experts["peak_share"]) == (None, None)
    assert not summary(trace(tmp_path, [*layer[:-1], ("fused_moe_kernel", 20)]), config=MOE)["caveats"]


SHAPES = {UP: [("aten::linear", [[2, 8, 4096], [16384, 4096], []]), ("aten::mm", [[16, 4096], [4096, 16384]])]}


def test_recorded_shapes_count_once_and_need_no_config(tmp_path):
    sdpa = "aten::scaled_dot_product_attention", [[2, 4, 100, 64]] * 3, {"Concrete Inputs": [""] * 5 + ["True"]}
    found = operators(trace(tmp_path, step=None, shapes=SHAPES | {FLASH: [sdpa]}), config=None)
    assert (found["up"]["tflops"], found["up"]["shapes_from"]) == (near(2 * 16 * UP_WEIGHTS / 100e6), "trace")
    assert found["attention"]["tflops"] == near(2 * 4 * 100 * 100 * 128 / 50e6)
    assert found["down"]["tflops"] is None


def test_the_default_job_reads_no_shapes(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr("layertrack.trace.input_dims.events_holding", lambda *given: read.append(given) or ())
    source = trace(tmp_path, shapes=SHAPES)
    run(source)
    assert not read
    run(source, "--breakdown")
    assert len(read) == 1


@pytest.mark.parametrize("dims", [[], None, [[8, "x"], ["x", 4]], [[8, 0], [0, 4]], [[8, 4096], [2048, 16384]]])
def test_shapes_that_make_no_product_give_no_rate(tmp_path, dims):
    source = trace(tmp_path, shapes={UP: [("aten::mm", [], {"Input Dims": dims, "Input type": ["float"] * 2})]})
    assert operators(source, config=None)["up"]["tflops"] is None


def test_a_reference_lends_its_weights_but_not_its_batch(tmp_path):
    reference = trace(tmp_path, shapes=SHAPES, name="reference.json")
    up = operators(trace(tmp_path, scopes=False), "--reference-trace", reference, config=None)["up"]
    assert (up["tflops"], up["shapes_from"]) == (near(2 * 8 * UP_WEIGHTS / 100e6), "reference")


@pytest.mark.parametrize(
    ("kernel", "quantisation", "weight_bytes"),
    [
        ("cutlass_gemm<float_e4m3_t, bfloat16_t>", None, 1),
        (UP, {"quant_method": "mxfp4"}, 2),
        ("Marlin<bfloat16>", {"quant_method": "gptq", "bits": 4, "group_size": 128}, 0.516),
        ("Marlin<bfloat16>", None, None),
        ("matmul_kernel", {"quant_method": "hqq"}, None),
        ("matmul_kernel", None, 2),
    ],
)
def test_the_kernels_name_comes_before_the_configs_number_type(tmp_path, kernel, quantisation, weight_bytes):
    found = operators(trace(tmp_path, renamed(UP, kernel)), config=CONFIG | {"quantization_config": quantisation})
    assert found["up"]["tb_per_s"] == (weight_bytes and near(weight_bytes * UP_WEIGHTS / 100e6))


def world(size, *groups):
    return {"distributedInfo": {"world_size": size, "pg_config": [{"pg_size": group} for group in groups]}}


@pytest.mark.parametrize(
    ("layer", "metadata", "flags", "shards"),
    [
        (SHARDED, {}, (), None),
        (SHARDED, {}, ("--tensor-parallel", 4), 4),
        (SHARDED, {}, ("--tensor-parallel", 5), None),
        (SHARDED, world(4, 4, 1), (), 4),
        (SHARDED, world(8, 8, 4, 2), (), None),
        (DENSE, world(8, 8), (), None),
        (DENSE, world(8, 8), ("--tensor-parallel", 1), 1),
        ([*ATTENTION, MLP[0], (ALL_REDUCE, 9), *MLP[1:], (ALL_REDUCE, 9)], world(4, 4), ("--tensor-parallel", 4), None),
    ],
    ids=["unknown", "stated", "uneven", "one group", "two kinds", "no collective", "as one", "data-parallel attention"],
)
def test_weights_are_divided_only_where_the_sharding_is_known(tmp_path, layer, metadata, flags, shards):
    up = operators(trace(tmp_path, layer, **metadata), *flags)["up"]
    assert up["tflops"] == (shards and near(2 * 8 * UP_WEIGHTS / shards / 100e6))
    assert shards or flags or "--tensor-parallel" in up["why_no_rate"]


def test_a_sliding_window_withholds_only_attention(tmp_path):
    source = trace(tmp_path)
    found = operators(source, config=CONFIG | {"sliding_window": 128})
    assert found["attention"]["tb_per_s"] is None and found["qkv"]["tb_per_s"]
    assert operators(source, config=CONFIG | {"sliding_window": 128, "use_sliding_window": False})["attention"][
        "tflops"
    ]


def test_without_tokens_the_config_gives_nothing(tmp_path):
    assert not any(one["tflops"] for one in operators(trace(tmp_path, step="step[EXTEND bs=8]")).values())


@pytest.mark.parametrize(
    ("changes", "shapes"),
    [({"intermediate_size": 32768}, None), ({"hidden_size": 2048}, {QKV: [("aten::mm", [[8, 4096], [4096, 6144]])]})],
    ids=["above the peak", "against recorded shapes"],
)
def test_another_models_config_is_called_so_and_gives_no_rate(tmp_path, changes, shapes):
    found = summary(trace(tmp_path, shapes=shapes), config=CONFIG | changes)
    assert [caveat["label"] for caveat in found["caveats"]] == ["wrong config"]
    assert "config" not in [one["shapes_from"] for one in found["breakdown"][0]["kinds"][0]["operators"]]


def test_the_default_summary_says_that_the_config_is_wrong(tmp_path):
    said = run(trace(tmp_path), config=CONFIG | {"intermediate_size": 32768}).stdout
    assert "Look first: the config does not fit" in said and "Wrong config" in said


def test_an_unknown_gpu_has_rates_but_no_share_until_its_peaks_are_given(tmp_path):
    source = trace(tmp_path, device={"id": 0, "name": "NVIDIA H100 NVL"})
    up = operators(source)["up"]
    assert up["tb_per_s"] and (up["peak_share"], up["bound"]) == (None, None)
    assert "--peak-tb-per-s" in run(source, "--breakdown").stdout
    assert operators(source, "--peak-tb-per-s", 4)["up"]["peak_share"] == near(up["tb_per_s"] / 4)
    slow = operators(source, "--peak-tb-per-s", 20, "--peak-tflops", 50)["up"]
    assert (slow["peak_share"], slow["bound"]) == (near(up["tflops"] / 50), "compute")


def test_a_rocm_gpu_without_a_name_is_known_by_its_size(tmp_path):
    device = {"id": 0, "name": "", "computeMajor": 9, "computeMinor": 4, "numSms": 304, "totalGlobalMem": 206141652992}
    assert summary(trace(tmp_path, device=device))["breakdown"][0]["peaks"]["tb_per_s"] == 5.3


def test_headroom_ranks_operators_with_communication_and_idle_time(tmp_path):
    group = summary(trace(tmp_path, SHARDED), "--tensor-parallel", 1, config=CONFIG)["breakdown"][0]
    savings = {item["name"]: item["saving_us"] for item in group["headroom"]}
    assert list(savings.values()) == sorted(savings.values(), reverse=True)
    assert savings["communication"] == near(4 * 60)
    assert savings["qkv"] == near(4 * (40 - 2 * 4096 * 6144 / 3.35e6 / 0.89))
    assert "idle" in [item["what"] for item in group["headroom"]]


def test_an_operator_near_the_limit_is_called_so_and_not_ranked(tmp_path):
    source = trace(tmp_path)
    group = summary(source)["breakdown"][0]
    assert [one["name"] for one in group["kinds"][0]["operators"] if one["near_limit"]] == ["down"]
    assert group["headroom"][0]["name"] == "up" and "down" not in [item["name"] for item in group["headroom"]]
    assert "near the limit: down" in " ".join(run(source, "--breakdown").stdout.split())


@pytest.mark.parametrize("flag", ["--markdown", "--html", "--svg"])
def test_operators_come_before_kernels_in_every_format(tmp_path, flag):
    run(trace(tmp_path), flag, tmp_path / "out")
    text = (tmp_path / "out").read_text(encoding="utf-8")
    assert "silu_and_mul" in text.partition("TB/s")[2].replace("\\_", "_")


def test_layers_with_no_collective_are_not_split_where_the_gpu_has_some(tmp_path):
    source = trace(tmp_path)
    document = json.loads(source.read_text())
    last = max((event for event in document["traceEvents"] if event["cat"] == "kernel"), key=lambda event: event["ts"])
    document["traceEvents"].append(last | {"name": ALL_REDUCE, "ts": last["ts"] + 500, "args": {}})
    source.write_text(json.dumps(document))
    up = operators(source, "--tensor-parallel", 8)["up"]
    assert up["tflops"] is None and "--tensor-parallel" in up["why_no_rate"]
