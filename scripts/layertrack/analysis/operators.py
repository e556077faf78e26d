"""Name what each of a layer's kernels does, from its name and its place in its part.

    attention   norm  GEMM  rope  attention  GEMM          MLP   norm  GEMM  activation  GEMM
                      qkv                    out                       up                down

A GEMM's helpers are folded into it first. The GEMMs are then named by the kernels around them, and unnamed light
kernels by the GEMMs around them. What fits no rule stays `other`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter

from layertrack.evidence import names
from layertrack.evidence.names import HEAVY, MIXING, Sign
from layertrack.trace.index import RowId

ATTENTION, MLP = "attention", "mlp"  # the parts; the first is an operator too
NORM, QKV, ROPE, INDEXER, OUT = "norm", "qkv", "rope", "indexer", "out"
UP, ACTIVATION, DOWN, CONVOLUTION = "up", "activation", "down", "convolution"
ROUTER, EXPERTS, SHARED_EXPERT = "router", "experts", "shared_expert"
COMMUNICATION, OTHER = "communication", "other"
_BY_NAME = {
    Sign.NORM: NORM,
    Sign.ROPE: ROPE,
    Sign.CACHE: ROPE,
    Sign.INDEXER: INDEXER,
    Sign.ATTENTION: ATTENTION,
    Sign.RECURRENCE: ATTENTION,
    Sign.CONVOLUTION: CONVOLUTION,
    Sign.EXPERT_GEMM: EXPERTS,
    Sign.COMMUNICATION: COMMUNICATION,
}
_LETTERS = {Sign.NORM: "N", Sign.NORM_STEP: "n", Sign.ROPE_STEP: "-", Sign.COPY: "c", Sign.NONE: ".", Sign.GEMM: "G"}
_UNFUSED = {
    # cast, pow, mean, add, rsqrt, mul, cast, mul; or the moments ahead of a LayerNorm
    Sign.NORM: re.compile(r"c?n(?:[.c]{0,2}n)+(?:[.c]{1,5}(?=G)|[.c]{0,3})|n(?=N)"),
    # x * cos + cat(-x2, x1) * sin
    Sign.ROPE: re.compile(r"\.?-c\.\."),
}
_LANDMARKS = (Sign.NORM, Sign.ACTIVATION, Sign.SOFTMAX, Sign.ROUTING, *MIXING)
_LIKE = 3  # GEMMs over weights of one size, or of twice the size, differ by less than this in time
_MOST = 0.75  # of the time
_MOST_PROJECTIONS = 7  # latent attention with an indexer has as many; any more are something else
_MOST_OF_AN_ACTIVATION = 12  # kernels: GELU by hand has eight
_MOST_OF_ONE_MLP = 3  # GEMMs: gate, up and down


@dataclass(slots=True, eq=False)
class Piece:
    """A kernel; or a GEMM with its helpers."""

    name: str
    sign: Sign
    part: str
    own_ns: int
    stream: RowId
    operator: str = OTHER


def operators_of(kernels: Sequence[Piece], *, is_backward: bool = False, is_whole: bool = True) -> list[str]:
    """One for each kernel. A layer that is not whole may start anywhere, as an anchor's interval does."""
    served = _gemms_served(kernels)
    for branch in _branches(kernels):  # a neighbour on its own stream is a surer one
        served |= _gemms_served(branch)
    leaders = [served.get(kernel, kernel) for kernel in kernels]
    if is_backward:
        leaders = _paired(leaders)
    pieces = list(dict.fromkeys(leaders))
    if is_backward:
        pieces.reverse()
    else:
        _find_unfused(pieces)
    for piece in pieces:
        piece.operator = _BY_NAME.get(piece.sign, OTHER)
    for part, run in groupby(pieces, key=attrgetter("part")):
        own = list(run)
        if part == ATTENTION:
            _name_attention(own)
        elif part != MLP:
            _name_unsplit(own, opens_a_layer=is_whole and len(own) == len(pieces))
        elif _of(own, Sign.ROUTING, Sign.EXPERT_GEMM):
            _name_shared_beside(own)
            _name_experts([piece for piece in own if piece.operator != SHARED_EXPERT])
        else:
            _name_dense(own)
    return [leader.operator for leader in leaders]


def without_lone_steps(signs: Sequence[Sign]) -> list[Sign]:
    """A power or a mean by itself is no norm: GELU by hand has one."""
    matches = _UNFUSED[Sign.NORM].finditer(_letters(signs))
    in_norms = {at for match in matches for at in range(*match.span())}
    return [Sign.NONE if sign is Sign.NORM_STEP and at not in in_norms else sign for at, sign in enumerate(signs)]


def _letters(signs: Iterable[Sign]) -> str:
    return "".join(_LETTERS.get(sign, "?") for sign in signs)


def _branches(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """The kernels of each stream whose work alternates with another's. A replay that only changes stream has none."""
    turns = Counter(stream for stream, _ in groupby(piece.stream for piece in pieces))
    return [[piece for piece in pieces if piece.stream == stream] for stream in turns if turns[stream] > 1]


def _gemms_served(kernels: Sequence[Piece]) -> dict[Piece, Piece]:
    """By helper."""
    served, last_gemm = {}, None
    for at, kernel in enumerate(kernels):
        if kernel.sign not in HEAVY:
            continue
        if last_gemm and names.finishes_a_gemm(kernel.name):
            served[kernel] = last_gemm
            continue
        last_gemm = kernel
        while at and (kernels[at - 1].sign is Sign.QUANTIZE or kernels[at - 1].name.startswith("Memset")):
            at -= 1
            served[kernels[at]] = kernel
    return served


def _paired(leaders: list[Piece]) -> list[Piece]:
    """A projection's backward pass is two GEMMs, for its input and its weight.

    Where they do not come in pairs, a compiler has moved some or weights are frozen, and place tells nothing.
    """
    marks = _of(dict.fromkeys(leaders), Sign.GEMM, *_LANDMARKS)
    runs = [list(run) for is_gemm, run in groupby(marks, key=lambda piece: piece.sign is Sign.GEMM) if is_gemm]
    gemms = [gemm for run in runs for gemm in run]
    if any(len(run) % 2 for run in runs):
        for gemm in gemms:
            gemm.sign = Sign.REDUCTION  # which no rule names
        return leaders
    first_of = dict(zip(gemms[1::2], gemms[::2], strict=True))
    return [first_of.get(leader, leader) for leader in leaders]


def _find_unfused(pieces: list[Piece]) -> None:
    for sign, pattern in _UNFUSED.items():
        for match in pattern.finditer(_letters(piece.sign for piece in pieces)):
            for piece in pieces[match.start() : match.end()]:
                piece.sign = sign


def _name_attention(pieces: list[Piece]) -> None:
    mixing = _of(pieces, *MIXING, Sign.CONVOLUTION) or _attention_by_hand(pieces)
    _call(mixing, ATTENTION)
    if not mixing:
        if not (unnamed := _unnamed_between_gemms(pieces)):
            return
        _call(unnamed if len(unnamed) == 1 else (), ATTENTION)  # something between the projections mixes tokens
        mixing = [max(unnamed, key=attrgetter("own_ns"))]
    places = [pieces.index(piece) for piece in mixing]
    projections = _of(pieces[: places[0]], Sign.GEMM)
    _call(projections if len(projections) <= _MOST_PROJECTIONS else (), QKV)
    _call(_of(pieces[max(places[0] - 3, 0) : places[0]], Sign.QUANTIZE), ATTENTION)
    for before, after in pairwise(places):
        between = pieces[before + 1 : after]
        gemms = _of(between, Sign.GEMM)
        if not gemms:
            _call(between, ATTENTION)
        elif len(gemms) > 1 and pieces[before].sign is Sign.ATTENTION and _of(_between(between, *gemms[:2]), Sign.NORM):
            _call(gemms[:1], OUT)  # and cross-attention follows
            _call(gemms[1:], QKV)
    _call(_output_projection(_of(pieces[places[-1] + 1 :], Sign.GEMM), mixing), OUT)


def _attention_by_hand(pieces: list[Piece]) -> list[Piece]:
    """A softmax and the two products around it, between projections."""
    found = []
    marks = _of(pieces, Sign.GEMM, Sign.SOFTMAX)
    for at in range(2, len(marks) - 2):
        if marks[at].sign is Sign.SOFTMAX:
            found += marks[at - 1 : at + 2]
    return list(dict.fromkeys(found))


def _unnamed_between_gemms(pieces: list[Piece]) -> list[Piece]:
    gemms = _of(pieces, Sign.GEMM)
    inside = _between(pieces, gemms[0], gemms[-1]) if gemms else []
    return [piece for piece in _of(inside, Sign.NONE) if not names.is_light(piece.name)]


def _output_projection(gemms: list[Piece], mixing: list[Piece]) -> list[Piece]:
    """Latent attention widens its values first, which is part of it. A gate before it, or LoRA after it, is not."""
    if len(gemms) < 2 or (len(gemms) == 2 and any(names.is_latent_attention(piece.name) for piece in mixing)):
        return gemms
    if gemms[0].own_ns > _LIKE * max(gemm.own_ns for gemm in gemms[1:]):
        return gemms[:1]
    return gemms[-1:] if 1.5 * gemms[-1].own_ns >= max(gemm.own_ns for gemm in gemms) else []


def _name_dense(pieces: list[Piece]) -> None:
    gemms, activations = _of(pieces, Sign.GEMM), _of(pieces, Sign.ACTIVATION)
    _call(activations, ACTIVATION)
    before = _of(pieces[: pieces.index(activations[0])], Sign.GEMM) if activations else gemms[:-1]
    if len(before) == len(gemms) - 1 and (len(before) == 1 or (len(before) == 2 and _are_like(*before))):
        _name_mlp(pieces, gemms)
    elif activations:
        # Gate and up have the activation between them, or small GEMMs stand around, such as an adapter's.
        mlp = _mlp_around(pieces, activations[0])
        _name_mlp(pieces, mlp if _time_ns(mlp) >= _MOST * _time_ns(gemms) else [])


def _name_mlp(pieces: list[Piece], gemms: list[Piece]) -> None:
    if gemms:
        _call(gemms[:-1], UP)
        _call(gemms[-1:], DOWN)
        _call(_between(pieces, gemms[0], gemms[-1]), ACTIVATION)


def _name_shared_beside(pieces: list[Piece]) -> None:
    """Engines run the shared expert on a stream of its own. An MLP that starts before the routing is no routed one."""
    ahead = pieces[: pieces.index(_of(pieces, Sign.ROUTING, Sign.EXPERT_GEMM)[0])]
    for branch in _branches(pieces):
        marks = _of(branch, *HEAVY, *_LANDMARKS)
        for mlp in zip(marks, marks[1:], marks[2:], strict=False):
            is_mlp = [piece.sign for piece in mlp] == [Sign.GEMM, Sign.ACTIVATION, Sign.GEMM]
            if is_mlp and mlp[0] in ahead and names.gates(mlp[1].name):
                _call(mlp, SHARED_EXPERT)


def _name_experts(pieces: list[Piece]) -> None:
    """The router's GEMM comes before the routing. A shared expert is a dense MLP anywhere around them."""
    routed = pieces.index(_of(pieces, Sign.ROUTING, Sign.EXPERT_GEMM)[0])
    experts = _of(pieces, Sign.EXPERT_GEMM) or _experts_on_plain_gemms(pieces[routed:])
    _call(experts, EXPERTS)
    for activation in _of(pieces, Sign.ACTIVATION):
        mlp = _mlp_around(pieces, activation)
        if mlp and all(gemm.operator == OTHER for gemm in mlp) and (experts or mlp[-1] in pieces[:routed]):
            _call([*mlp, activation], SHARED_EXPERT)
            _call((p for p in _between(pieces, mlp[0], mlp[-1]) if p.sign is Sign.NONE), SHARED_EXPERT)
    # A second small GEMM is the shared expert's gate, and the order does not tell which is which.
    gates = [gemm for gemm in _of(pieces[:routed], Sign.GEMM) if gemm.operator == OTHER]
    _call(gates if len(gates) == 1 else (), ROUTER)
    if not experts:
        _call(pieces[routed : routed + 1], ROUTER)
        return
    first = pieces.index(experts[0])
    routing = _of(pieces[:first], Sign.ROUTING, Sign.SOFTMAX)
    _call(_of(pieces[:first], Sign.QUANTIZE), EXPERTS)
    if routing:
        _call((p for p in [*routing, *_between(pieces, routing[0], routing[-1])] if p.sign is not Sign.GEMM), ROUTER)
    sums = [piece for piece in pieces if piece.sign is Sign.ROUTING or names.adds_by_index(piece.name)]
    last = sums[-1:] + experts[-1:]
    _call((p for p in pieces[first : max(map(pieces.index, last)) + 1] if p.sign is not Sign.GEMM), EXPERTS)


def _experts_on_plain_gemms(pieces: list[Piece]) -> list[Piece]:
    """Many libraries run them on a GEMM with an ordinary name, between the routing and the sum of their results."""
    marks = _of(pieces, Sign.GEMM, Sign.ROUTING, Sign.COMMUNICATION)
    runs = (list(run) for is_gemm, run in groupby(marks, key=lambda piece: piece.sign is Sign.GEMM) if is_gemm)
    gemms = max(runs, key=_time_ns, default=[])
    if len(gemms) <= _MOST_OF_ONE_MLP:
        return gemms
    if len(gemms) > 2 * _MOST_OF_ONE_MLP + 1:  # a loop over the experts, each of which adds its result to the sum
        sums = [piece for piece in pieces if names.adds_by_index(piece.name)]
        looped = set(pieces[: pieces.index(sums[-1])] if sums else pieces)
        return [gemm for gemm in gemms if gemm in looped]
    by_time = sorted(gemms, key=lambda gemm: -gemm.own_ns)  # a shared expert is among them
    return [gemm for gemm in gemms if gemm in by_time[:2]] if by_time[1].own_ns > 2 * by_time[2].own_ns else []


def _mlp_around(pieces: list[Piece], activation: Piece) -> list[Piece]:
    """The GEMMs of `up, activation, down`, or of `gate, activation, up, multiply, down`; or none."""
    at = pieces.index(activation)
    before = _of(pieces[max(at - _MOST_OF_AN_ACTIVATION, 0) : at], *HEAVY)[-1:]
    after = _of(pieces[at : at + 2 * _MOST_OF_AN_ACTIVATION], *HEAVY)[:2]
    if not (before and after and _are_like(before[0], after[0])):
        return []
    if _of(_between(pieces, before[0], after[0]), Sign.NORM, Sign.CONVOLUTION, *MIXING):
        return []
    is_multiplied = len(after) == 2 and re.fullmatch(r"\.{1,3}", _letters(p.sign for p in _between(pieces, *after)))
    return before + (after if is_multiplied and _are_like(*after) and not names.gates(activation.name) else after[:1])


def _name_unsplit(pieces: list[Piece], *, opens_a_layer: bool) -> None:
    """Parallel blocks, and layers with two streams of tokens: only a kernel's nearest neighbours tell."""
    marks = _of(pieces, Sign.GEMM, *_LANDMARKS)
    if _of(pieces, Sign.RECURRENCE, Sign.ROUTING, Sign.EXPERT_GEMM):
        return  # these have activations between GEMMs that are no MLP
    _call(activations := _of(pieces, Sign.ACTIVATION), ACTIVATION)
    for activation in () if _of(pieces, Sign.CONVOLUTION) else activations:
        _name_mlp(pieces, _mlp_around(pieces, activation))
    if not (opens_a_layer and (attention := _of(marks, Sign.ATTENTION)) and marks[0].sign is Sign.NORM):
        return
    ahead = marks[: marks.index(attention[0])]
    if not _of(ahead, Sign.ACTIVATION) and 0 < len(projections := _of(ahead, Sign.GEMM)) <= _MOST_PROJECTIONS:
        _call(projections, QKV)
        # A diffusion block's small GEMM for its modulation may come here. Fused qkv is three times as large as out.
        following = _of(marks[marks.index(attention[-1]) :], Sign.GEMM)[:1]
        _call(following if (_LIKE + 1) * _time_ns(following) >= max(one.own_ns for one in projections) else (), OUT)


def _time_ns(pieces: Iterable[Piece]) -> int:
    return sum(piece.own_ns for piece in pieces)


def _of(pieces: Iterable[Piece], *signs: Sign) -> list[Piece]:
    return [piece for piece in pieces if piece.sign in signs]


def _between(pieces: list[Piece], first: Piece, last: Piece) -> list[Piece]:
    return pieces[pieces.index(first) + 1 : pieces.index(last)]


def _are_like(first: Piece, second: Piece) -> bool:
    return max(first.own_ns, second.own_ns) <= _LIKE * min(first.own_ns, second.own_ns)


def _call(pieces: Iterable[Piece], operator: str) -> None:
    """The first rule that names a kernel stands."""
    for piece in pieces:
        if piece.operator == OTHER or (piece.operator, operator) == (CONVOLUTION, ATTENTION):
            piece.operator = operator
