"""The connection to a named session at a server, whose turns keep other clients out too."""

import contextlib
import threading
from collections.abc import Iterator

from ..backends.jail import Launcher, Spec
from ..backends.remote.protocol import KeepTurn
from .channel import ChannelClosed
from .connection import Connection


class SharedConnection(Connection):
    """Asks the server to let no other client in between the requests of one turn, or of one read."""

    def __init__(self, backend: str, spec: Spec, launcher: Launcher) -> None:
        self._depth = 0  # the turns and reads that are under way, on any thread
        self._counting = threading.Lock()
        super().__init__(backend, spec, launcher)
        self.on_start.append(lambda channel: self._count(0))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn(), self._kept():
            yield

    @contextlib.contextmanager
    def look(self) -> Iterator[None]:
        with super().look(), self._kept():
            yield

    @contextlib.contextmanager
    def _kept(self) -> Iterator[None]:
        try:
            self._count(1)
            yield
        finally:
            self._count(-1)

    def _count(self, step: int) -> None:
        """Changes the depth, and tells the server if that is news. A step of 0 is for a new link."""
        with self._counting, contextlib.suppress(ChannelClosed):  # the next request finds that out
            was_kept = step != 0 and self._depth > 0
            self._depth += step
            if was_kept != (self._depth > 0):
                self.channel.send(KeepTurn(keeps=not was_kept))
