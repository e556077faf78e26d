"""Align two kernel sequences that differ in a few places (Myers' shortest edit script)."""

from __future__ import annotations


def align(first: str, second: str, most_edits: int) -> list[tuple[int, int]] | None:
    """The matched pairs of positions, or None if it takes more than `most_edits` insertions and deletions."""
    if abs(len(first) - len(second)) > most_edits:
        return None
    # For each number of edits, how far into `first` each diagonal reaches.
    reaches: list[dict[int, int]] = [{1: 0}]
    for edits in range(most_edits + 1):
        before, reach = reaches[-1], {}
        for diagonal in range(-edits, edits + 1, 2):
            at = _entry(before, diagonal)[1]
            while at < len(first) and 0 <= at - diagonal < len(second) and first[at] == second[at - diagonal]:
                at += 1
            reach[diagonal] = at
            if at >= len(first) and at - diagonal >= len(second):
                return _trace_back([*reaches, reach], diagonal)
        reaches.append(reach)
    return None


def _entry(before: dict[int, int], diagonal: int) -> tuple[int, int]:
    """The diagonal from which one more edit gets farthest along this one, and the position reached."""
    by_insertion, by_deletion = before.get(diagonal + 1, -1), before.get(diagonal - 1, -2) + 1
    return (diagonal + 1, by_insertion) if by_insertion >= by_deletion else (diagonal - 1, by_deletion)


def _trace_back(reaches: list[dict[int, int]], diagonal: int) -> list[tuple[int, int]]:
    pairs = []
    for edits in range(len(reaches) - 1, 0, -1):
        source, start = _entry(reaches[edits - 1], diagonal)
        pairs += [(at, at - diagonal) for at in range(reaches[edits][diagonal] - 1, start - 1, -1)]
        diagonal = source
    return pairs[::-1]
