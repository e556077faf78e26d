"""All that the order of one GPU's kernels shows, before any depth is held against it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

from layertrack.evidence.advice import Remedy
from layertrack.evidence.cadence.checks import Peers, first_fault
from layertrack.evidence.cadence.direction import Direction, directions
from layertrack.evidence.cadence.disorder import in_order
from layertrack.evidence.cadence.likeness import Text
from layertrack.evidence.cadence.other_repeats import stacks_among
from layertrack.evidence.cadence.pattern import readings_by_pattern
from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.cadence.shallow import shallow_readings
from layertrack.evidence.cadence.sighting import Sighting, by_model
from layertrack.evidence.cadence.weighing import readings_in
from layertrack.evidence.chain import FEWEST_REPEATS, REPLAY, Chain, Frame, Outline
from layertrack.evidence.depth import Depth
from layertrack.evidence.host import Spans
from layertrack.evidence.judge import Fault
from layertrack.evidence.model import Pass
from layertrack.kernel_names import short_name

_MAIN_STACKS = 4  # the heaviest, which a draft model may imitate
_MAY_BE_BACKWARD = Fault("it may be a backward pass, and nothing shows which way it runs", Remedy.CPU_ACTIVITY)
_OUT_OF_ORDER = "its kernels' names are recorded out of order, so some are another layer's"
_MOST_LANDMARKS = 6
_HALVES_OF_TWO_LAYERS = 4


class Survey:
    def __init__(self, chain: Chain, depths: Collection[Depth] = (), labelled: Collection[Pass] = ()) -> None:
        """`depths` only add a pattern of kinds, or very few layers, to look for. The chain lacks `labelled` passes."""
        self.chain = chain
        self.sightings = stacks_among(list(_sightings(chain, depths)))
        whole = [own for own in self.sightings if own.start_shown_by and own.end_shown_by and own.reading.signs]
        known = [depth.layers for depth in depths] + [found.depth for found in labelled]
        if min(known, default=FEWEST_REPEATS) < FEWEST_REPEATS or chain.alphabet.is_a_drafts or not (whole or labelled):
            self.sightings = _with_shallow_passes(chain, self.sightings, whole)
        self.models = by_model(self.sightings)
        self.directions = directions(self.models)
        other_layers = self._layers_of_main_stacks(labelled)
        self.faults: dict[Sighting, Fault | None] = {}
        for model in self.models:
            peers = Peers(model, other_layers)
            for own in model:
                unsure = _MAY_BE_BACKWARD if self.directions[own] is Direction.UNSURE else None
                self.faults[own] = first_fault(own, peers) or unsure

    def _layers_of_main_stacks(self, labelled: Collection[Pass]) -> set[tuple[frozenset[str], frozenset[str]]]:
        alphabet = self.chain.alphabet
        forward = [
            own for own in self.sightings if self.directions[own] is Direction.FORWARD and not own.reading.has_a_rival
        ]
        heaviest = {own.reading.vocabulary: own for own in sorted(forward, key=lambda own: own.wall_ns)[::-1]}
        stacks = [set(map(frozenset, own.reading.layers)) for own in list(heaviest.values())[:_MAIN_STACKS]]
        for found in {(found.stack, found.phase): found for found in labelled}.values():
            names = ([event.name for event in layer.work if event.category == "kernel"] for layer in found.layers)
            stacks.append({frozenset(alphabet.codes.get(name, name) for name in layer) for layer in names})
        return {
            (work, vocabulary)
            for layers, vocabulary in ((layers, frozenset[str]().union(*layers)) for layers in stacks)
            for layer in layers
            if len(work := frozenset(code for code in layer if code in alphabet.work or code not in alphabet.names)) > 1
        }

    def outlines(self) -> list[Outline]:
        return [
            Outline(
                own.edges,
                own.reading.uncertain_kernels,
                not self.faults[own],
                self.directions[own] is Direction.BACKWARD,
            )
            for own in self.sightings
        ]

    def whole(self) -> list[Sighting]:
        return [own for own in self.sightings if not self.faults[own] and self.directions[own] is Direction.FORWARD]

    def pass_of(self, own: Sighting, depth: Depth) -> Pass:
        chain = self.chain
        count, fit = ("one layer", "fits") if depth.layers == 1 else (f"{depth.layers} layers", "fit")
        evidence = f"the {count} from {depth.source} {fit} between {own.start_shown_by} and {own.end_shown_by}"
        layers = chain.layers_between(own.edges)
        for layer, edge, mended in zip(layers, own.edges, own.reading.layers, strict=False):
            if not chain.text.startswith(mended, edge):
                layer.question(_OUT_OF_ORDER)
        return Pass(
            chain.gpu.pid,
            depth.stack,
            "cadence",
            layers,
            depth.layers,
            evidence,
            chain.host.phase_of(own.first_mark.launch),
            landmarks=landmarks(own.reading)[:_MOST_LANDMARKS],
            uncertain_kernels=own.reading.uncertain_kernels,
        )


def landmarks(reading: Reading) -> list[str]:
    """The kernels that come equally often in every inner layer: work first, and those that come once first."""
    alphabet = reading.text.alphabet
    in_step = sorted(reading.in_step, key=lambda code: (code not in alphabet.work, reading.in_step[code]))
    return list(dict.fromkeys(short_name(alphabet.names[code]) for code in in_step))


def _sightings(chain: Chain, depths: Collection[Depth]) -> Iterator[Sighting]:
    known: dict[tuple[str, bool], list[Reading]] = {}
    by_shape: dict[Hashable, list[Reading]] = {}

    def seen_in(frame: Frame) -> list[Sighting]:
        key = codes, has_hard_ends = chain.text[frame.start : frame.end], bool(frame.opened_by and frame.closed_by)
        if key not in known:
            text = Text(codes, chain.kernels[frame.start : frame.end], chain.alphabet, frame.is_backward)
            text = in_order(text) if frame.opened_by == REPLAY else text
            if (shape := (chain.alphabet.shape_of(text.codes), has_hard_ends)) not in by_shape:
                by_shape[shape] = readings_in(text, has_hard_ends=has_hard_ends)
            known[key] = [replace(reading, text=text) for reading in by_shape[shape]]
            for depth in (depth for depth in depths if depth.kinds):
                known[key] = _with_pattern(known[key], text, depth)
        return [Sighting(chain, frame, reading) for reading in known[key]]

    for frame in chain.frames:
        seen = seen_in(frame)
        # With no embedding and no head, only the scope around each call parts one pass from the next.
        if any(own.spans_calls for own in seen):
            seen = [own for part in chain.cut_at_calls(frame) for own in seen_in(part)]
        yield from seen


def _with_pattern(readings: list[Reading], text: Text, depth: Depth) -> list[Reading]:
    """A pattern explains what would otherwise be fewer, longer layers. It never overrules a reading with more."""
    if any(reading.depth >= depth.layers for reading in readings) or not (found := readings_by_pattern(text, depth)):
        return readings
    apart = (r for r in readings if all(r.marks[-1] < own.edges[0] or r.marks[0] >= own.edges[-1] for own in found))
    return sorted([*found, *apart], key=lambda reading: reading.edges[0])


def _with_shallow_passes(chain: Chain, sightings: list[Sighting], whole: list[Sighting]) -> list[Sighting]:
    """A deep pass stands, as some of its layers may mix tokens under a name that does not say so."""
    deep = Spans((own.edges[0], own.edges[-1], own) for own in whole if own.reading.depth > _HALVES_OF_TWO_LAYERS)
    shallow = [own for own in _shallow_sightings(chain) if not deep.at(own.edges[0] + len(own.reading.usual) // 2)]
    covered = Spans((own.edges[0], own.edges[-1], own) for own in shallow)
    others = [own for own in sightings if not covered.at(own.edges[own.reading.depth // 2])]
    return sorted([*shallow, *others], key=lambda own: own.edges[0])


def _shallow_sightings(chain: Chain) -> Iterator[Sighting]:
    known: dict[str, list[Reading]] = {}
    for frame in (part for whole in chain.frames if not whole.is_backward for part in chain.cut_at_calls(whole)):
        if (codes := chain.text[frame.start : frame.end]) not in known:
            text = Text(codes, chain.kernels[frame.start : frame.end], chain.alphabet, is_backward=False)
            known[codes] = list(shallow_readings(text))
        yield from (Sighting(chain, frame, own) for own in known[codes])
