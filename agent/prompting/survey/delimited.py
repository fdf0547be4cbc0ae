"""Describes CSV files and other delimited text."""

import os
from importlib import import_module
from typing import Any

from . import dialects, loading
from .cells import is_number, show
from .columns import Columns, names_of
from .layout import Rows, TableLayout
from .lines import preview

_WHOLE_BYTES = 2_000_000
# The sample of a larger file:
_HEAD_BYTES = 400_000
_PIECE_BYTES = 20_000
_PIECES = 20
_COUNTED_BYTES = 30_000_000  # up to here, its rows are counted if its end must be left out
_LONG_CELLS = 200_000  # pandas judges types anew after about half a million


class DelimitedTable:
    """A delimited file, read or sampled. Raises ValueError if it is not text, or has no rows."""

    def __init__(self, path: str) -> None:
        self.path = path
        head, pieces, self.whole = _sample(path)
        sample = b"".join(pieces)
        if not sample and not self.whole:
            sample = b"\n"  # with a sample, the head's last line is ignored, as it may be cut in a character
        encoding, guess = dialects.encoding_of(head, sample)
        self.text = dialects.decoded(head, encoding, "replace")
        if "\0" in self.text or not self.text.strip():
            raise ValueError("it holds NUL bytes, as text does not" if "\0" in self.text else "it is blank")
        if not self.whole:
            self.text = self.text[: max(self.text.rfind("\n"), self.text.rfind("\r")) + 1] or self.text
        self.dialect, doubt = dialects.dialect_of(self.text, self.whole)
        self.notes = list(filter(None, [guess, doubt]))
        self.raw = dialects.split(self.text, self.dialect)
        has_end = self.whole or (bool(pieces) and not encoding.startswith(("utf-16", "utf-32")))
        if not self.whole:
            self.raw = self.raw[:-1] or self.raw
            if has_end:
                has_end = self._add_pieces([dialects.decoded(piece, encoding, "replace") for piece in pieces])
        rows = [list(map(str.strip, row)) if _is_a_row(row) else [] for row in self.raw]
        if self.text.lstrip('"').startswith("sep="):
            rows[0] = []
        if not any(map(any, rows)):
            raise ValueError("it is blank")
        self.layout = TableLayout(rows, self.whole, has_end)
        self.options: dict[str, Any] = dict(self.dialect)
        if encoding != "utf-8":
            self.options["encoding"] = encoding
        self.body = [row for row in self.layout.body if row]
        self.names = self._name_columns()
        self.ending = self._choose_rows()
        self._note_padding()
        is_long = not self.whole or len(self.body) * len(self.names) > _LONG_CELLS
        parsed = self.body + (self.layout.rows[self.layout.end :] if self.ending else [])
        self.columns = Columns(self.names, parsed, self.dialect.get("sep", ","), self.whole, is_long)

    def _add_pieces(self, pieces: list[str]) -> bool:
        """Adds the rows of each sampled piece that reads cleanly, and says whether the last one did."""
        width = len(self.raw[-1])
        added = False
        for piece in pieces:
            rows = dialects.split(piece, self.dialect)
            if added := bool(rows) and all(len(row) == width for row in rows[:-10] or rows[:1] if row):
                self.raw += rows if piece is pieces[-1] else [row for row in rows if len(row) == width]
        return added

    def _name_columns(self) -> list[Any]:
        layout = self.layout
        options = self.options
        widest = max(map(len, self.body), default=0)
        if not layout.has_header:
            options["header"] = None
            if widest > len(self.body[0]):
                options["names"] = list(range(widest))
            return list(range(widest))
        names = names_of(self.raw[layout.start])
        if widest <= len(names):
            return names
        longer = sum(any(row[len(names) :]) for row in self.body)
        if not longer:  # pandas would shift every column by one
            options |= {"index_col": False} if widest == len(names) + 1 else {"usecols": range(len(names))}
            return names
        options["header"] = None
        if all(len(row) == len(names) + 1 for row in self.body):
            self.notes.append("Each row has one cell more than the header: the first is taken as its name.")
            options["names"] = names_of(["row", *names])
        else:
            self.notes.append(f"{longer:,} rows have more cells than the header, and may be out of line.")
            options["names"] = names_of([*names, *[""] * (widest - len(names))])
        return list(options["names"])

    def _note_padding(self) -> None:
        """Notes cells with spaces at their ends, which a filter would miss and a count would set apart."""
        rows = self.raw[self.layout.start : self.layout.end][:2000]
        padded = (cell for row in rows for cell in row if cell != (bare := cell.strip()) and bare)
        if cell := next((each for each in padded if not is_number(each.strip())), ""):
            self.notes.append(
                f"Some cells have spaces at their ends, such as {show(cell)}: strip them to compare."
            )

    def _choose_rows(self) -> str:
        layout = self.layout
        options = self.options
        self.above = layout.first if "names" in options else layout.start
        if layout.skipped:
            options["skiprows"] = [*range(self.above), *layout.skipped]
        elif self.above:
            options["skiprows"] = self.above
        if "skiprows" in options and "\n" not in self.text:  # or pandas miscounts the blank lines
            options["lineterminator"] = "\r"
        if len(self.names) == 1 and self.whole and (gaps := len(layout.body) - len(self.body)):
            self.notes.append(f"{gaps:,} blank lines are not loaded; they may be missing values.")
        if below := sum(map(bool, layout.rows[layout.end :])):
            if self.whole:
                options["nrows"] = len(self.body)
            elif os.path.getsize(self.path) > _COUNTED_BYTES:
                return f".iloc[:-{below}]"
            else:
                with open(self.path, "rb") as file:
                    text = file.read().decode(options.get("encoding", "utf-8"), "replace")
                count = sum(map(_is_a_row, dialects.rows_of(text, self.dialect)))
                above = sum(map(_is_a_row, self.raw[: layout.first]))
                options["nrows"] = count - below - above - len(layout.skipped)
        return ""

    def load(self, has_pandas: bool) -> list[str]:
        options = self.options | self.columns.options
        if has_pandas:
            if options.get("encoding") == "utf-8-sig" and "skiprows" not in options:
                del options["encoding"]  # pandas drops the mark by itself
            return loading.with_pandas("read_csv", self.path, options, self.ending)
        rows = self.ending.removeprefix(".iloc")
        if "nrows" in options:
            rows = f"[:{options['nrows'] + len(self.layout.skipped)}]"
        if self.layout.has_units:
            rows += "[1:]"
        lines = self.above + sum(cell.count("\n") for row in self.raw[: self.above] for cell in row)
        has_totals = len(self.layout.skipped) > (1 if self.layout.has_units else 0)
        kept = ["This line still loads the totals that have rows below them."] if has_totals else []
        return [*kept, loading.with_csv(self.path, options, lines, rows)]


def describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    table = DelimitedTable(path)
    layout = table.layout
    lines = preview(table.text, layout.start, 4 if alone else 2, more=not table.whole)
    notes = [*table.notes, *layout.notes, *table.columns.notes]
    if not table.whole:
        notes.insert(0, f"Judged from a sample of {len(table.body):,} rows; the rest may differ.")
    # Among other files, a plain table gets no call: a small model would run it whatever it was asked.
    is_plain = not (table.options or table.columns.options or table.ending)
    return [*lines, *notes, *(table.load(has_pandas) if alone or not is_plain else ())]


def cells_of(path: str) -> tuple[dict[str, list[str]], list[str]]:
    """Returns each named column's cells as they are written, and the columns that do not load as text."""
    table = DelimitedTable(path)
    if not table.whole or not table.layout.has_header:
        return {}, []
    layout = table.layout
    rows: Rows = [table.raw[at] for at in range(layout.first, layout.end) if at not in layout.skipped]
    dates = table.columns.options.get("parse_dates", ())
    found = {
        name: [row[index] for row in rows if index < len(row)]
        for index, name in enumerate(table.names)
        if name not in dates
    }
    return found, table.columns.numeric


def _is_a_row(row: list[str]) -> bool:
    """Says whether pandas counts the line as a row. It passes over a line of nothing but blanks."""
    return len(row) > 1 or bool(row and row[0].strip())


def _sample(path: str) -> tuple[bytes, list[bytes], bool]:
    """The file's start, whole lines from evenly spread places up to its end, and whether the start is all."""
    if module := loading.unpacker(path):
        with import_module(module).open(path) as packed:
            head = packed.read(_WHOLE_BYTES + 1)
        return (head, [], True) if len(head) <= _WHOLE_BYTES else (head[:_HEAD_BYTES], [], False)
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= _WHOLE_BYTES:
            return file.read(), [], True
        head = file.read(_HEAD_BYTES)
        pieces = []
        for number in range(1, _PIECES + 1):
            file.seek(_HEAD_BYTES + (size - _HEAD_BYTES) * number // _PIECES - _PIECE_BYTES)
            piece = file.read(_PIECE_BYTES).partition(b"\n")[2]
            pieces.append(piece if number == _PIECES else piece[: piece.rfind(b"\n") + 1])
    return head, pieces, False
