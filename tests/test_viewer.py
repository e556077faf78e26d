"""The viewer in headless Chromium, beside the real Perfetto UI on a loopback port."""

import shutil

import pytest

from layertrack.report.page_parts.markup import duration
from support.browser import PerfettoFrame, assert_fills, run_script, site
from support.product import report_of
from support.reports import made_up_report, write_report
from synthetic import Capture, Model, generate, generate_ranks, merge, read_events, span_ns

pytestmark = pytest.mark.browser

DEPTH, PASSES, SLOW_LAYER = 8, 3, 5
MARKUP = "</script><!--<img src=x onerror=alert(1)>"


def written(script, source, output, *flags):
    result = run_script(script, "--trace", source, "--output", output, *flags)
    assert result.returncode == 0, result.stderr
    return output


def label(trace, folder, *flags):
    return written("add_layer_track.py", trace.write(folder / "source.json"), folder / "labelled.json.gz", *flags)


def guides_in(path):
    """{(pass, layer): (start_ns, end_ns)}, from the trace itself and not from its report."""
    guides = (event for event in read_events(path) if event.get("cat") == "layer_guide")
    return {(guide["args"]["pass_index"], guide["args"]["layer_id"]): span_ns(guide) for guide in guides}


def whole_pass(guides, pass_index):
    return guides[pass_index, 0][0], guides[pass_index, DEPTH - 1][1]


def has_row(rows, prefix):
    return any(row.startswith(prefix) for row in rows)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    model = Model(depth=DEPTH, slow_layer=SLOW_LAYER, side_stream=True)
    # Times since 1970 are the hard case: Perfetto rounds them, and its zoom message takes doubles.
    trace = generate(model, Capture(passes=("eager",) * PASSES, epoch_times=True, cpu_ops=False), seed=3)
    return label(trace, tmp_path_factory.mktemp("labelled"), "--max-gpu-lanes", 10, "--stripe")


def test_opens_on_the_first_pass_and_follows_every_way_of_choosing(opened, labelled):
    guides = guides_in(labelled)
    requests = []
    with opened(labelled, prepare=lambda page: page.on("request", lambda one: requests.append(one))) as page:
        perfetto = PerfettoFrame(page)
        assert [row.startswith("Layer guide") for row in perfetto.pinned_rows()] == [True]
        assert has_row(perfetto.open_rows(), "GPU lane")
        assert_fills(perfetto.window_ns(), whole_pass(guides, 0), 1)
        assert page.is_disabled("#previous-pass")
        assert page.is_hidden("#problem")

        for action, target, pass_index, layer_id in [
            (page.click, f".heat [data-pass='0'] [data-layer='{SLOW_LAYER}']", 0, SLOW_LAYER),
            (page.click, "#next-layer", 0, SLOW_LAYER + 1),
            (page.click, "#next-pass", 1, SLOW_LAYER + 1),
            (page.click, ".heat [data-pass='1'] [data-layer='2']", 1, 2),
            (page.click, ".heat [data-pass='2'] [data-layer='0']", 2, 0),
            (page.click, "#previous-layer", 1, DEPTH - 1),
            (page.keyboard.press, "ArrowLeft", 1, DEPTH - 2),
            (page.keyboard.press, "Shift+ArrowRight", 2, DEPTH - 2),
            (page.click, "#whole-pass", 2, None),
            (page.click, "#previous-pass", 1, None),
            (lambda value: page.select_option("#layer", value), "3", 1, 3),
            (page.click, ".heat [data-pass='0'] .pass", 0, None),
        ]:
            window = perfetto.window_after(lambda action=action, target=target: action(target))
            if layer_id is None:
                assert_fills(window, whole_pass(guides, pass_index), 1)
            else:
                assert_fills(window, guides[pass_index, layer_id], 0.9)
                assert page.inner_text("#selection b") == f"L{layer_id} in pass {pass_index}"

    assert not [request.url for request in requests if request.post_data_buffer]
    token = page.url.split("/")[3]
    assert not [request.url for request in requests if token in request.headers.get("referer", "")]


def test_a_click_before_the_trace_has_arrived_is_not_lost(opened, labelled):
    held = []
    with opened(labelled, prepare=lambda page: page.route("**/trace?*", lambda route: held.append(route))) as page:
        page.get_by_text("Reading the trace").wait_for()
        page.click(".heat [data-pass='1'] [data-layer='4']")
        while not held:
            page.wait_for_timeout(20)
        held[0].continue_()
        perfetto = PerfettoFrame(page)
        guide = guides_in(labelled)[1, 4]
        perfetto.wait_for_window_under(2 * (guide[1] - guide[0]))
        assert_fills(perfetto.window_ns(), guide, 0.9)


def test_a_click_outlasts_a_slow_load_and_then_yields_to_the_user(opened, labelled):
    held = []

    def hold_the_engine(page):
        page.context.route("**/*.wasm", lambda route: held.append(route))

    with opened(labelled, prepare=hold_the_engine) as page:
        with page.expect_console_message(lambda message: "Could not scroll to time range" in message.text):
            page.click(".heat [data-pass='1'] [data-layer='4']")
        for route in held:
            route.continue_()
        page.context.unroute("**/*.wasm")
        perfetto = PerfettoFrame(page)
        guide = guides_in(labelled)[1, 4]
        perfetto.wait_for_window_under(2 * (guide[1] - guide[0]))
        assert_fills(perfetto.window_ns(), guide, 0.9)

        page.hover("#stage")
        page.hover("iframe")  # fails unless the frame takes the pointer again
        perfetto.frame.evaluate("() => addEventListener('message', (event) => (window.lastMessage = event.data))")
        # Messages arrive in order, so a zoom that was already on its way comes before this one.
        page.evaluate("frames[0].postMessage('PING', '*')")
        perfetto.frame.wait_for_function("() => window.lastMessage === 'PING'", polling=20)
        page.wait_for_timeout(2500)
        assert perfetto.frame.evaluate("lastMessage") == "PING"


def test_a_trace_compacted_after_labelling_keeps_its_guide_pinned(opened, tmp_path):
    labelled = label(generate(Model(depth=DEPTH), Capture(cpu_ops=False), seed=1), tmp_path)
    with opened(written("compact_gpu_tracks.py", labelled, tmp_path / "compacted.json")) as page:
        perfetto = PerfettoFrame(page)
        assert has_row(perfetto.pinned_rows(), "Layer guide")
        assert has_row(perfetto.open_rows(), "GPU lane")
        assert "compact view" in page.inner_text("#summary")
        assert page.is_hidden("#controls")


def test_a_trace_opens_without_its_report(opened, labelled, tmp_path):
    with opened(shutil.copy(labelled, tmp_path / "copy.json.gz")) as page:
        perfetto = PerfettoFrame(page)
        assert has_row(perfetto.pinned_rows(), "Layer guide")
        assert has_row(perfetto.open_rows(), "GPU lane")
        assert "No report" in page.inner_text("#summary")


def test_a_merged_file_opens_with_every_rank_expanded(opened, tmp_path):
    ranks = generate_ranks(Model(depth=DEPTH), Capture(cpu_ops=False), ranks=2)
    with opened(label(merge(ranks), tmp_path, "--max-gpu-lanes", 1)) as page:
        perfetto = PerfettoFrame(page)
        assert len(perfetto.pinned_rows()) == 2
        assert sum(row.startswith("GPU lane") for row in perfetto.open_rows()) == 2
        assert len(set(page.locator("#stack option").all_inner_texts())) == 2


def with_report(folder, report):
    (folder / "trace.json").write_text('{"traceEvents": []}')
    write_report(folder / "trace.json", report)
    return folder / "trace.json"


def test_the_summary_works_without_perfetto_and_names_stay_text(opened, ui_url, tmp_path):
    report = made_up_report(stacks=2, text=MARKUP)
    report["labelled_passes"][-2]["method"] = "anchor"
    with opened(with_report(tmp_path, report), ui_is_reachable=False) as page:
        assert f"{ui_url} cannot be reached" in page.wait_for_selector("#problem").inner_text()
        assert page.locator("#summary").bounding_box()["width"] == page.viewport_size["width"]
        page.click("[data-group='1'] > summary")
        page.click("[data-group='1'] .bars [data-layer='1']")
        assert "wall 300 µs" in page.inner_text("#selection")
        assert page.text_content("#selection .name > code") == f"top {MARKUP}"
        assert page.locator("#stack option:checked").inner_text() == f"stack1 {MARKUP}"
        assert MARKUP in page.locator("#pass option:checked").inner_text()
        assert page.locator("img").count() == 0
        page.click("#next-pass")
        assert "anchor interval 300 µs" in page.inner_text("#selection")


def test_a_site_that_is_not_perfetto_gets_no_trace(opened, tmp_path):
    requests = []

    def prepare(page):
        page.clock.install()
        page.on("request", lambda request: requests.append(request.url))

    with site(tmp_path) as url, opened(with_report(tmp_path, made_up_report()), ui_url=url, prepare=prepare) as page:
        page.clock.fast_forward(60_000)
        assert "cannot be reached" in page.wait_for_selector("#problem").inner_text()
    assert url in requests
    assert not [one for one in requests if "/trace" in one]


def test_passes_and_layers_that_the_summary_omits_are_reachable(opened, tmp_path):
    report = made_up_report(depth=200, passes=3, stacks=50)
    with opened(with_report(tmp_path, report), ui_is_reachable=False) as page:
        assert page.locator("[data-group='49'], .bars [data-layer='199']").count() == 0
        page.select_option("#stack", "49")
        assert (page.locator("#pass option").count(), page.locator("#layer option").count()) == (3, 1 + 200)
        page.select_option("#pass", index=2)
        page.select_option("#layer", index=200)
        assert page.inner_text("#selection b") == "L199 in pass 2"
        assert page.is_disabled("#next-layer")
        assert page.is_disabled("#next-pass")


def test_a_trace_that_cannot_be_read_is_explained(opened, tmp_path):
    trace = with_report(tmp_path, made_up_report())

    def remove_when_asked_for(page):
        page.route("**/trace?*", lambda route: (trace.unlink(), route.continue_()))

    with opened(trace, prepare=remove_when_asked_for) as page:
        assert "can no longer be read" in page.wait_for_selector("#problem").inner_text()


def test_a_ui_that_answers_404_is_reported_once_its_page_has_loaded(opened, tmp_path):
    def stop_the_clock(page):
        page.clock.install(time=0)
        page.clock.pause_at(1)

    trace = with_report(tmp_path, made_up_report())
    with site(tmp_path) as url, opened(trace, ui_url=url + "missing/", prepare=stop_the_clock) as page:
        assert page.get_attribute("body", "data-state") == "loading"
        page.clock.run_for(2500)
        assert "gives an error page" in page.inner_text("#problem")
        assert page.get_attribute("body", "data-state") == "failed"


def test_a_cut_trace_is_explained_and_reaches_perfetto_only_on_request(opened, labelled, tmp_path):
    (tmp_path / "cut.json.gz").write_bytes(labelled.read_bytes()[:-2000])
    with opened(tmp_path / "cut.json.gz", ui_is_reachable=False) as page:
        assert "cut.json.gz is damaged: the gzip data is truncated" in page.inner_text("#problem")
        assert "--salvage" in page.inner_text("#problem")
        assert page.locator("iframe").count() == 0
        page.click("#try-anyway")
        page.wait_for_selector("iframe", state="attached")


def test_an_unlabelled_trace_opens_on_its_gpu_work(opened, tmp_path):
    trace = generate(Model(depth=DEPTH), Capture(cpu_ops=False), seed=1)
    kernel = next(event for event in trace.events if event.get("cat") == "kernel")
    trace.events.append(kernel | {"name": "early", "ts": kernel["ts"] - 900_000, "args": {}})
    for event in trace.events:
        if event.get("pid") == kernel["pid"] and event is not kernel:
            event["pid"] = 77
    kernel["pid"] = 77
    with opened(trace.write(tmp_path / "run.json")) as page:
        perfetto = PerfettoFrame(page)
        assert has_row(perfetto.open_rows(), "stream")
        assert_fills(perfetto.window_ns(), (trace.work[0].start_ns, trace.work[-1].end_ns), 1)


def test_wait_delays_the_load_event_for_a_browsers_own_screenshot_command(opened, labelled):
    def note_the_state_at_load(page):
        page.add_init_script("addEventListener('load', () => (window.stateAtLoad = document.body.dataset.state))")

    with opened(labelled, "#layer=2&wait=1", prepare=note_the_state_at_load) as page:
        assert page.evaluate("stateAtLoad") == "sent"


def test_the_strip_shows_a_layers_kernels_beside_the_typical_ones(opened, labelled):
    report = report_of(labelled)
    typical = report["breakdown"][0]["kinds"][0]["kernels"]
    (slow,) = (one for one in report["layers"] if (one["pass_index"], one["layer_id"]) == (1, SLOW_LAYER))
    longest = slow["own_us"].index(max(slow["own_us"]))
    with opened(labelled, f"#pass=1&layer={SLOW_LAYER}", ui_is_reachable=False) as page:
        assert page.locator(".beside .name").count() == len(typical)
        row = page.locator(".beside li").nth(longest)
        assert row.get_attribute("class") == "slower"
        assert page.locator(".beside :is(.slower, .faster)").count() < len(typical) / 4
        assert (
            f"{duration(slow['own_us'][longest])}typical {duration(typical[longest]['own_us'])}" in row.text_content()
        )
        row.locator("summary").click()
        assert row.locator(".name > code").inner_text() == typical[longest]["name"]


def test_the_strip_gives_a_doubt_in_place_of_a_comparison(opened, labelled, tmp_path):
    report = report_of(labelled)
    report["layers"][2] |= {"doubt": MARKUP, "kind": "doubt", "own_us": None}
    write_report(shutil.copy(labelled, tmp_path / "copy.json.gz"), report)
    with opened(tmp_path / "copy.json.gz", "#pass=0&layer=2", ui_is_reachable=False) as page:
        assert f"In doubt: {MARKUP}." in page.inner_text("#selection")
        assert page.text_content("#selection .name > code") in report["kernel_names"]
