"""--compare's verdict and causes, what counts as like work, the gate, and sweeps."""

import json
from dataclasses import replace

import pytest

from random_slowdowns import failures
from support.compared import compare, compared, said
from support.nested import Kernel, embedding, kernel_count, module, record
from support.product import label
from support.timed import LAYER, Model, kernels, run_of, saved
from synthetic import Capture, generate, generate_ranks, merge, random_case
from synthetic import Model as Network

DECODE = "step[DECODE bs=8]"
CONTEXT = "execute_8_context_0(sq0sk0)_generation_8(sq8sk{})"


def steps(*pairs):
    """Each step has an annotation, or None, and a factor on its layers' kernels."""
    model = Model()
    scaled = [[Kernel(name, us=round(us * factor)) for name, us in LAYER.items()] for _, factor in pairs]
    return record(*(model.one_pass(lambda _, own=own: own, name) for (name, _), own in zip(pairs, scaled, strict=True)))


def run(name=DECODE, factor=1, count=4):
    return steps(*[(name, factor)] * count)


def verdict(folder, base, new):
    return compared(folder, base, new)["compared"]


def brief(cause):
    return cause["stage"], cause["name"], cause["layer_ids"], cause["change_us"]


@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize(
    ("slow", "changed", "cause"),
    [
        ([3], {"gemm_64x32": 1540}, ("forward", "gemm_64x32", [3], 1500)),
        ([4, 5, 6, 7], {"flash_fwd": 79}, ("forward", "flash_fwd", [4, 5, 6, 7], 116)),
        ([2], {"flash_fwd": 100}, ("forward", "flash_fwd", [2], 50)),
        ([5], {"silu_and_mul": [Kernel("silu_and_mul", gap_us=9001)]}, ("forward", "idle", [5], 9000)),
    ],
    ids=["one GEMM", "half of the layers", "two percent", "a wait"],
)
def test_the_first_cause_is_the_one_put_in(tmp_path, passes, slow, changed, cause):
    new = run_of(lambda number: kernels(**changed) if number in slow else kernels(), passes=passes)
    found = verdict(tmp_path, run_of(passes=passes), new)
    assert (found["verdict"], brief(found["causes"][0]), found["us"] - found["base_us"]) == ("slower", cause, cause[3])


def test_faster_layers_do_not_hide_a_slower_step(tmp_path):
    found = verdict(tmp_path, run_of(), run_of(lambda _: kernels(gemm_256x32=80), head_us=4200))
    expected = [("forward", "lm_head", None, 4000), ("forward", "gemm_256x32", list(range(8)), -160)]
    assert (found["verdict"], list(map(brief, found["causes"][:-1]))) == ("slower", expected)


def test_changes_that_cancel_are_same_and_are_named(tmp_path):
    found = verdict(tmp_path, run_of(), run_of(lambda _: kernels(gemm_256x32=60, flash_fwd=90)))
    assert found["verdict"] == "same"
    assert all(words in found["headline"] for words in ("attention +320.0 us", "up -320.0 us"))


def test_a_new_tile_size_counts_by_its_difference(tmp_path):
    new = run_of(lambda _: kernels(gemm_256x32=[Kernel("gemm_192x32", us=105)], flash_fwd=70))
    first, second, _ = verdict(tmp_path, run_of(), new)["causes"]
    assert (first["name"], second["base_names"], second["names"]) == ("flash_fwd", ["gemm_256x32"], ["gemm_192x32"])
    assert (second["status"], second["operator"], second["change_us"]) == ("replaced", "up", 40)


def test_a_kernel_that_still_runs_is_not_called_removed(tmp_path):
    def experts(count):
        return run_of(lambda _: kernels(gemm_128x32=[Kernel("fused_moe_kernel", us=60)] * count))

    found = verdict(tmp_path, experts(4), experts(2))
    assert "fused_moe_kernel (launches: 32 -> 16)" in found["headline"]
    assert (found["causes"][0]["status"], found["budgets"][0]["removed_us"]) == ("changed", 0)


def test_added_and_removed_kernels_are_subtotalled(tmp_path):
    new = run_of(lambda _: kernels(store_kvcache=[Kernel("lora_shrink", us=15), Kernel("lora_expand", us=9)]))
    (pair,) = verdict(tmp_path, run_of(), new)["budgets"]
    assert (pair["added_us"], pair["removed_us"]) == (8 * 24, 8 * 4)


def test_a_step_that_the_capture_cut_is_no_gain(tmp_path):
    whole = Model().one_pass(head_us=2000)
    norm = Kernel("final_norm", us=5)
    whole = type(whole)("Model", (*whole.body[:-1], norm, whole.body[-1]), is_module=True, of=whole.of)
    found = verdict(tmp_path, record(whole), record(whole, stop=kernel_count(whole) - 1, cut="clipped"))
    assert (found["verdict"], found["us"]) == ("same", found["base_us"])


@pytest.mark.parametrize(
    ("before", "after", "factor", "expected"),
    [
        ((1, 6), (3, 2), 1, "same"),
        ((0, 6), (3, 1), 1, "same"),
        ((6, 1), (1, 6), 1, "same"),
        ((1, 6), (3, 2), 1.4, "slower"),
    ],
)
def test_long_and_short_steps_go_with_their_like_however_many_there_are(tmp_path, before, after, factor, expected):
    base, new = (
        steps(*[(None, 10 * own)] * long, *[(None, own)] * short)
        for (long, short), own in ((before, 1), (after, factor))
    )
    found = verdict(tmp_path, base, new)
    assert {pair["verdict"] for pair in found["budgets"]} == {found["verdict"]} == {expected}


@pytest.mark.parametrize("new_requests", [2, 3])
def test_a_mixed_step_of_unstated_length_does_not_decide(tmp_path, new_requests):
    base, new = (
        steps((f"execute_new_{count}_cached_{4 - count}", factor), *[("execute_new_0_cached_4", 1)] * 5)
        for count, factor in ((2, 9), (new_requests, 12))
    )
    found = verdict(tmp_path, base, new)
    assert found["verdict"] == "same"
    assert [(pair["phase"], pair["verdict"]) for pair in found["budgets"]] == [("decode", "same"), ("mixed", "unlike")]


def test_the_longest_pair_leads_but_any_slower_one_decides(tmp_path):
    base, new = (steps(*[("step[EXTEND bs=1 toks=64]", own)] * 2, *[(DECODE, 1)] * 9) for own in (1, 1.5))
    found = verdict(tmp_path, base, new)
    assert [(pair["phase"], pair["verdict"]) for pair in found["budgets"]] == [("decode", "same"), ("extend", "slower")]
    assert (found["verdict"], found["us"], found["deciding"]) == ("slower", found["base_us"], 1)
    assert found["headline"].startswith("Slower: an extend step")


@pytest.mark.parametrize("name", ["step[TARGET_VERIFY bs=8]", None])
def test_steps_with_no_token_count_still_decide_beside_a_prefill(tmp_path, name):
    model = Model()

    def capture(us):
        turn = [model.one_pass(lambda _: kernels(flash_fwd=us), name), Kernel("argmax")]
        return record(model.one_pass(step="step[EXTEND bs=1 toks=64]"), Kernel("argmax"), *turn * 4)

    assert [pair["verdict"] for pair in verdict(tmp_path, capture(50), capture(90))["budgets"]] == ["slower", "same"]


def test_a_longer_prompt_of_unstated_length_is_no_loss(tmp_path):
    base, new = (steps((None, own), *[(None, 1)] * 4) for own in (10, 11.5))
    found = compared(tmp_path, base, new)
    assert found["compared"]["verdict"] == "same"
    assert "not compared" in [caveat["label"] for caveat in found["caveats"]]


def test_what_has_no_partner_is_named(tmp_path):
    base = steps((DECODE, 1), ("step[DECODE bs=16]", 1), ("step[EXTEND bs=1]", 1))
    found = compared(tmp_path, base, steps(("step[DECODE bs=32]", 1), (DECODE, 1)))
    assert [(entry["base_passes"], entry["passes"]) for entry in found["comparison"]] == [([0], [1])]
    before, after = found["compared"]["unmatched"]
    assert all(words in before for words in ("before.json", "decode, batch 16", "extend, batch 1"))
    assert ("decode, batch 32" in after, found["compared"]["warnings"]) == (True, [])


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (DECODE, "step[DECODE bs=2]", "the batch size differs: 8 before, 2 after"),
        (DECODE, "step[EXTEND bs=8]", "the phase differs: decode before, prefill after"),
        ("step[EXTEND bs=1 toks=4096]", "step[EXTEND bs=1 toks=4000]", "the number of tokens differs: 4,096 before"),
        (CONTEXT.format(8000), CONTEXT.format(9000), "the context length in tokens differs: 8,000 before, 9,000 after"),
    ],
)
def test_unlike_work_is_said_first_and_its_figures_follow(tmp_path, before, after, words):
    found = verdict(tmp_path, run(before), run(after, 0.5))
    assert found["headline"].startswith(f"Unlike work: {words}")
    assert (found["verdict"], found["us"] < found["base_us"], len(found["warnings"])) == ("unlike", True, 1)


def test_only_steps_at_like_contexts_are_compared(tmp_path):
    base, new = (steps(*((CONTEXT.format(n), n / 8000) for n in range(8000, end, 400))) for end in (10_000, 16_000))
    (pair,) = verdict(tmp_path, base, new)["budgets"]
    assert (pair["base_context"], pair["context"], pair["steps"]) == (8800, 8800, 5)
    assert "differs a little" in verdict(tmp_path, run(CONTEXT.format(8000)), run(CONTEXT.format(8600)))["warnings"][0]


def with_shapes(rows, width):
    recording = run_of()
    gemms = {event["args"]["correlation"] for event in recording.events if event["name"].startswith("gemm")}
    args = {"Input Dims": [[rows, width], [width, width]], "Input type": ["float", "float"]}
    calls = [e for e in recording.events if e["cat"] == "cuda_runtime" and e["args"]["correlation"] in gemms]
    operators = [
        call | {"cat": "cpu_op", "name": "aten::mm", "ts": call["ts"] - 1, "dur": 8, "args": args} for call in calls
    ]
    return replace(recording, events=recording.events + operators)


@pytest.mark.parametrize(("rows", "width", "differs"), [(64, 512, []), (32, 512, ["rows"]), (64, 256, ["weights"])])
def test_recorded_shapes_tell_unlike_work(tmp_path, rows, width, differs):
    assert verdict(tmp_path, with_shapes(64, 512), with_shapes(rows, width))["budgets"][0]["differs"] == differs


def test_another_gpu_or_parallelism_is_only_a_warning(tmp_path):
    for gpu, ranks in (("H100", 4), ("B200", 8)):
        header = {"deviceProperties": [{"id": 0, "name": gpu}], "distributedInfo": {"rank": 0, "world_size": ranks}}
        (tmp_path / f"{gpu}.json").write_text(json.dumps({**header, "traceEvents": run().events}))
    found = verdict(tmp_path, tmp_path / "H100.json", tmp_path / "B200.json")
    warnings = ["The GPU differs: H100 before, B200 after.", "The parallelism differs: 4 ranks before, 8 ranks after."]
    assert (found["verdict"], found["warnings"]) == ("same", warnings)


def test_few_steps_and_an_unknown_size_are_caveats(tmp_path):
    def labels(base, new):
        return {caveat["label"] for caveat in compared(tmp_path, base, new)["caveats"]}

    assert labels(run_of(), run_of(passes=1)) - labels(run(), run()) == {"few steps", "open step", "size unknown"}


def test_a_few_very_slow_steps_leave_the_verdict_and_are_a_caveat(tmp_path):
    found = compared(tmp_path, run(count=7), steps(*[(DECODE, 1), (DECODE, 1), (DECODE, 3)] * 2, (DECODE, 1)))
    assert (found["compared"]["verdict"], [one["label"] for one in found["caveats"]]) == ("same", ["uneven steps"])


def test_each_gpu_of_a_merged_file_gets_its_verdict(tmp_path):
    base, new = (
        merge(generate_ranks(Network(depth=6, slow_layer=slow), Capture(passes=("eager",)), ranks=2, slow_rank=1))
        for slow in (None, 3)
    )
    found = verdict(tmp_path, base, new)
    assert [pair["verdict"] for pair in found["budgets"]] == ["slower", "same"]
    assert found["causes"][0]["layer_ids"] == [3]


def test_speculation_is_unlike_work_and_its_first_cause_is_the_draft(tmp_path):
    base, new = (
        generate(Network(depth=6), Capture(passes=("graph",) * 3, step_style="sglang", draft_steps=drafts))
        for drafts in (0, 3)
    )
    found = compared(tmp_path, base, new, "--num-layers", 6)["compared"]
    assert (found["verdict"], found["budgets"][0]["operators"][0]["what"]) == ("unlike", "draft")


@pytest.mark.parametrize("seed", [126, 179, 230, 307, 355, 356])
def test_what_the_captures_edge_left_of_a_step_gets_no_verdict(tmp_path, seed):
    case = random_case(seed)
    whole = generate(case.model, case.capture, seed)
    found = compared(tmp_path, whole, case.trace, "--num-layers", case.model.depth)["compared"]
    assert found["verdict"] in ("same", "unlike")


def test_the_bases_caveats_and_unlike_work_reach_every_format(tmp_path):
    base = saved(tmp_path, run(count=6), "before.json")
    events = sorted(json.loads(base.read_text())["traceEvents"], key=lambda event: event["ts"])
    base.write_text(json.dumps({"traceEvents": events})[:-300])
    files = {flag: tmp_path / f"out.{flag}" for flag in ("markdown", "svg", "html", "csv")}
    flags = [part for flag, path in files.items() for part in (f"--{flag}", path)]
    summary = said(tmp_path, base, run("step[DECODE bs=2]"), "--salvage", *flags)
    for text in (summary, *(path.read_text(encoding="utf-8") for path in files.values())):
        assert all(words in text.lower() for words in ("partial result", "unlike work"))
    assert "Partial result: in the base" in summary


@pytest.mark.parametrize(
    ("name", "factor", "code"),
    [(DECODE, 1, 0), (DECODE, 0.7, 0), (DECODE, 1.04, 0), (DECODE, 1.2, 4), ("step[DECODE bs=2]", 0.7, 4)],
)
def test_the_gate_fails_after_everything_is_written(tmp_path, name, factor, code):
    source, table = saved(tmp_path, run(name, factor)), tmp_path / "diff.md"
    done = label(source, "--compare", saved(tmp_path, run()), "--fail-above", 5, "--markdown", table, "--json")
    assert (done.code, done.summary["compared"]["fails"]) == (code, bool(code))
    assert (len(list(source.parent.iterdir())), "The gate fails" in table.read_text(encoding="utf-8")) == (
        3,
        bool(code),
    )


def test_without_the_gate_a_slower_run_exits_with_zero(tmp_path):
    assert compare(tmp_path, run(), run(factor=2)).code == 0


def test_a_folder_of_runs_gets_one_table(tmp_path):
    runs = {"again": run(), "fused": run(factor=0.7), "lora": run(factor=1.3), "small": run("step[DECODE bs=2]")}
    (tmp_path / "runs").mkdir()
    for name, recording in runs.items():
        recording.write(tmp_path / "runs" / f"{name}.json")
    files = tmp_path / "all.md", tmp_path / "all.html"
    done = compare(tmp_path, run(), tmp_path / "runs", "--markdown", files[0], "--html", files[1], "--fail-above", 5)
    assert (done.code, "rank" in done.stdout) == (4, False)
    for text in (done.stdout, *(path.read_text(encoding="utf-8") for path in files)):
        assert all(words in text for words in ("fused.json", "faster", "for small.json, the batch size differs"))
    sweep = compare(tmp_path, run(), tmp_path / "runs", "--json").succeeded().summary["sweep"]
    assert [entry["verdict"] for entry in sweep] == ["same", "faster", "slower", "unlike"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_random_slowdown_is_found(seed):
    assert failures(seed) == []


def test_what_slows_many_steps_but_not_the_median_is_slower_by_the_mean(tmp_path):
    found = verdict(tmp_path, run(count=25), steps(*[(DECODE, 1), (DECODE, 1), (DECODE, 3)] * 8, (DECODE, 1)))
    layers_us = 8 * sum(LAYER.values())
    assert (found["verdict"], found["us"] - found["base_us"]) == ("slower", pytest.approx(2 * layers_us / 3, rel=0.01))
    assert abs(found["causes"][-1]["change_us"]) < 0.05 * layers_us


def test_a_stall_in_one_of_two_steps_is_not_the_steps_length_and_the_headline_tells_of_it(tmp_path):
    found = verdict(tmp_path, run(count=3), steps((DECODE, 1), (DECODE, 9), (DECODE, 1)))
    assert (found["verdict"], found["us"], "Uneven steps" in found["headline"]) == ("same", found["base_us"], True)


@pytest.mark.parametrize("end", ["start", "end"])
def test_kernels_that_the_capture_missed_around_a_lone_step_are_no_gain(tmp_path, end):
    layers = Model().one_pass().body[1:]
    ahead = embedding(), Kernel("gemm_patches", us=900), Kernel("gemm_input")
    sampler = Kernel("argmax"), Kernel("top_k_top_p_sampling", us=900), Kernel("sample", us=900)
    whole = record(module("Model", *ahead, *layers), *sampler)
    work = [event for event in whole.events if event["cat"] == "kernel"]
    missed = {event["args"]["correlation"] for event in (work[:2] if end == "start" else work[-2:])}
    cut = [event for event in whole.events if event.get("args", {}).get("correlation") not in missed]
    found = verdict(tmp_path, whole, replace(whole, events=cut))
    assert (found["verdict"], found["us"]) == ("same", found["base_us"])
