"""A reading at its place in the trace, with what shows its two ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.chain import CALL, FEWEST_REPEATS, Chain, Frame
from layertrack.trace.index import GpuEvent, summed_ns

_LONGEST_LEAD = 100  # kernels between an embedding and the first layer: masks, positions, rotary tables
_SAME_MODEL_SHARE = 0.6  # of a reading's work names; a change of batch size renames a GEMM or two


@dataclass(frozen=True, eq=False)
class Sighting:
    chain: Chain
    frame: Frame
    reading: Reading

    @cached_property
    def edges(self) -> list[int]:
        return [self.frame.start + edge for edge in self.reading.edges]

    @property
    def first_mark(self) -> GpuEvent:
        return self.chain.kernels[self.frame.start + self.reading.marks[0]]

    def has_a_mark_in(self, work: Collection[GpuEvent]) -> bool:
        return any(self.chain.kernels[self.frame.start + mark] in work for mark in self.reading.marks)

    @property
    def span_ns(self) -> tuple[int, int]:
        return self.chain.kernels[self.edges[0]].start_ns, self.chain.kernels[self.edges[-1] - 1].end_ns

    @property
    def wall_ns(self) -> int:
        return self.span_ns[1] - self.span_ns[0]

    @cached_property
    def kernel_ns(self) -> int:
        return summed_ns(self.chain.kernels[self.edges[0] : self.edges[-1]])

    @cached_property
    def start_shown_by(self) -> str | None:
        reading = self.reading
        before = reading.text.codes[max(reading.edges[0] - _LONGEST_LEAD, 0) : reading.edges[0]]
        roles = before.translate(self.chain.alphabet.roles).rpartition("a")[2]
        if reading.depth < FEWEST_REPEATS:
            # So few layers do not tell other work from the end of a layer of another kind.
            has_other_work = not {*"ecx"}.isdisjoint(roles)
        else:
            has_other_work = not reading.vocabulary.issuperset(reading.beside[0])
        if has_other_work:
            return "the embedding" if "e" in roles else "the work that opens the pass"
        edge = self.frame.opened_by or self._model_call(self.edges[0] - 1)
        return edge and f"the start of {edge}"

    @cached_property
    def end_shown_by(self) -> str | None:
        reading, roles = self.reading, self.chain.alphabet.roles
        if not reading.vocabulary.issuperset(reading.beside[1]):
            after = takewhile(lambda code: roles[ord(code)] not in "ae", reading.text.codes[reading.edges[-1] :])
            has_a_head = any(roles[ord(code)] in "gx" for code in set(after) - reading.vocabulary)
            return "the head" if has_a_head and not self.frame.is_backward else "the work that closes the pass"
        edge = self.frame.closed_by or self._model_call(self.edges[-1] + len(self.reading.usual) // 2)
        return edge and f"the end of {edge}"

    @cached_property
    def spans_calls(self) -> bool:
        """Whether it runs on from one call of a model into another call of the same model."""
        marks = self.reading.marks
        calls = {self.chain.call_at(self.frame.start + mark) for mark in (marks[0], marks[len(marks) // 2], marks[-1])}
        return len(calls) > 1 and len({call and call.name for call in calls}) == 1

    def _model_call(self, outside: int) -> str | None:
        first, last, other = map(self.chain.call_at, (self.edges[0], self.edges[-1] - 1, outside))
        return CALL if first and first is last and first is not other else None


def by_model(sightings: Iterable[Sighting]) -> list[list[Sighting]]:
    """Grouped by their layers' kernels. A pass that was cut short joins the longer ones that have its kernels."""
    models: list[list[Sighting]] = []
    model_of_name: dict[str, int] = {}
    model_of: dict[frozenset[str], int] = {}
    for own in sorted(sightings, key=lambda own: -own.reading.depth):
        if (vocabulary := own.reading.vocabulary) not in model_of:
            work = vocabulary & own.chain.alphabet.work
            votes = Counter(model_of_name[name] for name in work if name in model_of_name)
            model, shared = max(votes.items(), key=lambda vote: vote[1], default=(0, 0))
            model_of[vocabulary] = model if shared >= _SAME_MODEL_SHARE * len(work) > 0 else len(models)
            models += [[]] * (model_of[vocabulary] == len(models))
            for name in work:
                model_of_name.setdefault(name, model_of[vocabulary])
        models[model_of[vocabulary]].append(own)
    return models
