"""Take a kernel's name apart, and shorten it so that it still identifies the kernel."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

WIDTH = 52
_MOST_READ = 1500  # CUTLASS names run to kilobytes, and say what they are early on
_LONGEST_MARK = 20
_BRACKETS = re.compile(r"[<>() ]")
_UNQUALIFIED = re.compile(r"\b[A-Za-z_]\w*\b(?!::)")
_NUMBER = re.compile(r"(?<=[< ])(\d+)[ul]*(?=[,>])")
# In _ZN5aiter6kernelIDF16bLi256ES4_EEv: a number (Li256E), things to pass over (DF16b, S4_), a name's length (5)
_MANGLED_PIECE = re.compile(r"L[a-z]n?(\d+)E|DF\d+.|[ST][\dA-Z]{0,2}_|\d+E(?![a-z])|(\d+)|(I)")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TILE = re.compile(r"[A-Za-z]*\d+x\d+(?:x\d+)*")
_BOILERPLATE = re.compile(r"^_+|^kernel_cutlass_kernel_")
# Triton's note on each argument: _fwd_kernel_0d1d2d3de4c
_SPECIALISATION = re.compile(r"_0d1[\dcde]{6,}$")
# CuTe joins a module's path to a class: flashinfernormkernelsrmsnormRMSNormKernel_object_at__tensorptrbf16gmem
_CUTE_CLASS = re.compile(r"[a-z\d_]*([A-Z]\w*?)_object_at_")
# triton_poi_fused__to_copy__unsafe_view_add_clone_mean_mul_2: most of these operators only move or reshape
_FUSED = re.compile(r"(triton_[a-z]{3})_fused(_\w+)_(\d+)")
_LAYOUT_OPERATOR = re.compile(
    r"_+(?:to_copy|unsafe_view|view|clone|as_strided|expand|permute|transpose|select|slice|split|squeeze|unsqueeze"
    r"|unbind|lift_fresh|native|fused)(?:_backward)?(?![a-z])"
)
# After the layouts and the number types: Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT64x32x256
_TENSILE_OPTIONS = re.compile(r"_BH_\w*")
_WORD_END = re.compile(r"[_ ]|(?<=[a-z\d])[A-Z]")
_PLAIN_NAMESPACES = ("at", "std", "c10", "at_cuda_detail", "_GLOBAL__N_1")
# A name made of these alone only wraps another: vectorized_elementwise_kernel, cutlass::Kernel2, ck_tile::kentry
_WRAPPER_WORDS = frozenset(
    re.findall(
        r"\w+",
        "kernel kentry entry device gpu cuda elementwise vectorized unrolled manual unroll impl nocast reduce op "
        "functor binary unary a b float half bfloat nv hip void fwd bwd forward backward opaque type enable "
        "sm or later",
    )
)


class Name(NamedTuple):
    namespaces: tuple[str, ...]
    function: str
    arguments: tuple[str, ...] = ()  # the names among its template arguments
    numbers: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        """What a wrapper wraps; for any other function, the function."""
        if not _WRAPPER_WORDS.issuperset(words(self.function)):
            return self.function
        telling = (
            name
            for name in self.arguments
            if not (name.isalnum() and name.islower())
            and name not in (*self.namespaces, *_PLAIN_NAMESPACES)
            and not _WRAPPER_WORDS.issuperset(words(name))
        )
        return next(telling, self.function)


def words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


@cache
def parse(name: str) -> Name:
    text = name[:_MOST_READ]
    if text.startswith("_Z"):
        return _mangled(text)
    if text.startswith("void ") or "::" in text or re.match(r"\w+[<(]", text):
        return _demangled(text.replace("(anonymous namespace)::", ""))
    return Name((), text)


def _demangled(text: str) -> Name:
    """std::enable_if<(8>0)>::type vllm::rms_norm_kernel<c10::BFloat16, 8>(c10::BFloat16*)"""
    start, end, angles, rounds = 0, len(text), 0, 0
    for mark in _BRACKETS.finditer(text):
        if not angles and mark[0] == "(":
            end = mark.start()
            break
        if not angles and mark[0] == " ":
            start = mark.end()
        rounds += (mark[0] == "(") - (mark[0] == ")")
        angles += 0 if rounds else (mark[0] == "<") - (mark[0] == ">")
    qualified, bracket, template = text[start:end].partition("<")
    *namespaces, function = qualified.split("::")
    if not function.isidentifier():
        return Name((), text)
    arguments, numbers = _UNQUALIFIED.findall(template), _NUMBER.findall(bracket + template)
    return Name(tuple(namespaces), function, tuple(arguments), tuple(numbers))


def _mangled(text: str) -> Name:
    qualified: list[str] = []
    arguments: list[str] = []
    numbers: list[str] = []
    names, at = qualified, 2
    while piece := _MANGLED_PIECE.search(text, at):
        at = piece.end()
        if piece[1]:
            numbers.append(piece[1])
        elif piece[2]:
            names.append(text[at : at + int(piece[2])])
            at += int(piece[2])
            if names is qualified and not (text.startswith("_ZN") and text[at : at + 1].isdigit()):
                names = arguments
    if not qualified or not qualified[-1]:
        return Name((), text)
    return Name(tuple(qualified[:-1]), qualified[-1], tuple(arguments), tuple(numbers))


@cache
def short_name(name: str) -> str:
    parsed = parse(name)
    library = "".join(f"{space}::" for space in parsed.namespaces[:1] if space not in _PLAIN_NAMESPACES)
    subject = _BOILERPLATE.sub("", parsed.subject) or parsed.subject
    if parsed.subject != parsed.function:
        forms = [f"{library}{parsed.function}<{subject}>", library + subject]
    elif parsed.numbers and "gemm" in subject.lower():  # its numbers are its shape
        forms = [f"{library}{subject}<{','.join(parsed.numbers[:3])}>", library + subject]
    else:
        forms = [library + subject]
    return next((form for form in (*forms, subject) if len(form) <= WIDTH), None) or _cut(subject)


def _cut(text: str) -> str:
    """Keep whole words from the start, and the tile size or the compiler's number that tells it from its kin."""
    text = _SPECIALISATION.sub("", text)
    if wrapped := _CUTE_CLASS.match(text):
        text = wrapped[1]
    if len(text) <= WIDTH:
        return text
    head, tail, tile = text, "", _TILE.search(text)
    if fused := _FUSED.fullmatch(text):
        work = _LAYOUT_OPERATOR.sub("", fused[2]) or fused[2]
        head, tail = "_".join([fused[1], *dict.fromkeys(filter(None, work.split("_")))]), fused[3]
    elif tile and (tile.end() > WIDTH - 3 or text.startswith("Cijk_")):
        head, tail = _TENSILE_OPTIONS.sub("", text[: tile.start()]), tile[0].removeprefix("tilesize")[-_LONGEST_MARK:]
    return f"{_whole_words(head, WIDTH - 3 - len(tail))}...{tail}"


def _whole_words(text: str, room: int) -> str:
    if len(text := text.rstrip("_")) <= room:
        return text
    ends = [word.start() for word in _WORD_END.finditer(text, room // 2, room + 1)]
    return text[: ends[-1] if ends else room].rstrip("_")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Names that would shorten alike also show the first piece in which they differ."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[short_name(name)].append(name)
    shorts = {}
    for text, whole in alike.items():
        marks = _differences(whole) if len(whole) > 1 else [""]
        shorts.update({name: f"{text} [{mark}]" if mark else text for name, mark in zip(whole, marks, strict=True)})
    return shorts


def _differences(names: list[str]) -> list[str]:
    for pattern in (r"[A-Za-z\d]+", r"[A-Za-z]+|\d+(?:x\d+)*"):
        columns = zip(*(re.findall(pattern, name[:_MOST_READ]) for name in names), strict=False)
        column = next((column for column in columns if len(set(column)) == len(names)), None)
        if column and max(map(len, column)) <= _LONGEST_MARK:
            return list(column)
    return [f"#{number}" for number in range(1, len(names) + 1)]
