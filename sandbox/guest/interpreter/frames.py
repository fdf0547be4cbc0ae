"""Has the data libraries show true values. Loaded when one of them is imported."""

from importlib.machinery import PathFinder
from typing import Any


def fit_pandas(pandas: Any) -> None:
    pandas.set_option(
        "display.max_columns", None, "display.width", 200, "display.show_dimensions", "truncate"
    )
    # Left to choose, pandas warns at each workbook that its choice is going to change.
    for ending in ("xlsx", "xlsm") if PathFinder.find_spec("openpyxl") else ():
        pandas.set_option(f"io.excel.{ending}.reader", "openpyxl")
    if PathFinder.find_spec("python_calamine"):
        pandas.set_option("io.excel.xls.reader", "calamine")
