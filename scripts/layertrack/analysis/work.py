"""The least arithmetic and memory traffic that an operator needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from layertrack.evidence.names import Math, NumberType

_OUTPUT_BYTES = 2  # quantised GEMMs still write 16 bits


class Work(NamedTuple):
    flops: dict[Math, float]
    bytes: float
    is_bound: bool = False  # the bytes are the most that it may need


class Unknown(NamedTuple):
    """Why an operator has no rate, and what would supply one."""

    why: str


Works = dict[str, Work | Unknown]  # by operator


def total(works: Iterable[Work], per: int = 1) -> Work:
    own, flops = list(works), Counter[Math]()
    for work in own:
        flops.update(work.flops)
    each = {math: count / per for math, count in flops.items()}
    return Work(each, sum(work.bytes for work in own) / per, any(work.is_bound for work in own))


def gemm_work(m: float, n: float, k: float, types: NumberType, batch: float = 1) -> Work:
    """Each of the three matrices moves once."""
    moved = m * k * types.input_bytes + k * n * types.weight_bytes + m * n * max(types.input_bytes, _OUTPUT_BYTES)
    return Work({types.math: 2 * batch * m * n * k}, batch * moved)


def experts_work(tokens: float, hidden: int, experts: int, chosen: int, weights: float, types: NumberType) -> Work:
    """No trace records the routing. An even one touches the most experts, so it bounds the bytes."""
    touched = experts * (1 - (1 - chosen / experts) ** tokens)
    moved = touched * weights * types.weight_bytes + tokens * chosen * hidden * (types.input_bytes + _OUTPUT_BYTES)
    return Work({types.math: 2 * tokens * chosen * weights}, moved, is_bound=True)
