"""The kind of each layer: what mixes its tokens, and what its MLP is.

Every reader takes a config's section and its depth, and gives one entry for each layer, or none.
A field that cannot be read states nothing: kinds are never a reason to reject a config.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from layertrack.evidence.config.files import Section, whole_number
from layertrack.evidence.depth import LayerKind

Kinds = list[LayerKind]
FULL = LayerKind("full attention", "attention")
SLIDING = LayerKind("sliding attention", "attention")  # a window is only an argument of the same kernel
INDEXED = LayerKind("compressed attention with an indexer", "indexed attention")
HEAVILY_COMPRESSED = LayerKind("heavily compressed attention", "attention")
ATTENTION = LayerKind("attention", "attention")
LINEAR = LayerKind("linear attention", "recurrent")
MAMBA = LayerKind("Mamba", "recurrent")
DENSE = LayerKind("dense MLP", "mlp")
MOE = LayerKind("MoE", "moe")

_BY_LETTER = {"M": MAMBA, "*": ATTENTION, "-": DENSE, "E": MOE}
_BY_RATIO = {0: SLIDING, 4: INDEXED, 128: HEAVILY_COMPRESSED}
_BY_WORD = {"mamba": MAMBA, "compressed_sparse_attention": INDEXED, "dense": DENSE, "mlp": DENSE}
_BY_WORD |= {"sparse": MOE, "moe": MOE, "hash_moe": LayerKind("hash MoE", MOE.family)}
# linear_attention, mamba2, conv, recurrent
_RECURRENT = re.compile(r"linear|mamba|ssm|conv|recurrent|delta|kda")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
_DEEPEST = 10_000  # no model is deeper, and a mistyped depth should not fill the memory
_LONGEST_NAME = 40


def stated_kinds(section: Section, depth: int) -> tuple[tuple[LayerKind, ...], bool]:
    """The kinds, and whether each layer is one block alone."""
    if depth > _DEEPEST:
        return (), False
    blocks, mixers = _block_pattern(section, depth), _first(_MIXER_READERS, section, depth)
    if blocks or {DENSE, MOE} & set(mixers):
        return tuple(blocks or mixers), True
    # Where every layer has the same attention, the trace cannot bear the name out, and it tells no layers apart.
    stated = [mixers] * (len(set(mixers)) > 1)
    stated += [mlps] if set(mlps := _mlps(section, depth)) - {DENSE} else []
    return tuple(
        LayerKind(", ".join(part.name for part in parts), ", ".join(part.family for part in parts))
        for parts in zip(*stated, strict=True)
    ), False


def _mlps(section: Section, depth: int) -> Kinds:
    """A dense model may keep its MoE sibling's fields, with no experts or just one."""
    counts = [whole_number(section[key]) or 0 for key in _EXPERT_COUNTS if key in section]
    return [] if counts and max(counts) < 2 else _first(_MLP_READERS, section, depth)


def _first(readers: tuple[Callable[[Section, int], Kinds], ...], section: Section, depth: int) -> Kinds:
    return next((kinds for reader in readers if (kinds := reader(section, depth))), [])


def _entries(section: Section, key: str, depth: int) -> list[object]:
    """Entries beyond the depth are those of prediction layers."""
    value = section.get(key)
    return value[:depth] if isinstance(value, list) and len(value) >= depth else []


def _numbers(value: object) -> set[int | None]:
    return set(map(whole_number, value)) if isinstance(value, list) else set()


def _named(entries: list[object]) -> Kinds:
    words = [entry.strip().lower() for entry in entries if isinstance(entry, str)]
    return [_kind_called(word) for word in words] if len(words) == len(entries) else []


def _kind_called(word: str) -> LayerKind:
    family = LINEAR.family if _RECURRENT.search(word) else FULL.family
    return _BY_WORD.get(word) or LayerKind(word.replace("_", " ")[:_LONGEST_NAME], family)


def _block_pattern(section: Section, depth: int) -> Kinds:
    """Nemotron: M-M*ME"""
    pattern = section.get("hybrid_override_pattern")
    letters = pattern[:depth] if isinstance(pattern, str) else ""
    return [_BY_LETTER[letter] for letter in letters] if len(letters) == depth and {*letters} <= {*_BY_LETTER} else []


def _listed_mixers(section: Section, depth: int) -> Kinds:
    return _named(_entries(section, "layer_types", depth) or _entries(section, "layers_block_type", depth))


def _compress_ratios(section: Section, depth: int) -> Kinds:
    """DeepSeek V4"""
    ratios = [whole_number(entry) for entry in _entries(section, "compress_ratios", depth)]
    other = LayerKind("compressed attention", FULL.family)
    return [] if None in ratios else [_BY_RATIO.get(ratio or 0, other) for ratio in ratios]


def _full_attention_interval(section: Section, depth: int) -> Kinds:
    """Qwen3-Next"""
    interval = whole_number(section.get("full_attention_interval"))
    return [LINEAR if (i + 1) % interval else FULL for i in range(depth)] if interval else []


def _linear_layers_from_one(section: Section, depth: int) -> Kinds:
    """Kimi Linear"""
    lists = section.get("linear_attn_config")
    if not isinstance(lists, dict):
        return []
    linear, full = _numbers(lists.get("kda_layers")), _numbers(lists.get("full_attn_layers"))
    if not linear and not full:
        return []
    return [LINEAR if (number in linear if linear else number not in full) else FULL for number in range(1, depth + 1)]


def _periodic(section: Section, depth: int, prefix: str, chosen: LayerKind, other: LayerKind) -> Kinds:
    period, offset = (whole_number(section.get(f"{prefix}_layer_{word}")) for word in ("period", "offset"))
    return [chosen if i % period == offset else other for i in range(depth)] if period and offset is not None else []


def _attention_period(section: Section, depth: int) -> Kinds:
    """Jamba. Zamba has the same fields, but counts from its fourth layer."""
    return [] if section.get("model_type") == "zamba" else _periodic(section, depth, "attn", ATTENTION, MAMBA)


def _expert_period(section: Section, depth: int) -> Kinds:
    """Jamba"""
    return _periodic(section, depth, "expert", MOE, DENSE)


def _listed_mlps(section: Section, depth: int) -> Kinds:
    """GLM, by name; MiniMax, by 0 and 1"""
    named = _named(_entries(section, "mlp_layer_types", depth))
    flags = [whole_number(entry) for entry in _entries(section, "moe_layer_freq", depth)]
    if named and {kind.family for kind in named} <= {DENSE.family, MOE.family}:
        return named
    return [] if None in flags else [MOE if flag else DENSE for flag in flags]


def _dense_layers_first(section: Section, depth: int) -> Kinds:
    """DeepSeek V3"""
    dense, step = whole_number(section.get("first_k_dense_replace")), whole_number(section.get("moe_layer_freq"))
    if dense is None and not step:
        return []
    return [MOE if i >= (dense or 0) and i % (step or 1) == 0 else DENSE for i in range(depth)]


def _sparse_step(section: Section, depth: int) -> Kinds:
    """Qwen MoE and Llama 4"""
    if listed := _numbers(section.get("moe_layers")):
        return [MOE if i in listed else DENSE for i in range(depth)]
    dense = _numbers(section.get("mlp_only_layers"))
    step = whole_number(section.get("decoder_sparse_step", section.get("interleave_moe_layer_step", 1 if dense else 0)))
    return [DENSE if (i + 1) % step or i in dense else MOE for i in range(depth)] if step else []


# A list for each layer comes before a rule, since a saved config holds both and the list is what runs.
_MIXER_READERS = (
    _listed_mixers,
    _compress_ratios,
    _linear_layers_from_one,
    _full_attention_interval,
    _attention_period,
)
_MLP_READERS = (_listed_mlps, _dense_layers_first, _sparse_step, _expert_period)
