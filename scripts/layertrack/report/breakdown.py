"""The typical layer as rows of a table, for the terminal and for Markdown."""

from __future__ import annotations

from collections.abc import Iterator

from layertrack.analysis.names import distinct_briefs
from layertrack.analysis.typical import Typical
from layertrack.report.sentences import PART_NAMES, PARTS_SOURCES
from layertrack.report.words import aligned, counted, lasting, percent

METHOD = (
    "Own time charges each instant of the GPU once, to the running kernel that started first; communication on "
    "another stream counts only where nothing else runs. A typical layer is the mean of the middle half by time."
)
HEADINGS = ("#", "part", "role", "own us", "share", "p10-p90", "lane", "kernel", "module")
SIDES = "><<>>>><<"
MOST_ROWS = 48
_EARLY_NS = 200  # less is within the profiler's rounding


def kernel_rows(typical: Typical, most: int = MOST_ROWS) -> list[list[str]]:
    """The longest positions, in their order. Cells are as in HEADINGS, and a remark on the kernel comes last."""
    positions = typical.positions
    shown = sorted(sorted(range(len(positions)), key=lambda at: -positions[at].own_ns)[:most])
    briefs = distinct_briefs(positions[at].name for at in shown)
    return [
        [
            str(at + 1),
            PART_NAMES[position.part],
            position.role,
            f"{position.own_ns / 1000:,.1f}",
            f"{position.own_ns / (typical.wall_ns or 1):.0%}",
            f"{position.own_p10_ns / 1000:,.1f}-{position.own_p90_ns / 1000:,.1f}" if typical.samples > 1 else "",
            str(position.lane),
            briefs[position.name],
            (position.module or "")[-48:],
            _remark(position.early_ns, position.duration_ns - position.early_ns - position.own_ns),
        ]
        for at, position in ((at, positions[at]) for at in shown)
    ]


def _remark(early_ns: int, hidden_ns: int) -> str:
    remarks = [f"starts {early_ns / 1000:,.1f} early"] * (early_ns >= _EARLY_NS)
    remarks += [f"{hidden_ns / 1000:,.1f} more behind other work"] * (hidden_ns >= _EARLY_NS)
    return f" ({'; '.join(remarks)})" if remarks else ""


def footnote(typical: Typical, most: int = MOST_ROWS) -> str:
    sentences = [_longest(typical), _by_role(typical), PARTS_SOURCES[typical.parts_source]]
    if rest_ns := sorted(position.own_ns for position in typical.positions)[:-most]:
        sentences.append(f"Not shown: {counted(len(rest_ns), 'shorter kernel')}, {lasting(sum(rest_ns))} in all.")
    if typical.samples < 0.9 * typical.guides:
        sentences.append(f"Only {typical.samples:,} of {typical.guides:,} guides run just these kernels.")
    return " ".join(sentences)


def _longest(typical: Typical) -> str:
    ranked = sorted(enumerate(typical.positions, 1), key=lambda pair: -pair[1].own_ns)[:3]
    shares = (f"row {number} ({percent(position.own_ns / (typical.wall_ns or 1))})" for number, position in ranked)
    return f"Longest: {', '.join(shares)}."


def _by_role(typical: Typical) -> str:
    times_ns = {"idle": typical.idle_ns}
    for position in typical.positions:
        times_ns[position.role] = times_ns.get(position.role, 0) + position.own_ns
    shares = sorted(((time_ns / (typical.wall_ns or 1), role) for role, time_ns in times_ns.items()), reverse=True)
    return f"By role: {', '.join(f'{role} {percent(share)}' for share, role in shares if share > 0.005)}."


def table_lines(typical: Typical) -> Iterator[str]:
    if not typical.positions:
        return
    rows = [list(HEADINGS), *([*row[:7], row[7] + row[9], row[8]] for row in kernel_rows(typical))]
    width = len(HEADINGS) - (not any(position.module for position in typical.positions))
    yield from aligned([row[:width] for row in rows], SIDES[:width])
    yield footnote(typical)
