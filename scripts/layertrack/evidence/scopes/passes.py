"""Gather a trace's scoped runs into stacks, and place the whole ones at GPU time."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from layertrack.evidence.advice import Remedy
from layertrack.evidence.host import Host, HostThread, Spans, launches_between, launches_kernels
from layertrack.evidence.judge import Fault, Shown
from layertrack.evidence.model import HostSpan, Layer, LeftOut, Pass
from layertrack.evidence.scopes.chosen import chosen_runs, matches
from layertrack.evidence.scopes.modules import module_runs
from layertrack.evidence.scopes.numbered import numbered_runs
from layertrack.evidence.scopes.run import SCOPES_MISSING, ScopedRun
from layertrack.trace.calls import call_kind
from layertrack.trace.index import GpuEvent, RowId, TraceIndex

_GRAPH_CAPTURE = Fault(
    "its launches never ran on the GPU, as in a graph capture",
    "Label a trace of the graph's replay, and pass this file as --reference-trace.",
)
_OTHER_ORDER = Fault("it runs the layers in another order than other passes do", Remedy.ONE_BATCH)
_UNSURE_END = "the profiler lost the end of its scope, so it may hold work that is not its own"


def find_runs(host: Host, pattern: re.Pattern[str] | None, depths: Collection[int]) -> list[ScopedRun]:
    by_process: defaultdict[RowId, list[ScopedRun]] = defaultdict(list)
    for row, thread in host.threads.items():
        on_gpu = bool(host.index.gpus) or any(launches_kernels(call.name) for call in thread.thread.launches)
        by_process[row[0]] += _runs_on(thread, pattern, depths, on_gpu)
    runs = []
    for process_runs in by_process.values():
        taken: Counter[str] = Counter()
        for stack in _stacks(sorted(process_runs, key=lambda run: run.start_ns)):
            name = max(stack, key=lambda run: len(run.blocks)).stack
            taken[name] += 1
            _require_every_layer(stack)
            for run in stack:
                run.stack = name if taken[name] == 1 else f"{name} #{taken[name]}"
            runs += stack
    return runs


def _runs_on(
    thread: HostThread, pattern: re.Pattern[str] | None, depths: Collection[int], on_gpu: bool
) -> list[ScopedRun]:
    if pattern:
        scopes = [scope for scope in thread.forward_scopes if matches(pattern, scope.name)]
        return numbered_runs(thread, scopes, depths, chosen=True) or chosen_runs(thread, pattern, depths, on_gpu=on_gpu)
    numbered = numbered_runs(thread, thread.forward_scopes, depths, chosen=False)
    return _reconciled(numbered, module_runs(thread, depths, on_gpu=on_gpu))


def _reconciled(numbered: list[ScopedRun], by_modules: list[ScopedRun]) -> list[ScopedRun]:
    """Where both cover one pass the annotations win: they know a pipeline stage's true numbers."""
    annotated = Spans(
        (block.start_ns, block.end_ns, (run, at))
        for run in numbered
        if len(run.blocks) > 1
        for at, block in enumerate(run.blocks)
    )
    kept: list[ScopedRun] = []
    overruled: set[ScopedRun] = set()
    inside_one: defaultdict[tuple[ScopedRun, str], dict[int, list[ScopedRun]]] = defaultdict(dict)
    for run in by_modules:
        places = [annotated.at((block.start_ns + block.end_ns) // 2) for block in run.blocks]
        twin, at = next(filter(None, places), (None, 0))
        if not twin:
            kept.append(run)
        elif len(set(places)) == 1 and len(places) > 1:
            inside_one[twin, run.identities()[0]].setdefault(at, []).append(run)
        elif (None in places or twin.fault) and len(twin.blocks) < len(run.blocks) and not run.fault:
            overruled.update(place[0] for place in places if place)  # only some were annotated, or several at once
            if twin.recorded_first_layer and twin.recorded_first_layer + at > 1 and places[0]:
                run.recorded_first_layer = twin.recorded_first_layer + at
            kept.append(run)
        elif not twin.recorded_first_layer:
            twin.has_embedding = run.has_embedding
            # Where the annotations hold every block, they settle what the blocks leave open, except the ends.
            twin.shown = twin.shown.joined(run.shown if None in places else Shown(run.shown.start, run.shown.end))
    # Other modules in each annotation are a layer's parts. The same ones in each are a pass.
    for (twin, _), by_position in inside_one.items():
        if len(by_position) > 1:
            overruled.add(twin)
            kept += [run for runs in by_position.values() for run in runs]
    return [run for run in numbered if run not in overruled] + kept


def _stacks(runs: list[ScopedRun]) -> list[list[ScopedRun]]:
    """Runs that share a layer, or an annotation's path, are passes through one stack."""
    stacks: list[list[ScopedRun]] = []
    stack_of: dict[str, list[ScopedRun]] = {}
    for run in runs:
        keys = _keys(run)
        known = list({id(stack): stack for key in keys if (stack := stack_of.get(key))}.values())
        if not known:
            stacks.append([])
        home = known[0] if known else stacks[-1]
        for other in known[1:]:
            stack_of.update({key: home for member in other for key in _keys(member)})
            home += other
            other.clear()
        home.append(run)
        stack_of.update(dict.fromkeys(keys, home))
    return [stack for stack in stacks if len({name for run in stack for name in run.identities()}) > 1]


def _keys(run: ScopedRun) -> tuple[str, ...]:
    return run.identities() if run.recorded_first_layer is None else (run.stack,)


def _require_every_layer(stack: list[ScopedRun]) -> None:
    layers = {name for run in stack for name in run.identities()}
    orders = Counter(run.identities() for run in stack if not run.fault and len(run.blocks) == len(layers))
    for run in stack:
        if run.fault:
            continue
        if len(run.blocks) < len(layers):
            is_at_an_edge = run.recorded_first_layer is None or run in (stack[0], stack[-1])
            remedy = Remedy.WHOLE_PASS if is_at_an_edge else SCOPES_MISSING.remedy
            run.shown.gap = Fault(f"it holds only {len(run.blocks)} of the stack's {len(layers)} layers", remedy)
        elif len(orders) > 1 and 2 * orders[run.identities()] <= orders.total():
            run.shown.mixed = _OTHER_ORDER


def place_on_gpus(run: ScopedRun, index: TraceIndex) -> list[Pass] | LeftOut:
    """One pass for each GPU that ran some of the layers."""
    row, depth, has_gpus = run.host.thread.row, len(run.blocks), bool(index.gpus)
    work = [[event for call in calls for event in call.work] for calls in run.launches_by_block()]
    if fault := run.fault or (_without_work(run, work, index) if has_gpus and not all(work) else None):
        first = next((events[0] for events in work if events), None)
        pid, start_ns = (first.pid, first.start_ns) if first else (row[0], run.start_ns)
        end_ns = max((event.end_ns for events in work for event in events), default=run.end_ns)
        return LeftOut(pid, run.stack, start_ns, fault.reason, fault.remedy, end_ns)
    if has_gpus:
        layers = layers_by_gpu(dict(enumerate(work)))
        evidence = f"{run.evidence}, each with the GPU work that it launched"
    else:
        layers = {row[0]: [Layer(number, b.start_ns, b.end_ns, []) for number, b in enumerate(run.blocks)]}
        evidence = f"{run.evidence}, in host time"
    for layer in (layer for own in layers.values() for layer in own):
        block = run.blocks[layer.layer_id]
        layer.doubt = _UNSURE_END if block.has_unsure_end else None
        layer.scope = HostSpan(row, block.start_ns, block.end_ns)
    return [
        Pass(
            pid,
            run.stack,
            "scopes",
            gpu_layers,
            depth,
            evidence,
            run.host.phase_at(run.start_ns),
            recorded_first_layer=run.recorded_first_layer,
            has_embedding=run.has_embedding,
            host_thread=None if has_gpus else row,
        )
        for pid, gpu_layers in layers.items()
    ]


def _without_work(run: ScopedRun, work: list[list[GpuEvent]], index: TraceIndex) -> Fault:
    thread, missing = run.host.thread, [number for number, events in enumerate(work) if not events]
    if len(missing) == len(work):
        if any("BeginCapture" in call.name for call in thread.launches):
            return _GRAPH_CAPTURE
        if not any(call_kind(call.name) for call in launches_between(thread, run.start_ns, run.end_ns)):
            return _without_launches(run, index)
    reason = f"{len(missing)} of its {len(work)} layers have no GPU work in the capture"
    return Fault(reason, Remedy.FEWER_STEPS)


def _without_launches(run: ScopedRun, index: TraceIndex) -> Fault:
    for other in index.threads.values():
        if any(call.work for call in launches_between(other, run.start_ns, run.end_ns)):
            reason = (
                f"its scopes are on thread {run.host.thread.row[1]} and the launches of that time on thread "
                f"{other.row[1]}, and the two do not fit together as one thread"
            )
            return Fault(reason, Remedy.DEPTH)
    reason = "its scopes hold no launches: the layers ran on the CPU, or the launches were not recorded"
    return Fault(reason, Remedy.DEPTH)


def layers_by_gpu(work: dict[int, list[GpuEvent]]) -> dict[RowId, list[Layer]]:
    layers: defaultdict[RowId, list[Layer]] = defaultdict(list)
    for number, events in work.items():
        # A copy from the GPU that holds the layer before is no reason for a guide there.
        for pid in {event.pid for event in events if event.category == "kernel"} or {event.pid for event in events}:
            layers[pid].append(Layer.around(number, [event for event in events if event.pid == pid]))
    return layers
