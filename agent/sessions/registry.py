"""One session for each conversation, put to sleep when it is idle."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from .lease import Lease
from .session import Session, StoredSession
from .store import Store

_current: ContextVar[Session] = ContextVar("sandcell_session")
_log = logging.getLogger("sandcell")


class Key(NamedTuple):
    """A conversation's thread, or else the run that has none."""

    thread: str | None = None
    run: str | None = None


def current_session() -> Session:
    """The session that the running model call or tool call holds."""
    return _current.get()


class Sessions:
    """`source` is never opened: each session gets another lease like it."""

    def __init__(self, source: Lease, idle_timeout: float | None, store: Store | None) -> None:
        self._source = source
        self._idle_timeout = None if source.borrowed else idle_timeout
        self._store = store
        self._open: dict[Key, Session] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def hold(self, key: Key) -> Iterator[Session]:
        """Keeps the session from idling out. Never blocks: the session does the starting."""
        with self._lock:
            session = self._open[key] = self._open.get(key) or self._new(key)
            session.users += 1
        token = _current.set(session)
        try:
            yield session
        finally:
            _current.reset(token)
            with self._lock:
                session.users -= 1
                session.used_at = time.monotonic()
                if not session.timer and self._idle_timeout is not None and self._open.get(key) is session:
                    self._check_in(self._idle_timeout, key, session)

    def close(self, key: Key, idle: bool = False) -> None:
        with self._lock:
            session = self._open.get(key)
            if not session or (idle and not self._has_idled(key, session)):
                return
            if session.timer:
                session.timer.cancel()
                session.timer = None
            session.turn_away()
            if not isinstance(session, StoredSession):
                del self._open[key]
        _log.debug("Closing the sandbox of %s%s", key, ", which is idle" * idle)
        session.close(idle)
        with self._lock:  # it stayed listed, so that a message that came meanwhile waited for the save
            if self._open.get(key) is session and not (session.users or session.lease.box):
                del self._open[key]

    def end(self, thread: str | None) -> None:
        """Closes one conversation or all, asleep or not. Only a lasting store keeps them."""
        for key in list(self._open) if thread is None else [Key(thread)]:
            self.close(key)
        if self._store and not self._store.lasting:
            for stored in (
                self._store.conversations() if thread is None else [self._store.conversation(thread)]
            ):
                stored.delete()

    def delete(self, thread: str) -> None:
        self.close(Key(thread))
        if self._store:
            self._store.delete(thread)

    def _check_in(self, seconds: float, key: Key, session: Session) -> None:
        """One timer serves a whole spell of use, as a thread for each hook would slow every step."""
        session.timer = threading.Timer(seconds, self.close, [key, True])
        session.timer.daemon = True
        session.timer.start()

    def _has_idled(self, key: Key, session: Session) -> bool:
        """For a timer that has run out. If the answer is no, another takes its place."""
        if session.timer is not threading.current_thread():  # it was cancelled too late
            return False
        session.timer = None
        left = session.used_at + (self._idle_timeout or 0) - time.monotonic()
        if left > 0 and not session.users:  # or else the last user to leave sets it
            self._check_in(left, key, session)
        return left <= 0 and not session.users

    def _new(self, key: Key) -> Session:
        if key.thread is None or self._source.borrowed:
            return Session(self._source.another())
        self._store = self._store or Store.temporary()
        return StoredSession(self._source.another(), self._store.conversation(key.thread))
