"""The comparison of ranks, as JSON."""

from __future__ import annotations

from collections.abc import Mapping

from layertrack.analysis.arrivals import NO_LAYER
from layertrack.analysis.idle import Cause
from layertrack.analysis.ranks import RankComparison, SlowestRank
from layertrack.analysis.waits import Straggler, Waits
from layertrack.report.blocks import Report
from layertrack.report.steps import cause_keys
from layertrack.report.words import us


def rank_keys(compared: RankComparison, causes: Mapping[Straggler, Cause]) -> Report:
    captures = compared.captures
    return {
        "ranks_verdict": compared.verdict,
        "stragglers": [_straggler(waits, late, causes.get(late)) for waits, late in compared.stragglers()],
        "collective_waits": [_phase(waits) | _waits(waits) for waits in compared.waits()],
        "slowest_ranks": [_slowest(slowest) for capture in captures for slowest in capture.slowest],
        "captures": [
            {
                "ranks": [rank.name for rank in capture.ranks],
                "verdict": capture.verdict,
                "missing_ranks": [number for missing in capture.missing for number in missing.ranks],
                "start_wait_us": us(capture.opening_wait_ns),
            }
            for capture in captures
        ],
    }


def worst_place(straggler: Straggler) -> Report:
    """In the late rank's own report."""
    found, layer_id = straggler.worst_pass, straggler.worst_layer_id
    return {
        "pid": straggler.rank.pid,
        "stack": found.stack,
        "direction": found.direction,
        "pass_index": found.pass_index,
        "layer_id": None if layer_id == NO_LAYER else layer_id,
    }


def _phase(waits: Waits) -> Report:
    return {
        "phase": waits.phase,
        "stack": waits.stack,
        "direction": waits.direction,
        "ranks": [rank.name for rank in waits.ranks],
        "passes": waits.passes,
        "collectives": waits.collectives,
        "pass_us": us(waits.pass_ns),
    }


def _waits(waits: Waits) -> Report:
    return {
        "wait_us_per_pass": us(waits.wait_ns / waits.passes),
        "groups": [[rank.name for rank in group] for group in waits.groups],
        "held_up": [rank.name for rank in waits.held_up],
    }


def _straggler(waits: Waits, straggler: Straggler, cause: Cause | None) -> Report:
    why, came_last = straggler.why, waits.came_last[straggler.rank]
    return {
        "rank": straggler.rank.name,
        "cause": why.cause,
        "came_last": came_last,
        "last_share": round(came_last / straggler.collectives, 3),
        "wait_us_per_pass": us(straggler.wait_ns / waits.passes),
        "longest_wait_us": us(straggler.longest_wait_ns),
        "extra_kernel_us_per_pass": us(why.kernels_ns / waits.passes),
        "extra_idle_us_per_pass": us(why.idle_ns / waits.passes),
        **_phase(waits),
        "collectives": straggler.collectives,
        **worst_place(straggler),
        "layer_ids": [layer_id for layer_id in why.layer_ids if layer_id != NO_LAYER],
        "operators": [{"name": one.operator, "kernel": one.kernel, "share": round(one.share, 3)} for one in why.extras],
        "host": cause and cause_keys(cause._replace(idle_ns=cause.idle_ns // waits.passes)),
    }


def _slowest(slowest: SlowestRank) -> Report:
    return {
        **slowest.layer._asdict(),
        "slowest_rank": slowest.rank.name,
        "compute_us": us(slowest.compute_ns),
        "other_ranks_us": us(slowest.others_ns),
        "ratio": round(slowest.ratio, 2),
    }
