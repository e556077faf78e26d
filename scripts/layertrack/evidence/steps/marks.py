"""Mark the stages that labelled passes and telling kernels show, where no scope has."""

from __future__ import annotations

import re
from collections import Counter
from itertools import compress
from operator import attrgetter

from layertrack.evidence.model import Layer, Pass
from layertrack.evidence.steps.order import LaunchOrder, paint

_GRADIENTS = re.compile(rb"b(?:[^oLFSBO]*b)?")
_NO_GRADIENT = re.compile(rb"[^b]+")
# The first convolution's gradient may come between, under a plain name.
_OPTIMISER = re.compile(rb"(?<=B)((?:[^aeLFBo]*a)?[^aeLFBo]*)(o(?:[^aeLFB]*o)?)")
_SAMPLER = re.compile(rb"[sv](?:[^gaLFSBOAD]*[sv])?")
_EMBEDS_NEXT = re.compile(rb"[^ga]*?(?:e|\Z)")
_INSIDE_A_STAGE = re.compile(rb"([BOSMAD])[^gaLFBOSMAD]+(?=\1)")
_AFTER_A_DRAFT = re.compile(rb"(?<=[MAD])[^gaLFBOMAD]*S")


def positions_of(found: Pass, order: LaunchOrder) -> range:
    first, last = _ends_of(found.layers[0], order), _ends_of(found.layers[-1], order)
    return range(min(first), max(last) + 1) if first and last else range(0)


def _ends_of(layer: Layer, order: LaunchOrder) -> list[int]:
    """Of its main stream's launches. Work beside them may have been launched at any time."""
    kernels = [event for event in layer.work if event.category == "kernel"]
    streams = Counter(map(attrgetter("stream"), kernels))
    main = max(streams, key=streams.__getitem__, default=None)
    launches = {event.correlation for event in kernels if event.stream == main}
    own = [event for event in kernels if event.correlation in launches]
    return [order.position_of(event) for event in own[:1] + own[-1:]]


def mark_training(marks: bytearray, order: LaunchOrder) -> None:
    """Where autograd's operators were not recorded, its thread or the gradients' names show the backward pass."""
    has_operators = any(thread.backward_ops for thread in order.threads)
    if b"b" in marks and not has_operators:
        _mark_autograd_thread(marks, order)
    for run in list(_GRADIENTS.finditer(marks, 0, order.first_launched if has_operators else len(marks))):
        start = run.start()
        # With gradient accumulation, a forward pass and its loss lie between two backward passes.
        forwards = [gap.span() for gap in _NO_GRADIENT.finditer(marks, *run.span()) if re.search(b"a.*l", gap[0])]
        for end, next_start in [*forwards, (run.end(), 0)]:
            last_layer = max(marks.rfind(letter, 0, start) for letter in b"aLBO")
            loss = marks.find(b"l", last_layer + 1, start)
            paint(marks, range(loss + 1 if loss >= 0 else start, end), "B")
            start = next_start
    for run in list(_OPTIMISER.finditer(marks)) if b"B" in marks else ():
        paint(marks, range(*run.span(2)), "O")
        if not has_operators:  # the first layer's last gradients have plain names
            paint(marks, range(run.start(), run.start() + max(map(run[1].rfind, b"ga")) + 1), "B")


def _mark_autograd_thread(marks: bytearray, order: LaunchOrder) -> None:
    rows = [event.launch.thread if event.launch else None for event in order.events]
    hints = {own.row: bytes(compress(order.hints, [row == own.row for row in rows])) for own in order.threads}
    backward = {row for row, own in hints.items() if b"b" in own}
    if any(re.search(b"[ga]", own) for row, own in hints.items() if row not in backward):
        for run in re.finditer(b"\x01+", bytes(map(backward.__contains__, rows))):
            paint(marks, range(*run.span()), "B")


def mark_samplers(marks: bytearray, order: LaunchOrder, *, speculates: bool) -> None:
    """A router's argmax is no sampler: a sampler follows several layers and a head, and an embedding follows it."""
    since = 0
    for run in list(_SAMPLER.finditer(marks)):
        before, since = bytes(marks[since : run.start()]), run.end()
        tail = before[max(map(before.rfind, b"La")) + 1 :]
        goes_round = (speculates or before.count(b"a") > 1) and _EMBEDS_NEXT.match(order.hints, since)
        if b"v" in run[0] or (re.search(b"[gxFS]", tail) and (goes_round or re.search(b"[LFS]", before))):
            # What lies between the head and the sampler shapes the logits: softmax, top-k, penalties.
            paint(marks, range(run.start() - (len(tail) - len(tail.rstrip(b"."))), run.end()), "S")
    marks[:] = marks.replace(b"t", b"A").replace(b"d", b"D")


def close_gaps(marks: bytearray, order: LaunchOrder) -> None:
    """A draft's samplers are its own, and light work inside a stage is that stage's."""
    for run in list(_AFTER_A_DRAFT.finditer(marks)):
        if b"v" not in order.hints[run.start() : run.end()]:
            paint(marks, range(*run.span()), chr(marks[run.start() - 1]))
    for run in list(_INSIDE_A_STAGE.finditer(marks)):
        paint(marks, range(*run.span()), run[1].decode())
