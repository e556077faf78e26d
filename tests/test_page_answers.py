"""What the `--html` page says of real runs."""

import re

import pytest

from layertrack.report.page import render_page
from layertrack.report.stored import answer_of
from support.browser import new_page
from support.html import Parsed
from support.product import label, report_of
from synthetic import Capture, Model, generate, generate_ranks, merge

MARKUP = """</code></style><!--<img src=x onerror=alert(1)>"'&amp;"""
GREEN = 'class="badge verified"'


class Run:
    def __init__(self, folder, trace, *flags):
        self.path, output = folder / "page.html", folder / "view.json"
        done = label(trace.write(folder / "run.json"), "--output", output, "--html", self.path, *flags).succeeded()
        self.terminal, self.report, self.html = done.stdout, report_of(output), self.path.read_text(encoding="utf-8")
        self.terminal = " ".join(self.terminal.split())
        self.page = Parsed(self.html)
        self.text = self.page.text.replace("µs", "us")


def decode(passes=3, **model):
    return generate(Model(**{"depth": 8} | model), Capture(passes=("eager",) * passes, cpu_ops=False), seed=1)


def kernels_of(trace):
    return [event for event in trace.events if event.get("cat") == "kernel"]


def test_it_answers_before_it_explains_and_in_the_terminals_words(tmp_path):
    run = Run(tmp_path, decode(slow_layer=5))
    group, kind = run.report["layer_groups"][0], run.report["breakdown"][0]["kinds"][0]
    (outlier,) = group["outliers"]
    said = [run.report["answer"][0], outlier["sentence"], kind["sentence"], run.report["stacks"][0]["sentence"]]
    places = [run.page.said.replace("µs", "us").index(text) for text in said]
    assert places == sorted(places)
    assert all(text in run.terminal for text in said)
    assert outlier["sentence"].startswith("L5 takes")
    assert outlier["cause_kernel"] in run.text
    assert GREEN in run.html
    warm = {cell["data-layer"] for cell in run.page.heat_cells() if cell["class"] > "h3"}
    assert warm == {"5"}


def test_it_uses_none_of_the_tools_own_terms(tmp_path):
    run = Run(tmp_path, generate(Model(depth=8), Capture(passes=("graph",) * 3), seed=1), "--num-layers", 8)
    assert run.report["stacks"][0]["methods"] == ["cadence"]
    assert re.findall(r"(?i)cadence|landmark|splice|\w\(s\)", run.text) == []


def test_layers_that_were_not_compared_get_no_verdict_and_no_warm_column(tmp_path):
    run = Run(tmp_path, decode(depth=2, slow_layer=1))
    assert "not compared" in run.text
    assert {cell["class"] for cell in run.page.heat_cells()} == {"h2"}


def stalled_in_l3(pass_id, stall_us):
    trace = decode()
    late_us = trace.work[trace.index_of(pass_id=pass_id, layer=3) + 2].start_ns / 1000
    for event in trace.events:
        if event.get("pid") == trace.work[0].pid and event.get("ts", 0) >= late_us - 0.001:
            event["ts"] += stall_us
    return trace


def test_idle_time_is_a_stall_and_warms_no_cell(tmp_path):
    trace = stalled_in_l3(pass_id=2, stall_us=2000)
    run = Run(tmp_path, trace)
    assert re.search("Stall: the GPU idles .* at L3 of pass 2", run.text)
    assert [(cell["data-layer"], cell["class"]) for cell in run.page.heat_cells() if cell["class"] != "h2"] == [
        ("3", "h2 stall")
    ]


def test_the_timeline_shows_a_pass_of_usual_length(tmp_path):
    trace = stalled_in_l3(pass_id=0, stall_us=50_000)
    assert Run(tmp_path, trace).report["sample_pass"]["pass_index"] == 1


def test_guides_that_cover_little_get_no_green_badge(tmp_path):
    trace = decode()
    last = max(kernels_of(trace), key=lambda event: event["ts"])
    trace.events += [
        last | {"name": "unlabelled_work", "ts": last["ts"] + 5000 * at, "dur": 4000, "args": {}} for at in range(1, 30)
    ]
    run = Run(tmp_path, trace)
    header = Parsed(re.search("<header>.*</header>", run.html, re.S)[0]).text
    assert f"layers cover only {run.report['coverage'][0]['share']:.0%} of the" in header
    assert "unlabelled_work" in run.terminal
    assert GREEN not in run.html


def test_a_doubt_is_counted_explained_and_hatched(tmp_path):
    trace = decode()
    lost_us = trace.work[trace.index_of(pass_id=1, layer=4) + 2].start_ns / 1000
    trace.events.remove(min(kernels_of(trace), key=lambda event: abs(float(event["ts"]) - lost_us)))
    run = Run(tmp_path, trace)
    assert "In doubt: 1 of 24 guides" in run.text
    assert run.report["sentences"]["doubts"] in run.text
    assert [cell["data-layer"] for cell in run.page.heat_cells() if cell["class"] == "doubt"] == ["4"]
    assert GREEN not in run.html


def test_a_merged_file_names_its_late_rank(tmp_path):
    ranks = generate_ranks(Model(depth=6, communication=True, slow_layer=3), Capture(), ranks=2, slow_rank=1)
    run = Run(tmp_path, merge(ranks))
    assert run.report["stragglers"][0]["rank"].startswith("GPU [TP01]")
    assert " ".join(" ".join(run.report["sentences"]["ranks"][:1]).split()) in " ".join(run.text.split())


def test_it_is_written_without_a_trace(tmp_path):
    label(decode().write(tmp_path / "run.json"), "--tables-only", "--html", tmp_path / "page.html").succeeded()
    text = Parsed((tmp_path / "page.html").read_text(encoding="utf-8")).text
    assert "Kernel by kernel" in text
    assert "Restorable" not in text


@pytest.fixture
def long_names(tmp_path):
    trace = decode(slow_layer=5)
    for event in kernels_of(trace):
        event["name"] += f"<{MARKUP * 30}>"
    return Run(tmp_path, trace)


def test_names_are_whole_and_stay_text(long_names):
    assert all(one["name"] in long_names.page.text for one in long_names.report["breakdown"][0]["kinds"][0]["kernels"])
    assert "img" not in {name for name, _ in long_names.page.elements}


def test_a_report_read_from_disk_gives_the_same_page(long_names):
    assert render_page(answer_of(long_names.report), long_names.report) == long_names.html


@pytest.mark.browser
def test_a_click_opens_a_whole_name_without_a_script_and_the_layer_is_to_scale(browser, long_names):
    kind, url = long_names.report["breakdown"][0]["kinds"][0], long_names.path.as_uri()
    with new_page(browser, [url], java_script_enabled=False, viewport={"width": 420, "height": 800}) as page:
        page.goto(url)
        page.click("td .name summary >> visible=true")
        assert page.inner_text("td .name[open] > code") == kind["kernels"][0]["name"]
        assert page.locator("html").bounding_box()["width"] == 420

        lane = page.locator(".lane").first
        widths = [box.bounding_box()["width"] for box in lane.locator("> div").all()]
        expected = [one["duration_us"] / kind["wall_us"] * lane.bounding_box()["width"] for one in kind["kernels"]]
        assert widths == pytest.approx(expected, abs=1.1)


def test_a_comparison_comes_first_and_outlines_the_kernel_that_changed(tmp_path):
    base, new = decode(), decode()
    replaced = base.work[base.index_of(pass_id=0, layer=1, role="attention")].name
    for event in kernels_of(new):
        if event["name"] == replaced:
            event["name"] = f"attention{MARKUP}"
    run = Run(tmp_path, new, "--compare", base.write(tmp_path / "base.json"))
    assert run.text.index(run.report["compared"]["headline"]) < run.text.index("Time per layer")
    assert replaced in run.text
    assert f"attention{MARKUP}" in run.text
    assert "img" not in {name for name, _ in run.page.elements}
    marked = [one["title"] for _, one in run.page.elements if "marked" in one.get("class", "")]
    (change,) = (one for one in run.report["comparison"][0]["kernels"] if one["status"] != "same")
    assert [title.partition(". ")[0] for title in marked] == [str(change["position"] + 1)] * 2
