"""Cadence on the causal language models of Transformers, whose kernel orders nobody wrote for these tests.

    python3 tests/architectures.py FOLDER [MODEL_TYPE ...]

needs torch and transformers, and keeps its recordings in FOLDER. It prints the totals and each imperfect outcome.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from random_cases import wrong_depths_that_fit
from support.product import guides_of, label
from synthetic import judge
from synthetic.trace import Pass, Trace, Work, microseconds

PASSES, NOISE = 2, 0.04


def recording(folder, model_type):
    """None for a model that cannot run without values, such as one that routes tokens in Python."""
    from support.meta_recorder import record

    path = folder / f"{model_type}.json"
    if not path.exists():
        try:
            recorded = record(model_type)
        except Exception:
            recorded = None
        path.write_text(json.dumps(recorded))
    return json.loads(path.read_text())


def trace_of(kernels, *, one_gemm_name):
    """GPU events alone, so that only their order and durations are evidence."""
    rng, now_ns, trace = random.Random(0), 10**9, Trace([], [], [])
    for step in range(PASSES):
        trace.passes.append(Pass(0, step, "target", "forward", "prefill", "eager", 0, 0))
        for full_name, us, layer, _ in kernels:
            name = full_name.partition("#")[0] if one_gemm_name else full_name
            duration_ns = int(1000 * us * rng.uniform(1 - NOISE, 1 + NOISE))
            trace.work.append(Work(0, 7, now_ns, now_ns + duration_ns, name, "", "target", step, layer, "forward"))
            trace.events.append(
                {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "args": {"correlation": len(trace.work)}}
                | {"ts": microseconds(now_ns), "dur": microseconds(duration_ns)}
            )
            now_ns += duration_ns + 500
    return trace


def outcome(trace, depth):
    with tempfile.TemporaryDirectory() as scratch:
        source, output = trace.write(Path(scratch, "run.json")), Path(scratch, "view.json")
        done = label(source, "--output", output, "--num-layers", depth, "--json")
        verdict = judge(trace, guides_of(output) if done.code == 0 else [])
        if verdict.faults:
            return "with a wrong label"
        if wrong_depths_that_fit(trace, source, done, depth):
            return "where a wrong depth fits"
    if verdict.unlabelled:
        return "with a pass left out" if verdict.guides else "refused"
    return "labelled" if verdict.share >= 0.9 else "labelled with under 90% of kernels in place"


def try_model(folder, model_type):
    if not (recorded := recording(folder, model_type)):
        return []
    depth, kernels = recorded
    return [
        (f"{model_type}{' (one GEMM name)' * one}", outcome(trace_of(kernels, one_gemm_name=one), depth))
        for one in (False, True)
    ]


def main():
    from support.meta_recorder import MODEL_TYPES

    folder, totals = Path(sys.argv[1]), Counter()
    folder.mkdir(exist_ok=True)
    with Pool() as pool:
        for results in pool.imap(partial(try_model, folder), sys.argv[2:] or MODEL_TYPES):
            totals["models recorded" if results else "models that could not be recorded"] += 1
            for name, what in results:
                totals[f"traces {what}"] += 1
                if what != "labelled":
                    print(name, what, flush=True)
    print(*(f"{count:,} {what}" for what, count in totals.items()), sep="\n")
    return bool(totals["traces with a wrong label"])


if __name__ == "__main__":
    sys.exit(main())
