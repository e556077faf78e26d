"""Compare an output's guides with the truth."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from .trace import Event, Trace, Work, span_ns


@dataclass
class Verdict:
    guides: int = 0
    wrong_numbers: list[str] = field(default_factory=list)
    over_no_layer: list[str] = field(default_factory=list)
    crossings: list[str] = field(default_factory=list)  # across a draft, a backward pass or another step
    labelled: list[int] = field(default_factory=list)  # passes with a right guide, as indexes into Trace.passes
    unlabelled: list[int] = field(default_factory=list)  # undamaged target passes with a layer that has no guide
    share: float = 0.0  # of the labelled passes' layer work, what lies under its own number

    @property
    def faults(self) -> list[str]:
        return self.wrong_numbers + self.over_no_layer + self.crossings


def _middle(work: Work) -> int:
    return (work.start_ns + work.end_ns) // 2


def judge(trace: Trace, output: list[Event], directions: tuple[str, ...] = ("forward",)) -> Verdict:
    """A guide is right when most layer work under it has its number; an anchor's, when the first does.

    Every guide is judged. Only passes in `directions` can count as unlabelled.
    """
    rows: dict[object, list[Work]] = defaultdict(list)
    for work in sorted(trace.work, key=_middle):
        if work.layer is not None:
            rows[work.pid].append(work)
    verdict = Verdict()
    covered: set[Work] = set()
    stacks: dict[tuple[object, object], str] = {}
    for guide in (event for event in output if event.get("cat") == "layer_guide"):
        verdict.guides += 1
        args, row = guide.get("args", {}), rows[guide["pid"]]
        number, direction = int(guide["name"].removeprefix("L")), args.get("direction", "forward")
        first, last = (bisect_left(row, time, key=_middle) for time in span_ns(guide))
        # A layer's recomputation is part of its backward step.
        under = [w for w in row[first:last] if (direction, w.direction) != ("backward", "recompute")]
        if not under:  # the rest of that step was lost
            under, direction = row[first:last], "recompute"
        own = [work for work in under if work.layer == number]
        where = f"{guide['name']} ({direction}, {args.get('method')}) at {guide['ts']} on pid {guide['pid']}"
        owners = {(work.stack, trace.passes[work.pass_id].step, work.direction) for work in under}
        drafts = {work.pass_id for work in under if work.stack == "draft"}
        if not under:
            verdict.over_no_layer.append(f"{where} lies over no layer")
        elif len(owners) > 1 or len(drafts) > 1 or under[0].direction != direction:
            verdict.crossings.append(f"{where} covers (stack, step, direction) {sorted(owners)}")
        elif stacks.setdefault((guide["pid"], args.get("stack")), under[0].stack) != under[0].stack:
            verdict.crossings.append(f"{where}: one stack of guides holds both draft and target layers")
        elif under[0].layer != number if args.get("method") == "anchor" else 2 * len(own) <= len(under):
            verdict.wrong_numbers.append(f"{where} lies over layers {sorted({w.layer or 0 for w in under})}")
        else:
            covered.update(own)
    layer_work = [work for row in rows.values() for work in row]
    labelled = {work.pass_id for work in covered}
    guided = {(work.pass_id, work.layer) for work in covered}
    verdict.labelled = sorted(labelled)
    verdict.unlabelled = sorted(
        {
            work.pass_id
            for work in layer_work
            if work.stack == "target" and work.direction in directions and trace.passes[work.pass_id].undamaged
            if (work.pass_id, work.layer) not in guided
        }
    )
    if covered:
        verdict.share = len(covered) / sum(work.pass_id in labelled for work in layer_work)
    return verdict
