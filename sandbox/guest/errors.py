"""Turns what a snippet raised into a report that a model can act on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from . import packages
from .desk import Refusal
from .frames import Message

ABANDONED: list[object] = []
_OWN_DEPTH = 10_000


@contextlib.contextmanager
def without_workspace() -> Iterator[None]:
    """For our own late imports, which a `token.py` among the user's files must not capture."""
    path, sys.path = sys.path, [entry for entry in sys.path if entry]
    try:
        yield
    finally:
        sys.path = path


@contextlib.contextmanager
def with_room() -> Iterator[None]:
    """For our own work, which a snippet's low recursion limit, or its long expression, must not stop."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _OWN_DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def report(error: BaseException, config: Message) -> Message:
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            code = int(error.code or 0) & 0xFF
            return {"status": "error" if code else "ok", "exit_code": code}
        return {
            "status": "error",
            "exit_code": 1,
            "error": _traceback(error, "").rpartition("SystemExit: ")[2],
        }
    status = "out_of_memory" if isinstance(error, MemoryError) else "error"
    return {
        "status": "denied" if isinstance(error, Refusal) else status,
        "error": _traceback(error, config["workspace"]),
        "hint": _hint(error, config),
        "exception": type(error).__name__,
        "undefined_name": error.name if isinstance(error, NameError) and type(error.name) is str else None,
    }


def _traceback(error: BaseException, workspace: str) -> str:
    try:
        return _formatted(error, workspace)
    except Exception:  # the snippet used up the open files, or broke what the traceback module needs
        return f"{type(error).__name__}: {error}"


def _formatted(error: BaseException, workspace: str) -> str:
    with without_workspace(), with_room():
        import traceback

        summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
        pending: list[Any] = [summary]
        while pending:
            each = pending.pop()
            each.stack[:] = [
                frame for frame in each.stack if frame.filename.startswith(("<snippet", workspace))
            ]
            pending += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
        text = "".join(summary.format())
    for module in ("desk", "language", "guards"):
        text = text.replace(f"{__package__}.{module}.", "")
    return text.rstrip("\n")


def _hint(error: BaseException, config: Message) -> str:
    if any(isinstance(each, ModuleNotFoundError) for each in (error, error.__cause__)):
        present = ", ".join(["the standard library", *packages.notable(config)])
        return f"Nothing can be installed here. Available: {present}."
    notebook_line = isinstance(error, SyntaxError) and (error.text or "").lstrip()[:1] in ("!", "%")
    if notebook_line or (isinstance(error, NameError) and error.name == "display"):
        return "This is plain Python, not a notebook: no !, % or display(), and nothing can be installed."
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    if isinstance(error, EOFError) and "reading a line" in message:
        return "Nobody can type here, so input() gets nothing. Put the value in the code."
    return ""
