"""The depth in a config.json, as models spell it and people save it."""

import json
import re
from pathlib import Path

import pytest

from layertrack.errors import LayerTrackError
from layertrack.evidence.config.stacks import anchor_depth, draft_depth, stated_depths
from support.product import LABEL, guides_of, labelled_view
from support.reading import error_from, saved
from synthetic import Capture, Model, generate

TEXT = '{\n  "_name_or_path": "café",\n  "time_step_limit": [0.0, Infinity],\n  "num_hidden_layers": 6\n}\n'


def depths(path):
    return [depth.layers for depth in stated_depths(None, path)]


def config(folder, content, name="config.json"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        *(({key: 6}, [6]) for key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks")),
        *(({"num_hidden_layers": value}, [6]) for value in ("6", " 6 ", 6.0, "6.0")),
        ({"num_hidden_layers": 6, "num_nextn_predict_layers": 1, "mtp_config": {"num_hidden_layers": 2}}, [6]),
        ({"num_hidden_layers": None, "text_config": {"num_hidden_layers": 6}}, [6]),
        ({"num_hidden_layers": -1, "n_layer": 6, "depth": "deep"}, [6]),
        ({"vision_config": {"depth": 3}, "text_config": {"num_hidden_layers": 6}}, [6, 3]),
        ({"vision_config": {"depth": 3}, "num_hidden_layers": 6}, [6, 3]),
        ({"thinker_config": {"audio_config": {"encoder_layers": 2}, "text_config": {"num_hidden_layers": 6}}}, [6, 2]),
        ({"encoder_layers": 3, "decoder_layers": 6}, [6, 3]),
        ({"layer_types": ["linear_attention", "full_attention"] * 3}, [6]),
        ({"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 6}, [6]),
        ({"hybrid_override_pattern": "M-M*M-"}, [6]),
        ({"num_layers": 6, "num_hidden_layers": 12}, [6]),
        ({"num_visual_blocks": 6}, [6]),
        ({"num_hidden_layers": 6, "adapter": {"num_layers": "all"}, "num_layers": "auto"}, [6]),
        ({"num_hidden_layers": 6, "text_config": {"num_hidden_layers": 6}}, [6]),
        ({"num_hidden_layers": 6, "decoder_layers": 6}, [6]),
    ],
    ids=str,
)
def test_spellings(tmp_path, content, expected):
    assert depths(config(tmp_path, content)) == expected


HALVES = [("encoder_layers", 6), ("decoder_layers", 6)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"decoder_layers": 6, "encoder_layers": 6}, HALVES),
        ({"num_hidden_layers": 6, "decoder_layers": 6, "encoder_layers": 6}, HALVES),
        ({"num_layers": 6, "num_decoder_layers": 6}, HALVES),
        ({"num_layers": 6, "is_encoder_decoder": True}, HALVES),
        ({"encoder_num_hidden_layers": 6, "decoder_num_hidden_layers": 6}, HALVES),
        ({"decoder": {"num_layers": 6}, "encoder": {"num_layers": 6}}, [("encoder", 6), ("decoder", 6)]),
        ({"num_hidden_layers": 6, "encoder_layers": 6, "decoder_layers": 2}, [("layers", 6), ("decoder_layers", 2)]),
        ({"num_layers": 6, "num_decoder_layers": 6, "architectures": ["T5EncoderModel"]}, [("layers", 6)]),
        ({"num_layers": 3, "num_single_layers": 6}, [("layers", 3), ("single_layers", 6)]),
        ({"num_mmdit_layers": 3, "num_single_dit_layers": 6}, [("layers", 3), ("single_layers", 6)]),
        ({"vision_config": {"depth": 6}, "text_config": {"n_layer": 6}}, [("layers", 6), ("vision", 6)]),
    ],
    ids=str,
)
def test_each_stack_has_a_name_of_its_own(tmp_path, content, expected):
    assert [(depth.stack, depth.layers) for depth in stated_depths(None, config(tmp_path, content))] == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"vision_config": {"depth": 3}, "n_layers": 6}, {6: False, 3: True}),
        ({"vision_config": {"vt_num_hidden_layers": 3}, "n_layers": 6}, {6: False, 3: True}),
        ({"vt_num_hidden_layers": 3, "n_layers": 6}, {6: False, 3: True}),
        (
            {"audio_config": {"encoder_layers": 3}, "talker": {"n_layers": 2}, "n_layers": 6},
            {6: False, 3: True, 2: False},
        ),
        (
            {"text_config": {"model_type": "llama"}, "vision_config": {"depth": 3}, "x": {"depth": 2}},
            {3: True, 2: True},
        ),
        ({"vision_config": {"depth": 3}}, {3: False}),
    ],
    ids=str,
)
def test_towers(tmp_path, content, expected):
    assert {depth.layers: depth.is_tower for depth in stated_depths(None, config(tmp_path, content))} == expected


def test_an_anchor_counts_both_kinds_of_block_and_no_tower(tmp_path):
    assert anchor_depth(stated_depths(None, config(tmp_path, {"num_layers": 3, "num_single_layers": 6}))).layers == 9
    towers = stated_depths(None, config(tmp_path, {"text_config": {}, "vision_config": {"depth": 3}}))
    with pytest.raises(LayerTrackError, match=r"language model's depth is not stated.*--num-layers"):
        anchor_depth(towers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_as_editors_save_it(tmp_path, encoding, line_end):
    assert depths(config(tmp_path, TEXT.replace("\n", line_end).encode(encoding))) == [6]


@pytest.mark.parametrize("name", ["config.json", "params.json", "transformer/config.json"])
@pytest.mark.parametrize("snapshot", ["", "snapshots/ab12/"])
def test_a_folder_is_searched(tmp_path, snapshot, name):
    folder = tmp_path / "my model [v2] 模型"
    config(folder, {"n_layers": 6}, snapshot + name)
    config(folder, {"n_layers": 9}, "generation_config.json")
    assert depths(folder) == [6]


def test_snapshots_that_disagree_are_not_chosen_between(tmp_path):
    for snapshot, layers in (("a", 6), ("b", 6)):
        config(tmp_path, {"n_layers": layers}, f"snapshots/{snapshot}/config.json")
    assert depths(tmp_path) == [6]
    config(tmp_path, {"n_layers": 12}, "snapshots/c/config.json")
    with pytest.raises(LayerTrackError, match=r"snapshots.*different depths"):
        depths(tmp_path)
    config(tmp_path, b"c\n", "refs/main")
    assert depths(tmp_path) == [12]


def test_a_pipelines_parts_are_stacks_of_their_own(tmp_path):
    index = config(tmp_path, {"_class_name": "Pipeline"}, "model_index.json")
    config(tmp_path, {"_name": "states no depth"})
    for part in ("text_encoder_2", "transformer"):
        config(tmp_path, {"num_layers": 6}, f"{part}/config.json")
    for given in (tmp_path, index):
        assert [depth.stack for depth in stated_depths(None, given)] == ["layers", "text_encoder_2"]


@pytest.mark.parametrize(
    ("variable", "cache"),
    [
        ("HF_HUB_CACHE", "."),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_a_models_name_is_looked_up_in_the_cache(tmp_path, monkeypatch, variable, cache):
    for name in ("HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in (variable, "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    config(tmp_path / cache, {"n_layers": 6}, "models--acme--chat-1.5/snapshots/ab12/config.json")
    (depth,) = stated_depths(None, Path("acme/chat-1.5"))
    assert (depth.layers, depth.source) == (6, "config.json of acme/chat-1.5 in the Hugging Face cache (n_layers)")
    with pytest.raises(LayerTrackError, match=re.escape(str(tmp_path / cache / "models--acme--other"))):
        depths(Path("acme/other"))
    config(tmp_path, {"n_layers": 9}, "acme/chat-1.5/config.json")
    assert depths(Path("acme/chat-1.5")) == [9]


def test_num_layers_wins_over_the_config(tmp_path):
    assert [depth.layers for depth in stated_depths(3, config(tmp_path, {"n_layers": 6}))] == [3]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        *(
            ({"num_hidden_layers": value}, "not a whole number")
            for value in ("six", "", 6.5, True, -6, "nan", "1_2", 10**400, 1e18)
        ),
        ({"num_hidden_layers": 0}, "states no depth"),
        ({"hidden_size": 64, "num_nextn_predict_layers": 1}, "states no depth"),
        (b'{"num_hidden_layers": 6, "num_hidden_layers": 12}', "num_hidden_layers twice"),
        ([6], "not a JSON object"),
        (b'{\n"num_hidden_layers": 6,\n}', "not valid JSON.*line"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_config_without_a_usable_depth(tmp_path, content, said):
    with pytest.raises(LayerTrackError, match=f"{said}.*--num-layers"):
        depths(config(tmp_path, content))


def test_from_the_command_line(tmp_path):
    source = saved(tmp_path, generate(Model(depth=6), Capture(passes=("graph",))).text().encode())
    assert "no config.json" in error_from(LABEL, source, "--config", tmp_path)
    assert "cannot read the config" in error_from(LABEL, source, "--config", tmp_path / "absent")
    config(tmp_path, b'\xef\xbb\xbf{\r\n"text_config": {"num_hidden_layers": "6"}\r\n}')
    assert [guide["name"] for guide in guides_of(labelled_view(source, "--config", tmp_path))] == [
        f"L{n}" for n in range(6)
    ]


@pytest.mark.parametrize(
    ("content", "as_draft", "as_target"),
    [
        ({"num_hidden_layers": 2}, 2, None),
        (
            {"speculators_config": {"algorithm": "eagle3"}, "transformer_layer_config": {"num_hidden_layers": 1}},
            1,
            None,
        ),
        ({"num_hidden_layers": 61, "num_nextn_predict_layers": 1}, 1, 1),
        ({"text_config": {"num_hidden_layers": 64, "mtp_num_hidden_layers": 2}}, 2, 2),
        ({"num_hidden_layers": 6, "num_nextn_predict_layers": 0}, 6, None),
    ],
    ids=str,
)
def test_a_drafts_depth(tmp_path, content, as_draft, as_target):
    path = config(tmp_path, content)
    assert draft_depth(None, path, None).layers == as_draft
    assert getattr(draft_depth(None, None, path), "layers", None) == as_target
    assert draft_depth(5, path, path).layers == 5


def test_a_bad_draft_config_names_its_own_flags(tmp_path):
    with pytest.raises(LayerTrackError, match=r"^--draft-config: .*states no depth.*--draft-layers"):
        draft_depth(None, config(tmp_path, {"hidden_size": 8}), None)
