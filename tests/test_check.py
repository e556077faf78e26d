"""--check and --json: the same verdict as a real run, in bounded output."""

import pytest

from support.nested import Kernel, causal_lm, layers, module, note, record
from support.product import label
from synthetic import Capture, Model, generate

SCOPED = generate(Model(depth=4, side_stream=True), Capture(step_style="vllm"))
REPLAYS = generate(Model(depth=4), Capture(passes=("graph",) * 2, module_scopes=False))


@pytest.mark.parametrize(
    ("trace", "flags", "code", "status"),
    [
        (SCOPED, [], 0, "labelled"),
        (SCOPED, ["--num-layers", 5], 3, "refused"),
        (SCOPED, ["--max-gpu-lanes", 1], 3, "refused"),
        (SCOPED, ["--pid", 9], 2, "error"),
        (SCOPED, ["--num-layers", 0], 2, "error"),
        (REPLAYS, [], 3, "refused"),
        (REPLAYS, ["--num-layers", 4], 0, "labelled"),
    ],
)
def test_every_form_gives_one_exit_code(tmp_path, trace, flags, code, status):
    source = trace.write(tmp_path / "trace.json")
    checked, checked_json = label(source, *flags, "--check"), label(source, *flags, "--check", "--json")
    assert list(tmp_path.iterdir()) == [source]
    real, real_json = label(source, *flags), label(source, *flags, "--json", "--output", tmp_path / "other.json")
    assert [done.code for done in (checked, checked_json, real, real_json)] == [code] * 4
    assert (real_json.summary["status"], checked_json.summary["status"]) == (status, status if code else "checked")
    assert len(list(tmp_path.iterdir())) == (1 if code else 5)
    if code:
        assert real_json.summary["message"].splitlines()[0] in real.stderr


def test_check_says_what_a_refused_trace_holds_and_lacks(tmp_path):
    source = REPLAYS.write(tmp_path / "trace.json")
    summary = label(source, "--check", "--json").summary
    assert (summary["contents"]["gpu_events"], summary["contents"]["graph_replays"]) == (len(REPLAYS.work), 2)
    assert summary["contents"]["missing"] == ["module scopes (with_stack=True)", "step annotations"]
    assert [candidate["depth"] for candidate in summary["candidate_depths"]] == [4]
    assert "Missing: module scopes" in label(source, "--check").stdout


def crowded(depth, gpus):
    """Many layers, GPUs, streams and annotations, and long names."""

    def model(gpu):
        stack = (
            module("Block", note(f"mark {'x' * n}", Kernel("gemm" * 500, gpu=gpu, stream=n)), Kernel("add", gpu=gpu))
            for n in range(depth)
        )
        return causal_lm(*layers(stack))

    return record(*map(model, range(gpus)))


@pytest.mark.parametrize("flags", [["--check"], ["--check", "--json"], ["--json"], []])
@pytest.mark.parametrize(("depth", "gpus"), [(400, 2), (6, 40)])
def test_output_is_bounded(tmp_path, flags, depth, gpus):
    done = label(crowded(depth, gpus).write(tmp_path / "trace.json"), *flags).succeeded()
    assert len(done.stdout) < 24_000
    assert len(done.stdout.splitlines()) < 70 or "--json" in flags
