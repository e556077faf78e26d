"""--compare's typical layers, on pairs of traces that differ in one known way, and its inputs."""

import random

import pytest

from support.compared import compare, compared, said
from support.nested import Kernel
from support.product import compact_view, label, labelled_view
from support.timed import kernels, run_of, saved
from synthetic import Capture, Damage, damage, generate
from synthetic import Model as Network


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
        ({"gemm_256x32": 130}, [("gemm_256x32", "gemm_256x32", "changed")], "Above all: up +240.0 us."),
        (
            {"gemm_64x16": [Kernel("gemm_32x8", us=9)]},
            [("gemm_64x16", "gemm_32x8", "replaced")],
            "-88.0 us in L0-L7: gemm_64x16 -> gemm_32x8",
        ),
        (
            {"rotary_embedding": [Kernel("fused_rope_store", us=6)], "store_kvcache": None},
            [("rotary_embedding", "fused_rope_store", "replaced"), ("store_kvcache", None, "removed")],
            "2 kernels replaced by fused_rope_store",
        ),
        (
            {"gemm_64x16": [Kernel("gemm_64x16", us=20), Kernel("lora_shrink", us=15)]},
            [(None, "lora_shrink", "added")],
            "+120.0 us in L0-L7: lora_shrink (added)",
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
    assert words in said(tmp_path, run_of(), with_kernels(**changed))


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


def test_the_table_gives_each_change_its_part_and_its_number_in_the_picture(tmp_path):
    new = with_kernels(rotary_embedding=[Kernel("fused_rope_store", us=6)], store_kvcache=None, gemm_256x32=130)
    rows = compared(tmp_path, run_of(), new)["comparison"][0]["changes"]
    assert [(row["number"], row["part"]) for row in rows[:2]] == [("3,4 -> 3", "attention"), ("8 -> 7", "MLP")]


def test_grids_tell_namesakes_apart(tmp_path):
    def run(*times_us):
        recording = with_kernels(gemm_64x32=[Kernel("gemm_twin", us=us) for us in times_us])
        for event in (event for event in recording.events if event["name"] == "gemm_twin"):
            event["args"]["grid"] = [4 if event["dur"] in (40, 60) else 8, 1, 1]
        return recording

    (entry,) = compared(tmp_path, run(40, 55), run(55, 60))["comparison"]
    twins = [(kernel["base_us"], kernel["us"]) for kernel in entry["kernels"] if kernel["name"] == "gemm_twin"]
    assert twins == [(55, 55), (40, 60)]


@pytest.mark.parametrize("slow", [[2, 5], [4, 5, 6, 7]])
def test_layers_that_changed_otherwise_than_the_rest_get_a_table_of_their_own(tmp_path, slow):
    found = compared(tmp_path, run_of(), run_of(lambda number: kernels(flash_fwd=150 if number in slow else 50)))
    few, rest = found["comparison"]
    assert (few["layer_ids"], few["significant"], changes(few)) == (slow, True, [("flash_fwd",) * 2 + ("changed",)])
    assert (len(rest["layer_ids"]), rest["significant"]) == (8 - len(slow), False)


def test_kinds_are_matched_by_their_layer_numbers(tmp_path):
    def alternating(number):
        return kernels(flash_fwd=[Kernel("sliding_attention", us=20)]) if number % 2 else kernels()

    entries = compared(tmp_path, run_of(), run_of(alternating))["comparison"]
    assert [(entry["layer_ids"], entry["significant"]) for entry in entries] == [
        ([1, 3, 5, 7], True),
        ([0, 2, 4, 6], False),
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
    assert found["compared"]["unmatched"] == ["In no typical layer: L2 (in doubt)."]
    assert found["compared"]["verdict"] == "same"
