"""Put a known slowdown into one of two runs that otherwise differ only by noise, and see what --compare makes of it.

    python3 tests/random_slowdowns.py FIRST_SEED END_SEED

prints each case that falls short, and how often each property fails.
"""

import random
import sys
import tempfile
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from support.product import label
from synthetic import Capture, Model, generate, span_ns
from synthetic.trace import microseconds

PROPERTIES = ("labelled", "verdict", "cause", "layers", "size", "swapped", "same")
SIZE_TOLERANCE = 0.1


class Slowdown(NamedTuple):
    name: str  # a kernel's, or idle
    stage: str | None  # None where any will do
    layer_ids: list[int] | None
    step_ns: float
    moments_ns: list[int]  # at each, time stands still for `each_ns`
    each_ns: int


def random_setting(chance):
    model = Model(
        depth=chance.randint(6, 16),
        layout=chance.choice(["uniform", "moe", "dense_then_moe", "alternating", "hybrid"]),
        fused_norms=chance.random() < 0.7,
        shared_gemm_name=chance.random() < 0.2,
        communication=chance.random() < 0.3,
        shape_seed=chance.randrange(1000),
    )
    launch = chance.choice(["eager", "eager", "graph", "graph", "piecewise"])
    trains = launch == "eager" and chance.random() < 0.4
    capture = Capture(
        passes=(launch,) * chance.choice([1, 2, 3, 5, 8]),
        module_scopes=trains or chance.random() < 0.5,
        step_style=chance.choice(["none", "profiler"] if trains else ["none", "vllm", "sglang"]),
        noise=chance.choice([0.01, 0.02, 0.04]),
        training=trains,
        flows=False,
    )
    return model, capture


def stage_of(work):
    if work.role == "sample_copy":
        return None
    if work.role == "optimiser":
        return "optimizer"
    return "backward" if work.direction != "forward" else "sampling" if work.role.startswith("sample") else "forward"


def running_alone(trace):
    """Each kernel that overlaps no other, with the end of the work before it."""
    ends_ns = list(accumulate((work.end_ns for work in trace.work), max))
    for at, (work, following) in enumerate(pairwise([*trace.work, None])):
        if at and ends_ns[at - 1] < work.start_ns and (not following or work.end_ns <= following.start_ns):
            yield work, ends_ns[at - 1]


def random_slowdown(chance, trace, steps):
    """Of 4% to 50% of a step, in one kernel of all layers or of some, in one outside the layers, or in idle time."""
    where = chance.choice(["kernel", "layers", "stage", "idle"])
    alone = [pair for pair in running_alone(trace) if pair[0].role != "prepare"]
    inside = [pair for pair in alone if (pair[0].layer is None) == (where == "stage")]
    model, _ = chance.choice(inside)
    victims = [pair for pair in inside if (pair[0].name, pair[0].role) == (model.name, model.role)]
    victims = [pair for pair in victims if pair[0].direction == model.direction]
    layer_ids = None if where == "stage" else sorted({work.layer for work, _ in victims})
    if where in ("layers", "idle"):
        layer_ids = sorted(chance.sample(layer_ids, chance.randint(1, len(layer_ids))))
        victims = [pair for pair in victims if pair[0].layer in layer_ids]
    by_step = [[work for work in trace.work if trace.passes[work.pass_id].step == step] for step in range(steps)]
    step_ns = chance.choice([0.04, 0.1, 0.5]) * median(own[-1].end_ns - own[0].start_ns for own in by_step)
    moments_ns = [before_ns if where == "idle" else work.start_ns for work, before_ns in victims]
    cause = ("idle", None) if where == "idle" else (model.name, stage_of(model))
    return Slowdown(*cause, layer_ids, step_ns, moments_ns, round(step_ns * steps / len(victims)))


def retimed(trace, later):
    def moved(event):
        start_ns, end_ns = map(later, span_ns(event))
        length = {"dur": microseconds(end_ns - start_ns)} if "dur" in event else {}
        return event | {"ts": microseconds(start_ns)} | length

    work = [one._replace(start_ns=later(one.start_ns), end_ns=later(one.end_ns)) for one in trace.work]
    return replace(trace, events=[moved(event) if "ts" in event else event for event in trace.events], work=work)


def slowed(trace, slowdown):
    return retimed(trace, lambda time_ns: time_ns + slowdown.each_ns * bisect_left(slowdown.moments_ns, time_ns))


def with_steady_host(trace, chance):
    """The generator's host oversleeps by up to half a step. Here it takes 120 to 180 us between steps."""
    waits = [(a.end_ns, b.start_ns) for a, b in pairwise(trace.work) if b.start_ns - a.end_ns > 100_000]
    cuts = [
        (start_ns, end_ns, 1 - chance.uniform(120_000, 180_000) / (end_ns - start_ns)) for start_ns, end_ns in waits
    ]
    return retimed(trace, lambda ns: ns - sum(round(share * (min(ns, b) - a)) for a, b, share in cuts if ns > a))


def compared(base, new, depth):
    done = label(new, "--compare", base, "--tables-only", "--json", "--num-layers", depth)
    return None if done.code == 3 else done.succeeded().summary["compared"]


def failures(seed):
    """The properties that do not hold for this seed."""
    chance = random.Random(seed)
    model, capture = random_setting(chance)
    first, second = (with_steady_host(generate(model, capture, seed=2 * seed + side), chance) for side in (0, 1))
    slowdown = random_slowdown(chance, second, len(capture.passes))
    with tempfile.TemporaryDirectory() as folder:
        traces = first, second, slowed(second, slowdown)
        base, again, slow = (trace.write(Path(folder, f"{at}.json")) for at, trace in enumerate(traces))
        found, swapped, same = (compared(*pair, model.depth) for pair in ((base, slow), (slow, base), (base, again)))
    if not (found and swapped and same):
        return ["labelled"]
    cause, reverse = found["causes"][0], swapped["causes"][0]
    holds = {
        "verdict": found["verdict"] == "slower",
        "cause": cause["name"] == slowdown.name and slowdown.stage in (None, cause["stage"]),
        "layers": cause["layer_ids"] == slowdown.layer_ids,
        "size": abs(1000 * cause["change_us"] / slowdown.step_ns - 1) <= SIZE_TOLERANCE,
        "swapped": {found["verdict"], swapped["verdict"]} in ({"slower", "faster"}, {"same"})
        and (swapped["base_us"], swapped["us"], -reverse["change_us"])
        == (found["us"], found["base_us"], cause["change_us"])
        and all(reverse[key] == cause[key] for key in ("name", "stage", "layer_ids")),
        "same": same["verdict"] == "same",
    }
    return [name for name, does_hold in holds.items() if not does_hold]


def main():
    seeds, totals = range(int(sys.argv[1]), int(sys.argv[2])), Counter()
    for seed in seeds:
        if failed := failures(seed):
            totals.update(failed)
            print(seed, *failed, flush=True)
    print(*(f"{name} fails in {totals[name]} of {len(seeds)} cases" for name in PROPERTIES), sep="\n")


if __name__ == "__main__":
    main()
