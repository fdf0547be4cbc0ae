"""The Ray actor, one to a node, that holds its jails. If it dies, their channels close, and they end."""

import contextlib
import itertools
import threading

from ...errors import CannotStart, SandboxError, class_named, public_name
from ...wire.messages import GuestConfig
from .. import launch
from ..jail import Jail, Spec

Launched = tuple[int, GuestConfig] | SandboxError  # the jail's number, or why there is none
_LONG_POLL = 1.0
# A read of this size is taken for part of more, and what follows at once shares its trip.
_LARGE, _MORE_SECONDS, _MOST_AT_ONCE = 1 << 15, 0.002, 8 << 20


class _Line:
    def __init__(self, jail: Jail) -> None:
        self.jail = jail
        self.sent = 0
        self.changed = threading.Condition()


class Relay:
    def __init__(self) -> None:
        self._lines: dict[int, _Line] = {}
        self._numbers = itertools.count()

    def ping(self) -> None:
        pass

    def launch(self, name: str, spec: Spec) -> Launched:
        try:
            jail, config = launch(name, spec)
        except SandboxError as error:
            return class_named(public_name(error), CannotStart)(str(error))
        self._lines[number := next(self._numbers)] = _Line(jail)
        return number, config

    def discard(self, launched: Launched) -> None:
        """One that the caller no longer waits for."""
        if isinstance(launched, tuple):
            self.close(launched[0])

    def send(self, number: int, turn: int, seconds: float, *pieces: bytes) -> None:
        """Ray's threads keep no order, so each message waits for its turn."""
        line = self._lines[number]
        with line.changed:
            if not line.changed.wait_for(lambda: line.sent == turn, seconds):
                raise ConnectionError("an earlier message never came")
            line.jail.send(b"".join(pieces), seconds)
            line.sent += 1
            line.changed.notify_all()

    def receive(self, number: int) -> bytes:
        jail = self._lines[number].jail
        try:
            pieces = [jail.receive(_LONG_POLL)]
        except TimeoutError:
            return b""
        size = len(pieces[0])
        with contextlib.suppress(OSError, EOFError):  # the next trip meets an end again
            while _LARGE <= size < _MOST_AT_ONCE:
                pieces.append(jail.receive(_MORE_SECONDS))
                size += len(pieces[-1])
        return b"".join(pieces)

    def exchange(self, number: int, turn: int, seconds: float, data: bytes) -> bytes:
        self.send(number, turn, seconds, data)
        return self.receive(number)

    def close(self, number: int) -> str:
        jail = self._lines.pop(number).jail
        jail.close()
        return jail.error_output()
