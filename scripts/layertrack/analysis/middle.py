"""The middle of a list that is in order of time taken."""

from __future__ import annotations

from typing import TypeVar

Item = TypeVar("Item")


def median_items(ranked: list[Item]) -> list[Item]:
    """One, or of an even number two."""
    return ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1]


def middle_half(ranked: list[Item]) -> list[Item]:
    trim = (len(ranked) + 1) // 4
    return ranked[trim : len(ranked) - trim]
