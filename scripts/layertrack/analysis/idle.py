"""Why the GPU was idle: what the thread that launched its next work was doing meanwhile.

    GPU    ====|                              |====
    host        | fill_bitmask | aten::to | launch |
    cause       frame          operator   call    launch gap

Runtime calls are in the index. Frames, operators and the profiler's overhead take a second reading of the trace, so
they are named only on request; otherwise the host's part comes pooled.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from operator import itemgetter
from typing import NamedTuple

from layertrack.analysis.ledger import Gap, Ledger, Span, Stretch
from layertrack.analysis.own_time import first_claims
from layertrack.evidence.step_names import read_step_name
from layertrack.trace.index import MODULE_PREFIX, Row, TraceIndex, start_of
from layertrack.trace.indexer import ODD_EVENT, PYTHON_FRAME, row_of
from layertrack.trace.launches import rank_prefix
from layertrack.trace.times import to_ns

FRAME, OPERATOR, CALL, OVERHEAD = "frame", "operator", "runtime call", "profiler overhead"
ANNOTATION, POOLED = "annotation", "pooled"
BUILT_IN = "<built-in"  # opens the name of a frame that has no file
_KINDS = {PYTHON_FRAME: FRAME, "cpu_op": OPERATOR, "Operator": OPERATOR, "overhead": OVERHEAD}
_BUFFER_REQUEST = "Activity Buffer Request"  # the profiler's own cost, under whatever category
_SHORTEST_WAIT_NS = 5_000  # kernels that are already queued follow each other sooner than this
_LONGEST_LAUNCH_NS = 20_000  # from a launch to its kernel's start on an idle GPU
_SHORTEST_NAMED_NS = 50_000  # without frames, shorter waits are not searched for a runtime call
_FEWEST_WAKINGS = 3
_MOST_CAUSES = 20
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # <built-in method item of Tensor object at 0x7f3a5c>


class Doing(NamedTuple):
    name: str
    kind: str


LAUNCH_GAPS = Doing("launch gaps", POOLED)
LATE_HOST = Doing("host code between launches", POOLED)
QUEUED = Doing("work that was launched but had not started", POOLED)
NO_LAUNCH = Doing("waits before work with no recorded launch", POOLED)
REST = Doing("smaller causes", POOLED)


class Cause(NamedTuple):
    name: str
    kind: str
    idle_ns: int
    caller: str | None = None  # the Python frame that it mostly ran under


class Idle(NamedTuple):
    causes: list[Cause]  # the largest first; they add up to the idle time
    # Where no one cause does, the innermost frame that holds half of the wait for the host, callees included.
    within: Cause | None

    @property
    def total_ns(self) -> int:
        return sum(cause.idle_ns for cause in self.causes)

    def largest(self, most: int) -> list[Cause]:
        """With a last one for the rest, so that they still add up."""
        named = [cause for cause in self.causes if cause.name != REST.name][:most]
        rest_ns = self.total_ns - sum(cause.idle_ns for cause in named)
        return [*named, Cause(*REST, rest_ns)] if rest_ns else named


class _Piece(NamedTuple):
    start_ns: int
    end_ns: int
    stack: tuple[Doing, ...]  # the outermost first


class _Wait(NamedTuple):
    """The part of a gap in which the next work had not been launched yet, on the host's clock."""

    threads: tuple[Row, ...]  # the one that launched it, then the one that launched the work before
    start_ns: int
    end_ns: int

    @property
    def keys(self) -> list[Row | str]:
        """Overhead has no thread, so it goes by its rank's prefix."""
        return [rank_prefix(self.threads[0][0]), *self.threads]


class IdleCauses:
    def __init__(self, index: TraceIndex, ledgers: Iterable[Ledger], *, reads_frames: bool) -> None:
        self._index, self.reads_frames = index, reads_frames
        self._leads_ns = {ledger: _clock_lead_ns(ledger) for ledger in ledgers}
        self.has_frames = not index.categories.isdisjoint(_KINDS)
        self._annotated: dict[Row, list[_Piece]] = {}

    def of(self, ledger: Ledger, stretches: Iterable[Stretch], *, per: int = 1, calls_only: bool = False) -> Idle:
        """The idle time in these stretches, divided by `per`."""
        with_frames = self.reads_frames and not calls_only
        stacks_ns = Counter[tuple[Doing, ...]]()
        for stretch in stretches:
            stacks_ns[LAUNCH_GAPS,] += ledger.idle_in(stretch)
            for gap in ledger.gaps(stretch, _SHORTEST_WAIT_NS):
                for stack, time_ns in self._spent(ledger, gap, with_frames):
                    stacks_ns[stack] += time_ns
                    stacks_ns[LAUNCH_GAPS,] -= time_ns
        return _summed(+stacks_ns, per)

    def _spent(self, ledger: Ledger, gap: Gap, with_frames: bool) -> Iterator[tuple[tuple[Doing, ...], int]]:
        """What this leaves out is a launch gap."""
        wait, rest_ns = _wait_in(ledger, gap, self._leads_ns[ledger]), gap.end_ns - gap.start_ns
        if wait:
            unnamed_ns = wait.end_ns - wait.start_ns
            rest_ns -= unnamed_ns
            if with_frames or unnamed_ns >= _SHORTEST_NAMED_NS:
                for start_ns, end_ns, (*_, stack) in first_claims(self._claims(wait, with_frames)):
                    unnamed_ns -= end_ns - start_ns
                    yield stack, end_ns - start_ns
            yield (LATE_HOST,), unnamed_ns
        if rest_ns > _LONGEST_LAUNCH_NS:
            yield (QUEUED if ledger.work[gap.place].launch else NO_LAUNCH,), rest_ns

    def _claims(self, wait: _Wait, with_frames: bool) -> Iterator[tuple[int, int, tuple[int, tuple[Doing, ...]]]]:
        """The profiler's overhead comes first. Autograd's thread records nothing until another hands it work."""
        if with_frames:
            sources = [self._pieces.get(key, []) for key in wait.keys] + [self._annotations(wait.threads[0])]
        else:
            calls = self._index.threads[wait.threads[0]].launches
            first = max(bisect_right(calls, wait.start_ns, key=start_of) - 2, 0)  # a driver call may nest in another
            near = calls[first : bisect_left(calls, wait.end_ns, first, key=start_of)]
            sources = [[_Piece(call.start_ns, call.end_ns, (Doing(call.name, CALL),))] for call in reversed(near)]
        for rank, pieces in enumerate(sources):
            first = bisect_right(pieces, wait.start_ns, key=itemgetter(1))
            for piece in pieces[first : bisect_left(pieces, wait.end_ns, first, key=start_of)]:
                yield max(piece.start_ns, wait.start_ns), min(piece.end_ns, wait.end_ns), (rank, piece.stack)

    @cached_property
    def _pieces(self) -> dict[Row | str, list[_Piece]]:
        """What each thread did while a GPU waited for it."""
        from layertrack.trace.reread import events_holding

        waits: defaultdict[Row | str, list[Span]] = defaultdict(list)
        for ledger, lead_ns in self._leads_ns.items():
            gaps = ledger.gaps(ledger.whole(), _SHORTEST_WAIT_NS)
            for wait in filter(None, (_wait_in(ledger, gap, lead_ns) for gap in gaps)):
                for key in wait.keys:
                    waits[key].append(Span(wait.start_ns, wait.end_ns))
        wanted = {key: list(first_claims((*span, ()) for span in own)) for key, own in waits.items()}
        spans: defaultdict[Row | str, list[tuple[int, int, Doing]]] = defaultdict(list)

        def note(key: Row | str, start_ns: int, end_ns: int, name: str, kind: str) -> None:
            begun = bisect_left(own := wanted.get(key, []), end_ns, key=itemgetter(0))
            if begun and own[begun - 1][1] > start_ns:
                spans[key].append((start_ns, end_ns, _doing(name, kind)))

        needles = [f'"{word}"'.encode() for word in (*_KINDS, _BUFFER_REQUEST)]
        for event in events_holding(self._index, *needles) if wanted and self.has_frames else ():
            with suppress(*ODD_EVENT):
                kind = OVERHEAD if event["name"] == _BUFFER_REQUEST else _KINDS[event["cat"]]
                row, start_ns = row_of(event), to_ns(event["ts"])
                key = rank_prefix(row[0]) if kind == OVERHEAD else row
                note(key, start_ns, start_ns + to_ns(event["dur"]), str(event["name"]), kind)
        for row, thread in self._index.threads.items():
            for call in thread.launches if row in wanted else ():
                note(row, call.start_ns, call.end_ns, call.name, CALL)
        return {key: _innermost(own) for key, own in spans.items()}

    def _annotations(self, row: Row) -> list[_Piece]:
        """They do not nest with frames, so they only name what nothing else does: a data loader, say."""
        if row not in self._annotated:
            scopes = (scope for scope in self._index.threads[row].scopes if not read_step_name(scope.name))
            self._annotated[row] = _innermost([(s.start_ns, s.end_ns, _doing(s.name, ANNOTATION)) for s in scopes])
        return self._annotated[row]


@cache
def _doing(name: str, kind: str) -> Doing:
    return Doing(_ADDRESS.sub("", name), kind)


def _clock_lead_ns(ledger: Ledger) -> int:
    """An idle GPU starts work at once. If it always seems late by one amount, and never by less, its clock is ahead."""
    waking = ledger.events_at([gap.place for gap in ledger.gaps(ledger.whole(), _SHORTEST_NAMED_NS)])
    delays_ns = sorted(event.start_ns - event.launch.start_ns for event in waking if event.launch)
    if len(delays_ns) < _FEWEST_WAKINGS or delays_ns[0] <= _LONGEST_LAUNCH_NS:
        return 0
    least_ns = min(event.start_ns - event.launch.start_ns for event in ledger.work if event.launch)
    is_steady = delays_ns[len(delays_ns) // 2] - least_ns <= _LONGEST_LAUNCH_NS
    return least_ns if is_steady and least_ns > _LONGEST_LAUNCH_NS else 0


def _wait_in(ledger: Ledger, gap: Gap, lead_ns: int) -> _Wait | None:
    launch, earlier = ledger.work[gap.place].launch, ledger.work[gap.place - 1].launch
    if not launch:
        return None
    # Work cannot start before its launch. Where it seems to, the GPU's clock is behind the host's by at least that.
    skew_ns = max(launch.start_ns - ledger.starts_ns[gap.place], -lead_ns)
    start_ns, end_ns = gap.start_ns + skew_ns, min(gap.end_ns + skew_ns, launch.end_ns)
    threads = (launch.thread, earlier.thread) if earlier and earlier.thread != launch.thread else (launch.thread,)
    return _Wait(threads, start_ns, end_ns) if start_ns < end_ns else None


def _innermost(spans: list[tuple[int, int, Doing]]) -> list[_Piece]:
    """One thread's nested spans, as pieces that do not overlap."""
    claims = []
    around: list[tuple[int, tuple[Doing, ...]]] = []
    shared: dict[tuple[Doing, ...], tuple[Doing, ...]] = {}
    for at, (start_ns, end_ns, doing) in enumerate(sorted(spans, key=lambda span: (span[0], -span[1]))):
        while around and around[-1][0] <= start_ns:
            around.pop()
        stack = (*around[-1][1], doing) if around else (doing,)
        around.append((end_ns, shared.setdefault(stack, stack)))
        claims.append((start_ns, end_ns, (-at, around[-1][1])))
    return [_Piece(start_ns, end_ns, stack) for start_ns, end_ns, (_, stack) in first_claims(claims)]


def _summed(stacks_ns: Counter[tuple[Doing, ...]], per: int) -> Idle:
    callers_ns: defaultdict[Doing, Counter[str | None]] = defaultdict(Counter)
    for stack, time_ns in stacks_ns.items():
        callers_ns[stack[-1]][_caller(stack)] += time_ns
    ranked = sorted(callers_ns, key=lambda doing: (doing.kind != POOLED, -callers_ns[doing].total()))
    causes = [
        Cause(*doing, callers_ns[doing].total() // per, callers_ns[doing].most_common(1)[0][0])
        for doing in ranked[:_MOST_CAUSES]
    ]
    if rest := ranked[_MOST_CAUSES:]:
        causes.append(Cause(*REST, sum(callers_ns[doing].total() for doing in rest) // per))
    causes.sort(key=lambda cause: -cause.idle_ns)
    if causes:  # takes what the divisions dropped
        dropped_ns = stacks_ns.total() // per - sum(cause.idle_ns for cause in causes)
        causes[0] = causes[0]._replace(idle_ns=causes[0].idle_ns + dropped_ns)
    return Idle(causes, _within(stacks_ns, per))


def _within(stacks_ns: Counter[tuple[Doing, ...]], per: int) -> Cause | None:
    named_ns = {stack: time_ns for stack, time_ns in stacks_ns.items() if stack[-1].kind != POOLED}
    half_ns, under_ns = sum(named_ns.values()) / 2, Counter[Doing]()
    for stack, time_ns in named_ns.items():
        under_ns.update(dict.fromkeys(stack, time_ns))
    wide = (doing for doing in reversed(under_ns) if under_ns[doing] > half_ns)  # an outer frame was counted first
    innermost = min(wide, key=under_ns.__getitem__, default=None)
    if not innermost or sum(ns for stack, ns in named_ns.items() if stack[-1] == innermost) > half_ns:
        return None
    return Cause(*innermost, under_ns[innermost] // per)


def _caller(stack: tuple[Doing, ...]) -> str | None:
    """The nearest that is not PyTorch's own, since `_call_impl` and its like call everything."""
    frames = [one.name for one in stack[-2::-1] if one.kind == FRAME and not one.name.startswith(BUILT_IN)]
    return min(frames, key=lambda name: name.startswith(("torch/", MODULE_PREFIX)), default=None)
