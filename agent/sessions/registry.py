"""One session for each conversation, put to sleep when it is idle."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from sandbox import SandboxError, Store, forks

from .lease import Lease
from .session import FollowingSession, Session

_MOST_SPARED = 32  # idle sandboxes that stay awake, because their saves leave something out
_ROOM_CHECK, _RETRY_SECONDS = 1, 30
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
        self._spared: dict[Key, Session] = {}  # the longest idle first
        self._lock = threading.Lock()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        """Leaves the open sessions, and a temporary store, to the parent."""
        self._open, self._spared = {}, {}
        self._lock = threading.Lock()
        if self._store and not self._store.lasting:
            self._store = None

    @contextlib.contextmanager
    def hold(self, key: Key) -> Iterator[Session]:
        """Keeps the session from idling out. Never blocks: the session does the starting."""
        with self._lock:
            session = self._open[key] = self._open.get(key) or self._new(key)
            session.users += 1
            self._spared.pop(key, None)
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

    def close(self, key: Key, save: bool = True) -> None:
        """Raises SandboxError if the state cannot be saved, and the session is then still open."""
        with self._lock:
            if not (session := self._open.get(key)):
                return
            if session.timer:
                session.timer.cancel()
                session.timer = None
            self._turn_away(key, session)
        _log.debug("Closing the sandbox of %s", key)
        session.close(save)
        self._forget(key, session)

    def end(self, thread: str | None) -> None:
        """Closes one conversation or all, asleep or not. Only a lasting store keeps them."""
        with contextlib.ExitStack() as closing:  # one that fails does not keep the others open
            for key in list(self._open) if thread is None else [Key(thread)]:
                closing.callback(self.close, key)
        if self._store and not self._store.lasting:
            for stored in (
                self._store.conversations() if thread is None else [self._store.conversation(thread)]
            ):
                stored.delete()

    def delete(self, thread: str) -> None:
        self.close(Key(thread), save=False)
        if self._store:
            self._store.delete(thread)

    def _put_to_sleep(self, key: Key, session: Session) -> None:
        """Runs on a session's timer."""
        with self._lock:
            if self._open.get(key) is not session or not self._has_idled(key, session):
                return
            has_room = self._has_room_for(key, session)
            if has_room and key in self._spared:
                return self._check_in(_ROOM_CHECK, key, session)
            self._turn_away(key, session)
        try:
            if session.sleep(only_if_exact=has_room):
                _log.debug("Closed the sandbox of %s, which is idle", key)
                return self._forget(key, session)
            wait, is_spared = _ROOM_CHECK, True
        except SandboxError as error:
            _log.warning("An idle conversation stays awake, as it cannot be saved. %s", error)
            wait, is_spared = _RETRY_SECONDS, False
        with self._lock:
            if not (session.users or session.timer) and self._open.get(key) is session:
                self._check_in(wait, key, session)
                if is_spared:
                    self._spared[key] = session

    def _has_room_for(self, key: Key, session: Session) -> bool:
        is_pushed_out = key in list(self._spared)[:-_MOST_SPARED]
        return not (is_pushed_out or session.lease.is_wanted)

    def _turn_away(self, key: Key, session: Session) -> None:
        """Call it with the lock. A stored session stays listed, so that a new message waits for its save."""
        self._spared.pop(key, None)
        session.turn_away()
        if not session.is_stored:
            del self._open[key]

    def _forget(self, key: Key, session: Session) -> None:
        with self._lock:
            if self._open.get(key) is session and not (session.users or session.lease.box):
                del self._open[key]

    def _check_in(self, seconds: float, key: Key, session: Session) -> None:
        """One timer serves a whole spell of use, as a thread for each hook would slow every step."""
        session.timer = threading.Timer(
            min(seconds, self._idle_timeout or 0), self._put_to_sleep, [key, session]
        )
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
        return FollowingSession(self._source.another(), self._store.conversation(key.thread))
