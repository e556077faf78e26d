"""The methods for work that no scope labels: reference, cadence and anchor."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from math import prod

from layertrack.errors import Refusal
from layertrack.evidence.anchor import Claim, claimed_passes, the_matching_gpu
from layertrack.evidence.cadence import Labeller, Survey
from layertrack.evidence.cadence.backward import backward_passes
from layertrack.evidence.cadence.draft_passes import draft_findings
from layertrack.evidence.cadence.left_out import unexplained_backward, unexplained_frames
from layertrack.evidence.chain import Chain
from layertrack.evidence.cross_check import CrossCheck
from layertrack.evidence.drafts import draft_runs
from layertrack.evidence.host import Host, Spans
from layertrack.evidence.model import Findings, LeftOut, Pass, work_of
from layertrack.evidence.reference import reference_passes, templates_of
from layertrack.evidence.refusals import main_candidates
from layertrack.evidence.request import Decision, Request
from layertrack.evidence.scopes.passes import find_runs
from layertrack.trace.index import GpuEvent, summed_ns


class Unscoped:
    def __init__(self, host: Host, request: Request, decision: Decision) -> None:
        self._host, self._request, self._decision = host, request, decision
        self._labellers: list[Labeller] = []
        self._reference_fault: str | None = None
        is_stated = bool(request.draft and not request.draft.is_mtp)
        self._draft_runs = {gpu: runs for gpu in request.gpus if (runs := draft_runs(gpu, host, is_stated=is_stated))}
        self._draft_work = {event for runs in self._draft_runs.values() for run in runs for event in run}
        self._scoped_drafts: list[Pass] = []

    def by_order_of_kernels(self, spoken_for: set[GpuEvent], cut_work: set[GpuEvent]) -> None:
        """Scopes have ruled on `spoken_for`. They left `cut_work` out, but its kernels may yet show its ends."""
        decision, request = self._decision, self._request
        self._scoped_drafts = [found for found in decision.passes if self._is_a_drafts(found)]
        decision.passes = [found for found in decision.passes if not self._is_a_drafts(found)]
        aside = spoken_for | self._draft_work if self._draft_work else spoken_for
        surveys = [Survey(Chain(gpu, self._host, aside), request.depths, decision.passes) for gpu in request.gpus]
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
        for survey in surveys if decision.passes else ():
            decision.left_out += list(unexplained_frames(survey, decision, "layers"))
        stated = {depth.layers for depth in request.depths}
        if fitting := [found for found in decision.passes if found.depth in stated]:
            self._say_if_minor(fitting, f"The depth {' or '.join(map(str, sorted({own.depth for own in fitting})))}")
        if self._reference_fault and not decision.passes:
            raise Refusal(self._reference_fault)
        if self._reference_fault:
            decision.notes.append(f"The reference was passed over: {self._reference_fault}")

    def drafts(self) -> Findings:
        """A draft's guides do not make up for a stated depth that fits nothing."""
        decision, request = self._decision, self._request
        if request.depths and not decision.passes:
            return Findings()
        findings = draft_findings(self._host, self._draft_runs, self._scoped_drafts, request.draft)
        if findings.passes and not decision.passes:
            self._say_if_minor(findings.passes, "The draft's depth")
        # Scopes may have left out a draft pass that its kernels then showed, or that is listed anew.
        spans = {
            gpu.pid: Spans((run[0].start_ns, run[-1].end_ns, run) for run in runs)
            for gpu, runs in self._draft_runs.items()
        }
        decision.left_out = [
            entry for entry in decision.left_out if not (entry.pid in spans and spans[entry.pid].at(entry.start_ns))
        ]
        return findings

    def _is_a_drafts(self, found: Pass) -> bool:
        return bool(self._draft_work) and all(not self._draft_work.isdisjoint(layer.work) for layer in found.layers)

    def _say_if_minor(self, labelled: list[Pass], depth: str) -> None:
        """A repeat is larger by its count and its time together: a shallow decoder may outlast a deep encoder."""
        repeats = [repeat for labeller in self._labellers for repeat in labeller.repeats_without_guides()]
        if not repeats:
            return
        count, other_ns = max(repeats, key=prod)
        own_ns = sum(summed_ns(found.work()) for found in labelled)
        if count * other_ns > max(found.depth for found in labelled) * own_ns:
            self._decision.said_first = (
                f"{depth} fits only a minor stack. A larger one, which looks like {count} layers, has no guides: "
                "check that this is the stack you mean."
            )

    def backward_passes(self, linked: Collection[Pass] = ()) -> list[Pass]:
        """They count down through their forward passes' final numbers. Autograd's links have settled the `linked`."""
        labelled, passes = set(self._decision.passes).difference(linked), []
        for forward, ran in (pair for own in self._labellers for pair in backward_passes(own.survey, own.passes)):
            if forward in labelled:
                pairs = zip(ran.layers, reversed(forward.layers), strict=True)
                layers = [replace(layer, layer_id=counterpart.layer_id) for layer, counterpart in pairs]
                counted_down = replace(ran, layers=layers, direction="backward", forward=forward)
                passes.append(replace(counted_down, phase=forward.phase, verification=forward.verification))
        return passes

    def unexplained_backward_passes(self) -> list[LeftOut]:
        return [entry for own in self._labellers for entry in unexplained_backward(own.survey, self._decision)]

    def by_anchor(self, claim: Claim, training: list[Pass]) -> list[Pass]:
        decision, depth = self._decision, self._request.depths[0].layers
        gpu, matches = the_matching_gpu(self._request.gpus, claim)
        passes = claimed_passes(gpu, matches, claim, depth)
        survey = Survey(Chain(gpu, self._host, self._draft_work), self._request.depths)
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
