"""Writes the snippet that does what a `python ...` command would do.

It holds the program's whole text, so that this is what a person approves and the audit log keeps.
"""

import inspect
import textwrap

from sandbox import Sandbox
from sandbox.host.terminal_folder import terminal_folder

from .stray_python import PythonCommand

_MAX_SCRIPT_BYTES = 200_000


def snippet_for(command: PythonCommand, box: Sandbox) -> str | None:
    """Returns None if a folder or the file is not there to be used."""
    folders = [terminal_folder(box.core.connection), *command.folders]
    if folders == ["."] and not command.path and not command.argv[1:] and "argv" not in command.code:
        return command.code
    try:
        found = box.call_isolated(_locate, box.workspace, folders, command.path, _MAX_SCRIPT_BYTES)
    except OSError:
        return None
    match found:
        case [str(folder), str(text)]:
            runner = _run_script if command.is_script else _run_code
            call = f"globals().pop({runner.__name__!r})({folder!r}, {command.argv!r},"
            source = _literal(text if command.path else command.code)
            return f"{textwrap.dedent(inspect.getsource(runner))}\n{call}\n{source})"
    return None


def _literal(text: str) -> str:
    """Writes a string so that it reads as the code that it holds."""
    text = text.removesuffix("\n") + "\n"
    for quotes in ("'''", '"""'):
        if quotes not in text and "\r" not in text and "\0" not in text:
            return f"r{quotes}{text}{quotes}"
    return "\n".join(map(repr, text.splitlines(keepends=True)))


# These three run in the sandbox.


def _locate(workspace: str, folders: list[str], path: str, max_bytes: int) -> list[str] | None:
    """Returns the folder in which the `cd`s end, and the file's text."""
    import os
    import tokenize

    folder = workspace
    for step in folders:
        folder = os.path.normpath(os.path.join(folder, step))
        roots = (f"{workspace}/", f"{os.environ['TMPDIR']}/")
        if not (os.path.isdir(folder) and f"{folder}/".startswith(roots)):
            return None
    if not path:
        return [folder, ""]
    path = os.path.join(folder, path)
    if not os.path.isfile(path) or os.path.getsize(path) > max_bytes:
        return None
    with tokenize.open(path) as file:
        return [folder, file.read()]


def _run_code(folder: str, argv: list[str], source: str) -> None:
    import contextlib
    import sys

    before = sys.argv
    try:
        sys.argv = argv
        with contextlib.chdir(folder):
            exec(compile(source, "<snippet>", "exec"), globals())
    finally:
        sys.argv = before


def _run_script(folder: str, argv: list[str], source: str) -> None:
    import contextlib
    import os
    import sys

    main = type(sys)("__main__")
    main.__file__ = os.path.normpath(os.path.join(folder, argv[0]))
    home = os.path.dirname(os.path.realpath(main.__file__))
    before = sys.argv, sys.path, sys.modules["__main__"]
    imported = set(sys.modules)
    try:
        sys.argv, sys.path, sys.modules["__main__"] = argv, [home, *sys.path], main
        with contextlib.chdir(folder):
            exec(compile(source, main.__file__, "exec"), vars(main))
    finally:
        sys.argv, sys.path, sys.modules["__main__"] = before
        for name in set(sys.modules) - imported:  # the next run reads the script's own modules anew
            if str(getattr(sys.modules[name], "__file__", "")).startswith(f"{home}/{name.split('.')[0]}"):
                del sys.modules[name]
