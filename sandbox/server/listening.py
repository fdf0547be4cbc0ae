"""Runs the application on a socket, until a signal stops it."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections import Counter
from collections.abc import Callable, Iterator

import uvicorn

from .app import create_app
from .connections import ConnectionAcceptor, WebSocketProtocol
from .guard import AccessRules
from .manager import Manager
from .revocations import Revocations
from .token_watcher import TokenWatcher

_PING_SECONDS = 10
_PONG_SECONDS = 20
_LOGGED_A_MINUTE = 5
# Each connection inherits these: the kernel drops one whose other end has gone, or reads nothing, for 30 s.
_TCP_OPTIONS = {socket.TCP_USER_TIMEOUT: 30_000, socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 10}


def bind(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound to this address and does not listen yet. Raises OSError."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    # asyncio turns Nagle's delay off only if the protocol is named.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


class _LogRateLimit(logging.Filter):
    """Lets each of a library's messages through a few times a minute, as a client can cause it at will."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0
        self._counts: Counter[tuple[str, int]] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if (minute := int(record.created // 60)) != self._minute:
            self._minute = minute
            self._counts = Counter()
        self._counts[source := (record.pathname, record.lineno)] += 1
        return self._counts[source] <= _LOGGED_A_MINUTE


class SandcellServer(uvicorn.Server):
    """uvicorn's server, with a quota on connections and a shutdown that lets calls finish.

    `tls` is the paths of a certificate and its key. Raises OSError if they cannot be used.
    """

    def __init__(
        self,
        manager: Manager,
        access: AccessRules,
        tls: tuple[str, str | None] | None,
        on_ready: Callable[[], object],
        watcher: TokenWatcher | None,
    ) -> None:
        self._manager = manager
        self._on_ready = on_ready
        self._watcher = watcher
        self._connections = ConnectionAcceptor(manager.quotas)
        self._revocations = Revocations(manager, self._connections.disconnect)
        for library in "uvicorn.error", "asyncio":
            logging.getLogger(library).addFilter(_LogRateLimit())
        # Below this level, uvicorn logs each address with its query, where Jupyter's clients put the token.
        config = uvicorn.Config(
            create_app(manager, access, self._connections.check_room, self._revocations),
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            lifespan="on",
            loop="asyncio",  # the same whatever else is installed
            ws=WebSocketProtocol,
            ws_max_size=manager.quotas.request_bytes,
            ws_per_message_deflate=False,
            ws_ping_interval=_PING_SECONDS,
            ws_ping_timeout=_PONG_SECONDS,
            server_header=False,
            timeout_graceful_shutdown=1,
            ssl_certfile=tls[0] if tls else None,
            ssl_keyfile=tls[1] if tls else None,
        )
        config.load()
        if config.ssl:  # a session ticket can stall the handshake of websockets' threaded client
            config.ssl.num_tickets = 0
        super().__init__(config)
        self.server_state = self._connections.state

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        (listener,) = sockets
        await super().startup([])
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        self._accepting = asyncio.create_task(
            self._connections.accept(listener, self.config, self.lifespan.state)
        )
        if self._watcher:
            self._manager.spawn(self._watcher.watch(self._revocations.revoke))
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._manager.stop_calls()  # while their clients can still be told
        await asyncio.sleep(0.1)  # for those last replies to leave
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Makes signals stop the server in order. uvicorn's handler skips the saving at a second Ctrl-C."""
        loop = asyncio.get_running_loop()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number is signal.SIGHUP and self._watcher:
                loop.add_signal_handler(number, self._watcher.read_now)
            elif number is signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                loop.add_signal_handler(number, setattr, self, "should_exit", True)
        yield
