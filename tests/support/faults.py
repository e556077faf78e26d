"""The faults that profilers write, what each was meant to say, and a tiny trace to put them in."""

from typing import NamedTuple


class Fault(NamedTuple):
    written: bytes  # a JSON value, as the profiler breaks it
    meant: object
    repairs: dict
    name_only: bool = False  # elsewhere its end would be a guess


FAULTS = {
    "bare-quotes": Fault(b'"say "hi" twice"', 'say "hi" twice', {"bare quote": 2}),
    "bare-quotes-like-json": Fault(b'"{"a": "b", "c": 1}(3): f"', '{"a": "b", "c": 1}(3): f', {"bare quote": 6}, True),
    "bare-quote-at-the-end": Fault(b'"5""', '5"', {"bare quote": 1}, True),
    # The writer escaped nothing, so \n and \u here are a backslash and a letter too.
    "single-backslashes": Fault(rb'"C:\my\new\util.py"', r"C:\my\new\util.py", {"single backslash": 3}),
    "backslash-at-the-end": Fault(b'"bin\\"', "bin\\", {"single backslash": 1}),
    "escaped-backslash-at-the-end": Fault(rb'"C:\\bin\\"', "C:\\bin\\", {"backslash ending a string": 1}),
    "raw-newline": Fault(b'"a\r\nb"', "a\r\nb", {"control character": 2}),
    "control-bytes": Fault(b'"\x00\x1b[0m\\"\t"', '\x00\x1b[0m"\t', {"control character": 3}),
    "invalid-utf8": Fault(b'"\xe6\xa8\xa1\xff \xf0\x9f"', "模\ufffd \ufffd", {"invalid UTF-8": 2}),
    "surrogate-escapes": Fault(rb'"\ud83d\ude80 \udc80"', "🚀 \ufffd", {"surrogate escape": 2}),
    "bare-inf": Fault(b"inf", "inf", {"bare inf or nan": 1}),
    "bare-infinity-and-nan": Fault(
        b"[-Infinity, NaN, -nan(ind)]", ["-Infinity", "NaN", "-nan(ind)"], {"bare inf or nan": 3}
    ),
    "key-without-value": Fault(b"", None, {"key without a value": 1}),
    "comma-before-bracket": Fault(b'{"a": [1, 2,],}', {"a": [1, 2]}, {"stray comma": 2}),
    "sound-utf8": Fault('"模型/🚀.py"'.encode(), "模型/🚀.py", {}),
}
IN_NAMES = [kind for kind, fault in FAULTS.items() if isinstance(fault.meant, str) and fault.written[:1] == b'"']
IN_VALUES = [kind for kind, fault in FAULTS.items() if not fault.name_only]


def kernel(number=0, name=b'"gemm"', note=b"1", pad=0):
    """Kernels alternate between two streams and never overlap, so compaction moves them all to one lane."""
    return b'{"ph": "X", "cat": "kernel", %b"name": %b, "pid": 0, "tid": %d, "ts": %d.125, "dur": 5.5, %b}' % (
        b'"pad": "%b", ' % (b"x" * pad) if pad else b"",
        name,
        7 + number % 2,
        1000 + 10 * number,
        b'"args": {"note": %b, "stream": %d}' % (note, 7 + number % 2),
    )


def frame(number=0, name=b'"run.py(1): step"', note=b"1"):
    head = b'{"ph": "X", "cat": "python_function", "name": %b, "pid": 9, "tid": 9, ' % name
    return head + b'"ts": %d.250, "dur": 0.500, "args": {"note": %b}}' % (100 + number, note)


def document(*events, before=b"", after=b""):
    return b'{%b"traceEvents": [\n%b\n]%b}\n' % (before, b",\n".join(events), after)
