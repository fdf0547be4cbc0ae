"""Finds a file's encoding, separator and quoting, and splits it into rows."""

import codecs
import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .cells import is_number

Rows = list[list[str]]
SPACES = r"\s+"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OLDER = ("gb18030", "cp932", "big5", "cp949", "cp1252", "cp1250", "cp1251")
_SEPARATORS = "\t;|,"  # the rarer in ordinary text, the earlier: that settles a tie
_holds_a_separator = re.compile(r"[\t;|]|,(?! )|^\"|\"$").search


def decoded(data: bytes, encoding: str, errors: str = "strict") -> str:
    """Decodes `data`, which may end inside a character."""
    return codecs.getincrementaldecoder(encoding)(errors).decode(data)


def encoding_of(data: bytes, sample: bytes) -> tuple[str, str]:
    """The encoding of a file that starts with `data` and also holds `sample`, and a note if it is a guess."""
    if marked := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        return marked, ""
    for encoding, zeros in ("utf-16-le", data[1:200:2]), ("utf-16-be", data[:200:2]):
        if zeros.count(0) * 2 > len(zeros) > 1 and b"\0\0\0" not in data[:200]:
            return encoding, ""
    data = data[: data.rfind(b"\n") + 1] + sample if sample else data + b"\n"
    with contextlib.suppress(UnicodeDecodeError):
        data.decode()
        return "utf-8", ""
    foreign = b"\n".join([line[:2000] for line in data.splitlines() if not line.isascii()][:100])
    readings = {}
    for encoding in _OLDER:
        with contextlib.suppress(UnicodeDecodeError):
            data.decode(encoding)
            readings[encoding] = decoded(foreign, encoding, "replace")
    best = _likeliest(foreign, readings)
    words = {name: re.findall(r"[^\0-@]*[^\0-~][^\0-@]*|$", text)[0][:12] for name, text in readings.items()}
    others = [f"{word!r} in {name}" for name, word in words.items() if word != words.get(best)][:3]
    note = "Not UTF-8, so the encoding is a guess."
    if others:
        note += f" It might say {', '.join(others)}."
    return best, note


def _likeliest(foreign: bytes, readings: dict[str, str]) -> str:
    # A detector needs more text than a small table has, and these two signs do not.
    if "cp1252" in readings and not re.search(
        rb"[\x80-\xff]{3}|(?<![ -~])[\x80-\xff]{2}|[\x81-\x9f\xb3\xb9][a-z]", foreign
    ):
        runs = re.findall(rb"[\x80-\xff]+", foreign)
        if sum(len(run) == 1 for run in runs) * 2 >= len(runs):
            return "cp1252"
    names = [name for name in readings if name != "cp949" or not re.search("[\u4e00-\u9fff]", readings[name])]
    with contextlib.suppress(ImportError):  # an image of the user's own may lack it
        from charset_normalizer import from_bytes

        if names and (match := from_bytes(foreign, cp_isolation=names).best()):
            return match.encoding
    return names[0] if names else "latin-1"


def split(text: str, options: dict[str, Any], strict: bool = False) -> Rows:
    return list(rows_of(text, options, strict))


def rows_of(text: str, options: dict[str, Any], strict: bool = False) -> Iterator[list[str]]:
    """Splits the text into rows, as pandas does with these options. Raises csv.Error."""
    settings = {name: value for name, value in options.items() if name != "sep"}
    if (separator := options.get("sep", ",")) == SPACES:
        text = re.sub(r"(?m)^ +| +(?=\r?$)", "", text.replace("\t", " "))
        separator = " "
        settings["skipinitialspace"] = True
    csv.field_size_limit(1 << 30)
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=strict, **settings)


def dialect_of(text: str, whole: bool) -> tuple[dict[str, Any], str]:
    """Returns pandas' options for the text, and a note if none reads it cleanly."""
    start = text[:30_000].rpartition("\n")[0] or text[:30_000] if len(text) > 30_000 else text
    declared = re.match(r'"?sep=([^\r\n])"?\r?\n', text)
    separator = declared[1] if declared else _separator(start)
    options: dict[str, Any] = {} if separator == "," else {"sep": separator}
    mark = re.escape(separator)
    if (
        separator not in (SPACES, "\t")
        and len(re.findall(f"{mark} ", start)) * 10 > start.count(separator) * 9
    ):
        options["skipinitialspace"] = True
    if "'" in start and (single := _single_quoting(text, options, whole)):
        return options | single, ""
    if '"' not in text:
        return options, ""
    trials: list[dict[str, Any]] = [{}]
    if '\\"' in text:
        trials.append({"escapechar": "\\"})
    if re.search(r'[^\\]\\"[^\r\n",;\t|]', text):
        trials.reverse()
    for extra in trials:
        try:
            split(text, options | extra, strict=True)
        except csv.Error as error:
            if whole or "end of data" not in str(error):
                continue
        return options | extra, ""
    # Quotes that do not enclose cells are part of the text, and pandas would drop them or join rows.
    literal, lenient = (split(text, options | extra) for extra in ({"quoting": csv.QUOTE_NONE}, {}))
    if _regular(literal) >= _regular(lenient):
        note = "Its quotes do not enclose cells, so they are kept as text."
        return options | {"quoting": csv.QUOTE_NONE}, note
    return options, "Some quotes are out of place, so cells near them may be misread."


def _single_quoting(text: str, options: dict[str, Any], whole: bool) -> dict[str, Any]:
    """Returns the options for a file whose cells are enclosed in single quotes. Empty for any other."""
    separator = options.get("sep", ",")
    mark = " " if separator == SPACES else re.escape(separator)
    lines = [line for line in text[:30_000].splitlines()[:200] if line]
    enclosed = re.compile(f"(?:^|{mark}) ?'(?:[^']|''|\\\\')*'(?={mark}|$)")
    if any(re.search(f'(?:^|{mark}) ?"', enclosed.sub("", line)) for line in lines):
        return {}
    if not (count := sum(bool(enclosed.search(line)) for line in lines)):
        return {}
    quoting = {"quotechar": "'"} | ({"escapechar": "\\"} if re.search(r"\\'\w", text) else {})
    try:
        rows = split(text, options | quoting, strict=whole)
    except csv.Error:  # an apostrophe opens a cell
        return {}
    # A few quoted words may be part of the text, unless they hold a separator that would break their rows.
    plain = split(text, options)
    is_usual = count * 4 >= (len(lines) - 1) * 3 and count > 1 and _regular(rows) >= _regular(plain)
    return quoting if is_usual or count == len(lines) or _regular(rows) > _regular(plain) else {}


def _regular(rows: Rows) -> int:
    return max(Counter(len(row) for row in rows if row).values(), default=0)


def _separator(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip()]
    if len(plain := [line for line in lines if not line.startswith("#")]) > 1:
        text = "\n".join(plain)
        lines = plain
    scores = {
        mark: _score(split(text, {"sep": mark, "skipinitialspace": mark != "\t"})) for mark in _SEPARATORS
    }
    best = max(scores, key=lambda mark: scores[mark])
    # One column, of numbers with commas or of names such as "Lee, Ann".
    in_cells = "," not in lines[0] and all(
        is_number(line) or not re.search(",(?! )", line) for line in lines[1:]
    )
    has_header = any("," in line and not is_number(line) for line in lines[1:3]) and '"' in text
    if scores[best] and not (best == "," and in_cells and not has_header and not _has_columns(lines)):
        return best
    spaced = [line.split() for line in lines]
    if len({len(row) for row in spaced}) == 1 and len(spaced[0]) > 1 and len(spaced) > 1:
        numbers = sum(all(map(is_number, column[1:])) for column in zip(*spaced, strict=True))
        if numbers > 1 or (numbers and all(re.search(r"\S  +\S", line) for line in lines)):
            return SPACES
    return next((mark for mark in ",;\t|" if all(len(row) < 2 for row in split(text, {"sep": mark}))), ",")


def _has_columns(lines: list[str]) -> bool:
    """Says whether what follows a title is a table with a space after each comma."""
    return any(is_number(cell) for line in lines[1:] if ", " in line for cell in line.split(", "))


def _score(rows: Rows) -> float:
    """Scores a separator: high if it splits most rows into equally many cells with no other separator."""
    rows = [row for row in rows if row]
    parted = [row for row in rows if len(row) > 1]
    is_short_table = all(len(row) > 1 for row in rows[-2:]) or (len(rows) < 10 and _regular(parted) > 1)
    if not parted or (len(parted) * 2 < len(rows) and not is_short_table):
        return 0
    texts = [cell for row in rows[:100] for cell in row[:50] if cell]
    clean = sum(not _holds_a_separator(cell) or bool(is_number(cell)) for cell in texts)
    return (len(parted) + _regular(parted)) / len(rows) + clean / max(len(texts), 1) + (len(rows[0]) > 1) / 4
