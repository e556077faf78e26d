"""--markdown, as GitHub's own parser reads it, and --svg."""

import re
from xml.etree import ElementTree

import pytest

from support.nested import Kernel, module, record
from support.timed import LAYER, Model, kernels, run_of, said, saved
from support.tools import require

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = [
    "a|b|c",
    "a`b``c",
    "<img src=x onerror=alert(1)>",
    "</text><script>1</script>",
    "[x](http://example.test)",
    "![x](y) www.example.test",
    "**b** _i_ ~~s~~ &amp; a\\",
    "a\n# heading\n\x00\x1b",
    "someone@example.test",
]


def written(folder, new, base=None):
    paths = {flag: folder / f"out.{flag}" for flag in ("markdown", "svg")}
    flags = [word for flag, path in paths.items() for word in (f"--{flag}", path)]
    said(folder, new, *flags, *(("--compare", saved(folder, base, "base.json")) if base else ()))
    return paths["markdown"].read_text(encoding="utf-8"), ElementTree.parse(paths["svg"]).getroot()


def rendered(markdown):
    require("cmarkgfm")
    import cmarkgfm

    html = cmarkgfm.github_flavored_markdown_to_html(markdown, cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE)
    return ElementTree.fromstring(f"<body>{html}</body>")


def words(element):
    return "".join(element.itertext()).replace("\N{WORD JOINER}", "").replace("\N{NO-BREAK SPACE}", " ")


def table_rows(table):
    return [[words(cell) for cell in row] for row in table.iter("tr")]


def boxes(svg):
    return [(box[0].text, float(box.get("width"))) for box in svg.iter(f"{SVG}rect") if len(box)]


def test_the_breakdown_is_a_table_with_a_line_on_method(tmp_path):
    page = rendered(written(tmp_path, run_of())[0])
    table = next(table for table in page.iter("table") if table_rows(table)[0][0] == "#")
    assert [(row[3], float(row[1])) for row in table_rows(table)[1:]] == list(LAYER.items())
    assert "The layers take 2.47 ms, 92% of a step" in words(page)
    assert "each instant of the GPU is charged once" in " ".join(map(words, page.iter("sub")))


def test_the_comparison_gives_the_step_and_the_kernel_that_changed(tmp_path):
    page = rendered(written(tmp_path, run_of(lambda _: kernels(flash_fwd=100)), run_of())[0])
    rows = [row for table in page.iter("table") for row in table_rows(table)]
    assert ["step", "2.69 ms", "3.09 ms", "+400.0 µs"] in rows
    assert ["5", "attention", "50.0", "100.0", "+50.0", "flash_fwd"] in rows


def test_the_drawing_is_to_scale_and_stands_alone(tmp_path):
    svg = written(tmp_path, run_of())[1]
    widths = [width for _, width in boxes(svg)]
    assert [width / sum(widths) for width in widths] == pytest.approx([us / 300 for us in LAYER.values()], abs=0.001)
    assert all(word in words(svg) for word in (*LAYER, "attention", "MLP", "lane 1", "A drawing"))
    assert svg.find(f"{SVG}rect").get("fill") == "#fff"


def test_both_runs_are_drawn_on_one_scale_with_the_difference_marked(tmp_path):
    svg = written(tmp_path, run_of(lambda _: kernels(flash_fwd=100)), run_of())[1]
    before, after = (width for tip, width in boxes(svg) if "flash_fwd" in tip)
    assert after / before == pytest.approx(2, abs=0.01)
    assert len(list(svg.iter(f"{SVG}polygon"))) == 1


@pytest.mark.parametrize("name", HOSTILE)
@pytest.mark.parametrize("with_base", [False, True])
def test_a_name_stays_text(tmp_path, name, with_base):
    def layer(number):
        return kernels(silu_and_mul=[module(name, Kernel(name, us=400 if number else 900))])

    model = Model()
    passes = [model.one_pass(layer) for _ in range(3)]
    new = record(*(item for one in passes for item in (one, Kernel(name, us=3000))))
    markdown, svg = written(tmp_path, new, run_of() if with_base else None)
    page = rendered(markdown)
    ours = {
        "body",
        "h3",
        "h4",
        "blockquote",
        "p",
        "strong",
        "code",
        "sub",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "ul",
        "li",
    }
    assert {element.tag for element in page.iter()} <= ours
    rows = [
        re.findall(r"(?<!\\)\|", line) for line in markdown.splitlines() if line.startswith("|") and "| --" not in line
    ]
    assert [len(bars) - 1 for bars in rows] == [len(row) for row in page.iter("tr")]
    plain = "".join(character if character.isprintable() else " " for character in name)
    assert plain in [words(code) for code in page.iter("code")]
    assert {element.tag.removeprefix(SVG) for element in svg.iter()} <= {
        "svg",
        "title",
        "rect",
        "text",
        "line",
        "polygon",
    }
    assert not any("href" in key or key.startswith("on") for element in svg.iter() for key in element.attrib)
    assert plain.strip() in words(svg)
