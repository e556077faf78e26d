"""Choosing a stack, pass and layer in the viewer, and keeping the choice in the address."""

import pytest

from support.browser import BACK_AT_ITS_FIRST_ADDRESS, PerfettoFrame, assert_fills
from support.product import labelled_view, report_of
from synthetic import Capture, Model, generate

pytestmark = pytest.mark.browser

FORWARD, BACKWARD = "0", "1"  # places in the list of stacks


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    trace = generate(Model(depth=6), Capture(passes=("eager",) * 3, training=True, step_style="profiler"), seed=2)
    return labelled_view(trace.write(tmp_path_factory.mktemp("training") / "run.json"), "--max-gpu-lanes", 10)


def layer_in(view, direction, pass_index, layer_id):
    wanted = {"direction": direction, "pass_index": pass_index, "layer_id": layer_id}
    return next(layer for layer in report_of(view)["layers"] if wanted.items() <= layer.items())


def assert_shows(page, direction, pass_index, layer_id):
    """The lists, the strip and the summary all agree."""
    page.get_by_text(f"L{layer_id} in pass {pass_index}", exact=True).wait_for()
    assert page.inner_text("#selection .stack").endswith(direction)
    assert page.inner_text("#stack option:checked").endswith(direction)
    assert page.inner_text("#pass option:checked").startswith(f"Pass {pass_index} ")
    assert page.inner_text("#layer option:checked").startswith(f"L{layer_id} ")
    groups = page.locator("details[data-group]").all()
    top = min(groups, key=lambda group: group.bounding_box()["y"])
    assert direction in top.locator("h2").first.inner_text().lower()
    assert [group.get_attribute("open") is not None for group in groups] == [group is top for group in groups]


def test_a_link_opens_perfetto_on_its_layer_and_every_back_press_does_something(opened, training):
    def assert_perfetto_shows(*choice):
        assert_shows(page, *choice)
        layer = layer_in(training, *choice)
        perfetto = PerfettoFrame(page)
        assert_fills(perfetto.window_ns(), (int(layer["start_ns"]), int(layer["end_ns"])), 0.9)
        perfetto.frame.wait_for_function(BACK_AT_ITS_FIRST_ADDRESS, polling=20)

    with opened(training, "#direction=backward&pass=1&layer=4") as page:
        # The wait that the manual gives.
        assert page.wait_for_selector("body:not([data-state=loading])").get_attribute("data-state") == "sent"
        page.frame_locator("iframe").get_by_text("Layer guide").first.wait_for()
        assert_perfetto_shows("backward", 1, 4)

        PerfettoFrame(page).window_after(lambda: page.select_option("#pass", index=2))
        page.reload()
        assert_perfetto_shows("backward", 2, 4)
        page.goto("about:blank")
        page.go_back()
        assert_perfetto_shows("backward", 2, 4)

        page.evaluate("history.back()")
        assert_shows(page, "backward", 1, 4)
        page.evaluate("setTimeout(() => history.back())")
        page.wait_for_url("about:blank")


def test_reload_back_and_an_edited_address_keep_everything_on_one_choice(opened, training):
    with opened(training, ui_is_reachable=False) as page:
        page.select_option("#pass", index=1)
        page.click(".heat [data-pass].current [data-layer='4']")
        assert_shows(page, "forward", 1, 4)
        page.select_option("#stack", BACKWARD)
        assert_shows(page, "backward", 1, 4)
        assert page.url.endswith("/#direction=backward&pass=1&layer=4")
        page.reload()
        assert_shows(page, "backward", 1, 4)
        page.evaluate("history.back()")
        page.wait_for_function(f"() => document.querySelector('#stack').value === '{FORWARD}'")
        assert_shows(page, "forward", 1, 4)
        page.evaluate("location.hash = 'direction=backward&gpu=0&pass=2&layer=L0'")
        assert_shows(page, "backward", 2, 0)
        page.click("details[data-group]:not([open]) > summary")
        assert_shows(page, "forward", 2, 0)


def test_an_address_that_the_trace_does_not_fit_says_so(opened, training):
    with opened(training, "#pass=1&layer=6", ui_is_reachable=False) as page:
        assert "asks for layer 6, but the choices are 0, 1, 2, 3, 4, 5." in page.inner_text("#wrong-address")
        assert page.inner_text("#selection b") == "Pass 1"
        for address, words in [("direction=up", "are forward, backward"), ("layers=2", "Its fields are")]:
            page.evaluate(f"location.hash = '{address}'")
            page.locator("#wrong-address", has_text=words).wait_for()
        page.click("#next-layer")
        assert page.is_hidden("#wrong-address")


def test_the_arrow_keys_work_while_a_list_has_the_focus(opened, training):
    with opened(training, "#pass=0&layer=0", ui_is_reachable=False) as page:
        for layer_id, name in enumerate(("#stack", "#pass", "#layer"), 1):
            page.press(name, "ArrowRight")
            assert_shows(page, "forward", 0, layer_id)
        page.press("#layer", "Shift+ArrowRight")
        assert_shows(page, "forward", 1, 3)


def test_a_median_leads_to_the_pass_that_has_it(opened, training):
    median_passes = [
        sorted(range(3), key=lambda index, one=layer_id: layer_in(training, "forward", index, one)["wall_us"])[1]
        for layer_id in range(6)
    ]
    assert len(set(median_passes)) > 1
    with opened(training, ui_is_reachable=False) as page:
        for layer_id, pass_index in enumerate(median_passes):
            bar = page.locator(f".chosen .bars [data-layer='{layer_id}']")
            bar.click()
            assert_shows(page, "forward", pass_index, layer_id)
            figure = bar.get_attribute("title").rpartition(": ")[2]
            assert f"{figure} (median of 3 passes: {figure})" in page.inner_text("#selection-figures")
