"""The cadence method on synthetic traces: generated ones, and bare kernel sequences written out here."""

import json

import pytest

from random_cases import WRONG, try_case
from support.product import guides_of, label, report_of
from synthetic import Capture, Damage, Model, damage, generate, judge

GRAPHS = Capture(passes=("graph",) * 3, module_scopes=False)
ATTENTION, MLP = "norm qkv rope attention out ", "norm up act down "
LAYER, MOE = ATTENTION + MLP, ATTENTION + "norm router topk experts act experts combine "
LINEAR = "norm in conv scan out " + MLP
EXPERT = "nonzero index gemv silu gemv scatter "
HEAD = "norm head sample "


def labelled(trace, tmp_path, *flags):
    output = tmp_path / "view.json"
    done = label(trace.write(tmp_path / "run.json"), "--output", output, *flags)
    return done, judge(trace, guides_of(output) if done.code == 0 else [])


def write_kernels(path, names, *, graph_size=None):
    """Kernels alone, all equally long, so that nothing but their order is evidence."""
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 1000 + 10 * at, "dur": 9}
        | {"args": {"correlation": 1 + at // (graph_size or 1)}}
        for at, name in enumerate(names.split())
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def guide_starts(tmp_path, names, depth, **options):
    """Each guide's number and the position of its first kernel; None for a refusal."""
    output = tmp_path / f"view{depth}.json"
    done = label(write_kernels(tmp_path / "run.json", names, **options), "--output", output, "--num-layers", depth)
    assert done.code in (0, 3), done.stderr
    return None if done.code else [(g["args"]["layer_id"], (g["ts"] - 1000) // 10) for g in guides_of(output)]


STACKS = {
    "uniform": [LAYER] * 8,
    "three layers": [LAYER] * 3,
    "one dense layer first": [LAYER] + [MOE] * 7,
    "three dense layers first": [LAYER] * 3 + [MOE] * 9,
    "dense and MoE in turn": [LAYER, MOE] * 6,
    "alternating attention": [LAYER, LAYER.replace("attention", "sliding")] * 6,
    "one global layer in six": ([LAYER] * 5 + [LAYER.replace("attention", "split combine")]) * 3,
    "hybrid, three to one": ([LINEAR] * 3 + [LAYER]) * 4,
    "hybrid, one to one": [LINEAR, LAYER] * 6,
    "one norm a layer": ["norm qkv rope attention out up act down "] * 8,
    "one name for every GEMM": ["norm gemm rope attention gemm norm gemm act gemm "] * 8,
    "another first norm": [LAYER.replace("norm", "first_norm", 1)] + [LAYER] * 7,
    "extra work after the first layers": [LAYER + "select add "] * 3 + [LAYER] * 9,
    "two odd kernels in one layer": [LAYER] * 4 + [LAYER.replace("rope", "rope fill cast")] + [LAYER] * 7,
    "an indexer in a few layers": [LAYER, LAYER.replace("rope", "compress logits topk rope"), LAYER, LAYER] * 3,
    "a table look-up in one layer": [LAYER] * 5 + [LAYER.replace("qkv", "hash gather project gate qkv")] + [LAYER] * 6,
    "one layer without attention": [LAYER] * 6 + [MLP] + [LAYER] * 4,
    "one-off kernels in the first layer": [LAYER.replace("rope", "arange cos sin rope")] + [LAYER] * 7,
    "norm names that alternate": [LAYER.replace("norm", "norm_odd"), LAYER.replace("norm", "norm_even")] * 5,
    "no kernel that comes once in every layer": (
        ["norm gemm window gemm norm gemm act gemm "] * 3 + ["norm gemm act act global gemm norm gemm act gemm "]
    )
    * 3,
    "kernels that come twice": ["norm mix sinkhorn qkv attention out post norm mix sinkhorn up act down post "] * 8,
    "a loop over as many experts as layers": [ATTENTION + "norm router " + EXPERT * 8 + "add "] * 8,
    "a loop of any length": [ATTENTION + "norm router " + EXPERT * turns + "add " for turns in (3, 1, 9, 0, 4, 12)],
    "no cache write in the last layers": [LAYER.replace("rope", "rope cache")] * 8 + [LAYER] * 4,
}


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("layers", STACKS.values(), ids=STACKS)
def test_only_the_true_depth_fits_and_each_guide_starts_at_its_norm(tmp_path, layers, passes):
    names, expected = "", []
    for _ in range(passes):
        names += "prepare embed "
        for number, layer in enumerate(layers):
            expected.append((number, len(names.split())))
            names += layer
        names += HEAD
    assert guide_starts(tmp_path, names, len(layers)) == expected
    for wrong in sorted({*range(1, 2 * len(layers) + 2), passes * len(layers)} - {len(layers)}):
        assert guide_starts(tmp_path, names, wrong) is None, wrong


@pytest.mark.parametrize("stack", ["uniform", "one dense layer first", "dense and MoE in turn", "hybrid, three to one"])
def test_unfused_norms_and_one_gemm_name_do_not_make_halves_into_layers(tmp_path, stack):
    norm = " ".join(f"elementwise_kernel<{op}>" for op in ("cast", "pow", "mean", "add", "rsqrt", "mul"))
    spelling = {"norm": norm} | dict.fromkeys(("qkv", "out", "up", "down", "in", "router"), "gemm")
    layers = STACKS[stack]
    for passes in (1, 3):
        names = " ".join(
            spelling.get(name, name) for name in (f"prepare embed {''.join(layers)}{HEAD}" * passes).split()
        )
        for wrong in {*range(3, 2 * len(layers) + 2)} - {len(layers)}:
            assert guide_starts(tmp_path, names, wrong) is None, (passes, wrong)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(LAYER * 8, id="nothing before or after"),
        pytest.param(LAYER * 8 + HEAD, id="no start"),
        pytest.param("embed " + LAYER * 8, id="no end"),
        pytest.param(LAYER * 5 + HEAD + "embed " + LAYER * 3, id="two part passes"),
        pytest.param(("embed " + LAYER * 4 + HEAD) * 2, id="two whole passes"),
        pytest.param(("embed " + LAYER * 3 + HEAD) * 8, id="eight whole passes"),
        pytest.param("embed " + LAYER * 7 + HEAD + "embed fuse " + LAYER + HEAD, id="a target and its draft"),
        pytest.param("embed embed " + (ATTENTION * 2 + MLP * 2) * 4 + HEAD * 2, id="micro-batches by halves"),
        pytest.param("embed embed " + LAYER * 8 + HEAD * 2, id="micro-batches by layers"),
        pytest.param("loss " + "down_dgrad act_bwd up_dgrad norm_bwd attention_bwd norm_bwd " * 8 + "adam", id="back"),
    ],
)
def test_a_count_of_eight_is_not_eight_layers(tmp_path, names):
    assert guide_starts(tmp_path, names, 8) is None


def configured(tmp_path, names, **fields):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    return label(write_kernels(tmp_path / "run.json", names), "--check", "--json", "--config", tmp_path)


def stacks_of(done):
    return [(stack["stack"], stack["depth"], stack["passes"]) for stack in done.succeeded().summary["stacks"]]


def test_one_block_a_layer_is_found_through_the_configs_pattern(tmp_path):
    blocks = {"M": "norm in conv scan out ", "*": "norm qkv rope attention out ", "E": "norm router experts combine "}
    pattern = "MEM*EMEMM*EME"
    names = ("prepare embed " + "".join(map(blocks.get, pattern)) + HEAD) * 2
    assert stacks_of(configured(tmp_path, names, hybrid_override_pattern=pattern)) == [("layers", 13, 2)]
    assert configured(tmp_path, names, hybrid_override_pattern="MEME*MEM*EMEM").code == 3
    assert configured(tmp_path, names, num_hidden_layers=13).code == 3


def test_neighbours_that_share_neither_half_are_found_through_the_configs_periods(tmp_path):
    mixers = ["norm in conv scan project "] * 2 + [ATTENTION, "norm in conv scan project "]
    layers = [mixers[n % 4] + ("norm router topk experts combine " if n % 2 else MLP) for n in range(12)]
    periods = {"attn_layer_period": 4, "attn_layer_offset": 2, "expert_layer_period": 2, "expert_layer_offset": 1}
    done = configured(
        tmp_path, "prepare embed " + "".join(layers) + HEAD, num_hidden_layers=12, num_experts=8, **periods
    )
    assert stacks_of(done) == [("layers", 12, 1)]


def test_unnamed_passes_back_to_back_are_not_layers_with_a_loop_inside(tmp_path):
    """No name shows a norm or a sampler. The inner repeat fills the outer one, around which nothing else runs."""
    names = ("p q " + "a b c d e " * 4 + "x y ") * 6
    assert [number for number, _ in guide_starts(tmp_path, names, 4)] == [0, 1, 2, 3] * 6
    assert guide_starts(tmp_path, names, 6) is None


def test_only_the_depth_chooses_between_unnamed_layers_and_a_loop_that_fills_them(tmp_path):
    names = "open load " + ("p q " + "a b c d e " * 4 + "x y ") * 6 + "close store"
    assert [number for number, _ in guide_starts(tmp_path, names, 6)] == list(range(6))
    assert [number for number, _ in guide_starts(tmp_path, names, 4)] == [0, 1, 2, 3] * 6


def test_two_towers_of_one_depth_are_two_stacks(tmp_path):
    towers = ["".join(f"{tower}_{name} " for name in ("embed " + LAYER * 6 + HEAD).split()) for tower in ("in", "out")]
    source = write_kernels(tmp_path / "run.json", "".join(towers) * 2)
    assert stacks_of(label(source, "--check", "--json", "--num-layers", 6)) == [("layers", 6, 2), ("layers 2", 6, 2)]
    done = configured(tmp_path, "".join(towers) * 2, encoder_layers=6, decoder_layers=6)
    assert stacks_of(done) == [("encoder_layers", 6, 2), ("decoder_layers", 6, 2)]


def test_a_mark_that_the_head_uses_too_does_not_shift_the_layers(tmp_path):
    """`topk` comes as often as there are layers: the dense one lacks it, and the sampler has it."""
    starts = guide_starts(tmp_path, "prepare embed " + LAYER + MOE * 7 + "norm head topk pick", 8)
    assert starts == [(0, 2), *((number, 11 + 12 * (number - 1)) for number in range(1, 8))]


def test_what_the_last_layer_lost_is_not_taken_for_the_start_of_every_layer(tmp_path):
    """No name says which kernel is a norm, and the closing ones are at neither end of the pass."""
    opening, closing = "a b c d ", "e f g h i j "
    starts = guide_starts(tmp_path, "embed " + (opening + closing) * 7 + opening + "head", 8)
    assert starts == [(number, 1 + 10 * number) for number in range(8)]


def test_a_final_norm_and_a_head_that_look_like_a_layers_opening_are_in_no_layer(tmp_path):
    opening = "".join(f"elementwise_kernel<{op}> " for op in ("pow", "mean", "rsqrt", "mul")) + "gemm "
    closing = "rope attention out act down "
    starts = guide_starts(tmp_path, "embed " + (opening + closing) * 8 + opening + "sample", 8)
    assert starts == [(number, 1 + 10 * number) for number in range(8)]


def test_a_shallower_pass_of_the_same_kernels_is_listed(tmp_path):
    names = ("prepare embed " + LAYER * 12 + HEAD + "fuse embed " + LAYER * 3 + HEAD) * 3
    done = label(write_kernels(tmp_path / "run.json", names), "--check", "--json", "--num-layers", 12)
    assert (stacks_of(done), done.summary["passes_left_out"]) == ([("layers", 12, 3)], 3)


def test_a_pattern_that_puts_mamba_where_attention_runs_is_refused(tmp_path):
    blocks = {"M": "norm in conv scan out ", "*": "norm qkv rope attention out ", "E": "norm router experts combine "}
    names = ("prepare embed " + "".join(map(blocks.get, "MEM*EMEMM*EME")) + HEAD) * 2
    assert configured(tmp_path, names, hybrid_override_pattern="*E*ME*E**ME*E").code == 3


def test_a_mark_that_an_indexer_uses_too_does_not_cut_its_layer_in_two(tmp_path):
    plain = "scale quant qkv rope attention out quant up act down "
    indexed = plain.replace("rope", "rope quant logits rope")
    names = "embed " + (plain * 3 + indexed) * 3 + "head sample"
    assert guide_starts(tmp_path, names, 15) is None
    assert len(guide_starts(tmp_path, names, 12)) == 12


def replayed(tmp_path, names, edit, *flags):
    """Two launches of one graph. `edit` changes the second's kernels."""
    events = []
    for turn in (1, 2):
        slot = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "dur": 9, "args": {"correlation": turn}}
        kernels = [slot | {"name": name, "ts": 10_000 * turn + 10 * at} for at, name in enumerate(names.split())]
        launch = slot | {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "pid": 9, "ts": 10_000 * turn - 20}
        events += [launch, *(edit(kernels) if turn == 2 else kernels)]
    (tmp_path / "run.json").write_text(json.dumps({"traceEvents": events}))
    label(tmp_path / "run.json", "--output", tmp_path / "view.json", *flags).succeeded()
    return [row for row in report_of(tmp_path / "view.json")["layers"] if row["pass_index"] == 1]


def test_other_work_on_a_replays_own_stream_is_in_no_layer(tmp_path):
    def with_preparation(kernels):
        for number, kernel in enumerate(kernels[20:32]):
            own = kernel | {"ts": kernel["ts"] + 9, "dur": 1, "args": {"correlation": 10 + number}}
            call = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "ts": kernel["ts"]}
            kernels += [own | {"name": f"prepare_{number}"}, own | call]
        return kernels

    rows = replayed(tmp_path, "embed " + LAYER * 8 + HEAD, with_preparation, "--num-layers", 8)
    assert [(row["layer_id"], row["kernels"]) for row in rows] == [(number, 9) for number in range(8)]


def test_names_out_of_order_in_a_replay_are_a_doubt(tmp_path):
    def with_two_layers_sorted(kernels):
        for kernel, name in zip(kernels[37:55], sorted((LAYER * 2).split()), strict=True):
            kernel["name"] = name
        return kernels

    rows = replayed(tmp_path, "embed " + LAYER * 10 + HEAD, with_two_layers_sorted, "--num-layers", 10)
    assert [row["layer_id"] for row in rows] == list(range(10))
    assert [row["layer_id"] for row in rows if row["doubt"]] == [4, 5]


def test_the_count_of_uncertain_kernels_covers_a_wrong_cut(tmp_path):
    """Nothing shows whether the look-up closes one layer or opens the next, as it does."""
    layers = [LAYER] * 3 + ["hash gather gate " + LAYER] + [LAYER] * 4
    rows = replayed(tmp_path, "embed " + "".join(layers) + HEAD, list, "--num-layers", 8)
    assert [row["kernels"] for row in rows[2:4]] == [12, 9]
    assert {found["uncertain_kernels"] for found in report_of(tmp_path / "view.json")["labelled_passes"]} == {3}


def test_a_refusal_says_what_was_seen(tmp_path):
    def refusal(names, depth):
        done = label(write_kernels(tmp_path / "run.json", names), "--check", "--num-layers", depth)
        assert done.code == 3
        return done.stderr

    whole = refusal(("prepare embed " + LAYER * 6 + HEAD) * 5, 8)
    assert "6 layers in each of 5 passes" in whole
    assert "Capture for longer" not in whole
    assert "Capture for longer" in refusal(LAYER * 5 + HEAD + "embed " + LAYER * 3, 8)


def test_a_cut_pass_before_scoped_ones_is_not_called_two_micro_batches(tmp_path):
    """Without the scoped layers between them, the other passes' heads follow one another."""
    whole = generate(Model(depth=12), Capture(passes=("eager",) * 3), seed=1)
    cut = damage(whole, Damage(start=whole.index_of(0, layer=7, role="qkv")))
    done, _ = labelled(cut, tmp_path, "--num-layers", 12)
    assert "its start is not shown" in done.succeeded().stdout
    assert "micro-batches" not in done.stdout


def test_no_draft_is_named_where_there_is_none(tmp_path):
    source = write_kernels(tmp_path / "run.json", ("prepare embed " + LAYER * 6 + HEAD) * 3)
    assert "draft" not in label(source, "--check", "--num-layers", 6).succeeded().stdout


def test_a_middle_stage_has_only_a_send_and_a_receive_between_its_passes(tmp_path):
    source = write_kernels(tmp_path / "run.json", ("ncclSendRecv " + LAYER * 6 + "ncclSendRecv ") * 3)
    label(source, "--num-layers", 6, "--first-layer", 6, "--output", tmp_path / "view.json").succeeded()
    assert [guide["name"] for guide in guides_of(tmp_path / "view.json")] == [f"L{n}" for n in range(6, 12)] * 3


def test_an_optimisers_loop_over_parameters_is_no_stack(tmp_path):
    step = "".join(f"elementwise_kernel<{op}> " for op in ("mul", "add", "sqrt", "div"))
    assert guide_starts(tmp_path, "loss " + step * 8 + "zero", 8) is None


def test_equal_replays_back_to_back_are_passes(tmp_path):
    size = 6 * len(LAYER.split())
    starts = guide_starts(tmp_path, LAYER * 18, 6, graph_size=size)
    # The first replay has no recorded launch and opens the capture, so it may be the end of a longer one.
    assert starts == [(at % 6, at * size // 6) for at in range(6, 18)]
    assert guide_starts(tmp_path, LAYER * 18, 18, graph_size=size) is None


@pytest.mark.parametrize("launch", ["eager", "graph", "piecewise"])
@pytest.mark.parametrize("layout", ["uniform", "moe", "dense_then_moe", "alternating", "hybrid", "parallel"])
def test_every_layout_and_launch_mode(tmp_path, layout, launch):
    model = Model(depth=12, layout=layout, side_stream=True, communication=True, opaque_names=True)
    capture = Capture(passes=(launch,) * 2, module_scopes=False, scatter_streams=5, own_stream_overlap=0.1)
    _, verdict = labelled(generate(model, capture, seed=1), tmp_path, "--num-layers", 12)
    assert (verdict.guides, verdict.faults, verdict.unlabelled) == (24, [], [])
    assert verdict.share >= 0.9


def test_without_a_depth_it_lists_candidates_and_picks_none(tmp_path):
    done, _ = labelled(generate(Model(depth=10), GRAPHS, seed=1), tmp_path, "--json")
    assert done.code == 3
    assert [(c["depth"], c["runs"], bool(c["kernels"])) for c in done.summary["candidate_depths"]] == [(10, 3, True)]
    assert "--config" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_a_scoped_prefill_gives_the_depth_of_graph_decode(tmp_path):
    trace = generate(Model(depth=8), Capture(passes=("eager", "graph", "graph"), prefills=1), seed=1)
    _, verdict = labelled(trace, tmp_path)
    assert (verdict.faults, verdict.unlabelled) == ([], [])
    firsts = [guide["args"] for guide in guides_of(tmp_path / "view.json") if guide["name"] == "L0"]
    assert [(args["pass_index"], args["method"]) for args in firsts] == [(0, "scopes"), (1, "cadence"), (2, "cadence")]


def training(*, recompute=False, activities="both", opaque_names=True):
    capture = Capture(module_scopes=False, prefills=2, training=True, recompute=recompute, activities=activities)
    return generate(Model(depth=12, opaque_names=opaque_names), capture, seed=1)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("activities", "opaque_names"), [("both", True), ("gpu", False)], ids=["autograd", "names"])
def test_a_backward_pass_counts_down(tmp_path, recompute, activities, opaque_names):
    trace = training(recompute=recompute, activities=activities, opaque_names=opaque_names)
    _, verdict = labelled(trace, tmp_path, "--num-layers", 12)
    assert verdict.faults == []
    backward = [
        guide["name"] for guide in guides_of(tmp_path / "view.json") if guide["args"]["direction"] == "backward"
    ]
    assert backward == [f"L{number}" for number in reversed(range(12))] * 2


def test_a_backward_pass_whose_cuts_do_not_mirror_the_forward_ones_gets_no_guides(tmp_path):
    """Unfused norms hide where a recomputed full-attention layer ends, so its neighbour would get half of it."""
    model = Model(depth=12, layout="hybrid", fused_norms=False, head_norms=True, first_norm_differs=False, memsets=True)
    capture = Capture(passes=("eager",) * 2, module_scopes=False, activities="gpu", training=True, recompute=True)
    done, verdict = labelled(generate(model, capture, seed=1), tmp_path, "--num-layers", 12)
    assert (verdict.faults, verdict.guides) == ([], 24)
    listed = report_of(tmp_path / "view.json")["left_out"]
    assert [entry["reason"].partition(":")[0] for entry in listed] == ["a backward pass"] * 2
    assert {entry["advice"] for entry in listed} == {"Capture CPU activity too."}
    assert "a backward pass" in done.stdout


def test_a_backward_pass_that_nothing_names_gets_no_guides(tmp_path):
    _, verdict = labelled(training(activities="gpu"), tmp_path, "--num-layers", 12)
    assert (verdict.guides, verdict.faults) == (24, [])


@pytest.mark.parametrize("harm", ["opens", "closes", "loses"])
def test_a_damaged_pass_is_left_out_beside_its_whole_neighbours(tmp_path, harm):
    whole = generate(Model(depth=12), GRAPHS, seed=1)
    first = whole.index_of(1, layer=3)
    harms = {
        "opens": Damage(start=whole.index_of(0, layer=3)),
        "closes": Damage(stop=whole.index_of(2, layer=8)),
        "loses": Damage(lost=((first, whole.index_of(1, layer=5) - first),)),
    }
    done, verdict = labelled(damage(whole, harms[harm]), tmp_path, "--num-layers", 12, "--json")
    assert (verdict.guides, verdict.faults, verdict.unlabelled) == (24, [], [])
    assert done.summary["passes_left_out"] == 1


def test_lost_layers_do_not_make_a_shallower_model(tmp_path):
    whole = generate(Model(depth=12), Capture(passes=("graph",), module_scopes=False), seed=1)
    first = whole.index_of(0, layer=3)
    trace = damage(whole, Damage(lost=((first, whole.index_of(0, layer=5) - first),)))
    done, _ = labelled(trace, tmp_path, "--num-layers", 10)
    assert done.code == 3
    assert "idle" in done.stderr


def test_a_later_stage_needs_its_own_depth_and_first_layer(tmp_path):
    trace = generate(Model(depth=8, first_layer=16), GRAPHS, seed=1)
    (tmp_path / "config.json").write_text('{"num_hidden_layers": 24}')
    for flags in (["--config", tmp_path], ["--num-layers", 8]):
        done, _ = labelled(trace, tmp_path, *flags)
        assert done.code == 3
        assert "--first-layer" in done.stderr
    _, verdict = labelled(trace, tmp_path, "--num-layers", 8, "--first-layer", 16)
    assert (verdict.guides, verdict.faults) == (24, [])


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_cases_get_no_wrong_label_at_the_true_depth(first_seed):
    results = {seed: try_case(seed) for seed in range(first_seed, first_seed + 50)}
    assert [seed for seed, findings in results.items() if findings[WRONG]] == []
    assert sum(findings["labelled at the true depth"] for findings in results.values()) >= 30
