"""Reads the markup of an OpenDocument spreadsheet."""

import re
import zipfile
from xml.etree.ElementTree import Element, XMLPullParser

from .grid import Markup, letters

_MAX_BYTES = 5_000_000  # of its XML, from the start
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_SUM = re.compile(r"(?:SUM\(|SUBTOTAL\(\d+;)([A-Z]+)\d+:\1\d+\)")


def read(archive: zipfile.ZipFile) -> dict[str, Markup]:
    """Returns each sheet's markup, by its name."""
    parser: XMLPullParser[Element] = XMLPullParser(["start"])
    with archive.open("content.xml") as part:
        parser.feed(part.read(_MAX_BYTES))
    root = next(iter(parser.read_events()))[-1]
    assert isinstance(root, Element)
    return {table.get(f"{_TABLE}name", ""): _markup(table) for table in root.iter(f"{_TABLE}table")}


def _markup(table: Element) -> Markup:
    markup = Markup()
    top = 0
    for row in table.iter(f"{_TABLE}table-row"):
        left = 0
        repeats = _count(row, "rows-repeated")
        for cell in row:
            _read_cell(cell, top, left, markup)
            left += _count(cell, "columns-repeated")
        if row.get(f"{_TABLE}visibility", "visible") != "visible" and any(map(len, row)):
            markup.hidden_rows += repeats
        top += repeats
    return markup


def _read_cell(cell: Element, top: int, left: int, markup: Markup) -> None:
    height = _count(cell, "rows-spanned")
    width = _count(cell, "columns-spanned")
    if height * width > 1:
        markup.merged.append((top, left, top + height - 1, left + width - 1))
    value_type = cell.get(f"{_OFFICE}value-type")
    if value_type == "float" and re.fullmatch(r"\(?0[-\d() /]*\d", shown := cell.findtext("{*}p", "")):
        markup.padded[left] = sum(map(str.isdigit, shown))
    if written := cell.get(f"{_TABLE}formula"):
        formula = re.sub(r"[][$]|\.(?=\$?[A-Z])", "", written.partition("=")[2])
        if not value_type and not len(cell):
            markup.uncomputed.append(f"{letters(left)}{top + 1} (={formula[:40]})")
        if (summed := _SUM.fullmatch(formula)) and summed[1] == letters(left):
            markup.sums.add(top)


def _count(element: Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))
