"""The host's end of the one channel to a guest."""

import _signal  # type: ignore[import-not-found]  # `signal` tries an enum on each handler, which is slow
import contextlib
import functools
import importlib.machinery
import marshal
import os
import sys
import threading
import time
from collections.abc import Iterator

from ..backends.jail import Jail, NoMounts
from ..errors import SandboxError
from ..guest.frames import FrameError, FrameReader, Message, encode

TICK = 0.05  # how soon a wait notices that it was cancelled
_START_SECONDS = 60
_SEND_SECONDS = 30


class ChannelClosed(Exception):
    """The guest ended, stopped reading, or sent something that is not a frame."""


@functools.cache
def _guest_modules() -> dict[str, tuple[str, bytes]]:
    """Source for any Python, and bytecode that saves compiling when the guest's Python is like ours."""
    folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "guest")
    modules = {}
    for file in os.listdir(folder):
        if file.endswith(".py"):
            loader = importlib.machinery.SourceFileLoader(file[:-3], os.path.join(folder, file))
            source = loader.get_data(loader.path).decode()
            modules[loader.name] = source, marshal.dumps(loader.get_code(loader.name))
    return modules


@contextlib.contextmanager
def _whole() -> Iterator[None]:
    """Holds Ctrl-C back for a moment: half a frame sent or read would cost the session."""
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
    """Owns the jail. Raises SandboxError if the guest does not start."""

    def __init__(self, jail: Jail, config: Message) -> None:
        self._jail = jail
        self._reader = FrameReader()
        self.last_id = 0
        try:
            modules = _guest_modules()
            start = marshal.dumps((modules["boot"][0], modules, sys.implementation.cache_tag, config), 4)
            with contextlib.suppress(ChannelClosed):  # reading tells more of why
                self._write(b"%d\n%b" % (len(start), start))
            deadline = time.monotonic() + _START_SECONDS
            while self.receive() is None:
                if time.monotonic() > deadline:
                    raise ChannelClosed(f"it was not ready in {_START_SECONDS} s")
        except BaseException as error:
            with contextlib.suppress(SandboxError):
                jail.close()
            if isinstance(error, ChannelClosed):
                words = jail.last_words() or str(error)
                kind = NoMounts if "for a mount" in words else SandboxError
                raise kind(f"The sandbox did not start: {words}") from None
            raise

    def request(self, message: Message, payload: bytes = b"") -> None:
        self.last_id += 1
        self.send({**message, "id": self.last_id}, payload)

    def send(self, message: Message, payload: bytes = b"") -> None:
        self._write(encode(message, payload))

    def receive(self) -> Message | None:
        """The next message about the last request, or None within one TICK. Raises ChannelClosed."""
        try:
            if (message := self._reader.pop()) is None:
                with _whole(), contextlib.suppress(TimeoutError):
                    self._reader.feed(self._jail.receive(TICK))
                message = self._reader.pop()
        except (OSError, EOFError, FrameError) as error:
            raise ChannelClosed(str(error)) from None
        # Anything else belongs to a call that was given up.
        return message if message is not None and message.get("id") == self.last_id else None

    def close(self) -> None:
        self._jail.close()

    def _write(self, data: bytes) -> None:
        try:
            with _whole():
                self._jail.send(data, _SEND_SECONDS)
        except OSError as error:
            raise ChannelClosed(str(error)) from None
