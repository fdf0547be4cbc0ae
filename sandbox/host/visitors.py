"""Decides who may reach a forwarded port. What it serves is the model's code, and a browser would run it.

A browser gives every port of 127.0.0.1 the same cookies, and counts them as one site. So it is sent on to a
random name under `localhost`, which it resolves by itself, and is never given the page at the address.
Nothing of the sandbox's is sent until a connection's first request has passed. A browser keeps a connection
to one host, so later requests need no check.
"""

import contextlib
import io
import os
import re
import secrets
import socket
import sys
import time
from http.client import HTTPException, parse_headers

UNSUPPORTED = 95  # EOPNOTSUPP as the guest gives it, which other systems number differently
_MAX_HEAD = 1 << 16
_LINGER_SECONDS = 1
_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]"
# A page chooses its request's method, and could make that longer than what arrives at once.
_HTTP = re.compile(rb"%b+ [/*]|%b{4096}" % (_TOKEN, _TOKEN))
_HEAD_END = re.compile(rb"\r?\n\r?\n")
_PAGE_REQUEST = re.compile(rb"GET (/[!-~]*) HTTP/")


class Gate:
    """Judges the first request of each connection to one port."""

    def __init__(self, port: int) -> None:
        self._address = f"127.0.0.1:{port}"
        self._plain_hosts = (self._address, f"localhost:{port}", "127.0.0.1", "localhost")
        self._browser_host = f"{secrets.token_hex(8)}.localhost:{port}"

    def refusal(self, head: bytes) -> bytes | None:
        """Returns the response to give in the server's place, or None if the connection may pass."""
        if not is_http(head):
            return None  # so it is no browser
        try:
            headers = parse_headers(io.BytesIO(head.partition(b"\n")[2]))
        except HTTPException:
            return response("431 Request Header Fields Too Large", "The request's headers are too long.")
        if not _HEAD_END.search(head):
            return response("431 Request Header Fields Too Large", "The request's headers are too long.")
        host = headers.get("Host", self._address).lower()
        if host != self._browser_host and host not in self._plain_hosts:
            return response("403 Forbidden", f"This port answers only at http://{self._address}.")
        if headers.get("Origin", f"http://{host}").lower() != f"http://{host}":
            return response("403 Forbidden", "This port does not answer other sites' pages.")
        if host == self._browser_host or "Sec-Fetch-Site" not in headers:  # which only browsers send
            return None
        if headers.get("Sec-Fetch-Dest") == "document" and (found := _PAGE_REQUEST.match(head)):
            place = f"http://{self._browser_host}{found[1].decode()}"
            return response("307 Temporary Redirect", f"The page is at {place}", f"Location: {place}")
        return response("403 Forbidden", "This port does not answer other sites' pages.")


def is_http(head: bytes) -> bool:
    return bool(_HTTP.match(head))


def read_head(visitor: socket.socket, seconds: float) -> bytes:
    """Reads the first bytes, and for HTTP all the headers, unless they are too long. Raises OSError."""
    deadline = time.monotonic() + seconds
    head = b""
    while not head or (is_http(head) and not _HEAD_END.search(head) and len(head) < _MAX_HEAD):
        visitor.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (data := visitor.recv(_MAX_HEAD)):
            raise ConnectionAbortedError
        head += data
    visitor.settimeout(None)
    return head


def response(status: str, text: str, *headers: str) -> bytes:
    body = f"{text}\n".encode()
    lines = [
        f"HTTP/1.1 {status}",
        "Content-Type: text/plain; charset=utf-8",
        "X-Content-Type-Options: nosniff",
        "Cache-Control: no-store",
        "Connection: close",
        f"Content-Length: {len(body)}",
        *headers,
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


def turn_away(visitor: socket.socket, words: bytes) -> None:
    """Sends a response, and reads on for a moment, as closing with bytes unread could discard it."""
    visitor.settimeout(_LINGER_SECONDS)
    visitor.sendall(words)
    visitor.shutdown(socket.SHUT_WR)
    deadline = time.monotonic() + _LINGER_SECONDS
    with contextlib.suppress(TimeoutError):
        while visitor.recv(_MAX_HEAD) and time.monotonic() < deadline:
            pass


def is_this_user(visitor: socket.socket) -> bool:
    """Says whether the other end is a socket of this user's or of root's. Only Linux can tell."""
    if sys.platform != "linux":
        return True
    ends = [_as_listed(*visitor.getpeername()), _as_listed(*visitor.getsockname())]
    for table, prefix in (("tcp", ""), ("tcp6", _as_words(bytes(10) + b"\xff\xff"))):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:
            for line in lines:
                fields = line.split()
                # A socket that has been closed has no inode, and is listed as root's.
                if fields[1:3] == [prefix + end for end in ends] and fields[9] != "0":
                    return int(fields[7]) in (os.geteuid(), 0)
    return False


def _as_listed(address: str, port: int) -> str:
    return f"{_as_words(socket.inet_aton(address))}:{port:04X}"


def _as_words(data: bytes) -> str:
    words = (int.from_bytes(data[at : at + 4], sys.byteorder) for at in range(0, len(data), 4))
    return "".join(f"{word:08X}" for word in words)
