"""Reading ahead and packing side by side keep the order, pass on errors and leave no thread behind."""

import gzip
import random
import threading
import zlib

import pytest

from layertrack.trace import packing
from layertrack.trace.packing import gzipping, packing_early
from layertrack.trace.threads import read_ahead


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def test_an_error_comes_after_the_chunks_before_it():
    def chunks():
        yield from (b"a", b"", b"b")
        raise OSError

    seen = []
    with pytest.raises(OSError), read_ahead(chunks()) as early:
        seen.extend(early)
    assert seen == [b"a", b"", b"b"]


def test_an_interrupt_stops_the_reading():
    with pytest.raises(KeyboardInterrupt), read_ahead(iter(lambda: b"more", None)) as early:
        next(early)
        raise KeyboardInterrupt


@pytest.mark.parametrize("count", [0, 1, 40])
def test_blocks_become_one_gzip_member(count):
    rng = random.Random(count)
    blocks = [rng.randbytes(rng.choice([0, 1, 5000])) * rng.choice([1, 60]) for _ in range(count)]
    written = []
    with gzipping(written.append) as write:
        for block in blocks:
            write(block)
    member = zlib.decompressobj(wbits=31)
    assert member.decompress(b"".join(written)) == b"".join(blocks)
    assert (member.eof, member.unused_data) == (True, b"")


def test_blocks_that_were_packed_early_are_used_up_to_the_first_wrong_guess(monkeypatch):
    done, early = threading.Event(), {}

    def guesses():
        yield from (b"first", b"second", b"third", b"fourth")
        done.set()

    with packing_early(guesses(), early):
        assert done.wait(60)
    packed_late, written, deflate = [], [], packing._deflate
    monkeypatch.setattr(packing, "_deflate", lambda block: packed_late.append(block) or deflate(block))
    with gzipping(written.append, early) as write:
        for block in (b"first", b"second", b"THIRD", b"fourth"):
            write(block)
    assert gzip.decompress(b"".join(written)) == b"firstsecondTHIRDfourth"
    assert sorted(packed_late) == [b"THIRD", b"fourth"]


def test_a_refusal_stops_the_early_packing():
    with pytest.raises(LookupError), packing_early(iter(lambda: b"more", None), {}):
        raise LookupError


def test_a_disk_that_fills_while_blocks_are_being_packed():
    written = []

    def write_some(data):
        written.append(data)
        if len(written) > 3:
            raise OSError

    with pytest.raises(OSError), gzipping(write_some) as write:
        while True:
            write(bytes(100_000))
