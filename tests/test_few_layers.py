"""Drafts, models of one or two layers, and repeats that are no layers, on traces written out here."""

import json
from contextlib import contextmanager

import pytest

from random_cases import WRONG, try_case
from support.product import guides_of, label, report_of
from synthetic import Capture, Model, generate, judge

ATTENTION, MLP = "rms_norm gemm_qkv rope flash_attn gemm_o ", "rms_norm gemm_up silu gemm_down "
LAYER = ATTENTION + MLP
MOE = ATTENTION + "rms_norm gemm_router topk index_select moe_gemm silu moe_gemm moe_sum "
LATENT = "rms_norm gemm_a rms_norm gemm_b rope bmm flash_mla bmm gemm_o " + MLP
MAMBA = "rms_norm gemm_in causal_conv1d gemm_x gemm_dt selective_scan gemm_out "
HEAD = "rms_norm gemm_head argmax "
NORM_STEPS = "".join(f"elementwise_kernel<{op}> " for op in ("pow_tensor_scalar", "MeanOps", "add", "rsqrt_kernel"))


class Script:
    """Kernels of 9 us. Those that `layers` runs are the truth: (stack, number, start, end)."""

    def __init__(self):
        self.events, self.truth, self.now, self.calls, self.in_graph = [], [], 1000, 0, False

    def _host(self, category, name, start, length, **args):
        row = {"ph": "X", "pid": 9, "tid": 9, "ts": start - 0.5, "dur": length}
        self.events.append(row | {"cat": category, "name": name, "args": args})

    def _launch(self, name):
        self.calls += 1
        self._host("cuda_runtime", name, self.now, 0.25, correlation=self.calls)

    def run(self, names):
        for name in names.split():
            if not self.in_graph:
                self._launch("cudaLaunchKernel")
            row = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "ts": self.now, "dur": 9}
            self.events.append(row | {"name": name, "args": {"correlation": self.calls}})
            self.now += 10

    def layers(self, layers, stack="layers"):
        for number, names in enumerate(layers):
            start = self.now
            self.run(names)
            self.truth.append((stack, number, start, self.now - 1))

    @contextmanager
    def graph(self):
        self._launch("cudaGraphLaunch")
        self.in_graph = True
        yield
        self.in_graph = False

    @contextmanager
    def scope(self, name, category="user_annotation"):
        start, self.now = self.now, self.now + 1
        yield
        self._host("python_function" if name.startswith("nn.") else category, name, start, self.now - start - 0.25)

    def label(self, folder, *flags):
        self.output = folder / f"view{len(list(folder.iterdir()))}.json"
        (folder / "run.json").write_text(json.dumps({"traceEvents": self.events}))
        done = label(folder / "run.json", "--output", self.output, "--json", *flags)
        assert done.code in (0, 3), done.stderr
        return done

    def guides(self, folder, *flags):
        if self.label(folder, *flags).code:
            return None
        found = ((g["args"], g["ts"], g["ts"] + g["dur"]) for g in guides_of(self.output))
        return sorted(((args["stack"], args["layer_id"], *span) for args, *span in found), key=lambda own: own[2])


def generated(layers, steps=6):
    own = Script()
    for _ in range(steps):
        own.run("prepare embedding")
        own.layers(layers)
        own.run(HEAD)
    own.run("join_tokens copy_out")
    return own


SHALLOW = {
    "one layer": [LAYER],
    "two layers": [LAYER] * 2,
    "dense, then MoE": [LAYER, MOE],
    "MoE": [MOE] * 2,
    "latent attention": [LATENT] * 2,
    "Mamba": [MAMBA] * 2,
    "hybrid": [MAMBA + MLP, LAYER],
    "parallel blocks": [ATTENTION + "gemm_up gelu gemm_down add "] * 2,
    "unfused norms": [LAYER.replace("rms_norm ", NORM_STEPS)] * 2,
    "unfused attention": [LAYER.replace("flash_attn", "bmm softmax bmm")] * 2,
    "norms after each half too": [ATTENTION + "rms_norm " + MLP + "rms_norm add "] * 2,
}


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("layers", SHALLOW.values(), ids=SHALLOW)
def test_a_shallow_model_fits_its_depth_and_no_count_of_steps(tmp_path, layers, steps):
    own = generated(layers, steps)
    assert own.guides(tmp_path, "--num-layers", len(layers)) == own.truth
    for wrong in {3 - len(layers), 6, 6 * len(layers)}:
        assert own.guides(tmp_path, "--num-layers", wrong) is None, wrong


def test_the_only_candidate_of_a_shallow_model_is_its_layers(tmp_path):
    done = generated([LAYER] * 2, 12).label(tmp_path)
    assert [(own["depth"], own["runs"]) for own in done.summary["candidate_depths"]] == [(2, 12)]


@pytest.mark.parametrize(
    "names",
    [
        pytest.param("moe_sum " + LAYER * 2 + HEAD, id="the end of a deeper pass"),
        pytest.param("embedding " + LAYER * 2 + "rms_norm gemm_qkv", id="the start of one"),
        pytest.param("embedding " + ATTENTION + LAYER + HEAD, id="self-attention and cross-attention"),
        pytest.param("embedding " + (LAYER.replace("flash_attn", "mix") * 3 + LAYER) * 2 + HEAD, id="unnamed mixers"),
    ],
)
def test_two_attention_kernels_are_not_two_layers(tmp_path, names):
    own = Script()
    own.run(names)
    assert own.guides(tmp_path, "--num-layers", 2) is None


@pytest.mark.parametrize("scope", ["nn.Module: Encoder_0", "model_forward"])
@pytest.mark.parametrize("layer", [LAYER, "gemm_qkv flash_attn gemm_o layer_norm gemm_up gelu gemm_down layer_norm "])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_call_of_the_model_shows_the_ends_of_one_without_an_embedding(tmp_path, scope, layer, depth):
    own = Script()
    own.run("make_input fill")
    for _ in range(5):
        with own.scope(scope):
            own.layers([layer] * depth)
    own.run("compare copy_out")
    assert own.guides(tmp_path, "--num-layers", depth) == own.truth
    assert own.guides(tmp_path, "--num-layers", 5 * depth) is None


def speculating(opening, layers, closing, *, passes=3, scopes=False):
    own = Script()
    for _ in range(3):
        with own.scope("draft"), own.scope("unrelated") if scopes else own.graph():
            for _ in range(passes):
                with own.scope("nn.Module: SmallModel_0" if scopes else "unrelated"):
                    own.run(opening)
                    for number, names in enumerate(layers):
                        with own.scope(f"nn.Module: SmallLayer_{number}" if scopes else "unrelated"):
                            own.layers([names], "draft")
                        own.truth[-1] = ("draft", number, *own.truth[-1][2:])
                    own.run(closing)
        with own.scope("step[TARGET_VERIFY bs=8]"), own.graph():
            own.run("embedding")
            own.layers([LAYER] * 8)
            own.run(HEAD)
    return own


TOP_K = "gemm_head softmax topk "
DRAFTS = {
    "EAGLE, without a first or a final norm": ("embedding cat gemm_fc", [LAYER.partition(" ")[2]], TOP_K),
    "EAGLE-3": ("embedding", [LAYER.replace("gemm_qkv", "cat gemm_qkv")], "rms_norm " + TOP_K),
    "MTP": ("embedding rms_norm rms_norm cat gemm_fc", [LATENT], "rms_norm " + TOP_K),
    "two layers": ("embedding cat gemm_fc", [LAYER] * 2, HEAD),
    "a small model": ("embedding", [LAYER.replace("gemm", "gemv")] * 4, "rms_norm " + TOP_K),
}


@pytest.mark.parametrize("passes", [1, 2, 5])
@pytest.mark.parametrize(("opening", "layers", "closing"), DRAFTS.values(), ids=DRAFTS)
def test_each_draft_pass_gets_guides_of_its_own(tmp_path, opening, layers, closing, passes):
    own = speculating(opening, layers, closing, passes=passes)
    assert own.guides(tmp_path, "--num-layers", 8, "--draft-layers", len(layers)) == own.truth


@pytest.mark.parametrize(("depth", "flags"), [(1, ("--draft-layers", 1)), (2, ()), (4, ()), (4, ("--draft-layers", 4))])
def test_a_draft_with_scopes(tmp_path, depth, flags):
    own = speculating("embedding cat gemm_fc", [LAYER] * depth, HEAD, scopes=True)
    assert own.guides(tmp_path, "--num-layers", 8, *flags) == own.truth


def test_without_a_draft_depth_the_target_is_labelled_and_a_note_names_the_flag(tmp_path):
    own = speculating(*DRAFTS["MTP"])
    assert "--draft-config" in own.label(tmp_path, "--num-layers", 8).stdout
    assert {guide["args"]["stack"] for guide in guides_of(own.output)} == {"layers"}


@pytest.mark.parametrize(("depth", "draft_depth"), [(8, 2), (8, 3), (7, 1), (3, 1), (1, 1)])
def test_a_wrong_depth_of_either_model_is_refused(tmp_path, depth, draft_depth):
    assert speculating(*DRAFTS["MTP"]).guides(tmp_path, "--num-layers", depth, "--draft-layers", draft_depth) is None


def test_prediction_layers_that_do_not_fit_leave_the_target_labelled(tmp_path):
    (tmp_path / "config.json").write_text('{"num_hidden_layers": 8, "num_nextn_predict_layers": 2}')
    done = speculating(*DRAFTS["MTP"]).label(tmp_path, "--config", tmp_path)
    assert ([own["stack"] for own in done.summary["stacks"]], done.summary["passes_left_out"]) == (["layers"], 3)


@pytest.mark.parametrize("launch", ["eager", "graph", "piecewise"])
@pytest.mark.parametrize(("layout", "depth"), [("uniform", 1), ("moe", 1), ("uniform", 2), ("alternating", 4)])
def test_generated_drafts(tmp_path, launch, layout, depth):
    capture = Capture((launch,) * 2, module_scopes=False, step_style="sglang", draft_steps=3, draft_depth=depth)
    trace = generate(Model(depth=8, layout=layout, communication=True), capture, seed=1)
    flags = "--num-layers", 8, "--draft-layers", depth, "--output", tmp_path / "view.json"
    label(trace.write(tmp_path / "run.json"), *flags).succeeded()
    verdict = judge(trace, guides_of(tmp_path / "view.json"))
    assert (verdict.guides, verdict.faults) == (2 * (8 + 3 * depth), [])
    assert verdict.share > 0.95


BLOCK = "conv_a batch_norm relu conv_b batch_norm conv_c batch_norm add relu "
LOOP = "elementwise_kernel<mask> cub_reduce cub_select elementwise_kernel<index> cub_scan reduce_kernel<sum> "


@pytest.mark.parametrize(
    "names",
    [
        pytest.param("embedding " + LAYER * 4 + HEAD + LOOP * 6 + "copy_out", id="post-processing"),
        pytest.param("conv_stem pool " + BLOCK * 6 + "conv_down " + BLOCK.replace("_", "_wide_") * 2, id="a stage"),
        pytest.param(
            "load fill " + ("embedding " + LAYER * 2 + "pool gemm ") * 6 + "copy_out", id="an encoder's steps"
        ),
    ],
)
def test_a_repeat_that_is_no_stack_is_neither_labelled_nor_a_candidate(tmp_path, names):
    own = Script()
    own.run(names)
    done = own.label(tmp_path, "--num-layers", 6)
    assert done.code == 3
    assert 6 not in [candidate["depth"] for candidate in done.summary["candidate_depths"]]


def test_layers_that_route_by_an_argmax_and_a_look_up_are_not_steps(tmp_path):
    own = generated([ATTENTION + "rms_norm gemm_router argmax index_select gemm_up relu gemm_down "] * 6, 1)
    assert own.guides(tmp_path, "--num-layers", 6) == own.truth


def test_a_convolutional_model_that_is_one_stack_is_labelled(tmp_path):
    own = Script()
    own.run("conv_stem pool")
    own.layers(["batch_norm conv_a relu batch_norm conv_b conv_c add "] * 6)
    own.run("pool gemm")
    assert own.guides(tmp_path, "--num-layers", 6) == own.truth


@pytest.mark.parametrize("scope", ["nn.Module: Encoder_0", "model_inference"])
def test_a_scope_around_each_call_parts_deeper_passes_that_have_no_ends_of_their_own(tmp_path, scope):
    own = Script()
    for _ in range(3):
        with own.scope(scope):
            own.layers([LAYER] * 4)
    assert own.guides(tmp_path, "--num-layers", 4) == own.truth
    assert own.guides(tmp_path, "--num-layers", 12) is None


def test_layers_with_a_convolution_beside_unfused_attention_are_no_convolutional_stage(tmp_path):
    layer = "rms_norm gemm_qkv conv_short bmm softmax bmm gemm_o " + MLP
    own = generated([layer, layer, layer.replace("silu", "silu gemm_gate")] * 3, 2)
    assert own.guides(tmp_path, "--num-layers", 9) == own.truth


def test_layers_are_alike_although_only_every_other_one_has_a_kernel_named_as_attention(tmp_path):
    own, window = Script(), "rms_norm gemm_qkv rope zork gemm_o rms_norm gemm_router gemm_up gemm_down gemm_sum "
    with own.graph():
        own.run("embedding")
        own.layers([window, window.replace("zork", "zork reduce_segments")] * 4)
        own.run("rms_norm")
    own.run("gemm_head argmax")
    for event, following in zip(own.events[1:], own.events[2:], strict=False):
        event["dur"] = min(event["dur"], 9 if following["name"] == "reduce_segments" else 2)
    assert [guide[:3] for guide in own.guides(tmp_path, "--num-layers", 8)] == [layer[:3] for layer in own.truth]


def test_the_steps_of_an_unnamed_norm_are_no_layers():
    assert not try_case(720419)[WRONG]


@pytest.mark.parametrize("seed", [950211, 961964], ids=["its first", "an inner one"])
def test_a_replay_that_lost_half_a_layer_shifts_no_guide(seed):
    findings = try_case(seed)
    assert (findings["labelled at the true depth"], findings[WRONG]) == (1, 0)


def replayed(*replays):
    """The head runs outside each replay."""
    own = Script()
    for names in replays:
        with own.graph():
            own.run(names)
        own.run(HEAD)
    return own


def test_a_replay_that_opens_in_a_layer_is_left_out_beside_a_whole_one(tmp_path):
    own = replayed("gemm_up silu gemm_down " + LAYER * 5, LAYER * 6)
    (entry,) = own.label(tmp_path, "--num-layers", 6).succeeded().summary["left_out"]
    assert "lacks kernels that another has" in entry["reason"]
    assert [row["kernels"] for row in report_of(own.output)["layers"]] == [9] * 6


def test_the_layers_after_lost_kernels_are_not_taken_for_shuffled(tmp_path):
    own = replayed(LAYER * 9 + "gemm_o " + MLP + LAYER * 8)
    own.label(tmp_path, "--num-layers", 18).succeeded()
    assert [(row["kernels"], row["doubt"]) for row in report_of(own.output)["layers"][10:]] == [(9, None)] * 8


def test_a_depth_that_fits_only_a_minor_stack_is_said_first(tmp_path):
    own = Script()
    own.run("".join(f"text_{name} " for name in ("embedding " + LAYER * 4 + "pool").split()))
    own.run("embedding " + LAYER * 12 + HEAD)
    assert "12" in own.label(tmp_path, "--num-layers", 4).summary["said_first"]
    assert not own.label(tmp_path, "--num-layers", 12).summary.get("said_first")


def test_every_whole_replay_without_guides_is_listed(tmp_path):
    own = Script()
    other_model = LAYER.replace("gemm", "gemv").replace("attn", "attn_small").replace("rope", "cast")
    for layers in (LAYER * 8, " ".join(sorted((LAYER * 8).split())), other_model * 3, other_model * 3, LAYER * 8):
        with own.graph():
            own.run(f"embedding {layers} {HEAD}")
    done = own.label(tmp_path, "--num-layers", 8)
    assert (done.summary["stacks"][0]["passes"], done.summary["passes_left_out"]) == (2, 3)


def test_kernels_moved_to_another_row_of_their_stream_stay_in_their_layers(tmp_path):
    own = generated([LAYER] * 8, 3)
    for kernel in [event for event in own.events if event["cat"] == "kernel"][3::4]:
        kernel.update(tid="7_hack", ts=kernel["ts"] - 2, dur=11)
    guides = own.guides(tmp_path, "--num-layers", 8)
    assert [guide[:2] for guide in guides] == [layer[:2] for layer in own.truth]
    assert {row["kernels"] for row in report_of(own.output)["layers"]} == {9}


def layers_of_replay(folder, names):
    own = Script()
    with own.graph():
        own.run(" ".join(names))
    own.run("copy_out")
    own.label(folder, "--num-layers", 18).succeeded()
    return report_of(own.output)["layers"]


@pytest.mark.parametrize("first", [1, 6, 11])
def test_names_displaced_over_several_layers_are_doubts(tmp_path, first):
    names = ("embedding " + LAYER * 18 + HEAD).split()
    start = 1 + 9 * first
    for place in (58, 41, 24):
        names.insert(start + place, names.pop(start + 1))
    rows = layers_of_replay(tmp_path, names)
    assert [row["layer_id"] for row in rows] == list(range(18))
    assert [row["layer_id"] for row in rows if row["doubt"]] == list(range(first, first + 7))


def test_displaced_names_that_spell_the_usual_layers_by_chance_shift_no_guide(tmp_path):
    """With five kernels of L1 held back for long, the first whole layers in the record are out of step."""
    names = ("embedding " + LAYER * 18 + HEAD).split()
    late = [names.pop(12) for _ in range(5)]
    for name, place in zip(late, (62, 70, 75, 83, 90), strict=True):
        names.insert(place, name)
    rows = layers_of_replay(tmp_path, names)
    assert [row["kernels"] for row in rows] == [9] * 18
    assert [row["layer_id"] for row in rows if row["doubt"]] == list(range(1, 10))


def test_a_compiled_backward_pass_that_puts_off_weight_gradients_counts_down_in_doubt(tmp_path):
    own = Script()
    mlp, attention = "gemm_down_dgrad silu_backward gemm_up_dgrad ", "gemm_o_dgrad flash_bwd gemm_qkv_dgrad "
    weights = "".join(f"gemm_wgrad_{n} " for n in range(12))
    own.run("embedding " + LAYER * 6 + "rms_norm gemm_head nll_loss")
    with own.scope("autograd::engine::evaluate_function: CompiledFunctionBackward", "cpu_op"):
        own.run("nll_loss_backward " + (mlp + attention + weights) * 2 + mlp + mlp + attention + weights * 2)
        own.run((mlp + attention + weights) * 2 + "embedding_backward")
    own.label(tmp_path, "--num-layers", 6).succeeded()
    rows = [row for row in report_of(own.output)["layers"] if row["direction"] == "backward"]
    assert [(row["layer_id"], bool(row["doubt"])) for row in rows] == [(number, True) for number in range(5, -1, -1)]
