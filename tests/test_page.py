"""The page's markup and bounds, on made-up reports in the first release's form, which it must still draw."""

import json
import re

import pytest

from layertrack.report import page as pages
from layertrack.report.stored import answer_of, opened
from support.browser import new_page
from support.html import Parsed
from support.reports import made_up_report

MARKUP = """</style></title></script><!--<img src=x onerror=alert(1)>"'&amp;"""


def render_page(stored):
    report = opened(stored)
    return pages.render_page(answer_of(report), report)


def text_of(report):
    return Parsed(render_page(report)).text


def test_shows_the_evidence_and_the_findings():
    text = text_of(made_up_report())
    for expected in (
        "An earlier release wrote this report",
        "why name",
        "Labelled L0-L7 of stack0 name: 3 passes.",
        "These figures are exact.",
        "L1 takes 3.00x its kind (+200.0 µs)",
        "cause name",
        "reason name",
        "note name",
        "repair name (2)",
        "compact view: 144 streams on 6 lanes",
        "nothing ran faster",
    ):
        assert expected in text
    assert "Showing" not in text
    assert "Not drawn" not in text


def test_says_when_labels_are_less_than_verified():
    report = made_up_report(stacks=2)
    doubts = ("unverified", "asserted", "partial", "host time")
    assert not any(doubt in text_of(report) for doubt in doubts)
    report["partial"] = True
    report["stacks"][0] |= {"verification": "unverified", "time_base": "host"}
    report["stacks"][1] |= {"verification": "asserted"}
    header = re.search("<header>.*</header>", render_page(report))[0]
    assert all(doubt in header for doubt in doubts)
    assert "numbers verified" not in header


def test_heat_is_measured_against_a_layers_own_kind():
    report = made_up_report(depth=8, passes=2)
    report["layers"][8 + 7]["wall_us"] = 100.0  # usual for kind A, but fast for L7, of kind B
    levels = [cell["class"] for cell in Parsed(render_page(report)).heat_cells()]
    assert levels[:8] == ["h2", "h6", "h2", "h2", "h2", "h2", "h2", "h2"]
    assert levels[8:] == ["h2", "h6", "h2", "h2", "h2", "h2", "h2", "h0"]


def test_names_stay_text():
    plain, hostile = (Parsed(render_page(made_up_report(text=text))) for text in ("name", MARKUP))
    assert hostile.shape() == plain.shape()
    for place in ("source", "output", "gpu", "stack0", "phase", "reason", "cause", "lane", "kernel", "note"):
        assert f"{place} {MARKUP}" in hostile.text


def test_unprintable_characters_are_replaced():
    page = render_page(made_up_report(text="层\x00\x1b\u202e\ud83d"))
    assert "层\ufffd\ufffd\ufffd\ufffd".encode() in page.encode()
    assert not re.search("[\x00\x1b\u202e]", page)


def test_a_report_of_100000_layers_stays_small_and_keeps_its_slowest_pass():
    report = made_up_report(depth=64, passes=1600)
    slow = report["labelled_passes"][777]
    slow["end_ns"] = str(int(slow["end_ns"]) + 1)
    page = render_page(report)
    assert len(page.encode()) < 300_000
    assert re.search(r"Showing \d+ of 1,600 passes", page)
    assert {0, 777, 1599} <= set(map(int, re.findall(r">pass (\d+)<", page)))


def test_every_list_is_bounded_and_says_what_it_omits():
    report = made_up_report(depth=600, passes=4, stacks=20, text="long" * 250)
    report["left_out"] = [report["left_out"][0] | {"reason": f"reason {number}"} for number in range(5000)]
    report["notes"] *= 300
    report["gpus"] *= 64
    report["layer_groups"][0]["outliers"] *= 90
    report["sample_pass"] |= {
        "names": [f"{number} {'x' * 3000}" for number in range(200)],
        "lanes": [{"name": "lane", "slices": [[at * 900, 5, at] for at in range(200)] * 2}]
        * 10,  # as releases bound it
        "omitted_slices": 5,
    }
    page = render_page(report)
    assert len(page.encode()) < 1_300_000
    for total in ("600 layers", "20 groups", "301 notes", "64 GPUs"):
        assert re.search(rf"Showing \d+ of {total}", page)
    assert all(
        f"({rest} in the report.)" in page for rest in ("8 more stacks", "4,997 more reasons", "78 more findings")
    )
    assert "Not drawn: 5 GPU events" in page


def test_layers_that_take_no_time():
    report = json.loads(json.dumps(made_up_report()), parse_float=lambda _: 0.0)
    assert [cell["class"] for cell in Parsed(render_page(report)).heat_cells()] == ["h2"] * 24


def test_a_compact_report_has_no_charts():
    empty = {key: [] for key in ("stacks", "labelled_passes", "left_out", "layers", "layer_groups")}
    text = text_of(made_up_report() | empty | {"status": "compacted", "sample_pass": None})
    assert "144 streams on 6 lanes" in text
    assert "no layer figures" in text
    assert "Time per layer" not in text


@pytest.fixture
def page_url(tmp_path):
    (tmp_path / "page.html").write_text(render_page(made_up_report(text=MARKUP + "x" * 300)), encoding="utf-8")
    return (tmp_path / "page.html").as_uri()


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


TEXT_COLOURS = """() => [...document.querySelectorAll("main *")]
    .filter((one) => [...one.childNodes].some((node) => node.nodeType === Node.TEXT_NODE) && one.checkVisibility())
    .map((one) => {
        let ground = one;
        // The key's labels hang below the colours that they name.
        while (ground.matches(".key i") || getComputedStyle(ground).backgroundColor === "rgba(0, 0, 0, 0)")
            ground = ground.parentElement;
        return [one.textContent, getComputedStyle(one).color, getComputedStyle(ground).backgroundColor];
    })"""


@pytest.mark.browser
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_reads_offline_in_either_scheme(browser, page_url, scheme):
    with new_page(browser, [page_url], color_scheme=scheme, viewport={"width": 420, "height": 800}) as page:
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(page_url)
        assert (requests, complaints) == ([page_url], [])
        assert page.evaluate("document.documentElement.scrollWidth") == 420
        assert (luminance(page.evaluate("getComputedStyle(document.body).backgroundColor")) < 0.1) == (scheme == "dark")
        texts = page.evaluate(TEXT_COLOURS)
        assert len(texts) > 50
        for text, *colours in texts:
            darker, lighter = sorted(map(luminance, colours))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text


@pytest.mark.browser
def test_charts_are_to_scale_and_guides_lie_above_their_kernels(browser, page_url):
    with new_page(browser, [page_url], java_script_enabled=False) as page:
        page.goto(page_url)
        heights = [bar.bounding_box()["height"] for bar in page.locator(".bars i").all()]
        assert [height / heights[0] for height in heights] == pytest.approx([1, 3, 1, 1.5, 1, 1, 1, 1.5], rel=0.02)

        page.click(".sample > summary")
        widths = []
        for zoom in ("zoom1", "zoom16"):
            page.click(f"label[for={zoom}]")
            first, *_, last = (guide.bounding_box() for guide in page.locator(".guides > div").all())
            kernels = page.locator(".rows path").bounding_box()
            assert first["y"] + first["height"] <= kernels["y"]
            assert first["x"] == pytest.approx(kernels["x"], abs=1)
            assert last["x"] + last["width"] == pytest.approx(kernels["x"] + kernels["width"], abs=1)
            widths.append(first["width"])
        assert widths[1] / widths[0] == pytest.approx(16, rel=0.01)
