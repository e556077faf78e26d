"""Run an agent's command line on one prepared folder."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
from pathlib import Path

from .cases import EvalError, Run

PRESETS = {
    "claude-code": "claude -p --output-format stream-json --verbose "
    "--allowedTools Bash,Read,Write,Edit,Glob,Grep,Skill",
    "codex": "codex exec --json --sandbox workspace-write --skip-git-repo-check --ephemeral "
    "--output-last-message {final} {prompt}",
}


def find_program(command: list[str]) -> list[str]:
    """The command with its program's full path, since each run starts in another folder."""
    program = shutil.which(command[0])
    if not program:
        raise EvalError(f"cannot find the program {command[0]!r}. Install it, or give its full path.")
    return [str(Path(program).absolute()), *command[1:]]


def final_message(stdout: str) -> str:
    """The result record of a JSON event stream, or else all that was printed."""
    for line in reversed(stdout.split("\n")):
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and record.get("type") == "result":
            return str(record.get("result", ""))
    return stdout


def run_agent(run: Run, command: list[str], records: Path, timeout_s: float) -> str | None:
    """Leave the agent's last message in its file, or return why there is none."""
    record, final = records / run.id, Path(run.final_message)
    values = {"prompt": run.prompt, "final": run.final_message, "folder": run.folder}
    arguments = [re.sub(r"\{(prompt|final|folder)\}", lambda match: values[match[1]], word) for word in command]
    stdin = b"" if any("{prompt}" in word for word in command) else run.prompt.encode()
    with (record / "stdout.txt").open("wb") as stdout, (record / "stderr.txt").open("wb") as stderr:
        try:
            done = subprocess.run(
                arguments, cwd=run.folder, input=stdin, stdout=stdout, stderr=stderr, timeout=timeout_s
            )
        except subprocess.TimeoutExpired:
            # Graded with what it left behind: dropping slow runs would flatter the agent.
            final.touch()
            return f"stopped after {timeout_s:g} s"
    if done.returncode:
        return f"exit code {done.returncode}; see {record / 'stderr.txt'}"
    if not final.exists():
        printed = (record / "stdout.txt").read_text(encoding="utf-8", errors="replace")
        final.write_text(final_message(printed), encoding="utf-8")
    return None
