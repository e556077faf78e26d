"""Time the default job beside a json.load + json.dump round trip. This is not part of the test run.

    python3 tests/benchmark.py TRACE.json.gz [--copies 1 10] [--runs 5] [-- FLAGS FOR THE SCRIPT]
    python3 tests/benchmark.py --gpu-only 100000 1000000 [--streams 144]
    python3 tests/benchmark.py TRACE.json.gz --against RELEASE    # a checkout of another version, which takes turns too

The job is add_layer_track.py with labels, lanes and self-check, from .json.gz to .json.gz, in a process of its own
and with its bytecode cached. The round trip reads the same file and writes plain JSON. The two take turns.
CPU time and peak memory are measured where the operating system reports them.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

SCRIPT = Path(__file__).resolve().parents[1] / "scripts" / "add_layer_track.py"
ROUND_TRIP = "import gzip, json, sys; json.dump(json.load(gzip.open(sys.argv[1], 'rt')), open(sys.argv[2], 'w'))"
LARGEST_ROUND_TRIP_BYTES = 700e6  # it needs about five times the JSON's size in memory
DEPTH, LAYER = 64, ["norm", "qkv", "rope", "cache", "attention", "out", "norm", "up", "act", "down"]


def write_copies(source, target, copies):
    """The source's events again and again, later in time and with new ids, in the source's own formatting."""
    text = gzip.decompress(source.read_bytes()).decode()
    first = re.search(r'"traceEvents"\s*:\s*\[', text).end()
    events, end = json.JSONDecoder().raw_decode(text, first - 1)
    times = [event["ts"] for event in events if event.get("ph") == "X"]
    period_us = int(1.1 * (max(times) - min(times))) + 10**6
    parts = re.split(r'("(?:ts|correlation|id)": ?)(\d+)', text[first : end - 1])
    with gzip.open(target, "wt", compresslevel=4, encoding="utf-8") as file:
        file.write(text[:first])
        for copy in range(copies):
            shifted = list(parts)
            for at in range(2, len(parts), 3):
                shifted[at] = str(int(parts[at]) + copy * (period_us if "ts" in parts[at - 1] else 10**7))
            file.write("," * bool(copy) + "".join(shifted))
        file.write(text[end - 1 :])


def write_gpu_only(target, kernels, streams):
    """Synthetic graph replays, which move to the next stream at each layer."""
    one_pass = [("prepare", 0), ("embed", 0), *((name, at) for at in range(DEPTH) for name in LAYER)]
    one_pass += [("norm", 0), ("head", 0), ("sample", 0)]
    with gzip.open(target, "wt", compresslevel=4) as file:
        file.write('{"traceEvents": [')
        for at in range(kernels):
            replay, position = divmod(at, len(one_pass))
            name, layer = one_pass[position]
            stream = 7 + (replay * DEPTH + layer) % streams
            file.write(
                f'{"," * bool(at)}\n{{"ph": "X", "cat": "kernel", "name": "{name}_kernel", "pid": 0, "tid": {stream}, '
                f'"ts": {10**9 + 10 * at}.125, "dur": {len(name)}.500, '
                f'"args": {{"device": 0, "stream": {stream}, "correlation": {replay + 1}}}}}'
            )
        file.write("]}")


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float = float("nan")
    peak_mib: float = float("nan")


def measure(command, folder):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, env=environment)
    used = ()
    if hasattr(os, "wait4"):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        used = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    if process.wait():
        sys.exit(f"failed: {command}")
    cost = Cost(time.perf_counter() - started, *used)
    for path in folder.glob("out.json*"):
        path.unlink()
    return cost


def job(trace, flags, folder, script=SCRIPT):
    output = folder / "out.json.gz"
    return measure([script, "--trace", trace, "--output", output, "--max-gpu-lanes", 10, *flags], folder)


def round_trip(trace, folder):
    return measure(["-c", ROUND_TRIP, trace, folder / "out.json"], folder)


def figures(costs):
    """Other load only ever adds time, so the best run comes first."""
    walls_s, cpus_s, peaks_mib = zip(*costs, strict=True)
    return f"{min(walls_s):.2f} s (median {median(walls_s):.2f}), CPU {min(cpus_s):.2f} s, {max(peaks_mib):,.0f} MiB"


def compare(label, trace, flags, options, folder):
    with gzip.open(trace) as file:
        size = sum(map(len, iter(lambda: file.read(1 << 20), b"")))
    jobs, trips, earlier = [], [], []
    for _ in range(options.runs):
        jobs.append(job(trace, flags, folder))
        if options.against:
            earlier.append(job(trace, flags, folder, options.against))
        if size <= LARGEST_ROUND_TRIP_BYTES and not options.job_only:
            trips.append(round_trip(trace, folder))
    line = f"{label}: {size / 1e6:,.0f} MB; job {figures(jobs)}"
    if earlier:
        wall, cpu, peak = (min(c[at] for c in jobs) / min(c[at] for c in earlier) - 1 for at in range(3))
        line += f"; other version {figures(earlier)}; change {wall:+.0%}, CPU {cpu:+.0%}, memory {peak:+.0%}"
    if trips:
        best, middle = (pick(c.wall_s for c in trips) / pick(c.wall_s for c in jobs) for pick in (min, median))
        line += f"; round trip {figures(trips)}; {best:.1f} times as fast (by medians {middle:.1f})"
    print(line, flush=True)


def cache_bytecode(folder, scripts):
    small = folder / "small.json.gz"
    write_gpu_only(small, 2000, 1)
    for script in filter(None, scripts):
        job(small, ["--num-layers", DEPTH], folder, script)
    round_trip(small, folder)


def in_own_process(function, *arguments):
    """A child's peak memory starts from its parent's, so the parent must stay small."""
    from multiprocessing import get_context

    worker = get_context("spawn").Process(target=function, args=arguments)
    worker.start()
    worker.join()


def main():
    own, _, flags = "\0".join(sys.argv[1:]).partition("\0--\0")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--copies", nargs="+", type=int, default=[1])
    parser.add_argument("--gpu-only", nargs="+", type=int, default=[], metavar="KERNELS")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--job-only", action="store_true", help="leave out the round trip")
    parser.add_argument("--against", type=lambda root: Path(root, "scripts", SCRIPT.name), metavar="RELEASE")
    options = parser.parse_args(own.split("\0") if own else ["--help"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cache_bytecode(folder, [SCRIPT, options.against])
        made = folder / "made.json.gz"
        for copies in options.copies if options.trace else []:
            if copies > 1:
                in_own_process(write_copies, options.trace, made, copies)
            trace = made if copies > 1 else options.trace
            compare(f"{options.trace.name} x{copies}", trace, flags.split("\0") if flags else [], options, folder)
        for kernels in options.gpu_only:
            in_own_process(write_gpu_only, made, kernels, options.streams)
            label = f"{kernels:,} kernels on {options.streams} stream(s)"
            compare(label, made, ["--num-layers", DEPTH], options, folder)


if __name__ == "__main__":
    main()
