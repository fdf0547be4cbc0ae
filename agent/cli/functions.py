"""`--functions FILE.py`: the public functions of a user's file, which snippets may call."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from sandbox.host.functions import by_name, is_tool

from .report import CommandError


def from_files(paths: Iterable[str]) -> list[Any]:
    """Runs each file here, on the host, and returns their public functions. Raises CommandError."""
    functions = []
    for path in dict.fromkeys(Path(each).expanduser().resolve() for each in paths):
        if not (found := _public(_load(path), path)):
            raise CommandError(f"--functions: {path} defines no function whose name does not begin with _")
        functions += found
    try:
        by_name(functions)
    except ValueError as error:
        raise CommandError(f"--functions: {error}") from None
    return functions


@functools.cache
def _load(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise CommandError(f"--functions: cannot read {path}: {error.strerror}") from None
    # Under a name of its own, since `email.py` or `queue.py` must not take the place of Python's.
    module = ModuleType(f"sandcell_functions_{_load.cache_info().currsize}")
    module.__file__ = str(path)
    # Standard output may be carrying JSON or MCP.
    vars(module)["print"] = _print_to_stderr
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # for the modules beside it, but after all that Sandcell imports
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise CommandError(f"--functions: {place}: {type(error).__name__}: {error}") from None
    return module


def _print_to_stderr(*values: object, file: Any = None, **options: Any) -> None:
    print(*values, file=file or sys.stderr, **options)


def _public(module: ModuleType, path: Path) -> list[Any]:
    """Returns what `__all__` names, or else what the file defines. What it imports is not offered."""
    members = vars(module)
    if missing := [name for name in members.get("__all__", ()) if name not in members]:
        raise CommandError(f"--functions: the __all__ of {path} names {missing[0]!r}, which it lacks")
    names = members.get("__all__")
    if names is None:
        names = [name for name, it in members.items() if name[0] != "_" and _home_of(it) == module.__name__]
    offered = ((name, members[name]) for name in names)
    return [
        _named(name, it) for name, it in offered if is_tool(it) or (callable(it) and not inspect.isclass(it))
    ]


def _home_of(value: Any) -> str | None:
    if is_tool(value):
        value = getattr(value, "func", None) or getattr(value, "coroutine", None) or value
    elif not (inspect.isfunction(value) or hasattr(value, "__wrapped__")):
        return None
    return getattr(value, "__module__", None)


def _named(name: str, function: Any) -> Any:
    """Gives a lambda, a partial or an alias the name that the file has for it."""
    if is_tool(function) or getattr(function, "__name__", None) == name:
        return function

    def renamed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    functools.update_wrapper(renamed, function)
    renamed.__name__ = name
    return renamed
