"""A port of the sandbox, shown on the host's loopback."""

import contextlib
import socket
import threading
import time
from typing import Self

from . import forks
from .errors import SandboxError, UsageError
from .host import visitors
from .host.connection import Connection
from .host.streams import Stream, splice
from .wire import messages as wire

MAX_CONNECTIONS = 64  # at once; further ones wait to be accepted
_HEAD_SECONDS = 30  # for a visitor to say what it wants
_STARTING_SECONDS = 10  # for a job's server to begin to listen
_NO_SOCKETS = (
    "This sandbox has no sockets, so no server can listen in it: the restricted backend allows none "
    "unless it has a network. Use the docker or the bubblewrap backend."
)


class Port:
    """A listener on the host's loopback that passes each connection to a server in the sandbox.

    `Sandbox.forward` makes it. It listens until it or its sandbox is closed.

    Attributes:
        url: where to reach the sandbox's server, such as "http://127.0.0.1:41234".
        host_port: the number in that.
        sandbox_port: the number that the server listens on.
    """

    def __init__(self, connection: Connection, number: int) -> None:
        if type(number) is not int or not 0 < number < 65536:
            raise ValueError(f"A port is a whole number from 1 to 65535, not {number!r}.")
        self._connection = connection
        self._require_sockets()
        self.sandbox_port = number
        with forks.postponed():
            self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
            forks.keep_from_children(self._listener)
        self.host_port: int = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.host_port}"
        self._gate = visitors.Gate(self.host_port)
        self._owned = contextlib.ExitStack()
        self._owned.enter_context(self._listener)
        # A browser tries this address first for a name under localhost, so nobody else may have it.
        with contextlib.suppress(OSError):
            self._owned.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", self.host_port))
        self._changed = threading.Condition()
        self._visitors: set[socket.socket] = set()
        self.closed = False
        self._jobs_at_last_answer: set[str] = set()
        self._accepting = threading.Thread(target=self._accept, name="sandcell-port", daemon=True)
        self._accepting.start()

    def close(self) -> None:
        """Stops listening, and cuts every connection."""
        if self._connection.is_inherited:
            return
        with self._changed:
            if self.closed:
                return
            self.closed = True
            self._changed.notify_all()
            for visitor in self._visitors:
                with contextlib.suppress(OSError):
                    visitor.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):  # a visit is what ends a wait in `accept` on every system
            socket.create_connection(("127.0.0.1", self.host_port), timeout=1).close()
        self._accepting.join(1)
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Port {self.sandbox_port} at {self.url}{', closed' if self.closed else ''}>"

    def _require_sockets(self) -> None:
        try:
            self._open(0).close()  # nothing can listen there, so no server is disturbed
        except OSError as error:
            if error.errno == visitors.UNSUPPORTED:
                raise UsageError(_NO_SOCKETS) from None

    def _open(self, number: int) -> Stream:
        with self._connection.look():
            streams = self._connection.channel.streams
        return streams.open(wire.LocalPort(port=number))

    def _reach_server(self) -> Stream:
        """Connects. It waits while a job that is newer than the last answer may be starting the server."""
        deadline = time.monotonic() + _STARTING_SECONDS
        while True:
            jobs = self._connection.jobs.running_keys()
            try:
                stream = self._open(self.sandbox_port)
            except OSError:
                if jobs <= self._jobs_at_last_answer or time.monotonic() > deadline:
                    raise
                with self._changed:
                    if self._changed.wait_for(lambda: self.closed, 0.1):
                        raise
            else:
                self._jobs_at_last_answer = jobs
                return stream

    def _accept(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.closed or len(self._visitors) < MAX_CONNECTIONS)
                if self.closed:
                    return
            try:
                visitor = self._listener.accept()[0]
            except OSError:  # out of descriptors, for now
                with self._changed:
                    self._changed.wait(0.1)
                continue
            with self._changed:
                if self.closed:
                    return visitor.close()
                self._visitors.add(visitor)
            threading.Thread(target=self._serve, args=[visitor], name="sandcell-port", daemon=True).start()

    def _serve(self, visitor: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                if visitors.is_this_user(visitor):
                    self._join(visitor)
        finally:
            with self._changed:
                self._visitors.discard(visitor)
                visitor.close()
                self._changed.notify_all()

    def _join(self, visitor: socket.socket) -> None:
        visitor.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        head = visitors.read_head(visitor, _HEAD_SECONDS)
        if refusal := self._gate.refusal(head):
            return visitors.turn_away(visitor, refusal)
        try:
            stream = self._reach_server()
        except (OSError, SandboxError) as error:
            if visitors.is_http(head):
                reason = f"No server answers on the sandbox's port {self.sandbox_port}"
                cause = "" if isinstance(error, OSError) else f": {error}"
                visitors.turn_away(visitor, visitors.response("502 Bad Gateway", f"{reason}{cause or '.'}"))
            return
        with stream:
            stream.sendall(head)
            splice(stream, visitor)
