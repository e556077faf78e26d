"""A layer's operators, their rates, and what to optimise first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.headroom import COMMUNICATION, OPERATOR, Headroom, Item, headrooms_of
from layertrack.analysis.operators import OTHER
from layertrack.analysis.peaks import MEMORY_REACH, Peaks
from layertrack.analysis.rates import COMPUTE, CONFIG, LENT, RECORDED, Misfit, Operator, Rate, Rates
from layertrack.analysis.work import Unknown
from layertrack.report.blocks import Block, Caveat, Heading, Look, Report, Sentence, Table, Topic
from layertrack.report.words import lasting, listed, percent, tail, us

_SOURCES = {RECORDED: "the recorded shapes", LENT: "the reference trace's shapes", CONFIG: "the config"}
_METHOD = (
    "Rates are calculated from shapes and times, not read from hardware counters. A saving assumes that an operator "
    "runs as well as the best large GEMMs, which a small one cannot, or that a wait vanishes."
)
_MOST_RANKED, _MOST_NAMED, _MOST_KEYS = 6, 5, 12
_WORTH_NAMING = 0.02  # of a step, or of the layers
_UNKNOWN_GAIN = 0.03  # of an operator's time: where its limit is not known, any sure saving is worth more of a look
_ABOVE_ANY_SAVING = 2
_LONGEST_NAME = 48
# In a sentence these names would read as ordinary words.
_IN_WORDS = {
    "up": "the MLP's up projection",
    "down": "the MLP's down projection",
    "out": "attention's output projection",
    "qkv": "the QKV projection",
}


def topics_of(figures: Figures, rates: Rates, *, suggests_breakdown: bool) -> Iterator[Topic]:
    if rates.misfit:
        look = Look(_ABOVE_ANY_SAVING, Sentence("the config does not fit this trace, so the labels may be wrong."))
        yield Topic("", caveats=[Caveat("wrong config", _misfit_text(rates.misfit))], looks=[look])
    rooms = [(room, sum(figures.groups[at].total_ns for at in room.groups)) for room in headrooms_of(figures, rates)]
    longest_ns = max((time_ns for _, time_ns in rooms), default=0) or 1
    for room, time_ns in rooms:
        for number in room.groups:
            group, operators = figures.groups[number], rates.operators[number]
            peaks, line = rates.peaks[group.first.pid], _operator_line(group, operators)
            topic = Topic("", brief=line, keys=_group_keys(room, peaks), group=number)
            if number == room.groups[0]:
                hint = _hint(operators) if suggests_breakdown else ""
                # Steps that are a small part of the capture are that much less worth a look.
                looks = [look._replace(share=look.share * time_ns / longest_ns) for look in _looks(room, hint)]
                topic = topic._replace(full=[*line * (len(group.kinds) > 1), *_ranking(room, peaks)], looks=looks)
            if any(isinstance(one.rate, Rate) for own in operators.values() for one in own):
                topic = topic._replace(method=[Sentence(_METHOD, style="aside")])
            yield topic
            for kind in group.kinds:
                own = operators[kind.letter]
                blocks: list[Block] = [_table(kind, own), *_footnote(own, peaks)]
                yield Topic("", full=blocks, keys={"operators": list(map(_keys, own))}, group=number, kind=kind.letter)


def _misfit_text(misfit: Misfit) -> str:
    if misfit.widths:
        proof = "its hidden size is {1:,}, but {name} was recorded with {0:,}".format(
            *misfit.widths, name=misfit.operator
        )
        other = ""
    else:
        proof = f"by its widths, {misfit.operator} would run at {misfit.peak_share or 0:.0%} of the GPU's peak"
        other = " If it is the right one, check --tensor-parallel, the peak, and whether the weights are quantised."
    return f"{proof}, so it is not this model's. Its depth, and so the labels, may be wrong too.{other}"


def _keys(operator: Operator) -> Report:
    rate = operator.rate if isinstance(operator.rate, Rate) else None
    keys: Report = {"name": operator.name, "own_us": us(operator.own_ns)}
    keys |= dict.fromkeys(("tflops", "tb_per_s", "peak_share", "bound", "tb_per_s_at_most", "peak_share_at_most"))
    if rate:
        keys |= {"tflops": _rounded(rate.tflops), f"tb_per_s{'_at_most' * rate.is_bound}": _rounded(rate.tb_per_s)}
        keys[f"peak_share{'_at_most' * rate.is_share_a_bound}"] = _rounded(rate.peak_share)
        keys["bound"] = None if rate.is_share_a_bound else rate.bound
    return keys | {
        "near_limit": bool(rate and rate.is_near_limit),
        "shapes_from": rate and rate.source,
        "why_no_rate": operator.rate.why if isinstance(operator.rate, Unknown) else None,
    }


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else float(f"{figure:.4g}")


def _group_keys(room: Headroom, peaks: Peaks) -> Report:
    ranked = [
        {"name": item.name, "what": item.what, "own_us": us(item.time_ns), "saving_us": us(item.saving_ns or 0)}
        | {key: item.group and getattr(item.group.first, key) for key in ("stack", "direction")}
        for item in room.ranked[:_MOST_KEYS]
    ]
    tflops = {math.value: peak for math, peak in peaks.tflops.items()}
    return {"headroom": ranked, "peaks": {"gpu": peaks.gpu or None, "tflops": tflops, "tb_per_s": peaks.tb_per_s}}


def _table(kind: Kind, operators: list[Operator]) -> Table:
    typical = kind.typical
    rows = [
        [one.name, f"{one.own_ns / 1000:,.1f}", f"{one.own_ns / (typical.wall_ns or 1):.0%}", *_rate_cells(one.rate)]
        for one in (*operators, *[Operator("idle", typical.idle_ns, None)] * (typical.idle_ns >= 50))
    ]
    return Table(("operator", "time, us", "share", "TFLOP/s", "TB/s", "of peak", "bound by"), "<>>>>><", rows)


def _rate_cells(rate: Rate | Unknown | None) -> list[str]:
    if not isinstance(rate, Rate):
        return [""] * 4
    tflops = f"{rate.tflops:,.{0 if rate.tflops >= 10 else 1 if rate.tflops >= 1 else 3}f}"
    if rate.is_share_a_bound and rate.peak_share == 1:
        return [tflops, "", "", ""]  # a bound above the peak says nothing
    share = f"{'<= ' * rate.is_share_a_bound}{rate.peak_share:.0%}" if rate.peak_share else ""
    bound = "" if rate.is_share_a_bound else f"{rate.bound or ''}{', near the limit' * rate.is_near_limit}"
    return [tflops, f"{'<= ' * rate.is_bound}{rate.tb_per_s:.2f}", share, bound]


def _footnote(operators: list[Operator], peaks: Peaks) -> Iterator[Sentence]:
    rated = [(one.name, one.rate) for one in operators if isinstance(one.rate, Rate)]
    sources, reasons = defaultdict(list), defaultdict(list)
    for name, rate in rated:
        sources[_SOURCES[rate.source]].append(name)
    for one in operators:
        if isinstance(one.rate, Unknown):
            reasons[one.rate.why].append(one.name)
    said = []
    if sources:
        each = [source + f" ({', '.join(own)})" * (len(sources) > 1) for source, own in sources.items()]
        said.append(f"Rates are calculated from {listed(each)}.")
    if any(rate.is_bound for _, rate in rated):
        said.append("The experts' bytes depend on the routing, so only a bound is known.")
    if any(not rate.peak_share for _, rate in rated):
        flags = listed(["--peak-tflops", *["--peak-tb-per-s"] * (not peaks.tb_per_s)])
        said.append(f"For a share of the peak of {peaks.gpu[:_LONGEST_NAME] or 'this GPU'}, pass {flags}.")
    said += [
        f"No rate{f' for {listed(own)}' * (len(reasons) > 1 or bool(rated))}: {why}." for why, own in reasons.items()
    ]
    if said:
        yield Sentence(" ".join(said), style="aside")


def _operator_line(group: Group, operators: dict[str, list[Operator]]) -> list[Sentence]:
    times_ns = Counter[str]()
    for kind in group.kinds:
        times_ns.update({one.name: len(kind.layers) * one.own_ns for one in operators[kind.letter]})
    all_ns = times_ns.total() or 1
    largest = [
        (name, ns / all_ns) for name, ns in times_ns.most_common(_MOST_NAMED + 1) if ns >= _WORTH_NAMING * all_ns
    ]
    if {name for name, _ in largest} <= {OTHER}:
        return []
    return [
        Sentence(f"GPU time by operator: {', '.join(f'{name} {share:.0%}' for name, share in largest)}.", style="item")
    ]


def _whole(room: Headroom) -> str:
    return "a step" if room.is_of_a_step else "a pass's layers"


def _name(item: Item, room: Headroom, *, in_words: bool = False) -> str:
    if item.what != OPERATOR or not item.group:
        return "exposed communication" if item.what == COMMUNICATION else f"idle: {tail(item.name, _LONGEST_NAME)}"
    first, others = item.group.first, [one.group.first for one in room.items if one.group]
    marks = [first.stack] * (first.stack != "layers" and any(other.stack != first.stack for other in others))
    marks += [first.direction] * (first.direction != "forward")
    return (_IN_WORDS.get(item.name, item.name) if in_words else item.name) + f" ({', '.join(marks)})" * bool(marks)


def _pace(rate: Rate) -> str:
    peak = "arithmetic" if rate.bound == COMPUTE else "bandwidth"
    return f"{'at most ' * rate.is_share_a_bound}{percent(rate.peak_share or 0)} of peak {peak}"


def _ranking(room: Headroom, peaks: Peaks) -> Iterator[Block]:
    rows = [
        [
            *(_name(item, room), lasting(item.time_ns), lasting(item.saving_ns or 0)),
            *(percent((item.saving_ns or 0) / room.total_ns), _pace(item.rate) if item.rate else ""),
        ]
        for item in room.ranked[:_MOST_RANKED]
    ]
    if rows:
        yield Heading("What to optimise first")
        yield Table(("what", "takes", "could save", f"of {_whole(room)}", "reaches"), "<>>><", rows)
    said = []
    if near := room.near_limit[:_MOST_NAMED]:
        said.append(f"Already near the limit: {listed([_name(item, room) for item in near])}.")
    unranked = [
        f"{_name(item, room)} {percent(item.time_ns / room.total_ns)}"
        for item in room.items
        if _has_no_limit(item) and item.time_ns >= _WORTH_NAMING * room.total_ns
    ]
    if rows and unranked:
        said.append(f"Not ranked, since their best speed is unknown: {', '.join(unranked[:_MOST_NAMED])}.")
    if any(item.rate for item in room.items):
        said.append(
            f"The best kernels reach {peaks.compute_reach:.0%} of peak arithmetic or {MEMORY_REACH:.0%} of bandwidth."
        )
    if said:
        yield Sentence(" ".join(said), style="aside")


def _has_no_limit(item: Item) -> bool:
    return item.saving_ns is None or bool(item.rate and item.rate.is_share_a_bound and not item.saving_ns)


def _hint(operators: dict[str, list[Operator]]) -> str:
    has_rates = any(isinstance(one.rate, Rate) for own in operators.values() for one in own)
    return "" if has_rates else " See --breakdown."


def _looks(room: Headroom, hint: str) -> Iterator[Look]:
    """With rates, it is the ranking's first. Large idle time and communication are offered with the steps too."""
    for best in room.ranked[:1] * any(item.rate for item in room.ranked):
        share, name = (best.saving_ns or 0) / room.total_ns, _name(best, room, in_words=True)
        saving = f"{lasting(best.saving_ns or 0)}, {percent(share)} of {_whole(room)}"
        said = f"{name} reaches {_pace(best.rate)}, and could save" if best.rate else f"{name} costs"
        yield Look(share, Sentence(f"{said} {saving}."))
    largest = next((item for item in room.items if item.what == OPERATOR), None)
    if largest and largest.name != OTHER:
        share = largest.time_ns / room.total_ns
        takes = f"{lasting(largest.time_ns)}, {percent(share)} of {_whole(room)}"
        said = f"the largest operator is {_name(largest, room, in_words=True)}, with {takes}."
        near = " It is already near the GPU's limit." * (largest in room.near_limit)
        yield Look(_UNKNOWN_GAIN * share, Sentence(said + (near or hint)))
