"""Shares a named session among its users in this process, as it can be open in only one place at a time."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from sandbox import Sandbox, SandboxBusy, SandboxError, forks

_SWEEP_SECONDS = 10
_log = logging.getLogger("sandcell")


@dataclass
class _Session:
    lock: threading.Lock = field(default_factory=threading.Lock)  # held to open or close it
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    box: Sandbox | None = None
    options: object = None


class OpenSessions:
    """The sessions that are open. One that has no user left and no job is saved and closed within seconds."""

    def __init__(self) -> None:
        self.after_fork()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._sessions: dict[Hashable, _Session] = {}
        self._is_swept = False

    def open(self, key: Hashable, user: object, options: object, start: Callable[[], Sandbox]) -> Sandbox:
        """Returns the session's sandbox, which stays open while `user` lives.

        Raises:
            SandboxBusy: it is open with other options, which may allow more than these.
        """
        with self._lock:
            session = self._sessions.setdefault(key, _Session())
            session.users.add(user)
            if not self._is_swept:
                self._is_swept = True
                threading.Thread(target=self._keep_sweeping, name="sandcell-sweeper", daemon=True).start()
        with session.lock:
            if session.box and not session.box.closed and session.options != options:
                session.users.discard(user)
                if session.users:
                    raise SandboxBusy("The session is open here with other options. Close it first.")
                session.box.close()
                session.users.add(user)
            if not session.box or session.box.closed:
                session.box = start()
                session.options = options
            return session.box

    def sweep(self) -> None:
        """Closes each session that nothing uses."""
        with self._lock:
            sessions = dict(self._sessions)
        for key, session in sessions.items():
            with session.lock:
                box = session.box
                if session.users or (box and box.core.connection.jobs.are_running):
                    continue
                try:
                    if box:
                        box.close()
                except SandboxError as error:
                    _log.warning("An idle session stays open. %s", error)
                    continue
                with self._lock:
                    if not session.users:
                        self._sessions.pop(key, None)

    def _keep_sweeping(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            self.sweep()
