"""Each fault that the profiler writes is mended to what it meant, wherever it falls."""

import gzip
import json
from decimal import Decimal

import pytest

from layertrack.trace import scanner, source
from layertrack.trace.indexer import read_index
from layertrack.trace.mend import Unmendable, mend_value
from layertrack.trace.shapes import ShapeReader
from layertrack.trace.takers import passing_over
from support.faults import FAULTS, IN_NAMES, IN_VALUES, document, frame, kernel
from support.perfetto import Perfetto
from support.product import COMPACT, compact, compact_view, document_of, guides_of, labelled_view, restored
from support.reading import DEPTH, FIXTURES, compacted, error_from, kernels_in, saved, scoped_bytes

PLACES = [(kind, "name") for kind in IN_NAMES] + [(kind, "note") for kind in IN_VALUES]
each_place = pytest.mark.parametrize(("kind", "key"), PLACES)


def value_in(event, key):
    return event["name"] if key == "name" else event["args"]["note"]


def scan(chunks, shapes=None):
    """The mended document, the repairs and the events seen. Checks the offsets and the way back."""
    reader = scanner.Scanner(chunks, shapes)
    located = list(reader.events())
    mended = b"".join(reader.layout.mend.apply(chunks))
    assert b"".join(reader.layout.unmend.apply([mended])) == b"".join(chunks)
    for event, start, end in located:
        assert json.loads(mended[start:end], parse_float=str.encode) == event
    return json.loads(mended.decode()), reader.layout.repairs, [event for event, _, _ in located]


@pytest.mark.parametrize("kind", FAULTS)
def test_fixture_is_mended_in_a_moved_kernel(tmp_path, kind):
    view, report = compacted(tmp_path, (FIXTURES / "valid" / f"{kind}.json").read_bytes())
    first, second = kernels_in(view)
    assert value_in(first, "name" if kind in IN_NAMES else "note") == FAULTS[kind].meant
    assert report["repairs"] == FAULTS[kind].repairs
    assert first["tid"] == second["tid"] != 7
    assert first["args"]["_compact_gpu_track"] == {"pid": 0, "tid": 7}
    assert (first["ts"], first["dur"]) == (Decimal("1000.125"), Decimal("5.5"))


@each_place
@pytest.mark.parametrize("damaged", [{0}, {1}, {2}, {0, 1, 2}], ids=["first", "middle", "last", "all"])
def test_in_any_event(tmp_path, kind, key, damaged):
    fault = FAULTS[kind]
    view, report = compacted(
        tmp_path, document(*(kernel(n, **{key: fault.written}) if n in damaged else kernel(n) for n in range(3)))
    )
    sound = "gemm" if key == "name" else 1
    assert [value_in(event, key) for event in kernels_in(view)] == [
        fault.meant if n in damaged else sound for n in range(3)
    ]
    assert report["repairs"] == {name: count * len(damaged) for name, count in fault.repairs.items()}


@pytest.mark.parametrize("kind", IN_VALUES)
@pytest.mark.parametrize("form", [b"%b", b'[{"id": 0, "name": %b}]'], ids=["plain", "nested"])
@pytest.mark.parametrize("side", ["before", "after"])
def test_in_top_level_metadata(tmp_path, kind, form, side):
    member = b'"about": ' + form % FAULTS[kind].written
    view, _ = compacted(tmp_path, document(kernel(), **{side: member + b", " if side == "before" else b", " + member}))
    assert view["about"] == (FAULTS[kind].meant if form == b"%b" else [{"id": 0, "name": FAULTS[kind].meant}])


@pytest.mark.parametrize("kind", IN_NAMES)
@pytest.mark.parametrize(
    "layout",
    [
        b'{"name": %b, "ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "ts": 1, "dur": 1}',
        b'{"cat":"kernel","dur":1,"name":%b,"ph":"X","pid":0,"tid":7,"ts":1}',
        b'{"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "ts": 1, "dur": 1, "name": %b}',
        b'{\r\n  "ph": "X", "cat": "kernel", "name": %b,\r\n  "pid": 0, "tid": 7,\r\n  "ts": 1, "dur": 1\r\n}',
    ],
    ids=["name-first", "sorted", "name-last", "crlf"],
)
def test_names_under_any_key_order(kind, layout):
    event = layout % FAULTS[kind].written
    _, _, events = scan([document(event, kernel(1), event)])
    assert [event["name"] for event in events] == [FAULTS[kind].meant, "gemm", FAULTS[kind].meant]


@each_place
@pytest.mark.parametrize("pad", [0, 9000], ids=["small-event", "event-longer-than-the-lookahead"])
def test_with_a_buffer_ending_at_every_byte(kind, key, pad):
    fault = FAULTS[kind]
    event = kernel(2, pad=pad, **{key: fault.written})
    data = document(kernel(0, pad=9000), kernel(1), event, kernel(3, pad=5000), kernel(4))
    at = data.index(event) + event.index(b'"%b": ' % key.encode())
    for cut in range(at, at + len(fault.written) + 32):
        _, repairs, events = scan([data[:cut], data[cut:]])
        assert (value_in(events[2], key), repairs, len(events)) == (fault.meant, fault.repairs, 5), cut


@pytest.mark.parametrize(
    "boundary",
    [scanner.WINDOW_BYTES, source.CHUNK_BYTES // 4],
    ids=["scanner-window", "file-read"],
)
def test_across_the_real_boundaries(tmp_path, boundary):
    name, note = b'"a "b" \xff\n\\m\xe6\xa8\xa1"', b'[inf, "\\ud83d\\ude80",]'
    event = kernel(1, name, note)
    spans = [(event.index(part), len(part)) for part in (name, note, b'"tid": 8')]
    for into in (start + step for start, size in spans for step in range(size + 1)):
        pad = boundary - into - document(kernel(0, pad=1), event).index(event) + 1
        data = document(kernel(0, pad=pad), event, kernel(2))
        assert data[boundary - into :].startswith(event)
        mended = kernels_in(compacted(tmp_path, data)[0])[1]
        assert (mended["name"], mended["args"]["note"]) == ('a "b" \ufffd\n\\m模', ["inf", "🚀"])


@pytest.mark.parametrize("chunk_bytes", [8, 12, 28, 100])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_chunk_size_changes_nothing(tmp_path, monkeypatch, chunk_bytes, pack):
    data = document(*(kernel(n, **{key: FAULTS[kind].written}) for n, (kind, key) in enumerate(PLACES)))
    usual = compact_view(saved(tmp_path, data)).read_bytes()
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk_bytes)
    view = compact_view(saved(tmp_path, pack(data)))
    assert view.read_bytes() == usual
    assert restored(view) == data


@each_place
def test_inside_a_run_of_frames_that_is_passed_over(kind, key):
    fault = FAULTS[kind]
    frames = [frame(n, **{key: fault.written}) if n in (150, 151, 299) else frame(n) for n in range(300)]
    data = document(*frames)
    at = data.index(frames[150])
    for cut in (0, *range(at, at + len(frames[150]), 17)):
        whole, repairs, seen = scan(
            [data[:cut], data[cut:]], ShapeReader(lambda event: "frame", lambda *events: passing_over("{}"))
        )
        assert len(seen) < 150, "the run was parsed, so this tests nothing"
        assert [value_in(whole["traceEvents"][n], key) for n in (150, 151, 299)] == [fault.meant] * 3
        assert repairs == {name: 3 * count for name, count in fault.repairs.items()}


@pytest.mark.parametrize("number", [b"01", b"1.", b"-", b"1 2", b"0x10", b"nul"])
def test_a_run_of_frames_hides_no_corruption(tmp_path, number):
    frames = [frame(n, note=number if n == 200 else b"1") for n in range(300)]
    assert "corrupt at byte" in error_from(COMPACT, saved(tmp_path, document(kernel(), *frames)))


def test_events_that_are_passed_over_are_counted(tmp_path):
    source = saved(tmp_path, document(*map(frame, range(900)), b"null", *map(kernel, range(900))))
    assert read_index(source).event_count == 1801


def test_scopes_inside_a_run_of_frames_still_label(tmp_path):
    lines = scoped_bytes().replace(b'"traceEvents": [', b'"traceEvents": [{},').split(b",\n")
    model = next(line for line in lines if b"nn.Module: " in line)
    plain = model.replace(b"nn.Module: ", b"run.py(1): ")
    crowded = [part for line in lines for part in ([plain] * 40 + [line] if b"nn.Module: " in line else [line])]
    clean, busy = (guides_of(labelled_view(saved(tmp_path, b",\n".join(parts)))) for parts in (lines, crowded))
    assert len(clean) == DEPTH
    assert busy == clean


def test_a_trace_with_every_fault_gets_the_clean_guides_and_counts_its_repairs(tmp_path):
    faulty = b"".join(frame(n, **{key: FAULTS[kind].written}) + b"," for n, (kind, key) in enumerate(PLACES))
    data = scoped_bytes().replace(b'"traceEvents": [', b'"traceEvents": [' + faulty)
    data = data.replace(b'"stream":', b'"bandwidth": inf, "group": , "stream":')
    clean, mended = (labelled_view(saved(tmp_path, one), "--max-gpu-lanes", 4) for one in (scoped_bytes(), data))
    assert guides_of(mended) == guides_of(clean) != []
    assert restored(mended) == data
    said = compact(saved(tmp_path, data)).succeeded().stdout
    assert all(name in said for fault in FAULTS.values() for name in fault.repairs)


@pytest.mark.parametrize(
    "event",
    [
        kernel(1, name=b'"a", "pid": 1, "name": "b "c""'),
        kernel(1, name=b'"a "b" "ts": 5 c"'),
        kernel(1, name=b'"geam": 7, "x": "y"z"'),
        kernel(1, note=b'"one " quote"'),
        kernel(1, note=b'"{"a": "b"}"'),
        kernel(1)[:40] + kernel(2),
        kernel(1)[:-1] + b", " + kernel(2, note=b"inf")[1:],
        kernel(1) + kernel(2),
        kernel(1, note=b"information"),
        kernel(1, note=b"nan(\xe9)"),
        kernel(1, note=b"[1,,2]"),
    ],
)
def test_a_repair_is_never_a_guess(tmp_path, event):
    message = error_from(COMPACT, saved(tmp_path, document(kernel(0), event, kernel(3))))
    assert "corrupt at byte" in message
    assert "--salvage" in message


@pytest.mark.parametrize("tail", [b'"', b'", "more": 1'])
def test_a_long_sound_string_in_a_damaged_event(tail):
    event = kernel(0, name=b'"\\m"', note=b'"' + b"x" * 300_000 + tail)
    data = document(event, kernel(1, pad=5000))
    end = data.index(b'x"') + 2
    for cut in (end - 9, end, end + 4):
        assert len(scan([data[:cut], data[cut:]])[2][0]["args"]["note"]) == 300_000
    with pytest.raises(Unmendable) as caught:
        mend_value(event[: event.index(b'x"') + 5].decode(), 0)
    assert caught.value.ran_out


def test_escapes_in_a_sound_string_stay_escapes_beside_a_broken_one(tmp_path):
    data = document(kernel(0, name=rb'"C:\my\new"', note=rb'"a\nb \\ud800 \"c\""'))
    (event,) = kernels_in(document_of(compact_view(saved(tmp_path, data))))
    assert (event["name"], event["args"]["note"]) == ("C:\\my\\new", 'a\nb \\ud800 "c"')


@pytest.mark.perfetto
def test_perfetto_loads_every_repair(tmp_path):
    events = [kernel(n, **{key: FAULTS[kind].written}) for n, (kind, key) in enumerate(PLACES)]
    with Perfetto(compact_view(saved(tmp_path, b"\xef\xbb\xbf[,null," + b",".join(events) + b","))) as perfetto:
        assert perfetto.query("select count(*) n from slice") == [{"n": len(PLACES)}]


@pytest.mark.perfetto
def test_perfetto_loads_guides_whose_stack_ends_in_a_backslash(tmp_path):
    view = labelled_view(saved(tmp_path, scoped_bytes().replace(b"DecoderLayer", rb"Block\\")))
    assert {guide["args"]["stack"] for guide in guides_of(view)} == {"Block\\"}
    with Perfetto(view) as perfetto:
        assert perfetto.query("select count(*) n from slice where category = 'layer_guide'") == [{"n": DEPTH}]
