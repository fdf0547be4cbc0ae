"""The guest's end of the streams that share the channel. Each joins descriptors here to the host's end.

`wire/subjects/streams.py` has the protocol. To let the host open a new kind of stream, add a function to
`GuestStreams.acceptors`.
"""

import _socket
import contextlib
import errno
import itertools
import os
import select
import stat
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from ...wire import messages as wire
from .loop import Loop

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER's value


class GuestStream:
    """One stream. Bytes flow once `attach` has given it descriptors."""

    def __init__(self, streams: "GuestStreams", number: int) -> None:
        self._streams = streams
        self._loop = streams.loop
        self.number = number
        self.on_answer: Callable[[int], object] | None = None  # hears 0, or the errno of a refusal
        self.on_close: Callable[[], object] | None = None
        self.to_skip = 0  # bytes at the start of the source that are not for the host
        self._source = self._sink = -1
        self._credit = wire.STREAM_WINDOW  # bytes that we may still send
        self._unwritten: deque[memoryview] = deque()
        self._uncredited = 0
        self._is_attached = self._has_heard_all = False
        self._closed_with: int | None = None  # the errno of the host's StreamClosed

    def attach(self, source: int, sink: int) -> None:
        """Sends what is read from `source`, and writes what comes to `sink`. It owns both, which differ."""
        self._source = source
        self._sink = sink
        self._is_attached = True
        os.set_blocking(source, False)
        os.set_blocking(sink, False)
        self._loop.watch(source, self._read)
        self._write(0)

    def attach_socket(self, socket: _socket.socket) -> None:
        self.attach(os.dup(socket.fileno()), socket.detach())

    def close(self, error: int = 0) -> None:
        """Ends it, and drops what is on its way here. With an errno, both sides learn it was cut short."""
        if self._streams.by_number.pop(self.number, None) is None:
            return
        if self._closed_with is None:
            self._streams.send(wire.StreamClosed(stream=self.number, errno=error))
        for fd in (self._source, self._sink):
            if fd >= 0:
                if error and (self._unwritten or not self._has_heard_all):
                    _on_socket(fd, "setsockopt", _socket.SOL_SOCKET, _socket.SO_LINGER, _RESET_ON_CLOSE)
                self._loop.close(fd)
        self._source = self._sink = -1
        self._answer(error or errno.ECONNRESET)
        if self.on_close:
            self.on_close()

    def hear(self, message: wire.StreamMessage) -> None:
        match message:
            case wire.StreamData():
                self._unwritten.append(memoryview(message.payload))
                self._write(0)
            case wire.StreamCredit():
                self._credit += message.size
                if self._source >= 0:
                    self._loop.watch(self._source, self._read)
            case wire.StreamOpened():
                self._answer(0)
            case wire.StreamEnd():
                self._has_heard_all = True
                self._write(0)
            case wire.StreamClosed():
                self._closed_with = message.errno
                self._loop.forget(self._source)
                if self._unwritten and self._sink >= 0:
                    self._write(0)
                else:
                    self.close(message.errno)

    def _answer(self, error: int) -> None:
        on_answer, self.on_answer = self.on_answer, None
        if on_answer:
            on_answer(error)

    def _read(self, events: int) -> None:
        try:
            data = os.read(self._source, min(self._credit, wire.STREAM_PIECE))
        except BlockingIOError:
            return
        except OSError as error:
            return self.close(error.errno or errno.EIO)
        self._streams.on_activity()
        if data and self.to_skip:
            skipped = min(self.to_skip, len(data))
            self.to_skip -= skipped
            if not (data := data[skipped:]):
                return
        if data:
            self._credit -= len(data)
            self._streams.send(wire.StreamData(stream=self.number, payload=data))
            if not self._credit:
                self._loop.forget(self._source)
            return
        self._loop.close(self._source)
        self._source = -1
        self._streams.send(wire.StreamEnd(stream=self.number))
        self._write(0)

    def _write(self, events: int) -> None:
        if not self._is_attached:
            return
        self._write_what_fits()
        if self._uncredited >= wire.STREAM_WINDOW // 2:
            self._streams.send(wire.StreamCredit(stream=self.number, size=self._uncredited))
            self._uncredited = 0
        if self._unwritten:
            return self._loop.watch(self._sink, self._write, select.POLLOUT)
        if self._closed_with is not None:
            return self.close(self._closed_with)
        if self._has_heard_all:
            self._end_sink()
        if self._sink >= 0:  # with no events asked for, poll tells only that its reader has gone
            self._loop.watch(self._sink, self._lose_sink, 0)
        elif self._source < 0:
            self.close()

    def _write_what_fits(self) -> None:
        while self._unwritten:
            piece = self._unwritten.popleft()
            try:
                written = os.write(self._sink, piece) if self._sink >= 0 else len(piece)
            except BlockingIOError:
                written = 0
            except OSError:  # nobody reads any more, but what they wrote is still to be sent
                self._end_sink()
                written = len(piece)
            self._uncredited += written
            if written < len(piece):
                return self._unwritten.appendleft(piece[written:])

    def _lose_sink(self, events: int) -> None:
        self._end_sink()
        self._write(0)

    def _end_sink(self) -> None:
        if self._sink >= 0:
            _on_socket(self._sink, "shutdown", _socket.SHUT_WR)
            self._loop.close(self._sink)
            self._sink = -1


class GuestStreams:
    """All of one guest's streams. `on_activity` is called when bytes move, as a process may wait for that."""

    def __init__(
        self,
        loop: Loop,
        config: wire.GuestConfig,
        send: Callable[[wire.Message], None],
        on_activity: Callable[[], object],
    ) -> None:
        self.loop = loop
        self.send = send
        self.on_activity = on_activity
        self.by_number: dict[int, GuestStream] = {}
        self._numbers = itertools.count(2, 2)
        # For each kind of target: attaches the stream that the host has opened, or raises OSError.
        self.acceptors: dict[type[wire.StreamTarget], Callable[[GuestStream, Any], None]] = {}
        if config.socket_families != []:  # with no sockets, the supervisor's loopback may be the host's
            self.acceptors[wire.LocalPort] = _connect_to_port

    def open(self, target: wire.StreamTarget, on_answer: Callable[[int], object]) -> GuestStream:
        """Asks the host for a stream. `on_answer` gets 0, or an errno. Raises OSError."""
        stream = self._add(next(self._numbers))
        stream.on_answer = on_answer
        self.send(wire.OpenStream(stream=stream.number, target=target))
        return stream

    def hear(self, message: wire.StreamMessage) -> None:
        self.on_activity()
        if isinstance(message, wire.OpenStream):
            self._accept(message.stream, message.target)
        elif stream := self.by_number.get(message.stream):
            stream.hear(message)

    def _add(self, number: int) -> GuestStream:
        if len(self.by_number) >= wire.MAX_STREAMS:
            raise OSError(errno.EMFILE, "")
        self.by_number[number] = stream = GuestStream(self, number)
        return stream

    def _accept(self, number: int, target: wire.StreamTarget) -> None:
        try:
            if not (acceptor := self.acceptors.get(type(target))):
                raise OSError(errno.EOPNOTSUPP, "")
            acceptor(self._add(number), target)
        except OSError as error:
            self.by_number.pop(number, None)
            self.send(wire.StreamClosed(stream=number, errno=error.errno or errno.EIO))
        else:
            self.send(wire.StreamOpened(stream=number))


def _connect_to_port(stream: GuestStream, target: wire.LocalPort) -> None:
    for family, address in ((_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError, OverflowError):
            socket = _socket.socket(family, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
            try:
                socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
                # On loopback a refusal is known at once. Only a full backlog leaves it in progress.
                is_begun = socket.connect_ex((address, target.port)) in (0, errno.EINPROGRESS)
                if is_begun and not socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR):
                    return stream.attach_socket(socket)
            finally:
                socket.close()
    raise OSError(errno.ECONNREFUSED, "")


def _on_socket(fd: int, method: str, *arguments: object) -> None:
    """Calls a socket's method on `fd`, unless that is a pipe or is no longer connected."""
    if stat.S_ISSOCK(os.fstat(fd).st_mode):
        socket = _socket.socket(fileno=fd)
        with contextlib.suppress(OSError):
            getattr(socket, method)(*arguments)
        socket.detach()
