"""Backward and recompute passes, numbered by the forward pass that they belong to.

Autograd joins each backward operator to its forward one, by a `fwdbwd` flow or a sequence number. `forward` says which
layer that operator ran in, whatever method labelled the pass, so the backward pass need not mirror the forward: a
frozen embedding, LoRA or frozen layers make no difference. Compiled code has one operator for all layers, and is left
to cadence.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from layertrack.evidence import recompute
from layertrack.evidence.advice import Remedy
from layertrack.evidence.forward import Forward, Origin, Owner, Span, from_launches, from_scopes, nodes_between
from layertrack.evidence.host import Host, HostThread, Spans
from layertrack.evidence.judge import Fault, Shown, judge
from layertrack.evidence.model import Findings, Layer, Pass
from layertrack.evidence.scopes.passes import layers_by_gpu
from layertrack.evidence.scopes.run import ScopedRun
from layertrack.trace.index import AutogradOp, GpuEvent, Row

_EVIDENCE = {
    "backward": "autograd links each backward operator to a forward one, whose layer is known",
    "recompute": "the layers' forward work runs again inside their backward pass",
}


@dataclass
class Training(Findings):
    linked: set[Pass] = field(default_factory=set)  # the forward passes whose backward pass is labelled or listed


def training_passes(host: Host, passes: Iterable[Pass], scoped: Mapping[ScopedRun, list[Pass]]) -> Training:
    """`passes` are the forward passes, with their final numbers. `scoped` has those that came from host scopes."""
    training = Training()
    origins = {row: _origins(host, thread) for row, thread in host.threads.items() if thread.thread.backward_ops}
    if not origins:
        return training
    nodes_ns = _node_starts(host, origins)
    forwards = sorted(_forwards(host, list(passes), scoped, nodes_ns), key=lambda forward: forward.spans[0].start_ns)
    unmended = {row: Spans(own) for row, own in _spans_by_thread(forwards).items()}
    for row, links in origins.items():
        recompute.mend_ends(host.threads[row], links, unmended, nodes_ns[row])
    spans = _spans_by_thread(forwards)
    first_run = {row: Spans(own) for row, own in spans.items()}
    for row, links in origins.items():
        thread, own = host.threads[row], [each for each in forwards if each.host.thread.row[0] == row[0]]
        again = recompute.by_scopes(thread, own, links, first_run)
        # Reentrant checkpointing differentiates the recomputed operators, not the first ones.
        owners = {**first_run, row: Spans(spans[row] + again)}
        backward = [
            Span(op.start_ns, op.end_ns, owner)
            for op, origin in links.items()
            if origin.thread in owners and (owner := owners[origin.thread].at(origin.time_ns))
        ]
        unscoped = list(recompute.by_operators(thread, backward, nodes_ns[row]))
        not_backward = Spans([*again, *(span for span, _ in unscoped)])
        again += [span for span, is_one_layer in unscoped if is_one_layer]
        # Selective checkpointing recomputes only some layers, so a recompute pass is not judged.
        training.passes += chain.from_iterable(_passes(thread, again, Spans([]), "recompute").values())
        reached = set(links.values())
        for forward, found in _passes(thread, backward, not_backward, "backward").items():
            training.linked.update(forward.passes)
            if fault := judge(_shown(forward, found, nodes_ns[forward.host.thread.row], reached, host)):
                training.leave_out(found[0], fault.reason, fault.remedy)
            else:
                training.passes += found
    return training


def _spans_by_thread(forwards: list[Forward]) -> defaultdict[Row, list[Span]]:
    spans: defaultdict[Row, list[Span]] = defaultdict(list)
    for forward in forwards:
        spans[forward.host.thread.row] += forward.spans
    return spans


def _origins(host: Host, thread: HostThread) -> dict[AutogradOp, Origin]:
    row = thread.thread.row
    origins: dict[AutogradOp, Origin] = {}
    for forward_row, forward_ns, backward_row, backward_ns in host.index.backward_links:
        if backward_row == row and (op := thread.backward.at(backward_ns)):
            origins[op] = Origin(forward_row, forward_ns)
    # Each thread counts its own sequence numbers, so one that two threads used proves nothing.
    numbered = [other for other in host.index.threads.values() if other.row[0] == row[0] and other.forward_op_starts_ns]
    for op in thread.thread.backward_ops:
        if op not in origins and op.sequence_number is not None:
            starts = [(other.row, other.forward_op_starts_ns.get(op.sequence_number)) for other in numbered]
            earlier = [Origin(where, ns) for where, ns in starts if ns is not None and ns < op.start_ns]
            if len(earlier) == 1:
                origins[op] = earlier[0]
    return origins


def _node_starts(host: Host, origins: Mapping[Row, Mapping[AutogradOp, Origin]]) -> dict[Row, list[int]]:
    """When each thread started an operator that autograd recorded."""
    starts_ns = {row: set(thread.thread.forward_op_starts_ns.values()) for row, thread in host.threads.items()}
    for origin in (origin for own in origins.values() for origin in own.values() if origin.thread in starts_ns):
        starts_ns[origin.thread].add(origin.time_ns)
    return {row: sorted(own) for row, own in starts_ns.items()}


def _forwards(
    host: Host, passes: list[Pass], scoped: Mapping[ScopedRun, list[Pass]], nodes_ns: Mapping[Row, list[int]]
) -> Iterator[Forward]:
    labelled = set(passes)
    yield from (from_scopes(run, own) for run, own in scoped.items() if own and labelled.issuperset(own))
    turns_ns: defaultdict[object, list[int]] = defaultdict(list)
    for row, thread in host.threads.items():
        turns_ns[row[0]] = sorted([*turns_ns[row[0]], *(op.start_ns for op in thread.thread.backward_ops)])
    for found in (found for found in passes if not found.layers[0].scope):
        middle = found.layers[len(found.layers) // 2]
        for row, _ in Counter(event.launch.thread for event in middle.work if event.launch).most_common(1):
            if forward := from_launches(found, host.threads[row], nodes_ns[row], turns_ns[row[0]]):
                yield forward


def _shown(forward: Forward, backward: list[Pass], nodes_ns: list[int], reached: set[Origin], host: Host) -> Shown:
    """A backward pass runs down to the first layer for which autograd recorded anything. Those before are frozen."""
    row, expected = forward.host.thread.row, forward.layer_ids()
    recorded = (
        (span.owner.layer_id, time_ns)
        for span in forward.spans
        for time_ns in nodes_between(nodes_ns, span.start_ns, span.end_ns)
    )
    lowest, first_ns = next(recorded, (min(expected), None))
    end_ns = max(found.end_ns for found in backward)
    goes_on = any(gpu.work[-1].end_ns > end_ns for gpu in host.index.gpus if gpu.work and gpu.host_pid == row[0])
    # Flows exist only for what ran backward, so they alone cannot tell frozen layers from a capture that stops early.
    if forward.host.thread.forward_op_starts_ns or goes_on:
        expected = {number for number in expected if number >= lowest}
    seen = {layer.layer_id for found in backward for layer in found.layers}
    reason = f"its backward pass shows only {len(seen)} of {len(expected | seen)} layers"
    has_end = first_ns is None or Origin(row, first_ns) in reached or goes_on or bool(backward[0].host_thread)
    return Shown(True, has_end, lost=Fault(reason, Remedy.WHOLE_PASS) if expected - seen else None)


def _passes(thread: HostThread, owned: list[Span], other: Spans[Owner], direction: str) -> dict[Forward, list[Pass]]:
    """What is launched inside `other` is not theirs."""
    work: defaultdict[Forward, defaultdict[int, list[GpuEvent]]] = defaultdict(lambda: defaultdict(list))
    owners = Spans(owned)
    for call in thread.thread.launches if owned else ():
        if call.work and (owner := owners.at(call.start_ns)) and not other.at(call.start_ns):
            work[owner.forward][owner.layer_id] += call.work
    layers = {forward: layers_by_gpu(by_layer) for forward, by_layer in work.items()}
    for start_ns, end_ns, (forward, layer_id) in sorted(owned, key=lambda span: span.start_ns):
        if forward.passes[0].host_thread:
            row = layers.setdefault(forward, {}).setdefault(thread.thread.row[0], [])
            if row and row[-1].layer_id == layer_id:
                row[-1].end_ns = max(row[-1].end_ns, end_ns)
            else:
                row.append(Layer(layer_id, start_ns, end_ns, []))
    passes: defaultdict[Forward, list[Pass]] = defaultdict(list)
    for forward, by_gpu in layers.items():
        for found in forward.passes:
            if own := sorted(by_gpu.get(found.pid, []), key=lambda layer: layer.start_ns):
                ran = replace(found, layers=own, direction=direction, forward=found)
                passes[forward].append(replace(ran, evidence=_EVIDENCE[direction], landmarks=[]))
    return passes
