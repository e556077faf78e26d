"""One GPU's kernels in time order, as a text with one character for each kernel name, cut into frames.

Slicing, counting and comparing then run at C speed, and equal passes are recognised by their text.
A frame is a stretch that no pass crosses, by hard evidence: steps, graph replays, autograd and labelled work.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from operator import attrgetter
from statistics import median_high

from layertrack.evidence import names
from layertrack.evidence.host import Host, Spans, launches_kernels
from layertrack.evidence.model import Layer
from layertrack.evidence.names import Sign
from layertrack.trace.index import Gpu, GpuEvent, Launch, Row, RowId, Scope, end_of, start_of

FEWEST_REPEATS = 3  # two of anything are no repeat
STEP, REPLAY, DRAFT_STAGE, CALL = "a step", "a whole graph replay", "a draft stage", "a call of the model"
_REPEATING_SHARE = 0.6  # of a replay's work, if it holds a stack; the rest is its embedding, head and odd layers
EAGER_ATTENTION_REACH = 4  # kernels between two graphs of a piecewise pass: a cache write or two, then attention
# record_function("model_inference"), "## forward ##"; not "model.layers.3" or "attention_forward"
_MODEL_CALL = re.compile(r"(?i)(?:[\W_]*(?:run|model|forward|fwd|inference|infer|predict|pass|call))+[\W_]*$")
# 128_hack: a script that readies traces for Perfetto moves there the kernels that overlap on stream 128
_MOVED_ROW = re.compile(r"^(\d+)_\D.*")
_ROLES = {Sign.ATTENTION: "a", Sign.RECURRENCE: "a", Sign.GEMM: "g", Sign.EXPERT_GEMM: "g", Sign.CONVOLUTION: "c"}
_ROLES |= {Sign.NORM: "n", Sign.NORM_STEP: "m", Sign.SOFTMAX: "s", Sign.ROUTING: "r"}


@dataclass(frozen=True)
class Frame:
    start: int
    end: int
    opened_by: str | None  # such as STEP; None where the frame may have begun in the middle of a pass
    closed_by: str | None
    is_backward: bool = False


@dataclass(frozen=True)
class Outline:
    """Layers as cadence sees them, by position in the chain. Their count is no evidence of a depth."""

    edges: Sequence[int]  # each layer's first kernel, then the end
    uncertain_kernels: int
    is_whole: bool
    is_backward: bool

    @property
    def depth(self) -> int:
        return len(self.edges) - 1


class Alphabet:
    """Each kernel name's character, and the sets of characters whose names hint at a role."""

    def __init__(self, kernel_names: Collection[str], *, is_a_drafts: bool) -> None:
        self.is_a_drafts = is_a_drafts
        self.codes = {name: chr(number) for number, name in enumerate(kernel_names)}
        self.names = {code: name for name, code in self.codes.items()}
        self.roles = {ord(code): _role(name) for name, code in self.codes.items()}  # for str.translate
        self.norms, self.normalising = self._named(names.is_norm), self._named(names.normalises)
        self.as_one_norm = dict.fromkeys(map(ord, self.norms), min(self.norms, default=""))
        self.attention, self.pointwise = self._named(names.is_attention), self._named(names.POINTWISE.search)
        self.samplers, self.hand_overs = self._named(names.SAMPLER.search), self._named(names.HAND_OVER.search)
        self.gradients, self.mixers = self._named(names.GRADIENT.search), self._named(names.mixes_tokens)
        self.recurrences, self.communication = self.mixers - self.attention, self._named(names.is_communication)
        # Work is what tells one block from another: matrix products, attention and the like.
        self.work = frozenset(self.names.keys() - self.norms - self.pointwise - self.communication)

    def shape_of(self, codes: str) -> Hashable:
        """The same for texts that differ only in their names, as passes at two batch sizes do."""
        order = dict.fromkeys(codes)
        roles = [self.work, self.norms, self.normalising, self.mixers, self.communication]
        roles += self.samplers, self.hand_overs, self.gradients
        numbered = codes.translate({ord(code): number for number, code in enumerate(order)})
        return numbered, *(bytes(map(role.__contains__, order)) for role in roles)

    def count_norms(self, codes: str) -> int:
        return sum(code in self.normalising for code in codes)

    def _named(self, fits: Callable[[str], object]) -> frozenset[str]:
        return frozenset(code for name, code in self.codes.items() if fits(name))


def _role(name: str) -> str:
    """x for a sampler or a loss, e for an embedding, a letter of `_ROLES`, or a dot."""
    if names.SAMPLER.search(name) or names.LOSS.search(name):
        return "x"
    role = "." if names.finishes_a_gemm(name) else _ROLES.get(names.signs_of(name)[0], ".")
    return "e" if role not in "agc" and names.is_embedding(name) else role


class Chain:
    def __init__(
        self, gpu: Gpu, host: Host, taken: Collection[GpuEvent] = (), drafts: Sequence[list[GpuEvent]] = ()
    ) -> None:
        """`taken` work is left out. With `drafts`, so is all but those stretches of a draft model's work."""
        self.gpu, self.host = gpu, host
        self.kernels: list[GpuEvent] = []
        work = [event for run in drafts for event in run] or gpu.work
        kernels = [event for event in work if event.category == "kernel"]
        self.bystanders = _bystanders(kernels)
        if (aside := _side_streams(kernels)) or self.bystanders:
            kernels = [kernel for kernel in kernels if kernel.stream not in aside and kernel not in self.bystanders]
        self.host_frames = (
            list(self._cut_at_drafts(drafts, set(kernels).difference(taken)))
            if drafts
            else self._cut_by_the_host(kernels, taken)
        )
        kernel_names = list(map(attrgetter("name"), self.kernels))
        self.alphabet = Alphabet(dict.fromkeys(kernel_names), is_a_drafts=bool(drafts))
        self.text = "".join(map(self.alphabet.codes.__getitem__, kernel_names))
        self.frames = [part for frame in self.host_frames for part in self._cut_at_replays(frame)]

    def _cut_at_drafts(self, drafts: Sequence[list[GpuEvent]], kept: set[GpuEvent]) -> Iterator[Frame]:
        for run in drafts:
            start = len(self.kernels)
            self.kernels += filter(kept.__contains__, run)
            opened_by, closed_by = (None if run[end] is self.gpu.work[end] else DRAFT_STAGE for end in (0, -1))
            if len(self.kernels) > start:
                yield Frame(start, len(self.kernels), opened_by, closed_by)

    def _cut_by_the_host(self, kernels: list[GpuEvent], taken: Collection[GpuEvent]) -> list[Frame]:
        optimisers = {
            row: Spans((s.start_ns, s.end_ns, s) for s in own.thread.scopes if s.name.startswith("Optimizer.step"))
            for row, own in self.host.threads.items()
        }
        openings: list[tuple[int, Scope | None, bool]] = []  # each frame's start, step and direction
        step, is_divided = None, True
        for launch, launched in groupby(kernels, key=attrgetter("launch")):
            group, is_backward, is_other_work = list(launched), False, False
            if launch:
                thread = self.host.threads[launch.thread]
                is_backward = thread.backward.at(launch.start_ns) is not None
                if (own_step := thread.steps.at(launch.start_ns)) and own_step is not step:
                    step, is_divided = own_step, True
                is_other_work = bool(optimisers[launch.thread].at(launch.start_ns))
            for is_taken, part in groupby(group, key=taken.__contains__) if taken else [(False, group)]:
                own = list(part)
                turns = bool(openings) and is_backward != openings[-1][2]
                if (turns or is_other_work) and names.is_communication(own[0].name) and len(own) == 1:
                    continue  # a gradient's or a parameter's exchange, which runs on beside the next pass
                if is_taken or is_other_work:
                    is_divided = True
                    continue
                if is_divided or turns:
                    openings.append((len(self.kernels), step, is_backward))
                    is_divided = False
                self.kernels += own
        return self._frames(openings)

    def _frames(self, openings: list[tuple[int, Scope | None, bool]]) -> list[Frame]:
        padded, frames = [(0, None, False), *openings, (len(self.kernels), None, False)], []
        for (_, before, _), (start, step, is_backward), (end, after, _) in zip(
            padded, padded[1:], padded[2:], strict=False
        ):
            last = self.kernels[end - 1].launch
            ends_in_its_step = last and self.host.threads[last.thread].steps.at(last.start_ns)
            opened_by = STEP if step and step is not before else None
            closed_by = STEP if step is not after and (after or ends_in_its_step) else None
            frames.append(Frame(start, end, opened_by, closed_by, is_backward))
        return frames

    def replays(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for call, group in groupby(_calls(self.kernels[start:end])):
            first, start = start, start + len(list(group))
            if call and start - first > 1:
                yield first, start

    def _cut_at_replays(self, frame: Frame) -> Iterator[Frame]:
        rest = frame
        for start, end in self.replays(frame.start, frame.end):
            if self._holds_a_stack(start, end):
                if start > rest.start:
                    yield replace(rest, end=start, closed_by=None)
                opened_by = REPLAY if start or self.kernels[0].launch else None
                is_whole = end < len(self.kernels) or self._capture_outlasts(start, end)
                yield Frame(start, end, opened_by, REPLAY if is_whole else None, frame.is_backward)
                rest = replace(rest, start=end, opened_by=None)
        if rest.end > rest.start:
            yield rest

    def _holds_a_stack(self, start: int, end: int) -> bool:
        """Other graphs are pieces of a pass: one layer each, or what lies between two eager attention kernels."""
        alphabet, counts = self.alphabet, Counter(self.text[start:end])
        work = [count for code, count in counts.items() if code in alphabet.work]
        repeating = [count for count in work if count >= FEWEST_REPEATS]
        if len(repeating) < 2 or sum(repeating) < _REPEATING_SHARE * sum(work):
            return False
        if attention := [counts[code] for code in alphabet.attention.intersection(counts)]:
            return sum(attention) >= FEWEST_REPEATS
        beside = self.text[max(start - EAGER_ATTENTION_REACH, 0) : start] + self.text[end : end + EAGER_ATTENTION_REACH]
        return median_high(work) >= FEWEST_REPEATS and alphabet.attention.isdisjoint(beside)

    def _capture_outlasts(self, start: int, end: int) -> bool:
        """The capture's last replay is whole if the host waited for it, or if an earlier one was the same."""
        waited_until_ns = self.host.index.synchronized_until_ns.get(self.gpu.host_pid or 0, 0)
        earlier = (self.text[a:b] for a, b in self.replays(0, start) if b - a == end - start)
        return waited_until_ns >= self.kernels[-1].end_ns or self.text[start:end] in earlier

    def call_at(self, position: int) -> Scope | None:
        """The call of a whole model that launched the kernel."""
        launch = self.kernels[position].launch if 0 <= position < len(self.kernels) else None
        if not launch:
            return None
        row, time_ns = launch.thread, launch.start_ns
        return self.host.threads[row].models.at(time_ns) or self._named_calls[row].at(time_ns)

    @cached_property
    def _named_calls(self) -> dict[Row, Spans[Scope]]:
        return {
            row: Spans((s.start_ns, s.end_ns, s) for s in own.scopes if _MODEL_CALL.match(s.name) and not own.is_cut(s))
            for row, own in self.host.threads.items()
        }

    def cut_at_calls(self, frame: Frame) -> list[Frame]:
        """Modules that are called one after another may be a model's parts. The same one again is another pass."""
        parts, start = [], frame.start
        for call, own in groupby(map(self.call_at, range(frame.start, frame.end))):
            parts.append((call, Frame(start, start := start + len(list(own)), CALL, CALL)))
        models = {call.name for call, _ in parts if call}
        outside = "".join(self.text[part.start : part.end] for call, part in parts if not call)
        if len(models) == 1 and self.alphabet.mixers.isdisjoint(outside):
            return [part for call, part in parts if call]
        return [frame]

    def frame_at(self, position: int) -> Frame:
        return _frame_at(self.frames, position)

    def host_frame_at(self, position: int) -> Frame:
        return _frame_at(self.host_frames, position)

    def position_at(self, time_ns: int) -> int:
        return bisect_left(self.kernels, time_ns, key=start_of)

    @cached_property
    def empty_launches(self) -> dict[Row, list[Launch]]:
        """Launches whose kernels the profiler did not record."""
        return {
            row: [call for call in thread.launches if not call.work and launches_kernels(call.name)]
            for row, thread in self.host.index.threads.items()
        }

    def lost_between(self, left: int, right: int) -> list[Launch]:
        """The empty launches between two positions, either of which may be off the end."""
        first, last = (self.kernels[at].launch if 0 <= at < len(self.kernels) else None for at in (left, right))
        known = first or last
        if not known or (not first and left >= 0) or (not last and right < len(self.kernels)):
            return []
        lost = self.empty_launches[known.thread]
        start = bisect_left(lost, first.start_ns, key=start_of) if first else 0
        return lost[start : bisect_left(lost, last.start_ns, key=start_of) if last else None]

    def layers_between(self, edges: Sequence[int]) -> list[Layer]:
        """Copies and side streams' kernels go to the layer in which they start."""
        kernels, work = self.kernels, self.gpu.work
        end_ns = last_end_ns = max(map(end_of, kernels[edges[-2] : edges[-1]]))
        if edges[-1] < len(kernels):
            last_end_ns = min(last_end_ns, kernels[edges[-1]].start_ns)
        times_ns = [kernels[edge].start_ns for edge in edges[:-1]]
        times_ns.append(max(last_end_ns, kernels[edges[-1] - 1].start_ns + 1))
        cuts = [bisect_left(work, time_ns, key=start_of) for time_ns in times_ns]
        layers = []
        for number, (first, end) in enumerate(pairwise(cuts)):
            own = (
                [event for event in work[first:end] if event not in self.bystanders]
                if self.bystanders
                else work[first:end]
            )
            own = own or kernels[edges[number] : edges[number + 1]]
            layers.append(Layer(number, times_ns[number], max(map(end_of, own)), own))
        layers[-1].end_ns = end_ns
        return layers


def _frame_at(frames: list[Frame], position: int) -> Frame:
    return frames[bisect_right(frames, position, key=attrgetter("start")) - 1]


def _calls(kernels: list[GpuEvent]) -> list[object]:
    """All kernels of one graph replay share their launch or, where that was not recorded, its correlation id."""
    return [kernel.launch or kernel.correlation for kernel in kernels]


def _bystanders(kernels: list[GpuEvent]) -> set[GpuEvent]:
    """Work of another launch that ran during a graph replay, such as the next batch's preparation, on any stream."""
    calls, found = _calls(kernels), set[GpuEvent]()
    sizes = {call: size for call, size in Counter(calls).items() if call and size > 1}
    last = {call: at for at, call in enumerate(calls) if call in sizes}
    at = 0
    while last and at < len(calls):
        own = calls[at]
        end, size = last.pop(own, at) + 1, sizes.get(own, 1)
        if end - at > 2 * size:  # an id that is spread so thinly is a fault of the record, and no replay
            end = at + 1
        elif end - at > size:
            found.update(kernels[n] for n in range(at, end) if calls[n] != own and last.get(calls[n], at) < end)
        at = end
    return found


def _side_streams(kernels: list[GpuEvent]) -> set[RowId]:
    """The rows of small streams that mostly run beside the main one, and so fall between its kernels in no order."""
    rows = Counter(map(attrgetter("stream"), kernels))
    stream_of = {row: _MOVED_ROW.sub(r"\1", str(row)) for row in rows}
    counts: Counter[str] = Counter()
    for row, count in rows.items():
        counts[stream_of[row]] += count
    most = max(counts.values(), default=0)
    if len(counts) < 2 or 2 * most < len(kernels):
        return set()
    overlaps: Counter[str] = Counter()
    latest = kernels[0]
    for kernel in kernels:
        if kernel.start_ns < latest.end_ns and stream_of[kernel.stream] != stream_of[latest.stream]:
            overlaps.update((stream_of[kernel.stream], stream_of[latest.stream]))
        if kernel.end_ns > latest.end_ns:
            latest = kernel
    return {row for row, own in stream_of.items() if 3 * counts[own] < most and 2 * overlaps[own] >= counts[own]}
