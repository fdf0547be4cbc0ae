"""Takes the sealed snapshot that the host sends with a load, and counts the memory that is mapped from it."""

import _socket
import contextlib
import os
from collections.abc import Container

from ...wire.messages import SNAPSHOT_NAME
from ..linux import descriptors, processes, procfs

_MAPPED_NAME = f"/memfd:{SNAPSHOT_NAME} (deleted)".encode()


class Snapshots:
    """Reads the channel for its link, and keeps a descriptor that came on it until the load has ended."""

    def __init__(self, channel: int) -> None:
        self.fd: int | None = None
        self.file: tuple[int, int] | None = None  # its device and inode
        self._sizes: dict[int, int] = {}  # by inode: of each that may still be mapped
        self._socket: _socket.socket | None = None
        with contextlib.suppress(OSError):  # a container's channel is a pipe, and brings none
            self._socket = _socket.socket(fileno=channel)

    def read(self, channel: int, size: int) -> bytes:
        if not self._socket:
            return os.read(channel, size)
        data, fd = descriptors.receive(self._socket, size)
        if fd is not None:
            self.close()
            status = os.fstat(fd)
            self.fd = fd
            self.file = status.st_dev, status.st_ino
            self._sizes[status.st_ino] = status.st_size
        return data

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.fd = self.file = None

    @property
    def most_bytes(self) -> int:
        """A quick upper bound for `unpaid_bytes`."""
        return sum(self._sizes.values())

    def unpaid_bytes(self, members: Container[int]) -> int:
        """Returns what `members` have mapped, beyond the share of it that the kernel puts down to us.

        The kernel counts no page that is unread, and divides the rest among the twins. A sandbox pays for all
        that it has mapped, so that its limit does not depend on what its twins do.
        """
        if not self._sizes:
            return 0
        mapped: dict[int, int] = {}
        paid = 0
        still_mapped = {self.file[1]} if self.file else set()
        for pid, *_ in processes.descendants(os.getpid()):
            for inode, (size, share) in _mappings_of(pid).items():
                still_mapped.add(inode)
                paid += share
                if pid in members:
                    mapped[inode] = max(mapped.get(inode, 0), size)
        self._sizes = {inode: size for inode, size in self._sizes.items() if inode in still_mapped}
        return max(sum(mapped.values()) - paid, 0)


def _mappings_of(pid: int) -> dict[int, tuple[int, int]]:
    """Returns by inode how much of each snapshot a process has mapped, and its proportional share of that."""
    found: dict[int, tuple[int, int]] = {}
    try:
        with open(f"{procfs.root}/{pid}/smaps", "rb") as file:
            parts = file.read().split(_MAPPED_NAME + b"\n")
    except OSError:
        return found
    for before, after in zip(parts, parts[1:], strict=False):  # noqa: RUF007 - itertools is slow to import
        inode = int(before[before.rfind(b"\n") + 1 :].split()[4])
        size, share = found.get(inode, (0, 0))
        found[inode] = size + _bytes_of(b"Size", after), share + _bytes_of(b"Pss", after)
    return found


def _bytes_of(name: bytes, text: bytes) -> int:
    return int((b"\n" + text[:1000]).partition(b"\n%b:" % name)[2].split()[0]) * 1024
