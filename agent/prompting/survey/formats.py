"""Describes the other kinds of file in a few lines. Each function reads a bounded part, and runs nothing."""

import os
import re
from collections.abc import Iterable
from typing import Any

from .lines import preview, quote

_HEAD_BYTES = 64_000
_JSON_BYTES = 5_000_000
_MAX_TABLES = 12
_MAX_FIELDS = 30
_COUNTING_STEPS = 2_000  # thousands of SQLite's instructions for one table


def text(path: str, alone: bool, has_pandas: bool) -> list[str]:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"SQLite format 3\0"):
        return _sqlite(path)
    wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    start = head.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if not start or "\0" in start or "\ufffd" in start[:-1]:  # the head may end inside a character
        return []
    lines = preview(start, 0, 4 if alone else 2)
    if wide:
        lines.append("Its encoding is utf-16.")
    return lines


def parquet(path: str, alone: bool, has_pandas: bool) -> list[str]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path, thrift_string_size_limit=10_000_000)
    fields = _listed(f"{field.name} {field.type}" for field in file.schema_arrow)
    lines = [f"Parquet, {file.metadata.num_rows:,} rows: {fields}"]
    # With a gap among them, whole numbers would become floats, and long ones lose digits.
    whole = {field.name for field in file.schema_arrow if str(field.type) in ("int64", "uint64")}
    groups = map(file.metadata.row_group, range(min(file.metadata.num_row_groups, 50)))
    chunks = (group.column(index) for group in groups for index in range(min(group.num_columns, 500)))
    has_gaps = any(
        c.path_in_schema in whole and (not c.statistics or c.statistics.null_count) for c in chunks
    )
    options = ", dtype_backend='numpy_nullable'" if has_gaps else ""
    if has_pandas:
        lines.append(f"Load it with: df = pd.read_parquet({path!r}{options})")
    return lines


def _sqlite(path: str) -> list[str]:
    import sqlite3
    from urllib.parse import quote as escaped

    # Immutable, or opening it could write: a journal rolled back, or the files of its log.
    database = sqlite3.connect(f"file:{escaped(os.fsencode(path))}?mode=ro&immutable=1", uri=True)
    database.execute("PRAGMA trusted_schema = OFF")
    query = (
        "SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
    )
    found = database.execute(f"{query} ORDER BY type, name").fetchall()
    lines = [f"SQLite. Open it with: con = sqlite3.connect({path!r})"]
    for name, sort in found[:_MAX_TABLES]:
        line = f"{sort.capitalize()} {name!r}"
        try:
            columns = database.execute("SELECT name, type FROM pragma_table_info(?)", [name]).fetchall()
            line += f" ({_listed(' '.join(column).strip() for column in columns)})"
            if sort == "table" and os.path.getsize(path) < 200_000_000:
                database.set_progress_handler(lambda: 1, _COUNTING_STEPS * 1000)
                quoted = name.replace('"', '""')
                (count,) = database.execute(f'SELECT count(*) FROM "{quoted}"').fetchone()
                line += f", {count:,} rows"
        except sqlite3.OperationalError:  # it needs an extension, or too long to count
            pass
        lines.append(line)
    if len(found) > _MAX_TABLES:
        lines.append(f"Also: {_listed(name for name, _ in found[_MAX_TABLES:])}")
    if os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal"):
        lines.append("Its -wal file holds later changes, which are not counted here.")
    return lines


def json_file(path: str, alone: bool, has_pandas: bool) -> list[str]:
    import json

    with open(path, "rb") as file:
        data = file.read(_JSON_BYTES + 1)
    whole = len(data) <= _JSON_BYTES
    source = data[: None if whole else 500_000].decode(json.detect_encoding(data), "replace").strip()
    decode = json.JSONDecoder().raw_decode
    values: list[Any] = []
    is_list = not whole and source.startswith("[") and not path.lower().endswith(("l", ".ndjson"))
    position = 1 if is_list else 0
    skip = re.compile(r"[\s,]*" if is_list else r"\s*").match
    while (gap := skip(source, position)) and gap.end() < len(source) and len(values) < 1000:
        try:
            value, position = decode(source, gap.end())
        except ValueError:
            if whole:
                raise
            break
        values.append(value)
    first = quote(
        " ".join(source[:1000].split()) if len(values) < 2 or is_list else source.partition("\n")[0]
    )
    if not values:
        return [first, "JSON, too large to look into here."] if source else []
    if is_list:
        return [first, f"JSON: a long list, whose first {len(values):,} are {_shape(values)}"]
    if len(values) == 1 and whole and path.lower().endswith("json") and not path.lower().endswith(".ndjson"):
        return [first, f"JSON: {_shape(values)}"]
    count = f"{sum(bool(line.strip()) for line in source.split(chr(10))):,} lines" if whole else "many lines"
    lines = [first, f"JSON Lines, {count}; the first {len(values):,} are {_shape(values)}"]
    if has_pandas and all(isinstance(value, dict) for value in values):
        load = f"pd.read_json({path!r}, lines=True, dtype=False, precise_float=True)"  # or "007" would be 7
        # It would still make floats of long ids with a gap, and guess at columns that are named like dates.
        has_long_ids = re.search(r":\s*-?\d{16}", source)
        if has_long_ids or re.search(
            r'(_at|_time|"date|"datetime|"modified|"timestamp\w*)"\s*:', source, re.I
        ):
            rows = f"map(__import__('json').loads, filter(str.strip, open({path!r}, encoding='utf-8-sig')))"
            load = f"pd.DataFrame({rows}, dtype=object)" if has_long_ids else f"pd.DataFrame({rows})"
        lines.append(f"Load it with: df = {load}")
    return lines


def _shape(values: list[Any], depth: int = 0) -> str:
    """Describes what the values have in common, such as `{id: int, tags: [str]}`."""
    shapes = []
    if records := [value for value in values if isinstance(value, dict)]:
        keys = list(dict.fromkeys(key for record in records for key in record))
        fields = (f"{key[:40]}: {_shape([r[key] for r in records if key in r], depth + 1)}" for key in keys)
        shapes.append("{...}" if depth > 2 else f"{{{_listed(fields, len(keys))}}}")
    if lists := [value for value in values if isinstance(value, list)]:
        items = [item for each in lists[:100] for item in each[: 1000 // len(lists[:100])]]
        size = f"{len(lists[0]):,} of " if len(lists) == 1 and items else ""
        shapes.append("[...]" if depth > 3 else f"[{size}{_shape(items, depth + 1)}]")
    plain = {type(value).__name__ for value in values if not isinstance(value, dict | list)}
    return "|".join([*shapes, *sorted(name.replace("NoneType", "null") for name in plain)])


def archive(path: str, alone: bool, has_pandas: bool) -> list[str]:
    """Describes a zip file from its directory alone: nothing is unpacked."""
    import zipfile

    with zipfile.ZipFile(path) as file:
        members = [member for member in file.infolist() if not member.is_dir()]
    size = sum(member.file_size for member in members)
    if size > max(200 * os.path.getsize(path), 100_000_000):
        return [
            f"Zip of {len(members):,} files that would expand hugely, to {size:,} bytes: do not unpack it."
        ]
    names = _listed((f"{each.filename[:80]!r} ({each.file_size:,})" for each in members), len(members), 8)
    locked = " It needs a password." if any(member.flag_bits & 1 for member in members) else ""
    return [f"Zip of {len(members):,} files, {size:,} bytes unpacked: {names}.{locked}"]


def document(path: str, alone: bool, has_pandas: bool) -> list[str]:
    import html
    import zipfile

    with zipfile.ZipFile(path) as file, file.open("word/document.xml") as part:
        source = part.read(_JSON_BYTES).decode(errors="replace")
        least = "at least " if part.read(1) else ""
    texts = ("".join(re.findall(r"<w:t(?: [^<>]*)?>([^<]*)", each)) for each in source.split("</w:p>"))
    paragraphs = [html.unescape(each) for each in texts if each.strip()]
    words = sum(len(each.split()) for each in paragraphs)
    tables = source.count("</w:tbl>")
    return [
        *(preview("\n".join(paragraphs[:5]), 0, 4 if alone else 2) if paragraphs else ()),
        f"Word, {least}{words:,} words and {tables:,} tables. Read it with docx.Document({path!r}): "
        "its .paragraphs leave out its .tables.",
    ]


def _listed(items: Iterable[str], count: int | None = None, most: int = _MAX_FIELDS) -> str:
    from itertools import islice

    shown = list(items if count is None else islice(items, most))
    rest = (len(shown) if count is None else count) - most
    names = ", ".join(shown[:most])
    return f"{names} and {rest:,} more" if rest > 0 else names
