"""A stack of layers as the user states it, by --num-layers or a config."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

DRAFT = "draft"  # the name of a speculative draft model's stack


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
    is_mtp: bool = False  # the target's own prediction layers, which a run need not use
    # Where a config states it: its own section, then the whole file
    sections: tuple[dict[str, Any], ...] = field(default=(), compare=False, repr=False)
