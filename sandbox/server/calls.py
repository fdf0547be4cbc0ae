"""Decides when each token's calls may run, and remembers what each session is running."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..host.channel import TICK
from .refusals import TooMany

# With several tokens and no flag. A call may only be waiting, so this is well above the number of cores.
USUAL_TOKEN_CALLS = max(16, 4 * (os.cpu_count() or 1))
# Well within what Sandcell's client waits for a reply, after which it would give the session up.
_WAIT_SECONDS = 300
_HELPER_WAIT_SECONDS = 15
_TEXT_KEPT = 1000


class CurrentCall(NamedTuple):
    tool: str
    text: str  # its start
    since: float
    is_waiting: bool  # for one of its token's other calls to end


class CallQueue:
    """Lets the first few of one token's calls run, and has the rest wait in the order they came."""

    def __init__(self, max_running: Callable[[], int | None]) -> None:
        self._max_running = max_running
        self._lock = threading.Lock()
        self._running = 0
        self._waiting: deque[threading.Event] = deque()  # each is set when its call may run

    @contextlib.contextmanager
    def place(self, cancels: Sequence[threading.Event], seconds: float) -> Iterator[None]:
        """Waits on this thread for a place, or until one of `cancels` is set. Raises TooMany."""
        granted = threading.Event()
        deadline = time.monotonic() + seconds
        try:
            with self._lock:
                self._waiting.append(granted)
                self._grant()
            while not (granted.wait(TICK) or any(cancel.is_set() for cancel in cancels)):
                if time.monotonic() > deadline:
                    raise TooMany(
                        f"This token's other calls have kept this one waiting for {seconds} s "
                        "(--token-calls). It did not run."
                    )
            yield
        finally:
            with self._lock:
                if granted.is_set():
                    self._running -= 1
                else:
                    self._waiting.remove(granted)
                self._grant()

    def _grant(self) -> None:
        max_running = self._max_running()
        while self._waiting and (max_running is None or self._running < max_running):
            self._running += 1
            self._waiting.popleft().set()


class CallGate:
    """What each call of one session passes through. `check` raises if its token may run nothing now."""

    def __init__(self, queue: CallQueue, check: Callable[[], None]) -> None:
        self._queue = queue
        self._check = check
        self.current: CurrentCall | None = None

    @contextlib.contextmanager
    def admit(self, tool: str, text: str, cancels: Sequence[threading.Event]) -> Iterator[None]:
        """Waits until the call may run, or is cancelled. Raises RequestRefused."""
        self._check()
        self.current = call = CurrentCall(tool, text[:_TEXT_KEPT], time.time(), is_waiting=True)
        try:
            with self._queue.place(cancels, _HELPER_WAIT_SECONDS if tool == "helper" else _WAIT_SECONDS):
                self._check()
                self.current = call._replace(since=time.time(), is_waiting=False)
                yield
        finally:
            self.current = None
