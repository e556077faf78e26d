"""The cases in evals.json, and the record of a set of prepared runs."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

EVALS = Path(__file__).resolve().parent.parent
SKILL_NAME = "torch-profiler-layer-track"
NO_OWN_SCRIPT = "The agent needed no script of its own."
COMMANDS_FILE = "commands.txt"  # beside the agent's folder


class EvalError(Exception):
    """Bad usage; the message gives the next step."""


@dataclass(frozen=True)
class Case:
    id: int
    name: str
    tempts_a_guess: bool
    prompt: str
    expected_output: str
    files: list[str]
    assertions: list[str]


@dataclass(frozen=True)
class Run:
    id: str
    case: str
    with_skill: bool
    repeat: int
    prompt: str
    folder: str  # the agent's working directory
    final_message: str  # the file for the agent's last message
    user_files: dict[str, str]  # path in the folder: SHA-256


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def load_cases() -> dict[str, Case]:
    entries = json.loads((EVALS / "evals.json").read_text(encoding="utf-8"))["evals"]
    return {entry["name"]: Case(**entry) for entry in entries}


def save_runs(records: Path, runs: list[Run]) -> None:
    write_json(records / "runs.json", [asdict(run) for run in runs])


def load_runs(records: Path) -> list[Run]:
    try:
        return [Run(**entry) for entry in json.loads((records / "runs.json").read_text(encoding="utf-8"))]
    except (OSError, ValueError, TypeError) as error:
        raise EvalError(f"cannot read {records / 'runs.json'} ({error}). Name a folder that `prepare` made.") from error
