"""A sandbox's guest: starting it, taking turns with it, and starting another if it dies."""

import contextlib
import errno
import functools
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ..backends.jail import Launcher, Spec
from ..errors import SandboxError
from ..text import printable
from ..wire.messages import Call, Done, Failed, Interrupt, Message, Ping, Question
from .channel import TICK, Channel, ChannelClosed
from .sharing import Item
from .transfer import Reply, Transfer, only

OnQuestion = Callable[[Question], None]
Value = TypeVar("Value")
_REQUEST_SECONDS = 120
_AHEAD = 8  # requests on their way at once, so that neither end waits for the other
_log = logging.getLogger("sandcell")


class Restarted(SandboxError):
    """The guest was found dead, and a new one has been started."""


class Connection:
    """Raises SandboxError if the guest does not start."""

    def __init__(self, backend: str, spec: Spec, launcher: Launcher) -> None:
        self.backend, self._spec, self._launcher = backend, spec, launcher
        self.shared: list[Item] = []  # what a new guest gets again
        self.closed = False
        self.revision = 0
        self.loss_is_untold = False  # a guest was replaced outside a call, so the next call must say so
        self.running: threading.Event | None = None  # set it to stop the call in progress
        self._lock = threading.RLock()
        self._start()

    @property
    def files(self) -> Transfer:
        return Transfer(self.ask_all, self._spec.limits.disk_mb)

    @contextlib.contextmanager
    def turn(self, changes: bool = False) -> Iterator[None]:
        """For whatever must have the sandbox to itself. Raises SandboxError."""
        with self._lock:
            self._require_open()
            if self.running:  # only the calling thread can get here meanwhile
                raise SandboxError("A callback cannot change the sandbox whose call is waiting for it.")
            self.revision += changes
            yield

    def change(self) -> contextlib.AbstractContextManager[None]:
        """A turn for what may change the variables or the files."""
        return self.turn(changes=True)

    @contextlib.contextmanager
    def look(self) -> Iterator[None]:
        """For what only reads: it waits for a write, but not for a running call. Raises SandboxError."""
        has_turn = False
        try:
            while not (self.running or has_turn):
                has_turn = self._lock.acquire(timeout=TICK)
            self._require_open()
            yield
        finally:
            if has_turn:
                self._lock.release()

    def ask(self, request: Message, expected: type[Reply], on_question: OnQuestion | None = None) -> Reply:
        """One request that runs nothing of the model's. Raises OSError, Restarted or SandboxError."""
        return only(self.ask_all([request], expected, on_question))

    def ask_all(
        self, requests: Iterable[Message], expected: type[Reply], on_question: OnQuestion | None = None
    ) -> Iterator[Reply | OSError]:
        """Like `ask` for each in turn, with the next few sent ahead. One that fails gives its error."""
        channel = self.channel
        try:
            return (yield from self._exchange(channel, requests, expected, on_question))
        except ChannelClosed:
            with self.turn():
                if channel is self.channel:  # or a running call has met the same end first
                    _log.warning("The sandbox ended, and is started anew with only the shared files.")
                    self.restart()
                    self.loss_is_untold = True
        raise Restarted("The sandbox ended, with its variables and files, and was started anew.")

    def persist(self, work: Callable[[], Value]) -> Value:
        """Does `work`, in the new guest if the old one turns out to be dead."""
        with contextlib.suppress(Restarted):
            return work()
        return work()

    def is_alive(self, seconds: float = _REQUEST_SECONDS) -> bool:
        """Whether it answers in that time."""
        channel, deadline = self.channel, time.monotonic() + seconds
        with contextlib.suppress(ChannelClosed, SandboxError), self.turn(), channel.expecting(ping := Ping()):
            channel.send(ping)
            while time.monotonic() < deadline:
                if reply := channel.receive(ping.id):
                    return isinstance(reply, Done)
        return False

    def restart(self) -> None:
        """Raises SandboxError, and is then closed."""
        self.running = None
        self.revision += 1
        try:
            self._finalizer()
            if not self.closed:
                self._start()
                files = Transfer(functools.partial(self._exchange, self.channel), self._spec.limits.disk_mb)
                files.copy_in([item for item in self.shared if os.path.exists(item.source)])
        except (SandboxError, ChannelClosed) as error:
            self.close()
            raise SandboxError(f"The sandbox ended, with its variables and files. {error}") from None

    def close(self) -> None:
        self.closed = True
        if running := self.running:
            running.set()
        with self._lock, contextlib.suppress(SandboxError):  # an engine that is gone has nothing to remove
            self._finalizer()

    def _start(self) -> None:
        started = time.monotonic()
        jail, config = self._launcher(self.backend, self._spec)
        self.channel = Channel(jail, config)
        self._finalizer = weakref.finalize(self, _close_if_ours, self.channel, self.backend, os.getpid())
        self.workspace = config.workspace
        _log.debug("Started a %s sandbox in %.0f ms.", self.backend, (time.monotonic() - started) * 1000)

    def _require_open(self) -> None:
        if self.closed:
            raise SandboxError("The sandbox is closed.")

    def _exchange(
        self,
        channel: Channel,
        requests: Iterable[Message],
        expected: type[Reply],
        on_question: OnQuestion | None = None,
    ) -> Iterator[Reply | OSError]:
        sent: deque[tuple[Message, contextlib.ExitStack]] = deque()

        def oldest() -> Reply | OSError:
            request, awaited = sent.popleft()
            with awaited:
                return self._await(channel, request, expected, on_question)

        try:
            for request in requests:
                sent.append((request, awaited := contextlib.ExitStack()))
                awaited.enter_context(channel.expecting(request))
                channel.send(request)
                if len(sent) == _AHEAD:
                    yield oldest()
            while sent:
                yield oldest()
        finally:
            for _, awaited in sent:
                awaited.close()

    def _await(
        self, channel: Channel, request: Message, expected: type[Reply], on_question: OnQuestion | None
    ) -> Reply | OSError:
        deadline = time.monotonic() + _REQUEST_SECONDS + (request.timeout if isinstance(request, Call) else 0)
        try:
            while (reply := channel.receive(request.id)) is None or isinstance(reply, Question):
                self._require_open()
                if reply and on_question:
                    on_question(reply)
                if time.monotonic() > deadline:
                    raise ChannelClosed("it stopped answering")
        except ChannelClosed:
            raise
        except BaseException:
            with contextlib.suppress(ChannelClosed):
                channel.send(Interrupt(id=request.id))
            raise
        if isinstance(reply, Failed):
            reason = printable(reply.reason[:200])
            if reply.errno == errno.ENOSPC:
                limit = self._spec.limits.disk_mb
                reason = f"No room within the workspace's {limit} MB; raise disk_mb (--disk-mb)"
            return OSError(reply.errno, reason, printable((reply.path or "")[:500]) or None)
        if not isinstance(reply, expected):
            raise ChannelClosed(f"it answered with {type(reply).__name__}")
        return reply


def _close_if_ours(channel: Channel, backend: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the host must not end its parent's sandbox
        channel.close()
        _log.debug("Ended a %s sandbox.", backend)
