"""Names what is going on in the session, which neither a saved state nor a checkpoint can hold."""

import _signal  # type: ignore[import-not-found]
import _thread
import sys
from types import FrameType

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
    if any(_signal.getitimer(timer)[0] for timer in (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL)):
        found.append("a timer that was to send a signal")
    return found


def _count_threads() -> int:
    """Counts the other threads, but for libraries' idle workers."""
    frames = [frame for thread, frame in sys._current_frames().items() if thread != _thread.get_ident()]
    return sum(not _is_idle_worker(frame) for frame in frames)


def _is_idle_worker(innermost: FrameType) -> bool:
    modules = []
    frame: FrameType | None = innermost
    while frame:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    is_a_librarys = any(not module.startswith(("threading", "queue")) for module in modules)  # not a Timer
    is_waiting = (
        innermost.f_code.co_name != "run"
        or innermost.f_globals.get("__name__") != "concurrent.futures.thread"
    )
    return is_a_librarys and is_waiting and all(module.startswith(_IDLE_WORKERS) for module in modules)
