"""Give each pass the strongest method that it has evidence for, or say why nothing holds."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from itertools import chain, pairwise

from layertrack.errors import Refusal
from layertrack.evidence.advice import Advisor, Remedy
from layertrack.evidence.anchor import Claim
from layertrack.evidence.audit import audit
from layertrack.evidence.host import Host
from layertrack.evidence.kinds import apply_stated_kinds
from layertrack.evidence.model import Findings, LeftOut, Pass, work_of
from layertrack.evidence.numbering import apply_first_layer
from layertrack.evidence.refusals import depth_misfit, nothing_holds
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.scopes.kernel_paths import passes_from_paths
from layertrack.evidence.scopes.passes import find_runs, place_on_gpus
from layertrack.evidence.scopes.run import ScopedRun
from layertrack.evidence.towers import unlike_a_tower, without_false_towers
from layertrack.evidence.training import training_passes
from layertrack.evidence.unscoped import Unscoped
from layertrack.trace.index import GpuEvent, TraceIndex, start_of


def decide(index: TraceIndex, request: Request) -> Decision:
    decider = _Decider(index, request)
    try:
        decider.decide()
    except Refusal as refusal:
        decider.decision.refusal, decider.decision.passes = str(refusal), []
        decider.advise()
    return decider.decision


class _Decider:
    def __init__(self, index: TraceIndex, request: Request) -> None:
        self.index, self.request, self.host = index, request, Host(index)
        self.decision, self.advisor = Decision(), Advisor(self.host, request)
        self.depths = {depth.layers for depth in request.depths}
        self.scoped: dict[ScopedRun, list[Pass]] = {}
        self.spoken_for: set[GpuEvent] = set()  # scopes have ruled on this work, so cadence must not
        self.cut_work: set[GpuEvent] = set()  # scopes left it out, but cadence may yet show its ends

    def decide(self) -> None:
        decision, request = self.decision, self.request
        self._by_scopes()
        if request.claim:
            self._by_anchor(request.claim)
        else:
            self._by_order_of_kernels()
        self._go_on_with(audit(decision.passes, self.index))
        self._drop_interleaved_passes()
        apply_stated_kinds(decision.passes, request)
        self.advise()
        if not decision.passes:
            raise Refusal(nothing_holds(self.index, request.depths, decision, self.advisor))
        self._number_passes()

    def advise(self) -> None:
        self.decision.left_out = self.advisor.advised(self.decision)

    def _go_on_with(self, findings: Findings) -> None:
        self.decision.passes = []
        self.decision.extend(findings)

    def _by_order_of_kernels(self) -> None:
        decision, request = self.decision, self.request
        unscoped = Unscoped(self.host, request, decision)
        unscoped.by_order_of_kernels(self.spoken_for, self.cut_work)
        self._go_on_with(without_false_towers(decision.passes, request.depths, self.index))
        fitting = self._fitting_stacks()
        # A config that states only its towers' depths says nothing against another stack.
        if decision.passes and not fitting and not all(depth.is_tower for depth in request.depths):
            raise Refusal(depth_misfit(self.index, request.depths, decision))
        self._go_on_with(apply_first_layer(decision.passes, self.index, request.numbering, fitting))
        self._mention_inner_blocks()
        training = training_passes(self.host, decision.passes, self.scoped)
        decision.passes += unscoped.backward_passes(training.linked)
        decision.extend(training)
        decision.left_out += unscoped.unexplained_backward_passes()
        decision.extend(unscoped.drafts())

    def _mention_inner_blocks(self) -> None:
        labelled = set(self.decision.passes)
        runs = {run.stack: run for run, passes in self.scoped.items() if not labelled.isdisjoint(passes)}
        for stack, run in runs.items():
            if run.inner_blocks:
                count, name = run.inner_blocks
                self.decision.notes.append(
                    f"The {len(run.blocks)} {stack} layers hold {count} {name} blocks in all. "
                    f"To label those blocks instead, pass --num-layers {count}."
                )

    def _by_scopes(self) -> None:
        decision, pattern = self.decision, self.request.layer_scope
        pids = {gpu.pid for gpu in self.request.gpus}
        others = {gpu.pid for gpu in self.index.gpus} - pids
        runs = find_runs(self.host, pattern, self.depths)
        if pattern and not runs:
            raise Refusal(
                f"--layer-scope {pattern.pattern!r} matches no run of two or more scopes that follow one another. "
                "Name the layer blocks themselves; --check without the flag lists the commonest scope names."
            )
        for run in runs:
            placed = place_on_gpus(run, self.index)
            if isinstance(placed, LeftOut):
                decision.left_out += [placed] * (placed.pid not in others)
                ruled_on = self.cut_work if run.fault and not run.fault.is_final else self.spoken_for
                ruled_on.update(event for calls in run.launches_by_block() for call in calls for event in call.work)
            else:
                self.scoped[run] = [found for found in placed if found.pid not in others]
                decision.passes += self.scoped[run]
        self.spoken_for |= work_of(decision.passes)
        for gpu in self.request.gpus if not pattern else []:
            by_path = passes_from_paths(gpu, self.host, self.spoken_for, self.depths)
            decision.extend(by_path)
            self.spoken_for |= work_of(by_path.passes)
            for entry in by_path.left_out:
                first, end = (bisect_left(gpu.work, ns or 0, key=start_of) for ns in (entry.start_ns, entry.end_ns))
                self.cut_work.update(gpu.work[first:end])

    def _fitting_stacks(self) -> set[str]:
        """A pipeline stage is shallower than its model's config."""
        passes, depths, first_layer = self.decision.passes, self.request.depths, self.request.first_layer
        unlike = unlike_a_tower(passes, depths, self.index)
        return {
            found.stack
            for found in passes
            for depth in depths
            if (found.depth == depth.layers and found not in unlike)
            or (
                depth.from_config
                and not depth.is_tower
                and first_layer is not None
                and first_layer + found.depth <= depth.layers
            )
        }

    def _by_anchor(self, claim: Claim) -> None:
        decision = self.decision
        training = training_passes(self.host, chain.from_iterable(self.scoped.values()), self.scoped)
        passes = Unscoped(self.host, self.request, decision).by_anchor(claim, training.passes)
        decision.left_out = []
        self._go_on_with(without_false_towers(passes, self.request.depths, self.index))
        self._go_on_with(apply_first_layer(decision.passes, self.index, self.request.numbering, ()))

    def _drop_interleaved_passes(self) -> None:
        """One flat row cannot show two passes at once. Passes may still overlap by the end of a layer."""
        tangled = set()
        for passes in self._rows():
            for earlier, later in pairwise(passes):
                if later.start_ns <= max(layer.start_ns for layer in earlier.layers):
                    tangled |= {earlier, later}
        tangled |= {found for found in self.decision.passes if found.forward in tangled}
        for found in (found for found in self.decision.passes if found in tangled):
            self.decision.leave_out(
                found, "it is interleaved with another pass, as micro-batches are", Remedy.ONE_BATCH
            )
        self.decision.passes = [found for found in self.decision.passes if found not in tangled]

    def _number_passes(self) -> None:
        for passes in self._rows():
            for number, found in enumerate(passes):
                found.index = number
        for found in self.decision.passes:
            found.index = (found.forward or found).index
        self.decision.passes.sort(key=lambda found: found.start_ns)
        self.decision.left_out.sort(key=lambda entry: entry.start_ns)

    def _rows(self) -> list[list[Pass]]:
        rows = defaultdict(list)
        for found in sorted(self.decision.passes, key=lambda found: found.start_ns):
            rows[found.pid, found.host_thread, found.stack, found.direction].append(found)
        return list(rows.values())
