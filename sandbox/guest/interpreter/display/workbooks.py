"""Says when a workbook's formulas have no values. Loaded when openpyxl is imported.

openpyxl works out no formula, and drops the values that the file had. pandas reads and saves through it.
"""

import functools
import sys
from typing import Any
from weakref import WeakKeyDictionary

_REMEDY = "they read as empty and sum to 0. Work them out in Python."


def fit_openpyxl(openpyxl: Any) -> None:
    _tell_on_saving(openpyxl.Workbook, openpyxl.worksheet._writer)
    _tell_on_reading(openpyxl.worksheet._reader.WorkSheetParser)


def _tell_on_saving(workbook: Any, writer: Any) -> None:
    save = workbook.save
    write_cell = writer.write_cell
    # Noted as they are written, since a write-only workbook keeps no cells.
    written: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()

    def write_and_note(file: Any, sheet: Any, cell: Any, *args: Any, **kwargs: Any) -> None:
        write_cell(file, sheet, cell, *args, **kwargs)
        if cell.data_type == "f":
            written.setdefault(sheet.parent, []).append(f"{sheet.title}!{cell.coordinate}")

    @functools.wraps(save)
    def save_and_tell(book: Any, *args: Any, **kwargs: Any) -> None:
        save(book, *args, **kwargs)
        if formulas := written.pop(book, None):
            print(
                f"openpyxl saved {len(formulas):,} formulas with no stored value, such as {formulas[0]}. "
                f"Until a spreadsheet program saves the file again, {_REMEDY}",
                file=sys.stderr,
            )

    workbook.save = save_and_tell
    writer.write_cell = write_and_note


def _tell_on_reading(sheet_parser: Any) -> None:
    parse_cell = sheet_parser.parse_cell

    def parse_and_tell(parser: Any, element: Any) -> Any:
        cell = parse_cell(parser, element)
        # A formula that gave empty text has the type "str".
        is_empty = cell["value"] is None and len(element) and element.get("t") != "str"
        if is_empty and element[0].tag.endswith("}f") and not hasattr(parser, "has_told"):
            parser.has_told = True
            print(
                f"This sheet has formulas with no stored value, such as {element.get('r')}: {_REMEDY}",
                file=sys.stderr,
            )
        return cell

    sheet_parser.parse_cell = parse_and_tell
