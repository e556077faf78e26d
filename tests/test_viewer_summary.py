"""What lies around Perfetto in the viewer: the answer, its links and tables, and the strip of a layer's kernels."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from layertrack.report.words import lasting, typeset
from support.nested import Kernel
from support.product import labelled_view, report_of
from support.reports import write_report
from support.timed import LAYER, kernels, run_of, saved

pytestmark = pytest.mark.browser

FIXTURES = Path(__file__).with_name("fixtures")
MARKUP = "</script><!--<img src=x onerror=alert(1)>"
SLOW_LAYER, GEMM = 5, "gemm_256x32"
LONG_NAME = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_segment_k_off"
OVERLAPPING = """(labels) => labels.map((label) => label.getBoundingClientRect()).filter((box) => box.width)
    .filter((box, at, boxes) => at && box.top === boxes[at - 1].top && box.left < boxes[at - 1].right).length"""
# The words of these elements that lie on more than one line.
BROKEN_WORDS = r"""(cells) => cells.flatMap((cell) => {
    const [walker, range, broken] = [document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), new Range(), []];
    while (walker.nextNode()) {
        if (walker.currentNode.parentElement.matches(".name > code")) continue;
        for (const word of walker.currentNode.data.matchAll(/\w+/g)) {
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
        }
    }
    return broken;
})"""


@pytest.fixture(scope="module")
def shown(opened, stand_in_url):
    return lambda view, address="", **options: opened(view, address, ui_url=stand_in_url, **options)


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """Layers of 30 kernels, of which L5 has a slow GEMM."""
    more = [Kernel(f"elementwise_{at}", us=2) for at in range(30 - len(LAYER))]
    recording = run_of(lambda number: kernels(**{GEMM: 300 if number == SLOW_LAYER else 100}) + more, depth=80)
    return labelled_view(saved(tmp_path_factory.mktemp("view"), recording))


def duration(time_us):
    return typeset(lasting(1000 * time_us))


def beside(own_us, typical_us):
    return f"{duration(own_us)}typical {duration(typical_us)}"


def lies_within(inner, outer):
    box, frame = inner.bounding_box(), outer.bounding_box()
    return all(box[at] + box[size] <= frame[at] + frame[size] for at, size in (("x", "width"), ("y", "height")))


def test_the_strip_shows_all_of_a_layers_kernels_beside_the_typical_ones(shown, view):
    typical = report_of(view)["breakdown"][0]["kinds"][0]["kernels"]
    with shown(view, f"#pass=1&layer={SLOW_LAYER}") as page:
        rows, strip = page.locator(".beside li"), page.locator("#selection")
        assert page.locator(".beside .name").count() == len(typical) == 30
        assert all(lies_within(row, strip) for row in rows.all())
        assert page.is_hidden("#all-kernels")

        row = page.locator(".beside :is(.slower, .faster)")
        assert row.text_content().endswith(beside(300, 100))
        assert row.locator(".operator").inner_text() == typical[list(LAYER).index(GEMM)]["operator"] == "up"
        row.locator("summary").click()
        assert row.locator(".name > code").inner_text() == GEMM

        page.set_viewport_size({"width": 1366, "height": 650})
        page.click("#all-kernels")
        assert all(lies_within(row, strip) for row in rows.all())


def test_the_strip_tells_two_gemms_of_one_name_apart_by_their_grids(shown, tmp_path):
    pair = [Kernel("gemm", us=204), Kernel("gemm", us=17)]
    in_l0 = [Kernel("gemm", us=19), Kernel("gemm", us=249)]
    source = saved(tmp_path, run_of(lambda number: kernels(gemm_64x32=pair if number else in_l0)))
    document = json.loads(source.read_bytes())
    for event in document["traceEvents"]:
        if event["name"] == "gemm":
            event["args"]["grid"] = [1, 128, 1] if event["dur"] > 100 else [1, 1, 2]
    source.write_text(json.dumps(document))
    with shown(labelled_view(source), "#layer=0") as page:
        rows = page.locator(".beside li")
        assert rows.nth(1).text_content().endswith(beside(249, 204))
        assert rows.nth(2).text_content().endswith(beside(19, 17))


def test_the_strip_gives_a_doubt_in_place_of_a_comparison(shown, view, tmp_path):
    report = report_of(view)
    report["layers"][2] |= {"doubt": MARKUP, "kind": "doubt", "own_us": None}
    write_report(shutil.copy(view, tmp_path / "copy.json"), report)
    with shown(tmp_path / "copy.json", "#pass=0&layer=2") as page:
        assert f"In doubt: {MARKUP}." in page.inner_text("#selection")
        assert page.text_content("#selection .name > code") in report["kernel_names"]


def test_a_sentence_leads_to_the_layer_that_it_names_and_a_narrow_axis_stays_legible(shown, view, tmp_path):
    report = report_of(view)
    report["notes"] = ["L0-L79 were labelled. See L7 of pass 2, L3, the L2 cache and L80."]
    write_report(shutil.copy(view, tmp_path / "copy.json"), report)
    with shown(tmp_path / "copy.json") as page:
        page.click(f".group div > a:text-is('L{SLOW_LAYER}')")
        assert page.inner_text("#selection b").startswith(f"L{SLOW_LAYER} in pass")
        links = page.locator("li", has_text="were labelled").locator("a")
        assert links.all_inner_texts() == ["L7 of pass 2", "L3"]
        links.first.press("Enter")
        assert page.inner_text("#selection b") == "L7 in pass 2"

        page.set_viewport_size({"width": 390, "height": 800})
        assert page.locator(".axis span:visible").count() > 2
        assert page.locator(".axis span").evaluate_all(OVERLAPPING) == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_comparison_shows_every_column_and_matches_its_picture(shown, tmp_path):
    def run(name, us):
        return run_of(lambda _: kernels(**{GEMM: [Kernel(name, us=us)]}))

    base = saved(tmp_path, run(LONG_NAME, 100))
    with shown(labelled_view(saved(tmp_path, run(LONG_NAME.replace("128", "256"), 160)), "--compare", base)) as page:
        section = page.locator("section", has=page.locator(".picture"))
        tables = section.locator(".scrolls:visible")
        assert tables.count()
        assert tables.evaluate_all("(all) => all.filter((one) => one.scrollWidth > one.clientWidth).length") == 0
        assert section.evaluate_all(BROKEN_WORDS) == []

        changes = section.locator("table:visible", has=page.locator("th:text-is('#')")).first
        headings = [heading.lower() for heading in changes.locator("th").all_inner_texts()]
        row = dict(zip(headings, changes.locator("tbody tr").first.locator("td").all_inner_texts(), strict=True))
        marked = section.locator(".picture .marked").last.get_attribute("title")
        assert (row["#"], row["part"].lower()) == (marked.partition(".")[0], "mlp")


def test_the_answer_and_its_caveats_are_those_of_the_report(shown, tmp_path):
    source = saved(tmp_path, run_of(passes=4))
    source.write_bytes(source.read_bytes()[:-3000])
    report = report_of(view := labelled_view(source, "--salvage"))
    assert report["answer"]
    assert report["caveats"]
    with shown(view) as page:
        header = " ".join(page.inner_text("#summary header").split()).lower()
        for text in [*report["answer"], *(caveat["text"] for caveat in report["caveats"])]:
            assert " ".join(typeset(text).split()).lower() in header


@pytest.mark.parametrize("release", ["schema-1", "second-release"])
def test_an_earlier_releases_report_opens_whole(shown, tmp_path, release):
    view = shutil.copy(FIXTURES / f"{release}.view.json.gz", tmp_path / "view.json.gz")
    stored = gzip.decompress((FIXTURES / f"{release}.report.json.gz").read_bytes())
    (tmp_path / "view.json.gz.layers.json").write_bytes(stored)
    report = json.loads(stored)
    last = report["layers"][-1]
    with shown(view, f"#pass={last['pass_index']}&layer={last['layer_id']}") as page:
        page.wait_for_selector("[data-state=sent]")
        assert page.locator(".heat [data-layer]").count() == len(report["layers"])
        assert duration(last["wall_us"]) in page.inner_text("#selection-figures")
        summary = page.text_content("#summary")
        assert ("holds no hash" in summary) == ("output_sha256" not in report)
        assert all(f"L{one['layer_id']} takes" in summary for one in report["layer_groups"][0]["outliers"])
        if release == "second-release":
            assert page.locator(".beside .name").count() == len(report["breakdown"][0]["kinds"][0]["kernels"])
            assert typeset(report["compared"]["headline"])[:40] in summary
            assert page.locator("section .picture").count() == 2 * len(report["comparison"])  # before and after
            assert page.locator(".group .picture").count() == len(report["breakdown"][0]["kinds"])
