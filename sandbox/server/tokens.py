"""The tokens that open the server, each with a name. No error here quotes a token."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from pathlib import Path

DEFAULT_NAME = "default"
_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)
_TOKEN = re.compile("[!-~]{1,1000}")  # what a header can carry


class Tokens:
    """Looks up tokens, of which it keeps only hashes. Raises ValueError for one that is not valid."""

    def __init__(self, by_name: Mapping[str, str]) -> None:
        if not all(map(_TOKEN.fullmatch, by_name.values())):
            raise ValueError("A token must be 1 to 1,000 ASCII characters, with no spaces.")
        if len(set(by_name.values())) < len(by_name):
            raise ValueError("Two names have the same token. Give each its own.")
        self.shortest = min(map(len, by_name.values()))
        self._hashes = {name: _hash(token.encode()) for name, token in by_name.items()}

    def __len__(self) -> int:
        return len(self._hashes)

    def name_of(self, token: bytes) -> str | None:
        """Returns the token's name, or None. The time taken reveals nothing of any token."""
        given = _hash(token)
        names = [name for name, known in self._hashes.items() if hmac.compare_digest(given, known)]
        return names[0] if names else None


def read_tokens(path: str) -> dict[str, str]:
    """Reads a file with a name and a token on each line. Raises ValueError."""
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise ValueError(f"Cannot read the tokens in {path}: {error.strerror}.") from None
    tokens: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        match line.split():
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case [name, token] if _NAME.fullmatch(name) and name not in tokens:
                tokens[name] = token
            case _:
                raise ValueError(f"Line {number} of {path} must be a new name, a space and a token.")
    if not tokens:
        raise ValueError(f"{path} holds no token. Each line is a name, a space and a token.")
    return tokens


def _hash(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()
