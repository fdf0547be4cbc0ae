"""Workbooks of Excel and OpenDocument. The line that loads one names the library that read it here."""

import contextlib
import os
import zipfile
from importlib.util import find_spec

from . import sheets
from .apart import run_in_child
from .cells import some
from .engines import Book, Calamine, NeedsCalamine, Openpyxl, WorkbookLocked, Xlrd, has_calamine
from .grid import Markup, Sheet

_MAX_SHEETS = 12
_MAX_BYTES = 100_000_000  # of a file that is read whole
_MAX_XLRD_BYTES = 3_000_000
# How much of the sheets' XML each library reads in good time:
_CALAMINE_BYTES = 15_000_000
_OPENPYXL_BYTES = 1_500_000
_ZIP = b"PK\3\4"
_COMPOUND = b"\xd0\xcf\x11\xe0"


def describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic not in (_ZIP, _COMPOUND):
        from .formats import text

        return ["Despite its name, it is no workbook.", *text(path, alone, has_pandas)]
    return run_in_child(lambda: _describe(path, magic, alone, has_pandas))


def _describe(path: str, magic: bytes, alone: bool, has_pandas: bool) -> list[str]:
    try:
        book, markups = _open_zip(path) if magic == _ZIP else _open_compound(path)
    except WorkbookLocked:
        return ["It is locked with a password."]
    except NeedsCalamine:
        return ["Not examined: reading it needs python-calamine 0.12 or later."]
    names = list(book.sheets)
    count = 4 if alone and len(names) == 1 else 3 if len(names) < 5 else 2
    lines = []
    for name in names[:_MAX_SHEETS]:
        markup = markups.get(name) or Markup()
        sheet = Sheet(name, book.sheets[name], book.rows(name), markup, book.engine)
        lines += sheets.describe(path, sheet, count, has_pandas)
    if rest := names[_MAX_SHEETS:]:
        lines.append(f"Sheets not examined, which may have titles and totals too: {some(rest, 30)}")
    return lines


def _open_zip(path: str) -> tuple[Book, dict[str, Markup]]:
    with zipfile.ZipFile(path) as archive:
        names = {name.lower().replace("\\", "/") for name in archive.namelist()}
        if "xl/workbook.xml" in names:
            from . import xlsx

            is_quick = has_calamine()
            copy, markups = xlsx.read(archive, _MAX_SHEETS, _CALAMINE_BYTES if is_quick else _OPENPYXL_BYTES)
            return Calamine(copy) if is_quick else Openpyxl(copy), markups
        if not has_calamine():
            raise NeedsCalamine
        book = _open_whole(path, Calamine)
        if "content.xml" in names:
            from . import ods

            return book, ods.read(archive)
    return book, {}


def _open_compound(path: str) -> tuple[Book, dict[str, Markup]]:
    if not (has_calamine() or find_spec("xlrd")):
        raise NeedsCalamine
    book = _open_whole(path, Calamine if has_calamine() else Xlrd)
    if os.path.getsize(path) <= _MAX_XLRD_BYTES:
        with contextlib.suppress(Exception):  # xlrd refuses some files that calamine reads
            from . import xls

            return book, xls.read(path, _MAX_SHEETS)
    return book, {}


def _open_whole(path: str, engine: type[Calamine | Xlrd]) -> Book:
    """Opens a workbook by what it holds and not by its name, as pandas does."""
    if os.path.getsize(path) > _MAX_BYTES:
        raise MemoryError
    with open(path, "rb") as file:
        return engine(file)
