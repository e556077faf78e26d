"""In which gaps of a mark does one pass end and another begin?

A layer of another kind replaces some kernels of an ordinary gap. A seam only adds: the head, the sampler, the
embedding. An unusual layer adds too, an indexer say, but what it adds does not also close and open the run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from layertrack.evidence.chain import Alphabet

Names = frozenset[str]
_ORDINARY_SHARE = 0.7  # a name in so many of the gaps is the layers' own; a draft model's head is in fewer
_ADDED_FOR_EACH_REPLACED = 2  # a seam also replaces a little: the first layer's norm, a compiler's last kernels
_NEAREST_NAMES = 6  # of the work beside a run: the embedding on one side, the head and sampler on the other
_AS_FOREIGN = 0.8  # as the run's own ends, which are then no better than this gap
_TELLING_NAME = 8  # a sampler or a hand-over between stages weighs as much as so many other names


class Seams:
    def __init__(self, alphabet: Alphabet, *, has_hard_ends: bool) -> None:
        """With `has_hard_ends`, a step or a replay bounds the frame, however little opens and closes it."""
        self._alphabet, self._has_hard_ends = alphabet, has_hard_ends
        self._known: dict[tuple[object, ...], list[int]] = {}

    def passes_in(self, gaps: list[str], before: str, after: str) -> list[tuple[int, int]]:
        """The first and last mark of each part. Each part is looked at again, between its own ends."""
        parts, waiting = [], [(0, len(gaps))]
        while waiting:
            first, end = waiting.pop()
            lead, tail = gaps[first - 1] if first else before, gaps[end] if end < len(gaps) else after
            key = (tuple(gaps[first:end]), lead, tail)
            if key not in self._known:
                self._known[key] = self._among(*key)
            if seams := self._known[key]:
                waiting += [(first + a + 1, first + b) for a, b in pairwise([-1, *seams, end - first])]
            else:
                parts.append((first, end))
        return parts

    def _among(self, gaps: tuple[str, ...], lead: str, tail: str) -> list[int]:
        names = {gap: frozenset(gap) for gap in set(gaps)}
        sampling = {gap for gap in names if not self._alphabet.samplers.isdisjoint(names[gap])}
        if 0 < len(sampling) < len(names):
            return [at for at, gap in enumerate(gaps) if gap in sampling]
        ordinary, additions = self._additions(Counter(map(names.__getitem__, gaps)))
        if not additions:
            return []
        opening, closing = _foreign(reversed(lead), ordinary), _foreign(tail, ordinary)
        seams = {kind for kind, added in additions.items() if self._closes_and_opens(added, closing, opening)}
        most = max(additions.values(), key=self._weight)
        has_weak_ends = self._weight(most) >= _AS_FOREIGN * self._weight({*opening, *closing})
        if not seams and has_weak_ends and not self._has_hard_ends:
            enough = _AS_FOREIGN * self._weight(most)
            seams = {kind for kind, added in additions.items() if self._weight(added & most) >= enough}
        return [at for at, gap in enumerate(gaps) if names[gap] in seams]

    def _additions(self, kinds: Counter[Names]) -> tuple[set[str], dict[Names, Names]]:
        """The layers' own names, and what each other kind of gap adds to them."""
        gaps_with: Counter[str] = Counter()
        for kind, count in kinds.items():
            gaps_with.update(dict.fromkeys(kind, count))
        enough = _ORDINARY_SHARE * kinds.total()
        ordinary = {name for name, count in gaps_with.items() if count >= enough}
        layer_kinds: list[Names] = []
        additions = {}
        # A gap that comes once may have lost kernels, so it is a poor yardstick.
        for kind in sorted(kinds, key=lambda kind: (kinds[kind] == 1, len(kind))):
            added = kind - ordinary
            replaced = min((len(other - kind) for other in layer_kinds[:_NEAREST_NAMES]), default=len(kind))
            if self._weight(added) >= max(2, _ADDED_FOR_EACH_REPLACED * replaced + 1):
                additions[kind] = added
            else:
                layer_kinds.append(kind)
                ordinary |= kind if replaced or len(layer_kinds) == 1 else set()
        return ordinary, {kind: rest for kind, added in additions.items() if (rest := added - ordinary)}

    def _closes_and_opens(self, added: Names, closing: list[str], opening: list[str]) -> bool:
        """Where an end is itself a seam, only its nearer half is this run's."""
        closes, opens = (
            added.intersection(side[: min(-(-len(side) // 2), _NEAREST_NAMES)]) for side in (closing, opening)
        )
        is_mostly_there = 2 * len(added.intersection(closing + opening)) >= len(added)
        return bool(closes and opens) and is_mostly_there and self._weight(closes | opens) > 1

    def _weight(self, names: Names | set[str]) -> int:
        is_telling = not (self._alphabet.samplers.isdisjoint(names) and self._alphabet.hand_overs.isdisjoint(names))
        return len(names) + _TELLING_NAME * is_telling


def _foreign(outward: Iterable[str], ordinary: set[str]) -> list[str]:
    return [code for code in dict.fromkeys(outward) if code not in ordinary]
