"""Works out how a CSV file is laid out, and tells the model the call that reads it rightly.

Read with the defaults, a title row, a decimal comma or a row of totals gives a wrong number and no error.
"""

import contextlib
import csv
import io
import re
from collections import Counter
from decimal import Decimal
from typing import Any

Rows = list[list[str]]
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]")
_DRESSED_NUMBER = re.compile(r"[-(−]?[$€£¥￥]? ?\d[\d.,'\s]*[%$€£元)-]?")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|[合总總小共][计計])[:：]?", re.IGNORECASE)


def describe_table(
    path: str, head: bytes, whole: bool, has_pandas: bool, alone: bool = True
) -> tuple[int, list[str]]:
    """How many rows come before the header, and notes for the model.

    `whole`: `head` is the entire file. `alone`: it is the only file. Among others, a plain table gets no
    call, because a small model would run it whatever it was asked.
    """
    text = head.decode("utf-8-sig", errors="replace")
    try:
        separator = max(",;\t|", key=lambda mark: _regularity(_split(text[:50_000], mark)))
        rows = _split(text, separator)[: None if whole else -1]
    except csv.Error:
        return 0, []
    if sum(map(any, rows)) < 2:
        return 0, []
    skipped = _header_index(rows)
    header, body = rows[skipped], [[cell.strip() for cell in row] for row in rows[skipped + 1 :] if row]
    options, notes = _number_format(header, body[:2000], separator)
    if not whole:
        notes.append("Its end was not examined: look for a row of totals before adding up.")
    if separator != ",":
        options["sep"] = separator
    if skipped:
        options["skiprows"] = skipped
    if any(len(row) > len(header) for row in body):  # pandas would shift every column by one
        options["index_col"] = False
    if any(name.startswith(" ") for name in header):
        options["skipinitialspace"] = True
    end = len(body)
    while (
        whole
        and end
        and (_is_total(body[end - 1]) or not any(body[end - 1]) or _is_remark(body[end - 1], header))
    ):
        end -= 1
    if whole and end == len(body) and _adds_up(body, options):
        # It may be chance, so it takes a second sign: gaps in the row, or a label that cannot be read.
        if _filled(body[-1]) < _filled(body[-2]) or "\ufffd" in body[-1][0]:
            end -= 1
        else:
            notes.append(f"The last row, {body[-1][0][:20]!r}, is the sum of the others: it may be a total.")
    if 0 < end < len(body):
        options["nrows"] = end
        notes.append(f"After {end} rows come totals or remarks, not data.")
    if any(map(_is_total, body[:end])):
        notes.append("Some rows are subtotals: leave them out of sums.")
    if any(not any(row) for row in body[:end]):
        notes.append("Some rows are empty: leave them out of counts.")
    if any(map(_NUMBER.fullmatch, header)):
        notes.append("The first row holds numbers, so it may be data and not a header.")
    has_mark = head.startswith(b"\xef\xbb\xbf")
    if not (options or has_mark or alone):
        return skipped, notes
    call = _with_pandas(path, options) if has_pandas else _with_csv(path, options, has_mark)
    return skipped, [*notes, f"Load it with: {call}"]


def _with_pandas(path: str, options: dict[str, Any]) -> str:
    return f"df = pd.read_csv({path!r}{''.join(f', {name}={value!r}' for name, value in options.items())})"


def _with_csv(path: str, options: dict[str, Any], has_mark: bool) -> str:
    source = f"open({path!r}, encoding='utf-8-sig')" if has_mark else f"open({path!r})"
    source += f".readlines()[{options['skiprows']}:]" if "skiprows" in options else ""
    source += f", delimiter={options['sep']!r}" if "sep" in options else ""
    source += ", skipinitialspace=True" * ("skipinitialspace" in options)
    call = f"rows = list(csv.DictReader({source}))" + (f"[:{options['nrows']}]" if "nrows" in options else "")
    marks = [f"the {name} mark is {options[name]!r}" for name in ("decimal", "thousands") if name in options]
    return call + f"  # {' and '.join(marks)}" * bool(marks)


def _split(text: str, separator: str) -> Rows:
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


def _regularity(rows: Rows) -> tuple[int, int]:
    """How many rows have the usual width, if this separator splits most of them at all."""
    width, count = (Counter(len(row) for row in rows if row).most_common(1) or [(0, 0)])[0]
    return (count, width) if width > 1 else (0, 0)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _header_index(rows: Rows) -> int:
    counts = Counter(_filled(row) for row in rows if any(row))
    usual = max(counts, key=lambda filled: (counts[filled], filled))
    for index, row in enumerate(rows[:20]):
        is_full = any(row) and _filled(row) + (not row[0]) >= usual  # an index column has no name
        below = rows[index + 1 : index + 4]
        next_row = next(filter(any, below), ["0"])
        above_a_gap = below and not any(below[0]) and not any(re.search(r"\d", cell) for cell in next_row)
        if is_full and not (above_a_gap and _filled(next_row) >= usual):
            return index
    return 0


def _is_total(row: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(next(filter(None, row), "")))


def _adds_up(body: Rows, options: dict[str, Any]) -> bool:
    """Whether some column ends in its own sum: a row of totals in any language or encoding."""

    def number(cell: str) -> Decimal:
        return Decimal(cell.replace(options.get("thousands", ""), "").replace(",", ".") or 0)

    for column in zip(*(row for row in body if row), strict=False):
        with contextlib.suppress(ArithmeticError):  # not a column of numbers
            *parts, last = map(number, column)
            if last and sum(map(bool, parts)) > 1 and sum(parts) == last:
                return not _NUMBER.fullmatch(body[-1][0])
    return False


def _is_remark(row: list[str], header: list[str]) -> bool:
    return len(row) == 1 < len(header) and (" " in row[0] or not any(map(str.isalnum, row[0])))


def _number_format(header: list[str], body: Rows, separator: str) -> tuple[dict[str, Any], list[str]]:
    cells = {cell.lstrip("+-") for row in body for cell in row if _NUMBER.fullmatch(cell)}

    def like(pattern: str) -> set[str]:
        return {cell for cell in cells if re.fullmatch(pattern, cell)}

    either_way = like(r"[1-9]\d{0,2}[.,]\d{3}")
    european = like(r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+") - either_way
    english = like(r"(\d+|[1-9]\d{0,2}(,\d{3})+)\.\d+|[1-9]\d{0,2}(,\d{3})+") - either_way
    options: dict[str, Any] = {}
    notes = []
    if european and english:
        notes.append(
            f"Decimal marks are mixed ({min(european)} and {min(english)}): convert each column yourself."
        )
    elif european:
        options = {"decimal": ","} | ({"thousands": "."} if like(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?") else {})
    elif either_way and not english and separator == ";":
        notes.append(f"{min(either_way)} may be a decimal or a thousand: say which you assumed.")
    elif like(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?"):
        options = {"thousands": ","}
    for name, *column in zip(header, *(row for row in body if len(row) >= len(header)), strict=False):
        odd = [cell for cell in column if cell and not _NUMBER.fullmatch(cell)]
        numeric = sum(bool(_DRESSED_NUMBER.fullmatch(cell.lstrip("+"))) for cell in column)
        if odd and numeric * 2 > len(column) and len(notes) < 3:
            notes.append(
                f"Column {name[:40]!r} holds text such as {odd[0][:20]!r}: clean it before any arithmetic."
            )
    return options, notes
