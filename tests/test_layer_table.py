"""The layer table's figures, its kinds and outliers, and the CSV."""

import csv
from collections import Counter
from statistics import median

import pytest

from support.labels import labelled
from support.nested import Kernel, causal_lm, layers, module, record
from synthetic import Capture, Model, generate


def csv_rows(folder, trace):
    result = labelled(folder, trace, "--csv", folder / "layers.csv")
    result.done.succeeded()
    with (folder / "layers.csv").open(encoding="utf-8", newline="") as file:
        return result, list(csv.DictReader(file))


def test_figures_of_a_layer_small_enough_to_add_up_by_eye(tmp_path):
    work = [
        Kernel("gemm", us=100),
        Kernel("ncclDevKernel_AllReduce", us=50, stream=20, gap_us=-30),
        Kernel("Memset", us=5, gap_us=7, category="gpu_memset"),
        Kernel("gemm", us=40, gap_us=3),
    ]
    row = labelled(tmp_path, record(causal_lm(*layers(module("Block", *work) for _ in range(2))))).report["layers"][0]
    expected = {"wall_us": 175, "kernel_us": 190, "idle_us": 10, "communication_us": 50, "kernels": 3}
    assert {key: row[key] for key in expected} == expected
    top = [(kernel["name"], kernel["us"], kernel["count"]) for kernel in row["top_kernels"]]
    assert top == [("gemm", 140, 2), (work[1].name, 50, 1)]


def test_every_row_and_median_matches_the_truth(tmp_path):
    model = Model(depth=5, layout="dense_then_moe", side_stream=True, communication=True, memsets=True)
    trace = generate(model, Capture(passes=("eager",) * 3, host_us_per_op=30))
    result, rows = csv_rows(tmp_path, trace)
    assert len(rows) == len(result.report["layers"]) == 15
    walls_us = {layer: [] for layer in range(5)}
    for row, line in zip(result.report["layers"], rows, strict=True):
        own = [work for work in trace.work if (work.pass_id, work.layer) == (row["pass_index"], row["layer_id"])]
        kernels = [work for work in own if work.role != "memset"]
        edges = sorted({time for work in own for time in (work.start_ns, work.end_ns)})
        quiet = [at for at, time in enumerate(edges[:-1]) if not any(w.start_ns <= time < w.end_ns for w in own)]
        expected = {
            "wall_us": (edges[-1] - edges[0]) / 1000,
            "kernel_us": sum(work.end_ns - work.start_ns for work in kernels) / 1000,
            "idle_us": sum(edges[at + 1] - edges[at] for at in quiet) / 1000,
            "communication_us": sum(w.end_ns - w.start_ns for w in kernels if w.role == "all_reduce") / 1000,
            "kernels": len(kernels),
        }
        assert {key: row[key] for key in expected} == {key: float(line[key]) for key in expected} == expected
        assert (line["direction"], line["method"], int(line["layer_id"])) == ("forward", "scopes", row["layer_id"])
        walls_us[row["layer_id"]].append(expected["wall_us"])
    for layer in result.report["layer_groups"][0]["layers"]:
        own_us = walls_us[layer["layer_id"]]
        assert (layer["median_wall_us"], layer["spread_us"]) == pytest.approx(
            (median(own_us), max(own_us) - min(own_us))
        )


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (Model(depth=6), [[0, 1, 2, 3, 4, 5]]),
        (Model(depth=6, layout="dense_then_moe"), [[0, 1], [2, 3, 4, 5]]),
        (Model(depth=6, layout="dense_then_moe", dense_layers=1), [[0], [1, 2, 3, 4, 5]]),
        (Model(depth=6, layout="alternating"), [[0, 2, 4], [1, 3, 5]]),
        (Model(depth=8, layout="hybrid"), [[0, 1, 2, 4, 5, 6], [3, 7]]),
        (Model(depth=6, layout="hybrid"), [[0, 1, 2, 4, 5], [3]]),
        (Model(depth=6, layout="hybrid", fused_norms=False, shared_gemm_name=True), [[0, 1, 2, 4, 5], [3]]),
    ],
)
def test_layers_are_grouped_by_their_kernels_and_a_slow_kind_is_no_outlier(tmp_path, model, kinds):
    group = labelled(tmp_path, generate(model, Capture(passes=("eager",) * 3))).report["layer_groups"][0]
    assert [kind["layer_ids"] for kind in group["kinds"]] == kinds
    assert group["outliers"] == []


def test_an_outlier_is_measured_against_its_own_kind(tmp_path):
    """The slow dense layer is still faster than the expert layers."""
    model = Model(depth=9, layout="dense_then_moe", dense_layers=4, slow_layer=2, slow_factor=1.9)
    trace = generate(model, Capture(passes=("eager",) * 3, noise=0.01))
    result = labelled(tmp_path, trace)
    group = result.report["layer_groups"][0]
    slowed = trace.work[trace.index_of(0, layer=2, role="up")]
    assert [(outlier["layer_id"], outlier["cause"]) for outlier in group["outliers"]] == [(2, slowed.name)]
    assert 2 not in group["slowest"]
    assert "L2 takes" in result.done.stdout


def test_phases_and_methods_are_not_mixed(tmp_path):
    trace = generate(Model(depth=4), Capture(passes=("eager", "eager", "graph"), prefills=1, step_style="vllm"))
    groups = labelled(tmp_path, trace).report["layer_groups"]
    assert Counter((group["phase"], group["method"], group["figures"].split()[0]) for group in groups) == Counter(
        [("prefill", "scopes", "Exact:"), ("decode", "scopes", "Exact:"), ("decode", "cadence", "Inferred")]
    )


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1+1", "\r=1+1", " =1"])
def test_the_csv_holds_no_formula(tmp_path, name):
    _, rows = csv_rows(tmp_path, record(causal_lm(*layers(module(name, name, 'a,"b"\nc') for _ in range(2)))))
    assert len(rows) == 2
    assert all(
        rows[0][column].startswith("'") and name.strip() in rows[0][column] for column in ("stack", "top_kernel_1")
    )
    assert rows[0]["top_kernel_2"] == 'a,"b" c'
