"""The well-known libraries that a model is told of."""

import os
import sys
from importlib.machinery import PathFinder

_NAMES = """
    numpy pandas matplotlib openpyxl scipy sympy sklearn statsmodels seaborn networkx polars pyarrow duckdb
    PIL xlrd xlsxwriter docx pypdf bs4 lxml yaml jieba tabulate dateutil
"""
LIBRARIES = _NAMES.split()
_INSTALLED_AS = {
    "sklearn": "scikit_learn",
    "PIL": "pillow",
    "docx": "python_docx",
    "bs4": "beautifulsoup4",
    "yaml": "pyyaml",
    "dateutil": "python_dateutil",
}
_SEARCH_PATH = sys.path  # the interpreter makes its own list, so no snippet changes this one


def versions() -> dict[str, str]:
    """Of those that are present, by import name; "" where the installer left no record."""
    # From the folders' names: importlib.metadata takes longer to import than a sandbox to start.
    recorded: dict[str, str] = {}
    for folder in filter(os.path.isdir, _SEARCH_PATH):
        for entry in os.listdir(folder):
            if entry.endswith((".dist-info", ".egg-info")):
                name, version, *_ = *entry.rpartition(".")[0].split("-"), ""
                recorded.setdefault(name.lower(), version)
    present = (name for name in sorted(LIBRARIES) if PathFinder.find_spec(name, _SEARCH_PATH))
    return {name: recorded.get(_INSTALLED_AS.get(name, name), "") for name in present}
