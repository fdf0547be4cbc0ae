"""One session for each conversation, put to sleep when it is idle."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from sandbox import SandboxError, forks

from .factories import Origin
from .lease import Lease
from .session import FollowingSession, Session
from .storage import Storage

_MOST_SPARED = 32  # idle sandboxes that stay awake, because their saves leave something out
_ROOM_CHECK, _RETRY_SECONDS = 1, 30
_current: ContextVar[Session] = ContextVar("sandcell_session")
_log = logging.getLogger("sandcell")


class Key(NamedTuple):
    """A conversation's thread, or else the run that has none."""

    thread: str | None = None
    run: str | None = None


class _Process:
    """What the agents of one process have in common."""

    def __init__(self) -> None:
        self.registries: weakref.WeakSet[Sessions] = weakref.WeakSet()
        self.registering = threading.RLock()
        # For those of graph factories, of which there may be one for each conversation:
        self.kept: dict[Session, Sessions] = {}
        self.spared: dict[Session, None] = {}
        self.lock = threading.Lock()


_processes: dict[int, _Process] = {}


def _process() -> _Process:
    return _processes.get(pid := os.getpid()) or _processes.setdefault(pid, _Process())


def current_session() -> Session:
    """The session that the running model call or tool call holds."""
    return _current.get()


class Sessions:
    """`source` is never opened: each session gets another lease like it."""

    def __init__(self, source: Lease, idle_timeout: float | None, storage: Storage) -> None:
        self._source = source
        self._idle_timeout = None if source.borrowed else idle_timeout
        self._storage = storage
        self._begin_empty()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        """Leaves the open sessions to the parent."""
        self._begin_empty()

    def is_prepared(self, key: Key) -> bool:
        return not self._is_stored(key) or self._storage.is_open

    def prepare(self) -> None:
        """Opens the store. Raises SandboxError."""
        self._storage.open()

    def take_over(self, key: Key, session: Session) -> None:
        """Puts to sleep what an earlier agent left of this conversation, so that it has one sandbox.

        Raises:
            SandboxError: that one cannot be saved, and stays awake.
        """
        with _process().registering:
            others = [other for other in _process().registries if other is not self]
        for other in others:
            earlier = other._open.get(key)
            if isinstance(earlier, FollowingSession) and self._succeeds(other, earlier, session):
                other._give_up(key, earlier)

    @contextlib.contextmanager
    def hold(self, key: Key) -> Iterator[Session]:
        """Keeps the session from idling out. Once it `is_prepared`, this never blocks."""
        with self._lock:
            session = self._open[key] = self._open.get(key) or self._new(key)
            session.users += 1
            self._spared.pop(session, None)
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
        self._storage.discard(thread)

    def delete(self, thread: str) -> None:
        self.close(Key(thread), save=False)
        self._storage.delete(thread)

    def _begin_empty(self) -> None:
        self._open: dict[Key, Session] = {}
        self._spared: dict[Session, None] = {}  # the longest idle first
        self._lock = threading.Lock()
        with _process().registering:
            _process().registries.add(self)

    def _succeeds(self, other: "Sessions", earlier: FollowingSession, session: Session) -> bool:
        return (
            isinstance(session, FollowingSession) and session.folder == earlier.folder and not earlier.is_lent
        )

    def _give_up(self, key: Key, session: FollowingSession) -> None:
        if session.give_way():
            with self._lock:
                self._spared.pop(session, None)
                if session.timer and not session.lease.box:  # or a run has woken it meanwhile
                    session.timer.cancel()
                    session.timer = None
            self._forget(key, session)

    def _put_to_sleep(self, key: Key, session: Session) -> None:
        """Runs on a session's timer."""
        with self._lock:
            if self._open.get(key) is not session or not self._has_idled(key, session):
                return
            has_room = self._has_room_for(session)
            if has_room and session in self._spared:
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
                    self._spared[session] = None

    def _has_room_for(self, session: Session) -> bool:
        is_pushed_out = session in list(self._spared)[:-_MOST_SPARED]
        return not (is_pushed_out or session.lease.is_wanted)

    def _turn_away(self, key: Key, session: Session) -> None:
        """Call it with the lock. A stored session stays listed, so that a new message waits for its save."""
        self._spared.pop(session, None)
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

    def _is_stored(self, key: Key) -> bool:
        return key.thread is not None and not self._source.borrowed

    def _new(self, key: Key) -> Session:
        if not self._is_stored(key):
            return Session(self._source.another())
        return FollowingSession(self._source.another(), self._storage.conversation(str(key.thread)))


class FactorySessions(Sessions):
    """Those of an agent that a graph factory makes anew for each run. They outlast it."""

    def __init__(self, origin: Origin, source: Lease, idle_timeout: float | None, storage: Storage) -> None:
        self._origin = origin
        super().__init__(source, idle_timeout, storage)

    @classmethod
    def of(cls, origin: Origin, source: Lease, idle_timeout: float | None, storage: Storage) -> Sessions:
        """Gives those of an earlier call with the very same arguments, or else new ones."""
        with _process().registering:
            same = (
                each for each in _process().registries if isinstance(each, cls) and each._origin == origin
            )
            return next(same, None) or cls(origin, source, idle_timeout, storage)

    def _begin_empty(self) -> None:
        super()._begin_empty()
        self._spared, self._lock = _process().spared, _process().lock  # one bound holds for them all

    def _succeeds(self, other: Sessions, earlier: FollowingSession, session: Session) -> bool:
        is_in_our_place = isinstance(other, FactorySessions) and other._origin.place == self._origin.place
        return is_in_our_place or super()._succeeds(other, earlier, session)

    def _new(self, key: Key) -> Session:
        session = super()._new(key)
        if session.is_stored:
            _process().kept[session] = self
        return session

    def _forget(self, key: Key, session: Session) -> None:
        super()._forget(key, session)
        if self._open.get(key) is not session:
            _process().kept.pop(session, None)
