"""Once a stretch is cut into layers: is each of them one layer, and are there no more beside them?"""

from __future__ import annotations

from collections import Counter
from itertools import pairwise, takewhile
from typing import NamedTuple

from layertrack.evidence.cadence.likeness import HEAVY, light_kernel_ns
from layertrack.evidence.cadence.shape import Shape

NOT_WHOLE = "its first or last layer is not whole"
SHALLOW = 8  # layers; neither the dense layers of a stack nor the cycle of a hybrid one are more
_MOST_KINDS = 16
_PREPARATION = 12  # kernels between a sampler and the next embedding


def fault_of_layers(shape: Shape, edges: list[int]) -> str | None:
    layers = [shape.sequence.text[start:end] for start, end in pairwise(edges)]
    if not shape.has_whole_ends or not _outer_layers_are_layers(shape, layers):
        return NOT_WHOLE
    if _holds_its_own_opening(shape) or _holds_a_head_and_an_embedding(shape, edges[0]):
        return "the work that opens it comes again between its layers, as in a draft model's steps"
    inner = Counter(layers[1:-1])
    common = sorted((layer for layer in inner if 2 * inner[layer] >= max(inner.values())), key=len)[:_MOST_KINDS]
    parts = [_Parts.of(shape, layer, edges[layers.index(layer, 1)]) for layer in common]
    if any(_holds_two(shape, layer, parts) for layer in set(layers)):
        return "one of its layers holds the work of two, so its landmarks skip layers of another kind"
    if _has_a_layer_beside_it(shape, edges, parts[0]):
        return "a layer of another kind lies beside it, which its landmarks skip"
    return None


class _Parts(NamedTuple):
    layer: str
    opening: str
    closing: str

    @classmethod
    def of(cls, shape: Shape, layer: str, start: int) -> _Parts:
        durations_ns = shape.sequence.durations_ns[start : start + len(layer)]
        # The first kernel is left aside, since the first layer's norm is often another.
        opening = _telling_part(shape, layer[1:], durations_ns[1:])
        return cls(layer, opening, _telling_part(shape, layer[::-1], durations_ns[::-1])[::-1])


def _holds_two(shape: Shape, layer: str, kinds: list[_Parts]) -> bool:
    usual = kinds[0]
    if any(layer.count(part) > usual.layer.count(part) for part in (usual.opening, usual.closing)):
        return True
    # It is one whole layer, and then goes on until it closes as another does.
    if any(
        layer.startswith(one.layer) and layer.endswith(two.closing, len(one.layer)) for one in kinds for two in kinds
    ):
        return True
    # A layer of another kind may put its norms elsewhere.
    work, usual_work, closing = (_work_in(shape, text) for text in (layer, usual.layer, usual.closing))
    return usual.layer in layer and len(set(closing)) > 1 and work.count(closing) > usual_work.count(closing)


def _has_a_layer_beside_it(shape: Shape, edges: list[int], usual: _Parts) -> bool:
    text, positions = shape.sequence.text, shape.positions
    before = text[positions[0] - len(shape.lead) : edges[0]]
    after = text[edges[-1] : positions[-1] + 1 + len(shape.tail)]
    _, opening, closing = usual
    if opening in before or before.endswith(closing) or closing in after or after.startswith(opening, 1):
        return True
    # Where the cut has fallen inside the layers, what lies beside them is the middle of one.
    nearest = "".join(takewhile(shape.vocabulary.__contains__, reversed(before)))[::-1]
    size = len(usual.layer) // 4
    middles = (usual.layer[start : start + size] for start in range(0, 3 * size + 1, size // 4 + 1))
    return any(middle in nearest and len(_work_in(shape, middle)) >= 3 and len(set(middle)) > 4 for middle in middles)


def _work_in(shape: Shape, text: str) -> str:
    return "".join(code for code in text if code not in shape.sequence.plain)


def _outer_layers_are_layers(shape: Shape, layers: list[str]) -> bool:
    """An embedding or a head may use a landmark too, but has little else of a layer."""
    text, companions = "".join(layers), shape.companions
    if 2 * sum(text.count(code) < len(layers) for code in companions) > len(companions):
        return False
    # A few layers at the start of a stack or between two of another kind are the commonest false run.
    if len(layers) <= SHALLOW and (lacks_work(shape, layers[0]) or lacks_work(shape, layers[-1])):
        return False
    kinds = [kind.work for kind in shape.kinds if 2.5 * kind.work.total() >= shape.kinds[0].work.total()]
    return all(
        any(2 * (work & Counter(layer)).total() >= work.total() for work in kinds) for layer in (layers[0], layers[-1])
    )


def lacks_work(shape: Shape, layer: str) -> bool:
    return (shape.shared_work - Counter(layer)).total() > 1


def _holds_its_own_opening(shape: Shape) -> bool:
    """The work just before the layers, normally the embedding, lies in gaps that only add to an ordinary one."""
    kinds = [kind.counts.keys() for kind in shape.kinds[:_MOST_KINDS]]
    outward = dict.fromkeys(code for code in reversed(shape.lead) if any(code not in names for names in kinds))
    opening = set(list(outward)[:3]) - shape.sequence.plain
    additions = (names - other for names in kinds for other in kinds if names > other)
    return any(len(added) > 3 and added & opening for added in additions)


def _holds_a_head_and_an_embedding(shape: Shape, start: int) -> bool:
    """Three kernels in a row from after the layers, and soon one from just before them, lie in a few of its gaps."""
    gaps_with = Counter(code for piece in shape.pieces for code in piece.counts)
    usual = {code for code, gaps in gaps_with.items() if 3 * gaps > 2 * len(shape.pieces)}
    opening = set(shape.sequence.text[max(start - 3, 0) : start]).intersection(gaps_with) - usual - shape.sequence.plain
    rows = (shape.tail[at : at + 3] for at in range(len(shape.tail)) if opening)
    closings = [row for row in rows if len(set(row) - usual - opening) == 3]
    following = (kind.text.partition(closing)[2][:_PREPARATION] for closing in closings for kind in shape.kinds)
    return not all(map(opening.isdisjoint, following))


def _telling_part(shape: Shape, layer: str, durations_ns: list[int]) -> str:
    """Enough of a layer, from one end, that neither a norm nor its other half has the same kernels."""
    light_ns = light_kernel_ns(durations_ns)
    work = heavy = 0
    for length, (code, duration_ns) in enumerate(zip(layer, durations_ns, strict=True), 1):
        if code not in shape.sequence.plain:
            work, heavy = work + 1, heavy + (duration_ns >= HEAVY * light_ns)
        is_telling = work >= 3 and (heavy >= 2 or 2 * length >= len(layer))
        if is_telling and len(set(layer[:length])) >= 3 and layer.count(layer[:length]) == 1:
            return layer[:length]
    return layer
