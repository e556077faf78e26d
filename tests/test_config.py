"""The depth in a config.json, as models spell it and people save it."""

import json

import pytest

from layertrack.errors import LayerTrackError
from layertrack.evidence.depth import stated_depths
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
    ],
    ids=str,
)
def test_spellings(tmp_path, content, expected):
    assert depths(config(tmp_path, content)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_as_editors_save_it(tmp_path, encoding, line_end):
    assert depths(config(tmp_path, TEXT.replace("\n", line_end).encode(encoding))) == [6]


@pytest.mark.parametrize(
    "name", ["config.json", "params.json", "transformer/config.json", "snapshots/ab12/config.json"]
)
def test_a_folder_is_searched(tmp_path, name):
    folder = tmp_path / "my model [v2] 模型"
    config(folder, {"n_layers": 6}, name)
    config(folder, {"n_layers": 9}, "generation_config.json")
    assert depths(folder) == [6]


def test_snapshots_that_disagree_are_not_chosen_between(tmp_path):
    for snapshot, layers in (("a", 6), ("b", 6)):
        config(tmp_path, {"n_layers": layers}, f"snapshots/{snapshot}/config.json")
    assert depths(tmp_path) == [6]
    config(tmp_path, {"n_layers": 12}, "snapshots/c/config.json")
    with pytest.raises(LayerTrackError, match=r"snapshots.*different depths"):
        depths(tmp_path)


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
