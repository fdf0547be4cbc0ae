"""Workbooks of Excel and OpenDocument. calamine reads their values, here and in the line that loads them."""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from typing import Any

from python_calamine import (
    CalamineWorkbook,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from . import sheets
from .apart import run_apart
from .cells import some
from .grid import Markup, Sheet

_MOST_SHEETS = 12
_MOST_BYTES = 100_000_000  # of a file that is read whole
_MOST_XLRD_BYTES = 3_000_000
_ZIP, _COMPOUND = b"PK\3\4", b"\xd0\xcf\x11\xe0"


def describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic not in (_ZIP, _COMPOUND):
        from .formats import text

        return ["Despite its name, it is no workbook.", *text(path, alone, has_pandas)]
    return run_apart(lambda: _describe(path, magic, alone, has_pandas))


def _describe(path: str, magic: bytes, alone: bool, has_pandas: bool) -> list[str]:
    try:
        book, markups = _open_zip(path) if magic == _ZIP else _open_compound(path)
    except PasswordError:
        return ["It is locked with a password."]
    pages = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    count = 4 if alone and len(pages) == 1 else 3 if len(pages) < 5 else 2
    lines = []
    for page in pages[:_MOST_SHEETS]:
        markup = markups.get(page.name) or Markup()
        rows = _rows(book, page.name, markup)
        sheet = Sheet(page.name, page.visible != SheetVisibleEnum.Visible, rows, markup)
        lines += sheets.describe(path, sheet, count, has_pandas)
    if rest := [page.name for page in pages[_MOST_SHEETS:]]:
        lines.append(f"Sheets not examined, which may have titles and totals too: {some(rest, 30)}")
    return lines


def _open_zip(path: str) -> tuple[CalamineWorkbook, dict[str, Markup]]:
    with zipfile.ZipFile(path) as archive:
        names = {name.lower().replace("\\", "/") for name in archive.namelist()}
        if "xl/workbook.xml" in names:
            from . import xlsx

            copy, markups = xlsx.read(archive, _MOST_SHEETS)
            return CalamineWorkbook.from_filelike(copy), markups
        book = _open_whole(path)
        if "content.xml" in names:
            from . import ods

            return book, ods.read(archive)
    return book, {}


def _open_compound(path: str) -> tuple[CalamineWorkbook, dict[str, Markup]]:
    book = _open_whole(path)
    if os.path.getsize(path) <= _MOST_XLRD_BYTES:
        with contextlib.suppress(Exception):  # xlrd refuses some files that calamine reads
            from . import xls

            return book, xls.read(path, _MOST_SHEETS)
    return book, {}


def _open_whole(path: str) -> CalamineWorkbook:
    """By what it holds and not by its name, as pandas does."""
    if os.path.getsize(path) > _MOST_BYTES:
        raise MemoryError
    with open(path, "rb") as file:
        return CalamineWorkbook.from_filelike(file)


def _rows(book: CalamineWorkbook, name: str, markup: Markup) -> Iterator[list[Any]]:
    """The sheet's rows from A1. Its merged cells are added to `markup`."""
    try:
        page = book.get_sheet_by_name(name, load_merged_cells=True)
        markup.merged = [(*first, *last) for first, last in page.merged_cell_ranges]
    except MergedCellsNotSupported:
        page = book.get_sheet_by_name(name, load_merged_cells=False)
    if not page.start:
        return iter(())
    margin = [""] * page.start[1]  # `iter_rows` gives the empty rows above, but not the columns to the left
    return ([*margin, *row] for row in page.iter_rows(preserve_errors=True))
