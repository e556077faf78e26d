"""Who comes last to the collectives, and which traces may be compared at all."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest

from layertrack.analysis.arrivals import ranks_of
from layertrack.analysis.figures import analyse
from layertrack.analysis.ranks import compare_ranks
from layertrack.cli.folder_files import candidates
from layertrack.cli.ranks import host_causes
from layertrack.evidence.request import Request
from layertrack.evidence.select import decide
from layertrack.report.ranks import RankWords
from layertrack.trace.indexer import read_index
from layertrack.view.guides import guide_rows
from support.product import label
from support.worlds import (
    ALL_REDUCE,
    DEPTH,
    GRADIENTS,
    LATE_US,
    STEPS,
    meet,
    merged,
    only_steps,
    shifted,
    slow,
    world,
    write,
    write_ranks,
)

DISPATCH = "void deep_ep::internode_ll::dispatch<4, 8, 4096>(void*)"
PASS_US = DEPTH * LATE_US


def compared(folder, communication=None):
    """In this process, which spares one for each rank."""
    ranks, indexes = [], {path.name: read_index(path) for path in candidates(folder)}
    for name, index in indexes.items():
        decision = decide(index, Request(index.gpus))
        figures = analyse(index, guide_rows(decision.passes), decision.left_out, None, communication)
        ranks += [replace(rank, name=name) for rank in ranks_of(index, figures, communication)]
    comparison = compare_ranks(ranks)
    topic = RankWords(comparison, host_causes(comparison, indexes.get)).topic()
    said = " ".join(sentence.text for sentence in topic.lead)
    return {**topic.keys, "said": said, "caveats": {caveat.label: caveat.text for caveat in topic.caveats}}


def of_ranks(folder, ranks, groups=None):
    return compared(write_ranks(folder, ranks, groups))


def of_files(folder, files, headers=None):
    write(folder, files, headers)
    return compared(folder)


def only_in_layers(ranks):
    if ranks[0].events[-1]["name"] == "flash_attn":
        meet(ranks)


def blamed(found):
    return [(entry["rank"], entry["phase"], entry["cause"]) for entry in found["stragglers"]]


def late_ranks(found):
    return {int(re.search(r"\d+", entry["rank"])[0]) for entry in found["stragglers"]}


def peers(found):
    return sorted({tuple(entry["ranks"]) for entry in found["collective_waits"]})


def groups_of(found):
    groups = (group for entry in found["collective_waits"] for group in entry["groups"])
    return {tuple(int(re.search(r"\d+", name)[0]) for name in group) for group in groups}


@pytest.mark.parametrize("by", ["kernels", "idle"])
def test_who_and_how_long(tmp_path, by):
    found = of_ranks(tmp_path, world(late=slow(1), by=by))
    assert blamed(found) == [("rank1.json", "decode", by), ("rank1.json", "extend", by)]
    worst = found["stragglers"][0]
    assert (worst["passes"], worst["collectives"]) == (STEPS - 1, (STEPS - 1) * (DEPTH + 2))
    assert worst["came_last"] >= (STEPS - 1) * DEPTH
    extra = worst["extra_idle_us_per_pass" if by == "idle" else "extra_kernel_us_per_pass"]
    assert [worst["wait_us_per_pass"], extra] == pytest.approx([PASS_US] * 2, rel=0.02)
    assert (found["ranks_verdict"], found["caveats"]) == ("late", {})


def test_the_operator_the_layers_and_the_pass(tmp_path):
    ranks = world(
        late=lambda rank, step, place: 300 * (rank == 2 and place in (2, 4)) + 900 * ((rank, step, place) == (2, 3, 4))
    )
    worst = of_ranks(tmp_path, ranks)["stragglers"][0]
    assert [(one["name"], one["kernel"]) for one in worst["operators"]] == [("attention", "flash_attn")]
    assert (worst["layer_ids"], worst["pass_index"], worst["layer_id"], worst["host"]) == ([2, 4], 3, 4, None)


@pytest.mark.parametrize("place", [3, "embedding"])
def test_the_hosts_frame_is_the_one_that_the_others_lack(tmp_path, place):
    """Before the embedding every rank spends longer in its scheduler than this one does in its own frame."""
    worst = of_ranks(tmp_path, world(late=lambda *at: 150 * (at[::2] == (2, place)), by="idle"))["stragglers"][0]
    assert (worst["rank"], worst["host"]["cause"]) == ("rank2.json", "engine.py(7): collect_garbage")
    assert worst["host"]["idle_us"] == pytest.approx(150, rel=0.02)


def test_each_phase_has_its_own(tmp_path):
    found = of_ranks(tmp_path, world(late=lambda rank, step, place: slow(2 if step else 0)(rank, step, place)))
    assert blamed(found) == [("rank2.json", "decode", "kernels"), ("rank0.json", "extend", "kernels")]


def test_a_prefills_last_collective_is_the_prefills(tmp_path):
    found = of_ranks(tmp_path, world(late=lambda *at: 2000 * (at == (1, 0, "head"))))
    assert blamed(found) == [("rank1.json", "extend", "kernels")]
    assert (found["stragglers"][0]["layer_id"], found["stragglers"][0]["layer_ids"]) == (None, [])


def test_one_long_wait_is_called_one(tmp_path):
    found = of_ranks(tmp_path, world(late=lambda *at: 5000 * (at == (0, 2, 1)), by="idle"))
    assert re.search(r"wait 5.0\d ms for it in one decode pass of 4", found["said"])


def test_a_long_capture_does_not_hide_one_bad_pass(tmp_path):
    found = of_ranks(tmp_path, world(2, late=lambda *at: 700 * (at == (0, 30, 1)), by="idle", steps=60))
    assert blamed(found) == [("rank0.json", "decode", "idle")]
    assert (found["stragglers"][0]["pass_index"], found["stragglers"][0]["layer_ids"]) == (30, [1])


def test_idle_time_before_a_pass_is_not_its_first_layers(tmp_path):
    ranks = world(late=lambda *at: 400 * (at[::2] == (2, "embedding")), by="idle", exchange=only_in_layers)
    worst = of_ranks(tmp_path, ranks)["stragglers"][0]
    assert (worst["rank"], worst["cause"], worst["layer_id"], worst["layer_ids"]) == ("rank2.json", "idle", 0, [])


@pytest.mark.parametrize("late_us", [0, LATE_US])
def test_ranks_that_take_turns_have_no_straggler(tmp_path, late_us):
    found = of_ranks(tmp_path, world(2, late=lambda rank, step, place: late_us * (place in (rank, rank + 2))))
    assert (found["stragglers"], found["ranks_verdict"]) == ([], "none")
    assert found["collective_waits"][0]["wait_us_per_pass"] == pytest.approx(4 * late_us, abs=40)
    assert ("No straggler" in found["said"], "ahead" in found["said"]) == (True, False)


def test_where_most_ranks_are_slow_the_one_that_waits_is_named(tmp_path):
    assert "rank2 is ahead of the rest, and waits 1.2" in of_ranks(tmp_path, world(4, late=slow(0, 1, 3)))["said"]


def test_the_ranks_of_one_slow_host_share_the_blame(tmp_path):
    found = of_ranks(tmp_path, world(9, late=slow(5, 6, 7, 8, us=12)))
    assert late_ranks(found) == {5, 6, 7, 8}


def grid(size, replicas):
    count = size * replicas
    return [tuple(range(at, at + size)) for at in range(0, count, size)] + [
        tuple(range(at, count, size)) for at in range(size)
    ]


@pytest.mark.parametrize(("size", "replicas", "late"), [(2, 2, 3), (3, 2, 1), (2, 3, 4), (2, 2, None)])
@pytest.mark.parametrize("known_from", ["kernels", "pg_config", "end times", "end times on other clocks"])
def test_a_delay_is_followed_across_groups(tmp_path, size, replicas, late, known_from):
    ranks = world(size, replicas, late=slow(late), across=GRADIENTS, states_group=known_from == "kernels")
    if known_from in ("pg_config", "end times on other clocks"):
        ranks = [shifted(events, 777 * number) for number, events in enumerate(ranks)]
    found = of_ranks(tmp_path, ranks, grid(size, replicas) if known_from == "pg_config" else None)
    assert (late_ranks(found), found["ranks_verdict"]) == (({late}, "late") if late else (set(), "none"))
    if late:
        # The gradients of every pair end when the late group comes, so end times alone cannot tell those pairs apart.
        assert groups_of(found) >= set(grid(size, replicas)[: None if known_from == "kernels" else replicas])
        assert found["stragglers"][0]["wait_us_per_pass"] == pytest.approx(PASS_US, rel=0.03)


def test_one_kernel_name_serves_two_groups(tmp_path):
    ranks = world(2, 2, late=lambda *at: 900 * (at[::2] == (3, "head")), across=ALL_REDUCE)
    assert late_ranks(of_ranks(tmp_path, ranks)) == {3}


def test_each_replica_has_its_own_late_rank(tmp_path):
    found = of_ranks(tmp_path, world(2, 3, late=lambda rank, *at: slow(0)(rank, *at) + slow(5, us=90)(rank, *at)))
    assert (late_ranks(found), groups_of(found)) == ({0, 5}, {(0, 1), (2, 3), (4, 5)})


def test_replicas_that_start_seconds_apart_are_one_capture(tmp_path):
    ranks = world(2, 2, starts_us=[0, 0, 9e6, 9e6])
    files = {f"dp{n // 2}_pp0_tp{n % 2}_rank{n}.17{n}.json": own for n, own in enumerate(ranks)}
    headers = {name: {"distributedInfo": {"rank": n, "world_size": 4}} for n, name in enumerate(files)}
    found = of_files(tmp_path, files, headers)
    assert (found["ranks_verdict"], found["caveats"], len(peers(found))) == ("none", {}, 2)


def test_groups_that_cannot_be_told_blame_nobody(tmp_path):
    """One rank from each of three replicas: the one whose peer is slow has the longest collectives."""
    found = of_ranks(tmp_path, world(2, 3, late=slow(1))[::2])
    assert (found["stragglers"], found["ranks_verdict"], list(found["caveats"])) == ([], "unknown", ["unpaired"])


def test_names_alone_do_not_make_short_collectives_a_fault(tmp_path):
    """TP-0 waits for a rank that is not here. TP-1 is from another job, and does the same work."""
    found = of_files(tmp_path, {"a-TP-0.json": world(2, late=slow(1, us=30))[0], "a-TP-1.json": world(2, seed=2)[1]})
    assert (found["stragglers"], found["ranks_verdict"], list(found["caveats"])) == ([], "unknown", ["held up"])


def test_a_rank_that_a_missing_one_holds_up_is_not_blamed(tmp_path):
    (write_ranks(tmp_path, world(2, 2, late=slow(3), across=GRADIENTS, states_group=True)) / "rank3.json").unlink()
    found = compared(tmp_path)
    assert (found["stragglers"], found["ranks_verdict"]) == ([], "unknown")
    assert found["collective_waits"][0]["held_up"] == ["rank2.json"]


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_wait_for_a_peers_profiler_is_in_no_figure(tmp_path, replicas):
    starts_us = [0, 2e6, 15e6, 4e6]
    ranks = world(4 // replicas, replicas, late=slow(1), starts_us=starts_us, across=GRADIENTS * (replicas > 1))
    found = of_ranks(tmp_path, ranks)
    assert late_ranks(found) == {1}
    assert max(entry["pass_us"] for entry in found["collective_waits"]) < 2 * PASS_US
    assert found["captures"][0]["start_wait_us"] > 10e6
    assert list(found["caveats"]) == ["start wait"]


def test_nor_is_it_where_that_collective_cannot_be_paired(tmp_path):
    ranks = world(starts_us=[0, 2e6, 2e6], exchange=only_in_layers)
    next(event for event in ranks[0] if event["name"] == ALL_REDUCE)["dur"] -= 100
    assert max(entry["pass_us"] for entry in of_ranks(tmp_path, ranks)["collective_waits"]) < PASS_US


@pytest.mark.parametrize("late", [None, 0])
def test_nor_are_the_waits_that_queue_behind_it(tmp_path, late):
    ends_us = [0]

    def in_the_background(ranks):
        """Only the exchange after the head holds the ranks up."""
        ends_us.append(max(ends_us[-1], *(rank.now for rank in ranks)) + 30)
        for rank in ranks:
            is_last = rank.events[-1]["name"] == "gemm_lm_head"
            rank.now += 2
            rank.add("kernel", GRADIENTS, max(rank.now, ends_us[-2] + 1), ends_us[-1], stream=20)
            rank.now = ends_us[-1] if is_last else rank.now

    found = of_ranks(tmp_path, world(late=slow(late, us=30), starts_us=[0, 3e6, 1e6], exchange=in_the_background))
    assert (late_ranks(found), list(found["caveats"])) == ({late} - {None}, ["start wait"])


@pytest.mark.parametrize("offset_us", [0, 15, -2900, 3600e6])
def test_only_the_steps_that_all_hold_are_paired(tmp_path, offset_us):
    ranks = world(late=slow(1), steps=9)
    ranks = [only_steps(ranks[0], 1, 7), only_steps(ranks[1], 2, 8), shifted(only_steps(ranks[2], 3, 9), offset_us)]
    found = of_ranks(tmp_path, ranks)
    assert [(entry["rank"], entry["passes"]) for entry in found["stragglers"]] == [("rank1.json", 4)]
    assert ("clocks differ" in found["caveats"]) == (offset_us > 1e6)


@pytest.mark.parametrize("groups", [None, []])
def test_ranks_that_share_no_step(tmp_path, groups):
    ranks = world(2, late=slow(1), steps=9)
    found = of_ranks(tmp_path, [only_steps(ranks[0], 1, 5), only_steps(ranks[1], 5, 9)], groups)
    assert (found["collective_waits"], found["ranks_verdict"]) == ([], "unknown")


def test_a_lost_collective_pairs_nothing_wrongly(tmp_path):
    ranks = world(late=slow(1))
    ranks[0].remove([event for event in ranks[0] if event["name"] == ALL_REDUCE][-3])
    found = of_ranks(tmp_path, ranks)
    assert (late_ranks(found), found["stragglers"][0]["passes"]) == ({1}, STEPS - 2)


def test_a_missing_rank_is_named_and_nobody_is_cleared(tmp_path):
    (write_ranks(tmp_path, world(4, late=slow(2))) / "rank2.json").unlink()
    found = compared(tmp_path)
    assert (found["ranks_verdict"], found["captures"][0]["missing_ranks"]) == ("unknown", [2])
    assert "rank 2 is not" in found["caveats"]["missing ranks"]
    assert "No straggler" not in found["said"]


def test_a_gap_in_the_names_shows_a_missing_rank(tmp_path):
    found = of_files(tmp_path, {f"run-TP-{n}.json": own for n, own in enumerate(world(4)) if n != 1})
    assert found["captures"][0]["missing_ranks"] == [1]


@pytest.mark.parametrize("groups", [None, []])
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_a_stale_file_is_named_and_not_compared(tmp_path, groups, seed):
    ranks = world(4, late=slow(2))
    ranks[3] = shifted(world(4, late=slow(2), seed=seed)[3], -60e6)
    found = of_ranks(tmp_path, ranks, groups)
    assert (late_ranks(found), peers(found)) == ({2}, [("rank0.json", "rank1.json", "rank2.json")])
    assert [entry["rank"] for entry in found["ranks_not_compared"]] == ["rank3.json"]
    assert "another capture" in found["caveats"]["not compared"]
    assert found["captures"][0]["missing_ranks"] == [3]


def test_what_a_larger_run_left_behind_does_not_lead(tmp_path):
    write_ranks(tmp_path, [shifted(events, -3600e6) for events in world(5, late=slow(3), seed=2)])
    found = of_ranks(tmp_path, world(2))
    assert (found["ranks_verdict"], list(found["caveats"])) == ("none", ["not compared"])
    assert [entry["rank"] for entry in found["ranks_not_compared"]] == ["rank2.json", "rank3.json", "rank4.json"]


def test_a_stale_last_rank_clears_nobody_though_nothing_gives_the_size(tmp_path):
    ranks = [*world(3, late=slow(2))[:2], shifted(world(3, seed=2)[2], -60e6)]
    assert of_files(tmp_path, {f"run-TP-{n}.json": own for n, own in enumerate(ranks)})["ranks_verdict"] == "unknown"


@pytest.mark.parametrize("late", [None, 1])
def test_a_send_waits_for_nobody(tmp_path, late):
    def much_less_to_send(ranks):
        for rank in ranks:
            rank.run(DISPATCH, 5 if rank.number == 2 else 40)
        meet(ranks, DISPATCH)

    found = of_ranks(tmp_path, world(late=slow(late), exchange=much_less_to_send), [])
    assert late_ranks(found) == {late} - {None}


def test_kernels_that_are_launched_early_are_not_charged_their_wait(tmp_path):
    """Each starts just after the one ahead of it, so a waiting rank's next kernel spans its whole wait."""
    ranks = world(late=slow(1))
    for events in ranks:
        kernels = [event for event in events if event["cat"] == "kernel"]
        for ahead, event in list(pairwise(kernels))[::-1]:
            if ALL_REDUCE in (ahead["name"], event["name"]) and event["name"] != "embedding":
                end, event["ts"] = event["ts"] + event["dur"], round(ahead["ts"] + 5, 3)
                event["dur"] = round(end - event["ts"], 3)
    found = of_ranks(tmp_path, ranks)
    assert late_ranks(found) == {1}
    assert {(row["slowest_rank"], row["ratio"] > 2) for row in found["slowest_ranks"]} == {("rank1.json", True)}


def test_a_wait_that_other_work_hides_costs_nothing(tmp_path):
    def beside(ranks):
        """Rank 1 starts its exchange 60 us after the others, who have 100 us of other work."""
        meet(ranks)
        end = ranks[0].now + 80
        for rank in ranks:
            rank.now += 2
            rank.launch(GRADIENTS, rank.now + 3 + 60 * (rank.number == 1), end, stream=20)
            rank.run("gemm_shared", 100)

    assert of_ranks(tmp_path, world(exchange=beside))["ranks_verdict"] == "none"


def test_work_beside_a_wait_counts_as_the_waiting_ranks_work(tmp_path):
    def beside(ranks):
        """The next 100 us of work run beside the exchange, and so hide that much of the wait."""
        end = max(rank.now for rank in ranks) + 120
        for rank in ranks:
            rank.now += 2
            rank.launch(GRADIENTS, rank.now, end, stream=20)
            rank.run("gemm_shared", 100)
            rank.now = end

    worst = of_ranks(tmp_path, world(late=slow(1), exchange=beside))["stragglers"][0]
    assert (worst["rank"], worst["extra_kernel_us_per_pass"]) == ("rank1.json", pytest.approx(PASS_US, rel=0.03))


def test_a_pattern_names_an_unknown_exchange(tmp_path):
    unknown = of_ranks(tmp_path, world(late=slow(1), exchange="swap_tokens"))
    assert (unknown["ranks_verdict"], "--communication-regex" in unknown["said"]) == ("unknown", True)
    assert late_ranks(compared(tmp_path, re.compile("swap"))) == {1}


@pytest.mark.parametrize(
    "stated", [{"world_size": 10**12, "pg_config": [{"ranks": []}]}, {"rank": -1, "pg_config": [3, {"ranks": [[0]]}]}]
)
def test_a_header_that_makes_no_sense_is_ignored(tmp_path, stated):
    files = {f"run-TP-{n}.json": own for n, own in enumerate(world(late=slow(1)))}
    found = of_files(tmp_path, files, {name: {"distributedInfo": stated} for name in files})
    assert (late_ranks(found), found["caveats"]) == ({1}, {})


FIRST, SECOND = world(2, late=slow(1)), world(2, starts_us=[60e6] * 2, seed=2)


@pytest.mark.parametrize(
    "files",
    [
        {"a-TP-0.json": FIRST[0], "b-TP-0.json": SECOND[0]},
        {"a-TP-0.json": FIRST[0], "b-TP-1.json": SECOND[1]},
        {"a-TP-0.json": FIRST[0], "a-TP-1.json": SECOND[1]},
        {"a-TP-0.json": FIRST[0], "backup.json": FIRST[0]},
        {"a-TP-0.json": FIRST[0], "a-TP-0.trace.json": shifted(FIRST[0], 5)},
        {"before.json": FIRST[0], "after.json": SECOND[1]},
        {"bench_tp4.json": FIRST[0], "bench_tp8.json": SECOND[1]},
    ],
    ids=" ".join,
)
def test_what_is_never_compared(tmp_path, files):
    found = of_files(tmp_path, files)
    assert (found["collective_waits"], found["slowest_ranks"], found["ranks_verdict"]) == ([], [], "unknown")
    assert "not compared" in found["caveats"]


@pytest.mark.parametrize("name", ["{c}-TP-{r}.json", "dp0_pp0_tp{r}_rank{r}.17{c}{r}.json", "host_10{r}.17{c}{r}.json"])
def test_each_capture_stands_alone(tmp_path, name):
    files = {name.format(c=c, r=r): own for c, ranks in enumerate((FIRST, SECOND)) for r, own in enumerate(ranks)}
    found = of_files(tmp_path, files | {"its copy, for a colleague.json": FIRST[1]})
    assert peers(found) == sorted([tuple(files)[:2], tuple(files)[2:]])
    assert {entry["rank"] for entry in found["stragglers"]} == {name.format(c=0, r=1)}
    assert len(found["ranks_not_compared"]) == 1


def test_the_header_overrules_a_name_that_only_looks_like_a_rank(tmp_path):
    files = {"lora_rank8.json": FIRST[0], "lora_rank16.json": SECOND[0]}
    assert peers(of_files(tmp_path, files, {name: {"distributedInfo": {"rank": 0}} for name in files})) == []


def test_replicas_with_worlds_of_their_own_share_no_collective(tmp_path):
    files = {f"a-TP-{tp}-DP-{dp}.json": shifted(FIRST[tp], 3 * dp) for dp in (0, 1) for tp in (0, 1)}
    headers = {name: {"distributedInfo": {"rank": int(name[5]), "world_size": 2}} for name in files}
    found = of_files(tmp_path, files, headers)
    assert (peers(found), found["caveats"]) == ([tuple(files)[:2], tuple(files)[2:]], {})


@pytest.mark.parametrize("states_group", [False, True])
def test_a_merged_file(tmp_path, states_group):
    ranks = world(2, 2, late=slow(3), by="idle", across=GRADIENTS, states_group=states_group)
    write(tmp_path, {"merged.json": merged(ranks)})
    found = label(tmp_path / "merged.json", "--check", "--json").succeeded().summary
    assert {(entry["rank"], entry["pid"]) for entry in found["stragglers"]} == {("GPU [TP03] 3", "[TP03] 3")}
    assert found["stragglers"][0]["host"]["cause"] == "engine.py(7): collect_garbage"
    assert any(sentence.startswith("TP03 is late") for sentence in found["answer"])


@pytest.mark.parametrize(("world_size", "verdict"), [(3, "none"), (4, "unknown")])
def test_a_merged_files_header_is_not_every_ranks(tmp_path, world_size, verdict):
    events = [event for own in world() for event in own]
    found = of_files(
        tmp_path, {"all.json": events}, {"all.json": {"distributedInfo": {"rank": 0, "world_size": world_size}}}
    )
    assert (found["ranks_verdict"], found["captures"][0]["missing_ranks"]) == (verdict, [])
