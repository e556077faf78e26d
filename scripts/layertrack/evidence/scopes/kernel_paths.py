"""Kernels that carry their module's path, as PyTorch's graph annotations write it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from layertrack.evidence.host import Host
from layertrack.evidence.model import Findings, Layer, Pass
from layertrack.evidence.scopes.numbered import layer_number
from layertrack.evidence.scopes.run import END_NOT_SHOWN, START_NOT_SHOWN
from layertrack.trace.index import Gpu, GpuEvent, RowId

Run = dict[int, list[GpuEvent]]
_HEAD_KERNELS = 4  # fewer without a layer's path may be another stream's


def passes_from_paths(gpu: Gpu, host: Host, taken: Collection[GpuEvent], depths: Collection[int]) -> Findings:
    findings = Findings()
    for stack, runs in _runs(gpu, host, taken).items():
        lowest, highest = min(map(min, runs)), max(map(max, runs))
        for run in (run for run in runs if len(run) > 1):
            layers = [Layer.around(number - lowest, run[number]) for number in sorted(run)]
            evidence = f"the {stack}.N path on each kernel"
            phase = host.phase_of(layers[0].work[0].launch)
            found = Pass(gpu.pid, stack, "scopes", layers, len(layers), evidence, phase, recorded_first_layer=lowest)
            if len(run) < highest - lowest + 1:
                findings.leave_out(found, f"only {len(run)} of layers {lowest} to {highest} are in the capture")
            elif gpu.work[0] in run[lowest] and _is_short(run, lowest, runs):
                findings.leave_out(found, START_NOT_SHOWN)
            elif gpu.work[-1] in run[highest] and (
                _is_short(run, highest, runs) or (len(layers) not in depths and len(runs) == 1)
            ):
                findings.leave_out(found, END_NOT_SHOWN)
            else:
                findings.passes.append(found)
    return findings


def _is_short(run: Run, number: int, runs: list[Run]) -> bool:
    """Whether that layer has fewer kernels than it has in any other pass, or than any other layer has."""
    same = [other[number] for other in runs if other is not run and number in other and len(other) == len(run)]
    return len(run[number]) < min(map(len, same or [work for other, work in run.items() if other != number]))


def _opens_again(event: GpuEvent, run: Run, number: int) -> bool:
    """A pass that lost its later layers ends on the number with which the next one starts."""
    return number in run and (run[number][0].module_path, run[number][0].name) == (event.module_path, event.name)


def _runs(gpu: Gpu, host: Host, taken: Collection[GpuEvent]) -> dict[str, list[Run]]:
    runs: defaultdict[str, list[Run]] = defaultdict(list)
    reached: defaultdict[str, dict[RowId, int]] = defaultdict(dict)  # the latest layer on each stream
    highest: dict[str, int] = {}
    unnumbered = on_any_stream = 0
    for event in gpu.work:
        found = layer_number(event.module_path) if event.module_path and event not in taken else None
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
