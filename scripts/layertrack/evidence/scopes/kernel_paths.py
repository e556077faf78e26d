"""Kernels that carry their module's path, as PyTorch's graph annotations write it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from itertools import groupby
from operator import attrgetter

from layertrack.evidence.advice import Remedy
from layertrack.evidence.host import Host
from layertrack.evidence.judge import Fault, Shown, judge
from layertrack.evidence.model import Findings, Layer, Pass
from layertrack.evidence.scopes.numbered import layer_number
from layertrack.trace.annotations import PATH_JOINER
from layertrack.trace.index import Gpu, GpuEvent, RowId

Position = tuple[str, int]  # a stack's path and a layer's number
Run = dict[int, list[GpuEvent]]
_HEAD_KERNELS = 4  # fewer without a layer's path may be another stream's
_LONGEST_GAP = 32  # events; after more, a stream that serves one layer is in the next pass


def passes_from_paths(gpu: Gpu, host: Host, taken: Collection[GpuEvent], depths: Collection[int]) -> Findings:
    findings = Findings()
    for stack, runs in _runs(gpu, host, taken).items():
        lowest, highest = min(map(min, runs)), max(map(max, runs))
        for run in (run for run in runs if len(run) > 1):
            layers = [Layer.around(number - lowest, run[number]) for number in sorted(run)]
            evidence = f"each kernel names its layer, as in {stack}.{lowest}"
            phase = host.phase_of(layers[0].work[0].launch)
            found = Pass(gpu.pid, stack, "scopes", layers, len(layers), evidence, phase, recorded_first_layer=lowest)
            may_go_on = len(layers) not in depths and len(runs) == 1
            shown = Shown(
                not (gpu.work[0] in run.get(lowest, ()) and _is_short(run, lowest, runs)),
                not (_last_kernel(gpu) in run.get(highest, ()) and (may_go_on or _is_short(run, highest, runs))),
            )
            if len(run) < highest - lowest + 1:
                shown.lost = Fault(
                    f"only {len(run)} of layers {lowest} to {highest} are in the capture", Remedy.WHOLE_PASS
                )
            if fault := judge(shown):
                findings.leave_out(found, fault.reason, fault.remedy)
            else:
                findings.passes.append(found)
    return findings


def _last_kernel(gpu: Gpu) -> GpuEvent:
    return next((event for event in reversed(gpu.work) if event.category == "kernel"), gpu.work[-1])


def _is_short(run: Run, number: int, runs: list[Run]) -> bool:
    """Whether that layer has fewer kernels than it has in any other pass, or than any other layer has."""
    same = [other[number] for other in runs if other is not run and number in other and len(other) == len(run)]
    return len(run[number]) < min(map(len, same or [work for other, work in run.items() if other != number]))


def _opens_again(event: GpuEvent, run: Run, number: int) -> bool:
    """A pass that lost its later layers ends on the number with which the next one starts."""
    return number in run and (run[number][0].module_path, run[number][0].name) == (event.module_path, event.name)


@cache
def _position(path: str) -> Position | None:
    """A kernel that is fused across two layers goes to the one with more of its paths, or else opens the later."""
    positions = [position for part in path.split(PATH_JOINER) if (position := layer_number(part))]
    own = [position for position in positions if position[0] == positions[0][0]]
    return max(own, key=lambda position: (own.count(position), position), default=None)


def _positions(gpu: Gpu, taken: Collection[GpuEvent]) -> Iterable[tuple[GpuEvent, Position | None]]:
    """Work that lost its path, or has a stray one, is in the layer that its stream runs before and after it."""
    if not any(map(attrgetter("module_path"), gpu.work)):
        return ()
    positions = [_position(e.module_path) if e.module_path and e not in taken else None for e in gpu.work]
    known = set(filter(None, positions))
    inner = {(stack, n) for stack, n in known if (stack, n - 1) in known and (stack, n + 1) in known}
    by_stream = defaultdict(list)
    for at, event in enumerate(gpu.work):
        by_stream[event.stream].append(at)
    for indexes in by_stream.values():
        spells = [list(spell) for _, spell in groupby(indexes, positions.__getitem__)]
        for before, spell, after in zip(spells, spells[1:], spells[2:], strict=False):
            if not (around := positions[before[-1]]) or around != positions[after[0]]:
                continue
            if positions[spell[0]]:
                is_stray = len(spell) == 1 and len(before) + len(after) > 2
            else:  # after a first or last layer, more may be a head
                is_stray = len(spell) < _HEAD_KERNELS or (around in inner)
            is_near = after[0] - before[-1] < _LONGEST_GAP
            if (
                is_stray
                and is_near
                and _from_one_thread([gpu.work[at] for at in (before[-1], *spell, after[0])], taken)
            ):
                for at in spell:
                    positions[at] = around
    return zip(gpu.work, positions, strict=True)


def _from_one_thread(events: list[GpuEvent], taken: Collection[GpuEvent]) -> bool:
    threads = {event.launch.thread for event in events if event.launch}
    return len(threads) < 2 and not any(event in taken for event in events)


def _runs(gpu: Gpu, host: Host, taken: Collection[GpuEvent]) -> dict[str, list[Run]]:
    runs: defaultdict[str, list[Run]] = defaultdict(list)
    reached: defaultdict[str, dict[RowId, int]] = defaultdict(dict)  # the latest layer on each stream
    highest: dict[str, int] = {}
    unnumbered = on_any_stream = 0
    for event, found in _positions(gpu, taken):
        if not found or (event.launch and host.threads[event.launch.thread].backward.at(event.launch.start_ns)):
            # A head or a loss parts the last layer from its own backward, which carries the same path.
            unnumbered += event.category == "kernel" and any(event.stream in streams for streams in reached.values())
            on_any_stream += event.category == "kernel"
            continue
        stack, number = found
        # A side stream may run a layer behind, but no stream goes back within a pass.
        goes_back = number < reached[stack].get(event.stream, 0) or number < highest.get(stack, 0) - 1
        goes_back |= number < highest.get(stack, 0) and on_any_stream > 1
        goes_back |= on_any_stream >= _HEAD_KERNELS and stack in runs and _opens_again(event, runs[stack][-1], number)
        on_any_stream = 0
        if stack not in runs or goes_back or (unnumbered >= _HEAD_KERNELS and number <= highest[stack]):
            runs[stack].append({})
            reached[stack], highest[stack] = {}, number
        runs[stack][-1].setdefault(number, []).append(event)
        reached[stack][event.stream], highest[stack], unnumbered = number, max(number, highest[stack]), 0
    return runs
