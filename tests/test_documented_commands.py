"""Run what the README, SKILL.md and the manual tell people to run, so that they cannot drift from the scripts."""

import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from itertools import pairwise
from pathlib import Path

import pytest

from layertrack.cli import add, compact
from synthetic import Capture, Model, generate, generate_ranks

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "SKILL.md", ROOT / "evals" / "README.md", *sorted(ROOT.glob("references/*.md"))]
SAMPLE = "tests/fixtures/sample.trace.json.gz"


def commands(page):
    blocks = re.findall(r"^```(?:bash|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line)[1:] for line in lines if re.match(r'python3 "?(<skill-dir>/)?scripts/', line)]


@pytest.mark.parametrize(
    "name", ["README.md", "references/anchors.md", "references/steps.md", "references/interface.md"]
)
def test_commands_on_the_sample_succeed(tmp_path, name):
    (tmp_path / SAMPLE).parent.mkdir(parents=True)
    shutil.copy(ROOT / SAMPLE, tmp_path / SAMPLE)
    listed = commands(ROOT / name)
    assert listed
    for script, *flags in listed:
        subprocess.run([sys.executable, "-S", ROOT / script, *flags], cwd=tmp_path, check=True)
        written = [path for flag, path in pairwise(flags) if flag in ("--output", "--csv", "--markdown", "--svg")]
        assert "--check" in flags or min((tmp_path / path).stat().st_size for path in written)


def test_the_skills_workflow_runs_from_another_folder(tmp_path):
    generate(Model(depth=6), Capture(), seed=1).write(tmp_path / "TP-0.trace.json.gz")
    generate(Model(depth=6, head_norms=True), Capture(), seed=2).write(tmp_path / "before.json.gz")
    (tmp_path / "ranks").mkdir()
    for rank, trace in enumerate(generate_ranks(Model(depth=6, communication=True), Capture())):
        trace.write(tmp_path / "ranks" / f"TP-{rank}.trace.json.gz")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"num_hidden_layers": 6}')
    values = {"TRACE": "TP-0.trace.json.gz", "MODEL": "model", "OUTPUT": "TP-0.layers.trace.json.gz"}
    values |= {"AFTER": values["TRACE"], "BEFORE": "before.json.gz", "FOLDER": "ranks"}
    *writers, viewer = (
        [sys.executable, *(values.get(word, word.replace("<skill-dir>", str(ROOT))) for word in command)]
        for command in commands(ROOT / "SKILL.md")
    )
    for command in writers:
        subprocess.run(command, cwd=tmp_path, check=True)
    assert all((tmp_path / name).exists() for name in ("TP-0.compact.trace.json.gz", "diff.md", "diff.svg"))
    with subprocess.Popen(viewer, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(server.stdout.readline().strip()) as page:
                assert "TP-0" in page.read().decode()
        finally:
            server.terminate()


def test_every_flag_is_in_the_manual():
    manual = "".join(
        (ROOT / "references" / name).read_text(encoding="utf-8") for name in ("interface.md", "anchors.md")
    )
    flags = {
        flag for script in (add, compact) for flag in re.findall(r"--[a-z-]+", script.build_parser().format_usage())
    }
    assert len(flags) > 20
    assert {flag for flag in flags if f"`{flag}" not in manual} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
