"""The comparison of ranks in words: for a whole capture, and for each rank's own page."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from layertrack.analysis.arrivals import NO_LAYER, LayerKey, Rank
from layertrack.analysis.captures import Missing
from layertrack.analysis.idle import Cause
from layertrack.analysis.lateness import Extra
from layertrack.analysis.ranks import NONE_LATE, UNKNOWN, Capture, RankComparison, SlowestRank
from layertrack.analysis.waits import Straggler, Waits
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.kernel_names import short_names
from layertrack.report.blocks import Block, Caveat, Grid, Heading, Names, Report, Sentence, Table, Topic
from layertrack.report.rank_keys import rank_keys, worst_place
from layertrack.report.steps import cause_clause
from layertrack.report.words import a_or_an, counted, lasting, listed, percent, phase_name, ranges

_NOTABLE_RATIO = 1.05
_WAITS_TOO = 0.1  # of the usual wait for a straggler
_MOST_PHASES = 4
_MOST_LINES = 3
_UNITS = ((86400, "day"), (3600, "hour"), (60, "minute"), (1, "second"))
_METHOD = (
    "A collective ends on all its ranks together, so the rank in which it is shortest came last. The others' extra "
    "time in it is their wait, unless other work covers it. A delay is followed across groups to where it began."
)


class RankWords:
    def __init__(self, compared: RankComparison, causes: Mapping[Straggler, Cause]) -> None:
        self._compared, self._causes = compared, causes
        self._ranks = [*(rank for capture in compared.captures for rank in capture.ranks), *compared.copies]
        tags = Counter(rank.origin.tag for rank in self._ranks if rank not in compared.copies)
        self._names = {
            rank: rank.origin.tag if rank.origin.tag and tags[rank.origin.tag] == 1 else rank.name
            for rank in self._ranks
        } | {copy: copy.name for copy in compared.copies}

    def topic(self, pages: Mapping[str, str] | None = None, *, of_start: bool = True) -> Topic:
        """`pages` names the file that each trace links to. `of_start` is to mention a wait for a profiler."""
        compared, waits = self._compared, self._compared.waits()
        links = {self._names[rank]: pages[rank.origin.file] for rank in self._ranks} if pages else {}
        slowest = list(self._slowest([row for capture in compared.captures for row in capture.slowest]))
        stragglers = compared.stragglers()
        others = stragglers[1 : 1 + _MOST_LINES]
        brief = [one for pair in others for one in (self._late(*pair), self._why(*pair)._replace(style="item"))]
        if (left := len(stragglers) - 1 - _MOST_LINES) > 0:
            brief.append(Sentence(f"({left:,} more late ranks or phases; --json lists them all.)"))
        tables = [block for own in waits[:_MOST_PHASES] for block in self._phase_blocks(own, links)]
        return Topic(
            "Who waits for whom",
            lead=self._lead(compared),
            brief=brief if stragglers else slowest,
            full=[*brief, *tables, *slowest],
            method=[Sentence(_METHOD, style="aside")] * bool(waits),
            caveats=[*(one for own in compared.captures for one in self._caveats(own, of_start)), *self._apart()],
            keys=self._keys(compared),
        )

    def topic_for(self, file: str, views: Mapping[str, str | None]) -> Topic | None:
        """For one trace's own files. `views` names each trace's view, where one was written."""
        own = [self._compared.copies.get(rank, rank) for rank in self._ranks if rank.origin.file == file]
        capture = next((capture for capture in self._compared.captures if own and own[0] in capture.ranks), None)
        if not capture:
            return None
        compared = RankComparison([capture], {})
        awaited = [pair for pair in compared.stragglers() if len(own) == 1 and _waits_for(own[0], pair[1])]
        is_late = any(late.rank in own for _, late in compared.stragglers())
        waiting = [self._waiting(own[0], *awaited[0])] if awaited else []
        lead = waiting if waiting and not is_late else [*self._lead(compared, own), *waiting]
        keys = self._keys(compared)
        late = [late for _, late in compared.stragglers()[:1]]
        keys["capture"] = {
            "rank": self._names[own[0]] if len(own) == 1 and own[0].origin.file == file else file,
            "verdict": capture.verdict,
            "sentence": " ".join(sentence.text for sentence in lead),
            "waits_for": list(dict.fromkeys(straggler.rank.origin.file for _, straggler in awaited)),
            "late": self._place(late[0], views) if late else None,
        }
        # A sentence's pass is one of the late rank's, and means nothing in another's view.
        lead = [sentence if is_late else sentence._replace(pass_index=None, layer_id=None) for sentence in lead]
        return Topic("Among the ranks", lead, caveats=list(self._caveats(capture, of_start=False)), keys=keys)

    def _place(self, straggler: Straggler, views: Mapping[str, str | None]) -> Report:
        file = straggler.rank.origin.file
        files = {"source_file": file, "output_file": views[file]}
        return {"rank": self._names[straggler.rank], **files, **worst_place(straggler)}

    def _lead(self, compared: RankComparison, own: Sequence[Rank] = ()) -> list[Sentence]:
        if stragglers := compared.stragglers():
            worst = next((pair for pair in stragglers if pair[1].rank in own), stragglers[0])
            return [self._late(*worst), self._why(*worst)]
        if compared.verdict == NONE_LATE:
            waits, wholes = compared.waits()[0], {tuple(waits.ranks) for waits in compared.waits()}
            among = f"{'within any group of' if len(wholes) > 1 else 'among'} these {len(set().union(*wholes))} ranks"
            wait = f"{lasting(waits.wait_ns / waits.passes)} in {a_or_an(_passes(waits))} of {lasting(waits.pass_ns)}"
            text = f"No straggler {among}: a rank waits {wait} for whichever comes last."
            if ahead := waits.ahead:
                longest = lasting(waits.waited_ns[ahead] / waits.passes)
                text += f" But {self._names[ahead]} is ahead of the rest, and waits {longest}."
            return [Sentence(text)]
        # GPUs that share neither layers nor collectives raise no such question.
        unknown = [one for one in compared.captures if one.verdict == UNKNOWN and (one.slowest or one.unpaired)]
        return [Sentence(f"It is not known whether a rank is late: {_why_unknown(one)}.") for one in unknown[:1]]

    def _late(self, waits: Waits, straggler: Straggler) -> Sentence:
        if _is_one_off(waits, straggler):
            cost = f"{lasting(straggler.worst_pass_wait_ns)} for it in one {_passes(waits)} of {waits.passes}"
        else:
            each = lasting(straggler.wait_ns / waits.passes)
            cost = f"{each} for it in {a_or_an(_passes(waits))} of {lasting(waits.pass_ns)}"
        last = f"{waits.came_last[straggler.rank]:,} of {counted(straggler.collectives, 'collective')}"
        return Sentence(f"{self._names[straggler.rank]} is late: the others wait {cost}. It comes last to {last}.")

    def _why(self, waits: Waits, straggler: Straggler) -> Sentence:
        why, place = straggler.why, worst_place(straggler)
        layers = [layer_id for layer_id in why.layer_ids if layer_id != NO_LAYER]
        wheres = [f"in {ranges(layers)}"] if layers else []
        wheres += ["outside the layers"] * (NO_LAYER in why.layer_ids)
        where = f", {' and '.join(wheres)}" * bool(wheres)
        names = short_names(extra.kernel for extra in why.extras[:1])
        extra_ns, is_total = max(why.idle_ns, why.kernels_ns), waits.passes == 1 or _is_one_off(waits, straggler)
        longer = f"{lasting(extra_ns)} longer" if is_total else f"{lasting(extra_ns / waits.passes)} longer a pass"
        if why.cause == "idle":
            cause = self._causes.get(straggler)
            text = f"On the way to them its GPU idles {longer}{where}" + (f", {cause_clause(cause)}." if cause else ".")
        else:
            terms = [_term(extra, names) for extra in why.extras[:_MOST_LINES]]
            text = f"On the way to them its kernels take {longer}{where}" + (
                f". By operator: {', '.join(terms)}." if terms else "."
            )
        text += f" Its worst is pass {place['pass_index']}." * (len(straggler.rank.passes) > 1)
        return Sentence(text, names, pass_index=place["pass_index"], layer_id=place["layer_id"])

    def _waiting(self, rank: Rank, waits: Waits, straggler: Straggler) -> Sentence:
        name, late = self._names[straggler.rank], straggler.rank
        wait = f"{lasting(straggler.waiters_ns[rank] / waits.passes)} in the average {_passes(waits)}"
        whom = name + f" ({late.name})" * (name != late.name)
        cause = "idle time" if straggler.why.cause == "idle" else "its kernels"
        return Sentence(
            f"This rank waits {wait} for {whom}, which is late through {cause}. "
            "The times of communication here include that wait."
        )

    def _phase_blocks(self, waits: Waits, links: Mapping[str, str]) -> Iterator[Block]:
        passes = f"{counted(waits.passes, _passes(waits))} of {lasting(waits.pass_ns)}"
        yield Heading(f"{counted(len(waits.ranks), 'rank')} in {passes}")
        if len(waits.groups) > 1:
            groups = listed(["[" + self._listed(group) + "]" for group in waits.groups])
            yield Sentence(f"They meet in {len(waits.groups)} groups: {groups}.")
        late = {straggler.rank for straggler in waits.stragglers}
        rows = [
            [
                self._names[rank],
                f"{waits.came_last[rank]:,}",
                lasting(waits.cost_ns[rank] / waits.passes),
                lasting(waits.waited_ns[rank] / waits.passes),
                "late" * (rank in late),
            ]
            for rank in waits.ranks
        ]
        headings = ("rank", "comes last", "others wait for it, a pass", "it waits, a pass", "verdict")
        yield Table(headings, "<>>><", rows, files=links).filled()
        if layer_ids := waits.layer_ids:
            times_ns = [[waits.caused_ns[rank][at] / waits.passes for at in layer_ids] for rank in waits.ranks]
            caption = "How long the others wait for each rank in each layer's collectives, in a pass."
            yield Grid(caption, [self._names[rank] for rank in waits.ranks], layer_ids, times_ns)

    def _slowest(self, rows: list[SlowestRank]) -> Iterator[Sentence]:
        """What needs no collectives, and also shows a slow rank whose delay other work hides."""
        notable: defaultdict[tuple[Rank, str, str, str], list[SlowestRank]] = defaultdict(list)
        for row in (row for row in rows if row.ratio >= _NOTABLE_RATIO):
            notable[row.rank, row.layer.stack, row.layer.direction, row.layer.phase].append(row)
        if rows and not notable:
            yield Sentence("Outside collectives, no rank's kernels take 5% longer than the others' in any layer.")
        for own in sorted(notable.values(), key=lambda own: sum(r.others_ns - r.compute_ns for r in own))[:_MOST_LINES]:
            layer, ratio = own[0].layer, sum(row.compute_ns for row in own) / sum(row.others_ns for row in own)
            stack = f" of {layer.stack}" * (len({row.layer.stack for row in rows}) > 1)
            yield Sentence(
                f"Outside collectives, {self._names[own[0].rank]} takes {ratio:.2f}x as long as the other ranks in "
                f"{ranges(sorted(row.layer.layer_id for row in own))}{stack}, in {a_or_an(_passes(layer))}."
            )

    def _caveats(self, capture: Capture, of_start: bool) -> Iterator[Caveat]:
        if len(capture.ranks) > 1 or len(self._compared.captures) == 1:
            yield from (Caveat("missing ranks", _missing(missing)) for missing in capture.missing)
        if capture.unpaired:
            yield Caveat(
                "unpaired",
                f"collectives of {self._listed(capture.unpaired)} match no other rank's here: their group cannot be "
                "told, or its ranks captured other steps. Nobody is blamed for the waits in them.",
            )
        if held_up := list(dict.fromkeys(rank for waits in capture.waits for rank in waits.held_up)):
            yield Caveat(
                "held up",
                f"the others seem to wait for {self._listed(held_up)}, but that delay began with a rank that is not "
                "compared here, as in a pipeline's hand-over. Nobody is blamed for it.",
            )
        if capture.opening_wait_ns and of_start:
            wait = lasting(capture.opening_wait_ns)
            text = f"the first collective waits up to {wait}, as for another rank's profiler to start."
            yield Caveat("start wait", f"{text} That is in no figure.")
        for rank, off_ns in list(capture.clocks_ns.items())[:1]:
            yield Caveat(
                "clocks differ",
                f"the clock of {self._listed(list(capture.clocks_ns))} is off, by {lasting(off_ns)} on "
                f"{self._names[rank]}. Its collectives match the others', so it is taken to be of this capture.",
            )

    def _apart(self) -> Iterator[Caveat]:
        by_reason = defaultdict(list)
        for rank, reason in self._not_compared():
            by_reason[reason].append(rank.name)
        for reason, names in list(by_reason.items())[:_MOST_LINES]:
            yield Caveat("not compared", f"{listed(names)}: {reason}.")
        if (more := sum(map(len, list(by_reason.values())[_MOST_LINES:]))) > 0:
            yield Caveat("not compared", f"{more} more; --json lists them all.")
        if len(captures := [capture for capture in self._compared.captures if len(capture.ranks) > 1]) > 1:
            each = listed([f"[{self._listed(capture.ranks)}]" for capture in captures])
            yield Caveat("several captures", f"these ran at different times, and each is compared by itself: {each}.")

    def _not_compared(self) -> Iterator[tuple[Rank, str]]:
        yield from ((copy, f"it is a copy of {original.name}") for copy, original in self._compared.copies.items())
        captures = self._compared.captures
        for capture in captures if len(self._ranks) - len(self._compared.copies) > 1 else ():
            for rank in capture.alone:
                yield rank, _why_alone(rank, captures[0])

    def _keys(self, compared: RankComparison) -> Report:
        unpaired = [
            (rank, "some or all of its collectives match no other rank's")
            for capture in self._compared.captures
            for rank in capture.unpaired
        ]
        left = [{"rank": rank.name, "reason": reason} for rank, reason in (*self._not_compared(), *unpaired)]
        return rank_keys(compared, self._causes) | {"ranks_not_compared": left}

    def _listed(self, ranks: Sequence[Rank]) -> str:
        return listed([self._names[rank] for rank in ranks])


def _is_one_off(waits: Waits, straggler: Straggler) -> bool:
    """Whether the worst pass holds half of the wait that is beyond its fair share."""
    return waits.passes > 1 and 2 * straggler.worst_pass_wait_ns > straggler.wait_ns * (1 + 1 / waits.passes)


def _waits_for(rank: Rank, straggler: Straggler) -> bool:
    return straggler.waiters_ns.get(rank, 0) >= _WAITS_TOO * straggler.wait_ns


def _term(extra: Extra, names: Names) -> str:
    """attention (40%, flash_attn)"""
    name = extra.operator.replace("_", " ") if extra.is_in_layers else f"the {extra.operator} stage"
    return f"{name} ({', '.join(filter(None, (percent(extra.share), names.get(extra.kernel))))})"


def _passes(like: Waits | LayerKey) -> str:
    words = [word for word in (phase_name(like.phase), like.direction) if word not in (UNKNOWN_PHASE, "forward")]
    return " ".join([*words, "pass"]).replace("_", " ")


def _why_unknown(capture: Capture) -> str:
    if not any(rank.arrivals.places for rank in capture.ranks):
        return "no kernel is known as a collective. --communication-regex names an exchange that was not recognised"
    if not capture.waits:
        return "no collective of the labelled passes could be paired with another rank's"
    if capture.may_lack_ranks:
        return f"none of these {len(capture.ranks)} stands out, but all may be waiting for one that is not among them"
    if not capture.unpaired:
        return "the wait did not begin with any of these"
    return "none stands out where collectives could be paired, but some could not be"


def _why_alone(rank: Rank, leading: Capture) -> str:
    own, first = rank.origin, leading.ranks[0].origin
    is_apart = all(own.gap_ns(other.origin) > 0 for other in leading.ranks)
    if not (is_apart and (len(leading.ranks) > 1 or (own.run is not None and own.run == first.run))):
        return "no other rank of its capture and pipeline stage is here"
    seconds = abs(own.start_ns - first.start_ns) / 1e9
    size, unit = next((one for one in _UNITS if seconds >= 2 * one[0]), _UNITS[-1])
    side = "before" if own.start_ns < first.start_ns else "after"
    apart = counted(max(round(seconds / size), 1), unit)
    return f"from another capture, about {apart} {side} that of {leading.ranks[0].name}, and perhaps stale"


def _missing(missing: Missing) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(missing.ranks), lambda at: at[1] - at[0])]
    names = [
        name
        for run in runs
        for name in ([f"ranks {run[0]} to {run[-1]}"] if len(run) > 2 else [f"rank {number}" for number in run])
    ]
    whole = "the capture" if missing.replica is None else f"replica {missing.replica}"
    known = f"{whole} has {missing.world_size:,} ranks" if missing.world_size else "the files' numbers have a gap"
    verb = "is" if len(missing.ranks) == 1 else "are"
    return f"{known}, and {listed(names)} {verb} not among those compared. The others may be waiting for one of these."
