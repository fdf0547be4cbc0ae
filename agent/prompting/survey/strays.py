"""Rows at a table's two ends that are unlike its data: units below the header, and signatures at the foot."""

import re
from collections import Counter

from .cells import is_blank, is_moment, is_number, kind

_UNIT = (
    r"[kMGcdmµμun]?(?:m|g|s|[lL]|N|Pa|J|Wh?|V|A|Hz|B|mol|bar|cal|eV|Ω|S|T)"
    r"|[°º] ?[CFK]?|[℃℉%‰$€£¥￥CFK]|(?i:deg(?:rees?)?[ _]?[CFNE]?|rad|sec|min|h|hrs?|d|yrs?|t|ha|ft|in|mi"
    r"|lbs?|oz|gal|psi|atm|mmHg|rpm|bpm|mph|kph|kts?|pp[mbt]|dB|pcs|percent|count"
    r"|(?:second|minute|hour|day|year)s|(?:met(?:er|re)|gram|ton(?:ne)?|lit(?:er|re))s?)"
    r"|[kM]?(?:USD|EUR|GBP|JPY|CNY|CHF)|[万亿千]?(?:元|吨|米|人|件|个)|千克"
)
_POWER = f"(?:{_UNIT})(?:\\^?-?[123]|[²³])?"
_is_unit = re.compile(f"(?:1/)?{_POWER}(?: ?[/·* ] ?{_POWER})*").fullmatch
_is_bracketed = re.compile(r"\[[^]]*]|\([^)]*\)|（.*）").fullmatch
# What such a row holds in a column that has no unit.
_is_filler = re.compile(
    r"[-–—]*|units?:?|单位|einheit|UTC|(?:(?:yy|yyyy|mm|dd|hh|ss)[-/.: T]?)+", re.I
).fullmatch
_signs_off = re.compile(
    r"(?:(?:check|prepar|approv|review|sign|compil|creat|generat|export|print|verifi|authori[sz]|issu)ed"
    r" (?:by|on|at)\b|signature\b|(?:geprüft|erstellt) (?:von|am)\b"
    r"|(?:制表|审核|填表)人?|(?:sources?|notes?) ?[:：])",
    re.IGNORECASE,
).match


class Pattern:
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
        """Whether it has none of those values, where the other rows nearly always have one."""
        typed = [(row[column], usual) for column, usual in self._kinds.items() if column < len(row)]
        if any(_kind(cell) == usual for cell, usual in typed):
            return False
        words = any(not is_blank(cell) for cell, _ in typed)
        return words or (bool(self._gapless) and not any(cell for cell, _ in typed))

    def has_words_for_values(self, row: list[str]) -> bool:
        cells = [row[column] for column in self._kinds if column < len(row)]
        return self.is_broken_by(row) and any(not is_blank(cell) and cell.strip("-–—?.") for cell in cells)

    def are_units(self, row: list[str]) -> bool:
        """Whether every cell is a unit over a column of numbers, or what stands in for one."""
        if re.fullmatch("[A-Z]", "".join(row)):  # as likely a grade, or the T of a trace of rain
            return False
        return self.has_words_for_values(row) and all(
            _is_filler(cell) or _is_bracketed(cell) or (column in self._kinds and _is_unit(cell))
            for column, cell in enumerate(row)
        )

    def is_signature(self, row: list[str]) -> bool:
        """Whether it opens as "Checked by" does, which no other row does, and holds no number."""
        column, opening = next((column, cell) for column, cell in enumerate(row) if cell)
        others = (each[column] for each in self._rows if column < len(each))
        found = _signs_off(opening)
        # "Approved by the board" may be the state of an order.
        is_label = bool(found and (found[0] == opening or re.search("[:：]", opening)))
        is_unique = not any(map(_signs_off, others))
        return is_label and is_unique and self.is_broken_by(row) and not any(map(is_number, row))


def _kind(cell: str) -> str:
    return "date" if is_moment(cell) else kind(cell)


def may_sign_off(row: list[str]) -> bool:
    return bool(_signs_off(next(filter(None, row), "")))
