"""Lets a host function move files while its call holds the turn, which the function could never get."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_serving: ContextVar[tuple[object, ...]] = ContextVar("sandcell_host_functions", default=())


class FunctionAccess:
    """Knows whether a call is waiting for a host function, and which thread writes files beside it."""

    def __init__(self) -> None:
        self._given: set[object] = set()  # each stands for a call of a host function
        self._writer: int | None = None  # a thread
        self._writing = threading.RLock()  # connection.py gives the order of locks

    @property
    def is_callers(self) -> bool:
        """Whether the running call waits for this very code."""
        return self.is_writing or any(each in self._given for each in _serving.get())

    @property
    def is_writing(self) -> bool:
        """Whether this thread writes files beside a call."""
        return self._writer == threading.get_ident()

    @contextlib.contextmanager
    def given(self) -> Iterator[None]:
        """Gives the access to a host function, on its thread. Several may have it at once."""
        self._given.add(grant := object())
        token = _serving.set((*_serving.get(), grant))
        try:
            yield
        finally:
            _serving.reset(token)
            self._given.discard(grant)

    def revoke(self) -> None:
        """Ends the access of functions that outlast their snippet."""
        self._given.clear()

    @contextlib.contextmanager
    def writing(self) -> Iterator[bool]:
        """Yields whether the caller may write with no turn. Any thread may: it could be the function's."""
        with self._writing:
            outer = self._writer
            if self._given or outer:
                self._writer = threading.get_ident()
            try:
                yield self.is_writing
            finally:
                self._writer = outer

    def await_writer(self) -> None:
        """Waits for a write to end before the call gives up its turn, as a function may outlast its call."""
        with self._writing:
            pass
