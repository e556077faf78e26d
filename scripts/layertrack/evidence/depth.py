"""The depth that the user states, by --num-layers or a Hugging Face config."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layertrack.errors import LayerTrackError

# In order of trust. Extra prediction layers (num_nextn_predict_layers, mtp_*) are deliberately absent.
_COUNT_KEYS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_layer", "depth", "layers"),
    *("num_transformer_layers", "num_blocks", "n_blocks"),
)
_TOWER_KEYS = ("decoder_layers", "num_decoder_layers", "encoder_layers", "num_encoder_layers")
_LIST_KEYS = ("layer_types", "layers_block_type", "block_configs", "attention_layers", "hybrid_override_pattern")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_PREDICTION_SECTIONS = ("mtp", "nextn", "draft", "eagle", "speculat", "quantization")
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:\.0*)?")
_LARGEST_CONFIG_BYTES = 16 << 20
_INSTEAD = "Pass the model's config.json or its folder, or --num-layers in its place."


@dataclass(frozen=True)
class LayerKind:
    name: str  # "full attention", "linear attention, MoE"
    family: str  # layers of two families cannot run the same kernels; layers of one family may still differ


@dataclass(frozen=True)
class Depth:
    layers: int
    source: str  # as a phrase: "--num-layers", "config.json (text_config.num_hidden_layers)"
    stack: str = "layers"
    from_config: bool = False
    is_tower: bool = False  # a vision or audio stack beside the model's main one
    kinds: tuple[LayerKind, ...] = ()  # one for each layer, where the config states them
    one_block_a_layer: bool = False  # each layer is attention, Mamba or an MLP alone, as in Nemotron-H


def stated_depths(num_layers: int | None, config: Path | None) -> list[Depth]:
    """The main stack first. --num-layers wins, since a pipeline stage is shallower than its config."""
    configured = _config_depths(config) if config else []
    return [Depth(num_layers, "--num-layers")] if num_layers else configured


def _config_depths(given: Path) -> list[Depth]:
    paths = [given]
    if given.is_dir():
        # A diffusers pipeline keeps one config for each part; a hub cache keeps it under a snapshot.
        nested = [*given.glob("transformer/config.json"), *sorted(given.glob("text_encoder*/config.json"))]
        paths = [*given.glob("config.json")] or [*given.glob("params.json")] or nested
        paths = paths or _snapshot_config(given)
        if not paths:
            raise LayerTrackError(f"there is no config.json in {given}. {_INSTEAD}")
    depths: dict[int, Depth] = {}
    for path in paths:
        for key, layers in _section_depths(_load(path), ""):
            stack = (key.rpartition(".")[0] or key).removesuffix("_config") if depths else "layers"
            stack = path.parent.name if depths and path != paths[0] else stack
            depths.setdefault(layers, Depth(layers, f"{path.name} ({key})", stack, from_config=True))
    if not depths:
        raise LayerTrackError(f"{paths[0]} states no depth (num_hidden_layers or the like). {_INSTEAD}")
    return list(depths.values())


def _snapshot_config(cache: Path) -> list[Path]:
    paths = sorted(cache.glob("snapshots/*/config.json"))
    if len({frozenset(layers for _, layers in _section_depths(_load(path), "")) for path in paths}) > 1:
        raise LayerTrackError(f"the snapshots in {cache} state different depths. Pass the folder of the one that ran.")
    return paths[:1]


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_CONFIG_BYTES)
        # The keys that matter are ASCII, so text in a legacy encoding does no harm.
        config = json.loads(data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=_section)
    except OSError as error:
        raise LayerTrackError(f"cannot read the config {path}: {error.strerror}. {_INSTEAD}") from None
    except (ValueError, RecursionError) as error:
        raise LayerTrackError(f"the config {path} is not valid JSON: {error}. {_INSTEAD}") from None
    if not isinstance(config, dict):
        raise LayerTrackError(f"the config {path} is not a JSON object. {_INSTEAD}")
    return config


def _section(members: list[tuple[str, Any]]) -> dict[str, Any]:
    section = dict(members)
    for key, value in members:
        if key in _COUNT_KEYS + _TOWER_KEYS and value != section[key]:
            raise LayerTrackError(
                f"the config states {key} twice, with different values. Remove one, or use --num-layers instead."
            )
    return section


def _section_depths(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, int]]:
    inner = [
        key
        for key, value in section.items()
        if isinstance(value, dict) and not any(word in key for word in _PREDICTION_SECTIONS) and prefix.count(".") < 4
    ]
    for key in (key for key in inner if key in _TEXT_SECTIONS):
        yield from _section_depths(section[key], f"{prefix}{key}.")
    counts = [(key, count) for key in _COUNT_KEYS if (count := _count(section, key, prefix))]
    lists = [(key, len(section[key])) for key in _LIST_KEYS if isinstance(section.get(key), list | str)]
    for key, count in (counts or [entry for entry in lists if entry[1]])[:1]:
        if singles := _count(section, "num_single_layers", prefix):  # these follow in the same stack
            yield f"{prefix}{key} + num_single_layers", count + singles
        yield prefix + key, count
    yield from ((prefix + key, count) for key in _TOWER_KEYS if (count := _count(section, key, prefix)))
    for key in (key for key in inner if key not in _TEXT_SECTIONS):
        yield from _section_depths(section[key], f"{prefix}{key}.")


def _count(section: dict[str, Any], key: str, prefix: str) -> int | None:
    value = section.get(key)
    if value is None or isinstance(value, list | dict):
        return None
    if whole := _WHOLE_NUMBER.fullmatch(str(value).strip()):
        return int(whole[1])
    if key in ("depth", "layers") or value == -1:  # common words, and a common way to say "not set"
        return None
    raise LayerTrackError(f"the config's {prefix}{key} is {value!r}, not a whole number of layers. {_INSTEAD}")
