"""Settle the stage of the work that no scope shows, by graph replays and telling kernels."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import attrgetter
from statistics import median, median_high

from layertrack.evidence import names
from layertrack.evidence.model import Layer, Pass
from layertrack.evidence.steps.order import LaunchOrder, hint_of
from layertrack.evidence.steps.scopes import Annotated, HostSigns, paint

# Beside the marks of scopes.py, L stands for the layers of a labelled forward pass.
_MODEL_WORK = re.compile(rb"[gaLF]")
_UP_TO_LAST_WORK = re.compile(rb"(?s).*[gaLFl]c*")
_UNSETTLED = re.compile(rb"[^SBOMAD]+")
_SAMPLER = re.compile(rb"[sv](?:[^gaLFSBOMAD]*[sv])?")
_EMBEDS_NEXT = re.compile(rb"[^ga]*?(?:e|\Z)")
_GRADIENTS = re.compile(rb"b(?:[^oLFSBO]*b)?")
_NEXT_FORWARD = re.compile(rb"e[^b]*a[^b]*l[^b]*|(?:[^ab]*a){3}[^b]*")
_OPTIMISER = re.compile(rb"(?<=B)([^aeLFBo]*)(o(?:[^aeLFB]*o)?)")
_WITHIN_ONE_STAGE = re.compile(rb"([BOSMAD])[^gaLFBOSMAD]+(?=\1)")
OF_A_DRAFT = re.compile(r"(?i)draft|eagle|speculativ")
_EAGER_ATTENTION_REACH = 4  # kernels between two graphs of a piecewise pass
# A draft is of use only if it is much cheaper than its target. With no sign of speculation, more is asked.
_DRAFT_DEPTH, _DRAFT_TIME, _SMALL_MODEL_DEPTH = 0.75, 0.5, 0.34


@dataclass(eq=False)
class Call:
    """One call of a model, or a part of one, such as a tower or a head."""

    positions: range
    annotation: Annotated | None
    is_main: bool  # it runs the stack that takes most of the time
    is_shown: bool  # as a forward pass


class Calls:
    def __init__(self, order: LaunchOrder, passes: Sequence[Pass] = (), *, is_draft_stated: bool = False) -> None:
        self.order, self.host = order, HostSigns(order)
        self.marks = self.host.marked()
        self.has_smaller_model = False  # between the passes, with nothing to say what it is
        self.main_passes: dict[Pass, range] = {}
        self._mark_passes(passes)
        self._mark_training()
        self.speculates = is_draft_stated or _shows_speculation(order, self.host, self.marks)
        self._mark_samplers()
        calls = list(self._cut(self._main_spans()))
        lesser = self._lesser(calls)
        for call in calls:
            if call in lesser and self.speculates:
                paint(self.marks, call.positions, "M")
            elif call.is_shown and call not in lesser:
                paint(self.marks, call.positions, "F")
        self.has_smaller_model = len(lesser) > 1 and not self.speculates
        self.forward = [call for call in calls if call.is_shown and call not in lesser]
        self._close_gaps()

    def _mark_passes(self, passes: Sequence[Pass]) -> None:
        own = [found for found in passes if found.pid == self.order.gpu.pid and not found.host_thread]
        stacks_ns, spans = Counter[str](), {}
        for found in own:
            first, last = (self._on_the_main_stream(layer) for layer in (found.layers[0], found.layers[-1]))
            span = range(first[0], last[-1] + 1) if first and last else range(0)
            if found.direction != "forward":
                paint(self.marks, span, "B")
            elif "draft" in found.stack.lower() or (span and self.marks[span.start] in b"MAD"):
                paint(self.marks, span if span and self.marks[span.start] not in b"AD" else range(0), "M")
            elif span:
                paint(self.marks, span, "L")
                spans[found] = span
                stacks_ns[found.stack] += found.end_ns - found.start_ns
        main = max(stacks_ns, key=stacks_ns.__getitem__, default=None)
        self.main_passes = {found: span for found, span in spans.items() if found.stack == main}

    def _on_the_main_stream(self, layer: Layer) -> list[int]:
        """The positions of a layer's first and last kernel. Work beside them may have been launched at any time."""
        kernels = [event for event in layer.work if event.category == "kernel"]
        if not kernels:
            return []
        ((stream, _),) = Counter(map(attrgetter("stream"), kernels)).most_common(1)
        launches = {event.correlation for event in kernels if event.stream == stream}
        own = [event for event in kernels if event.stream == stream or event.correlation in launches]
        return sorted(self.order.position_of(event) for event in (own[0], own[-1]))

    def _mark_training(self) -> None:
        """Where autograd's operators were not recorded, its thread or the gradients' names show the backward pass."""
        marks, order = self.marks, self.order
        has_operators = any(thread.backward_ops for thread in order.threads)
        if b"b" in marks and not has_operators:
            self._mark_autograd_thread()
        for run in list(_GRADIENTS.finditer(marks, 0, order.first_launched if has_operators else len(marks))):
            edges = [run.start()]
            for gap in re.compile(rb"[^b]+").finditer(marks, *run.span()):
                edges += gap.span() if _NEXT_FORWARD.search(gap[0]) and b"l" in gap[0] else ()
            edges.append(run.end())
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                last_layer = max(marks.rfind(letter, 0, start) for letter in (b"a", b"L", b"B", b"O"))
                loss = marks.find(b"l", last_layer + 1, start)
                paint(marks, range(loss + 1 if loss >= 0 else start, end), "B")
        for run in list(_OPTIMISER.finditer(marks)) if b"B" in marks else ():
            paint(marks, range(*run.span(2)), "O")
            if b"g" in run[1] and not has_operators:  # the first layer's last gradients
                paint(marks, range(run.start(), run.start() + run[1].rindex(b"g") + 1), "B")

    def _mark_autograd_thread(self) -> None:
        order = self.order
        rows = [event.launch.thread if event.launch else None for event in order.events]
        hints_by_row = {t.row: set(compress(order.hints, map(t.row.__eq__, rows))) for t in order.threads}
        backward = {row for row, hints in hints_by_row.items() if ord("b") in hints}
        if any(ord("g") in hints or ord("a") in hints for row, hints in hints_by_row.items() if row not in backward):
            for run in re.finditer(b"\x01+", bytes(map(backward.__contains__, rows))):
                paint(self.marks, range(*run.span()), "B")

    def _mark_samplers(self) -> None:
        """An argmax inside a layer, as a router's, is no sampler: a sampler follows a head, and an embedding follows it."""
        marks, hints, since = self.marks, self.order.hints, 0
        for run in list(_SAMPLER.finditer(marks)):
            before, since = bytes(marks[since : run.start()]), run.end()
            tail = before[max(map(before.rfind, (b"L", b"a"))) + 1 :]
            has_head = any(letter in tail for letter in b"gxFS")
            is_whole = any(letter in before for letter in b"LFS")
            goes_round = (self.speculates or before.count(b"a") > 1) and _EMBEDS_NEXT.match(hints, since)
            if b"v" in run[0] or (has_head and (is_whole or goes_round)):
                # What lies between the head and the sampler shapes the logits: softmax, top-k, penalties.
                paint(marks, range(run.start() - (len(tail) - len(tail.rstrip(b"."))), run.end()), "S")
        marks[:] = marks.replace(b"t", b"A").replace(b"d", b"D")

    def _main_spans(self) -> list[range]:
        """The main stack's passes and the calls like them; without guides, the longest model call or whole replays."""
        order, passes = self.order, sorted(self.main_passes.values(), key=attrgetter("start"))
        starts = [span.start for span in passes]
        models = [(span, name) for span, name in self.host.models if self.marks[span.start] in b"FL"]
        sizes = Counter[str]()
        for span, name in models:
            if bisect_left(starts, span.stop) - bisect_left(starts, span.start) == bool(passes):
                sizes[name] += len(span) * (bool(passes) or order.hints.count(b"a", span.start, span.stop) > 0)
        main = max(sizes, key=sizes.__getitem__, default=None)
        spans = [span for span, name in models if name == main and sizes[name]]
        if not passes and not spans:
            return [span for span in order.replays if self._is_whole_replay(span)]
        held = [order.replay_at(span.start) for span in passes]
        lengths = {len(replay) for replay, span in zip(held, passes, strict=True) if replay.stop >= span.stop}
        spans += [span for span in order.replays if len(span) in lengths]
        merged: list[range] = []
        for span in sorted([*spans, *passes], key=lambda span: (span.start, -span.stop)):
            if merged and span.start < merged[-1].stop and not self._holds_a_pass(starts, merged[-1].start, span.start):
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                if merged:
                    merged[-1] = range(merged[-1].start, min(merged[-1].stop, span.start))
                merged.append(span)
        return merged

    @staticmethod
    def _holds_a_pass(starts: list[int], start: int, end: int) -> bool:
        return bisect_left(starts, end) > bisect_left(starts, start)

    def _is_whole_replay(self, span: range) -> bool:
        """A piece of a pass has eager attention beside it."""
        hints, reach = self.order.hints, _EAGER_ATTENTION_REACH
        beside = [*range(max(span.start - reach, 0), span.start), *range(span.stop, min(span.stop + reach, len(hints)))]
        is_piece = any(hints[at] == ord("a") and len(self.order.replay_at(at)) == 1 for at in beside)
        return not is_piece and self.marks[span.start] not in b"BOSMAD" and self._depth(span) > 2

    def _cut(self, main_spans: list[range]) -> Iterator[Call]:
        order, marks, hints, steps = self.order, self.marks, self.order.hints, self.host.engine_steps
        cuts = {0, order.first_launched, len(order)}
        cuts.update(edge for step in steps for edge in (step.positions.start, step.positions.stop))
        cuts.update(span.start for span in order.replays if re.match(b"[^ga]*e", hints[span.start : span.stop]))
        for earlier, span in pairwise([range(0), *main_spans]):
            opens_itself = re.compile(b"[^ga]*e").match(hints, span.start, span.stop)
            embedding = -1 if opens_itself else marks.rfind(b"e", earlier.stop, span.start)
            is_own = embedding >= 0 and not re.compile(b"[aLFSBOMAD]").search(marks, embedding, span.start)
            cuts.add(embedding if is_own else span.start)
        mains = [span.start for span in main_spans]
        for start, end in pairwise(sorted(cuts)):
            at = bisect_right(steps, start, key=lambda step: step.positions.start) - 1
            annotation = steps[at] if at >= 0 and start in steps[at].positions else None
            for stretch in _UNSETTLED.finditer(marks, start, end):
                is_main = self._holds_a_pass(mains, *stretch.span())
                if call := self._call_in(range(*stretch.span()), annotation, is_main):
                    yield call

    def _call_in(self, stretch: range, annotation: Annotated | None, is_main: bool) -> Call | None:
        marks, hints, order = self.marks, self.order.hints, self.order
        first = _MODEL_WORK.search(marks, stretch.start, stretch.stop)
        last = _UP_TO_LAST_WORK.match(marks, stretch.start, stretch.stop)
        if not first or not last:
            return None
        start, text = first.start(), bytes(marks[first.start() : last.end()])
        embedding = marks.rfind(b"e", stretch.start, start)
        if embedding < 0 and marks[stretch.start - 1] in b"BO" and (late := re.match(b"[^aLF]*?e", text)):
            embedding = start = start + late.end() - 1  # an optimiser with no annotation has matrix products too
        replay = order.replay_at(start)
        opens_itself = marks[start] in b"LF" and re.compile(b"[^ga]*e").match(hints, start, stretch.stop)
        start = min(max(replay.start, stretch.start), embedding if embedding >= 0 and not opens_itself else start)
        end = max(last.end(), min(order.replay_at(last.end() - 1).stop, stretch.stop))
        is_followed = bool(re.compile(b"[^gaLFOMAD]*[SB]").match(marks, end))
        is_scoped = any(letter in text for letter in b"LF")
        is_told = b"a" in text and (embedding >= 0 or len(replay) > 1)
        return Call(
            range(start, end), annotation, is_main, bool(annotation or is_main or is_scoped or is_followed or is_told)
        )

    def _depth(self, span: range) -> int:
        """How often a layer's kernels recur. This only weighs calls against each other, and numbers no layer."""
        counts = Counter(map(attrgetter("name"), self.order.events[span.start : span.stop]))
        mixers = [count for name, count in counts.items() if hint_of(name) == "a"]
        return max(mixers, default=0) or median_high([n for name, n in counts.items() if hint_of(name) in "gx"] or [0])

    def _time_ns(self, span: range) -> int:
        events = self.order.events[span.start : span.stop]
        return sum(event.end_ns - event.start_ns for event in events if not names.is_communication(event.name))

    def _lesser(self, calls: list[Call]) -> set[Call]:
        """The whole calls of a smaller model, with an embedding and a sampler of its own, between the target's."""
        marks, hints = self.marks, self.order.hints
        accepted = {call for call in calls if re.compile(b"[^ga]*v").match(hints, call.positions.stop)}
        longest = {call.annotation: call for call in sorted(calls, key=lambda call: len(call.positions))}
        annotated = {call for annotation, call in longest.items() if annotation}
        labelled = {call for call in calls if call.is_main and self.main_passes}
        sure = accepted | annotated | labelled
        rest = [call for call in calls if call not in sure and self._is_whole(call)]
        if not rest or b"B" in marks:
            return set()
        targets = accepted or sure or {max(calls, key=lambda call: len(call.positions))}
        some = sorted(targets, key=lambda call: call.positions.start)[:: max(len(targets) // 8, 1)]
        depth = max(self._depth(call.positions) for call in some)
        if not self.speculates:
            sampled = [call for call in rest if re.compile(b"[^ga]*s").match(hints, self._last_work(call))]
            return {call for call in sampled if self._depth(call.positions) <= _SMALL_MODEL_DEPTH * depth}
        time_ns = median(self._time_ns(call.positions) for call in some)
        return {
            call
            for call in rest
            if re.compile(b"[^gav]*t").match(hints, call.positions.stop)
            or (annotated and b"d" in hints)  # vLLM annotates each of the target's passes
            or self._depth(call.positions) < _DRAFT_DEPTH * depth
            or self._time_ns(call.positions) < _DRAFT_TIME * time_ns
        }

    def _last_work(self, call: Call) -> int:
        return self.order.hints.rfind(b"g", call.positions.start, call.positions.stop) + 1

    def _is_whole(self, call: Call) -> bool:
        """Neither a head nor a tower, nor a pass that the capture cuts."""
        span, hints, order = call.positions, self.order.hints, self.order
        opens = re.compile(b"[^a]*e").match(hints, span.start, span.stop) or len(order.replay_at(span.start)) > 1
        samples = self.marks[span.stop : span.stop + 1] in (b"S", b"A", b"D") or (
            self.speculates
            and span.stop < len(order)
            and re.compile(b"(?s).*[gaLF]").match(self.marks, span.stop, span.stop + 64)
        )
        return bool(
            opens and samples and span.start >= order.first_launched and hints.count(b"g", span.start, span.stop) > 1
        )

    def _close_gaps(self) -> None:
        """A draft's samplers are its own, and light work inside a stage is that stage's."""
        marks = self.marks
        for run in list(re.finditer(rb"(?<=[MAD])[^gaLFBOMAD]*S", marks)):
            if b"v" not in self.order.hints[run.start() : run.end()]:
                paint(marks, range(*run.span()), chr(marks[run.start() - 1]))
        for run in list(_WITHIN_ONE_STAGE.finditer(marks)):
            paint(marks, range(*run.span()), run[1].decode())
        for run in list(re.finditer(rb"(?<=[FL])[.]+(?=S)", marks)):
            paint(marks, range(*run.span()), "S")


def _shows_speculation(order: LaunchOrder, host: HostSigns, marks: bytearray) -> bool:
    return (
        any(letter in marks for letter in b"MAD")
        or any(letter in order.hints for letter in b"vtd")
        or any("verify" in step.name.phase for step in host.engine_steps)
        or any(map(OF_A_DRAFT.search, set(map(attrgetter("name"), order.events))))
    )
