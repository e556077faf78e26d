"""The comparison of ranks, as JSON and in words."""

from __future__ import annotations

from collections.abc import Iterator

from layertrack.analysis.ranks import RankComparison, SlowestRank, Straggler, Waits
from layertrack.evidence.model import UNKNOWN_PHASE
from layertrack.report.document import Report
from layertrack.report.words import duration, us

_NOTABLE_RATIO = 1.05
_MOST_PHASES = 4
_MOST_LINES = 3


def rank_keys(compared: RankComparison) -> Report:
    stragglers = [(waits, straggler) for waits in compared.waits for straggler in waits.stragglers]
    return {
        "stragglers": [_straggler(*pair) for pair in sorted(stragglers, key=lambda pair: -pair[1].wait_ns)],
        "collective_waits": [_phase(waits) | _wait(waits, waits.wait_ns) for waits in _worst_first(compared)],
        "slowest_ranks": [_slowest(slowest) for slowest in compared.slowest],
        "ranks_not_compared": [{"rank": rank, "reason": reason} for rank, reason in _not_compared(compared)],
    }


def _worst_first(compared: RankComparison) -> list[Waits]:
    return sorted(compared.waits, key=lambda waits: (-sum(s.wait_ns for s in waits.stragglers), -waits.wait_ns))


def _phase(waits: Waits) -> Report:
    return {
        "phase": waits.phase,
        "stack": waits.stack,
        "direction": waits.direction,
        "ranks": list(waits.ranks),
        "passes": waits.passes,
        "collectives": waits.collectives,
        "pass_us": us(waits.pass_ns),
    }


def _wait(waits: Waits, wait_ns: float) -> Report:
    return {"wait_us_per_pass": us(wait_ns / waits.passes)}


def _straggler(waits: Waits, straggler: Straggler) -> Report:
    return {
        "rank": straggler.rank,
        "cause": straggler.cause,
        "came_last": straggler.came_last,
        "last_share": round(straggler.came_last / waits.collectives, 3),
        **_wait(waits, straggler.wait_ns),
        "longest_wait_us": us(straggler.longest_wait_ns),
        "extra_kernel_us_per_pass": us(straggler.kernels_ns / waits.passes),
        "extra_idle_us_per_pass": us(straggler.idle_ns / waits.passes),
        **_phase(waits),
    }


def _slowest(slowest: SlowestRank) -> Report:
    return {
        **slowest.layer._asdict(),
        "slowest_rank": slowest.rank,
        "compute_us": us(slowest.compute_ns),
        "other_ranks_us": us(slowest.others_ns),
        "ratio": round(slowest.ratio, 2),
    }


def _not_compared(compared: RankComparison) -> list[tuple[str, str]]:
    copies = [(copy, f"it is a copy of {original}") for copy, original in compared.copies]
    return copies + [(rank, "no other rank of its capture and pipeline stage is here") for rank in compared.alone]


def rank_lines(compared: RankComparison) -> list[str]:
    lines = [line for waits in _worst_first(compared)[:_MOST_PHASES] for line in _wait_lines(waits)]
    if (more := len(compared.waits) - _MOST_PHASES) > 0:
        lines.append(f"({more} more phases or captures; --json lists them all.)")
    if compared.slowest and not compared.waits:
        lines.append(
            "The ranks share no collective in their labelled passes, so it is not known who waits for whom. "
            "--communication-regex names an exchange that was not recognised."
        )
    lines += _slowest_lines(compared.slowest)
    left = _not_compared(compared)
    lines += [f"Not compared: {rank}: {reason}." for rank, reason in left[:_MOST_LINES]]
    return lines + [f"({len(left) - _MOST_LINES} more; --json lists them all.)"] * (len(left) > _MOST_LINES)


def _wait_lines(waits: Waits) -> Iterator[str]:
    words = [word for word in (waits.phase, waits.direction) if word not in (UNKNOWN_PHASE, "forward")]
    passes = f"{waits.passes} {' '.join([*words, 'pass'])}{'es' * (waits.passes != 1)}"
    ranks = f"{len(waits.ranks)} ranks ({waits.ranks[0]} to {waits.ranks[-1]})"
    yield f"Collectives of {ranks}, in {passes} of {duration(waits.pass_ns / 1000)}:"
    for straggler in waits.stragglers[:_MOST_LINES]:
        yield from _straggler_lines(waits, straggler)
    if not waits.stragglers:
        yield f"  No straggler. A rank waits {_a_pass(waits, waits.wait_ns)} for whichever comes last."


def _straggler_lines(waits: Waits, straggler: Straggler) -> Iterator[str]:
    is_one_off = waits.collectives > 1 and 2 * straggler.longest_wait_ns > straggler.wait_ns
    one_off = f"; most of that is one wait of {duration(straggler.longest_wait_ns / 1000)}" * is_one_off
    yield (
        f"  Straggler: {straggler.rank} comes last to {straggler.came_last} of {waits.collectives}. "
        f"The others wait {_a_pass(waits, straggler.wait_ns)} for it{one_off}."
    )
    if straggler.cause == "idle":
        more = _a_pass(waits, max(straggler.idle_ns, 0))
        yield f"    It is late through idle time, {more} more than the others. Look at what its host does then."
    else:
        yield f"    It is late through its kernels, which take {_a_pass(waits, max(straggler.kernels_ns, 0))} longer."


def _a_pass(waits: Waits, time_ns: float) -> str:
    return f"{duration(time_ns / waits.passes / 1000)} a pass"


def _slowest_lines(rows: tuple[SlowestRank, ...]) -> list[str]:
    notable = sorted(
        (row for row in rows if row.ratio >= _NOTABLE_RATIO), key=lambda row: row.others_ns - row.compute_ns
    )
    if not notable:
        return ["Outside collectives, no rank's kernels take 5% longer than the others' in any layer."] * bool(rows)
    lines = [
        f"  L{row.layer.layer_id} of {row.layer.stack} ({row.layer.direction}): {row.rank} takes "
        f"{duration(row.compute_ns / 1000)}, {row.ratio:.2f}x the other ranks"
        + f" in {row.layer.phase}"
        * (row.layer.phase != UNKNOWN_PHASE)
        for row in notable[:_MOST_LINES]
    ]
    return [
        f"Outside collectives, one rank's kernels take 5% longer or more in {len(notable)} of {len(rows)} layers:",
        *lines,
    ]
