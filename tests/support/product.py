"""Run the two writing scripts, and read what they wrote.

    done = label(source, "--num-layers", 8, "--output", output)  # in this process, which is fast
    done = compact(source, "--restore")
    done = spawn(LABEL, source, "--json", env={"LANG": "C"})  # as a user runs it
    done.code, done.stdout, done.stderr, done.summary  # the summary needs --json
    events_of(output), guides_of(output), report_of(output)

Leave `source` out (None) to pass no --trace.
"""

import contextlib
import gc
import gzip
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path

from layertrack.cli import add as add_script
from layertrack.cli import compact as compact_script

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
LABEL, COMPACT = "add_layer_track.py", "compact_gpu_tracks.py"
_MAINS = {LABEL: add_script.main, COMPACT: compact_script.main}
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@dataclass
class Done:
    code: int
    stdout: str
    stderr: str

    @property
    def summary(self):
        return json.loads(self.stdout)

    def succeeded(self):
        assert self.code == 0, self.stderr
        return self


def _arguments(source, flags):
    return [*(() if source is None else ("--trace", str(source))), *map(str, flags)]


def run(script, source, *flags):
    stdout, stderr = io.StringIO(), io.StringIO()
    collecting, handlers = gc.isenabled(), {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            code = _MAINS[script](_arguments(source, flags))
    except SystemExit as stop:  # --help
        code = stop.code
    finally:
        if collecting:
            gc.enable()
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
    return Done(code, stdout.getvalue(), stderr.getvalue())


label = partial(run, LABEL)
compact = partial(run, COMPACT)


def command_line(script, source, *flags):
    return [sys.executable, str(SCRIPTS / script), *_arguments(source, flags)]


def spawn(script, source, *flags, env=None, **options):
    """`env` adds to the environment; other options go to subprocess.run."""
    done = subprocess.run(
        command_line(script, source, *flags),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, **(env or {})},
        **options,
    )
    return Done(done.returncode, done.stdout, done.stderr)


def write_view(script, source, *flags, name="view.json"):
    """Run a script that must succeed, and give the path of its output, which is beside the source."""
    output = source.with_name(name)
    run(script, source, "--output", output, *flags).succeeded()
    return output


labelled_view = partial(write_view, LABEL)
compact_view = partial(write_view, COMPACT)


def restored(view):
    """The bytes that --restore gives back."""
    output = view.with_name(f"{view.name}.back")
    compact(view, "--restore", "--output", output).succeeded()
    data = output.read_bytes()
    output.unlink()
    return data


def plain_bytes(path):
    data = path.read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")


def document_of(path):
    """Parsed strictly (UTF-8, no BOM, no NaN), with fractions as Decimal so that every digit counts."""
    return json.loads(plain_bytes(path).decode("utf-8"), parse_float=Decimal, parse_constant=_not_json)


def events_of(path):
    document = document_of(path)
    return document["traceEvents"] if isinstance(document, dict) else document


def guides_of(path):
    return [event for event in events_of(path) if isinstance(event, dict) and event.get("cat") == "layer_guide"]


def report_of(output):
    (path,) = (p for word in ("layers", "compact") if (p := output.with_name(f"{output.name}.{word}.json")).exists())
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=_not_json)
