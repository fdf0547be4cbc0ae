"""The host's end of the streams that share a channel. `wire/subjects/streams.py` has the protocol.

    with channel.streams.open(wire.LocalPort(port=8000)) as stream:
        splice(stream, connection)

A server has one more such end toward each client, and splices the client's streams to its guest's.
"""

import contextlib
import errno
import itertools
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, Self

from ..errors import SandboxError
from ..wire import messages as wire
from ..wire.frames import FrameError

_OPEN_SECONDS = 60
_TINY = 256  # smaller pieces are joined, or a window of them would take far more memory than its size


class Stream:
    """Bytes both ways, with a socket's methods. One thread may read while another writes."""

    def __init__(self, streams: "Streams", number: int) -> None:
        self._streams = streams
        self.number = number
        self._changed = threading.Condition()
        self._unread: deque[bytes] = deque()
        self._credit = wire.STREAM_WINDOW  # bytes that we may still send
        self._window = wire.STREAM_WINDOW  # bytes that the other end may
        self._uncredited = 0
        self._is_accepted = self._has_heard_all = False
        self._closed_with: int | None = None  # an errno, once either end has closed it
        self._on_close: list[Callable[[], object]] = []

    @property
    def is_closed(self) -> bool:
        return self._closed_with is not None

    @property
    def was_cut_short(self) -> bool:
        return bool(self._closed_with)

    def accept(self) -> None:
        """Tells the end that opened it to go on. To refuse, `close` it with an errno. Raises OSError."""
        self._streams.send(wire.StreamOpened(stream=self.number))

    def wait_readable(self, seconds: float | None) -> bool:
        """Says whether `recv` would return at once, after waiting that long for it."""
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self._unread) or self._has_heard_all or self._closed_with is not None, seconds
            )

    def recv(self, size: int = wire.STREAM_PIECE, /) -> bytes:
        """Waits for up to `size` bytes, and gives none at the end. Raises OSError if it was cut short."""
        with self._changed:
            self.wait_readable(None)
            if not self._unread:
                if self._closed_with and not self._has_heard_all:
                    raise _error(self._closed_with)
                return b""
            if len(data := self._unread.popleft()) > size:
                self._unread.appendleft(data[size:])
                data = data[:size]
            self._uncredited += len(data)
            if self._uncredited < wire.STREAM_WINDOW // 2 or self._closed_with is not None:
                return data
            credit, self._uncredited = self._uncredited, 0
            self._window += credit
        with contextlib.suppress(OSError):  # the next read tells of that
            self._streams.send(wire.StreamCredit(stream=self.number, size=credit))
        return data

    def sendall(self, data: bytes, /) -> None:
        """Waits while the other end has a window's worth that it has not passed on. Raises OSError."""
        sent = 0
        while sent < len(data):
            with self._changed:
                self._changed.wait_for(lambda: self._credit or self._closed_with is not None)
                if self._closed_with is not None:
                    raise _error(self._closed_with or errno.EPIPE)
                piece = data[sent : sent + min(self._credit, wire.STREAM_PIECE)]
                self._credit -= len(piece)
            self._streams.send(wire.StreamData(stream=self.number, payload=piece))
            sent += len(piece)

    def shutdown(self, how: int = socket.SHUT_WR, /) -> None:
        """Says that nothing more will be sent. With SHUT_RDWR, cuts it short. Raises OSError."""
        if how == socket.SHUT_RDWR:
            self.close(errno.ECONNRESET)
        elif self._closed_with is None:
            self._streams.send(wire.StreamEnd(stream=self.number))

    def close(self, error: int = 0) -> None:
        """Ends it from any thread. What was sent still arrives. An errno refuses it, or cuts it short."""
        if self.end(error or errno.EBADF):
            with contextlib.suppress(OSError):
                self._streams.send(wire.StreamClosed(stream=self.number, errno=error))

    def on_close(self, callback: Callable[[], object]) -> None:
        """Has `callback` run once either end has closed it, on whichever thread. It must not wait."""
        with self._changed:
            if self._closed_with is None:
                return self._on_close.append(callback)
        callback()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close(errno.ECONNRESET if error else 0)

    def await_answer(self, seconds: float) -> None:
        """Waits until the other end has accepted it. Raises OSError."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_accepted or self._closed_with is not None, seconds)
            if not self._is_accepted:
                raise _error(self._closed_with or errno.ETIMEDOUT)

    def hear(self, message: wire.StreamMessage) -> None:
        """Takes in a message, and never waits. Raises FrameError."""
        if isinstance(message, wire.StreamClosed):
            self.end(message.errno if 0 <= message.errno < 256 else errno.EIO)
            return
        with self._changed:
            match message:
                case wire.StreamData(payload=data) if data:
                    self._window -= len(data)
                    if self._window < 0:
                        raise FrameError("a stream was sent more than its window")
                    if self._unread and len(self._unread[-1]) < _TINY:
                        data = self._unread.pop() + data
                    self._unread.append(data)
                case wire.StreamCredit(size=size):
                    if not 0 < size <= wire.STREAM_WINDOW - self._credit:
                        raise FrameError("a stream was given credit for bytes that it never sent")
                    self._credit += size
                case wire.StreamOpened():
                    self._is_accepted = True
                case wire.StreamEnd():
                    self._has_heard_all = True
            self._changed.notify_all()

    def end(self, error: int) -> bool:
        """Closes this end without a word to the other. Returns False if it was closed already."""
        with self._changed:
            if self._closed_with is not None:
                return False
            self._closed_with = error
            self._changed.notify_all()
        self._streams.by_number.pop(self.number, None)
        while self._on_close:
            self._on_close.pop()()
        return True


class Streams:
    """All the streams of one channel.

    Args:
        send: sends a message, from any thread. It raises OSError if it cannot.
        keep_reading: makes sure that `hear` is called even while no request waits for its reply.
        first_number: 1 at the end that the guest sees as its host, and 2 at the other.
    """

    def __init__(
        self,
        send: Callable[[wire.StreamMessage], None],
        keep_reading: Callable[[], None] = lambda: None,
        first_number: int = 1,
    ) -> None:
        self.send = send
        self._keep_reading = keep_reading
        self.by_number: dict[int, Stream] = {}
        self._numbers = itertools.count(first_number, 2)
        self._own_parity = first_number % 2
        self._handlers: dict[type[wire.StreamTarget], Callable[[Stream, Any], object]] = {}
        self._places = threading.Semaphore(wire.MAX_STREAMS)  # for the handlers' threads

    @property
    def are_in_use(self) -> bool:
        return bool(self.by_number or self._handlers)

    def open(self, target: wire.StreamTarget, seconds: float = _OPEN_SECONDS) -> Stream:
        """Opens a stream to what `target` names at the other end. It needs no turn. Raises OSError."""
        stream = Stream(self, next(self._numbers))
        self.by_number[stream.number] = stream
        try:
            self._keep_reading()
            self.send(wire.OpenStream(stream=stream.number, target=target))
            stream.await_answer(seconds)
        except BaseException:
            stream.close(errno.ECONNABORTED)
            raise
        return stream

    def serve(self, kind: type[wire.StreamTarget], handler: Callable[[Stream, Any], object]) -> None:
        """Has `handler` take each stream of that kind that the other end opens, on a thread of its own.

        It gets the stream and its target, and calls `accept`. The stream is closed when it returns, and an
        OSError that it raises is the other end's error.
        """
        self._handlers[kind] = handler
        self._keep_reading()

    def hear(self, message: wire.StreamMessage) -> None:
        """Takes a message from the other end. Raises FrameError."""
        if isinstance(message, wire.OpenStream):
            self._admit(message.stream, message.target)
        elif stream := self.by_number.get(message.stream):
            stream.hear(message)

    def end_all(self) -> None:
        """Cuts every stream short, for a channel that has ended or lost frames."""
        for stream in list(self.by_number.values()):
            stream.end(errno.ECONNRESET)

    def _admit(self, number: int, target: wire.StreamTarget) -> None:
        if number % 2 == self._own_parity or number in self.by_number:
            raise FrameError("a stream was opened under a number that is taken")
        self.by_number[number] = stream = Stream(self, number)
        if not (handler := self._handlers.get(type(target))):
            return stream.close(errno.EOPNOTSUPP)
        if not self._places.acquire(blocking=False):
            return stream.close(errno.EMFILE)

        def run() -> None:
            try:
                handler(stream, target)
                stream.close()
            except OSError as error:
                stream.close(error.errno or errno.ECONNRESET)
            except SandboxError:
                stream.close(errno.ECONNABORTED)
            finally:
                stream.close(errno.EIO)
                self._places.release()

        threading.Thread(target=run, name="sandcell-stream", daemon=True).start()


class SocketLike(Protocol):
    def recv(self, size: int, /) -> bytes: ...

    def sendall(self, data: bytes, /) -> None: ...

    def shutdown(self, how: int, /) -> None: ...


def splice(stream: Stream, other: SocketLike, count: Callable[[int], object] = lambda size: None) -> None:
    """Copies both ways until both have ended. The caller closes `other`.

    `count` hears the size of each piece first, and may raise OSError to cut both short.
    """

    def cut(end: SocketLike) -> None:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    def copy(source: SocketLike, sink: SocketLike) -> None:
        try:
            while data := source.recv(wire.STREAM_PIECE):
                count(len(data))
                with contextlib.suppress(OSError):  # it reads no more, but its last words must still pass
                    sink.sendall(data)
                    continue
                return
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
        except OSError:
            cut(stream)
            cut(other)

    back = threading.Thread(target=copy, args=(other, stream), name="sandcell-stream", daemon=True)
    back.start()
    stream.on_close(lambda: cut(other) if stream.was_cut_short else None)
    copy(stream, other)
    stream.on_close(lambda: cut(other))  # all that it sent has been passed on, so nothing is lost
    back.join()


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
