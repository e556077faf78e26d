"""Take a kernel's name apart, mangled or not, to find the word that says what it does."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

MOST_READ = 1500  # CUTLASS names run to kilobytes, and say what they are early on
_BRACKETS = re.compile(r"[<>() ]")
_UNQUALIFIED = re.compile(r"\b[A-Za-z_]\w*\b(?!::)")
_NUMBER = re.compile(r"(?<=[< ])(\d+)[ul]*(?=[,>])")
# In _ZN5aiter6kernelIDF16bLi256ES4_EEv: a number (Li256E), things to pass over (DF16b, S4_), a name's length (5)
_MANGLED_PIECE = re.compile(r"L[a-z]n?(\d+)E|DF\d+.|[ST][\dA-Z]{0,2}_|\d+E(?![a-z])|(\d+)|(I)")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
PLAIN_NAMESPACES = ("at", "std", "c10", "at_cuda_detail", "_GLOBAL__N_1")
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
            and name not in (*self.namespaces, *PLAIN_NAMESPACES)
            and not _WRAPPER_WORDS.issuperset(words(name))
        )
        return next(telling, self.function)


def words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


@cache
def parse(name: str) -> Name:
    text = name[:MOST_READ]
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
