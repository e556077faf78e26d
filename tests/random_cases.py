"""The central property, over random synthetic models, captures, damage and stated depths.

    python3 tests/random_cases.py FIRST_SEED END_SEED

prints the totals, and each case that falls short. Only a wrong label at the true depth, or with none, is a failure.
"""

import sys
import tempfile
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from support.product import guides_of, label
from synthetic import judge, random_case

WRONG = "with a wrong label at the true depth, or with none"
WRONG_AT_CANDIDATE = "with a wrong label at another depth"
FITS = "where a wrong depth fits"
LOW_SHARE = "labelled with under 90% of kernels in place"
LEFT_OUT = "with an undamaged pass left out"
FLAWS = (WRONG, WRONG_AT_CANDIDATE, FITS, LOW_SHARE, LEFT_OUT)


def verdict_of(trace, source, *flags):
    output = Path(tempfile.mkdtemp(dir=source.parent), "view.json")
    done = label(source, "--output", output, "--json", *flags)
    assert done.code in (0, 3) or not trace.work, done.stderr
    return done, judge(trace, guides_of(output) if done.code == 0 else [])


def wrong_depths_that_fit(trace, source, done, true_depth, *flags):
    """Runs are found before a depth is looked at, so the depths worth trying are the candidates `done` lists."""
    depths = {candidate["depth"] for candidate in done.summary.get("candidate_depths", ())} - {true_depth}
    verdicts = (verdict_of(trace, source, "--num-layers", depth, *flags)[1] for depth in depths)
    return [verdict for verdict in verdicts if verdict.guides]


def try_case(seed):
    """What can be said of the case. It is run as drawn, with the true depths, and with each candidate depth."""
    case = random_case(seed)
    trace, depth = case.trace, case.model.depth
    stage = ("--first-layer", case.model.first_layer) if case.model.first_layer else ()
    true_flags = [*map(str, ("--num-layers", depth, *stage))]
    with tempfile.TemporaryDirectory() as scratch:
        source = case.write(Path(scratch))
        done, true = verdict_of(trace, source, *true_flags)
        stated = true if case.flags == true_flags else verdict_of(trace, source, *case.flags)[1]
        drafted = true
        if case.capture.draft_steps:
            drafted = verdict_of(trace, source, *true_flags, "--draft-layers", case.capture.draft_depth)[1]
        fitting = wrong_depths_that_fit(trace, source, done, depth, *stage)
    findings = {
        "cases": True,
        "labelled at the true depth": true.guides,
        "with an undamaged pass": case.has_a_whole_pass,
        WRONG: true.faults or drafted.faults or (stated.faults and case.stated_depth in (None, depth)),
        WRONG_AT_CANDIDATE: any(v.faults for v in (*fitting, *[stated] * (case.stated_depth not in (None, depth)))),
        FITS: fitting,
        LOW_SHARE: true.guides and true.share < 0.9,
        LEFT_OUT: case.has_a_whole_pass and true.unlabelled,
    }
    return {what: int(bool(found)) for what, found in findings.items()}


def flaws_of(findings):
    return [flaw for flaw in FLAWS if findings[flaw]]


def main():
    totals, seeds = Counter(), range(int(sys.argv[1]), int(sys.argv[2]))
    with Pool() as pool:
        for seed, findings in zip(seeds, pool.imap(try_case, seeds, 20), strict=True):
            totals.update(findings)
            if flaws := flaws_of(findings):
                print(seed, "; ".join(flaws), flush=True)
    print(*(f"{count:,} {what}" for what, count in totals.items()), sep="\n")
    return bool(totals[WRONG])


if __name__ == "__main__":
    sys.exit(main())
