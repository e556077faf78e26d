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
    """Keep the start, and the tile size or the compiler's number that tells it from its kin."""
    mark = _TILE.search(text) or (text.startswith("triton_") and re.search(r"_\d+$", text))
    tail = mark[0][-_LONGEST_MARK:] if mark and mark.end() > WIDTH - 3 else ""
    return f"{text[: WIDTH - 3 - len(tail)]}...{tail}"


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
