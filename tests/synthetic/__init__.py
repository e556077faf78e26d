"""Seeded, synthetic, Kineto-shaped traces that know each kernel's true layer.

    trace = generate(Model(depth=8, layout="hybrid"), Capture(passes=("eager", "graph"), prefills=1), seed=1)
    trace = damage(trace, Damage(start=trace.index_of(pass_id=0, layer=3)))  # the capture opens in layer 3
    path = trace.write(folder / "TP-0.trace.json.gz")  # or .json
    trace.events, trace.work, trace.passes  # the events; the truth of each GPU event, and of each pass

    verdict = judge(trace, read_events(output))
    assert not verdict.faults  # no wrong number, no guide over no layer or across another pass
    assert not verdict.unlabelled and verdict.share >= 0.9

    case = random_case(seed)  # a random model, capture, damage and stated depth
    arguments = ["--trace", case.write(folder), *case.flags]
    case.has_a_whole_pass  # whether the true depth must give labels

    ranks = generate_ranks(Model(communication=True, slow_layer=3), Capture(), ranks=2, slow_rank=1)
    merged = merge(ranks)  # one file, as SGLang merges them

`options.py` lists every option. To regenerate the README's sample: `cd tests && python3 -m synthetic`.
"""

from .cases import Case, random_case
from .edits import damage, merge
from .engine import generate, generate_ranks
from .judge import Verdict, judge
from .options import Capture, Damage, Model
from .trace import Event, Pass, Trace, Work, read_events, span_ns

__all__ = [
    "Capture",
    "Case",
    "Damage",
    "Event",
    "Model",
    "Pass",
    "Trace",
    "Verdict",
    "Work",
    "damage",
    "generate",
    "generate_ranks",
    "judge",
    "merge",
    "random_case",
    "read_events",
    "span_ns",
]
