"""Rows at a table's two ends that are unlike its data: units below the header, and signatures at the foot."""

import re
from collections import Counter

from .cells import is_blank, is_date_or_time, is_number, kind

_UNIT = (
    r"[kMGcdmµμun]?(?:m|g|s|[lL]|N|Pa|J|Wh?|V|A|Hz|B|mol|bar|cal|eV|Ω|S|T)"
    r"|[°º] ?[CFK]?|[℃℉%‰$€£¥￥CFKhdt]|(?i:deg(?:rees?)?[ _]?[CFNE]?|rad|sec|min|hrs?|yrs?|ha|ft|in|mi"
    r"|lbs?|oz|gal|psi|atm|mmHg|rpm|bpm|mph|kph|kts?|pp[mbt]|dB|pcs|percent|count"
    r"|(?:second|minute|hour|day|year)s|(?:met(?:er|re)|gram|ton(?:ne)?|lit(?:er|re))s?)"
    r"|[kM]?(?:USD|EUR|GBP|JPY|CNY|CHF)|[万亿千]?(?:元|吨|米|人|件|个)|千克"
)
_POWER = f"(?:{_UNIT})(?:\\^?-?[123]|[²³])?"
_is_unit = re.compile(f"(?:1/)?{_POWER}(?: ?[/·* ] ?{_POWER})*").fullmatch
_in_brackets = re.compile(r"\[([^]]*)]|\(([^)]*)\)|（(.*)）").fullmatch
# What such a row holds in a column that has no unit.
_is_filler = re.compile(
    r"[-–—]*|units?:?|单位|einheit|UTC|(?:(?:yy|yyyy|mm|dd|hh|ss)[-/.: T]?)+", re.I
).fullmatch
_SIGNED = (
    r"(?:check|prepar|approv|review|sign|compil|creat|generat|export|print|verifi|authori[sz]|issu)ed"
    r" (?:by|on|at)\b|(?:geprüft|erstellt) (?:von|am)\b|(?:制表|审核|填表)人"
)
_is_signed = re.compile(_SIGNED, re.IGNORECASE).fullmatch
_signs_off = re.compile(
    f"{_SIGNED}|signature\\b|制表|审核|填表|(?:sources?|notes?) ?[:：]", re.IGNORECASE
).match


class RowPattern:
    """The columns in which a table's rows hold numbers or dates."""

    def __init__(self, rows: list[list[str]]) -> None:
        self._rows = rows = [row for row in rows if any(row)]
        self._kinds: dict[int, str] = {}
        self._gapless: set[int] = set()
        for column in range(min(max(map(len, rows), default=0), 60)):
            cells = [row[column] for row in rows if column < len(row) and not is_blank(row[column])]
            for usual, count in Counter(map(_kind, cells)).most_common(1):
                if usual in ("number", "date") and count * 10 >= len(cells) * 9:
                    self._kinds[column] = usual
                    if len(cells) * 10 >= len(rows) * 9:
                        self._gapless.add(column)

    def is_broken_by(self, row: list[str]) -> bool:
        """Says whether it has none of those values, where the other rows nearly always have one."""
        typed = [(row[column], usual) for column, usual in self._kinds.items() if column < len(row)]
        if any(_kind(cell) == usual for cell, usual in typed):
            return False
        words = any(not is_blank(cell) for cell, _ in typed)
        return words or (bool(self._gapless) and not any(cell for cell, _ in typed))

    def has_words_for_values(self, row: list[str]) -> bool:
        cells = [row[column] for column in self._kinds if column < len(row)]
        return self.is_broken_by(row) and any(not is_blank(cell) and cell.strip("-–—?.") for cell in cells)

    def are_units(self, row: list[str]) -> bool:
        """Says whether every cell is a unit over a column of numbers, or what stands in for one."""
        if not self.has_words_for_values(row) or self._repeats_a_value(row):
            return False
        bare = list(map(_without_brackets, row))
        names = {column: name for column, name in enumerate(bare) if not _is_filler(name)}
        if not names.keys() <= self._kinds.keys():
            return False
        # One capital throughout may as well be a grade, or the T of a trace of rain.
        if len(set(names.values())) == 1 and re.fullmatch("[A-Z]", min(names.values())):
            return False
        unknown = [column for column, name in names.items() if not _is_unit(name)]
        # "[furlongs]" is a unit beside "[kg]" or "[-]". Alone, it could be "[deleted]".
        has_known = any(cell.strip("-–—") and column not in unknown for column, cell in enumerate(row))
        return all(has_known and bare[column] != row[column] and len(bare[column]) > 1 for column in unknown)

    def is_signature(self, row: list[str]) -> bool:
        """Says whether it opens as "Checked by" does, which no other row does, and holds no number."""
        column, opening = next((column, cell) for column, cell in enumerate(row) if cell)
        label, *signer = re.split(" ?[:：]", opening, maxsplit=1)
        others = (each[column] for each in self._rows if column < len(each))
        if not _signs_off(opening) or any(map(_signs_off, others)):
            return False
        # "Approved by the board" may be the state of an order, and "Note: call Bo" a task in some state.
        is_label = _is_signed(label) or (signer and not (signer[0] and self._repeats_a_value(row)))
        return bool(is_label) and self.is_broken_by(row) and not any(map(is_number, row))

    def _repeats_a_value(self, row: list[str]) -> bool:
        return any(
            cell == other and not _is_filler(cell)
            for each in self._rows
            for cell, other in zip(row, each, strict=False)
        )


def _without_brackets(cell: str) -> str:
    found = _in_brackets(cell)
    return "".join(found.groups("")).strip() if found else cell


def _kind(cell: str) -> str:
    return "date" if is_date_or_time(cell) else kind(cell)


def may_sign_off(row: list[str]) -> bool:
    return bool(_signs_off(next(filter(None, row), "")))
