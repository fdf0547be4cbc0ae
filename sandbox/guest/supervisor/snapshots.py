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
        """The most that `memory` can add to the resident pages."""
        return sum(self._sizes.values())

    def memory(self, members: list[processes.Process], standbys: Container[int]) -> int:
        """Like `processes.memory`, but counts in full what `members` have mapped from a snapshot.

        The kernel counts no page that is unread, and divides the rest among the twins. A sandbox's limit must
        not depend on what its twins do.
        """
        if not self._sizes:
            return processes.memory(members, standbys)
        mappings: dict[int, dict[int, tuple[int, int]]] = {}  # by pid

        def sums_of(pid: int) -> bytes:
            # One reading gives both figures, as a share changes whenever a twin touches a page.
            with contextlib.suppress(OSError), open(f"{procfs.root}/{pid}/smaps", "rb") as file:
                mappings[pid] = _mappings_in(text := file.read())
                return text
            return b""

        used = processes.memory(members, standbys, sums_of)
        counted = sum(share for found in mappings.values() for _, share in found.values())
        whole = sum(
            max((mappings.get(process.pid, {}).get(inode, (0, 0))[0] for process in members), default=0)
            for inode in self._sizes
        )
        if mappings and not self.file:
            self._sizes = {
                inode: size
                for inode, size in self._sizes.items()
                if any(inode in found for found in mappings.values())
            }
        return used + max(whole - counted, 0)


def _mappings_in(smaps: bytes) -> dict[int, tuple[int, int]]:
    """Returns by inode how much of each snapshot a process has mapped, and its proportional share of that."""
    found: dict[int, tuple[int, int]] = {}
    parts = smaps.split(_MAPPED_NAME + b"\n")
    for before, after in zip(parts, parts[1:], strict=False):  # noqa: RUF007 - itertools is slow to import
        inode = int(before[before.rfind(b"\n") + 1 :].split()[4])
        size, share = found.get(inode, (0, 0))
        found[inode] = size + _bytes_of(b"Size", after), share + _bytes_of(b"Pss", after)
    return found


def _bytes_of(name: bytes, text: bytes) -> int:
    return int((b"\n" + text[:1000]).partition(b"\n%b:" % name)[2].split()[0]) * 1024
