"""The viewer shows a report only beside the trace that it describes."""

import json
import shutil

import pytest

from layertrack.viewer.current import build_page
from support.product import compact_view, labelled_view
from synthetic import Capture, Model, generate

UI = "http://perfetto.invalid/"


def source(folder, seed):
    (folder / str(seed)).mkdir(exist_ok=True)
    return generate(Model(depth=4), Capture(), seed=seed).write(folder / str(seed) / "run.json.gz")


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


@pytest.mark.parametrize("write", [labelled_view, compact_view])
def test_a_report_fits_its_own_trace_and_not_another_run_of_the_model(tmp_path, write):
    view, other = (write(source(tmp_path, seed)) for seed in (1, 2))
    assert notices(view) == ""
    shutil.copy(other, view)
    assert "does not describe this trace" in notices(view)


def test_a_report_without_a_hash_is_shown_under_a_banner(tmp_path):
    drop_the_hash(view := labelled_view(source(tmp_path, 1)))
    page = build_page(view, UI)
    assert b"holds no hash of its trace" in page.html
    assert b'data-layer="3"' in page.html
