"""The backward and recompute rows."""

import pytest

from support.labels import labelled
from synthetic import Capture, Damage, Model, Trace, damage, generate

MODEL = Model(depth=4, layout="dense_then_moe", side_stream=True)
UP, DOWN = [0, 1, 2, 3], [3, 2, 1, 0]
ALL = ("forward", "recompute", "backward")


def training(host_lead_us=50_000, **options):
    return generate(MODEL, Capture(training=True, step_style="profiler", host_lead_us=host_lead_us, **options))


@pytest.mark.parametrize("links", ["both", "flows", "sequence_numbers"])
def test_the_backward_row_counts_down(tmp_path, links):
    result = labelled(tmp_path, training(backward_links=links)).is_right(*ALL, share=0.98)
    assert result.rows == {(0, "Layer guide forward"): [UP, UP], (0, "Layer guide backward"): [DOWN, DOWN]}


@pytest.mark.parametrize("links", ["flows", "sequence_numbers"])
@pytest.mark.parametrize("annotated", [False, True], ids=["modules", "annotations"])
def test_recomputed_layers_have_their_own_row(tmp_path, links, annotated):
    trace = training(recompute=True, backward_links=links, module_scopes=not annotated, numbered_annotations=annotated)
    rows = labelled(tmp_path, trace).is_right(*ALL, share=0.98).rows
    assert rows[0, "Layer guide recompute"] == rows[0, "Layer guide backward"] == [DOWN, DOWN]


def test_a_layer_that_checkpoints_its_own_body_is_known_by_its_parts(tmp_path):
    trace = training(recompute=True)
    forward_row = next(event["tid"] for event in trace.events if event["name"].startswith("nn.Module: ModelFor"))
    events = [event for event in trace.events if "DecoderLayer" not in event["name"] or event["tid"] == forward_row]
    assert len(events) == len(trace.events) - 8
    result = labelled(tmp_path, Trace(events, trace.work, trace.passes)).is_right(*ALL, share=0.98)
    assert result.rows[0, "Layer guide recompute"] == [DOWN, DOWN]


def test_each_kernel_is_counted_in_one_direction(tmp_path):
    trace = training(recompute=True)
    report = labelled(tmp_path, trace).report
    for direction in ALL:
        counted = sum(row["kernels"] for row in report["layers"] if row["direction"] == direction)
        assert counted == sum(work.layer is not None and work.direction == direction for work in trace.work)


def test_without_links_there_is_no_backward_row(tmp_path):
    result = labelled(tmp_path, training(backward_links="none"), "--num-layers", 4).is_right()
    assert result.rows == {(0, "Layer guide"): [UP, UP]}


def test_without_links_a_recompute_goes_to_the_latest_forward_pass(tmp_path):
    trace = training(recompute=True, backward_links="none", host_lead_us=0)
    assert labelled(tmp_path, trace).is_right("forward", "recompute", share=0.98).rows[0, "Layer guide recompute"] == [
        DOWN,
        DOWN,
    ]
    # The second forward pass loses a layer's scope and is left out. Its recompute is not the first pass's.
    lost = sorted((e for e in trace.events if e["name"].endswith("DecoderLayer_3")), key=lambda e: e["ts"])[2]
    result = labelled(tmp_path, Trace([e for e in trace.events if e is not lost], trace.work, trace.passes))
    recomputed = [row for row in result.report["layers"] if row["direction"] == "recompute"]
    assert [row["layer_id"] for row in recomputed] == DOWN
    assert max(row["end_us"] for row in recomputed) < lost["ts"]


def test_a_backward_pass_whose_forward_is_outside_the_capture_gets_no_numbers(tmp_path):
    trace = training(host_lead_us=0)
    result = labelled(tmp_path, damage(trace, Damage(start=trace.index_of(0, layer=2)))).is_right(*ALL, share=0.98)
    assert result.rows == {(0, "Layer guide forward"): [UP], (0, "Layer guide backward"): [DOWN]}


def test_a_cut_backward_pass_is_left_out(tmp_path):
    trace = training()
    result = labelled(tmp_path, damage(trace, Damage(stop=trace.index_of(3, layer=1))))
    assert result.rows == {(0, "Layer guide forward"): [UP, UP], (0, "Layer guide backward"): [DOWN]}
    assert any("backward pass shows only" in entry["reason"] for entry in result.report["left_out"])


def test_the_first_layer_shifts_every_direction(tmp_path):
    trace = generate(Model(depth=3, first_layer=6), Capture(passes=("eager",), training=True, recompute=True))
    rows = labelled(tmp_path, trace, "--first-layer", 6).is_right(*ALL, share=0.98).rows
    assert sorted(rows.values()) == [[[6, 7, 8]], [[8, 7, 6]], [[8, 7, 6]]]
