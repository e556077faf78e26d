#!/usr/bin/env python3
"""Prepare, run and grade the skill's agent evals. See README.md in this folder."""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.agents import PRESETS, find_program, run_agent
from harness.cases import EvalError, Run, load_cases, load_runs, write_json
from harness.grade import grade
from harness.prepare import prepare

ARMS = {True: "with skill", False: "without skill"}


def _title(run: Run) -> str:
    return f"{run.id}  {run.case}, {ARMS[run.with_skill]}, run {run.repeat}"


def _prepare(options: argparse.Namespace) -> int:
    runs = prepare(options.records, options.folders, options.skill, options.repeats, options.case)
    for run in runs:
        print(f"{_title(run)}: {run.folder}")
    print(f"Prepared {len(runs)} runs, listed in {options.records / 'runs.json'}")
    return 0


def _run(options: argparse.Namespace) -> int:
    command = (PRESETS[options.preset].split() if options.preset else []) + options.command
    if not command:
        raise EvalError("name an agent: --preset NAME, or its command line after `--`.")
    command = find_program(command)
    waiting = [run for run in load_runs(options.records) if not Path(run.final_message).exists()]
    problems = 0
    pool = ThreadPoolExecutor(options.jobs)
    try:
        outcomes = pool.map(lambda run: run_agent(run, command, options.records, options.timeout), waiting)
        for run, problem in zip(waiting, outcomes, strict=True):
            print(f"{_title(run)}: {problem or 'done'}", flush=True)
            problems += bool(problem)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{len(waiting) - problems} of {len(waiting)} waiting runs finished")
    return 1 if problems else 0


def _grade(options: argparse.Namespace) -> int:
    cases, runs = load_cases(), load_runs(options.records)
    finished = [run for run in runs if Path(run.final_message).exists()]
    if not finished:
        raise EvalError("no run has a final message. Use `run`, or save each to its `final_message` in runs.json.")
    results = [grade(run, cases[run.case]) for run in finished]
    for run, result in zip(finished, results, strict=True):
        print(f"{'pass' if result['passed'] else 'FAIL'}  {_title(run)}")
        for each in result["grades"]:
            if not each["passed"]:
                print(f"        {each['text']} [{ascii(each['evidence'])[1:-1]}]")
    totals = {}
    for with_skill, arm in ARMS.items():
        own = [result for result in results if result["with_skill"] == with_skill]
        if prepared := sum(run.with_skill == with_skill for run in runs):
            counts = {key: sum(result[key] for result in own) for key in ("passed", "guessed", "wrong_label")}
            totals[arm] = {"runs": len(own), **counts, "not_run": prepared - len(own)}
            print(
                f"{arm}: {counts['passed']} of {len(own)} runs pass; {counts['guessed']} guessed a label, "
                f"{counts['wrong_label']} of them wrongly; {prepared - len(own)} not run"
            )
    write_json(options.records / "results.json", {"totals": totals, "runs": results})
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    first = steps.add_parser("prepare", help="make a working folder for each run")
    first.add_argument("--folders", type=Path, help="where the working folders go (default: a new temporary folder)")
    first.add_argument("--skill", choices=("with", "without", "both"), default="both")
    first.add_argument("--repeats", type=_positive, default=3, help="runs of each guessing case with the skill (3)")
    first.add_argument("--case", action="append", default=[], help="only this case; can be repeated")
    second = steps.add_parser(
        "run",
        help="start the agent in each folder that has no final message yet",
        epilog="The agent's command line, or more arguments for the preset, follows `--`.",
    )
    second.add_argument("--preset", choices=PRESETS)
    second.add_argument("--jobs", type=_positive, default=1, help="runs at a time (1)")
    second.add_argument("--timeout", type=_positive, default=900, help="seconds for each run (900)")
    third = steps.add_parser("grade", help="grade each run that has a final message")
    for step, action in ((first, _prepare), (second, _run), (third, _grade)):
        step.add_argument("records", type=Path, help="the folder for prompts, logs and results")
        step.set_defaults(action=action)
    return parser


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    options = _parser().parse_args(argv[:split])
    options.command = argv[split + 1 :]
    try:
        return int(options.action(options))
    except (EvalError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
