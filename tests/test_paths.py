"""Paths and folders as people give them."""

import gzip
import shutil

import pytest

from support.product import COMPACT, LABEL, compact_view, label, labelled_view, run
from support.reading import saved, scoped_bytes


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "rank0.json").write_bytes(scoped_bytes())
    return path


@pytest.mark.parametrize(("script", "word"), [(LABEL, "layers"), (COMPACT, "compact")])
def test_a_final_slash_makes_a_folder(source, script, word):
    run(script, source, "--output", "new/views/").succeeded()
    assert (source.parent / "new" / "views" / f"rank0.{word}.trace.json").is_file()


@pytest.mark.parametrize(("flags", "code"), [(["--check"], 0), (["--num-layers", 99], 3)])
def test_but_not_for_nothing(source, flags, code):
    assert label(source, "--output", "new/views/", *flags).code == code
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--output", "rank0.json/"], "rank0.json is a file"),
        (["--csv", "."], "is a folder; add a name"),
        (["--html", "pages/"], "is a folder; add a name"),
        (["--csv", "~no-such-user/x"], "no user's home folder"),
        (["--config", "~no-such-user/x"], "no user's home folder"),
    ],
    ids=str,
)
@pytest.mark.parametrize("whole_folder", [False, True])
def test_paths_that_cannot_be_meant(source, flags, said, whole_folder):
    done = label(source.parent if whole_folder else source, *flags)
    assert (done.code, said in done.stderr) == (2, True)
    assert list(source.parent.iterdir()) == [source]


def test_a_name_may_start_with_a_tilde(source):
    label(source.rename("~old.json"), "--check").succeeded()


def test_subfolders_that_hold_traces_are_named(source, tmp_path):
    for name in ("runs/iteration_10/rank0.json.gz", "runs/bench/2/TP-0.json.gz"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(gzip.compress(b'{"notes": "%b", ' % (b"x" * 9000) + source.read_bytes()[1:]))
    for name in ("model", "views"):
        (tmp_path / "runs" / name).mkdir()
    (tmp_path / "runs" / "model" / "config.json").write_text('{"num_hidden_layers": 4}')
    label(source, "--output", "runs/views").succeeded()
    done = label("runs", "--json")
    named = [path.replace("\\", "/") for path in done.summary["subfolders"]]
    assert (done.code, named) == (2, ["runs/bench/2", "runs/iteration_10"])
    assert "iteration_10" in done.stderr
    assert "iteration_10" in label(tmp_path, "--check").succeeded().stdout


def test_own_outputs_are_told_by_their_content(source, tmp_path):
    labelled_view(source, name="a.json.gz")
    shutil.move(f"{compact_view(source, name='b.json')}.compact.json", tmp_path / "c.json")
    source.rename("mine.layers.json")
    done = label(tmp_path, "--check", "--json").succeeded()
    assert [trace["source_file"] for trace in done.summary["traces"]] == ["mine.layers.json"]


def test_a_trace_and_its_unpacked_copy_get_a_table_each(source, tmp_path):
    (tmp_path / "rank0.json.gz").write_bytes(gzip.compress(source.read_bytes()))
    label(tmp_path, "--output", "views/", "--csv", "views/t.csv").succeeded()
    assert len(list(tmp_path.glob("views/t.*.csv"))) == 2


@pytest.mark.parametrize(
    "content",
    [
        b'{"rocprofiler-sdk-tool":[{"metadata":{"pid":1},"buffer_records":{}}]}',
        b'{ "traceEvents":[{}\n,{"args":{"name":"GPU0"},"ph":"M","pid":6,"name":"process_name"}]}',
    ],
    ids=["v3", "v1"],
)
def test_rocprof_is_named(tmp_path, content):
    done = label(saved(tmp_path, content))
    assert (done.code, "rocprof's JSON" in done.stderr) == (2, True)
