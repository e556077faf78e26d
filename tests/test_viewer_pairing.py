"""The viewer shows a report only beside the trace that it describes."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from layertrack.viewer.current import build_page
from support.product import compact_view, labelled_view
from synthetic import Capture, Model, generate

FIXTURES = Path(__file__).with_name("fixtures")
UI = "http://perfetto.invalid/"
OTHER_TRACE = "does not describe this trace"


def source(folder, seed, name="run.json.gz", **capture):
    (folder / str(seed)).mkdir(exist_ok=True)
    return generate(Model(depth=4), Capture(**capture), seed=seed).write(folder / str(seed) / name)


def drop_the_hash(view):
    """Leaves the report with what the first release wrote about its trace."""
    (path,) = view.parent.glob(f"{view.name}.*.json")
    report = json.loads(path.read_bytes())
    del report["output_sha256"]
    path.write_text(json.dumps(report))


def notices(view):
    return " ".join(build_page(view, UI).notices)


def test_a_left_over_report_yields_to_the_traces_own(tmp_path):
    view = labelled_view(source(tmp_path, 1))
    view.unlink()
    assert compact_view(shutil.copy(source(tmp_path, 2), view.parent / "other.json.gz")) == view
    page = build_page(view, UI)
    assert b"other.json.gz" in page.html
    assert b"run.json.gz" not in page.html


@pytest.mark.parametrize("has_hash", [True, False])
@pytest.mark.parametrize(
    ("write", "name", "capture", "flags"),
    [
        (labelled_view, "run.json.gz", {"epoch_times": True}, ["--stripe"]),
        (labelled_view, "run.json", {"training": True}, ["--max-gpu-lanes", 3]),
        (labelled_view, "run.json.gz", {}, ["--keep-passes", 1, "--drop-python"]),
        (labelled_view, "run.json.gz", {"activities": "cpu"}, []),
        (compact_view, "run.json", {}, []),
        (compact_view, "run.json.gz", {}, []),
    ],
)
def test_a_report_fits_its_own_trace_and_not_another_run_of_the_model(tmp_path, write, name, capture, flags, has_hash):
    view, other = (write(source(tmp_path, seed, name, **capture), *flags) for seed in (1, 2))
    if not has_hash:
        drop_the_hash(view)
    assert notices(view) == ""
    shutil.copy(other, view)
    assert OTHER_TRACE in notices(view)


def test_without_a_hash_a_report_says_when_only_its_counts_could_be_checked(tmp_path):
    gzipped = source(tmp_path, 1)
    drop_the_hash(view := compact_view(gzipped))
    gzipped.unlink()
    assert "no more could be checked" in notices(view)
    shutil.copy(compact_view(source(tmp_path, 2, passes=("eager",))), view)
    assert OTHER_TRACE in notices(view)


def test_the_first_releases_files_open_together_and_not_apart(tmp_path):
    view = shutil.copy(FIXTURES / "schema-1.view.json.gz", tmp_path / "view.json.gz")
    report = gzip.decompress((FIXTURES / "schema-1.report.json.gz").read_bytes())
    (tmp_path / "view.json.gz.layers.json").write_bytes(report)
    page = build_page(view, UI)
    assert page.notices == ()
    assert b'data-layer="3"' in page.html

    for other in (labelled_view(source(tmp_path, 2)).read_bytes(), view.read_bytes()[:-500]):
        view.write_bytes(other)
        assert OTHER_TRACE in notices(view)
