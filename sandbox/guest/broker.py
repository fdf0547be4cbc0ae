"""Decides the system calls that a filter cannot: forks, signals, and changes to a file's mode or times.

This is what holds the process limit without a cgroup, for root too, and what lets `chmod` work in the
workspace while it fails everywhere else.
"""

import contextlib
import ctypes
import errno
import os
import select
import stat
import struct
from collections.abc import Callable

from . import kernel, processes, seccomp, syscalls
from .loop import Loop

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CONTINUE = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100


def _int(word: int) -> int:
    return ctypes.c_int(word).value


class Broker:
    def __init__(self, loop: Loop, writable: list[str], may_fork: Callable[[], bool]) -> None:
        self._loop, self._writable, self._may_fork = loop, writable, may_fork
        self._names = {number: name for name, number in syscalls.numbers(os.uname().machine).items()}

    def serve(self, listener: int) -> None:
        self._loop.watch(listener, lambda events: self._answer(listener, events))

    def _answer(self, listener: int, events: int) -> None:
        if not events & select.POLLIN:
            return self._loop.close(listener)
        notice = ctypes.create_string_buffer(80)
        with contextlib.suppress(OSError):  # the caller may be gone by now
            kernel.call("ioctl", listener, _RECEIVE, notice)
            token, caller, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice.raw)
            error = flags = 0
            try:
                flags = self._decide(self._names[number], caller, arguments)
            except OSError as refusal:
                error = refusal.errno or errno.EPERM
            except (OverflowError, ValueError):
                error = errno.EFAULT
            kernel.call("ioctl", listener, _SEND, struct.pack("QqiI", token, 0, -error, flags))

    def _decide(self, name: str, caller: int, arguments: list[int]) -> int:
        if name in seccomp.FORKS:
            if not self._may_fork():
                raise OSError(errno.EAGAIN, "")
        elif name in seccomp.SIGNALS:
            if not _is_ours(name, caller, _int(arguments[0])):
                raise OSError(errno.ESRCH, "")
        else:
            # Done here on the caller's behalf: it could swap the path between our check and its call.
            self._change_file(name, caller, arguments)
            return 0
        return _CONTINUE

    def _change_file(self, name: str, caller: int, arguments: list[int]) -> None:
        if name == "fchmod":
            arguments = [arguments[0], 0, arguments[1]]
        elif name in ("chmod", "truncate"):
            arguments = [_AT_FDCWD, *arguments]
        folder, address, value = _int(arguments[0]), arguments[1], arguments[2]
        start = f"/proc/{caller}/" + ("cwd" if folder == _AT_FDCWD else f"fd/{folder}")
        path = os.fsdecode(_peek(caller, address, 4096).partition(b"\0")[0]) if address else start
        if path.startswith("/proc/self/"):
            path = path.replace("self", str(caller), 1)
        follow = name != "utimensat" or not address or not arguments[3] & _AT_SYMLINK_NOFOLLOW
        fd = os.open(os.path.join(start, path), os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        try:
            pinned = f"/proc/self/fd/{fd}"
            if not any(f"{os.readlink(pinned)}/".startswith(f"{root}/") for root in self._writable):
                raise OSError(errno.EPERM, "")
            if name == "utimensat":
                times = _peek(caller, value, 32).ljust(32, b"\0") if value else None
                kernel.call("utimensat", _AT_FDCWD, pinned.encode(), times, 0)
            elif name == "truncate":
                os.truncate(pinned, value)
            else:  # a folder stays open to its owner, or it could hide files from the disk limit
                os.chmod(pinned, value & 0o777 | (0o500 if stat.S_ISDIR(os.fstat(fd).st_mode) else 0))
        finally:
            os.close(fd)


def _peek(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _is_ours(name: str, caller: int, target: int) -> bool:
    if name == "tkill":
        return target == caller
    if target == 0:  # the caller's own group, which is in a session of the sandbox's own
        return True
    return any(target in (process.pid, -process.group) for process in processes.descendants(os.getpid()))
