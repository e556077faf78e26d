"""The methods for work that no scope labels: reference, cadence and anchor."""

from __future__ import annotations

from dataclasses import replace

from layertrack.errors import Refusal
from layertrack.evidence.anchor import Claim, claimed_passes, the_matching_gpu
from layertrack.evidence.cadence import Labeller, Survey
from layertrack.evidence.chain import Chain
from layertrack.evidence.cross_check import CrossCheck
from layertrack.evidence.host import Host, Spans
from layertrack.evidence.model import Pass, work_of
from layertrack.evidence.reference import reference_passes, templates_of
from layertrack.evidence.refusals import main_candidates
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.scopes.passes import find_runs
from layertrack.trace.index import GpuEvent


class Unscoped:
    def __init__(self, host: Host, request: Request, decision: Decision) -> None:
        self._host, self._request, self._decision = host, request, decision
        self._labellers: list[Labeller] = []
        self._reference_fault: str | None = None

    def by_order_of_kernels(self, spoken_for: set[GpuEvent], cut_work: set[GpuEvent]) -> None:
        """Scopes have ruled on `spoken_for`. They left `cut_work` out, but its kernels may yet show its ends."""
        decision, request = self._decision, self._request
        surveys = [Survey(Chain(gpu, self._host, spoken_for), request.depths, decision.passes) for gpu in request.gpus]
        by_reference = self._by_reference(surveys)
        decision.passes += by_reference
        taken = work_of(by_reference)
        # A later stage's own numbers say nothing of where its other passes start.
        proven = [
            found for found in decision.passes if not found.recorded_first_layer or request.first_layer is not None
        ]
        self._labellers = [Labeller(survey, request.depths, proven, taken) for survey in surveys]
        for labeller in self._labellers:
            decision.extend(labeller.findings(cut_work))
        decision.candidates = main_candidates([each for labeller in self._labellers for each in labeller.candidates()])
        self._forget_what_another_method_proved()
        if self._reference_fault and not decision.passes:
            raise Refusal(self._reference_fault)
        if self._reference_fault:
            decision.notes.append(f"The reference was passed over: {self._reference_fault}")

    def backward_passes(self) -> list[Pass]:
        """Once the forward passes have their final numbers, their backward passes count down through the same."""
        labelled, passes = set(self._decision.passes), []
        for forward, ran in (pair for labeller in self._labellers for pair in labeller.backward_passes()):
            if forward in labelled:
                pairs = zip(ran.layers, reversed(forward.layers), strict=True)
                layers = [replace(layer, layer_id=counterpart.layer_id) for layer, counterpart in pairs]
                counted_down = replace(ran, layers=layers, direction="backward", forward=forward)
                passes.append(replace(counted_down, phase=forward.phase, verification=forward.verification))
        if (unlabelled := sum(labeller.backward_runs() for labeller in self._labellers) - len(passes)) > 0:
            self._decision.notes.append(
                f"Backward passes without guides: {unlabelled}. The capture cuts them, or the order of their kernels "
                "does not settle their layers. Scopes (with_stack=True) would."
            )
        return passes

    def by_anchor(self, claim: Claim, training: list[Pass]) -> list[Pass]:
        decision, depth = self._decision, self._request.depths[0].layers
        gpu, matches = the_matching_gpu(self._request.gpus, claim)
        passes = claimed_passes(gpu, matches, claim, depth)
        survey = Survey(Chain(gpu, self._host), self._request.depths)
        exact = [
            found for found in (*decision.passes, *training, *self._by_reference([survey])) if found.pid == gpu.pid
        ]
        verdict = CrossCheck(claim, depth, matches, survey.chain, exact, survey.outlines()).verdict()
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
            if verdict.other_count:
                decision.notes.append(
                    f"The order of the kernels suggests {verdict.other_count} layers there, not {depth}."
                )
        return passes

    def _by_reference(self, surveys: list[Survey]) -> list[Pass]:
        request = self._request
        if not request.reference:
            return []
        host = Host(request.reference)
        try:
            templates = templates_of(find_runs(host, request.layer_scope, {d.layers for d in request.depths}), host)
        except Refusal as refusal:
            self._reference_fault = str(refusal)
            return []
        passes = [found for survey in surveys for found in reference_passes(survey.chain, survey.outlines(), templates)]
        if not passes:
            self._reference_fault = (
                f"the {len(templates[0].layers)} {templates[0].stack} layers of {host.index.path.name} match no pass "
                "of this trace. Use a reference of the same model, phase and batch size, or --config in its place."
            )
        return passes

    def _forget_what_another_method_proved(self) -> None:
        decision = self._decision
        labelled = {
            pid: Spans((found.start_ns, found.end_ns, found) for found in decision.passes if found.pid == pid)
            for pid in {entry.pid for entry in decision.left_out}
        }
        decision.left_out = [entry for entry in decision.left_out if not labelled[entry.pid].at(entry.start_ns)]
