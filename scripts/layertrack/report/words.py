"""Numbers and lists, as people read them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

NO_BREAK = "\N{NO-BREAK SPACE}"


def lasting(time_ns: float) -> str:
    for unit, size_ns in (("s", 10**9), ("ms", 10**6)):
        if abs(time_ns) >= 0.99995 * size_ns:
            return f"{time_ns / size_ns:,.2f} {unit}"
    return f"{round(time_ns / 1000, 1) + 0:.1f} us"


def us(time_ns: float) -> float:
    return round(time_ns / 1000, 3)


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    return "over 99%" if 0.995 <= share < 1 else "under 1%" if 0 < share <= 0.005 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listed(names: Sequence[str], most: int = 6) -> str:
    """a, b and c; or, beyond `most`: a, b and 7 more"""
    *first, last = [*names[: most - 1], f"{len(names) - most + 1:,} more"] if len(names) > most else names
    return f"{', '.join(first)} and {last}" if first else last


def a_or_an(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeiou' else 'a'} {noun}"


def ranges(layer_ids: Sequence[int]) -> str:
    starts = [0, *(at + 1 for at, (a, b) in enumerate(pairwise(layer_ids)) if b != a + 1), len(layer_ids)]
    parts = [f"L{layer_ids[a]}" + (f"-L{layer_ids[b - 1]}" if b - a > 1 else "") for a, b in pairwise(starts)]
    return ", ".join(parts if len(parts) <= 5 else [*parts[:3], "...", parts[-1]])


def phase_name(phase: str) -> str:
    return phase[:40].replace("_", " ")


def more(count: int, what: str) -> list[str]:
    return [f"({count:,} more {what} in the report.)"] if count > 0 else []


def tail(path: str, most: int) -> str:
    """The end of a frame or a module's path is what tells. Whole folders go first."""
    if len(path) <= most:
        return path
    kept = path[3 - most :]
    return f"...{kept[max(kept.find('/'), 0) :]}"


def varied(sorts: Sequence[object], most: int) -> list[int]:
    """Which to tell of: the first of each sort, then the rest, so that many of one sort do not crowd out another."""
    return list(dict.fromkeys([*map(sorts.index, sorts), *range(len(sorts))]))[:most]


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    return "".join(character if character.isprintable() or character == NO_BREAK else " " for character in text)


def typeset(text: str) -> str:
    """With the signs that a terminal may lack, and each unit kept beside its number."""
    text = re.sub(r"(?<=\d) us\b| us$", " µs", text).replace(" -> ", " → ")
    return re.sub(r"(?<=\d) (?=[µm]?s\b)", NO_BREAK, text)
