"""The host's end of the one channel to a guest."""

import _signal  # type: ignore[import-not-found]  # `signal` tries an enum on each handler, which is slow
import contextlib
import functools
import itertools
import marshal
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from ..backends.jail import Jail, NoMounts
from ..errors import SandboxError
from ..text import printable
from ..wire.frames import FrameError, FrameReader, encode
from ..wire.messages import VERSION, GuestConfig, Message, Ready, SourcesWanted, StartFailed

TICK = 0.05  # how soon a wait notices that it was cancelled
_START_SECONDS = 60
_SEND_SECONDS = 30
_compiled: dict[Hashable, bytes] = {}  # by the kind of jail; passed on to the next of that kind, unopened


class ChannelClosed(Exception):
    """The guest ended, stopped reading, or sent something that is not a frame."""


@functools.cache
def _loaders() -> dict[str, SourceFileLoader]:
    top = os.path.dirname(os.path.dirname(__file__))
    walks = itertools.chain(*(os.walk(os.path.join(top, part)) for part in ("guest", "wire")))
    paths = (
        os.path.join(folder, file) for folder, _, files in walks for file in files if file.endswith(".py")
    )
    names = {path[len(top) + 1 : -3].replace(os.sep, "."): path for path in paths}
    return {name: SourceFileLoader(name, path) for name, path in names.items() if "__init__" not in name}


def _source(name: str) -> str:
    loader = _loaders()[name]
    return loader.get_data(loader.path).decode()


@functools.cache
def _sources() -> dict[str, str]:
    return {name: _source(name) for name in _loaders()}


@functools.cache
def _first_words() -> tuple[str, dict[str, bytes], str]:
    """The boot code, and bytecode that saves compiling when the guest's Python is like ours."""
    bytecode = {name: marshal.dumps(loader.get_code(name)) for name, loader in _loaders().items()}
    return _source("guest.boot"), bytecode, sys.implementation.cache_tag


@contextlib.contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """Half a frame sent or read would cost the session."""
    handler = (
        _signal.getsignal(_signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    )
    if not callable(handler):
        yield
        return
    pressed = []
    _signal.signal(_signal.SIGINT, lambda *event: pressed.append(event))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])


class Channel:
    """Owns the jail. Several threads may each wait for a reply of their own.

    Raises:
        SandboxError: the guest does not start.
    """

    def __init__(self, jail: Jail, config: GuestConfig, kind: Hashable) -> None:
        self._jail = jail
        self._reader = FrameReader()
        self._ids = itertools.count(1)
        self._inboxes: dict[int, deque[Message]] = {0: deque()}
        self._broken = ""
        # One thread at a time uses the jail. The next in line holds the gate, so none can keep it out.
        self._in_use, self._gate = threading.Lock(), threading.Lock()
        try:
            self._start(config, kind)
        except BaseException as error:
            with contextlib.suppress(SandboxError):
                jail.close()
            if isinstance(error, ChannelClosed):
                raise SandboxError(f"The sandbox did not start: {jail.error_output() or error}") from None
            raise

    @contextlib.contextmanager
    def expecting(self, request: Message) -> Iterator[None]:
        """Gives `request` an id. What comes for it after the block is dropped."""
        request.id = next(self._ids)
        self._inboxes[request.id] = deque()
        try:
            yield
        finally:
            del self._inboxes[request.id]

    def send(self, message: Message) -> None:
        """Raises ChannelClosed."""
        self._write(encode(message))

    def receive(self, request_id: int) -> Message | None:
        """The next message about that request, or None within about one TICK. Raises ChannelClosed."""
        inbox = self._inboxes[request_id]
        if not inbox:
            with _ctrl_c_held_back():
                self._take_turn()
                try:
                    if not inbox and not self._broken:
                        self._read()
                finally:
                    self._in_use.release()
        if not inbox and self._broken:
            raise ChannelClosed(self._broken)
        return inbox.popleft() if inbox else None

    def close(self) -> None:
        self._broken = "it was closed"
        self._jail.close()

    def _start(self, config: GuestConfig, kind: Hashable) -> None:
        first = self._hand_over((*_first_words(), encode(config)))
        if isinstance(first, SourcesWanted):
            first = self._hand_over((_sources(), _compiled.get(kind, b"")))
        del self._inboxes[0]
        if isinstance(first, StartFailed):
            error = NoMounts if first.for_a_mount else SandboxError
            raise error(f"The sandbox did not start: {printable(first.reason[:500])}")
        if not isinstance(first, Ready) or first.version != VERSION:
            raise SandboxError(f"The sandbox did not start: it does not speak version {VERSION} of the wire.")
        if first.payload:
            _compiled.setdefault(kind, first.payload)

    def _hand_over(self, code: Any) -> Message:
        """Before the guest can read frames."""
        data = marshal.dumps(code, 4)
        with contextlib.suppress(ChannelClosed):  # reading tells more of why
            self._write(b"%d\n%b" % (len(data), data))
        deadline = time.monotonic() + _START_SECONDS
        while (answer := self.receive(0)) is None:
            if time.monotonic() > deadline:
                raise ChannelClosed(f"it was not ready in {_START_SECONDS} s")
        return answer

    def _take_turn(self) -> None:
        with self._gate:
            self._in_use.acquire()

    def _read(self) -> None:
        try:
            self._reader.feed(self._jail.receive(TICK))
            while message := self._reader.pop():
                if (inbox := self._inboxes.get(message.id)) is not None:
                    inbox.append(message)
        except TimeoutError:
            pass
        except (OSError, EOFError, FrameError) as error:
            self._broken = str(error) or type(error).__name__

    def _write(self, data: bytes) -> None:
        with _ctrl_c_held_back():
            self._take_turn()
            try:
                if self._broken:
                    raise ChannelClosed(self._broken)
                self._jail.send(data, _SEND_SECONDS)
            except OSError as error:
                raise ChannelClosed(str(error)) from None
            finally:
                self._in_use.release()
