"""A workbook's sheet: its table, and the line that loads it."""

from importlib.util import find_spec
from typing import Any

from . import loading
from .cells import filled, is_number, kind
from .columns import Columns, names_of
from .layout import Layout, Rows
from .lines import preview


class Sheet:
    def __init__(self, name: str, hidden: bool) -> None:
        self.name, self.hidden = name, hidden
        self.rows: Rows = []  # from A1
        self.height = 0  # the number of the last row that holds anything
        self.resumes = 0  # in a sample, the first of `rows` after the part that was not read
        self.whole = self.has_end = True
        self.merged: list[tuple[int, int, int, int]] = []  # top, left, bottom and right, from 0
        self.unsolved: list[str] = []  # formulas with no stored value
        self.sums: list[int] = []  # rows with a formula that adds up its own column
        self.hidden_rows = 0


def describe(path: str, sheet: Sheet, count: int, has_pandas: bool) -> list[str]:
    """`count`: how many of the table's rows to show."""
    title = f"Sheet {sheet.name!r}" + " (hidden)" * sheet.hidden
    unsolved = [
        f"{len(sheet.unsolved):,} formulas have no stored value and load as empty, such as "
        f"{each}: work them out yourself."
        for each in sheet.unsolved[:1]
    ]
    if not any(cell.strip() for row in sheet.rows for cell in row):
        return [f"{title} is empty.", *unsolved]
    width = max(map(len, sheet.rows))
    left = min(next(at for at, cell in enumerate(row) if cell) for row in sheet.rows if any(row))
    raw = [[*row[left:], *[""] * (width - max(len(row), left))] for row in sheet.rows]
    rows = [list(map(str.strip, row)) for row in raw]
    upper = _upper_header(sheet, rows, left)
    layout = Layout(rows, sheet.whole, sheet.has_end, None if upper is None else upper + 1, sheet.sums)

    options: dict[str, Any] = {"sheet_name": sheet.name}
    names: list[Any] = list(range(left, width))
    above = layout.start
    if upper is not None:
        names, above = names_of(_joined_names(sheet, rows, upper, left)), layout.first
        options |= {"header": None, "names": names}
    elif layout.has_header:
        names = names_of([*[""] * left, *raw[layout.start]])[left:]
        names = [_as_read(name) for name in names]
    else:
        options["header"] = None
    if left:
        options["usecols"] = f"{_letters(left)}:{_letters(width - 1)}"
    # Beside a list of rows to skip, pandas counts `nrows` wrongly, so then the end is in the list too.
    skipped = [*layout.skipped, *range(layout.end, len(rows))] if layout.skipped else []
    # In a sample, the rows after the part that was not read lie further down.
    skipped = [at + (sheet.height - len(rows)) * (at >= sheet.resumes) for at in skipped]
    if skipped or above:
        options["skiprows"] = [*range(above), *skipped] if skipped else above
    if not sheet.whole and find_spec("python_calamine"):
        options["engine"] = "calamine"  # several times quicker
    size = len(layout.body) + sheet.height - len(rows)
    if layout.end < len(rows) and not skipped:
        options["nrows"] = size
    columns = Columns(names, layout.body, "", sheet.whole)

    notes = [*layout.notes, *_merged_note(sheet, layout), *unsolved, *columns.notes]
    if sheet.hidden_rows:
        notes.append(f"{sheet.hidden_rows:,} rows are hidden in the workbook, and are loaded too.")
    if not sheet.whole:
        notes.insert(0, f"Judged from a sample of {len(layout.body):,} rows; the rest may differ.")
    text = "\n".join(" | ".join(row).rstrip(" |").replace("\n", " ").replace("\r", "") for row in rows[:99])
    lines = [line for line in preview(text, layout.start, count) if line != "> "]
    load = loading.with_pandas("read_excel", path, options | columns.options) if has_pandas else []
    return [f"{title}, {size:,} rows:" if sheet.has_end else f"{title}:", *lines, *notes, *load]


def _as_read(name: str) -> str | int:
    """A year above a column is a number to pandas."""
    return int(name) if name.isascii() and name.isdigit() and name[0] != "0" else name


def _upper_header(sheet: Sheet, rows: Rows, left: int) -> int | None:
    """The upper row of a header of two, whose merged cells each span some names of the lower."""
    width = len(rows[0])
    for top, first, bottom, last in sorted(sheet.merged)[:50]:
        if top == bottom < min(len(rows) - 2, 20) and 0 < last - first < width - 1 and first >= left:
            names, lower = rows[top + 1][first - left : last - left + 1], rows[top + 1]
            is_title = filled(rows[top]) == 1 and first == left
            is_words = all(names) and not any(kind(cell) and not _is_year(cell) for cell in lower)
            if (
                is_words
                and not is_title
                and not any(is_number(c) and not _is_year(c) for r in rows[: top + 1] for c in r)
            ):
                return top if any(map(kind, rows[top + 2])) else None
    return None


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdigit() and cell[:2] in ("19", "20")


def _joined_names(sheet: Sheet, rows: Rows, upper: int, left: int) -> list[str]:
    groups = list(rows[upper])
    for top, first, _, last in sheet.merged:
        if top == upper and left <= first < left + len(groups):
            for column in range(first - left, min(last - left + 1, len(groups))):
                groups[column] = groups[first - left]
    return [f"{group} {name}".strip() for group, name in zip(groups, rows[upper + 1], strict=True)]


def _merged_note(sheet: Sheet, layout: Layout) -> list[str]:
    inside = [each for each in sorted(sheet.merged) if layout.first <= each[0] < layout.end]
    if not inside:
        return []
    top, first, bottom, last = next((each for each in inside if each[2] > each[0]), inside[0])
    return [
        f"Merged cells, such as {_letters(first)}{top + 1}:{_letters(last)}{bottom + 1}, load with the value "
        "in the first cell only" + (": fill that column down with ffill()." if bottom > top else ".")
    ]


def _letters(column: int) -> str:
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(65 + column % 26)
