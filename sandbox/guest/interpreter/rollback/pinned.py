"""What a checkpoint must keep beyond a fork's own memory.

The supervisor puts back every file that has a name. But one that was removed comes back as a new file, which
descriptors and mappings must be led to; and files with no name and shared memory are ours alone to keep.
"""

import contextlib
import ctypes
import fcntl
import os
import stat
from collections.abc import Iterable, Sequence

from ....wire.messages import Region
from ...linux import kernel

_PROT_READ = 1
_PROT_WRITE = 2
_MAP_SHARED = 0x1
_MAP_FIXED = 0x10
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_DIRECTORY | os.O_NONBLOCK


class PinnedResources:
    """A checkpoint's record of its open files and shared memory."""

    def __init__(self, fds: Iterable[int], regions: Sequence[Region]) -> None:
        self._folder = ""
        with contextlib.suppress(OSError):
            self._folder = os.getcwd()
        self._named: list[tuple[int, str, int]] = []
        self._nameless: list[tuple[int, bytes, int]] = []
        for fd in fds:
            with contextlib.suppress(OSError):
                self._pin(fd)
        self._mapped = [region for region in regions if region.path]
        self._shared = [
            (region.address, ctypes.string_at(region.address, region.size))
            for region in regions
            if region.writable and not region.path
        ]

    def restore(self) -> None:
        with contextlib.suppress(OSError):
            os.chdir(self._folder)
        for fd, path, inode in self._named:
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == inode != os.stat(path).st_ino:
                    again = os.open(path, fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS)
                    os.dup2(again, fd, inheritable=os.get_inheritable(fd))
                    os.close(again)
        for fd, content, modified in self._nameless:
            with contextlib.suppress(OSError), open(f"/dev/fd/{fd}", "wb") as file:
                file.write(content)
                file.flush()
                os.utime(fd, ns=(modified, modified))
        for region in self._mapped:
            with contextlib.suppress(OSError):
                _map_again(region)
        for address, content in self._shared:
            ctypes.memmove(address, content, len(content))

    def _pin(self, fd: int) -> None:
        status = os.fstat(fd)
        link = f"/dev/fd/{fd}"
        if stat.S_ISREG(status.st_mode) and not status.st_nlink:
            with open(link, "rb") as file:  # the descriptor itself may be only for writing
                self._nameless.append((fd, file.read(), status.st_mtime_ns))
        elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            self._named.append((fd, os.readlink(link), status.st_ino))


def _map_again(region: Region) -> None:
    if os.stat(region.path).st_ino != region.inode:
        with open(region.path, "r+b" if region.writable else "rb") as file:
            rights = _PROT_READ | _PROT_WRITE * region.writable
            flags = _MAP_SHARED | _MAP_FIXED
            arguments = region.address, region.size, rights, flags, file.fileno(), region.offset
            kernel.libc.mmap(*map(ctypes.c_long, arguments))
