"""Cut the work that has no stage yet into calls of a model."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from layertrack.evidence.chain import EAGER_ATTENTION_REACH
from layertrack.evidence.steps.order import LaunchOrder
from layertrack.evidence.steps.scopes import Annotated, HostSigns, annotation_at

_UNSETTLED = re.compile(rb"[^SBOAD]+")
_MODEL_WORK = re.compile(rb"[gaLF]")
_UP_TO_LAST_WORK = re.compile(rb"(?s).*[gaLFl]c*")
_OPENS_WITH_EMBEDDING = re.compile(rb"[^ga]*e")
_EMBEDS_BEFORE_LAYERS = re.compile(rb"[^aLF]*?e")
_LAYERS_OR_A_STAGE = re.compile(rb"[aLFSBOAD]")
_A_DRAFTS_HEAD = re.compile(rb"(?<=[AD])[^gaeLF]*[gF]{1,3}[^gaLF]*")
_MORE_LAYERS = re.compile(rb"[^aLF]*(?:[LF]|a[^aLF]*[aLF])")
_SAMPLER_OR_BACKWARD_NEXT = re.compile(rb"[^gaLFOAD]*[SB]")
_FEWEST_LAYERS = 3  # of a replay that is taken for a whole pass with no other sign
_MOST_IN_A_HEAD = 16  # kernels, with those of the next step's preparation where no name tells them apart
_start_of = attrgetter("start")


@dataclass(eq=False)
class Call:
    """One call of a model, or a part of one, such as a tower or a head."""

    positions: range
    annotation: Annotated | None
    is_main: bool  # it runs the model that takes most of the time
    is_labelled: bool  # it holds one of that model's labelled passes
    is_draft: bool  # a draft's module or guides say so
    is_shown: bool  # as a forward pass


class Cutter:
    def __init__(self, order: LaunchOrder, host: HostSigns, marks: bytearray) -> None:
        self._order, self._host, self._marks = order, host, marks

    def calls(self, passes: Sequence[range], drafts: Sequence[range]) -> Iterator[Call]:
        """`passes` are the main stack's, and `drafts` are known to be a draft's. Both are in order."""
        mains, passes = self._main_calls(passes)
        for start, end in pairwise(self._cuts(sorted([*mains, *drafts], key=_start_of))):
            annotation = annotation_at(self._host.engine_steps, start)
            for found in _UNSETTLED.finditer(self._marks, start, end):
                stretch = range(*found.span())
                positions, is_shown = self._trimmed(stretch)
                if positions:
                    is_main, is_labelled, is_draft = (bool(_held(own, stretch)) for own in (mains, passes, drafts))
                    is_draft = is_draft or bool(_A_DRAFTS_HEAD.fullmatch(self._marks, stretch.start, stretch.stop))
                    is_shown = is_shown or is_main or bool(annotation)
                    yield Call(positions, annotation, is_main, is_labelled, is_draft, is_shown)

    def _main_calls(self, passes: Sequence[range]) -> tuple[list[range], Sequence[range]]:
        """A tower may have guides where the main model has none. The tower's passes are then set aside."""
        order, by_name = self._order, defaultdict(list)
        for span, name in self._host.models:
            if self._marks[span.start] in b"FL" and (_held(passes, span) or order.repeats(span) > 1):
                by_name[name].append(span)
        replays = [span for span in order.replays if self._is_whole_replay(span)]
        labelled_lengths = {len(span) for span in replays if _held(passes, span) == 1}
        unlabelled = [own for own in (*by_name.values(), replays) if own and not any(_held(passes, s) for s in own)]
        if unlabelled:
            longest = max(unlabelled, key=self._time_ns)
            if not passes or self._time_ns(longest) > 2 * self._time_ns(passes):
                return longest, ()
        # The calls around the passes, and those like them whose passes have no guides
        around = [own for own in by_name.values() if any(_held(passes, span) for span in own)]
        around.append([span for span in replays if len(span) in labelled_lengths])
        spans = sorted((span for own in around for span in own if _held(passes, span) < 2), key=_start_of)
        merged: list[range] = []
        for span in sorted([*spans, *passes], key=lambda span: (span.start, -span.stop)):
            if not merged or span.start >= merged[-1].stop:
                merged.append(span)
        return merged, passes

    def _time_ns(self, spans: Sequence[range]) -> int:
        return sum(map(self._order.time_ns, spans))

    def _is_whole_replay(self, span: range) -> bool:
        """A piece of a pass has eager attention beside it."""
        order, reach = self._order, EAGER_ATTENTION_REACH
        if len(span) < _FEWEST_LAYERS or self._marks[span.start] in b"BOSAD":
            return False
        if self._marks[span.start] == ord("L") == self._marks[span.start - 1]:
            return False
        beside = [*range(max(span.start - reach, 0), span.start), *range(span.stop, min(span.stop + reach, len(order)))]
        if any(order.hints[at] == ord("a") and len(order.replay_at(at)) == 1 for at in beside):
            return False
        return order.repeats(span) >= _FEWEST_LAYERS

    def _cuts(self, openings: list[range]) -> list[int]:
        order, marks = self._order, self._marks
        cuts = {0, order.first_launched, len(order)}
        cuts.update(step.positions.start for step in self._host.profiler_steps)
        cuts.update(edge for step in self._host.engine_steps for edge in (step.positions.start, step.positions.stop))
        cuts.update(
            s.start
            for s in order.replays
            if _OPENS_WITH_EMBEDDING.match(order.hints, s.start, s.stop) and marks[s.start] != ord("L")
        )
        for earlier, span in pairwise([range(0), *openings]):
            embedding = marks.rfind(b"e", earlier.stop, span.start)
            has_its_own = _OPENS_WITH_EMBEDDING.match(order.hints, span.start, span.stop)
            is_its = embedding >= 0 and not has_its_own and not _LAYERS_OR_A_STAGE.search(marks, embedding, span.start)
            stage = max(marks.rfind(letter, earlier.stop, span.start) for letter in b"SBO")
            # What lies between another stage and the layers, such as a patch embedding, is their model's.
            if is_its or stage < 0 or _MORE_LAYERS.match(marks, stage, span.start):
                cuts.add(embedding if is_its else span.start)
        # A head has a few matrix products. More than that, after a known model's end, is another model's work.
        edges = sorted(cuts)
        for span in openings:
            end = order.replay_at(span.stop - 1).stop
            rest = _UNSETTLED.match(marks, end, edges[min(bisect_left(edges, end), len(edges) - 1)])
            if rest and sum(map(rest[0].count, b"gaF")) > _MOST_IN_A_HEAD:
                cuts.add(end)
        return sorted(cuts)

    def _trimmed(self, stretch: range) -> tuple[range, bool]:
        """From the embedding to the head or loss, and whether anything shows that this is a forward pass."""
        order, marks = self._order, self._marks
        first = _MODEL_WORK.search(marks, stretch.start, stretch.stop)
        last = _UP_TO_LAST_WORK.match(marks, stretch.start, stretch.stop)
        if not first or not last:
            return range(0), False
        start, text = first.start(), bytes(marks[first.start() : last.end()])
        embedding = marks.rfind(b"e", stretch.start, start)
        follows_training = stretch.start and marks[stretch.start - 1] in b"BO"
        if embedding < 0 and follows_training and (late := _EMBEDS_BEFORE_LAYERS.match(text)):
            embedding = start = start + late.end() - 1  # an optimiser with no annotation has matrix products too
        replay = order.replay_at(start)
        has_its_own = marks[start] == ord("F") and _OPENS_WITH_EMBEDDING.match(order.hints, start, stretch.stop)
        start = min(max(replay.start, stretch.start), start if embedding < 0 or has_its_own else embedding)
        end = max(last.end(), min(order.replay_at(last.end() - 1).stop, stretch.stop))
        is_told = b"a" in text and (embedding >= 0 or len(replay) > 1)
        is_shown = is_told or b"L" in text or b"F" in text or _SAMPLER_OR_BACKWARD_NEXT.match(marks, end)
        return range(start, end), bool(is_shown)


def _held(spans: Sequence[range], outer: range) -> int:
    """How many of the spans, which are in order, start in the outer one."""
    return bisect_left(spans, outer.stop, key=_start_of) - bisect_left(spans, outer.start, key=_start_of)
