"""Recognises what a cell's text looks like: a number, a date, a gap and so on."""

import re
from decimal import Decimal

# What pandas takes for a missing value unless it is told otherwise.
_WORDS = "#N/A|#N/A N/A|#NA|-1.#IND|-1.#QNAN|-NaN|-nan|1.#IND|1.#QNAN|<NA>|N/A|NA|NULL|NaN|None|n/a|nan|null"
MISSING = frozenset(_WORDS.split("|"))
# What a spreadsheet shows for a formula that failed. pandas knows only #N/A.
ERRORS = frozenset(["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#N/A"])
PLAIN = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)"
COMMAS_GROUP = r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]+)?"  # 1,23,456 too, as in India
POINTS_GROUP = r"[-+]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]+)?"
DECIMAL_COMMA = r"[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?"
is_number = re.compile(f"{PLAIN}|{COMMAS_GROUP}|{POINTS_GROUP}|{DECIMAL_COMMA}").fullmatch
is_formatted_number = re.compile(r"[-+(−]?[$€£¥￥₹]? ?\d[\d.,'’\s]*[%$€£元)-]?").fullmatch
_is_date = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?").fullmatch
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_is_other_date_or_time = re.compile(
    rf"(?:\d\d?[- ]{_MONTH}[- ,]+|{_MONTH}[- ](?:\d\d?,? )?)\d\d(?:\d\d)?(?: \d.*)?|\d{{4}}-[01]\d"
    r"|\d{4}年\d\d?月(?:\d\d?日)?|(?:\d+ days?, )?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?",
    re.IGNORECASE,
).fullmatch
is_year = re.compile(r"(?:19|20)\d\d").fullmatch
_is_address = re.compile(r"[^@\s]+@[^@\s]+\.\w+|https?://\S+").fullmatch


def is_blank(cell: str) -> bool:
    return not cell or cell in MISSING or cell in ERRORS


def is_date_or_time(cell: str) -> bool:
    """Says whether it is a date, a month or a time of day, however it is written."""
    return bool(_is_date(cell) or _is_other_date_or_time(cell))


def filled(row: list[str]) -> int:
    return len(row) - row.count("")


def kind(cell: str) -> str:
    """Classifies a cell. Words give "", as they may as well be a column's name."""
    if is_number(cell) or is_formatted_number(cell):
        return "date" if _is_date(cell) else "number"
    if _is_date(cell):
        return "date"
    if _is_address(cell):
        return "address"
    if cell.lower() in ("true", "false"):
        return "truth"
    return re.sub(r"\d", "9", cell) if re.search(r"\d\d", cell) else ""


def amounts(cell: str) -> tuple[Decimal | None, Decimal | None]:
    """Reads a cell as a number twice: with a point as the decimal mark, and with a comma."""
    if not is_formatted_number(cell) and not is_number(cell):
        return None, None
    bare = re.sub(r"[^-\d.,eE]", "", cell.replace("(", "-").replace("−", "-"))
    return _decimal(bare.replace(",", "")), _decimal(bare.replace(".", "").replace(",", "."))


def _decimal(text: str) -> Decimal | None:
    try:
        number = Decimal(text)
    except ArithmeticError:
        return None
    return number if abs(number.adjusted()) < 400 else None


def show(text: str) -> str:
    """Quotes a text for a note, shortened if it is long."""
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def some(names: list[str], most: int = 3) -> str:
    """Quotes the first few names, and counts the rest."""
    shown = ", ".join(map(show, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
