"""Speaks HTTP for a secret's host: checks each request, fills it in, sends it on, and scrubs its reply.

Both sides are parsed and written anew by h11, so the server never sees a framing that we read otherwise.
A redirect goes back to the sandbox like any reply.
"""

import contextlib
import errno
import socket
import ssl
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from http import HTTPStatus

import h11

from ..backends.sockets import is_ready
from ..host.streams import Stream
from . import hosts
from .dialling import CONNECT_SECONDS, Route
from .ranges import WidenedRange
from .refusals import NetworkDenied, in_words
from .scrubbing import Scrubber
from .secrets import Substitution
from .tls import TlsStream

Headers = list[tuple[bytes, bytes]]
Body = Iterator[bytes] | list[bytes]  # a list is all there, and goes with its head
_PIECE = 1 << 18
_RECORD = 1 << 14  # the most in one record of TLS
_LARGE_RECORD = 1 << 12  # more are likely to follow one of this size
_RECORDS_AT_ONCE = 15  # with their framing, these fit in one piece
_LONGEST_HEAD = 1 << 17
_HELD_WHOLE = 2 << 20  # a body up to this size keeps a Content-Length; a longer one is sent in chunks
_FRAMING = (b"content-length", b"transfer-encoding")
# With these, a reply would come in a form that cannot be scrubbed, or would wait for us.
_NOT_SENT_ON = (b"accept-encoding", b"te", b"upgrade", b"http2-settings", b"expect", b"proxy-authorization")
_COMPRESSED = "its reply was compressed in a way that cannot be searched for a secret"


class Exchange:
    """One connection from the sandbox, and its requests one after another.

    Args:
        connection: to the server, by `route`.
        substitution: None if the requests are only read because a proxy wants them one by one.
        count: hears the size of each piece that is passed on, and may raise OSError.
    """

    def __init__(
        self,
        stream: Stream,
        route: Route,
        connection: socket.socket,
        substitution: Substitution | None,
        count: Callable[[int], object],
    ) -> None:
        self._stream = stream
        self._route = route
        self._substitution = substitution
        self._count = count
        self._client: Stream | TlsStream = stream
        self._server = connection
        self._verifying: ssl.SSLContext | None = None
        self._from_client = h11.Connection(h11.SERVER, _LONGEST_HEAD)
        self._to_server: h11.Connection | None = None  # until the first request
        self._range = WidenedRange([], 0)  # of the last request
        stream.on_close(self._cut)

    def open_tls(self, first_bytes: bytes, answering: ssl.SSLContext, verifying: ssl.SSLContext) -> None:
        """Answers the sandbox's TLS in the server's place. Raises OSError."""
        self._client = TlsStream(self._stream, answering, first_bytes)
        self._verifying = verifying
        if (name := self._client.server_name) is not None and not self._is_the_host(name):
            raise NetworkDenied("its TLS asked for another host's name")

    def serve(self, first_bytes: bytes = b"") -> None:
        """Passes requests on until either side closes. Raises OSError, for `explain` to tell the client."""
        if first_bytes:
            self._from_client.receive_data(first_bytes)
        try:
            while isinstance(request := self._next_from_client(), h11.Request):
                self._send_on(request)
                self._send_back(request)
                if self._from_client.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    break
                self._from_client.start_next_cycle()
            if isinstance(self._client, TlsStream):
                with contextlib.suppress(OSError):
                    self._client.say_goodbye()
        except (h11.ProtocolError, zlib.error):  # their words may quote a header, and so a secret
            raise OSError(errno.EPROTO, "the exchange was cut short, or is not valid HTTP/1.1") from None
        finally:
            self._server.close()

    def _send_on(self, request: h11.Request) -> None:
        filled = self._filled(request)
        to_server = self._ready_server()
        if self._from_client.they_are_waiting_for_100_continue:
            self._tell_client(h11.InformationalResponse(status_code=100, headers=[]))
        is_heard = self._tell_server(to_server.send(filled))
        while isinstance(event := self._next_from_client(), h11.Data):
            is_heard = is_heard and self._tell_server(to_server.send(event))
        if is_heard:
            self._tell_server(to_server.send(h11.EndOfMessage()))

    def _filled(self, request: h11.Request) -> h11.Request:
        """Gives the request as the server is to get it. Raises NetworkDenied."""
        self._check(request)
        target = request.target
        headers = list(request.headers.raw_items())
        if substitution := self._substitution:
            substitution.begin_request()
            target = substitution.into_address(target)
            headers = [
                (name, value if name.lower() == b"host" else substitution.into_header(value))
                for name, value in _without(headers, _NOT_SENT_ON)
            ]
            headers.append((b"Accept-Encoding", b"identity"))
            if request.method != b"HEAD":
                self._range = WidenedRange(headers, substitution.scrubber().longest)
                headers = self._range.headers
            if substitution.was_used and not (self._verifying or self._route.is_loopback):
                raise NetworkDenied("a secret is only sent over HTTPS, or to a loopback address")
        if self._route.is_forwarded:
            target = b"http://" + hosts.joined(self._route.asked_of_proxy, 80).encode() + target
            headers = _without(headers, (b"upgrade", b"expect")) + self._route.proxy_headers()
        return h11.Request(method=request.method, target=target, headers=headers)

    def _check(self, request: h11.Request) -> None:
        named = dict(request.headers)  # h11 has refused a second Host, and lengths that differ
        if not self._is_the_host(named.get(b"host", b"").decode("latin-1")):
            raise NetworkDenied("a request's Host header named another host")
        if not request.target.startswith(b"/") or request.method.upper() in (b"CONNECT", b"TRACE"):
            raise NetworkDenied("a request asked it to act as a proxy, or to send the request back")
        if all(name in named for name in _FRAMING):
            raise NetworkDenied("a request had both Content-Length and Transfer-Encoding")
        if self._substitution and named.get(b"upgrade", b"").lower() == b"websocket":
            raise NetworkDenied("a WebSocket cannot be opened to a host that has a secret")

    def _is_the_host(self, text: str) -> bool:
        try:
            host, port = hosts.split(text)
        except ValueError:
            return False
        return hosts.is_same_host(host, self._route.host) and port in (None, self._route.port)

    def _ready_server(self) -> h11.Connection:
        """Connects again if the server has closed since its last reply, which the client cannot know."""
        if kept := self._to_server:
            is_done = kept.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
            if is_done and not kept.trailing_data[0] and not is_ready(self._server, 0):
                kept.start_next_cycle()
                return kept
            self._server.close()
            self._server = self._route.connect()
        if self._verifying:
            self._server.settimeout(CONNECT_SECONDS)
            self._server = self._verifying.wrap_socket(self._server, server_hostname=self._route.host)
            self._server.settimeout(None)
        if self._stream.is_closed:  # while there was no socket for `_cut` to end
            raise ConnectionResetError(errno.ECONNRESET, "it was closed")
        self._to_server = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        return self._to_server

    def _send_back(self, request: h11.Request) -> None:
        while not isinstance(reply := self._next_from_server(), h11.Response):
            pass
        headers = list(reply.headers.raw_items())
        body: Body = self._body()
        status = reply.status_code
        reason = reply.reason
        has_body = request.method != b"HEAD" and reply.status_code not in (204, 304)
        if self._substitution:
            scrubber = self._substitution.scrubber()
            if has_body and self._range.is_a_part(reply):
                status, headers, body = _narrowed(reply, body, scrubber, self._range)
                reason = HTTPStatus(status).phrase.encode()
            elif has_body:
                headers, body = _scrubbed(reply, body, scrubber)
            headers = [(scrubber.whole(name), scrubber.whole(value)) for name, value in headers]
            reason = scrubber.whole(reason)
        head = h11.Response(status_code=status, reason=reason, headers=headers)
        if isinstance(body, list):  # in one write, which the client takes in one read
            return self._tell_client(head, *(h11.Data(piece) for piece in body), h11.EndOfMessage())
        self._tell_client(head)
        for piece in filter(None, body):
            self._tell_client(h11.Data(piece))
        self._tell_client(h11.EndOfMessage())

    def _body(self) -> Iterator[bytes]:
        while isinstance(event := self._next_from_server(), h11.Data):
            yield bytes(event.data)

    def _next_from_client(self) -> object:
        while (event := self._from_client.next_event()) is h11.NEED_DATA:
            self._from_client.receive_data(self._client.recv(_PIECE))
        return event

    def _next_from_server(self) -> object:
        assert self._to_server
        while (event := self._to_server.next_event()) is h11.NEED_DATA:
            self._to_server.receive_data(self._read_from_server())
        if event is h11.PAUSED or isinstance(event, h11.ConnectionClosed):
            raise OSError(errno.EPROTO, "the server gave no reply")
        return event

    def _read_from_server(self) -> bytes:
        """Waits for bytes. TLS gives one small record at a time, so it takes those that have come too."""
        pieces = [self._server.recv(_PIECE)]
        if self._verifying and len(pieces[0]) >= _LARGE_RECORD:
            self._server.setblocking(False)
            with contextlib.suppress(ssl.SSLWantReadError):
                while pieces[-1] and len(pieces) < _RECORDS_AT_ONCE:
                    pieces.append(self._server.recv(_RECORD))
            self._server.setblocking(True)
        return b"".join(pieces)

    def _tell_client(self, *events: h11.Event) -> None:
        data = b"".join(self._from_client.send(event) or b"" for event in events)
        self._count(len(data))
        self._client.sendall(data)

    def _tell_server(self, data: bytes | None) -> bool:
        """Sends, and says whether the server still listens. It may reply early, as to too large a body."""
        self._count(len(data or b""))
        try:
            if data:
                self._server.sendall(data)
        except OSError:
            return False
        return True

    def explain(self, error: OSError) -> None:
        """Gives a client that has had nothing of a reply one that says why."""
        text = f"Sandcell did not pass this on: {in_words(error)}.\n".encode()
        status = 403 if isinstance(error, NetworkDenied) else 502
        headers = [
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(text))),
            ("Connection", "close"),
        ]
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        with contextlib.suppress(OSError, h11.ProtocolError):
            events = head, h11.Data(text), h11.EndOfMessage()
            self._client.sendall(b"".join(self._from_client.send(event) or b"" for event in events))
            self._stream.shutdown()
            self._stream.close()

    def _cut(self) -> None:
        with contextlib.suppress(OSError):  # the plain socket's, as the TLS one's is not for a second thread
            socket.socket.shutdown(self._server, socket.SHUT_RDWR)


def _scrubbed(reply: h11.Response, body: Iterable[bytes], scrubber: Scrubber) -> tuple[Headers, Body]:
    """Gives a reply's headers and body with no value in the body. Raises NetworkDenied."""
    named = dict(reply.headers)
    headers = _without(reply.headers.raw_items(), (*_FRAMING, b"content-encoding"))
    if packing := _packing(reply):  # though it was asked not to
        if packing not in ([b"gzip"], [b"deflate"]):
            raise NetworkDenied(_COMPRESSED)
        return headers, scrubber.each(_unpacked(body))
    if b"transfer-encoding" in named or int(named.get(b"content-length", 1 << 60)) > _HELD_WHOLE:
        return headers, scrubber.each(body)
    whole = scrubber.whole(b"".join(body))
    return [*headers, (b"Content-Length", b"%d" % len(whole))], [whole]


def _narrowed(
    reply: h11.Response, body: Iterable[bytes], scrubber: Scrubber, widened: WidenedRange
) -> tuple[int, Headers, Body]:
    """Gives the status, headers and body of the range that the client asked for. Raises NetworkDenied."""
    if _packing(reply):  # a part cannot be unpacked
        raise NetworkDenied(_COMPRESSED)
    content_range, size, pieces = widened.narrowed(reply, body, scrubber)
    headers = _without(reply.headers.raw_items(), (*_FRAMING, b"content-range"))
    headers += [(b"Content-Range", content_range), (b"Content-Length", b"%d" % size)]
    return 206 if size else 416, headers, pieces if size > _HELD_WHOLE else list(filter(None, pieces))


def _packing(reply: h11.Response) -> list[bytes]:
    """Lists the ways in which a reply is compressed."""
    encodings = (value.lower() for name, value in reply.headers if name == b"content-encoding")
    return [each for each in encodings if each != b"identity"]


def _unpacked(body: Iterable[bytes]) -> Iterator[bytes]:
    """Unpacks gzip or deflate, a bounded piece at a time. Raises zlib.error."""
    unpacker = None
    for packed in body:
        while packed or (unpacker and not unpacker.eof):
            if not unpacker or unpacker.eof:  # a gzip file may have several members
                unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
            piece = unpacker.decompress(packed, _PIECE)
            packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            if not piece and not packed:
                break
            yield piece
    if unpacker and not unpacker.eof:
        raise zlib.error("it ends early")


def _without(headers: Sequence[tuple[bytes, bytes]], names: Sequence[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]
