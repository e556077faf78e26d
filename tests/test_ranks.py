"""Who comes last to the collectives, and which traces may be compared at all."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from layertrack.analysis.arrivals import ranks_of
from layertrack.analysis.ranks import compare_ranks
from layertrack.cli.folder_files import counterpart
from layertrack.errors import LayerTrackError
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.report.ranks import rank_keys, rank_lines
from layertrack.trace.indexer import read_index
from support.product import label

DEPTH, STEPS, LATE_US = 4, 4, 200
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


def capture(
    ranks=3, *, late=lambda rank, step, layer: 0, by="kernels", collective=ALL_REDUCE, start=1e6, early=None, after=0
):
    """Each rank's events. A collective ends 10 us after the last rank has come, on all of them at once.

    `late` gives microseconds; layer None is the embedding. Rank `early` launches its collectives ahead of time.
    So many exchanges of gradients come `after` the layers.
    """
    noise, events, now = random.Random(1), [[] for _ in range(ranks)], start

    def add(rank, category, name, begin, end):
        on_gpu = category == "kernel"
        row = {"pid": rank, "tid": 7} if on_gpu else {"pid": 100 + rank, "tid": 1}
        times = {"ts": round(begin, 3), "dur": round(end - begin, 3)}
        args = {"correlation": len(events[rank]) + (not on_gpu)}
        events[rank].append({"ph": "X", "cat": category, "name": name, **row, **times, "args": args})

    def launch(rank, name, begin, end):
        add(rank, "cuda_runtime", "cudaLaunchKernel", begin - 1, begin - 0.5)
        add(rank, "kernel", name, begin, end)

    for step in range(STEPS):
        opened = closed = now
        for layer in (None, *range(DEPTH), *["gradients"] * after):
            delays = [late(rank, step, layer) for rank in range(ranks)]
            arrivals = [now + 100 + noise.uniform(0, 2) + delay for delay in delays]
            end = max(arrivals) + 10
            for rank, (arrival, delay) in enumerate(zip(arrivals, delays, strict=True)):
                begin = now + 4 + delay * (by == "idle")
                launch(rank, {None: "embedding", "gradients": "scale"}.get(layer, "gemm"), begin, arrival)
                launch(rank, collective, begin + 2 if rank == early else arrival, end)
                module = "Embedding_0" if layer is None else f"Block_{layer}"
                if layer != "gradients":
                    add(rank, "python_function", f"nn.Module: {module}", now + 2, end - 2)
            now = end
            closed = closed if layer == "gradients" else now
        for rank in range(ranks):
            add(rank, "python_function", "nn.Module: Model_0", opened + 1, closed - 1)
            add(rank, "user_annotation", f"step[{'DECODE' if step else 'EXTEND'} bs=1]", opened + 0.5, now - 0.5)
        now += noise.uniform(50, 300)
    return events


def rank_one(rank, step, layer):
    return LATE_US * (rank == 1)


def shifted(events, us):
    return [{**event, "ts": round(event["ts"] + us, 3)} for event in events]


def write(folder, files, headers=None):
    for name, events in files.items():
        (folder / name).write_text(json.dumps({**(headers or {}).get(name, {}), "traceEvents": events}))


def compared(folder, files, headers=None, communication=None):
    """`files` maps names to events, or lists the ranks of one capture."""
    files = files if isinstance(files, dict) else {f"run-TP-{n}.json": own for n, own in enumerate(files)}
    write(folder, files, headers)
    ranks = []
    for name in files:
        index = read_index(folder / name)
        own = ranks_of(index, decide(index, Request(index.gpus)), communication)
        ranks += [replace(rank, name=name) for rank in own]
    comparison = compare_ranks(ranks)
    return rank_keys(comparison) | {"said": "\n".join(rank_lines(comparison))}


def blamed(found):
    return [(entry["rank"], entry["phase"], entry["cause"]) for entry in found["stragglers"]]


def peers(found):
    return sorted({tuple(entry["ranks"]) for entry in found["collective_waits"]})


@pytest.mark.parametrize("by", ["kernels", "idle"])
@pytest.mark.parametrize("early", [None, 1])
def test_who_how_long_and_why(tmp_path, by, early):
    found = compared(tmp_path, capture(late=rank_one, by=by, early=early))
    assert blamed(found) == [("run-TP-1.json", "decode", by), ("run-TP-1.json", "extend", by)]
    worst = found["stragglers"][0]
    assert (worst["came_last"], worst["collectives"], worst["last_share"]) == (15, 15, 1)
    extra = worst["extra_idle_us_per_pass" if by == "idle" else "extra_kernel_us_per_pass"]
    assert [worst["wait_us_per_pass"], extra] == pytest.approx([5 * LATE_US] * 2, rel=0.01)
    assert "run-TP-1.json comes last to 15 of 15" in found["said"]


def test_each_phase_has_its_own(tmp_path):
    found = compared(tmp_path, capture(late=lambda rank, step, layer: LATE_US * (rank == (2 if step else 0))))
    assert blamed(found) == [("run-TP-2.json", "decode", "kernels"), ("run-TP-0.json", "extend", "kernels")]


def test_a_step_that_starts_late_shows_before_the_first_layer(tmp_path):
    found = compared(
        tmp_path, capture(late=lambda rank, step, layer: LATE_US * (rank == 2 and layer is None), by="idle")
    )
    assert blamed(found) == [("run-TP-2.json", "decode", "idle")]


def test_collectives_between_the_passes_count_too(tmp_path):
    found = compared(tmp_path, capture(late=lambda *place: LATE_US * (place[::2] == (2, "gradients")), after=20))
    assert blamed(found) == [("run-TP-2.json", "decode", "kernels")]
    assert found["stragglers"][0]["wait_us_per_pass"] == pytest.approx(20 * LATE_US, rel=0.01)


def test_one_long_wait_is_called_one(tmp_path):
    found = compared(tmp_path, capture(late=lambda *place: 5000 * (place == (0, 2, 1)), by="idle"))
    assert "most of that is one wait of 5.00 ms" in found["said"]


@pytest.mark.parametrize("late_us", [0, LATE_US])
def test_ranks_that_take_turns_have_no_straggler(tmp_path, late_us):
    found = compared(tmp_path, capture(2, late=lambda rank, step, layer: late_us * (layer in (rank, rank + 2))))
    assert found["stragglers"] == []
    assert found["collective_waits"][0]["wait_us_per_pass"] == pytest.approx(4 * late_us, abs=6)
    assert "No straggler" in found["said"]


@pytest.mark.parametrize("offset_us", [0, -900, 3600e6])
def test_a_clock_that_is_off_and_a_capture_that_opens_later(tmp_path, offset_us):
    ranks = capture(late=lambda rank, step, layer: LATE_US * (rank == 1) * step)
    second_step = [event["ts"] for event in ranks[2] if event["name"].startswith("step")][1]
    ranks[2] = shifted([event for event in ranks[2] if event["ts"] >= second_step], offset_us)
    (only,) = compared(tmp_path, ranks)["stragglers"]
    assert (only["rank"], only["passes"], only["last_share"]) == ("run-TP-1.json", 3, 1)


def test_a_lost_collective_pairs_nothing_wrongly(tmp_path):
    ranks = capture(late=rank_one)
    ranks[0].remove([event for event in ranks[0] if event["name"] == ALL_REDUCE][-2])
    worst = compared(tmp_path, ranks)["stragglers"][0]
    assert (worst["passes"], worst["last_share"]) == (2, 1)


def test_a_pattern_names_an_unknown_exchange(tmp_path):
    ranks = capture(late=rank_one, collective="swap_tokens")
    unknown = compared(tmp_path, ranks)
    assert (unknown["stragglers"], "--communication-regex" in unknown["said"]) == ([], True)
    assert blamed(compared(tmp_path, ranks, communication=re.compile("swap")))[0][0] == "run-TP-1.json"


FIRST, SECOND = capture(2, late=rank_one), capture(2, start=61e6)


@pytest.mark.parametrize(
    "files",
    [
        {"a-TP-0.json": FIRST[0], "b-TP-0.json": SECOND[0]},
        {"a-TP-0.json": FIRST[0], "b-TP-1.json": SECOND[1]},
        {"a-TP-0.json": FIRST[0], "backup.json": FIRST[0]},
        {"a-TP-0.json": FIRST[0], "a-TP-0.trace.json": shifted(FIRST[0], 5)},
        {"before.json": FIRST[0], "after.json": SECOND[1]},
        {"bench_tp4.json": FIRST[0], "bench_tp8.json": SECOND[1]},
    ],
    ids=" ".join,
)
def test_what_is_never_compared(tmp_path, files):
    found = compared(tmp_path, files)
    assert (found["collective_waits"], found["slowest_ranks"]) == ([], [])
    assert "Not compared: " in found["said"]


@pytest.mark.parametrize("name", ["{c}-TP-{r}.json", "dp0_pp0_tp{r}_rank{r}.17{c}{r}.json", "host_10{r}.17{c}{r}.json"])
def test_each_capture_stands_alone(tmp_path, name):
    files = {name.format(c=c, r=r): own for c, ranks in enumerate((FIRST, SECOND)) for r, own in enumerate(ranks)}
    found = compared(tmp_path, files | {"copy of it.json": FIRST[1]})
    assert peers(found) == sorted([tuple(files)[:2], tuple(files)[2:]])
    assert {entry["rank"] for entry in found["stragglers"]} == {name.format(c=0, r=1)}
    assert len(found["ranks_not_compared"]) == 1


def test_the_header_overrules_a_name_that_only_looks_like_a_rank(tmp_path):
    files = {"lora_rank8.json": FIRST[0], "lora_rank16.json": SECOND[0]}
    assert peers(compared(tmp_path, files, {name: {"distributedInfo": {"rank": 0}} for name in files})) == []


def test_replicas_with_worlds_of_their_own_share_no_collective(tmp_path):
    files = {f"a-TP-{tp}-DP-{dp}.json": shifted(FIRST[tp], 7 * dp) for dp in (0, 1) for tp in (0, 1)}
    headers = {name: {"distributedInfo": {"rank": int(name[5]), "world_size": 2}} for name in files}
    assert peers(compared(tmp_path, files, headers)) == [tuple(files)[:2], tuple(files)[2:]]


def merged(ranks):
    return [{**event, "pid": f"[TP{n:02}] {event['pid']}"} for n, own in enumerate(ranks) for event in own]


def test_a_merged_file(tmp_path):
    write(tmp_path, {"merged.json": merged(capture(late=rank_one, collective="swap_tokens"))})
    found = label(tmp_path / "merged.json", "--check", "--json", "--communication-regex", "swap").succeeded().summary
    assert blamed(found)[0] == ("GPU [TP01] 1", "decode", "kernels")
    assert {row["slowest_rank"] for row in found["slowest_ranks"]} == {"GPU [TP01] 1"}


def test_a_folder_that_also_holds_the_merged_file(tmp_path):
    write(tmp_path, {"17-TP-0.json": FIRST[0], "17-TP-1.json": FIRST[1], "merged-17.json": merged(FIRST)})
    said = label(tmp_path, "--check").succeeded().stdout
    assert said.count("Straggler: 17-TP-1.json comes last") == said.count("Straggler") == 2
    assert "merged-17.json GPU [TP01] 1: it is a copy of 17-TP-1.json" in said
    assert re.search(r"17-TP-0.json: L0-L3.*a decode layer takes 30\d.\d us", said)


def test_a_folders_breakdown_is_the_stragglers(tmp_path):
    write(tmp_path, {"17-TP-0.json": FIRST[0], "17-TP-1.json": FIRST[1]})
    flags = "--tables-only", "--breakdown"
    said = label(tmp_path, *flags, "--csv", tmp_path / "t.csv").succeeded().stdout
    assert "In full for 17-TP-1.json" in said
    assert "Wrote each view" not in said
    assert {path.name for path in tmp_path.iterdir()} == {
        "17-TP-0.json",
        "17-TP-1.json",
        "t.17-TP-0.csv",
        "t.17-TP-1.csv",
    }
    traces = label(tmp_path, *flags, "--json").succeeded().summary["traces"]
    assert [(trace["status"], trace["breakdown"][0]["phase"]) for trace in traces] == [("measured", "decode")] * 2


def test_a_ranks_counterpart_in_another_runs_folder(tmp_path):
    write(tmp_path, {name: [] for name in ("1-TP-0-DECODE.json", "1-TP-0-EXTEND.json", "1-TP-1-DECODE.json")})
    assert counterpart(Path("2-TP-0-EXTEND.trace.json.gz"), tmp_path).name == "1-TP-0-EXTEND.json"
    with pytest.raises(LayerTrackError, match="no trace of this name or rank"):
        counterpart(Path("2-TP-2-DECODE.json"), tmp_path)


def test_two_runs_folders_are_compared_rank_by_rank(tmp_path):
    for run, ranks in (("1", SECOND), ("2", FIRST)):
        (tmp_path / run).mkdir()
        write(tmp_path / run, {f"{run}-TP-{n}.json": own for n, own in enumerate(ranks)})
    flags = "--compare", tmp_path / "1", "--markdown", tmp_path / "d.md", "--svg", tmp_path / "d.svg"
    traces = label(tmp_path / "2", *flags, "--tables-only", "--json").succeeded().summary["traces"]
    assert [trace["compared"]["base_file"] for trace in traces] == ["1-TP-0.json", "1-TP-1.json"]
    assert len(list(tmp_path.glob("d.2-TP-[01].*"))) == 4
