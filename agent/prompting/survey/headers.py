"""Tells a header of two rows from a header with a merged note above it."""

import re
from typing import NamedTuple

from .cells import filled, is_number, is_year, kind, show, some
from .grid import Range
from .layout import Rows

_MAX_LABEL_WORDS = 3


class Header(NamedTuple):
    row: int  # the lower of the two
    joined: list[str]  # the names that both rows make together, if the lower will not do alone
    note: str = ""


def below_merged_cells(rows: Rows, merged: list[Range]) -> Header | None:
    """Returns the header, if cells that are merged above it span some of its names."""
    width = len(rows[0])
    for top, first, bottom, last in sorted(merged)[:50]:
        if top == bottom < min(len(rows) - 2, 20) and 0 < last - first < width - 1 and 0 <= first < width:
            upper = rows[top]
            lower = rows[top + 1]
            is_title = filled(upper) == 1 and first == 0
            is_words = all(lower[first : last + 1]) and all(is_year(cell) or not kind(cell) for cell in lower)
            follows_data = any(is_number(c) and not is_year(c) for row in rows[: top + 1] for c in row)
            if upper[first] and is_words and not is_title and not follows_data:
                below = next(filter(any, rows[top + 2 : top + 4]), [])  # pandas writes an empty row first
                return _header(rows, merged, top) if any(map(kind, below)) else None
    return None


def _header(rows: Rows, merged: list[Range], top: int) -> Header:
    """Makes the header. A note looks like a group's name, so rows are joined only if the lower needs it."""
    upper = rows[top]
    lower = rows[top + 1]
    spans = [(first, last) for row, first, _, last in merged if row == top and 0 <= first < len(upper)]
    tall = {first for row, first, bottom, _ in merged if row == top < bottom}
    groups = list(upper)
    for first, last in spans:
        for column in range(first, min(last + 1, len(groups))):
            groups[column] = upper[first]
    unnamed = {column for column, name in enumerate(lower) if groups[column] and not name}
    named = [(group, name) for group, name in zip(groups, lower, strict=True) if name]
    tells_apart = len(set(named)) > len({name for _, name in named})
    are_labels = all(len(cell.split()) <= _MAX_LABEL_WORDS and not re.search("[:：]", cell) for cell in upper)
    if tells_apart or unnamed & tall or (unnamed and are_labels):
        return Header(top + 1, [f"{group} {name}".strip() for group, name in zip(groups, lower, strict=True)])
    over = [f"{show(upper[a])} is over {some(lower[a : b + 1], 4)}" for a, b in sorted(spans) if b > a]
    return Header(top + 1, [], f"Left out: the row above the header, where {'; '.join(over[:6])}.")
