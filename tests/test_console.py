"""Paths, consoles and terminals as people have them."""

import io
import itertools
import json
import os
import subprocess
import sys
import time

import pytest

from layertrack.cli import add
from support.faults import document, kernel
from support.product import COMPACT, LABEL, command_line, guides_of, label, labelled_view, report_of, restored, spawn
from support.reading import DEPTH, error_from, names_beside, saved, scoped_bytes

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"
ASCII_CONSOLE = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def with_layers_named(name):
    return scoped_bytes().replace(b"DecoderLayer", json.dumps(name, ensure_ascii=False)[1:-1].encode())


@pytest.mark.parametrize("env", [ASCII_CONSOLE, {"PYTHONIOENCODING": "cp1252"}], ids=["ascii", "cp1252"])
def test_spaces_and_other_scripts_in_paths_and_names(tmp_path, env):
    folder = tmp_path / "my traces [é] 模型"
    folder.mkdir()
    source = saved(folder, with_layers_named("解码层"), "run 1 — 测试.json")
    table, page = source.with_name("表.csv"), source.with_name("页.html")
    done = spawn(LABEL, source, "--csv", table, "--html", page, env=env).succeeded()
    view = source.with_name("run 1 — 测试.layers.trace.json")
    assert "\\u89e3" in done.stdout
    assert {guide["args"]["stack"] for guide in guides_of(view)} == {"解码层"}
    assert all("解码层" in path.read_text(encoding="utf-8") for path in (table, page))
    assert report_of(view)["restorable"]
    assert restored(view) == source.read_bytes()
    again = spawn(LABEL, source, "--json", env=env)
    assert (again.code, again.summary["status"]) == (2, "error")
    assert "Traceback" not in again.stderr


def test_a_flag_that_is_not_utf8_still_gives_a_utf8_view(tmp_path):
    anchor = ["--anchor-regex", "attn|flash|fmha", "--anchor-offset", 0, "--num-layers", DEPTH, "--trust-anchor"]
    view = labelled_view(saved(tmp_path, scoped_bytes()), *anchor, "--evidence", "test", "--phase", "d\udce9code")
    assert {guide["args"]["phase"] for guide in guides_of(view)} == {"d?code"}


@pytest.mark.parametrize("flags", [[], ["--check"], ["--json"]], ids=" ".join)
def test_names_cannot_drive_the_terminal(tmp_path, flags):
    said = label(saved(tmp_path, with_layers_named(f"Block{ESCAPES}")), *flags).succeeded().stdout
    assert "Block" in said
    assert not set(said) & set("\x1b\x07\x9b\r\u202e")


def test_nor_can_names_in_a_refusal(tmp_path):
    clashing = (kernel(n, json.dumps(f"k{ESCAPES}").encode()).replace(b"5.5", b"50") for n in range(2))
    said = error_from(COMPACT, saved(tmp_path, document(*clashing)), "--max-gpu-lanes", 1, code=3)
    assert "stream 7: k" in said
    assert not set(said) & set("\x1b\x07\x9b\r\u202e")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("screen", "seconds_a_step", "shown"),
    [(Terminal, 1, True), (Terminal, 0, False), (io.StringIO, 1, False)],
    ids=["long-run", "short-run", "no-terminal"],
)
def test_progress(tmp_path, monkeypatch, screen, seconds_a_step, shown):
    source, stderr = saved(tmp_path, scoped_bytes()), screen()
    monkeypatch.setattr(time, "monotonic", itertools.count(0, seconds_a_step).__next__)
    label_trace = add.label_trace

    def on_this_screen(options):
        sys.stderr = stderr  # the runner puts the real one back
        return label_trace(options)

    monkeypatch.setattr(add, "label_trace", on_this_screen)
    assert label(source, "--json").succeeded().summary["status"] == "labelled"
    drawn = [line for line in stderr.getvalue().split("\r") if line]
    assert {line.split()[0] for line in drawn if line.strip()} == (
        {"Reading", "Writing", "Checking"} if shown else set()
    )
    assert not shown or drawn[-1].isspace()


@pytest.mark.parametrize(
    ("flags", "code"), [([], 0), (["--check", "--num-layers", 9], 3), (["--json", "--num-layers", 9], 3)]
)
def test_a_reader_that_has_gone_changes_no_exit_code(tmp_path, flags, code):
    source = saved(tmp_path, scoped_bytes())
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command_line(LABEL, source, *flags), stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == code
    assert "Traceback" not in done.stderr
    assert len(names_beside(source)) == (1 if code else 3)
