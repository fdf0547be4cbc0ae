"""The server's side of TLS, on a stream that is no socket."""

import contextlib
import ssl
from collections.abc import Callable
from typing import TypeVar

from ..host.streams import Stream

Value = TypeVar("Value")
_PIECE = 1 << 18


class TlsStream:
    """A TLS connection from the sandbox, for one thread. Making it does the handshake. Raises OSError."""

    def __init__(self, stream: Stream, context: ssl.SSLContext, first_bytes: bytes) -> None:
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._incoming.write(first_bytes)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._drive(self._tls.do_handshake)

    @property
    def server_name(self) -> str | None:
        """The name that the client asked for, which `note_server_name` has kept."""
        return getattr(self._tls, "asked_for", None)

    def recv(self, size: int, /) -> bytes:
        try:
            return self._drive(lambda: self._tls.read(size))
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            return b""

    def sendall(self, data: bytes, /) -> None:
        self._drive(lambda: self._tls.write(data))

    def say_goodbye(self) -> None:
        """Tells the client that nothing was cut off."""
        with contextlib.suppress(ssl.SSLError):  # which is its wait for the client's own goodbye
            self._tls.unwrap()
        self._stream.sendall(self._outgoing.read())

    def _drive(self, step: Callable[[], Value]) -> Value:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                pass
            finally:
                self._stream.sendall(self._outgoing.read())
            if data := self._stream.recv(_PIECE):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()


def note_server_name(tls: ssl.SSLSocket | ssl.SSLObject, name: str | None, context: object) -> None:
    """Keeps the name that a client asks for. `ssl` tells it only to an `sni_callback` such as this."""
    vars(tls)["asked_for"] = name
