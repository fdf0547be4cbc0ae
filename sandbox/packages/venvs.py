"""Lays out a virtual environment around a folder of packages, for the programs that a sandbox starts.

So they find the packages whatever PYTHONPATH holds. This file also runs in a container, by itself, to make an
image's layer: it imports only the standard library, and runs nothing of the packages'.
"""

import os
import re
import shlex
import sys
import sysconfig

FORMAT = 3  # raise it with any change of the layout, as environments are cached
OWN = "project"  # the folder, in an environment, of what a project installs of itself
_SYSTEM_PROGRAMS = ("/bin", "/usr/bin", "/usr/local/bin")
# Both sh and Python can read this. A `#!` line could hold neither a space nor a long path.
_SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from {module} import {first}
if __name__ == "__main__":
    sys.exit({function}())
"""
# Runs as each Python starts.
_STARTUP = """import os, site, sys, time
from _frozen_importlib_external import SourceFileLoader

# What was installed while the sandbox ran, should a command have set PYTHONPATH anew.
if os.path.isdir(live := os.environ.get("TMPDIR", "/tmp") + "/.sandcell-packages") and live not in sys.path:
    sys.path.append(live)
for folder in {folders!a}:
    site.addsitedir(folder)
workspace = os.environ.get("SANDCELL_WORKSPACE", "/workspace")
sys.path += [os.path.normpath(os.path.join(workspace, path)) for path in {paths!a}]

# Bytecode is checked by the source's size and its time in whole seconds, so it could hide a quick edit.
def set_data(loader, *arguments, write=SourceFileLoader.set_data, **options):
    path = getattr(loader, "path", "")
    if not (os.path.exists(path) and time.time() - os.path.getmtime(path) < 1.5):
        write(loader, *arguments, **options)

SourceFileLoader.set_data = set_data
"""


def create(
    folder: str, final: str, library: str, bases: list[str], files: dict[str, str], paths: list[str]
) -> None:
    """Fills `folder`, for the Python that runs this. Raises OSError.

    Args:
        final: where the folder will be when it is used.
        bases: the folders of packages that come after `library`.
        files: the text of each file that a project installs.
        paths: the folders of the workspace that it is imported from.
    """
    os.makedirs(f"{folder}/{OWN}")
    for name, text in files.items():
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise OSError(0, f"a project would install {name[:100]!r}")
        _write(f"{folder}/{OWN}/{name}", text)
    home = os.path.dirname(getattr(sys, "_base_executable", sys.executable))
    _write(f"{folder}/pyvenv.cfg", f"home = {home}\ninclude-system-site-packages = false\n")
    site_packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    startup = _STARTUP.format(folders=[f"{final}/{OWN}", library, *bases], paths=paths)
    _write(f"{site_packages}/_sandcell_startup.py", startup)
    _write(f"{site_packages}/sandcell.pth", "import _sandcell_startup\n")

    os.mkdir(f"{folder}/bin")
    for name in "python", "python3", f"python3.{sys.version_info.minor}":
        os.symlink(os.path.realpath(sys.executable), f"{folder}/bin/{name}")
    python = shlex.quote(f"{final}/bin/python3")
    for place, used_as in (f"{folder}/{OWN}", f"{final}/{OWN}"), (library, library):
        _add_entry_points(f"{folder}/bin", place, python)
        _add_other_programs(f"{folder}/bin", f"{place}/bin", f"{used_as}/bin", python)
    for place in bases:
        _add_entry_points(f"{folder}/bin", place, python)


def _add_entry_points(programs: str, place: str, python: str) -> None:
    from importlib import metadata

    for distribution in metadata.distributions(path=[place]):
        try:
            entries = distribution.entry_points.select(group="console_scripts")
        except (ValueError, TypeError):  # its file is malformed
            continue
        for entry in entries:
            target = re.match(r"([\w.]+) *: *((\w+)[\w.]*)", entry.value)
            if target and _is_free(programs, entry.name):
                text = _SCRIPT.format(python=python, module=target[1], function=target[2], first=target[3])
                _write(f"{programs}/{entry.name}", text)


def _add_other_programs(programs: str, place: str, used_as: str, python: str) -> None:
    for name in os.listdir(place) if os.path.isdir(place) else ():
        if not (os.path.isfile(f"{place}/{name}") and _is_free(programs, name)):
            continue
        if _is_python_script(f"{place}/{name}"):
            _write(
                f"{programs}/{name}", f'#!/bin/sh\nexec {python} {shlex.quote(f"{used_as}/{name}")} "$@"\n'
            )
        else:
            os.symlink(f"{used_as}/{name}", f"{programs}/{name}")


def _is_free(programs: str, name: str) -> bool:
    """A policy that allows `ls` means the system's, so no package may take such a name."""
    if not re.fullmatch(r"\w[\w.+-]{0,100}", name) or os.path.lexists(f"{programs}/{name}"):
        return False
    paths = (f"{folder}/{name}" for folder in _SYSTEM_PROGRAMS)
    return all(_is_python_script(path) for path in paths if os.path.exists(path))


def _is_python_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return re.match(rb"#!(.*python|/bin/sh\n'''exec')", file.read(200)) is not None


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(text)
    os.chmod(path, 0o755)
