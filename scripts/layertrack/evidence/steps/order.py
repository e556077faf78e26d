"""One GPU's work in the order of its launches, with a letter for what each name hints at."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import compress, groupby, islice
from operator import attrgetter, eq, le
from statistics import median_high

from layertrack.evidence import names
from layertrack.evidence.names import Sign
from layertrack.trace.index import Gpu, GpuEvent, Thread, TraceIndex, name_of, start_of, summed_ns

_TELLING = (
    ("v", names.ACCEPTS_DRAFTS),
    ("t", names.BUILDS_DRAFT_TREE),
    ("d", names.PREPARES_DRAFT),
    ("b", names.GRADIENT),
    ("l", names.LOSS),
    ("o", names.OPTIMIZER),
)
BEFORE_THE_CAPTURE_NS = -(2**100)
EMBEDS_FIRST = re.compile(rb"[^a]*e")  # as a model opens
_TREE_NEXT = re.compile(rb"[^ga]*t")
_MIXER = re.compile(b"a[^g]*")
_RUN = re.compile(b"\x01+")


@cache
def hint_of(name: str) -> str:
    """The package's docstring lists the letters."""
    sign = names.signs_of(name)[0]
    if names.is_communication(name):
        return "c"
    if sign is Sign.CONVOLUTION:  # a transposed one has a gradient's name
        return "a"
    if letter := next((letter for letter, pattern in _TELLING if pattern.search(name)), None):
        return letter
    if sign in (*names.MIXING, *names.HEAVY):
        return "a" if sign in names.MIXING else "g"
    if names.SAMPLER.search(name):
        return "s"
    if names.looks_up(name):
        return "x" if "backward" in name else "e"
    return "x" if sign is Sign.NONE and not names.POINTWISE.search(name) else "."


class LaunchOrder:
    """A position is an index into this order, and a place an index into the GPU's work."""

    def __init__(self, index: TraceIndex, gpu: Gpu) -> None:
        self.index, self.gpu, work = index, gpu, gpu.work
        launches = list(map(attrgetter("launch"), work))
        rows = set(map(attrgetter("thread"), filter(None, launches)))
        self.threads: list[Thread] = [thread for row, thread in index.threads.items() if row in rows]
        self.times_ns: list[int] = _launch_times_ns(work) if rows else list(map(start_of, work))
        self.places: Sequence[int] = range(len(work))
        self.events = work
        if rows and not all(map(le, self.times_ns, islice(self.times_ns, 1, None))):
            self.places = array("q", sorted(self.places, key=self.times_ns.__getitem__))
            self.events = list(map(work.__getitem__, self.places))
            self.times_ns.sort()
        self.first_launched = bisect_right(self.times_ns, BEFORE_THE_CAPTURE_NS)
        self.names = {name: hint_of(name) for name in set(map(name_of, work))}
        hints = "".join(map(self.names.__getitem__, map(name_of, self.events)))
        # Where no name is known to be a matrix product, the unknown names are the model's work.
        self.hints = (hints if "g" in hints else hints.replace("x", "g")).encode()

    def __len__(self) -> int:
        return len(self.events)

    def between(self, start_ns: int, end_ns: int) -> range:
        return range(bisect_left(self.times_ns, start_ns), bisect_left(self.times_ns, end_ns))

    def length_ns(self, span: range) -> int:
        return self.events[span.stop - 1].end_ns - self.events[span.start].start_ns

    def time_ns(self, span: range) -> int:
        """Summed durations, without the waits in communication."""
        computes = self.hints[span.start : span.stop].replace(b"c", b"\0")
        return summed_ns(list(compress(self.events[span.start : span.stop], computes)))

    def repeats(self, span: range) -> int:
        """How many layers there seem to be. This only weighs calls against each other, and numbers no layer."""
        if mixers := len(_MIXER.findall(self.hints, span.start, span.stop)):
            return mixers
        counts = Counter(map(name_of, self.events[span.start : span.stop]))
        return median_high([count for name, count in counts.items() if self.names[name] in "gx"] or [0])

    def builds_a_tree(self, span: range) -> bool:
        """The next work arranges drafted tokens, so this was a draft."""
        return bool(_TREE_NEXT.match(self.hints, span.stop))

    @cached_property
    def positions(self) -> Sequence[int]:
        """By place."""
        places = self.places
        return places if isinstance(places, range) else array("q", sorted(range(len(self)), key=places.__getitem__))

    def position_of(self, event: GpuEvent) -> int:
        work = self.gpu.work
        return self.positions[work.index(event, bisect_left(work, event.start_ns, key=start_of))]

    @cached_property
    def replays(self) -> list[range]:
        """All the work of one graph replay shares an id. With no record of its launch, other work may lie in it."""
        ids = list(map(attrgetter("correlation"), self.events))
        runs = (run.span() for run in _RUN.finditer(bytes(map(eq, ids, islice(ids, 1, None)))))
        pieces = (list(own) for shared, own in groupby(runs, key=lambda run: ids[run[0]]) if shared)
        return [range(own[0][0], own[-1][1] + 1) for own in pieces]

    def replay_at(self, position: int) -> range:
        """Outside a replay, that one position."""
        at = bisect_left(self.replays, position + 1, key=attrgetter("stop"))
        return next((own for own in self.replays[at : at + 1] if position in own), range(position, position + 1))


def paint(marks: bytearray, positions: range, stage: str) -> None:
    if positions:
        marks[positions.start : positions.stop] = stage.encode() * len(positions)


def _launch_times_ns(work: list[GpuEvent]) -> list[int]:
    """Work with no launch stays behind the work before it, unless the GPU was still busy with older launches."""
    streams = Counter(map(attrgetter("stream"), work))
    main = max(streams, key=streams.__getitem__)
    caught_up = next((at for at, event in enumerate(work) if event.launch and event.stream == main), 0)
    early_ns = [event.launch.start_ns if event.launch else BEFORE_THE_CAPTURE_NS for event in work[:caught_up]]
    time_ns = BEFORE_THE_CAPTURE_NS
    return early_ns + [time_ns := (event.launch.start_ns if event.launch else time_ns) for event in work[caught_up:]]
