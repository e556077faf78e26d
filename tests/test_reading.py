"""Sound files in any form, odd events, impossible times, and the limits."""

import gzip
import itertools
import json
import re
import tempfile
import tracemalloc
from decimal import Decimal

import pytest

from layertrack.trace import spool
from layertrack.trace.mend import MAX_NESTING, MAX_REPAIRS
from layertrack.trace.scanner import MAX_VALUE_BYTES
from support.faults import FAULTS, document, frame, kernel
from support.product import (
    COMPACT,
    compact_view,
    document_of,
    events_of,
    guides_of,
    label,
    labelled_view,
    plain_bytes,
    report_of,
    restored,
)
from support.reading import DEPTH, FIXTURES, compacted, error_from, kernels_in, saved, scoped_bytes
from synthetic import Capture, Model, generate

FORMS = {
    "bare-list.json": {},
    "bare-list-left-open.json": {"list left open": 1, "stray comma": 1},
    "byte-order-mark.json": {"byte order mark": 1},
    "crlf.json": {},
    "entries-that-are-no-events.json": {"entry that is no event": 3},
    "float-ids.json": {},
    "gzip-named-json.json": {},
    "metadata-last.json": {},
    "plain-named-gz.json.gz": {},
    "stray-commas.json": {"stray comma": 4},
    "string-times.json": {},
    "two-gzip-members.json.gz": {},
}
ORIGIN = "_compact_gpu_track"


def with_events(*events):
    return scoped_bytes().replace(b'"traceEvents": [', b'"traceEvents": [' + b"".join(e + b",\n" for e in events))


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def spans(view):
    return [(guide["name"], guide["ts"], guide["dur"]) for guide in guides_of(view)]


@pytest.fixture(scope="module")
def clean_spans(tmp_path_factory):
    found = spans(labelled_view(saved(tmp_path_factory.mktemp("clean"), scoped_bytes())))
    assert len(found) == DEPTH
    return found


def test_every_valid_fixture_is_tested():
    assert {path.name for path in (FIXTURES / "valid").iterdir()} == {*FORMS, *(f"{kind}.json" for kind in FAULTS)}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_file_reads_the_same(tmp_path, name):
    source = saved(tmp_path, (FIXTURES / "valid" / name).read_bytes(), name)
    view = compact_view(source)
    first, second = kernels_in(document_of(view))
    assert [Decimal(event["ts"]) for event in (first, second)] == [Decimal("1000.125"), Decimal("1010.125")]
    assert first["tid"] == second["tid"]
    assert [event["args"][ORIGIN]["tid"] for event in (first, second)] == [7, 8]
    assert report_of(view)["repairs"] == FORMS[name]
    assert restored(view) == plain_bytes(source)


def test_text_that_looks_like_an_event_is_not_one(tmp_path):
    as_text = json.dumps("}, " + kernel(5).decode() + ', {"traceEvents": [').encode()
    decoys = [
        frame(0, name=as_text),
        frame(1, note=kernel(6)),
        kernel(0, name=as_text, note=b"[%b, %b]" % (kernel(7), kernel(8))),
    ]
    data = document(*decoys, kernel(1), before=b'"other": {"traceEvents": [%b]}, "text": %b, ' % (kernel(9), as_text))
    view, report = compacted(tmp_path, data)
    source = json.loads(data, parse_float=Decimal)
    assert report["gpus"][0]["events"] == 2
    assert view["other"] == source["other"]
    assert view["traceEvents"][:2] == source["traceEvents"][:2]
    assert view["traceEvents"][2]["args"] == source["traceEvents"][2]["args"] | {ORIGIN: {"pid": 0, "tid": 7}}


@pytest.mark.parametrize(
    "members",
    [
        ['"tid": 7', '"args": {"tid": 3, "args": {"tid": 4}}', '"name": "k"'],
        ['"tid": 7', '"args": {"a": 1}', '"name": "args"'],
        ['"tid": 7', '"args": {"a": "tid"}', '"name": "tid"'],
        ['"tid": 7', '"args": {"a": 1}', r'"name": "\"tid\": 5, \"args\": {\"b\": 1}"'],
        ['"tid": 7', '"args": {"a": 1}', '"extra": {"args": {"b": 1}}'],
        ['"tid": 7', '"extra": {"args": {"b": 1}}', '"name": "k<{lambda}>"'],
        ['"tid" :\n"stream 7"', '"args" : {\n}', '"name": "模型"'],
        ['"tid": 7', '"args": null'],
        ['"tid": -7', '"name": "k"'],
        ['"args": {"tid": 3}', '"name": "k"'],
        ['"extra": {"tid": 3}', '"name": "k"'],
        ['"tid": 7', r'"\u0061rgs": {"a": 1}'],
        [r'"t\u0069d": 7', r'"a\"tid": 3'],
    ],
    ids=lambda members: " ".join(members)[:60],
)
def test_a_move_changes_only_the_tid_and_adds_one_arg(tmp_path, members):
    orders = list(itertools.permutations([*members, '"ph": "X", "cat": "kernel", "pid": 0, "ts": %d, "dur": 1']))
    data = document(*(("{" + ", ".join(order) % (100 + 10 * n) + "}").encode() for n, order in enumerate(orders)))
    moved = kernels_in(compacted(tmp_path, data)[0])
    for before, after in zip(json.loads(data)["traceEvents"], moved, strict=True):
        args = (before.get("args") or {}) | {ORIGIN: {"pid": 0, "tid": before.get("tid", 0)}}
        assert after == before | {"tid": moved[0]["tid"], "args": args}
        assert after["tid"] != before.get("tid", 0)


def test_digits_that_a_float_would_lose_are_kept(tmp_path):
    event = kernel(0, note=b"[18446744073709551617, 1.10, 1E+2, -0.0]").replace(b"1000.125", b"1767225600123456.789")
    text = compact_view(saved(tmp_path, document(event))).read_bytes()
    assert b'"ts": 1767225600123456.789' in text
    assert b"[18446744073709551617, 1.10, 1E+2, -0.0]" in text


ODD_VALUES = [
    b"null",
    b"true",
    b'"text"',
    b'""',
    b"[1]",
    b'{"a": 1}',
    b"-1.5",
    b"1e400",
    b"9" * 400,
    b"9" * 400 + b".000",
]
ODD_SHAPES = [
    (b"X", b"kernel"), (b"X", b"gpu_user_annotation"), (b"X", b"cuda_sync"), (b"X", b"cuda_runtime"), (b"X", b"cpu_op"),
    (b"X", b"user_annotation"), (b"X", b"python_function"), (b"X", b"Trace"), (b"X", b"new"), (b"f", b"ac2g"),
    (b"s", b"fwdbwd"), (b"M", b"meta"), (b"i", b"kernel"),
]  # fmt: skip


@pytest.mark.parametrize("key", [b"ph", b"cat", b"name", b"pid", b"tid", b"ts", b"dur", b"id", b"args"])
def test_odd_events_never_fail_a_run_or_move_a_guide(tmp_path, clean_spans, key):
    for value in [*ODD_VALUES, None]:
        events = []
        for phase, category in ODD_SHAPES:
            fields = {
                b"ph": b'"%b"' % phase,
                b"cat": b'"%b"' % category,
                b"name": b'"odd"',
                b"pid": b"0",
                b"tid": b"55",
            }
            fields |= {b"ts": b"%d" % (clean_spans[0][1] - 5000), b"dur": b"1", b"id": b"1", b"args": b"{}", key: value}
            events.append(b"{%b}" % b", ".join(b'"%b": %b' % field for field in fields.items() if field[1]))
        data = with_events(*events, b"{}", b"null", b"7", b'"text"', b"[]")
        view = labelled_view(saved(tmp_path, data), "--max-gpu-lanes", 10)
        assert spans(view) == clean_spans, value
        assert restored(view) == data


@pytest.mark.parametrize(
    "times",
    [
        {"ts": 0, "dur": 0},
        {"ts": 0},
        {"ts": -5},
        {"dur": -3},
        {"dur": 2**64 // 1000},
        {"dur": 6 * 10**7},
        {"ts": 9 * 10**15},
    ],
    ids=str,
)
def test_impossible_times_are_kept_named_and_stretch_nothing(tmp_path, clean_spans, times):
    work = kernels_in(json.loads(scoped_bytes()))
    # Each shares a launch inside a layer, so it would stretch that layer's guide.
    bad = [json.dumps(work[len(work) // 3] | times | {"name": "bad", "tid": 20 + n}).encode() for n in range(12)]
    source = saved(tmp_path, with_events(*bad))
    view = source.with_name("view.json")
    done = label(source, "--output", view, "--max-gpu-lanes", 2).succeeded()
    assert spans(view) == clean_spans
    assert report_of(view)["gpus"][0]["implausible_events"] == 12
    assert "events with impossible times (12, such as bad" in done.stdout
    events = events_of(view)
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [rows[event["tid"]] for event in events if event["name"] == "bad"] == ["GPU events, bad times"] * 12


def test_a_clock_that_starts_at_zero_is_no_fault(tmp_path):
    _, report = compacted(tmp_path, document(kernel(0), kernel(1)).replace(b"1000.125", b"0").replace(b"1010.", b"10."))
    assert (report["gpus"][0]["events"], report["gpus"][0]["implausible_events"]) == (2, 0)


def test_a_guide_row_never_takes_a_stream_whose_id_is_a_float(tmp_path):
    data = with_events(b'{"ph": "i", "name": "mark", "pid": 0.0, "tid": 6.0, "ts": 5}')
    assert {guide["tid"] for guide in guides_of(labelled_view(saved(tmp_path, data)))} == {5}


@pytest.mark.parametrize("innermost", [b"1", b"inf"], ids=["sound", "mended"])
def test_nesting_is_read_up_to_its_limit(tmp_path, innermost):
    def nested(levels):  # the event and its args are two more
        return document(kernel(0), kernel(1, note=b"[" * (levels - 2) + innermost + b"]" * (levels - 2)), kernel(2))

    assert len(kernels_in(compacted(tmp_path, nested(MAX_NESTING))[0])) == 3
    for levels in (MAX_NESTING + 1, 200_000):
        assert f"nested more than {MAX_NESTING} levels" in error_from(COMPACT, saved(tmp_path, nested(levels)))


def test_brackets_in_a_string_are_not_nesting(tmp_path):
    (event,) = kernels_in(compacted(tmp_path, document(kernel(name=b'"%b"' % (b"[{" * MAX_NESTING))))[0])
    assert event["name"] == "[{" * MAX_NESTING


def test_escaped_quotes_do_not_hide_nesting(tmp_path):
    deep = b'["\\"", "\\\\", ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b', "\\""]'
    assert "nested more than" in error_from(COMPACT, saved(tmp_path, document(kernel(note=deep))))


@pytest.mark.parametrize("value", [b'"%b"' % bytes(10**6), b"[%b1]" % (b"inf," * 10**6)], ids=["zeros", "inf"])
def test_a_value_that_is_all_faults_is_refused(tmp_path, value):
    assert f"more than {MAX_REPAIRS:,} repairs" in error_from(COMPACT, saved(tmp_path, document(kernel(note=value))))


def test_a_long_broken_string_of_spaces_does_not_hang(tmp_path):
    name = '"a"' + " " * 200_000 + "b"
    (event,) = kernels_in(
        compacted(tmp_path, document(kernel(name=b'"%b"' % name.encode(), note=b'"%b"' % name.encode())))[0]
    )
    assert event["name"] == event["args"]["note"] == name


def test_many_escapes_take_little_memory(tmp_path):
    source = saved(tmp_path, document(kernel(name=b'"%b"' % (b"[" * 500 + b"\\n" * 250_000), note=b"inf")))
    assert peak_bytes(lambda: compact_view(source)) < 12 * 2**20


def test_an_event_just_under_the_size_limit_is_read(tmp_path):
    _, report = compacted(tmp_path, document(kernel(0, pad=MAX_VALUE_BYTES - 1000), kernel(1)))
    assert report["gpus"][0]["events"] == 2


@pytest.mark.parametrize("opening", [b'"', b'"\\m', b'[inf, "'], ids=["sound", "broken", "after-a-repair"])
def test_a_huge_event_is_refused_in_bounded_memory(tmp_path, opening):
    head = document(kernel(0), kernel(1, note=b"@")).partition(b"@")[0] + opening
    source = saved(tmp_path, gzip.compress(head) + gzip.compress(b"x" * MAX_VALUE_BYTES) * 64)
    assert re.search("larger than 16 MiB|no clear end", error_from(COMPACT, source))
    assert peak_bytes(lambda: error_from(COMPACT, source)) < 5 * MAX_VALUE_BYTES


@pytest.mark.parametrize("hindrance", ["too large", "no room"])
def test_a_gzipped_source_is_read_again_when_its_unpacked_copy_is_given_up(tmp_path, monkeypatch, hindrance):
    source = generate(Model(depth=4), Capture(), seed=1).write(tmp_path / "run.json.gz")
    expected = labelled_view(source, name="spooled.json").read_bytes()
    if hindrance == "too large":
        monkeypatch.setattr(spool, "LARGEST_BYTES", 1000)
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert labelled_view(source).read_bytes() == expected
