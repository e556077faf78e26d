"""Compaction: what is on the lanes, and how the rows are laid out."""

import random
import re
from collections import defaultdict
from itertools import pairwise

import pytest

from support.labels import labelled, row_metadata
from support.nested import Kernel, Recording, record
from support.product import compact, compact_view, events_of, guides_of, report_of
from synthetic import Capture, Model, generate, generate_ranks, merge, span_ns

PROVENANCE = "_compact_gpu_track"
WORK = ("kernel", "gpu_memcpy", "gpu_memset")
BUSY = Model(depth=4, side_stream=True, communication=True)


def on_gpu(name, stream, ts, dur, category="kernel"):
    times = {"ts": 1000 + ts, "dur": dur}
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, **times, "args": {"stream": stream}}


def work_of(events):
    return [event for event in events if event.get("cat") in WORK]


def rows_from_the_top(events, pid=0):
    """Each row that holds a slice, as its name and its slices."""
    names, order = row_metadata(events, "thread_name"), row_metadata(events, "thread_sort_index")
    slices = defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X" and e["pid"] == pid), key=span_ns):
        slices[pid, event["tid"]].append(event)
    return [(names.get(row, ""), slices[row]) for row in sorted(slices, key=lambda row: order.get(row, 0))]


def lanes_of(events, pid=0):
    rows = [row for row in rows_from_the_top(events, pid) if row[0].startswith("GPU lane")]
    assert [name for name, _ in rows] == [f"GPU lane {number + 1} (synthetic)" for number in range(len(rows))]
    return [slices for _, slices in rows]


def streams_by_lane(events):
    return [{event["args"]["stream"] for event in lane} for lane in lanes_of(events)]


def compacted(folder, trace, *flags):
    trace = Recording(trace) if isinstance(trace, list) else trace
    return events_of(compact_view(trace.write(folder / "trace.json"), *flags))


def most_at_once(events):
    spans = list(map(span_ns, events))
    return max(sum(start <= time < end for start, end in spans) for time, _ in spans)


def random_work(chance):
    streams, events = chance.choice([2, 5, 30]), []
    for number in range(chance.randint(5, 120)):
        name = f"{chance.choice(['gemm', 'gemm', 'ncclAllReduce'])} {number}"
        events.append(on_gpu(name, chance.randrange(streams), chance.randrange(600), chance.choice([1, 5, 20, 90])))
    return events


@pytest.mark.parametrize("seed", range(60))
def test_lanes_are_flat_within_the_limit_and_hide_nothing(tmp_path, seed):
    chance = random.Random(seed)
    source = random_work(chance)
    limit = most_at_once(source) + chance.choice([0, 0, 1, 5])
    lanes = lanes_of(compacted(tmp_path, source, "--max-gpu-lanes", limit))
    assert len(lanes) <= limit
    assert all(span_ns(a)[1] <= span_ns(b)[0] for lane in lanes for a, b in pairwise(lane))
    assert [len(lane) for lane in lanes] == sorted(map(len, lanes), reverse=True)
    moved = {event["name"]: event for lane in lanes for event in lane}
    assert len(moved) == len(source)
    for event in source:
        args = {**event["args"], PROVENANCE: {"pid": 0, "tid": event["tid"]}}
        assert moved[event["name"]] == {**event, "tid": moved[event["name"]]["tid"], "args": args}


@pytest.mark.parametrize("seed", range(10))
def test_the_refusal_suggests_the_fewest_lanes_that_work(tmp_path, seed):
    source = [*random_work(random.Random(seed)), on_gpu("first", 1, 0, 5), on_gpu("second", 2, 0, 5)]
    path = Recording(source).write(tmp_path / "trace.json")
    done = compact(path, "--max-gpu-lanes", 1)
    assert (done.code, list(tmp_path.iterdir())) == (3, [path])
    suggested = int(re.search(r"--max-gpu-lanes (\d+)", done.stderr)[1])
    assert suggested == most_at_once(source)
    assert compact(path, "--max-gpu-lanes", suggested - 1).code == 3
    compact(path, "--max-gpu-lanes", suggested).succeeded()


def test_the_refusal_names_the_time_and_the_kernels(tmp_path):
    source = [on_gpu("alone", 1, 0, 5), *(on_gpu(f"busy_{n}", n, 2000 + n, 50) for n in range(11))]
    done = compact(Recording(source).write(tmp_path / "trace.json"))
    assert done.code == 3
    assert all(text in done.stderr for text in ("2.010 ms", "busy_0", "busy_10", "lanes 11", "without compaction"))
    assert "alone" not in done.stderr


def test_a_stream_keeps_its_lane_and_the_busiest_is_on_top(tmp_path):
    source = [on_gpu("k", stream, 10 * n, 9) for stream, count in ((3, 10), (9, 40), (5, 20)) for n in range(count)]
    assert streams_by_lane(compacted(tmp_path, source)) == [{9}, {5}, {3}]


@pytest.mark.parametrize(("limit", "streams"), [(2, [{7}, {20}]), (1, [{7, 20}])])
def test_communication_is_apart_where_the_limit_allows(tmp_path, limit, streams):
    trace = record(*["gemm", "silu", Kernel("ncclDevKernel_AllReduce", stream=20)] * 5)
    assert streams_by_lane(compacted(tmp_path, trace, "--max-gpu-lanes", limit)) == streams


def test_a_scattered_chain_comes_back_together(tmp_path):
    trace = generate(Model(depth=48), Capture(passes=("graph",), scatter_streams=48))
    assert len({work.tid for work in trace.work}) >= 48
    top = lanes_of(compacted(tmp_path, trace))[0]
    assert {work.start_ns for work in trace.work if work.layer is not None} <= {span_ns(event)[0] for event in top}


def test_kernels_that_overlap_on_their_own_stream_come_into_view(tmp_path):
    trace = generate(Model(depth=4), Capture(own_stream_overlap=0.3))
    assert "--max-gpu-lanes 10" in " ".join(labelled(tmp_path, trace).done.stdout.split())
    result = labelled(tmp_path, trace, "--max-gpu-lanes", 10)
    lanes = lanes_of(result.events)
    assert sum(map(len, lanes)) == len(trace.work)
    assert all(span_ns(a)[1] <= span_ns(b)[0] for lane in lanes for a, b in pairwise(lane))
    assert re.search(rf"compact view, \d+ streams on {len(lanes)} lanes", result.done.stdout)


def test_flows_follow_their_kernels(tmp_path):
    events = compacted(tmp_path, generate(BUSY, Capture(own_stream_overlap=0.2)))
    kernels = {event["args"]["correlation"]: event for event in work_of(events)}
    ends = {event["id"]: event["tid"] for event in events if event["ph"] == "f" and event["pid"] == 0}
    assert ends == {correlation: kernel["tid"] for correlation, kernel in kernels.items()}


def test_other_events_stay_visible_and_off_the_lanes(tmp_path):
    others = [
        on_gpu("step", 7, 0, 100, "gpu_user_annotation"),
        on_gpu("Stream Sync", 7, 5, 200, "cuda_sync"),
        on_gpu("novel", 7, 3, 50, "something_new"),
    ]
    events = compacted(tmp_path, [on_gpu("gemm", 7, 0, 10), on_gpu("silu", 7, 20, 10), *others], "--max-gpu-lanes", 1)
    rows = [[event["name"] for event in slices] for _, slices in rows_from_the_top(events)]
    assert sorted(rows) == [["Stream Sync"], ["gemm", "silu"], ["novel"], ["step"]]


@pytest.mark.parametrize("flags", [(), ("--max-gpu-lanes", 10)], ids=["streams", "lanes"])
def test_guides_lie_directly_above_the_work(tmp_path, flags):
    result = labelled(tmp_path, generate(BUSY, Capture(training=True, recompute=True, step_style="profiler")), *flags)
    rows = rows_from_the_top(result.events)
    assert [name for name, _ in rows[:3]] == ["Layer guide forward", "Layer guide recompute", "Layer guide backward"]
    assert work_of(rows[3][1])
    assert all(span_ns(a)[1] <= span_ns(b)[0] for _, guides in rows[:3] for a, b in pairwise(guides))


def test_without_compaction_no_event_changes(tmp_path):
    result = labelled(tmp_path, generate(BUSY))
    added = [event for event in result.events if event.get("cat") == "layer_guide" or event["ph"] == "M"]
    kept = [event for event in result.events if event not in added]
    assert kept == [event for event in result.trace.events if event["ph"] != "M"]


def test_compacting_a_labelled_trace_keeps_its_guides_on_top(tmp_path):
    result = labelled(tmp_path, generate(BUSY, Capture(training=True)))
    view = compact_view(result.output, name="compact.json")
    names = [name for name, _ in rows_from_the_top(events_of(view))]
    assert names[:3] == ["Layer guide forward", "Layer guide backward", "GPU lane 1 (synthetic)"]
    assert [(g["name"], span_ns(g)) for g in guides_of(view)] == [
        (g["name"], span_ns(g)) for g in guides_of(result.output)
    ]


def test_pid_leaves_other_gpus_alone(tmp_path):
    trace = merge(generate_ranks(BUSY, Capture()))
    view = compact_view(trace.write(tmp_path / "trace.json"), "--pid", "[TP01] 1")
    assert {event["pid"] for event in work_of(events_of(view)) if PROVENANCE in event["args"]} == {"[TP01] 1"}
    assert [gpu["pid"] for gpu in report_of(view)["gpus"]] == ["[TP01] 1"]
    result = labelled(tmp_path, trace, "--pid", "[TP00] 0", "--max-gpu-lanes", 10)
    assert result.rows.keys() == {("[TP00] 0", "Layer guide")}
    assert lanes_of(result.events, "[TP01] 1") == []
    assert compact(result.source, "--pid", 5).code == 2


def test_a_kernel_names_its_layer_only_where_that_is_exact(tmp_path):
    trace = generate(BUSY, Capture(passes=("eager", "graph")))
    result = labelled(tmp_path, trace, "--max-gpu-lanes", 10)
    assert result.methods == ["scopes", "cadence"]
    named = {(e["args"][PROVENANCE]["tid"], span_ns(e)[0]): e["args"][PROVENANCE] for e in work_of(result.events)}
    for work in trace.work:
        exact = {"layer": work.layer} if work.pass_id == 0 and work.layer is not None else {}
        assert named[work.tid, work.start_ns] == {"pid": 0, "tid": work.tid, **exact}


def test_stripes_change_only_the_odd_layers_colour(tmp_path):
    plain, striped = (labelled(tmp_path, generate(BUSY), *flags) for flags in ((), ("--stripe",)))
    assert [guide["name"] for guide in striped.guides[:4]] == ["L0", "L1 ", "L2", "L3 "]
    assert [{**guide, "name": guide["name"].strip()} for guide in striped.guides] == plain.guides
