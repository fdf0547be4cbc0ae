"""Turns each `connect` of the sandbox's processes into a stream to the host, which alone decides and dials.

seccomp hands the call over. The caller's socket is replaced by one end of a connection on the sandbox's own
loopback, and the other end is attached to the stream. That needs no route, no capability and no help from the
program. Nothing here guards anything: a call that gets past it finds only the loopback.
"""

import _socket
import contextlib
import errno
import os
import struct
from collections.abc import Callable

from ...wire import messages as wire
from ...wire import variables
from ..linux import kernel, procfs
from .children import StartError
from .loop import Loop
from .names import Names
from .notifications import Notification
from .streams import GuestStream, GuestStreams

_DNS_PORT = 53
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_LISTENING = b"0A"  # a socket's state in /proc/net/tcp
_NOTSENT_LOWAT = 25
_FILLER = 1 << 19  # more than a new socket's peer takes in unread


def prepare(config: wire.GuestConfig, network: wire.NetworkConfig) -> None:
    """Gives every later process the secrets' placeholders, and the certificates to trust."""
    if tuple(map(int, os.uname().release.replace("-", ".").split(".")[:2])) < (5, 9):
        raise StartError("a network needs Linux 5.9 or later.")
    path = _certificates_path(config)
    _write_new(path, network.certificates)
    config.foreign = [*config.foreign, path]  # so it is neither saved nor cleared
    os.environ.update(dict.fromkeys(variables.CERTIFICATES, path), **network.placeholders)


def restore_certificates(config: wire.GuestConfig, network: wire.NetworkConfig) -> None:
    """Writes the certificates again if they are gone, as after code has emptied its temporary folder."""
    with contextlib.suppress(OSError):  # they are there, or the disk is full
        _write_new(_certificates_path(config), network.certificates)


def _certificates_path(config: wire.GuestConfig) -> str:
    return f"{config.writable[1]}/.sandcell-certificates.pem"


def _write_new(path: str, text: str) -> None:
    """Writes a whole file or none, and follows no link. Raises OSError."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
    try:
        with open(fd, "w") as file:
            file.write(text)
    except OSError:
        os.unlink(path)
        raise


class Network:
    """Answers the calls that name an address."""

    def __init__(self, loop: Loop, streams: GuestStreams) -> None:
        self._streams = streams
        self._names = Names()
        self._attempts: set[_Attempt] = set()
        self._resolver = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
        self._resolver.bind(("127.0.0.1", 0))
        loop.watch(self._resolver.fileno(), self._answer_query)

    def answer(self, name: str, call: Notification) -> None:
        """Answers a `connect` or a `sendto`, now or once the host has. Raises OSError to fail it."""
        if name == "connect":
            self._connect(call)
        else:
            self._send_to(call)

    def end_all(self) -> None:
        for attempt in list(self._attempts):
            attempt.stream.close(errno.ECONNRESET)

    def _connect(self, call: Notification) -> None:
        destination = _read_address(call.read(call.arguments[1], min(max(call.int_at(2), 0), 28)))
        if not destination or not any(destination[0]):  # the address of all zeros is the sandbox's own
            return call.answer(None)
        address, port = destination
        call.let_go_of_memory()
        socket = _CallersSocket(call)
        if socket.protocol.startswith(b"UDP") and port == _DNS_PORT:
            with contextlib.closing(socket.like(_socket.SOCK_DGRAM, self._resolver)) as to_resolver:
                socket.replace_with(to_resolver)
            return call.answer(0)
        if not socket.protocol.startswith(b"TCP") or any(
            each.inode == socket.inode for each in self._attempts
        ):
            return call.answer(None)
        family = _socket.AF_INET if len(address) == 4 else _socket.AF_INET6
        dial = wire.Dial(
            host=self._names.by_address.get(address) or _socket.inet_ntop(family, address), port=port
        )
        if dial.host == "::1" or (family == _socket.AF_INET and address[0] == 127):
            dial.is_loopback = True
            dial.is_served_inside = _is_listening(port)
        self._attempts.add(attempt := _Attempt(self._streams, dial, call, socket))
        attempt.stream.on_close = lambda: self._attempts.discard(attempt)

    def _send_to(self, call: Notification) -> None:
        """Leads a query from musl, which never connects its socket, to the resolver."""
        address = call.read(call.arguments[4], 8)
        if address[:4] == struct.pack("H", _socket.AF_INET) + _DNS_PORT.to_bytes(2):
            # In place, as musl takes a reply only from the address that it has there.
            ours = address[:2] + self._resolver.getsockname()[1].to_bytes(2) + bytes([127, 0, 0, 1])
            try:
                call.write(call.arguments[4], ours)
            except OSError:  # bubblewrap's /proc is read-only, and an older Docker allows no other way
                call.write_word(call.arguments[4], struct.unpack("Q", ours)[0])
        call.answer(None)

    def _answer_query(self, events: int) -> None:
        with contextlib.suppress(OSError):
            query, asker = self._resolver.recvfrom(2048)
            if reply := self._names.reply_to(query):
                self._resolver.sendto(reply, asker)


class _CallersSocket:
    """What /proc tells of the socket in a call's first argument. Raises OSError."""

    def __init__(self, call: Notification) -> None:
        self._call = call
        self._number = call.int_at(0)
        try:
            self.inode = os.stat(call.link_to(self._number)).st_ino
            self.protocol = os.getxattr(call.link_to(self._number), "system.sockprotoname")
            with open(f"{procfs.root}/{call.caller}/fdinfo/{self._number}", "rb") as facts:
                self._flags = int(facts.read().partition(b"flags:")[2].split()[0], 8)
        except OSError:  # the kernel knows best how to fail it
            self.protocol = b""
            self._flags = 0
        self.is_blocking = not self._flags & os.O_NONBLOCK

    def like(self, kind: int, peer: _socket.socket) -> _socket.socket:
        """Makes a socket of the same family, and connects it to `peer` without waiting."""
        is_ipv6 = self.protocol.endswith(b"v6")
        socket = _socket.socket(
            _socket.AF_INET6 if is_ipv6 else _socket.AF_INET, kind | _socket.SOCK_NONBLOCK
        )
        socket.connect_ex(("::ffff:127.0.0.1" if is_ipv6 else "127.0.0.1", peer.getsockname()[1]))
        return socket

    def replace_with(self, socket: _socket.socket) -> None:
        os.set_blocking(socket.fileno(), self.is_blocking)
        self._call.replace_descriptor(self._number, socket.fileno(), self._flags & os.O_CLOEXEC)


class _Attempt:
    """One connection, from the call to its end. The host accepts it twice: as allowed, then as connected."""

    def __init__(
        self, streams: GuestStreams, dial: wire.Dial, call: Notification, socket: _CallersSocket
    ) -> None:
        self._dial = dial
        self._socket = socket
        self._call: Notification | None = call  # until it is answered
        self._ends: list[_socket.socket] = []  # ours and the caller's, until the stream has them
        self.inode = 0  # of the caller's new socket
        self.stream: GuestStream = streams.open(dial, lambda error: self._go_on(error, self._allowed))

    def _go_on(self, error: int, step: Callable[[], None]) -> None:
        if not error:
            try:
                return step()
            except OSError as failure:  # mostly, a signal has ended the caller's wait
                error = failure.errno or errno.EIO
        if self._ends:
            self._ends[0].setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, struct.pack("ii", 1, 0))
        while self._ends:
            self._ends.pop().close()
        with contextlib.suppress(OSError):
            # A port of the loopback that the host does not list is the sandbox's own.
            self._answer(None, 0 if self._dial.is_loopback and error == errno.EACCES else error)
        self.stream.close(error)

    def _allowed(self) -> None:
        self.stream.on_answer = lambda error: self._go_on(error, self._connected)
        if self._socket.is_blocking or self._dial.is_loopback:
            return
        # The caller has a timeout, or other work. It waits for its socket to be writable, which that is not
        # while bytes lie in it unsent. If the host fails to connect, the caller can only be told of a reset.
        theirs = self._make_ends()
        self.stream.to_skip = theirs.send(bytes(_FILLER))
        theirs.setsockopt(_socket.IPPROTO_TCP, _NOTSENT_LOWAT, 1)
        self._socket.replace_with(theirs)
        self._answer(None, errno.EINPROGRESS)

    def _connected(self) -> None:
        if self._call:
            self._socket.replace_with(self._make_ends())
            self._answer(0)
        ours, theirs = self._ends
        theirs.setsockopt(_socket.IPPROTO_TCP, _NOTSENT_LOWAT, 0)
        theirs.close()
        self._ends = []
        self.stream.attach_socket(ours)

    def _make_ends(self) -> _socket.socket:
        """Makes a connection on the loopback, and returns the caller's end."""
        with contextlib.closing(_socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)) as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen(1)
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVTIMEO, struct.pack("ll", 0, 500_000))
            theirs = self._socket.like(_socket.SOCK_STREAM, listener)
            ours = _socket.socket(
                fileno=kernel.call("accept4", listener.fileno(), None, None, _socket.SOCK_CLOEXEC)
            )
        self._ends = [ours, theirs]
        for end in self._ends:
            end.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        # Closing looks like shutting down one way. A probe finds out, once the kernel has dropped that end.
        ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_KEEPALIVE, 1)
        ours.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_KEEPIDLE, 30)
        self.inode = os.fstat(theirs.fileno()).st_ino
        return theirs

    def _answer(self, result: int | None, error: int = 0) -> None:
        call, self._call = self._call, None
        if call:
            call.answer(result, error)


def _read_address(raw: bytes) -> tuple[bytes, int] | None:
    """Gives the address and the port in a `struct sockaddr`, if it is one of the Internet's."""
    family = struct.unpack_from("H", raw)[0] if len(raw) >= 16 else None
    if family == _socket.AF_INET:
        return raw[4:8], int.from_bytes(raw[2:4])
    if family == _socket.AF_INET6 and len(raw) >= 24:
        return raw[8:24].removeprefix(_IPV4_IN_IPV6), int.from_bytes(raw[2:4])
    return None


def _is_listening(port: int) -> bool:
    """Says whether something in the sandbox listens on that port."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"{procfs.root}/self/net/{table}", "rb") as lines:
            next(lines)
            for _, local, _, state, *_ in map(bytes.split, lines):
                if state != _LISTENING:  # those come first
                    break
                if local.endswith(b":%04X" % port):
                    return True
    return False
