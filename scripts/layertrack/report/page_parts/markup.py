"""HTML in which every plain string is text: only `Html` values pass unescaped."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from layertrack.report.words import lasting, typeset

_VOID = frozenset({"input", "link", "meta", "wbr"})
# Direction overrides reorder the text around a name, and a lone surrogate cannot be written as UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LONGEST_TEXT = 900
_LONGEST_NAME = 200
ROLES = ("gemm", "attention", "experts", "norm", "communication", "other", "idle")  # the style sheet colours these


class Html(str):
    """Markup that is safe as it stands."""


Child: TypeAlias = "str | int | Iterable[Child] | None"


def tag(element: str, /, *children: Child, **attributes: str | int | bool | None) -> Html:
    """`tag("td", name, class_="a", data_layer=3)`. An attribute that is None or False is left out."""
    opening = element
    for key, value in attributes.items():
        if value is not None and value is not False:
            opening += " " + key.rstrip("_").replace("_", "-")
            opening += "" if value is True else f'="{_escape(str(value))}"'
    return Html(f"<{opening}>" if element in _VOID else f"<{opening}>{join(children)}</{element}>")


def join(child: Child) -> Html:
    if child is None:
        return Html()
    if isinstance(child, Html):
        return child
    if isinstance(child, str | int):
        return Html(_escape(clip(str(child), LONGEST_TEXT)))
    return Html("".join(map(join, child)))


def _escape(text: str) -> str:
    return html.escape(printable(text))


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def clip(text: str, length: int = _LONGEST_NAME) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def document(title: str, head: Sequence[Html], body: Sequence[Html]) -> str:
    common = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),  # or the browser asks for /favicon.ico
    ]
    return "<!doctype html>\n" + tag("html", tag("head", common, head), tag("body", body), lang="en") + "\n"


def hint(*children: Child) -> Html:
    return tag("p", children, class_="hint")


def omitted(shown: int, total: int, what: str) -> Html | None:
    if shown >= total:
        return None
    return tag("p", f"Showing {shown:,} of {total:,} {what}. The JSON report holds them all.", class_="hint omitted")


def kernel(short_name: str, whole_name: str | None = None) -> Html:
    """A click on the short name opens the whole one, which is never clipped."""
    short = tag("code", clip(short_name), class_="kernel")
    if whole_name is None:
        return short
    return tag("details", tag("summary", short), tag("code", Html(_escape(whole_name))), class_="name")


def duration(time_us: float) -> str:
    return typeset(lasting(1000 * time_us))


def role_class(role: str) -> str:
    return f"role-{role if role in ROLES else 'other'}"


def percent(part: float, whole: float) -> str:
    """A CSS length, kept within its box."""
    share = min(max(part / whole, 0), 1) if whole > 0 else 0
    return f"{round(share * 100, 3):g}%"
