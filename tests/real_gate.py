"""A quick gate for the cadence method, on real traces with their layer scopes taken away.

    python3 tests/real_gate.py FOLDER [--record] [TRACE ...]

FOLDER holds the public traces that references/results.md lists. Each is tried whole, as kernels alone, at depths that
people state by mistake, and with seeded cuts and losses. A damaged copy may not number any kernel otherwise than the
whole trace does, and no count may be worse than in real_gate.json. --record rewrites that file.
"""

import gzip
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from layertrack.evidence.depth import Depth
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.trace.indexer import read_index

RECORD = Path(__file__).with_suffix(".json")
DAMAGED_COPIES, MOST_KERNELS = 12, 6000
HOST = ("cuda_runtime", "cuda_driver", "user_annotation")


def lean_events(path):
    """What cadence reads, up to a size that keeps the gate quick."""
    events = [e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if e["ph"] == "X"]
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    host = [e for e in events if e.get("cat") in HOST or e["name"].startswith("autograd::engine")]
    end = kernels[MOST_KERNELS]["ts"] if len(kernels) > 1.5 * MOST_KERNELS else float("inf")
    return [
        [e | {"args": {"correlation": e.get("args", {}).get("correlation")}} for e in own if e["ts"] < end]
        for own in (kernels, host)
    ]


def damaged(kernels, host, seed):
    chance = random.Random(seed)
    early, late = sorted(chance.sample(range(len(kernels)), 2))
    host = host if seed % 2 else []
    if seed % 6 < 2:
        return kernels[:early] + kernels[early + chance.choice((2, 15, 60, 400)) :] + host
    start, end = kernels[early]["ts"], kernels[late]["ts"] if seed % 6 < 4 else float("inf")
    return [e for e in kernels + host if start <= e["ts"] and e["ts"] + e["dur"] < end]


def indexed(events):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        path.write_text(json.dumps({"traceEvents": events}))
        return read_index(path)


def passes_at(index, depth):
    return decide(index, Request(index.gpus, [Depth(depth, "--num-layers")])).passes


def wrong_guides(passes, whole):
    truth = {e.start_ns: (p.direction, layer.layer_id) for p in whole for layer in p.layers for e in layer.work}
    return sum(
        2 * sum(truth.get(e.start_ns) == (p.direction, layer.layer_id) for e in layer.work) <= len(layer.work)
        for p in passes
        for layer in p.layers
    )


def measure(path, depth, other_counts):
    kernels, host = lean_events(path)
    index, alone = indexed(kernels + host), indexed(kernels)
    whole = passes_at(index, depth)
    copies = [passes_at(indexed(damaged(kernels, host, seed)), depth) for seed in range(DAMAGED_COPIES)]
    mistakes = {depth - 1, depth + 1, *other_counts}
    return {
        "passes": len(whole),
        "passes from kernels alone": len(bare := passes_at(alone, depth)),
        "passes in damaged copies": sum(map(len, copies)),
        "wrong guides": sum(wrong_guides(passes, whole) for passes in (bare, *copies) if whole),
        "wrong depths that fit": sum(bool(passes_at(each, wrong)) for wrong in mistakes for each in (index, alone)),
    }


def main():
    folder, *names = (argument for argument in sys.argv[1:] if argument != "--record")
    cases, totals, worse = json.loads(RECORD.read_text()), Counter(), 0
    for case in (case for case in cases if not names or case["trace"] in names):
        found = measure(Path(folder, f"{case['trace']}.json.gz"), case["depth"], case["other counts"])
        totals.update(found)
        for what, count in found.items():
            if count != (before := case.get(what, 0)):
                is_worse = (count > before) == what.startswith("wrong")
                worse += is_worse
                verdict = "WORSE" if is_worse else "better"
                print(f"{verdict}: {case['trace']}: {count} {what}, was {before}")
        case.update(found)
    print("; ".join(f"{count} {what}" for what, count in totals.items()))
    if "--record" in sys.argv:
        RECORD.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
        return 0
    return bool(worse)


if __name__ == "__main__":
    sys.exit(main())
