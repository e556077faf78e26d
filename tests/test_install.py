"""The skill as users get it: installed by the real `skills` CLI, exported with git, or unpacked from an archive."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.tools import require

pytestmark = pytest.mark.install

ROOT = Path(__file__).resolve().parent.parent
NAME = "torch-profiler-layer-track"
SAMPLE = "tests/fixtures/sample.trace.json.gz"
TOP_LEVEL = {"SKILL.md", "README.md", "LICENSE", "agents", "evals", "references", "scripts", "tests"}
AGENT_FOLDERS = {"claude-code": ".claude/skills", "codex": ".agents/skills"}
# Older releases copy only SKILL.md from a git source, and newer ones need Node 22.
SKILLS_CLI = "skills@1.5.18"


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git(*arguments, cwd):
    return run(require("git"), *arguments, cwd=cwd, GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")


def contents(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix(): (folder / path).read_bytes() for path in paths if path.parts[0] != ".git"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files in a repository of their own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    git("init", cwd=folder)
    # An installed copy has no repository, and a clone's own knows which ignored files are tracked all the same.
    index = ROOT / ".git" if (ROOT / ".git").exists() else folder / ".git"
    listing = git(f"--git-dir={index}", f"--work-tree={ROOT}", "ls-files", "-zco", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git("add", "--all", "--force", cwd=folder)
    git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def shipped(repository):
    return contents(repository)


@pytest.fixture(scope="module", params=[*AGENT_FOLDERS, "export", "archive"])
def installed(request, repository, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    git("init", cwd=project)
    if request.param == "export":
        command = re.search(r"^git -C CLONE .*\$PWD.*", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)[0]
        words = [word.replace("CLONE", str(repository)).replace("$PWD", str(project)) for word in shlex.split(command)]
        git(*words[1:], cwd=project)
        return project / AGENT_FOLDERS["claude-code"] / NAME
    if request.param == "archive":
        git("archive", f"--prefix={NAME}/", "--output", project / "skill.zip", "HEAD", cwd=repository)
        with zipfile.ZipFile(project / "skill.zip") as archive:
            archive.extractall(project)
        return project / NAME
    add = [SKILLS_CLI, "add", repository.as_uri(), "--skill", NAME, "--agent", request.param, "--yes"]
    # Parallel npx runs would race to unpack the package in a shared cache.
    cache = str(tmp_path_factory.getbasetemp() / "npm")
    run(require("npx"), "--yes", *add, cwd=project, DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", npm_config_cache=cache)
    return project / AGENT_FOLDERS[request.param] / NAME


def test_install_holds_every_file_unchanged(installed, shipped):
    copy = contents(installed)
    assert sorted(copy) == sorted(shipped)
    assert [name for name in shipped if copy[name] != shipped[name]] == []


def test_the_users_repository_records_the_files_and_not_a_link(installed, shipped):
    git("add", "--force", installed.name, cwd=installed.parent)
    listed = git("ls-files", "-z", installed.name, cwd=installed.parent)
    assert set(filter(None, listed.split("\0"))) == {f"{NAME}/{name}" for name in shipped}


def test_installed_copy_is_a_valid_skill(installed):
    if sys.version_info < (3, 11):
        pytest.skip("the validator needs Python 3.11")
    require("skills_ref")
    from skills_ref import validate

    assert validate(installed) == []


def test_installed_copy_labels_a_trace_from_another_folder_without_site_packages(installed, tmp_path):
    def script(name, *arguments):
        run(sys.executable, "-B", "-E", "-S", installed / "scripts" / name, *arguments, cwd=tmp_path)

    shutil.copy(installed / SAMPLE, tmp_path)
    script("add_layer_track.py", "--trace", "sample.trace.json.gz", "--max-gpu-lanes", "10", "--html", "layers.html")
    script("compact_gpu_tracks.py", "--restore", "--trace", "sample.layers.trace.json.gz", "--output", "back.json")
    script("serve_local_trace.py", "--help")

    events = json.loads(gzip.decompress((tmp_path / "sample.layers.trace.json.gz").read_bytes()))["traceEvents"]
    assert {"L0", "L1"} <= {event["name"] for event in events if event.get("cat") == "layer_guide"}
    assert "sample.trace.json.gz" in (tmp_path / "layers.html").read_text(encoding="utf-8")
    assert (tmp_path / "back.json").read_bytes() == gzip.decompress((ROOT / SAMPLE).read_bytes())


def test_tree_is_under_three_mebibytes(shipped):
    assert sum(map(len, shipped.values())) < 3 * 2**20


def test_top_level_holds_only_the_skill_layout(shipped):
    assert {name.split("/")[0] for name in shipped if not name.startswith(".")} == TOP_LEVEL


def test_there_is_one_skill_file_of_at_most_1000_words(shipped):
    assert [name for name in shipped if Path(name).name.lower() == "skill.md"] == ["SKILL.md"]
    assert len(shipped["SKILL.md"].split()) <= 1000


def test_skill_file_has_nothing_that_claude_code_would_substitute(shipped):
    assert re.findall(rb"\$(?:\d|ARGUMENTS)", shipped["SKILL.md"]) == []


def test_codex_interface_is_complete(shipped):
    interface = dict(re.findall(r'^  (\w+): "(.+)"$', shipped["agents/openai.yaml"].decode(), re.M))
    assert set(interface) == {"display_name", "short_description", "default_prompt"}
    assert 25 <= len(interface["short_description"]) <= 64
    assert f"${NAME}" in interface["default_prompt"]
