"""One answer: the same figures and caveats in every format, told first, and on one screen."""

import csv
import gzip
import json
import re
from pathlib import Path

import pytest

from layertrack.kernel_names import WIDTH, short_name, short_names
from layertrack.report.blocks import Answer, Caveat, Grid, Look, Sentence, Table, Topic
from layertrack.report.markdown import render_markdown
from layertrack.report.page import render_page
from layertrack.report.page_parts.summary import render_summary
from layertrack.report.stored import answer_keys, answer_of, opened
from layertrack.report.summary import summary_lines
from layertrack.report.svg import render_svg
from layertrack.report.words import lasting
from support.html import Parsed
from support.nested import Kernel, module, note, record
from support.product import label, report_of
from support.timed import Model as TimedModel
from support.timed import figures, kernels, run_of, said, saved
from synthetic import Capture, Damage, Model, damage, generate

FIXTURES = Path(__file__).parent / "fixtures"
FLAGS = ("markdown", "svg", "html", "csv")
REPLAYS = Capture(passes=("graph",) * 3, module_scopes=False)


def plain(text):
    text = re.sub(r"[`*\N{WORD JOINER}]", "", text)
    return " ".join(text.replace("µs", "us").replace("→", "->").split())


def every_format(folder, source, *flags):
    """The report, the CSV's rows, and the text of each format that has sentences."""
    files = [word for flag in FLAGS for word in (f"--{flag}", folder / flag)]
    done = label(source, "--output", folder / "view.json", *files, *flags).succeeded()
    report, read = report_of(folder / "view.json"), lambda flag: (folder / flag).read_text(encoding="utf-8")
    texts = {
        "summary": " ".join(done.stdout.split()),
        "markdown": plain(Parsed(read("markdown")).text),
        "svg": plain(Parsed(read("svg")).text),
        "page": plain(Parsed(read("html")).said),
        "viewer": plain(Parsed(render_summary(opened(report), in_viewer=True)).said),
    }
    return report, list(csv.DictReader(read("csv").splitlines())), texts


def cut_short(folder):
    source = saved(folder, generate(Model(depth=8), Capture(passes=("graph",) * 6, module_scopes=False)))
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 9 // 10])
    return source, "--salvage", "--num-layers", 8


def anchored(folder, trace, offset, *flags):
    anchor = ("--anchor-regex", "flash_fwd", "--anchor-offset", offset, "--phase", "decode", "--evidence", "known")
    return saved(folder, trace), "--num-layers", 8, *anchor, *flags


def with_a_lost_kernel(folder):
    trace = generate(Model(depth=8), Capture(passes=("eager",) * 3, cpu_ops=False), seed=1)
    lost_us = trace.work[trace.index_of(pass_id=1, layer=4) + 2].start_ns / 1000
    recorded = (event for event in trace.events if event.get("cat") == "kernel")
    trace.events.remove(min(recorded, key=lambda event: abs(float(event["ts"]) - lost_us)))
    return (saved(folder, trace),)


CAVEATS = {
    "partial result": cut_short,
    "unverified": lambda folder: anchored(folder, run_of(), 3, "--trust-anchor"),
    "asserted": lambda folder: anchored(folder, record(*["flash_fwd"] * 8), 0),
    "anchor to anchor": lambda folder: anchored(folder, run_of(), 0),
    "in doubt": with_a_lost_kernel,
    "left out": lambda folder: (
        saved(folder, damage(generate(Model(depth=8), REPLAYS), Damage(start=25))),
        *("--num-layers", 8),
    ),
    "inferred boundaries": lambda folder: (saved(folder, generate(Model(depth=8), REPLAYS)), "--num-layers", 8),
    "low coverage": lambda folder: (saved(folder, run_of(head_us=9000)),),
    "unlike work": lambda folder: (
        saved(folder, run_of(step="step[DECODE bs=8]")),
        *("--compare", saved(folder, run_of(step="step[DECODE bs=64]"), "base.json")),
    ),
    "host time": lambda _: (FIXTURES / "cpu-torch.trace.json.gz",),
}


@pytest.mark.parametrize("name", CAVEATS)
def test_a_caveat_reaches_every_format_and_the_figures_agree(tmp_path, name):
    report, rows, texts = every_format(tmp_path, *CAVEATS[name](tmp_path))
    caveat = next(caveat for caveat in report["caveats"] if caveat["label"] == name)
    wanted = [f"{name.capitalize()}: {caveat['text']}", *report["answer"]]
    if "compared" not in report and (kinds := report["breakdown"][0]["kinds"]):
        wanted.append(max(kinds, key=lambda kind: len(kind["layer_ids"]) * kind["wall_us"])["sentence"])
    assert [(where, one) for where, text in texts.items() for one in wanted if one not in text] == []
    assert all(name in row["caveats"].split("; ") for row in rows)
    assert [float(row["wall_us"]) for row in rows] == [layer["wall_us"] for layer in report["layers"]]


def test_a_sound_run_has_no_caveat(tmp_path):
    report, rows, _ = every_format(tmp_path, saved(tmp_path, run_of()))
    assert (report["caveats"], {row["caveats"] for row in rows}) == ([], {""})


def test_the_step_comes_first_then_the_slow_layer_and_the_method_only_on_request(tmp_path):
    trace = run_of(lambda number: kernels(flash_fwd=2000 if number == 5 else 50))
    summary, lines = figures(tmp_path, trace), said(tmp_path, trace).splitlines()
    assert lasting(1000 * summary["steps"][0]["total_us"]) in lines[0]
    assert summary["answer"][-1].startswith("Look first: L5 takes")
    assert sum("L5 takes" in line for line in lines) == 1
    how = summary["stacks"][0]["how"][0]
    assert how not in " ".join(" ".join(lines).split())
    assert how in " ".join(said(tmp_path, trace, "--check").split())


def test_a_refusal_still_tells_the_step(tmp_path):
    source = saved(tmp_path, generate(Model(depth=8), REPLAYS))
    done, (step, *_) = label(source), label(source, "--json").summary["steps"]
    assert done.code == 3
    assert lasting(1000 * step["total_us"]) in done.stdout.splitlines()[0]


def test_drafting_is_told_at_once_with_how_to_label_it(tmp_path):
    trace = generate(
        Model(depth=8), Capture(passes=("graph",) * 4, module_scopes=False, draft_steps=3, step_style="sglang")
    )
    source = saved(tmp_path, trace)
    for flags, is_told in (([], True), (["--num-layers", 8], True), (["--num-layers", 8, "--draft-layers", 1], False)):
        answer = label(source, "--tables-only", "--json", *flags).summary["answer"]
        assert any(re.match(r"Drafting takes \d+% .*--draft-config", text) for text in answer) == is_told


def test_tables_only_says_nothing_of_perfetto(tmp_path):
    trace = run_of(lambda _: kernels(flash_fwd=[Kernel("flash_fwd", us=50, gap_us=-2)]))
    assert "Perfetto" in label(saved(tmp_path, trace)).stdout
    assert "Perfetto" not in said(tmp_path, trace)


def many_sizes():
    model = TimedModel()

    def layer(number):
        return kernels(silu_and_mul=[Kernel(f"{'very_long_name_' * 9}{number % 4}", us=90)] * (1 + number % 4))

    steps = [f"step[{phase} bs={size} toks={size}]" for phase in ("DECODE", "EXTEND", "MIXED") for size in (1, 2, 3)]
    return record(*(model.one_pass(layer, step) for step in steps for _ in range(3)))


def test_a_crowded_summary_fits_the_screen_and_keeps_what_was_labelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    many_sizes().write(tmp_path / "run.json")
    lines = label("run.json", "--max-gpu-lanes", 10, "--csv", "a.csv").succeeded().stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120
    assert any(line.startswith("Labelled L0-L7") for line in lines)
    assert any("--breakdown" in line for line in lines)


def test_the_breakdown_is_bounded_and_the_page_has_the_rest(tmp_path):
    def layer(number):
        many = [Kernel(f"{'very_long_name_' * 9}{number % 4}_{at}", us=20 + at) for at in range(36)]
        return kernels(silu_and_mul=[module("Long" * 20, *many)])

    model, steps = TimedModel(), [f"step[{phase} bs=2 toks=2]" for phase in ("DECODE", "EXTEND", "MIXED")]
    trace = record(*(model.one_pass(layer, step) for step in steps for _ in range(3)))
    lines = said(tmp_path, trace, "--breakdown", "--html", tmp_path / "page.html").splitlines()[:-2]
    assert len(lines) <= 220
    assert max(map(len, lines)) <= 120
    assert any("Not listed" in line for line in lines)
    page = Parsed((tmp_path / "page.html").read_text(encoding="utf-8")).text
    assert (page.count("Kernel by kernel"), "Not listed" in page, "LongLong" in page) == (12, False, True)


def test_among_several_groups_the_look_says_whose_it_is_and_is_said_once(tmp_path):
    model, slow = TimedModel(), lambda number: kernels(flash_fwd=2000 if number == 5 else 50)
    passes = [model.one_pass(slow, "step[DECODE bs=2]") for _ in range(3)] + [model.one_pass(step="step[DECODE bs=1]")]
    text = said(tmp_path, record(*passes))
    assert "Look first (decode, batch 2): L5 takes" in text
    assert text.count("L5 takes") == 1


def test_a_caveat_that_is_the_answer_is_said_once():
    caveat = Caveat("unlike work", "the sizes differ.")
    answer = Answer("", [Topic("T", [Sentence(caveat.sentence)], caveats=[caveat])])
    texts = ["".join(summary_lines(answer)), *(draw(answer) for draw in (render_markdown, render_svg, render_page))]
    assert [text.count(caveat.text) for text in texts] == [1] * 4


def test_caveats_are_never_cut_and_the_largest_look_wins():
    looks = [Look(0.1, Sentence("small")), Look(0.3, Sentence("large"))]
    topic = Topic("T", [Sentence("Lead.")], [Sentence("Filler.")] * 40, caveats=[Caveat("odd", "mind.")], looks=looks)
    lines = summary_lines(Answer("", [topic], ["kept"]), room=6)
    assert lines[:5] == ["Lead.", "Look first: large", "Filler.", "Odd: mind.", "Note: kept"]
    assert len(lines) == 6


def test_two_groups_never_share_a_heading(tmp_path):
    model = TimedModel()
    passes = [model.one_pass(lambda _, us=us: kernels(flash_fwd=us)) for us in (50, 50, 900, 900)]
    titles = [group["title"] for group in figures(tmp_path, record(*passes))["breakdown"]]
    assert sorted(titles) == ["2 passes (from pass 0)", "2 passes (from pass 2)"]


def test_a_hash_in_an_annotation_is_left_out(tmp_path):
    names = [f"## Call CompiledFxGraph {mark} ##" for mark in ("f4lvzqhnd2qbgpxsbjnl", "fab3x7kqwertyuiop2aa")]
    trace = record(*(note(name, TimedModel().one_pass()) for name in names))
    assert figures(tmp_path, trace, "--check")["contents"]["annotations"] == {"## Call CompiledFxGraph ##": 2}


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("mode", [[], ["--check"], ["--tables-only"]])
def test_a_taken_name_is_refused_under_its_own_flag(tmp_path, flag, mode):
    (taken := tmp_path / "taken").write_text("mine")
    done = label(FIXTURES / "sample.trace.json.gz", f"--{flag}", taken, *mode)
    assert (done.code, taken.read_text()) == (2, "mine")
    assert f"--{flag}" in done.stderr
    assert "--output" not in done.stderr


def test_a_grid_and_links_are_drawn_and_stored():
    grid = Grid("Waits.", ["```", "<b>"], [0, 1], [[0, 4000], [2000, 0]])
    table = Table(["rank"], "<", [["a"]], {"type": "a type"}, files={"a": "javascript:x (1).html"})
    answer = Answer("ranks", [Topic("Ranks", full=[grid, table], drawn=[grid])])
    page, link = render_page(answer), "./javascript%3Ax%20%281%29.html"
    assert "·█| ```\n▒·| <b>\n" in render_markdown(answer)
    assert f"[a]({link})" in render_markdown(answer)
    assert ">L1<" in page
    assert ("a", {"href": link}) in Parsed(page).elements
    assert all("&lt;b&gt;, L0: 2.0" in drawn for drawn in (page, render_svg(answer)))
    assert render_page(answer_of(json.loads(json.dumps(answer_keys(answer) | {"notes": []})))) == page


@pytest.mark.parametrize("name", ["schema-1", "second-release"])
def test_a_stored_report_of_an_earlier_release_opens_whole(name):
    stored = json.loads(gzip.decompress((FIXTURES / f"{name}.report.json.gz").read_bytes()))
    drawn = render_summary(opened(stored), in_viewer=True)
    wanted = [text for stack in stored["stacks"] for text in stack.get("how", stack["evidence"])]
    for group, breakdown in zip(stored["layer_groups"], stored.get("breakdown", []), strict=False):
        wanted += [breakdown["budget"][1:], group["verdict"], *(one["sentence"] for one in group["outliers"])]
        wanted += [text for kind in breakdown["kinds"] for text in (kind["sentence"], kind["kernels"][-1]["name"])]
        wanted += [stored["compared"]["headline"], *(entry["sentence"] for entry in stored["comparison"])]
    assert [text for text in wanted if text not in plain(Parsed(drawn).text)] == []
    assert len(Parsed(drawn).heat_cells()) == len(stored["layers"]) > 0


def keys_in(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, path)}
    if not isinstance(value, dict):
        return set()
    return {key for name, own in value.items() for key in (f"{path}.{name}", *keys_in(own, f"{path}.{name}"))}


def test_no_released_key_is_lost(tmp_path):
    stored = json.loads(gzip.decompress((FIXTURES / "second-release.report.json.gz").read_bytes()))
    run = saved(tmp_path, run_of(lambda n: kernels(flash_fwd=400 if n == 2 else 100), depth=4, passes=2))
    base = saved(tmp_path, run_of(depth=4, passes=2), "base.json")
    label(run, "--compare", base, "--max-gpu-lanes", 4, "--output", tmp_path / "view.json").succeeded()
    assert keys_in(stored) - keys_in(report_of(tmp_path / "view.json")) == set()


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("kernel_cutlass_kernel_libnormkernelsadd_normFusedAddRMSNormKernel_object_at__tensorptrbf16_0",
         "FusedAddRMSNormKernel"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT64x32x256_MI16x16x1_SN", "Cijk_Alik_Bljk_BBS...MT64x32x256"),
        ("triton_poi_fused__to_copy__unsafe_view_add_clone_select_backward_silu_view_12", "triton_poi_add_silu...12"),
        ("_fwd_kernel_aligned_0d1d2d3d45d6de7de8c9de10de11c12de13de14c", "fwd_kernel_aligned"),
        ("fused_recurrent_gated_delta_rule_packed_decode_kernel", "fused_recurrent_gated_delta_rule_packed_decode..."),
        ("void lib::fp8_gemm<4096u, 7168u, 64u, 8u>(float*)", "lib::fp8_gemm<4096,7168,64>"),
        ("_ZN3lib6kentryILi2ENS_13FmhaFwdKernelIfEEEEv", "lib::kentry<FmhaFwdKernel>"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD (Device -> Device)"),
        ("x" * 200, "x" * (WIDTH - 3) + "..."),
    ],
)  # fmt: skip
def test_a_short_name_keeps_its_telling_part(name, short):
    assert short_name(name) == short


def test_names_that_would_shorten_alike_are_told_apart():
    names = ["void norm<float, 64>(float*)", "void norm<float, 256>(float*)", "void rope<float>(float*)"]
    assert list(short_names(names).values()) == ["norm [64]", "norm [256]", "rope"]


@pytest.mark.parametrize(
    ("time_ns", "expected"),
    [(0, "0.0 us"), (-20, "0.0 us"), (999_960, "1.00 ms"), (-12_340_000, "-12.34 ms"), (4.5e12, "4,500.00 s")],
)
def test_durations(time_ns, expected):
    assert lasting(time_ns) == expected
