"""One sandbox for each conversation, started on first use and closed when idle."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sandbox import Sandbox


@dataclass
class Session:
    box: Sandbox | None = None
    id: str = ""  # changes with the sandbox, so a conversation can tell that its state is gone
    users: int = 0
    timer: threading.Timer | None = None
    briefing: tuple[object, str, str] = (None, "", "")  # for which turn, the facts, and the files
    starting: threading.Lock = field(default_factory=threading.Lock)


class Sessions:
    def __init__(self, start: Callable[[], Sandbox], idle_timeout: float | None) -> None:
        self._start = start
        self._idle_timeout = idle_timeout
        self._open: dict[str, Session] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def hold(self, key: str) -> Iterator[Session]:
        """Keeps the session from idling out. Never blocks: `box_of` does the starting."""
        with self._lock:
            session = self._open.setdefault(key, Session())
            session.users += 1
            if session.timer:
                session.timer.cancel()
        try:
            yield session
        finally:
            with self._lock:
                session.users -= 1
                if not session.users and self._idle_timeout is not None and key in self._open:
                    session.timer = threading.Timer(self._idle_timeout, self.close, [key, True])
                    session.timer.daemon = True
                    session.timer.start()

    def box_of(self, session: Session) -> Sandbox:
        with session.starting:
            if session.box is None or session.box.closed:
                box = self._start()
                if box is not session.box:
                    session.box, session.id, session.briefing = box, uuid.uuid4().hex, (None, "", "")
            return session.box

    def close(self, key: str, only_if_idle: bool = False) -> None:
        with self._lock:
            session = self._open.get(key)
            if not session or (only_if_idle and session.users):
                return
            del self._open[key]
        if session.timer:
            session.timer.cancel()
        with session.starting:
            if session.box:
                session.box.close()

    def close_all(self) -> None:
        for key in list(self._open):
            self.close(key)
