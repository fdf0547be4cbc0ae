"""Holds Ctrl-C back from work that must not stop half way."""

import _signal  # type: ignore[import-not-found]  # `signal` tries an enum on each handler, which is slow
import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator

# For starting or ending a sandbox: time enough for either, and little to wait if one hangs.
BRIEFLY = 3.0
# Programs raise from handlers of these: for a timeout, to shut down, or at a task's soft time limit.
_RAISING = [
    number for name in ("SIGINT", "SIGALRM", "SIGTERM", "SIGUSR1") if (number := vars(_signal).get(name))
]


@contextlib.contextmanager
def held_back(max_seconds: float | None = None) -> Iterator[None]:
    """Lets Ctrl-C act when the block ends. With `max_seconds`, also after so long, or at a second press."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = _signal.getsignal(_signal.SIGINT) if is_main else None
    if not callable(handler) or (max_seconds and hasattr(handler, "is_ours")):  # the outer block decides
        yield
        return
    pressed: list[tuple[object, ...]] = []
    unfinished = _thread.allocate_lock()

    def hear(*event: object) -> None:
        if max_seconds and pressed:
            pressed.clear()
            handler(*event)
            return
        pressed.append(event)
        if max_seconds and unfinished.acquire(blocking=False):
            _thread.start_new_thread(press_again, (max_seconds,))

    def press_again(seconds: float) -> None:
        if not unfinished.acquire(timeout=seconds) and pressed:
            _press()

    vars(hear)["is_ours"] = True
    try:
        _signal.signal(_signal.SIGINT, hear)
        yield
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if unfinished.locked():
            unfinished.release()
        if pressed:
            handler(*pressed[0])


@contextlib.contextmanager
def handlers_held_back() -> Iterator[None]:
    """Lets Ctrl-C, and the program's own handlers that may raise, act when the block ends."""
    numbers = _RAISING if threading.current_thread() is threading.main_thread() else []
    handlers = {number: handler for number in numbers if callable(handler := _signal.getsignal(number))}
    heard: dict[int, object] = {}  # the frame that each signal came in
    try:
        for number in handlers:
            _signal.signal(number, heard.setdefault)
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in heard.items():
            handlers[number](number, frame)


def _press() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # which also ends a system call's wait
        _signal.pthread_kill(threading.main_thread().ident, _signal.SIGINT)
