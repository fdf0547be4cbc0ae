"""The tokens that open the server, each with a name. No error here quotes a token."""

import hashlib
import hmac
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

DEFAULT_NAME = "default"
_ADMIN = "admin"
_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)
_TOKEN = re.compile("[!-~]{1,1000}")  # what a header can carry


class TokenList(NamedTuple):
    """What a tokens file says."""

    by_name: Mapping[str, str]
    admins: Collection[str] = ()
    unfinished: str | None = None  # the name whose token is the very end of the file


class Tokens:
    """Looks up tokens, of which it keeps only hashes. Raises ValueError for one that is not valid."""

    def __init__(self, listed: TokenList) -> None:
        self._min_length = 1
        self._hashes: dict[str, bytes] = {}
        self._lengths: dict[str, int] = {}
        self.replace(listed)

    def __len__(self) -> int:
        return len(self._hashes)

    @property
    def names(self) -> Collection[str]:
        return self._hashes.keys()

    def is_admin(self, name: str) -> bool:
        return name in self._admins

    def name_of(self, token: bytes) -> str | None:
        """Returns the token's name, or None. The time taken reveals nothing of any token."""
        given = _hash(token)
        names = [name for name, known in self._hashes.items() if hmac.compare_digest(given, known)]
        return names[0] if names else None

    def require_length(self, min_length: int) -> None:
        """Raises ValueError for a shorter token, now and at each later change."""
        self._min_length = min_length
        self._check_lengths(self._lengths)

    def replace(self, listed: TokenList) -> list[str]:
        """Takes these in place of the present tokens. Returns the names whose token is gone or is another.

        Raises:
            ValueError: nothing has changed.
        """
        tokens = listed.by_name
        if not all(map(_TOKEN.fullmatch, tokens.values())):
            raise ValueError("A token must be 1 to 1,000 ASCII characters, with no spaces.")
        if len(set(tokens.values())) < len(tokens):
            raise ValueError("Two names have the same token. Give each its own.")
        lengths = {name: len(token) for name, token in tokens.items()}
        # Many editors leave the last line break out, so that alone does not show that the file was cut.
        if (last := listed.unfinished) and self._lengths:
            usual = self._lengths.get(last, min(self._lengths.values()))
            if lengths[last] < usual:
                raise ValueError("The last token looks cut short. If it is whole, add a line break after it.")
        self._check_lengths(lengths)
        hashes = {name: _hash(token.encode()) for name, token in tokens.items()}
        revoked = [name for name, known in self._hashes.items() if hashes.get(name) != known]
        self._hashes = hashes
        self._lengths = lengths
        self._admins = frozenset(listed.admins)
        return revoked

    def _check_lengths(self, lengths: Mapping[str, int]) -> None:
        if min(lengths.values()) < self._min_length:
            raise ValueError(f"beyond loopback, each token needs at least {self._min_length} characters")


def read_tokens(path: str) -> TokenList:
    """Reads a file with a name, a token and perhaps the word `admin` on each line. Raises ValueError."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"Cannot read the tokens in {path}: {error.strerror}.") from None
    tokens: dict[str, str] = {}
    admins = []
    unfinished = None
    for number, line in enumerate(text.splitlines(keepends=True), 1):
        match line.split():
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case [name, token, *mark] if (
                _NAME.fullmatch(name) and name not in tokens and mark in ([], [_ADMIN])
            ):
                tokens[name] = token
                if mark:
                    admins.append(name)
                elif not line[-1].isspace():
                    unfinished = name
            case _:
                raise ValueError(
                    f"Line {number} of {path} must be a new name, a space and a token. "
                    f"Only the word `{_ADMIN}` may follow."
                )
    if not tokens:
        raise ValueError(f"{path} holds no token. Each line is a name, a space and a token.")
    return TokenList(tokens, admins, unfinished)


def _hash(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()
