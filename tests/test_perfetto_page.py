"""Each query of references/perfetto.md, run in the real importer and checked against the generator's truth."""

from collections import Counter, defaultdict
from statistics import mean

import pytest

from support.pages import code_blocks
from support.perfetto import Perfetto
from support.product import labelled_view
from synthetic import Capture, Model, generate

pytestmark = pytest.mark.perfetto

QUERIES = code_blocks("perfetto.md", "sql")
TRACE = generate(Model(depth=6, side_stream=True, communication=True, slow_layer=3), Capture(own_stream_overlap=0.3))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return TRACE.write(tmp_path_factory.mktemp("page") / "run.json")


@pytest.fixture(scope="module")
def view(source):
    return labelled_view(source, "--max-gpu-lanes", 10, "--stripe")


def ask(path, heading):
    """A fresh session each time, so that no query depends on what another has included."""
    with Perfetto(path) as perfetto:
        return perfetto.query(dict(QUERIES)[heading])


def test_every_query_has_a_test():
    assert [heading for heading, _ in QUERIES] == [
        "Time per layer",
        "Kernels of one layer",
        "Original stream of a moved kernel",
        "Import errors",
    ]


def test_time_per_layer(view):
    layers = defaultdict(list)
    for work in TRACE.work:
        layers[work.pass_id, work.layer].append(work)

    def wall_us(pass_id, layer):
        own, following = layers[pass_id, layer], layers[pass_id, layer + 1]
        end_ns = min([max(work.end_ns for work in own), *(work.start_ns for work in following)])
        return (end_ns - own[0].start_ns) / 1000

    rows = ask(view, "Time per layer")
    walls = {f"L{layer}": [wall_us(0, layer), wall_us(1, layer)] for layer in range(6)}
    assert rows[0]["layer"] == "L3"
    assert [(row["pid"], row["direction"], row["passes"]) for row in rows] == [(0, "forward", 2)] * 6
    for column, figure in (("mean_us", mean), ("max_us", max)):
        expected = {layer: figure(each) for layer, each in walls.items()}
        assert {row["layer"]: row[column] for row in rows} == pytest.approx(expected, abs=0.003)


def test_kernels_of_one_layer(view):
    own = [work for work in TRACE.work if (work.pass_id, work.layer) == (0, 3)]
    rows = ask(view, "Kernels of one layer")
    assert [row["name"] for row in rows] == [work.name for work in own]
    assert [row["dur_us"] for row in rows] == pytest.approx([(work.end_ns - work.start_ns) / 1000 for work in own])
    assert rows[0]["offset_us"] == 0


def test_original_stream_of_a_moved_kernel(view):
    events = Counter()
    for row in ask(view, "Original stream of a moved kernel"):
        events[row["original_stream"]] += row["events"]
    assert events == Counter(work.tid for work in TRACE.work)


def test_overlapping_slices_and_import_errors(source, view):
    with Perfetto(source) as perfetto:
        (shown,) = perfetto.query("SELECT COUNT(*) AS n FROM slice WHERE category IN ('kernel', 'gpu_memcpy')")
    dropped = {"name": "slice_drop_overlapping_complete_event", "value": len(TRACE.work) - shown["n"]}
    assert dropped in ask(source, "Import errors")
    assert ask(view, "Import errors") == []
