"""Guides for a speculative draft model. `evidence.drafts` finds its work, and cadence cuts that into passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from layertrack.errors import Refusal
from layertrack.evidence.cadence.left_out import unexplained_frames
from layertrack.evidence.cadence.stacks import Labeller
from layertrack.evidence.cadence.survey import Survey
from layertrack.evidence.chain import Chain
from layertrack.evidence.depth import DRAFT, Depth
from layertrack.evidence.host import Host
from layertrack.evidence.model import Findings, Pass, work_of
from layertrack.trace.index import Gpu, GpuEvent


def draft_findings(
    host: Host, runs: Mapping[Gpu, list[list[GpuEvent]]], scoped: Collection[Pass], stated: Depth | None
) -> Findings:
    """`scoped` passes of the draft need no depth, and show it to the others."""
    findings, taken, seen = Findings(list(scoped)), work_of(scoped), Counter(found.depth for found in scoped)
    depth = stated or next((Depth(found.depth, f"its {found.stack} scopes", DRAFT) for found in scoped), None)
    depths = [depth] if depth else []
    for gpu, own in runs.items() if depths else ():
        survey = Survey(Chain(gpu, host, taken, own))
        findings.extend(Labeller(survey, depths, (), ()).findings(()))
        findings.left_out += list(unexplained_frames(survey, findings, DRAFT))
        seen.update(whole.reading.depth for whole in survey.whole())
    if stated and not stated.is_mtp and seen and stated.layers not in seen:
        raise Refusal(
            f"the draft depth {stated.layers} from {stated.source} fits no draft pass. Their kernels look like a "
            f"depth of {seen.most_common(1)[0][0]}, but such a count can be wrong. Pass the config of the draft model "
            "that ran with --draft-config, or leave the draft's depth out to label the target alone."
        )
    findings.passes = [replace(found, stack=DRAFT) for found in findings.passes]
    findings.left_out = [replace(entry, stack=DRAFT) for entry in findings.left_out]
    if stated and not stated.is_mtp and not runs:
        findings.notes.append(f"Nothing in the trace shows a draft model, so {stated.source} labels nothing.")
    return findings
