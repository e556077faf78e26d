"""The `reference` method: align a scoped capture or eager run to each replay."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from layertrack.errors import Refusal
from layertrack.evidence.align import align
from layertrack.evidence.chain import STEP, Chain, Outline
from layertrack.evidence.host import Host
from layertrack.evidence.model import Pass
from layertrack.evidence.scopes.run import ScopedRun
from layertrack.trace.index import Launch

_MOST_TEMPLATES = 12
_MOST_EDITS = 1200
_DIFFERENT_SHARE = 0.3  # of a layer's kernels
_ABSENT = "\U0010ffff"


@dataclass(frozen=True)
class Template:
    """The kernel names of each layer of one scoped pass, in launch order."""

    stack: str
    layers: tuple[tuple[str, ...], ...]
    recorded_first_layer: int | None
    source: str
    launches: tuple[Launch, ...] = field(compare=False)  # one for each name

    def size(self) -> int:
        return sum(map(len, self.layers))


@dataclass
class Fit:
    edges: list[int]  # each layer's first position in the window, then the end
    different: int
    pairs: list[tuple[int, int]]  # positions in the template and in the window


def templates_of(runs: list[ScopedRun], reference: Host) -> list[Template]:
    source = reference.index.path.name
    whole = [run for run in runs if not run.fault]
    templates = []
    for run in whole:
        layers = tuple(
            tuple(name for call in calls for name in _kernel_names(call)) for calls in run.launches_by_block()
        )
        if all(layers):
            launches = tuple(call for calls in run.launches_by_block() for call in calls for _ in _kernel_names(call))
            templates.append(Template(run.stack, layers, run.recorded_first_layer, source, launches))
    if not templates:
        lack = "its launches name no kernels" if whole else "it has no whole pass with layer scopes"
        raise Refusal(
            f"{source} cannot serve as a reference: {lack}. Use an eager run of the same model captured with "
            "with_stack=True, or (on ROCm) the graph's capture."
        )
    return list(dict.fromkeys(templates))


def _kernel_names(call: Launch) -> list[str]:
    ran = [event.name for event in call.work if event.category == "kernel"]
    return ran or ([call.kernel] if call.kernel else [])


def reference_passes(chain: Chain, outlines: list[Outline], templates: list[Template]) -> list[Pass]:
    coded = {
        template: ["".join(chain.alphabet.codes.get(name, _ABSENT) for name in layer) for layer in template.layers]
        for template in templates
    }
    # A capture of many batch sizes holds many templates; those with the fewest foreign kernels go first.
    templates = sorted(templates, key=lambda template: "".join(coded[template]).count(_ABSENT) / template.size())
    fits: dict[tuple[Template, str], Fit | None] = {}
    covered = bytearray(len(chain.text))
    passes = []
    for start, end, shown_by in _windows(chain, outlines, {len(template.layers) for template in templates}):
        window = chain.text[start:end]
        for template in templates[:_MOST_TEMPLATES]:
            if (template, window) not in fits:
                fits[template, window] = _fit(coded[template], window)
            if not (fit := fits[template, window]):
                continue
            edges = [start + edge for edge in fit.edges]
            if covered.find(1, edges[0], edges[-1]) < 0:
                covered[edges[0] : edges[-1]] = b"\1" * (edges[-1] - edges[0])
                evidence = (
                    f"the {len(template.layers)} {template.stack} layers of {template.source} match {shown_by}; "
                    f"{fit.different} of their {template.size()} kernels differ"
                )
                layers = chain.layers_between(edges)
                launches = {chain.kernels[start + at]: template.launches[own] for own, at in fit.pairs}
                for layer in layers:
                    layer.reference_launches = launches
                passes.append(
                    Pass(
                        chain.gpu.pid,
                        template.stack,
                        "reference",
                        layers,
                        len(template.layers),
                        evidence,
                        chain.host.phase_of(chain.kernels[edges[0]].launch),
                        recorded_first_layer=template.recorded_first_layer,
                    )
                )
            break
    return passes


def _windows(chain: Chain, outlines: list[Outline], depths: set[int]) -> Iterator[tuple[int, int, str]]:
    """Spans that each hold at most one pass, from its start."""
    for start, end in chain.replays(0, len(chain.text)):
        if start or chain.kernels[start].launch:
            yield start, end, "a whole graph replay"
    for outline in outlines:
        if outline.is_whole and not outline.is_backward and outline.depth in depths:
            margin, frame = max(2, outline.uncertain_kernels), chain.frame_at(outline.edges[0])
            yield (
                max(outline.edges[0] - margin, frame.start),
                min(outline.edges[-1] + margin, frame.end),
                "a whole pass",
            )
    yield from (
        (frame.start, frame.end, STEP) for frame in chain.host_frames if frame.opened_by and not frame.is_backward
    )


def _fit(layers: list[str], window: str) -> Fit | None:
    expected = "".join(layers)
    if not (1 - _DIFFERENT_SHARE) * len(expected) <= len(window) <= 2 * len(expected) + 300:
        return None
    # Kernels that only one side has can never match, and would only slow the search.
    common = set(expected) & set(window)
    own = [at for at, code in enumerate(expected) if code in common]
    theirs = [at for at, code in enumerate(window) if code in common]
    if len(own) < (1 - _DIFFERENT_SHARE) * len(expected):
        return None
    most_edits = min(int(_DIFFERENT_SHARE * len(expected)) + 20, _MOST_EDITS)
    aligned = align("".join(expected[at] for at in own), "".join(window[at] for at in theirs), most_edits)
    if not aligned:
        return None
    pairs = _ends_drawn_in([(own[left], theirs[right]) for left, right in aligned], window)
    starts = [0]
    for layer in layers:
        starts.append(starts[-1] + len(layer))
    firsts = [bisect_left(pairs, (start, 0)) for start in starts]
    matched = [end - first for first, end in pairwise(firsts)]
    if any(count < max((1 - _DIFFERENT_SHARE) * len(layer), 1) for count, layer in zip(matched, layers, strict=True)):
        return None
    edges = []
    for start, first in zip(starts[:-1], firsts, strict=False):
        # Where a layer's first kernels differ, as many of the window's stand in for them.
        floor = pairs[first - 1][1] + 1 if first else 0
        edges.append(max(pairs[first][1] - (pairs[first][0] - start), floor))
    edges.append(min(pairs[-1][1] + len(expected) - pairs[-1][0], len(window)))
    for (start, end), count, layer in zip(pairwise(edges), matched, layers, strict=True):
        if end - start - count > max(_DIFFERENT_SHARE * len(layer), 2):
            return None
    used = {position for _, position in pairs}
    spare = Counter(code for at, code in enumerate(window) if at not in used)
    if any(len(spare & Counter(layer)) >= 0.8 * len(set(layer)) for layer in set(layers)):
        return None  # the window holds more layers than the reference
    return Fit(edges, max(len(expected), edges[-1] - edges[0]) - len(pairs), pairs)


def _ends_drawn_in(pairs: list[tuple[int, int]], window: str) -> list[tuple[int, int]]:
    """The search matches early, so the first layer's opening may have landed on input preparation."""
    for at in range(len(pairs) // 2, -1, -1):
        if at + 1 < len(pairs):
            own, position = pairs[at]
            pairs[at] = own, window.rindex(window[position], position, pairs[at + 1][1])
    return pairs
