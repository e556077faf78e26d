"""Each check of cadence's, with a written-out trace that gets labels without it."""

import json

import pytest

from layertrack.evidence.cadence import checks
from support.product import label
from synthetic import random_case

LAYER = "norm qkv rope attention out norm up act down "
HEAD = "norm head sample "
QUANTISED = "norm quant gemm sum attention quant gemm sum "
DRAFT = "fuse lookup " + LAYER + "norm project pick "
LINEAR = "norm in causal_conv1d scan norm gemm act gemm "
UNLIKE = "norm a b c d e f g h i j k l m n o norm gemm act gemm "
PASS = "prepare embed " + LAYER * 6 + HEAD


def write(path, names):
    """Each kernel has a launch. `~name` is a launch whose kernel was lost; with `...`, a pause, there are none."""
    events, launches_are_recorded = [], "..." not in names
    for at, name in enumerate(names.replace("...", "~lost " * 9).split()):
        slot = {"ph": "X", "ts": 1000 + 10 * at, "args": {"correlation": 1 + at}}
        if launches_are_recorded:
            events.append(slot | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "dur": 1})
        if not name.startswith("~"):
            events.append(slot | {"cat": "kernel", "name": name, "pid": 0, "tid": 7, "dur": 9})
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def lost(names):
    return "".join(f"~{name} " for name in names.split())


# The kernels, the depth that they seem to have, and words from the reason that they are left out.
EXAMPLES = {
    checks.is_one_batch: ("embed embed " + LAYER * 6 + HEAD * 2, 6, "micro-batches"),
    checks.is_not_steps: (
        "prepare embed " + LAYER * 9 + HEAD + "accept " + DRAFT * 4 + "".join(f"commit_{n} " for n in range(30)),
        4,
        "fits no whole pass",
    ),
    checks.no_launches_are_lost: (
        "prepare embed " + LAYER * 3 + lost(LAYER) + LAYER * 3 + HEAD,
        6,
        "9 of its launches",
    ),
    checks.no_layer_lies_beside_it: (
        "prepare embed " + QUANTISED * 6 + "quant gemm sum " + HEAD,
        6,
        "right beside it",
    ),
    checks.no_layer_holds_two: ("prepare embed " + (LINEAR * 3 + UNLIKE) * 2 + HEAD, 6, "close twice"),
    checks.no_pause_hides_a_layer: ("prepare embed " + LAYER * 3 + "... " + LAYER * 3 + HEAD, 6, "idle"),
    checks.is_not_cut_short: ("cast fill " + LAYER * 4 + HEAD + PASS, 4, "other passes of the same kernels have 6"),
}


def test_every_check_has_an_example():
    assert {*EXAMPLES, checks.is_no_part_of_a_replay} == {
        own for name, own in vars(checks).items() if name.startswith(("is_", "no_"))
    }


@pytest.mark.parametrize("check", EXAMPLES, ids=lambda check: check.__name__)
def test_the_example_is_refused_by_its_check_and_by_no_other(tmp_path, monkeypatch, check):
    names, depth, reason = EXAMPLES[check]
    flags = write(tmp_path / "run.json", names), "--check", "--num-layers", depth
    refused = label(*flags)
    assert refused.code == 3
    assert reason in refused.stderr
    monkeypatch.setattr(checks, check.__name__, lambda *_: None)
    assert label(*flags).code == 0


def test_a_replay_without_its_start_is_left_out_beside_a_whole_one(tmp_path, monkeypatch):
    flags = random_case(950211).write(tmp_path), "--check", "--num-layers", 6
    said = " ".join(label(*flags).succeeded().stdout.split())
    assert "1 decode pass," in said
    assert "lacks kernels that another has" in said
    monkeypatch.setattr(checks, "is_no_part_of_a_replay", lambda *_: None)
    assert "2 decode passes," in label(*flags).stdout
