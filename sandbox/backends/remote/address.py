"""Which server to use, and its token. No error here quotes the token, or a URL that may hold one."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Address:
    url: str
    token: str = field(repr=False)
    is_secure: bool
    is_loopback: bool


def find(url: str | None, token: str | None) -> Address:
    """Takes the address from the arguments, or else the environment.

    It never reads a `.env`, which may be a stranger's.

    It never reads a `.env`, which may be a stranger's.

    Raises:
        TypeError, ValueError: one is missing or wrong, or the token would travel unprotected.
    """
    if not isinstance(url, str | None) or not isinstance(token, str | None):
        raise TypeError("url and token must be text.")
    usual = os.environ.get("SANDCELL_URL", "").strip().rstrip("/")
    url = usual if url is None else url.strip().rstrip("/")
    if not url:
        raise ValueError("There is no server to use. Give url=, or set SANDCELL_URL.")
    host, is_secure = _parts(url)
    if token is None and usual in ("", url):  # the variable's token is for the variable's server
        token = os.environ.get("SANDCELL_TOKEN")
    if not (token := (token or "").strip()):
        where = "" if usual in ("", url) else " SANDCELL_TOKEN is only sent to SANDCELL_URL."
        raise ValueError(f"{url} needs a token. Give token=, or set SANDCELL_TOKEN.{where}")
    if not re.fullmatch("[!-~]+", token):
        raise ValueError("A token has only ASCII characters, and no spaces.")
    is_loopback = _is_loopback(host)
    if not (is_secure or is_loopback or os.environ.get("SANDCELL_ALLOW_HTTP") == "1"):
        raise ValueError(
            f"The token and your files would go to {url} in the clear. "
            "Use https, or on a network that you trust set SANDCELL_ALLOW_HTTP=1."
        )
    return Address(url, token, is_secure, is_loopback)


def _parts(url: str) -> tuple[str, bool]:
    try:
        parts = urlsplit(url)
        is_plain = parts.port != 0 and not re.search(r"[@?#\s\\]", url)
        if is_plain and parts.hostname and url.startswith(("http://", "https://")):
            return parts.hostname, parts.scheme == "https"
    except ValueError:
        pass
    raise ValueError("A server's URL looks like http://127.0.0.1:8765, with no token or query in it.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
