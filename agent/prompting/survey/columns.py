"""Chooses pandas' options for a table's columns, so that no value changes on a guess."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime
from itertools import zip_longest
from typing import Any

from . import cells, loading, oddities
from .cells import ERRORS, MISSING, show, some

_ENGLISH = re.compile(f"{cells.PLAIN}|{cells.COMMAS_GROUP}").fullmatch
_EUROPEAN = re.compile(f"[-+]?[0-9]+|{cells.DECIMAL_COMMA}|{cells.POINTS_GROUP}").fullmatch
_is_plain = re.compile(cells.PLAIN).fullmatch
_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?:([ T])(\d\d?):\d\d(:\d\d)?(\.\d+)?( ?[AP]M)?)?")
_LABELS = re.compile(
    r"(?<![a-z])(version|release|section|chapter|code|id|icd\d*)(?![a-z])|版本", re.IGNORECASE
)
_MAX_NOTES = 2  # of one sort


def names_of(header: list[str]) -> list[str]:
    """Names the columns as pandas does."""
    names = [name or f"Unnamed: {index}" for index, name in enumerate(header)]
    counts = Counter[str]()
    written = set(names)
    for index, name in enumerate(names):
        given = name
        count = counts[name]
        while count:
            counts[given] = count + 1
            name = f"{given}.{count}"
            count = count + 1 if name in written else counts[name]
        names[index] = name
        counts[name] += 1
    return names


class _Column:
    def __init__(self, name: Any, texts: set[str]) -> None:
        self.name = name
        self.label = str(name)
        self.has_gaps = "" in texts
        self.markers = texts & (MISSING | ERRORS)
        self.values = texts - self.markers - {""}
        self.lines = "\n".join(sorted(self.values))  # one search is far quicker than one for each value
        self.english = bool(self.values) and all(map(_ENGLISH, self.values))
        self.european = bool(self.values) and all(map(_EUROPEAN, self.values))
        self.is_numeric = self.english or self.european
        self.as_text = False
        self.stored: set[object] = set()  # in a sheet, its cells with their types

    def find(self, pattern: str) -> str:
        found = re.search(f"^(?:{pattern})$", self.lines, re.MULTILINE)
        return found[0] if found else ""

    def keep_as_text(self) -> None:
        self.is_numeric = False
        self.as_text = True


class Columns:
    """The options and the notes for a table's columns.

    `separator` is "" for a sheet, whose true numbers are in no doubt.

    A sheet also gives `body` as it is `stored`, with its types, and the day that its dates count from.
    """

    def __init__(
        self,
        names: list[Any],
        body: list[list[str]],
        separator: str,
        whole: bool,
        is_long: bool = False,
        stored: Sequence[Sequence[object]] = (),
        day_zero: str = "1899-12-30",
    ) -> None:
        self.options: dict[str, Any] = {}
        self.notes: list[str] = []
        texts = [set(column) for column in zip_longest(*filter(None, body), fillvalue="")]
        self._all = [_Column(*pair) for pair in zip(names, texts, strict=False)]
        for column, values in zip(self._all, zip(*stored, strict=True), strict=False):
            column.stored = set(values)
        self._separator = separator
        self._mixed: list[_Column] = []  # of a sheet: true numbers, and text that only looks like one
        self._keep_codes()
        self._choose_marks()
        self._keep_text_cells()
        self._keep_decimals()
        dated = self._choose_dates()
        self._choose_missing(dated, whole)
        self._choose_types(dated, is_long)
        self._note_oddities(dated, day_zero)
        self.numeric = [column.label for column in self._all if column.is_numeric]

    def _numeric(self) -> list[_Column]:
        return [column for column in self._all if column.is_numeric]

    def _keep_codes(self) -> None:
        """Keeps as text the columns with digits that a number would lose."""
        for column in self._numeric():
            is_whole = not re.search(r"[.,]", column.lines)
            long = column.find(r"[-+]?\d{16,}([.,]\d*)?")
            fits = is_whole and not (column.has_gaps or column.markers or column.find(r"[-+]?\d{19,}"))
            if (
                column.find(r"[-+]?0\d+([.,]\d+)*" if is_whole else r"0\d+\.\d+")
                or (long and not fits)
                or (is_whole and column.find(r"\+\d{7,}") and "-" not in column.lines)  # a telephone's
                or (is_whole and column.find(r"\d+[eE]\d+"))
                or (_LABELS.search(column.label) and column.find(r"\d+\.\d*0"))
                or all(re.fullmatch(r"([12]\d\d\.){3}[12]\d\d", value) for value in column.values)
            ):
                column.keep_as_text()

    def _choose_marks(self) -> None:
        marked = [column for column in self._numeric() if re.search("[.,]", column.lines)]
        english = [column for column in marked if not column.european]
        european = [column for column in marked if not column.english]
        either = [column for column in marked if column.english and column.european]
        if self._separator == ",":  # there, "1,2" may as well be a list
            european = [c for c in european if c.find(r"-?0,\d+|.*,0\d*|.*,\d+0|.*\.\d+,\d+|.*[eE].*")]
        if not self._separator:
            return self._doubt([column for column in marked if not all(map(_is_plain, column.values))])
        if european and not english:
            self.options["decimal"] = ","
            chosen = european + either
            grouping = "."
        elif european:
            chosen = english
            grouping = ","
        elif english or self._separator == ",":  # where commas part the cells, the decimal mark is a point
            chosen = english + either
            grouping = ","
        else:  # a point stays a point, unless semicolons speak for a country where it parts thousands
            chosen = [c for c in either if self._separator != ";" and "," not in c.lines]
            grouping = ","
        if any(grouping in column.lines for column in chosen):
            self.options["thousands"] = grouping
        self._doubt([column for column in marked if column not in chosen])
        if chosen and not english and not european:
            value = chosen[0].find(r".*[.,].*")
            self.notes.append(
                f"{value} is read as {value.replace(',', '')}, with a point as the decimal mark."
            )

    def _keep_text_cells(self) -> None:
        """Keeps as text what the file holds as text, since pandas makes a number of all that can be one."""
        kept = {}
        converted = []
        for column in self._numeric():
            texts = [c.strip() for c in column.stored if isinstance(c, str) and c.strip() in column.values]
            # Ranks are written so: "1.", "2.".
            if self._separator and all(value.endswith(".") for value in column.values):
                texts = list(column.values)
            if odd := [text for text in texts if not _is_only_a_number(text)]:
                kept[column.label] = min(odd)
                column.keep_as_text()
                if any(isinstance(cell, int | float) for cell in column.stored):
                    self._mixed.append(column)
            elif texts:
                converted.append(column.label)
        if kept:
            self.notes.append(
                f"Kept as text, as the file has it: {show(next(iter(kept.values())))} and the like in "
                f"{some(list(kept))}. Convert them before any arithmetic, and say how you read them."
            )
        if converted:
            self.notes.append(f"Numbers that are stored as text in {some(converted)} load as numbers.")

    def _keep_decimals(self) -> None:
        """Asks for exact parsing where pandas' quick parser would round: past 15 digits, or an exponent."""
        inexact = r"(?=.*[.,]).{17,}|.*[eE].*"
        if self._separator and any(c.find(inexact) for c in self._numeric()) and loading.has_quick_parser():
            self.options["float_precision"] = "round_trip"

    def _doubt(self, columns: list[_Column]) -> None:
        for column in columns:
            column.keep_as_text()
        if columns:
            value = columns[0].find(r".*,.*") or columns[0].find(r".*\..*")
            doubt = (
                "may be a decimal or a thousand: convert it, and say which you assumed"
                if columns[0].english and columns[0].european
                else "is no number as it stands: convert it before any arithmetic"
            )
            self.notes.append(f"Kept as text: {some([column.label for column in columns])}. {value} {doubt}.")

    def _choose_dates(self) -> list[_Column]:
        dates = {}
        for column in self._all:
            if column.is_numeric or not column.find(_DATE.pattern):
                continue
            parts = [match.groups() for match in map(_DATE.fullmatch, column.values) if match]
            # 1.2.10 is a version, but 01.02.10 a date.
            is_version = any(len(each[3]) < 4 and each[1] == "." for each in parts)
            if len(parts) * 2 > len(column.values) and (not is_version or column.find(r"0\d.*|.*\.0\d.*")):
                dates[column] = parts
        orders = {column: _orders(parts) for column, parts in dates.items()}
        shown = {order for column in dates if len(orders[column]) == 1 for order in orders[column]}
        formats = {}
        doubtful = []
        for column, parts in dates.items():
            possible = orders[column] & shown if len(orders[column]) > len(shown) == 1 else orders[column]
            if (
                len(possible) == 1
                and len(parts) == len(column.values)
                and (form := _date_format(parts, min(possible)))
            ):
                formats[column.name] = form
            elif len(possible) == 1:
                first = {"dmy": "day", "mdy": "month", "ymd": "year"}[min(possible)]
                self.notes.append(f"Dates in {show(column.label)} are text, with the {first} first.")
            else:
                doubtful.append(column)
        if doubtful:
            value = doubtful[0].find(_DATE.pattern)
            self.notes.append(
                f"Dates in {some([column.label for column in doubtful])} stay text: the file does not settle "
                f"whether {value} has the day or the month first. Say which you assumed."
            )
        if formats:
            one = set(formats.values())
            self.options |= {
                "parse_dates": list(formats),
                "date_format": min(one) if len(one) == 1 else formats,
            }
        return list(dates)

    def _choose_missing(self, dated: list[_Column], whole: bool) -> None:
        """Chooses which words mean a gap. Among numbers NA does; among words it may be Namibia."""
        typed = [c for c in self._all if c.is_numeric or c in dated or _holds_values(c)]
        if failed := {c.label: min(c.markers & ERRORS) for c in typed if c.markers & ERRORS}:
            self.notes.append(
                f"Errors of a spreadsheet, such as {next(iter(failed.values()))} in {some(list(failed))}, "
                "load as empty, so a sum leaves them out."
            )
        worded = [column for column in self._all if column.markers and column not in typed]
        if not worded and (whole or len(typed) == len(self._all)):  # a sample may have missed the word
            if errors := {marker for column in typed for marker in column.markers} - MISSING:
                self.options["na_values"] = sorted(errors)
            return
        gaps, words = ({marker for column in some for marker in column.markers} for some in (typed, worded))
        self.options["keep_default_na"] = False
        self.options["na_values"] = (
            ["", *sorted(gaps)]
            if gaps.isdisjoint(words)
            else {c.name: ["", *sorted(c.markers if c in typed else ())] for c in self._all}
        )
        if worded:
            names = some([column.label for column in worded])
            self.notes.append(f"{min(worded[0].markers)!r} in {names} is kept as text; it may mean no value.")

    def _choose_types(self, dated: list[_Column], is_long: bool) -> None:
        types = {}
        odd = []
        for column in self._all:
            if column.is_numeric:
                has_gaps = column.has_gaps or column.markers
                is_whole = not re.search(r"[^-+\d\n]", column.lines)
                if is_whole and has_gaps and column.find(r"\d{7,}"):  # or an id would end in .0
                    types[column.name] = "Int64"
                continue
            if column.name in self.options.get("parse_dates", ()) or not column.values:
                continue
            # pandas takes the thousands' mark out of anything, and judges a long file piece by piece.
            loses_marks = "thousands" in self.options and not re.search(r"[^-+\d.,\n]", column.lines)
            if column.as_text or loses_marks or (is_long and column.find(cells.PLAIN)):
                types[column.name] = "object" if column in self._mixed else "str"
            sample = sorted(column.values)[:: len(column.values) // 200 + 1]
            numbers = [
                value for value in sample if cells.is_formatted_number(value) and cells.kind(value) != "date"
            ]
            if not column.as_text and column not in dated and len(numbers) * 2 > len(sample):
                strange = min(
                    (v for v in column.values if not cells.is_number(v)), default=max(column.values)
                )
                if not re.fullmatch(r"\d+(\.\d+){2,}", strange):  # a version or an address
                    odd.append(f"Column {show(column.label)} holds text such as {show(strange)}")
        self.notes += [f"{note}: clean it before any arithmetic." for note in odd[:_MAX_NOTES]]
        if types:
            self.options["dtype"] = types

    def _note_oddities(self, dated: list[_Column], day_zero: str) -> None:
        leftovers = [oddities.leftover(c.label, c.lines) for c in self._all if not c.is_numeric]
        mixed = []
        for column in self._all:
            if note := oddities.serials(column.label, column.values, day_zero):
                mixed.append(note)
            elif column.stored:  # so text that reads as a date is none
                dates = {str(c).removesuffix(" 00:00:00") for c in column.stored if isinstance(c, date)}
                mixed.append(oddities.among_dates(column.label, column.values, dates))
            elif column not in dated and column.find(r"\d{4}-\d\d-\d\d.*"):
                dates = set(filter(cells.is_date_or_time, column.values))
                mixed.append(oddities.among_dates(column.label, column.values, dates))
        for notes in (leftovers, mixed):
            self.notes += list(filter(None, notes))[: _MAX_NOTES * 2]


def _is_only_a_number(text: str) -> bool:
    """Says whether a number would be written the same, and no country would read it as another."""
    return bool(re.fullmatch(r"0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d*[1-9]", text)) and not (
        re.fullmatch(cells.POINTS_GROUP, text) or ("." in text and len(text) > 16)
    )


def _holds_values(column: _Column) -> bool:
    """Says whether it holds no words, but truths, dates, times or amounts."""
    return _are_booleans(column.values) or (
        bool(column.values)
        and all(cells.is_date_or_time(value) or cells.is_formatted_number(value) for value in column.values)
        and not column.as_text
    )


def _are_booleans(values: set[str]) -> bool:
    return bool(values) and values <= {"TRUE", "FALSE", "True", "False", "true", "false"}


def _orders(parts: list[tuple[Any, ...]]) -> set[str]:
    """Returns the orders in which every one of these is a date."""
    days = {(each[0], each[2], each[3]) for each in parts}
    orders = set()
    candidates = ["dmy", "mdy"]
    if all(len(day[0]) == len(day[2]) == 2 for day in days):
        candidates.append("ymd")
    for order in candidates:
        year, month, day = map(order.index, "ymd")
        try:
            for each in days:
                century = 2000 if len(each[year]) < 4 else 0
                datetime(century + int(each[year]), int(each[month]), int(each[day]))
        except ValueError:
            continue
        orders.add(order)
    return orders


def _date_format(parts: list[tuple[Any, ...]], order: str) -> str:
    """Returns the one format that reads all the dates, or "". Two digits do not tell the century."""
    forms = {(p[1], len(p[3]), p[4], bool(p[6]), bool(p[7]), (p[8] or "")[:-2], bool(p[8])) for p in parts}
    mark, digits, joint, seconds, fraction, space, half_days = min(forms, key=repr)
    if len(forms) > 1 or digits < 4 or not all(1678 <= int(each[3]) <= 2261 for each in parts):
        return ""
    day = mark.join(("%d", "%m", "%Y") if order == "dmy" else ("%m", "%d", "%Y"))
    if not joint:
        return str(day)
    clock = "%I:%M" if half_days else "%H:%M"
    if seconds:
        clock += ":%S"
    if fraction:
        clock += ".%f"
    if half_days:
        clock += f"{space}%p"
    return f"{day}{joint}{clock}"
