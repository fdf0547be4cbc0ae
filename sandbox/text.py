"""Keeps text from a sandbox as text, and lists of names short."""

import re
from collections.abc import Sequence

# Controls but tab and newline, line separators, marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Shows each control character as its escape, so that it can neither act on a terminal nor vanish."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Joins the first `most` names, and counts the rest: "a, b and 3 more"."""
    shown = separator.join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
