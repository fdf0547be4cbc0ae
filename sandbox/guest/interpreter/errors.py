"""Turns what a snippet raised into a report that a model can act on."""

import errno
from typing import Any

from ...wire.messages import Clip, Finished, GuestConfig
from .questions import SandboxRefusal
from .rollback import handles
from .unpatched import deep_recursion, without_workspace

MISSING: dict[str, str] = {}  # the variables that a saved session could not bring, and why


def report(error: BaseException, config: GuestConfig) -> Finished:
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            code = int(error.code or 0) & 0xFF
            return Finished(status="error" if code else "ok", exit_code=code)
        text = _traceback(error, "").rpartition("SystemExit: ")[2]
        return Finished(status="error", exit_code=1, error=Clip.of(text, config.output_chars))
    name = error.name if isinstance(error, NameError) else None
    return Finished(
        status="denied"
        if isinstance(error, SandboxRefusal)
        else "out_of_memory"
        if isinstance(error, MemoryError)
        else "error",
        error=Clip.of(_traceback(error, config.workspace), config.output_chars),
        exception=type(error).__name__,
        exception_message=_message(error),
        undefined_name=name if isinstance(name, str) else None,
        hint=_hint(error, config.workspace),
    )


def _message(error: BaseException) -> str:
    try:
        return str(error)[:1000]
    except Exception:
        return ""


def _traceback(error: BaseException, workspace: str) -> str:
    try:
        return _formatted(error, workspace)
    except Exception:  # the snippet used up the open files, or broke what the traceback module needs
        return f"{type(error).__name__}: {error}"


def _formatted(error: BaseException, workspace: str) -> str:
    with without_workspace(), deep_recursion():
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
    for module in ("questions", "restricted.language", "restricted.guards"):
        text = text.replace(f"{__package__}.{module}.", "")
    return text.rstrip("\n")


def _hint(error: BaseException, workspace: str) -> str:
    from .advice import hint_for

    if advice := hint_for(error):
        return advice
    if isinstance(error, NameError) and error.name in MISSING:
        return f"{error.name} could not be brought back; make it again. {MISSING[error.name]}"
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    if isinstance(error, EOFError) and "reading a line" in message:
        return "Nobody can type here, so input() gets nothing. Put the value in the code."
    if handles.CLOSED and (
        "closed" in message or (isinstance(error, OSError) and error.errno == errno.EBADF)
    ):
        names = ", ".join(dict.fromkeys(path.removeprefix(f"{workspace}/") for path in handles.CLOSED[-5:]))
        return f"A rollback closed {names}, which the killed call had changed. Open it again."
    return ""
