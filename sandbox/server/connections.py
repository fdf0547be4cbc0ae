"""Accepts no more connections than there are open files for, and drops those that stay silent."""

import asyncio
import contextlib
import logging
import socket
import struct
import time

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState

from .guard import OWNER
from .quotas import Quotas
from .refusals import NoOpenFiles

_SILENT_SECONDS = 10
_SILENT_SECONDS_WHEN_FULL = 1  # when others wait to come in
_RETRY_SECONDS = 0.05
_LAST_DATA = struct.Struct("52xI")  # tcpi_last_data_recv: milliseconds since any came, or since it connected
_log = logging.getLogger("uvicorn.error")  # on which repeats are held back


class HttpProtocol(H11Protocol):
    """Closes a connection that sends no request. uvicorn would wait for ever, with no token seen."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.quiet_since = time.monotonic()
        self._watch(self.cycle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self.quiet_since = time.monotonic()
        super().on_response_complete()

    @property
    def has_a_request(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _watch(self, request: object) -> None:
        self._timer = self.loop.call_later(_SILENT_SECONDS, self._drop_if_silent, request)

    def _drop_if_silent(self, earlier: object) -> None:
        if self.transport.is_closing() or self.transport.get_protocol() is not self:  # it became a WebSocket
            return
        if self.cycle is earlier and not self.has_a_request:
            self.transport.close()
        else:
            self._watch(self.cycle)


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """Wants no answer to its pings from Jupyter's clients, as a synchronous one answers only while it reads.

    Their machine must still acknowledge each ping, so the kernel finds one that has gone.
    """

    def start_keepalive(self) -> None:
        if self.scope["path"].startswith("/api/"):
            self.ping_timeout = None
        super().start_keepalive()


class ConnectionAcceptor:
    """Accepts connections up to the quota. asyncio would take them all, and spin once no file is left."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self.state = ServerState()
        self._arriving: dict[asyncio.Task[None], float] = {}  # since when; TLS takes several round trips

    def check_room(self) -> None:
        """Raises RequestRefused when only a few connections are left, which are kept for saying so."""
        most = self._quotas.connections - max(2, self._quotas.connections // 16)
        if len(open := self.state.connections) > most and sum(map(_is_in_use, open)) > most:
            raise NoOpenFiles(
                f"The server has all the connections that its {self._quotas.open_files} open files allow "
                "(ulimit -n). Try again later."
            )

    def disconnect(self, owner: str) -> None:
        """Drops each connection whose latest request came with this token, whichever front has it."""
        for each in list(self.state.connections):
            # A connection has no scope until its first request.
            if (getattr(each, "scope", None) or {}).get(OWNER) == owner:
                each.transport.abort()

    async def accept(
        self, listener: socket.socket, config: uvicorn.Config, app_state: dict[str, object]
    ) -> None:
        """Accepts connections until it is cancelled. Those that do not fit wait in the kernel's queue."""
        loop = asyncio.get_running_loop()

        async def take_in(client: socket.socket) -> None:
            with contextlib.suppress(OSError):  # it has left, or failed at TLS
                await loop.connect_accepted_socket(
                    lambda: HttpProtocol(config, self.state, app_state),
                    client,
                    ssl=config.ssl,
                    ssl_handshake_timeout=_SILENT_SECONDS if config.ssl else None,
                )

        while True:
            if self._count() >= self._quotas.connections:
                self._drop_the_silent()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                _log.warning("Cannot accept a connection: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if self._count() > self._quotas.connections // 2 and _waited_in_silence(client):
                client.close()  # at once, or a queue of such would hold up those behind it
                continue
            self._arriving[task := asyncio.create_task(take_in(client))] = time.monotonic()
            task.add_done_callback(self._arriving.pop)

    def _count(self) -> int:
        return len(self.state.connections) + len(self._arriving)

    def _drop_the_silent(self) -> None:
        long_ago = time.monotonic() - _SILENT_SECONDS_WHEN_FULL
        for task, since in self._arriving.items():
            if since < long_ago:
                task.cancel()
        for each in list(self.state.connections):
            if isinstance(each, HttpProtocol) and not _is_in_use(each) and each.quiet_since < long_ago:
                each.transport.abort()


def _waited_in_silence(client: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        if client.recv(1, socket.MSG_PEEK):
            return False
    info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size)
    return bool(_LAST_DATA.unpack(info)[0] > _SILENT_SECONDS_WHEN_FULL * 1000)


def _is_in_use(connection: object) -> bool:
    if isinstance(connection, HttpProtocol):
        return connection.has_a_request or connection.transport.get_write_buffer_size() > 0
    return True
