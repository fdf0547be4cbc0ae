"""Connects to a listed host: looks it up once, checks its addresses, and uses the host's proxy."""

import base64
import dataclasses
import errno
import ipaddress
import socket
import time
import urllib.request
from urllib.parse import SplitResult, unquote, urlsplit

import h11

from . import hosts
from .hosts import Address, Entry
from .refusals import NetworkDenied, in_words

CONNECT_SECONDS = 10
_SCHEMES = {80: "http", 443: "https", 8443: "https"}  # whose proxy a port takes; any other takes `all_proxy`


def resolve(name: str, port: int) -> list[str]:
    """Looks a name up. Nothing else here does, but for the proxy's own name. Raises OSError."""
    return [str(found[4][0]) for found in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)]


def dial(address: str, port: int, seconds: float) -> socket.socket:
    """Opens a TCP connection, and is the only function here that does. Raises OSError."""
    return socket.create_connection((address, port), seconds)


@dataclasses.dataclass(frozen=True)
class Route:
    """The checked way to one host and port."""

    host: str
    port: int
    addresses: list[Address]
    proxy: SplitResult | None = None
    asked_of_proxy: str = ""  # the name or the address that the proxy is told

    @property
    def is_loopback(self) -> bool:
        return not self.proxy and all(address.is_loopback for address in self.addresses)

    @property
    def is_forwarded(self) -> bool:
        """Whether each request goes to the proxy itself. Most proxies make no tunnel to port 80."""
        return self.proxy is not None and self.port == 80

    def proxy_headers(self) -> list[tuple[bytes, bytes]]:
        if not self.proxy or self.proxy.username is None:
            return []
        credentials = f"{unquote(self.proxy.username)}:{unquote(self.proxy.password or '')}"
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(credentials.encode()))]

    def connect(self) -> socket.socket:
        """Connects, through the proxy if there is one. Raises OSError."""
        connection = self._through(self.proxy) if self.proxy else self._directly()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _directly(self) -> socket.socket:
        deadline = time.monotonic() + CONNECT_SECONDS
        failure: OSError = TimeoutError(errno.ETIMEDOUT, "it did not answer")
        for tried, address in enumerate(self.addresses):
            # An address that is silent, as IPv6 often is, must leave time for the next.
            seconds = (deadline - time.monotonic()) / min(len(self.addresses) - tried, 3)
            try:
                return dial(str(address), self.port, max(seconds, 0.1))
            except OSError as error:
                if error.errno:
                    failure = error
        raise failure

    def _through(self, proxy: SplitResult) -> socket.socket:
        try:
            connection = dial(proxy.hostname or "", proxy.port or 80, CONNECT_SECONDS)
        except OSError as error:
            raise OSError(
                errno.EHOSTUNREACH, f"the host's proxy is out of reach: {in_words(error)}"
            ) from None
        try:
            if not self.is_forwarded:
                self._ask_for_tunnel(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _ask_for_tunnel(self, connection: socket.socket) -> None:
        target = hosts.joined(self.asked_of_proxy, self.port).encode()
        http = h11.Connection(h11.CLIENT)
        request = h11.Request(
            method="CONNECT", target=target, headers=[(b"Host", target), *self.proxy_headers()]
        )
        connection.sendall(http.send(request) + (http.send(h11.EndOfMessage()) or b""))
        try:
            while not isinstance(reply := http.next_event(), h11.Response):
                if reply is h11.NEED_DATA:  # byte by byte, as what follows the reply is the server's
                    http.receive_data(connection.recv(1))
        except h11.ProtocolError:
            raise OSError(errno.EPROTO, "the host's proxy does not speak HTTP") from None
        if not 200 <= reply.status_code < 300:
            raise OSError(errno.ECONNREFUSED, f"the host's proxy answered {reply.status_code}")


def route_to(entry: Entry, host: str, port: int) -> Route:
    """Resolves a host that `entry` lists, and keeps the addresses that it may lead to. Raises OSError."""
    proxy = _proxy_for(host, port)
    is_exact = not (entry.is_wildcard or entry.is_under_wildcard)
    try:
        found = _addresses_of(host, port)
    except OSError as error:
        if proxy and is_exact:  # behind a proxy, often only that can look names up
            return Route(host, port, [], proxy, asked_of_proxy=host)
        raise OSError(errno.EHOSTUNREACH, f"its name was not found ({in_words(error)})") from None
    scopes = {address: hosts.scope_of(address) for address in found}
    if not (allowed := [address for address, scope in scopes.items() if entry.permits(scope)]):
        if "private" in scopes.values():
            exact = hosts.joined(host, port)
            raise NetworkDenied(f"it leads to a private address, for which it must be listed as {exact}")
        raise NetworkDenied("it leads to a link-local or reserved address, which a name may not")
    if not proxy or all(address.is_loopback for address in allowed):
        return Route(host, port, allowed)
    # A proxy looks a name up again. Under a wildcard the code chose the name, so it gets the address.
    is_doubtful = not is_exact or len(allowed) < len(scopes)
    return Route(host, port, allowed, proxy, asked_of_proxy=str(allowed[0]) if is_doubtful else host)


def _addresses_of(host: str, port: int) -> list[Address]:
    if address := hosts.address_of(host):
        return [address]
    found = hosts.LOCALHOST[1:] if hosts.is_local_name(host) else resolve(host, port)
    return [ipaddress.ip_address(each.partition("%")[0]) for each in found]


def _proxy_for(host: str, port: int) -> SplitResult | None:
    if host in hosts.LOCALHOST or hosts.is_local_name(host):
        return None
    proxies = urllib.request.getproxies()
    url = proxies.get(_SCHEMES.get(port, "all")) or proxies.get("all")
    if not url or urllib.request.proxy_bypass(hosts.joined(host, port)):
        return None
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        is_usable = proxy.scheme == "http" and proxy.hostname and proxy.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:  # its address is not shown, as that may hold a password
        raise OSError(errno.EHOSTUNREACH, "the host's proxy setting is not of the form http://host:port")
    return proxy
