"""Layer stacks from nn.Module scopes, on module trees of many shapes."""

import re
import shutil
from pathlib import Path

import pytest

from support.labels import Labelled, labelled
from support.nested import (
    Call,
    Kernel,
    attention,
    block,
    blocks,
    causal_lm,
    embedding,
    experts,
    kernel_count,
    layer,
    layers,
    linear,
    mlp,
    module,
    norm,
    note,
    record,
    with_paths,
)
from support.product import label
from synthetic import Capture, Model, generate, generate_ranks, merge, span_ns

FIXTURES = Path(__file__).parent / "fixtures"
SAMPLER = ("softmax", "argmax")


def mamba():
    return module("MambaMixer", linear("gemm_in"), "conv1d", "selective_scan", linear("gemm_out"))


def leaf_attention():
    return module("MultiheadAttention", "gemm_qkv", "flash_fwd", "gemm_out")


def vision_tower(count, class_name="EncoderLayer"):
    encoder = module("Encoder", *layers(blocks(count, class_name, lambda: attention("VisionAttention", "sdpa"))))
    return module("VisionModel", module("PatchEmbed", "conv2d"), encoder, norm())


def with_extras(stack, extras):
    """`extras` maps a layer's number to a sibling that follows it."""
    return [item for number, each in enumerate(layers(stack)) for item in (each, extras.get(number)) if item]


def merger(class_name):
    return module(class_name, norm(), linear("gemm_up"), "gelu", linear("gemm_down"), "cat", "index_put")


def halves(count):
    return [layer(number, attention(), mlp("FeedForward")) for number in range(count)]


STACKS = {
    "uniform": lambda: blocks(6),
    "two layers": lambda: blocks(2),
    "dense first": lambda: blocks(1, "DenseBlock") + blocks(5, "MoeLayer", feed_forward=experts),
    "dense first, of other parts": lambda: (
        blocks(1, "DenseBlock", feed_forward=lambda: mlp("DenseMLP")) + blocks(5, "MoeLayer", feed_forward=experts)
    ),
    "light dense first, attention of one module": lambda: (
        blocks(1, "DenseLayer", leaf_attention) + blocks(5, "MoeLayer", leaf_attention, lambda: experts(32))
    ),
    "hybrid": lambda: [block("MambaLayer", mamba) if number % 4 != 3 else block() for number in range(8)],
    "one odd layer in the middle": lambda: [*blocks(3), block("Hydra", mamba), *blocks(3)],
    "one odd layer last": lambda: [*blocks(5), block("GlobalLayer")],
    "mixers with nothing in common": lambda: [
        module("MambaLayer", norm(), mamba()) if number % 3 else module("AttentionLayer", norm(), attention())
        for number in range(7)
    ],
    "double then single blocks": lambda: blocks(3, "JointBlock") + blocks(5, "SingleBlock"),
    "more experts than layers": lambda: blocks(3, feed_forward=lambda: experts(16)),
    "experts of any name": lambda: blocks(3, feed_forward=lambda: experts(16, "GatedFeedForward")),
    "more parts than layers": lambda: [
        module("MobileLayer", attention(), *(module("FFNLayer", mlp(), norm()) for _ in range(5))) for _ in range(4)
    ],
    "checkpoint wrappers": lambda: [module("CheckpointWrapper", each) for each in blocks(5)],
    "every other layer wrapped": lambda: [
        module("CheckpointWrapper", each) if number % 2 else each for number, each in enumerate(blocks(6))
    ],
    "sharding around checkpointing": lambda: [
        module("FullyShardedDataParallel", "nccl_all_gather", module("CheckpointWrapper", each)) for each in blocks(5)
    ],
    "layers with no modules inside": lambda: [module("Block", "norm", "gemm", "flash", "gemm") for _ in range(4)],
}
EXTRAS = {
    "mergers": lambda: {number: merger("PatchMerger") for number in (1, 3, 5)},
    "one downsampler": lambda: {3: merger("Downsample")},
    "an adapter after each layer": lambda: {number: merger("Adapter") for number in range(8)},
    "a norm after each layer": lambda: {number: norm() for number in range(8)},
    "a prediction head with its own layer": lambda: {7: module("PredictionLayer", norm(), linear(), block())},
}


@pytest.mark.parametrize("called_directly", [False, True], ids=["model()", "model.forward()"])
@pytest.mark.parametrize("shape", STACKS)
def test_finds_the_outermost_stack(tmp_path, shape, called_directly):
    stack = layers(STACKS[shape]())
    step = [embedding(), *stack, norm(), linear("gemm_head")] if called_directly else [causal_lm(*stack)]
    result = labelled(tmp_path, record(*step, *SAMPLER, *step, *SAMPLER, cut="profiler")).is_exact()
    assert result.rows == {(0, "Layer guide"): [list(range(len(stack)))] * 2}
    assert result.methods == ["scopes"] * 2


@pytest.mark.parametrize("shape", EXTRAS)
def test_what_runs_between_layers_takes_no_number(tmp_path, shape):
    model = causal_lm(*with_extras(blocks(8), EXTRAS[shape]()))
    labelled(tmp_path, record(model, model)).is_exact()


@pytest.mark.parametrize("vision_class", ["EncoderLayer", "DecoderLayer"])
@pytest.mark.parametrize(("vision_depth", "text_depth"), [(3, 6), (24, 4), (4, 4)])
def test_each_tower_has_its_own_row_and_numbers(tmp_path, vision_class, vision_depth, text_depth):
    text = causal_lm(*layers(blocks(text_depth)))
    tower, projector = vision_tower(vision_depth, vision_class), mlp("Projector")
    with_image = module("Vlm", tower, projector, text)
    result = labelled(tmp_path, record(with_image, *SAMPLER, with_image)).is_exact()
    assert [(depth, passes) for _, depth, passes in result.stacks] == [(vision_depth, 2), (text_depth, 2)]
    assert len(result.rows) == 2


def test_a_model_that_opens_differently_in_each_call_is_not_a_stack(tmp_path):
    text = causal_lm(*layers(blocks(6)))
    recording = record(module("Vlm", vision_tower(3), text), *SAMPLER, module("Vlm", text), cut="profiler")
    for event in recording.events:
        event["name"] = event["name"].replace("Vlm_1", "Vlm_0")
    assert labelled(tmp_path, recording).is_exact().stacks == [("EncoderLayer", 3, 1), ("DecoderLayer", 6, 2)]


@pytest.mark.parametrize("shape", ["uniform", "hybrid"])
def test_classes_made_on_the_fly_number_every_layer_zero(tmp_path, shape):
    model = causal_lm(*layers(STACKS[shape]()))
    recording = record(model, model)
    for event in recording.events:
        event["name"] = re.sub(r"(\w+Layer)_\d+", r"FSDP\1_0", event["name"])
    labelled(tmp_path, recording).is_exact()


def test_a_tower_beside_the_layers_in_one_module(tmp_path):
    result = labelled(tmp_path, record(causal_lm(vision_tower(12), mlp("Projector"), *layers(blocks(5))))).is_exact()
    assert result.stacks == [("EncoderLayer", 12, 1), ("DecoderLayer", 5, 1)]


def test_an_encoder_and_a_decoder_in_one_module(tmp_path):
    encoder, decoder = layers(blocks(3, "EncoderLayer")), layers(blocks(5))
    result = labelled(tmp_path, record(causal_lm(*encoder, norm(), embedding(), *decoder))).is_exact()
    assert result.stacks == [("EncoderLayer", 3, 1), ("DecoderLayer", 5, 1)]


@pytest.mark.parametrize("parent", [None, "Pipeline"])
@pytest.mark.parametrize("depths", [(2, 6), (4, 4)])
def test_two_models_of_one_class_side_by_side(tmp_path, depths, parent):
    models = [causal_lm(*layers(blocks(depth))) for depth in depths]
    step = [module(parent, *models)] if parent else models
    result = labelled(tmp_path, record(*step, *step)).is_exact()
    assert result.stacks == [("DecoderLayer", depths[0], 2), ("DecoderLayer #2", depths[1], 2)]


def test_a_draft_of_one_layer_stays_out_of_the_targets_passes(tmp_path):
    draft, target = causal_lm(block()), causal_lm(*layers(blocks(6)))
    result = labelled(tmp_path, record(*[draft, draft, draft, target] * 2)).is_exact()
    assert result.stacks == [("DecoderLayer", 6, 2)]


def test_a_generate_loop_inside_one_module_call(tmp_path):
    token = [embedding(), *layers(blocks(4)), norm(), linear("gemm_head"), module("Sampler", *SAMPLER)]
    result = labelled(tmp_path, record(module("Generator", *token * 5))).is_exact()
    assert result.stacks == [("DecoderLayer", 4, 5)]


def test_a_pass_that_skips_a_layer_is_left_out(tmp_path):
    stack = layers(blocks(5))
    result = labelled(tmp_path, record(causal_lm(*stack[:2], *stack[3:]), causal_lm(*stack))).has_no_wrong_guide()
    assert result.stacks == [("DecoderLayer", 5, 1)]
    assert "only 4 of the stack's 5 layers" in result.report["left_out"][0]["reason"]


def test_attention_and_feed_forward_siblings_need_the_depth(tmp_path):
    recording = record(causal_lm(*halves(4)))
    assert "may be layers or parts of layers" in labelled(tmp_path, recording).refusal
    labelled(tmp_path, recording, "--num-layers", 4).is_exact()


def test_siblings_are_layers_when_the_depth_says_so(tmp_path):
    stack = [each for _ in range(4) for each in (mamba(), mlp())]
    labelled(tmp_path, record(causal_lm(*layers(stack))), "--num-layers", 8).is_exact()


def test_siblings_in_an_uneven_pattern_are_not_numbered_as_layers(tmp_path):
    stack = [layer(n, attention() if n % 3 else mamba(), mlp("FeedForward")) for n in range(6)]
    recording = record(causal_lm(*stack))
    assert "may be layers or parts of layers" in labelled(tmp_path, recording).refusal
    labelled(tmp_path, recording, "--num-layers", 6).is_exact()


def test_a_plain_module_named_like_the_layers_needs_the_depth(tmp_path):
    convolution = module("ConvLayer", module("Conv1d", "conv", "bias"), "gelu", norm())  # as in DeBERTa
    recording = record(causal_lm(*with_extras(blocks(6), {0: convolution})))
    assert "ConvLayer scopes may or may not count as layers" in labelled(tmp_path, recording).refusal
    labelled(tmp_path, recording, "--num-layers", 6).is_exact()
    assert labelled(tmp_path, recording, "--num-layers", 7).stacks == [("DecoderLayer", 7, 1)]


@pytest.mark.parametrize("keeps_parts", [False, True], ids=["no scope inside", "its parts' scopes"])
@pytest.mark.parametrize("position", [0, 3, 7])
def test_a_layer_without_a_scope_shifts_no_number(tmp_path, position, keeps_parts):
    stack = blocks(8)
    stack[position] = Call(None, stack[position].body) if keeps_parts else with_paths(stack[position], None)
    model = causal_lm(*layers(stack))
    recording = record(model, *SAMPLER, model, *SAMPLER)
    assert "a layer that has no scope" in labelled(tmp_path, recording).refusal
    assert labelled(tmp_path, recording, "--num-layers", 8).is_exact().methods == ["cadence"] * 2


@pytest.mark.parametrize(
    ("position", "odd"),
    [
        (0, lambda: module("MambaBlock", norm(), mamba())),
        (5, lambda: module("MambaBlock", norm(), mamba())),
        (2, lambda: module("HybridLayer", mamba(), block())),
    ],
)
def test_a_heavy_sibling_that_may_be_a_layer_needs_the_depth(tmp_path, position, odd):
    stack = blocks(5)
    stack.insert(position, odd())
    recording = record(causal_lm(*layers(stack)))
    assert "may or may not count as a layer" in labelled(tmp_path, recording).refusal
    labelled(tmp_path, recording, "--num-layers", 6).is_exact()
    assert labelled(tmp_path, recording, "--num-layers", 5).stacks == [("DecoderLayer", 5, 1)]


@pytest.mark.parametrize("size", [2, 4, 7])
@pytest.mark.parametrize(("container", "flags"), [("Sequential", ()), ("Segment", ("--num-layers", 8))])
def test_layers_grouped_in_containers_are_one_stack(tmp_path, size, container, flags):
    stack = layers(blocks(8))
    model = causal_lm(*(module(container, *stack[at : at + size]) for at in range(0, 8, size)))
    assert labelled(tmp_path, record(model, model), *flags).is_exact().stacks == [("DecoderLayer", 8, 2)]


def test_wrapped_containers_name_their_blocks_and_open_at_that_depth(tmp_path):
    stack = layers(blocks(8))
    segments = (module("CheckpointWrapper", module("Sequential", *stack[at : at + 2])) for at in range(0, 8, 2))
    recording = record(causal_lm(*segments))
    result = labelled(tmp_path, recording)
    assert result.stacks == [("Sequential", 4, 1)]
    assert any("8 DecoderLayer" in note for note in result.report["notes"])
    assert labelled(tmp_path, recording, "--num-layers", 8).is_exact().stacks == [("DecoderLayer", 8, 1)]


def test_a_container_of_a_layers_halves_is_the_layer(tmp_path):
    stack = [module("Sequential", *(module("PreNorm", norm(), half()) for half in (attention, mlp))) for _ in range(6)]
    labelled(tmp_path, record(causal_lm(*layers(stack)))).is_exact()


def test_a_head_that_outweighs_the_blocks_does_not_make_their_experts_the_layers(tmp_path):
    head = module("Sequential", *(linear("gemm_head") for _ in range(200)))
    stack = layers(blocks(3, feed_forward=lambda: experts(4, "FeedForward")))
    assert labelled(tmp_path, record(module("Model", embedding(), *stack, head))).is_exact().stacks == [
        ("DecoderLayer", 3, 1)
    ]


def test_two_micro_batches_through_two_layers_make_no_pass(tmp_path):
    first, second = blocks(2)
    assert "twice in a row" in labelled(tmp_path, record(causal_lm(first, first, second, second))).refusal


def conv_block(class_name="Unit"):
    return module(class_name, module("Conv2d", "conv"), module("BatchNorm2d", "batch_norm"), "relu")


def test_warm_up_that_outweighs_the_blocks_does_not_cost_the_first_pass(tmp_path):
    stack = layers(conv_block() for _ in range(3))
    first, second = (module("Net", "stem", *stack, *["autotune"] * count, linear()) for count in (40, 0))
    assert labelled(tmp_path, record(first, second)).is_exact().stacks == [("Unit", 3, 2)]


def test_a_few_heads_beside_a_backbone_are_not_the_layers(tmp_path):
    backbone = module("Backbone", embedding(), *layers(blocks(6)), norm())
    recording = record(module("Detector", backbone, *blocks(2, "BoxBlock"), linear()))
    assert labelled(tmp_path, recording).is_exact().stacks == [("DecoderLayer", 6, 1)]


def stage(class_name):
    return module(class_name, *(module("ResnetBlock2D", norm(), module("Conv2d", "conv"), "add") for _ in range(2)))


@pytest.mark.parametrize(("middle", "name"), [("UNetMidBlock2D", "UpDecoderBlock2D"), ("Bridge", "DecoderStage")])
def test_a_middle_block_is_not_one_of_the_stages_beside_it(tmp_path, middle, name):
    decoder = module("Decoder", module("Conv2d", "conv"), stage(middle), *layers(stage(name) for _ in range(4)), norm())
    assert labelled(tmp_path, record(decoder)).is_exact().stacks == [(name, 4, 1)]


def test_down_and_up_blocks_are_two_stacks(tmp_path):
    down = layers(map(stage, ["CrossAttnDownBlock2D"] * 2 + ["DownBlock2D"]))
    up = layers(map(stage, ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 2))
    labelled(tmp_path, record(module("UNet", "conv_in", *down, stage("UNetMidBlock2D"), *up, norm()))).is_exact()


def test_a_stated_depth_must_fit_a_stack(tmp_path):
    recording = record(module("Vlm", vision_tower(3), causal_lm(*layers(blocks(6)))))
    labelled(tmp_path, recording, "--num-layers", 3).is_exact()
    assert "fits no stack" in labelled(tmp_path, recording, "--num-layers", 9).refusal


@pytest.mark.parametrize("cut", ["dropped", "clipped", "profiler"])
@pytest.mark.parametrize("shape", ["uniform", "dense first, of other parts", "hybrid", "one odd layer in the middle"])
def test_a_capture_that_opens_inside_the_stack_gives_no_wrong_number(tmp_path, shape, cut):
    stack = STACKS[shape]()
    model = causal_lm(*layers(stack))
    for start in range(2, kernel_count(*stack[:2]) + 2):
        # The whole pass that follows must be labelled, so refusing everything does not pass.
        result = labelled(tmp_path, record(model, model, start=start, cut=cut)).has_no_wrong_guide()
        assert set(result.spans) >= set(record(model, model, start=kernel_count(model)).truth)
        labelled(tmp_path, record(model, start=start, cut=cut)).has_no_wrong_guide()


@pytest.mark.parametrize("cut", ["dropped", "clipped", "profiler"])
def test_a_depth_of_layers_across_two_passes_is_no_pass(tmp_path, cut):
    model = causal_lm(*layers(blocks(6)))
    start = 1 + 2 * kernel_count(block())
    recording = record(model, model, start=start, stop=start + kernel_count(model), cut=cut)
    assert "is not shown" in labelled(tmp_path, recording).refusal
    assert labelled(tmp_path, recording, "--num-layers", 6).refusal


@pytest.mark.parametrize("cut", ["dropped", "clipped", "profiler"])
def test_a_whole_pass_between_cut_ones_is_numbered_by_position(tmp_path, cut):
    model = causal_lm(*layers(blocks(6)))
    recording = record(model, model, model, start=23, stop=2 * kernel_count(model) + 34, cut=cut)
    result = labelled(tmp_path, recording).has_no_wrong_guide()
    assert result.stacks == [("DecoderLayer", 6, 1)]
    reasons = [entry["reason"] for entry in result.report["left_out"]]
    assert [reason.split(" is ")[0] for reason in reasons] == ["its start", "its end"]


def test_layers_split_over_two_gpus_keep_their_numbers(tmp_path):
    stack = [module("Block", *(Kernel(name, gpu=n // 3) for name in ("norm", "gemm", "flash"))) for n in range(6)]
    result = labelled(tmp_path, record(causal_lm(*layers(stack)))).is_exact()
    assert result.rows == {(0, "Layer guide"): [[0, 1, 2]], (1, "Layer guide"): [[3, 4, 5]]}
    assert labelled(tmp_path, result.trace, "--device", 1).rows == {(1, "Layer guide"): [[3, 4, 5]]}


def test_a_guide_covers_every_stream_and_is_clipped_at_the_next(tmp_path):
    stack = [module("Block", Kernel("gemm", gap_us=-4), "flash", Kernel("nccl", stream=20)) for _ in range(3)]
    result = labelled(tmp_path, record(causal_lm(*layers(stack))))
    *clipped, last = result.trace.truth
    assert result.spans == [*((pid, number, start, end - 4000) for pid, number, start, end in clipped), last]


def test_layer_scope_chooses_other_scopes(tmp_path):
    inner = layers(blocks(6))
    recording = record(causal_lm(*(module("Stage", *inner[at : at + 2]) for at in (0, 2, 4))))
    assert labelled(tmp_path, recording).stacks == [("Stage", 3, 1)]
    for pattern in ("DecoderLayer", "^DecoderLayer$", r"^nn\.Module: DecoderLayer_\d+$"):
        labelled(tmp_path, recording, "--layer-scope", pattern).is_exact()
    assert "matches no run" in labelled(tmp_path, recording, "--layer-scope", "Absent").refusal


def test_layer_scope_takes_annotations_that_share_one_name(tmp_path):
    step = note("ProfilerStep#1", "embed", *(layer(n, note("decoder", "norm", "gemm")) for n in range(4)), *SAMPLER)
    result = labelled(tmp_path, record(step, step), "--layer-scope", "decoder").is_exact()
    assert result.stacks == [("decoder", 4, 2)]


def test_layer_scope_does_not_number_a_cut_pass(tmp_path):
    recording = record(causal_lm(*layers(blocks(6))), start=14)
    assert "its start is not shown" in labelled(tmp_path, recording, "--layer-scope", "DecoderLayer").refusal


@pytest.mark.parametrize(
    ("style", "phases"),
    [("vllm", ["prefill", "decode"]), ("sglang", ["extend", "decode"]), ("profiler", ["unknown"] * 2)],
)
def test_the_step_annotation_names_the_phase(tmp_path, style, phases):
    trace = generate(Model(depth=3), Capture(prefills=1, step_style=style, host_lead_us=500_000))
    result = labelled(tmp_path, trace).is_right()
    assert [guide["args"]["phase"] for guide in result.guides] == [phase for phase in phases for _ in range(3)]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Model(depth=4, first_layer=8), "trace.json"),
        (Model(depth=4), "1767225600-TP-0-PP-1.trace.json"),
        (Model(depth=4), "dp0_pp2_tp0_rank4.pt.trace.json"),
        (Model(depth=4), "pp0_job-TP-0-PP-1.json"),
        (Model(depth=4), "x-pp_rank1.json"),
    ],
)
def test_a_later_pipeline_stage_needs_its_first_layer(tmp_path, model, name):
    trace = generate(model)
    assert "--first-layer" in labelled(tmp_path, trace, name=name).refusal
    assert labelled(tmp_path, trace, "--first-layer", 8, name=name).rows == {(0, "Layer guide"): [[8, 9, 10, 11]] * 2}


@pytest.mark.parametrize("name", ["TP-0-PP-0.trace.json", "app1.json", "pp2-x-TP-0-PP-0.json"])
def test_the_first_pipeline_stage_needs_nothing(tmp_path, name):
    labelled(tmp_path, generate(Model(depth=4, last_stage=False)), name=name).is_right()


@pytest.mark.parametrize(
    "lead", ["index_gather", module("RotaryEmbedding", "vectorized_gather"), module("Dropout", "dropout")]
)
def test_only_an_embedding_cancels_a_receive(tmp_path, lead):
    step = "nccl_SendRecv", module("Stage", lead, *blocks(4), "nccl_SendRecv")
    assert "a receive comes where" in labelled(tmp_path, record(*step * 3)).refusal


@pytest.mark.parametrize("lead", [["vectorized_gather"], ["copy", "fill", "lookup"]])
def test_the_send_of_the_pass_before_is_no_receive(tmp_path, lead):
    stage = module("Stage", *lead, *layers(blocks(4)))
    labelled(tmp_path, record(*["nccl_SendRecv", stage] * 3)).is_exact()


def merged_stages(*names):
    """One file with a GPU for each name, each running four layers of a class of its own."""
    recording = record()
    for name in names:
        for event in record(causal_lm(*blocks(4, f"{name[-2:]}Layer"))).events:
            recording.events.append({**event, "pid": f"[{name}] {event['pid']}"})
    return recording


def test_the_first_layer_is_the_later_stages_alone(tmp_path):
    result = labelled(tmp_path, merged_stages("TP00-PP00", "TP00-PP01"), "--first-layer", 4)
    assert {pid: passes for (pid, _), passes in result.rows.items()} == {
        "[TP00-PP00] 0": [[0, 1, 2, 3]],
        "[TP00-PP01] 0": [[4, 5, 6, 7]],
    }
    assert "keeps its numbers from L0" in result.done.stdout


@pytest.mark.parametrize(
    ("names", "words"), [(("PP01", "PP02"), "cannot number pipeline stages 1, 2"), (("PP00",), "first pipeline stage")]
)
def test_a_first_layer_that_the_stages_contradict_is_refused(tmp_path, names, words):
    assert words in labelled(tmp_path, merged_stages(*names), "--first-layer", 4).refusal


@pytest.mark.parametrize("flags", [(), ("--num-layers", 4)])
def test_a_stage_must_end_within_its_config(tmp_path, flags):
    (config := tmp_path / "config.json").write_text('{"num_hidden_layers": 4}')
    recording = record(causal_lm(*blocks(4)))
    assert "end at L5" in labelled(tmp_path, recording, "--config", config, "--first-layer", 2, *flags).refusal
    assert labelled(tmp_path, recording, "--first-layer", 2, *flags).rows == {(0, "Layer guide"): [[2, 3, 4, 5]]}


def test_each_gpu_of_a_merged_file_is_labelled_by_itself(tmp_path):
    trace = merge(generate_ranks(Model(depth=4, communication=True, slow_layer=2), Capture(), ranks=3, slow_rank=1))
    result = labelled(tmp_path, trace).is_right()
    assert result.rows.keys() == {(f"[TP0{rank}] {rank}", "Layer guide") for rank in range(3)}
    assert {row["layer_id"]: row["slowest_rank"] for row in result.report["slowest_ranks"]}[2] == "GPU [TP01] 1"


@pytest.mark.parametrize("turns", ["layers", "halves"])
@pytest.mark.parametrize("flags", [(), ("--num-layers", 4)])
def test_interleaved_micro_batches_are_not_one_pass(tmp_path, turns, flags):
    assert labelled(tmp_path, generate(Model(depth=4), Capture(micro_batches=turns)), *flags).refusal


def real_recording(folder, name, *flags):
    source, output = Path(shutil.copy(FIXTURES / f"{name}.trace.json.gz", folder)), folder / "view.json"
    return Labelled(None, source, output, label(source, "--output", output, *flags))


def test_real_cpu_guides_are_the_blocks_scopes_in_host_time(tmp_path):
    result = real_recording(tmp_path, "cpu-torch")
    scopes = sorted((event for event in result.events if event["name"].startswith("nn.Module: Block")), key=span_ns)
    assert list(map(span_ns, result.guides)) == list(map(span_ns, scopes))
    assert result.rows == {(scopes[0]["pid"], "Layer guide (host time)"): [[0, 1, 2, 3]] * 2}
    assert result.report["stacks"][0]["time_base"] == "host"


def test_real_cpu_training_has_three_rows(tmp_path):
    assert {name: passes for (_, name), passes in real_recording(tmp_path, "cpu-torch-training").rows.items()} == {
        "Layer guide (host time) forward": [[0, 1, 2, 3]],
        "Layer guide (host time) recompute": [[3, 2, 1, 0]],
        "Layer guide (host time) backward": [[3, 2, 1, 0]],
    }


def test_real_cpu_capture_that_opens_mid_pass_is_refused(tmp_path):
    assert "its start is not shown" in real_recording(tmp_path, "cpu-torch-cut", "--num-layers", 4).refusal


def test_a_layer_scope_that_matches_part_of_a_stack_is_refused(tmp_path):
    source = generate(Model(depth=6), Capture(), seed=1).write(tmp_path / "run.json")
    done = label(source, "--check", "--layer-scope", "DecoderLayer_[2-5]$")
    assert done.code == 3
    assert "only some" in done.stderr


def test_a_first_layer_that_nothing_in_the_trace_supports_is_only_asserted(tmp_path):
    source = generate(Model(depth=6), Capture(), seed=1).write(tmp_path / "run.json")
    summary = label(source, "--check", "--json", "--first-layer", 1).summary
    assert [(stack["first_layer"], stack["verification"]) for stack in summary["stacks"]] == [(1, "asserted")]
    assert "an embedding comes before" in summary["notes"][0]
