"""Own time against its definition, instant by instant, and figures that must add up on any trace."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from layertrack.analysis.figures import analyse
from layertrack.analysis.ledger import Ledger
from layertrack.evidence.steps.timeline import Step, Timeline
from layertrack.trace.indexer import read_index
from support.labels import labelled
from support.nested import Kernel, causal_lm, layers, module, record
from synthetic import random_case

ALL_REDUCE = "ncclDevKernel_AllReduce"


def ledger_of(tmp_path, *kernels):
    index = read_index(record(*kernels).write(tmp_path / "trace.json"))
    return analyse(index, [], [], gpus=index.gpus).ledgers[index.gpus[0].pid]


def random_kernel(chance):
    name = chance.choice(["gemm", "rms_norm", "flash_fwd", ALL_REDUCE])
    return Kernel(name, us=chance.randint(0, 30), stream=chance.choice([7, 7, 8, 9]), gap_us=chance.randint(-25, 8))


def charged_instant_by_instant(work):
    """For each microsecond, the place that has it, or None."""
    streams = {event.stream: [other.name for other in work if other.stream == event.stream] for event in work}
    beside = {stream for stream, names in streams.items() if 2 * names.count(ALL_REDUCE) >= len(names)}

    def rank(place):
        communicates = work[place].name == ALL_REDUCE
        return communicates, communicates and work[place].stream in beside, place

    charged = {}
    for now_ns in range(work[0].start_ns, max(event.end_ns for event in work), 1000):
        oldest = {}
        for place, event in enumerate(work):
            if event.start_ns <= now_ns < event.end_ns:
                oldest.setdefault(event.stream, place)
        charged[now_ns] = min(oldest.values(), key=rank, default=None)
    return charged


@pytest.mark.parametrize(
    ("kernels", "own_us"),
    [
        ([Kernel("gemm", us=100), Kernel("norm", us=30, gap_us=-25)], [100, 5]),
        ([Kernel("gemm", us=100), Kernel("inside", us=10, stream=8, gap_us=-50)], [100, 0]),
        ([Kernel(ALL_REDUCE, us=100, stream=20), Kernel("gemm", us=60, gap_us=-90)], [40, 60]),
        ([Kernel(ALL_REDUCE, us=100), Kernel("norm", us=95, gap_us=-90)], [100, 5]),
    ],
    ids=["launched early", "beside an older kernel", "hidden communication", "waiting behind communication"],
)
def test_who_is_charged(tmp_path, kernels, own_us):
    assert [own_ns / 1000 for own_ns in ledger_of(tmp_path, *kernels).own_ns] == own_us


@pytest.mark.parametrize("seed", range(60))
def test_every_instant_is_charged_once(tmp_path, seed):
    chance = random.Random(seed)
    ledger = ledger_of(tmp_path, *(random_kernel(chance) for _ in range(25)))
    charged = Counter(charged_instant_by_instant(ledger.work).values())
    assert [own_ns // 1000 for own_ns in ledger.own_ns] == [charged[place] for place in range(25)]
    assert ledger.idle_in(ledger.whole()) // 1000 == charged[None]


@pytest.mark.parametrize("seed", range(40))
def test_work_that_crosses_a_steps_edge_is_shared_to_the_instant(tmp_path, seed):
    chance = random.Random(seed)
    (gpu,) = read_index(record(*(random_kernel(chance) for _ in range(25))).write(tmp_path / "trace.json")).gpus
    edges_ns = sorted({gpu.work[place].start_ns for place in (0, 5, 11, 12, 19, 24)})
    steps = [Step(range(0), start, end, None, False, "decode", None) for start, end in pairwise(edges_ns)]
    ledger = Ledger(gpu, [], Timeline(steps, bytes(25), []))
    charged = charged_instant_by_instant(gpu.work)
    for span in map(ledger.span_of, steps):
        found = Counter({entry.place: entry.own_ns // 1000 for entry in ledger.entries(span)})
        found[None] = sum(gap.end_ns - gap.start_ns for gap in ledger.gaps(span)) // 1000
        assert found == Counter(charged[now_ns] for now_ns in range(span.start_ns, span.end_ns, 1000))
        assert sum(stage.own_ns for stage in ledger.stages(span)) + ledger.idle_in(span) == span.length_ns


def assert_adds_up(report):
    assert report["breakdown"]
    for group in report["breakdown"]:
        for kind in group["kinds"]:
            own_us = [kernel["own_us"] for kernel in kind["kernels"]]
            assert sum(own_us) + kind["idle_us"] == pytest.approx(kind["wall_us"], abs=1e-6)
            assert sum(kind["parts"].values()) == pytest.approx(sum(own_us), abs=1e-6)
            assert all(0 <= kernel["own_us"] <= kernel["duration_us"] for kernel in kind["kernels"])
        if step := group["step"]:
            terms = [step["layers_us"], step["outside_busy_us"], step["outside_idle_us"]]
            assert min(terms) >= 0
            assert sum(terms) == pytest.approx(step["total_us"], abs=1e-6)
    for like in report["steps"]:
        stages_us = sum(stage["own_us"] for stage in like["stages"])
        assert stages_us + like["idle_us"] == pytest.approx(like["total_us"], abs=1e-6)
        assert sum(cause["idle_us"] for cause in like["idle_causes"]) == pytest.approx(like["idle_us"], abs=1e-6)
        assert like["min_us"] - 0.01 <= like["total_us"] <= like["max_us"]
    for group in report["layer_groups"]:
        assert all(0 < outlier["cause_excess_us"] <= outlier["excess_us"] for outlier in group["outliers"])


@pytest.mark.parametrize("seed", range(30))
def test_layers_of_tangled_kernels_add_up(tmp_path, seed):
    """Layers stay apart here, so each one's own times and idle are its guide, to the nanosecond."""
    chance = random.Random(seed)
    first = Kernel("rms_norm", us=30, gap_us=4)
    stack = [module("Block", first, *(random_kernel(chance) for _ in range(6))) for _ in range(5)]
    model = causal_lm(*layers(stack))
    report = labelled(tmp_path, record(model, model, model)).report
    assert_adds_up(report)
    for layer in report["layers"]:
        if not layer["doubt"]:
            own_us = sum(filter(None, layer["own_us"])) + layer["other_own_us"]
            assert own_us + layer["own_idle_us"] == pytest.approx(layer["wall_us"], abs=1e-6)
    starts_us = [layer["start_us"] for layer in report["layers"] if layer["layer_id"] == 0]
    step = report["breakdown"][0]["step"]
    assert step["total_us"] == starts_us[1] - starts_us[0]
    assert step["outside_busy_us"] == sum(work["us"] for work in step["outside"]) >= 30


def test_random_captures_add_up(tmp_path):
    results = [labelled(tmp_path, case.trace, *case.flags) for case in map(random_case, range(16))]
    reports = [result.report for result in results if result.done.code != 3]
    assert len(reports) >= 5
    for report in reports:
        assert_adds_up(report)
