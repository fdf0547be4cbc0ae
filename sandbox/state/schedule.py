"""Decides when a stored session is saved, and saves it on a thread of its own."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from .. import forks
from ..host.mutations import Mutation

_DELAY = 0.5  # seconds from a change to its save, so that a burst of changes is saved once
_IN_TIME = 1.6  # seconds by which a change should be stored, with some to spare of the promised two
_FIRST_RETRY = 0.5
_LAST_RETRY = 5
# A save cannot start while a call runs, and a call may be long. So it goes ahead of the next call, for as
# long as that costs the caller no more than this share of the time, beyond an allowance.
_SHARE = 0.03
_ALLOWANCE = 0.2
_EXIT_CHECK = 0.2
_PLACE_SECONDS = 0.5


class _Places:
    """Lets a few of a process's sessions save behind their callers at a time, so that calls keep the rest.

    A save holds its place only for a moment, or one that is slow would keep all the others waiting.
    """

    def __init__(self) -> None:
        self.after_fork()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        self._free = threading.Semaphore(max(1, (os.cpu_count() or 1) // 2))

    def is_one_free(self) -> bool:
        if is_free := self._free.acquire(blocking=False):
            self._free.release()
        return is_free

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        free = self._free
        once = threading.Lock()

        def give_back() -> None:
            if once.acquire(blocking=False):
                free.release()

        free.acquire()
        timer = threading.Timer(_PLACE_SECONDS, give_back)
        timer.daemon = True
        try:
            with contextlib.suppress(RuntimeError):  # no thread starts once the program is ending
                timer.start()
            yield
        finally:
            timer.cancel()
            give_back()


_places = _Places()


class Schedule:
    """Calls `save` when it is due, on a thread that lives only while a save is awaited.

    With `finishes_at_exit`, the end of the program waits for one last try.
    """

    def __init__(self, save: Callable[[], None], finishes_at_exit: bool) -> None:
        self._save = save
        self._finishes_at_exit = finishes_at_exit
        self._changed = threading.Condition()
        self._due: float | None = None
        self._has_thread = False
        self._retry_seconds = self._last_seconds = 0.0
        self._allowance = _ALLOWANCE
        self._allowance_at = time.monotonic()
        self._caller_waits = False
        self._has_place = False  # so the thread now waits only for the sandbox

    @property
    def is_failing(self) -> bool:
        return self._retry_seconds > 0

    def is_due(self) -> bool:
        due = self._due
        return due is not None and (time.monotonic() >= due or self._is_exiting())

    def goes_first(self, change: Mutation) -> bool:
        """Says whether the caller should save earlier changes before it makes this one."""
        if change.kind == "part":
            return False
        if self._has_place and self.is_due():
            return True
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._allowance_at) * _SHARE, _ALLOWANCE)
        self._allowance_at = now
        is_wanted = change.kind == "call" and self._finishes_at_exit and not self.is_failing
        self._caller_waits = is_wanted and self._allowance > 0 and _places.is_one_free()
        return self._caller_waits

    def note_change(self, postpone: bool = False) -> None:
        # A slow save starts as late as lets it end in time, but always leaves its caller half of the time.
        cost = self._last_seconds
        due = time.monotonic() + max(_DELAY, cost, min(_IN_TIME - cost, 4 * cost))
        if self._due is None or postpone or due < self._due:
            self._set(due)

    def note_save(self, seconds: float) -> None:
        if self._caller_waits:
            self._allowance -= seconds
        self._retry_seconds = 0
        self._last_seconds = seconds
        self._caller_waits = False

    def note_failure(self, seconds: float) -> None:
        longest = max(_LAST_RETRY, seconds / _SHARE)
        self._retry_seconds = min(max(2 * self._retry_seconds, _FIRST_RETRY), longest)
        self._last_seconds = seconds
        self._set(None if self._is_exiting() else time.monotonic() + self._retry_seconds)

    def save_now(self) -> None:
        self._set(time.monotonic())

    def cancel(self) -> None:
        self._set(None)

    def wait(self, seconds: float | None) -> None:
        """Waits until no save is due."""
        with self._changed:
            self._changed.wait_for(lambda: not self.is_due(), seconds)

    def _is_exiting(self) -> bool:
        return self._finishes_at_exit and not threading.main_thread().is_alive()

    def _set(self, due: float | None) -> None:
        with self._changed:
            self._due = due
            self._changed.notify_all()
            if due is None or self._has_thread:
                return
            self._has_thread = True
        if self._is_exiting():  # no new thread would be waited for
            self._run()
        else:
            threading.Thread(
                target=self._run, name="sandcell-save", daemon=not self._finishes_at_exit
            ).start()

    def _run(self) -> None:
        while self._await_due():
            try:
                with _places.taken():
                    self._has_place = True
                    self._save()
            except BaseException:
                with self._changed:
                    self._has_thread = False
                    self._due = None
                    self._changed.notify_all()
                raise
            finally:
                self._has_place = False

    def _await_due(self) -> bool:
        """Returns False, as the thread's last act, once no save is awaited."""
        with self._changed:
            while self._due is not None and not self.is_due():
                self._changed.wait(min(self._due - time.monotonic(), _EXIT_CHECK))
            self._has_thread = self._due is not None
            return self._has_thread
