"""Whole steps: their stages, why the GPU idles in them, and work that only runs beside them."""

import json

import pytest

from support import loop as written_out
from support.labels import labelled
from support.product import label
from support.serving import DEPTH, Loop
from support.timed import figures, said, saved

FORWARD_US = 10 + DEPTH * 300 + 200
STEP_US = FORWARD_US + 20 + DEPTH * 10 + 3  # a microsecond follows each kernel
ALL_REDUCE = "ncclDevKernel_AllReduce"


def served(steps=5, between=lambda loop, step: None, in_layer=lambda loop, step, layer: None):
    loop = Loop()
    for step in range(steps):
        loop.step(lambda layer, step=step: in_layer(loop, step, layer))
        between(loop, step)
    return loop


def stages_of(entry):
    return {stage["name"]: stage["own_us"] for stage in entry["stages"]}


def plain_summary(folder, loop, *flags):
    return label(saved(folder, loop), "--tables-only", "--json", *flags).succeeded().summary


def test_a_step_is_its_stages_and_idle_time(tmp_path):
    (entry,) = figures(tmp_path, served())["steps"]
    assert (entry["phase"], entry["batch_size"], entry["count"], entry["measured"]) == ("decode", 8, 5, 4)
    assert (entry["total_us"], stages_of(entry)) == (STEP_US, {"forward": FORWARD_US, "sampling": 20})
    assert [(cause["cause"], cause["idle_us"]) for cause in entry["idle_causes"]] == [("launch gaps", 63)]


def test_a_refusal_gives_the_same_steps(tmp_path):
    refused = label(saved(tmp_path, served()), "--check", "--json", "--breakdown", "--num-layers", 11)
    assert refused.code == 3
    assert json.loads(refused.stdout)["steps"] == figures(tmp_path, served())["steps"]


def test_a_single_step_has_stages_but_no_known_length(tmp_path):
    found = figures(tmp_path, served(1))
    (entry,) = found["steps"]
    assert (entry["measured"], stages_of(entry)["forward"], found["breakdown"][0]["step"]) == (0, FORWARD_US, None)
    assert "length unknown" in entry["sentence"]


def test_part_of_a_step_is_not_called_a_step_and_has_no_shares(tmp_path):
    loop = written_out.Loop()
    loop.run(written_out.model(4) + "nll_loss_forward nll_loss_backward " + written_out.GRADIENTS)
    for _ in range(5):  # the host went on, but the capture had ended
        loop.launch("cudaLaunchKernel", [])
    (trace := tmp_path / "cut.json").write_text(json.dumps(loop.events))
    run = label(trace, "--tables-only", "--num-layers", 4).succeeded()
    assert run.stdout.startswith("The length of a training step is unknown: the capture holds only part of it.")
    assert "of a step" not in run.stdout
    assert "forward 360.0 us, backward 54.0 us," in " ".join(run.stdout.split())


def test_work_with_no_stage_and_no_length_is_not_called_an_idle_step(tmp_path):
    loop = Loop()
    for _ in range(3):
        loop.kernel("fill", 2)
        loop.wait(10**6)
    refused = label(saved(tmp_path, loop), "--tables-only")
    assert (refused.code, refused.stdout.splitlines()) == (
        3,
        ["Nothing shows a step or its stages. The GPU works for 6.0 us of 2.00 s."],
    )


@pytest.mark.parametrize(
    ("name", "category", "row", "kind"),
    [
        ("grammar.py(88): fill_bitmask", "python_function", (4242, 4242), "frame"),
        ("aten::sort", "cpu_op", (4242, 4242), "operator"),
        ("cudaMalloc", "cuda_runtime", (4242, 4242), "runtime call"),
        ("Activity Buffer Request", "overhead", (-1, 0), "profiler overhead"),
    ],
)
def test_idle_time_goes_to_the_innermost_thing_that_the_launching_thread_did(tmp_path, name, category, row, kind):
    def between(loop, _):
        loop.add("python_function", "writer.py(3): flush", loop.now_us + 10, 2900, (4242, 99))
        with loop.inside("server.py(40): next_batch"):
            loop.wait(3000, name, category, row)

    (entry,) = figures(tmp_path, served(between=between))["steps"]
    first = entry["idle_causes"][0]
    assert (first["cause"], first["kind"], first["idle_us"]) == (name, kind, 2995)
    assert sum(cause["idle_us"] for cause in entry["idle_causes"]) == entry["idle_us"] == 3063


def test_frames_are_named_only_on_request(tmp_path):
    loop = served(between=lambda loop, _: loop.wait(3000, "grammar.py(88): fill_bitmask"))
    summary = plain_summary(tmp_path, loop)
    assert summary["steps"][0]["idle_causes"][0]["kind"] == "pooled"
    assert "--breakdown" in " ".join(summary["answer"])
    plain_summary(tmp_path, loop, "--markdown", tmp_path / "t.md")
    assert "bitmask" in (tmp_path / "t.md").read_text()


def test_an_annotation_names_a_wait_that_no_frame_covers(tmp_path):
    loop = served(between=lambda loop, _: loop.wait(3000, "DataLoader.__next__", "user_annotation"))
    assert figures(tmp_path, loop)["steps"][0]["idle_causes"][0]["cause"] == "DataLoader.__next__"


def test_many_small_causes_are_pooled_and_their_common_frame_is_named(tmp_path):
    def between(loop, _):
        with loop.inside("server.py(12): event_loop"):
            loop.wait(100)
            with loop.inside("server.py(40): next_batch"):
                for number in range(50):
                    loop.wait(100, f"batch.py({number}): piece")

    (entry,) = figures(tmp_path, served(between=between))["steps"]
    assert len(entry["idle_causes"]) < 25
    assert sum(cause["idle_us"] for cause in entry["idle_causes"]) == entry["idle_us"]
    assert entry["idle_within"]["cause"] == "server.py(40): next_batch"


def test_a_wait_before_the_first_step_is_no_idle_share(tmp_path):
    loop = Loop()
    loop.kernel("fill", 2)
    loop.wait(10**6)
    for _ in range(3):
        loop.step()
    assert figures(tmp_path, loop)["steps"][0]["total_us"] == STEP_US
    assert "idles" not in said(tmp_path, loop)


@pytest.mark.parametrize(
    ("name", "category", "host_call"),
    [("cudaMalloc", "cuda_runtime", "cudaMalloc"), ("gc.py(7): collect", "python_function", None)],
)
def test_a_stall_has_the_same_causes(tmp_path, name, category, host_call):
    loop = served(in_layer=lambda loop, *where: where == (2, 4) and loop.wait(900, name, category))
    (stall,) = figures(tmp_path, loop)["stalls"]
    assert (stall["pass_index"], stall["layer_id"], stall["host_call"]) == (2, 4, host_call)
    assert name in stall["sentence"]


@pytest.mark.parametrize(("layer_of", "layer_ids"), [(lambda _: 3, [3]), (lambda step: step % 3 + 1, [1, 2, 3])])
def test_a_wait_in_every_pass_is_one_finding_and_hides_no_stall(tmp_path, layer_of, layer_ids):
    def in_layer(loop, step, layer):
        if layer == layer_of(step):
            loop.wait(9000 if step == 4 else 700, "aten::item", "cpu_op")

    found = figures(tmp_path, served(6, in_layer=in_layer))
    (recurring,) = found["layer_groups"][0]["recurring_idle"]
    assert (recurring["layer_ids"], recurring["idle_us"], recurring["passes"]) == (layer_ids, 710, 6)
    assert "aten::item" in recurring["sentence"]
    assert [stall["pass_index"] for stall in found["stalls"]] == [4]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda loop: loop.kernel("silu_and_mul", 30), "silu_and_mul adds 30.0 us"),
        (lambda loop: loop.kernel(ALL_REDUCE, 30), "AllReduce adds 30.0 us"),
        (lambda loop: (loop.kernel("silu_and_mul", 18), loop.wait(40)), "idle time adds 41.0 us"),
    ],
    ids=["kernel", "communication", "idle"],
)
def test_the_slowest_layer_is_explained_by_what_differs_not_by_its_largest_kernel(tmp_path, extra, cause):
    loop = served(in_layer=lambda loop, _, layer: layer == 2 and extra(loop))
    verdict = figures(tmp_path, loop)["layer_groups"][0]["verdict"]
    assert "L2" in verdict and cause in verdict


@pytest.mark.parametrize(("name", "category"), [("Memcpy DtoH", "gpu_memcpy"), ("other_context_gemm", "kernel")])
def test_work_beside_a_pass_takes_nothing_from_it_and_is_not_idle_time(tmp_path, name, category):
    loop = served()
    loop.beside(name, 10**6 - 50, 5 * STEP_US, category)
    (kind,) = figures(tmp_path, loop)["breakdown"][0]["kinds"]
    assert (kind["parts"], kind["idle_us"], kind["other_work_us"]) == ({"attention": 125, "mlp": 175}, 0, 9)


def test_the_wait_for_another_ranks_profiler_is_in_no_figure(tmp_path):
    def with_wait(us, steps):
        def in_layer(loop, *where):
            loop.kernel(ALL_REDUCE, us if where == (0, 0) else 15)

        return figures(tmp_path, served(steps, in_layer=in_layer))

    for steps in (1, 2, 4):
        late, together = with_wait(15 * 10**6, steps), with_wait(15, steps)
        assert stages_of(late["steps"][0]) == stages_of(together["steps"][0])
        assert late["coverage"][0]["share"] == together["coverage"][0]["share"]
        assert late["layer_groups"][0]["outliers"] == late["stalls"] == []
        assert "start wait" in {caveat["label"] for caveat in late["caveats"]}


def test_a_collective_that_is_long_in_every_step_is_no_such_wait(tmp_path):
    loop = served(in_layer=lambda loop, _, layer: loop.kernel(ALL_REDUCE, 15 if layer else 5000))
    (entry,) = figures(tmp_path, loop)["steps"]
    assert (entry["measured"], entry["stages"][0]["communication_us"]) == (4, 5000 + 5 * 15)


def test_keeping_some_passes_changes_no_share(tmp_path):
    loop = served(between=lambda loop, step: loop.wait(100 * step))
    whole, part = (labelled(tmp_path, loop, *flags).report for flags in ([], ["--keep-passes", "0-1"]))
    assert {layer["pass_index"] for layer in part["layers"]} == {0, 1}
    assert (part["steps"], part["coverage"]) == (whole["steps"], whole["coverage"])
    assert part["breakdown"][0]["step"] == whole["breakdown"][0]["step"]


@pytest.mark.parametrize("flags", [[], ["--max-gpu-lanes", 10]])
def test_parts_draws_the_stages_on_one_row_above_the_guides(tmp_path, flags):
    loop = served(2)
    loop.beside("Memcpy DtoH", 10**6 + 500, 300)
    result = labelled(tmp_path, loop, "--parts", *flags)
    slices = [event for event in result.events if event.get("cat") == "step_stage"]
    assert [(one["name"], one["dur"]) for one in slices] == [("forward", FORWARD_US + 61), ("sampling", 20)] * 2
    order = {e["tid"]: e["args"]["sort_index"] for e in result.events if e["name"] == "thread_sort_index"}
    (tid,) = {one["tid"] for one in slices}
    assert order[tid] == order[result.guides[0]["tid"]] - 1


def test_a_stack_that_runs_once_after_the_loop_is_not_ranked_in_a_step(tmp_path):
    loop = Loop()
    for _ in range(5):
        loop.step(annotation="denoise")
    with loop.inside("nn.Module: Decoder_0"):
        loop.kernel("conv_in_fprop", 10)
        for number in range(4):
            with loop.inside(f"nn.Module: UpBlock_{number}"):
                for name in ("group_norm", "silu", "conv_fprop") * 2:
                    loop.kernel(name, 300)
                    loop.wait(100)
        loop.kernel("conv_out_fprop", 10)
    main, once = figures(tmp_path, loop)["breakdown"]
    assert once["stack"] == "UpBlock" and once["headroom"][0]["saving_us"] > 600
    assert all(item["saving_us"] < 100 for item in main["headroom"])


def test_a_replays_own_communication_gives_no_time_to_foreign_work(tmp_path):
    loop = Loop()
    loop.add("cuda_runtime", "cudaGraphLaunch", loop.now_us - 5, 2, correlation=1)
    loop.beside("other_context_kernel", loop.now_us - 50, 10**4, "kernel")
    layer = ["rms_norm", "gemm_qkv", "flash_attn", "gemm_out", ALL_REDUCE, "rms_norm", "gemm_up", "silu", "gemm_down"]
    for at, name in enumerate(["embedding", *layer * DEPTH, "rms_norm", "gemm_head"]):
        loop.add("kernel", name, loop.now_us + 10 * at, 10, (0, 8 if name == ALL_REDUCE else 7), correlation=1)
    (kind,) = figures(tmp_path, loop, "--num-layers", DEPTH)["breakdown"][0]["kinds"]
    assert (kind["wall_us"], kind["other_work_us"]) == (90, 0)


def test_a_copy_beside_a_lone_step_adds_no_idle_time(tmp_path):
    loop = Loop()
    with loop.inside("step[DECODE bs=8]", "user_annotation"):
        loop.kernel("fill", 2)
        loop.wait(1000)
        loop.beside("Memcpy DtoH", loop.now_us - 5, FORWARD_US // 2)
        loop.step(annotation="run")
    assert figures(tmp_path, loop)["steps"][0]["idle_us"] < 100


def test_a_gpu_clock_that_runs_ahead_hides_no_cause(tmp_path):
    loop = served(between=lambda loop, _: loop.wait(3000, "grammar.py(88): fill"))
    for event in loop.events:
        event["ts"] += 5000 * (event["cat"] == "kernel")
    first = figures(tmp_path, loop)["steps"][0]["idle_causes"][0]
    assert (first["cause"], first["idle_us"]) == ("grammar.py(88): fill", pytest.approx(3000, rel=0.01))


def test_a_start_wait_in_the_only_pass_is_in_no_median(tmp_path):
    loop = served(1, in_layer=lambda loop, _, layer: loop.kernel(ALL_REDUCE, 10 if layer else 7 * 10**6))
    found = labelled(tmp_path, loop).report
    first = found["layer_groups"][0]["layers"][0]
    assert max(first["median_wall_us"], first["median_kernel_us"], first["median_communication_us"]) < 400
    assert found["coverage"][0]["span_us"] < 2 * STEP_US


def test_a_late_collective_that_waits_for_a_slow_rank_is_no_start_wait(tmp_path):
    loop = served(
        between=lambda loop, step: loop.kernel("ncclDevKernel_AllGather", 10 if step else 3000),
        in_layer=lambda loop, *_: loop.kernel(ALL_REDUCE, 10),
    )
    (entry,) = figures(tmp_path, loop)["steps"]
    assert entry["max_us"] > 3000 + STEP_US
