"""A container's standard streams, over whichever transport reaches its engine."""

import contextlib
import queue
import socket
import ssl
import struct
import threading
from typing import Any

from ... import forks
from ..sockets import SharedTls, send_all
from .engine import Engine

_HEADER = struct.Struct(">BxxxI")  # which stream, and how many bytes
_PIECE = 1 << 18


class Attachment:
    """A container's standard streams.

    Make it before the container starts, as output that arrives along with the reply's headers is lost.
    """

    def __init__(self, engine: Engine, container: str) -> None:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        with forks.postponed():
            self._handle: Any = engine.api.attach_socket(container, streams)
            self._socket: Any = getattr(self._handle, "_sock", self._handle)
            over_ssh = getattr(self._socket, "transport", None)
            if isinstance(carrier := over_ssh.sock if over_ssh else self._socket, socket.socket):
                forks.keep_from_children(carrier)
        if engine.is_named_pipe:
            self._socket = _NamedPipe(self._socket)
        elif isinstance(self._socket, ssl.SSLSocket):
            self._socket = SharedTls(self._socket)
        elif over_ssh:
            self._socket = _SshChannel(self._socket)
        self._header = b""  # one that has come only in part
        self._stream = self._left = 0  # of the last whole one
        self.stderr = b""  # its end

    def send(self, data: bytes, seconds: float) -> None:
        """Sends while another thread may be receiving, with a timeout of its own."""
        if isinstance(self._socket, _NamedPipe):
            return self._socket.sendall(data, seconds)
        send_all(self._socket, data, seconds)

    def receive(self, seconds: float) -> bytes:
        self._socket.settimeout(seconds)
        if not (data := self._socket.recv(_PIECE)):
            raise EOFError("the container ended")
        rest = memoryview(self._header + data if self._header else data)
        output = []
        while rest and (self._left or len(rest) >= _HEADER.size):
            if not self._left:
                self._stream, self._left = _HEADER.unpack_from(rest)
                rest = rest[_HEADER.size :]
            piece = rest[: self._left]
            rest = rest[self._left :]
            self._left -= len(piece)
            if self._stream == 1:
                output.append(piece)
            else:
                self.stderr = (self.stderr + piece)[-2000:]
        self._header = bytes(rest)
        return b"".join(output)

    def close(self) -> None:
        with contextlib.suppress(AttributeError):
            self._handle._response.close()
        self._handle.close()
        self._socket.close()


class _SshChannel:
    """Gives paramiko's channel bytes, since it takes no view of them."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self.settimeout = channel.settimeout
        self.recv = channel.recv
        self.close = channel.close
        channel.settimeout(1)  # so that `send` keeps its deadline before anything is received

    def send(self, data: memoryview) -> int:
        if not (sent := self._channel.send(bytes(data[: 1 << 15]))):
            raise BrokenPipeError("the connection to the engine has closed")
        return int(sent)


class _NamedPipe:
    """Makes the SDK's Windows pipe time out and fail as a socket does.

    Its `recv` ignores the timeout. Its `recv_into` cancels the read at the timeout, and drops any bytes that
    came at that moment. So a thread reads with no timeout, and the wait is on a queue.
    """

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._seconds = 0.0
        self._pieces: queue.Queue[bytes] = queue.Queue(8)  # bounded, so that a flood waits in the container
        self._closed = False
        threading.Thread(target=self._read, args=[pipe.dup()], name="sandcell-pipe", daemon=True).start()

    def settimeout(self, seconds: float) -> None:
        self._seconds = seconds

    def sendall(self, data: bytes, seconds: float) -> None:
        try:
            self._pipe.settimeout(seconds)
            self._pipe.sendall(data)
        except Exception as error:  # pywin32's errors are no OSError
            raise OSError(str(error) or "the pipe timed out") from error

    def recv(self, size: int) -> bytes:
        try:
            return self._pieces.get(timeout=self._seconds)
        except queue.Empty:
            raise TimeoutError from None

    def close(self) -> None:
        self._closed = True
        self._pipe.close()

    def _read(self, pipe: Any) -> None:
        buffer = bytearray(_PIECE)
        with contextlib.suppress(Exception):  # which is how a pipe tells of its end
            pipe.settimeout(None)
            while not self._closed and (size := pipe.recv_into(buffer)):
                self._put(bytes(buffer[:size]))
        self._put(b"")

    def _put(self, piece: bytes) -> None:
        while not self._closed:
            with contextlib.suppress(queue.Full):
                return self._pieces.put(piece, timeout=0.1)
