"""Each operator's work, from the shapes that the trace recorded or that a reference trace lends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from layertrack.analysis.measure import Measured
from layertrack.analysis.parts import Splitter
from layertrack.analysis.typical import Typical
from layertrack.analysis.work import Work, experts_work, gemm_work, total
from layertrack.evidence import names
from layertrack.evidence.names import HEAVY, MIXING, NumberType
from layertrack.trace.input_dims import Attention, Call, Gemm, InputDims, Shape

# c10::BFloat16, c10::Half, c10::Float8_e4m3fn, signed char
_TYPES = {"BFloat16": names.BITS_16, "Half": names.BITS_16, "Float8": names.FP8, "signed char": names.INT8}
_TYPES |= {"float": names.FP32}
_Calls = dict[str, dict[Call, str]]  # by operator: its calls, each with the name of its first heavy kernel


def recorded_work(typical: Typical, splitter: Splitter, dims: InputDims) -> dict[str, Work]:
    """The mean over the guides whose times make the typical layer, since their shapes may differ."""
    works: defaultdict[str, list[Work]] = defaultdict(list)
    for row in typical.middle:
        for operator, work in _works(row, _calls(row, splitter, dims, is_lent=False)):
            works[operator].append(work)
    # A pass that was launched before the capture began has no shapes.
    return {operator: total(own, len(own)) for operator, own in works.items() if 2 * len(own) > len(typical.middle)}


def lent_work(typical: Typical, splitter: Splitter, reference: InputDims, tokens: int) -> dict[str, Work]:
    """The reference may have run another batch, so it lends only its weights' shapes."""
    calls = _calls(typical.model, splitter, reference, is_lent=True)
    rows = {_rows(call.shape) for own in calls.values() for call in own} - {None}
    scaled = {
        operator: {call._replace(shape=_with_rows(call.shape, tokens)): name for call, name in own.items()}
        for operator, own in calls.items()
        if len(rows) == 1 and all(_rows(call.shape) for call in own)
    }
    return dict(_works(typical.model, scaled))


def input_width(typical: Typical, splitter: Splitter, dims: InputDims, operator: str) -> int | None:
    """K of the operator's first GEMM."""
    first = next(iter(_calls(typical.model, splitter, dims, is_lent=False).get(operator, ())), None)
    return first.shape.k if first and isinstance(first.shape, Gemm) else None


def _rows(shape: Shape) -> int | None:
    if isinstance(shape, Gemm):
        return shape.m if shape.batch == 1 else None
    return None if isinstance(shape, Attention) else shape.tokens


def _with_rows(shape: Shape, rows: int) -> Shape:
    if isinstance(shape, Gemm):
        return shape._replace(m=rows)
    return shape if isinstance(shape, Attention) else shape._replace(tokens=rows)


def _calls(row: Measured, splitter: Splitter, dims: InputDims, *, is_lent: bool) -> _Calls:
    """Only of the operators whose heavy kernels all have shapes, and share no call with another's."""
    split, lent = splitter.split(row), row.guide.layer.reference_launches or {}
    calls: defaultdict[str, dict[Call, str]] = defaultdict(dict)
    unsure, owners = set(), dict[Call, str]()
    for event, sign, operator in zip(row.events(), split.signs, split.operators, strict=True):
        if sign in HEAVY or sign in MIXING:
            if not (call := dims.of(lent.get(event) if is_lent else event.launch)):
                unsure.add(operator)
            elif owners.setdefault(call, operator) != operator:
                unsure |= {operator, owners[call]}
            else:
                calls[operator].setdefault(call, event.name)
    return {operator: own for operator, own in calls.items() if operator not in unsure}


def _works(row: Measured, calls: _Calls) -> Iterator[tuple[str, Work]]:
    for operator, own in calls.items():
        works = [work for call, name in own.items() if (work := _work(call.shape, name))]
        # Beside a collective, a rank may hold only some of the experts that its tokens choose.
        if len(works) == len(own) and not (row.make_up.communicates and any(work.is_bound for work in works)):
            yield operator, total(works)


def _work(shape: Shape, kernel: str) -> Work | None:
    if isinstance(shape, Attention):
        return _attention_work(shape, types) if (types := _type_called(shape.type)) else None
    if not (types := _gemm_types(shape.types, kernel)):
        return None
    if isinstance(shape, Gemm):
        return gemm_work(shape.m, shape.n, shape.k, types, shape.batch)
    return experts_work(*shape[:5], types) if shape.chosen <= shape.experts else None


def _attention_work(shape: Attention, types: NumberType) -> Work | None:
    if shape.is_causal and shape.queries != shape.keys:
        return None  # libraries disagree on the corner from which such a mask runs
    widths = shape.qk_width + shape.v_width
    flops = (1 if shape.is_causal else 2) * shape.batch * shape.heads * shape.queries * shape.keys * widths
    vectors = shape.batch * (shape.heads * shape.queries + shape.kv_heads * shape.keys)
    return Work({types.math: flops}, vectors * widths * types.input_bytes)


def _gemm_types(recorded: tuple[str, str], kernel: str) -> NumberType | None:
    """A quantised tensor may pose as a plain one, so a kernel that names narrower weights is believed."""
    (inputs, weights), named = map(_type_called, recorded), names.number_type_of(kernel)
    if not weights or (named and named.weight_bytes < weights.weight_bytes):
        return named if weights and named and named.weight_bytes else None
    return weights if inputs == weights else named if named == weights else None


def _type_called(name: str) -> NumberType | None:
    return _TYPES.get(name.removeprefix("c10::").partition("_")[0])
