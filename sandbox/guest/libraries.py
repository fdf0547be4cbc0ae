"""The libraries that a model is told of: the well-known ones, and those that the user added."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

ADDED = ".sandcell-added"  # in the folder of fetched packages: a module and its version on each line
CANNOT_INSTALL = (
    "Nothing can be installed from in here. The user can add a library with --with NAME, "
    "/install NAME in the chat, or Sandbox(packages=[...])."
)
_NAMES = """
    numpy pandas matplotlib openpyxl scipy sympy sklearn statsmodels seaborn networkx polars pyarrow duckdb
    PIL xlrd xlsxwriter docx pypdf pdfplumber bs4 lxml yaml jieba tabulate dateutil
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
_ADDED_FOLDERS: list[str] = []


def add_folders(folders: Sequence[str]) -> None:
    """Puts folders on `sys.path`, after the standard library and before an image's own packages."""
    later = [entry.endswith(("site-packages", "dist-packages")) for entry in sys.path]
    place = [*later, True].index(True)
    sys.path[place:place] = folders


def enter_venv(venv: str, added: Sequence[str]) -> None:
    """Has programs start from a virtual environment. Its packages stay off this process's `sys.path`.

    The standard library tries some imports that may fail, and a package that had such a name would run here.
    """
    os.environ["PATH"] = f"{venv}/bin:{os.environ.get('PATH', os.defpath)}"
    sys.executable = f"{venv}/bin/python3"
    _ADDED_FOLDERS[:] = added


def installed(folders: Sequence[str]) -> dict[str, str]:
    """Returns the version of each distribution in the folders."""
    # From the folders' names: importlib.metadata takes longer to import than a sandbox to start.
    recorded: dict[str, str] = {}
    for folder in filter(os.path.isdir, folders):
        for entry in os.listdir(folder):
            if entry.endswith((".dist-info", ".egg-info")):
                name, _, rest = entry.rpartition(".")[0].partition("-")
                recorded.setdefault(name.lower(), rest.partition("-")[0])
    return recorded


def versions() -> dict[str, str]:
    """Returns the version of each library that is present, by import name, or "" if it has no record."""
    folders = [*_ADDED_FOLDERS, *_SEARCH_PATH]
    recorded = installed(folders)
    present = (name for name in LIBRARIES if PathFinder.find_spec(name, folders))
    found = {name: recorded.get(_INSTALLED_AS.get(name, name), "") for name in present}
    for path in filter(os.path.exists, (f"{folder}/{ADDED}" for folder in folders)):
        with open(path, encoding="utf-8") as lines:
            found.update(line.strip().partition(" ")[::2] for line in lines)
    return dict(sorted(found.items()))
