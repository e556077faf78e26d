"""Files that are cut, corrupt or no worker's trace are named for what they are; --salvage takes what is whole."""

import gzip
import hashlib
import os
import random
import re
import zlib

import pytest

from layertrack.errors import LayerTrackError
from layertrack.trace.indexer import read_index
from support.faults import document, frame, kernel
from support.product import (
    COMPACT,
    LABEL,
    compact,
    compact_view,
    document_of,
    guides_of,
    label,
    labelled_view,
    report_of,
    run,
)
from support.reading import FIXTURES, error_from, kernels_in, saved, scoped_bytes
from synthetic import Capture, Model, generate, judge, read_events

# The cause, then the next step.
SAID = {
    "ambiguous-quotes.json": "corrupt at byte.*guess.*--salvage",
    "archive.tar.gz": "tar archive.*Unpack",
    "archive.zip": "archive.*Unpack",
    "ascend.json": "Ascend.*not supported.*Pass",
    "compressed.json.xz": "xz.*Unpack",
    "empty.json": "empty.*capture again",
    "gzipped-twice.json.gz": "gzipped twice.*gunzip",
    "lfs-pointer.json": "Git LFS pointer.*git lfs pull",
    "list-of-records.json": "no traceEvents.*Pass",
    "memory-snapshot.pickle": "pickle.*Pass",
    "model-config.json": "no traceEvents.*Pass",
    "mtia.json": "MTIA.*not supported.*Pass",
    "no-events.json": "no traceEvents.*Pass",
    "nsight.nsys-rep": "Nsight report.*Pass",
    "nsight.sqlite": "SQLite.*Nsight.*Pass",
    "perfetto.pftrace": "protobuf.*Perfetto.*Pass",
    "truncated.json": "truncated.*byte 200.*--salvage",
    "truncated.json.gz": "gzip data is truncated.*byte.*--salvage",
    "two-documents.json": "corrupt at byte.*more after the end.*--salvage",
    "two-writers.json": "corrupt at byte.*--salvage",
    "utf-16-without-mark.json": "UTF-16.*UTF-8",
    "utf-16.json": "UTF-16.*UTF-8",
    "vllm-front-end.json": "front-end trace.*Pass a worker's trace",
    "web-page.json": "web page.*Download",
    "wrong-checksum.json.gz": "corrupt.*checksum.*again",
}
EVENTS = [
    kernel(0),
    kernel(1, name='"模型 \\"q\\"}, {"'.encode(), note=rb'"\"a\"}}]"'),
    kernel(2, name=b'"a "b" \\m"', note=b"[inf, true, -1.5e3]"),
    kernel(3),
]


def test_every_invalid_fixture_is_tested():
    assert {path.name for path in (FIXTURES / "invalid").iterdir()} == set(SAID)


@pytest.mark.parametrize("script", [LABEL, COMPACT])
@pytest.mark.parametrize("name", SAID)
def test_a_wrong_file_is_named_by_its_content(tmp_path, script, name):
    source = saved(tmp_path, (FIXTURES / "invalid" / name).read_bytes(), "trace.json")
    assert re.search(SAID[name], error_from(script, source))
    summary = run(script, source, "--json").summary
    assert summary["status"] == "error"
    assert re.search(SAID[name], summary["message"])


@pytest.mark.parametrize("length", [*b"[{ \n\t\r", 200])
def test_a_protobuf_whose_first_length_looks_like_json(tmp_path, length):
    packet = b"\x32\x08\x0a\x06\x08\x06\x10\x80\x80\x01".ljust(length, b"\x01")
    assert "protobuf" in error_from(LABEL, saved(tmp_path, b"\n" + bytes([length]) + packet))


def test_a_trace_with_guides_is_not_labelled_again(tmp_path):
    assert re.search(
        "already has layer guides.*--restore", error_from(LABEL, labelled_view(saved(tmp_path, scoped_bytes())))
    )


@pytest.mark.parametrize("script", [LABEL, COMPACT])
def test_a_missing_file(tmp_path, script):
    assert "does not exist" in error_from(script, tmp_path / "absent.json")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "Save it to a file" in error_from(COMPACT, tmp_path / "pipe")


def test_truncation_at_every_length_is_named_and_salvaged(tmp_path):
    data = document(*EVENTS, before=b'"schemaVersion": 1, ', after=b', "traceName": "t"').rstrip()
    ends = [data.index(event) + len(event) for event in EVENTS]
    for length in range(1, len(data)):
        source = saved(tmp_path, data[:length])
        whole = sum(end <= length for end in ends)
        with pytest.raises(LayerTrackError, match=f"truncated: .* byte {length:,}\\.") as caught:
            read_index(source)
        assert ("--salvage" in str(caught.value)) == bool(whole)
        if whole:
            assert len(read_index(source, salvage=True).gpus[0].work) == whole, length


def test_a_bare_list_cut_inside_an_event_is_not_closed_by_a_guess(tmp_path):
    last = kernel(1, note=rb'"say \"a\"}} and \"b\"}}]"')[:-1] + rb', "z": "\"c\"} d"}'
    for length in range(1, len(last)):
        source = saved(tmp_path, b"[" + kernel(0) + b",\n" + last[:length])
        with pytest.raises(LayerTrackError, match="truncated"):
            read_index(source)


def test_gzip_cut_at_every_length_is_named(tmp_path):
    packed = gzip.compress(document(*EVENTS), mtime=0)
    for length in range(2, len(packed)):
        source = saved(tmp_path, packed[:length])
        with pytest.raises(LayerTrackError, match=f"gzip data is truncated: it stops at byte {length},"):
            read_index(source)


def test_no_flipped_gzip_bit_goes_unnoticed(tmp_path):
    data = document(*EVENTS)
    packed, rng = gzip.compress(data, mtime=0), random.Random(1)
    for at in range(10, len(packed)):
        flipped = packed[:at] + bytes([packed[at] ^ 1 << rng.randrange(8)]) + packed[at + 1 :]
        try:
            zlib.decompress(flipped, 31)
        except zlib.error:
            source = saved(tmp_path, flipped)
            with pytest.raises(LayerTrackError, match=r"corrupt|truncated"):
                read_index(source)


def test_salvage_does_not_trust_data_that_fails_its_checksum(tmp_path):
    stored = gzip.compress(document(kernel(0), kernel(1)), compresslevel=0)
    assert "checksum" in error_from(COMPACT, saved(tmp_path, stored.replace(b"1010.125", b"1910.125")), "--salvage")


def test_the_place_of_corruption_is_exact_after_repairs_and_far_into_the_file(tmp_path):
    data = document(kernel(0, note=b"inf"), *map(frame, range(3000)), kernel(1, note=b"@"), kernel(2))
    assert f"corrupt at byte {data.index(b'@'):,}:" in error_from(COMPACT, saved(tmp_path, data))


def _cut_gzip(data, at):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(data[:at]) + packer.flush(zlib.Z_FULL_FLUSH)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, at: data[:at],
        lambda data, at: data[:at] + bytes(70_000),
        lambda data, at: data[:at] + data,
        _cut_gzip,
        lambda data, at: _cut_gzip(data, at) + b"\xff" * 99,
    ],
    ids=["cut", "cut-and-zero-filled", "second-writer", "cut-gzip", "corrupt-gzip"],
)
@pytest.mark.parametrize("cut_in", [kernel(1, note=b"inf"), frame(250)], ids=["kernel", "run-of-frames"])
def test_salvage_keeps_the_whole_events_and_says_so(tmp_path, damage, cut_in):
    events = [kernel(0, note=b"inf"), *map(frame, range(300)), kernel(1, note=b"inf"), kernel(2)]
    data = document(*events)
    source = saved(tmp_path, damage(data, data.index(cut_in) + len(cut_in) - 1))
    assert "--salvage" in error_from(COMPACT, source)
    view = source.with_name("view.json")
    said = compact(source, "--salvage", "--output", view).succeeded().stdout
    assert sum(event["ph"] == "X" for event in document_of(view)["traceEvents"]) == events.index(cut_in)
    report = report_of(view)
    assert (report["partial"], report["restorable"]) == (True, False)
    assert report["source_sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    assert "partial" in said.lower()
    assert "not restorable" in error_from(COMPACT, view, "--restore")


def test_salvage_of_a_sound_file_is_an_ordinary_run(tmp_path):
    report = report_of(compact_view(saved(tmp_path, document(*EVENTS)), "--salvage"))
    assert (report["partial"], report["restorable"]) == (False, True)


def test_salvage_after_the_events_keeps_them_all(tmp_path):
    view = compact_view(saved(tmp_path, document(*EVENTS, after=b', "traceName": "cut')[:-2]), "--salvage")
    assert len(kernels_in(document_of(view))) == len(EVENTS)


@pytest.mark.parametrize("order", ["as-written", "by-time"])
def test_salvage_gives_no_wrong_label_wherever_the_cut_falls(tmp_path, order):
    trace = generate(Model(depth=4), Capture(passes=("eager",) * 3, cpu_ops=False, flows=False), seed=2)
    if order == "by-time":
        trace.events.sort(key=lambda event: event.get("ts", 0))
    data, labelled = trace.text().encode(), 0
    for length in range(len(data) // 24, len(data), len(data) // 24):
        source = saved(tmp_path, data[:length])
        view = source.with_name("view.json")
        done = label(source, "--salvage", "--output", view, "--json")
        assert "internal fault" not in done.stderr
        if done.code == 0 and done.summary["stacks"][0]["time_base"] == "gpu":
            assert done.summary["partial"]
            assert not judge(trace, read_events(view)).faults, length
            assert len(guides_of(view)) % 4 == 0, length
            labelled += 1
    assert labelled
