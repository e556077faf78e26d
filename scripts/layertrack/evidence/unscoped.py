"""The methods for work that no scope labels: reference, cadence and anchor."""

from __future__ import annotations

from layertrack.errors import Refusal
from layertrack.evidence.anchor import Claim, claimed_passes, the_matching_gpu
from layertrack.evidence.cadence.drafts import doubt_draft_steps
from layertrack.evidence.cadence.passes import KnownDepth, cadence_passes, has_a_cadence, pass_of
from layertrack.evidence.cadence.runs import Cadence
from layertrack.evidence.cadence.sequence import Sequence
from layertrack.evidence.cross_check import cross_check
from layertrack.evidence.depth import Depth
from layertrack.evidence.host import Host, Spans
from layertrack.evidence.model import Pass, work_of
from layertrack.evidence.reference import reference_passes, templates_of
from layertrack.evidence.refusals import candidates_of
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.scopes.passes import find_runs
from layertrack.trace.index import GpuEvent


class Unscoped:
    def __init__(self, host: Host, request: Request, decision: Decision) -> None:
        self.host, self.request, self.decision = host, request, decision
        self.depths = {depth.layers for depth in request.depths}
        self.reference_fault: str | None = None

    def by_order_of_kernels(self, spoken_for: set[GpuEvent], cut_work: set[GpuEvent]) -> None:
        decision = self.decision
        cadences = [Cadence(Sequence(gpu, self.host, spoken_for)) for gpu in self.request.gpus]
        by_reference = self._by_reference(cadences)
        decision.passes += by_reference
        known = [*self._proven_depths(), *map(KnownDepth, self.request.depths)]
        taken = work_of(by_reference)
        scoped = list(decision.passes)
        for cadence in cadences:
            doubt_draft_steps(cadence.runs, scoped)
            decision.extend(cadence_passes(cadence, known, taken, cut_work))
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

    def backward_passes(self) -> list[Pass]:
        """Cadence leaves backward passes out."""
        return []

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

    def by_anchor(self, claim: Claim, training: list[Pass]) -> list[Pass]:
        decision, depth = self.decision, self.request.depths[0].layers
        gpu, matches = the_matching_gpu(self.request.gpus, claim)
        passes = claimed_passes(gpu, matches, claim, depth)
        cadence = Cadence(Sequence(gpu, self.host, work_of(decision.passes)))
        proven = decision.passes + training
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
        return passes
