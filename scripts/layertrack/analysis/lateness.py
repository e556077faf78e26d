"""What a late rank did while the others were already waiting: its ledger less theirs, between the same collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from heapq import nlargest
from statistics import fmean
from typing import NamedTuple, TypeVar

from layertrack.analysis.arrivals import NO_LAYER, Rank, Work
from layertrack.analysis.delays import Delay, Way
from layertrack.analysis.idle import Cause, Idle
from layertrack.analysis.ledger import Span

# Kernel by kernel, only the longest waits are looked at, against a few of the ranks that waited.
_MOST_WAITS = 5000
_MOST_PEERS = 3
_TELLING_SHARE = 0.25  # of the largest: smaller differences are noise beside it
_Key = TypeVar("_Key")


class Extra(NamedTuple):
    operator: str  # outside the layers, the stage
    kernel: str  # the one that differs most
    share: float  # of the extra kernel time
    is_in_layers: bool


class Lateness(NamedTuple):
    kernels_ns: float  # how much more than the others' its time on the way to those collectives was
    idle_ns: float
    extras: list[Extra]  # the largest first; none if the cause is idle time
    layer_ids: list[int]  # where the extra time lies, with NO_LAYER for outside them
    # Where the cause is idle time: the stretches that hold it, and a peer's if that idles in them too.
    idle_spans: dict[Rank, list[Span]]

    @property
    def cause(self) -> str:
        return "idle" if self.idle_ns > self.kernels_ns else "kernels"


def lateness_of(delays: list[Delay]) -> Lateness:
    """The delays are of one group, and one rank is last in all."""
    lates, others = [delay.late for delay in delays], [way for delay in delays for way in delay.others]
    peers = len(others) // len(lates)
    kernels_ns = sum(way.work_ns for way in lates) - sum(way.work_ns for way in others) / peers
    idle_ns = sum(way.idle_ns for way in lates) - sum(way.idle_ns for way in others) / peers
    longest = nlargest(_MOST_WAITS, delays, key=lambda delay: delay.wait_ns)
    if idle_ns <= kernels_ns:
        return Lateness(kernels_ns, idle_ns, *_extra_work(longest), {})
    idlest = _telling({delay: delay.late.idle_ns - fmean(way.idle_ns for way in delay.others) for delay in longest})
    sides = [[delay.late for delay in idlest], [delay.others[0] for delay in idlest]]
    floor_ns = _TELLING_SHARE * sum(way.idle_ns for way in sides[0])
    spans = {
        ways[0].rank: sorted(Span(rank.arrivals.ends_ns[since], rank.arrivals.start_ns(at)) for rank, since, at in ways)
        for ways in sides
        if sum(way.idle_ns for way in ways) > floor_ns
    }
    return Lateness(kernels_ns, idle_ns, [], _where(_beyond_peers(longest, _idle_ns)), spans)


def host_cause(late: Idle, peer: Idle | None) -> Cause | None:
    """What the late rank's host spent its extra idle time in."""
    if peer is None:
        named = [*late.causes[:1], *filter(None, [late.within])]
    else:
        usual_ns = {cause.name: cause.idle_ns for cause in peer.causes}
        named = [cause._replace(idle_ns=cause.idle_ns - usual_ns.get(cause.name, 0)) for cause in late.causes]
    return max(named, key=lambda cause: cause.idle_ns, default=None)


def _extra_work(delays: list[Delay]) -> tuple[list[Extra], list[int]]:
    by_layer_ns: defaultdict[int, float] = defaultdict(float)
    kernels_ns: defaultdict[tuple[str, bool], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (layer_id, work), time_ns in _beyond_peers(delays, _work_ns).items():
        by_layer_ns[layer_id] += time_ns
        kernels_ns[work.operator, layer_id != NO_LAYER][work.kernel] += time_ns
    operators_ns = {key: sum(own.values()) for key, own in kernels_ns.items()}
    total_ns = sum(time_ns for time_ns in operators_ns.values() if time_ns > 0)
    extras = [
        Extra(key[0], max(kernels_ns[key], key=kernels_ns[key].__getitem__), operators_ns[key] / total_ns, key[1])
        for key in _telling(operators_ns)
    ]
    return extras, _where(by_layer_ns)


def _where(by_layer_ns: dict[int, float]) -> list[int]:
    """All that lies outside the layers is one entry, and must not make every single layer look small."""
    inside_ns = {layer_id: time_ns for layer_id, time_ns in by_layer_ns.items() if layer_id != NO_LAYER}
    sides = _telling({"inside": sum(inside_ns.values()), "outside": by_layer_ns.get(NO_LAYER, 0)})
    return [NO_LAYER] * ("outside" in sides) + sorted(_telling(inside_ns)) * ("inside" in sides)


def _beyond_peers(delays: list[Delay], times_ns_of: Callable[[list[Way]], dict[_Key, int]]) -> dict[_Key, float]:
    """The late rank's times, less the mean of its peers'."""
    extra_ns = defaultdict[_Key, float](float, times_ns_of([delay.late for delay in delays]))
    peers = list(zip(*(delay.others[:_MOST_PEERS] for delay in delays), strict=True))
    for ways in peers:
        for key, time_ns in times_ns_of(list(ways)).items():
            extra_ns[key] -= time_ns / len(peers)
    return extra_ns


def _idle_ns(ways: list[Way]) -> dict[int, int]:
    """By layer. The wait for a pass's first kernel lies outside the layers."""
    until_ns, layer_ids = ways[0].rank.columns.idle_until_ns, ways[0].rank.columns.layer_ids
    times_ns = defaultdict[int, int](int)
    for places in (way.places for way in ways):
        for place in range(places.start, places.stop):
            layer_id = NO_LAYER if layer_ids[place] == NO_LAYER else layer_ids[place + 1]
            times_ns[layer_id] += until_ns[place + 1] - until_ns[place]
    return times_ns


def _work_ns(ways: list[Way]) -> dict[tuple[int, Work], int]:
    """By layer and work. The ways are of one rank."""
    columns, times_ns = ways[0].rank.columns, defaultdict[tuple[int, int], int](int)
    for places in (way.places for way in ways):
        keys = zip(columns.layer_ids[places], columns.work_at[places], strict=True)
        for key, own_ns in zip(keys, columns.own_ns[places], strict=True):
            times_ns[key] += own_ns
    return {(layer_id, columns.works[at]): time_ns for (layer_id, at), time_ns in times_ns.items()}


def _telling(times_ns: Mapping[_Key, float]) -> list[_Key]:
    """The largest first."""
    floor_ns = _TELLING_SHARE * max(times_ns.values(), default=0)
    return sorted((key for key in times_ns if times_ns[key] > max(floor_ns, 0)), key=lambda key: -times_ns[key])
