"""HTML in which every plain string is text: only `Html` values pass unescaped."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from layertrack.report.words import capitalised

_VOID = frozenset({"input", "link", "meta"})
# Direction overrides reorder the text around a name, and a lone surrogate cannot be written as UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNIT = re.compile(r"(?<=\d) (us|ms|s)\b")
_LONGEST_TEXT = 900
_LONGEST_NAME = 200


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
        return Html(_escape(clip(str(child), _LONGEST_TEXT)))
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


def table(headings: Sequence[str], rows: Iterable[Html], class_: str = "") -> Html:
    heading_row = tag("tr", (tag("th", heading, scope="col") for heading in headings))
    return tag("div", tag("table", tag("thead", heading_row), tag("tbody", rows), class_=class_), class_="scrolls")


def cells(*values: Child) -> Html:
    return join(tag("td", value) for value in values)


def section_heading(title: str, *facts: str | None) -> Html:
    return tag("h2", tag("span", title), " ", tag("small", " · ".join(filter(None, facts))))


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


def typeset(text: str) -> str:
    """The report's words are in ASCII for the terminal's sake. Here a unit is µs, and stays beside its number."""
    return _UNIT.sub(lambda unit: "\N{NO-BREAK SPACE}" + unit[1].replace("u", "µ"), text)


def sentence(text: str) -> str:
    return capitalised(typeset(text))


def duration(time_us: float) -> str:
    for unit, size_us in (("s", 1e6), ("ms", 1e3)):
        if abs(time_us) >= size_us * 0.9995:
            return f"{_three_digits(time_us / size_us)} {unit}"
    return f"{_three_digits(time_us)} µs" if time_us else "0"


def _three_digits(value: float) -> str:
    decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def percent(part: float, whole: float) -> str:
    """A CSS length, kept within its box."""
    share = min(max(part / whole, 0), 1) if whole > 0 else 0
    return f"{round(share * 100, 3):g}%"
