"""Seeded mutations of the fixtures: a valid, restorable view or a clear error.

For a longer run: cd tests && PYTHONPATH=../scripts python3 test_fuzz.py FIRST_SEED COUNT
"""

import gzip
import json
import random
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from support.faults import FAULTS, document, frame, kernel
from support.product import COMPACT, LABEL, plain_bytes, report_of, restored, run
from support.reading import FIXTURES, names_beside, saved
from synthetic import Capture, Model, generate

VALUES = [
    *(fault.written for fault in FAULTS.values()),
    *b'null true 0 -1 7 0.0 7.0 1e400 1e-400 1e25 "" "7" "X" "M" "f" "kernel" "nan" [] {} {"tid":1}'.split(),
    b"9" * 30,
    b"9" * 5000,
]
PIECES = [
    *(bytes([byte]) for byte in b'"\\{}[],:\n\0 -.e\xff\xc3'),
    b'"tid"',
    b'"args":',
    b'"traceEvents":[',
    b"\\u",
    *VALUES,
]
MEMBER_VALUE = re.compile(rb'(?<=": )(?:"[^"]*"|[-\d.]+)')


@cache
def corpus():
    """Each source with the command that it suits."""
    fixtures = [path.read_bytes() for folder in ("valid", "invalid") for path in sorted((FIXTURES / folder).iterdir())]
    scoped = generate(Model(depth=3), Capture(passes=("eager",), cpu_ops=False, step_style="vllm")).text().encode()
    graph = generate(Model(depth=4), Capture(passes=("graph",), flows=False)).text().encode()
    return [
        *((data, [COMPACT]) for data in fixtures),
        *[(document(kernel(), *map(frame, range(140))), [COMPACT])] * 5,
        *[(scoped, [LABEL, "--max-gpu-lanes", 10])] * 10,
        *[(scoped, [LABEL, "--keep-passes", 0, "--drop-python"])] * 4,
        *[(graph, [LABEL, "--num-layers", 4, "--max-gpu-lanes", 10])] * 6,
        *[((FIXTURES / "format-1.view.json").read_bytes(), [COMPACT, "--restore"])] * 3,
    ]


def mutated(data, rng):
    at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
    if rng.random() < 0.6 and (values := list(MEMBER_VALUE.finditer(data))):
        start, end = rng.choice(values).span()
        return data[:start] + rng.choice(VALUES) + data[end:]
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + rng.randint(1, 20) :],
            data[:at] + rng.choice(PIECES) + data[at:],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + data[other : other + rng.randint(1, 200)] + data[at:],
            data[:at] + data[other:],
        ]
    )


def strictly_parsed(data):
    return json.loads(data.decode(), parse_constant=int)  # int refuses NaN and Infinity


def is_sound_json(data):
    """Valid, and with no escape that Perfetto trips over."""
    try:
        strictly_parsed(data)
    except ValueError:
        return False
    return not re.search(rb'\\u[dD]|\\\\"', data)


def exit_code_of(seed, folder):
    rng = random.Random(seed)
    data, (script, *flags) = rng.choice(corpus())
    for _ in range(rng.choice([1, 1, 2, 4])):
        data = mutated(data, rng)
    if rng.random() < 0.1:
        data = gzip.compress(data, mtime=0)
        data = mutated(data, rng) if rng.random() < 0.5 else data
    if rng.random() < 0.3:
        flags.append("--salvage")
    source = saved(folder, data)
    view = source.with_name("view.json")
    done = run(script, source, "--output", view, *flags)
    about = f"seed {seed}: {done.stderr}"
    if done.code:
        assert done.code in (2, 3) and "internal fault" not in done.stderr and "self-check" not in done.stderr, about
        assert names_beside(source) == [source.name], about
        assert (
            not (is_sound_json(data) and re.search("corrupt|truncated", done.stderr))
            or data.count(b'"traceEvents"') > 1
        ), about
    elif "--restore" in flags:
        assert view.read_bytes() == (FIXTURES / "format-1.source.json").read_bytes(), about
    else:
        assert all(isinstance(event, dict) for event in strictly_parsed(view.read_bytes())["traceEvents"]), about
        report = report_of(view)
        assert not (is_sound_json(data) and report["repairs"].keys() - {"entry that is no event"}), about
        if report["restorable"]:
            assert restored(view) == plain_bytes(source), about
        else:
            assert report["partial"] or "--drop-python" in flags, about
    return done.code


@pytest.mark.parametrize("first", [0, 200])
def test_mutations(tmp_path, first):
    codes = Counter(exit_code_of(seed, tmp_path) for seed in range(first, first + 200))
    assert min(codes[0], codes[2]) > 30, "the mutations no longer reach both outcomes"


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    outcomes = Counter()
    for number in range(first_seed, first_seed + count):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcomes[f"exit {exit_code_of(number, Path(scratch))}"] += 1
            except (AssertionError, ValueError) as error:
                outcomes["failed"] += 1
                print(f"{number}: {error!r}", flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["failed"]))
