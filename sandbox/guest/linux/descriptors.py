"""Passes descriptors between processes, and finds those that are open."""

import _socket
import contextlib
import ctypes
import struct
from os import O_DIRECTORY, O_PATH, close, dup2, get_inheritable, open
from select import POLLNVAL

from . import kernel

MAX_OPEN = 1024  # each locked process's hard limit
_POLL_ENTRY = struct.Struct("ihh")  # a descriptor, the events asked for, and those that came
_EVENTS_THAT_CAME = 6  # the place of their low byte
_EVERY_ENTRY = struct.pack("i4x" * MAX_OPEN, *range(MAX_OPEN))


def send(socket: _socket.socket, fd: int, data: bytes = b"\0") -> None:
    socket.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", fd))])


def receive(socket: _socket.socket, size: int = 1, flags: int = 0) -> tuple[bytes, int | None]:
    """Returns up to `size` bytes, or none at the end, and the descriptor that came with them."""
    data, extras, _, _ = socket.recvmsg(size, _socket.CMSG_SPACE(4), flags)
    return data, struct.unpack("i", extras[0][2])[0] if extras else None


def revoke(fd: int) -> None:
    """Lets go of what `fd` leads to. Its number stays taken, so its owner cannot reach another's file."""
    useless = open("/", O_PATH | O_DIRECTORY)
    dup2(useless, fd, inheritable=False)
    close(useless)


class Scanner:
    """Finds the open descriptors from `first` up, in one system call. /proc/self/fd may be closed to us."""

    def __init__(self, first: int) -> None:
        self._numbers = range(first, MAX_OPEN)
        self._entries = bytearray(_EVERY_ENTRY[_POLL_ENTRY.size * first :])
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(self._entries))
        self._poll = kernel.libc.poll  # select.poll would make an object for each closed descriptor
        self._last_entries = b""
        self._open: list[int] = []

    def scan(self) -> list[int]:
        if self._poll(self._pointer, len(self._numbers), 0) < 0:  # a low limit on open files forbids it
            return list(filter(is_open, self._numbers))
        if self._entries != self._last_entries:
            self._last_entries = bytes(self._entries)
            events = self._entries[_EVENTS_THAT_CAME :: _POLL_ENTRY.size].rstrip(bytes([POLLNVAL]))
            self._open = [fd for fd, came in zip(self._numbers, events, strict=False) if came != POLLNVAL]
        return self._open


def is_open(fd: int) -> bool:
    with contextlib.suppress(OSError):
        get_inheritable(fd)
        return True
    return False
