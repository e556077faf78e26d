"""What a tower's depth may label. Vision towers have 24, 27 or 32 layers, as do many language models and stages."""

from __future__ import annotations

import re
from collections import defaultdict

from layertrack.evidence.depth import Depth
from layertrack.evidence.model import Findings, Pass
from layertrack.evidence.names import Sign, signs_of
from layertrack.evidence.pipeline import opening_names
from layertrack.trace.index import TraceIndex

_TOWER_CLASS = re.compile(r"(?i)vis(?:ion|ual)|vit(?![a-z])|clip|siglip|image|audio|speech|whisper|encoder")
# A tower opens with a convolution, or another kernel over patches. Not moe_dispatch.
_PATCHES = re.compile(r"(?i)(?<!dis)patch|vis(?:ion|ual)")
# reshape_and_cache_flash_kernel, paged_attention_v1, BatchDecodeWithPagedKVCacheKernel: a tower keeps no cache
_DECODES = re.compile(r"(?i)kv_?cache|and_cache|paged_?(?:attention|kv)|kv_buffer")
_ADVICE = (
    "Check that the config is this model's. If the trace is a pipeline stage or a tower by itself, "
    "or the config omits the language model's depth, pass the depth with --num-layers."
)


def unlike_a_tower(passes: list[Pass], depths: list[Depth], index: TraceIndex) -> set[Pass]:
    """The passes that fit only a tower's depth, where the trace has no sign that they are that tower."""
    own_depths = {depth.layers for depth in depths if not depth.is_tower}
    tower_depths = {depth.layers for depth in depths} - own_depths
    has_main_stack = any(found.depth in own_depths for found in passes)
    stacks = defaultdict(list)
    for found in passes:
        if found.depth in tower_depths:
            stacks[found.pid, found.stack].append(found)
    return {
        found
        for own in stacks.values()
        if _decodes(own[0]) or not (has_main_stack or any(_has_a_sign(each, index) for each in own))
        for found in own
    }


def without_false_towers(passes: list[Pass], depths: list[Depth], index: TraceIndex) -> Findings:
    """Scopes and references count their own layers, and may have shown the depth to the passes after them."""
    findings, unlike = Findings(), unlike_a_tower(passes, depths, index)
    counted = {found.depth for found in passes if found.method in ("scopes", "reference")}
    for found in passes:
        if found in unlike and found.depth not in counted:
            source = next(depth.source for depth in depths if depth.layers == found.depth)
            reason = f"its {found.depth} layers fit only a tower's depth, from {source}, and nothing shows that tower"
            findings.leave_out(found, reason, _ADVICE)
        else:
            findings.passes.append(found)
    return findings


def _decodes(found: Pass) -> bool:
    return any(map(_DECODES.search, {event.name for layer in found.layers for event in layer.work}))


def _has_a_sign(found: Pass, index: TraceIndex) -> bool:
    if found.method in ("scopes", "reference") and _TOWER_CLASS.search(found.evidence):
        return True
    return any(signs_of(name)[0] is Sign.CONVOLUTION or _PATCHES.search(name) for name in opening_names(found, index))
