"""The modules inside its layer that launched each kernel, and what their names say that it does.

They come from scopes, a reference, or the kernel's own path.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import groupby

from layertrack.analysis import operators as op
from layertrack.analysis.measure import Measured
from layertrack.evidence.host import Host
from layertrack.evidence.names import HEAVY, Sign
from layertrack.trace.index import MODULE_PREFIX, Launch, Scope, start_of

Chain = tuple[str, ...]  # outermost first: ("Qwen3Attention", "QKVParallelLinear")
_MOST_SCOPES_AHEAD = 64  # that open inside a layer before its first launch
# What follows the layer's number in layers.0.attention.wq
_INSIDE_LAYER = re.compile(r"\.\d+\.([\w.]+)")
_NORM = re.compile(r"(?i)norm|^ln(?:_|\d|$)")  # post_attention_layernorm, ln_2
_PARTS = {
    op.ATTENTION: re.compile(r"(?i)attn|attention|mamba|delta_?net|ssm|(?:token|time)_?mix|short_?conv|(?-i:MLA)"),
    op.MLP: re.compile(r"(?i)mlp|moe|ffn|feed_?forward|expert|router|intermediate|channel_?mix|swiglu|(?-i:FF$)|^ff$"),
}
# By its class, or by its attribute in a path: RowParallelLinear, GPT-2's Conv1D, q_a_proj, wo, fc1
_PROJECTION = re.compile(r"Linear(?:\w*LoRA|\dbit\w*)?$|^Conv1D$|proj(?:_\w+)?$|^(?:w[qkvo123]|wqkv|w13|fc\d|qkv)$")
_PROJECTIONS = {
    op.ATTENTION: {
        op.QKV: re.compile(r"(?i)qkv|^(?:[qkv]|q_[ab]|kv_[ab]|in)_proj|^w[qkv]$"),
        op.OUT: re.compile(r"RowParallel|^(?:o|out|c)_proj|^wo$"),
    },
    op.MLP: {
        op.UP: re.compile(r"MergedColumn|^(?:gate|up|gate_up)_proj|^(?:w1|w3|w13|fc1)$"),
        op.DOWN: re.compile(r"RowParallel|^(?:down|c)_proj|^(?:w2|fc2)$"),
    },
}
_CONVOLUTION = re.compile(r"Conv(?:Transpose)?\dd$")
_ROTARY = re.compile(r"(?i)rotary|rope(?!r)")
_ACTIVATION = re.compile(r"(?i)activation|silu|[gr]elu|AndMul|^act(?:_fn)?$")
_SHARED_EXPERT = re.compile(r"(?i)shared_?(?:expert|mlp)")
_ROUTER = re.compile(r"(?i)router|moegate|topk|^gate$")
_EXPERTS = re.compile(r"(?i)experts|fused_?moe|^EPMoE|DeepEPMoE")


def module_chains(row: Measured, host: Callable[[], Host], reference: Callable[[], Host] | None) -> list[Chain]:
    events, layer = row.events(), row.guide.layer
    if reference and layer.reference_launches:
        return _by_scopes([layer.reference_launches.get(event) for event in events], reference())
    if row.guide.source.method != "scopes":
        return [()] * len(events)
    by_scopes = _by_scopes([event.launch for event in events], host())
    return [_of_path(event.module_path or "") or chain for event, chain in zip(events, by_scopes, strict=True)]


def _of_path(path: str) -> Chain:
    return tuple(inside[1].split(".")) if (inside := _INSIDE_LAYER.search(path)) else ()


def _by_scopes(launches: list[Launch | None], host: Host) -> list[Chain]:
    calls = sorted({call for call in launches if call}, key=start_of)
    calls = [call for call in calls if call.thread == calls[0].thread]
    if not calls:
        return [()] * len(launches)
    first_ns, last_ns = calls[0].start_ns, calls[-1].start_ns
    scopes = host.threads[calls[0].thread].scopes
    first = max(bisect_left(scopes, first_ns, key=start_of) - _MOST_SCOPES_AHEAD, 0)
    nearby = scopes[first : bisect_right(scopes, last_ns, key=start_of)]
    # A scope around all the launches is the layer itself, or lies outside it.
    coming = [scope for scope in reversed(nearby) if scope.start_ns > first_ns or scope.end_ns <= last_ns]
    chains: dict[Launch | None, Chain] = {}
    around: list[Scope] = []
    for call in calls:
        while coming and coming[-1].start_ns <= call.start_ns:
            around.append(coming.pop())
        around = [scope for scope in around if scope.end_ns > call.start_ns]
        chains[call] = _chain(around)
    return [chains.get(call, ()) for call in launches]


def _chain(scopes: list[Scope]) -> Chain:
    modules = [scope.name for scope in scopes if scope.name.startswith(MODULE_PREFIX)]
    if modules:
        return tuple(re.sub(r"_\d+$", "", name.removeprefix(MODULE_PREFIX)) for name in modules)
    return tuple(dict.fromkeys(piece for scope in scopes for piece in _of_path(scope.name) or (scope.name,)))


def part_of(chain: Chain) -> str | None:
    named = (
        part for module in chain if not _NORM.search(module) for part, regex in _PARTS.items() if regex.search(module)
    )
    return next(named, None)


def is_norm(chain: Chain) -> bool:
    return bool(chain and _NORM.search(chain[-1]))


def signs_in_modules(signs: list[Sign], chains: list[Chain]) -> list[Sign]:
    """Whatever their names, a norm's kernels are a norm, and a projection has a GEMM."""
    told: list[Sign] = []
    for chain, run in groupby(zip(chains, signs, strict=True), key=lambda pair: pair[0]):
        own, leaf = [sign for _, sign in run], chain[-1] if chain else ""
        if is_norm(chain):
            own = [Sign.NORM_STEP if sign in (Sign.NONE, Sign.COPY, Sign.REDUCTION) else sign for sign in own]
        elif _PROJECTION.search(leaf) and not any(sign in HEAVY for sign in own):
            own = [Sign.GEMM if sign is Sign.NONE else sign for sign in own]
        told += own
    return told


def operators_in_modules(by_place: list[str], signs: list[Sign], parts: list[str], chains: list[Chain]) -> list[str]:
    """A module's name corrects what a kernel's place suggests. A bare Linear says only that its kernels are one."""
    with_projections = {chain[:-1] for chain in chains if chain and _PROJECTION.search(chain[-1])}
    has_experts = op.EXPERTS in by_place or any(_EXPERTS.search(module) for chain in set(chains) for module in chain)
    operators = list(by_place)
    for chain, run in groupby(range(len(chains)), key=chains.__getitem__):
        gemm, places = None, list(run)
        exchanges = any(signs[at] is Sign.COMMUNICATION for at in places)
        for at in places if chain else ():
            if signs[at] is Sign.COMMUNICATION or (exchanges and signs[at] is Sign.COPY):
                continue  # a collective's staging copies are no part of the GEMM before it
            if named := _operator_of(chain, parts[at], by_place[at], has_experts=has_experts):
                operators[at] = named
            elif _PROJECTION.search(chain[-1]):
                gemm = operators[at] if signs[at] in HEAVY else gemm
                operators[at] = gemm if gemm and operators[at] in (op.OTHER, op.ACTIVATION) else operators[at]
            elif by_place[at] == op.OTHER and chain not in with_projections and _is_core_attention(chain):
                operators[at] = op.ATTENTION
    return operators


def _is_core_attention(chain: Chain) -> bool:
    return len(chain) > 1 and all(_PARTS[op.ATTENTION].search(module) for module in chain[-2:])


def _operator_of(chain: Chain, part: str, by_place: str, *, has_experts: bool) -> str | None:
    leaf = chain[-1]
    if part == op.MLP and has_experts:
        for regex, operator in ((_SHARED_EXPERT, op.SHARED_EXPERT), (_ROUTER, op.ROUTER)):
            if any(map(regex.search, chain)):
                return operator
        if any(map(_EXPERTS.search, chain)):  # a fused module may hold the routing and the shared expert too
            return by_place if by_place in (op.ROUTER, op.SHARED_EXPERT) else op.EXPERTS
        if by_place in (op.EXPERTS, op.SHARED_EXPERT):
            return by_place
    if is_norm(chain):
        return op.NORM
    if _CONVOLUTION.search(leaf):
        return op.ATTENTION if part == op.ATTENTION else op.CONVOLUTION
    if _ROTARY.search(leaf):
        return op.ROPE
    if part == op.MLP and _ACTIVATION.search(leaf):
        return op.ACTIVATION
    return next((operator for operator, regex in _PROJECTIONS.get(part, {}).items() if regex.search(leaf)), None)
