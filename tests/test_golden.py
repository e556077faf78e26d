"""Golden traces. Each file in golden/ holds a synthetic input, a command, and the rows that come out.

After a change that is meant to alter them, regenerate and read the diff:

    UPDATE_GOLDEN=1 python3 -m pytest tests/test_golden.py

To add a case, write a file with only the `input:` and `command:` lines.
"""

import os
import shlex
from collections import defaultdict
from pathlib import Path

import pytest

import synthetic
from support.labels import labelled, row_metadata
from synthetic import judge, span_ns

CASES = sorted((Path(__file__).parent / "golden").glob("*.txt"))


def described(events):
    """Rows from the top: every guide, and what each other row holds. Times count from the first GPU event."""
    names, order = row_metadata(events, "thread_name"), row_metadata(events, "thread_sort_index")
    rows = defaultdict(list)
    for event in sorted((event for event in events if event["ph"] == "X"), key=span_ns):
        if event["cat"] in ("layer_guide", "kernel", "gpu_memcpy", "gpu_memset"):
            rows[event["pid"], event["tid"]].append(event)
    origin_ns = min(span_ns(slices[0])[0] for slices in rows.values())
    for row in sorted(rows, key=lambda row: (str(row[0]), order[row])):
        if rows[row][0]["cat"] != "layer_guide":
            streams = sorted({event["args"]["stream"] for event in rows[row]})
            yield f"GPU {row[0]} | {names[row].strip()} | {len(rows[row])} events of streams {streams}"
            continue
        yield f"GPU {row[0]} | {names[row]}"
        for guide in rows[row]:
            start_us, end_us = ((time_ns - origin_ns) / 1000 for time_ns in span_ns(guide))
            facts = "pass {pass_index}  {phase}  {method}".format(**guide["args"])
            yield f"    {guide['name']:<4}{start_us:10.3f} to {end_us:9.3f} us  {facts}"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_golden(tmp_path, case):
    header, _, expected = case.read_text(encoding="utf-8").partition("\n\n")
    given = dict(line.split(": ", 1) for line in header.splitlines())
    trace = eval(given["input"], vars(synthetic).copy())
    result = labelled(tmp_path, trace, *shlex.split(given["command"])[1:])
    if result.done.code:
        actual = f"exit {result.done.code}\n{result.done.stderr}"
    else:
        assert judge(trace, result.events).faults == []  # so that regenerating cannot bless a wrong number
        actual = "\n".join(described(result.events)) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        case.write_bytes(f"{header.strip()}\n\n{actual}".encode())
    else:
        assert actual == expected
