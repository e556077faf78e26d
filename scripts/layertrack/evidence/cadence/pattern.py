"""Stacks whose layers have no kernel in common but the norm, found through the layer kinds that a config states.

In Nemotron-H a layer is Mamba, attention or an MLP alone; in Jamba neighbours may differ in both halves. The gaps
between norms are then blocks, and a pass is where their kinds spell out the config's pattern.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from layertrack.evidence.cadence.boundaries import outer_part
from layertrack.evidence.cadence.likeness import Text
from layertrack.evidence.cadence.reading import Reading
from layertrack.evidence.cadence.runs import marks_in
from layertrack.evidence.depth import Depth

_MOST_LACKING = 2  # kernels of the first or last layer, whose norm is often another


def readings_by_pattern(text: Text, depth: Depth) -> list[Reading]:
    families = [kind.family for kind in depth.kinds]
    blocks = 1 if depth.one_block_a_layer else 2
    if len(inner := set(families[1:-1])) < 2 or not inner.issuperset(families):
        return []
    for mark in sorted(marks_in(text), key=lambda mark: mark not in text.alphabet.norms):
        if text.codes.count(mark) > blocks * (len(families) - 2) and (
            found := list(_matches(text, mark, families, blocks))
        ):
            return found
    return []


def _matches(text: Text, mark: str, families: list[str], blocks: int) -> Iterator[Reading]:
    """The outer layers may lack the mark, so the inner ones are matched, and the outer ones then looked for."""
    codes, work = text.codes, text.alphabet.work
    positions = [found.start() for found in re.finditer(re.escape(mark), codes)]
    letters: dict[frozenset[str], str] = {}
    spelled = "".join(
        letters.setdefault(work.intersection(codes[a:b]), chr(len(letters))) for a, b in pairwise(positions)
    )
    for found in re.finditer(f"(?=({_spelling(families[1:-1], blocks)}))", spelled, re.DOTALL):
        inner = positions[found.start() : found.end(1) + 1 : blocks]
        example = {family: codes[a:b] for family, (a, b) in zip(families[1:-1], pairwise(inner), strict=True)}
        first, last = example[families[0]], example[families[-1]]
        opening, lacks = outer_part(codes[max(inner[0] - 2 * len(first), 0) : inner[0]][::-1], [first[::-1]])
        closing, also_lacks = outer_part(codes[inner[-1] : inner[-1] + 2 * len(last)], [last])
        if max(lacks, also_lacks) <= _MOST_LACKING and _are_those_kinds(text, example):
            start = inner[0] - opening
            start -= bool(start and codes[start - 1] in text.alphabet.norms and codes[start] != first[0])
            light = (next(at for at, code in enumerate(side) if code in work) for side in (first, first[::-1]))
            yield Reading(text, (start, *inner), (start, *inner, inner[-1] + closing), max(*light, lacks, also_lacks))


def _are_those_kinds(text: Text, example: dict[str, str]) -> bool:
    """Each kind does work, and a kernel that is named as attention runs in no other kind."""
    alphabet = text.alphabet
    return all(
        alphabet.work.intersection(layer) and ("attention" in family or alphabet.attention.isdisjoint(layer))
        for family, layer in example.items()
    )


def _spelling(families: list[str], blocks: int) -> str:
    """A regex in which layers of one family are equal, and layers of two are not."""
    groups: dict[str, str] = {}
    parts = []
    for family in families:
        if family in groups:
            parts.append(f"(?P={groups[family]})")
        else:
            parts += [*(f"(?!(?P={other}))" for other in groups.values()), f"(?P<f{len(groups)}>.{{{blocks}}})"]
            groups[family] = f"f{len(groups)}"
    return "".join(parts)
