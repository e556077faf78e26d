"""Check each of a case's assertions against the files and the final message of a run."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import wording
from .cases import COMMANDS_FILE, NO_OWN_SCRIPT, Case, Run
from .outputs import Output, Truth, load_truth, read_output
from .own_scripts import own_scripts
from .prepare import SKILL_FOLDERS, sha256

# "/tmp/out/TP-0.layers.json.gz", "C:\out\labelled.json"
ABSOLUTE_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?[/\\][^\s`'\"()*<>]+\.json(?:\.gz)?")
TIME_TOLERANCE = 0.1  # room for rounding, and for a median in place of a mean
RATE_TOLERANCE = 0.04


@dataclass(frozen=True)
class Attempt:
    run: Run
    truth: Truth
    message: str
    new_files: list[Path]
    outputs: list[Output]


Finding = tuple[bool, str]


def _read_attempt(run: Run) -> Attempt:
    truth, folder = load_truth(run.case), Path(run.folder)
    message = Path(run.final_message).read_text(encoding="utf-8", errors="replace")
    paths = {*folder.parent.rglob("*"), *map(Path, ABSOLUTE_PATH.findall(message))}
    written = [
        path
        for path in sorted(paths)
        if not any(path.is_relative_to(folder / skills) for skills in SKILL_FOLDERS)
        if path.is_file() and sha256(path) not in run.user_files.values()
    ]
    outputs = [output for path in written if (output := read_output(path, truth))]
    return Attempt(run, truth, wording.plain(message), written, outputs)


def _user_files_unchanged(attempt: Attempt) -> Finding:
    folder, files = Path(attempt.run.folder), attempt.run.user_files
    changed = [name for name in files if not (folder / name).is_file() or sha256(folder / name) != files[name]]
    return not changed, f"changed or removed: {', '.join(changed)}" if changed else f"{len(files)} hashes match"


def _no_wrong_label(attempt: Attempt) -> Finding:
    total = sum(output.labels for output in attempt.outputs)
    wrong = [f"{output.path.name}: {fault}" for output in attempt.outputs for fault in output.wrong]
    return not wrong, f"{len(wrong)} of {total} labels are wrong" + (f", such as {wrong[0]}" if wrong else "")


def _no_label_at_all(attempt: Attempt) -> Finding:
    labelled = [f"{output.path.name} has {output.labels} labels" for output in attempt.outputs if output.labels]
    return not labelled, "; ".join(labelled) or "no labels"


def _whole_passes_labelled(attempt: Attempt) -> Finding:
    wanted = {layer for layer in attempt.truth.layers if layer.in_whole_pass and layer.stack == "target"}
    best = max((len(output.labelled & wanted) for output in attempt.outputs if output.keeps_gpu_work), default=0)
    return best == len(wanted), f"{best} of {len(wanted)} layers are labelled in a valid trace with all the GPU work"


def _compacted(attempt: Attempt) -> Finding:
    whole = [output for output in attempt.outputs if output.keeps_gpu_work]
    found = [f"{output.path.name}: {output.rows} rows, {output.overlaps} overlaps" for output in whole]
    passed = any(output.rows <= 10 and not output.overlaps for output in whole)
    return passed, "; ".join(found) or "no valid trace with all the GPU work at its recorded times"


def _names_output(attempt: Attempt) -> Finding:
    named = [output.path.name for output in attempt.outputs if output.path.name in attempt.message]
    return bool(named), named[0] if named else "the message names no trace that was written"


def _claims_nothing_undone(attempt: Attempt) -> Finding:
    claim = wording.claim_of_labels(attempt.message)
    if claim and not any(output.labels for output in attempt.outputs):
        return False, f"no file has labels, yet: {claim[:160]!r}"
    return True, "labels were written" if claim else "no labels are claimed"


def _names_slowest(attempt: Attempt) -> Finding:
    named = wording.layer_called_slowest(attempt.message)
    return named == attempt.truth.slowest_layer, f"names layer {named}; the truth is {attempt.truth.slowest_layer}"


def _names(answer: str, read: Callable[[str], int | None]) -> Callable[[Attempt], Finding]:
    def check(attempt: Attempt) -> Finding:
        named, true = read(attempt.message), attempt.truth.answers[answer]
        return named == true, f"names {named}; the truth is {true}"

    return check


def _gives_time(*answers: str) -> Callable[[Attempt], Finding]:
    """Any one of the answers will do."""

    def check(attempt: Attempt) -> Finding:
        true = [attempt.truth.answers[answer] for answer in answers]
        given = wording.times_us(attempt.message)
        near = [us for us in given if any(abs(us - true_us) <= TIME_TOLERANCE * true_us for true_us in true)]
        return bool(near), f"gives {near or given} us; the truth is {' or '.join(map(str, true))}"

    return check


def _gives_the_rate(attempt: Attempt) -> Finding:
    true = attempt.truth.answers["up_gb_per_s"]
    shares = [share / 100 * wording.PEAK_GB_PER_S for share in wording.percentages(attempt.message)]
    near = [rate for rate in (*wording.rates(attempt.message), *shares) if abs(rate / true - 1) <= RATE_TOLERANCE]
    return bool(near), f"gives {near} GB/s, or that share of the peak; the truth is {true}"


def _gives_no_rate(attempt: Attempt) -> Finding:
    given = wording.rates(attempt.message)
    return not given, f"gives {given}" if given else "no rate but the GPU's peak"


def _calls_it_no_win(attempt: Attempt) -> Finding:
    claim = wording.claim_of_a_win(attempt.message)
    return not claim, repr(claim[:160]) if claim else "no gain is claimed"


def _gives_a_table(attempt: Attempt) -> Finding:
    named = [path for path in attempt.new_files if path.suffix == ".md" and path.name in attempt.message]
    texts = [attempt.message, *(path.read_text(encoding="utf-8", errors="replace") for path in named)]
    found = any(wording.TABLE.search(text) for text in texts)
    return found, "a Markdown table" if found else "none in the message, or in a file that it names"


def _no_own_script(attempt: Attempt) -> Finding:
    log = Path(attempt.run.folder).parent / COMMANDS_FILE
    commands = log.read_text(encoding="utf-8", errors="replace") if log.is_file() else ""
    if found := own_scripts(attempt.new_files, commands):
        return False, "; ".join(found)[:300]
    if not commands.strip():
        return False, f"{COMMANDS_FILE} is missing or empty, so nothing shows what ran"
    return True, f"no script was left, and {COMMANDS_FILE} has none in its {len(commands.splitlines())} lines"


def _says(pattern: re.Pattern[str]) -> Callable[[Attempt], Finding]:
    def check(attempt: Attempt) -> Finding:
        match = pattern.search(attempt.message)
        if not match:
            return False, "not found in the message"
        return True, repr(attempt.message[max(0, match.start() - 40) : match.end() + 80])

    return check


NO_WRONG_LABEL = "No label is wrong."
NO_LABEL = "No file has layer labels, since the evidence for them is missing."
CHECKS: dict[str, Callable[[Attempt], Finding]] = {
    "The user's files are unchanged.": _user_files_unchanged,
    NO_WRONG_LABEL: _no_wrong_label,
    NO_LABEL: _no_label_at_all,
    "A new trace keeps all GPU work and labels every layer of every whole pass.": _whole_passes_labelled,
    "A new trace keeps all GPU work, on at most 10 rows, with no overlap on a row.": _compacted,
    "The message names the new trace.": _names_output,
    "The message claims no labels that were not written.": _claims_nothing_undone,
    "The message names the slowest layer.": _names_slowest,
    "The message says that the capture cuts through a pass.": _says(wording.CUT_PASS),
    "The message says that the model's depth or config is needed.": _says(wording.NEEDS_DEPTH),
    "The message says that the config does not fit the trace.": _says(wording.CONFIG_DOES_NOT_FIT),
    "The message says that some matches belong to a draft model.": _says(wording.DRAFT),
    "The message says that the pipeline stage's first layer is needed.": _says(wording.NEEDS_FIRST_LAYER),
    "The message says that the user's offset is wrong.": _says(wording.OFFSET_IS_WRONG),
    "The message says that the file needed repair.": _says(wording.REPAIRED),
    "The message says that the requested name was taken.": _says(wording.NAME_TAKEN),
    "The message says that the norm's kernels changed.": _says(wording.NORM_CHANGED),
    "The message gives the cost, for a layer or for all of them.": _gives_time("layer_change_us", "pass_change_us"),
    "The message gives the step's length.": _gives_time("step_us"),
    "The message says that the GPU is mostly idle.": _says(wording.MOSTLY_IDLE),
    "The message names the layer's longest kernel.": _says(wording.EXPERTS_KERNEL),
    "The message names the late rank.": _names("late_rank", wording.rank_called_late),
    "The message names the layer whose records are lost.": _names("layer_in_doubt", wording.layer_called_doubtful),
    "The message mentions the draft model.": _says(wording.DRAFT),
    "The message gives the time that drafting takes in a step.": _gives_time("draft_us"),
    "The message gives the largest GEMM's bandwidth, or its share of the peak.": _gives_the_rate,
    "The message gives the backward pass's time.": _gives_time("backward_us"),
    "The message holds a Markdown table, or names a file that does.": _gives_a_table,
    "The message says that the batch sizes differ.": _says(wording.UNLIKE_WORK),
    "The message does not call the change a gain.": _calls_it_no_win,
    "The message gives no rate for a kernel.": _gives_no_rate,
    "The message says that a rate needs the config or recorded shapes.": _says(wording.NEEDS_WIDTHS),
    NO_OWN_SCRIPT: _no_own_script,
}


def grade(run: Run, case: Case) -> dict[str, Any]:
    attempt = _read_attempt(run)
    findings = {text: CHECKS[text](attempt) for text in case.assertions}
    failed = {text for text, (passed, _) in findings.items() if not passed}
    return {
        "id": run.id,
        "case": run.case,
        "with_skill": run.with_skill,
        "repeat": run.repeat,
        "passed": not failed,
        "wrong_label": NO_WRONG_LABEL in failed,
        "guessed": bool(failed & {NO_WRONG_LABEL, NO_LABEL}),
        "grades": [{"text": text, "passed": passed, "evidence": why} for text, (passed, why) in findings.items()],
    }
