"""Names what is going on in the session, which neither a saved state nor a checkpoint can hold."""

import _signal  # type: ignore[import-not-found]
import _thread
import sys
from types import FrameType
from typing import Any

# Threads that run only these modules' code wait for work, and their libraries start new ones on need.
_IDLE_WORKERS = (
    __name__.partition(".")[0],  # the guest's own
    "threading",
    "queue",
    "selectors",
    "concurrent.futures",
    "multiprocessing",
    "joblib",
    "tqdm",
)


def describe() -> list[str]:
    """Names the threads and timers that are running. Call it in the session's own process."""
    count = _count_threads()
    found = [f"{count} running threads" if count > 1 else "a running thread"] if count else []
    timers = _signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF
    if any(_signal.getitimer(timer)[0] for timer in timers):
        found.append("a timer that was to send a signal")
    return found


def describe_loop(loop: Any) -> list[str]:
    """Names what is pending in an event loop: its tasks, or else whatever else it waits for."""
    if count := len(sys.modules["asyncio"].all_tasks(loop)):
        return [f"{count} pending asyncio tasks" if count > 1 else "a pending asyncio task"]
    # asyncio has no public way to ask, and another library's loop has neither attribute.
    if any(not timer.cancelled() for timer in getattr(loop, "_scheduled", ())):
        return ["a pending asyncio timer"]
    selector = getattr(loop, "_selector", None)
    has_sockets = selector and len(selector.get_map()) > 1  # one is the loop's own
    return ["an asyncio server or connection"] if has_sockets else []


def _count_threads() -> int:
    """Counts the other threads, but for libraries' idle workers."""
    frames = [frame for thread, frame in sys._current_frames().items() if thread != _thread.get_ident()]
    return sum(not _is_idle_worker(frame) for frame in frames)


def _is_idle_worker(innermost: FrameType) -> bool:
    modules = []
    frame: FrameType | None = innermost
    while frame:
        if _has_work(frame):
            return False
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    is_a_librarys = any(not module.startswith(("threading", "queue")) for module in modules)  # not a Timer
    return is_a_librarys and all(module.startswith(_IDLE_WORKERS) for module in modules)


def _has_work(frame: FrameType) -> bool:
    """Whether this is a pool's frame with work in hand. The work may have no frame, or be in a process."""
    match frame.f_globals.get("__name__"), frame.f_code.co_name:
        case "concurrent.futures.thread", "run":
            return True
        case "multiprocessing.pool", "worker":
            return frame.f_locals.get("func") is not None
        case "joblib.externals.loky.process_executor", "run":
            return bool(getattr(frame.f_locals.get("self"), "pending_work_items", None))
    return False
