"""A folder of ranks."""

import json

import pytest

from support.product import LABEL, events_of, label, spawn
from synthetic import Capture, Model, generate, generate_ranks, judge

MODEL = Model(depth=4, communication=True, slow_layer=2)
RANKS = generate_ranks(MODEL, Capture(noise=0.01), ranks=3, slow_rank=1)
UNSCOPED = generate(MODEL, Capture(passes=("graph",) * 2, module_scopes=False))


def folder_of(tmp_path, *traces):
    (folder := tmp_path / "ranks").mkdir()
    for rank, trace in enumerate(traces):
        trace.write(folder / f"TP-{rank}.trace.json.gz")
    return folder


def statuses(done):
    return {trace["source_file"]: trace["status"] for trace in done.summary["traces"]}


def test_labels_every_rank_and_finds_the_slow_one(tmp_path):
    folder, views = folder_of(tmp_path, *RANKS), tmp_path / "views"
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 4}))
    (folder / "notes.txt").write_text("not a trace")
    done = spawn(LABEL, folder, "--output", views, "--csv", tmp_path / "layers.csv").succeeded()
    for rank, trace in enumerate(RANKS):
        verdict = judge(trace, events_of(views / f"TP-{rank}.layers.trace.json.gz"))
        assert (verdict.faults, verdict.unlabelled, verdict.share) == ([], [], 1)
        assert (tmp_path / f"layers.TP-{rank}.csv").exists()
    assert "Labelled 3 of 3 worker traces" in done.stdout
    assert "config.json: passed over" in done.stdout
    # The other ranks wait in the all-reduce, so their layer takes just as long.
    assert "L2 of DecoderLayer (forward): TP-1.trace.json.gz takes" in done.stdout


@pytest.mark.parametrize(("damaged", "code"), [(False, 3), (True, 2)])
def test_one_failure_does_not_stop_the_rest(tmp_path, damaged, code):
    folder = folder_of(tmp_path, UNSCOPED, RANKS[1])
    expected = {"TP-0.trace.json.gz": "refused", "TP-1.trace.json.gz": "labelled"}
    if damaged:
        (folder / "TP-10.trace.json").write_text(RANKS[0].text()[:5000])
        expected["TP-10.trace.json"] = "error"
    done = label(folder, "--output", tmp_path / "views", "--json")
    assert (done.code, statuses(done)) == (code, expected)
    assert "TP-0.trace.json.gz: the trace has no usable layer scopes" in done.stderr
    assert {path.name.split(".")[0] for path in (tmp_path / "views").iterdir()} == {"TP-1"}


def test_ranks_that_fail_for_one_cause_share_one_message(tmp_path):
    done = label(folder_of(tmp_path, *[UNSCOPED] * 3), "--check")
    assert done.stderr.count("depth is not known") == 1
    assert "TP-0.trace.json.gz and 2 more traces: " in done.stderr


def test_a_second_run_overwrites_nothing_and_takes_no_output_for_a_rank(tmp_path):
    folder = folder_of(tmp_path, RANKS[0])
    label(folder).succeeded()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = label(folder, "--json")
    assert (done.code, statuses(done)) == (2, {"TP-0.trace.json.gz": "error"})
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(("trace", "flags", "code"), [(RANKS[0], ["--check"], 0), (UNSCOPED, [], 3)])
def test_no_folder_is_left_when_nothing_is_written(tmp_path, trace, flags, code):
    folder = folder_of(tmp_path, trace)
    assert label(folder, "--output", tmp_path / "new" / "views", *flags).code == code
    assert list(tmp_path.iterdir()) == [folder]


def test_the_first_layer_numbers_one_later_stage(tmp_path):
    folder = folder_of(tmp_path)
    for stage in (0, 1):
        generate(Model(depth=4, first_layer=4 * stage)).write(folder / f"TP-0-PP-{stage}.json")
    done = label(folder, "--check", "--first-layer", 4).succeeded()
    assert "PP-0.json: L0-L3" in done.stdout
    assert "PP-1.json: L4-L7" in done.stdout
    generate(Model(depth=4, first_layer=8)).write(folder / "TP-0-PP-2.json")
    done = label(folder, "--check", "--first-layer", 4)
    assert done.code == 3
    assert "cannot number pipeline stages 1, 2" in done.stderr


def test_a_folder_without_traces_is_an_error(tmp_path):
    done = label(folder_of(tmp_path))
    assert done.code == 2
    assert "holds no worker trace" in done.stderr
