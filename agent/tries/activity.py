"""Finds out whether a session has work going on, which a rewind would end."""

from sandbox import Sandbox
from sandbox.guest.boot import PACKAGE


def is_busy(box: Sandbox) -> bool:
    try:
        return bool(box.call_in_session(_has_threads_or_children, PACKAGE))
    except OSError:  # a snippet can break the session so that it cannot say
        return True


def _has_threads_or_children(package: str) -> bool:
    """Runs in the session."""
    import importlib
    import sys

    threading = sys.modules.get("threading")
    if threading and threading.active_count() > 1:
        activity = importlib.import_module(f"{package}.guest.interpreter.state.save.activity")
        if activity.count_threads():
            return True
    if importlib.import_module(f"{package}.guest.interpreter.commands.programs").has_running_program():
        return True
    processes = sys.modules.get("multiprocessing.process")
    children = processes.active_children() if processes else []
    return any(type(child).__name__ == "Process" for child in children)  # a library's pool starts anew
