"""Gives a process its own users, files, processes and network."""

import _socket
import fcntl
import os
import struct
from _signal import SIGCHLD  # type: ignore[import-not-found]

from . import kernel, procfs

_USER, _MOUNTS, _PROCESSES, _NETWORK = 0x10000000, 0x20000, 0x20000000, 0x40000000
_IPC, _HOST_NAME, _CGROUPS = 0x8000000, 0x4000000, 0x2000000
OWN_FILES = _USER | _MOUNTS
ALL_BUT_NETWORK = OWN_FILES | _PROCESSES | _IPC | _HOST_NAME | _CGROUPS
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def fork_into(kinds: int) -> int:
    """Forks a process that has one thread into new namespaces. Raises OSError.

    Only `clone` makes the first process of a namespace in one step. It runs no library's fork handlers:
    those run when this child forks the interpreter.
    """
    return kernel.syscall("clone", kinds | SIGCHLD, 0, 0, 0, 0)


def enter_own_files() -> None:
    """Enters new user and mount namespaces. Raises OSError."""
    user = os.getuid()
    group = os.getgid()
    kernel.call("unshare", OWN_FILES)
    map_user(user, group)


def map_user(user: int, group: int) -> None:
    """Keeps, in a new user namespace, the ids that the process had outside."""
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        procfs.write(name, text.encode())


def enter_own_network() -> None:
    """Enters a new network namespace, which has only a loopback interface."""
    kernel.call("unshare", _NETWORK)
    socket = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    socket.close()
