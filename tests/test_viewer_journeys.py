"""From the command line to the screen: a folder of ranks, a merged file, a forwarded port and a second browser."""

import pytest

from support.browser import (
    BACK_AT_ITS_FIRST_ADDRESS,
    IS_LOADED,
    ROWS_IN_VIEW,
    WINDOW_NS,
    PerfettoFrame,
    assert_fills,
    forwarded,
    new_page,
    viewer,
)
from support.firefox import firefox, until
from support.nested import Kernel, record
from support.product import label, labelled_view, report_of
from support.timed import Model as TimedModel
from support.timed import kernels
from synthetic import Capture, Model, generate, generate_ranks, merge

pytestmark = pytest.mark.browser

LATE_RANK, BAD_PASS, BAD_LAYER = 2, 3, 5


def span_of(view, entries, **wanted):
    one = next(one for one in report_of(view)[entries] if wanted.items() <= one.items())
    return int(one["start_ns"]), int(one["end_ns"])


def rank_of(number):
    """In one layer of one pass a GEMM of the late rank takes 5 ms more, and the others wait in the all-reduce."""

    def layer(pass_index, layer_id):
        delay_us = 5000 * ((pass_index, layer_id) == (BAD_PASS, BAD_LAYER))
        own_us, wait_us = (delay_us, 0) if number == LATE_RANK else (0, delay_us)
        return [*kernels(gemm_256x32=100 + own_us), Kernel("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", 20 + wait_us)]

    model = TimedModel()
    return record(*(model.one_pass(lambda layer_id, at=at: layer(at, layer_id), head_us=200 + at) for at in range(5)))


def test_a_folder_behind_a_forwarded_port_opens_on_the_late_ranks_bad_pass(browser, ui_url, tmp_path):
    for number in range(4):
        rank_of(number).write(tmp_path / f"TP-{number}.trace.json")
    label(tmp_path).succeeded()
    late, waiting = (tmp_path / f"TP-{number}.layers.trace.json" for number in (LATE_RANK, 0))
    with viewer(tmp_path, "--ui-url", ui_url) as server, forwarded(server.port) as port:
        url = f"http://127.0.0.1:{port}{server.path}"
        with new_page(browser, [url, ui_url]) as page:
            page.goto(url)
            assert page.locator("#rank option").all_inner_texts() == ["TP-0", "TP-1", "TP-2 · late", "TP-3"]
            assert (page.input_value("#rank"), page.inner_text("#selection b")) == ("TP-2", f"Pass {BAD_PASS}")
            perfetto = PerfettoFrame(page)
            perfetto.wait_for_rows("Layer guide")
            assert_fills(perfetto.window_ns(), span_of(late, "labelled_passes", pass_index=BAD_PASS), 1)
            bad_layer = {"pass_index": BAD_PASS, "layer_id": BAD_LAYER}
            assert_fills(perfetto.window_after(lambda: page.click("#late")), span_of(late, "layers", **bad_layer), 0.9)
            assert "gemm_256x32" in page.inner_text(".beside .slower")

            page.select_option("#rank", "TP-0")
            page.wait_for_url(f"**/?rank=TP-0#pass={BAD_PASS}&layer={BAD_LAYER}")
            perfetto = PerfettoFrame(page)
            assert perfetto.frame.evaluate("app.trace.traceInfo.traceTitle").startswith(waiting.name)
            assert_fills(perfetto.window_ns(), span_of(waiting, "layers", **bad_layer), 0.9)
            assert "AllReduce" in page.inner_text(".beside .slower")
            assert "TP-2" in page.inner_text("#summary header")

            page.click("#next-pass")
            page.click("#late")
            page.wait_for_url("**/?rank=TP-2#*")
            page.get_by_text(f"L{BAD_LAYER} in pass {BAD_PASS}", exact=True).wait_for()
            assert page.is_hidden("#wrong-address")


def test_a_merged_file_opens_with_the_late_gpu_on_top(opened, tmp_path):
    model = Model(depth=6, communication=True, slow_layer=3)
    ranks = generate_ranks(model, Capture(passes=("eager",) * 3, cpu_ops=False), ranks=4, slow_rank=LATE_RANK)
    view = labelled_view(merge(ranks).write(tmp_path / "merged.json"), "--max-gpu-lanes", 2)
    late = report_of(view)["stragglers"][0]
    with opened(view) as page:
        perfetto = PerfettoFrame(page)
        perfetto.wait_for_rows(*["Layer guide", "GPU lane 1"] * 4)
        groups = perfetto.frame.evaluate("app.trace.workspace.children.map((group) => group.name)")
        assert len(groups) == len(set(groups)) == 8  # every GPU and every host
        assert groups[0].startswith("[TP02] 2")
        assert "[TP02] 2" in page.inner_text("#stack option:checked")
        pass_index = late["pass_index"]
        assert_fills(perfetto.window_ns(), span_of(view, "labelled_passes", pid="[TP02] 2", pass_index=pass_index), 1)
        window = perfetto.window_after(lambda: page.select_option("#stack", index=0))
        assert page.inner_text("#selection b") == f"Pass {pass_index}"
        assert_fills(window, span_of(view, "labelled_passes", pid="[TP00] 0", pass_index=pass_index), 1)


def test_firefox_opens_a_layer_follows_a_click_and_goes_back(ui_url, stand_in_url, tmp_path):
    view = labelled_view(generate(Model(depth=6), Capture(cpu_ops=False), seed=1).write(tmp_path / "run.json"))

    def assert_shows(layer_id):
        span = span_of(view, "layers", pass_index=1, layer_id=layer_id)
        until(lambda: int(fox.evaluate(WINDOW_NS, in_frame=True)[0]) in range(2 * span[0] - span[1], span[0]))
        assert_fills(tuple(map(int, fox.evaluate(WINDOW_NS, in_frame=True))), span, 0.9)
        assert fox.evaluate("() => document.querySelector('#selection b').textContent") == f"L{layer_id} in pass 1"

    def wait_for_perfetto():
        until(lambda: fox.evaluate("() => document.body.dataset.state") == "sent")
        until(lambda: fox.evaluate(IS_LOADED, in_frame=True) and fox.evaluate(BACK_AT_ITS_FIRST_ADDRESS, in_frame=True))

    with viewer(view, "--ui-url", ui_url) as server, firefox(tmp_path / "profile", [server.url, ui_url]) as fox:
        with pytest.raises(AssertionError, match="proxyConnectFailure"):  # even this test's other site is out of reach
            fox.send("Navigate", url=stand_in_url)
        fox.send("Navigate", url=server.url + "#pass=1&layer=1")
        wait_for_perfetto()
        assert_shows(1)
        rows = " | ".join(fox.evaluate(ROWS_IN_VIEW, in_frame=True))
        assert "Layer guide 6 | stream 7" in rows

        fox.click(".heat [data-pass='1'] [data-layer='4']")
        assert_shows(4)
        fox.evaluate("() => void (delete document.body.dataset.state, setTimeout(() => location.reload()))")
        wait_for_perfetto()
        fox.evaluate("() => history.back()")
        assert_shows(1)
