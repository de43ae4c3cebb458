"""Formatting of numbers and names for messages."""

import difflib
from collections.abc import Iterable


def format_number(value: float) -> str:
    """Return five significant digits, without an exponent below 10¹²."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:,.5g}"


def format_with_interval(value: float, interval: tuple[float, float] | None) -> str:
    bounds = f" ({format_number(interval[0])} to {format_number(interval[1])})" if interval else ""
    return format_number(value) + bounds


def format_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the error message for a misspelled name, with the closest known name."""
    closest = difflib.get_close_matches(name.lower(), list(known_names), n=1, cutoff=0)
    return f"Unknown {kind} {name!r}. Did you mean {closest[0]!r}?"
