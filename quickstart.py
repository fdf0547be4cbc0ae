#!/usr/bin/env python3
"""Sets Sandcell up in .venv beside this file, then runs it.

python3 quickstart.py ask "question"    or any other sandcell command
python3 quickstart.py test              with any options of pytest's
"""

import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / ("python.exe" if os.name == "nt" else "python"))


def install(extras: str) -> None:
    stamp = ENVIRONMENT / f"installed-{extras}"
    wanted = (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing Sandcell[{extras}] into {ENVIRONMENT}; this is done once.", file=sys.stderr)
    # Debian splits Python up, and may have either of these without the other.
    own_pip = importlib.util.find_spec("ensurepip") is not None
    if not own_pip and not importlib.util.find_spec("pip"):
        sys.exit("This Python has no pip. On Debian or Ubuntu: sudo apt install python3-venv")
    venv.create(ENVIRONMENT, with_pip=own_pip, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip"] if own_pip else [sys.executable, "-m", "pip", "--python", PYTHON]
    if subprocess.call(
        [*pip, "install", "--quiet", "--editable", f".[{extras}]"], cwd=ROOT, stdout=sys.stderr
    ):
        sys.exit("The installation failed; pip's reason is above.")
    stamp.write_bytes(wanted)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file is what an older Python meets first
        sys.exit("Sandcell needs Python 3.11 or later.")
    if arguments[:1] == ["test"]:
        install("test")
        os.chdir(ROOT)
        command = [PYTHON, "-m", "pytest", "--numprocesses=3", "--dist=worksteal", *arguments[1:]]
    else:
        install("local,data")
        command = [str(PROGRAMS / "sandcell"), *arguments]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
