"""Groups, the step's budget, the typical layer, outliers and stalls, on traces whose answers are known."""

import csv
import json
import re

import pytest

from support.labels import labelled
from support.nested import Kernel, record
from support.product import label
from support.timed import LAYER, Model, figures, kernels, run_of, said, saved
from synthetic import Capture, Damage, damage, generate
from synthetic import Model as Network

ANCHOR = ("--anchor-offset", 0, "--phase", "decode", "--evidence", "a test")


def slowed(layer_id, **changes):
    return lambda number: kernels(**changes) if number == layer_id else kernels()


def waiting(us):
    return [Kernel("gemm_256x32", us=100, gap_us=us)]


def test_passes_are_pooled_by_their_stated_size_which_the_csv_gives(tmp_path):
    model = Model()
    recording = record(*(model.one_pass(step=f"step[DECODE bs={size}]") for size in (8, 64, 8, 64, 8)))
    groups = figures(tmp_path, recording, "--csv", tmp_path / "t.csv")["breakdown"]
    assert {group["batch_size"]: group["passes"] for group in groups} == {8: [0, 2, 4], 64: [1, 3]}
    rows = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert [row["batch_size"] for row in rows if row["layer_id"] == "0"] == ["8", "64", "8", "64", "8"]


@pytest.mark.parametrize(
    ("other", "groups"),
    [
        (lambda _: kernels(gemm_256x32=300), [[0, 2], [1]]),
        (lambda _: kernels(flash_fwd=[Kernel("flash_varlen", us=50)]), [[0, 2], [1]]),
        (lambda _: kernels(gemm_256x32=waiting(900)), [[0, 1, 2]]),
        (slowed(3, gemm_256x32=900), [[0, 1, 2]]),
    ],
    ids=["other times", "other kernels", "only idle", "one slow layer"],
)
def test_without_a_stated_size_kernels_and_time_part_the_passes(tmp_path, other, groups):
    model = Model()
    found = figures(tmp_path, record(model.one_pass(), model.one_pass(other), model.one_pass()))["breakdown"]
    assert sorted(group["passes"] for group in found) == groups


def test_many_sizes_do_not_flood_the_summary_or_crowd_out_a_phase(tmp_path):
    model = Model(4)
    steps = [f"step[EXTEND bs=1 toks={tokens}]" for tokens in range(100, 140) for _ in range(2)] + ["step[DECODE bs=2]"]
    text = said(tmp_path, record(*(model.one_pass(step=step) for step in steps)), "--breakdown")
    assert len(set(re.findall(r"(\d+) tokens", text))) <= 3
    assert "Decode, batch 2, 1 pass" in text
    assert "76 steps of other sizes" in text
    assert "Decode step (batch 2)" in text


def test_the_steps_budget_and_what_lies_outside(tmp_path):
    recording = run_of(head_us=5000)
    found = figures(tmp_path, recording)
    step = found["breakdown"][0]["step"]
    assert (step["layers_us"], step["outside_busy_us"], step["outside_idle_us"]) == (8 * 309, 5010, 10)
    assert [(work["name"], work["us"]) for work in step["outside"]] == [("lm_head", 5000), ("index_select", 10)]
    assert found["coverage"][0]["share"] == pytest.approx(2400 / 7410, abs=1e-4)
    assert found["steps"][0]["total_us"] == step["total_us"] == 7492
    assert "lm_head 5.00 ms" in said(tmp_path, recording)


def test_one_pass_has_no_step_but_says_what_lies_outside(tmp_path):
    found = figures(tmp_path, run_of(passes=1))
    largest = found["coverage"][0]["outside"][0]
    assert (found["breakdown"][0]["step"], largest["name"], largest["us"]) == (None, "lm_head", 200)


def test_no_step_reaches_across_a_pass_that_was_left_out(tmp_path):
    trace = generate(Network(depth=6), Capture(passes=("graph",) * 3))
    first, end = trace.index_of(1, layer=2), trace.index_of(1, layer=4)
    found = figures(tmp_path, damage(trace, Damage(lost=((first, end - first),))), "--num-layers", 6)
    assert found["passes_labelled"] == 2
    sound = figures(tmp_path, trace, "--num-layers", 6)["breakdown"][0]["step"]
    assert found["breakdown"][0]["step"]["total_us"] == pytest.approx(sound["total_us"], rel=0.1)


def test_the_backward_pass_is_named_among_the_forward_steps_other_work(tmp_path):
    found = figures(tmp_path, generate(Network(depth=4), Capture(training=True)))
    largest = found["breakdown"][0]["step"]["outside"][0]
    assert largest["name"] == "backward"
    assert {stage["name"]: stage["own_us"] for stage in found["steps"][0]["stages"]}["backward"] == largest["us"]


def test_the_typical_layer_goes_by_position_and_ignores_a_slow_layer(tmp_path):
    def layer(number):
        return kernels(gemm_64x16=[Kernel("gemm_64x32", us=20 + 500 * (number == 2))])

    (kind,) = figures(tmp_path, run_of(layer))["breakdown"][0]["kinds"]
    assert [kernel["own_us"] for kernel in kind["kernels"]] == list(LAYER.values())
    assert [kernel["own_us"] for kernel in kind["kernels"] if kernel["name"] == "gemm_64x32"] == [40, 20]
    assert (kind["wall_us"], kind["idle_us"], kind["parts"]) == (309, 9, {"attention": 125, "mlp": 175})


def test_hidden_communication_is_not_exposed_and_has_its_own_lane(tmp_path):
    beside = [Kernel("gemm_128x32", us=60), Kernel("my_exchange", us=50, stream=20, gap_us=-35)]
    flags = ("--communication-regex", "my_exchange")
    (kind,) = figures(tmp_path, run_of(lambda _: kernels(gemm_128x32=beside)), *flags)["breakdown"][0]["kinds"]
    last = kind["kernels"][-1]
    assert (last["role"], last["lane"], last["duration_us"], last["own_us"]) == ("communication", 2, 50, 15)
    assert kind["exposed_communication_us"] == 15


def test_a_kernel_that_starts_early_is_not_blamed_for_its_wait(tmp_path):
    def layer(number):
        early = {3: {"gemm_128x32": 260}, 4: {"rms_norm": [Kernel("rms_norm", us=245, gap_us=-240)]}}
        return kernels(**early.get(number, {}))

    (outlier,) = figures(tmp_path, run_of(layer))["layer_groups"][0]["outliers"]
    assert (outlier["layer_id"], outlier["cause"], outlier["excess_us"], outlier["passes"]) == (
        3,
        "gemm_128x32",
        200,
        3,
    )


def test_a_cause_never_exceeds_its_effect(tmp_path):
    (outlier,) = figures(tmp_path, run_of(slowed(5, flash_fwd=250, gemm_256x32=10)))["layer_groups"][0]["outliers"]
    assert (outlier["cause"], outlier["cause_excess_us"], outlier["excess_us"]) == ("flash_fwd", 110, 110)


def test_an_outlier_says_in_how_many_passes_it_holds(tmp_path):
    model, slow = Model(), slowed(5, flash_fwd=250)
    assert "in 2 of 3 passes" in said(tmp_path, record(model.one_pass(slow), model.one_pass(), model.one_pass(slow)))
    assert "in the only pass" in said(tmp_path, record(model.one_pass(slow)))
    assert "Outlier" not in said(tmp_path, record(model.one_pass(slow), model.one_pass()))


def test_even_layers_are_called_even_and_too_few_are_not_compared(tmp_path):
    assert "within 3% of similar layers" in said(tmp_path, run_of(slowed(1, flash_fwd=58)))
    assert "Layers were not compared" in said(tmp_path, run_of(depth=2))


@pytest.mark.parametrize(("stalled_pass", "word"), [(0, "Warm-up"), (1, "Stall")])
def test_idle_time_is_a_stall_and_no_outlier(tmp_path, stalled_pass, word):
    model, stalled = Model(), slowed(6, gemm_256x32=waiting(801))
    recording = record(*(model.one_pass(stalled) if n == stalled_pass else model.one_pass() for n in range(3)))
    found = figures(tmp_path, recording)
    (stall,) = found["stalls"]
    assert (stall["pass_index"], stall["layer_id"], stall["idle_us"], stall["host_call"]) == (
        stalled_pass,
        6,
        810,
        None,
    )
    assert found["layer_groups"][0]["outliers"] == []
    assert f"{word}: the GPU idles 810.0 us at L6" in said(tmp_path, recording)


def test_a_call_that_ended_long_before_the_gpu_waited_is_not_blamed(tmp_path):
    recording = run_of(slowed(6, gemm_256x32=waiting(120)), passes=1)
    late = [event for event in recording.events if event["name"] == "gemm_256x32"][6]
    launch = next(event for event in recording.events if event["args"] == {"correlation": late["args"]["correlation"]})
    recording.events.append({**launch, "name": "cudaMalloc", "ts": launch["ts"] - 90, "dur": 85, "args": {}})
    (stall,) = figures(tmp_path, recording)["stalls"]
    assert stall["host_call"] is None
    assert "already launched" in stall["sentence"]


def test_a_guide_in_doubt_is_counted_and_stays_out_of_the_figures(tmp_path):
    trace = generate(Network(depth=6), Capture(passes=("eager",)))
    lost = damage(trace, Damage(lost=((trace.index_of(0, layer=2, role="up"), 1),)))
    result = labelled(tmp_path, lost, "--csv", tmp_path / "t.csv", "--parts")
    (doubt,) = {layer["doubt"] for layer in result.report["layers"] if layer["layer_id"] == 2}
    assert [guide["args"].get("doubt") for guide in result.guides] == [None, None, doubt, None, None, None]
    assert [kind["layer_ids"] for kind in result.report["breakdown"][0]["kinds"]] == [[0, 1, 3, 4, 5]]
    assert 2 not in {event["args"]["layer_id"] for event in result.events if event.get("cat") == "layer_part"}
    row = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))[2]
    assert (row["doubt"], row["kind"], row["median_wall_us"]) == (doubt, "doubt", "")
    assert "In doubt: 1 of 6 guides (L2), in pass 0." in result.done.stdout
    assert "Exact" not in result.done.stdout + json.dumps(result.report)


def test_the_hole_that_lost_kernels_leave_is_no_stall(tmp_path):
    trace = generate(Network(depth=6), Capture(passes=("eager",) * 2))
    lost = damage(trace, Damage(lost=((trace.index_of(1, layer=3, role="up"), 3),)))
    report = labelled(tmp_path, lost).report
    assert [(layer["pass_index"], layer["layer_id"]) for layer in report["layers"] if layer["doubt"]] == [(1, 3)]
    assert report["stalls"] == []


def test_a_late_anchor_gives_no_kinds(tmp_path):
    trace = generate(Network(depth=8, layout="hybrid"), Capture(passes=("graph",)))
    report = labelled(tmp_path, trace, "--num-layers", 8, "--anchor-regex", "act_and_mul", *ANCHOR).report
    assert (report["layer_groups"][0]["kinds"], report["layer_groups"][0]["compared"]) == ([], False)
    assert [layer["kind"] for layer in report["layers"]] == ["interval"] * 7 + ["partial"]


def test_an_early_anchors_intervals_have_their_layers_kinds(tmp_path):
    def layer(number):
        return kernels(flash_fwd=[Kernel("flash_fwd_sliding", us=20)]) if number % 2 else kernels()

    found = figures(tmp_path, run_of(layer, passes=1), "--num-layers", 8, "--anchor-regex", "rotary", *ANCHOR)
    assert [kind["layer_ids"] for kind in found["layer_groups"][0]["kinds"]] == [[0, 2, 4, 6], [1, 3, 5]]


def test_an_anchor_runs_report_says_where_its_matches_and_guides_are(tmp_path):
    trace = generate(Network(depth=4), Capture(passes=("graph", "graph")))
    result = labelled(tmp_path, trace, "--num-layers", 4, "--anchor-regex", "rotary", *ANCHOR, "--anchor-offset", 4)
    report, first = result.report, result.report["layers"][0]
    assert (report["matching_anchor_count"], report["original_event_count"]) == (8, len(trace.events))
    assert report["added_event_count"] == len(result.events) - len(trace.events)
    assert (report["guide_tid"], report["track_name"]) == (result.guides[0]["tid"], "Layer guide")
    assert report["trace_origin_us"] + 1000 * first["start_relative_ms"] == pytest.approx(first["start_us"], abs=0.01)
    assert [layer["anchor_index"] for layer in report["layers"]] == [4, 5, 6, 7]
    assert ("rotary" in first["anchor_name"], first["anchor_tid"]) == (True, 7)


def test_tables_only_writes_the_tables_and_nothing_else(tmp_path):
    source = saved(tmp_path, run_of())
    tables = [source.with_name(f"t.{flag}") for flag in ("csv", "html", "markdown", "svg")]
    label(source, "--tables-only", *(word for path in tables for word in (f"--{path.suffix[1:]}", path))).succeeded()
    assert sorted(source.parent.iterdir()) == sorted([source, *tables])
    assert label(source, "--tables-only", "--output", tmp_path / "view.json").code == 2
    assert "already exists" in label(source, "--tables-only", "--csv", tables[0]).stderr
