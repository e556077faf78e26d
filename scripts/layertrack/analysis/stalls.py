"""Unusual idle time among the layers: a stall in one pass, or a wait that comes back in every pass."""

from __future__ import annotations

import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from layertrack.analysis.idle import CALL, POOLED, Cause, Idle, IdleCauses
from layertrack.analysis.kinds import ByLayer
from layertrack.analysis.ledger import Span
from layertrack.analysis.measure import Measured
from layertrack.evidence.model import Pass

_SHORTEST_NS = 50_000  # a host thread jitters by tens of microseconds
_LAYER_SHARE = 0.25  # of the layer's usual time
_DEVIATIONS = 8  # median absolute deviations: idle time has a long tail where the GPU waits for the host
_COVERS_SHARE = 0.5  # of the idle time beyond the usual
_EVERY_PASS = 0.8  # a wait may fall just short of the limit in a few
_FEWEST_WANDERING = 4  # passes, before waits at different layers count as one
# cuModuleLoadData, cuLibraryLoadData, cudaGraphInstantiateWithFlags, cudaFuncSetAttribute
_ONE_TIME_CALL = re.compile(r"(?:Module|Library)Load|GraphInstantiate|GraphUpload|Func[SG]etAttribute")


class Stall(NamedTuple):
    row: Measured
    idle_ns: int  # in the layer, and in the gap before it
    usual_ns: float
    host_call: str | None  # the runtime call that holds most of it
    cause: Cause | None  # the same, but a frame, an operator or overhead too where those were read
    is_warm_up: bool


class Recurring(NamedTuple):
    layer_ids: list[int]
    idle_ns: float  # in the median pass, at all these layers together
    usual_ns: float  # what as many other layers of their kinds have
    passes: int
    of_passes: int
    cause: Cause | None


class _Wait(NamedTuple):
    row: Measured
    usual_ns: float
    margin_ns: float  # by which idle time must exceed the usual to count
    is_only_at_first: bool = False


def stalls_of(kinds: list[ByLayer], causes: IdleCauses) -> tuple[list[Stall], list[Recurring]]:
    """A wait recurs if it comes at one layer in every pass, or for one cause in every pass of several."""
    steady: defaultdict[str | None, list[_Wait]] = defaultdict(list)  # by cause
    stalls: defaultdict[str | None, list[tuple[_Wait, Stall]]] = defaultdict(list)
    unusual: list[Stall] = []
    for layers in kinds:
        for layer_id, waits in _waits_by_layer(layers).items():
            if len(waits) >= max(2, _EVERY_PASS * len(layers[layer_id])):
                steady[_name(_shared_cause(_of_median_pass(waits), causes))] += waits
                unusual += (_stall(wait, causes) for wait in _beyond_their_own(waits))
                continue
            for wait in waits:
                stall = _stall(wait, causes)
                stalls[_name(stall.cause)].append((wait, stall))
    rows = (row for layers in kinds for rows in layers.values() for row in rows)
    passes = len({row.guide.source for row in rows}) if steady or stalls else 0
    for name, found in stalls.items():
        waits = [wait for wait, stall in found if not stall.is_warm_up]
        recurs = len(_by_pass(waits)) >= max(_FEWEST_WANDERING, _EVERY_PASS * passes)
        unusual += (stall for _, stall in found if stall.is_warm_up or not recurs)
        if recurs:
            steady[name] += waits
            unusual += (_stall(wait, causes) for wait in _beyond_their_own(waits))
    recurring = [_recurring(waits, passes, causes) for waits in steady.values()]
    return unusual, sorted(recurring, key=lambda found: -found.idle_ns)


def _waits_by_layer(layers: ByLayer) -> dict[int, list[_Wait]]:
    waits = _long_waits([row for rows in layers.values() for row in rows])
    later = {wait.row.layer_id for wait in waits if wait.row.guide.source.index}
    settles = 2 * len(later) < sum(any(row.guide.source.index for row in rows) for rows in layers.values())
    by_layer: defaultdict[int, list[_Wait]] = defaultdict(list)
    for wait in waits:
        by_layer[wait.row.layer_id].append(wait._replace(is_only_at_first=settles and wait.row.layer_id not in later))
    return by_layer


def _long_waits(rows: list[Measured]) -> list[_Wait]:
    """`rows` are the guides of one kind in one group."""
    settled = [row for row in rows if row.guide.source.index] or rows  # the first pass may wait in every layer
    if len(settled) < 3:
        return []
    waits_ns = list(map(_waited_ns, settled))
    usual_ns = median(waits_ns)
    scatter_ns = median([abs(wait_ns - usual_ns) for wait_ns in waits_ns])
    margin_ns = max(_SHORTEST_NS, _LAYER_SHARE * median([row.time_ns for row in settled]), _DEVIATIONS * scatter_ns)
    return [_Wait(row, usual_ns, margin_ns) for row in rows if _waited_ns(row) >= usual_ns + margin_ns]


def _by_pass(waits: list[_Wait]) -> list[list[_Wait]]:
    by_pass: defaultdict[Pass, list[_Wait]] = defaultdict(list)
    for wait in waits:
        by_pass[wait.row.guide.source].append(wait)
    return list(by_pass.values())


def _of_median_pass(waits: list[_Wait]) -> list[_Wait]:
    """The lower median, so that one stall in two passes is not taken for the rule."""
    ranked = sorted(_by_pass(waits), key=_total_ns)
    return ranked[(len(ranked) - 1) // 2]


def _total_ns(waits: list[_Wait]) -> int:
    return sum(_waited_ns(wait.row) for wait in waits)


def _beyond_their_own(waits: list[_Wait]) -> list[_Wait]:
    """A pass that always waits can still stall."""
    usual_ns = _total_ns(_of_median_pass(waits))
    beyond = (wait for wait in waits if _waited_ns(wait.row) >= usual_ns + max(wait.margin_ns, usual_ns))
    return [wait._replace(usual_ns=usual_ns) for wait in beyond]


def _stall(wait: _Wait, causes: IdleCauses) -> Stall:
    row = wait.row
    least_ns = _COVERS_SHARE * (_waited_ns(row) - wait.usual_ns)
    call = _main_cause(causes.of(row.ledger, [_span(row)], calls_only=True), least_ns)
    cause = _shared_cause([wait], causes) if causes.reads_frames else call
    name = call.name if call and call.kind == CALL else None
    is_warm_up = wait.is_only_at_first or bool(name and _ONE_TIME_CALL.search(name))
    return Stall(row, _waited_ns(row), wait.usual_ns, name, cause, is_warm_up)


def _recurring(waits: list[_Wait], passes: int, causes: IdleCauses) -> Recurring:
    middle = _of_median_pass(waits)
    return Recurring(
        sorted({wait.row.layer_id for wait in waits}),
        _total_ns(middle),
        sum(wait.usual_ns for wait in middle),
        len(_by_pass(waits)),
        passes,
        _shared_cause(middle, causes),
    )


def _shared_cause(waits: list[_Wait], causes: IdleCauses) -> Cause | None:
    idle = causes.of(waits[0].row.ledger, [_span(wait.row) for wait in waits])
    return _main_cause(idle, _COVERS_SHARE * (_total_ns(waits) - sum(wait.usual_ns for wait in waits)))


def _name(cause: Cause | None) -> str | None:
    return cause.name if cause else None


def _main_cause(idle: Idle, least_ns: float) -> Cause | None:
    """One that has a name comes before one that is pooled."""
    large = [cause for cause in (*idle.largest(2)[:2], idle.within) if cause and cause.idle_ns >= least_ns]
    return min(large, key=lambda cause: cause.kind == POOLED, default=None)


def _waited_ns(row: Measured) -> int:
    return row.idle_ns + row.gap_ns


def _span(row: Measured) -> Span:
    """The guide, with the gap before it."""
    return Span(row.since_ns, row.guide.end_ns)
