"""A pool's sandboxes, and the threads that start them. They do not hold the Pool, so it can be dropped."""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from . import backends, forks, interrupts
from .box import Sandbox
from .errors import CannotStart, PoolExhausted, SandboxClosed, SandboxError, class_named, public_name

_STARTERS = 4
_PING_SECONDS = 1  # Ray takes far longer to report a lost machine
_HEAD_START = 0.05  # a new sandbox's first call goes before the work of replacing it
_QUICK_RETRIES = (0.1, 1)  # seconds; a taker is told of a failure only after these
_FIRST_REST = 0.5  # seconds between later tries, while nobody waits
_LONGEST_REST = 8
_EXIT_SECONDS = 5
_log = logging.getLogger("sandcell")


class Reserve:
    """Keeps `size` of what `start` makes, with at most `most` alive. A fork of the host starts its own."""

    def __init__(self, start: Callable[[], Sandbox], size: int, most: int) -> None:
        self._start = start
        self._size = size
        self._max_alive = most
        self._closed = False
        self._begin_empty()
        forks.renew_in_children(self)

    @property
    def is_exhausted(self) -> bool:
        return not self.warm and not self._starting and self._alive >= self._max_alive

    def add(self, box: Sandbox) -> None:
        with self._changed:
            self._alive += 1
            self._keep_warm(box)

    def fill(self) -> None:
        """Starts the threads, unless this process has them."""
        with self._changed:
            if self._starters or self._closed:
                return
            atexit.register(self._stop_starting, _EXIT_SECONDS)  # or one could leave a container half made
            with interrupts.held_back():
                for _ in range(min(self._size, _STARTERS)):
                    thread = threading.Thread(target=self._refill, name="sandcell-pool", daemon=True)
                    thread.start()
                    self._starters.append(thread)

    def take(self, timeout: float | None) -> Sandbox:
        """Takes a sandbox that is alive. Raises as `Pool.take` does."""
        while True:
            with self._changed:
                self._await_one(timeout)
                self._taken.add(box := self.warm.popleft())
                self._changed.notify_all()
            if box.core.connection.is_alive(_PING_SECONDS):
                return box
            box.close()  # it died while it waited, so nothing is lost by taking another

    def close(self) -> None:
        """Closes every sandbox, and then raises what any of them raised."""
        with contextlib.ExitStack() as closing:
            closing.callback(self.abandon)
            self._stop_starting(0)
            for box in list(self._taken):
                closing.callback(box.close)
            self._stop_starting(None)  # Ctrl-C may end this wait

    def abandon(self) -> None:
        """Closes all but the taken ones. It waits for no thread, as the collector may call it on any."""
        self._stop_starting(0)
        atexit.unregister(self._stop_starting)
        with contextlib.ExitStack() as closing:
            closing.callback(backends.end_unused_templates)
            with self._changed:
                while self.warm:
                    closing.callback(self.warm.pop().close)

    def after_fork(self) -> None:
        self._begin_empty()

    def _begin_empty(self) -> None:
        self._changed = threading.Condition()
        self.warm: deque[Sandbox] = deque()
        self._taken: weakref.WeakSet[Sandbox] = weakref.WeakSet()
        self._starters: list[threading.Thread] = []
        self._alive = self._starting = self._takers = 0
        self._failure: Exception | None = None  # for a taker who is waiting
        self._rest_seconds = self._rests_until = 0.0

    def _stop_starting(self, wait_seconds: float | None) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._starters:
            if thread is not threading.current_thread():
                thread.join(wait_seconds)

    def _await_one(self, timeout: float | None) -> None:
        self._takers += 1
        try:
            if not self.warm:
                self._changed.notify_all()  # which ends a rest
            if not self._changed.wait_for(lambda: self.warm or self._closed or self._failure, timeout):
                raise PoolExhausted(f"No sandbox was free in {timeout} s. Close some, or raise most.")
            if self._closed:
                raise SandboxClosed("The pool is closed.")
            if not self.warm:
                failure = self._failure
                assert failure
                self._failure = None
                raise class_named(public_name(failure), CannotStart)(str(failure)) from failure
        finally:
            self._takers -= 1
            if not self._takers:
                self._failure = None

    def _keep_warm(self, box: Sandbox) -> None:
        box.core.on_close.append(weakref.finalize(box, self._release, os.getpid()))
        self.warm.append(box)

    def _release(self, owner: int) -> None:
        if os.getpid() == owner:
            with self._changed:
                self._alive -= 1
                self._changed.notify_all()

    def _refill(self) -> None:
        while self._claim_a_place():
            try:
                box = self._start_or_try_again()
            except Exception as error:
                self._note_failure(error)
            else:
                self._note_success(box)
                del box  # or a taker could not drop it

    def _claim_a_place(self) -> bool:
        """Waits until one more sandbox is wanted. Returns False once the pool is closed."""
        with self._changed:
            while not self._closed:
                rest = 0 if self._takers else self._rests_until - time.monotonic()
                is_short = len(self.warm) + self._starting < self._size and self._alive < self._max_alive
                if is_short and rest <= 0:
                    self._starting += 1
                    self._alive += 1
                    self._changed.wait_for(lambda: self._closed or not self.warm, _HEAD_START)
                    break
                self._changed.wait(rest if is_short else None)
            return not self._closed

    def _start_or_try_again(self) -> Sandbox:
        for pause in _QUICK_RETRIES:  # a node may have died under it; nothing of a user's has run yet
            with contextlib.suppress(SandboxError):
                return self._start()
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, pause):
                    raise SandboxClosed("The pool is closed.")
        return self._start()

    def _note_success(self, box: Sandbox) -> None:
        with self._changed:
            self._starting -= 1
            self._rest_seconds = self._rests_until = 0
            self._failure = None
            self._changed.notify_all()
            if not self._closed:
                return self._keep_warm(box)
        box.close()

    def _note_failure(self, error: Exception) -> None:
        with self._changed:
            self._starting -= 1
            self._alive -= 1
            is_news = not (self._rest_seconds or self._closed)
            if time.monotonic() >= self._rests_until:  # threads that fail together count once
                self._rest_seconds = min(max(2 * self._rest_seconds, _FIRST_REST), _LONGEST_REST)
                self._rests_until = time.monotonic() + self._rest_seconds
            if self._takers:
                self._failure = error
            self._changed.notify_all()
        if is_news:
            _log.warning("A pool cannot start a sandbox, and keeps trying. %s", error)
