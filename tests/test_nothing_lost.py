"""A run that fails or is stopped leaves nothing, and no run harms a file that is already there."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from layertrack.cli import console
from layertrack.trace import publish
from support.product import (
    COMPACT,
    LABEL,
    SCRIPTS,
    command_line,
    compact_view,
    guides_of,
    label,
    report_of,
    restored,
    spawn,
)
from support.reading import DEPTH, error_from, names_beside, saved, scoped_bytes

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
OUTPUTS = ["view.json", "view.json.layers.json", "table.csv", "page.html"]
# The real command, held still once its view is written but not yet published.
PAUSED_RUN = """
import signal, sys
from layertrack.cli import add, job
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
check = job._self_check
def pause(*arguments):
    print("paused", flush=True)
    sys.stdin.readline()
    check(*arguments)
job._self_check = pause
sys.exit(add.main(sys.argv[1:]))
"""


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path, scoped_bytes())


def all_outputs(source):
    view, _, table, page = map(source.with_name, OUTPUTS)
    return ["--output", view, "--csv", table, "--html", page]


def paused_run(source, *flags):
    command = [sys.executable, "-c", PAUSED_RUN, "--trace", source, "--output", source.with_name("view.json"), *flags]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(SCRIPTS)}, text=True, **pipes)
    assert process.stdout.readline() == "paused\n", process.stderr.read()
    assert any(name.endswith(".part") for name in names_beside(source))
    return process


def without_hard_links(monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)


@posix_only
@pytest.mark.parametrize("output", ["view.json", "view.json.gz"])
def test_a_full_disk_leaves_nothing_and_a_retry_works(source, output):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    flags = ["--output", source.with_name(output)]
    done = spawn(LABEL, source, *flags, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert (done.code, names_beside(source)) == (2, [source.name])
    assert "cannot write" in done.stderr
    assert "Free some space" in done.stderr
    label(source, *flags).succeeded()


@pytest.mark.parametrize("failing", OUTPUTS)
@pytest.mark.parametrize("step", ["write", "publish"])
def test_if_one_file_fails_none_appears(source, monkeypatch, failing, step):
    open_file = Path.open

    def open_or_fail(path, mode="r", *arguments, **options):
        is_failing = path.name == failing if step == "publish" else path.name.rsplit(".", 2)[0] == f".{failing}"
        if is_failing and "x" in mode:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, mode, *arguments, **options)

    without_hard_links(monkeypatch)
    monkeypatch.setattr(Path, "open", open_or_fail)
    assert "No space left" in error_from(LABEL, source, *all_outputs(source))


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("last", OUTPUTS)
def test_an_interrupt_while_publishing_takes_back_what_has_appeared(source, monkeypatch, last, hard_links):
    claim = publish._claim

    def claim_then_interrupt(draft, target):
        claim(draft, target)
        if target.name == last:
            raise KeyboardInterrupt

    if not hard_links:
        without_hard_links(monkeypatch)
    monkeypatch.setattr(publish, "_claim", claim_then_interrupt)
    assert "Interrupted" in error_from(LABEL, source, *all_outputs(source), code=130)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_stopped_run_leaves_nothing(source, name):
    with paused_run(source) as process:
        process.send_signal(getattr(signal, name))
        said = process.stderr.read()
    assert (process.returncode, names_beside(source)) == (130, [source.name])
    assert said.startswith("Interrupted")


def test_a_killed_run_leaves_no_final_name_and_a_retry_works(source):
    with paused_run(source) as process:
        process.kill()
    assert [name for name in names_beside(source) if not name.startswith(".")] == [source.name]
    label(source, "--output", source.with_name("view.json")).succeeded()
    assert restored(source.with_name("view.json")) == scoped_bytes()


def test_the_loser_of_a_race_leaves_the_winner_whole(source):
    view = source.with_name("view.json")
    with paused_run(source, "--max-gpu-lanes", "4") as slower:
        label(source, "--output", view).succeeded()
        winner = view.read_bytes()
        _, said = slower.communicate("\n")
    assert slower.returncode == 2
    assert "already exists" in said
    assert (view.read_bytes(), report_of(view)["compact_view"]) == (winner, False)
    assert names_beside(source) == [source.name, *OUTPUTS[:2]]


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("taken", OUTPUTS)
def test_a_name_taken_at_the_last_moment_is_not_overwritten(source, monkeypatch, taken, hard_links):
    claim = publish._claim

    def lose_the_race(draft, target):
        if target.name == taken:
            target.write_text("theirs")
        claim(draft, target)

    if not hard_links:
        without_hard_links(monkeypatch)
    monkeypatch.setattr(publish, "_claim", lose_the_race)
    assert label(source, *all_outputs(source)).code == 2
    assert names_beside(source) == sorted([source.name, taken])
    assert source.with_name(taken).read_text() == "theirs"


def test_a_file_system_without_hard_links(source, monkeypatch):
    without_hard_links(monkeypatch)
    label(source, *all_outputs(source)).succeeded()
    assert names_beside(source) == sorted([source.name, *OUTPUTS])
    assert len(guides_of(source.with_name("view.json"))) == DEPTH


@pytest.mark.parametrize("taken", OUTPUTS)
def test_an_existing_file_is_never_overwritten(source, taken):
    source.with_name(taken).write_text("mine")
    assert f"{taken} already exists" in error_from(LABEL, source, *all_outputs(source))
    assert source.with_name(taken).read_text() == "mine"


@pytest.mark.parametrize("flags", [[], ["--restore"]], ids=["compact", "restore"])
def test_the_source_is_not_a_free_name(source, flags):
    view = compact_view(source)
    before = view.read_bytes()
    assert "already exists" in error_from(COMPACT, view, "--output", view, *flags)
    assert view.read_bytes() == before


@posix_only
def test_a_dangling_link_is_not_written_through(source):
    source.with_name("view.json").symlink_to(source.with_name("elsewhere"))
    assert "already exists" in error_from(LABEL, source, "--output", source.with_name("view.json"))


def test_outputs_that_cannot_be_made(source):
    view = source.with_name("view.json")
    assert "does not exist" in error_from(LABEL, source, "--output", source.with_name("absent") / "view.json")
    assert "own name" in error_from(LABEL, source, "--output", view, "--csv", view)
    assert "path" in error_from(LABEL, source, "--output", source.with_name("v" * 250))  # the report's name is too long


def test_the_source_is_only_ever_opened_for_reading(source):
    watch = (
        "import os, sys; from layertrack.cli import add; "
        "sys.addaudithook(lambda name, args: name == 'open' and str(args[0]) == sys.argv[2] and "
        "print('write' if args[2] & (os.O_WRONLY | os.O_RDWR) else 'read', file=sys.stderr)); sys.exit(add.main())"
    )
    source.chmod(0o444)
    before = source.stat().st_mtime_ns
    command = [sys.executable, "-c", watch, "--trace", source, "--max-gpu-lanes", "4"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(SCRIPTS)}, capture_output=True, text=True)
    assert (done.returncode, set(done.stderr.split())) == (0, {"read"})
    assert (source.read_bytes(), source.stat().st_mtime_ns) == (scoped_bytes(), before)


def test_no_reader_outlives_a_failed_run(tmp_path):
    """On Windows its open file could not be removed."""
    before = set(threading.enumerate())
    error_from(COMPACT, saved(tmp_path, b'{"traceEvents": [@' + b" " * (8 << 20)))
    assert set(threading.enumerate()) <= before


@posix_only
@pytest.mark.parametrize(("mode", "wanted"), [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o644, 0o644)])
def test_no_output_is_more_readable_than_its_source(source, mode, wanted):
    source.chmod(mode)
    spawn(LABEL, source, *all_outputs(source), umask=0o022).succeeded()
    spawn(COMPACT, source.with_name("view.json"), "--restore", umask=0o022).succeeded()
    outputs = [path for path in source.parent.iterdir() if path != source]
    assert [path.stat().st_mode & 0o777 for path in outputs] == [wanted] * 5


@posix_only
@pytest.mark.parametrize("private", ["--trace", "--compare"])
def test_a_folder_and_a_base_are_sources_too(tmp_path, private):
    sources = {"--trace": saved(tmp_path, scoped_bytes(), "TP-0.json"), "--compare": saved(tmp_path, scoped_bytes())}
    sources[private].chmod(0o600)
    (views := tmp_path / "views").mkdir()
    spawn(
        LABEL, sources["--trace"].parent, "--compare", sources["--compare"], "--output", views, umask=0o022
    ).succeeded()
    assert {path.stat().st_mode & 0o777 for path in views.iterdir()} == {0o600}


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file to any group")
def test_another_group_does_not_gain_the_right_to_read(source):
    os.chown(source, -1, os.getegid() + 1)
    source.chmod(0o640)
    spawn(LABEL, source, "--output", source.with_name("view.json"), umask=0o022).succeeded()
    assert source.with_name("view.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_json_that_cannot_be_written_fails_the_run(source):
    with open("/dev/full", "w") as full:
        done = subprocess.run(command_line(LABEL, source, "--json"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, names_beside(source)) == (2, [source.name])
    assert "cannot write the JSON" in done.stderr


def test_an_interrupt_after_publishing_takes_the_files_back(source, monkeypatch):
    def interrupt(lines):
        assert len(names_beside(source)) == 1 + len(OUTPUTS)
        raise KeyboardInterrupt

    monkeypatch.setattr(console, "say_lines", interrupt)
    assert "Interrupted" in error_from(LABEL, source, *all_outputs(source), code=130)


@posix_only
def test_a_signal_after_the_summary_changes_nothing(source):
    late = "import os, sys; from layertrack.cli import add; code = add.main(); os.kill(os.getpid(), 15); sys.exit(code)"
    command = [sys.executable, "-c", late, "--trace", source]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(SCRIPTS)}, capture_output=True)
    assert (done.returncode, len(names_beside(source))) == (0, 3)


def test_a_config_past_the_size_limit_is_called_that(source, tmp_path_factory):
    config = tmp_path_factory.mktemp("model") / "config.json"
    config.write_text(f'{{"num_hidden_layers": {DEPTH}, "notes": "{"x" * (16 << 20)}"}}')
    assert "over the limit of 16 MiB" in error_from(LABEL, source, "--config", config)


def test_a_second_base_is_not_dropped_in_silence(source):
    assert "there is one base" in error_from(LABEL, source, "--compare", source, "--compare", source)
