"""Microsecond text to integer nanoseconds and back, without passing through a float."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

_LARGEST_EXPONENT = 30  # far beyond any clock, and small enough for a float
_EXACT_NS = 2**42 * 1000  # below this a double keeps every nanosecond
_LARGEST = 10**_LARGEST_EXPONENT
PLAIN_TIME = r"(?:[1-9][0-9]{0,19}|0)(?:\.[0-9]{1,3}|)"


def to_ns(microseconds: object) -> int:
    """Takes what the scanner gives: an int, a number's digits as bytes, or a string. Raises ValueError."""
    if type(microseconds) is bytes:
        whole, _, fraction = microseconds.partition(b".")
        if len(fraction) < 4 and fraction.isdigit() and len(whole) < _LARGEST_EXPONENT:
            return int(whole + fraction.ljust(3, b"0"))
        microseconds = microseconds.decode()
    elif type(microseconds) is int and -_LARGEST < microseconds < _LARGEST:
        return microseconds * 1000
    if not isinstance(microseconds, str):
        raise ValueError(microseconds)
    try:
        number = Decimal(microseconds)
        if number.adjusted() > _LARGEST_EXPONENT:
            raise ValueError(microseconds)
        return int(number * 1000)
    except ArithmeticError:
        raise ValueError(microseconds) from None


def drawn_ns(microseconds: float | bytes | str) -> int:
    """The value that Perfetto imports: it goes through a double unless the number is whole."""
    if type(microseconds) is int:
        return microseconds * 1000
    double = float(microseconds)
    if double.is_integer():
        return int(double) * 1000
    scaled = double * 1000
    return int(scaled if scaled >= 2.0**52 else scaled + 0.5)


def span_ns(ts: Any, dur: Any) -> tuple[int, int, int, int]:
    """The start and end, and how far Perfetto's rounding moves each."""
    start_ns, length_ns = to_ns(ts), to_ns(dur)
    if type(ts) is type(dur) is bytes and ts[-4:-3] == dur[-4:-3] == b"." and 0 <= start_ns + length_ns < _EXACT_NS:
        return start_ns, start_ns + length_ns, 0, 0
    start_error_ns = drawn_ns(ts) - start_ns
    return start_ns, start_ns + length_ns, start_error_ns, start_error_ns + drawn_ns(dur) - length_ns


def plain_time_ns(text: str) -> tuple[int, int]:
    """A time that matches PLAIN_TIME, and how far Perfetto's rounding moves it."""
    if text[-4:-3] == ".":  # as Kineto writes every time
        time_ns = int(text.replace(".", ""))
    else:
        whole, _, fraction = text.partition(".")
        time_ns = int(whole + fraction.ljust(3, "0"))
    return time_ns, drawn_ns(time_ns / 1000) - time_ns if time_ns >= _EXACT_NS and "." in text else 0


def microsecond_text(time_ns: int) -> str:
    whole, fraction = divmod(abs(time_ns), 1000)
    return f"{'-' * (time_ns < 0)}{whole}" + (f".{fraction:03}" if fraction else "")


def drawn_when_written_ns(time_ns: int) -> int:
    return drawn_ns(microsecond_text(time_ns)) if time_ns % 1000 else time_ns
