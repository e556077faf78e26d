"""The generator's truth matches its events, and its judge tells right guides from wrong."""

import gzip
from collections import defaultdict

import pytest

from synthetic import Capture, Damage, Model, damage, generate, generate_ranks, judge, merge, random_case, read_events
from synthetic.__main__ import SAMPLE, sample
from synthetic.trace import GPU_WORK, microseconds, span_ns


def guide(pid, start, end, layer, **args):
    times = {"ts": microseconds(start), "dur": microseconds(end - start)}
    return {"ph": "X", "cat": "layer_guide", "name": f"L{layer}", "pid": pid, **times, "args": args}


def true_guides(trace, shift=0):
    layers = defaultdict(list)
    for work in trace.work:
        if work.layer is not None:
            layers[work.pass_id, work.layer].append(work)
    return [
        guide(w.pid, w.start_ns, max(x.end_ns for x in own), w.layer + shift, stack=w.stack, direction=w.direction)
        for own in layers.values()
        for w in own[:1]
    ]


@pytest.mark.parametrize("seed", range(40))
def test_the_written_file_holds_exactly_the_work_of_the_truth(seed, tmp_path):
    case = random_case(seed)
    events = read_events(case.write(tmp_path))
    assert events == case.trace.events
    written = sorted((*span_ns(e), e["tid"], e["name"]) for e in events if e.get("cat") in GPU_WORK)
    assert written == sorted((w.start_ns, w.end_ns, w.tid, w.name) for w in case.trace.work)


def test_each_launch_lies_in_the_scope_of_its_true_layer():
    trace = generate(Model(depth=5, side_stream=True), Capture(host_lead_us=50_000))
    scopes = [(*span_ns(e), int(e["name"][-1])) for e in trace.events if "Module: DecoderLayer" in e["name"]]
    launched = {e["args"]["correlation"]: span_ns(e)[0] for e in trace.events if e.get("cat") == "cuda_runtime"}
    found = {
        (e["tid"], span_ns(e)[0]): next((n for a, b, n in scopes if a <= launched[e["args"]["correlation"]] < b), None)
        for e in trace.events
        if e.get("cat") in GPU_WORK
    }
    assert found == {(w.tid, w.start_ns): w.layer for w in trace.work}


@pytest.mark.parametrize(
    ("launch", "graphs", "runs"), [("graph", 1, True), ("piecewise", 7, True), ("capture", 0, False)]
)
def test_launch_modes(launch, graphs, runs):
    trace = generate(Model(depth=6), Capture(passes=(launch,)))
    assert sum(e["name"] == "cudaGraphLaunch" for e in trace.events) == graphs
    assert bool(trace.work) == runs
    assert any("DecoderLayer" in e["name"] for e in trace.events) != runs


def test_a_cut_marks_its_pass_and_renumbers_the_modules():
    whole = generate(Model(depth=6), Capture(passes=("eager",) * 2, host_us_per_op=40))
    cut = damage(whole, Damage(start=whole.index_of(0, layer=3)))
    assert [p.undamaged for p in cut.passes] == [False, True]
    numbers = [int(e["name"][-1]) for e in cut.events if "Module: DecoderLayer" in e["name"]]
    assert numbers[0] == 0
    assert numbers[-6:] != list(range(6))


@pytest.mark.parametrize(
    "trace",
    [
        generate(Model(depth=4, layout="hybrid", side_stream=True), Capture(passes=("graph",), draft_steps=2)),
        generate(Model(depth=4), Capture(training=True, recompute=True, own_stream_overlap=0.6)),
        generate(Model(depth=4), Capture(activities="cpu")),
        merge(generate_ranks(Model(depth=4, communication=True, slow_layer=2), Capture(), slow_rank=1)),
    ],
    ids=["speculative", "training", "cpu", "merged"],
)
def test_the_judge_passes_true_guides_and_fails_shifted_or_missing_ones(trace):
    right = judge(trace, true_guides(trace))
    assert (right.faults, right.unlabelled, right.share) == ([], [], 1.0)
    assert len(judge(trace, true_guides(trace, shift=1)).wrong_numbers) == right.guides
    assert judge(trace, []).unlabelled


def test_the_judge_sees_guides_over_a_head_or_across_a_draft():
    trace = generate(Model(depth=4), Capture(passes=("graph",), draft_steps=1))
    draft, target, head = (trace.work[trace.index_of(*at)] for at in [(0, 0), (1, 1), (1, None, "head")])
    assert judge(trace, [guide(0, draft.start_ns, target.start_ns, 0)]).crossings
    assert judge(trace, [guide(0, head.start_ns, head.end_ns, 3)]).over_no_layer


def test_the_shipped_sample_is_current():
    assert gzip.decompress(SAMPLE.read_bytes()).decode() == sample().text()
    assert SAMPLE.stat().st_size < 40_000
