"""Checks shared by the tests of reading and writing."""

import tempfile
from functools import cache
from pathlib import Path

from support.product import compact, document_of, report_of, restored, run
from synthetic import Capture, Model, generate

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
DEPTH = 4


@cache
def scoped_bytes():
    """A synthetic trace of one pass that labels itself."""
    return generate(Model(depth=DEPTH), Capture(passes=("eager",), cpu_ops=False), seed=1).text().encode()


def saved(folder, data, name="source.json"):
    """The data as a file in a new folder of its own."""
    path = Path(tempfile.mkdtemp(dir=folder), name)
    path.write_bytes(data)
    return path


def names_beside(path):
    return sorted(other.name for other in path.parent.iterdir())


def compacted(folder, data):
    """The strictly parsed view and its report, once the view has restored exactly."""
    view = saved(folder, data).with_name("view.json")
    compact(view.with_name("source.json"), "--output", view).succeeded()
    assert restored(view) == data
    return document_of(view), report_of(view)


def kernels_in(document):
    return [event for event in document["traceEvents"] if isinstance(event, dict) and event.get("cat") == "kernel"]


def error_from(script, source, *flags, code=2):
    """The message, without the file's name, of a run that must fail cleanly and leave nothing."""
    before = names_beside(source)
    done = run(script, source, *flags)
    assert done.code == code, done.stdout + done.stderr
    assert "internal fault" not in done.stderr
    assert names_beside(source) == before
    return done.stderr.replace(str(source), "FILE").replace(source.name, "FILE")
