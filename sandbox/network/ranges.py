"""Widens a request for a range of bytes, whose ends could cut a secret's value in two and so hide it.

The server is asked for a margin at both ends. That is searched with the rest, and then left out.
"""

import re
from collections.abc import Iterable, Iterator

import h11

from .refusals import NetworkDenied
from .scrubbing import Scrubber

_NAMES = (b"range", b"x-ms-range")  # the second is Azure's
_ASKED = re.compile(rb"bytes=(?:(?P<first>\d{1,19})-(?P<last>\d{1,19})?|-(?P<count>\d{1,19}))")
_GIVEN = re.compile(rb"bytes (?P<first>\d{1,19})-(?P<last>\d{1,19})/(?P<size>\d{1,19}|\*)")
_UNSEARCHABLE = "its reply was a part that cannot be searched for a secret. Ask with one Range: bytes=A-B"


class WidenedRange:
    """The range of one request, if it asks for one. `headers` are the request's, with the margins added."""

    def __init__(self, headers: Iterable[tuple[bytes, bytes]], margin: int) -> None:
        self._margin = margin
        self._asked: re.Match[bytes] | None = None
        self.headers = []
        for name, value in headers:
            if name.lower() in _NAMES and (asked := _ASKED.fullmatch(value)):
                self._asked = asked
                self.headers.append((name, self._widened(asked)))
            else:
                self.headers.append((name, value))

    def is_a_part(self, reply: h11.Response) -> bool:
        """Says whether a reply holds a range of bytes. An API's range of items is whole in itself."""
        named = dict(reply.headers)
        is_partial = reply.status_code == 206 or (reply.status_code == 200 and self._asked is not None)
        return is_partial and (
            named.get(b"content-range", b"").lower().startswith(b"bytes")
            or named.get(b"content-type", b"").lower().startswith(b"multipart/byteranges")
        )

    def narrowed(
        self, reply: h11.Response, body: Iterable[bytes], scrubber: Scrubber
    ) -> tuple[bytes, int, Iterator[bytes]]:
        """Gives the Content-Range, the size and the bytes that the client is to get. Raises NetworkDenied."""
        asked = self._asked
        given = _GIVEN.fullmatch(dict(reply.headers).get(b"content-range", b""))
        if not asked or not given:
            raise NetworkDenied(_UNSEARCHABLE)
        given_start = int(given["first"])
        given_end = int(given["last"]) + 1
        reaches_the_end = given["size"] == b"%d" % given_end
        start = max(given_end - int(asked["count"]), 0) if asked["count"] else int(asked["first"])
        end = given_end if reaches_the_end else given_end - self._margin
        if asked["last"]:
            end = min(end, int(asked["last"]) + 1)
        if given_start > max(start - self._margin, 0) or (start >= end and not reaches_the_end):
            raise NetworkDenied(_UNSEARCHABLE)
        pieces = _between(_searched(body, scrubber), start - given_start, end - given_start)
        if start >= end:  # only the margin lay inside the body
            return b"bytes */%b" % given["size"], 0, pieces
        return b"bytes %d-%d/%b" % (start, end - 1, given["size"]), end - start, pieces

    def _widened(self, asked: re.Match[bytes]) -> bytes:
        if asked["count"]:
            return b"bytes=-%d" % (int(asked["count"]) + self._margin)
        last = b"%d" % (int(asked["last"]) + self._margin) if asked["last"] else b""
        return b"bytes=%d-%b" % (max(int(asked["first"]) - self._margin, 0), last)


def _searched(body: Iterable[bytes], scrubber: Scrubber) -> Iterator[bytes]:
    """Passes a body on unchanged. A placeholder would move the bytes after it, so a value is refused."""
    for piece in scrubber.each(body):
        if scrubber.has_found:
            raise NetworkDenied("the range that it asked for holds a secret's value. Ask for the whole")
        yield piece


def _between(pieces: Iterable[bytes], start: int, end: int) -> Iterator[bytes]:
    at = 0
    for piece in pieces:
        yield piece[max(start - at, 0) : max(end - at, 0)]
        at += len(piece)
