"""Each kind of Markdown that the tool writes, as a pull request would show it."""

import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from support.product import label
from support.tools import require
from synthetic import Capture, Model, generate, generate_ranks

CAPTURE = Capture(passes=("eager",) * 4, prefills=1, step_style="sglang")
MODEL = Model(depth=8, layout="hybrid", communication=True, slow_layer=2)


def one_run(folder):
    return [generate(MODEL, CAPTURE, seed=1).write(folder / "_run_[1]_.json"), "--breakdown"]


def comparison(folder):
    base = generate(Model(depth=8, layout="hybrid", communication=True, fused_norms=False), CAPTURE, seed=2)
    return [*one_run(folder), "--compare", base.write(folder / "base_[0].json")]


def ranks(folder):
    (folder / "ranks").mkdir()
    for rank, trace in enumerate(generate_ranks(MODEL, CAPTURE, ranks=3, slow_rank=1)):
        trace.write(folder / "ranks" / f"run (1)_TP-{rank}.trace.json")
    return [folder / "ranks"]


def words(text):
    return " ".join(text.replace("\N{WORD JOINER}", "").replace("µs", "us").split()).lower()


@pytest.mark.parametrize("arguments", [one_run, comparison, ranks])
def test_github_shows_the_answer_and_whole_tables(tmp_path, arguments):
    require("cmarkgfm")
    import cmarkgfm

    path = tmp_path / "pr.md"
    summary = label(*arguments(tmp_path), "--tables-only", "--json", "--markdown", path).succeeded().summary
    markdown = path.read_text(encoding="utf-8")
    html = cmarkgfm.github_flavored_markdown_to_html(markdown, cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE)
    page = ElementTree.fromstring(f"<body>{html}</body>")
    text = words("".join(page.itertext()))

    said = [*summary["answer"], *(caveat["text"] for caveat in summary["caveats"])]
    assert said
    assert [sentence for sentence in said if words(sentence) not in text] == []
    # GitHub shows a broken table as a paragraph, and drops a row's extra cells without a sign.
    rows = [line for line in markdown.splitlines() if line.startswith("|") and re.search(r"[^-|: ]", line)]
    assert [len(row) for row in page.iter("tr")] == [len(re.findall(r"(?<!\\)\|", row)) - 1 for row in rows] != []
    prose = "".join("".join(block.itertext()) for block in page if block.tag != "pre")
    assert not re.search(r"[|`\\]|\*\*", prose)
    links = [tmp_path / unquote(link.get("href")) for link in page.iter("a")]
    assert all(link.is_file() for link in links)
    assert bool(links) == (arguments is ranks)
