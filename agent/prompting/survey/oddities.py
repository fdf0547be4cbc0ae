"""Notes on values that load as they are written, but are not what they seem."""

import re
from collections.abc import Collection

from .cells import is_date_or_time, is_number, show

_NAMES_A_DAY = re.compile(
    r"(?<![a-z])(?:dates?|datetime|timestamp|day|dob|dt|when|month|week|period|due|deadline|start|end|born|birth"
    r"|birthday|created|updated|modified|hired|joined|posted|shipped|ordered|opened|closed|expiry|expires"
    r"|datum|fecha|data|дата)(?![a-z])|dat(?:e|um)$|[ _](?:at|on)$|日期|时间|日付|날짜",
    re.IGNORECASE,
)
_NAMES_AN_AMOUNT = re.compile(
    r"(?i)(?<![a-z])(?:per|to|amount|total|balance|sales|count|price|cost)(?![a-z])"
)
_SERIALS = range(10_000, 60_000)  # 1927 to 2064
_LEFTOVERS = {
    r"'.*'|'[-+]?\d.*": "has single quotes in its cells, as in {}: strip them to compare or convert",
    r'=".*"': "has cells written as formulas, such as {}: take what is between the quotes",
    r".*_x00[01][0-9A-F]_.*": "has Excel's escapes for line breaks, as in {}: replace them to compare",
    r"PT\d+H\d+M[\d.]+S": "holds lengths of time as text, such as {}: convert them with pd.to_timedelta",
}
_LEFTOVER = re.compile("|".join(f"^({pattern})$" for pattern in _LEFTOVERS), re.MULTILINE)


def leftover(label: str, lines: str) -> str:
    """Returns a note on marks that another program left in a column. `lines` are its values."""
    if not (found := _LEFTOVER.search(lines)) or not found.lastindex:
        return ""
    return f"Column {show(label)} {list(_LEFTOVERS.values())[found.lastindex - 1].format(show(found[0]))}."


def serials(label: str, values: Collection[str], day_zero: str) -> str:
    """Returns a note on numbers that may be dates which have lost their format."""
    numbers = []
    for value in values:
        if not is_date_or_time(value):
            if not re.fullmatch(r"\d{5}([.,]\d+)?", value) or int(value[:5]) not in _SERIALS:
                return ""
            numbers.append(value)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)
    is_named_so = _NAMES_A_DAY.search(words) and not _NAMES_AN_AMOUNT.search(words)
    if not numbers or not (is_named_so or len(numbers) < len(values)):
        return ""
    return (
        f"Numbers in {show(label)}, such as {min(numbers)}, may be Excel's date serials: if so, convert them "
        f"with pd.to_datetime(numbers, unit='D', origin={day_zero!r})."
    )


def among_dates(label: str, values: Collection[str], dates: Collection[str]) -> str:
    """Returns a note on what keeps a column from being one of dates.

    `dates` are those of its `values` that are.
    """
    if len(dates) * 2 < len(values) or not (others := [value for value in values if value not in dates]):
        return ""
    what = "numbers" if is_number(other := min(others)) else "text"
    return f"Column {show(label)} holds {what} such as {show(other)} among its dates."
