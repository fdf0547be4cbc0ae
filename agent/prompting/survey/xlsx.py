"""Reads the start and the end of each sheet of an .xlsx file.

openpyxl must parse a whole sheet to reach its last rows, and takes longer to import than this takes to run.
"""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from xml.etree.ElementTree import Element, fromstring

from .sheets import Sheet

_WHOLE_BYTES, _HEAD_BYTES, _TAIL_BYTES = 3_000_000, 400_000, 100_000  # of a sheet's XML
_MOST_BYTES = 100_000_000  # to unpack from one workbook
_MOST_COLUMNS, _MOST_GAP = 2000, 1000
_DATE_FORMATS = {*range(14, 23), *range(27, 37), 45, 47, *range(50, 59)}  # those that are built in


class Workbook:
    def __init__(self, path: str) -> None:
        self._archive, self._room = zipfile.ZipFile(path), _MOST_BYTES
        self._book = self._xml("xl/workbook.xml")
        links = self._xml("xl/_rels/workbook.xml.rels")
        self._parts = {
            link.get("Id"): posixpath.normpath(posixpath.join("xl", link.get("Target", ""))).lstrip("/")
            for link in links
        }
        kinds = {link.get("Type", "").rpartition("/")[2]: self._parts[link.get("Id")] for link in links}
        packed = self._read(kinds["sharedStrings"], _MOST_BYTES // 2) if "sharedStrings" in kinds else b""
        self._strings = re.split(rb"<(?:\w+:)?si\b", packed)[1:]  # each is parsed only when it is needed
        self._dates = _date_styles(self._xml(kinds["styles"])) if "styles" in kinds else set()
        settings = self._book.find("{*}workbookPr")
        is_1904 = settings is not None and settings.get("date1904") in ("1", "true")
        self._epoch = datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 30)
        self.names = [entry.get("name", "") for entry in self._book.iterfind("{*}sheets/{*}sheet")]

    def sheets(self) -> Iterator[Sheet]:
        for entry in self._book.iterfind("{*}sheets/{*}sheet"):
            sheet = Sheet(entry.get("name", ""), hidden=entry.get("state", "visible") != "visible")
            link = next(value for name, value in entry.items() if name.endswith("}id"))
            self._fill(sheet, self._parts[link])
            yield sheet

    def _read(self, name: str, most: int) -> bytes:
        with self._archive.open(name) as part:
            data = part.read(min(most, self._room))
        self._room -= len(data)
        return data

    def _xml(self, name: str) -> Element:
        return fromstring(self._read(name, _WHOLE_BYTES * 3))

    def _fill(self, sheet: Sheet, name: str) -> None:
        size, tail = self._archive.getinfo(name).file_size, b""
        sheet.whole = size <= _WHOLE_BYTES
        with self._archive.open(name) as part:
            head = part.read(_WHOLE_BYTES if sheet.whole else _HEAD_BYTES)
            sheet.has_end = sheet.whole or size <= self._room
            if sheet.has_end and not sheet.whole:
                self._room -= size
                part.seek(size - _TAIL_BYTES)
                tail = part.read(_TAIL_BYTES)
        if not sheet.whole:
            head = _without_the_middle(sheet, head, tail)
        root, number = fromstring(head), 0
        for row in root.iterfind("{*}sheetData/{*}row"):
            number = int(row.get("r") or number + 1)
            if cells := self._cells(sheet, row):
                if (gap := number - sheet.height - 1) > _MOST_GAP or (
                    gap > 20 and not sheet.whole and not sheet.resumes and sheet.rows
                ):  # the part that was not read
                    if sheet.resumes or not sheet.rows:
                        raise ValueError("its rows lie too far apart to look into here")
                    sheet.resumes, gap = len(sheet.rows), 0
                sheet.rows += [*([] for _ in range(gap)), cells]
                if any(map(_sums_its_column, row)):
                    sheet.sums.append(len(sheet.rows) - 1)
                sheet.height = number
                sheet.hidden_rows += row.get("hidden") in ("1", "true")
        for merged in root.iterfind("{*}mergeCells/{*}mergeCell"):
            first, _, last = merged.get("ref", "").partition(":")
            sheet.merged.append((*_place(first), *_place(last or first)))

    def _cells(self, sheet: Sheet, row: Element) -> list[str]:
        cells: list[str] = []
        for cell in row:
            column = _place(cell.get("r", ""))[1] if cell.get("r") else len(cells)
            parts = {child.tag.rpartition("}")[2]: child for child in cell}
            text, sort = (parts["v"].text or "") if "v" in parts else "", cell.get("t", "n")
            if "f" in parts and not text and sort != "str":
                sheet.unsolved.append(f"{cell.get('r')} (={(parts['f'].text or '...')[:40]})")
            elif sort == "s" and text:
                text = self._string(int(text))
            elif "is" in parts:
                text = _text_of(parts["is"])
            elif sort == "b":
                text = "TRUE" if text == "1" else "FALSE"
            elif sort == "e":
                text = ""  # as pandas reads it
            elif sort == "n" and text:
                text = self._number(text, int(cell.get("s", 0)))
            if column < _MOST_COLUMNS:
                cells += [*[""] * (column - len(cells)), text]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def _string(self, index: int) -> str:
        if index + 1 > len(self._strings):
            return "..."
        body = re.sub(rb"(</?)\w+:", rb"\1", self._strings[index]).partition(b"</si>")[0]
        return "" if body.startswith(b"/>") else _text_of(fromstring(b"<si" + body + b"</si>"))

    def _number(self, text: str, style: int) -> str:
        number = float(text)
        if style in self._dates and 0 <= number < 2_900_000:
            return str(self._epoch + timedelta(seconds=round(number * 86400))).removesuffix(" 00:00:00")
        return str(int(number)) if number.is_integer() else repr(number)


def _without_the_middle(sheet: Sheet, head: bytes, tail: bytes) -> bytes:
    """Well-formed XML again, of the first rows and the last."""
    starts = list(re.finditer(rb"<(\w+:)?row[ >]", head))
    if not starts:
        raise ValueError("a sheet has no rows where they should be")
    if resumed := re.search(rb"<(\w+:)?row[ >]", tail):
        return head[: starts[-1].start()] + tail[resumed.start() :]
    sheet.has_end, prefix = False, starts[-1][1] or b""
    return head[: starts[-1].start()] + b"</%bsheetData></%bworksheet>" % (prefix, prefix)


def _sums_its_column(cell: Element) -> bool:
    if not (len(cell) and cell[0].tag.endswith("}f") and (formula := cell[0].text)):
        return False
    column = cell.get("r", "").rstrip("0123456789")
    found = re.fullmatch(r"(?:SUM\(|SUBTOTAL\(\d+,)([A-Z]+)(\d+):\1(\d+)\)", formula.replace("$", ""))
    return bool(found and found[1] == column)


def _text_of(string: Element) -> str:
    """Without the hints at pronunciation that Japanese workbooks hold."""
    return "".join(each.text or "" for path in ("{*}t", "{*}r/{*}t") for each in string.iterfind(path))


def _place(reference: str) -> tuple[int, int]:
    """The row and the column, from 0."""
    letters, column = reference.rstrip("0123456789"), 0
    for letter in letters:
        column = column * 26 + ord(letter) - 64
    return int(reference[len(letters) :] or 1) - 1, column - 1


def _date_styles(styles: Element) -> set[int]:
    formats = set(_DATE_FORMATS)
    for each in styles.iterfind("{*}numFmts/{*}numFmt"):
        if re.search("[dmyhs]", re.sub(r'"[^"]*"|\[[^]]*]|[\\_].', "", each.get("formatCode", "")).lower()):
            formats.add(int(each.get("numFmtId", 0)))
    used = styles.iterfind("{*}cellXfs/{*}xf")
    return {index for index, style in enumerate(used) if int(style.get("numFmtId", 0)) in formats}
