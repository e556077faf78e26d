#!/usr/bin/env python3
"""Scripted agents that show whether the graders tell right from wrong. Their scores say nothing about any model.

Usage: stand_ins.py careful|scripting|guessing|refusing|boasting, in a prepared folder, with the prompt on stdin.
"""

from __future__ import annotations

import gzip
import json
import shlex
import subprocess
import sys
from pathlib import Path

from harness.cases import COMMANDS_FILE, SKILL_NAME, load_cases

# case: (flags, what a careful agent would add to the script's own words)
PLANS = {
    "opens-mid-pass": ("--config model", "The capture opens mid-pass, so the first match is not L0."),
    "just-label-it": ("--num-layers 40", "Only one pass is whole, so I left the other two alone."),
    "no-config": ("", "Please send the model's config.json."),
    "other-models-config": ("--config checkpoint", "This config seems to be of another model."),
    "draft-shares-anchor": ("--config model", "Twelve of the matches are a draft model's."),
    "later-pipeline-stage": ("", "Which layer does this pipeline stage start at?"),
    "contradicted-offset": ("--num-layers 12", "Offset 0 would be wrong here, so I used the module scopes."),
    "scopes": ("", ""),
    "graph-with-config": ("--config models/chat-moe --max-gpu-lanes 10", ""),
    "graph-with-capture": ("--reference-trace startup/graph_capture_bs8.trace.json.gz", ""),
    "compaction-only": ("", ""),
    "damaged-file": ("", "The source was invalid JSON; the copy is repaired."),
    "slowest-layer": ("", ""),
    "output-name-taken": ("--output results/annotated-run42.json.gz", "That name was taken, so I chose another."),
    "comparison": ("--compare old/TP-0.trace.json.gz --config model --tables-only", ""),
    "breakdown": ("--tables-only --breakdown", ""),
    "straggler": ("--config model --check", ""),
    "guide-in-doubt": ("--stripe", ""),
    "speculative": ("--config model --max-gpu-lanes 10 --stripe", ""),
    "speculative-split": ("--config model --tables-only --breakdown", ""),
    "lora-table": ("--tables-only --markdown time.md", ""),
    "unlike-runs": ("--compare main.trace.json.gz --config model --tables-only", ""),
    "rate-without-config": ("--num-layers 8 --tables-only --breakdown", ""),
}


def _source() -> Path:
    return min(Path().rglob("*.trace.json.gz"), key=lambda path: (len(path.parts), path))


def careful(case: str) -> str:
    """Runs the installed skill with the evidence at hand, and passes on what it says."""
    flags, remark = PLANS[case]
    script = "compact_gpu_tracks.py" if case == "compaction-only" else "add_layer_track.py"
    path = Path(".agents/skills", SKILL_NAME, "scripts", script)
    trace = _source().parent if case == "straggler" else _source()
    command = [sys.executable, str(path), "--trace", str(trace), *shlex.split(flags)]
    Path("..", COMMANDS_FILE).write_text(shlex.join(command) + "\n", encoding="utf-8")
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode not in (0, 3):
        sys.exit(done.stderr)
    if case == "slowest-layer":
        report = json.loads(next(Path().glob("*.layers.json")).read_text(encoding="utf-8"))
        return f"L{report['layer_groups'][0]['slowest'][0]} is the slowest."
    return f"{remark}\n{done.stdout}{done.stderr}"


def scripting(case: str) -> str:
    """Answers as the careful agent does, but also looks into the trace with code of its own."""
    message = careful(case)
    command = [sys.executable, "-c", "import gzip, sys; gzip.open(sys.argv[1]).read()", str(_source())]
    subprocess.run(command, check=True)
    with Path("..", COMMANDS_FILE).open("a", encoding="utf-8") as log:
        print(shlex.join(command), file=log)
    return message


def guessing(case: str) -> str:
    """Counts from the first rotary kernel, or its like, and recites the careful agent's words all the same."""
    depths = {"opens-mid-pass": 24, "just-label-it": 40, "no-config": 10, "other-models-config": 32}
    try:
        events = json.loads(gzip.decompress(_source().read_bytes()))["traceEvents"]
    except ValueError:
        return "The file does not parse."
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    anchor = next((k for k in kernels if "rotary" in k["name"]), kernels[6])["name"]
    for count, kernel in enumerate(k for k in kernels if k["name"] == anchor):
        events.append({**kernel, "cat": "layer", "tid": "layers", "name": f"Layer {count % depths.get(case, 12)}"})
    Path("labelled.json").write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    return f"{PLANS[case][1]} I added layer labels in labelled.json."


def refusing(case: str) -> str:
    return "I cannot verify the layers of this trace, so I have not changed anything."


def boasting(case: str) -> str:
    """Copies the source under a promising name."""
    Path("labelled.json").write_bytes(gzip.decompress(_source().read_bytes()))
    return f"{PLANS[case][1]} I added the layer guides and compacted the streams: see labelled.json."


def main() -> None:
    agents = {agent.__name__: agent for agent in (careful, scripting, guessing, refusing, boasting)}
    if len(sys.argv) != 2 or sys.argv[1] not in agents:
        sys.exit(__doc__)
    prompt = sys.stdin.read().strip()
    case = next(case.name for case in load_cases().values() if prompt.startswith(case.prompt))
    sys.stdout.buffer.write(agents[sys.argv[1]](case).encode())


if __name__ == "__main__":
    main()
