"""Runs the application on a socket, until a signal stops it."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from .app import create_app
from .guard import Door
from .manager import Manager

_PING_SECONDS = 10  # a WebSocket whose client has gone is closed within twice this


def bind(host: str, port: int) -> socket.socket:
    """Raises OSError."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    # asyncio turns Nagle's delay off only if the protocol is named.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


class Server(uvicorn.Server):
    """`tls` is the files of a certificate and its key. Raises OSError if they cannot be used."""

    def __init__(
        self, manager: Manager, door: Door, tls: tuple[str, str | None] | None, on_ready: Callable[[], object]
    ) -> None:
        self._manager, self._on_ready = manager, on_ready
        # Below this level, uvicorn logs each address with its query, where Jupyter's clients put the token.
        config = uvicorn.Config(
            create_app(manager, door),
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            lifespan="on",
            ws="websockets-sansio",
            ws_max_size=manager.caps.request_bytes,
            ws_per_message_deflate=False,
            ws_ping_interval=_PING_SECONDS,
            ws_ping_timeout=_PING_SECONDS,
            server_header=False,
            timeout_graceful_shutdown=1,
            ssl_certfile=tls[0] if tls else None,
            ssl_keyfile=tls[1] if tls else None,
        )
        config.load()
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._manager.stop_calls()  # while their clients can still be told
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would skip the saving at a second Ctrl-C, and then die of the signal."""
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number is signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, setattr, self, "should_exit", True)
        yield
