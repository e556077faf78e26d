"""Sound JSON with a faulty record: each guide is right, or carries a doubt, or is not drawn."""

import json

import pytest

from support.labels import labelled
from support.nested import (
    HOST,
    Call,
    Kernel,
    blocks,
    causal_lm,
    embedding,
    kernel_count,
    layer,
    layers,
    linear,
    module,
    norm,
    note,
    record,
    with_paths,
)
from support.records import appended, as_replay, doubted, end_of, kernels, later, launches, scope, without

DEPTH = 8
ATTENTION, MLP = (
    ("rms_norm", "gemm_qkv", "rope", "flash_fwd", "gemm_out"),
    ("post_norm", "gemm_up", "silu", "gemm_down"),
)
WORK = ATTENTION + MLP
HEAD = ("final_norm", "gemm_head", "softmax", "argmax")
ANCHOR = (
    "--anchor-regex",
    "rms_norm",
    "--anchor-offset",
    0,
    "--phase",
    "decode",
    "--evidence",
    "test",
    "--trust-anchor",
)


def model():
    return causal_lm(*layers(blocks(DEPTH)))


def eager():
    return record(model(), "argmax")


def plain(*bodies):
    bodies = bodies or [WORK] * DEPTH
    return record(module("Model", "index_select", *layers(module("Block", *body) for body in bodies), *HEAD))


def by_anchor(folder, recording):
    return labelled(folder, recording, *ANCHOR, "--num-layers", DEPTH)


def is_mended(result):
    assert doubted(result.is_exact()) == []
    return result


# Correlation ids


@pytest.mark.parametrize(("borrower", "lender"), [(14, 55), (55, 14), (10, 9), (1, 70)])
def test_a_borrowed_id_is_mended_by_stream_order(tmp_path, borrower, lender):
    work = kernels(recording := eager())
    work[borrower]["args"]["correlation"] = work[lender]["args"]["correlation"]
    assert "by stream order" in is_mended(labelled(tmp_path, recording)).done.stdout


def test_swapped_ids_are_mended_by_stream_order(tmp_path):
    work = kernels(recording := eager())
    work[14]["args"], work[55]["args"] = work[55]["args"], work[14]["args"]
    is_mended(labelled(tmp_path, recording))


@pytest.mark.parametrize("stream", [7, 20])
def test_collectives_with_id_zero_go_to_the_launches_that_have_no_work(tmp_path, stream):
    stack = [module("Block", *WORK, Kernel("nccl_all_reduce", stream=stream)) for _ in range(DEPTH)]
    for kernel in kernels(recording := record(causal_lm(*layers(stack))), "nccl_all_reduce"):
        kernel["args"]["correlation"] = 0
    is_mended(labelled(tmp_path, recording))


def test_a_wrong_id_that_nothing_settles_is_a_doubt(tmp_path):
    work = kernels(recording := eager())
    recording = without(recording, launches(recording, [work[14]]))
    work[14]["args"]["correlation"] = work[55]["args"]["correlation"]
    assert doubted(labelled(tmp_path, recording).is_exact()) == [(0, 1)]


def test_a_row_that_holds_two_streams_is_not_put_in_order(tmp_path):
    work = kernels(recording := eager())
    work[20]["ts"] = work[22]["ts"] + 2
    result = labelled(tmp_path, recording)
    assert (doubted(result), result.report["notes"]) == ([], [])


@pytest.mark.parametrize("host", [HOST, HOST + 1])
def test_appended_runs_with_the_same_ids_keep_their_own_work(tmp_path, host):
    second = later(eager(), 10**7)
    for event in (event for event in second.events if event["pid"] == HOST):
        event["pid"] = event["tid"] = host
    assert is_mended(labelled(tmp_path, appended(eager(), second))).methods == ["scopes"] * 2


# Threads


@pytest.mark.parametrize("every", [1, 2])
def test_launches_on_another_thread_id_are_paired_with_their_frames(tmp_path, every):
    for call in launches(recording := eager())[::every]:
        call["tid"] = 1778374336
    assert "taken as one thread" in is_mended(labelled(tmp_path, recording)).done.stdout


def test_launches_that_cross_the_frames_edges_are_another_threads(tmp_path):
    for call in launches(recording := eager()):
        call.update(tid=77, dur=80)
    assert "launches of that time on thread 77" in labelled(tmp_path, recording).refusal


# Lost records


def test_a_lost_launch_inside_a_layer_is_settled_and_one_between_layers_is_not(tmp_path):
    work = kernels(recording := eager())
    is_mended(labelled(tmp_path, without(recording, launches(recording, work[13:15]))))
    assert doubted(labelled(tmp_path, without(recording, launches(recording, [work[19]])))) == [(0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("beside", "correlation", "doubts"), [(range(DEPTH), 900, range(DEPTH)), ([3], 0, [3]), ([3], 900, [])]
)
def test_work_with_no_launch_on_a_stream_of_its_own(tmp_path, beside, correlation, doubts):
    """It may be the layers' if it keeps step with them or lost its id. Otherwise it is another job's."""
    recording = eager()
    for n in beside:
        args = {"stream": 20, "device": 0, "correlation": correlation and correlation + n}
        recording.events.append(kernels(recording, "rope")[n] | {"name": "exchange", "tid": 20, "args": args})
    assert doubted(labelled(tmp_path, recording).is_exact()) == [(0, n) for n in doubts]


def test_a_last_scope_that_ends_before_its_layer_is_a_doubt(tmp_path):
    scope(recording := plain(), f"Block_{DEPTH - 1}")["dur"] -= 100 * len(MLP)
    assert doubted(labelled(tmp_path, recording)) == [(0, DEPTH - 1)]


def test_launches_without_work_are_a_doubt_and_no_kind(tmp_path):
    recording = eager()
    result = labelled(tmp_path, without(recording, kernels(recording)[9 * DEPTH - 5 :]))
    assert doubted(result) == [(0, DEPTH - 1)]
    assert [kind["layer_ids"] for kind in result.report["layer_groups"][0]["kinds"]] == [list(range(DEPTH - 1))]


def test_a_layer_that_lost_both_launches_and_work_is_a_doubt(tmp_path):
    lost = kernels(recording := eager())[30:33]
    assert doubted(labelled(tmp_path, without(recording, lost + launches(recording, lost)))) == [(0, 3)]


@pytest.mark.parametrize("form", [lambda recording: recording, as_replay], ids=["eager", "replay"])
def test_kernels_that_never_ran_leave_no_hole_and_lost_ones_do(tmp_path, form):
    absent = plain(*[WORK] * 3, WORK[:2] + WORK[4:], *[WORK] * 4)
    assert doubted(by_anchor(tmp_path, form(absent))) == []
    recording = form(plain())
    assert doubted(by_anchor(tmp_path, without(recording, kernels(recording)[30:32]))) == [(0, 3)]


def test_a_hole_shows_among_kernels_that_overlap(tmp_path):
    recording = as_replay(plain(*[[Kernel(name, us=5, gap_us=-2) for name in WORK]] * DEPTH))
    assert doubted(by_anchor(tmp_path, recording)) == []
    assert doubted(by_anchor(tmp_path, without(recording, kernels(recording)[30:31]))) == [(0, 3)]


@pytest.mark.parametrize("method", ["cadence", "reference"])
def test_a_replay_that_lost_a_kernel_has_a_doubt(tmp_path, method):
    recording = appended(*(later(as_replay(plain()), 10**4 * n, 1000 * n) for n in range(3)))
    recording = without(recording, [kernels(recording, "rope")[DEPTH + 3]])
    reference = record(causal_lm(*(module("Block", *WORK) for _ in range(DEPTH)))).write(tmp_path / "eager.json")
    result = labelled(
        tmp_path, recording, *(("--num-layers", DEPTH) if method == "cadence" else ("--reference-trace", reference))
    )
    assert (result.methods, doubted(result)) == ([method] * 3, [(1, 3)])


# Misplaced records


def test_names_out_of_order_are_a_doubt_in_both_layers(tmp_path):
    work = kernels(recording := as_replay(plain()))[31:45]
    for kernel, name in zip(
        work, [*MLP[3:], "rms_norm", *ATTENTION[1:], *MLP[:3], *ATTENTION[3:], *MLP[:3]], strict=False
    ):
        kernel["name"] = name
    assert doubted(by_anchor(tmp_path, recording)) == [(0, 3), (0, 4)]


def moved(source, target, at):
    """The bodies of a pass in which one layer's last kernel turns up in another."""
    bodies = [list(WORK) for _ in range(DEPTH)]
    bodies[target].insert(at, bodies[source].pop())
    return plain(*bodies)


@pytest.mark.parametrize(("source", "target", "doubts"), [(2, 5, [2, 5]), (2, 3, [2, 3]), (0, 5, []), (0, 1, [])])
def test_a_kernel_in_another_layer_is_a_doubt_unless_an_edge_may_lack_it_by_design(tmp_path, source, target, doubts):
    assert doubted(by_anchor(tmp_path, as_replay(moved(source, target, 3)))) == [(0, n) for n in doubts]


def test_a_boundary_that_is_one_kernel_off_is_a_doubt_only_where_it_should_be_exact(tmp_path):
    recording = moved(2, 3, 0)
    assert doubted(labelled(tmp_path, recording)) == [(0, 2), (0, 3)]
    # A reference with that boundary moves it in the replay, whose kernels all run in their usual order.
    reference = recording.write(tmp_path / "eager.json")
    result = labelled(tmp_path, as_replay(plain()), "--reference-trace", reference)
    assert [row["kernels"] for row in result.report["layers"]][2:4] == [len(WORK) - 1, len(WORK) + 1]
    assert doubted(result) == []


def test_layers_that_loop_more_or_less_often_are_no_doubt(tmp_path):
    bodies = [ATTENTION + ("index", *MLP[1:]) * turns + ("add",) for turns in (3, 3, 2, 5, 3, 3, 4, 3)]
    is_mended(labelled(tmp_path, plain(*bodies)))


def test_a_guide_that_holds_two_layers_puts_the_later_ones_in_doubt(tmp_path):
    kernels(recording := as_replay(plain(*[WORK] * (DEPTH + 1))), "rms_norm")[5]["cat"] = "other"
    assert doubted(by_anchor(tmp_path, recording)) == [(0, n) for n in range(4, DEPTH)]


def test_a_record_that_comes_twice_is_a_doubt(tmp_path):
    recording = as_replay(plain())
    recording.events.append(kernels(recording)[30])
    assert doubted(by_anchor(tmp_path, recording)) == [(0, 3)]


def test_a_kernel_that_outlasts_its_streams_next_ones_is_a_doubt(tmp_path):
    kernels(recording := eager())[30]["dur"] = 200
    assert doubted(labelled(tmp_path, recording)) == [(0, 3)]


@pytest.mark.parametrize(("stream", "doubts"), [(20, []), (7, [(0, 5)])])
def test_work_that_runs_layers_ahead_does_not_move_its_guide(tmp_path, stream, doubts):
    work = kernels(recording := eager())
    work[48].update(ts=work[12]["ts"] + 1, tid=stream)
    result = labelled(tmp_path, recording).is_exact()
    assert doubted(result) == doubts


def test_a_pass_whose_layers_run_in_another_order_is_left_out(tmp_path):
    work = kernels(recording := eager())
    for early, late in zip(work[10:19], work[46:55], strict=True):
        early["ts"], late["ts"], early["tid"], late["tid"] = late["ts"], early["ts"], 20, 21
    assert "does not run in their order" in labelled(tmp_path, recording).refusal


# Frames


@pytest.mark.parametrize("until", ["Model_0", "the capture's end"])
@pytest.mark.parametrize("lost", [[0], [3], [DEPTH - 2], [2, 5]])
def test_a_frame_that_was_never_closed_ends_before_its_sibling(tmp_path, lost, until):
    recording = record(*[model(), "argmax"] * 2)
    end = end_of(scope(recording, until)) - 1 if until == "Model_0" else max(map(end_of, recording.events))
    for frame in (scope(recording, f"DecoderLayer_{number}") for number in lost):
        frame["dur"] = end - frame["ts"]
    is_mended(labelled(tmp_path, recording))


def test_a_last_frame_that_takes_in_the_final_norm_is_a_doubt(tmp_path):
    frame = scope(recording := eager(), f"DecoderLayer_{DEPTH - 1}")
    frame["dur"] = end_of(scope(recording, "Model_0")) - frame["ts"]
    assert doubted(labelled(tmp_path, recording)) == [(0, DEPTH - 1)]


@pytest.mark.parametrize("lost", [3, DEPTH - 1])
def test_an_annotation_that_was_never_closed_hides_no_layer(tmp_path, lost):
    recording = record("index_select", *(note(f"model.layers.{n}", *WORK) for n in range(DEPTH)), *HEAD)
    annotation = scope(recording, f"layers.{lost}")
    annotation["dur"] = max(map(end_of, recording.events)) - annotation["ts"]
    result = labelled(tmp_path, recording, "--num-layers", DEPTH)
    assert (result.stacks, doubted(result)) == ([("model.layers", DEPTH, 1)], [(0, lost)])


@pytest.mark.parametrize("number", [0, 3])
def test_a_layer_whose_every_record_is_lost_shifts_no_number(tmp_path, number):
    frame = scope(recording := eager(), f"DecoderLayer_{number}")
    on_host = [e for e in recording.events if e["pid"] == HOST and frame["ts"] <= e["ts"] < end_of(frame)]
    assert (
        "left out" in labelled(tmp_path, without(recording, on_host + kernels(recording)[9 * number + 1 :][:9])).refusal
    )


def test_five_hundred_nested_scopes(tmp_path):
    for name in ("Wrapper_{}", "Wrapper{}_0"):
        frame = scope(recording := eager(), "CausalLM_0")
        for n in range(500):
            wrapper = {
                "name": f"nn.Module: {name.format(n)}",
                "ts": frame["ts"] - 500 + n,
                "dur": frame["dur"] + 1000 - 2 * n,
            }
            recording.events.append(frame | wrapper)
        is_mended(labelled(tmp_path, recording))
        is_mended(labelled(tmp_path, recording, "--layer-scope", "DecoderLayer"))


# Several capture windows in one file


def window(number, first_layer=None, last_layer=None):
    step = [model(), module("Sampler", "softmax", "argmax")]
    start = 0 if first_layer is None else 1 + 9 * first_layer
    stop = None if last_layer is None else 10 + 9 * last_layer
    return later(record(*step, start=start, stop=stop), 10**6 * number, 10**4 * number)


@pytest.mark.parametrize("flags", [(), ("--layer-scope", "DecoderLayer")])
@pytest.mark.parametrize("cuts", [((5, None), (3, None)), ((4, None), (4, None)), ((None, 2), (4, None))])
def test_an_earlier_window_does_not_show_a_later_ones_start(tmp_path, cuts, flags):
    recording = appended(*(window(number, *cut) for number, cut in enumerate(cuts)))
    assert "its start is not shown" in labelled(tmp_path, recording, *flags).refusal


def test_pauses_between_whole_passes_cost_none_of_them(tmp_path):
    step = [embedding(), *layers(blocks(4)), norm(), linear("gemm_head")]
    recording = record(*step * 3, cut="profiler")
    for event in recording.events:
        if event["pid"] == HOST:
            event["ts"] += 10**5 * min(max(event["ts"] - 10**6, 0) // (100 * kernel_count(*step)), 2)
    assert labelled(tmp_path, recording).is_exact().stacks == [("DecoderLayer", 4, 3)]


# Annotations on kernels, and hooks

FORMS = {
    "name": lambda n: {"name": f"layers.{n}.attention.wq"},
    "no path": lambda n: {"name": f"layer_{n}"},
    "key by key": lambda n: {"op_type": "matmul", "where": f"model.layers.{n}"},
    "a number": lambda n: {"layer_idx": n},
    "a list as text": lambda n: {"annotation": json.dumps([{"name": "model"}, {"name": f"model.layers.{n}"}])},
    "a dictionary as text": lambda n: {"annotation": json.dumps({"layer": n})},
    "a list": lambda n: {"annotation": [f"model.layers.{n}"]},
    "fused": lambda n: {"name": f"L.embed + L.layers.{n}.norm + L.layers.{n}.act"},
    "fused across layers": lambda n: {"name": f"L.layers.{max(n - 1, 0)}.add + L.layers.{n}.norm"},
}


def marked(form):
    stack = (layer(n, with_paths(Call(None, WORK), str(n))) for n in range(DEPTH))
    recording = record("index_select", *stack, *HEAD)
    for kernel in (kernel for kernel in kernels(recording) if "module_fqn" in kernel["args"]):
        kernel["args"].update(form(int(kernel["args"].pop("module_fqn"))))
    return recording


@pytest.mark.parametrize("form", FORMS)
def test_reads_kernel_annotations_in_every_form(tmp_path, form):
    assert is_mended(labelled(tmp_path, marked(FORMS[form]))).methods == ["scopes"]


def test_kernels_that_lost_their_path_stay_in_their_layer(tmp_path):
    for kernel in kernels(recording := marked(FORMS["name"]))[30:35]:
        del kernel["args"]["name"]
    is_mended(labelled(tmp_path, recording))


def sharded_in_pairs(stack, first=0):
    hooks = ("FSDP::pre_forward (layers.{}, layers.{})", "FSDP::post_forward (layers.{}, layers.{})")
    recording = record(causal_lm(*layers(stack, first)))
    for n in range(0, DEPTH, 2):
        opens, closes = (scope(recording, f"DecoderLayer_{at}") for at in (n, n + 1))
        for hook, time in zip(hooks, (opens["ts"] + 0.25, end_of(closes) - 0.5), strict=True):
            name = hook.format(first + n, first + n + 1)
            recording.events.append(opens | {"cat": "user_annotation", "name": name, "ts": time, "dur": 0.25})
    return recording


def test_hooks_that_name_two_layers_leave_the_layers_to_the_module_scopes(tmp_path):
    is_mended(labelled(tmp_path, sharded_in_pairs(blocks(DEPTH))))
    stage = sharded_in_pairs(blocks(DEPTH), first=16)
    assert "--first-layer 16" in labelled(tmp_path, stage).refusal
    is_mended(labelled(tmp_path, stage, "--first-layer", 16))
