"""Annotations and kernel paths that carry their layer's number."""

import pytest

from support.labels import labelled
from support.nested import Call, block, causal_lm, experts, kernel_count, layer, layers, note, record, with_paths
from synthetic import Capture, Model, generate

FIRST_HALF, SECOND_HALF = ("norm", "gemm_qkv", "flash_fwd", "gemm_out"), ("norm", "gemm_up", "silu", "gemm_down")
WORK = FIRST_HALF + SECOND_HALF
HEAD = ("norm", "gemm_head", "softmax", "argmax")


def whole(number, name="model.layers.{}"):
    return note(name.format(number), *WORK)


def in_parts(number):
    parts = note(f"model.layers.{number}.attn", *FIRST_HALF), note(f"model.layers.{number}.mlp", *SECOND_HALF)
    return Call(None, parts)


def between_fsdp_hooks(number):
    gather = note(f"FSDP::all_gather (layers.{number + 1})", "nccl_all_gather")
    before = note(f"FSDP::pre_forward (layers.{number})", "copy_out", gather)
    return Call(None, (before, *WORK, note(f"FSDP::post_forward (layers.{number})", "free")))


def step(stack):
    return Call(None, ("index_select", *stack, *HEAD))


@pytest.mark.parametrize(
    "name", ["model.layers.{}", "transformer.h.{}", "Layer {}", "decoder_block_{}", "layers[{}]", "blocks.{} forward"]
)
def test_reads_the_usual_spellings(tmp_path, name):
    one = step(layers(whole(number, name) for number in range(11)))
    assert labelled(tmp_path, record(one, one)).is_exact().methods == ["scopes"] * 2


@pytest.mark.parametrize("shape", [in_parts, between_fsdp_hooks])
def test_joins_the_scopes_of_one_layer(tmp_path, shape):
    one = step(layers(map(shape, range(4))))
    assert labelled(tmp_path, record(one, one)).is_exact().methods == ["scopes"] * 2


def test_other_numbered_things_are_not_layers(tmp_path):
    def busy(number):
        inner = [note(f"experts.{expert}", "gemm_expert") for expert in range(3)]
        return note(f"model.layers.{number}", *WORK, *inner, note("copy_block_7", "copy"))

    stack = layers(map(busy, range(4)))
    names = ("batch_{}", "iteration {}", "ProfilerStep#{}", "player_{}")
    for name in names:
        result = labelled(tmp_path, record(*(note(name.format(number), step(stack)) for number in range(3))))
        assert result.is_exact().stacks == [("model.layers", 4, 3)]


def test_a_numbered_scope_around_each_pass_is_not_a_layer(tmp_path):
    one = step(layers(map(whole, range(4))))
    result = labelled(tmp_path, record(*(note(f"denoise_block_{number}", one) for number in range(3))))
    assert result.is_exact().stacks == [("model.layers", 4, 3)]


def test_a_numbered_scope_around_each_model_call_is_not_a_layer(tmp_path):
    model = causal_lm(*layers(block() for _ in range(4)))
    result = labelled(tmp_path, record(*(note(f"denoise_block_{number}", model) for number in range(5))))
    assert result.is_exact().stacks == [("DecoderLayer", 4, 5)]


def test_experts_inside_annotated_layers_are_not_the_stack(tmp_path):
    stack = layers(note(f"model.layers.{number}", *FIRST_HALF, experts(8, "Gated")) for number in range(3))
    assert labelled(tmp_path, record(step(stack))).is_exact().stacks == [("model.layers", 3, 1)]


def test_a_marker_around_one_operator_is_not_its_layer(tmp_path):
    stack = [layer(n, *FIRST_HALF, note(f"save_kv layers.{n}", "copy"), *SECOND_HALF) for n in range(4)]
    assert "depth is not known" in labelled(tmp_path, record(step(stack), step(stack))).refusal


def test_each_path_is_a_stack(tmp_path):
    vision, text = layers(whole(n, "visual.blocks.{}") for n in range(3)), layers(map(whole, range(5)))
    result = labelled(tmp_path, record(step(vision), step(text), step(text))).is_exact()
    assert result.stacks == [("visual.blocks", 3, 1), ("model.layers", 5, 2)]


def test_module_scopes_win_where_only_some_layers_are_annotated(tmp_path):
    stack = [note(f"model.layers.{n}", block()) if n < 2 else block() for n in range(5)]
    labelled(tmp_path, record(causal_lm(*layers(stack)))).is_exact()


@pytest.mark.parametrize("shape", [whole, in_parts])
def test_a_draft_with_the_same_path_stays_out_of_the_first_layer(tmp_path, shape):
    draft, target = step([shape(0)]), step(layers(map(shape, range(5))))
    result = labelled(tmp_path, record(*[draft, draft, target] * 2)).is_exact()
    assert result.stacks == [("model.layers", 5, 2)]


@pytest.mark.parametrize("shape", [whole, in_parts])
def test_micro_batches_that_take_turns_are_not_one_pass(tmp_path, shape):
    recording = record(step(shape(number // 2) for number in range(8)))
    assert "micro-batches" in labelled(tmp_path, recording).refusal


def test_a_pass_with_a_missing_scope_is_left_out(tmp_path):
    stack = layers(map(whole, range(5)))
    result = labelled(tmp_path, record(step([*stack[:2], *WORK, *stack[3:]]), step(stack))).has_no_wrong_guide()
    assert result.stacks == [("model.layers", 5, 1)]
    assert "scopes are missing" in result.report["left_out"][0]["reason"]


def test_a_capture_that_opens_inside_the_first_layer_leaves_that_pass_out(tmp_path):
    one = step(layers(map(in_parts, range(4))))
    result = labelled(tmp_path, record(one, one, start=3)).has_no_wrong_guide()
    assert result.stacks == [("model.layers", 4, 1)]


def test_a_capture_that_closes_inside_the_last_layer_leaves_that_pass_out(tmp_path):
    one = step(layers(map(in_parts, range(4))))
    result = labelled(tmp_path, record(one, one, stop=2 * kernel_count(one) - 6)).has_no_wrong_guide()
    assert result.stacks == [("model.layers", 4, 1)]


def test_annotations_that_end_with_the_capture_need_the_depth(tmp_path):
    headless = ["index_select", *layers(map(whole, range(5)))]
    assert "its end is not shown" in labelled(tmp_path, record(*headless)).refusal
    labelled(tmp_path, record(*headless), "--num-layers", 5).is_exact()
    labelled(tmp_path, record(*headless, cut="profiler")).is_exact()


@pytest.mark.parametrize("shape", [whole, in_parts])
def test_a_backward_under_the_same_names_costs_no_forward_pass(tmp_path, shape):
    forward, backward = step(layers(map(shape, range(5)))), [shape(number) for number in reversed(range(5))]
    result = labelled(tmp_path, record(forward, *backward, forward, *backward)).is_exact()
    assert [entry["reason"] for entry in result.report["left_out"]] == [
        "its layers count down, as in a backward pass"
    ] * 2


def test_numbers_from_a_later_stage_must_be_confirmed(tmp_path):
    recording = record(step(layers(map(whole, range(8, 12)), first=8)))
    assert "--first-layer 8" in labelled(tmp_path, recording).refusal
    assert "against --first-layer 4" in labelled(tmp_path, recording, "--first-layer", 4).refusal
    labelled(tmp_path, recording, "--first-layer", 8).is_exact()


def test_numbers_from_one_become_numbers_from_zero_on_request(tmp_path):
    recording = record(step(layers(whole(number, "Layer {}") for number in range(1, 5))))
    assert "numbered from 1" in labelled(tmp_path, recording).refusal
    labelled(tmp_path, recording, "--first-layer", 0).is_exact()


def test_layer_scope_reads_any_numbered_name(tmp_path):
    recording = record(step(layers(whole(number, "stage {}") for number in range(4))))
    labelled(tmp_path, recording, "--layer-scope", "stage").is_exact()


def by_paths(depth):
    return step(layer(n, with_paths(Call(None, WORK), f"layers.{n}.attention.wq")) for n in range(depth))


def test_kernel_paths_need_no_scopes(tmp_path):
    assert labelled(tmp_path, record(by_paths(4), by_paths(4))).is_exact().stacks == [("layers", 4, 2)]


@pytest.mark.parametrize("start", [3, 12])
def test_kernel_paths_leave_out_cut_passes(tmp_path, start):
    one = by_paths(4)
    result = labelled(tmp_path, record(one, one, one, start=start, stop=3 * kernel_count(one) - 6))
    assert result.has_no_wrong_guide().stacks == [("layers", 4, 1)]
    first, last = (entry["reason"] for entry in result.report["left_out"])
    assert ("its start" in first or "only 3 of" in first) and "its end is not shown" in last


@pytest.mark.parametrize(
    "capture",
    [
        Capture(module_scopes=False, numbered_annotations=True, draft_steps=2),
        Capture(numbered_annotations=True, host_lead_us=500_000),
        Capture(passes=("graph", "graph"), kernel_paths=True, scatter_streams=5),
        Capture(passes=("graph", "graph"), kernel_paths=True, activities="gpu", draft_steps=2),
    ],
)
def test_numbers_hold_on_several_streams(tmp_path, capture):
    trace = generate(Model(depth=6, layout="hybrid", side_stream=True, communication=True), capture)
    assert labelled(tmp_path, trace).is_right().methods == ["scopes"] * 2
