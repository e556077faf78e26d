"""Advice asks only for what the trace lacks."""

import pytest

from layertrack.evidence.advice import Advisor, Remedy
from layertrack.evidence.depth import Depth
from layertrack.evidence.host import Host
from layertrack.evidence.model import LeftOut
from layertrack.evidence.request import Decision, Request
from layertrack.trace.indexer import read_index
from support.labels import labelled
from support.nested import HOST, blocks, causal_lm, kernel_count, layers, module, record
from support.records import as_replay, end_of, kernels

FLAGS = ("with_stack", "--layer-scope", "--reference-trace", "--anchor-regex")


def no_layers(**options):
    return record(module("Model", module("Stem", "conv", "relu"), module("Tail", "pool", "gemm")), **options)


def adding(recording, category, name, start_us=10**6):
    row = {"pid": HOST, "tid": HOST, "ts": start_us, "dur": 5}
    recording.events.append({"ph": "X", "cat": category, "name": name, **row, "args": {}})
    return recording


def advisor(folder, recording, *depths):
    index = read_index(recording.write(folder / "trace.json"))
    return Advisor(Host(index), Request(index.gpus, [Depth(depth, "--num-layers") for depth in depths])), index


@pytest.mark.parametrize(
    ("recording", "offered"),
    [
        (no_layers(scopes=False), ["with_stack", "--reference-trace", "--anchor-regex"]),
        (no_layers(), ["--layer-scope", "--anchor-regex"]),
        (adding(no_layers(scopes=False), "python_function", "run.py(1): f"), ["--reference-trace", "--anchor-regex"]),
        (as_replay(no_layers()), ["--reference-trace", "--anchor-regex"]),
    ],
    ids=["no stacks", "module scopes", "stacks without modules", "graph replay"],
)
def test_only_evidence_that_could_help_is_offered(tmp_path, recording, offered):
    refusal = labelled(tmp_path, recording).refusal
    assert [flag for flag in FLAGS if flag in refusal] == offered


def test_cpu_activity_and_a_depth_are_asked_for_only_where_missing(tmp_path):
    bare, _ = advisor(tmp_path, no_layers())
    full, _ = advisor(tmp_path, adding(no_layers(), "cpu_op", "aten::mm"), 8)
    for remedy, words in ((Remedy.CPU_ACTIVITY, "CPU activity"), (Remedy.DEPTH, "--config")):
        assert [words in each.on(remedy) for each in (bare, full)] == [True, False]


def test_a_longer_capture_is_advised_only_while_no_pass_is_whole(tmp_path):
    model = causal_lm(*layers(blocks(6)))
    half = kernel_count(model) // 2
    assert "for longer" in labelled(tmp_path, record(model, model, start=half, stop=3 * half)).refusal
    left_out = labelled(tmp_path, record(model, model, start=half)).report["left_out"]
    assert [entry["advice"] for entry in left_out] == [""]


@pytest.mark.parametrize(
    ("first", "end", "is_at_rest", "is_cut"),
    [(0, 100, False, True), (200, 299, False, True), (100, 200, False, False), (0, 299, True, False)],
    ids=["at the start", "at the end", "inside", "the GPU rests at both edges"],
)
def test_a_longer_capture_is_advised_only_where_an_edge_may_cut_the_run(tmp_path, first, end, is_at_rest, is_cut):
    recording = record(*["gemm"] * 300)
    if is_at_rest:
        adding(recording, "Trace", "PyTorch Profiler (0)")
        adding(recording, "cuda_runtime", "cudaDeviceSynchronize", end_of(kernels(recording)[-1]))
    own, index = advisor(tmp_path, recording)
    work = index.gpus[0].work
    (entry,) = own.advised(
        Decision(left_out=[LeftOut(0, "layers", work[first].start_ns, "", Remedy.WHOLE_PASS, work[end].end_ns)])
    )
    assert ("for longer" in entry.advice, "with_stack" in entry.advice) == (is_cut, not is_cut)
