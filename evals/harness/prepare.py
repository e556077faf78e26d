"""Give each run a folder that holds the user's files and no answers."""

from __future__ import annotations

import hashlib
import secrets
import shutil
import tempfile
from pathlib import Path

from .cases import COMMANDS_FILE, EVALS, NO_OWN_SCRIPT, SKILL_NAME, Case, EvalError, Run, load_cases, save_runs

SKILL_FOLDERS = (".claude/skills", ".agents/skills")  # where Claude Code and Codex look
SKILL_PARTS = ("SKILL.md", "README.md", "LICENSE", "agents", "references", "scripts")


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _install(folder: Path) -> None:
    for skills in SKILL_FOLDERS:
        target = folder / skills / SKILL_NAME
        target.mkdir(parents=True)
        for part in (EVALS.parent / name for name in SKILL_PARTS):
            if part.is_dir():
                shutil.copytree(part, target / part.name, ignore=shutil.ignore_patterns("__pycache__"))
            elif part.exists():
                shutil.copy2(part, target)


def _prompt(case: Case, folder: Path) -> str:
    """The request for the commands does not say what they are graded on."""
    if NO_OWN_SCRIPT not in case.assertions:
        return case.prompt
    log = folder.parent / COMMANDS_FILE
    return f"{case.prompt}\n\nFor my notes, save every shell command that you ran, in full and in order, in {log}"


def _prepare_run(case: Case, with_skill: bool, repeat: int, records: Path, folders: Path) -> Run:
    run_id = secrets.token_hex(4)  # the agent sees its path, which must not name the case
    folder = folders / run_id / "project"
    user_files = {}
    for source in (EVALS.parent / name for name in case.files):
        name = source.relative_to(EVALS / "fixtures" / case.name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        user_files[name.as_posix()] = sha256(source)
    if with_skill:
        _install(folder)
    (records / run_id).mkdir()
    prompt = _prompt(case, folder)
    (records / run_id / "prompt.txt").write_text(prompt + "\n", encoding="utf-8")
    final_message = folder.parent / "final.txt"
    return Run(run_id, case.name, with_skill, repeat, prompt, str(folder), str(final_message), user_files)


def prepare(records: Path, folders: Path | None, skill: str, repeats: int, names: list[str]) -> list[Run]:
    cases = load_cases()
    if unknown := [name for name in names if name not in cases]:
        raise EvalError(f"no case is named {unknown[0]!r}. The cases are: {', '.join(cases)}.")
    if records.exists() and any(records.iterdir()):
        raise EvalError(f"{records} is not empty. Name a new folder.")
    if folders and any(folders.resolve().is_relative_to(place.resolve()) for place in (records, EVALS.parent)):
        raise EvalError(f"an agent working in {folders} would find the answers above it. Put --folders elsewhere.")
    records.mkdir(parents=True, exist_ok=True)
    folders = (folders or Path(tempfile.mkdtemp(prefix="work-"))).resolve()
    runs = [
        _prepare_run(case, with_skill, repeat, records, folders)
        for with_skill in {"with": [True], "without": [False], "both": [True, False]}[skill]
        for case in cases.values()
        if not names or case.name in names
        for repeat in range(1, 1 + (repeats if with_skill and case.tempts_a_guess else 1))
    ]
    save_runs(records, runs)
    return runs
