"""Unusual idle time among the layers: a stall in one pass, or a wait that comes back in every pass."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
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
    cause: Cause | None  # its time is that of one pass


class _Wait(NamedTuple):
    row: Measured
    usual_ns: float
    margin_ns: float  # by which idle time must exceed the usual to count


def stalls_of(kinds: list[ByLayer], causes: IdleCauses) -> tuple[list[Stall], list[Recurring]]:
    stalls: list[Stall] = []
    steady: list[list[_Wait]] = []  # the waits of each layer that has one in every pass
    for layers in kinds:
        by_layer: defaultdict[int, list[_Wait]] = defaultdict(list)
        for wait in _long_waits([row for rows in layers.values() for row in rows]):
            by_layer[wait.row.layer_id].append(wait)
        later = {at for at, waits in by_layer.items() if any(wait.row.guide.source.index for wait in waits)}
        settles = 2 * len(later) < sum(any(row.guide.source.index for row in rows) for rows in layers.values())
        for layer_id, waits in by_layer.items():
            if len(waits) >= max(2, _EVERY_PASS * len(layers[layer_id])):
                steady.append(waits)
                waits = _beyond_their_own(waits)
            stalls += (_stall(wait, causes, only_at_first=settles and layer_id not in later) for wait in waits)
    passes = len({row.guide.source for layers in kinds for rows in layers.values() for row in rows}) if steady else 0
    return stalls, sorted(_recurring(steady, passes, causes), key=lambda found: -found.idle_ns)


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


def _beyond_their_own(waits: list[_Wait]) -> list[_Wait]:
    """A layer that always waits can still stall."""
    waits_ns = sorted(_waited_ns(wait.row) for wait in waits)
    usual_ns = waits_ns[(len(waits_ns) - 1) // 2]
    limit_ns = usual_ns + max(waits[0].margin_ns, usual_ns)
    return [wait._replace(usual_ns=usual_ns) for wait in waits if _waited_ns(wait.row) >= limit_ns]


def _stall(wait: _Wait, causes: IdleCauses, *, only_at_first: bool) -> Stall:
    row, spans = wait.row, [_span(wait.row)]
    least_ns = _COVERS_SHARE * (_waited_ns(row) - wait.usual_ns)
    call = _main_cause(causes.of(row.ledger, spans, calls_only=True), least_ns)
    cause = _main_cause(causes.of(row.ledger, spans), least_ns) if causes.reads_frames else call
    name = call.name if call and call.kind == CALL else None
    is_warm_up = only_at_first or bool(name and _ONE_TIME_CALL.search(name))
    return Stall(row, _waited_ns(row), wait.usual_ns, name, cause, is_warm_up)


def _recurring(steady: list[list[_Wait]], passes: int, causes: IdleCauses) -> Iterator[Recurring]:
    """One finding for the layers that wait for the same thing."""

    def cause_of(waits: list[_Wait]) -> Cause | None:
        idle = causes.of(waits[0].row.ledger, [_span(wait.row) for wait in waits])
        return _main_cause(idle, _COVERS_SHARE * sum(_waited_ns(wait.row) - wait.usual_ns for wait in waits))

    alike: defaultdict[str | None, list[tuple[list[_Wait], Cause | None]]] = defaultdict(list)
    for waits in steady:
        cause = cause_of(waits)
        alike[cause and cause.name].append((waits, cause))
    for layers in alike.values():
        held: set[Pass] = {wait.row.guide.source for waits, _ in layers for wait in waits}
        named = [(cause, len(waits)) for waits, cause in layers if cause]
        yield Recurring(
            sorted(waits[0].row.layer_id for waits, _ in layers),
            sum(median(_waited_ns(wait.row) for wait in waits) for waits, _ in layers),
            sum(waits[0].usual_ns for waits, _ in layers),
            len(held),
            passes,
            named[0][0]._replace(idle_ns=sum(cause.idle_ns // count for cause, count in named)) if named else None,
        )


def _main_cause(idle: Idle, least_ns: float) -> Cause | None:
    """One that has a name comes before one that is pooled."""
    large = [cause for cause in (*idle.causes, idle.within) if cause and cause.idle_ns >= least_ns]
    return min(large, key=lambda cause: cause.kind == POOLED, default=None)


def _waited_ns(row: Measured) -> int:
    return row.idle_ns + row.gap_ns


def _span(row: Measured) -> Span:
    """The guide, with the gap before it."""
    return Span(row.since_ns, row.guide.end_ns)
