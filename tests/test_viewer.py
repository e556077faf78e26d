"""The viewer in headless Chromium, beside the real Perfetto UI on a loopback port."""

import re
import shutil

import pytest

from support.browser import PerfettoFrame, assert_fills, site
from support.product import compact_view, labelled_view
from support.reports import made_up_report, write_report
from synthetic import Capture, Model, generate, read_events, span_ns

pytestmark = pytest.mark.browser

DEPTH, PASSES, SLOW_LAYER = 8, 3, 5
MARKUP = "</script><!--<img src=x onerror=alert(1)>"


def label(trace, folder, *flags):
    return labelled_view(trace.write(folder / "source.json"), *flags, name="labelled.json.gz")


def guides_in(path):
    """{(pass, layer): (start_ns, end_ns)}, from the trace itself and not from its report."""
    guides = (event for event in read_events(path) if event.get("cat") == "layer_guide")
    return {(guide["args"]["pass_index"], guide["args"]["layer_id"]): span_ns(guide) for guide in guides}


def whole_pass(guides, pass_index):
    return guides[pass_index, 0][0], guides[pass_index, DEPTH - 1][1]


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
        perfetto.wait_for_rows("Layer guide", "GPU lane 1", "GPU lane 2")
        assert perfetto.pinned_rows() == []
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


def test_a_click_outlasts_a_slow_load_and_then_yields_to_the_user(opened, labelled):
    held = []

    def hold_the_trace_and_the_engine(page):
        page.context.route(re.compile(r"\.wasm$|/trace\?"), lambda route: held.append(route))
        # Counts the page's timers that still run, of which one repeats the zoom.
        page.add_init_script("""{
            const [start, stop] = [setInterval, clearInterval];
            window.timers = new Set();
            setInterval = (...given) => [...timers.add(start(...given))].at(-1);
            clearInterval = (id) => (timers.delete(id), stop(id));
        }""")

    def release(ending):
        while not (waiting := [route for route in held if ending in route.request.url]):
            page.evaluate("new Promise(requestAnimationFrame)")
        for route in waiting:
            route.continue_()

    with opened(labelled, prepare=hold_the_trace_and_the_engine) as page:
        page.get_by_text("Reading the trace").wait_for()
        page.click(".heat [data-pass='1'] [data-layer='4']")
        with page.expect_console_message(lambda message: "Could not scroll to time range" in message.text):
            release("/trace?")
        release(".wasm")
        page.context.unroute(re.compile(r"\.wasm$|/trace\?"))
        perfetto = PerfettoFrame(page)
        guide = guides_in(labelled)[1, 4]
        perfetto.wait_for_window_under(2 * (guide[1] - guide[0]))
        assert_fills(perfetto.window_ns(), guide, 0.9)

        page.wait_for_function("() => timers.size === 1")
        page.hover("#stage")
        page.hover("iframe")  # fails unless the frame takes the pointer again
        assert page.evaluate("timers.size") == 0


def test_kernels_are_in_view_below_python_frames_that_share_the_gpus_pid(opened, tmp_path):
    trace = generate(Model(depth=DEPTH), Capture(cpu_ops=False), seed=1)
    start_us, end_us = trace.work[0].start_ns // 1000, trace.work[-1].end_ns // 1000
    frame = {"ph": "X", "cat": "python_function", "name": "threading.py(1): run", "pid": 0, "tid": 0}
    trace.events += [frame | {"ts": start_us - at, "dur": end_us - start_us + 2 * at} for at in range(30, 0, -1)]
    # A compacted copy's report knows no layers, so the rows must come from the trace.
    with opened(compact_view(label(trace, tmp_path, "--parts"))) as page:
        PerfettoFrame(page).wait_for_rows("Step stages", "Layer guide", "GPU lane 1")
        assert "compact view" in page.inner_text("#summary")
        assert page.is_hidden("#controls")


@pytest.mark.parametrize("height", [650, 560])
def test_kernels_are_in_view_below_many_guide_rows_in_a_small_window(opened, tmp_path, height):
    capture = Capture(training=True, recompute=True, step_style="profiler")
    view = label(generate(Model(depth=4), capture, seed=1), tmp_path, "--max-gpu-lanes", 10, "--parts")
    with opened(view, viewport={"width": 1366, "height": height}) as page:
        perfetto = PerfettoFrame(page)
        perfetto.wait_for_rows("Step stages", *["Layer guide"] * 3, "GPU lane 1")
        assert bool(perfetto.pinned_rows()) == (height < 650)


def with_report(folder, report):
    (folder / "trace.json").write_text('{"traceEvents": [{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 1}]}')
    write_report(folder / "trace.json", report)
    return folder / "trace.json"


def test_the_summary_works_without_perfetto_and_names_stay_text(opened, ui_url, tmp_path):
    report = made_up_report(stacks=2, text=MARKUP)
    report["labelled_passes"][-2]["method"] = "anchor"
    with opened(with_report(tmp_path, report), ui_is_reachable=False) as page:
        assert f"{ui_url} cannot be reached" in page.wait_for_selector("#problem").inner_text()
        assert page.locator("#summary").bounding_box()["width"] == page.viewport_size["width"]
        page.click("details[data-group='1'] > summary")
        page.click("[data-group='1'] .bars [data-layer='1']")
        assert "wall 300.0\N{NO-BREAK SPACE}µs" in page.inner_text("#selection")
        assert page.text_content("#selection .name > code") == f"top {MARKUP}"
        assert page.locator("#stack option:checked").inner_text() == f"stack1 {MARKUP}"
        assert MARKUP in page.locator("#pass option:checked").inner_text()
        assert page.locator("img").count() == 0
        page.click("#next-pass")
        assert "anchor interval 300.0" in page.inner_text("#selection")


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


def test_layers_that_the_summary_omits_are_reachable(opened, tmp_path):
    report = made_up_report(depth=200, passes=3, stacks=2)
    with opened(with_report(tmp_path, report), ui_is_reachable=False) as page:
        assert page.locator(".bars [data-layer='199']").count() == 0
        page.select_option("#stack", "1")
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


def test_a_cut_copy_gets_one_piece_of_advice_and_reaches_perfetto_only_on_request(opened, labelled, tmp_path):
    (tmp_path / "cut.json.gz").write_bytes(labelled.read_bytes()[:-2000])
    shutil.copy(f"{labelled}.layers.json", tmp_path / "cut.json.gz.layers.json")
    with opened(tmp_path / "cut.json.gz", ui_is_reachable=False) as page:
        assert "cut.json.gz is damaged: the gzip data is truncated" in page.inner_text("#problem")
        assert "--salvage" in page.inner_text("#problem")
        assert page.inner_text("#summary") == "cut.json.gz"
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
        perfetto.wait_for_rows("stream")
        assert "No report" in page.inner_text("#summary")
        assert_fills(perfetto.window_ns(), (trace.work[0].start_ns, trace.work[-1].end_ns), 1)


def test_wait_delays_the_load_event_for_a_browsers_own_screenshot_command(opened, stand_in_url, labelled):
    def note_the_state_at_load(page):
        page.add_init_script("addEventListener('load', () => (window.stateAtLoad = document.body.dataset.state))")

    with opened(labelled, "#layer=2&wait=0", ui_url=stand_in_url, prepare=note_the_state_at_load) as page:
        assert page.evaluate("stateAtLoad") == "sent"
