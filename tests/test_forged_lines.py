"""No name, from a trace or of a file, starts a line of a message."""

import json

import pytest

from support.product import COMPACT, LABEL, run
from synthetic import Capture, Model, generate, generate_ranks, merge

MODEL = Model(depth=4, communication=True, side_stream=True, slow_layer=2)
SCOPED = merge(generate_ranks(MODEL, Capture(), slow_rank=1))
REPLAYED = generate(MODEL, Capture(passes=("graph",) * 3, module_scopes=False))


def forged(trace, mark):
    def renamed(event):
        name = event["name"].replace("DecoderLayer", f"Block{mark}") + mark * (event.get("cat") == "kernel")
        return {
            **event,
            "name": f"k{mark}{name}" if event.get("cat") == "kernel" else name,
            "pid": f"{event['pid']}{mark}",
        }

    return json.dumps({"traceEvents": list(map(renamed, trace.events))}, default=float)


@pytest.mark.parametrize("line_break", ["\n", "\u2028"], ids=ascii)
@pytest.mark.parametrize(
    ("script", "trace", "flags", "code"),
    [
        (LABEL, SCOPED, ["--check"], 0),
        (LABEL, SCOPED, ["--num-layers", 9], 3),
        (LABEL, SCOPED, ["--layer-scope", "nothing", "--check"], 3),
        (LABEL, REPLAYED, ["--check"], 3),
        (LABEL, REPLAYED, ["--num-layers", 9, "--check"], 3),
        (LABEL, REPLAYED, ["--num-layers", 4], 0),
        (COMPACT, REPLAYED, ["--max-gpu-lanes", 1], 3),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_names_in_a_trace(tmp_path, script, trace, flags, code, line_break):
    (source := tmp_path / "trace.json").write_text(forged(trace, f"{line_break}FORGED"))
    done = run(script, source, *flags)
    lines = (done.stdout + done.stderr).splitlines()
    assert done.code == code
    assert any("FORGED" in line for line in lines)
    assert [line for line in lines if line.startswith("FORGED")] == []


def test_names_of_files(tmp_path):
    try:
        (tmp_path / "a\nFORGED.json").write_text(REPLAYED.text())
    except OSError:
        pytest.skip("this file system allows no newline in a name")
    (tmp_path / "b\nFORGED.json").write_text('{"traceEvents": [{"ph": "X"')
    for source in (*tmp_path.iterdir(), tmp_path):
        done = run(LABEL, source, "--num-layers", 4)
        assert "\\nFORGED" in done.stdout + done.stderr
        assert "\nFORGED" not in done.stdout + done.stderr
