"""--restore gives back the source's bytes or says why not, and the self-check can fail."""

import gzip
import hashlib
import itertools
import json
import random

import pytest

from layertrack.cli import job
from layertrack.trace import edits, patch, rewrite
from support.faults import document, kernel
from support.product import (
    COMPACT,
    LABEL,
    compact,
    compact_view,
    document_of,
    events_of,
    guides_of,
    labelled_view,
    plain_bytes,
    report_of,
    restored,
    run,
)
from support.reading import FIXTURES, error_from, kernels_in, names_beside, saved, scoped_bytes
from synthetic import random_case

ORIGIN = "_compact_gpu_track"
FORMS = [
    bytes,
    lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    lambda data: json.dumps(json.loads(data), sort_keys=True, separators=(",", ":")).encode(),
    lambda data: json.dumps(json.loads(data)["traceEvents"], indent="\t").encode(),
    lambda data: data[data.index(b"[", data.index(b'"traceEvents"')) : data.rindex(b"]")] + b",",
    lambda data: data.replace(b'"stream":', b'"rate": inf, "path": "C:\\my\xff", "group": , "stream":'),
]


def recorded(event):
    """An event as the source had it, by its own account."""
    args = dict(event.get("args", {}))
    origin = args.pop(ORIGIN, event)
    return {**event, "tid": origin.get("tid"), "args": args}


@pytest.mark.parametrize("seed", range(18))
def test_restore_is_exact_for_random_traces_and_forms(tmp_path, seed):
    rng, case = random.Random(seed), random_case(seed)
    data = FORMS[seed % len(FORMS)](case.trace.text().encode())
    source = saved(tmp_path, gzip.compress(data, 1) if rng.random() < 0.5 else data, case.file_name)
    view = source.with_name(rng.choice(["view.json", "view.json.gz"]))
    flags = ["--output", view, *rng.choice([[], ["--max-gpu-lanes", 32]])]
    done = run(LABEL, source, *flags, *case.flags)
    if done.code == 3:
        done = run(COMPACT, source, "--output", view, "--max-gpu-lanes", 32)
    done.succeeded()
    assert view.read_bytes().startswith(b"\x1f\x8b") == (view.suffix == ".gz")
    assert restored(view) == data
    assert report_of(view)["source_sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    events = events_of(view)
    if seed % len(FORMS) in (0, 1, 4):  # the forms that keep every digit and arg
        assert list(map(recorded, events[: len(case.trace.events)])) == list(map(recorded, case.trace.events))


def test_more_splices_than_one_block_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(patch, "_BLOCK_SPLICES", 7)
    data = document(*(kernel(n, note=b"inf") for n in range(21)))
    view = compact_view(saved(tmp_path, data))
    assert [len(blocks) > 1 for blocks in document_of(view)["layer_track"]["undo"]] == [True, True]
    assert restored(view) == data


def test_more_added_events_than_one_block_holds(tmp_path, monkeypatch):
    usual = labelled_view(saved(tmp_path, scoped_bytes()))
    monkeypatch.setattr(edits, "_ADDED_IN_A_BLOCK", 2)
    view = labelled_view(saved(tmp_path, scoped_bytes()))
    assert events_of(view) == events_of(usual)
    assert restored(view) == scoped_bytes()


def test_a_view_of_a_view_restores_one_step_at_a_time(tmp_path):
    first = labelled_view(saved(tmp_path, scoped_bytes()), "--max-gpu-lanes", 4, name="first.json")
    second = compact_view(first, name="second.json.gz")
    third = compact_view(second, name="third.json")
    assert [guide["name"] for guide in guides_of(third)] == ["L0", "L1", "L2", "L3"]
    assert [e["args"] for e in kernels_in(document_of(third))] == [e["args"] for e in kernels_in(document_of(first))]
    assert restored(third) == plain_bytes(second)
    assert restored(second) == first.read_bytes()
    assert restored(first) == scoped_bytes()


def test_a_view_may_be_gzipped_and_renamed_afterwards(tmp_path):
    view = compact_view(saved(tmp_path, scoped_bytes()))
    assert restored(saved(tmp_path, gzip.compress(view.read_bytes()), "download")) == scoped_bytes()


def test_default_names(tmp_path):
    source = saved(tmp_path, gzip.compress(scoped_bytes()), "TP-0.pt.trace.json.gz")
    run(LABEL, source).succeeded()
    view = source.with_name("TP-0.layers.trace.json.gz")
    summary = compact(view, "--restore", "--json").succeeded().summary
    assert summary["sha256"] == hashlib.sha256(scoped_bytes()).hexdigest()
    assert source.with_name("TP-0.restored.trace.json").read_bytes() == scoped_bytes()
    assert names_beside(source) == sorted(
        [source.name, view.name, f"{view.name}.layers.json", "TP-0.restored.trace.json"]
    )


def test_a_format_1_view_restores_in_every_release(tmp_path):
    """Never regenerate these two fixtures: people keep their views."""
    view = (FIXTURES / "format-1.view.json").read_bytes()
    assert json.loads(view)["layer_track"]["format"] == 1
    assert restored(saved(tmp_path, view)) == (FIXTURES / "format-1.source.json").read_bytes()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda view: view.replace(b"1010.125", b"1010.126"), "does not give the recorded hash"),
        (lambda view: view.replace(b"1010.125", b"1010.1255"), "cannot be read"),
        (lambda view: view.replace(b"\n", b"\r\n"), "cannot be read"),
        (lambda view: json.dumps(json.loads(view), indent=1).encode(), "does not end with a restore record"),
        (lambda view: view[:-9], "does not end with a restore record"),
        (lambda view: gzip.compress(view)[:-30], "cannot be read"),
        (lambda view: view.replace(b'"undo": [["', b'"undo": [["AAAA'), "is damaged"),
        (lambda view: view.replace(b'"record_offset": ', b'"record_offset": 999999999999999'), "cannot be read"),
        (lambda view: view.replace(b'"format": 1', b'"format": 2'), "newer release"),
        (lambda view: document(kernel()), "does not end with a restore record"),
        (lambda view: b"", "does not end with a restore record"),
    ],
)
def test_a_changed_view_is_refused(tmp_path, change, said):
    view = saved(tmp_path, change((FIXTURES / "format-1.view.json").read_bytes()))
    assert said in error_from(COMPACT, view, "--restore")


@pytest.mark.parametrize("flags", [["--drop-python"], ["--keep-passes", "0"]], ids=" ".join)
def test_a_smaller_view_is_refused(tmp_path, flags):
    view = labelled_view(saved(tmp_path, scoped_bytes()), *flags)
    assert "not restorable" in error_from(COMPACT, view, "--restore")


@pytest.mark.parametrize("flags", [[], ["--output", "view.json.gz"], ["--drop-python"]], ids=" ".join)
@pytest.mark.parametrize(
    "spoil", [lambda piece: piece.replace(b'"dur"', b'"dup"', 1), lambda piece: piece[1:]], ids=["changed", "lost"]
)
def test_the_self_check_catches_a_wrong_writer(tmp_path, monkeypatch, flags, spoil):
    edited, source = rewrite._edited, saved(tmp_path, scoped_bytes())
    monkeypatch.setattr(rewrite, "_edited", lambda *arguments: map(spoil, edited(*arguments)))
    monkeypatch.chdir(source.parent)
    assert "self-check failed" in error_from(LABEL, source, *flags)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:999],
        lambda data: data.replace(b"cudaLaunch", b"cudaLunch_"),
        lambda data: b" " * 77 + data,
        lambda data: data + b" ",
    ],
    ids=["shorter", "same-size", "shifted", "longer"],
)
@pytest.mark.parametrize(
    ("script", "flags", "sound_reads"),
    [(COMPACT, [], 0), (COMPACT, ["--salvage"], 0), (LABEL, ["--drop-python"], 0), (LABEL, ["--drop-python"], 1)],
    ids=["whole", "salvaged", "before-cropping", "after-cropping"],
)
def test_a_source_that_changes_between_reads_gives_no_view(tmp_path, monkeypatch, change, script, flags, sound_reads):
    data = scoped_bytes()[: -300 if "--salvage" in flags else None]
    chunks, source, reads = rewrite.plain_chunks, saved(tmp_path, data), itertools.count()

    def change_then_read(*arguments, **options):
        if next(reads) == sound_reads:
            source.write_bytes(change(data))
        return chunks(*arguments, **options)

    monkeypatch.setattr(rewrite, "plain_chunks", change_then_read)
    if "--salvage" in flags and change(data).startswith(data):  # its writer went on, and what was read still holds
        run(script, source, *flags).succeeded()
    else:
        assert "changed while it was being read" in error_from(script, source, *flags)


def test_the_self_check_reads_the_record_from_the_file(tmp_path, monkeypatch):
    write_view = job.write_view

    def spoil_the_record(index, base, edits, write):
        return write_view(index, base, edits, lambda data: write(data.replace(b'"sha256": "', b'"sha256": "0')))

    monkeypatch.setattr(job, "write_view", spoil_the_record)
    assert "self-check failed" in error_from(COMPACT, saved(tmp_path, scoped_bytes()))
