"""The libraries that read a workbook's values, each as pandas uses it."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

_LAST_SERIAL = 2_958_465  # the last day of the year 9999


class Book(Protocol):
    engine: str  # pandas' name for the library
    sheets: dict[str, bool]  # whether each worksheet is hidden, by its name

    def rows(self, name: str) -> Iterator[list[Any]]:
        """Returns the sheet's rows from A1, all of one length. An empty cell is ""."""
        ...


def has_calamine() -> bool:
    """Says whether python-calamine is there and tells an error from an empty cell, as it does from 0.12."""
    try:
        from python_calamine import CellError  # noqa: F401
    except ImportError:
        return False
    return True


class Calamine:
    engine = "calamine"

    def __init__(self, file: IO[bytes]) -> None:
        from python_calamine import CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum

        try:
            self._book = CalamineWorkbook.from_filelike(file)
        except PasswordError:
            raise WorkbookLocked from None
        pages = [each for each in self._book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        self.sheets = {page.name: page.visible != SheetVisibleEnum.Visible for page in pages}

    def rows(self, name: str) -> Iterator[list[Any]]:
        page = self._book.get_sheet_by_name(name, load_merged_cells=False)
        if not page.start:
            return iter(())
        # `iter_rows` gives the empty rows above, but not the columns to the left.
        margin = [""] * page.start[1]
        return ([*margin, *row] for row in page.iter_rows(preserve_errors=True))


class Openpyxl:
    engine = "openpyxl"

    def __init__(self, file: IO[bytes]) -> None:
        import openpyxl  # type: ignore[import-untyped]

        self._book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        self.sheets = {page.title: page.sheet_state != "visible" for page in self._book.worksheets}
        if not self.sheets:  # as in Strict Open XML
            raise NeedsCalamine

    def rows(self, name: str) -> Iterator[list[Any]]:
        page = self._book[name]
        page.reset_dimensions()  # what the file says of them may be wrong
        return _trimmed([[self._value(cell) for cell in row] for row in page.rows])

    def _value(self, cell: Any) -> object:
        if cell.value is None:
            return ""
        return _CellError(cell.value) if cell.data_type == "e" else cell.value


class Xlrd:
    engine = "xlrd"

    def __init__(self, file: IO[bytes]) -> None:
        import xlrd

        try:
            self._book = xlrd.open_workbook(file_contents=file.read(), logfile=io.StringIO())
        except xlrd.XLRDError as error:
            # A locked .xlsx is a compound file too, with no workbook that xlrd can find.
            if "encrypted" in str(error) or "find workbook" in str(error):
                raise WorkbookLocked from None
            raise
        self.sheets = {page.name: bool(page.visibility) for page in self._book.sheets()}

    def rows(self, name: str) -> Iterator[list[Any]]:
        import xlrd

        def value(cell: Any) -> object:
            if cell.ctype == xlrd.XL_CELL_DATE and 0 <= cell.value < _LAST_SERIAL:
                moment = xlrd.xldate_as_datetime(cell.value, self._book.datemode)
                return moment if cell.value >= 1 else moment.time()
            if cell.ctype == xlrd.XL_CELL_ERROR:
                return _CellError(xlrd.error_text_from_code[cell.value])
            return bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value

        return (list(map(value, row)) for row in self._book.sheet_by_name(name).get_rows())


class WorkbookLocked(Exception):
    """The workbook has a password."""


class NeedsCalamine(Exception):
    """No other library of the sandbox's reads the workbook."""


class _CellError(NamedTuple):
    value: str


def _trimmed(rows: list[list[Any]]) -> Iterator[list[Any]]:
    """Drops the empty cells below and to the right of the rest, which have only a format."""
    for row in rows:
        while row and row[-1] == "":
            row.pop()
    while rows and not rows[-1]:
        rows.pop()
    width = max(map(len, rows), default=0)
    return ([*row, *[""] * (width - len(row))] for row in rows)
