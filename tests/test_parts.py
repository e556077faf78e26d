"""Attention and MLP, and the modules that show them."""

import pytest

from layertrack.analysis.parts import parts_by_order
from layertrack.evidence.names import Sign
from support.labels import labelled, row_metadata
from support.nested import attention, causal_lm, layers, mlp, module, record, with_paths
from support.product import compact_view, events_of
from support.timed import figures, saved
from synthetic import Capture, Model, generate, span_ns

LETTERS = {
    "N": Sign.NORM,
    "n": Sign.NORM_STEP,
    "G": Sign.GEMM,
    "A": Sign.ATTENTION,
    "S": Sign.SOFTMAX,
    "a": Sign.ACTIVATION,
    "C": Sign.COMMUNICATION,
    "R": Sign.ROUTING,
    "E": Sign.EXPERT_GEMM,
    "r": Sign.REDUCTION,
    "c": Sign.COPY,
    ".": Sign.NONE,
}


@pytest.mark.parametrize(
    "layer",
    [
        "NG.AGC|NGaGC",  # each part takes the norm before it and the collective after it
        "NGNN.AAG|NGREaE.",  # norms of queries and keys
        "NGAANG|NGaG",  # linear attention, with a gated norm before its projection
        "NGNGAG.G.|NGaG.",  # latent attention has two GEMMs after its kernel
        "NGAGN|NGaGN",  # a norm after each part too
        "cnn.n.GGG.AG.|cnn.n.GaG.G.",  # unfused norms
        "NGGGG.SGG.|NGaG.",  # attention by hand
        "rG.AG|rG.G",  # a compiler's names
        "GAGC|GaGC",  # the norm is fused into the collective
        "NG..G|NGaG",  # an attention kernel of unknown name
        "NGNG.G.G.|NGREE",
        "NGAAG|",  # Mamba alone
        "|NGaG",
    ],
)
def test_the_order_of_kernels_shows_the_split(layer):
    first, second = layer.split("|")
    assert parts_by_order([LETTERS[letter] for letter in first + second]) == ["attention"] * len(first) + ["mlp"] * len(
        second
    )


@pytest.mark.parametrize(
    "layer",
    ["NGAGGaG.", "NGGNGaG", ".AGNGaGNG", "aGNGAGNG", "NGAGNGaGNG", "NGaGGAG", "........"],
    ids=["parallel", "nothing mixes", "cut late", "cut in the MLP", "next layer's GEMM", "MLP first", "no names"],
)
def test_unknown_is_better_than_wrong(layer):
    signs = [LETTERS[letter] for letter in layer]
    assert parts_by_order(signs) == []


@pytest.mark.parametrize("layout", ["uniform", "moe", "hybrid", "alternating"])
@pytest.mark.parametrize(("launch", "source"), [("eager", "scopes"), ("graph", "inferred")])
def test_part_slices_lie_over_their_own_kernels(tmp_path, layout, launch, source):
    trace = generate(Model(depth=8, layout=layout, communication=True, head_norms=True), Capture(passes=(launch,) * 2))
    result = labelled(tmp_path, trace, "--parts", "--num-layers", 8)
    slices = [event for event in result.events if event.get("cat") == "layer_part"]
    assert {event["args"]["source"] for event in slices} == {source}
    assert [event["name"] for event in slices] == ["attention", "mlp"] * 16
    expected = {"attention": "attention", "out": "attention", "up": "mlp", "activation": "mlp"}
    for work in (work for work in trace.work if work.role in expected):
        (above,) = (event for event in slices if span_ns(event)[0] <= work.start_ns < span_ns(event)[1])
        assert (above["name"], above["args"]["layer_id"]) == (expected[work.role], work.layer)


def rows_from_the_top(events):
    names, order = row_metadata(events, "thread_name"), row_metadata(events, "thread_sort_index")
    used = {(event["pid"], event["tid"]) for event in events if event.get("cat", "").startswith(("layer_", "kernel"))}
    return [names[row] for row in sorted(used, key=order.get)]


def test_the_parts_take_one_row_under_the_guides_and_keep_it_when_compacted(tmp_path):
    result = labelled(tmp_path, generate(Model(depth=4), Capture()), "--parts")
    assert rows_from_the_top(result.events)[:2] == ["Layer guide", "Layer parts"]
    compacted = events_of(compact_view(result.output, name="compact.json"))
    assert rows_from_the_top(compacted) == ["Layer guide", "Layer parts", "GPU lane 1 (synthetic)"]


def test_nothing_is_drawn_where_nothing_shows_the_split(tmp_path):
    trace = generate(Model(depth=6, opaque_names=True), Capture(passes=("graph",) * 2))
    result = labelled(tmp_path, trace, "--parts", "--num-layers", 6)
    assert "Layer parts" not in rows_from_the_top(result.events)
    assert set(result.report["breakdown"][0]["kinds"][0]["parts"]) == {"unknown"}
    assert "--parts splits no layer" in result.done.stdout


def test_a_reference_gives_a_replay_its_parts_and_modules(tmp_path):
    model = Model(depth=4, opaque_names=True)
    reference = saved(tmp_path, generate(model, Capture(passes=("eager",))))
    found = figures(tmp_path, generate(model, Capture(passes=("graph",) * 2)), "--reference-trace", reference)
    kind = found["breakdown"][0]["kinds"][0]
    listed = [(kernel["part"], kernel["module"]) for kernel in kind["kernels"]]
    assert kind["parts_source"] == "reference"
    assert listed[:2] == [("attention", "RMSNorm"), ("attention", "Attention/Linear")]
    assert listed[-4:] == [("mlp", "RMSNorm"), ("mlp", "MLP/Linear"), ("mlp", "MLP"), ("mlp", "MLP/Linear")]


def test_a_kernels_own_path_gives_its_part_and_module(tmp_path):
    inside = {"input_layernorm": module("", "n"), "self_attn": attention(), "post_attention_layernorm": module("", "n")}
    inside["mlp"] = mlp()
    stack = [module("", *(with_paths(call, f"layers.{n}.{path}") for path, call in inside.items())) for n in range(4)]
    kind = figures(tmp_path, record(causal_lm(*layers(stack)), scopes=False))["breakdown"][0]["kinds"][0]
    assert [kernel["part"] for kernel in kind["kernels"]] == ["attention"] * 5 + ["mlp"] * 4
    assert list(dict.fromkeys(kernel["module"] for kernel in kind["kernels"])) == list(inside)
