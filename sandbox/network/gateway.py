"""Makes each connection that a sandbox asks for, once the list, the limits and the audit log allow it.

What the guest says of a host is only a request. It is checked here, and nothing is looked up before that.
"""

import contextlib
import errno
import functools
import re
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping

from ..backends.sockets import is_ready
from ..errors import AuditFailed
from ..host.audit import AuditLog
from ..host.channel import TICK, Channel
from ..host.streams import Stream, splice
from ..limits import Limits
from ..text import printable
from ..wire import messages as wire
from . import certificates, dialling, hosts
from .exchange import Exchange
from .hosts import Entry
from .refusals import NetworkDenied, in_words
from .secrets import Secret, Substitution, checked, placeholder

MAX_NEW_CONNECTIONS = 10_000  # from the end of one call to the end of the next
_MAX_NOTES = 5  # likewise
_MAX_LOGGED_REFUSALS = 100  # likewise
_CLOSING_SECONDS = 0.5  # for which a connection that the sandbox has closed may still be open here
_NOT_IN_A_HOST = re.compile(r"[^A-Za-z0-9_.:-]")  # so that a name cannot put a sentence into a note
_TLS = b"\x16"
_HTTP = re.compile(rb"\s*[A-Za-z-]{3,20} ")
# The guest is Linux, whatever the host is.
_IN_LINUX = {errno.EACCES: 13, errno.EMFILE: 24, errno.ETIMEDOUT: 110, errno.ECONNREFUSED: 111}
_UNREACHABLE_IN_LINUX = 113


class Gateway:
    """One sandbox's way out. It outlasts the sandbox's guests, and may be used from any thread.

    Raises:
        TypeError, ValueError: a host or a secret is mistaken.
    """

    def __init__(
        self, listed: Iterable[str], secrets: Mapping[str, Secret], limits: Limits, audit: AuditLog
    ) -> None:
        self.entries = hosts.parse_list(listed)
        self._shared_places: threading.Semaphore | None = None
        self._secrets = checked(secrets, self.entries)
        self._limits = limits
        self._audit = audit
        self._trusted = certificates.trusted_by_host()
        self._authority = certificates.Authority() if secrets else None
        self._lock = threading.Condition()  # notified when a connection ends
        self._open = 0
        # Since the last call ended:
        self._notes: dict[str, None] = {}
        self._bytes = self._begun = self._refused = 0

    @property
    def has_connections(self) -> bool:
        return self._open > 0

    def allow(self, more: Iterable[str]) -> None:
        """Adds to the list. Raises ValueError."""
        self.entries = list(dict.fromkeys([*self.entries, *hosts.parse_list(more)]))

    def hold_to(self, wanted: Iterable[str] | None, places: threading.Semaphore | None) -> None:
        """Cuts a server's list down to what its client wants. Each connection will take one of `places`."""
        self._shared_places = places
        if wanted is not None:
            ceiling = self.entries
            self.entries = [part for each in hosts.parse_list(wanted) for part in hosts.within(each, ceiling)]

    def guest_config(self) -> wire.NetworkConfig:
        """Gives all that the guest learns of the network, which holds no secret and no key."""
        return wire.NetworkConfig(
            placeholders={name: placeholder(name) for name in self._secrets},
            certificates=self._trusted + (self._authority.certificate if self._authority else ""),
        )

    def serve(self, channel: Channel, backend: str) -> None:
        """Takes the connections of a new guest. They end with its channel."""
        channel.streams.serve(wire.Dial, functools.partial(self._take, backend))

    def usable_secrets(self) -> dict[str, Secret]:
        """Gives the secrets that are for some host of the list."""
        return {name: secret for name, secret in self._secrets.items() if secret.is_used_with(self.entries)}

    def end_call(self) -> list[str]:
        """Renews the allowances, and gives what the call's observation is to say of connections."""
        with self._lock:
            notes = list(self._notes)
            self._notes = {}
            self._bytes = self._begun = self._refused = 0
        return notes

    def await_ends(self) -> None:
        """Gives an ended guest's connections a moment to close, and to finish their log lines."""
        with self._lock:
            self._lock.wait_for(lambda: not self._open, _CLOSING_SECONDS)

    def _take(self, backend: str, stream: Stream, dial: wire.Dial) -> None:
        """Carries one connection from its request to its end, on a thread of its own."""
        where = hosts.joined(_NOT_IN_A_HOST.sub("?", dial.host[:253]), dial.port % 65536)
        with contextlib.ExitStack() as stack:
            try:
                if not (listed := self._listed(dial)):
                    return stream.close(_IN_LINUX[errno.EACCES])
                entry, host = listed
                where = hosts.joined(host, dial.port)
                stack.enter_context(self._counted())
                log = stack.enter_context(self._audit.record(backend, "network", where, "allowed"))
            except AuditFailed:
                refusal = NetworkDenied("the audit log cannot be written", errno.ECONNREFUSED)
                return self._report(stream, where, refusal)
            except NetworkDenied as refusal:
                self._log_refusal(backend, where)
                if dial.host in ("127.0.0.1", "::1"):  # a client tries both, and one note is enough
                    where = hosts.joined("localhost", dial.port % 65536)
                return self._report(stream, where, refusal)
            try:
                self._carry(stream, dialling.route_to(entry, host, dial.port))
                log("ok")
            except OSError as error:
                log("denied" if isinstance(error, NetworkDenied) else "error")
                self._report(stream, where, error)

    def _listed(self, dial: wire.Dial) -> tuple[Entry, str] | None:
        """Finds the entry and the plain host, or None for the sandbox's own server. Raises NetworkDenied."""
        try:
            host = hosts.plain(dial.host)
        except ValueError as error:
            raise NetworkDenied(str(error)) from None
        if entry := hosts.find(self.entries, host, dial.port):
            return entry, host if entry.is_wildcard else entry.host
        if dial.is_served_inside:
            return None
        address = hosts.address_of(host)
        is_usual = dial.port in hosts.WEB_PORTS and (not address or hosts.scope_of(address) == "public")
        wanted = host if is_usual else hosts.joined("localhost" if dial.is_loopback else host, dial.port)
        why = "it is not on the list of hosts"
        if dial.is_loopback:
            why = "nothing in the sandbox listens there, and the host's own port is not on the list"
        raise NetworkDenied(
            f"{why}. Only the person can allow it: with `/net {wanted}` in the chat, or `--net {wanted}` "
            "(network=) at the start"
        )

    def _log_refusal(self, backend: str, where: str) -> None:
        with self._lock:
            self._refused += 1
            is_logged = self._refused <= _MAX_LOGGED_REFUSALS
        if is_logged:
            with (
                contextlib.suppress(AuditFailed),
                self._audit.record(backend, "network", where, "refused") as log,
            ):
                log("denied")

    def _report(self, stream: Stream, where: str, error: OSError) -> None:
        """Notes a failure for the observation, and only then lets the code know of it."""
        self._note_failure(stream, where, error)
        stream.close(_IN_LINUX.get(error.errno or 0, _UNREACHABLE_IN_LINUX))

    def _note_failure(self, stream: Stream, where: str, error: OSError) -> None:
        if not stream.is_closed:  # or the sandbox has given it up itself, or has been told already
            verb = "was refused" if isinstance(error, NetworkDenied) else "failed"
            self._note(f"The connection to {where} {verb}: {in_words(error)}.")

    def _note(self, text: str) -> None:
        with self._lock:
            if len(self._notes) < _MAX_NOTES:
                self._notes[printable(text[:1000])] = None

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        """Holds one of the places for connections. Raises NetworkDenied."""
        with self._lock:
            most = self._limits.connections
            if not self._lock.wait_for(lambda: self._open < most, _CLOSING_SECONDS):
                reason = (
                    f"{most} connections are open already. Close some, or raise connections (--connections)"
                )
                raise NetworkDenied(reason, errno.EMFILE)
            if self._begun >= MAX_NEW_CONNECTIONS:
                reason = f"one call may open {MAX_NEW_CONNECTIONS:,} connections. Use each for many requests"
                raise NetworkDenied(reason, errno.EMFILE)
            if (places := self._shared_places) and not places.acquire(blocking=False):
                raise NetworkDenied(
                    "the server has all the connections that it may. Try again later", errno.EMFILE
                )
            self._open += 1
            self._begun += 1
        try:
            yield
        finally:
            with self._lock:
                self._open -= 1
                self._lock.notify_all()
            if places:
                places.release()

    def _count_bytes(self, size: int) -> None:
        with self._lock:
            self._bytes += size
            is_spent = self._bytes > self._limits.network_mb << 20
        if is_spent:
            most = self._limits.network_mb
            self._note(f"Connections were cut: one call may move {most} MB. Raise network_mb (--network-mb).")
            raise OSError(errno.ECONNABORTED, "it met the limit on bytes")

    def _carry(self, stream: Stream, route: dialling.Route) -> None:
        stream.accept()  # as allowed
        with route.connect() as connection:
            stream.accept()  # as connected
            meant = {name: each.entry_for(route.host, route.port) for name, each in self._secrets.items()}
            secrets = {name: self._secrets[name] for name, entry in meant.items() if entry}
            if not secrets and not route.is_forwarded:
                return splice(stream, connection, self._count_bytes)
            # Another port of a secret's host may be its database's, unless the secret names that port.
            is_web = route.port in hosts.WEB_PORTS or any(entry and entry.port for entry in meant.values())
            first_bytes = stream.recv() if is_web else _first_bytes(stream, connection)
            is_tls = first_bytes.startswith(_TLS)
            if not (is_web or is_tls or _HTTP.match(first_bytes)):
                connection.sendall(first_bytes)
                return splice(stream, connection, self._count_bytes)
            substitution = Substitution(secrets) if secrets else None
            exchange = Exchange(stream, route, connection, substitution, self._count_bytes)
            if is_tls and self._authority and not route.is_forwarded:
                verifying = certificates.verifying_context(self._trusted)
                exchange.open_tls(first_bytes, self._authority.context_for(route.host), verifying)
                first_bytes = b""
            try:
                exchange.serve(first_bytes)
            except OSError as error:
                self._note_failure(stream, hosts.joined(route.host, route.port), error)
                exchange.explain(error)
                raise


def _first_bytes(stream: Stream, connection: socket.socket) -> bytes:
    """Waits for what the sandbox sends first. Gives nothing if the server speaks first."""
    while not stream.wait_readable(TICK):
        if is_ready(connection, 0):
            return b""
    return stream.recv()
