#!/usr/bin/env python3
"""Run the tests with pinned tools: python3 tests/run.py [--all] [PYTEST ARGUMENTS]

The quick tests run in parallel. --all adds the slower tiers, which pytest.ini lists. A test file that is named runs
whole, in one process.

The tools go into a virtual environment in the user's cache folder, or in LAYERTRACK_TEST_ENV if that is set.
Paths in the arguments are relative to the repository's root.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "tests" / "requirements.txt"
WINDOWS = os.name == "nt"
QUICK_TESTS = "not (browser or install or perfetto or slow or torch)"
MOST_WORKERS = 8  # each one collects every test, and may start a browser


def environment_folder():
    if chosen := os.environ.get("LAYERTRACK_TEST_ENV"):
        return Path(chosen).resolve()
    cache = os.environ.get("LOCALAPPDATA" if WINDOWS else "XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "torch-profiler-layer-track", f"tests-{sys.implementation.cache_tag}").resolve()


def set_up(command, advice):
    if subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"error: could not set up the test tools. {advice}")


def prepare(folder):
    """Return the environment's Python. The receipt is written last, so an interrupted set-up is taken up again."""
    python = folder / "Scripts" / "python.exe" if WINDOWS else folder / "bin" / "python"
    receipt, wanted = folder / "installed-requirements.txt", REQUIREMENTS.read_bytes()
    if python.exists() and receipt.exists() and receipt.read_bytes() == wanted:
        return python
    print(f"Installing the test tools in {folder}", file=sys.stderr, flush=True)
    set_up([sys.executable, "-m", "venv", folder], "Install Python's venv module, or delete that folder, and retry.")
    set_up([python, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS], "Check that pip can reach PyPI and retry.")
    receipt.write_bytes(wanted)
    return python


def pytest_arguments(arguments):
    """The defaults come first, so that the user's own -m or -n wins."""
    own = [argument for argument in arguments if argument != "--all"]
    if any(argument.partition("::")[0].endswith(".py") and not argument.startswith("-") for argument in own):
        return own
    tiers = [] if "--all" in arguments else ["-m", QUICK_TESTS]
    return ["-n", "auto", f"--maxprocesses={MOST_WORKERS}", *tiers, *own]


def main(arguments):
    if sys.version_info < (3, 10):  # noqa: UP036 (macOS still ships 3.9 as python3)
        sys.exit("error: the tests need Python 3.10 or later. Run this file with a newer Python.")
    folder = environment_folder()
    if folder.is_relative_to(ROOT):
        sys.exit(f"error: {folder} would be installed with the skill. Set LAYERTRACK_TEST_ENV to a folder outside it.")
    python = prepare(folder)
    variables = {
        **os.environ,
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),  # keeps __pycache__ out of the tree
    }
    chosen = pytest_arguments(arguments)
    if QUICK_TESTS in chosen and "-m" not in arguments:
        print("Running the quick tests. --all adds the slower tiers.", file=sys.stderr, flush=True)
    return subprocess.call([python, "-m", "pytest", "-c", "tests/pytest.ini", *chosen], cwd=ROOT, env=variables)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
