"""Backward and recompute passes, traced back to the scoped forward pass that they belong to."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from layertrack.evidence.host import Host, HostThread, Spans, outermost
from layertrack.evidence.model import Findings, Layer, Pass
from layertrack.evidence.scopes.numbered import identity, layer_number
from layertrack.evidence.scopes.passes import layers_by_gpu
from layertrack.evidence.scopes.run import WHOLE_STEPS, ScopedRun
from layertrack.trace.index import AutogradOp, GpuEvent, Row

Owner = tuple[ScopedRun, int]  # a forward pass and a position in it
Origin = tuple[Row, int]  # the thread and time of a forward operator
Span = tuple[int, int, Owner]
_EVIDENCE = {
    "backward": "each autograd operator's link to its forward operator",
    "recompute": "the forward pass's scopes, entered again under autograd",
}


def training_passes(host: Host, forward: Mapping[ScopedRun, list[Pass]]) -> Findings:
    findings = Findings()
    spans: defaultdict[Row, list[Span]] = defaultdict(list)
    for run in forward:
        spans[run.host.thread.row] += [(b.start_ns, b.end_ns, (run, at)) for at, b in enumerate(run.blocks)]
    first_run = {row: Spans(row_spans) for row, row_spans in spans.items()}
    for row, thread in host.threads.items():
        runs = sorted((run for run in forward if run.host.thread.row[0] == row[0]), key=lambda run: run.start_ns)
        if not thread.thread.backward_ops or not runs:
            continue
        origins = _origins(host, thread)
        recomputed = _parts_joined(_recomputed(thread, runs, origins, first_run), thread)
        # Reentrant checkpointing differentiates the recomputed operators, not the first ones.
        owners = {**first_run, row: Spans(spans[row] + recomputed)}
        backward = [
            (op.start_ns, op.end_ns, owner)
            for op, (forward_row, time_ns) in origins.items()
            if forward_row in owners and (owner := owners[forward_row].at(time_ns))
        ]
        for direction, owned in (("backward", backward), ("recompute", recomputed)):
            other = Spans(recomputed if direction == "backward" else [])
            for run, passes in _passes(thread, owned, other, forward, direction).items():
                # Selective checkpointing recomputes only some layers, but a backward pass visits all.
                seen = len({layer.layer_id for found in passes for layer in found.layers})
                if direction == "recompute" or seen == len(run.blocks):
                    findings.passes += passes
                elif passes:
                    reason = f"its backward pass shows only {seen} of {len(run.blocks)} layers"
                    findings.leave_out(passes[0], reason, WHOLE_STEPS)
    return findings


def _origins(host: Host, thread: HostThread) -> dict[AutogradOp, Origin]:
    row = thread.thread.row
    origins: dict[AutogradOp, Origin] = {}
    for forward_row, forward_ns, backward_row, backward_ns in host.index.backward_links:
        if backward_row == row and (op := thread.backward.at(backward_ns)):
            origins[op] = forward_row, forward_ns
    # Each thread counts its own sequence numbers, so one that two threads used proves nothing.
    numbered = [other for other in host.index.threads.values() if other.row[0] == row[0] and other.forward_op_starts_ns]
    for op in thread.thread.backward_ops:
        if op not in origins and op.sequence_number is not None:
            starts = [(other.row, other.forward_op_starts_ns.get(op.sequence_number)) for other in numbered]
            earlier = [(where, time_ns) for where, time_ns in starts if time_ns is not None and time_ns < op.start_ns]
            if len(earlier) == 1:
                origins[op] = earlier[0]
    return origins


def _recomputed(
    thread: HostThread,
    runs: list[ScopedRun],
    origins: Mapping[AutogradOp, Origin],
    first_run: Mapping[Row, Spans[Owner]],
) -> Iterator[Span]:
    places: defaultdict[str, list[Owner]] = defaultdict(list)
    for run in runs:
        users = Counter(name for block in run.blocks for name in set(block.names))
        for at, block in enumerate(run.blocks):
            for name in set(block.names):
                if users[name] == 1:  # a module that several layers share tells nothing
                    places[name].append((run, at))

    def name_of(scope_name: str) -> str:
        return identity(*found) if (found := layer_number(scope_name)) else scope_name

    @cache
    def forward_calls_ns() -> defaultdict[str, list[int]]:
        calls = (call for host in {run.host for run in runs} for call in host.forward_scopes)
        starts_ns = defaultdict(list)
        for call in sorted(calls, key=lambda call: call.start_ns):
            starts_ns[name_of(call.name)].append(call.start_ns)
        return starts_ns

    again = (s for s in thread.scopes if name_of(s.name) in places and thread.backward.at(s.start_ns))
    for scope in outermost(again):
        candidates, op = places[name_of(scope.name)], thread.backward.at(scope.start_ns)
        origin = origins.get(op) if op else None
        owner = first_run[origin[0]].at(origin[1]) if origin and origin[0] in first_run else None
        if owner:
            match = [place for place in candidates if place[0] is owner[0]]
        elif origin:  # a checkpoint's own operator starts just before the layer's scope
            after = bisect_right(candidates, origin[1], key=lambda place: place[0].blocks[place[1]].end_ns)
            match = [place for place in candidates[after : after + 1] if place[0].start_ns < scope.start_ns]
        else:
            latest = [place for place in candidates if place[0].start_ns < scope.start_ns][-1:]
            # A later forward pass may have been left out, and then this is its recomputation.
            calls_ns = forward_calls_ns()[name_of(scope.name)]
            called_ns = calls_ns[max(bisect_right(calls_ns, scope.start_ns) - 1, 0)] if calls_ns else 0
            match = [(run, at) for run, at in latest if called_ns <= run.blocks[at].end_ns]
        yield from ((scope.start_ns, scope.end_ns, place) for place in match)


def _parts_joined(spans: Iterable[Span], thread: HostThread) -> list[Span]:
    """A layer that checkpoints its own body runs its parts again, but not its scope."""
    joined: list[Span] = []
    for start_ns, end_ns, owner in spans:
        if joined and joined[-1][2] == owner and thread.backward.at(joined[-1][0]) is thread.backward.at(start_ns):
            start_ns = joined.pop()[0]
        joined.append((start_ns, end_ns, owner))
    return joined


def _passes(
    thread: HostThread, owned: list[Span], other: Spans[Owner], forward: Mapping[ScopedRun, list[Pass]], direction: str
) -> dict[ScopedRun, list[Pass]]:
    work: defaultdict[ScopedRun, defaultdict[int, list[GpuEvent]]] = defaultdict(lambda: defaultdict(list))
    owners = Spans(owned)
    for call in thread.thread.launches:
        if call.work and (owner := owners.at(call.start_ns)) and not other.at(call.start_ns):
            work[owner[0]][owner[1]] += call.work
    layers = {run: layers_by_gpu(by_position) for run, by_position in work.items()}
    for start_ns, end_ns, (run, at) in sorted(owned, key=lambda span: span[0]):
        if forward[run][0].host_thread:
            row = layers.setdefault(run, {}).setdefault(thread.thread.row[0], [])
            if row and row[-1].layer_id == at:
                row[-1].end_ns = max(row[-1].end_ns, end_ns)
            else:
                row.append(Layer(at, start_ns, end_ns, []))
    passes: dict[ScopedRun, list[Pass]] = {run: [] for run in layers}
    for run, by_gpu in layers.items():
        first_layer = min(layer.layer_id for found in forward[run] for layer in found.layers)
        for found in forward[run]:
            own = sorted(by_gpu.get(found.pid, []), key=lambda layer: layer.start_ns)
            for layer in own:
                layer.layer_id += first_layer
            if own:
                passes[run].append(
                    replace(found, layers=own, direction=direction, evidence=_EVIDENCE[direction], forward=found)
                )
    return passes
