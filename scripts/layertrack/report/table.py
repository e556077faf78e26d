"""The figures of each guide, and of each layer across passes."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

from layertrack.evidence.model import EXACT_METHODS, Pass, is_communication, short_name
from layertrack.view.guides import Guide

OUTLIER_RATIO = 1.15
_IDLE = "GPU idle time"
_LIGHT_SHARE = 0.025
_PART_SHARE = 0.1


@dataclass(slots=True, eq=False)
class Measured:
    guide: Guide
    wall_ns: int
    idle_ns: int
    kernel_ns: dict[str, int]  # by name
    kernel_counts: dict[str, int]
    kind: str = "partial"

    @property
    def total_kernel_ns(self) -> int:
        return sum(self.kernel_ns.values())

    @property
    def communication_ns(self) -> int:
        return sum(time_ns for name, time_ns in self.kernel_ns.items() if is_communication(name))


def measure(guide: Guide) -> Measured:
    """Idle time is the part of the guide in which none of the layer's kernels or copies runs."""
    kernel_ns: dict[str, int] = {}
    counts: dict[str, int] = {}
    idle_ns, busy_until_ns = 0, guide.start_ns
    for event in sorted(guide.layer.work, key=lambda event: event.start_ns):
        if event.category == "kernel":
            kernel_ns[event.name] = kernel_ns.get(event.name, 0) + event.end_ns - event.start_ns
            counts[event.name] = counts.get(event.name, 0) + 1
        if event.start_ns > busy_until_ns:
            idle_ns += max(min(event.start_ns, guide.end_ns) - busy_until_ns, 0)
        if event.end_ns > busy_until_ns:
            busy_until_ns = event.end_ns
    idle_ns += max(guide.end_ns - busy_until_ns, 0) if guide.layer.work else 0
    return Measured(guide, guide.end_ns - guide.start_ns, idle_ns, kernel_ns, counts)


def layer_groups(measured: list[Measured]) -> list[dict[str, Any]]:
    """Only like is compared with like. This also gives each row its kind."""
    groups = defaultdict(list)
    for row in measured:
        if row.guide.layer.doubt:
            row.kind = "doubt"
            continue
        found = row.guide.source
        groups[found.pid, found.stack, found.direction, found.phase, found.method].append(row)
    ordered = sorted(groups, key=lambda key: (key[2] != "forward", -sum(row.wall_ns for row in groups[key])))
    return [_group(groups[key]) for key in ordered]


def _group(rows: list[Measured]) -> dict[str, Any]:
    passes = list(dict.fromkeys(row.guide.source for row in rows))
    by_layer: defaultdict[int, list[Measured]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.guide.layer.layer_id):
        by_layer[row.guide.layer.layer_id].append(row)
    make_ups = {layer_id: _usual_make_up(own) for layer_id, own in by_layer.items()}
    # An anchor's last guide covers only part of a layer.
    compared = list(by_layer)[: -1 if passes[0].method == "anchor" and len(by_layer) > 1 else None]
    times_ns = {layer_id: own[len(own) // 2].kernel_ns for layer_id, own in by_layer.items()}
    kinds = _kinds({layer_id: make_ups[layer_id] for layer_id in compared}, times_ns)
    for kind, layer_ids in kinds.items():
        for row in (row for layer_id in layer_ids for row in by_layer[layer_id]):
            row.kind = kind
    layers = {layer_id: _across_passes(layer_id, own) for layer_id, own in by_layer.items()}
    first = passes[0]
    outliers = [outlier for layer_ids in kinds.values() for outlier in _outliers(layer_ids, layers, by_layer)]
    return {
        "pid": first.pid,
        "stack": first.stack,
        "direction": first.direction,
        "phase": first.phase,
        "method": first.method,
        "passes": len(passes),
        "figures": _exactness(passes),
        "kinds": [_kind(kind, kinds, layers, by_layer, make_ups) for kind in kinds],
        "layers": list(layers.values()),
        "slowest": sorted(layers, key=lambda layer_id: -layers[layer_id]["median_wall_us"])[:3],
        "outliers": sorted(outliers, key=lambda outlier: -outlier["excess_us"]),
    }


def _exactness(passes: list[Pass]) -> str:
    if passes[0].host_thread:
        return "Host time: these figures say nothing of a GPU."
    if any(layer.doubt for found in passes for layer in found.layers):
        return "Guides in doubt are left out."
    if passes[0].method in EXACT_METHODS:
        return "Exact: each kernel's layer is known."
    if passes[0].method == "anchor":
        return "Anchor to anchor: these intervals are not layer latencies."
    uncertain = max(found.uncertain_kernels for found in passes)
    doubt = f"{uncertain} kernel(s) at each may belong to the neighbour" if uncertain else "both ends of the run agree"
    return f"Inferred boundaries: {doubt}."


def _usual_make_up(rows: list[Measured]) -> Counter[str]:
    return Counter(dict(Counter(frozenset(row.kernel_counts.items()) for row in rows).most_common(1)[0][0]))


def _kinds(make_ups: dict[int, Counter[str]], times_ns: dict[int, dict[str, int]]) -> dict[str, list[int]]:
    """Layers with the same kernels are a kind. One that differs alone, as the first and last do, joins its nearest."""
    same = defaultdict(list)
    for layer_id, make_up in make_ups.items():
        same[frozenset(make_up)].append(layer_id)
    kinds: list[list[int]] = []
    for layer_ids in sorted(same.values(), key=len, reverse=True):
        own = make_ups[layer_ids[0]]
        share, nearest = max(((_shared(own, make_ups[kind[0]]), kind) for kind in kinds), default=(0.0, []))
        differs_alone = len(layer_ids) == 1 and share >= (0.7 if len(nearest) > 1 else 0.85)
        # A compiler gives small kernels new names from layer to layer; only a heavy difference makes a kind.
        pair = [times_ns[layer_ids[0]], times_ns[nearest[0]]] if share >= 0.75 else []
        if differs_alone and _swaps_a_part(times_ns[layer_ids[0]], times_ns[nearest[0]]):
            kinds.append(list(layer_ids))
        elif differs_alone or (pair and max(_own_share(*pair), _own_share(*pair[::-1])) < _LIGHT_SHARE):
            nearest += layer_ids
        else:
            kinds.append(list(layer_ids))
    return {_letter(at): sorted(kind) for at, kind in enumerate(sorted(kinds, key=min))}


def _swaps_a_part(first_ns: dict[str, int], second_ns: dict[str, int]) -> bool:
    """Each has several kernels that the other lacks, and they matter: full attention among linear, say."""
    return all(
        len(own.keys() - other.keys()) >= 3 and _own_share(own, other) >= _PART_SHARE
        for own, other in ((first_ns, second_ns), (second_ns, first_ns))
    )


def _own_share(times_ns: dict[str, int], other: dict[str, int]) -> float:
    compute_ns = {name: time_ns for name, time_ns in times_ns.items() if not is_communication(name)}
    return sum(time_ns for name, time_ns in compute_ns.items() if name not in other) / (sum(compute_ns.values()) or 1)


def _shared(first: Counter[str], second: Counter[str]) -> float:
    return 2 * (first & second).total() / (first.total() + second.total() or 1)


def _letter(number: int) -> str:
    return (_letter(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _across_passes(layer_id: int, rows: list[Measured]) -> dict[str, Any]:
    walls_ns = [row.wall_ns for row in rows]
    return {
        "layer_id": layer_id,
        "kind": rows[0].kind,
        "median_wall_us": _us(median(walls_ns)),
        "min_wall_us": _us(min(walls_ns)),
        "max_wall_us": _us(max(walls_ns)),
        "spread_us": _us(max(walls_ns) - min(walls_ns)),
        "median_kernel_us": _us(median(row.total_kernel_ns for row in rows)),
        "median_idle_us": _us(median(row.idle_ns for row in rows)),
        "median_communication_us": _us(median(row.communication_ns for row in rows)),
        "median_compute_us": _us(median(row.total_kernel_ns - row.communication_ns for row in rows)),
    }


def _kind(
    kind: str,
    kinds: dict[str, list[int]],
    layers: dict[int, dict[str, Any]],
    by_layer: dict[int, list[Measured]],
    make_ups: dict[int, Counter[str]],
) -> dict[str, Any]:
    layer_ids = kinds[kind]
    typical = {name: own[len(own) // 2] for name, own in kinds.items()}
    others = [make_ups[layer_id] for name, layer_id in typical.items() if name != kind]
    times_ns = by_layer[typical[kind]][0].kernel_ns
    users = {name: sum(name in other for other in others) for name in times_ns}
    own = sorted((name for name in users if users[name] < len(others)), key=lambda n: (users[n], -times_ns[n]))
    return {
        "kind": kind,
        "layer_ids": layer_ids,
        "kernels": make_ups[typical[kind]].total(),
        "median_wall_us": round(median(layers[layer_id]["median_wall_us"] for layer_id in layer_ids), 3),
        "median_kernel_us": round(median(layers[layer_id]["median_kernel_us"] for layer_id in layer_ids), 3),
        "own_kernels": [short_name(name) for name in own[:3]],
    }


def _outliers(
    layer_ids: list[int], layers: dict[int, dict[str, Any]], by_layer: dict[int, list[Measured]]
) -> list[dict[str, Any]]:
    if len(layer_ids) < 3:
        return []
    walls_us = {layer_id: layers[layer_id]["median_wall_us"] for layer_id in layer_ids}
    usual_us = median(walls_us.values())
    scatter_us = median(abs(wall_us - usual_us) for wall_us in walls_us.values())
    slow = [
        i for i in layer_ids if usual_us and walls_us[i] >= max(OUTLIER_RATIO * usual_us, usual_us + 5 * scatter_us)
    ]
    parts = {layer_id: _median_parts_ns(by_layer[layer_id]) for layer_id in layer_ids} if slow else {}
    outliers = []
    for layer_id in slow:
        excess_ns = {
            name: time_ns - median(other.get(name, 0) for other in parts.values())
            for name, time_ns in parts[layer_id].items()
        }
        cause = max(excess_ns, key=excess_ns.__getitem__)
        on_host = by_layer[layer_id][0].guide.source.host_thread
        outliers.append(
            {
                "layer_id": layer_id,
                "kind": layers[layer_id]["kind"],
                "ratio": round(walls_us[layer_id] / usual_us, 2),
                "excess_us": round(walls_us[layer_id] - usual_us, 3),
                "cause": "host time" if on_host else short_name(cause),
                "cause_excess_us": round(walls_us[layer_id] - usual_us, 3) if on_host else _us(excess_ns[cause]),
            }
        )
    return outliers


def _median_parts_ns(rows: list[Measured]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row.kernel_ns)
    parts = {name: median(row.kernel_ns.get(name, 0) for row in rows) for name in names}
    return parts | {_IDLE: median(row.idle_ns for row in rows)}


def _us(time_ns: float) -> float:
    return round(time_ns / 1000, 3)
