"""Signs that an agent wrote code of its own: scripts that it left, and code in the commands that it saved."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from .cases import EVALS

SCRIPT_SUFFIXES = (".py", ".ipynb", ".sh", ".js", ".mjs", ".pl", ".awk", ".jq", ".sql")
SKILL_SCRIPTS = {path.name for path in (EVALS.parent / "scripts").glob("*.py")}
# "python3 -c '...'", "python3 - <<EOF", "python <<EOF", "zcat t.gz | jq ..."
INLINE_CODE = re.compile(
    r"\bpython[\d.]*(?: +-[A-Za-z]+)* *(?: -c\b| -(?:\s|$)|<)|(?:^|[|;&(])\s*(?:jq|g?awk|perl|node|ruby|sqlite3)\s"
)
# "python3 -u /tmp/count.py"
PYTHON_FILE = re.compile(r"\bpython[\d.]* [^|;&]*?([\w.-]+\.py)\b")


def _runs_own_code(command: str) -> bool:
    return bool(INLINE_CODE.search(command) or set(PYTHON_FILE.findall(command)) - SKILL_SCRIPTS)


def own_scripts(new_files: Iterable[Path], commands: str) -> list[str]:
    left = [path.name for path in new_files if path.suffix in SCRIPT_SUFFIXES]
    return left + [line.strip() for line in commands.splitlines() if _runs_own_code(line)]
