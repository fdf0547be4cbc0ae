"""Keeps one session for each conversation, and puts it to sleep when it is idle."""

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

from .factories import AgentOrigin
from .lease import Lease
from .session import AgentSession, FollowingSession
from .storage import Storage

_MAX_KEPT_AWAKE = 32  # idle sandboxes that stay awake, because their saves leave something out
_ROOM_CHECK_SECONDS = 1
_RETRY_SECONDS = 30
_current: ContextVar[AgentSession] = ContextVar("sandcell_session")
_log = logging.getLogger("sandcell")


class SessionKey(NamedTuple):
    """Identifies a session: by its conversation's thread, or else by the run that has none."""

    thread: str | None = None
    run: str | None = None


class _ProcessState:
    """The registries of one process, and what they share."""

    def __init__(self) -> None:
        self.registries: weakref.WeakSet[SessionRegistry] = weakref.WeakSet()
        self.registering = threading.RLock()
        # For those of graph factories, of which there may be one for each conversation:
        self.kept: dict[AgentSession, SessionRegistry] = {}
        self.kept_awake: dict[AgentSession, None] = {}
        self.lock = threading.Lock()


_processes: dict[int, _ProcessState] = {}


def _process() -> _ProcessState:
    return _processes.get(pid := os.getpid()) or _processes.setdefault(pid, _ProcessState())


def current_session() -> AgentSession:
    """Returns the session that the running model call or tool call holds."""
    return _current.get()


class SessionRegistry:
    """The open sessions of one agent. `source` is never opened: each gets another lease like it."""

    def __init__(self, source: Lease, idle_timeout: float | None, storage: Storage) -> None:
        self._source = source
        self._idle_timeout = None if source.borrowed else idle_timeout
        self._storage = storage
        self._begin_empty()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        """Leaves the open sessions to the parent."""
        self._begin_empty()

    def is_prepared(self, key: SessionKey) -> bool:
        return not self._is_stored(key) or self._storage.is_open

    def prepare(self) -> None:
        """Opens the store. Raises SandboxError."""
        self._storage.open()

    def take_over(self, key: SessionKey, session: AgentSession) -> None:
        """Puts to sleep what an earlier agent left of this conversation, so that it has one sandbox.

        Raises:
            SandboxError: that one cannot be saved, and stays awake.
        """
        with _process().registering:
            others = [other for other in _process().registries if other is not self]
        for other in others:
            earlier = other._open.get(key)
            if isinstance(earlier, FollowingSession) and self._replaces(other, earlier, session):
                other._hand_over(key, earlier)

    @contextlib.contextmanager
    def hold(self, key: SessionKey) -> Iterator[AgentSession]:
        """Keeps the session from idling out. Once it `is_prepared`, this never blocks."""
        with self._lock:
            session = self._open[key] = self._open.get(key) or self._new(key)
            session.users += 1
            self._kept_awake.pop(session, None)
        token = _current.set(session)
        try:
            yield session
        finally:
            _current.reset(token)
            with self._lock:
                session.users -= 1
                session.used_at = time.monotonic()
                if not session.timer and self._idle_timeout is not None and self._open.get(key) is session:
                    self._start_timer(self._idle_timeout, key, session)

    def close(self, key: SessionKey, save: bool = True) -> None:
        """Closes a session. Raises SandboxError if it cannot be saved, and it is then still open."""
        with self._lock:
            if not (session := self._open.get(key)):
                return
            if session.timer:
                session.timer.cancel()
                session.timer = None
            self._detach_runs(key, session)
        _log.debug("Closing the sandbox of %s", key)
        session.close(save)
        self._forget(key, session)

    def end(self, thread: str | None) -> None:
        """Closes one conversation or all, asleep or not. Only a lasting store keeps them."""
        with contextlib.ExitStack() as closing:  # one that fails does not keep the others open
            for key in list(self._open) if thread is None else [SessionKey(thread)]:
                closing.callback(self.close, key)
        self._storage.discard(thread)

    def delete(self, thread: str) -> None:
        self.close(SessionKey(thread), save=False)
        self._storage.delete(thread)

    def _begin_empty(self) -> None:
        self._open: dict[SessionKey, AgentSession] = {}
        self._kept_awake: dict[AgentSession, None] = {}  # the longest idle first
        self._lock = threading.Lock()
        with _process().registering:
            _process().registries.add(self)

    def _replaces(self, other: "SessionRegistry", earlier: FollowingSession, session: AgentSession) -> bool:
        return (
            isinstance(session, FollowingSession) and session.folder == earlier.folder and not earlier.is_lent
        )

    def _hand_over(self, key: SessionKey, session: FollowingSession) -> None:
        if session.sleep_if_unused():
            with self._lock:
                self._kept_awake.pop(session, None)
                if session.timer and not session.lease.box:  # or a run has woken it meanwhile
                    session.timer.cancel()
                    session.timer = None
            self._forget(key, session)

    def _put_to_sleep(self, key: SessionKey, session: AgentSession) -> None:
        """Puts an idle session to sleep when its timer runs out, or sets the timer again."""
        with self._lock:
            if self._open.get(key) is not session or not self._has_idled(key, session):
                return
            has_room = self._has_room_for(session)
            if has_room and session in self._kept_awake:
                return self._start_timer(_ROOM_CHECK_SECONDS, key, session)
            self._detach_runs(key, session)
        try:
            if session.sleep(only_if_exact=has_room):
                _log.debug("Closed the sandbox of %s, which is idle", key)
                return self._forget(key, session)
            wait = _ROOM_CHECK_SECONDS
            stays_awake = True
        except SandboxError as error:
            _log.warning("An idle conversation stays awake, as it cannot be saved. %s", error)
            wait = _RETRY_SECONDS
            stays_awake = False
        with self._lock:
            if not (session.users or session.timer) and self._open.get(key) is session:
                self._start_timer(wait, key, session)
                if stays_awake:
                    self._kept_awake[session] = None

    def _has_room_for(self, session: AgentSession) -> bool:
        is_pushed_out = session in list(self._kept_awake)[:-_MAX_KEPT_AWAKE]
        return not (is_pushed_out or session.lease.is_needed_by_pool)

    def _detach_runs(self, key: SessionKey, session: AgentSession) -> None:
        """Makes the session's runs join again. The caller holds the lock.

        A stored session stays listed, so that a new message waits for its save.
        """
        self._kept_awake.pop(session, None)
        session.detach_runs()
        if not session.is_stored:
            del self._open[key]

    def _forget(self, key: SessionKey, session: AgentSession) -> None:
        with self._lock:
            if self._open.get(key) is session and not (session.users or session.lease.box):
                del self._open[key]

    def _start_timer(self, seconds: float, key: SessionKey, session: AgentSession) -> None:
        """Starts the idle timer. One serves many hooks, as a thread for each would slow every step."""
        session.timer = threading.Timer(
            min(seconds, self._idle_timeout or 0), self._put_to_sleep, [key, session]
        )
        session.timer.daemon = True
        session.timer.start()

    def _has_idled(self, key: SessionKey, session: AgentSession) -> bool:
        """Says whether the session was unused for the whole timeout. If not, a new timer follows."""
        if session.timer is not threading.current_thread():  # it was cancelled too late
            return False
        session.timer = None
        left = session.used_at + (self._idle_timeout or 0) - time.monotonic()
        if (box := session.lease.box) and box.core.connection.jobs.are_running:  # for `job_seconds` at most
            left = max(left, _ROOM_CHECK_SECONDS)
        if left > 0 and not session.users:  # or else the last user to leave sets it
            self._start_timer(left, key, session)
        return left <= 0 and not session.users

    def _is_stored(self, key: SessionKey) -> bool:
        return key.thread is not None and not self._source.borrowed

    def _new(self, key: SessionKey) -> AgentSession:
        if not self._is_stored(key):
            return AgentSession(self._source.another())
        return FollowingSession(self._source.another(), self._storage.conversation(str(key.thread)))


class FactoryRegistry(SessionRegistry):
    """The sessions of an agent that a graph factory makes anew for each run. They outlast it."""

    def __init__(
        self, origin: AgentOrigin, source: Lease, idle_timeout: float | None, storage: Storage
    ) -> None:
        self._origin = origin
        super().__init__(source, idle_timeout, storage)

    @classmethod
    def of(
        cls, origin: AgentOrigin, source: Lease, idle_timeout: float | None, storage: Storage
    ) -> SessionRegistry:
        """Returns the registry of an earlier call with the very same arguments, or else a new one."""
        with _process().registering:
            same = (
                each for each in _process().registries if isinstance(each, cls) and each._origin == origin
            )
            return next(same, None) or cls(origin, source, idle_timeout, storage)

    def _begin_empty(self) -> None:
        super()._begin_empty()
        # one bound holds for them all
        self._kept_awake = _process().kept_awake
        self._lock = _process().lock

    def _replaces(self, other: SessionRegistry, earlier: FollowingSession, session: AgentSession) -> bool:
        is_in_our_place = isinstance(other, FactoryRegistry) and other._origin.place == self._origin.place
        return is_in_our_place or super()._replaces(other, earlier, session)

    def _new(self, key: SessionKey) -> AgentSession:
        session = super()._new(key)
        if session.is_stored:
            _process().kept[session] = self
        return session

    def _forget(self, key: SessionKey, session: AgentSession) -> None:
        super()._forget(key, session)
        if self._open.get(key) is not session:
            _process().kept.pop(session, None)
