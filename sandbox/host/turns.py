"""Decides which thread may use a sandbox, and when.

A thread takes a sandbox's locks in this order, and may skip any:

1. the turn (`Turns._lock`)
2. the right to write files beside a call (`FunctionAccess._writing`), whose holder never waits for a turn
3. a stored conversation's lock, and then its store's (state/locks.py)
4. the channel's gate, and then its reading (`Channel._gate`, `Channel._in_use`); or its sending
"""

import abc
import contextlib
import threading
import time
from collections.abc import Iterator

from ..errors import SandboxClosed, UsageError
from .channel import TICK
from .covers import Covers
from .function_access import FunctionAccess
from .mutations import Mutation
from .persistence import SessionPersistence


class Turns(abc.ABC):
    """The ways to get at a sandbox: to change it, to read it, or to close it. `Connection` adds the guest."""

    def __init__(self) -> None:
        self.closed = False
        self.revision = 0
        self.is_down = False  # it must be started anew before it is used, which has failed so far
        self.persistence: SessionPersistence | None = None
        self.running: threading.Event | None = None  # set it to stop the call in progress
        self.is_inherited = False  # this process is a fork of the one that it belongs to
        self.covers = Covers()
        self._lock = threading.RLock()
        self._is_midway = False  # the lock's holder has begun work, under which the guest must not change
        self.function_access = FunctionAccess()

    @abc.abstractmethod
    def restart(self) -> bool:
        """Starts a new guest, for a turn that finds the sandbox down."""

    @abc.abstractmethod
    def renew_covers(self) -> None:
        """Moves the session to a new guest if this one has lost a cover. Raises SandboxError."""

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        """Keeps every other thread from taking a turn, whatever state the sandbox is in."""
        return self._lock

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Gives the caller the sandbox to itself. Raises SandboxError."""
        self.require_no_host_function()
        with self._lock:
            self.require_open()
            self._require_no_call()
            with self._ready_guest():
                yield

    @contextlib.contextmanager
    def keeping_the_guest(self) -> Iterator[None]:
        """Like `exclusive`. The turns within do not move the session for a lost cover."""
        with self._lock:
            was_midway = self._is_midway
            try:
                self._is_midway = True
                yield
            finally:
                self._is_midway = was_midway

    @contextlib.contextmanager
    def change(self, change: Mutation) -> Iterator[None]:
        """Takes a turn for what may change the variables or the files."""
        with self.turn():
            if persistence := self.persistence:
                persistence.before_change(change)
            if change.kind != "helper":
                self.revision += 1
            try:
                yield
            finally:
                self.function_access.await_writer()
                if persistence and not self.closed:
                    persistence.after_change()

    @contextlib.contextmanager
    def writing(self, change: Mutation) -> Iterator[None]:
        """Like `change`, for files alone. While a call waits for a host function, it is part of that call."""
        with self.function_access.writing() as needs_no_turn:
            if needs_no_turn:
                self.require_open()
                self.revision += 1
                yield
                return
        with self.change(change):
            yield

    @contextlib.contextmanager
    def stoppable_by(self, stop: threading.Event) -> Iterator[None]:
        """Marks a call as running, during its turn. Whoever wants to stop the call sets `stop`."""
        try:
            self.running = stop
            yield
        finally:
            self.running = None

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Like `exclusive`, but stops whichever call is in the way."""
        while not self._lock.acquire(timeout=0 if self.running else TICK):
            if running := self.running:
                running.set()
                time.sleep(TICK / 10)
        try:
            self._require_no_call()
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def look(self) -> Iterator[None]:
        """Lets the caller read. It waits for a write, but not for a running call. Raises SandboxError."""
        has_turn = False
        try:
            while not (self.running or has_turn or self.function_access.is_writing):
                has_turn = self._lock.acquire(timeout=TICK)
            self.require_open()
            if not has_turn:
                self.covers.require_in_place()  # the session cannot move under a call
            with self._ready_guest() if has_turn else contextlib.nullcontext():
                if has_turn and self.persistence and not self.running:
                    self.persistence.catch_up()
                yield
        finally:
            if has_turn:
                self._lock.release()

    def require_open(self) -> None:
        if self.closed:
            self.require_own()
            raise SandboxClosed("The sandbox is closed.")

    def require_own(self) -> None:
        if self.is_inherited:
            raise SandboxClosed(
                "This sandbox belongs to the process that this one was forked from. "
                "Make a Sandbox after the fork, or take one from a Pool."
            )

    def require_no_host_function(self) -> None:
        if self.function_access.is_callers:
            raise UsageError(
                "A host function cannot do this with the sandbox whose call is waiting for it. "
                "It can read, list, write and save files, and add new ones."
            )

    def after_fork(self) -> None:
        self.function_access = FunctionAccess()
        self.is_inherited = self.closed = True
        self.persistence = self.running = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _ready_guest(self) -> Iterator[None]:
        """Begins a turn's work with a guest that is up, and has all its covers."""
        is_outermost = not self._is_midway
        with self.keeping_the_guest():
            if self.is_down:
                self.restart()
            if is_outermost:
                self.renew_covers()
            yield

    def _require_no_call(self) -> None:
        if self.running:  # only the calling thread can get here meanwhile
            raise UsageError("A callback cannot change the sandbox whose call is waiting for it.")
