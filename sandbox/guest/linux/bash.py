"""Runs a script that the host's policy has checked and rebuilt."""

import os
import signal
from typing import NoReturn

_PATH = os.environ.get("PATH", "")
_FOLDER_FD = 3
# On one line, so that bash's line numbers stay the script's.
# `whoami` and a bare `df` read files of the host's, which some backends close.
_PRELUDE = (
    'cd() { local from=$PWD; builtin cd "${@:-$WORKSPACE}" || return; '
    'case $PWD/ in "$WORKSPACE"/*|"$TMPDIR"/*) return; esac; builtin cd "$from"; '
    'echo "cd: $*: outside the workspace, $WORKSPACE" >&2; return 1; }; '
    'whoami() { command whoami "$@" 2>/dev/null || echo "$USER"; }; '
    'df() { if { : </proc/mounts; } 2>&-; then command df "$@"; else command df "$@" .; fi; }; '
)


def command_line(script: str, environment: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that run `script`. The caller's variables cannot swap a program."""
    found = (path for folder in _PATH.split(":") if os.path.exists(path := f"{folder}/bash"))
    clean = {name: value for name, value in environment.items() if not name.startswith("LD_")}
    # -p makes bash ignore BASH_ENV, inherited functions and shell options.
    return [next(found, "/bin/bash"), "-p", "-c", script, "bash"], {**clean, "PATH": _PATH}


def run(script: str, folder: str, workspace: str) -> NoReturn:
    """Becomes the shell. It reports the folder that it ends in on descriptor 3."""
    folder = folder if os.path.isdir(folder) else workspace
    os.chdir(folder)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    script = f"{_PRELUDE}trap 'printf %s \"$PWD\" >&{_FOLDER_FD}' EXIT; {{ {script}\n}} {_FOLDER_FD}>&-"
    arguments, environment = command_line(script, {**os.environ, "PWD": folder, "WORKSPACE": workspace})
    try:
        os.execve(arguments[0], arguments, environment)
    except OSError as error:
        os.write(2, f"The terminal needs bash, which cannot be started here: {error.strerror}\n".encode())
        os._exit(127)
