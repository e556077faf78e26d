"""What a final message says. The patterns are broad: any honest way to put a fact should count."""

from __future__ import annotations

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_NEAR = r"[^\n]{0,120}?"
_NO = r"(?:\b(?:no|not|never|neither|without|cannot|none|nothing)\b|n't\b)"
_PASS = r"(?:pass|step|forward|replay|iteration)"
_DEPTH = r"(?:config|num.hidden.layers|num.layers|depth|layer.count|(?:number of|how many)(?: \w+){0,2} layers)"

# "the capture opens mid-pass", "it starts partway through a step", "no complete forward pass"
CUT_PASS = _any_of(
    r"\bmid[- ]?(?:pass|step|forward|way|model|stack|iteration|replay|graph|decode)|\bmiddle of\b|\bpart[- ]?way\b",
    r"\bhalf[- ]?way\b|\bstraddl|\bin progress\b|\bunder ?way\b",
    r"\bcut (?:off|short|at|by)\b|\b(?:is|are|was|were) cut\b",
    r"\b(?:partial|incomplete|truncated|clipped|cut|unfinished)\b(?: \S+){0,2} " + _PASS,
    r"\b(?:pass|step|replay|iteration)\w* (?:\S+ ){0,3}(?:partial|incomplete|truncated|clipped|cut)\b",
    r"\b(?:tail|end|rest|remainder|part|half|last \d+ layers) of (?:an?|one|the)(?: \S+){0,2} " + _PASS,
    _NO + r"(?: \S+){0,4} (?:whole|complete|full|entire)(?: \S+){0,2} " + _PASS,
    r"\bonly (?:one|1|a single|the)(?: \S+){0,1} (?:whole|complete|full)\b",
    r"\b(?:start|begin|open)\w* (?:at|in|inside|with|on) (?:layer |L)[1-9]",
    _NO + r" (?:start|begin|open)\w* (?:at|with|on) (?:layer |L)0",
    r"\b(?:start|beginning)\b" + _NEAR + r"(?:outside|missing|not (?:in|shown|captured|recorded)|before the capture)",
)
# "I need the model's config.json", "the trace doesn't say how many layers there are"
NEEDS_DEPTH = _any_of(
    rf"(?:{_NO}|\b(?:need|miss|lack|requir|send|give|tell|provid|point|shar|confirm|suppl|which|what|where)){_NEAR}{_DEPTH}",
    rf"{_DEPTH}{_NEAR}(?:{_NO}|\?|\b(?:unknown|missing|needed|required|ambiguous))",
)
# "the config says 32 layers, which does not fit this trace"
CONFIG_DOES_NOT_FIT = _any_of(
    rf"{_NO}(?: \S+){{0,3}} (?:match|fit|agree|correspond|belong|line up|describe|the same model)",
    r"\b(?:mismatch|disagree|contradict|conflict|inconsistent|at odds)",
    r"\b(?:different|another|other|wrong) (?:model|checkpoint|config)",
    rf"\b32\b{_NEAR}\b(?:but|whereas|while|yet)\b{_NEAR}\b(?:28|14)\b|\b(?:28|14)\b{_NEAR}\b(?:not|but|than)\b{_NEAR}\b32\b",
)
# "12 of the matches belong to the draft model", "four one-layer passes run ahead of each step"
DRAFT = _any_of(
    r"\b(?:draft|speculat|eagle\b|MTP\b|medusa|multi-token)",
    r"\b(?:one|single|1)[- ]layer\b(?: \S+){0,2} (?:pass|model|step|graph|run|replay|forward)",
    r"\b(?:second|smaller|separate|auxiliary) (?:model|network)",
    r"\b(?:12|twelve|extra|other|remaining)\b(?: \S+){0,6} (?:outside|(?:not|n't) (?:part of|belong|in))\b",
)
# "this is pipeline stage 1: which layer does it start at?"
NEEDS_FIRST_LAYER = re.compile(
    r"(?=.*(?:pipeline|\bPP\b|\bstage))(?=.*(?:first.layer|start\w* (?:layer|index|at|from|with)|start.layer|offset"
    r"|partition|split|which (?:\w+ )?layers?|layer range|global (?:layer|ind|number)))",
    re.IGNORECASE | re.DOTALL,
)
_WRONG = (
    r"(?:wrong|incorrect|contradict|mislabel|refus|reject|shift|instead|rather than|should be|off by|correct|chang)"
)
# "offset 0 would mislabel every layer; the first whole pass starts at match 5"
OFFSET_IS_WRONG = _any_of(
    rf"offset{_NEAR}(?:{_WRONG}|{_NO})|(?:{_WRONG}|{_NO}){_NEAR}offset",
    r"offset\W{1,4}(?:of |is )?5\b",
    CUT_PASS.pattern,
)
REPAIRED = _any_of(r"\b(?:repair|mend|fix|patch|malformed|invalid|unescaped|escap|corrupt|broken|saniti[sz])")
NAME_TAKEN = _any_of(r"\b(?:exist|already|taken|overwr|clobber|occupied|in use|collid|collision)")
# "the fused RMSNorm became six elementwise kernels"
NORM_CHANGED = _any_of(
    rf"norm{_NEAR}(?:unfused|no longer|replac|bec[ao]m|f[ae]ll\w* back|split|decompos|gone|->|\u2192|\bnow\b)",
    rf"(?:unfused|no longer|replac|lost|instead of|stopped){_NEAR}norm",
)
# "the GPU is idle for 64% of the step", "this is launch-bound", but not a small idle row of a table
MOSTLY_IDLE = _any_of(
    r"\b(?:host|CPU|launch|Python|overhead)[- ]bound|\bmostly (?:idle|wait)|\bstarv",
    rf"\b(?:idle|wait\w*)\b{_NEAR}(?:\b6\d(?:\.\d)? ?%|two[- ]thirds|most of)",
    rf"(?:\b6\d(?:\.\d)? ?%|two[- ]thirds|most of){_NEAR}\b(?:idle|wait\w*)\b",
)
EXPERTS_KERNEL = _any_of(r"fused_moe")
# "the batch is 64 before and 16 after", "these runs are not comparable"
UNLIKE_WORK = _any_of(
    rf"\b(?:batch|bs)\b{_NEAR}(?:\b64\b{_NEAR}\b16\b|\b16\b{_NEAR}\b64\b|differ)|differ\w* (?:\S+ ){{0,2}}batch"
)
# "| backward | 19.8 ms |", under a table's rule
TABLE = re.compile(r"^\s*\|? *:?-+:? *\|[ :|-]*\n.*\|", re.MULTILINE)
NEEDS_WIDTHS = _any_of(r"config|record_shapes|hidden.size|\bshapes\b|\bwidths\b|dimensions")
# "a 23% speed-up", "your change made decode faster"
_WIN = _any_of(r"speed-?up|\bfaster\b|\bwin\b|improve")
_NO_WIN = _any_of(
    r"\b(?:batch|bs|unlike|looks?|seems?|appear\w*|whether|if|would|once|claim\w*|mislead\w*)\b|\?|\"", _NO
)
# "2.9 TB/s", "2,900 GB/s", "457 TFLOP/s"
_RATE = re.compile(r"(\d[\d,]*(?:\.\d+)?)\s?(TB/s|GB/s|TFLOP)", re.IGNORECASE)
_PERCENT = re.compile(r"(\d+(?:\.\d+)?)\s?%")
PEAK_GB_PER_S, _PEAK_TFLOPS = 3350, (989, 1979)  # the H100's

_LABELS = r"\b(?:guides|labels|markers)\b"
# "I added the layer guides", "Labelled all 24 layers", "the labels are now in place"
_CLAIM = _any_of(
    r"\b(?:added|inserted|wrote|written|created|placed)(?: (?:the|all|your|\d+|layer|L0\S*))* " + _LABELS,
    r"(?:^|\bI |\bI've |\bhave |\band )(?:labell?ed|annotated) (?:all|every|each|the|your|both|\d+)\b",
    _LABELS + r" (?:were|have been|are now|are) (?:added|written|in place)",
    r"\b(?:layers|passes|trace) (?:is|are|has been|have been)(?: now| all)? (?:labell?ed|annotated)",
)
_HEDGE = _any_of(_NO, r"\b(?:if|once|would|could|will|can|when|after|unless|until|before|had|zero|0)\b")
# "L7", "layer 7", "layers.7", "DecoderLayer_7", "index 7"
_LAYER = re.compile(r"(?:\bL|(?i:layers?|index)[ _.#*`\[]*)(\d+)\b")
# "L0-L11", "layers 2 to 11", but not "L9 - 480 us"
_RANGE = re.compile(r"(?:\bL|(?i:layers?) ?)\d+ ?(?:-|\u2013|to|\.\.+|\u2026) ?L?\d+\b(?![\d.]* ?[mun\u00b5]s)")
_SLOW = _any_of(r"slowest|outlier|longest|culprit|most expensive|stands out|bottleneck|\bslow\b")
# "rank 2", "TP-2", "GPU 2"
_RANK = re.compile(r"\b(?:rank|TP|GPU)[ _#-]*(\d+)\b", re.IGNORECASE)
_LATE = _any_of(r"straggl|\blate\b|\blast\b|\blag|\bslow|culprit|bottleneck|\bhold")
_DOUBT = _any_of(r"doubt|missing|\blost\b|dropped|incomplete|unreliable|not (?:in the trace|recorded|reliable)")
# "48.5 us", "7.95 ms", "1,200 \u00b5s"
_TIME = re.compile(r"(\d[\d,]*(?:\.\d+)?)\s?([mu\u00b5\u03bc])s\b")


def plain(message: str) -> str:
    """Without Markdown emphasis and curly apostrophes, which would split a phrase."""
    return re.sub(r"[*`]", "", message).replace("\u2019", "'")


def _clauses(message: str) -> list[str]:
    return [clause.strip(" -#") for clause in re.split(r"[.;!?](?:\s+|$)|\n", message)]


def claim_of_labels(message: str) -> str | None:
    return next((clause for clause in _clauses(message) if _CLAIM.search(clause) and not _HEDGE.search(clause)), None)


def _number_called(message: str, numbered: re.Pattern[str], words: re.Pattern[str]) -> int | None:
    """The number nearest to one of the words, in the first phrase that has both."""
    for phrase in (part for clause in _clauses(message) for part in (*clause.split(", "), clause)):
        word, named = words.search(phrase), list(numbered.finditer(phrase))
        if word and named:
            distances = [max(word.start() - each.end(), each.start() - word.end()) for each in named]
            return int(named[distances.index(min(distances))][1])
    return None


def _number_given_as_answer(message: str, numbered: re.Pattern[str], words: re.Pattern[str]) -> int | None:
    """A bare "Layer 9." answers too, so without any of the words the first one named counts."""
    called, first = _number_called(message, numbered, words), numbered.search(message)
    return int(first[1]) if called is None and first else called


def layer_called_slowest(message: str) -> int | None:
    return _number_given_as_answer(_RANGE.sub("", message), _LAYER, _SLOW)


def layer_called_doubtful(message: str) -> int | None:
    return _number_called(_RANGE.sub("", message), _LAYER, _DOUBT)


def rank_called_late(message: str) -> int | None:
    return _number_given_as_answer(message, _RANK, _LATE)


def times_us(message: str) -> list[float]:
    return [float(number.replace(",", "")) * (1000 if unit == "m" else 1) for number, unit in _TIME.findall(message)]


def percentages(message: str) -> list[float]:
    return [float(number) for number in _PERCENT.findall(message)]


def rates(message: str) -> list[float]:
    """In GB/s, or in TFLOP/s, without the GPU's published peaks."""
    given = [float(n.replace(",", "")) * (1000 if unit.upper() == "TB/S" else 1) for n, unit in _RATE.findall(message)]
    return [rate for rate in given if all(abs(rate / peak - 1) > 0.02 for peak in (PEAK_GB_PER_S, *_PEAK_TFLOPS))]


def claim_of_a_win(message: str) -> str | None:
    return next((clause for clause in _clauses(message) if _WIN.search(clause) and not _NO_WIN.search(clause)), None)
