"""Writes the snippet that does what a `python ...` command would do.

It holds the program's whole text, so that this is what a person approves and the audit log keeps.
"""

import inspect
from collections.abc import Callable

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
            source = text if command.path else command.code
            if command.is_script:
                return _calling(_run_script, [box.workspace, folder, command.argv], source)
            return _calling(_run_code, [folder, command.argv], source)
    return None


def _calling(runner: Callable[..., None], arguments: list[object], source: str) -> str:
    """Writes code that defines the runner, calls it, and leaves no variable behind."""
    name = runner.__name__
    parameters = ", ".join(inspect.signature(runner).parameters)  # with no types, for the reason below
    body = inspect.getsource(runner).partition("\n")[2]
    given = ", ".join(map(repr, arguments))
    return f"def {name}({parameters}):\n{body}\nglobals().pop({name!r})({given},\n{_literal(source)})"


def _literal(text: str) -> str:
    """Writes a string so that it reads as the code that it holds."""
    text = text.removesuffix("\n") + "\n"
    for quotes in ("'''", '"""'):
        if quotes not in text and "\r" not in text and "\0" not in text:
            return f"r{quotes}{text}{quotes}"
    return "\n".join(map(repr, text.splitlines(keepends=True)))


# These three run in the sandbox. The runners are among the session's variables, so they use no builtin that a
# model is likely to have named a variable after, such as `type`, `list` or `vars`.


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


def _run_script(workspace: str, folder: str, argv: list[str], source: str) -> None:
    import contextlib
    import os
    import sys
    import types

    main = types.ModuleType("__main__")
    main.__file__ = os.path.normpath(os.path.join(folder, argv[0]))
    home = os.path.dirname(os.path.realpath(main.__file__))

    def take_own_modules() -> "dict[str, types.ModuleType]":
        own = {}
        for name, module in sys.modules.copy().items():
            names = getattr(module, "__dict__", {})
            paths = [names["__file__"]] if names.get("__file__") else names.get("__path__") or []
            places = f"{workspace}/", f"{home}/{name.split('.')[0]}"
            for path in paths:
                if f"{path}".startswith(places) and "site-packages" not in f"{path}":
                    own[name] = module
        for name in own:
            del sys.modules[name]
        return own

    before = sys.argv, sys.path, sys.modules["__main__"]
    set_aside = take_own_modules()  # a script reads them as their files are now
    try:
        sys.argv, sys.path, sys.modules["__main__"] = argv, [home, *sys.path], main
        with contextlib.chdir(folder):
            exec(compile(source, main.__file__, "exec"), main.__dict__)
    finally:
        sys.argv, sys.path, sys.modules["__main__"] = before
        take_own_modules()
        sys.modules.update(set_aside)
