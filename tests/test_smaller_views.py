"""--keep-passes and --drop-python."""

from collections import Counter
from functools import cache

import pytest

from layertrack.cli import job
from support.faults import frame
from support.product import LABEL, document_of, events_of, guides_of, label, labelled_view, report_of
from support.reading import DEPTH, error_from, saved, scoped_bytes
from synthetic import Capture, Model, generate, judge, span_ns

CAPTURES = {
    "eager": Capture(passes=("eager",) * 4, step_style="sglang"),
    "host-far-ahead": Capture(passes=("eager",) * 4, host_lead_us=500_000, epoch_times=True, cpu_ops=False),
    "graph": Capture(passes=("graph",) * 4, host_lead_us=2000),
}
WORK = ("kernel", "gpu_memcpy", "gpu_memset")


@cache
def trace_of(name):
    return generate(Model(depth=DEPTH, side_stream=True), CAPTURES[name], seed=3)


def of_kind(events, *categories):
    return [event for event in events if event.get("cat") in categories]


@pytest.mark.parametrize("name", CAPTURES)
@pytest.mark.parametrize(
    ("choice", "kept", "lanes"), [("0", {0}, []), ("1-2", {1, 2}, ["--max-gpu-lanes", 4]), ("3", {3}, [])]
)
def test_kept_passes_come_whole_with_their_launches(tmp_path, name, choice, kept, lanes):
    trace = trace_of(name)
    source, flags = trace.write(tmp_path / "source.json"), ["--num-layers", DEPTH, *lanes]
    whole = labelled_view(source, *flags, name="whole.json")
    view = labelled_view(source, *flags, "--keep-passes", choice, name="view.json.gz")
    events, everything = events_of(view), events_of(whole)

    assert guides_of(view) == [guide for guide in guides_of(whole) if guide["args"]["pass_index"] in kept]
    assert not judge(trace, events).faults
    unchanged = set(map(repr, everything))
    assert all(repr(event) in unchanged for event in events)
    assert [event for event in events if event["ph"] == "M"] == [event for event in everything if event["ph"] == "M"]
    assert document_of(view).keys() == document_of(whole).keys()

    work = of_kind(events, *WORK)
    starts_ns = {span_ns(event)[0] for event in work}
    assert {truth.start_ns for truth in trace.work if truth.pass_id in kept and truth.layer is not None} <= starts_ns
    assert {truth.pass_id for truth in trace.work if truth.start_ns in starts_ns} == kept

    wanted = Counter(event["args"]["correlation"] for event in work)
    launches = {event["args"]["correlation"] for event in of_kind(events, "cuda_runtime", "cuda_driver")}
    flows = of_kind(events, "ac2g")
    assert wanted.keys() <= launches
    assert wanted.keys() <= {flow["id"] for flow in flows if flow["ph"] == "s"}
    assert Counter(flow["id"] for flow in flows if flow["ph"] == "f" and flow["pid"] == work[0]["pid"]) == wanted
    assert len(launches) <= len(of_kind(everything, "cuda_runtime", "cuda_driver")) * len(kept) / 4
    if name != "graph":
        assert sum("DecoderLayer" in event["name"] for event in of_kind(events, "python_function")) == DEPTH * len(kept)

    report = report_of(view)
    assert (report["restorable"], report["kept_passes"]) == (False, [min(kept), max(kept)])
    assert {row["pass_index"] for row in report["layers"]} == kept


def test_a_pass_of_a_cpu_only_trace(tmp_path):
    source = generate(Model(depth=DEPTH), Capture(passes=("eager",) * 3, activities="cpu")).write(tmp_path / "cpu.json")
    events = events_of(labelled_view(source, "--keep-passes", 1))
    scopes = [event for event in of_kind(events, "python_function") if "DecoderLayer" in event["name"]]
    guides = of_kind(events, "layer_guide")
    assert [guide["args"]["pass_index"] for guide in guides] == [1] * DEPTH
    assert sorted(map(span_ns, scopes)) == sorted(map(span_ns, guides))


def test_a_training_step_keeps_its_backward_pass(tmp_path):
    source = generate(Model(depth=DEPTH), Capture(passes=("eager",) * 3, training=True)).write(tmp_path / "train.json")
    events = events_of(labelled_view(source, "--keep-passes", 1))
    assert Counter(g["args"]["direction"] for g in of_kind(events, "layer_guide")) == {
        "forward": DEPTH,
        "backward": DEPTH,
    }
    launches = {event["args"]["correlation"] for event in of_kind(events, "cuda_runtime", "cuda_driver")}
    assert {event["args"]["correlation"] for event in of_kind(events, *WORK)} <= launches


@pytest.mark.parametrize(
    ("choice", "said"), [("1", "0 to 0"), ("0-5", "0 to 0"), ("2-1", "range"), ("a", "range"), ("1,2", "range")]
)
def test_passes_that_are_not_there(tmp_path, choice, said):
    assert said in error_from(LABEL, saved(tmp_path, scoped_bytes()), "--keep-passes", choice)


@pytest.mark.parametrize(
    "edge",
    [b"", frame(name=b'"a "b""'), b"null," + frame(), frame() + b",7", b"{}"],
    ids=["plain", "mended", "after-null", "before-number", "empty"],
)
def test_drop_python_drops_only_frames_after_they_have_served(tmp_path, edge):
    data = scoped_bytes()
    if edge:  # as the first events and as the last
        data = data.replace(b'"traceEvents": [', b'"traceEvents": [%b,' % edge).replace(b"\n]\n}", b",%b]}" % edge)
    source = saved(tmp_path, data)
    whole = labelled_view(source, "--max-gpu-lanes", 4, name="whole.json")
    view = labelled_view(source, "--max-gpu-lanes", 4, "--drop-python")
    events, everything = ([event for event in events_of(path) if isinstance(event, dict)] for path in (view, whole))
    assert of_kind(everything, "python_function")
    assert events == [event for event in everything if event.get("cat") != "python_function"]
    assert len(guides_of(view)) == DEPTH
    assert (report_of(view)["restorable"], report_of(view)["dropped_python"]) == (False, True)


def test_both_are_suggested_only_for_a_view_too_large_for_a_browser(tmp_path, monkeypatch):
    assert "--keep-passes" not in label(saved(tmp_path, scoped_bytes())).succeeded().stdout
    monkeypatch.setattr(job, "LARGE_FOR_A_BROWSER_BYTES", len(scoped_bytes()))
    said = label(saved(tmp_path, scoped_bytes())).succeeded().stdout
    assert "--keep-passes" in said
    assert "--drop-python" in said
