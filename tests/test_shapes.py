"""Events that are read by a learnt pattern give just what parsing them gives."""

import json
import random
from dataclasses import fields

import pytest

from layertrack.errors import LayerTrackError
from layertrack.trace import shapes
from layertrack.trace.index import GpuEvent, Launch
from layertrack.trace.indexer import read_index
from layertrack.trace.places import cuts_in
from layertrack.trace.rewrite import mended_chunks
from support.faults import document, frame
from support.product import compact_view, labelled_view, restored
from support.reading import saved
from synthetic import Capture, Model, generate
from test_fuzz import mutated

CLOCKS_US = [1000, 7_781_111_993_091, 1_767_225_600_123_456]  # Perfetto rounds the last two
FORMS = {
    "as written": bytes,
    "sorted keys": lambda data: json.dumps(json.loads(data), sort_keys=True, separators=(",", ":")).encode(),
    "indented": lambda data: json.dumps(json.loads(data), indent=2).encode(),
    "named streams": lambda data: data.replace(b'"tid": 7,', b'"tid": "stream 7",'),
    "flows apart": lambda data: data.replace(b'{"ph": "f"', frame() + b',\n{"ph": "f"'),
    "some flows late": lambda data: data.replace(b'.5, "cat": "ac2g", "bp"', b'.6, "cat": "ac2g", "bp"'),
    "a key twice": lambda data: data.replace(b'"dur": ', b'"ts": 5, "dur": '),
    "keys inside args": lambda data: data.replace(b'"grid": ', b'"in": {"ts": 5, "tid": 1, "args": {}}, "grid": '),
}


def launched_kernel(number, clock_us):
    ts, tid = b"%d%b" % (clock_us + 10 * number, (b".125", b".5", b"", b".07")[number % 4]), 7 + number % 3
    call = b'"cat": "cuda_runtime", "name": "hipLaunchKernel", "pid": 9, "tid": 9, "ts": %b, "dur": 1' % ts
    work = b'"cat": "kernel", "name": "k<%d>", "pid": 0, "tid": %d, "ts": %b, "dur": 4.25' % (number % 5, tid, ts)
    return [
        b'{"ph": "X", %b, "args": {"kernel": "k%d", "correlation": %d}}' % (call, number % 5, number),
        b'{"ph": "s", "id": %d, "pid": 9, "tid": 9, "ts": %b, "cat": "ac2g"}' % (number, ts),
        b'{"ph": "X", %b, "args": {"device": 0, "correlation": %d, "grid": [%d, 1]}}' % (work, number, number),
        b'{"ph": "f", "id": %d, "pid": 0, "tid": %d, "ts": %b, "cat": "ac2g", "bp": "e"}' % (number, tid, ts),
    ]


def trace(count, clock_us=1000):
    events = [event for number in range(count) for event in launched_kernel(number, clock_us)]
    return document(*map(frame, range(count)), *events)


def indexed(path):
    """All that the index holds, as plain values; or the error."""
    try:
        index = read_index(path)
    except LayerTrackError as error:
        return str(error)
    data = b"".join(mended_chunks(index))

    def cuts(offset, place):
        own = place.cuts or cuts_in(data[offset : offset + place.size])
        return {(offset + start, offset + end) for start, end, _ in own}

    def values(record, kind):
        return [getattr(record, field.name) for field in fields(kind) if field.name not in ("place", "launch", "work")]

    moves = {event: cuts(event.offset, event.place) for g in index.gpus for event in g.work + g.others + g.implausible}
    for offset, place, owner in (flow for gpu in index.gpus for flow in gpu.flows()):
        moves[owner] |= cuts(offset, place)
    return (
        [(values(event, GpuEvent), own_cuts) for event, own_cuts in moves.items()],
        [values(launch, Launch) for thread in index.threads.values() for launch in thread.launches],
        (index.rows, index.event_count, index.unreadable_events, index.layout.repairs, index.layout.events_end),
    )


def both_ways(monkeypatch, read):
    monkeypatch.setattr(shapes, "_SEEN_BEFORE_LEARNING", 2)
    by_pattern = read()
    monkeypatch.setattr(shapes, "_SEEN_BEFORE_LEARNING", 10**9)
    return by_pattern, read()


def test_most_events_of_a_long_trace_are_not_parsed(tmp_path):
    index = read_index(saved(tmp_path, trace(1000)))
    (gpu,) = index.gpus
    assert (len(gpu.work), index.event_count) == (1000, 5000)
    assert sum(bool(event.place.flow_at) for event in gpu.work) > 850


@pytest.mark.parametrize("clock_us", CLOCKS_US)
@pytest.mark.parametrize("form", FORMS)
def test_the_index_and_the_view_are_the_same(tmp_path, monkeypatch, form, clock_us):
    data = FORMS[form](trace(30, clock_us))

    def read():
        source = saved(tmp_path, data)
        view = compact_view(source, "--max-gpu-lanes", 32)
        assert restored(view) == data
        return indexed(source), view.read_bytes()

    by_pattern, parsed = both_ways(monkeypatch, read)
    assert by_pattern == parsed


def test_a_smaller_view_is_the_same(tmp_path, monkeypatch):
    data = generate(Model(depth=4), Capture(passes=("eager",) * 3), seed=1).text().encode()
    flags = ["--keep-passes", 1, "--drop-python", "--max-gpu-lanes", 4]
    by_pattern, parsed = both_ways(monkeypatch, lambda: labelled_view(saved(tmp_path, data), *flags).read_bytes())
    assert by_pattern == parsed
    monkeypatch.setattr(shapes, "_SEEN_BEFORE_LEARNING", 2)
    assert any(event.place.flow_at for event in read_index(saved(tmp_path, data)).gpus[0].work)


@pytest.mark.parametrize("first", [0, 100])
def test_a_pattern_hides_no_fault(tmp_path, monkeypatch, first):
    for seed in range(first, first + 100):
        source = saved(tmp_path, mutated(trace(8), random.Random(seed)))
        by_pattern, parsed = both_ways(monkeypatch, lambda source=source: indexed(source))
        assert by_pattern == parsed, seed
