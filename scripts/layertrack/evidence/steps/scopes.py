"""The stages and steps that annotations, module calls and Python frames show."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from layertrack.evidence.host import outermost
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.evidence.step_names import StepName, read_step_name
from layertrack.evidence.steps.order import LaunchOrder, paint
from layertrack.trace.index import MODULE_PREFIX, RowId, Scope, Thread

# A draft runs ahead of the target's pass in SGLang (A), and behind it in vLLM and in SGLang's draft-extend (D).
# A draft's module (M) does not say which.
_STAGE_OF_SCOPE = {
    # draft_extend, step[DRAFT_EXTEND_V2 bs=8], gpu_model_runner: draft, eagle.py(212): propose
    "D": r"(?i)^(?:step\[\s*)?draft_extend|^gpu_model_runner: draft"
    r"|\.py\(\d+\): (?:propose|propose_draft_token_ids|\w*draft_extend\w*)$",
    # draft, step[DRAFT bs=8], eagle_worker.py(490): draft
    "A": r"(?i)^draft$|^step\[\s*draft|\.py\(\d+\): draft(?:_forward)?$",
    # nn.Module: EagleLlamaForCausalLM_0, DeepSeekMTP_0, DeepseekV3ForCausalLMNextN_0; Eagle2_5_VL is no draft
    "M": r"^nn\.Module: \w*(?:(?i:eagle)(?!\w*VL|2)|MTP|NextN|Draft|Medusa)",
    # nn.Module: RejectionSampler_0, gpu_model_runner: sample, model_runner.py(2200): sample; not Upsampler
    "S": r"^nn\.Module: (?:Rejection|TopK\w*)?Sampler_|^(?:gpu_model_runner: )?sampl(?:e|ing)$"
    r"|model_runner\.py\(\d+\): _?sample(?:_tokens)?$",
    # Optimizer.step#AdamW.step, ## optimizer ##, clip_grad.py(180): clip_grad_norm_
    "O": r"(?i)^Optimizer\.(?:step|zero_grad)#|^\W*optimizer(?:[ _.]step)?\W*$|: clip_grad_norm_$",
    "B": r"(?i)^\W*backward\W*$",
    # DistributedDataParallel.forward, ## forward ##, gpu_model_runner: forward
    "F": r"(?i)^(?:\W*|\w+\.|gpu_model_runner: )forward\W*$",
}
_PATTERNS = {stage: re.compile(pattern) for stage, pattern in _STAGE_OF_SCOPE.items()}
_STRONGEST_LAST = "FSOBAD"  # a draft has its own forward pass and sampler


class Annotated(NamedTuple):
    positions: range
    name: StepName
    text: str


@cache
def stage_of_scope(name: str) -> str | None:
    return next((stage for stage, pattern in _PATTERNS.items() if pattern.search(name)), None)


class HostSigns:
    def __init__(self, order: LaunchOrder) -> None:
        self._order = order
        self._spans: dict[str, list[range]] = {stage: [] for stage in _STRONGEST_LAST}
        self.draft_modules: list[range] = []
        self.models: list[tuple[range, str]] = []  # the outermost module calls
        pids = {thread.row[0] for thread in order.threads}
        on_host = [scope for row, thread in order.index.threads.items() if row[0] in pids for scope in thread.scopes]
        scopes = on_host if pids else _on_the_gpu(order)
        for thread in order.threads:
            self._read(thread)
        for scope in () if pids else scopes:
            self._add(scope)
        steps = [Annotated(self._under(s), name, s.name) for s in scopes if (name := read_step_name(s.name))]
        steps = sorted((s for s in steps if s.positions), key=lambda s: (s.positions.start, -s.positions.stop))
        self.profiler_steps = [step for step in steps if step.name.phase == UNKNOWN_PHASE]
        self.engine_steps = list(_innermost(self._of_the_target([s for s in steps if s.name.phase != UNKNOWN_PHASE])))

    def _of_the_target(self, steps: list[Annotated]) -> list[Annotated]:
        """SGLang annotates a draft's passes too, as step[DECODE] or step[EXTEND]."""
        drafts = bytearray(len(self._order))
        for span in (*self._spans["A"], *self._spans["D"], *self.draft_modules):
            paint(drafts, span, "D")
        named = (
            step for step in steps if "draft" not in step.name.phase and not self._order.builds_a_tree(step.positions)
        )
        return [step for step in named if drafts.find(0, step.positions.start, step.positions.stop) >= 0]

    def _under(self, scope: Scope) -> range:
        return self._order.between(scope.start_ns, scope.end_ns)

    def _add(self, scope: Scope) -> None:
        if (stage := stage_of_scope(scope.name)) and (positions := self._under(scope)):
            self._spans["F" if stage == "M" else stage].append(positions)
            if stage == "M" and not (self.draft_modules and positions.start in self.draft_modules[-1]):
                self.draft_modules.append(positions)

    def _read(self, thread: Thread) -> None:
        backward = thread.backward_ops
        self._spans["B"] += [self._order.between(op.start_ns, op.end_ns) for op in backward]
        for scope in (*thread.scopes, *thread.stage_frames):
            self._add(scope)
        for scope in outermost(scope for scope in thread.scopes if scope.name.startswith(MODULE_PREFIX)):
            if (positions := self._under(scope)) and not stage_of_scope(scope.name):
                self._spans["F"].append(positions)
                self.models.append((positions, scope.name))

    def marked(self) -> bytearray:
        """The hints, with a capital letter where the host shows the stage."""
        marks = bytearray(self._order.hints)
        backward_ends = sorted(span.stop for span in self._spans["B"] if span)
        for stage, spans in self._spans.items():
            for span in spans:
                start = span.start
                # An optimiser's step(closure) holds the forward and backward passes too.
                if stage == "O" and (at := bisect_left(backward_ends, span.stop + 1)):
                    start = max(start, backward_ends[at - 1])
                paint(marks, range(start, span.stop), stage)
        return marks


def annotation_at(steps: list[Annotated], position: int) -> Annotated | None:
    at = bisect_right(steps, position, key=lambda step: step.positions.start) - 1
    return steps[at] if at >= 0 and position in steps[at].positions else None


def _on_the_gpu(order: LaunchOrder) -> list[Scope]:
    """The profiler repeats an annotation once on each stream that it touches."""
    scopes: list[Scope] = []
    latest: dict[str, tuple[Scope, set[RowId]]] = {}
    for event in (event for event in order.gpu.others if event.category == "annotation"):
        if event.name not in latest or event.stream in latest[event.name][1]:
            scopes.append(Scope(event.start_ns, event.end_ns, event.name))
            latest[event.name] = scopes[-1], set()
        scope, streams = latest[event.name]
        scope.end_ns = max(scope.end_ns, event.end_ns)
        streams.add(event.stream)
    return scopes


def _innermost(steps: list[Annotated]) -> Iterator[Annotated]:
    """Each with the details of the one around it."""
    outer: Annotated | None = None
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if outer and step.positions.stop <= outer.positions.stop:
            step = step._replace(name=step.name.with_details_of(outer.name))
        if following and following.positions.start < step.positions.stop:
            outer = step
        else:
            yield step
