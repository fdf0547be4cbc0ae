"""A workbook's sheet: its table, and the line that loads it."""

from typing import Any

from . import headers, loading
from .cells import show
from .columns import Columns, names_of
from .grid import Markup, Sheet, error_in, letters, text_of
from .layout import Rows, TableLayout
from .lines import preview


class _SheetTable:
    """The columns of a sheet from the first to the last that holds anything."""

    def __init__(self, sheet: Sheet, texts: Rows) -> None:
        self.sheet = sheet
        markup = sheet.markup
        used = [index for index, column in enumerate(zip(*texts, strict=True)) if any(column)]
        self.left = used[0]
        self.right = used[-1] + 1
        self.values = [row[self.left : self.right] for row in sheet.values]
        self.rows = [list(map(str.strip, row[self.left : self.right])) for row in texts]
        merged = [(top, first - self.left, low, last - self.left) for top, first, low, last in markup.merged]
        self.header = headers.below_merged_cells(self.rows, merged)
        sums = [index for index, place in enumerate(sheet.places) if place in markup.sums]
        self.layout = TableLayout(
            self.rows, sheet.whole, markup.has_end, self.header and self.header.row, sums
        )
        self.body = [at for at in range(self.layout.first, self.layout.end) if at not in self.layout.skipped]
        self.options: dict[str, Any] = {"sheet_name": sheet.name}
        self.names = self._name_columns()
        if self.left or self.right < len(texts[0]):
            self.options["usecols"] = f"{letters(self.left)}:{letters(self.right - 1)}"
        self.size = self._choose_rows()
        self.options["engine"] = sheet.engine
        loaded = [[_as_loaded(cell) for cell in self.values[at]] for at in self.body]
        body = [[text_of(cell).strip() for cell in row] for row in loaded]
        self.columns = Columns(self.names, body, "", sheet.whole, stored=loaded, day_zero=markup.day_zero)

    def _name_columns(self) -> list[Any]:
        if not self.layout.has_header:
            self.options["header"] = None
            return list(range(self.left, self.right))
        cells = [_as_loaded(cell) for cell in self.values[self.layout.start]]
        if self.header and self.header.joined:
            names = names_of(self.header.joined)
        else:
            names = names_of([*[""] * self.left, *map(text_of, cells)])[self.left :]
            as_read = [
                cell if type(cell) is int and str(cell) == name else name  # a year stays a number
                for cell, name in zip(cells, names, strict=True)
            ]
            if all(isinstance(cell, str) or cell == name for cell, name in zip(cells, as_read, strict=True)):
                return as_read
        # pandas would make a date or a fraction the name itself, which no text finds.
        self.options |= {"header": None, "names": names}
        return list(names)

    def _choose_rows(self) -> int:
        """Sets the options that choose the rows, and returns how many are loaded."""
        layout = self.layout
        places = self.sheet.places
        first = places[layout.start] + (1 if layout.has_header else 0)
        end = places[layout.end - 1] + 1 if layout.end < len(places) else self.sheet.height
        above = first if "names" in self.options else places[layout.start]
        if layout.skipped:
            self.options["skiprows"] = [*range(above), *(places[at] for at in layout.skipped)]
        elif above:
            self.options["skiprows"] = above
        if end < self.sheet.height and layout.skipped:  # beside such a list, pandas counts `nrows` wrongly
            self.options["skipfooter"] = self.sheet.height - end
        elif end < self.sheet.height:
            self.options["nrows"] = end - first
        return end - first - len(layout.skipped)

    def notes(self) -> list[str]:
        sheet = self.sheet
        notes = [
            "" if sheet.whole else f"Judged from a sample of {len(self.body):,} rows; the rest may differ.",
            self.header.note if self.header else "",
            *self.layout.notes,
            self._merged_note(),
            *_uncomputed_note(sheet.markup),
            self._errors_note(),
            *self._zeros_notes()[:3],
            *self.columns.notes,
        ]
        if hidden := sheet.markup.hidden_rows:
            notes.append(f"{hidden:,} rows are hidden in the workbook, and are loaded too.")
        return list(filter(None, notes))

    def _merged_note(self) -> str:
        if not self.body:
            return ""
        span = range(self.sheet.places[self.body[0]], self.sheet.places[self.body[-1]] + 1)
        if not (inside := [each for each in sorted(self.sheet.markup.merged) if each[0] in span]):
            return ""
        top, first, bottom, last = next((each for each in inside if each[2] > each[0]), inside[0])
        return (
            f"Merged cells, such as {letters(first)}{top + 1}:{letters(last)}{bottom + 1}, load with the "
            "value in the first cell only"
            + (": fill that column down with ffill()." if bottom > top else ".")
        )

    def _errors_note(self) -> str:
        errors = [
            f"{error_in(cell)} in {letters(self.left + column)}{self.sheet.places[at] + 1}"
            for at in self.body
            for column, cell in enumerate(self.values[at])
            if error_in(cell)
        ]
        if not errors:
            return ""
        count = f"{len(errors):,} cells" if self.sheet.whole else "Some cells"
        return f"{count} hold errors, such as {errors[0]}. They load as empty, so a sum leaves them out."

    def _zeros_notes(self) -> list[str]:
        notes = []
        for index, name in enumerate(self.names):
            digits = self.sheet.markup.padded.get(self.left + index, 0)
            cells = (_as_loaded(self.values[at][index]) for at in self.body if digits)
            if short := [str(cell) for cell in cells if type(cell) is int and 0 <= cell < 10 ** (digits - 1)]:
                notes.append(
                    f"The format of {show(str(name))} adds leading zeros: the sheet shows "
                    f"{short[0].zfill(digits)}, which loads as {short[0]}. Put them back if it is a code."
                )
        return notes


def describe(path: str, sheet: Sheet, count: int, has_pandas: bool) -> list[str]:
    """Describes a sheet, and shows `count` of its table's rows."""
    title = f"Sheet {sheet.name!r}" + (" (hidden)" if sheet.hidden else "")
    texts = [list(map(text_of, row)) for row in sheet.values]
    if not any(cell.strip() for row in texts for cell in row):
        return [f"{title} is empty.", *_uncomputed_note(sheet.markup)]
    table = _SheetTable(sheet, texts)
    shown = (" | ".join(row).rstrip(" |") for row in table.rows[: table.layout.start + count + 1])
    text = "\n".join(" ".join(line.splitlines()) or " " for line in shown)
    lines = [line for line in preview(text, table.layout.start, count) if line.strip() != ">"]
    load = (
        loading.with_pandas("read_excel", path, table.options | table.columns.options) if has_pandas else []
    )
    heading = f"{title}, {table.size:,} rows:" if sheet.markup.has_end else f"{title}:"
    return [heading, *lines, *table.notes(), *load]


def _as_loaded(cell: object) -> object:
    """Returns a cell as pandas takes it."""
    if error_in(cell):
        return ""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _uncomputed_note(markup: Markup) -> list[str]:
    if not markup.uncomputed:
        return []
    state = "were never worked out and load as 0"
    if not markup.uncomputed_are_zero:
        state = "have no stored value and load as empty"
    formulas = markup.uncomputed
    return [f"{len(formulas):,} formulas {state}, such as {formulas[0]}: work them out yourself."]
