"""Steps and their stages come from the trace alone, with or without a depth."""

import pytest

from layertrack.evidence.step_names import StepName, read_step_name
from layertrack.evidence.steps.timeline import STAGES
from layertrack.trace.indexer import read_index
from layertrack.trace.reread import events_holding
from support.faults import document
from support.loop import GRADIENTS, LAYER, Loop, kernels_by_stage, lengths_us, model

TARGET, DRAFT = len(model(8).split()), len(model(1).split())
with_any_evidence = pytest.mark.parametrize(("depth", "gpu_only"), [(8, False), (None, False), (8, True), (None, True)])


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("step[DECODE bs=64]", ("decode", 64)),
        ("step[EXTEND bs=15 toks=15360]", ("extend", 15, 15360)),
        (
            "step[MIXED bs=5 c_sq=8 c_sk=9 c_sqsq=32 c_sqsk=36 g_sq=3 g_sk=90 g_sqsq=3 g_sqsk=90]",
            ("mixed", 5, 11, 99, 126, 32),
        ),
        ("decode[bs=8]", ("decode", 8)),
        ("execute_context_2(6144)_generation_3(3)", ("mixed", 5, 6147)),
        ("execute_4_context_0(sq0sk0sqsq0sqsk0)_generation_4(sq4sk85sqsq4sqsk85)", ("decode", 4, 4, 85, 85, 0)),
        ("execute_context_1(888_788544)_generation_0(0)", ("prefill", 1, 888)),
        ("execute_new_1_cached_3", ("mixed", 4)),
        ("execute_new_0_cached_3", ("decode", 3)),
        ("ProfilerStep#6", ("unknown",)),
    ],
)
def test_annotations(name, read):
    assert read_step_name(name) == StepName(*read)


@with_any_evidence
def test_a_decode_step_runs_from_one_embedding_to_the_next(tmp_path, depth, gpu_only):
    loop = Loop()
    for _ in range(3):
        loop.run("prepare_tables " + model(8) + "softmax argmax")
        loop.now += 100
    found = loop.timeline(tmp_path, depth, gpu_only=gpu_only)
    assert lengths_us(found) == [(TARGET + 3) * 10 + 100] * 2 + [None]
    assert kernels_by_stage(found, found.steps[0]) == {"forward": TARGET, "sampling": 2, "other": 1}


def test_a_routers_argmax_ends_no_step(tmp_path):
    loop = Loop()
    for _ in range(2):
        loop.run(
            "embedding " + "gemm_qkv flash_attn gemm_router argmax index_select gemm_expert " * 6 + "gemm_head argmax"
        )
    assert lengths_us(loop.timeline(tmp_path)) == [None]
    found = loop.timeline(tmp_path, 6)
    assert [kernels_by_stage(found, step) for step in found.steps] == [{"forward": 38, "sampling": 1}] * 2


@with_any_evidence
@pytest.mark.parametrize("annotated", [True, False])
def test_drafts_ahead_of_the_target(tmp_path, annotated, depth, gpu_only):
    loop = Loop()
    for _ in range(3):
        for name, graph, after in (
            ("draft", model(1) * 2, "build_tree"),
            ("step[TARGET_VERIFY bs=4]", model(8), "argmax VerifyTreeGreedy"),
            ("draft_extend", model(1), ""),
        ):
            with loop.scope(annotated and name):
                loop.replay(graph)
            loop.run(after)
    found = loop.timeline(tmp_path, depth, gpu_only=gpu_only)
    wanted = {"draft": 3 * DRAFT + 1, "verify": TARGET, "sampling": 2}
    assert [kernels_by_stage(found, step) for step in found.steps] == [wanted] * 3


@pytest.mark.parametrize(
    ("scope", "between"),
    [
        (("eagle.py(212): propose", "python_function"), ""),
        (("nn.Module: EagleLlamaForCausalLM_0", "python_function"), ""),
        (("gpu_model_runner: draft",), ""),
        ((None,), "eagle_prepare_inputs_padded_kernel"),
    ],
)
def test_drafts_behind_the_target_and_a_prefill_that_verifies_none(tmp_path, scope, between):
    loop = Loop()
    for step in ("execute_context_1(90)_generation_0(0)", *["execute_context_0(0)_generation_1(3)"] * 2):
        with loop.scope(step):
            loop.run(model(8))
        loop.run("argmax " + between)
        for _ in range(2):
            with loop.scope(*scope):
                loop.run(model(1, head=""))
            loop.run("gemm_draft_head argmax")
    found = loop.timeline(tmp_path)
    rest = {"draft": 2 * (DRAFT + 1) + bool(between), "sampling": 1}
    stages = [kernels_by_stage(found, step) for step in found.steps]
    assert stages == [{"forward": TARGET, **rest}, *[{"verify": TARGET, **rest}] * 2]


def test_a_small_model_is_no_draft_unless_something_says_so(tmp_path):
    loop = Loop()
    for _ in range(3):
        for depth in (8, 2):
            loop.replay(model(depth))
            loop.run("argmax")
    found = loop.timeline(tmp_path, 8)
    assert [kernels_by_stage(found, step)["other"] for step in found.steps] == [len(model(2).split())] * 3
    assert "--draft-config" in " ".join(found.notes)


@pytest.mark.parametrize("shown_by", ["operators", "thread", "names"])
def test_a_training_step_is_the_optimisers_with_all_its_micro_batches(tmp_path, shown_by):
    loop, operators = Loop(), shown_by == "operators"
    for _ in range(3):
        for _ in range(2):
            loop.run(model(4) + "nll_loss_forward")
            with loop.scope(operators and "autograd::engine::evaluate_function: MmBackward0", "cpu_op"):
                loop.run("nll_loss_backward " + GRADIENTS * 4, thread=10 if shown_by == "thread" else 9)
        with loop.scope(operators and "Optimizer.step#AdamW.step"):
            loop.run("multi_tensor_apply multi_tensor_apply")
    found = loop.timeline(tmp_path, gpu_only=shown_by == "names")
    assert [kernels_by_stage(found, step) for step in found.steps] == [
        {"forward": 80, "backward": 42, "optimizer": 2}
    ] * 3
    assert lengths_us(found) == [1240, 1240, None]


def test_a_capture_that_opens_between_two_micro_batches_gives_no_short_step(tmp_path):
    loop = Loop()
    for micro_batches in (1, 3, 3):
        loop.run((model(4) + "nll_loss_forward nll_loss_backward " + GRADIENTS * 4) * micro_batches + "adam")
    assert lengths_us(loop.timeline(tmp_path)) == [None, 1840, None]


@pytest.mark.parametrize(("ending", "is_partial"), [(GRADIENTS * 2, True), (GRADIENTS * 4 + "adam", False)])
def test_a_last_training_step_without_its_optimiser_is_partial(tmp_path, ending, is_partial):
    loop = Loop()
    loop.run(model(4) + "nll_loss_forward nll_loss_backward " + GRADIENTS * 4 + "adam")
    loop.run(model(4) + "nll_loss_forward nll_loss_backward " + ending)
    assert [step.may_be_partial for step in loop.timeline(tmp_path).steps] == [False, is_partial]


def test_a_wait_for_requests_is_no_steps_but_a_stall_is(tmp_path):
    loop, step_us = Loop(), (TARGET + 1) * 10
    for mode, wait_us in (("EXTEND", 90_000), ("EXTEND", 500), ("DECODE", 90_000), ("DECODE", 500), ("EXTEND", 0)):
        with loop.scope(f"step[{mode} bs=1]"):
            loop.run(model(8) + "argmax")
        loop.now += wait_us
    assert lengths_us(loop.timeline(tmp_path)) == [step_us - 1, step_us - 1, step_us + 90_000, step_us - 1, None]


def test_a_lost_replay_leaves_the_step_unknown(tmp_path):
    loop = Loop()
    for is_lost in (False, False, True, False, False):
        loop.replay("" if is_lost else model(8))
        loop.now += TARGET * 10 * is_lost
    found = loop.timeline(tmp_path, 8)
    assert lengths_us(found) == [TARGET * 10, None, TARGET * 10, None]
    assert [step.is_lost for step in found.steps] == [False, True, False, False]
    assert "no kernels" in " ".join(found.notes)


def test_profiler_steps_that_are_not_in_a_row_are_not_one_long_step(tmp_path):
    loop = Loop()
    for number in (1, 2, 7, 8):
        with loop.scope(f"ProfilerStep#{number}"):
            loop.run(model(8))
    assert lengths_us(loop.timeline(tmp_path)) == [TARGET * 10, None, TARGET * 10, None]


def test_work_that_nothing_explains_is_other(tmp_path):
    loop = Loop()
    loop.run(LAYER * 4)
    found = loop.timeline(tmp_path)
    assert [(kernels_by_stage(found, step), step.end_ns) for step in found.steps] == [({"other": 36}, None)]


def test_a_second_look_finds_each_event_once_across_chunks(tmp_path):
    event = '{"ph":"X","cat":"%s","name":"é {\\"ph\\": %d}","pid":1,"tid":1,"ts":1.5,"dur":1,"args":{"a":{"b":"%s"}}}'
    kinds = ["wanted" if number % 7 == 0 else "other" for number in range(9000)]
    path = tmp_path / "trace.json"
    path.write_bytes(document(*((event % (kind, n, kind * 50)).encode() for n, kind in enumerate(kinds))))
    names = [found["name"] for found in events_holding(read_index(path), b"wanted")]
    assert names == [f'é {{"ph": {number}}}' for number in range(0, 9000, 7)]


def test_an_annotation_that_is_repeated_on_each_stream_is_one_step(tmp_path):
    loop = Loop()
    for _ in range(3):
        loop.replay(model(8))
    kernels = [event for event in loop.events if event["cat"] == "kernel"]
    loop.events = list(kernels)
    for first in range(0, len(kernels), 25):  # three streams a pass, one after another
        for kernel in kernels[first : first + 25]:
            kernel["tid"] = first % TARGET
        note = {"cat": "gpu_user_annotation", "name": "step[DECODE bs=2]", "dur": 249}
        loop.events.append(kernels[first] | note)
    assert lengths_us(loop.timeline(tmp_path)) == [TARGET * 10] * 2 + [None]


def test_a_drafts_module_does_not_claim_the_target_that_follows_it(tmp_path):
    loop = Loop()
    for _ in range(2):
        with loop.scope("nn.Module: DraftModel_0", "python_function"):
            loop.run(model(1))
        loop.run(LAYER * 8 + "gemm_head argmax")
    found = loop.timeline(tmp_path)
    assert [kernels_by_stage(found, step)["draft"] for step in found.steps] == [DRAFT] * 2


@pytest.mark.parametrize(("scope", "passes", "after"), [("draft", 2, ""), (None, 1, "build_tree")])
def test_a_draft_that_is_annotated_as_a_decode_opens_no_step(tmp_path, scope, passes, after):
    loop = Loop()
    for _ in range(3):
        with loop.scope(scope):
            for _ in range(passes):
                with loop.scope("step[DECODE bs=4]"):
                    loop.run(model(1))
        loop.run(after)
        with loop.scope("step[TARGET_VERIFY bs=4]"):
            loop.replay(model(8))
    found = loop.timeline(tmp_path, 8)
    wanted = {"draft": passes * DRAFT + bool(after), "verify": TARGET}
    assert [kernels_by_stage(found, step) for step in found.steps] == [wanted] * 3


def test_the_head_of_a_lost_replay_is_not_the_step_befores(tmp_path):
    loop = Loop()
    for is_lost in (False, True, False):
        loop.replay("" if is_lost else model(8, head=""))
        loop.now += TARGET * 10 * is_lost
        loop.run("gemm_head argmax")
    found = loop.timeline(tmp_path, 8)
    assert [kernels_by_stage(found, step) for step in found.steps] == [{"forward": TARGET, "sampling": 1}] * 2


@pytest.mark.parametrize("depth", [8, None])
def test_a_pass_that_lost_layers_is_a_step_and_no_smaller_model(tmp_path, depth):
    loop = Loop()
    for layers in (8, 4, 8, 8):
        loop.replay(model(layers))
        loop.run("argmax")
    found = loop.timeline(tmp_path, depth)
    assert [set(kernels_by_stage(found, step)) for step in found.steps] == [{"forward", "sampling"}] * 4


def test_other_work_inside_a_replay_with_no_launch_does_not_cut_it_in_two(tmp_path):
    loop = Loop()
    loop.replay(model(12))
    middle = loop.events[len(loop.events) // 2]
    loop.events.append(middle | {"name": "fill", "tid": 8, "ts": middle["ts"] + 1, "args": {"correlation": 99}})
    assert lengths_us(loop.timeline(tmp_path, gpu_only=True)) == [None]


def test_the_last_draft_is_known_by_earlier_ones_that_ran_back_to_back(tmp_path):
    loop = Loop()
    for _ in range(3):
        loop.run(f"{model(1) * 2} build_tree {model(8)} argmax VerifyTreeGreedy {model(1)}")
    found = loop.timeline(tmp_path, 8)
    assert found.stage_of[-DRAFT:] == bytes([STAGES.index("draft")]) * DRAFT
