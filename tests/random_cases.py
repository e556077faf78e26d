"""The central property, over random synthetic models, captures, damage and stated depths.

    python3 tests/random_cases.py FIRST_SEED END_SEED

prints the totals, and each case with a wrong label or a pass that should have been labelled.
"""

import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from support.product import guides_of, label
from synthetic import judge, random_case


@dataclass
class Result:
    seed: int
    faults: list
    labelled: bool
    must_label: bool
    missed: bool
    has_drafts: bool
    share: float


def try_case(seed):
    case = random_case(seed)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "view.json")
        done = label(case.write(Path(scratch)), "--output", output, *case.flags)
        verdict = judge(case.trace, guides_of(output) if done.code == 0 else [])
    faults = verdict.faults + [done.stderr] * (done.code not in (0, 3) and bool(case.trace.work))
    missed = case.must_label and bool(verdict.unlabelled)
    return Result(seed, faults, done.code == 0, case.must_label, missed, case.capture.draft_steps > 0, verdict.share)


def main():
    totals = Counter()
    with Pool() as pool:
        for result in pool.imap(try_case, range(int(sys.argv[1]), int(sys.argv[2])), 20):
            totals.update(
                {
                    "cases": 1,
                    "with a wrong label": bool(result.faults),
                    "labelled": result.labelled,
                    "labelled with under 90% of kernels in place": result.labelled and result.share < 0.9,
                    "with the right depth and an undamaged pass": result.must_label,
                    "of those, with such a pass left out": result.missed,
                    "of those, with draft steps": result.missed and result.has_drafts,
                }
            )
            if result.faults or result.missed:
                print(result.seed, result.faults[0] if result.faults else "left out", flush=True)
    print(*(f"{count:,} {what}" for what, count in totals.items()), sep="\n")
    return bool(totals["with a wrong label"])


if __name__ == "__main__":
    sys.exit(main())
