"""Microsecond text to integer nanoseconds and back, without passing through a float."""

from __future__ import annotations

from decimal import Decimal

_LARGEST_EXPONENT = 30  # far beyond any clock, and small enough for a float
_LARGEST = 10**_LARGEST_EXPONENT


def to_ns(microseconds: object) -> int:
    """Takes what the scanner gives: an int, a number's digits as bytes, or a string. Raises ValueError."""
    if type(microseconds) is bytes:
        if microseconds[-4:-3] == b"." and microseconds[-3:].isdigit() and len(microseconds) < _LARGEST_EXPONENT:
            return int(microseconds.replace(b".", b""))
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


def drawn_ns(microseconds: int | bytes | str) -> int:
    """The value that Perfetto imports: it goes through a double unless the number is whole."""
    if type(microseconds) is int:
        return microseconds * 1000
    double = float(microseconds)
    if double.is_integer():
        return int(double) * 1000
    scaled = double * 1000
    return int(scaled if scaled >= 2.0**52 else scaled + 0.5)


def microsecond_text(time_ns: int) -> str:
    whole, fraction = divmod(abs(time_ns), 1000)
    return f"{'-' * (time_ns < 0)}{whole}" + (f".{fraction:03}" if fraction else "")


def drawn_when_written_ns(time_ns: int) -> int:
    return drawn_ns(microsecond_text(time_ns)) if time_ns % 1000 else time_ns
