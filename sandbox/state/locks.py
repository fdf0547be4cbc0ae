"""The two kinds of lock in a store. The kernel lets go of each when its process dies.

A thread takes its sandbox's turn first, then a conversation's lock, then the store's. Under the store's lock
it may only try a conversation's, and never wait for it. host/turns.py gives the whole order.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ..errors import SandboxBusy

_POLL_SECONDS = 0.002


class StoreLock:
    """The whole store's lock, held briefly so that no block is collected between being found and pinned."""

    def __init__(self, store_folder: Path) -> None:
        self._path = store_folder / "locks" / "store"
        self._by_process: dict[int, tuple[threading.RLock, BaseFileLock]] = {}  # a fork needs its own

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if (pid := os.getpid()) not in self._by_process:
            made = FileLock(self._path, mode=0o600, thread_local=False)
            self._by_process.setdefault(pid, (threading.RLock(), made))
        ours, shared = self._by_process[pid]
        with (
            ours,
            shared.acquire(poll_interval=_POLL_SECONDS),
        ):  # threads wait in line, so that only one polls
            yield


class ConversationLock:
    """The lock of whoever changes a conversation. The threads that share this object share the lock."""

    def __init__(self, folder: Path, store_lock: StoreLock) -> None:
        self._folder = folder
        self._store_lock = store_lock
        path = folder.parent.parent / "locks" / folder.name
        self._lock = FileLock(path, timeout=0, mode=0o600, thread_local=False)
        self._counting = threading.Lock()

    def acquire(self, seconds: float = 0) -> None:
        """Takes the lock.

        Each call needs its `release`. Raises SandboxBusy if another holder stays for that long.
        """
        with contextlib.suppress(Timeout), self._counting:
            self._lock.acquire(timeout=seconds, poll_interval=10 * _POLL_SECONDS)
            return
        # `is_taken` has to take the lock for a moment, and does so only under the store's.
        with contextlib.suppress(Timeout), self._store_lock.held(), self._counting:
            self._lock.acquire()
            return
        raise SandboxBusy("Another worker is advancing this conversation. Try again later.")

    def release(self) -> None:
        with self._counting:
            if self._lock.lock_counter == 1 and not self._folder.exists():
                # Safe for the holder, as filelock does not count a lock that it wins on a removed file.
                with contextlib.suppress(OSError):
                    os.unlink(self._lock.lock_file)
            self._lock.release()

    def is_taken(self) -> bool:
        """Says whether another holder has it. Asking never keeps anybody from getting it."""
        with self._store_lock.held():
            try:
                self.acquire()
            except SandboxBusy:
                return True
            self.release()
            return False
