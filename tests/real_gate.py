"""A quick gate for the cadence method, on real traces with their layer scopes taken away.

    python3 tests/real_gate.py FOLDER [--record] [TRACE ...]

FOLDER holds the public traces that references/results.md lists. Each is tried whole, as kernels alone, at depths that
people state by mistake, and with seeded cuts and losses. No guide may differ from the truth, and no count may be worse
than in real_gate.json. --record rewrites the counts in that file.

The truth is worked out here from the undamaged file, without the product. It is the `module` scopes that the gate takes
away or, where a trace has none, kernels that run once in each layer: one of the attention and one of the MLP where
there are both, so that a shift by half a layer shows too. These landmarks are model-labelled.
"""

import gzip
import json
import random
import re
import sys
import tempfile
from bisect import bisect_right
from collections import Counter
from decimal import Decimal
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from layertrack.evidence.depth import Depth
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.trace.indexer import read_index

RECORD = Path(__file__).with_suffix(".json")
DAMAGED_COPIES, MOST_KERNELS = 12, 6000
HOST = ("cuda_runtime", "cuda_driver", "user_annotation")


def start_ns(event):
    return round(Decimal(str(event["ts"])) * 1000)


def truth_by_scopes(events, kernels, module, depth):
    """The first instances of the class are the stack's layers, in order. Any further ones are another tower's."""
    numbers = {f"nn.Module: {module}_{number}": number for number in range(depth)}
    scopes = sorted((e["ts"], e["ts"] + e["dur"], numbers[e["name"]]) for e in events if e["name"] in numbers)
    layer_of = {}
    for call in (e for e in events if e.get("cat") in HOST[:2]):
        at = bisect_right(scopes, call["ts"], key=lambda scope: scope[0])
        if at and call["ts"] < scopes[at - 1][1]:
            layer_of[call["args"].get("correlation")] = "forward", scopes[at - 1][2]
    return {start_ns(e): layer_of[e["args"]["correlation"]] for e in kernels if e["args"]["correlation"] in layer_of}


def truth_by_landmarks(kernels, stated, depth):
    truth, names = {}, {e["name"] for e in kernels}
    for direction, order in (("forward", range(depth)), ("backward", range(depth)[::-1])):
        for pattern in stated.get(direction, ()):
            matching = {name for name in names if re.search(pattern, name)}
            marks = [e for e in kernels if e["name"] in matching][stated.get(f"{direction} matches before", 0) :]
            assert marks and len(marks) % depth == 0, f"{pattern} matches {len(marks)} kernels"
            truth |= {start_ns(e): (direction, order[at % depth]) for at, e in enumerate(marks)}
    return truth


def lean_events(events, kernels):
    """What cadence reads, up to a size that keeps the gate quick."""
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


def wrong_guides(passes, truth):
    """A loss may take a guide's landmarks along, but a pass that has none at all is of something else."""
    wrong = 0
    for found in passes:
        known = [[truth[e.start_ns] for e in layer.work if e.start_ns in truth] for layer in found.layers]
        for layer, own in zip(found.layers, known, strict=True):
            wrong += 2 * own.count((found.direction, layer.layer_id)) <= len(own) if own else not any(known)
    return wrong


def measure(path, depth, other_counts, stated):
    events = [e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if e["ph"] == "X"]
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    if "module" in stated:
        truth = truth_by_scopes(events, kernels, stated["module"], depth)
    else:
        truth = truth_by_landmarks(kernels, stated, depth)
    kernels, host = lean_events(events, kernels)
    index, alone = indexed(kernels + host), indexed(kernels)
    whole = passes_at(index, depth)
    copies = [passes_at(indexed(damaged(kernels, host, seed)), depth) for seed in range(DAMAGED_COPIES)]
    mistakes = {depth - 1, depth + 1, *other_counts}
    return {
        "passes": len(whole),
        "passes from kernels alone": len(bare := passes_at(alone, depth)),
        "passes in damaged copies": sum(map(len, copies)),
        "wrong guides": sum(wrong_guides(passes, truth) for passes in (whole, bare, *copies)),
        "wrong depths that fit": sum(bool(passes_at(each, wrong)) for wrong in mistakes for each in (index, alone)),
    }


def main():
    folder, *names = (argument for argument in sys.argv[1:] if argument != "--record")
    cases, totals, worse = json.loads(RECORD.read_text()), Counter(), 0
    for case in (case for case in cases if not names or case["trace"] in names):
        found = measure(Path(folder, f"{case['trace']}.json.gz"), case["depth"], case["other counts"], case["truth"])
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
