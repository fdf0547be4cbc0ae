"""Sockets that one thread sends on while another receives, as a channel with streams does."""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import ssl

Value = TypeVar("Value")


def send_all(connection: "socket.socket | SharedTls", data: bytes, seconds: float) -> None:
    """Sends within `seconds`, and leaves the socket's one timeout for its reader to set. Raises OSError."""
    rest = memoryview(data)
    deadline = time.monotonic() + seconds
    while rest:
        try:
            rest = rest[connection.send(rest) :]
        except TimeoutError:
            if time.monotonic() > deadline:
                raise


class SharedTls:
    """A TLS socket whose reader and writer wait at the same time, but enter OpenSSL one at a time."""

    def __init__(self, connection: "ssl.SSLSocket") -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._seconds = 1.0
        connection.setblocking(False)

    def settimeout(self, seconds: float) -> None:
        self._seconds = seconds

    def send(self, data: memoryview) -> int:
        return self._attempt(lambda: self._connection.send(data[: 1 << 16]))

    def recv(self, size: int) -> bytes:
        return self._attempt(lambda: self._connection.recv(size))

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _attempt(self, step: Callable[[], Value]) -> Value:
        import ssl

        while True:
            try:
                with self._lock:
                    return step()
            except ssl.SSLWantReadError:
                event = selectors.EVENT_READ
            except ssl.SSLWantWriteError:
                event = selectors.EVENT_WRITE
            if not is_ready(self._connection, self._seconds, event):
                raise TimeoutError


def is_ready(connection: socket.socket, seconds: float, event: int = selectors.EVENT_READ) -> bool:
    """Waits that long for a socket to be readable, or writable. A closed one is ready, to fail."""
    with selectors.DefaultSelector() as selector:
        try:
            selector.register(connection, event)
        except ValueError:
            return True
        return bool(selector.select(seconds))
