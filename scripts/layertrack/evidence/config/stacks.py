"""The stacks of layers that a config states, the main one first."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from layertrack.errors import LayerTrackError
from layertrack.evidence.config import files
from layertrack.evidence.config.files import INSTEAD, Section, whole_number
from layertrack.evidence.config.layer_kinds import stated_kinds
from layertrack.evidence.depth import DRAFT, Depth

# In order of trust. Prediction layers are a draft's, and not the model's.
_COUNT_KEYS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_layer", "depth", "layers"),
    *("num_transformer_layers", "num_blocks", "n_blocks", "num_visual_blocks", "num_mmdit_layers"),
)
_LIST_KEYS = ("layer_types", "layers_block_type", "block_configs", "attention_layers", "hybrid_override_pattern")
_DECODER_KEYS = ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers")
_ENCODER_KEYS = ("encoder_layers", "num_encoder_layers", "encoder_num_hidden_layers")
_SINGLE_STREAM_KEYS = ("num_single_layers", "num_single_dit_layers")
_TOWER_KEYS = ("vt_num_hidden_layers",)
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "mtp_num_layers")
_DEPTH_KEYS = (*_COUNT_KEYS, *_DECODER_KEYS, *_ENCODER_KEYS, *_SINGLE_STREAM_KEYS, *_TOWER_KEYS)
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "transformer_layer_config")
_NO_STACK = re.compile(r"mtp|nextn|draft|eagle|speculat|quantization")
# vision_config, visual, audio_tower, vit_config, perceiver_config
_TOWER = re.compile(
    r"vis(?:ion|ual)|image|img|video|audio|speech|sound|tower|\bv(?:i?t)(?:\b|_)|perceiver|resampler|qformer|projector"
)
_DRAFT_INSTEAD = "Pass the draft model's config.json or its folder, or --draft-layers in its place."
_DEEPEST_SECTION = 4
_MAIN, _SINGLE_STREAM = "layers", "single_layers"


@dataclass(frozen=True)
class _Place:
    """A section of a config file."""

    section: Section
    path: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return all(key in _TEXT_SECTIONS for key in self.path)

    @property
    def is_text(self) -> bool:
        return not self.path or self.path[-1] in _TEXT_SECTIONS

    @property
    def is_tower(self) -> bool:
        return bool(_TOWER.search(" ".join(self.path)))

    def key(self, name: str) -> str:
        return ".".join([*self.path, name])


def stated_depths(num_layers: int | None, config: Path | None) -> list[Depth]:
    """--num-layers wins, since a pipeline stage is shallower than its config."""
    configured = [depth for depth in _config_depths(config) if not depth.is_mtp] if config else []
    return [Depth(num_layers, "--num-layers")] if num_layers else configured


def draft_depth(draft_layers: int | None, draft_config: Path | None, config: Path | None) -> Depth | None:
    """By --draft-layers, else --draft-config, else the prediction layers of the target's config.

    An MTP draft's own config is a copy of the target's, so there too the prediction layers come first.
    """
    try:
        own = _config_depths(draft_config) if draft_config else []
    except LayerTrackError as error:
        raise LayerTrackError(f"--draft-config: {str(error).replace(INSTEAD, _DRAFT_INSTEAD)}") from None
    if draft_layers:
        return Depth(draft_layers, "--draft-layers", DRAFT)
    if own:
        depth = next((depth for depth in own if depth.is_mtp), None) or main_depth(own) or own[0]
        return Depth(depth.layers, depth.source, DRAFT, sections=depth.sections)
    return next((depth for depth in _config_depths(config) if depth.is_mtp), None) if config else None


def main_depth(depths: list[Depth]) -> Depth | None:
    return next((depth for depth in depths if not depth.is_tower), None)


def anchor_depth(depths: list[Depth]) -> Depth:
    """An anchor's matches run on from double-stream blocks into single-stream ones, so it counts both."""
    if not (main := main_depth(depths)):
        raise LayerTrackError(
            f"--anchor-regex needs the model's depth, and has only a tower's: {depths[0].source}. {INSTEAD}"
        )
    single = next((depth for depth in depths if depth.stack == _SINGLE_STREAM), None)
    return (
        replace(main, layers=main.layers + single.layers, source=f"{main.source} + {single.source}") if single else main
    )


def _config_depths(given: Path) -> list[Depth]:
    if files.is_model_name(given):
        return _folder_depths(files.cached_model(given), f" of {given.as_posix()} in the Hugging Face cache")
    if given.name == "model_index.json" and given.is_file():  # it only lists a Diffusers pipeline's parts
        return _folder_depths(given.parent, "")
    return _folder_depths(given, "") if given.is_dir() else _first_with_depths([[given]], "")


def _folder_depths(folder: Path, origin: str) -> list[Depth]:
    readings = [_first_with_depths(files.config_sets(revision), origin) for revision in files.revisions(folder)]
    if not readings:
        raise LayerTrackError(f"there is no config.json in {folder}. {INSTEAD}")
    if len({frozenset(depth.layers for depth in depths) for depths in readings}) > 1:
        raise LayerTrackError(f"the snapshots in {folder} state different depths. Pass the folder of the one that ran.")
    return readings[0]


def _first_with_depths(sets: list[list[Path]], origin: str) -> list[Depth]:
    for first, *parts in sets:
        depths = _file_depths(first, origin)
        for path in parts:
            part = path.parent.name
            depths += [
                replace(depth, stack=part if depth.stack == _MAIN else f"{part}.{depth.stack}")
                for depth in _file_depths(path, origin)
            ]
        if depths:
            return depths
    raise LayerTrackError(f"{sets[0][0]} states no depth (num_hidden_layers or the like). {INSTEAD}")


def _file_depths(path: Path, origin: str) -> list[Depth]:
    """Until the end, each depth's source is only its key."""
    config = files.load(path, _DEPTH_KEYS)
    stated = [(place, depth) for place in _places(_Place(config)) for depth in _section_depths(place)]
    has_main = any(place.is_text and not depth.is_tower for place, depth in stated)
    # A saved config leaves out what is its class's default. The stacks that it does state are then not the main one.
    omits_main = not has_main and any(key in config for key in _TEXT_SECTIONS)
    depths: dict[tuple[str, int], Depth] = {}
    for place, depth in stated:
        # Many configs repeat their text section at the top.
        identity = depth.stack if place.is_main or depth.stack != _MAIN else place.path[-1], depth.layers
        is_tower = omits_main or (has_main and (depth.is_tower or place.is_tower))
        stack = _stack_name(place, depth)
        depths.setdefault(identity, replace(depth, stack=stack, is_tower=is_tower, sections=(place.section, config)))
    caveat = "; the language model's depth is not stated" * omits_main
    ordered = _in_order(list(depths.values()))
    return [
        replace(depth, source=f"{path.name}{origin} ({depth.source}{caveat})")
        for depth in (ordered and [*ordered, *_prediction_layers(config)])
    ]


def _prediction_layers(config: Section) -> list[Depth]:
    return [
        Depth(count, place.key(key), DRAFT, is_mtp=True, sections=(place.section, config))
        for place in _places(_Place(config))
        for key in _MTP_KEYS
        if place.is_main and (count := whole_number(place.section.get(key)))
    ][:1]


def _stack_name(place: _Place, depth: Depth) -> str:
    if place.is_main:
        return depth.source.removeprefix("num_") if depth.stack == _MAIN else depth.stack
    section = ".".join(place.path).removesuffix("_config")
    return section if depth.stack == _MAIN else f"{section}.{depth.stack}"


def _in_order(depths: list[Depth]) -> list[Depth]:
    """The main stack comes first and is called "layers". An encoder and a decoder of one depth keep their names."""
    depths = sorted(depths, key=lambda depth: depth.is_tower)
    if not depths or depths[0].is_tower:
        return depths
    halves = [depth for depth in depths if depth.layers == depths[0].layers and not depth.is_tower]
    encoders, decoders = ([depth for depth in halves if word in depth.stack] for word in ("encoder", "decoder"))
    if encoders and decoders:
        return list(dict.fromkeys([*encoders, *decoders, *depths]))
    return [replace(depths[0], stack=_MAIN), *depths[1:]]


def _places(place: _Place) -> Iterator[_Place]:
    """A section's text sections come before it, and its other sections after."""
    inner = [
        _Place(value, (*place.path, key))
        for key, value in place.section.items()
        if isinstance(value, dict) and not _NO_STACK.search(key) and len(place.path) < _DEEPEST_SECTION
    ]
    yield from (deeper for own in inner if own.path[-1] in _TEXT_SECTIONS for deeper in _places(own))
    yield place
    yield from (deeper for own in inner if own.path[-1] not in _TEXT_SECTIONS for deeper in _places(own))


def _section_depths(place: _Place) -> list[Depth]:
    own, decoder = _own_depth(place), _counted(place, _DECODER_KEYS, "decoder_layers")
    encoder = _counted(place, _ENCODER_KEYS, "encoder_layers")
    depths = [own, decoder, encoder]
    if own and not encoder and _has_two_halves(place.section):  # T5's plain depth is its encoder's
        encoder = replace(own, stack="encoder_layers", kinds=())
        depths = [encoder, decoder or replace(encoder, stack="decoder_layers")]
    elif own and (twin := next((half for half in (encoder, decoder) if half and half.layers == own.layers), None)):
        depths = [twin, decoder, encoder] if encoder and decoder else [own]  # BART's is another name for one half
    if "EncoderModel" in str(place.section.get("architectures")):  # a pipeline's T5 keeps its decoder's depth unused
        depths = [own or encoder]
    tower = _counted(place, _TOWER_KEYS, "vision" if place.is_main else _MAIN)
    depths += [_counted(place, _SINGLE_STREAM_KEYS, _SINGLE_STREAM), tower and replace(tower, is_tower=True)]
    return list(dict.fromkeys(depth for depth in depths if depth))


def _has_two_halves(section: Section) -> bool:
    return "num_decoder_layers" in section or (section.get("is_encoder_decoder") is True and "num_layers" in section)


def _own_depth(place: _Place) -> Depth | None:
    section, depth = place.section, _counted(place, _COUNT_KEYS, _MAIN)
    # LongCat-Flash has two attention blocks in each of its num_layers, and num_hidden_layers counts those.
    if depth and depth.layers == 2 * (whole_number(section.get("num_layers")) or 0):
        depth = _counted(place, ("num_layers",), _MAIN)
    lists = (key for key in _LIST_KEYS if isinstance(section.get(key), list | str) and section[key])
    if not depth and (key := next(lists, None)):
        depth = Depth(len(section[key]), place.key(key), from_config=True)
    if not depth:
        return None
    kinds, one_block_a_layer = stated_kinds(section, depth.layers)
    return replace(depth, kinds=kinds, one_block_a_layer=one_block_a_layer)


def _counted(place: _Place, keys: tuple[str, ...], stack: str) -> Depth | None:
    for key in keys:
        value = place.section.get(key)
        if count := whole_number(value):
            return Depth(count, place.key(key), stack, from_config=True)
        # "depth" and "layers" are common words, -1 says "not set", and a side section may be no stack at all.
        is_unset = count == 0 or value in (None, -1) or isinstance(value, list | dict)
        if place.is_main and not is_unset and key not in ("depth", "layers"):
            raise LayerTrackError(
                f"the config's {place.key(key)} is {value!r}, not a whole number of layers. {INSTEAD}"
            )
    return None
