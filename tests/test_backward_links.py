"""Eager backward passes follow autograd's links, whatever method labelled the forward pass."""

from collections import defaultdict

import pytest

from random_cases import WRONG, try_case
from support.labels import labelled
from support.nested import HOST, Kernel, module, record, with_paths
from support.records import kernels, launches, without

DEPTH = 6
WORK = ("rms_norm", "gemm_qkv", "rope", "flash_fwd", "gemm_out", "post_norm", "gemm_up", "silu", "gemm_down")
HEAD = ("final_norm", "gemm_head", "loss")
UP, DOWN = list(range(DEPTH)), list(range(DEPTH))[::-1]
AUTOGRAD = HOST + 1


def forward_pass(paths=False):
    blocks = [module("Block", *WORK) for _ in UP]
    blocks = [with_paths(block, f"layers.{n}.mlp") for n, block in enumerate(blocks)] if paths else blocks
    return module("Model", "index_select", *blocks, *HEAD)


def trained(*, links="numbers", frozen=0, checkpoint=0, compiled=0, steps=2, scopes=False, paths=False):
    """The first `frozen` kernels after the embedding need no gradient. `checkpoint` layers at a time are recomputed,
    and `compiled` layers at a time are one operator. `truth` holds each guide's kernel count."""
    owners = [None, *(n for n in UP for _ in WORK), *(None for _ in HEAD)]
    names = ["index_select", *WORK * DEPTH, *HEAD]
    size = compiled * len(WORK)
    nodes = [at for at in range(1 + frozen, len(names)) if not size or owners[at] is None or (at - 1) % size == 0]
    ends = dict(zip(nodes, [*nodes[1:], len(names)], strict=True))
    model, items, operators, truth, count = forward_pass(paths), [], [], defaultdict(int), 0
    for step in range(steps):
        first = count
        items.append(model)
        count += len(names)
        for node in reversed(nodes):
            group = checkpoint * len(WORK)
            again = (
                range(node + 1 - group, node + 1) if group and owners[node] is not None and node % group == 0 else ()
            )
            back = [at for at in reversed(range(node, ends[node])) for _ in range(2)]
            operators.append((first + node, count, len(again), len(again) + len(back)))
            items += [names[at] for at in again] + [Kernel(f"d{n % 2}_{names[at]}", 20) for n, at in enumerate(back)]
            count += len(again) + len(back)
            for direction, own in (("recompute", again), ("backward", back)):
                for at in (at for at in own if owners[at] is not None):
                    truth[step, direction, owners[at]] += 1
        items.append("multi_tensor_apply")
        count += 1
    recording = record(*items, scopes=scopes)
    calls = launches(recording)

    def add(name, at, lead_us, dur_us, number):
        call = calls[at]
        row = {"pid": HOST, "tid": call["tid"], "ts": call["ts"] - lead_us}
        args = {"Sequence number": number} if links == "numbers" else {}
        recording.events.append({"ph": "X", "cat": "cpu_op", "name": name, **row, "dur": dur_us, "args": args})
        return row

    for node, start, recomputed, length in operators:
        for call in calls[start : start + length]:
            call["tid"] = AUTOGRAD
        made = add("aten::op", node, 10, 20, node)
        ran = add("autograd::engine::evaluate_function: OpBackward0", start, 20, 100 * length - 10, node)
        for at in range(start, start + recomputed):
            add("aten::op", at, 10, 20, 10**6 + at)
        if links == "flows":
            flow = {"cat": "fwdbwd", "name": "fwdbwd", "id": node}
            recording.events += [{"ph": "s", **flow, **made}, {"ph": "f", **flow, **ran}]
    recording.truth = dict(truth)
    return recording


def counted(result):
    rows = (row for row in result.report["layers"] if row["direction"] != "forward" and not row["doubt"])
    return {(row["pass_index"], row["direction"], row["layer_id"]): row["kernels"] for row in rows}


@pytest.mark.parametrize("links", ["numbers", "flows"])
@pytest.mark.parametrize("frozen", [0, 1], ids=["frozen embedding", "frozen first norm"])
@pytest.mark.parametrize("method", ["cadence", "scopes", "paths", "reference"])
def test_each_backward_kernel_goes_to_its_forward_layer(tmp_path, method, frozen, links):
    trace = trained(links=links, frozen=frozen, scopes=method == "scopes", paths=method == "paths")
    flags = {
        "cadence": ("--num-layers", DEPTH),
        "reference": ("--reference-trace", record(forward_pass()).write(tmp_path / "eager.json")),
    }
    result = labelled(tmp_path, trace, *flags.get(method, ()))
    assert result.rows == {(0, "Layer guide forward"): [UP, UP], (0, "Layer guide backward"): [DOWN, DOWN]}
    assert counted(result) == trace.truth
    assert set(result.methods) == {method.replace("paths", "scopes")}


@pytest.mark.parametrize("links", ["numbers", "flows"])
@pytest.mark.parametrize("scopes", [False, True])
def test_the_backward_pass_stops_where_the_frozen_layers_begin(tmp_path, scopes, links):
    trace = trained(links=links, frozen=4 * len(WORK), scopes=scopes)
    result = labelled(tmp_path, trace, "--num-layers", DEPTH)
    assert result.rows[0, "Layer guide backward"] == [[5, 4], [5, 4]]
    assert (counted(result), result.report["left_out"]) == (trace.truth, [])


def test_a_view_goes_with_the_kernel_that_reads_it(tmp_path):
    trace = trained(steps=1)
    # In place of L3's first norm, a view that launches nothing gets that operator's backward work.
    (norm,) = (
        event for event in trace.events if event["name"] == "aten::op" and event["args"]["Sequence number"] == 28
    )
    trace.events.append(norm | {"args": {"Sequence number": 999}})
    norm.update(ts=norm["ts"] - 5, dur=2)
    assert counted(labelled(tmp_path, trace, "--num-layers", DEPTH)) == trace.truth


def test_recomputed_kernels_are_told_apart_without_scopes(tmp_path):
    trace = trained(checkpoint=1)
    assert counted(labelled(tmp_path, trace, "--num-layers", DEPTH)) == trace.truth


def test_a_checkpoint_of_several_layers_is_no_one_layers_recompute(tmp_path):
    trace = trained(checkpoint=2)
    backward = {key: count for key, count in trace.truth.items() if "backward" in key}
    assert counted(labelled(tmp_path, trace, "--num-layers", DEPTH)) == backward


@pytest.mark.parametrize("layers", [1, 2, DEPTH])
def test_an_operator_that_runs_several_layers_gives_its_work_to_none(tmp_path, layers):
    trace = trained(compiled=layers)
    result = labelled(tmp_path, trace, "--num-layers", DEPTH)
    by_links = any("autograd" in text for stack in result.report["stacks"] for text in stack["evidence"])
    assert by_links == (layers == 1)
    assert not by_links or counted(result) == trace.truth


@pytest.mark.parametrize(("kept", "reason"), [(30, "shows only 2 of 6 layers"), (104, "its end is not shown")])
def test_a_backward_pass_that_the_capture_cuts_is_listed(tmp_path, kept, reason):
    trace = trained(steps=1)
    gone = kernels(trace)[1 + DEPTH * len(WORK) + len(HEAD) + kept :]
    stop_us = launches(trace, gone)[0]["ts"] - 25
    trace = without(trace, [*gone, *(e for e in trace.events if e["pid"] == HOST and e["ts"] > stop_us)])
    result = labelled(tmp_path, trace, "--num-layers", DEPTH)
    assert result.rows == {(0, "Layer guide"): [UP]}
    (entry,) = result.report["left_out"]
    assert reason in entry["reason"]


def test_a_recomputation_stays_with_its_layer_when_the_forward_edge_is_a_kernel_early():
    assert not try_case(950905)[WRONG]


def test_the_norm_that_closes_a_layer_does_not_hand_its_recomputation_to_the_next(tmp_path, monkeypatch):
    """Cadence takes that norm to open the next layer. The last layer's lies outside all, so L5 gets no recompute."""
    monkeypatch.setitem(globals(), "WORK", (*WORK[1:], "add_norm"))
    monkeypatch.setitem(globals(), "HEAD", HEAD[1:])
    result = labelled(tmp_path, trained(checkpoint=1, steps=1), "--num-layers", DEPTH)
    assert result.rows[0, "Layer guide recompute"] == [[4, 3, 2, 1, 0]]
