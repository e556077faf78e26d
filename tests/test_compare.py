"""--compare, on pairs of traces that differ in one known way."""

import json
import random

import pytest

from support.nested import Kernel, record
from support.product import compact_view, label, labelled_view
from support.timed import Model, kernels, run_of, saved
from synthetic import Capture, Damage, damage, generate
from synthetic import Model as Network


def compare(folder, base, new, *flags):
    base, new = (
        side if hasattr(side, "exists") else saved(folder, side, name)
        for side, name in ((base, "before.json"), (new, "after.json"))
    )
    return label(new, "--compare", base, "--tables-only", *flags)


def compared(folder, base, new, *flags):
    """Every comparison in this file must account for all of its difference."""
    found = compare(folder, base, new, "--json", *flags).succeeded().summary
    for entry in found["comparison"]:
        for side in ("base_", ""):
            own_us = sum(kernel[f"{side}us"] for kernel in entry["kernels"])
            assert own_us + entry[f"{side}idle_us"] == pytest.approx(entry[f"{side}wall_us"])
            assert sum(part[f"{side}us"] for part in entry["parts"].values()) == pytest.approx(own_us)
    for *rows, total in [one["rows"] for one in found["compared"]["budgets"]] + [
        entry["changes"] for entry in found["comparison"]
    ]:
        assert [sum(row[key] for row in rows) for key in ("base_us", "us")] == pytest.approx(
            [total["base_us"], total["us"]]
        )
    return found


def changes(entry):
    return [(k["base_name"], k["name"], k["status"]) for k in entry["kernels"] if k["status"] != "same"]


def with_kernels(**changed):
    return run_of(lambda _: kernels(**changed))


def noisy(seed, extra_us=0, passes=5):
    chance = random.Random(seed)
    return run_of(lambda _: kernels(gemm_256x32=chance.randint(85, 115) + extra_us), passes=passes, depth=16)


@pytest.mark.parametrize(
    ("changed", "expected", "words"),
    [
        ({}, [], "within the noise"),
        ({"gemm_256x32": 130}, [("gemm_256x32", "gemm_256x32", "changed")], "mostly in the MLP (+240.0 us)"),
        ({"gemm_64x16": [Kernel("gemm_32x8", us=9)]}, [("gemm_64x16", "gemm_32x8", "replaced")], "now gemm_32x8"),
        (
            {"rotary_embedding": [Kernel("fused_rope_store", us=6)], "store_kvcache": None},
            [("rotary_embedding", "fused_rope_store", "replaced"), ("store_kvcache", None, "removed")],
            "rotary_embedding + store_kvcache -> fused_rope_store (2 kernels became 1)",
        ),
        (
            {"gemm_64x16": [Kernel("gemm_64x16", us=20), Kernel("lora_shrink", us=15)]},
            [(None, "lora_shrink", "added")],
            "+120.0 us from the added lora_shrink",
        ),
        (
            {"store_kvcache": [Kernel("quantize", us=30)]},
            [("store_kvcache", None, "removed"), (None, "quantize", "added")],
            "store_kvcache (removed)",
        ),
        (
            {"rotary_embedding": [Kernel("store_kvcache", us=4)], "store_kvcache": [Kernel("rotary_embedding", us=6)]},
            [],
            "within the noise",
        ),
    ],
    ids=["itself", "slower", "another tile", "fusion", "added", "nothing in common", "another order"],
)
def test_one_change_in_every_layer(tmp_path, changed, expected, words):
    (entry,) = compared(tmp_path, run_of(), with_kernels(**changed))["comparison"]
    assert (changes(entry), entry["significant"]) == (expected, bool(expected))
    assert words in compare(tmp_path, run_of(), with_kernels(**changed)).stdout


def test_the_same_role_in_another_part_is_no_partner(tmp_path):
    base = with_kernels(gemm_64x32=[Kernel("gemm_64x32", us=40), Kernel("gemm_extra", us=9)])
    new = with_kernels(gemm_128x32=[Kernel("gemm_128x32", us=60), Kernel("matmul_more", us=9)])
    assert [status for *_, status in changes(compared(tmp_path, base, new)["comparison"][0])] == ["removed", "added"]


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_no_change_but_a_change_within_the_spread_of_one_kernel_is_found(tmp_path, seed):
    (same,) = compared(tmp_path, noisy(seed), noisy(100 + seed))["comparison"]
    (slower,) = compared(tmp_path, noisy(seed), noisy(100 + seed, extra_us=20))["comparison"]
    assert (same["significant"], changes(same)) == (False, [])
    assert (slower["significant"], changes(slower)) == (True, [("gemm_256x32", "gemm_256x32", "changed")])


def test_one_pass_is_said_to_be_all_there_is(tmp_path):
    assert "One pass is all there is" in compare(tmp_path, run_of(), run_of(passes=1)).stdout
    assert "One pass" not in compare(tmp_path, run_of(), run_of()).stdout


def test_a_change_in_a_few_layers_is_shown_for_those(tmp_path):
    found = compared(tmp_path, run_of(), run_of(lambda number: kernels(flash_fwd=150 if number in (2, 5) else 50)))
    few, rest = found["comparison"]
    assert (few["layer_ids"], few["significant"], changes(few)) == ([2, 5], True, [("flash_fwd",) * 2 + ("changed",)])
    assert (rest["layer_ids"], rest["significant"]) == ([0, 1, 3, 4, 6, 7], False)
    assert "mostly in attention (+200.0 us), in L2, L5" in found["compared"]["headline"]


def test_faster_layers_do_not_hide_a_slower_step(tmp_path):
    found = compared(tmp_path, run_of(), run_of(lambda _: kernels(gemm_256x32=80), head_us=4200))
    headline = found["compared"]["headline"]
    assert "(+3.84 ms" in headline
    assert "mostly in other GPU work outside the layers (+4.00 ms)" in headline
    assert "lm_head" in headline


def test_kinds_are_matched_by_their_layer_numbers(tmp_path):
    def alternating(number):
        return kernels(flash_fwd=[Kernel("sliding_attention", us=20)]) if number % 2 else kernels()

    entries = compared(tmp_path, run_of(), run_of(alternating))["comparison"]
    assert [(entry["layer_ids"], entry["significant"]) for entry in entries] == [
        ([1, 3, 5, 7], True),
        ([0, 2, 4, 6], False),
    ]


def steps(*names):
    model = Model()
    return record(*(model.one_pass(step=f"step[{name}]") for name in names))


def test_groups_go_with_their_phase_and_size_and_the_rest_is_named(tmp_path):
    found = compared(
        tmp_path, steps("DECODE bs=8", "DECODE bs=16", "EXTEND bs=1"), steps("DECODE bs=32", "DECODE bs=8")
    )
    assert [(entry["base_passes"], entry["passes"]) for entry in found["comparison"]] == [([0], [1])]
    before, after = found["compared"]["unmatched"]
    assert all(words in before for words in ("before.json", "decode, batch 16", "extend, batch 1"))
    assert "decode, batch 32" in after
    assert found["compared"]["warnings"] == []


def test_another_phase_is_never_compared(tmp_path):
    found = compared(tmp_path, steps("EXTEND bs=8"), steps("DECODE bs=8"), "--svg", tmp_path / "d.svg")
    assert (found["comparison"], found["compared"]["headline"][:20]) == ([], "Nothing was compared")


def test_another_batch_size_gpu_or_parallelism_is_warned_of_first(tmp_path):
    paths = []
    for batch, gpu, ranks in ((8, "H100", 4), (16, "B200", 8)):
        header = {"deviceProperties": [{"id": 0, "name": gpu}], "distributedInfo": {"rank": 0, "world_size": ranks}}
        paths.append(tmp_path / f"{gpu}.json")
        paths[-1].write_text(json.dumps({**header, "traceEvents": steps(f"DECODE bs={batch}").events}))
    assert compare(tmp_path, *paths).succeeded().stdout.splitlines()[:3] == [
        "Warning: The batch size differs: 8 before, 16 after.",
        "Warning: The GPU differs: H100 before, B200 after.",
        "Warning: The parallelism differs: 4 ranks before, 8 ranks after.",
    ]


def test_different_depths_are_refused_and_nothing_is_written(tmp_path):
    done = compare(tmp_path, run_of(depth=6), run_of(), "--markdown", tmp_path / "d.md")
    assert (done.code, (tmp_path / "d.md").exists()) == (3, False)
    assert "after.json (--trace) has 8 layers, and before.json (--compare) has 6" in done.stderr


@pytest.mark.parametrize(("depth", "about"), [(8, "before.json (--compare)"), (6, "after.json (--trace)")])
def test_a_refusal_says_which_file_it_is_about(tmp_path, depth, about):
    done = compare(tmp_path, run_of(depth=6), run_of(), "--num-layers", depth)
    assert (done.code, about in done.stderr.splitlines()[0]) == (3, True)


def test_an_unreadable_base_is_named(tmp_path):
    (tmp_path / "empty.json").touch()
    done = compare(tmp_path, tmp_path / "empty.json", run_of())
    assert (done.code, "empty.json (--compare): " in done.stderr) == (2, True)


@pytest.mark.parametrize("flags", [(), ("--max-gpu-lanes", 10, "--parts")])
def test_labelled_traces_compare_as_their_sources_do_and_need_no_depth(tmp_path, flags):
    capture = Capture(passes=("graph",) * 3, own_stream_overlap=0.3)
    networks = [Network(depth=6, communication=True, shape_seed=seed) for seed in (1, 2)]
    sources = [saved(tmp_path, generate(network, capture)) for network in networks]
    base, new = (labelled_view(source, "--num-layers", 6, *flags) for source in sources)
    expected = compared(tmp_path, *sources, "--num-layers", 6)["comparison"]
    assert compared(tmp_path, compact_view(base, name="twice.json"), new)["comparison"] == expected
    before = set(new.parent.iterdir())
    assert "No copy of the trace was written" in label(new, "--compare", base).succeeded().stdout
    assert set(new.parent.iterdir()) == before


def test_a_guide_in_doubt_is_not_compared(tmp_path):
    trace = generate(Network(depth=6), Capture(passes=("eager",)))
    found = compared(tmp_path, trace, damage(trace, Damage(lost=((trace.index_of(0, layer=2, role="up"), 1),))))
    assert [(entry["layer_ids"], entry["significant"]) for entry in found["comparison"]] == [([0, 1, 3, 4, 5], False)]
    assert found["compared"]["unmatched"] == ["Not compared: L2 (in doubt)."]
