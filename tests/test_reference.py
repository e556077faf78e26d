"""The reference method, and the alignment beneath it."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from layertrack.evidence.align import align
from support.labels import labelled
from synthetic import Capture, Damage, Model, damage, generate, judge

MODEL = Model(depth=8, layout="dense_then_moe")
REPLAYS = Capture(passes=("graph",) * 3, module_scopes=False)
EAGER, GRAPH_CAPTURE = Capture(passes=("eager",)), Capture(passes=("capture",), rocm=True)


@pytest.fixture
def against(tmp_path):
    def run(trace, reference, *flags):
        return labelled(tmp_path, trace, "--reference-trace", reference.write(tmp_path / "reference.json"), *flags)

    return run


@pytest.mark.parametrize("reference", [EAGER, GRAPH_CAPTURE], ids=["eager", "capture"])
@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        Model(depth=2),
        Model(depth=8, layout="hybrid", fused_norms=False, shared_gemm_name=True),
        Model(depth=5, layout="alternating", opaque_names=True, communication=True, memsets=True),
    ],
    ids=["dense first", "two layers", "hybrid", "alternating"],
)
def test_every_kernel_of_a_replay_gets_its_layer(against, model, reference):
    result = against(generate(model, REPLAYS), generate(model, reference, seed=1)).is_right()
    assert result.methods == ["reference"] * 3


@pytest.mark.parametrize(
    "capture",
    [
        Capture(passes=("piecewise",) * 2),
        Capture(passes=("piecewise",) * 2, step_style="vllm"),
        Capture(passes=("graph",) * 2, activities="gpu"),
        Capture(passes=("graph",) * 2, scatter_streams=20, head_in_graph=True),
        Capture(passes=("graph",) * 2, draft_steps=3, step_style="sglang"),
    ],
)
def test_holds_however_the_pass_was_launched(against, capture):
    assert against(generate(MODEL, capture), generate(MODEL, EAGER)).is_right().methods == ["reference"] * 2


@pytest.mark.parametrize("change", [{"head_norms": True}, {"first_norm_differs": False}, {"communication": True}])
@pytest.mark.parametrize("in_reference", [False, True])
def test_a_few_kernels_may_differ(against, change, in_reference):
    models = [MODEL, replace(MODEL, **change)][:: 1 if in_reference else -1]
    result = against(generate(models[0], REPLAYS), generate(models[1], EAGER)).is_right(share=0.9)
    assert result.methods == ["reference"] * 3
    assert "; 0 of " not in result.report["evidence"]


@pytest.mark.parametrize("depth", [4, 6, 7, 9, 10, 16])
@pytest.mark.parametrize("launch", ["graph", "piecewise"])
def test_a_deeper_or_shallower_model_is_refused(against, depth, launch):
    trace = generate(Model(depth=8), Capture(passes=(launch,) * 2, step_style="vllm"))
    assert "match no pass" in against(trace, generate(Model(depth=depth), EAGER)).refusal


def test_one_more_layer_of_another_kind_is_refused(against):
    """The replay's first layer is dense, and the reference has only the rest."""
    trace = generate(Model(depth=9, layout="dense_then_moe", dense_layers=1), REPLAYS)
    assert "match no pass" in against(trace, generate(Model(depth=8, layout="moe"), EAGER)).refusal


def test_another_model_is_refused_or_passed_over(against):
    trace, other = generate(MODEL, REPLAYS), generate(Model(depth=8, opaque_names=True), EAGER)
    assert "match no pass" in against(trace, other).refusal
    result = against(trace, other, "--num-layers", 8).is_right(share=0.9)
    assert result.methods == ["cadence"] * 3
    assert "The reference was passed over" in result.done.stdout


def test_says_why_a_trace_cannot_serve(against):
    replays, capture = generate(MODEL, REPLAYS), generate(MODEL, GRAPH_CAPTURE)
    assert "no whole pass with layer scopes" in against(replays, replays).refusal
    for event in capture.events:
        event.get("args", {}).pop("kernel", None)  # as on CUDA
    assert "its launches name no kernels" in against(replays, capture).refusal


def test_a_capture_in_the_trace_itself_is_named(tmp_path):
    result = labelled(tmp_path, generate(MODEL, Capture(passes=("eager", "capture"))))
    assert result.methods == ["scopes"]
    assert ["--reference-trace" in entry["advice"] for entry in result.report["left_out"]] == [True]


def test_scopes_come_before_the_reference(against):
    result = against(generate(MODEL, Capture(passes=("eager", "graph"))), generate(MODEL, EAGER))
    assert result.is_right().methods == ["scopes", "reference"]


def test_a_later_stages_reference_gives_no_numbers_from_zero(against):
    stage = Model(depth=4, first_layer=4)
    trace, reference = generate(stage, REPLAYS), generate(stage, EAGER)
    assert "--first-layer" in against(trace, reference).refusal
    against(trace, reference, "--first-layer", 4).is_right()


def verdict_after_damage(against, seed):
    chance = random.Random(seed)
    model = Model(
        depth=chance.randint(3, 9),
        layout=chance.choice(["uniform", "hybrid", "dense_then_moe", "parallel"]),
        side_stream=chance.random() < 0.3,
    )
    capture = Capture(
        passes=(chance.choice(["graph", "piecewise"]),) * 3,
        step_style=chance.choice(["none", "vllm"]),
        activities=chance.choice(["both", "gpu"]),
    )
    trace = generate(model, capture, seed)
    third = len(trace.work) // 3
    lost = ((chance.randrange(third, 2 * third), chance.choice([1, 4, 12, 30])),)
    trace = damage(trace, Damage(chance.randrange(third), 3 * third - chance.randrange(1, third), lost))
    stated = replace(model, depth=model.depth + chance.choice([0, 0, 0, -1, 1]))
    result = against(trace, generate(stated, EAGER))
    assert result.done.code in (0, 3)
    return judge(trace, result.events if result.done.code == 0 else [])


def test_cuts_and_lost_kernels_never_shift_the_numbers(against):
    verdicts = [verdict_after_damage(against, seed) for seed in range(40)]
    assert [fault for verdict in verdicts for fault in verdict.faults] == []
    assert sum(bool(verdict.labelled) for verdict in verdicts) >= 10


def longest_common_length(first, second):
    row = [0] * (len(second) + 1)
    for letter in first:
        before, row = row, [0]
        for at, other in enumerate(second):
            row.append(before[at] + 1 if letter == other else max(before[at + 1], row[-1]))
    return row[-1]


def test_alignment_is_a_longest_common_subsequence():
    chance = random.Random(0)
    for _ in range(500):
        first, second = ("".join(chance.choices("abc", k=chance.randrange(14))) for _ in range(2))
        length = longest_common_length(first, second)
        edits = len(first) + len(second) - 2 * length
        pairs = align(first, second, edits)
        assert len(pairs) == length
        assert all(first[left] == second[right] for left, right in pairs)
        assert all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(pairs))
        assert align(first, second, edits - 1) is None
