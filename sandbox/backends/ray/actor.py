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
_LARGE = 1 << 15
_MORE_SECONDS = 0.002
_MAX_AT_ONCE = 8 << 20


class _HeldJail:
    def __init__(self, jail: Jail) -> None:
        self.jail = jail
        self.sent = 0
        self.changed = threading.Condition()


class JailActor:
    def __init__(self) -> None:
        self._jails: dict[int, _HeldJail] = {}
        self._numbers = itertools.count()

    def ping(self) -> None:
        pass

    def launch(self, name: str, spec: Spec) -> Launched:
        try:
            jail, config = launch(name, spec)
        except SandboxError as error:
            return class_named(public_name(error), CannotStart)(str(error))
        self._jails[number := next(self._numbers)] = _HeldJail(jail)
        return number, config

    def discard(self, launched: Launched) -> None:
        """Closes a jail that the caller no longer waits for."""
        if isinstance(launched, tuple):
            self.close(launched[0])

    def send(self, number: int, turn: int, seconds: float, *pieces: bytes) -> None:
        """Ray's threads keep no order, so each message waits for its turn."""
        held = self._jails[number]
        with held.changed:
            if not held.changed.wait_for(lambda: held.sent == turn, seconds):
                raise ConnectionError("an earlier message never came")
            held.jail.send(b"".join(pieces), seconds)
            held.sent += 1
            held.changed.notify_all()

    def receive(self, number: int) -> bytes:
        jail = self._jails[number].jail
        try:
            pieces = [jail.receive(_LONG_POLL)]
        except TimeoutError:
            return b""
        size = len(pieces[0])
        with contextlib.suppress(OSError, EOFError):  # the next trip meets an end again
            while _LARGE <= size < _MAX_AT_ONCE:
                pieces.append(jail.receive(_MORE_SECONDS))
                size += len(pieces[-1])
        return b"".join(pieces)

    def exchange(self, number: int, turn: int, seconds: float, data: bytes) -> bytes:
        self.send(number, turn, seconds, data)
        return self.receive(number)

    def close(self, number: int) -> str:
        jail = self._jails.pop(number).jail
        jail.close()
        return jail.error_output()
