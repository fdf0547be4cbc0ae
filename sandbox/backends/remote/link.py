"""The client's end of the link to one session at a server. server/native/link.py is the other end."""

import contextlib
import threading
import time

from websockets.exceptions import ConnectionClosed

from ...errors import SandboxError, ServerError, ServerUnavailable
from ...wire import messages as wire
from ...wire.frames import FrameError, encode
from ..jail import FETCH_SECONDS, START_SECONDS, NeverSent
from . import failures, protocol
from .address import Address
from .dialler import CONNECT_SECONDS, Dialler

RECONNECT_SECONDS = 30  # spent trying to reach a server again
_CLOSE_SECONDS = 15
_RETRY_SECONDS = 0.25
_LONGEST_READ = 0.1  # seconds for which `close` may have to wait for a reader
# After receiving this much, the client sends a receipt, so that the server may forget what it has sent.
_RECEIPT_BYTES = 1 << 16
_RECEIPT_FRAMES = 64


class ServerLink(Dialler):
    """A Jail whose guest is at a server. It reconnects when its WebSocket breaks, and loses no frame.

    Making one opens the session, or raises SandboxError.
    """

    def __init__(self, address: Address, request: protocol.Open) -> None:
        super().__init__(address)
        self._outbox = protocol.Outbox()
        self._reading = threading.Lock()  # a reader may be at work when another thread closes
        self._lock = threading.RLock()  # taken second. A reader lets it go while it waits, so others can send
        self._unreceipted = self._unreceipted_frames = 0
        self._failing_since: float | None = None
        self._last_try = 0.0
        self._given_up = 0  # how many frames had been made when their callers were told of a failure
        self._handed_over = 0  # how many frames some connection has taken, so that they may have arrived
        self._is_closed = False
        self._is_configured = False
        self._own_reply = b""  # the answer to the configuration, which is not sent to the server
        self._begun = b""  # a frame whose payload is still to come
        opened = self._greet(request, FETCH_SECONDS if request.python_environment else START_SECONDS)
        if not isinstance(opened, protocol.Opened):
            self._hang_up()
            raise failures.class_in(opened)(self._refusal(opened))
        self.opened = opened

    def send(self, data: bytes, seconds: float) -> None:
        """Sends bytes once they make a whole frame. Raises ServerError if that is too large."""
        frame = self._begun = self._begun + data
        if len(frame) < protocol.length_of(frame):
            return
        self._begun = b""
        if not self._is_configured:  # that is the server's to do, and it has
            self._is_configured = True
            self._own_reply = encode(self._ready())
            return
        if len(frame) + len(self._outbox.receipt()) > (most := self.opened.max_bytes):
            raise ServerError(f"The server takes {most >> 20} MB in one request (--request-mb).")
        with self._lock:
            self._outbox.add(frame)
            self._flush()

    def receive(self, seconds: float) -> bytes:
        """Returns the next frame. Raises ServerUnavailable if the server stays out of reach."""
        if reply := self._own_reply:
            self._own_reply = b""
            return reply
        seconds = min(seconds, _LONGEST_READ)
        with self._reading:
            with self._lock:
                if self._is_closed:
                    raise self._ending()
                if not self._connection:
                    self._try_again()
            if not self._connection:  # it waits without the lock, or a sender might never get that
                time.sleep(min(seconds, _RETRY_SECONDS))
            if frame := self._read(seconds):
                return frame
        raise TimeoutError

    def close(self) -> None:
        """Ends the session at the server. A session that cannot be reached is left to expire."""
        with self._reading, self._lock, contextlib.suppress(SandboxError, OSError, EOFError, FrameError):
            deadline = time.monotonic() + _CLOSE_SECONDS
            is_told = False
            try:
                while not self._is_closed and time.monotonic() < deadline:
                    if not self._connection:
                        self._given_up = self._outbox.confirmed + len(self._outbox.frames)
                        is_told = False
                        self._resume(to_end=True)
                    if not is_told:
                        self._outbox.add(encode(protocol.End()))
                        is_told = True
                        self._flush()
                    self._read(1)
            finally:
                self._is_closed = True
                self._hang_up()

    def error_output(self) -> str:
        return ""

    def _ready(self) -> wire.Ready:
        if noted := self.opened.reopened:
            return protocol.Reopened(version=wire.VERSION, noted=noted)
        return wire.Ready(version=wire.VERSION)

    def _ending(self) -> EOFError:
        unsent = list(self._outbox.frames)[max(0, self._handed_over - self._outbox.confirmed) :]
        return NeverSent(
            [each.id for each in map(protocol.decode, unsent) if isinstance(each, wire.CallRequest)]
        )

    def _flush(self) -> None:
        try:
            while self._connection and (message := self._outbox.next_message()):
                self._connection.send(message)
                self._handed_over = max(self._handed_over, self._outbox.sent)
                self._unreceipted = self._unreceipted_frames = 0
        except ConnectionClosed as closed:
            self._broke(closed)

    def _read(self, seconds: float) -> bytes:
        frame = b""
        try:
            if not (connection := self._connection):
                return frame
            message = connection.recv(seconds, decode=False)
            with self._lock:
                if frame := self._outbox.frame_in(message):
                    self._outbox.received += 1
                    self._unreceipted += len(frame)
                    self._unreceipted_frames += 1
                if self._unreceipted >= _RECEIPT_BYTES or self._unreceipted_frames >= _RECEIPT_FRAMES:
                    self._unreceipted = self._unreceipted_frames = 0
                    connection.send(self._outbox.receipt())
            self._failing_since = None
        except TimeoutError:
            self._failing_since = None
        except ConnectionClosed as closed:
            self._broke(closed)
        return frame

    def _broke(self, closed: ConnectionClosed) -> None:
        with self._lock:
            self._is_closed = bool(closed.rcvd and closed.rcvd.code == protocol.ENDED)
            if self._is_closed and closed.rcvd and closed.rcvd.reason.isdecimal():
                self._handed_over = min(self._handed_over, int(closed.rcvd.reason))
            self._hang_up()

    def _try_again(self) -> None:
        now = time.monotonic()
        if self._failing_since is None or now > self._last_try + RECONNECT_SECONDS:
            self._failing_since = now
        elif now < self._last_try + _RETRY_SECONDS:
            return
        try:
            if now > self._failing_since + RECONNECT_SECONDS:
                self._failing_since = None
            self._resume()
            if self._failing_since is None:  # it answers, and yet no connection has lasted
                raise ServerUnavailable(f"The connection to {self._address.url} keeps breaking.")
        except ServerError as error:
            if self._failing_since is None or not isinstance(error, ServerUnavailable):
                self._failing_since = None
                self._given_up = self._outbox.confirmed + len(self._outbox.frames)
                raise type(error)(
                    f"{error} What was under way may have run, and will not run twice. "
                    "The session is kept for when the server is back."
                ) from None
        finally:
            self._last_try = time.monotonic()

    def _resume(self, to_end: bool = False) -> None:
        """Continues the link on a new connection. Raises SandboxError, or EOFError if it has ended."""
        request = protocol.Resume(session=self.opened.session, received=self._outbox.received, to_end=to_end)
        answer = self._greet(request, CONNECT_SECONDS)
        if not isinstance(answer, protocol.Resumed):
            self._hang_up()
            if isinstance(answer, protocol.Rejected) and answer.is_gone:
                self._is_closed = True
                raise self._ending()
            raise ServerUnavailable(self._refusal(answer))
        self._outbox.resume(answer.received)
        self._outbox.withdraw(max(0, self._given_up - answer.received))
        self._given_up = 0
        self._flush()


def delete_session(address: Address, name: str) -> None:
    """Removes a named session, if the server has it. Raises SandboxError."""
    Dialler(address).ask_once(protocol.Delete(name=name))
