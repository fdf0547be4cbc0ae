"""Linux calls that Python's `os` lacks."""

import ctypes
import os
import struct

from . import syscalls

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = 0x100, 0x400, 0x1000, 0x8000
_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
libc = ctypes.CDLL(None, use_errno=True)
# Looked up now, so that no fork of a template has to.
for _name in (
    "capset",
    "inotify_add_watch",
    "inotify_init1",
    "ioctl",
    "mount",
    "poll",
    "prctl",
    "syscall",
    "unshare",
):
    getattr(libc, _name)


def call(function: str, *arguments: object) -> int:
    """Calls a function of the C library. Raises OSError."""
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(name: str, *arguments: object) -> int:
    """Makes a system call that the C library may have no function for. Raises OSError."""
    return call("syscall", syscalls.UNFILTERED.get(name) or syscalls.numbers()[name], *arguments)


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def memfd_create(name: str) -> int:
    """Makes a file in memory, which can be sealed. Conda's builds of Python lack `os.memfd_create`."""
    return call("memfd_create", name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def drop_privileges() -> None:
    """Gives up every capability, even root's, so that no program started later can regain one."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
