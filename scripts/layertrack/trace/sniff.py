"""Name the files that people pass in place of a Torch Profiler trace."""

from __future__ import annotations

import re

from layertrack.errors import NotAWorkerTrace, OtherTraceFormat

WANTED = "Pass the .json or .json.gz that the Torch Profiler wrote for a worker (export_chrome_trace)."
_UNPACK = "Unpack it and pass the .json or .json.gz inside, or the folder."
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:[\[{]|\Z)")
_PACKED = [
    (rb"(?s).{257}ustar", f"a tar archive. {_UNPACK}"),
    (rb"PK[\x03\x05]|7z\xbc\xaf|Rar!", f"an archive (zip, 7z or rar). {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd|BZh|\xfd7zXZ|\x04\x22\x4d\x18", f"compressed with zstd, bzip2, xz or lz4. {_UNPACK}"),
    (rb"\x1f\x8b", "gzipped twice. Run gunzip on it once and pass the result."),
]
_NO_TRACES = [
    (
        rb"\xff\xfe|\xfe\xff|[\[{\s]\x00|\x00{1,3}[\[{\s]",
        "UTF-16 or UTF-32 text, as PowerShell's > writes. Pass the original, or save it again as UTF-8.",
    ),
    (rb"version https://git-lfs", "a Git LFS pointer, not the trace. Run `git lfs pull` to fetch it."),
    (rb"(?s).{0,32}(?:NVIDIA Tegra Profiler|NVIDIA Nsight)|NVR\x00", f"an Nsight report. {WANTED}"),
    (rb"SQLite format 3", f"an SQLite database, such as an Nsight or rocprof export. {WANTED}"),
    (
        rb"(?i)\s*<(?:!doctype|html|\?xml|svg)",
        "a web page, not the trace. Download the raw file, or pass the trace that the page was made from.",
    ),
    (rb"\x80[\x02-\x05]", f"a Python pickle, such as a memory snapshot. {WANTED}"),
]
_PROTOBUF = (rb"(?s)\n.{0,64}?[\x00-\x08\x0e-\x1f]", f"a protobuf, such as a Perfetto or XPlane trace. {WANTED}")
# rocprofv3 writes {"rocprofiler-sdk-tool":[...; rocprof, Chrome JSON that opens with an empty event and a row's name
_ROCPROF = re.compile(
    rb'"rocprofiler-sdk-tool"|"traceEvents":\s*\[\s*\{\}\s*,\s*\{"args"|"CPU H(?:IP|SA) API"|"BeginNs"'
)
_TRACE_KEY = re.compile(rb'"(?:traceEvents|schemaVersion|deviceProperties|ph)"\s*:')
_OWN_REPORT = re.compile(rb'\s*\{\s*"schema_version":\s*\d+,\s*"status":\s*"(?:labelled|compacted)"')


def opens_like_a_trace(head: bytes) -> bool:
    return bool(_JSON_START.match(head) and _TRACE_KEY.search(head))


def is_own_report(head: bytes) -> bool:
    return bool(_OWN_REPORT.match(head))


def require_json(head: bytes) -> None:
    if _JSON_START.match(head) and _ROCPROF.search(head):
        raise OtherTraceFormat(f"the file is rocprof's JSON, not the Torch Profiler's. {WANTED}")
    for signature, advice in (*_PACKED, *_NO_TRACES, _PROTOBUF):
        if re.match(signature, head) and not (_JSON_START.match(head) and re.match(rb"[^\0]{0,16}\"", head)):
            error = NotAWorkerTrace if (signature, advice) in _NO_TRACES else OtherTraceFormat
            raise error(f"the file is {advice}")
    if not _JSON_START.match(head):
        raise OtherTraceFormat(f"the file is not JSON: it starts with {head[:24]!r}. {WANTED}")
