"""serve_local_trace.py, seen from its terminal and its socket."""

import hashlib
import http.client
import json
import os
import re
import signal
import socket
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from layertrack.viewer.current import CurrentPage, build_page
from layertrack.viewer.server import ViewerServer
from support.browser import run_script, viewer
from support.reports import EPOCH_NS, LAYER_NS, made_up_report, write_report

FIXTURES = Path(__file__).with_name("fixtures")
TRACE = b'{"traceEvents": [{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 1, "dur": 1}]}'
UI = "http://perfetto.invalid/"  # only ever written into a page; nothing here loads it
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals or an executable script")


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "my trace 层.json"
    path.write_bytes(TRACE)
    return path


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    trace = tmp_path_factory.mktemp("served") / "trace.json"
    trace.write_bytes(TRACE)
    write_report(trace, made_up_report())
    trace.with_name("other.json").write_text("private")
    with viewer(trace, "--ui-url", UI) as one:
        yield one


def request(port, path, method="GET", hosts=("127.0.0.1",)):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.putrequest(method, path, skip_host=True)
    for host in hosts:
        connection.putheader("Host", host)
    connection.endheaders()
    return connection.getresponse()


def data_of(html):
    return json.loads(re.search(rb'<script type="application/json">(.*?)</script>', html)[1])


def test_serves_the_page_and_the_trace(served):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", served.url)
    page = request(served.port, served.path)
    assert b"Time per layer" in page.read()
    assert page.headers["Referrer-Policy"] == "no-referrer"
    assert "frame-src http://perfetto.invalid;" in page.headers["Content-Security-Policy"]
    trace = request(served.port, served.path + "trace")
    assert trace.read() == TRACE
    assert "Access-Control-Allow-Origin" not in trace.headers
    assert request(served.port, served.path + "trace", "HEAD").headers["Content-Length"] == str(len(TRACE))
    assert request(served.port, served.path.rstrip("/")).headers["Location"] == served.path


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/trace", "/trace.json", "/favicon.ico", "/wrong/", "/wrong/trace", "/%C3%A9/trace"),
        *("/{token}x/trace", "/{token}/other.json", "/{token}/trace.json.layers.json", "/{token}/../other.json"),
        *("/{token}/trace/../other.json", "/{token}/%2e%2e/other.json", "/{token}/viewer.js"),
        *("/{token}/trace?rank=other.json", "/{token}/?rank=TP-0"),
    ],
)
def test_serves_nothing_else(served, path):
    token = served.path.strip("/")
    response = request(served.port, path.format(token=token))
    assert response.status == 404
    assert token.encode() not in response.read()


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS"])
def test_only_reads(served, method):
    assert request(served.port, served.path + "trace", method).status == 501


@pytest.mark.parametrize(
    "hosts", [["other.invalid"], ["127.0.0.1.other.invalid"], ["localhost:1@other.invalid"], [], ["127.0.0.1", "x"]]
)
def test_rejects_a_foreign_host(served, hosts):
    for name in ("", "trace"):
        assert request(served.port, served.path + name, hosts=hosts).status == 403


def test_accepts_the_near_end_of_a_tunnel(served):
    assert request(served.port, served.path + "trace", hosts=["localhost:8000"]).read() == TRACE


def test_binds_to_loopback_under_a_fresh_token(trace):
    page = {"": CurrentPage(trace, UI)}
    with ViewerServer(page, 0) as first, ViewerServer(page, 0) as second:
        assert first.socket.getsockname()[0] == "127.0.0.1"
        assert first.token != second.token


def test_streams_a_large_file(trace):
    expected, received = hashlib.sha256(), hashlib.sha256()
    with trace.open("wb") as file:
        for number in range(64):
            file.write(block := bytes([number]) * 2**20)
            expected.update(block)
    with ViewerServer({"": CurrentPage(trace, UI)}, 0) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.handle_request)
        tracemalloc.start()
        try:
            response = request(server.port, f"/{server.token}/trace")
            while block := response.read(2**16):
                received.update(block)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert received.digest() == expected.digest()
    assert peak_bytes < 8 * 2**20


def test_survives_dropped_and_silent_connections(trace):
    trace.write_bytes(bytes(32 * 2**20))
    with viewer(trace) as one, socket.create_connection(("127.0.0.1", one.port)):
        for _ in range(3):
            with socket.create_connection(("127.0.0.1", one.port)) as dropped:
                dropped.sendall(f"GET {one.path}trace HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
                assert dropped.recv(12) == b"HTTP/1.0 200"
                reset_on_close = struct.pack("hh" if os.name == "nt" else "ii", 1, 0)
                dropped.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
        assert len(request(one.port, one.path + "trace").read()) == 32 * 2**20
        assert one.stop()[1] == ""


def test_a_trace_removed_while_serving(trace):
    with viewer(trace) as one:
        trace.unlink()
        assert request(one.port, one.path + "trace").status == 410
        assert request(one.port, one.path).status == 200


@posix_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stops_cleanly_and_tells_remote_users_how_to_connect(trace, signal_number):
    # A shell's background job inherits an ignored SIGINT, which a terminal's user never has.
    with viewer(trace, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as one:
        assert request(one.port, one.path).status == 200
        output, errors = one.stop(signal_number)
    assert (one.process.returncode, errors) == (0, "")
    assert f"ssh -L {one.port}:127.0.0.1:{one.port} " in output
    assert "https://ui.perfetto.dev" in output
    assert "No report" in output


def test_a_busy_port_is_an_error_and_a_freed_one_is_taken(trace):
    with viewer(trace) as first:
        result = run_script("serve_local_trace.py", "--trace", trace, "--port", first.port)
        assert (result.returncode, result.stdout) == (2, "")
        assert f"port {first.port}: it is in use. Choose another --port" in result.stderr
        assert request(first.port, first.path).read()
    with viewer(trace, "--port", first.port) as second:
        assert second.port == first.port


@posix_only
def test_open_hands_the_address_to_the_browser(trace, tmp_path):
    stand_in = tmp_path / "browser"
    stand_in.write_text(f"#!{sys.executable}\nimport sys\nprint('opened', sys.argv[1])\n")
    stand_in.chmod(0o755)
    with viewer(trace, "--open", "--ui-url", UI, env={"BROWSER": str(stand_in), "PATH": ""}) as one:
        outcome = next(line for line in one.process.stdout if line.startswith(("opened", "No browser")))
    assert outcome == f"opened {one.url}\n"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("missing.json", [], "there is no file at"),
        ("empty", [], "is a folder with no labelled trace. Run add_layer_track.py"),
        ("page.html", [], "the file is a web page"),
        ("empty.json", [], "is empty"),
        ("trace.json.layers.json", [], "is a report. Pass its trace"),
        ("trace.json", ["--port", "65536"], "is not a port"),
        ("trace.json", ["--port=-1"], "is not a port"),
        ("trace.json", ["--ui-url", "localhost:10000"], "Give http://"),
        ("trace.json", ["--ui-url", "javascript:alert(1)"], "Give http://"),
        ("trace.json", ["--ui-url", "http://a.invalid; script-src *"], "Give http://"),
        ("trace.json", ["--ui-url", "http://a.invalid:99999"], "Give http://"),
    ],
)
def test_bad_usage(tmp_path, name, flags, message):
    (tmp_path / "trace.json").write_bytes(TRACE)
    (tmp_path / "empty.json").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "page.html").write_text("<!doctype html>\n<html></html>")
    write_report(tmp_path / "trace.json", made_up_report())
    result = run_script("serve_local_trace.py", "--trace", tmp_path / name, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("suffix", [".layers.json", ".compact.json"])
def test_finds_either_report(trace, suffix):
    write_report(trace, made_up_report(), suffix)
    page = build_page(trace, UI)
    assert page.notices == ()
    assert b"why name" in page.html


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        (json.dumps(made_up_report())[:-50], "column"),
        ("[]", "not a report"),
        ("[" * 100_000, "cannot be used"),
        ({"schema_version": 2}, "schema version 1"),
        ({"schema_version": 1}, "it lacks '"),
        (made_up_report() | {"layers": [{"wall_us": float("nan")}]}, "NaN is not a number"),
    ],
    ids=["cut", "array", "deep", "newer", "bare", "nan"],
)
def test_a_damaged_report_costs_only_the_summary(trace, report, reason):
    write_report(trace, report)
    page = build_page(trace, UI)
    assert reason in page.notices[0]
    assert b"cannot be used" in page.html
    assert data_of(page.html)["damage"] is None


def test_any_field_of_the_wrong_type_still_gives_a_page(trace):
    report = made_up_report(depth=4, passes=1)
    unusable = 0

    def fields(value):
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(min(len(value), 1)):
                yield value, key
                yield from fields(value[key])

    for holder, key in list(fields(report)):
        kept = holder[key]
        for holder[key] in (None, "<hr>", -1, [[]], {"<hr>": 1}):
            write_report(trace, report)
            page = build_page(trace, UI)
            assert b"<hr>" not in page.html
            assert data_of(page.html)["uiUrl"] == UI
            unusable += bool(page.notices)
        holder[key] = kept
    assert unusable


def test_nanoseconds_reach_the_browser_as_exact_strings(trace):
    write_report(trace, made_up_report(depth=8, passes=2))
    data = data_of(build_page(trace, UI).html)
    start_ns = EPOCH_NS + (8 + 2) * LAYER_NS
    assert data["passes"][1]["layers"][2][:3] == [2, str(start_ns), str(start_ns + 100_000)]


def test_a_trace_replaced_while_serving_loses_the_old_summary(trace):
    write_report(trace, made_up_report())
    with viewer(trace, "--ui-url", UI) as one:
        old_page = request(one.port, one.path).read()
        assert b"why name" in old_page
        assert request(one.port, one.path + data_of(old_page)["traceUrl"]).read() == TRACE

        trace.write_bytes(other := TRACE.replace(b'"a"', b'"other"'))
        assert request(one.port, one.path + data_of(old_page)["traceUrl"]).status == 409
        new_page = request(one.port, one.path).read()
        assert b"why name" not in new_page
        assert b"does not describe this trace" in new_page
        assert request(one.port, one.path + data_of(new_page)["traceUrl"]).read() == other

        write_report(trace, made_up_report(text="again"))
        assert b"why again" in request(one.port, one.path).read()
        assert "does not describe this trace" in one.stop()[0]


@pytest.mark.parametrize("name", ["truncated.json", "truncated.json.gz", "wrong-checksum.json.gz"])
def test_a_damaged_trace_is_named_in_the_terminal(name):
    with viewer(FIXTURES / "invalid" / name, "--ui-url", UI) as one:
        damage = data_of(request(one.port, one.path).read())["damage"]
        assert damage.startswith(f"{name} is damaged: ")
        assert one.stop()[0].splitlines()[-2:] == ["Press Ctrl-C to stop.", damage]


def test_json_that_is_no_trace_is_not_sent_to_perfetto():
    (notice,) = build_page(FIXTURES / "invalid" / "model-config.json", UI).notices
    assert "holds nothing to show: the file is JSON, but has no traceEvents" in notice


def test_json_that_perfetto_may_reject_gets_a_warning_and_its_own_format_none():
    assert "faults in its JSON" in build_page(FIXTURES / "valid" / "bare-quotes.json", UI).notices[0]
    (notice,) = build_page(FIXTURES / "invalid" / "perfetto.pftrace", UI).notices
    assert notice.startswith("No report")


def test_a_folder_serves_its_labelled_traces_and_no_other_file(tmp_path):
    for name in ("rank10.json", "rank2.json", "unlabelled.json"):
        (tmp_path / name).write_bytes(TRACE.replace(b'"a"', json.dumps(name).encode()))
    write_report(tmp_path / "rank10.json", made_up_report())
    write_report(tmp_path / "rank2.json", "cut")
    with viewer(tmp_path, "--ui-url", UI) as one:
        first = request(one.port, one.path).read()
        assert data_of(first)["ranks"] == [["rank2.json", False], ["rank10.json", False]]
        assert b"cannot be used" in first
        other = data_of(request(one.port, one.path + "?rank=rank10.json").read())
        assert b"rank10.json" in request(one.port, one.path + other["traceUrl"]).read()
        assert request(one.port, one.path + "trace?rank=unlabelled.json").status == 404
