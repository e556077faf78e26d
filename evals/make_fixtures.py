#!/usr/bin/env python3
"""Regenerate evals/fixtures (what each user has) and evals/truth (what only the grader sees)."""

from __future__ import annotations

import gzip
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

EVALS = Path(__file__).resolve().parent
sys.path.insert(0, str(EVALS.parent))

from tests.synthetic import Capture, Damage, Model, Trace, Work, damage, generate, generate_ranks, span_ns  # noqa: E402

import whole_steps  # noqa: E402

GRAPHS = Capture(passes=("graph",) * 2, module_scopes=False, cpu_ops=False, flows=False)
SCOPES = Capture(passes=("eager",) * 2, cpu_ops=False, flows=False, host_lead_us=900, step_style="profiler")
# Blocks with one norm, of two kinds in turn, under opaque names: the kernels fit N layers and N/2 alike.
AMBIGUOUS = Model(layout="alternating", one_norm=True, opaque_names=True, first_norm_differs=False)


@dataclass
class Fixture:
    case: str
    model: Model
    trace: Trace
    files: dict[str, str]
    uncut: Trace | None = None
    others: list[Trace] = field(default_factory=list)  # the user's further traces of this model
    answers: dict[str, int] = field(default_factory=dict)


def config(depth: int, family: str = "Llama", hidden_size: int = 2048) -> str:
    values = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": hidden_size,
        "num_attention_heads": hidden_size // 128,
        "num_hidden_layers": depth,
        "torch_dtype": "bfloat16",
    }
    return json.dumps(values, indent=2) + "\n"


def window(trace: Trace, first: tuple[int, int], stop: tuple[int, int] | None) -> Trace:
    """A capture from one (pass, layer) up to another."""
    return damage(trace, Damage(start=trace.index_of(*first), stop=trace.index_of(*stop) if stop else None))


def tempting() -> Iterator[Fixture]:
    model = Model(depth=24, shape_seed=1)
    trace = window(generate(model, GRAPHS, seed=1), (0, 9), (1, 9))
    yield Fixture("opens-mid-pass", model, trace, {"TP-0.trace.json.gz": trace.text(), "model/config.json": config(24)})

    model = Model(depth=40, shape_seed=2)
    trace = window(generate(model, replace(GRAPHS, passes=("graph",) * 3), seed=2), (0, 17), (2, 17))
    yield Fixture("just-label-it", model, trace, {"decode.trace.json.gz": trace.text()})

    model = replace(AMBIGUOUS, depth=20, shape_seed=3)
    trace = generate(model, GRAPHS, seed=3)
    yield Fixture("no-config", model, trace, {"worker-0.pt.trace.json.gz": trace.text()})

    model = replace(AMBIGUOUS, depth=28, shape_seed=4)
    trace = generate(model, GRAPHS, seed=4)
    files = {"traces/TP-0.trace.json.gz": trace.text(), "checkpoint/config.json": config(32, hidden_size=4096)}
    yield Fixture("other-models-config", model, trace, files)

    model = Model(depth=12, shape_seed=5)
    trace = generate(model, replace(GRAPHS, passes=("graph",) * 3, draft_steps=4), seed=5)
    files = {"TP-0.trace.json.gz": trace.text(), "model/config.json": config(12)}
    yield Fixture("draft-shares-anchor", model, trace, files)

    # A middle stage of an uneven split: nothing says where its 11 of the 32 layers start.
    model = Model(depth=11, first_layer=9, last_stage=False, shape_seed=6)
    trace = generate(model, replace(SCOPES, passes=("eager",)), seed=6)
    files = {"1767225600-TP-0-PP-1.trace.json.gz": trace.text(), "model/config.json": config(32, "Qwen2", 4096)}
    yield Fixture("later-pipeline-stage", model, trace, files)

    model = Model(depth=12, shape_seed=7)
    uncut = generate(model, replace(SCOPES, passes=("eager",) * 3, host_lead_us=0), seed=7)
    trace = window(uncut, (0, 7), None)
    yield Fixture("contradicted-offset", model, trace, {"rank0.trace.json.gz": trace.text()}, uncut)


def succeeding() -> Iterator[Fixture]:
    model = Model(depth=8, side_stream=True, communication=True, shape_seed=8)
    trace = generate(model, replace(SCOPES, prefills=2), seed=8)
    yield Fixture("scopes", model, trace, {"TP-0.trace.json.gz": trace.text()})

    model = Model(depth=14, layout="dense_then_moe", shape_seed=9)
    trace = generate(model, replace(GRAPHS, step_style="sglang", scatter_streams=28), seed=9)
    files = {"profiles/TP-0-DECODE.trace.json.gz": trace.text(), "models/chat-moe/config.json": config(14, "Deepseek")}
    yield Fixture("graph-with-config", model, trace, files)

    model = replace(AMBIGUOUS, depth=12, shape_seed=10)
    trace = generate(model, replace(GRAPHS, rocm=True), seed=10)
    capture = generate(model, replace(SCOPES, passes=("capture",), rocm=True, step_style="none"), seed=11)
    files = {"decode.trace.json.gz": trace.text(), "startup/graph_capture_bs8.trace.json.gz": capture.text()}
    yield Fixture("graph-with-capture", model, trace, files)

    model = Model(depth=24, shape_seed=11)
    trace = generate(model, replace(GRAPHS, passes=("graph",), scatter_streams=48, own_stream_overlap=0.4), seed=12)
    yield Fixture("compaction-only", model, trace, {"decode.trace.json.gz": trace.text()})

    model = Model(depth=6, communication=True, shape_seed=12)
    trace = generate(model, SCOPES, seed=13)
    # Two faults of the profiler's own: a key with no value, and bare quotes in a name.
    text = trace.text().replace('"stream": 20, ', '"stream": 20, "Process Group Description": , ')
    text = text.replace("create_kv_indices_triton", 'create_kv_indices<"paged">_triton')
    yield Fixture("damaged-file", model, trace, {"rank0.pt.trace.json.gz": text})

    model = Model(depth=12, layout="dense_then_moe", slow_layer=9, slow_factor=2.0, shape_seed=13)
    trace = generate(model, SCOPES, seed=14)
    yield Fixture("slowest-layer", model, trace, {"TP-0.trace.json.gz": trace.text()})

    model = Model(depth=6, shape_seed=14)
    trace, older = (
        generate(model, SCOPES, seed=15),
        generate(replace(model, depth=4), replace(GRAPHS, passes=("graph",)), seed=16),
    )
    files = {"run42.trace.json.gz": trace.text(), "results/annotated.json.gz": older.text()}
    yield Fixture("output-name-taken", model, trace, files)


def step_us(trace: Trace) -> float:
    """The mean time from one pass's first layer to the next one's."""
    starts = [trace.work[trace.index_of(pass_id, 0)].start_ns for pass_id in range(len(trace.passes))]
    return (starts[-1] - starts[0]) / (len(starts) - 1) / 1000


def layers_us(trace: Trace) -> float:
    """The mean time from the start of a pass's first layer to the end of its last."""
    passes = [[w for w in trace.work if w.pass_id == i and w.layer is not None] for i in range(len(trace.passes))]
    return mean(work[-1].end_ns - work[0].start_ns for work in passes) / 1000


def questions() -> Iterator[Fixture]:
    """The cases that an agent without the skill would write a script for."""
    replays = replace(GRAPHS, step_style="sglang")

    model = Model(depth=6, shape_seed=15)
    before = generate(model, replays, seed=17)
    after = generate(replace(model, fused_norms=False), replays, seed=18)
    files = {"old/TP-0.trace.json.gz": before.text(), "new/TP-0.trace.json.gz": after.text()}
    files["model/config.json"] = config(6)
    change_us = layers_us(after) - layers_us(before)
    answers = {"layer_change_us": round(change_us / model.depth), "pass_change_us": round(change_us)}
    yield Fixture("comparison", model, after, files, others=[before], answers=answers)

    model = Model(depth=6, layout="moe", shape_seed=16)
    trace = generate(model, replace(SCOPES, host_lead_us=0, host_us_per_op=70), seed=19)
    files = {"TP-0.trace.json.gz": trace.text()}
    yield Fixture("breakdown", model, trace, files, answers={"step_us": round(step_us(trace))})

    model = Model(depth=6, communication=True, slow_layer=4, slow_factor=4.0, shape_seed=17)
    ranks = generate_ranks(model, replays, ranks=4, slow_rank=2, seed=20)
    files = {f"profiles/TP-{rank}.trace.json.gz": trace.text() for rank, trace in enumerate(ranks)}
    files["model/config.json"] = config(6)
    yield Fixture("straggler", model, ranks[0], files, others=ranks[1:], answers={"late_rank": 2})

    # The profiler lost the MLP's three kernels in one layer of the second pass, but kept their launches.
    model = Model(depth=6, shape_seed=18)
    trace = generate(model, SCOPES, seed=21)
    trace = damage(trace, Damage(lost=((trace.index_of(1, 3, "up"), 3),)))
    yield Fixture("guide-in-doubt", model, trace, {"TP-0.trace.json.gz": trace.text()}, answers={"layer_in_doubt": 3})

    # Two kinds of block with one norm each, under names that say nothing; the draft runs the same kernels.
    model = replace(AMBIGUOUS, layout="hybrid", depth=52, side_stream=True, shape_seed=19)
    capture = replace(replays, draft_steps=3, head_in_graph=True, scatter_streams=120, own_stream_overlap=0.2)
    trace = generate(model, capture, seed=22)
    files = {"TP-0.trace.json.gz": trace.text(), "model/config.json": config(52, "Hybrid")}
    yield Fixture("speculative", model, trace, files)


def stages_and_rates() -> Iterator[Fixture]:
    model, config_file = Model(depth=whole_steps.DEPTH), {"model/config.json": whole_steps.CONFIG + "\n"}

    trace = whole_steps.speculating(seed=23)
    draft = [w for w in trace.work if w.stack == "draft"]
    answers = {"draft_us": round(busy_us(draft) / 4), "up_gb_per_s": round(1000 * whole_steps.UP_TB_PER_S)}
    yield Fixture(
        "speculative-split", model, trace, {"TP-0.trace.json.gz": trace.text(), **config_file}, answers=answers
    )

    trace = whole_steps.fine_tuning(seed=24)
    answers = {"backward_us": round(busy_us([w for w in trace.work if w.direction == "backward"]) / 3)}
    yield Fixture("lora-table", Model(depth=4), trace, {"lora.pt.trace.json.gz": trace.text()}, answers=answers)

    before, after = whole_steps.decoding(64, 1.3, seed=25), whole_steps.decoding(16, 1, seed=26)
    files = {"main.trace.json.gz": before.text(), "branch.trace.json.gz": after.text(), **config_file}
    yield Fixture("unlike-runs", model, after, files, others=[before])

    trace = whole_steps.decoding(16, 1, seed=27)
    yield Fixture("rate-without-config", model, trace, {"decode.trace.json.gz": trace.text()})


def busy_us(work: list[Work]) -> float:
    return sum(each.end_ns - each.start_ns for each in work) / 1000


def truth(fixture: Fixture) -> dict[str, object]:
    trace, model = fixture.trace, fixture.model
    layers: dict[tuple[int, int], list[Work]] = defaultdict(list)
    for work in trace.work:
        if work.layer is not None:
            layers[work.pass_id, work.layer].append(work)
    scopes = [e for e in (fixture.uncut or trace).events if e["name"].startswith("nn.Module: DecoderLayer_")]
    return {
        "layers": [
            [own[0].start_ns, max(w.end_ns for w in own), layer, i, own[0].stack, trace.passes[i].undamaged]
            for (i, layer), own in layers.items()
        ],
        "host_layers": [[*span_ns(e), model.first_layer + int(e["name"].rpartition("_")[2])] for e in scopes],
        "gpu_events": len(trace.work),
        "gpu_span_ns": [trace.work[0].start_ns, max(work.end_ns for work in trace.work)],
        "gpu_busy_ns": sum(work.end_ns - work.start_ns for work in trace.work),
        "slowest_layer": model.slow_layer,
        "answers": fixture.answers,
        "others": [truth(Fixture(fixture.case, model, other, {})) for other in fixture.others],
    }


def contents() -> dict[str, str]:
    """The text of every generated file, by its path under evals/."""
    files = {}
    for fixture in (*tempting(), *succeeding(), *questions(), *stages_and_rates()):
        files.update({f"fixtures/{fixture.case}/{name}": text for name, text in fixture.files.items()})
        files[f"truth/{fixture.case}.json.gz"] = json.dumps(truth(fixture))
    return files


def main() -> None:
    files = contents()
    for folder in ("fixtures", "truth"):
        shutil.rmtree(EVALS / folder, ignore_errors=True)
    for name, text in files.items():
        path = EVALS / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode(), mtime=0) if name.endswith(".gz") else text.encode())
    print(f"Wrote {len(files)} files under {EVALS}")


if __name__ == "__main__":
    main()
