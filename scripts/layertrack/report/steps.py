"""What is said of whole steps: their length, their stages, and why the GPU idles in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from layertrack.analysis.budget import LikeSteps
from layertrack.analysis.figures import Figures
from layertrack.analysis.idle import BUILT_IN, CALL, FRAME, LATE_HOST, LAUNCH_GAPS, NO_LAUNCH, OVERHEAD, QUEUED, Cause
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.report.blocks import Bar, Block, Caveat, Heading, Look, Report, Sentence, Table, Topic
from layertrack.report.words import a_or_an, capitalised, counted, lasting, percent, phase_name, tail, us, varied

_MOST_SAID, _MOST_CAUSES, _MOST_KEYS = 3, 7, 48
_WORTH_SAYING = 0.05  # of a step
_WORTH_A_LOOK = 0.1
_NEGLIGIBLE = 0.005
_WIDE_RANGE = 1.2  # the longest step over the shortest
_LONGEST_NAME, _LONGEST_CELL = 70, 44
_POOLS = {
    LAUNCH_GAPS.name: "in the short gaps between kernels",
    LATE_HOST.name: "while the host has yet to launch the next work",
    QUEUED.name: "although the next work is already launched (another process may share the GPU)",
    NO_LAUNCH.name: "before work whose launch was not recorded",
}
_METHOD = (
    "A step runs from its first GPU work to the next step's. The figures are the median step's, and they add up: "
    "each instant of the GPU is charged once, to one kernel or copy or to idle."
)


def steps_topic(figures: Figures) -> Topic:
    shown = [figures.steps[at] for at in varied([like.phase for like in figures.steps], _MOST_SAID)]
    keys = {
        "steps": [_keys(like, figures) for like in figures.steps[:_MOST_KEYS]],
        "step_groups": len(figures.steps),
    }
    if not shown:
        return Topic("Steps", keys=keys)
    main, others = shown[0], shown[1:]
    suggests = figures.idle_causes.has_frames and not figures.idle_causes.reads_frames
    brief = [
        *(Sentence(step_sentence(like, figures)) for like in others),
        *_idle_sentences(main, suggests_breakdown=suggests),
        *_rest(figures.steps, shown),
    ]
    full = [block for like in shown for block in _tables(like, figures)]
    return Topic(
        "Steps",
        lead=[Sentence(step_sentence(main, figures))],
        brief=brief,
        full=[*full, *_rest(figures.steps, shown)],
        method=[Sentence(_METHOD, style="aside")],
        caveats=list(_caveats(figures)),
        looks=list(_looks(main, suggests_breakdown=suggests)) if main.is_step and not main.is_partial else [],
        keys=keys,
    )


def _title(like: LikeSteps, figures: Figures) -> str:
    """decode step (batch 128)"""
    batch, tokens = like.size
    details = {
        f"GPU {like.ledger.pid}": len(figures.ledgers) > 1,
        f"batch {batch}": batch is not None,
        counted(tokens or 0, "token"): tokens not in (None, batch),
    }
    said = ", ".join(detail for detail, is_said in details.items() if is_said)
    phase = phase_name(like.phase)
    return f"{phase} " * (like.phase != UNKNOWN_PHASE) + "step" + f" ({said})" * bool(said)


def _length(like: LikeSteps) -> str:
    totals_ns = like.totals_ns
    if like.is_partial:
        return f"{lasting(like.total_ns)} recorded, which may not be all of it"
    if not like.is_length_known:
        return f"{lasting(like.total_ns)} from its first GPU work to its last"
    spread = f", {lasting(totals_ns[0])} to {lasting(totals_ns[-1])}" * (totals_ns[-1] > _WIDE_RANGE * totals_ns[0])
    return f"{lasting(like.total_ns)} ({f'median of {len(totals_ns):,}{spread}' if totals_ns[1:] else 'one measured'})"


def _terms_ns(like: LikeSteps) -> dict[str, int]:
    """The stages, the largest first, and idle time."""
    stages = sorted(like.stages, key=lambda stage: -stage.own_ns)
    return {stage.name: stage.own_ns for stage in stages if stage.own_ns} | {"idle": like.idle_ns}


def _share(time_ns: float, like: LikeSteps) -> float:
    return time_ns / (like.total_ns or 1)


def step_sentence(like: LikeSteps, figures: Figures) -> str:
    """A decode step (batch 32) takes 9.10 ms (median of 9): forward 8.00 ms (88%), idle 1.10 ms (12%)."""
    if not like.is_step:
        busy = lasting(like.total_ns - like.idle_ns)
        return f"Nothing shows a step or its stages. The GPU works for {busy} of {lasting(like.total_ns)}."
    title = _title(like, figures)
    terms = [
        f"{name} {lasting(time_ns)}" + f" ({percent(_share(time_ns, like))})" * (not like.is_partial)
        for name, time_ns in _terms_ns(like).items()
        if _share(time_ns, like) > _NEGLIGIBLE
    ]
    if like.is_partial:
        unknown = f"The length of {a_or_an(title)} is unknown: {like.steps[-1].why_unknown}."
        return f"{unknown} What was recorded takes {lasting(like.total_ns)}: {', '.join(terms)}."
    text = f"{capitalised(a_or_an(title))} takes {_length(like)}: {', '.join(terms)}."
    if (exposed := _share(like.communication_ns, like)) >= _WORTH_SAYING:
        text += f" Communication that no kernel hides is {percent(exposed)} of it."
    return text + ("" if like.is_length_known else f" Full length unknown: {like.steps[-1].why_unknown}.")


def cause_name(cause: Cause, most: int = _LONGEST_NAME) -> str:
    name = tail(cause.name, most) if cause.kind == FRAME else cause.name[:most]
    return f"the profiler's own {name}" if cause.kind == OVERHEAD else name


def cause_clause(cause: Cause) -> str:
    """What follows "the GPU idles"."""
    if cause.name in _POOLS:
        return _POOLS[cause.name]
    says_where = cause.kind == FRAME and not cause.name.startswith(BUILT_IN)
    caller = f", called from {tail(cause.caller, _LONGEST_NAME)}" if cause.caller and not says_where else ""
    return f"while the host is in {cause_name(cause)}{caller}"


def _idle_text(like: LikeSteps, *, suggests_breakdown: bool) -> str:
    first, within = like.idle.largest(1)[0], like.idle.within
    cause = within if within and within.idle_ns > first.idle_ns else first
    text = (
        f"the GPU idles for {percent(_share(like.idle_ns, like))} of a step, "
        f"{lasting(cause.idle_ns)} of it {cause_clause(cause)}."
    )
    is_hosts = cause.name == LATE_HOST.name or cause.kind == CALL
    return text + " --breakdown names the host's code." * (suggests_breakdown and is_hosts)


def _idle_sentences(like: LikeSteps, *, suggests_breakdown: bool) -> Iterator[Sentence]:
    if like.is_step and not like.is_partial and _WORTH_SAYING <= _share(like.idle_ns, like) < _WORTH_A_LOOK:
        yield Sentence(capitalised(_idle_text(like, suggests_breakdown=suggests_breakdown)))


def _looks(like: LikeSteps, *, suggests_breakdown: bool) -> Iterator[Look]:
    if (share := _share(like.idle_ns, like)) >= _WORTH_A_LOOK:
        yield Look(share, Sentence(_idle_text(like, suggests_breakdown=suggests_breakdown)))
    if (share := _share(like.communication_ns, like)) >= _WORTH_A_LOOK:
        stage = max(like.stages, key=lambda stage: stage.communication_ns)
        text = f"exposed communication takes {lasting(stage.communication_ns)} of the {stage.name} stage"
        yield Look(share, Sentence(f"{text}, including any wait for other GPUs."))


def _tables(like: LikeSteps, figures: Figures) -> Iterator[Block]:
    exposed_ns, terms_ns = {stage.name: stage.communication_ns for stage in like.stages}, _terms_ns(like)
    title = f"{capitalised(_title(like, figures))}: {_length(like)}"
    yield Heading(title if like.is_step else f"All GPU work: {lasting(like.total_ns)}")
    yield Bar(terms_ns)
    rows = [
        [
            name,
            lasting(time_ns),
            percent(_share(time_ns, like)),
            lasting(exposed_ns[name]) if exposed_ns.get(name) else "",
        ]
        for name, time_ns in terms_ns.items()
    ]
    yield Table(("stage", "time", "share", "of it communication"), "<>>>", rows)
    named = sum(_share(cause.idle_ns, like) > _NEGLIGIBLE for cause in like.idle.causes)
    if not named or [cause.name for cause in like.idle.causes] == [LAUNCH_GAPS.name]:
        return
    rows = [
        [
            *(cause_name(cause, _LONGEST_CELL), lasting(cause.idle_ns), percent(_share(cause.idle_ns, like))),
            tail(cause.caller or "", _LONGEST_CELL),
        ]
        for cause in like.idle.largest(min(named, _MOST_CAUSES))
    ]
    yield Table(("cause of idle time", "time", "share", "called from"), "<>><", rows)
    if within := like.idle.within:
        yield Sentence(f"{lasting(within.idle_ns)} of the idle time is in {cause_name(within)} and what it calls.")


def _rest(groups: list[LikeSteps], shown: list[LikeSteps]) -> Iterator[Sentence]:
    if count := len(groups) - len(shown):
        steps = sum(len(like.steps) for like in groups) - sum(len(like.steps) for like in shown)
        yield Sentence(f"Not shown: {counted(steps, 'step')} of other sizes or GPUs, in {counted(count, 'group')}.")


def _caveats(figures: Figures) -> Iterator[Caveat]:
    lost = Counter(step.why_unknown for ledger in figures.ledgers.values() for step in ledger.steps if step.is_lost)
    for why, count in lost.most_common(2):
        yield Caveat("lost records", f"the length of {counted(count, 'step')} is unknown, since {why}.")
    notes = dict.fromkeys(note for ledger in figures.ledgers.values() for note in ledger.notes)
    yield from (Caveat("steps", note[:1].lower() + note[1:]) for note in list(notes)[:_MOST_SAID])
    if wait_ns := max((sum(ledger.start_waits_ns.values()) for ledger in figures.ledgers.values()), default=0):
        yield Caveat(
            "start wait",
            f"the first collective waits {lasting(wait_ns)}, as for another rank's profiler to start. "
            "That is in no step and no own time.",
        )


def _keys(like: LikeSteps, figures: Figures) -> Report:
    unknown = Counter(step.why_unknown for step in like.steps if step.end_ns is None)
    return {
        "pid": like.ledger.pid,
        "phase": like.phase,
        "batch_size": like.size.batch,
        "tokens": like.size.tokens,
        "count": len(like.steps),
        "measured": len(like.steps) - unknown.total(),
        "unknown_length": [{"reason": why, "count": count} for why, count in unknown.most_common()],
        "may_be_partial": like.is_partial,
        "total_us": us(like.total_ns),
        "min_us": us(like.totals_ns[0]),
        "max_us": us(like.totals_ns[-1]),
        "stages": [
            {"name": stage.name, "own_us": us(stage.own_ns), "communication_us": us(stage.communication_ns)}
            for stage in like.stages
        ],
        "idle_us": us(like.idle_ns),
        "idle_causes": list(map(cause_keys, like.idle.causes)),
        "idle_within": like.idle.within and cause_keys(like.idle.within),
        "sentence": step_sentence(like, figures),
    }


def cause_keys(cause: Cause) -> Report:
    return {"cause": cause.name, "kind": cause.kind, "caller": cause.caller, "idle_us": us(cause.idle_ns)}
