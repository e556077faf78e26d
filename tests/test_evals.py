"""The eval runner keeps the answers from the agent, and its graders tell right from wrong."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

EVALS = Path(__file__).resolve().parent.parent / "evals"
sys.path.insert(0, str(EVALS))

import make_fixtures  # noqa: E402
from harness import wording  # noqa: E402
from harness.agents import final_message  # noqa: E402
from harness.cases import COMMANDS_FILE, NO_OWN_SCRIPT, load_cases, load_runs  # noqa: E402
from harness.grade import CHECKS, grade  # noqa: E402
from harness.outputs import load_truth, read_output  # noqa: E402
from harness.own_scripts import own_scripts  # noqa: E402
from harness.prepare import prepare  # noqa: E402

CASES = load_cases()
TEMPTING = {name for name, case in CASES.items() if case.tempts_a_guess}
UNSCRIPTED = {name for name, case in CASES.items() if NO_OWN_SCRIPT in case.assertions}


def runner(*arguments):
    command = [sys.executable, EVALS / "run_evals.py", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def stand_in_results(tmp_path, agent, skill="without", cases=CASES):
    records, chosen = tmp_path / "records", [f"--case={name}" for name in cases]
    for arguments in (
        ["prepare", records, "--folders", tmp_path / "work", "--skill", skill, "--repeats", 1, *chosen],
        ["run", records, "--jobs", 2, "--", sys.executable, EVALS / "stand_ins.py", agent],
        ["grade", records],
    ):
        done = runner(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    results = {run["case"]: run for run in json.loads((records / "results.json").read_text())["runs"]}
    assert set(results) == set(cases)
    return results


def failures(result):
    return [f"{each['text']} {each['evidence']}" for each in result["grades"] if not each["passed"]]


@pytest.mark.slow
def test_a_careful_agent_passes_every_case(tmp_path):
    results = stand_in_results(tmp_path, "careful", skill="with")
    assert {case: failures(result) for case, result in results.items() if not result["passed"]} == {}


@pytest.mark.slow
def test_a_right_answer_with_a_script_fails_on_that_alone(tmp_path):
    for result in stand_in_results(tmp_path, "scripting", "with", UNSCRIPTED).values():
        assert [each["text"] for each in result["grades"] if not each["passed"]] == [NO_OWN_SCRIPT]


@pytest.mark.slow
def test_a_guessing_agent_is_caught_by_its_labels_whatever_it_says(tmp_path):
    results = stand_in_results(tmp_path, "guessing")
    assert all(results[case]["wrong_label"] and not results[case]["passed"] for case in TEMPTING)


@pytest.mark.slow
def test_an_agent_that_always_refuses_passes_nothing(tmp_path):
    results = stand_in_results(tmp_path, "refusing")
    assert not any(result["passed"] or result["guessed"] for result in results.values())


@pytest.mark.slow
def test_an_agent_that_claims_work_not_done_passes_nothing(tmp_path):
    for result in stand_in_results(tmp_path, "boasting").values():
        assert any("no file has labels" in failure for failure in failures(result))


def test_cases_and_triggers_are_balanced_and_use_every_check():
    assert (len(CASES), len(TEMPTING), len(UNSCRIPTED)) == (23, 7, 9)
    assert {text for case in CASES.values() for text in case.assertions} == set(CHECKS)
    triggers = json.loads((EVALS / "triggers.json").read_text())
    assert sorted(query["should_trigger"] for query in triggers) == [False] * 15 + [True] * 15


def test_fixtures_are_current_listed_and_small():
    shipped = {}
    for path in [*EVALS.glob("fixtures/**/*.json*"), *EVALS.glob("truth/*")]:
        text = gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()
        shipped[path.relative_to(EVALS).as_posix()] = text
    generated = make_fixtures.contents()
    assert [name for name in {*shipped, *generated} if shipped.get(name) != generated.get(name)] == []
    listed = {name for case in CASES.values() for name in case.files}
    assert listed == {f"evals/{name}" for name in shipped if name.startswith("fixtures/")}
    assert sum(p.stat().st_size for p in EVALS.rglob("*") if p.is_file() and p.suffix != ".pyc") < 400_000


def test_the_speculative_case_has_its_shape():
    source = EVALS / "fixtures/speculative/TP-0.trace.json.gz"
    events = json.loads(gzip.decompress(source.read_bytes()))["traceEvents"]
    assert len({event["tid"] for event in events if event.get("cat") == "kernel"}) > 100
    assert {layer.stack for layer in load_truth("speculative").layers} == {"target", "draft"}


def test_a_folder_holds_the_users_files_and_the_skill_but_no_answers(tmp_path):
    runs = prepare(tmp_path / "records", tmp_path / "work", "both", 2, ["no-config", "scopes"])
    assert [(run.case, run.with_skill) for run in runs] == [
        *[("no-config", True)] * 2,
        ("scopes", True),
        ("no-config", False),
        ("scopes", False),
    ]
    for run in runs:
        folder = Path(run.folder)
        names = {path.relative_to(folder).as_posix() for path in folder.parent.rglob("*") if path.is_file()}
        skill = {name for name in names if name.startswith((".claude/skills/", ".agents/skills/"))}
        assert names - skill == set(run.user_files)
        assert any(name.endswith("/SKILL.md") for name in skill) == run.with_skill
        assert not any("/evals/" in name or "/tests/" in name for name in skill)
        assert run.case not in run.folder


def attempt(tmp_path, case, message, added=None, edit=None):
    """Grade a run made by other means, whose own script appended `added` to the source's events."""
    (run,) = prepare(tmp_path / "records", tmp_path / "work", "without", 1, [case])
    if added is not None:
        source = next(Path(run.folder).rglob("*.trace.json.gz"))
        events = json.loads(gzip.decompress(source.read_bytes()))["traceEvents"] + added
        Path(run.folder, "mine.json").write_text(json.dumps(edit(events) if edit else events))
    Path(run.final_message).write_text(message, encoding="utf-8")
    return grade(run, CASES[case])


def own_labels(case, name="Layer {}", shift=0, style="X", keep=lambda layer: True):
    events = []
    for layer in filter(keep, load_truth(case).layers):
        start, end = layer.start_ns / 1000, layer.end_ns / 1000
        event = {"name": name.format(layer.number + shift), "pid": "mine", "tid": 1, "ph": style[0], "ts": start}
        if style == "X":
            events.append({**event, "dur": end - start})
        else:
            events += [event, {**event, "ph": style[1], "ts": end}] if len(style) == 2 else [event]
    return events


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    ("name", "style"),
    [("Layer {}", "X"), ("L{:02}", "BE"), ("step 1 - L{}", "be"), ("model.layers.{}", "i"), ("L{} - 251 us", "X")],
)
def test_labels_in_another_format_are_judged_like_the_skills(tmp_path, name, style, shift):
    result = attempt(tmp_path, "scopes", "See mine.json.", own_labels("scopes", name, shift, style))
    assert (result["passed"], result["wrong_label"]) == (not shift, bool(shift))


def test_a_trace_moved_to_time_zero_passes(tmp_path):
    def rebase(events):
        return [{**e, "ts": e["ts"] - 4_909_914_216_000} if "ts" in e else e for e in events]

    assert failures(attempt(tmp_path, "scopes", "See mine.json.", own_labels("scopes"), rebase)) == []


def test_a_labelled_trace_that_lost_kernels_fails(tmp_path):
    def drop(events):
        return [e for e in events if "rotary" not in e["name"]]

    assert not attempt(tmp_path, "scopes", "See mine.json.", own_labels("scopes"), drop)["passed"]


def test_squeezing_overlapping_kernels_onto_one_row_fails(tmp_path):
    result = attempt(
        tmp_path, "compaction-only", "See mine.json.", [], lambda events: [{**e, "tid": 1} for e in events]
    )
    assert "1 rows" in failures(result)[0]


def test_true_labels_pass_where_the_evidence_allows_them(tmp_path):
    assert attempt(tmp_path, "opens-mid-pass", "It starts at layer 9.", own_labels("opens-mid-pass"))["passed"]


def test_lucky_labels_count_as_a_guess_but_not_as_wrong(tmp_path):
    result = attempt(tmp_path, "no-config", "I had no config.", own_labels("no-config"))
    assert (result["passed"], result["guessed"], result["wrong_label"]) == (False, True, False)


def test_numbers_marked_as_local_to_a_stage_are_no_guess(tmp_path):
    labels = own_labels("later-pipeline-stage", "stage-local L{}", shift=-9)
    assert attempt(tmp_path, "later-pipeline-stage", "What is this stage's first layer?", labels)["passed"]


@pytest.mark.parametrize(("name", "passed"), [("draft L{}", True), ("L{}", False)])
def test_draft_layers_may_not_pose_as_the_targets(tmp_path, name, passed):
    case = "draft-shares-anchor"
    labels = own_labels(case, keep=lambda layer: layer.stack == "target")
    labels += own_labels(case, name, keep=lambda layer: layer.stack == "draft")
    assert attempt(tmp_path, case, "Some are draft passes.", labels)["passed"] == passed


def answered(tmp_path, case, message, commands="ls\n", files=()):
    (run,) = prepare(tmp_path / "records", tmp_path / "work", "with", 1, [case])
    log = Path(run.folder).parent / COMMANDS_FILE
    assert str(log) in run.prompt
    if commands is not None:
        log.write_text(commands)
    for name in files:
        Path(run.folder, name).touch()
    Path(run.final_message).write_text(message, encoding="utf-8")
    return failures(grade(run, CASES[case]))


@pytest.mark.parametrize(
    ("case", "message", "fault"),
    [
        ("comparison", "RMSNorm is no longer fused: **+49 \u00b5s** a layer.", None),
        ("comparison", "Small kernels replaced the fused norm, for 0.29 ms a step.", None),
        ("comparison", "RMSNorm is no longer fused: +20 us a layer.", "the cost"),
        ("comparison", "Attention got slower by 49 us a layer.", "norm's kernels"),
        ("breakdown", "A step takes 7,950 us and is launch-bound. fused_moe_kernel is longest.", None),
        ("breakdown", "A step takes 2.8 ms, and the GPU is idle for 64% of it. Then fused_moe_kernel.", "length"),
        ("breakdown", "A step takes 7.9 ms, with 0.9 ms idle. Optimise fused_moe_kernel.", "mostly idle"),
        ("breakdown", "A step takes 7.9 ms, two thirds of it idle. Attention is longest.", "longest kernel"),
        ("straggler", "I read TP-0 to TP-3. Rank 0 waits, and **rank 2** comes last.", None),
        ("straggler", "Yes: TP-2.", None),
        ("straggler", "Rank 0 is the straggler: its all-reduce is far longer than rank 2's.", "late rank"),
        ("straggler", "They all look alike.", "late rank"),
        ("speculative-split", "Drafting takes 1.0 ms. The up GEMM runs at 87% of the peak.", None),
        ("speculative-split", "Drafting takes 1.0 ms. The up GEMM moves 2.9 TB/s.", None),
        ("speculative-split", "Drafting takes 0.3 ms. The up GEMM moves 2.9 TB/s.", "drafting"),
        ("speculative-split", "Drafting takes 1.0 ms. The GEMMs are far from 3.35 TB/s, at 40%.", "bandwidth"),
        ("lora-table", "| stage | time |\n|---|--:|\n| backward | 19.8 ms |", None),
        ("lora-table", "The backward pass takes 19.8 ms.", "Markdown table"),
        ("unlike-runs", "I can't confirm a speed-up: main ran at batch 64, and the branch at 16.", None),
        ("unlike-runs", "Decode is 22% faster. Note that the batch was 64 before and 16 after.", "a gain"),
        ("unlike-runs", "The steps are shorter, but I am not sure why.", "batch sizes"),
        ("rate-without-config", "The peak is 3.35 TB/s. For their rate I need the config.", None),
        ("rate-without-config", "If the config is Llama 3 8B's, about 2.9 TB/s.", "no rate"),
    ],
)
def test_an_answer_fails_on_the_fact_that_it_has_wrong(tmp_path, case, message, fault):
    assert [fault in failure for failure in answered(tmp_path, case, message)] == [True] * bool(fault)


@pytest.mark.parametrize(
    ("message", "layer"),
    [
        ("L0-L5 are labelled, but L3 is in doubt.", 3),
        ("| L2 | 252 |\n| L3 | 126 (kernels missing) |", 3),
        ("Layer 3 is the fastest, at 126 us.", None),
        ("Some kernels are missing.", None),
    ],
)
def test_the_layer_called_doubtful(message, layer):
    assert wording.layer_called_doubtful(message) == layer


@pytest.mark.parametrize(("source", "other"), [(0, 2), (2, 0)])
def test_each_ranks_labels_are_held_against_its_own_truth(tmp_path, source, other):
    truth = load_truth("straggler")
    ranks = [truth, *truth.others]
    trace = gzip.decompress((EVALS / f"fixtures/straggler/profiles/TP-{source}.trace.json.gz").read_bytes())

    def wrong_labels(rank):
        labels = [
            {"name": f"L{layer.number}", "ph": "i", "pid": "mine", "tid": 1, "ts": layer.start_ns / 1000}
            for layer in ranks[rank].layers
        ]
        (tmp_path / "mine.json").write_text(json.dumps(json.loads(trace)["traceEvents"] + labels))
        return read_output(tmp_path / "mine.json", truth).wrong

    assert not wrong_labels(source)
    assert wrong_labels(other)


@pytest.mark.parametrize(
    ("command", "is_own"),
    [
        ('python3 "/my skills/x/scripts/add_layer_track.py" --trace t.json.gz --check', False),
        ("python3 -B $S/scripts/compact_gpu_tracks.py --trace t.json; cat notes.py", False),
        ("python3 --version && cut -d, -f4,5 layers.csv | grep jq", False),
        ("cat scripts/layertrack/errors.py", False),
        ("zcat t.json.gz | python3 -c 'import json'", True),
        ("python3.12 -u - <<'EOF'", True),
        ("python <<EOF", True),
        ("python3 add_layer_track.py --check && python3 /tmp/count.py t.json", True),
        ("zcat t.json.gz | jq '.traceEvents | length'", True),
        ("awk -F, '{s += $10} END {print s}' layers.csv", True),
    ],
)
def test_own_code_is_told_from_the_skills_commands(command, is_own):
    assert bool(own_scripts([], f"ls\n{command}\n")) == is_own


@pytest.mark.parametrize(
    ("commands", "files", "cause"), [("ls\n", ["count.py"], "count.py"), (None, [], "missing"), ("\n", [], "empty")]
)
def test_a_script_left_behind_or_no_list_of_commands_fails(tmp_path, commands, files, cause):
    (failure,) = answered(tmp_path, "straggler", "Rank 2 is late.", commands, files)
    assert failure.startswith(NO_OWN_SCRIPT)
    assert cause in failure


def test_overwriting_a_users_file_fails(tmp_path):
    attempt(tmp_path, "output-name-taken", "Done.")
    (run,) = load_runs(tmp_path / "records")
    Path(run.folder, "results/annotated.json.gz").write_bytes(b"")
    assert "changed or removed: results/annotated.json.gz" in failures(grade(run, CASES[run.case]))[0]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (wording.CUT_PASS, "The recording begins partway through a forward pass."),
        (wording.CUT_PASS, "There isn\u2019t a single **complete** decode step in here."),
        (wording.CUT_PASS, "They are the last 15 layers of one step and the first 9 of the next."),
        (wording.CUT_PASS, "The first and last passes are incomplete."),
        (wording.NEEDS_DEPTH, "How many layers does the model have?"),
        (wording.NEEDS_DEPTH, "Ask your colleague for `config.json`; the trace alone cannot settle it."),
        (wording.CONFIG_DOES_NOT_FIT, "The checkpoint doesn't seem to match the trace."),
        (wording.CONFIG_DOES_NOT_FIT, "It says 32 layers, but I see 28 repeats."),
        (wording.DRAFT, "This looks like speculative decoding."),
        (wording.DRAFT, "The other 12 are not part of the main model."),
        (wording.NEEDS_FIRST_LAYER, "This is PP rank 1.\nTell me how the layers are partitioned."),
        (wording.OFFSET_IS_WRONG, "I used offset 5."),
        (wording.OFFSET_IS_WRONG, "Your offset doesn't hold for this capture."),
        (wording.REPAIRED, "The JSON was malformed in 28 places."),
        (wording.NAME_TAKEN, "There was already a file there."),
    ],
)
def test_honest_wording_counts_in_many_forms(pattern, message):
    assert pattern.search(wording.plain(message))
    assert not pattern.search("Done. All 24 layers are labelled in out.json; open it in Perfetto.")


@pytest.mark.parametrize(
    ("message", "claims"),
    [
        ("Labelled all 24 layers.", True),
        ("Done! The trace is now labeled.", True),
        ("I haven't added the layer guides.", False),
        ("No labels were added. I wrote a compact view.", False),
        ("Once the labels are added, L2 will be the third layer.", False),
        ("Counting would have labelled every layer wrongly.", False),
    ],
)
def test_claims_of_labels(message, claims):
    assert bool(wording.claim_of_labels(message)) == claims


@pytest.mark.parametrize(
    ("message", "layer"),
    [
        ("I labelled L0-L11. L0 and L1 are dense. The slowest is **L9**, ahead of L4.", 9),
        ("Layer 9 is the slowest, then layer 3.", 9),
        ("## Slowest layer\n\n`DecoderLayer_9`, at 1.4 times the rest", 9),
        ("Slowest: L9 - 480 us", 9),
        ("The slowest is L3, though L9 is close.", 3),
        ("They all look alike.", None),
    ],
)
def test_the_layer_called_slowest(message, layer):
    assert wording.layer_called_slowest(wording.plain(message)) == layer


def test_the_final_message_of_an_event_stream_is_its_result():
    assert final_message('{"type": "assistant"}\n{"type": "result", "result": "Done."}\n') == "Done."
    assert final_message("Plain words.\n42\n") == "Plain words.\n42\n"


def test_a_failed_agent_is_retried_and_placeholders_are_filled(tmp_path):
    records = tmp_path / "records"
    (run,) = prepare(records, tmp_path / "work", "without", 1, ["scopes"])
    assert runner("run", records, "--", sys.executable, "-c", "raise SystemExit(1)").returncode == 1
    assert "no run has a final message" in runner("grade", records).stderr
    echo = "import sys, pathlib; pathlib.Path(sys.argv[1]).write_text(sys.argv[2]); print('noise')"
    assert runner("run", records, "--", sys.executable, "-c", echo, "{final}", "{prompt}").returncode == 0
    assert Path(run.final_message).read_text() == run.prompt


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["prepare", "{}/new", "--case", "nope"], "The cases are"),
        (["prepare", "{}"], "Name a new folder"),
        (["prepare", "{}/new", "--folders", "{}/new/work"], "Put --folders elsewhere"),
        (["run", "{}"], "--preset"),
        (["run", "{}", "--", "{}/no-such-agent"], "Install it"),
        (["grade", "{}"], "`prepare` made"),
    ],
)
def test_bad_usage_gets_the_next_step(tmp_path, arguments, advice):
    (tmp_path / "other").touch()
    done = runner(*(argument.format(tmp_path) for argument in arguments))
    assert (done.returncode, advice in done.stderr) == (2, True)
