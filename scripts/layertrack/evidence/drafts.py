"""Which work is a speculative draft model's."""

from __future__ import annotations

import re
from operator import attrgetter

from layertrack.evidence import names
from layertrack.evidence.host import Host
from layertrack.evidence.step_names import step_phase
from layertrack.evidence.steps.order import LaunchOrder, hint_of
from layertrack.evidence.steps.scopes import stage_of_scope
from layertrack.evidence.steps.stages import staged
from layertrack.trace.index import Gpu, GpuEvent

_DRAFT_RUN = re.compile(rb"M+|A+|D+")


def draft_runs(gpu: Gpu, host: Host, *, is_stated: bool = False) -> list[list[GpuEvent]]:
    """Each run holds whole draft passes, in order of time. `is_stated`: the user has given a draft's depth."""
    if not gpu.work or not (is_stated or _may_speculate(gpu, host)):
        return []
    order = LaunchOrder(host.index, gpu)
    runs = (run.span() for run in _DRAFT_RUN.finditer(staged(order, is_draft_stated=is_stated).marks))
    return [
        sorted(order.events[start:end], key=attrgetter("start_ns"))
        for start, end in runs
        if b"g" in order.hints[start:end]
    ]


def _may_speculate(gpu: Gpu, host: Host) -> bool:
    """Spares most traces the search."""
    scopes = {scope.name for own in host.index.threads.values() for scope in (*own.scopes, *own.stage_frames)}
    scopes.update(event.name for event in gpu.others)
    return any(
        stage_of_scope(name) in ("M", "A", "D") or "verify" in (step_phase(name) or "") for name in scopes
    ) or any(hint_of(name) in "vtd" or names.OF_A_DRAFT.search(name) for name in set(map(attrgetter("name"), gpu.work)))
