"""One lease for each conversation, closed when it is idle."""

import contextlib
import logging
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from sandbox import Sandbox

from ..prompting.briefing import Briefing
from .lease import Lease

_ids: weakref.WeakKeyDictionary[Sandbox, str] = weakref.WeakKeyDictionary()
_current: ContextVar["Session"] = ContextVar("sandcell_session")
_log = logging.getLogger("sandcell")


@dataclass
class Session:
    lease: Lease
    users: int = 0
    timer: threading.Timer | None = None
    _briefing: Briefing | None = None

    @property
    def id(self) -> str:
        """Changes with the sandbox, so that a conversation can tell that its state is gone."""
        return _ids.setdefault(self.lease.open(), uuid.uuid4().hex)

    @property
    def briefing(self) -> Briefing:
        # Not a cached_property, which before Python 3.12 has one lock for all sessions.
        self._briefing = self._briefing or Briefing(self.lease.open())
        return self._briefing


def current_session() -> Session:
    """The session that the running model call or tool call holds."""
    return _current.get()


class Sessions:
    """`source` is never opened: each session gets another lease like it."""

    def __init__(self, source: Lease, idle_timeout: float | None) -> None:
        self._source = source
        self._idle_timeout = None if source.borrowed else idle_timeout
        self._open: dict[str, Session] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def hold(self, key: str) -> Iterator[Session]:
        """Keeps the session from idling out. Never blocks: its lease does the starting."""
        key = "the caller's sandbox" if self._source.borrowed else key
        with self._lock:
            session = self._open.get(key)
            if session and session.timer:
                session.timer.cancel()
            if not session or (session.lease.box and session.lease.box.closed):
                session = self._open[key] = Session(self._source.another())
            session.users += 1
        token = _current.set(session)
        try:
            yield session
        finally:
            _current.reset(token)
            with self._lock:
                session.users -= 1
                if not session.users and self._idle_timeout is not None and self._open.get(key) is session:
                    session.timer = threading.Timer(self._idle_timeout, self.close, [key, True])
                    session.timer.daemon = True
                    session.timer.start()

    def close(self, key: str, only_if_idle: bool = False) -> None:
        with self._lock:
            session = self._open.get(key)
            if not session or (only_if_idle and session.users):
                return
            del self._open[key]
        _log.debug("Closing the session of %s%s", key, ", which is idle" * only_if_idle)
        if session.timer:
            session.timer.cancel()
        session.lease.close()

    def close_all(self) -> None:
        for key in list(self._open):
            self.close(key)
