"""Read the annotation that an engine or the profiler puts around a step."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from layertrack.evidence.model import UNKNOWN_PHASE

# SGLang: step[EXTEND bs=15 toks=15360], step[MIXED bs=15 c=12 g=3 c_sq=6144 g_sq=3]. ATOM: decode[bs=8]
_BRACKETED = re.compile(r"(?i)step\[\s*(\w+)|(prefill|decode)\[")
_SETTING = re.compile(r"(\w+)=(\d{1,18})\b")
# vLLM: execute_context_2(6144)_generation_3(3), execute_32_context_0(sq0sk0)_generation_32(sq32sk32785),
# and in older versions execute_new_1_cached_3
_REQUESTS = r"_(\d{1,12})(?:\(([^)]*)\)?)?"
_VLLM = re.compile(rf"execute_(?:\d+_)?(?:context|new){_REQUESTS}.*?(?:generation|cached){_REQUESTS}")
_VLLM_SUM = re.compile(r"(^|sqsq|sqsk|sq|sk)(\d{1,18})")
_PROFILER_STEP = "ProfilerStep#"


class StepName(NamedTuple):
    """What is not stated is None. The sums run over the step's requests."""

    phase: str
    batch: int | None = None
    tokens: int | None = None  # new ones: the sum of sq
    context: int | None = None  # the sum of sk, which includes the new tokens
    attended: int | None = None  # the sum of sq x sk
    prefill_squares: int | None = None  # the sum of sq x sq over prefills, half of which a causal mask skips

    def with_details_of(self, outer: StepName) -> StepName:
        """SGLang's annotation can stand inside one in vLLM's form, which says more."""
        details = (theirs if own is None else own for own, theirs in zip(self[1:], outer[1:], strict=True))
        return StepName(outer.phase if self.phase == UNKNOWN_PHASE else self.phase, *details)


@cache
def read_step_name(name: str) -> StepName | None:
    """None unless the name is that of a step annotation."""
    if match := _BRACKETED.match(name):
        stated = {key.lower(): int(value) for key, value in _SETTING.findall(name)}
        prefills, decodes = ({key[2:]: n for key, n in stated.items() if key.startswith(side)} for side in ("c_", "g_"))
        found = _summed((match[1] or match[2]).lower(), stated.get("bs"), prefills, decodes)
        return found._replace(tokens=next((stated[k] for k in ("toks", "tokens", "tok") if k in stated), found.tokens))
    if match := _VLLM.match(name):
        new, running = int(match[1]), int(match[3])
        prefills, decodes = ({key or "sq": int(n) for key, n in _VLLM_SUM.findall(match[at] or "")} for at in (2, 4))
        phase = "mixed" if new and running else "prefill" if new else "decode"
        return _summed(phase, new + running, prefills, decodes)
    return StepName(UNKNOWN_PHASE) if name.startswith(_PROFILER_STEP) else None


def step_phase(name: str) -> str | None:
    return found.phase if (found := read_step_name(name)) else None


def _summed(phase: str, batch: int | None, prefills: dict[str, int], decodes: dict[str, int]) -> StepName:
    def total(key: str) -> int | None:
        return prefills.get(key, 0) + decodes.get(key, 0) if key in prefills or key in decodes else None

    squares = prefills.get("sqsq", None if total("sqsq") is None else 0)
    return StepName(phase, batch, total("sq"), total("sk"), total("sqsk"), squares)
