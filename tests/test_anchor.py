"""The anchor flags, and the cross-check of what they claim."""

import re

import pytest

from support.labels import labelled
from support.nested import Kernel, record
from support.product import label
from synthetic import Capture, Damage, Model, damage, generate, generate_ranks, merge, span_ns

DEPTH = 6
MODEL = Model(depth=DEPTH)
SCOPED, REPLAYS = Capture(passes=("eager",) * 3), Capture(passes=("graph",) * 3, module_scopes=False)
KERNELS_ONLY = Capture(passes=("graph",) * 3, activities="gpu")
ANY_CAPTURE = pytest.mark.parametrize("capture", [SCOPED, REPLAYS, KERNELS_ONLY], ids=["scopes", "graph", "gpu"])


def claim(regex="rotary", offset=0, depth=DEPTH):
    flags = {"anchor-regex": regex, "anchor-offset": offset, "num-layers": depth, "phase": "decode", "evidence": "why"}
    return [word for name, value in flags.items() for word in (f"--{name}", value)]


def matches_of(trace, regex):
    return [work for work in trace.work if re.search(regex, work.name)]


def test_one_pass_by_default_and_the_last_guide_is_its_anchor(tmp_path):
    trace = generate(MODEL, SCOPED)
    anchors = matches_of(trace, "rotary")[DEPTH : 2 * DEPTH]
    ends_ns = [*(anchor.start_ns for anchor in anchors[1:]), anchors[-1].end_ns]
    expected = [(0, number, anchors[number].start_ns, ends_ns[number]) for number in range(DEPTH)]
    assert labelled(tmp_path, trace, *claim(offset=DEPTH)).spans == expected


def test_stride_extras_and_passes_follow_the_formula(tmp_path):
    trace, per_pass = generate(MODEL, SCOPED), 2 * DEPTH + 1  # two norms a layer, and the final one
    flags = ["--anchor-stride", 2, "--extra-anchors-per-pass", 1, "--passes", 2]
    guides = labelled(tmp_path, trace, *claim("rms_norm", per_pass), *flags).guides
    matches = matches_of(trace, "rms_norm")
    assert [(guide["args"]["pass_index"], guide["name"], span_ns(guide)[0]) for guide in guides] == [
        (p, f"L{layer}", matches[per_pass + p * per_pass + 2 * layer].start_ns)
        for p in (0, 1)
        for layer in range(DEPTH)
    ]
    assert span_ns(guides[DEPTH - 1])[1] == matches[per_pass + 2 * (DEPTH - 1)].end_ns


def test_the_end_regex_ends_each_passs_last_guide(tmp_path):
    trace = generate(MODEL, REPLAYS)
    guides = labelled(tmp_path, trace, *claim(), "--passes", 2, "--end-anchor-regex", "act_and_mul").guides
    ends = matches_of(trace, "act_and_mul")
    assert [span_ns(guides[at])[1] for at in (5, 11)] == [ends[5].end_ns, ends[11].end_ns]
    assert span_ns(guides[0])[1] == span_ns(guides[1])[0]


@pytest.mark.parametrize(("regex", "count"), [("rms_norm", 2), ("absent", 0)])
def test_the_end_regex_must_match_once_in_each_layer(tmp_path, regex, count):
    result = labelled(tmp_path, generate(MODEL, SCOPED), *claim(), "--end-anchor-regex", regex)
    assert f"matches {count} kernels in layer 0" in result.refusal


def test_the_last_layer_ends_before_the_extra_matches(tmp_path):
    recording = record(*[*["mark", "down"] * 2, "head", "mark", "down", "head"] * 2)
    flags = "--passes", 2, "--extra-anchors-per-pass", 1, "--end-anchor-regex", "down"
    guides = labelled(tmp_path, recording, *claim("mark", depth=2), *flags).guides
    ends_ns = [span_ns(event)[1] for event in recording.events if event["name"] == "down"]
    assert [span_ns(guide)[1] for guide in guides[1::2]] == ends_ns[1::3]


def test_matches_are_kernels_on_all_streams_by_start_time(tmp_path):
    marks = [Kernel("mark", stream=stream) for stream in (9, 7, 8)]
    recording = record(Kernel("mark copy", category="gpu_memcpy"), *marks)
    starts = [event["ts"] for event in recording.events if event["cat"] == "kernel"]
    recording.events.reverse()
    assert [guide["ts"] for guide in labelled(tmp_path, recording, *claim("mark", depth=3)).guides] == starts


def test_a_guide_never_stretches_into_the_next_pass(tmp_path):
    recording = record("mark", Kernel("mark", us=500), Kernel("mark", stream=8, gap_us=-400), "mark")
    guides = labelled(tmp_path, recording, *claim("mark", depth=2), "--passes", 2).guides
    assert span_ns(guides[1])[1] == span_ns(guides[2])[0]


def test_the_report_holds_the_flags(tmp_path):
    result = labelled(tmp_path, generate(MODEL, SCOPED), *claim(offset=6), "--passes", 2)
    expected = {"anchor_regex": "rotary", "anchor_offset": 6, "anchor_stride": 1, "extra_anchors_per_pass": 0}
    expected |= {"end_anchor_regex": None, "num_layers": 6, "passes": 2, "phase": "decode", "evidence": "why", "pid": 0}
    assert {key: result.report[key] for key in expected} == expected
    assert {(guide["args"]["method"], guide["args"]["phase"]) for guide in result.guides} == {("anchor", "decode")}
    assert "not layer latencies" in result.done.stdout


@pytest.mark.parametrize("flag", ["--anchor-offset", "--num-layers", "--phase", "--evidence", "--anchor-regex"])
def test_required_flags(tmp_path, flag):
    flags = claim()
    del flags[flags.index(flag) : flags.index(flag) + 2]
    done = labelled(tmp_path, record("rotary"), *flags).done
    assert done.code == 2
    assert flag in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"), [(claim("absent"), "no kernel matches"), ([*claim(offset=6), "--passes", 3], "need 24")]
)
def test_too_few_matches(tmp_path, flags, cause):
    assert cause in labelled(tmp_path, generate(MODEL, SCOPED), *flags).refusal


def test_the_anchor_must_match_on_one_gpu(tmp_path):
    trace = merge(generate_ranks(MODEL, SCOPED))
    assert "several GPUs" in labelled(tmp_path, trace, *claim()).refusal
    for flags in (["--pid", "[TP01] 1"], ["--device", 1]):
        assert labelled(tmp_path, trace, *claim(), *flags).rows == {("[TP01] 1", "Layer guide"): [list(range(DEPTH))]}


@ANY_CAPTURE
def test_only_the_right_offset_is_accepted_and_the_refusal_names_it(tmp_path, capture):
    trace = generate(MODEL, capture)
    trace = damage(trace, Damage(start=trace.index_of(0, layer=2)))
    for offset in (0, 1, 3, 5, 9):
        assert "--anchor-offset 4;" in labelled(tmp_path, trace, *claim(offset=offset)).refusal
    result = labelled(tmp_path, trace, *claim(offset=4), "--passes", 2).is_right(share=0.5)
    assert result.report["stacks"][0]["verification"] == "verified"


@ANY_CAPTURE
@pytest.mark.parametrize("depth", [3, 5, 7, 12])
def test_a_wrong_depth_is_a_contradiction(tmp_path, capture, depth):
    assert "contradicts" in labelled(tmp_path, generate(MODEL, capture), *claim(depth=depth)).refusal


@ANY_CAPTURE
def test_a_kernel_that_runs_twice_a_layer_needs_its_stride(tmp_path, capture):
    assert "contradicts" in labelled(tmp_path, generate(MODEL, capture), *claim("rms_norm")).refusal


@ANY_CAPTURE
def test_an_anchor_in_the_layer_before_is_a_contradiction(tmp_path, capture):
    """The second norm of each layer, taken one layer late, ends on the final norm."""
    result = labelled(tmp_path, generate(MODEL, capture), *claim("rms_norm", offset=2), "--anchor-stride", 2)
    assert "--anchor-offset 0;" in result.refusal


def test_a_drafts_matches_call_for_extras(tmp_path):
    trace = generate(MODEL, Capture(passes=("graph",) * 3, draft_steps=2, step_style="sglang"))
    refusal = labelled(tmp_path, trace, *claim()).refusal
    assert "--anchor-offset 2;" in refusal
    assert "--extra-anchors-per-pass 2" in refusal
    assert "in pass 1" in labelled(tmp_path, trace, *claim(offset=2), "--passes", 2).refusal
    result = labelled(tmp_path, trace, *claim(offset=2), "--passes", 2, "--extra-anchors-per-pass", 2)
    assert result.rows == {(0, "Layer guide"): [list(range(DEPTH))] * 2}


def test_anchors_in_a_backward_pass_are_a_contradiction(tmp_path):
    trace = generate(MODEL, Capture(training=True))
    assert "backward pass" in labelled(tmp_path, trace, *claim("rotary.*backward")).refusal


def test_a_trusted_anchor_is_marked_unverified_everywhere(tmp_path):
    result = labelled(tmp_path, generate(MODEL, SCOPED), *claim(offset=2), "--trust-anchor")
    assert result.rows.keys() == {(0, "Layer guide (unverified)")}
    assert result.report["stacks"][0]["verification"] == "unverified"
    assert "unverified" in result.done.stdout


def test_trust_does_not_demote_a_confirmed_anchor(tmp_path):
    result = labelled(tmp_path, generate(MODEL, SCOPED), *claim(), "--trust-anchor")
    assert result.report["stacks"][0]["verification"] == "verified"


def test_what_the_trace_cannot_check_is_asserted(tmp_path):
    result = labelled(tmp_path, record(*["rotary"] * DEPTH), *claim())
    assert result.report["stacks"][0]["verification"] == "asserted"
    assert "asserted by the user" in result.done.stdout


def test_another_count_by_cadence_is_a_note_and_no_refusal(tmp_path):
    """Each layer has two like blocks, which cadence counts as layers."""
    block = ["norm", "qkv", "attention", "out", "norm", "up", "act", "down"]
    recording = record("prepare", "embed", *(block * 2) * DEPTH, "norm", "head", "sample")
    result = labelled(tmp_path, recording, *claim("attention"), "--anchor-stride", 2)
    assert result.report["stacks"][0]["verification"] == "asserted"
    assert "suggests 12 layers there, not 6" in result.done.stdout


def test_a_head_inside_the_claimed_pass_is_proof_where_cadence_sees_nothing(tmp_path):
    recording = record(*["mark", "down"] * 4, "head", "argmax", "embed", *["mark", "down"] * 2)
    assert "another begins after the claimed L3" in labelled(tmp_path, recording, *claim("mark")).refusal


def test_suggested_anchors_open_the_layer(tmp_path):
    done = label(generate(MODEL, REPLAYS).write(tmp_path / "trace.json"), "--check", "--json")
    assert done.summary["contents"]["anchors"][0]["anchor_regex"] == "nvjet_tst_64x32_64x8_TNT"


def test_a_later_stage_needs_its_first_layer(tmp_path):
    trace = generate(Model(depth=DEPTH, first_layer=12), REPLAYS)
    assert "--first-layer" in labelled(tmp_path, trace, *claim(), name="PP-1.json").refusal
    result = labelled(tmp_path, trace, *claim(), "--first-layer", 12, name="PP-1.json")
    assert result.rows == {(0, "Layer guide"): [list(range(12, 18))]}


@ANY_CAPTURE
@pytest.mark.parametrize("layout", ["uniform", "hybrid", "dense_then_moe"])
def test_anchors_that_check_suggests_are_accepted(tmp_path, capture, layout):
    trace = generate(Model(depth=8, layout=layout), capture)
    trace = damage(trace, Damage(start=trace.index_of(0, layer=3)))
    suggested = label(trace.write(tmp_path / "trace.json"), "--check", "--json").summary["contents"]["anchors"]
    assert suggested
    for anchor in suggested:
        flags = claim(anchor["anchor_regex"], anchor["anchor_offset"], depth=8)
        result = labelled(tmp_path, trace, *flags, "--passes", 2).is_right(share=0.0)
        assert result.report["stacks"][0]["verification"] == "verified"
