"""A folder of ranks."""

import json
import re
import zipfile
from pathlib import Path

import pytest

from layertrack.cli.folder_files import counterpart
from layertrack.errors import LayerTrackError
from layertrack.report.folder import TraceResult, traces_topic
from support.product import LABEL, events_of, label, spawn
from support.worlds import DEPTH, merged, slow, world, write, write_ranks
from synthetic import Capture, Model, generate, generate_ranks, judge

MODEL = Model(depth=4, communication=True, slow_layer=2)
RANKS = generate_ranks(MODEL, Capture(noise=0.01), ranks=3, slow_rank=1)
UNSCOPED = generate(MODEL, Capture(passes=("graph",) * 2, module_scopes=False))
LATE = world(2, late=slow(1), steps=3)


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
    assert re.search(r"TP-1 is late.*\n.* its kernels take .* in L2\.", done.stdout)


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


def test_a_refused_rank_still_has_its_steps(tmp_path):
    trace = label(folder_of(tmp_path, UNSCOPED), "--json").summary["traces"][0]
    assert (trace["status"], sum(group["count"] for group in trace["steps"]) > 0) == ("refused", True)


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


def test_the_files_named_are_about_the_whole_capture(tmp_path):
    folder, page, table = write_ranks(folder_of(tmp_path), LATE), tmp_path / "all.html", tmp_path / "all.md"
    found = label(folder, "--html", page, "--markdown", table, "--json").succeeded().summary
    assert (found["html"], found["markdown"], found["ranks_verdict"]) == (str(page), str(table), "late")
    for path in (page, table):
        text = path.read_text(encoding="utf-8")
        assert found["answer"][0].startswith("rank1 is late")
        assert "rank1 is late" in text
        assert f"Columns are L0-L{DEPTH - 1}" in text
        assert all(f"all.rank{n}{path.suffix}" in text for n in range(2))
        waiting, late = ((tmp_path / f"all.rank{n}{path.suffix}").read_text(encoding="utf-8") for n in range(2))
        assert re.search("This rank waits .* for rank1", waiting)
        assert ("rank1 is late" in late, "This rank waits" in late) == (True, False)
    report = json.loads(Path(found["traces"][0]["report"]).read_bytes())
    assert (report["stragglers"], report["capture"]["waits_for"]) == (found["stragglers"], ["rank1.json"])
    late = report["capture"]["late"]
    assert (late["output_file"], late["pass_index"]) == (
        "rank1.layers.trace.json",
        found["stragglers"][0]["pass_index"],
    )


def test_a_report_clears_nobody_where_a_rank_is_missing(tmp_path):
    (write_ranks(folder := folder_of(tmp_path), world(3, late=slow(2), steps=3)) / "rank2.json").unlink()
    report = json.loads(Path(label(folder, "--json").succeeded().summary["traces"][0]["report"]).read_bytes())
    assert (report["stragglers"], report["ranks_verdict"], report["capture"]["verdict"]) == ([], "unknown", "unknown")
    assert "missing ranks" in [caveat["label"] for caveat in report["caveats"]]


@pytest.mark.parametrize("flags", [[], ["--check"]])
def test_a_taken_name_for_the_whole_capture_stops_the_run_before_it_writes(tmp_path, flags):
    folder = write_ranks(folder_of(tmp_path), LATE)
    (tmp_path / "all.md").write_text("mine")
    done = label(folder, "--markdown", tmp_path / "all.md", *flags)
    assert (done.code, "--markdown" in done.stderr) == (2, True)
    assert {path.name for path in tmp_path.rglob("*.*")} == {"all.md", "rank0.json", "rank1.json"}


def test_packed_ranks_are_named_and_nobody_is_cleared(tmp_path):
    write(folder := folder_of(tmp_path), {f"run-TP-{n}.json": own for n, own in enumerate(world(3, steps=3))})
    for rank in (1, 2):
        with zipfile.ZipFile(folder / f"run-TP-{rank}.json.zip", "w") as archive:
            archive.write(folder / f"run-TP-{rank}.json", "trace.json")
    (folder / "run-TP-2.json").unlink()
    found = label(folder, "--check", "--json").succeeded().summary
    assert (found["packed"], found["ranks_verdict"]) == (["run-TP-2.json.zip"], "unknown")
    for path in folder.glob("*.json"):
        path.unlink()
    done = label(folder, "--check")
    assert (done.code, "run-TP-1.json.zip and run-TP-2.json.zip" in done.stderr) == (2, True)


def test_every_ranks_caveats_reach_the_folders_answer(tmp_path):
    folder = write_ranks(folder_of(tmp_path), LATE)
    (folder / "rank1.json").write_text((folder / "rank1.json").read_text()[:-100])
    flags = "--salvage", "--tables-only", "--markdown", tmp_path / "all.md"
    caveats = label(folder, *flags, "--json").succeeded().summary["caveats"]
    assert ["rank1.json" in caveat["text"] for caveat in caveats if caveat["label"] == "partial result"] == [True]
    assert "Partial result" in (tmp_path / "all.md").read_text(encoding="utf-8")


def test_a_line_gives_a_stack_its_own_time():
    def stack(name, last_layer):
        row = {"pid": 0, "stack": name, "direction": "forward"}
        return row | {"first_layer": 0, "last_layer": last_layer, "passes": 1, "methods": ["scopes"]}

    group = stack("Image", 37) | {
        "phase": "unknown",
        "step": None,
        "kinds": [{"kind_name": "dense", "median_wall_us": 6000}],
    }
    summary = {"stacks": [stack("Text", 11), stack("Image", 37)], "layer_groups": [group], "gpus": [], "caveats": []}
    line = traces_topic([TraceResult("a.json", "checked", summary=summary)], "Labelled", {}, set()).brief[1].text
    assert line == "a.json: L0-L37 of Image, 1 pass by scopes; a layer takes 6.00 ms; 1 more stack"


def test_a_folder_that_also_holds_the_merged_file(tmp_path):
    write(tmp_path, {"17-TP-0.json": LATE[0], "17-TP-1.json": LATE[1], "merged-17.json": merged(LATE)})
    found = label(tmp_path, "--json").succeeded().summary
    assert {entry["rank"] for entry in found["stragglers"]} == {"17-TP-1.json"}
    copy = {"rank": "merged-17.json GPU [TP01] 1", "reason": "it is a copy of 17-TP-1.json"}
    assert copy in found["ranks_not_compared"]


def test_a_folders_breakdown_is_the_stragglers(tmp_path):
    flags = "--tables-only", "--breakdown"
    said = label(write_ranks(tmp_path, LATE), *flags, "--csv", tmp_path / "t.csv").succeeded().stdout
    assert "In full for rank1.json" in said
    assert {path.name for path in tmp_path.iterdir()} == {"rank0.json", "rank1.json", "t.rank0.csv", "t.rank1.csv"}
    traces = label(tmp_path, *flags, "--json").succeeded().summary["traces"]
    assert [(trace["status"], trace["breakdown"][0]["phase"]) for trace in traces] == [("measured", "decode")] * 2


def test_a_ranks_counterpart_in_another_runs_folder(tmp_path):
    write(tmp_path, {name: [] for name in ("1-TP-0-DECODE.json", "1-TP-0-EXTEND.json", "1-TP-1-DECODE.json")})
    assert counterpart(Path("2-TP-0-EXTEND.trace.json.gz"), tmp_path).name == "1-TP-0-EXTEND.json"
    with pytest.raises(LayerTrackError, match="no trace of this name or rank"):
        counterpart(Path("2-TP-2-DECODE.json"), tmp_path)


def test_two_runs_folders_are_compared_rank_by_rank(tmp_path):
    for run, ranks in (("1", world(2, seed=2)), ("2", world(2, late=slow(1)))):
        (tmp_path / run).mkdir()
        write(tmp_path / run, {f"{run}-TP-{n}.json": own for n, own in enumerate(ranks)})
    flags = "--compare", tmp_path / "1", "--markdown", tmp_path / "d.md", "--svg", tmp_path / "d.svg"
    done = label(tmp_path / "2", *flags, "--fail-above", 5, "--tables-only", "--json")
    assert (done.code, done.summary["verdict"]) == (4, "slower")
    assert [trace["compared"]["base_file"] for trace in done.summary["traces"]] == ["1-TP-0.json", "1-TP-1.json"]
    assert len(list(tmp_path.glob("d.2-TP-[01].*"))) == 4
    assert "TP-1 is late" in (tmp_path / "d.md").read_text(encoding="utf-8")
