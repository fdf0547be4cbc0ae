"""Reads the markup of a workbook in Excel's older format."""

import io

import xlrd

from .grid import Markup, letters, padded_digits

_MAX_ROWS = 2000  # in which formats and formulas are looked for


def read(path: str, most: int) -> dict[str, Markup]:
    """Returns the markup of the first `most` sheets, by their names."""
    book = xlrd.open_workbook(path, logfile=io.StringIO(), on_demand=True, formatting_info=True)
    codes = {key: each.format_str or "" for key, each in book.format_map.items()}
    digits = [padded_digits(codes.get(style.format_key, "")) for style in book.xf_list]
    markups = {}
    for page in map(book.sheet_by_index, range(min(book.nsheets, most))):
        markup = markups[page.name] = Markup()
        markup.hidden_rows = sum(row.hidden for at, row in page.rowinfo_map.items() if at < page.nrows)
        markup.merged = [(top, left, low - 1, right - 1) for top, low, left, right in page.merged_cells]
        if book.datemode:
            markup.day_zero = "1904-01-01"
        for column in range(page.ncols):
            cells = page.col_slice(column, 0, min(page.nrows, _MAX_ROWS))
            numbers = [cell for cell in cells if cell.ctype == xlrd.XL_CELL_NUMBER]
            if padded := max((digits[cell.xf_index] for cell in numbers), default=0):
                markup.padded[column] = padded
            # xlwt stores empty text for every formula. So may Excel, but not for a whole column of them.
            empty = [
                at for at, cell in enumerate(cells) if cell.ctype == xlrd.XL_CELL_TEXT and not cell.value
            ]
            if empty and not any(cell.value != "" for cell in cells[empty[0] :]) and not numbers:
                markup.uncomputed += [f"{letters(column)}{at + 1}" for at in empty]
    return markups
