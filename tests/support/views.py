"""Run a script that must succeed, for tests that only look at the trace it writes."""

import subprocess
import sys
from functools import partial
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


def write_view(script, source, *flags):
    output = source.with_name("view.json")
    command = [sys.executable, SCRIPTS / script, "--trace", source, "--output", output, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return output


labelled_view = partial(write_view, "add_layer_track.py")
compact_view = partial(write_view, "compact_gpu_tracks.py")
