"""Give each pass the strongest method that it has evidence for, or say why nothing holds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from layertrack.errors import Refusal
from layertrack.evidence.anchor import Claim, claimed_passes, the_matching_gpu
from layertrack.evidence.cadence.drafts import doubt_draft_steps
from layertrack.evidence.cadence.passes import KnownDepth, cadence_passes, has_a_cadence, pass_of
from layertrack.evidence.cadence.runs import Cadence
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cross_check import cross_check
from layertrack.evidence.depth import Depth
from layertrack.evidence.host import Host, Spans
from layertrack.evidence.model import Findings, LeftOut, Pass, work_of
from layertrack.evidence.reference import reference_passes, templates_of
from layertrack.evidence.refusals import Candidate, candidates_of, depth_misfit, nothing_holds
from layertrack.evidence.scopes.kernel_paths import passes_from_paths
from layertrack.evidence.scopes.passes import find_runs, place_on_gpus
from layertrack.evidence.scopes.run import OPEN_TO_CADENCE, ScopedRun
from layertrack.evidence.scopes.training import training_passes
from layertrack.evidence.stages import Numbering, apply_first_layer, stage_in_name
from layertrack.trace.index import Gpu, GpuEvent, TraceIndex


@dataclass
class Request:
    gpus: list[Gpu]
    depths: list[Depth] = field(default_factory=list)
    first_layer: int | None = None
    layer_scope: re.Pattern[str] | None = None
    reference: TraceIndex | None = None
    claim: Claim | None = None
    configured: Depth | None = None  # the config's own depth, which --num-layers does not replace
    beside_later_stage: bool = False

    @property
    def numbering(self) -> Numbering:
        return Numbering(self.first_layer, self.configured, self.beside_later_stage)


@dataclass
class Decision(Findings):
    refusal: str | None = None
    candidates: list[Candidate] = field(default_factory=list)  # repeating runs that no known depth fits


def decide(index: TraceIndex, request: Request) -> Decision:
    decider = _Decider(index, request)
    try:
        decider.decide()
    except Refusal as refusal:
        decider.decision.refusal, decider.decision.passes = str(refusal), []
    return decider.decision


class _Decider:
    def __init__(self, index: TraceIndex, request: Request) -> None:
        self.index, self.request, self.host = index, request, Host(index)
        self.decision = Decision()
        self.depths = {depth.layers for depth in request.depths}
        self.scoped: dict[ScopedRun, list[Pass]] = {}
        self.spoken_for: set[GpuEvent] = set()  # scopes have ruled on this work, so cadence must not
        self.cut_work: set[GpuEvent] = set()  # scopes left it out, but cadence may yet show its ends
        self.reference_fault: str | None = None

    def decide(self) -> None:
        decision, request = self.decision, self.request
        self._by_scopes()
        if request.claim:
            self._by_anchor(request.claim)
        else:
            self._by_order_of_kernels()
            self._require_stated_depth()
            numbered = apply_first_layer(decision.passes, self.index, request.numbering, self._main_stacks())
            decision.passes = []
            decision.extend(numbered)
            labelled = set(decision.passes)
            forward = {run: passes for run, passes in self.scoped.items() if passes and labelled.issuperset(passes)}
            decision.extend(training_passes(self.host, forward))
        self._drop_interleaved_passes()
        if not decision.passes:
            raise Refusal(nothing_holds(self.index, request.depths, decision.left_out, decision.candidates))
        self._number_passes()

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
            placed = place_on_gpus(run, has_gpus=bool(self.index.gpus))
            if isinstance(placed, LeftOut):
                decision.left_out += [placed] * (placed.pid not in others)
                ruled_on = self.cut_work if run.fault in OPEN_TO_CADENCE else self.spoken_for
                ruled_on.update(event for calls in run.launches_by_block() for call in calls for event in call.work)
            else:
                self.scoped[run] = [found for found in placed if found.pid not in others]
                decision.passes += self.scoped[run]
        self.spoken_for |= work_of(decision.passes)
        for gpu in self.request.gpus if not pattern else []:
            by_path = passes_from_paths(gpu, self.host, self.spoken_for, self.depths)
            decision.extend(by_path)
            self.spoken_for |= work_of(by_path.passes)

    def _by_order_of_kernels(self) -> None:
        decision = self.decision
        cadences = [Cadence(Sequence(gpu, self.host, self.spoken_for)) for gpu in self.request.gpus]
        by_reference = self._by_reference(cadences)
        decision.passes += by_reference
        known = [*self._proven_depths(), *map(KnownDepth, self.request.depths)]
        taken = work_of(by_reference)
        scoped = list(decision.passes)
        for cadence in cadences:
            doubt_draft_steps(cadence.runs, scoped)
            decision.extend(cadence_passes(cadence, known, taken, self.cut_work))
            if drafts := len(cadence.sequence.draft_steps):
                decision.notes.append(f"{drafts} draft step(s) of speculative decoding carry no guides.")
        labelled = {
            pid: Spans((p.start_ns, p.end_ns, p) for p in decision.passes if p.pid == pid)
            for pid in {found.pid for found in decision.passes}
        }
        decision.candidates = candidates_of(cadences, labelled)
        # One method may have proved what another had to leave out.
        decision.left_out = [
            entry
            for entry in decision.left_out
            if not (entry.pid in labelled and labelled[entry.pid].at(entry.start_ns))
        ]
        if self.reference_fault and not decision.passes:
            raise Refusal(self.reference_fault)
        if self.reference_fault:
            decision.notes.append(f"The reference was passed over: {self.reference_fault}")

    def _by_reference(self, cadences: list[Cadence]) -> list[Pass]:
        if not self.request.reference:
            return []
        host = Host(self.request.reference)
        try:
            templates = templates_of(find_runs(host, self.request.layer_scope, self.depths), host)
        except Refusal as refusal:
            self.reference_fault = str(refusal)
            return []
        passes = [found for cadence in cadences for found in reference_passes(cadence, templates)]
        if not passes:
            self.reference_fault = (
                f"the {len(templates[0].layers)} {templates[0].stack} layers of {host.index.path.name} match no pass "
                "of this trace. Use a reference of the same model, phase and batch size, or --config in its place."
            )
        return passes

    def _proven_depths(self) -> list[KnownDepth]:
        firsts = {(found.stack, found.phase): found for found in reversed(self.decision.passes)}
        return [
            KnownDepth(
                Depth(found.depth, f"the {found.stack} passes labelled by {found.method}", found.stack),
                frozenset(event.name for event in found.work()),
            )
            for found in firsts.values()
            if (not found.recorded_first_layer or self.request.first_layer is not None) and has_a_cadence(found)
        ]

    def _fitting_stacks(self) -> set[str]:
        """A pipeline stage is shallower than its model's config."""
        first_layer = self.request.first_layer
        return {
            found.stack
            for found in self.decision.passes
            for depth in self.request.depths
            if found.depth == depth.layers
            or (depth.from_config and first_layer is not None and first_layer + found.depth <= depth.layers)
        }

    def _require_stated_depth(self) -> None:
        decision = self.decision
        if self.depths and decision.passes and not self._fitting_stacks():
            raise Refusal(depth_misfit(self.request.depths, decision.passes, decision.candidates))

    def _main_stacks(self) -> set[str]:
        """Where --first-layer applies: in each named stage, the fitting stack with the most work."""
        fitting = self._fitting_stacks()
        by_stage: defaultdict[int | None, Counter[str]] = defaultdict(Counter)
        for found in self.decision.passes:
            if found.stack in fitting or not fitting:
                by_stage[stage_in_name(str(found.pid))][found.stack] += found.end_ns - found.start_ns
        return {time_ns.most_common(1)[0][0] for time_ns in by_stage.values()}

    def _by_anchor(self, claim: Claim) -> None:
        decision, depth = self.decision, self.request.depths[0].layers
        gpu, matches = the_matching_gpu(self.request.gpus, claim)
        passes = claimed_passes(gpu, matches, claim, depth)
        cadence = Cadence(Sequence(gpu, self.host, work_of(decision.passes)))
        proven = decision.passes + training_passes(self.host, {r: p for r, p in self.scoped.items() if p}).passes
        proven += self._by_reference([cadence])
        taken = work_of(proven)
        whole = [run for run in cadence.runs if not run.fault and cadence.sequence.kernels[run.edges[1]] not in taken]
        proven += [pass_of(run, Depth(run.depth, "its own count")) for run in whole]
        verdict = cross_check(claim, depth, matches, [found for found in proven if found.pid == gpu.pid], cadence)
        if verdict.objection and not claim.trusted:
            raise Refusal(f"the trace contradicts the anchor: {verdict.objection}. {verdict.advice}")
        for found, method in zip(passes, verdict.confirmed_by, strict=True):
            found.verification = "unverified" if verdict.objection else "verified" if method else "asserted"
            found.evidence += f"; confirmed by {method}" if found.verification == "verified" else ""
        if verdict.objection:
            decision.notes.append(f"The labels are unverified: --trust-anchor overruled that {verdict.objection}.")
        elif not all(verdict.confirmed_by):
            decision.notes.append(
                "The labels are asserted by the user: the trace neither confirms nor contradicts them."
            )
        numbered = apply_first_layer(passes, self.index, self.request.numbering, {passes[0].stack})
        decision.passes, decision.left_out = numbered.passes, numbered.left_out
        decision.notes += numbered.notes

    def _drop_interleaved_passes(self) -> None:
        """One flat row cannot show two passes at once. Passes may still overlap by the end of a layer."""
        tangled = set()
        for passes in self._rows():
            for earlier, later in pairwise(passes):
                if later.start_ns <= max(layer.start_ns for layer in earlier.layers):
                    tangled |= {earlier, later}
        tangled |= {found for found in self.decision.passes if found.forward in tangled}
        for found in (found for found in self.decision.passes if found in tangled):
            self.decision.leave_out(found, "it is interleaved with another pass, as micro-batches are")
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
