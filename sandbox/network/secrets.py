"""Secrets, the placeholders that the sandbox holds for them, and the swapping of one for the other."""

import base64
import binascii
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from ..wire import variables
from . import hosts as host_list
from .hosts import Entry
from .scrubbing import Scrubber

_LONGEST_VALUE = 16_384
_SHORTEST_ENCODED = 12  # characters of base64 below which a match could be chance
_FOR_ADDRESSES = bytes.maketrans(b"+/", b"-_")  # base64's other alphabet


class Secret:
    """A value that the host puts into requests to `hosts`, while the sandbox holds only a placeholder.

    Args:
        value: the key, token or password. White space around it is dropped.
        hosts: written as in `network=`. One with no port stands for every port of it that is listed there.

    Raises:
        TypeError, ValueError: the value is empty or does not fit in a header, or a host is mistaken.
    """

    __slots__ = ("_value", "entries")

    def __init__(self, value: str, hosts: str | Iterable[str]) -> None:
        if not isinstance(value, str):
            raise TypeError(
                f"A secret's value must be text, not {type(value).__name__}. Is its variable set?"
            )
        value = value.strip()
        if not value or not value.isprintable() or len(value) > _LONGEST_VALUE:
            raise ValueError(f"A secret's value must be one line of 1 to {_LONGEST_VALUE:,} characters.")
        self._value = value
        self.entries = [host_list.parse(host) for host in ([hosts] if isinstance(hosts, str) else hosts)]
        if not self.entries:
            raise ValueError("A secret needs the hosts that it is for.")

    @property
    def hosts(self) -> list[str]:
        return [str(entry) for entry in self.entries]

    def reveal(self) -> str:
        """Gives the value."""
        return self._value

    def __repr__(self) -> str:
        return f"Secret(..., hosts={self.hosts})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and (other.reveal(), other.entries) == (self._value, self.entries)

    def __hash__(self) -> int:
        return hash(tuple(self.entries))

    def __reduce__(self) -> str:
        raise TypeError(
            "A Secret cannot be pickled, which would write its value out. Make it where it is used."
        )

    def __deepcopy__(self, memo: object) -> "Secret":
        return self

    def entry_for(self, host: str, port: int) -> Entry | None:
        """Gives the entry by which it is meant for that host and port."""
        found = (each for each in self.entries if each.names(host) and each.port in (None, port))
        return max(found, key=lambda each: each.port or 0, default=None)

    def is_used_with(self, listed: Iterable[Entry]) -> bool:
        """Says whether some host of the list is one of its own."""
        return any(_overlap(own, other) for own in self.entries for other in listed)


def checked(secrets: Mapping[str, Secret], listed: list[Entry]) -> dict[str, Secret]:
    """Checks that each is a Secret for a listed host, under a usable name. Raises TypeError, ValueError."""
    if not isinstance(secrets, Mapping) or not all(isinstance(each, Secret) for each in secrets.values()):
        raise TypeError('secrets takes names and Secrets, as in {"TOKEN": Secret(value, hosts=["a.com"])}.')
    for name, secret in secrets.items():
        if not isinstance(name, str) or not variables.is_name(name):
            raise ValueError("A secret's name is that of an environment variable, such as API_TOKEN.")
        if variables.in_bash(name) == name or name in variables.CERTIFICATES or name.startswith("LD_"):
            raise ValueError(f"The sandbox needs the variable {name} itself. Give the secret another name.")
        if not secret.is_used_with(listed):
            raise ValueError(
                f"The secret {name} is for {', '.join(secret.hosts)}, which the sandbox may not reach. "
                "List that in network= (--net) too."
            )
    return dict(secrets)


def placeholder(name: str) -> str:
    """Gives what the sandbox holds for a secret. It never changes, so that saved code goes on working."""
    return f"sandcell-secret-{name}-placeholder"


class Substitution:
    """Swaps placeholders and values, for one connection to a host that these secrets are meant for."""

    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._values = {placeholder(name).encode(): each.reveal().encode() for name, each in secrets.items()}
        self._placeholders = _any_of(self._values)
        self._echoes: dict[bytes, bytes] = {}  # each value, also in base64, and what takes its place
        for stand_in, value in self._values.items():
            self._echoes[value] = stand_in
            for shift in range(3):
                if len(encoded := _within_base64(value, shift)) >= _SHORTEST_ENCODED:
                    padded = stand_in + b" " * ((len(value) - len(stand_in)) % 3)  # so the rest still decodes
                    self._echoes[encoded] = _within_base64(padded, shift)
                    self._echoes[encoded.translate(_FOR_ADDRESSES)] = self._echoes[encoded]
        self._credentials: dict[bytes, bytes] = {}  # likewise, for the Basic ones of the last request
        self.was_used = False  # in the last request

    def begin_request(self) -> None:
        self._credentials = {}
        self.was_used = False

    def into_address(self, target: bytes) -> bytes:
        return self._placeholders.sub(lambda found: quote(self._use(found), safe="").encode(), target)

    def into_header(self, text: bytes) -> bytes:
        scheme, _, credentials = text.partition(b" ")
        if scheme.lower() == b"basic" and self._placeholders.search(decoded := _from_base64(credentials)):
            filled = base64.b64encode(self._placeholders.sub(self._use, decoded))
            self._credentials[filled] = credentials.strip()
            return scheme + b" " + filled
        return self._placeholders.sub(self._use, text)

    def scrubber(self) -> "Scrubber":
        """Gives what takes the values out of the reply to the last request."""
        return Scrubber(self._echoes | self._credentials)

    def _use(self, found: re.Match[bytes]) -> bytes:
        self.was_used = True
        return self._values[found[0]]


def _overlap(own: Entry, listed: Entry) -> bool:
    def stands_for(one: Entry, other: Entry) -> bool:
        return one.names(f"*.{other.host}" if other.is_wildcard else other.host)

    return (own.port is None or own.port in listed.ports) and (
        stands_for(own, listed) or stands_for(listed, own)
    )


def _any_of(texts: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _within_base64(value: bytes, shift: int) -> bytes:
    """Gives the characters of base64 that `value` alone decides, when `shift` bytes come before it."""
    encoded = base64.b64encode(bytes(shift) + value)
    return encoded[(shift * 8 + 5) // 6 : (shift + len(value)) * 8 // 6]


def _from_base64(text: bytes) -> bytes:
    try:
        return base64.b64decode(text.strip(), validate=True)
    except binascii.Error:
        return b""
