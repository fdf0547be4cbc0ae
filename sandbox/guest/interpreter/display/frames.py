"""Has the data libraries show true values. Loaded when one of them is imported."""

import functools
import operator
import re
from importlib.machinery import PathFinder
from typing import Any

_ROWS = 60  # beyond that, both libraries show the two ends and the table's size
_ITEMS = 1000  # of a list in a cell, or of an index
_USUAL_PRECISION = 6
FIRST_OPTIONS: dict[str, object] = {}  # pandas', as they were before a snippet could change them


def fit_numpy(numpy: Any) -> None:
    numpy.set_printoptions(precision=17)  # at most: the fewest digits that tell a float from its neighbours


def fit_pandas(pandas: Any, output_chars: int) -> None:
    def exact(number: float) -> str:
        precision = pandas.get_option("display.precision")
        return str(number) if precision == _USUAL_PRECISION else f"{number:.{precision}f}"

    shown = {"max_columns": None, "max_colwidth": None, "max_seq_items": _ITEMS, "max_rows": _ROWS}
    for name, value in (shown | {"width": 200, "show_dimensions": "truncate", "float_format": exact}).items():
        pandas.set_option(f"display.{name}", value)
    for kind in (pandas.DataFrame, pandas.Series):
        _pad_less(kind, output_chars)
    # Left to choose, pandas warns at each workbook that its choice is going to change.
    for ending in ("xlsx", "xlsm") if PathFinder.find_spec("openpyxl") else ():
        pandas.set_option(f"io.excel.{ending}.reader", "openpyxl")
    for ending in ("xls", "xlsb", "ods") if PathFinder.find_spec("python_calamine") else ():
        pandas.set_option(f"io.excel.{ending}.reader", "calamine")
    FIRST_OPTIONS.update(pandas_options(pandas))


def pandas_options(pandas: Any) -> dict[str, object]:
    """Returns pandas' options from where they are stored, as asking for a deprecated one would warn."""
    config = pandas._config.config
    return {
        name: functools.reduce(operator.getitem, name.split("."), config._global_config)
        for name in config._registered_options
    }


def fit_polars(polars: Any, output_chars: int) -> None:
    polars.Config(
        tbl_cols=-1,
        tbl_rows=_ROWS,
        tbl_width_chars=65535,
        fmt_float="full",
        fmt_str_lengths=output_chars,
        fmt_table_cell_list_len=_ITEMS,
    )
    _pad_less(polars.DataFrame, output_chars, "__str__")


def _pad_less(kind: Any, output_chars: int, method: str = "__repr__") -> None:
    """Makes a table's text narrower. One long cell pads every row, and the blanks would push rows out."""
    padded = getattr(kind, method)

    def text(table: object) -> str:
        whole = padded(table)
        return re.sub(r"([ ─═])\1{39,}", r"\1\1", whole) if len(whole) > output_chars // 2 else whole

    setattr(kind, method, text)
