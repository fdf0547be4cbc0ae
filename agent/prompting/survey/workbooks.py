"""Excel's two formats."""

import itertools
import os
from collections.abc import Iterator

from . import sheets
from .cells import some
from .sheets import Sheet

_MOST_SHEETS = 12
_MOST_XLS_BYTES = 10_000_000  # xlrd reads a whole sheet at once


def describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic.startswith(b"PK"):
        from .xlsx import Workbook

        book = Workbook(path)
        names, found = book.names, book.sheets()
    elif magic == b"\xd0\xcf\x11\xe0" and path.lower().endswith(".xls"):
        names, found = _old_sheets(path)
    elif magic == b"\xd0\xcf\x11\xe0":
        return ["It is locked with a password, or is in the older .xls format."]
    else:
        from .formats import text

        return ["Despite its name, it is no workbook.", *text(path, alone, has_pandas)]
    count = 4 if alone and len(names) == 1 else 3 if len(names) < 5 else 2
    lines = []
    for sheet in itertools.islice(found, _MOST_SHEETS):
        lines += sheets.describe(path, sheet, count, has_pandas)
    if rest := names[_MOST_SHEETS:]:
        lines.append(f"Sheets not examined, which may have titles and totals too: {some(rest, 30)}")
    return lines


def _old_sheets(path: str) -> tuple[list[str], Iterator[Sheet]]:
    import xlrd

    if os.path.getsize(path) > _MOST_XLS_BYTES:
        raise ValueError("it is too large to look into here")
    book = xlrd.open_workbook(path, on_demand=True, formatting_info=True, ragged_rows=True)

    def text(cell: xlrd.sheet.Cell) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE and 0 <= cell.value < 2_900_000:
            return str(xlrd.xldate_as_datetime(cell.value, book.datemode)).removesuffix(" 00:00:00")
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return "TRUE" if cell.value else "FALSE"
        if isinstance(cell.value, float) and cell.value.is_integer():
            return str(int(cell.value))
        return "" if cell.ctype == xlrd.XL_CELL_ERROR else str(cell.value)

    def read(index: int) -> Sheet:
        page = book.sheet_by_index(index)
        sheet = Sheet(page.name, hidden=bool(page.visibility))
        sheet.rows = [list(map(text, row)) for row in page.get_rows()]
        for row in sheet.rows:
            while row and not row[-1]:
                row.pop()
        while sheet.rows and not sheet.rows[-1]:
            sheet.rows.pop()
        sheet.height = len(sheet.rows)
        sheet.merged = [(top, left, low - 1, right - 1) for top, low, left, right in page.merged_cells]
        return sheet

    return book.sheet_names(), map(read, range(book.nsheets))
