"""The libraries that a model is told of: the well-known ones, and those that the user added."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder

ADDED = ".sandcell-added"  # in the folder of fetched packages: a module and its version on each line
NOTES = ".sandcell-notes"  # beside it: on each line, one way in which they are not what was asked for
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
_VENV_PATHS: dict[str, str] = {}  # from PATH as the guest got it, to that with its virtual environment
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
    plain = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = _VENV_PATHS[plain] = f"{venv}/bin:{plain}"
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
    return {
        name: ":".join(filter(None, [_without_live(environment.get(name, "")), last]))
        for name, last in wanted.items()
    }


def without_packages(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without what leads to added packages, which lie elsewhere in another guest."""
    found = dict(environment)
    for name in {"PATH", "PYTHONPATH"} & found.keys():
        found[name] = _without_live(found[name])
        if environment[name] and not found[name]:
            del found[name]
    for plain, extended in _VENV_PATHS.items() if "PATH" in found else ():
        found["PATH"] = found["PATH"].replace(extended, plain)
    return found


def with_venv(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns what `without_packages` gave, with this guest's virtual environment on PATH."""
    found = dict(environment)
    for plain, extended in _VENV_PATHS.items() if "PATH" in found else ():
        found["PATH"] = found["PATH"].replace(extended, plain).replace(plain, extended, 1)
    return found


def _without_live(folders: str) -> str:
    return ":".join(each for each in folders.split(":") if not each.endswith((LIVE, f"{LIVE}/bin")))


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
