"""The list of hosts that a sandbox may reach, and which addresses each entry may lead to."""

import contextlib
import dataclasses
import ipaddress
import re
from collections.abc import Iterable, Sequence
from typing import Literal

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Scope = Literal["public", "private", "link-local", "nowhere"]

WEB_PORTS = (80, 443)
# The guest's C library turns `localhost` into an address by itself, so these cannot be told apart.
LOCALHOST = ("localhost", "127.0.0.1", "::1")
_LABEL = re.compile(r"[a-z0-9_][a-z0-9_-]{0,62}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")  # a resolver reads a name that ends so as an address: 127.1
_HOST_AND_PORT = re.compile(r"(?:\[(?P<bracketed>[^]]*:[^]]*)\]|(?P<plain>[^:]*))(?::(?P<port>[0-9]{1,5}))?")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_IPV6_IN_USE = ipaddress.ip_network("2000::/3")
# Clouds' metadata services that lie outside the link-local ranges: AWS, Google, Alibaba, Azure and Oracle.
_METADATA = {
    ipaddress.ip_address(each)
    for each in ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "192.0.0.192")
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One entry of the list."""

    host: str  # a name or an address in its plain form; of a wildcard, what follows `*.`
    port: int | None = None  # None stands for 80 and 443
    is_wildcard: bool = False
    may_be_private: bool = False
    is_under_wildcard: bool = False  # a client's, which only a wildcard of its server's covers

    def __str__(self) -> str:
        host = f"*.{self.host}" if self.is_wildcard else self.host
        return host if self.port is None else joined(host, self.port)

    @property
    def ports(self) -> tuple[int, ...]:
        return WEB_PORTS if self.port is None else (self.port,)

    def names(self, host: str) -> bool:
        """Says whether it stands for `host`, which is in its plain form."""
        if self.is_wildcard:
            return host.endswith(f".{self.host}") and address_of(host) is None
        return is_same_host(host, self.host)

    def covers(self, other: "Entry") -> bool:
        """Says whether it stands for every host and port that `other` does."""
        host = f"*.{other.host}" if other.is_wildcard else other.host
        return self.names(host) and set(other.ports) <= set(self.ports)

    def permits(self, scope: Scope) -> bool:
        """Says whether it may lead to an address of that scope."""
        if scope == "link-local":
            return self.may_be_private and address_of(self.host) is not None
        return scope == "public" or (scope == "private" and self.may_be_private)


def parse(text: str) -> Entry:
    """Reads `host`, `host:port`, `*.domain` or `[address]:port`. Raises ValueError."""
    if not isinstance(text, str):
        raise TypeError(f"A host is text, such as 'api.example.com', and not {type(text).__name__}.")
    is_wildcard = text.strip(" ").startswith("*.")
    rest = text.strip(" ").removeprefix("*.")
    try:
        if "/" in rest or "@" in rest:
            raise ValueError("give only its host, and its port unless that is 80 or 443")
        if not rest.isascii():  # libraries disagree on how such a name is spelled on the wire
            raise ValueError("write it in its ASCII form, which begins with xn--")
        host, port = split(rest)
        if is_wildcard and address_of(host):
            raise ValueError("a wildcard takes a domain, as in *.example.com")
    except ValueError as error:
        shown = re.sub(r"[^/]*@", "...@", text)[:100]  # a URL may hold a password
        raise ValueError(f"{shown!r} cannot be listed as a host: {error}.") from None
    return Entry(host, port, is_wildcard, may_be_private=port is not None and not is_wildcard)


def parse_list(texts: Iterable[str]) -> list[Entry]:
    """Reads the list of hosts that may be reached. Raises ValueError for an entry that could never be."""
    entries = list(dict.fromkeys(map(parse, texts)))
    for entry in entries:
        address = address_of("127.0.0.1" if is_local_name(entry.host) else entry.host)
        if address and not entry.permits(scope := scope_of(address)):
            if scope == "nowhere":
                raise ValueError(f"{entry.host} is not the address of one machine, so it cannot be listed.")
            example = joined(entry.host, 8000)
            raise ValueError(f"{entry} is not a public address, so it needs its port, as in {example}.")
    return entries


def find(entries: Iterable[Entry], host: str, port: int) -> Entry | None:
    """Gives the entry that allows the most for this host and port."""

    def is_meant(entry: Entry) -> bool:  # some C libraries resolve these names too by themselves
        return entry.names(host) or (host in LOCALHOST and entry.may_be_private and is_local_name(entry.host))

    found = (entry for entry in entries if port in entry.ports and is_meant(entry))
    return max(found, key=lambda entry: (entry.may_be_private, entry.host == host), default=None)


def within(entry: Entry, ceiling: Sequence[Entry]) -> list[Entry]:
    """Gives `entry` as far as a server's list grants it, which is nothing unless all of it is covered."""
    granted = []
    for port in entry.ports:
        part = dataclasses.replace(entry, port=port)
        if not (covering := [each for each in ceiling if each.covers(part)]):
            return []
        if exact := find(covering, entry.host, port) if entry.host in LOCALHOST else None:
            part = dataclasses.replace(part, host=exact.host)  # 127.0.0.1 and ::1 may be different servers
        may_be_private = entry.may_be_private and any(each.may_be_private for each in covering)
        is_under_wildcard = all(each.is_wildcard for each in covering)
        granted.append(
            dataclasses.replace(part, may_be_private=may_be_private, is_under_wildcard=is_under_wildcard)
        )
    if entry.port is None:
        return [dataclasses.replace(entry, is_under_wildcard=any(each.is_under_wildcard for each in granted))]
    return granted


def split(text: str) -> tuple[str, int | None]:
    """Gives the plain host, and the port if there is one. Raises ValueError."""
    if text.count(":") > 1 and not text.startswith("["):
        return plain(text), None
    if not (found := _HOST_AND_PORT.fullmatch(text)):
        raise ValueError("it is not of the form host or host:port")
    port = int(found["port"]) if found["port"] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return plain(found["bracketed"] or found["plain"]), port


def plain(host: str) -> str:
    """Gives the one spelling of a name or an address. Raises ValueError unless it has one reading."""
    if address := address_of(host):
        return str(getattr(address, "ipv4_mapped", None) or address)
    name = host.lower().removesuffix(".")
    labels = name.split(".")
    if not host.isascii() or len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("it is neither a host's name nor an address")
    if _NUMBER.fullmatch(labels[-1]):
        raise ValueError("write an address as four decimal numbers")
    return name


def address_of(host: str) -> Address | None:
    """Gives the address that `host` spells in the usual way. One with a zone is none."""
    with contextlib.suppress(ValueError):
        return None if "%" in host else ipaddress.ip_address(host)
    return None


def scope_of(address: Address) -> Scope:
    """Judges an address. One that wraps an IPv4 address is judged by that."""
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return scope_of(inner)
    if address.is_link_local or address in _METADATA:
        return "link-local"
    if address.is_loopback:
        return "private"
    if address.is_multicast or address.is_reserved or address.is_unspecified:
        return "nowhere"
    if isinstance(address, ipaddress.IPv4Address):
        return "nowhere" if not address.packed[0] else "public" if address.is_global else "private"
    if address.teredo:
        return "nowhere"
    return "public" if address.is_global and address in _IPV6_IN_USE else "private"


def is_local_name(host: str) -> bool:
    return host == "localhost" or host.endswith(".localhost")


def is_same_host(one: str, other: str) -> bool:
    return one == other or (one in LOCALHOST and other in LOCALHOST)


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
