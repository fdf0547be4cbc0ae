"""Reads the markup of an .xlsx file, and makes a copy that is small enough to read at once.

openpyxl knows the markup too, but parses a sheet thirty times more slowly.
"""

import html
import io
import posixpath
import re
import zipfile
from xml.etree.ElementTree import Element, fromstring

from .grid import Markup, Range, padded_digits

# The two ends of a sheet that is not read whole:
_HEAD_BYTES = 400_000
_TAIL_BYTES = 100_000
_MAX_BYTES = 100_000_000  # to unpack from one workbook
_ROW = re.compile(rb"<(\w+:)?row[ >]")
_REFERENCE = re.compile(rb'( r="[A-Z]*)(\d+)')
# A cell's attributes, its formula and its value.
_FORMULA = re.compile(
    rb"<(?:\w+:)?c ([^<>]*)>\s*<(?:\w+:)?f\b[^<>]*?(?:/>|>([^<]*)</[\w:]+>)\s*(?:<(?:\w+:)?v>([^<]*))?"
)
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')
_NO_ROWS = (
    b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData/></worksheet>'
)
_SUM = re.compile(rb"(?:SUM\(|SUBTOTAL\(\d+,)([A-Z]+)\d+:\1\d+\)")


def read(archive: zipfile.ZipFile, most: int, whole_bytes: int) -> tuple[io.BytesIO, dict[str, Markup]]:
    """Returns the copy, and the markup of the first `most` worksheets by their names.

    Sheets are copied whole until their XML comes to `whole_bytes`.
    """
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as copy:
        markups = _Workbook(archive, copy, whole_bytes).read(most)
    data.seek(0)
    return data, markups


class _Workbook:
    def __init__(self, archive: zipfile.ZipFile, copy: zipfile.ZipFile, whole_bytes: int) -> None:
        self._archive = archive
        self._copy = copy
        self._members = {each.filename.lower().replace("\\", "/"): each for each in archive.infolist()}
        self._room = _MAX_BYTES
        self._whole_room = whole_bytes

    def read(self, most: int) -> dict[str, Markup]:
        book = fromstring(self._copy_part("xl/workbook.xml"))
        parts: dict[str, dict[str, str]] = {}  # by their type and their id
        for link in fromstring(self._copy_part("xl/_rels/workbook.xml.rels")):
            name = posixpath.normpath(posixpath.join("xl", link.get("Target", ""))).lstrip("/").lower()
            parts.setdefault(link.get("Type", "").rpartition("/")[2], {})[link.get("Id", "")] = name
        needed = {"[content_types].xml", "_rels/.rels", *parts.get("sharedStrings", {}).values()}
        for name in needed & self._members.keys():
            self._copy_part(name)
        padded: dict[int, int] = {}
        for name in parts.get("styles", {}).values() & self._members.keys():
            padded = _padded_styles(fromstring(self._copy_part(name)))

        markups: dict[str, Markup] = {}
        for entry in book.iterfind("{*}sheets/{*}sheet"):
            link_id = next((value for name, value in entry.items() if name.endswith("}id")), "")
            part = parts.get("worksheet", {}).get(link_id)
            if part and len(markups) >= most:  # openpyxl names no sheet that the file lacks
                self._copy.writestr(self._members[part].filename, _NO_ROWS)
            elif part:
                markup = markups[entry.get("name", "")] = Markup()
                xml = self._copy_sheet(self._members[part], markup)
                _read_formulas(xml, markup, _is_set(book, "calcPr", "fullCalcOnLoad"))
                markup.merged = _merged_cells(xml)
                markup.hidden_rows = _hidden_rows(xml)
                markup.padded = _padded_columns(xml, padded)
                if _is_set(book, "workbookPr", "date1904"):
                    markup.day_zero = "1904-01-01"
        return markups

    def _copy_part(self, name: str) -> bytes:
        member = self._members[name]
        self._room -= member.file_size
        if self._room < 0:
            raise ValueError("it would expand hugely")
        self._copy.writestr(member.filename, data := self._archive.read(member))
        return data

    def _copy_sheet(self, member: zipfile.ZipInfo, markup: Markup) -> bytes:
        """Copies a sheet, or the two ends of a long one. Returns that XML, with each row's own number."""
        size = member.file_size
        with self._archive.open(member) as part:
            if size <= max(self._whole_room, 2 * _HEAD_BYTES):
                self._whole_room -= size
                self._copy.writestr(member.filename, xml := part.read(size))
                return xml
            head = part.read(_HEAD_BYTES)
            tail = b""
            if size <= self._room:
                self._room -= size
                part.seek(size - _TAIL_BYTES)
                tail = part.read(_TAIL_BYTES)
        if not (starts := list(_ROW.finditer(head))):
            raise ValueError("a sheet has no rows where they should be")
        stopped = _REFERENCE.search(head, starts[-2:][0].start())
        head = head[: starts[-1].start()]
        resumed = _ROW.search(tail)
        if stopped and resumed and (first := _REFERENCE.search(tail, resumed.start())):
            tail = tail[resumed.start() :]
            missing = int(first[2]) - int(stopped[2]) - 1
            markup.cut = int(stopped[2]), missing
            # Moved up, since calamine takes memory for every cell of a gap.
            moved = _REFERENCE.sub(lambda found: b"%b%d" % (found[1], int(found[2]) - missing), tail)
        else:
            markup.has_end = False
            prefix = starts[-1][1] or b""
            moved = tail = b"</%bsheetData></%bworksheet>" % (prefix, prefix)
        self._copy.writestr(member.filename, head + moved)
        return head + tail


def _is_set(book: Element, tag: str, attribute: str) -> bool:
    return any(each.get(attribute) in ("1", "true") for each in book.iterfind(f"{{*}}{tag}"))


def _read_formulas(xml: bytes, markup: Markup, awaits_calculation: bool) -> None:
    formulas = _FORMULA.findall(xml) if re.search(rb"f[ >/](?<=[<:]f.)", xml) else []
    # XlsxWriter stores 0 for each, and asks the program that opens the file to work them out.
    markup.uncomputed_are_zero = awaits_calculation and {value for *_, value in formulas} == {b"0"}
    for attributes, formula, value in formulas:
        is_uncomputed = markup.uncomputed_are_zero or not (value or b't="str"' in attributes)
        summed = _SUM.fullmatch(formula.replace(b"$", b""))
        if (is_uncomputed or summed) and (place := re.search(rb'\br="(([A-Z]+)(\d+))"', attributes)):
            if is_uncomputed:
                written = html.unescape(formula.decode(errors="replace"))[:40] or "..."
                markup.uncomputed.append(f"{place[1].decode()} (={written})")
            if summed and summed[1] == place[2]:
                markup.sums.add(int(place[3]) - 1)


def _merged_cells(xml: bytes) -> list[Range]:
    return [
        (int(top) - 1, _column(left), int(bottom) - 1, _column(right))
        for left, top, right, bottom in _MERGED.findall(xml)
    ]


def _hidden_rows(xml: bytes) -> int:
    """Counts the hidden rows that hold a cell."""
    return len(re.findall(rb'row [^<>]*hidden="(?:1|true)"[^<>/]*>\s*<(?!/)', xml))


def _padded_styles(styles: Element) -> dict[int, int]:
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
    used = (padded_digits(codes.get(each.get("numFmtId"), "")) for each in styles.iterfind("{*}cellXfs/*"))
    return {style: digits for style, digits in enumerate(used) if digits}


def _padded_columns(xml: bytes, styles: dict[int, int]) -> dict[int, int]:
    if not styles:
        return {}
    wanted = b"|".join(b"%d" % style for style in styles)
    cells = set(re.findall(rb' r="([A-Z]+)\d+"[^<>]* s="(%b)"[^<>/]*>' % wanted, xml))
    return {_column(letters): styles[int(style)] for letters, style in sorted(cells)}


def _column(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters))) - 1
