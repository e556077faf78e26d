"""Outputs in the real Perfetto importer (v52), which hides overlapping slices and may bind flows wrongly."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from decimal import Decimal

import pytest

from support.imported import BESIDE_WORK, GPU_WORK, GUIDES, Imported, recorded_flows, recorded_slices
from support.perfetto import PerfettoError
from support.product import compact_view, labelled_view
from synthetic import Capture, Model, Trace, generate, generate_ranks, merge, read_events

pytestmark = pytest.mark.perfetto

MODEL = Model(depth=6, side_stream=True, communication=True)
EAGER = Capture(cpu_ops=False)
OVERLAPPING = replace(EAGER, own_stream_overlap=0.6)
SCATTERED = Capture(passes=("graph",) * 2, scatter_streams=144, step_style="vllm")
HIDDEN = "slice_drop_overlapping_complete_event"
ORIGINS = {"relative": 1000, "months of uptime": 7_900_000_000_000, "epoch": 1_767_225_600_000_000}


def assert_shown(source_events, output, source_errors, *, guides, lanes=10):
    """Judge the import against the source's events: the output's own could agree on the same mistake."""
    shown = Imported.load(output)
    assert shown.slices(GPU_WORK) == recorded_slices(source_events, GPU_WORK)
    assert shown.slices(BESIDE_WORK) == recorded_slices(source_events, BESIDE_WORK)
    assert shown.slices(GUIDES) == recorded_slices(read_events(output), GUIDES)
    assert len(shown.of(GUIDES)) == guides
    assert [row for row in shown.of(GPU_WORK | GUIDES) if row["depth"]] == []
    assert shown.flows() == recorded_flows(source_events)
    assert shown.errors - source_errors == {}

    assert all(row["row_name"].startswith("Layer guide") for row in shown.of(GUIDES))
    assert not any(row["row_name"].startswith("GPU lane") for row in shown.of(BESIDE_WORK))
    if lanes:
        assert all(row["row_name"].startswith("GPU lane") for row in shown.of(GPU_WORK))
    work_rows = defaultdict(set)
    for row in shown.of(GPU_WORK):
        work_rows[row["upid"]].add(row["tid"])
    assert not lanes or max(map(len, work_rows.values())) <= lanes
    # This version of Perfetto orders rows by tid.
    assert all(row["tid"] < min(work_rows[row["upid"]]) for row in shown.of(GUIDES))
    return shown


def assert_labelled_view_is_shown(trace, source, *flags, guides):
    output = labelled_view(source, "--max-gpu-lanes", 10, *flags)
    shown = assert_shown(trace.events, output, Imported.load(source).errors, guides=guides)
    assert shown.flows()
    return shown


def assert_compact_view_is_shown(events, folder, lanes=10):
    source = Trace(events, [], []).write(folder / "rows.json")
    output = compact_view(source, "--max-gpu-lanes", lanes)
    return assert_shown(events, output, Imported.load(source).errors, guides=0, lanes=lanes)


def flow_point(phase, flow_id, pid, tid, ts, category="ac2g"):
    point = {"ph": phase, "id": flow_id, "pid": pid, "tid": tid, "ts": ts, "cat": category, "name": category}
    return point | ({"bp": "e"} if phase == "f" else {})


def launched_kernels(origin, *kernels):
    """Events for kernels given as (stream, start, duration), in microseconds from the origin."""
    events = []
    for number, (stream, start, duration) in enumerate(kernels, 1):
        called, began = origin + 10 * (number - len(kernels) - 1), origin + Decimal(start)
        launch = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 90, "tid": 90, "ts": called, "dur": 4}
        kernel = {"cat": "kernel", "name": f"k{number}", "pid": 0, "tid": stream, "ts": began, "dur": Decimal(duration)}
        events += [
            {"ph": "X", **launch, "args": {"correlation": number}},
            flow_point("s", number, 90, 90, called),
            {"ph": "X", **kernel, "args": {"correlation": number, "device": 0, "stream": stream}},
            flow_point("f", number, 0, stream, began),
        ]
    return events


@pytest.mark.parametrize(
    ("capture", "flags", "guides"),
    [
        pytest.param(EAGER, (), 12, id="eager"),
        pytest.param(EAGER, ("--stripe",), 12, id="striped"),
        pytest.param(replace(EAGER, passes=("piecewise",) * 2), ("--num-layers", 6), 12, id="piecewise graphs"),
        pytest.param(replace(OVERLAPPING, epoch_times=True), (), 12, id="epoch timestamps"),
        pytest.param(replace(EAGER, training=True, recompute=True), (), 36, id="training"),
    ],
)
def test_labelled_view(capture, flags, guides, tmp_path):
    trace = generate(MODEL, capture)
    assert_labelled_view_is_shown(trace, trace.write(tmp_path / "run.json.gz"), *flags, guides=guides)


def test_guides_above_untouched_streams(tmp_path):
    trace = generate(MODEL, EAGER)
    source = trace.write(tmp_path / "run.json")
    shown = assert_shown(trace.events, labelled_view(source), Imported.load(source).errors, guides=12, lanes=None)
    assert {row["tid"] for row in shown.of(GPU_WORK)} == {work.tid for work in trace.work}


def test_kernels_hidden_by_overlap_on_their_own_stream_appear(tmp_path):
    trace = generate(MODEL, OVERLAPPING)
    source = trace.write(tmp_path / "run.json")
    before = Imported.load(source)
    assert before.errors[HIDDEN] == len(trace.work) - len(before.of(GPU_WORK)) > 0
    assert assert_labelled_view_is_shown(trace, source, guides=12).errors == {}


def test_scattered_streams_with_an_annotation_on_each(tmp_path):
    trace = generate(MODEL, SCATTERED)
    assert len({work.tid for work in trace.work}) > 10
    shown = assert_labelled_view_is_shown(trace, trace.write(tmp_path / "run.json"), "--num-layers", 6, guides=12)
    assert len(shown.of(BESIDE_WORK)) > 20


def test_nested_gpu_annotations(tmp_path):
    trace = generate(MODEL, replace(OVERLAPPING, numbered_annotations=True, step_style="sglang"))
    shown = assert_labelled_view_is_shown(trace, trace.write(tmp_path / "run.json"), guides=12)
    assert {"model.layers.5", "step[DECODE bs=8]"} <= {row["name"] for row in shown.of(BESIDE_WORK)}


def test_merged_ranks_with_text_pids(tmp_path):
    trace = merge(generate_ranks(MODEL, replace(OVERLAPPING, flows=False)))  # the ranks' flow ids would collide
    source = trace.write(tmp_path / "merged.json")
    output = labelled_view(source, "--max-gpu-lanes", 10)
    shown = assert_shown(trace.events, output, Imported.load(source).errors, guides=24)
    assert list(Counter(row["upid"] for row in shown.of(GUIDES)).values()) == [12, 12]


@pytest.mark.parametrize("ending", ["]", ",\n"], ids=["closed", "left open"])
def test_bare_array(ending, tmp_path):
    trace = generate(MODEL, OVERLAPPING)
    source = tmp_path / "run.json"
    source.write_text(trace.text().partition('"traceEvents": ')[2].removesuffix("\n]\n}\n") + ending, encoding="utf-8")
    assert_labelled_view_is_shown(trace, source, guides=12)


def test_repaired_source_loads_although_the_source_does_not(tmp_path):
    trace = generate(MODEL, OVERLAPPING)
    names = [b'{"mode": "fast"}(3): step', b"pkg\\models\\__init__.py(40): load", b"a\nb\x01", b"\xf0\x9c\xff(0): run"]
    frames = b"".join(
        b'{"ph": "X", "cat": "cpu_op", "name": "%s", "pid": 9, "tid": 9, "ts": %d, "dur": 1},\n' % (name, 5 * number)
        for number, name in enumerate(names, 1)
    )
    data = trace.text().encode().replace(b'"traceEvents": [\n', b'"traceEvents": [\n' + frames)
    data = data.replace(b'"stream": 7,', b'"bandwidth": inf, "Process Group Description": , "stream": 7,', 3)
    source = tmp_path / "run.json"
    source.write_bytes(b"\xef\xbb\xbf" + data)
    with pytest.raises(PerfettoError):
        Imported.load(source)

    shown = assert_shown(trace.events, labelled_view(source, "--max-gpu-lanes", 10), Counter(), guides=12)
    assert [row["ts"] for row in shown.of({"cpu_op"})] == [5000, 10000, 15000, 20000]


@pytest.mark.parametrize("origin", ORIGINS.values(), ids=ORIGINS)
def test_touching_kernels(origin, tmp_path):
    # Perfetto rounds start and duration separately, which turns some of these touches into overlaps.
    step = Decimal("1.377")
    assert_compact_view_is_shown(launched_kernels(origin, *((7, step * n, step) for n in range(40))), tmp_path)


def test_kernels_closer_than_a_double_can_tell_at_epoch_times(tmp_path):
    rng, start, kernels = random.Random(0), Decimal(0), []
    for _ in range(300):
        duration, gap = Decimal(rng.randrange(1000, 3000)).scaleb(-3), Decimal(rng.randrange(300)).scaleb(-3)
        kernels.append((7, start, duration))
        start += duration + gap
    assert_compact_view_is_shown(launched_kernels(ORIGINS["epoch"], *kernels), tmp_path)


@pytest.mark.parametrize("origin", ORIGINS.values(), ids=ORIGINS)
def test_zero_length_kernels(origin, tmp_path):
    # At a kernel's start, inside it, at its end, alone, two together, and listed before a kernel that starts then.
    instants = [(7, start, "0") for start in ("0", "5", "10", "15", "20", "20", "30")]
    kernels = [(7, "0", "10"), *instants, (7, "30", "5")]
    assert_compact_view_is_shown(launched_kernels(origin, *kernels), tmp_path)


def test_kernels_that_start_together_on_one_stream_keep_their_own_flows(tmp_path):
    events = launched_kernels(1000, (7, "0", "10"), (7, "0", "4"), (7, "0", "10"), (7, "2", "3"))
    assert_compact_view_is_shown(events, tmp_path)


@pytest.mark.parametrize("leaves_at", ["0", "6", "10"], ids=["start", "middle", "end"])
def test_flow_that_starts_on_a_gpu_row(leaves_at, tmp_path):
    events = launched_kernels(1000, (13, "0", "10"), (7, "3", "20"), (7, "25", "5"), (20, "40", "5"))
    events += [
        flow_point("s", 1, 0, 13, 1000 + Decimal(leaves_at), "critical_path"),
        flow_point("f", 1, 0, 20, 1040, "critical_path"),
    ]
    shown = assert_compact_view_is_shown(events, tmp_path, lanes=2)
    assert {"k1", "k4"} in [{getattr(end, "name", None) for end in ends} for ends in shown.flows()]


def test_flow_from_a_kernels_end_stays_with_it_when_another_stream_starts_just_then(tmp_path):
    events = launched_kernels(1000, (13, "0", "10"), (7, "10", "5"), (20, "2", "20"), (20, "40", "5"))
    events += [flow_point("s", 1, 0, 13, 1010, "critical_path"), flow_point("f", 1, 0, 20, 1040, "critical_path")]
    assert_compact_view_is_shown(events, tmp_path, lanes=3)


def test_sync_event_that_overlaps_a_kernel_takes_its_own_flow_and_no_other(tmp_path):
    events = launched_kernels(1000, (7, "0", "10"), (7, "8", "9"), (7, "20", "5"))
    events[6] |= {"cat": "cuda_sync", "name": "Stream Sync"}
    # Critical-path tools leave a kernel a microsecond before its end, when the sync that waits for it has begun.
    events += [flow_point("s", 1, 0, 7, 1009, "critical_path"), flow_point("f", 1, 0, 7, 1020, "critical_path")]
    assert [row["name"] for row in assert_compact_view_is_shown(events, tmp_path).of(BESIDE_WORK)] == ["Stream Sync"]


def test_parts_lie_flat_between_the_guides_and_the_lanes(tmp_path):
    capture = Capture(passes=("graph",) * 2, own_stream_overlap=0.6, epoch_times=True)
    source = generate(Model(depth=6), capture).write(tmp_path / "trace.json")
    shown = Imported.load(labelled_view(source, "--num-layers", 6, "--max-gpu-lanes", 10, "--parts"))
    parts = shown.of({"layer_part"})
    assert [row["depth"] for row in parts] == [0] * 24
    assert shown.of(GUIDES)[0]["tid"] < parts[0]["tid"] < min(row["tid"] for row in shown.of(GPU_WORK))
