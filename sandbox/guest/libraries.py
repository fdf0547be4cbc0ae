"""The libraries that a model is told of: the well-known ones, and those that the user added."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder

ADDED = ".sandcell-added"  # in the folder of fetched packages: a module and its version on each line
LIVE = ".sandcell-packages"  # in the temporary folder: what was added while the sandbox ran
CANNOT_INSTALL = (
    "Nothing can be installed from in here. The user can add a library with --with NAME, "
    "/install NAME in the chat, or Sandbox(packages=[...])."
)
_NAMES = """
    numpy pandas matplotlib openpyxl scipy sympy sklearn statsmodels seaborn networkx polars pyarrow duckdb
    PIL xlrd xlsxwriter docx pypdf pdfplumber bs4 lxml yaml jieba tabulate dateutil
"""
LIBRARIES = _NAMES.split()
# All that a saved session can have a template import, in this order.
IN_TEMPLATES = (
    *("numpy", "numpy.random", "pandas", "scipy.stats", "sklearn", "statsmodels.api", "sympy", "networkx"),
    *("matplotlib.pyplot", "seaborn"),
)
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
_access = os.access  # a snippet may patch it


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


def live_folder(writable: Sequence[str]) -> str:
    return f"{writable[1]}/{LIVE}"


def enter_live(folder: str) -> None:
    """Has this process, and the programs that it starts, import from the live folder if there is one."""
    if _access(folder, os.F_OK):
        sys.path_importer_cache.pop(folder, None)
        if folder not in sys.path:
            add_folders([folder])
            os.environ.update(live_variables(folder, os.environ, with_programs=True))


def live_variables(folder: str, environment: Mapping[str, str], with_programs: bool) -> dict[str, str]:
    """Returns the variables that lead a program to the live folder, if there is one."""
    if not _access(folder, os.F_OK):
        return {}
    wanted = {"PYTHONPATH": folder, "PATH": f"{folder}/bin"} if with_programs else {"PYTHONPATH": folder}
    return {name: ":".join(filter(None, [environment.get(name), last])) for name, last in wanted.items()}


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
