"""The kinds of layer that a config states, and what the trace makes of them."""

import json

import pytest

from layertrack.errors import Refusal
from layertrack.evidence.config.stacks import main_depth, stated_depths
from layertrack.evidence.kinds import apply_stated_kinds
from layertrack.evidence.model import Layer, Pass
from layertrack.evidence.request import Request
from layertrack.trace.index import GpuEvent
from support.product import label
from synthetic import Capture, Model, generate

NAMES = {
    "F": "full attention",
    "S": "sliding attention",
    "L": "linear attention",
    "A": "attention",
    "M": "Mamba",
    "I": "compressed attention with an indexer",
    "H": "heavily compressed attention",
    "d": "dense MLP",
    "e": "MoE",
    "h": "hash MoE",
}


def names(letters):
    return [", ".join(NAMES[letter] for letter in word) for word in letters.split()]


def stated(tmp_path, **fields):
    (path := tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 4, **fields}))
    return stated_depths(None, path)


@pytest.mark.parametrize(
    ("fields", "letters"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, "S F S F"),
        ({"full_attention_interval": 4, "decoder_sparse_step": 1}, "Le Le Le Fe"),
        ({"full_attention_interval": 4, "layer_types": ["full_attention", "linear_attention"] * 2}, "F L F L"),
        ({"mlp_layer_types": ["dense", "hash_moe", "sparse", "moe"]}, "d h e e"),
        ({"first_k_dense_replace": 1, "moe_layer_freq": 1}, "d e e e"),
        ({"first_k_dense_replace": "1", "moe_layer_freq": 2.0}, "d d e d"),
        ({"moe_layer_freq": [0, 0, 1, 1]}, "d d e e"),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [1]}, "d d d e"),
        ({"interleave_moe_layer_step": 2}, "d e d e"),
        (
            {"attn_layer_period": 4, "attn_layer_offset": 2, "expert_layer_period": 2, "expert_layer_offset": 1},
            "Md Me Ad Me",
        ),
        ({"compress_ratios": [0, 4, 128, 4, 0]}, "S I H I"),
        ({"linear_attn_config": {"kda_layers": [1, 2, 4], "full_attn_layers": [3]}}, "L L F L"),
        ({"layers_block_type": ["mamba", "attention"] * 2}, "M A M A"),
        ({"layer_types": ["full_attention"] * 4}, ""),
        ({"first_k_dense_replace": 1, "n_routed_experts": None}, ""),
        ({"expert_layer_period": 2, "expert_layer_offset": 1, "num_experts": 1}, ""),
        ({"model_type": "zamba", "attn_layer_period": 2, "attn_layer_offset": 0}, ""),
        ({"layer_types": ["mamba", "attention"], "moe_layer_freq": [0, None, 1, 1], "decoder_sparse_step": 0}, ""),
        ({"hybrid_override_pattern": "M?M*", "layer_types": [1, 2, {}, []], "linear_attn_config": 3}, ""),
    ],
    ids=str,
)
def test_fields(tmp_path, fields, letters):
    (depth,) = stated(tmp_path, **fields)
    assert ([kind.name for kind in depth.kinds], depth.one_block_a_layer) == (names(letters), False)


@pytest.mark.parametrize(
    "fields",
    [{"hybrid_override_pattern": "M*-E"}, {"layers_block_type": ["mamba", "attention", "mlp", "moe"]}],
    ids=str,
)
def test_one_block_a_layer(tmp_path, fields):
    (depth,) = stated(tmp_path, **fields)
    assert depth.one_block_a_layer
    assert [kind.family for kind in depth.kinds] == ["recurrent", "attention", "mlp", "moe"]


def ran(kernels, *, first=0, stack="layers", method="cadence", ns=10):
    """One letter for each layer: the name of its kernel."""
    work = [
        GpuEvent(at * ns, (at + 1) * ns, name, 0, 7, "kernel", at, 0, 0, 0, 0, 0) for at, name in enumerate(kernels)
    ]
    return Pass(0, stack, method, [Layer.around(first + at, [e]) for at, e in enumerate(work)], len(kernels), "")


def named(depths, *passes, first_layer=None):
    apply_stated_kinds(list(passes), Request([], depths, first_layer, configured=main_depth(depths)))
    return [[layer.kind_name for layer in found.layers if layer.kind_name] for found in passes]


@pytest.fixture
def hybrid(tmp_path):
    return stated(tmp_path, full_attention_interval=4)


@pytest.mark.parametrize("kernels", ["aaab", "abac"])
def test_a_trace_may_show_more_differences_than_the_config(hybrid, kernels):
    assert named(hybrid, ran(kernels)) == [names("L L L F")]


@pytest.mark.parametrize("kernels", ["aaaa", "baaa", "abab", [f"triton_poi_fused_mul_{n}" for n in range(4)]])
def test_two_families_cannot_run_the_same_kernels(hybrid, kernels):
    with pytest.raises(
        Refusal, match=r"L0, L1, L2 \(linear attention\) from L3 \(full attention\).*another model's config"
    ):
        named(hybrid, ran(kernels))


def test_kernels_that_only_some_layers_run_tell_no_families_apart(tmp_path):
    with pytest.raises(Refusal, match="no kernel tells"):
        named(stated(tmp_path, full_attention_interval=2), ran("abcd"))


def test_one_family_may(tmp_path):
    depths = stated(tmp_path, layer_types=["sliding_attention", "full_attention"] * 2)
    assert named(depths, ran("aaaa")) == [names("S F S F")]


def test_unknown_words_are_one_family(tmp_path):
    depths = stated(tmp_path, layer_types=["hybrid_sliding", "hybrid"] * 2)
    assert named(depths, ran("aaaa")) == [["hybrid sliding", "hybrid"] * 2]


def test_what_proves_nothing(hybrid):
    assert named(hybrid, ran("aaaa"), ran("aaab")) == [names("L L L F")] * 2
    assert named(hybrid, ran("aaaa", method="anchor")) == [[]]
    in_doubt = ran("aaaa")
    in_doubt.layers[3].doubt = "records are missing"
    assert named(hybrid, in_doubt) == [names("L L L F")]


def test_a_stage_is_held_against_its_own_share(hybrid):
    assert named(hybrid, ran("ab", first=2), first_layer=2) == [names("L F")]
    assert named(hybrid, ran("aa"), ran("vvv", stack="vision", ns=1), first_layer=0) == [names("L L"), []]
    assert named(hybrid, ran("aa")) == [[]]
    with pytest.raises(Refusal, match="--first-layer is wrong"):
        named(hybrid, ran("aa", first=2), first_layer=2)


def test_a_tower_of_the_same_depth_takes_no_names(tmp_path):
    tower = ran("vvvv", stack="vision")
    depths = stated(tmp_path, full_attention_interval=4, vision_config={"depth": 4})
    assert named(depths, tower, ran("aaab")) == [[], names("L L L F")]
    assert named(depths, tower) == [[]]
    assert named(stated(tmp_path, decoder_sparse_step=1, vision_config={"depth": 4}), tower) == [[]]


@pytest.mark.parametrize(
    "capture", [Capture(), Capture(passes=("graph",) * 2, module_scopes=False)], ids=["scopes", "graph"]
)
@pytest.mark.parametrize(("interval", "code"), [(4, 0), (2, 3), (8, 3)])
def test_from_the_command_line(tmp_path, capture, interval, code):
    source = generate(Model(depth=8, layout="hybrid", hybrid_period=4), capture).write(tmp_path / "trace.json")
    stated(tmp_path, num_hidden_layers=8, full_attention_interval=interval)
    done = label(source, "--config", tmp_path, "--check")
    assert (done.code, "another model's config" in done.stderr) == (code, code == 3)
