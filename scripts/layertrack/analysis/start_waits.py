"""Ranks start their profilers at different times, and the first collective of a capture holds that wait."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, count
from statistics import median_low

from layertrack.trace.index import GpuEvent, name_of

_SHORTEST_NS = 1_000_000
_FIRST_LAUNCHES = 2  # of a name: DeepEP sends with the first and waits in the second
_TIMES_USUAL, _TIMES_LONGEST = 10, 3  # collectives of one name differ in size, as FSDP's for the embedding does


def start_waits_ns(work: list[GpuEvent], own_ns: Sequence[int], names: set[str], first_end: int) -> dict[int, int]:
    """By place, the own time beyond the usual. Kernels with these `names` wait for other ranks.

    Each process group has a first collective, so each name is looked at. The first step ends at place `first_end`.
    """
    long = [at for at in compress(range(first_end), map(_SHORTEST_NS.__lt__, own_ns)) if work[at].name in names]
    opening = next((event.name for event in work[:first_end] if event.name in names), None)
    rest_ns = sum(own_ns[:first_end]) - sum(map(own_ns.__getitem__, long))
    waits_ns = {}
    for name in {work[place].name for place in long}:
        places = list(compress(count(), map(name.__eq__, map(name_of, work))))
        place = max(places[:_FIRST_LAUNCHES], key=own_ns.__getitem__)
        others_ns = [own_ns[other] for other in places if other != place] or [0]
        usual_ns = median_low(others_ns)
        # After another collective, or with no later step to show what is usual, it must outweigh all the rest.
        floor_ns = 0 if name == opening and places[-1] >= first_end else _TIMES_USUAL * rest_ns
        if place in long and own_ns[place] > max(floor_ns, _TIMES_USUAL * usual_ns, _TIMES_LONGEST * max(others_ns)):
            waits_ns[place] = own_ns[place] - usual_ns
    return waits_ns
