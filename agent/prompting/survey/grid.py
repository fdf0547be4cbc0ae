"""A sheet's cells, and what its file says of them besides their values."""

import re
from collections import Counter, deque
from collections.abc import Iterable
from datetime import date
from typing import Any

_WHOLE_CHARS = 2_000_000
_CELL_CHARS = 20  # a cell counts for that many, besides its text
_HEAD_CELLS = 15_000
_TAIL_ROWS = 100
_MAX_ODD_ROWS = 500
_ROWS_OF_A_MIX = 20
Range = tuple[int, int, int, int]  # top, left, bottom and right


class Markup:
    """The parts of a sheet besides its values, such as merged cells. Rows and columns count from 0."""

    def __init__(self) -> None:
        self.merged: list[Range] = []
        self.uncomputed: list[str] = []  # formulas that no program has worked out
        self.uncomputed_are_zero = False
        self.sums: set[int] = set()  # rows with a formula that adds up its own column
        self.hidden_rows = 0
        self.padded: dict[int, int] = {}  # columns whose format adds leading zeros, and to how many digits
        self.day_zero = "1899-12-30"
        self.cut = (0, 0)  # of a shortened sheet: the row at which some were taken out, and how many
        self.has_end = True


class Sheet:
    """A sheet's rows from A1. Of a long sheet, only the first, the last, and some of each mix of types."""

    def __init__(
        self, name: str, hidden: bool, rows: Iterable[list[Any]], markup: Markup, engine: str
    ) -> None:
        self.name = name
        self.hidden = hidden
        self.markup = markup
        self.engine = engine  # what read the rows
        kept, count = _sample(rows)
        cut_at, cut_rows = markup.cut
        self.values = [row for _, row in kept]
        self.places = [at + cut_rows if at >= cut_at else at for at, _ in kept]  # each one's row in the sheet
        self.height = count + cut_rows
        self.whole = len(kept) == self.height and markup.has_end


def _sample(rows: Iterable[list[Any]]) -> tuple[list[tuple[int, list[Any]]], int]:
    """Returns the rows to keep, each with its index, and how many there are in all."""
    head: list[list[Any]] = []
    odd: list[tuple[int, list[Any]]] = []
    mixes = Counter[tuple[type | None, ...]]()
    tail = deque[tuple[int, list[Any]]](maxlen=_TAIL_ROWS)
    count = chars = 0
    was_empty = False
    for index, row in enumerate(rows):
        count += 1
        if chars < _WHOLE_CHARS or index < _TAIL_ROWS:
            chars += _CELL_CHARS * len(row) + sum(len(cell) for cell in row if isinstance(cell, str))
            head.append(row)
        else:
            is_empty = row.count("") == len(row)
            if not (is_empty and was_empty):
                tail.append((index, row))
            was_empty = is_empty
        if len(odd) < _MAX_ODD_ROWS:
            mix = tuple([None if cell == "" else type(cell) for cell in row])
            mixes[mix] += 1
            if mixes[mix] <= _ROWS_OF_A_MIX:
                odd.append((index, row))
    if len(head) + len(tail) < count:
        head = head[: max(_HEAD_CELLS // len(head[0]), _TAIL_ROWS)]
    return sorted(dict([*enumerate(head), *odd, *tail]).items()), count


def text_of(value: object) -> str:
    """Returns a cell as a CSV file would hold it."""
    match value:
        case str():
            return value
        case bool():
            return str(value).upper()
        case float() if value.is_integer():
            return str(int(value))
        case date():
            return str(value).removesuffix(" 00:00:00")
    return error_in(value) or str(value)


def error_in(cell: object) -> str:
    """Returns the cell's error, such as "#DIV/0!", or "". An engine gives one as an object with a `value`."""
    return getattr(cell, "value", "")


def padded_digits(number_format: str) -> int:
    """Returns the width to which a format such as 00000 or 000-0000 fills a number with zeros, or 0."""
    bare = re.sub(r'"[^"]*"|\[[^]]*]|[\\_*].', "", number_format).split(";")[0]
    return bare.count("0") if re.fullmatch(r"[-#() /]*0[-0() /]*0[) ]*", bare) else 0


def letters(column: int) -> str:
    return (letters(column // 26 - 1) if column >= 26 else "") + chr(65 + column % 26)
